"""Tests a live experiment: compares the arms' ratings, and checks for sample ratio mismatch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations
from typing import Annotated

import numpy as np
from pydantic import Field

from dragoman.analysis.experiments.cohort_counts import ArmCounts, ExperimentCounts
from dragoman.mt_metrics.bootstrap import SIGNIFICANCE_LEVEL, Estimate, Float64Array
from dragoman.mt_metrics.confidence_sequence import (
    MIN_COHORTS_PER_ARM,
    ProportionCounts,
    compute_cohort_proportions,
    estimate_mean_delta,
    estimate_proportion_delta,
)

SKEW_SIGNIFICANCE_LEVEL = 0.01
# A cohort gets a warning if its requests reach both of these.
HOT_COHORT_MIN_FRACTION = 0.2
HOT_COHORT_MIN_REQUESTS = 50


@dataclass(frozen=True)
class ExperimentArmResult:
    """One arm's results. Rates are means over cohorts, and deltas are from the control.

    Attributes:
        weight: The fraction of cohorts that are assigned to the arm. None for a shadow arm.
        good_rate: The fraction of ratings that are good.
        failure_rate: The fraction of requests with no response: rejected, failed, cancelled or
            still in progress.
        flag_rate: The fraction of sentences with a quality flag.
        latency_seconds: The geometric mean over cohorts. None for a shadow arm, which runs only on
            idle cores.
        latency_ratio: `latency_seconds` over the control's.
    """

    name: str
    model: str
    search_method: Annotated[str, Field(serialization_alias="search")]
    weights_sha256: str
    weight: float | None
    response_count: Annotated[int, Field(serialization_alias="answers")]
    good_count: Annotated[int, Field(serialization_alias="good")]
    bad_count: Annotated[int, Field(serialization_alias="bad")]
    rated_cohort_count: Annotated[int, Field(serialization_alias="rated_cohorts")]
    good_rate: Annotated[float | None, Field(serialization_alias="good_share")]
    failure_rate: Annotated[float | None, Field(serialization_alias="unanswered_share")]
    flag_rate: Annotated[float | None, Field(serialization_alias="flagged_share")]
    latency_seconds: Annotated[float | None, Field(serialization_alias="seconds")]
    good_rate_delta: Annotated[Estimate | None, Field(serialization_alias="good_gain")]
    failure_rate_delta: Annotated[Estimate | None, Field(serialization_alias="unanswered_gain")]
    flag_rate_delta: Annotated[Estimate | None, Field(serialization_alias="flagged_gain")]
    latency_ratio: Annotated[Estimate | None, Field(serialization_alias="seconds_factor")]
    dropped_by_cause: Annotated[dict[str, int], Field(serialization_alias="dropped")]


@dataclass(frozen=True)
class ExperimentResult:
    experiment: str
    version: str
    other_versions: list[str]
    significance_level: Annotated[float, Field(serialization_alias="level")]
    arms: list[ExperimentArmResult]
    warnings: list[str]
    winner: str | None
    verdict: str


def analyze_experiment(
    counts: ExperimentCounts, significance_level: float = SIGNIFICANCE_LEVEL
) -> ExperimentResult:
    """Compare each arm with the control, and name a winner if there is one.

    The winner's good rate is significantly above that of every other live (non-shadow) arm. There
    is no winner if traffic or failures are skewed between the arms. `significance_level` bounds the
    probability of a false winner over any number of calls on growing `counts`.
    """
    control = counts.arms[0]
    live_arms = [arm for arm in counts.arms if arm.cohort_range]
    # The Bonferroni correction, as any two live arms may be compared.
    pairwise_level = significance_level / max(1, math.comb(len(live_arms), 2))
    skew_warnings = [*_check_traffic_skew(live_arms), *_check_failure_skew(live_arms)]
    winner, verdict = _find_winner(live_arms, pairwise_level)
    if winner and skew_warnings:
        winner = None
        verdict = f"No verdict, because the split is skewed. Ignoring the skew: {verdict}"
    return ExperimentResult(
        experiment=counts.experiment,
        version=counts.version,
        other_versions=counts.other_versions,
        significance_level=significance_level,
        arms=[_analyze_arm(arm, control, pairwise_level) for arm in counts.arms],
        warnings=[*skew_warnings, *_iter_data_warnings(counts, live_arms)],
        winner=winner,
        verdict=verdict,
    )


def _get_counts(arm: ArmCounts, counter_name: str) -> Float64Array:
    return arm.cohort_counts[counter_name][arm.cohort_range]


def _count_ratings(arm: ArmCounts) -> ProportionCounts:
    good_counts = _get_counts(arm, "good")
    return good_counts, good_counts + _get_counts(arm, "bad")


def _count_failures(arm: ArmCounts) -> ProportionCounts:
    request_counts = _get_counts(arm, "requests")
    return np.maximum(0, request_counts - _get_counts(arm, "answers")), request_counts


def _count_flags(arm: ArmCounts, control: ArmCounts) -> ProportionCounts:
    cohorts = arm.cohort_range or control.cohort_range  # A shadow is measured on the control's.
    return arm.cohort_counts["flagged_sentences"][cohorts], arm.cohort_counts["sentences"][cohorts]


def _compute_log_latencies(arm: ArmCounts) -> Float64Array:
    total_seconds = _get_counts(arm, "answer_seconds")
    mean_seconds = compute_cohort_proportions(total_seconds, _get_counts(arm, "answers"))
    return np.log(mean_seconds[mean_seconds > 0])


def _analyze_arm(
    arm: ArmCounts, control: ArmCounts, significance_level: float
) -> ExperimentArmResult:
    def estimate_delta(
        arm_counts: ProportionCounts, control_counts: ProportionCounts
    ) -> Estimate | None:
        if arm is control:
            return None
        return estimate_proportion_delta(arm_counts, control_counts, significance_level)

    ratings = _count_ratings(arm)
    failures = _count_failures(arm)
    flags = _count_flags(arm, control)
    good_rates = compute_cohort_proportions(*ratings)
    log_latencies = _compute_log_latencies(arm)
    latency_ratio = None
    if arm is not control:
        control_log_latencies = _compute_log_latencies(control)
        latency_ratio = _estimate_ratio(log_latencies, control_log_latencies, significance_level)
    total_cohort_count = len(arm.cohort_counts["good"])
    return ExperimentArmResult(
        name=arm.name,
        model=arm.model,
        search_method=arm.search_method,
        weights_sha256=arm.weights_sha256,
        weight=len(arm.cohort_range) / total_cohort_count if arm.cohort_range else None,
        response_count=round(arm.cohort_counts["answers"].sum()) + arm.keyless_counts["answers"],
        good_count=round(arm.cohort_counts["good"].sum()),
        bad_count=round(arm.cohort_counts["bad"].sum()),
        rated_cohort_count=len(good_rates),
        good_rate=_compute_mean(good_rates),
        failure_rate=_compute_mean(compute_cohort_proportions(*failures)),
        flag_rate=_compute_mean(compute_cohort_proportions(*flags)),
        latency_seconds=math.exp(log_latencies.mean()) if len(log_latencies) else None,
        good_rate_delta=estimate_delta(ratings, _count_ratings(control)),
        failure_rate_delta=estimate_delta(failures, _count_failures(control)),
        flag_rate_delta=estimate_delta(flags, _count_flags(control, control)),
        latency_ratio=latency_ratio,
        dropped_by_cause=dict(arm.dropped_by_cause),
    )


def _estimate_ratio(
    arm_logs: Float64Array, control_logs: Float64Array, significance_level: float
) -> Estimate | None:
    """Estimate a ratio of geometric means from the logarithms of the cohorts' values."""
    if not len(arm_logs) or not len(control_logs):
        return None
    delta = estimate_mean_delta(arm_logs, control_logs, significance_level)
    return Estimate(
        value=math.exp(delta.value),
        low=None if delta.low is None else math.exp(delta.low),
        high=None if delta.high is None else math.exp(delta.high),
    )


