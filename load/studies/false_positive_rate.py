"""Simulate the false positive rate and the power of the online and offline significance tests.

Example: python -m load.studies.false_positive_rate --test-set newstest2013
"""

from argparse import ArgumentParser
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dragoman.analysis.experiments.cohort_counts import (
    ArmCounts,
    ExperimentCounts,
    create_zero_counts,
)
from dragoman.analysis.experiments.significance import analyze_experiment
from dragoman.client import LocalClient, Sample
from dragoman.mt_metrics.bleu_chrf import CorpusMetrics, MetricStatistics, score_system
from dragoman.mt_metrics.system_ranking import rank_systems
from load.support.harness import read_lines

# A caller's probability of a good rating is drawn from a beta distribution. It is then multiplied
# by ACTIVE_CALLER_GOOD_RATE_FACTOR if the caller's activity is above ACTIVE_CALLER_QUANTILE.
GOOD_RATE_CONCENTRATION = 5
ACTIVE_CALLER_QUANTILE = 0.99
ACTIVE_CALLER_GOOD_RATE_FACTOR = 0.6
TOP_CALLER_GOOD_RATE = 0.05

MIN_Z_TEST_RATINGS = 30
Z_CRITICAL_VALUE = 1.96  # Two-sided, at the 5% level.
POWER_TRIAL_DIVISOR = 10  # A case with a real difference runs this many times fewer trials.

SAMPLED_SYSTEM_COUNT = 6
SAMPLING_TEMPERATURE = 0.6
OFFLINE_CASES = ((2, 30), (2, 100), (2, 1000), (4, 100))  # Arm count, sentence count.


class SimulatedCallers(NamedTuple):
    """Callers who differ in activity and in rating bias. The most active rate the lowest.

    Attributes:
        cohort_counts: The number of cohorts in each arm.
        ratings_per_analysis: The mean number of ratings between two interim analyses.
        activity_log_std: The standard deviation of the logarithm of a caller's activity.
        top_caller_fraction: An additional fraction of all ratings that comes from one caller.
        base_good_rate: The mean probability of a good rating.
        good_rate_delta: The true effect, which is added to that probability in the last arm.
    """

    cohort_counts: tuple[int, ...] = (100, 100)
    caller_count: int = 2000
    ratings_per_analysis: int = 100
    activity_log_std: float = 2
    top_caller_fraction: float = 0
    base_good_rate: float = 0.7
    good_rate_delta: float = 0


class TrialResult(NamedTuple):
    """The result of one simulated experiment, over all of its interim analyses.

    Attributes:
        first_winner_analysis: The 1-based number of the first analysis that declared a winner.
        was_skewed: Whether any analysis warned of a sample ratio mismatch.
        was_z_test_significant: Whether the usual z-test, which treats ratings as independent, was
            significant in any analysis.
    """

    first_winner_analysis: int | None
    was_skewed: bool
    was_z_test_significant: bool


ONLINE_CASES = {
    "even callers": SimulatedCallers(activity_log_std=0),
    "uneven callers": SimulatedCallers(),
    "one caller sends half": SimulatedCallers(top_caller_fraction=0.5),
    "weights 95 to 5": SimulatedCallers(
        cohort_counts=(190, 10), top_caller_fraction=0.5, base_good_rate=0.9
    ),
    "30 callers": SimulatedCallers(caller_count=30),
    "four arms": SimulatedCallers(cohort_counts=(50, 50, 50, 50)),
    "10 points better": SimulatedCallers(good_rate_delta=0.1),
    "3 points better, 100,000 callers": SimulatedCallers(
        good_rate_delta=0.03, caller_count=100_000, ratings_per_analysis=1000
    ),
}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument(
        "--test-set", type=Path, help="for the offline test: a path without its .en or .de suffix"
    )
    parser.add_argument("--trials", type=int, default=500, help="simulated experiments per case")
    parser.add_argument(
        "--looks", type=int, default=168, help="interim analyses per trial; 0 skips the online test"
    )
    options = parser.parse_args()
    rng = np.random.default_rng(0)
    if options.looks:
        print_online_results(options.trials, options.looks, rng)
    if options.test_set:
        print_offline_results(options.test_set, options.trials, rng)


