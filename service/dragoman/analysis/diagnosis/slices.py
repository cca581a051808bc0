"""The slice check: do the sentence types that are hard for a model score worse than the rest?"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated

import numpy as np
from pydantic import Field

from dragoman.analysis.breakdowns import SentenceCount
from dragoman.analysis.diagnosis.attribution import Attribution, normalize_word
from dragoman.analysis.diagnosis.coverage import is_content_word
from dragoman.mt_metrics.bleu_chrf import CorpusMetrics
from dragoman.mt_metrics.bootstrap import Estimate

LONG_SENTENCE_THRESHOLD_WORDS = 30
REORDERING_THRESHOLD = 0.15  # The fraction of pairs of aligned words whose order is inverted.
MIN_ALIGNED_WORDS_FOR_REORDERING = 4

# These names appear in `--json`.
LONG_INPUT_SLICE = "long input"
LONG_OUTPUT_SLICE = "long output"
REORDERING_SLICE = "heavy reordering"
REPETITION_SLICE = "repeated motif"  # A content word or a bigram occurs twice in the source.
SLICE_NAMES = (LONG_INPUT_SLICE, LONG_OUTPUT_SLICE, REORDERING_SLICE, REPETITION_SLICE)


@dataclass(frozen=True)
class SubsetMetrics:
    """The metrics of some sentences. `error_rate` is the fraction that have a root cause."""

    sentence_count: SentenceCount
    error_rate: Annotated[float | None, Field(serialization_alias="with_a_fault")]
    chrf: Estimate | None


@dataclass(frozen=True)
class SliceResult:
    name: str
    inside: SubsetMetrics
    outside: SubsetMetrics


def assign_slices(
    attribution: Attribution, reference: str | None, source_language: str
) -> list[str]:
    """Return the names of the slices that one sentence belongs to.

    The output length is that of `reference`, if given. Reordering is always the actual output's.
    """
    source_words = [normalize_word(word) for word in attribution.source_words]
    target_words = attribution.output_words if reference is None else reference.split()
    content_words = [word for word in source_words if is_content_word(word, source_language)]
    ngram_counts = Counter([*content_words, *pairwise(source_words)])
    is_member_by_slice = {
        LONG_INPUT_SLICE: len(source_words) > LONG_SENTENCE_THRESHOLD_WORDS,
        LONG_OUTPUT_SLICE: len(target_words) > LONG_SENTENCE_THRESHOLD_WORDS,
        REORDERING_SLICE: _compute_kendall_distance(attribution) > REORDERING_THRESHOLD,
        REPETITION_SLICE: max(ngram_counts.values(), default=0) > 1,
    }
    return [name for name, is_member in is_member_by_slice.items() if is_member]


def check_slices(
    slices_by_sentence: Sequence[list[str]], has_error: Sequence[bool], scores: CorpusMetrics | None
) -> list[SliceResult]:
    """Compare the sentences inside each slice with those outside it.

    Args:
        slices_by_sentence: The result of `assign_slices` for each sentence.
        has_error: Whether each sentence has a root cause.
        scores: The outputs' metrics, or None without references.
    """

    def measure_subset(indices: list[int]) -> SubsetMetrics:
        if not indices:
            return SubsetMetrics(sentence_count=0, error_rate=None, chrf=None)
        return SubsetMetrics(
            sentence_count=len(indices),
            error_rate=sum(has_error[index] for index in indices) / len(indices),
            chrf=scores.select_sentences(indices).chrf.corpus_score.estimate if scores else None,
        )

    results = []
    for name in SLICE_NAMES:
        inside = [index for index, names in enumerate(slices_by_sentence) if name in names]
        outside = [index for index, names in enumerate(slices_by_sentence) if name not in names]
        results.append(SliceResult(name, measure_subset(inside), measure_subset(outside)))
    return results


def _compute_kendall_distance(attribution: Attribution) -> float:
    """Return the normalized Kendall tau distance between the output and source word orders."""
    order = np.array([index for index in attribution.aligned_source_indices if index is not None])
    if len(order) < MIN_ALIGNED_WORDS_FOR_REORDERING:
        return 0
    inversion_count = np.triu(order[:, None] > order).sum()
    pair_count = len(order) * (len(order) - 1) / 2
    return float(inversion_count / pair_count)
