"""Anytime-valid confidence intervals for the difference between two arms of a live experiment.

The unit of analysis is the cohort of callers, because cohorts are what is assigned to arms. Cohorts
have equal weight, whatever their traffic. The interval is a confidence sequence: it inverts a
mixture likelihood ratio test, here for Student's t (Johari et al., 2017; Lindon et al., 2022), so
it holds simultaneously over any number of interim analyses.
"""

import math

import numpy as np

from dragoman.mt_metrics.bootstrap import Estimate, Float64Array

MIN_COHORTS_PER_ARM = 10  # Only cohorts with data count.
# The effect size for which the interval is narrowest, as a proportion or as a log latency.
EXPECTED_DIFFERENCE = 0.1

# Event counts and total counts, both of shape [cohorts].
ProportionCounts = tuple[Float64Array, Float64Array]


def compute_cohort_proportions(
    event_counts: Float64Array, total_counts: Float64Array
) -> Float64Array:
    """Return `event_counts / total_counts` for the cohorts whose total is not zero."""
    has_data = total_counts > 0
    return event_counts[has_data] / total_counts[has_data]


def estimate_proportion_delta(
    arm: ProportionCounts, control: ProportionCounts, significance_level: float
) -> Estimate | None:
    """Estimate the mean cohort proportion of `arm` minus that of `control`.

    Returns None if either has no data.
    """
    arm_proportions = compute_cohort_proportions(*arm)
    control_proportions = compute_cohort_proportions(*control)
    if not len(arm_proportions) or not len(control_proportions):
        return None
    # Cohorts that all agree so far still have the variance of their Bernoulli trials. Smoothing
    # keeps that variance above zero.
    total_counts = np.concatenate([arm[1], control[1]])
    smoothed_sum = arm_proportions.sum() + control_proportions.sum() + 1 / total_counts.max()
    smoothed_count = len(arm_proportions) + len(control_proportions) + 2 / total_counts.max()
    pooled_proportion = smoothed_sum / smoothed_count
    mean_inverse_total = float(np.mean(1 / total_counts[total_counts > 0]))
    min_variance = pooled_proportion * (1 - pooled_proportion) * mean_inverse_total
    return estimate_mean_delta(
        arm_proportions, control_proportions, significance_level, min_variance
    )


def estimate_mean_delta(
    arm: Float64Array, control: Float64Array, significance_level: float, min_variance: float = 1e-12
) -> Estimate:
    """Estimate the mean of `arm` minus the mean of `control`.

    Args:
        arm: A value for each of the arm's cohorts.
        control: A value for each of the control's cohorts.
        significance_level: The probability that the interval ever excludes the true difference.
        min_variance: A lower bound on the variance between an arm's cohorts.

    Returns:
        The difference. It has no interval if there are too few cohorts to bound it.
    """
    cohort_counts = np.array([len(arm), len(control)])
    delta = float(arm.mean() - control.mean())
    if cohort_counts.min() < MIN_COHORTS_PER_ARM:
        return Estimate(delta)
    sample_variances = np.maximum([arm.var(ddof=1), control.var(ddof=1)], min_variance)
    # A small arm can underestimate its variance. Under the null hypothesis, both have the same.
    pooled_variance = np.average(sample_variances, weights=cohort_counts - 1)
    mean_variances = np.maximum(sample_variances, pooled_variance) / cohort_counts
    variance = float(mean_variances.sum())
    # The Welch-Satterthwaite equation.
    degrees_of_freedom = variance**2 / float(np.sum(mean_variances**2 / (cohort_counts - 1)))
    shrinkage = variance / (variance + EXPECTED_DIFFERENCE**2)
    threshold = (significance_level**2 * shrinkage) ** (-1 / (degrees_of_freedom + 1))
    if threshold * shrinkage >= 1:
        return Estimate(delta)
    radius = math.sqrt(
        variance * degrees_of_freedom * (threshold - 1) / (1 - threshold * shrinkage)
    )
    return Estimate(delta, low=delta - radius, high=delta + radius)
