"""Translates a request's texts in up to two passes: all segments, then those that fail a check."""

from collections.abc import Collection, Iterator, Sequence

from dragoman.bundle.manifest import UNDETERMINED_PAIR
from dragoman.bundle.tasks import ModelTask
from dragoman.bundle.tokenizer import REPLACEMENT_CHARACTER
from dragoman.cancellation import raise_if_cancelled
from dragoman.config.limits import (
    MAX_SEGMENT_HYPOTHESES_PER_REQUEST,
    MAX_TEXT_HYPOTHESES_PER_REQUEST,
)
from dragoman.decoding.params import DecodingParams
from dragoman.engine.admission import AdmissionController
from dragoman.engine.job import Job
from dragoman.errors import InvalidArgument
from dragoman.pipeline.translate.decode_requests import DecodeRequestBuilder, OutputOptions
from dragoman.pipeline.translate.decoding_pass import (
    DecodingPass,
    PendingParts,
    PendingSegment,
    TranslatedSegment,
    TranslationContext,
)
from dragoman.pipeline.translate.retries import (
    FailedSegment,
    RetryPass,
    RetryPolicy,
    TranslatedParts,
)
from dragoman.runtime.model import LoadedModel
from dragoman.text.language_id.language_aware_preprocessor import LanguageAwarePreprocessor
from dragoman.text.postprocess.postprocessor import Postprocessor, can_stream_prefix
from dragoman.text.preprocess.preprocessor import PreprocessOptions, SourcePart
from dragoman.text.preprocess.segment import PreprocessedSegment
from dragoman.text.quality.adequacy import AdequacyChecker


