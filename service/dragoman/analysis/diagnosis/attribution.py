"""Attributes output words to source words, by attention and by occlusion of each source word."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dragoman.analysis.arms import ModelArm
from dragoman.analysis.dataset import AnalysisDataset
from dragoman.analysis.runner import AnalysisRunner, build_scoring_inputs
from dragoman.mt_metrics.bootstrap import Float64Array
from dragoman.v1 import translation_pb2 as pb

WORD_BOUNDARY_MARKER = (
    "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's prefix of a word's first piece.
)
UNPUNCTUATED_WORD_PATTERN = re.compile(r"\w(?:\S*\w)?")
# An output word is aligned to a source word that has over this fraction of its attention...
ATTENTION_ALIGNMENT_THRESHOLD = 1 / 3
# ...or, in a model without attention, whose occlusion costs it over this much log-probability.
OCCLUSION_ALIGNMENT_THRESHOLD = 2.0
MIN_NORMALIZER = 1e-9


@dataclass(frozen=True)
class Attribution:
    """How much each output word of one sentence depends on each source word.

    Attributes:
        traced_hypothesis: The output, with its attention and its EOS log-probability at each step.
        occlusion: [output words, source words]. The log-probability that an output word loses when
            a source word is deleted.
        attention: [output words, source words], summed over the tokens of both words. None if the
            model has no attention.
        source_token_counts: [source words].
    """

    source_words: list[str]
    output_words: list[str]
    traced_hypothesis: pb.Hypothesis
    occlusion: Float64Array
    attention: Float64Array | None
    source_token_counts: Float64Array

    @property
    def method(self) -> str:
        return "occlusion" if self.attention is None else "attention"

    @property
    def weights(self) -> Float64Array:
        """[output words, source words], by `method`.

        A row sums to 1, or to less if its output word barely depends on the source.
        """
        if self.attention is not None:
            return _normalize(self.attention, axis=1)
        losses = np.maximum(self.occlusion, 0)
        confidence: Float64Array = np.minimum(losses.sum(1, keepdims=True), 1)
        # Deleting a word also disturbs later output words, but its own translation most.
        return confidence * _normalize(losses * _normalize(losses, axis=0), axis=1)

    @property
    def aligned_source_indices(self) -> list[int | None]:
        """The index of each output word's source word, or None if it is below the threshold."""
        if not self.source_words:
            return [None] * len(self.output_words)
        weights = self.weights
        if self.attention is None:
            evidence = self.occlusion
            threshold = OCCLUSION_ALIGNMENT_THRESHOLD
        else:
            evidence = weights
            threshold = ATTENTION_ALIGNMENT_THRESHOLD
        return [
            index if row[index] > threshold else None
            for index, row in zip(weights.argmax(1).tolist(), evidence, strict=True)
        ]


def compute_attributions(
    runner: AnalysisRunner,
    arm: ModelArm,
    dataset: AnalysisDataset,
    outputs: Sequence[str | pb.Hypothesis],
) -> list[Attribution]:
    """Return the attribution of each of `outputs` to its source in `dataset`.

    Each output is scored once with a trace, and once more for each occluded source word.
    """
    inputs = build_scoring_inputs(dataset, ([output] for output in outputs))
    traces = runner.score_candidates(arm, inputs, "tracing outputs", trace=True)
    source_groupings = [
        _group_pieces_into_words(trace.source_pieces, item.source)
        for trace, item in zip(traces, inputs, strict=True)
    ]
    occluded_inputs = [
        item._replace(source=_occlude_word(source_words, index))
        for item, (source_words, _) in zip(inputs, source_groupings, strict=True)
        for index in range(len(source_words))
    ]
    occluded_items = iter(runner.score_candidates(arm, occluded_inputs, "occluding words"))

    attributions = []
    for trace, (source_words, source_membership) in zip(traces, source_groupings, strict=True):
        hypothesis = trace.candidates[0]
        token_count = len(hypothesis.pieces)
        output_words, output_membership = _group_pieces_into_words(
            hypothesis.pieces, hypothesis.text
        )
        occluded_rows = [
            next(occluded_items).candidates[0].token_log_probabilities for _ in source_words
        ]
        occluded_log_probabilities = np.reshape(occluded_rows, (-1, token_count))
        # [source words, output tokens]
        losses = np.array(hypothesis.token_log_probabilities) - occluded_log_probabilities
        attention = None
        if hypothesis.attention:
            token_attention = np.reshape(hypothesis.attention, (token_count, -1))
            attention = output_membership @ token_attention @ source_membership.T
        attributions.append(
            Attribution(
                source_words=source_words,
                output_words=output_words,
                traced_hypothesis=hypothesis,
                occlusion=output_membership @ losses.T,
                attention=attention,
                source_token_counts=source_membership.sum(1),
            )
        )
    return attributions


def strip_punctuation(word: str) -> str:
    """Remove the punctuation at both ends of `word`."""
    match = UNPUNCTUATED_WORD_PATTERN.search(word)
    return match[0] if match else ""


def normalize_word(word: str) -> str:
    """Return the form in which words are compared: case-folded, without outer punctuation."""
    return strip_punctuation(word).casefold()


def _group_pieces_into_words(pieces: Sequence[str], text: str) -> tuple[list[str], Float64Array]:
    """Return the words of `text`, and a 0/1 membership matrix of shape [words, pieces].

    The last of `pieces` is EOS, which belongs to no word.
    """
    eos_index = len(pieces) - 1
    starts = [
        index
        for index, piece in enumerate(pieces[:eos_index])
        if index == 0 or piece.startswith(WORD_BOUNDARY_MARKER)
    ]
    spans = list(zip(starts, [*starts[1:], eos_index], strict=False))
    membership = np.zeros((len(spans), len(pieces)))
    for row, (start, end) in zip(membership, spans, strict=True):
        row[start:end] = 1
    # The words of `text` are preferred, because pieces spell rare characters as bytes.
    words = text.split()
    if len(words) != len(spans):
        words = [
            "".join(pieces[start:end]).replace(WORD_BOUNDARY_MARKER, "") for start, end in spans
        ]
    return words, membership


def _occlude_word(words: list[str], index: int) -> str:
    """Delete `words[index]` but not its punctuation. A mask would be translated like a word."""
    punctuation = UNPUNCTUATED_WORD_PATTERN.sub("", words[index])
    return " ".join(filter(None, [*words[:index], punctuation, *words[index + 1 :]]))


def _normalize(matrix: Float64Array, axis: int) -> Float64Array:
    normalized: Float64Array = matrix / np.maximum(matrix.sum(axis, keepdims=True), MIN_NORMALIZER)
    return normalized
