"""The retry pass: decodes the segments that fail a check again, and selects the best attempt."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from dragoman.decoding.params import BeamParams, DecodingParams
from dragoman.engine.job import Job
from dragoman.errors import InvalidArgument
from dragoman.pipeline.translate.decode_requests import DecodeRequestBuilder, OutputOptions
from dragoman.pipeline.translate.decoding_pass import (
    DecodingPass,
    PendingParts,
    PendingSegment,
    RetryMethod,
    TranslatedSegment,
    TranslationContext,
    replace_placeholders_with_underscores,
)
from dragoman.runtime.model import LoadedModel
from dragoman.text.facts.fact import FactType
from dragoman.text.facts.verification import FactCheckResult
from dragoman.text.preprocess.preprocessor import SourcePart
from dragoman.text.preprocess.segment import PreprocessedSegment
from dragoman.text.quality.adequacy import NEGLIGIBLE_RISK, RISK_FLAG_THRESHOLD
from dragoman.text.quality.flags import QualityFlag

# Each means that the output may omit part of its source, or have text that the source lacks.
CONTENT_MISMATCH_FLAGS = frozenset([QualityFlag.LOW_COVERAGE, QualityFlag.CUT_OFF])
RETRY_TRIGGER_FLAGS = CONTENT_MISMATCH_FLAGS | {QualityFlag.NUMBER_CHANGED}
RETRY_BLOCKING_FLAGS = frozenset([QualityFlag.WRONG_LANGUAGE, QualityFlag.EMPTY])
# The additional flags do not cause a retry, but count against a candidate.
PENALIZED_FLAGS = RETRY_TRIGGER_FLAGS | {
    QualityFlag.REPEATED,
    QualityFlag.UNTRANSLATED,
    QualityFlag.EMPTY,
}
RETRY_BEAM_SIZE = 8
GREEDY_RETRY_BEAM_SIZE = 4  # A beam of 8 would cost eight times the first pass.

type TranslatedParts = list[str | TranslatedSegment]  # A string is copied to the output.


class FailedSegment(NamedTuple):
    """A first-pass translation that failed a check, and the methods to retry it with."""

    segment: TranslatedSegment
    retry_methods: list[RetryMethod]


class _Penalty(NamedTuple):
    """Ranks a candidate translation. Penalties compare lexicographically, and lower is better."""

    flag_count: int
    fact_error_count: int
    has_repaired_span: bool
    adequacy_risk: float


_MIN_PENALTY = _Penalty(
    flag_count=0, fact_error_count=0, has_repaired_span=False, adequacy_risk=NEGLIGIBLE_RISK
)


class RetryPolicy:
    """Selects the retry methods for a segment. None may override the request's `decoding`."""

    def __init__(self, decoding: DecodingParams) -> None:
        constraints = decoding.constraints
        has_forced_phrases = bool(constraints and (constraints.prefix or constraints.required))
        forces_output = has_forced_phrases or decoding.min_length > 1
        # MAP search is expected to return short outputs, so they are not retried.
        self._may_mask_facts = not forces_output and not decoding.is_map_search
        self._may_split_clauses = (
            self._may_mask_facts
            and decoding.returned_hypothesis_count == 1
            and not decoding.max_length
        )
        self._may_widen_beam = self._may_split_clauses and bool(decoding.greedy or decoding.beam)

    def select_retry_methods(self, segment: TranslatedSegment) -> list[RetryMethod]:
        """Return the allowed methods that could fix `segment`. A raw segment gets none."""
        flags = segment.flags
        if flags.isdisjoint(RETRY_TRIGGER_FLAGS) or not flags.isdisjoint(RETRY_BLOCKING_FLAGS):
            return []
        if not isinstance(segment.source, PreprocessedSegment):
            return []
        can_mask = any(not fact.is_part_of_word for fact in segment.fact_check.missing_facts)
        has_mismatch = not flags.isdisjoint(CONTENT_MISMATCH_FLAGS)
        # A missing number may be the only sign of a dropped clause.
        may_have_mismatch = has_mismatch or segment.adequacy_risk > NEGLIGIBLE_RISK
        retry_methods = []
        if self._may_mask_facts and can_mask:
            retry_methods.append(RetryMethod.MASKED_FACTS)
        if self._may_widen_beam and (has_mismatch or not can_mask):
            retry_methods.append(RetryMethod.WIDER_BEAM)
        if self._may_split_clauses and (may_have_mismatch or not can_mask):
            retry_methods.append(RetryMethod.CLAUSES)
        return retry_methods


