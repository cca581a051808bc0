"""The Prometheus metrics. No label value comes from a client, so their cardinality is bounded."""

import collections
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Literal, NamedTuple, Self

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from dragoman.bundle.loader import Bundle
from dragoman.decoding.params import BeamParams
from dragoman.engine.scheduler import Scheduler
from dragoman.pipeline.experiments.experiment import Assignment
from dragoman.pipeline.translate.decoding_pass import TranslatedSegment
from dragoman.pipeline.translate.operation import TranslateOperation
from dragoman.text.language_id.language_aware_preprocessor import PassThroughText
from dragoman.text.quality.flags import QualityFlag
from dragoman.v1 import translation_pb2 as pb

TIME_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
LENGTH_RATIO_BUCKETS = (0, 0.25, 0.5, 0.7, 0.8, 0.9, 1, 1.1, 1.2, 1.3, 1.5, 2, 3, 5)
ROW_BUCKETS = tuple(2**power for power in range(13))
BEAM_LABELS_BY_MAX_SIZE = {0: "none", 1: "1", 4: "2-4", 16: "5-16", 64: "17-64", 1000: "65+"}

TRAFFIC_LABELS = ("traffic", "experiment", "version", "arm")  # In the order of TrafficLabels.
REQUEST_LABELS = ("model", "strategy", *TRAFFIC_LABELS)
SEGMENT_LABELS = ("model", "language_pair", "strategy", "beam_size", *TRAFFIC_LABELS)

# The name and the help text of each flag's counter.
FLAG_COUNTERS = {
    QualityFlag.EMPTY: ("empty_outputs", "Sentences with an empty output."),
    QualityFlag.CUT_OFF: ("cut_off_outputs", "Sentences truncated at the maximum length."),
    QualityFlag.REPEATED: ("repeating_outputs", "Sentences whose output repeats itself."),
    QualityFlag.SOURCE_TOO_LONG: ("overlong_sources", "Sources longer than any in training."),
    QualityFlag.CONSTRAINT_UNMET: ("unmet_constraints", "Outputs that violate a constraint."),
    QualityFlag.UNPROVED: ("unproved_outputs", "Exact searches that reached max_expansions."),
    QualityFlag.UNKNOWN_PIECE: ("unknown_pieces", "Sentences with an unknown token."),
    QualityFlag.TOO_SHORT: ("too_short_outputs", "Outputs far shorter than their source."),
    QualityFlag.TOO_LONG: ("too_long_outputs", "Outputs far longer than their source."),
    QualityFlag.UNTRANSLATED: ("untranslated_outputs", "Outputs that copy their source."),
    QualityFlag.NUMBER_CHANGED: ("changed_numbers", "Outputs with a wrong number, time or unit."),
    QualityFlag.SPAN_REPAIRED: ("repaired_spans", "Outputs that lost or repeated a placeholder."),
    QualityFlag.LOW_COVERAGE: ("low_coverage_outputs", "Outputs that omit or invent text."),
    QualityFlag.WRONG_LANGUAGE: ("wrong_language_sources", "Sentences in a third language."),
}

type ReloadOutcome = Literal["done", "failed"]


class TrafficLabels(NamedTuple):
    """The values of TRAFFIC_LABELS, which say why a request ran. Alerts use only live traffic."""

    traffic_type: Literal["live", "study", "shadow"]
    experiment_name: str = ""
    experiment_version: str = ""
    arm_name: str = ""

    @classmethod
    def from_assignment(cls, assignment: Assignment | None, is_study: bool) -> Self:
        experiment_labels = assignment.labels if assignment else ()
        if assignment and assignment.arm.is_shadow:
            return cls("shadow", *experiment_labels)
        return cls("study" if is_study else "live", *experiment_labels)