def print_online_results(
    max_trial_count: int, interim_analysis_count: int, rng: np.random.Generator
) -> None:
    for name, callers in ONLINE_CASES.items():
        trial_count = max_trial_count
        if callers.good_rate_delta:
            trial_count //= POWER_TRIAL_DIVISOR
        trials = [
            simulate_live_experiment(callers, interim_analysis_count, rng)
            for _ in range(trial_count)
        ]
        winning_analyses = [
            trial.first_winner_analysis for trial in trials if trial.first_winner_analysis
        ]
        skewed_rate = np.mean([trial.was_skewed for trial in trials])
        z_test_rate = np.mean([trial.was_z_test_significant for trial in trials])
        median_ratings = "no"
        if winning_analyses:
            median_ratings = f"{np.median(winning_analyses) * callers.ratings_per_analysis:.0f}"
        print(
            f"{name}: a winner in {len(winning_analyses) / trial_count:.1%}, after a median of "
            f"{median_ratings} ratings; skewed in {skewed_rate:.1%}; by z-test {z_test_rate:.1%}",
            flush=True,
        )


def print_offline_results(test_set: Path, trial_count: int, rng: np.random.Generator) -> None:
    sources = read_lines(Path(f"{test_set}.en"))
    references = read_lines(Path(f"{test_set}.de"))
    output_scores = []
    with LocalClient() as client:
        for seed in range(SAMPLED_SYSTEM_COUNT):
            strategy = Sample(seed=seed, temperature=SAMPLING_TEMPERATURE)
            response = client.translate(sources, strategy=strategy, raw=True)
            outputs = [translation.text for translation in response.translations]
            output_scores.append(score_system(outputs, [references], "de"))
    for arm_count, sentence_count in OFFLINE_CASES:
        rate = simulate_offline_false_positive_rate(
            output_scores, arm_count, sentence_count, trial_count, rng
        )
        print(f"{arm_count} arms on {sentence_count} sentences: a winner in {rate:.1%}", flush=True)


def simulate_live_experiment(
    callers: SimulatedCallers, interim_analysis_count: int, rng: np.random.Generator
) -> TrialResult:
    """Simulate one A/B experiment, analyzing the cumulative counts after each batch of ratings."""
    cohort_count = sum(callers.cohort_counts)
    arms = _create_empty_arms(callers.cohort_counts)
    caller_cohorts = rng.integers(cohort_count, size=callers.caller_count)
    activities, good_rates = _sample_caller_behavior(callers, rng)
    is_in_last_arm = caller_cohorts >= arms[-1].cohort_range.start
    good_rates[is_in_last_arm] += callers.good_rate_delta
    good_rates = np.minimum(1, good_rates)

    first_winner_analysis = None
    was_skewed = False
    was_z_test_significant = False
    for analysis_number in range(1, interim_analysis_count + 1):
        rating_counts = rng.poisson(callers.ratings_per_analysis * activities)
        good_counts = rng.binomial(rating_counts, good_rates)
        increments = {
            "good": good_counts,
            "bad": rating_counts - good_counts,
            "requests": rating_counts,
            "answers": rating_counts,
        }
        for arm in arms:
            cohorts = arm.cohort_range
            is_in_arm = (cohorts.start <= caller_cohorts) & (caller_cohorts < cohorts.stop)
            for counter_name, caller_counts in increments.items():
                arm.cohort_counts[counter_name] += np.bincount(
                    caller_cohorts, weights=caller_counts * is_in_arm, minlength=cohort_count
                )

        counts = ExperimentCounts(
            "simulated", version="", arms=arms, other_versions=[], other_running_versions=[]
        )
        result = analyze_experiment(counts)
        if result.winner and first_winner_analysis is None:
            first_winner_analysis = analysis_number
        was_skewed |= any("split is skewed" in warning for warning in result.warnings)
        control, treatment = result.arms[:2]
        was_z_test_significant |= _is_z_test_significant(
            control.good_count, control.bad_count, treatment.good_count, treatment.bad_count
        )
    return TrialResult(first_winner_analysis, was_skewed, was_z_test_significant)