class RetryPass:
    """Runs all attempts at some failed segments in one job. Its results are not retried again."""

    def __init__(
        self,
        failed_segments: Mapping[int, FailedSegment],
        model: LoadedModel,
        decoding: DecodingParams,
        output_options: OutputOptions,
        context: TranslationContext,
    ) -> None:
        """Build `job`. `failed_segments` is keyed by sequence index in the first pass's job."""
        self._context = context
        options = output_options._replace(on_progress=None)
        builder = DecodeRequestBuilder(context.bundle, context.task, decoding, options)
        builders = dict.fromkeys(RetryMethod, builder)
        if decoding.greedy or decoding.beam:
            builders[RetryMethod.WIDER_BEAM] = DecodeRequestBuilder(
                context.bundle, context.task, _widen_beam(decoding), options
            )
        self.job = Job(builder.select_model_variant(model))
        self._decoding_pass = DecodingPass(self.job, context)
        self._attempts_by_segment: dict[int, list[tuple[RetryMethod, PendingParts]]] = {}
        for job_sequence_index, failed_segment in failed_segments.items():
            attempts = []
            for retry_method, source_parts in self._iter_attempts(failed_segment):
                with suppress(InvalidArgument):  # The attempt would exceed max_state_mib.
                    pending_parts = self._decoding_pass.add_parts(
                        source_parts, builders[retry_method]
                    )
                    attempts.append((retry_method, pending_parts))
            self._attempts_by_segment[job_sequence_index] = attempts

    def select_best_translation(
        self, job_sequence_index: int, first_pass_segment: TranslatedSegment
    ) -> TranslatedParts:
        """Return the best of `first_pass_segment` and its retries. `job` must be done.

        Of candidates with equal penalties, the earliest wins.
        """
        best: TranslatedParts = [first_pass_segment]
        best_penalty = _compute_penalty(best)
        for candidate in self._iter_candidates(job_sequence_index):
            penalty = _compute_penalty(candidate)
            if penalty < best_penalty:
                best = candidate
                best_penalty = penalty
            if penalty == _MIN_PENALTY:
                break
        return best

    def _iter_attempts(
        self, failed_segment: FailedSegment
    ) -> Iterator[tuple[RetryMethod, list[SourcePart]]]:
        """Yield each attempt's retry method, and the source parts to decode for it."""
        segment, retry_methods = failed_segment
        source = segment.source
        assert isinstance(source, PreprocessedSegment)
        preprocessor = self._context.preprocessor
        missing_offsets, all_offsets = _find_fact_offsets(source, segment.fact_check)
        if RetryMethod.MASKED_FACTS in retry_methods:
            # Placeholders hide grammar, so the first attempt masks as few facts as it can.
            for offsets in dict.fromkeys([missing_offsets, all_offsets]):
                if masked_parts := preprocessor.replace_facts_with_placeholders(source, offsets):
                    yield RetryMethod.MASKED_FACTS, masked_parts
        if RetryMethod.WIDER_BEAM in retry_methods:
            yield RetryMethod.WIDER_BEAM, [source]
        if RetryMethod.CLAUSES in retry_methods:
            clause_parts = preprocessor.split_into_clauses(source, missing_offsets)
            if clause_parts:
                yield RetryMethod.CLAUSES, clause_parts

    def _iter_candidates(self, job_sequence_index: int) -> Iterator[TranslatedParts]:
        """Lazily build a candidate per attempt, or per hypothesis of a wider beam."""
        for retry_method, parts in self._attempts_by_segment[job_sequence_index]:
            hypothesis_indices: Sequence[int | None] = [None]
            if retry_method is RetryMethod.WIDER_BEAM and isinstance(parts[0], PendingSegment):
                result = self.job.results[parts[0].job_sequence_index]
                hypothesis_indices = range(len(result.hypotheses))
            for hypothesis_index in hypothesis_indices:
                yield self._build_candidate(retry_method, parts, hypothesis_index)

    def _build_candidate(
        self, retry_method: RetryMethod, parts: PendingParts, hypothesis_index: int | None
    ) -> TranslatedParts:
        candidate: TranslatedParts = []
        for part in parts:
            if isinstance(part, str):
                candidate.append(part)
                continue
            segment = self._decoding_pass.build_translated_segment(part, hypothesis_index)
            segment.retry_method = retry_method
            candidate.append(segment)
        segments = _list_segments(candidate)
        if len(segments) > 1:
            self._check_joined_clauses(segments)
        return candidate

    def _check_joined_clauses(self, clauses: list[TranslatedSegment]) -> None:
        """Check the clauses' adequacy together, as a short one is too little evidence alone.

        The joint risk is assigned to the clause with the highest risk of its own.
        """
        text_pairs = [
            replace_placeholders_with_underscores(clause.source, clause.model_texts[0])
            for clause in clauses
        ]
        joined_source = " ".join(source_text for source_text, _ in text_pairs)
        joined_output = " ".join(output_text for _, output_text in text_pairs)
        joint_risk = self._context.adequacy_checker.compute_risk(joined_source, joined_output)
        worst_clause = max(clauses, key=lambda clause: clause.adequacy_risk)
        worst_clause.adequacy_risk = max(worst_clause.adequacy_risk, joint_risk)
        if worst_clause.adequacy_risk >= RISK_FLAG_THRESHOLD:
            worst_clause.flags.add(QualityFlag.LOW_COVERAGE)


