"""Breakdowns that evaluation and comparison share: by failure, source length and beam size."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated

import numpy as np
from pydantic import Field

from dragoman.analysis.arms import ArmRun, ModelArm
from dragoman.analysis.dataset import AnalysisDataset, gather_items
from dragoman.analysis.runner import AnalysisRunner
from dragoman.mt_metrics.bleu_chrf import CorpusMetrics, score_system
from dragoman.mt_metrics.bootstrap import Estimate
from dragoman.v1 import translation_pb2 as pb

# Inclusive upper bounds. One more bucket takes the longer sources.
LENGTH_BUCKET_MAX_WORDS = (10, 20, 30, 40, 50)
DEFAULT_SWEEP_BEAM_SIZES = (1, 2, 4, 8, 16, 32)
DEFAULT_SWEEP_SENTENCE_COUNT = 200

# Output length over reference length. None if the references are empty.
LengthRatio = Annotated[float | None, Field(serialization_alias="length_over_reference")]
SentenceCount = Annotated[int, Field(serialization_alias="sentences")]


@dataclass(frozen=True)
class FailureRates:
    """The fraction of outputs with each degenerate result."""

    empty: float
    repetitive: Annotated[float, Field(serialization_alias="looping")]
    truncated: Annotated[float, Field(serialization_alias="cut_off")]


@dataclass(frozen=True)
class LengthBucketMetrics:
    """The metrics of the sources whose word count is in `word_range`, such as "11-20"."""

    word_range: Annotated[str, Field(serialization_alias="source_words")]
    sentence_count: SentenceCount
    bleu: Estimate
    chrf: Estimate
    length_ratio: LengthRatio


@dataclass(frozen=True)
class BeamSizeMetrics:
    beam_size: int
    length_penalty: float
    sentence_count: SentenceCount
    bleu: Estimate
    chrf: Estimate
    length_ratio: LengthRatio
    empty_rate: Annotated[float, Field(serialization_alias="empty")]


@dataclass(frozen=True)
class BeamSweepConfig:
    beam_sizes: tuple[int, ...] = DEFAULT_SWEEP_BEAM_SIZES
    max_sentences: int = DEFAULT_SWEEP_SENTENCE_COUNT


def compute_failure_rates(translations: list[pb.Translation]) -> FailureRates:
    def compute_flag_rate(flag: pb.Flag.ValueType) -> float:
        return sum(flag in translation.flags for translation in translations) / len(translations)

    return FailureRates(
        empty=compute_flag_rate(pb.FLAG_EMPTY),
        repetitive=compute_flag_rate(pb.FLAG_REPEATED),
        truncated=compute_flag_rate(pb.FLAG_CUT_OFF),
    )


def compute_length_breakdown(
    scores: CorpusMetrics, dataset: AnalysisDataset
) -> list[LengthBucketMetrics]:
    """Return the metrics of each source length bucket that has any sentences."""
    word_counts = [len(source.split()) for source in dataset.sources]
    bucket_indices = np.searchsorted(LENGTH_BUCKET_MAX_WORDS, word_counts)
    word_ranges = [f"{low + 1}-{high}" for low, high in pairwise((0, *LENGTH_BUCKET_MAX_WORDS))]
    word_ranges.append(f"{LENGTH_BUCKET_MAX_WORDS[-1] + 1}+")
    buckets = []
    for bucket_index, word_range in enumerate(word_ranges):
        sentence_indices = np.flatnonzero(bucket_indices == bucket_index)
        if not len(sentence_indices):
            continue
        bucket_scores = scores.select_sentences(sentence_indices)
        buckets.append(
            LengthBucketMetrics(
                word_range=word_range,
                sentence_count=len(sentence_indices),
                bleu=bucket_scores.bleu.corpus_score.estimate,
                chrf=bucket_scores.chrf.corpus_score.estimate,
                length_ratio=bucket_scores.length_ratio,
            )
        )
    return buckets


def run_beam_sweep(
    runner: AnalysisRunner, run: ArmRun, dataset: AnalysisDataset, sweep_config: BeamSweepConfig
) -> tuple[list[BeamSizeMetrics], list[pb.Translation]]:
    """Translate `dataset.sample_indices(sweep_config.max_sentences)` with each beam size.

    Returns:
        The metrics in order of beam size, and the widest beam's translations. Both are empty if
        the arm of `run` is a file.
    """
    arm = run.arm
    if not isinstance(arm, ModelArm):
        return [], []
    sample_indices = dataset.sample_indices(sweep_config.max_sentences)
    sample = dataset.select_subset(sample_indices)
    metrics = []
    translations: list[pb.Translation] = []
    for beam_size in sorted(set(sweep_config.beam_sizes)):
        decoding = arm.build_beam_decoding(beam_size)
        if decoding == arm.decoding:
            translations = gather_items(run.translations, sample_indices)
        else:
            progress_label = f"{arm.dry_run_response.model}, beam {beam_size}"
            translations = runner.translate_dataset(arm, sample, decoding, progress_label)
        outputs = [translation.text for translation in translations]
        scores = score_system(outputs, sample.references, arm.target_language)
        metrics.append(
            BeamSizeMetrics(
                beam_size=beam_size,
                length_penalty=arm.length_penalty,
                sentence_count=len(sample),
                bleu=scores.bleu.corpus_score.estimate,
                chrf=scores.chrf.corpus_score.estimate,
                length_ratio=scores.length_ratio,
                empty_rate=compute_failure_rates(translations).empty,
            )
        )
    return metrics, translations