class TranslateOperation:
    """The state of one translation, from its preprocessed texts to its postprocessed segments.

    Run `job` and each job that `prepare_retry_job` returns, and then call `build_translations`.
    The last call of `prepare_retry_job` must come after `job` is done.

    Attributes:
        job: The first pass, which decodes every segment.
        is_raw: Whether the texts bypass preprocessing and postprocessing.
        parts_by_text: For each text, its segments and the strings to copy between them.
        errors_by_text_index: With `output_options.with_per_text_errors`, each invalid text's
            error.
    """

    def __init__(
        self,
        texts: Sequence[str],
        model: LoadedModel,
        task: ModelTask,
        decoding: DecodingParams,
        preprocess_options: PreprocessOptions,
        output_options: OutputOptions,
        admission: AdmissionController,
    ) -> None:
        """Preprocess `texts`, and build `job`.

        Raises:
            InvalidArgument: If the model cannot run `decoding`, or a text exceeds a limit.
        """
        self.bundle = model.bundle
        self.task = task
        self.decoding = decoding
        self.output_options = output_options
        self._model = model
        if len(texts) * decoding.returned_hypothesis_count > MAX_TEXT_HYPOTHESES_PER_REQUEST:
            raise self._create_count_error(
                MAX_TEXT_HYPOTHESES_PER_REQUEST, "texts", actual=str(len(texts))
            )
        request_builder = DecodeRequestBuilder(self.bundle, task, decoding, output_options)
        self._context = TranslationContext(
            bundle=self.bundle,
            task=task,
            admission=admission,
            preprocessor=LanguageAwarePreprocessor(
                self.bundle, task, preprocess_options, decoding.constraints
            ),
            postprocessor=Postprocessor(self.bundle, task, decoding),
            adequacy_checker=AdequacyChecker(self.bundle, task.language_pair or UNDETERMINED_PAIR),
        )
        self.is_raw = self._context.preprocessor.is_raw
        self.job = Job(request_builder.select_model_variant(model))
        self.parts_by_text: list[PendingParts] = [[] for _ in texts]
        self.errors_by_text_index: dict[int, InvalidArgument] = {}
        self._first_pass = DecodingPass(self.job, self._context)
        self._retry_policy = RetryPolicy(decoding)
        self._checked_result_count = 0
        # These are keyed by sequence index in `job`. Only the first has those of tagged phrases.
        self._pending_segments: dict[int, PendingSegment] = {}
        self._first_pass_segments: dict[int, TranslatedSegment] = {}
        self._failed_segments: dict[int, FailedSegment] = {}  # Until they have a retry pass.
        self._retry_passes: dict[int, RetryPass] = {}
        self._add_texts(texts, request_builder)

    @property
    def retried_segment_count(self) -> int:
        """The number of segments that failed a check and were decoded again."""
        return len(self._retry_passes)

    @property
    def first_pass_segments(self) -> Collection[TranslatedSegment]:
        """After `prepare_retry_job`, each segment's first translation, even if it is replaced."""
        return self._first_pass_segments.values()

    def prepare_retry_job(self) -> Job | None:
        """Check the results that are new since the last call, and return a job for any failures."""
        # The results are in order of completion. Copying the keys is atomic, but iterating is not.
        new_indices = list(self.job.results)[self._checked_result_count :]
        self._checked_result_count += len(new_indices)
        for index in new_indices:
            pending_segment = self._pending_segments[index]
            if self._first_pass.is_done(pending_segment):
                self._get_or_build_first_pass_segment(pending_segment)  # Fills _failed_segments.
        if not self._failed_segments:
            return None
        retry_pass = RetryPass(
            failed_segments=self._failed_segments,
            model=self._model,
            decoding=self.decoding,
            output_options=self.output_options,
            context=self._context,
        )
        self._retry_passes |= dict.fromkeys(self._failed_segments, retry_pass)
        self._failed_segments = {}
        return retry_pass.job

    def build_translations(self) -> list[TranslatedParts]:
        """Return each text's segments and the strings between them. The jobs must be done."""
        return [list(self._iter_translated_parts(parts)) for parts in self.parts_by_text]

    def get_final_text(self, pending_segment: PendingSegment) -> str | None:
        """Return a segment's translation, or None if it is unfinished or will be retried."""
        if not self._first_pass.is_done(pending_segment):
            return None
        segment = self._get_or_build_first_pass_segment(pending_segment)
        index = pending_segment.job_sequence_index
        if index in self._failed_segments or index in self._retry_passes:
            return None
        return segment.outputs[0].text

    def compute_stable_prefix(
        self, pending_segment: PendingSegment, stable_tokens: list[int]
    ) -> str:
        """Return the text that starts a translation whose output starts with `stable_tokens`."""
        source = pending_segment.source
        if isinstance(source, PreprocessedSegment):
            return self._context.postprocessor.compute_stable_prefix(stable_tokens, source)
        # The tokens may end in the middle of a multibyte character.
        return self.bundle.tokenizer.decode(stable_tokens).rstrip(REPLACEMENT_CHARACTER)

    def _add_texts(self, texts: Sequence[str], request_builder: DecodeRequestBuilder) -> None:
        """Preprocess all texts, so that the limits are checked first, and then fill `job`."""
        source_parts_by_text: dict[int, list[SourcePart]] = {}
        total_segment_count = 0
        for index, text in enumerate(texts):
            try:
                parts, segment_count = self._preprocess_text(text, index, total_segment_count)
            except InvalidArgument as error:
                self._reject_text(index, error)
            else:
                source_parts_by_text[index] = parts
                total_segment_count += segment_count
        for index, parts in source_parts_by_text.items():
            field = f"texts[{index}]"
            try:
                pending_parts = self._first_pass.add_parts(parts, request_builder, field)
            except InvalidArgument as error:
                self._reject_text(index, error)
            else:
                self.parts_by_text[index] = pending_parts
                self._pending_segments |= _index_by_sequence(pending_parts)

    def _preprocess_text(
        self, text: str, text_index: int, previous_segment_count: int
    ) -> tuple[list[SourcePart], int]:
        """Return the parts of `text`, and how many of them are segments."""
        field = f"texts[{text_index}]"
        max_segment_count = (
            MAX_SEGMENT_HYPOTHESES_PER_REQUEST // self.decoding.returned_hypothesis_count
            - previous_segment_count
        )
        parts = []
        segment_count = 0
        for part in self._context.preprocessor.preprocess_text(text, field):
            raise_if_cancelled()
            parts.append(part)
            if not isinstance(part, str):
                segment_count += 1
                if segment_count > max_segment_count:
                    raise self._create_count_error(
                        MAX_SEGMENT_HYPOTHESES_PER_REQUEST, "sentences", actual="more"
                    )
        constraints = self.decoding.constraints
        if constraints and constraints.required and segment_count > 1:
            raise InvalidArgument(
                f"has {segment_count} segments, and constraints.required applies to only one; "
                "use a glossary, or no splitting",
                field,
            )
        return parts, segment_count

    def _reject_text(self, text_index: int, error: InvalidArgument) -> None:
        if not self.output_options.with_per_text_errors:
            raise error
        self.errors_by_text_index[text_index] = error

    def _create_count_error(
        self, max_total_hypotheses: int, unit: str, actual: str
    ) -> InvalidArgument:
        """Return the error for a `unit` count whose hypotheses exceed `max_total_hypotheses`."""
        hypothesis_count = self.decoding.returned_hypothesis_count
        limit = f"{max_total_hypotheses // hypothesis_count} {unit}"
        if hypothesis_count > 1:
            limit += f" with {hypothesis_count} hypotheses each"
        return InvalidArgument(f"a request may have {limit}, not {actual}", "texts")

    def _get_or_build_first_pass_segment(
        self, pending_segment: PendingSegment
    ) -> TranslatedSegment:
        """Return a finished segment. The first call builds it, and decides whether to retry it."""
        job_sequence_index = pending_segment.job_sequence_index
        if job_sequence_index not in self._first_pass_segments:
            segment = self._first_pass.build_translated_segment(pending_segment)
            self._first_pass_segments[job_sequence_index] = segment
            retry_methods = self._retry_policy.select_retry_methods(segment)
            if retry_methods and not self._is_streamed(pending_segment):
                self._failed_segments[job_sequence_index] = FailedSegment(segment, retry_methods)
        return self._first_pass_segments[job_sequence_index]

    def _is_streamed(self, pending_segment: PendingSegment) -> bool:
        """Return whether a prefix of its output may have been sent, which rules out a retry."""
        return bool(self.output_options.on_progress) and can_stream_prefix(pending_segment.source)

    def _iter_translated_parts(self, parts: PendingParts) -> Iterator[str | TranslatedSegment]:
        for part in parts:
            if isinstance(part, str):
                yield part
                continue
            segment = self._get_or_build_first_pass_segment(part)
            if retry_pass := self._retry_passes.get(part.job_sequence_index):
                yield from retry_pass.select_best_translation(part.job_sequence_index, segment)
            else:
                yield segment


def _index_by_sequence(parts: PendingParts) -> dict[int, PendingSegment]:
    segments = (part for part in parts if isinstance(part, PendingSegment))
    return {index: segment for segment in segments for index in segment.job_sequence_indices}