def _find_fact_offsets(
    source: PreprocessedSegment, fact_check: FactCheckResult
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the offsets of the missing facts, and the same followed by all other required values.

    The offsets are into the normalized text of the segment's block.
    """
    missing_facts = fact_check.missing_facts
    required_facts = [
        fact
        for fact in source.source_facts.facts
        if not fact.is_optional and fact.type is not FactType.BARE_UNIT
    ]
    start = source.normalized_span[0]
    missing_offsets = dict.fromkeys(start + fact.start for fact in missing_facts)
    all_offsets = dict.fromkeys(start + fact.start for fact in missing_facts + required_facts)
    return tuple(missing_offsets), tuple(all_offsets)


def _widen_beam(decoding: DecodingParams) -> DecodingParams:
    """Return `decoding` with a beam that is wide enough to return an n-best list of candidates."""
    beam = decoding.beam or BeamParams()
    candidate_count = GREEDY_RETRY_BEAM_SIZE if decoding.greedy else RETRY_BEAM_SIZE
    size = max(beam.size, candidate_count)
    size += -size % beam.groups  # Rounds up to a multiple of `groups`.
    wider_beam = beam.model_copy(update={"size": size, "n_best": candidate_count})
    return decoding.model_copy(update={"greedy": None, "beam": wider_beam})


def _list_segments(translation: TranslatedParts) -> list[TranslatedSegment]:
    return [part for part in translation if isinstance(part, TranslatedSegment)]


def _compute_penalty(translation: TranslatedParts) -> _Penalty:
    segments = _list_segments(translation)
    flags = {flag for segment in segments for flag in segment.flags}
    return _Penalty(
        flag_count=len(flags & PENALIZED_FLAGS),
        fact_error_count=sum(segment.fact_check.error_count for segment in segments),
        has_repaired_span=QualityFlag.SPAN_REPAIRED in flags,
        adequacy_risk=max([NEGLIGIBLE_RISK, *(segment.adequacy_risk for segment in segments)]),
    )
