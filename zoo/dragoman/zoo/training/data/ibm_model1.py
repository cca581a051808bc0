"""IBM Model 1 (Brown et al., 1993), restricted to each word's most associated words.

The table then has CANDIDATE_COUNT columns, instead of one for each word of the vocabulary.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dragoman.jit.decorators import kernel

CANDIDATE_COUNT = 24
ITERATION_COUNT = 4  # Of expectation maximization.
MIN_NORMALIZER = 1e-9

type WordIds = NDArray[np.int32]


class SparseRows(NamedTuple):
    """A binary matrix in CSR format. Row i has the ids `values[offsets[i] : offsets[i + 1]]`."""

    values: WordIds
    offsets: NDArray[np.int64]
    column_count: int

    def count_rows_by_id(self) -> NDArray[np.int64]:
        """Return the number of rows that contain each id: [column_count]."""
        return np.bincount(self.values, minlength=self.column_count)


def estimate_translations(
    sources: SparseRows, targets: SparseRows
) -> tuple[WordIds, NDArray[np.float64]]:
    """Return each source word's candidate target words, and p(candidate | source word).

    `sources` and `targets` have a row for each sentence pair. Both results have the shape
    [sources.column_count, CANDIDATE_COUNT], or fewer columns if there are fewer target words.
    """
    candidates = _select_candidates(sources, targets)
    target_counts = targets.count_rows_by_id()
    null_probabilities = target_counts / target_counts.sum()
    probabilities = np.full(candidates.shape, 1 / CANDIDATE_COUNT)
    for _ in range(ITERATION_COUNT):
        counts = _count_alignments(sources, targets, candidates, probabilities, null_probabilities)
        probabilities = counts / np.maximum(counts.sum(axis=1, keepdims=True), MIN_NORMALIZER)
    return candidates, probabilities


def _select_candidates(sources: SparseRows, targets: SparseRows) -> WordIds:
    """Rank the target words by their Dice coefficient with each source word."""
    source_counts = sources.count_rows_by_id()
    target_counts = targets.count_rows_by_id()
    row_lengths = np.diff(sources.offsets)
    row_indices = np.arange(len(row_lengths), dtype=np.int32).repeat(row_lengths)
    rows_by_word = np.split(row_indices[sources.values.argsort()], source_counts.cumsum()[:-1])
    candidate_count = min(CANDIDATE_COUNT, targets.column_count)
    candidates = np.empty((sources.column_count, candidate_count), np.int32)
    for word, rows in enumerate(rows_by_word):
        dice = _count_ids(targets, rows) / (len(rows) + target_counts + 1)
        candidates[word] = np.argpartition(-dice, candidate_count - 1)[:candidate_count]
    return candidates


@kernel
def _count_ids(matrix: SparseRows, rows: WordIds) -> WordIds:
    """Return how many of the `rows` of `matrix` contain each id."""
    counts = np.zeros(matrix.column_count, np.int32)
    for row in rows:
        for index in range(matrix.offsets[row], matrix.offsets[row + 1]):
            counts[matrix.values[index]] += 1
    return counts


@kernel
def _count_alignments(
    sources: SparseRows,
    targets: SparseRows,
    candidates: WordIds,
    probabilities: NDArray[np.float64],
    null_probabilities: NDArray[np.float64],
) -> NDArray[np.float64]:
    """Run the expectation step: count each source word's expected alignments to its candidates."""
    counts = np.zeros_like(probabilities)
    totals = np.zeros(targets.column_count)  # Positive only for the words of the current target.
    for row in range(len(sources.offsets) - 1):
        source = sources.values[sources.offsets[row] : sources.offsets[row + 1]]
        target = targets.values[targets.offsets[row] : targets.offsets[row + 1]]
        for word in target:
            totals[word] = null_probabilities[word]
        for word in source:
            for column, candidate in enumerate(candidates[word]):
                if totals[candidate] > 0:
                    totals[candidate] += probabilities[word, column]
        for word in source:
            for column, candidate in enumerate(candidates[word]):
                if totals[candidate] > 0:
                    counts[word, column] += probabilities[word, column] / totals[candidate]
        for word in target:
            totals[word] = 0
    return counts