def _find_winner(live_arms: list[ArmCounts], significance_level: float) -> tuple[str | None, str]:
    """Return the winner's name, if there is one, and the verdict."""
    if len(live_arms) == 1:
        return None, "No verdict: only one arm serves callers, and shadow arms get no ratings."
    good_rates = {arm.name: compute_cohort_proportions(*_count_ratings(arm)) for arm in live_arms}
    least_rated_name = min(good_rates, key=lambda name: len(good_rates[name]))
    cohort_count = len(good_rates[least_rated_name])
    if cohort_count < MIN_COHORTS_PER_ARM:
        return None, (
            f"Not enough data: {least_rated_name} has ratings from {cohort_count} cohorts of "
            f"callers, and each arm needs {MIN_COHORTS_PER_ARM}."
        )
    leader, *other_arms = sorted(live_arms, key=lambda arm: -good_rates[arm.name].mean())
    leader_ratings = _count_ratings(leader)
    margins = []
    for arm in other_arms:
        delta = estimate_proportion_delta(leader_ratings, _count_ratings(arm), significance_level)
        assert delta is not None  # Both arms have ratings.
        margin = _format_margin(leader, arm, delta)
        if not delta.excludes_zero:
            return None, f"Not enough data to name a winner: {margin}."
        margins.append(margin)
    return leader.name, f"{leader.name} wins: {margins[0]}."


