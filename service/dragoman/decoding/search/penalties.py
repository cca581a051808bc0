"""The length and coverage penalties, which turn a hypothesis's log-probability into its score.

Both are from section 7 of Wu et al. (2016), "Google's Neural Machine Translation System" (GNMT).
"""

import numpy as np

from dragoman.arrays import Float32Array
from dragoman.jit.decorators import kernel

GNMT_LENGTH_OFFSET = 5
MIN_COVERAGE = 1e-10  # Keeps the penalty finite if a source token received no attention.


@kernel
def compute_length_divisor(length: int, length_penalty: float, length_offset: int) -> float:
    """Return the divisor that normalizes the log-probability of a hypothesis.

    Args:
        length: The number of tokens, including EOS.
        length_penalty: The exponent. 0 disables normalization.
        length_offset: GNMT_LENGTH_OFFSET for GNMT's formula, or 0 for a power of `length`.
    """
    return float(((length_offset + length) / (length_offset + 1)) ** length_penalty)


def compute_log_coverage(attention: Float32Array) -> float:
    """Return the coverage term for `attention`, [target tokens, source tokens].

    It is 0 if every source token received a total weight of at least 1, and otherwise negative.
    """
    return float(np.log(attention.sum(0).clip(MIN_COVERAGE, 1)).sum())