class Metrics:
    """All metrics but those of experiments, in one `registry`. It is thread-safe."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        # `labels` costs more than the increment that follows it.
        self._get_series = cache(lambda metric, *labels: metric.labels(*labels))
        self._requests = self._create_counter(
            "requests", "Calls, by gRPC status.", ("method", "model", "status")
        )
        self._request_seconds = self._create_histogram(
            "request_seconds", "Request latency.", REQUEST_LABELS, TIME_BUCKETS
        )
        self._queue_seconds = self._create_histogram(
            "queue_seconds", "Time until a request starts decoding.", REQUEST_LABELS, TIME_BUCKETS
        )
        self._batch_rows = self._create_histogram(
            "batch_rows", "Hypotheses in a decoder step.", ["model"], ROW_BUCKETS
        )
        self._source_tokens = self._create_counter(
            "source_tokens", "Source tokens, with end tokens.", SEGMENT_LABELS
        )
        self._output_tokens = self._create_counter(
            "output_tokens", "Tokens of the best outputs, with end tokens.", SEGMENT_LABELS
        )
        self._retried_segments = self._create_counter(
            "retried_sentences", "Sentences translated again after a failed check.", SEGMENT_LABELS
        )
        self._pass_through_segments = self._create_counter(
            "passed_through_sentences", "Sentences already in the target language.", SEGMENT_LABELS
        )
        self._length_ratio = self._create_histogram(
            "output_length_ratio",
            "Output characters per source character.",
            SEGMENT_LABELS,
            LENGTH_RATIO_BUCKETS,
        )
        self._reloads = self._create_counter(
            "reloads", "Reloads of changed files, by outcome.", ("part", "outcome")
        )
        self._model_info = self._create_gauge(
            "model_info", "The models in service.", ("model", "weights_sha256")
        )
        self._max_queue_seconds = self._create_gauge(
            "max_queue_seconds", "The max_queue_seconds setting."
        )
        self._flag_counters = {
            flag: self._create_counter(name, help_text, SEGMENT_LABELS)
            for flag, (name, help_text) in FLAG_COUNTERS.items()
        }

    def register_scheduler_gauges(self, schedulers: Sequence[Scheduler]) -> None:
        """Add gauges that sum a value over `schedulers` at each scrape."""

        def register_gauge(name: str, help_text: str, read: Callable[[Scheduler], float]) -> None:
            self._create_gauge(name, help_text).set_function(lambda: sum(map(read, schedulers)))

        register_gauge(
            "queued_sentences",
            "Sentences that wait to start.",
            lambda scheduler: scheduler.queued_sequence_count,
        )
        register_gauge(
            "queued_seconds",
            "Estimated seconds of waiting work, per worker.",
            lambda scheduler: scheduler.capped_queued_seconds,
        )
        register_gauge(
            "running_rows",
            "Hypotheses that running sentences may keep.",
            lambda scheduler: scheduler.reserved_row_count,
        )
        register_gauge(
            "reserved_bytes",
            "State cache memory that running sentences may take.",
            lambda scheduler: scheduler.reserved_bytes,
        )

    def set_models(self, bundles: Iterable[Bundle]) -> None:
        self._model_info.clear()
        for bundle in bundles:
            self._model_info.labels(bundle.name, bundle.weights_sha256).set(1)

    def set_max_queue_seconds(self, seconds: float) -> None:
        self._max_queue_seconds.set(seconds)

    def initialize_reload_series(self, target_name: str) -> None:
        """Create the series at 0, or rate() would miss their first increment."""
        for outcome in "done", "failed":
            self._reloads.labels(target_name, outcome)

    def record_reload(self, target_name: str, outcome: ReloadOutcome) -> None:
        self._reloads.labels(target_name, outcome).inc()

    def record_call(self, method: str, model_name: str, status: str) -> None:
        self._get_series(self._requests, method, model_name, status).inc()

    def record_step(self, model_name: str, row_count: int) -> None:
        self._get_series(self._batch_rows, model_name).observe(row_count)

    def record_timing(
        self, timing: pb.Timing, model_name: str, strategy_name: str, traffic: TrafficLabels
    ) -> None:
        labels = model_name, strategy_name, *traffic
        self._get_series(self._request_seconds, *labels).observe(timing.total_seconds)
        self._get_series(self._queue_seconds, *labels).observe(timing.queue_seconds)

    def record_segments(
        self,
        operation: TranslateOperation,
        traffic: TrafficLabels,
        segments: list[TranslatedSegment],
        pass_through_segments: list[PassThroughText],
    ) -> None:
        """Count the tokens, flags and length ratios of a finished translation."""
        labels = *_get_search_labels(operation), *traffic
        source_token_count = sum(len(segment.source.tokens) for segment in segments)
        best_hypotheses = (segment.decode_result.hypotheses[0] for segment in segments)
        output_token_count = sum(len(hypothesis.tokens) + 1 for hypothesis in best_hypotheses)
        self._get_series(self._source_tokens, *labels).inc(source_token_count)
        self._get_series(self._output_tokens, *labels).inc(output_token_count)
        self._get_series(self._retried_segments, *labels).inc(operation.retried_segment_count)

        # Retries prefer a plausible length, and would hide a drift of the model.
        length_ratio = self._get_series(self._length_ratio, *labels)
        for segment in operation.first_pass_segments:
            length_ratio.observe(segment.output_character_count / segment.source_character_count)

        flag_counts = collections.Counter(flag for segment in segments for flag in segment.flags)
        wrong_language_count = sum(
            QualityFlag.WRONG_LANGUAGE in segment.flags for segment in pass_through_segments
        )
        flag_counts[QualityFlag.WRONG_LANGUAGE] += wrong_language_count
        target_language_count = len(pass_through_segments) - wrong_language_count
        self._get_series(self._pass_through_segments, *labels).inc(target_language_count)
        # An increment of 0 creates the series, or rate() would miss its first event.
        for flag, counter in self._flag_counters.items():
            self._get_series(counter, *labels).inc(flag_counts[flag])

    def _create_counter(self, name: str, help_text: str, labels: Iterable[str]) -> Counter:
        return Counter(f"dragoman_{name}", help_text, labels, registry=self.registry)

    def _create_gauge(self, name: str, help_text: str, labels: Iterable[str] = ()) -> Gauge:
        return Gauge(f"dragoman_{name}", help_text, labels, registry=self.registry)

    def _create_histogram(
        self, name: str, help_text: str, labels: Iterable[str], buckets: Sequence[float]
    ) -> Histogram:
        return Histogram(
            f"dragoman_{name}", help_text, labels, registry=self.registry, buckets=buckets
        )


def _get_search_labels(operation: TranslateOperation) -> tuple[str, str, str, str]:
    """Return the values of the labels model, language_pair, strategy and beam_size."""
    decoding = operation.decoding
    search_params = decoding.search_params
    beam_size = search_params.size if isinstance(search_params, BeamParams) else 0
    beam_label = next(
        label for max_size, label in BEAM_LABELS_BY_MAX_SIZE.items() if beam_size <= max_size
    )
    return operation.job.model.bundle.name, str(operation.task), decoding.strategy_name, beam_label