def _format_margin(leader: ArmCounts, other_arm: ArmCounts, delta: Estimate) -> str:
    low = -1 if delta.low is None else max(-1, delta.low)
    high = 1 if delta.high is None else min(1, delta.high)
    return (
        f"{leader.name} ({leader.model}; {leader.search_method}) is rated good "
        f"{100 * delta.value:.1f} percentage points more often than {other_arm.name} "
        f"({other_arm.model}; {other_arm.search_method}), with a confidence interval of "
        f"{100 * low:.1f} to {100 * high:.1f}"
    )


def _check_traffic_skew(live_arms: list[ArmCounts]) -> Iterator[str]:
    """Yield a warning for each arm whose cohorts send more or fewer requests than the control's.

    The test is on ranks, so that one busy caller barely affects it.
    """
    control, *treatments = live_arms
    request_counts = sum(
        (arm.cohort_counts["requests"] for arm in treatments), control.cohort_counts["requests"]
    )
    cohort_count = len(request_counts)
    sorted_counts = np.sort(request_counts)
    low_ranks = np.searchsorted(sorted_counts, request_counts, "left")
    high_ranks = np.searchsorted(sorted_counts, request_counts, "right")
    midranks = (low_ranks + high_ranks) / (2 * cohort_count)  # From 0 to 1.
    for arm in treatments:
        level = SKEW_SIGNIFICANCE_LEVEL / len(treatments)
        delta = estimate_mean_delta(
            midranks[arm.cohort_range], midranks[control.cohort_range], level
        )
        if delta.excludes_zero:
            request_fraction = request_counts[arm.cohort_range].sum() / request_counts.sum()
            weight = len(arm.cohort_range) / cohort_count
            yield (
                f"The split is skewed: {arm.name} received {request_fraction:.0%} of the requests "
                f"at a weight of {weight:.0%}, and its traffic per cohort differs from "
                f"{control.name}'s. Check whether an arm makes callers leave or retry."
            )


def _check_failure_skew(live_arms: list[ArmCounts]) -> Iterator[str]:
    """Yield a warning for each arm that fails more often than another.

    A failed request gets no rating, so failing on hard inputs would raise an arm's good rate.
    """
    for arm, other_arm in permutations(live_arms, 2):
        level = SKEW_SIGNIFICANCE_LEVEL / math.comb(len(live_arms), 2)
        delta = estimate_proportion_delta(_count_failures(arm), _count_failures(other_arm), level)
        if delta and delta.excludes_zero and delta.value > 0:
            yield (
                f"The split is skewed: the rate of requests with no response is "
                f"{100 * delta.value:.1f} percentage points higher for {arm.name} than for "
                f"{other_arm.name}. Check it for errors and timeouts."
            )


def _iter_data_warnings(counts: ExperimentCounts, live_arms: list[ArmCounts]) -> Iterator[str]:
    """Yield the warnings that do not invalidate the verdict."""
    if not counts.covers_start:
        yield (
            "The totals may be incomplete. This version started before the oldest data within "
            "Prometheus's retention period and --look-back, so any replica that stopped before "
            "then is not counted."
        )
    total_requests = sum(arm.cohort_counts["requests"].sum() for arm in live_arms)
    hot_cohort_threshold = max(HOT_COHORT_MIN_REQUESTS, HOT_COHORT_MIN_FRACTION * total_requests)
    for arm in live_arms:
        max_requests = arm.cohort_counts["requests"].max()
        if max_requests >= hot_cohort_threshold:
            yield (
                f"Traffic is skewed: one cohort of {arm.name} sent "
                f"{max_requests / total_requests:.0%} of all requests, but has the same weight as "
                "any other. Check whether many callers share one caller_key."
            )
    control = live_arms[0]
    keyless_counts = control.keyless_counts
    if keyless_counts["requests"]:
        rating_count = keyless_counts["good"] + keyless_counts["bad"]
        yield (
            f"Requests with no caller_key go to {control.name} and are excluded from the analysis: "
            f"{keyless_counts['requests']} requests and {rating_count} ratings so far."
        )
    if counts.other_running_versions:
        yield f"Replicas now run other versions: {', '.join(counts.other_running_versions)}."


def _compute_mean(values: Float64Array) -> float | None:
    return float(values.mean()) if len(values) else None
