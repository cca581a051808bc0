"""The metrics that `dragoman experiment` reads: totals by cohort, summed over all replicas.

Each has a label for this process, so no series is ever reset, and its last value is its exact
total. Prometheus's increase() would extrapolate, and miss the first event of each series.
"""

import secrets
from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge

from dragoman.pipeline.experiments.experiment import Assignment, Experiment
from dragoman.pipeline.translate.decoding_pass import TranslatedSegment
from dragoman.protocol.formatting import format_decoding

ARM_LABELS = ("experiment", "version", "arm")


class ExperimentMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def create_counter(name: str, help_text: str, *extra_labels: str) -> Counter:
            labels = (*ARM_LABELS, "process", *extra_labels)
            return Counter(f"dragoman_experiment_{name}", help_text, labels, registry=registry)

        self._process_id = secrets.token_hex(6)
        self._requests = create_counter("requests", "Requests assigned to an arm.", "cohort")
        self._responses = create_counter("answers", "Requests that succeeded.", "cohort")
        self._seconds = create_counter("answer_seconds", "Their total latency.", "cohort")
        self._segments = create_counter("sentences", "Sentences translated.", "cohort")
        self._flagged = create_counter("flagged_sentences", "Sentences with a flag.", "cohort")
        self._ratings = create_counter("ratings", "Ratings from Feedback.", "cohort", "rating")
        self._drops = create_counter("dropped_shadows", "Requests that a shadow skipped.", "cause")
        self._arm_start_time = Gauge(
            "dragoman_experiment_arm_start_seconds",
            "When this process last loaded the arm that the labels describe.",
            (*ARM_LABELS, "model", "weights_sha256", "search", "first_cohort", "cohorts"),
            registry=registry,
        )

    def set_experiments(self, experiments: Iterable[Experiment]) -> None:
        self._arm_start_time.clear()
        for experiment in experiments:
            for arm in experiment.arms:
                self._arm_start_time.labels(
                    experiment=experiment.name,
                    version=experiment.version,
                    arm=arm.name,
                    model=arm.bundle.name,
                    weights_sha256=arm.bundle.weights_sha256,
                    search=format_decoding(arm.decoding),
                    first_cohort=arm.cohorts.start,
                    cohorts=len(arm.cohorts),
                ).set_to_current_time()

    def record_request(self, assignment: Assignment) -> None:
        if not assignment.is_study:
            self._requests.labels(*self._get_cohort_labels(assignment)).inc()

    def record_response(
        self, assignment: Assignment, segments: list[TranslatedSegment], seconds: float
    ) -> None:
        if assignment.is_study:
            return
        labels = self._get_cohort_labels(assignment)
        self._responses.labels(*labels).inc()
        self._seconds.labels(*labels).inc(seconds)
        self._segments.labels(*labels).inc(len(segments))
        if flagged_count := sum(bool(segment.flags) for segment in segments):
            self._flagged.labels(*labels).inc(flagged_count)

    def record_rating(self, assignment: Assignment, rating: str) -> None:
        self._ratings.labels(*self._get_cohort_labels(assignment), rating).inc()

    def record_dropped_shadow(self, assignment: Assignment, cause: str) -> None:
        if not assignment.is_study:
            self._drops.labels(*assignment.labels, self._process_id, cause).inc()

    def _get_cohort_labels(self, assignment: Assignment) -> tuple[str, ...]:
        return *assignment.labels, self._process_id, assignment.cohort_label
