"""Builds the engine's decode requests from source segments and a request's options."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from dragoman.bundle.loader import Bundle
from dragoman.bundle.tasks import ModelTask
from dragoman.decoding.constraints.constraint_processor import ConstraintProcessor
from dragoman.decoding.params import (
    MAX_OUTPUT_TOKENS,
    BeamParams,
    ConstraintParams,
    DecodingParams,
    ExactParams,
    GreedyParams,
    SamplingParams,
)
from dragoman.decoding.search.base import DecodeRequest
from dragoman.errors import InvalidArgument
from dragoman.runtime.device import MAX_SHORTLIST_BEAM_SIZE
from dragoman.runtime.model import LoadedModel
from dragoman.text.preprocess.segment import PlaceholderSpan, PreprocessedSegment, SourceSegment
from dragoman.text.tokenization import require_attention

# A wider search records attention only if the request asks for it, as it takes too much memory.
MAX_ROWS_WITH_ATTENTION = 64
TAGGED_PHRASE_DECODING = DecodingParams(greedy=GreedyParams())


class OutputOptions(NamedTuple):
    """What a translation reports besides its text, and how it is delivered.

    Attributes:
        with_token_scores: Whether to return each token's log-probability.
        with_alignment: Whether to return each token's alignment to the source.
        with_per_text_errors: If True, a text that exceeds a limit gets its own error, and the
            request succeeds.
        on_progress: Called on a worker thread with a `job_sequence_index` and its stable prefix.
    """

    with_token_scores: bool = False
    with_alignment: bool = False
    with_per_text_errors: bool = False
    on_progress: Callable[[int, list[int]], None] | None = None


class DecodeRequestBuilder:
    """Builds the decode requests of one API request. Equal constraints share one processor."""

    def __init__(
        self,
        bundle: Bundle,
        task: ModelTask,
        decoding: DecodingParams,
        output_options: OutputOptions,
    ) -> None:
        """Raises InvalidArgument if the model cannot run `decoding` with `output_options`."""
        self._bundle = bundle
        self._task = task
        self._decoding = decoding
        self._output_options = output_options
        self._search_params = decoding.search_params
        if output_options.with_alignment:
            require_attention(bundle, "alignment")
        if isinstance(self._search_params, BeamParams) and self._search_params.coverage_penalty:
            beam_field = "decoding.mbr.beam" if decoding.mbr else "decoding.beam"
            require_attention(bundle, f"{beam_field}.coverage_penalty")
        has_attention = bundle.manifest.has_attention
        self._can_record_attention = has_attention and _is_within_attention_row_limit(
            self._search_params
        )
        # The key is the prefix, followed by the required phrases.
        self._constraint_processors: dict[tuple[str, ...], ConstraintProcessor] = {}
        # Validates the constraints even if the request has no texts.
        self._get_constraint_processor(placeholder_spans=(), is_first_segment=True)

    def select_model_variant(self, model: LoadedModel) -> LoadedModel:
        """Return the model's shortlist variant if it can serve the request, or else `model`.

        The choice does not depend on the texts, so each gets the same output in any request.
        """
        decoding = self._decoding
        options = self._output_options
        variant = model.shortlist_variant
        if not variant or options.with_alignment:
            return model
        if not decoding.can_use_shortlist(MAX_SHORTLIST_BEAM_SIZE):
            return model
        if not variant.has_approximate_scores:
            # An exact shortlist, as on CUDA, has no spare tokens to replace disallowed ones.
            return model if decoding.constraints else variant
        if decoding.exact_scores or options.with_token_scores or decoding.is_map_search:
            return model
        # An approximate shortlist is fitted to translations, and validated on no other task.
        return variant if self._task.language_pair else model

    def build_segment_request(
        self, segment: SourceSegment, is_first_segment: bool, job_sequence_index: int
    ) -> DecodeRequest[object]:
        """Return the decode request for `segment`.

        Args:
            segment: The source to decode.
            is_first_segment: Whether it starts its text. Only then does a forced prefix apply.
            job_sequence_index: Its index in the job, which `on_progress` receives.

        Raises:
            InvalidArgument: If the constraints cannot be met once their spans are masked.
        """
        decoding = self._decoding
        options = self._output_options
        placeholder_spans = (
            segment.placeholder_spans if isinstance(segment, PreprocessedSegment) else ()
        )
        constraint_processor = self._get_constraint_processor(placeholder_spans, is_first_segment)
        required_token_count = (
            constraint_processor.required_token_count if constraint_processor else 0
        )
        task_prefix_length = len(self._task.prefix_tokens)
        source_length = len(segment.tokens) - task_prefix_length
        on_progress = (
            partial(options.on_progress, job_sequence_index) if options.on_progress else None
        )
        return DecodeRequest(
            source_tokens=segment.tokens,
            search_params=self._search_params,
            min_length=decoding.min_length,
            max_length=decoding.compute_max_length(source_length, required_token_count),
            constraint_processor=constraint_processor,
            mbr_params=decoding.mbr,
            with_token_scores=options.with_token_scores,
            with_alignment=options.with_alignment or self._needs_alignment(segment),
            on_progress=on_progress,
            task_prefix_length=task_prefix_length,
            with_coverage=self._needs_coverage(segment),
        )

    def build_tagged_phrase_request(self, source_tokens: list[int]) -> DecodeRequest[object]:
        """Return a greedy request for a tagged phrase, whose output helps to align its tags."""
        task_prefix_length = len(self._task.prefix_tokens)
        return DecodeRequest(
            source_tokens=source_tokens,
            search_params=TAGGED_PHRASE_DECODING.search_params,
            min_length=1,
            max_length=TAGGED_PHRASE_DECODING.compute_max_length(
                len(source_tokens) - task_prefix_length
            ),
            task_prefix_length=task_prefix_length,
        )

    def _needs_coverage(self, segment: SourceSegment) -> bool:
        """The adequacy check uses coverage if there is no lexicon. A raw request skips its cost."""
        return (
            isinstance(segment, PreprocessedSegment)
            and self._can_record_attention
            and not self._bundle.lexicon
        )

    def _needs_alignment(self, segment: SourceSegment) -> bool:
        """Postprocessing uses the alignment to insert tags, and any span that the model drops."""
        return (
            isinstance(segment, PreprocessedSegment)
            and self._can_record_attention
            and bool(segment.tag_tree or segment.placeholder_spans)
        )

    def _get_constraint_processor(
        self, placeholder_spans: Sequence[PlaceholderSpan], is_first_segment: bool
    ) -> ConstraintProcessor | None:
        """Return a segment's constraints, with placeholders for the protected spans they name."""
        constraints = self._decoding.constraints
        if not constraints:
            return None
        prefix = constraints.prefix if is_first_segment else ""
        phrases = [prefix, *constraints.required]
        for span in placeholder_spans:
            phrases = [phrase.replace(span.target_text, span.placeholder, 1) for phrase in phrases]
        key = tuple(phrases)
        if key not in self._constraint_processors:
            masked = constraints.model_copy(update={"prefix": key[0], "required": key[1:]})
            self._constraint_processors[key] = self._create_constraint_processor(masked)
        return self._constraint_processors[key]

    def _create_constraint_processor(self, constraints: ConstraintParams) -> ConstraintProcessor:
        processor = ConstraintProcessor(constraints, self._bundle.tokenizer, self._search_params)
        max_length = self._decoding.max_length or MAX_OUTPUT_TOKENS
        if processor.min_output_tokens > max_length:
            raise InvalidArgument(
                f"the prefix or a required phrase has {processor.min_output_tokens} tokens, "
                f"and max_length is {max_length}",
                "decoding.constraints",
            )
        return processor


def check_decoding_is_supported(bundle: Bundle, task: ModelTask, decoding: DecodingParams) -> None:
    """Raise InvalidArgument if the model cannot run `decoding` on any text."""
    DecodeRequestBuilder(bundle, task, decoding, OutputOptions())


def _is_within_attention_row_limit(
    search_params: BeamParams | SamplingParams | ExactParams,
) -> bool:
    if isinstance(search_params, ExactParams):
        return False
    row_count = search_params.size if isinstance(search_params, BeamParams) else search_params.n
    return row_count <= MAX_ROWS_WITH_ATTENTION
