"""One decoding pass: adds segments to a job, and then postprocesses and checks their results."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from dragoman.bundle.loader import Bundle
from dragoman.bundle.manifest import LanguagePair
from dragoman.bundle.tasks import ModelTask
from dragoman.bundle.tokenizer import Span
from dragoman.cancellation import raise_if_cancelled
from dragoman.decoding.results import DecodeResult
from dragoman.decoding.search.base import DecodeRequest
from dragoman.engine.admission import AdmissionController
from dragoman.engine.job import Job
from dragoman.errors import InvalidArgument
from dragoman.pipeline.translate.decode_requests import DecodeRequestBuilder
from dragoman.text.facts.conventions import get_locale_conventions
from dragoman.text.facts.parser import find_facts
from dragoman.text.facts.verification import FactCheckResult, verify_facts
from dragoman.text.language_id.language_aware_preprocessor import LanguageAwarePreprocessor
from dragoman.text.postprocess.placeholders import PLACEHOLDER_PATTERN
from dragoman.text.postprocess.postprocessor import Postprocessor
from dragoman.text.preprocess.preprocessor import SourcePart
from dragoman.text.preprocess.segment import PreprocessedSegment, SourceSegment
from dragoman.text.quality.adequacy import RISK_FLAG_THRESHOLD, AdequacyChecker
from dragoman.text.quality.flags import QualityFlag, compute_output_flags, compute_translation_flags
from dragoman.text.tokenization import DetokenizedOutput, detokenize_hypothesis


class RetryMethod(Enum):
    """The ways to decode a segment again after it fails a check, in order of preference."""

    MASKED_FACTS = auto()
    WIDER_BEAM = auto()
    CLAUSES = auto()


class PendingSegment(NamedTuple):
    """A segment in a job.

    Its sequence is followed by one for each of `tagged_phrase_spans`: text inside a tag, translated
    in isolation for tag projection.
    """

    source: SourceSegment
    decode_request: DecodeRequest[object]
    job_sequence_index: int
    tagged_phrase_spans: Sequence[Span]

    @property
    def job_sequence_indices(self) -> range:
        """The indices of its own sequence and of those of its tagged phrases."""
        start = self.job_sequence_index
        return range(start, start + 1 + len(self.tagged_phrase_spans))


type PendingParts = list[str | PendingSegment]  # A string is copied to the output.


@dataclass(slots=True)
class TranslatedSegment:
    """A segment's translations, with the results of the checks on the best one.

    Attributes:
        model_texts: Each hypothesis as the model generated it.
        outputs: Each hypothesis after postprocessing.
        adequacy_risk: The estimated risk of omitted or invented text; see `AdequacyChecker`.
        detected_language: The source's language, if `flags` has WRONG_LANGUAGE.
        retry_method: Set if this comes from a retry, and not from the first pass.
    """

    source: SourceSegment
    decode_request: DecodeRequest[object]
    decode_result: DecodeResult
    model_texts: list[str]
    outputs: list[DetokenizedOutput]
    flags: set[QualityFlag]
    fact_check: FactCheckResult
    adequacy_risk: float = 0.0
    detected_language: str | None = None
    retry_method: RetryMethod | None = None

    @property
    def source_span(self) -> Span:
        return self.source.source_span

    @property
    def source_character_count(self) -> int:
        """The length of the model's input, in characters."""
        return len(self.source.text.strip())

    @property
    def output_character_count(self) -> int:
        """The length of the model's best output before postprocessing, in characters."""
        return len(self.model_texts[0])


class TranslationContext(NamedTuple):
    """The objects that both passes of one request share."""

    bundle: Bundle
    task: ModelTask
    admission: AdmissionController
    preprocessor: LanguageAwarePreprocessor
    postprocessor: Postprocessor
    adequacy_checker: AdequacyChecker


