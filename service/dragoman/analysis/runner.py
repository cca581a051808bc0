"""The batch client of the analyses: it translates and scores datasets, with progress bars."""

import re
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import closing
from functools import cached_property
from typing import Any, NamedTuple

from tqdm import tqdm

from dragoman.analysis.arms import ArmRun, FileArm, ModelArm
from dragoman.analysis.dataset import AnalysisDataset
from dragoman.analysis.misalignment import find_misalignment
from dragoman.client import Translator, chunking, score_request
from dragoman.errors import DragomanError, InvalidArgument
from dragoman.protocol.formatting import build_arm_names, format_count
from dragoman.v1 import translation_pb2 as pb

WARMUP_TEXT = "Ready."
# Matches `InvalidArgument.field` for a source or a candidate of a Score request.
SCORE_ITEM_FIELD_PATTERN = re.compile(r"items\[(?P<index>\d+)\]\.(?P<is_source>source)?")
# To size chunks, a traced attention matrix counts as one character per this many pairs of a source
# character and an output character.
CHARACTER_PAIRS_PER_TRACE_CHARACTER = 8


class ScoringInput(NamedTuple):
    """A source and its candidates. A hypothesis is scored on its token ids, not on its text."""

    line_number: int
    source: str
    candidates: Sequence[str | pb.Hypothesis]


def build_scoring_inputs(
    dataset: AnalysisDataset, candidates: Iterable[Sequence[str | pb.Hypothesis]]
) -> list[ScoringInput]:
    """Pair each source of `dataset` with the corresponding sequence in `candidates`."""
    return list(map(ScoringInput, dataset.line_numbers, dataset.sources, candidates, strict=True))


