"""BLEU and chrF from sacreBLEU, stored as sufficient statistics per sentence.

Any subset or bootstrap resample can then be scored without matching n-grams again.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sacrebleu.metrics.base import Metric
from sacrebleu.metrics.bleu import BLEU
from sacrebleu.metrics.chrf import CHRF

from dragoman.cancellation import raise_if_cancelled
from dragoman.mt_metrics.bootstrap import (
    MIN_BOOTSTRAP_SENTENCES,
    BootstrapDistribution,
    Float64Array,
    compute_resampled_sums,
)

# For languages without spaces. sacreBLEU's default for Japanese would need MeCab.
BLEU_TOKENIZER_BY_LANGUAGE = {
    **dict.fromkeys(["zh", "cmn", "yue", "wuu", "lzh", "gan", "hak", "nan", "cjy", "hsn"], "zh"),
    **dict.fromkeys(["ja", "th"], "char"),
}
# chrF's reference n-grams take 40 kB per sentence. A chunk of this size fits in the CPU cache.
SENTENCES_PER_CHUNK = 32

Texts = Sequence[str]


@dataclass(frozen=True)
class MetricStatistics:
    """The sufficient statistics of one metric for one system's outputs."""

    metric: Metric
    sentence_statistics: Float64Array  # [sentences, statistics]

    @cached_property
    def corpus_score(self) -> BootstrapDistribution:
        """The corpus-level score. It has no resamples below MIN_BOOTSTRAP_SENTENCES."""
        statistics = self.sentence_statistics
        sentence_count = len(statistics)
        if sentence_count >= MIN_BOOTSTRAP_SENTENCES:
            resampled_sums = compute_resampled_sums(statistics)
        else:
            resampled_sums = statistics[:0]
        [score] = self._compute_scores(statistics.sum(0, keepdims=True)).tolist()
        return BootstrapDistribution(score, self._compute_scores(resampled_sums), sentence_count)

    @cached_property
    def sentence_scores(self) -> Float64Array:
        return self._compute_scores(self.sentence_statistics)

    def select_sentences(self, indices: ArrayLike) -> MetricStatistics:
        selected_statistics = self.sentence_statistics[np.asarray(indices, np.int64)]
        return MetricStatistics(self.metric, selected_statistics)

    def _compute_scores(self, statistics: Float64Array) -> Float64Array:
        """Return a score for each row of `statistics`."""
        raise_if_cancelled()
        compute_score = self.metric._compute_score_from_stats
        rows = statistics.astype(np.int64).tolist()
        return np.array([compute_score(row).score for row in rows], float)


@dataclass(frozen=True)
class CorpusMetrics:
    """The BLEU and chrF statistics of one system on one test set."""

    bleu: MetricStatistics
    chrf: MetricStatistics

    def select_sentences(self, indices: ArrayLike) -> CorpusMetrics:
        return CorpusMetrics(
            self.bleu.select_sentences(indices), self.chrf.select_sentences(indices)
        )

    @property
    def length_ratio(self) -> float | None:
        """Output length over reference length, in BLEU's tokens, as in its brevity penalty."""
        output_length, reference_length = self.bleu.sentence_statistics[:, :2].sum(0).tolist()
        return output_length / reference_length if reference_length else None

    @property
    def signatures(self) -> tuple[str, str]:
        """sacreBLEU's signatures of BLEU and of chrF."""
        return str(self.bleu.metric.get_signature()), str(self.chrf.metric.get_signature())


def score_system(
    outputs: Texts, references: Sequence[Texts], target_language: str
) -> CorpusMetrics:
    """Score one system's `outputs`. See `score_systems`."""
    return score_systems([outputs], references, target_language)[0]


def score_systems(
    system_outputs: Sequence[Texts], references: Sequence[Texts], target_language: str
) -> list[CorpusMetrics]:
    """Score several systems, extracting the references' n-grams only once.

    Args:
        system_outputs: [systems][sentences], with at least one sentence.
        references: [reference sets][sentences].
        target_language: A code such as "de" or "zh_CN", which selects BLEU's tokenizer.
    """
    base_language = target_language.lower().partition("_")[0]
    bleu = BLEU(tokenize=BLEU_TOKENIZER_BY_LANGUAGE.get(base_language), force=True)
    try:
        bleu_statistics = _extract_statistics(bleu, system_outputs, references)
        chrf_statistics = _extract_statistics(CHRF(), system_outputs, references)
    finally:
        _clear_tokenizer_caches(bleu)
    return list(map(CorpusMetrics, bleu_statistics, chrf_statistics, strict=True))


def _extract_statistics(
    metric: Metric, system_outputs: Sequence[Texts], references: Sequence[Texts]
) -> list[MetricStatistics]:
    rows_by_system: list[list[list[int]]] = [[] for _ in system_outputs]
    for start in range(0, len(system_outputs[0]), SENTENCES_PER_CHUNK):
        chunk = slice(start, start + SENTENCES_PER_CHUNK)
        metric._ref_cache = metric._cache_references([texts[chunk] for texts in references])
        for rows, outputs in zip(rows_by_system, system_outputs, strict=True):
            raise_if_cancelled()
            rows.extend(metric._extract_corpus_statistics(outputs[chunk], None))
    metric._ref_cache = None
    return [MetricStatistics(metric, np.array(rows, np.float64)) for rows in rows_by_system]


def _clear_tokenizer_caches(bleu: BLEU) -> None:
    """sacreBLEU's tokenizers cache their last 65,536 texts, and a server must not retain any."""
    tokenizers: list[Any] = [bleu.tokenizer, *vars(bleu.tokenizer).values()]
    for tokenizer in tokenizers:
        tokenizer.__call__.cache_clear()
