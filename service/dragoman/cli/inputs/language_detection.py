"""Implements `--from auto`: detects the source language once, from the start of the input."""

import sys
from collections.abc import Iterable
from itertools import chain, islice

from dragoman.cli.inputs.source_text import TextBatches, VerbatimLine
from dragoman.client import Translator
from dragoman.v1 import translation_pb2 as pb

MAX_SAMPLE_TEXTS = 100
MAX_SAMPLE_CHARACTERS = 200_000
# Only the detected language is used, so the probe runs the cheapest possible search.
PROBE_DECODING = pb.Decoding(greedy=pb.Greedy(), max_length=1)


def peek_texts(batches: TextBatches) -> tuple[list[str], TextBatches]:
    """Return the translatable texts of the first batch that has any, and all of `batches` again."""
    remaining_batches = iter(batches)
    consumed_batches = []
    for batch in remaining_batches:
        consumed_batches.append(batch)
        if texts := [text for text in batch if text.strip() and not isinstance(text, VerbatimLine)]:
            return texts, chain(consumed_batches, remaining_batches)
    return [], consumed_batches


def detect_source_language(
    client: Translator,
    request_template: pb.TranslateRequest | pb.ScoreRequest,
    texts: Iterable[str],
) -> str:
    """Return the source language that an "auto" request for `texts` resolves to, and print it.

    Input is sent in many requests, whose languages would otherwise be detected separately.
    """
    request = pb.TranslateRequest(
        texts=_take_sample(texts),
        model=request_template.model,
        source_language=request_template.source_language,
        target_language=request_template.target_language,
        task=request_template.task,
        decoding=PROBE_DECODING,
        brief=True,
        study=True,
    )
    if isinstance(request_template, pb.TranslateRequest):
        request.format = request_template.format
    response = client.send(request)
    if response.detected_language:
        print(f"detected language: {response.detected_language}", file=sys.stderr)
    else:
        print(f"no language detected; assuming {response.source_language}", file=sys.stderr)
    return response.source_language


def _take_sample(texts: Iterable[str]) -> list[str]:
    sample = []
    remaining_characters = MAX_SAMPLE_CHARACTERS
    for text in islice(filter(str.strip, texts), MAX_SAMPLE_TEXTS):
        sample.append(text[:remaining_characters])
        remaining_characters -= len(sample[-1])
    return sample