class AnalysisRunner:
    """Splits datasets into requests to `client`, and reports invalid texts by line number."""

    def __init__(self, client: Translator) -> None:
        self._client = client
        self._has_warned = False

    def resolve_arms(
        self, arm_specs: Sequence[pb.Arm | FileArm], languages: tuple[str, str], is_raw: bool
    ) -> list[ModelArm | FileArm]:
        """Validate the arms with a dry run, fill in their defaults, and give them unique names.

        Args:
            arm_specs: Models with decoding parameters, or the outputs of external systems.
            languages: The source and target language. An empty one is resolved from the models.
            is_raw: Whether to bypass the text layer.

        Raises:
            InvalidArgument: If an arm's decoding parameters are invalid.
            UnknownModel: If an arm's model does not exist, or does not support `languages`.
        """
        model_specs = [spec for spec in arm_specs if isinstance(spec, pb.Arm)]
        results = iter(self._send_dry_run(model_specs, languages, is_raw) if model_specs else ())
        responses = [
            next(results).response if isinstance(spec, pb.Arm) else None for spec in arm_specs
        ]
        resolved_specs = [
            pb.Arm(name=spec.name)
            if response is None
            else pb.Arm(name=spec.name, model=response.model, decoding=response.decoding)
            for spec, response in zip(arm_specs, responses, strict=True)
        ]
        names = build_arm_names(resolved_specs)
        return [
            FileArm(name, list(spec.outputs))
            if response is None
            else ModelArm(name, self._models_by_name[response.model], response)
            for name, spec, response in zip(names, arm_specs, responses, strict=True)
        ]

    def list_default_models(self, languages: tuple[str, str]) -> list[str]:
        """Return the names of the models that a comparison uses if it has no arms."""
        return [result.response.model for result in self._send_dry_run([], languages, is_raw=True)]

    def run_arm(self, arm: ModelArm | FileArm, dataset: AnalysisDataset) -> ArmRun:
        """Translate `dataset` with `arm`, and time it. A file's outputs are returned unchanged."""
        if isinstance(arm, FileArm):
            self._warn_if_misaligned(arm.outputs, dataset)
            return ArmRun(arm, arm.outputs)
        # The warmup keeps model loading and kernel compilation out of the measured time.
        self._client.send(arm.build_request([WARMUP_TEXT]))
        start_time = time.perf_counter()
        translations = self.translate_dataset(arm, dataset, arm.decoding, progress_label=arm.name)
        # A raw model can generate a line break, which would misalign a file's later lines.
        outputs = [re.sub("[\r\n]", " ", translation.text) for translation in translations]
        elapsed_seconds = time.perf_counter() - start_time
        self._warn_if_misaligned(outputs, dataset)
        return ArmRun(arm, outputs, translations, elapsed_seconds=elapsed_seconds)

    def _warn_if_misaligned(self, outputs: list[str], dataset: AnalysisDataset) -> None:
        """Print at most one warning per command, as every arm has the same references."""
        for set_number, references in enumerate(dataset.references, 1):
            if self._has_warned:
                return
            misalignment = find_misalignment(outputs, references)
            if misalignment:
                self._has_warned = True
                print(
                    f"dragoman: warning: reference set {set_number} looks misaligned from about "
                    f"line {dataset.line_numbers[misalignment.start_index]}, so the scores are "
                    "probably meaningless: each output resembles the reference "
                    f"{format_count(abs(misalignment.offset), 'line')} "
                    f"{'below' if misalignment.offset > 0 else 'above'} its own",
                    file=sys.stderr,
                )

    def translate_dataset(
        self,
        arm: ModelArm,
        dataset: AnalysisDataset,
        decoding: pb.Decoding,
        progress_label: str,
        token_scores: bool = False,
    ) -> list[pb.Translation]:
        """Translate `dataset` with the model of `arm`, using `decoding` in place of the arm's."""
        chunks = chunking.chunk_texts(dataset.sources, decoding)
        requests = [arm.build_request(dataset.sources[chunk], decoding) for chunk in chunks]
        for request in requests:
            request.token_scores = token_scores
        return self.stream_requests(requests, dataset.line_numbers, progress_label)

    def stream_requests(
        self,
        requests: Iterable[pb.TranslateRequest],
        line_numbers: Sequence[int],
        progress_label: str,
    ) -> list[pb.Translation]:
        """Send `requests` on one stream, and return their translations in order.

        `line_numbers` has an entry for each text of each request.

        Raises:
            InvalidArgument: If a text is rejected.
            DragomanError: If a whole request fails.
        """
        translations: list[pb.Translation] = []
        with (
            _create_progress_bar(progress_label, len(line_numbers)) as progress_bar,
            closing(self._client.stream(requests)) as items,
        ):
            for item in items:
                if item.HasField("error"):
                    line_number = line_numbers[len(translations)]
                    raise DragomanError(f"stopped at line {line_number}: {item.error.message}")
                for translation in item.response.translations:
                    if translation.HasField("error"):
                        raise _create_text_error(translation.error, line_numbers[len(translations)])
                    translations.append(translation)
                progress_bar.update(len(item.response.translations))
        return translations

    def score_candidates(
        self,
        arm: ModelArm,
        inputs: Sequence[ScoringInput],
        progress_label: str,
        trace: bool = False,
    ) -> list[pb.ScoredItem]:
        """Score the candidates of `inputs` by forced decoding with the model of `arm`.

        `trace` adds the attention matrix, and the EOS log-probability at each step.

        Raises:
            InvalidArgument: If a source or a candidate is rejected.
        """

        def score_chunk(chunk: slice) -> Sequence[pb.ScoredItem]:
            return self._send_score_request(arm, inputs[chunk], trace)

        chunks = chunking.chunk_score_items(_measure_lengths(item, trace) for item in inputs)
        scored_items: list[pb.ScoredItem] = []
        with _create_progress_bar(progress_label, len(inputs)) as progress_bar:
            for chunk_items in chunking.map_pipelined(score_chunk, chunks):
                scored_items += chunk_items
                progress_bar.update(len(chunk_items))
        return scored_items

    @cached_property
    def _models_by_name(self) -> dict[str, pb.Model]:
        return {model.name: model for model in self._client.list_models().models}

    def _send_dry_run(
        self, arms: list[pb.Arm], languages: tuple[str, str], is_raw: bool
    ) -> Sequence[pb.ArmResult]:
        source_language, target_language = languages
        response = self._client.compare(
            [], arms, source_language=source_language, target_language=target_language, raw=is_raw
        )
        return response.arms

    def _send_score_request(
        self, arm: ModelArm, inputs: Sequence[ScoringInput], trace: bool
    ) -> Sequence[pb.ScoredItem]:
        request = score_request(
            [(item.source, map(_convert_candidate, item.candidates)) for item in inputs],
            model=arm.dry_run_response.model,
            source_language=arm.source_language,
            target_language=arm.target_language,
            trace=trace,
        )
        try:
            return self._client.send_score(request).items
        except InvalidArgument as error:
            match = SCORE_ITEM_FIELD_PATTERN.match(error.field)
            if not match:
                raise
            line = f"line {inputs[int(match['index'])].line_number}"
            location = line if match["is_source"] else f"a candidate translation of {line}"
            raise InvalidArgument(error.description, location) from None


def _measure_lengths(item: ScoringInput, trace: bool) -> list[int]:
    """Return the character counts of the source, with any trace, and of each candidate."""
    candidate_lengths = [
        len(candidate if isinstance(candidate, str) else candidate.text)
        for candidate in item.candidates
    ]
    source_length = len(item.source)
    if trace:
        character_pair_count = sum(candidate_lengths) * source_length
        source_length += character_pair_count // CHARACTER_PAIRS_PER_TRACE_CHARACTER
    return [source_length, *candidate_lengths]


def _convert_candidate(candidate: str | pb.Hypothesis) -> str | pb.Candidate:
    return candidate if isinstance(candidate, str) else pb.Candidate(token_ids=candidate.token_ids)


def _create_text_error(error: pb.Error, line_number: int) -> InvalidArgument:
    """Name the text by its line number, and not by its index in the request."""
    description = error.description if error.field.startswith("texts[") else error.message
    return InvalidArgument(description, f"line {line_number}")


def _create_progress_bar(label: str, total: int) -> tqdm[Any]:
    return tqdm(desc=label, total=total, unit=" sentences", delay=1, leave=False, disable=None)
