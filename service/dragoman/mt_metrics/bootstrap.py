"""Confidence intervals and paired significance tests by bootstrap resampling (Koehn, 2004)."""

from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

Float64Array = NDArray[np.float64]

SIGNIFICANCE_LEVEL = 0.05
# These two are sacreBLEU's defaults.
RESAMPLE_COUNT = 1000
BOOTSTRAP_SEED = 12345
# Resampling a smaller test set says too little about the population.
MIN_BOOTSTRAP_SENTENCES = 30
MAX_DRAWS_PER_CHUNK = 1 << 20


@dataclass(frozen=True)
class Estimate:
    """A point estimate, with a confidence interval if there is enough data for one."""

    value: float
    low: float | None = None
    high: float | None = None
    p_value: float | None = None  # Only for a difference.

    @property
    def excludes_zero(self) -> bool:
        return self.low is not None and self.high is not None and not self.low <= 0 <= self.high


@dataclass(frozen=True)
class BootstrapDistribution:
    """A statistic of a test set, and its value on each resample.

    Test sets of equal size get the same resamples, so their distributions are paired.
    """

    value: float
    resampled_values: Float64Array  # [RESAMPLE_COUNT]
    sentence_count: int

    @property
    def estimate(self) -> Estimate:
        """The value, with a symmetric confidence interval at SIGNIFICANCE_LEVEL."""
        if self.sentence_count < MIN_BOOTSTRAP_SENTENCES:
            return Estimate(self.value)
        radius = float(np.quantile(self._deviations, 1 - SIGNIFICANCE_LEVEL, method="higher"))
        return Estimate(self.value, low=self.value - radius, high=self.value + radius)

    def estimate_delta(self, baseline: BootstrapDistribution) -> Estimate:
        """Estimate this value minus that of `baseline`, with a two-sided paired test.

        sacreBLEU's test is not used, because it centers the differences after taking their absolute
        values. Its false positive rate exceeds its level, and is 100% for identical systems.
        """
        delta = BootstrapDistribution(
            value=self.value - baseline.value,
            resampled_values=self.resampled_values - baseline.resampled_values,
            sentence_count=self.sentence_count,
        )
        if self.sentence_count < MIN_BOOTSTRAP_SENTENCES:
            return delta.estimate
        extreme_count = int(np.sum(delta._deviations >= abs(delta.value)))
        return replace(delta.estimate, p_value=(extreme_count + 1) / (RESAMPLE_COUNT + 1))

    @property
    def _deviations(self) -> Float64Array:
        # A small sample underestimates its variance. This is Student's correction, to first order.
        z = NormalDist().inv_cdf(1 - SIGNIFICANCE_LEVEL / 2)
        correction = 1 + (z * z + 3) / (4 * self.sentence_count)
        return np.abs(self.resampled_values - self.value) * correction


def compute_resampled_sums(sentence_statistics: Float64Array) -> Float64Array:
    """Resample the sentences with replacement, from a fixed seed, and sum each resample.

    Args:
        sentence_statistics: [sentences, statistics].

    Returns:
        [RESAMPLE_COUNT, statistics].
    """
    sentence_count = len(sentence_statistics)
    rng = np.random.default_rng(BOOTSTRAP_SEED)
    resamples_per_chunk = max(1, MAX_DRAWS_PER_CHUNK // sentence_count)
    chunk_sums = []
    for start in range(0, RESAMPLE_COUNT, resamples_per_chunk):
        resample_count = min(resamples_per_chunk, RESAMPLE_COUNT - start)
        resamples = rng.integers(sentence_count, size=(resample_count, sentence_count))
        draw_counts = [np.bincount(indices, minlength=sentence_count) for indices in resamples]
        weights = np.array(draw_counts, np.float64)
        chunk_sums.append(np.einsum("rs,sc->rc", weights, sentence_statistics, optimize=True))
    return np.concatenate(chunk_sums)
