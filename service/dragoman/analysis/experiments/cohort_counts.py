"""The counters of one version of an experiment, summed over replicas, by arm and cohort."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from dragoman.analysis.experiments.prometheus import MetricSample, PrometheusClient
from dragoman.errors import InvalidArgument
from dragoman.mt_metrics.bootstrap import Float64Array

# As in the metric names `dragoman_experiment_<name>_total`, where an answer is a response.
COUNTER_NAMES = ("requests", "answers", "answer_seconds", "sentences", "flagged_sentences")
RATING_NAMES = ("good", "bad")


@dataclass(frozen=True)
class ArmCounts:
    """One arm's counters, keyed by COUNTER_NAMES and RATING_NAMES.

    Attributes:
        cohort_range: The cohorts that are assigned to the arm. It is empty for a shadow arm.
        cohort_counts: Arrays with an element for every cohort of the experiment.
        keyless_counts: The counters of requests with no `caller_key`, which have no cohort.
        dropped_by_cause: How many of a shadow arm's requests were dropped.
    """

    name: str
    model: str
    search_method: str
    weights_sha256: str
    cohort_range: range
    cohort_counts: dict[str, Float64Array]
    keyless_counts: Counter[str] = field(default_factory=Counter)
    dropped_by_cause: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class ExperimentCounts:
    experiment: str
    version: str
    arms: list[ArmCounts]  # The control is first, and shadow arms are last.
    other_versions: list[str]
    other_running_versions: list[str]
    covers_start: bool = True  # See `PrometheusClient.covers_start`.


def fetch_experiment_counts(
    prometheus: PrometheusClient, experiment_name: str | None, version: str | None
) -> ExperimentCounts:
    """Query the counters of one version of an experiment.

    Args:
        prometheus: The server to query.
        experiment_name: May be None if there is only one experiment.
        version: None selects the most recently started version, preferring a running one.

    Raises:
        InvalidArgument: If the experiment or the version is unknown or ambiguous.
        Unavailable: If a query fails.
    """
    arm_samples = sorted(prometheus.query_arms(), key=lambda sample: -sample.value)  # Newest first.
    experiment_name = _resolve_experiment_name(
        experiment_name, arm_samples, prometheus.lookback_window
    )
    versions = _list_versions(arm_samples, experiment_name)
    running_versions = _list_versions(prometheus.query_arms(running_only=True), experiment_name)
    if not version:
        version = next((name for name in versions if name in running_versions), versions[0])
    if version not in versions:
        description = f"the versions of {experiment_name} are {', '.join(versions)}"
        raise InvalidArgument(description, "--version")

    arm_labels = [
        labels
        for labels, _ in arm_samples
        if labels["experiment"] == experiment_name and labels["version"] == version
    ]
    arms_by_name = _create_arms(arm_labels)
    queried_names = [*COUNTER_NAMES, "ratings", "dropped_shadows"]
    for labels, total in prometheus.query_totals(queried_names, experiment_name, version):
        arm = arms_by_name[labels["arm"]]
        counter_name = labels.get("rating", labels["counter"])
        if "cause" in labels:
            arm.dropped_by_cause[labels["cause"]] += round(total)
        elif labels["cohort"] == "none":
            arm.keyless_counts[counter_name] += round(total)
        else:
            arm.cohort_counts[counter_name][int(labels["cohort"])] += total
    return ExperimentCounts(
        experiment=experiment_name,
        version=version,
        arms=list(arms_by_name.values()),
        other_versions=[name for name in versions if name != version],
        other_running_versions=[name for name in running_versions if name != version],
        covers_start=prometheus.covers_start(experiment_name, version),
    )


def create_zero_counts(cohort_count: int) -> dict[str, Float64Array]:
    """Return an initial value for `ArmCounts.cohort_counts`."""
    return {name: np.zeros(cohort_count) for name in (*COUNTER_NAMES, *RATING_NAMES)}


def _resolve_experiment_name(
    requested_name: str | None, arm_samples: list[MetricSample], lookback_window: str
) -> str:
    names = sorted({sample.labels["experiment"] for sample in arm_samples})
    if not names:
        raise InvalidArgument(
            f"Prometheus has no experiment metrics from the last {lookback_window}; check that it "
            "scrapes the servers' HTTP ports, and that an experiment is configured"
        )
    if not requested_name and len(names) == 1:
        return names[0]
    if requested_name not in names:
        raise InvalidArgument(f"NAME must be one of these experiments: {', '.join(names)}")
    return requested_name


def _list_versions(arm_samples: list[MetricSample], experiment_name: str) -> list[str]:
    versions = [
        labels["version"] for labels, _ in arm_samples if labels["experiment"] == experiment_name
    ]
    return list(dict.fromkeys(versions))


def _create_arms(arm_labels: list[dict[str, str]]) -> dict[str, ArmCounts]:
    """Return arms with zero counts, by name, in the order of `ExperimentCounts.arms`."""
    cohort_counts_by_arm = {labels["arm"]: int(labels["cohorts"]) for labels in arm_labels}
    total_cohort_count = sum(cohort_counts_by_arm.values())
    arms = []
    for labels in arm_labels:
        first_cohort = int(labels["first_cohort"])
        arms.append(
            ArmCounts(
                name=labels["arm"],
                model=labels["model"],
                search_method=labels["search"],
                weights_sha256=labels["weights_sha256"],
                cohort_range=range(first_cohort, first_cohort + int(labels["cohorts"])),
                cohort_counts=create_zero_counts(total_cohort_count),
            )
        )
    arms.sort(key=lambda arm: (not arm.cohort_range, arm.cohort_range.start, arm.name))
    return {arm.name: arm for arm in arms}