class DecodingPass:
    """Call `add_parts`, run `job`, and then call `build_translated_segment` for each segment."""

    def __init__(self, job: Job, context: TranslationContext) -> None:
        self.job = job
        self._context = context

    def add_parts(
        self, parts: Iterable[SourcePart], request_builder: DecodeRequestBuilder, field: str = ""
    ) -> PendingParts:
        """Add each segment of `parts` to `job`; return `parts` with a `PendingSegment` for each.

        Raises:
            InvalidArgument: If a segment can never be decoded. The job is then unchanged. If its
                `max_memory_bytes` exceed its limit under `max_state_mib`, the error names `field`.
        """
        sequence_count = len(self.job.sequences)
        try:
            return list(self._iter_added_parts(parts, request_builder, field))
        except InvalidArgument:
            del self.job.sequences[sequence_count:]
            raise

    def is_done(self, pending_segment: PendingSegment) -> bool:
        """Return whether the job has the results of the segment and of all its tagged phrases."""
        return all(index in self.job.results for index in pending_segment.job_sequence_indices)

    def build_translated_segment(
        self, pending_segment: PendingSegment, hypothesis_index: int | None = None
    ) -> TranslatedSegment:
        """Detokenize, postprocess and check the result of a finished segment.

        With a `hypothesis_index`, the segment has only that hypothesis of the result.
        """
        raise_if_cancelled()
        context = self._context
        source = pending_segment.source
        result = self.job.results[pending_segment.job_sequence_index]
        if hypothesis_index is not None:
            result = result._replace(hypotheses=[result.hypotheses[hypothesis_index]])
        outputs = [
            detokenize_hypothesis(hypothesis, source.text, context.bundle)
            for hypothesis in result.hypotheses
        ]
        model_texts = [output.text for output in outputs]
        segment = TranslatedSegment(
            source=source,
            decode_request=pending_segment.decode_request,
            decode_result=result,
            model_texts=model_texts,
            outputs=outputs,
            flags=compute_output_flags(context.bundle, source.tokens, result, model_texts[0]),
            fact_check=FactCheckResult(),
        )
        if isinstance(source, PreprocessedSegment):
            tagged_phrase_translations = self._detokenize_tagged_phrase_translations(
                pending_segment
            )
            self._postprocess_outputs(segment, source, tagged_phrase_translations)
        if context.task.language_pair and QualityFlag.EMPTY not in segment.flags:
            self._check_translation(segment, context.task.language_pair)
        if language := context.preprocessor.get_wrong_language(source):
            segment.flags.add(QualityFlag.WRONG_LANGUAGE)
            segment.detected_language = language
        return segment

    def _iter_added_parts(
        self, parts: Iterable[SourcePart], request_builder: DecodeRequestBuilder, field: str
    ) -> Iterator[str | PendingSegment]:
        is_first_segment = True
        for part in parts:
            raise_if_cancelled()
            if isinstance(part, str):
                yield part
                continue
            job_sequence_index = len(self.job.sequences)
            request = request_builder.build_segment_request(
                part, is_first_segment, job_sequence_index
            )
            sequence = self.job.add_sequence(request)
            self._context.admission.check_state_size(sequence, field)
            tagged_phrase_spans = (
                part.find_tagged_phrase_spans() if isinstance(part, PreprocessedSegment) else []
            )
            for start, end in tagged_phrase_spans:
                tokens = self._context.preprocessor.encode_tagged_phrase(
                    part.text[start:end].strip()
                )
                # Tokenized alone, a tagged phrase could exceed the length limit that its
                # segment meets.
                tokens = min(tokens, part.tokens, key=len)
                self.job.add_sequence(request_builder.build_tagged_phrase_request(tokens))
            yield PendingSegment(part, request, job_sequence_index, tagged_phrase_spans)
            is_first_segment = False

    def _detokenize_tagged_phrase_translations(
        self, pending_segment: PendingSegment
    ) -> dict[Span, str]:
        """Return each tagged phrase's translation by its source span, without a final period."""
        translations = {}
        first_index = pending_segment.job_sequence_index + 1
        for job_sequence_index, span in enumerate(pending_segment.tagged_phrase_spans, first_index):
            tokens = self.job.results[job_sequence_index].hypotheses[0].tokens
            translations[span] = self._context.bundle.tokenizer.decode(tokens).rstrip(".")
        return translations

    def _postprocess_outputs(
        self,
        segment: TranslatedSegment,
        source: PreprocessedSegment,
        tagged_phrase_translations: dict[Span, str],
    ) -> None:
        results = [
            self._context.postprocessor.postprocess_output(
                output, source, tagged_phrase_translations
            )
            for output in segment.outputs
        ]
        segment.outputs = [result.output for result in results]
        segment.fact_check = results[0].fact_check
        if results[0].is_span_repaired:
            segment.flags.add(QualityFlag.SPAN_REPAIRED)
        if source.is_overlong:
            segment.flags.add(QualityFlag.SOURCE_TOO_LONG)

    def _check_translation(self, segment: TranslatedSegment, language_pair: LanguagePair) -> None:
        """Set `adequacy_risk`, a raw segment's `fact_check`, and the translation-only flags."""
        source_text, output_text = replace_placeholders_with_underscores(
            segment.source, segment.model_texts[0]
        )
        segment.flags.update(compute_translation_flags(source_text, output_text))
        hypothesis = segment.decode_result.hypotheses[0]
        segment.adequacy_risk = self._context.adequacy_checker.compute_risk(
            source_text, output_text, hypothesis.coverage, len(hypothesis.tokens)
        )
        if segment.adequacy_risk >= RISK_FLAG_THRESHOLD:
            segment.flags.add(QualityFlag.LOW_COVERAGE)
        if not isinstance(segment.source, PreprocessedSegment):
            segment.fact_check = _verify_raw_output(source_text, output_text, language_pair)
        if segment.fact_check.error_count:
            segment.flags.add(QualityFlag.NUMBER_CHANGED)


def replace_placeholders_with_underscores(
    segment: SourceSegment, output_text: str
) -> tuple[str, str]:
    """Return the model's input and `output_text`, with an underscore for each placeholder."""
    source_text = segment.text
    if isinstance(segment, PreprocessedSegment) and segment.placeholder_spans:
        source_text = PLACEHOLDER_PATTERN.sub(" _", source_text)
        output_text = PLACEHOLDER_PATTERN.sub(" _", output_text).strip()
    return source_text.strip(), output_text


def _verify_raw_output(
    source_text: str, output_text: str, language_pair: LanguagePair
) -> FactCheckResult:
    """Check the facts of a raw segment, which has no postprocessing to do that."""
    source_conventions = get_locale_conventions(language_pair.source)
    target_conventions = get_locale_conventions(language_pair.target)
    source_facts = find_facts(source_text, source_conventions)
    return verify_facts(
        source_facts, source_text, output_text, source_conventions, target_conventions
    )