def simulate_offline_false_positive_rate(
    output_scores: list[CorpusMetrics],
    arm_count: int,
    sentence_count: int,
    trial_count: int,
    rng: np.random.Generator,
) -> float:
    """Return the fraction of trials in which `rank_systems` finds a winner among equal arms.

    Each arm's output for a sentence comes from a random one of the systems in `output_scores`, so
    the null hypothesis is true.
    """
    bleu_by_system = [scores.bleu for scores in output_scores]
    chrf_by_system = [scores.chrf for scores in output_scores]

    def sample_arm(sentence_indices: np.ndarray) -> CorpusMetrics:
        system_indices = rng.integers(len(output_scores), size=sentence_count)
        return CorpusMetrics(
            bleu=_gather_statistics(bleu_by_system, system_indices, sentence_indices),
            chrf=_gather_statistics(chrf_by_system, system_indices, sentence_indices),
        )

    corpus_size = len(bleu_by_system[0].sentence_statistics)
    winner_count = 0
    for _ in range(trial_count):
        sentence_indices = rng.integers(corpus_size, size=sentence_count)
        arms = {f"arm{index}": sample_arm(sentence_indices) for index in range(arm_count)}
        if rank_systems(arms, arms["arm0"]).winner is not None:
            winner_count += 1
    return winner_count / trial_count


def _create_empty_arms(cohort_counts: tuple[int, ...]) -> list[ArmCounts]:
    boundaries = np.cumsum([0, *cohort_counts]).tolist()
    return [
        ArmCounts(
            name=f"arm{start}",
            model="",
            search_method="",
            weights_sha256="",
            cohort_range=range(start, stop),
            cohort_counts=create_zero_counts(sum(cohort_counts)),
        )
        for start, stop in pairwise(boundaries)
    ]


def _sample_caller_behavior(
    callers: SimulatedCallers, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return each caller's fraction of all ratings, and its probability of a good rating."""
    activities = rng.lognormal(0, callers.activity_log_std, callers.caller_count)
    alpha = GOOD_RATE_CONCENTRATION * callers.base_good_rate
    beta = GOOD_RATE_CONCENTRATION * (1 - callers.base_good_rate)
    good_rates = rng.beta(alpha, beta, callers.caller_count)
    is_highly_active = activities > np.quantile(activities, ACTIVE_CALLER_QUANTILE)
    good_rates[is_highly_active] *= ACTIVE_CALLER_GOOD_RATE_FACTOR
    activities *= (1 - callers.top_caller_fraction) / activities.sum()
    activities[0] += callers.top_caller_fraction
    good_rates[0] = TOP_CALLER_GOOD_RATE
    return activities, good_rates


def _gather_statistics(
    systems: list[MetricStatistics], system_indices: np.ndarray, sentence_indices: np.ndarray
) -> MetricStatistics:
    # [systems, sentences, statistics]
    statistics = np.array([system.sentence_statistics for system in systems])
    return MetricStatistics(systems[0].metric, statistics[system_indices, sentence_indices])


def _is_z_test_significant(good_a: int, bad_a: int, good_b: int, bad_b: int) -> bool:
    """Apply the pooled two-proportion z-test to the rating counts of arms A and B."""
    total_a = good_a + bad_a
    total_b = good_b + bad_b
    if min(total_a, total_b) < MIN_Z_TEST_RATINGS:
        return False
    pooled_rate = (good_a + good_b) / (total_a + total_b)
    if not 0 < pooled_rate < 1:
        return False
    standard_error = (pooled_rate * (1 - pooled_rate) * (1 / total_a + 1 / total_b)) ** 0.5
    return bool(abs(good_a / total_a - good_b / total_b) > Z_CRITICAL_VALUE * standard_error)


if __name__ == "__main__":
    main()
