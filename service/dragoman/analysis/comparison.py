"""Compares several arms on the same dataset, for `dragoman compare`."""

from dataclasses import dataclass, field, replace
from typing import Annotated

import numpy as np
from pydantic import Field

from dragoman.analysis.arms import ArmDescription, ArmRun, ModelArm
from dragoman.analysis.breakdowns import (
    BeamSizeMetrics,
    BeamSweepConfig,
    FailureRates,
    LengthBucketMetrics,
    LengthRatio,
    compute_failure_rates,
    compute_length_breakdown,
    run_beam_sweep,
)
from dragoman.analysis.dataset import AnalysisDataset, LineNumber, gather_items
from dragoman.analysis.runner import AnalysisRunner
from dragoman.mt_metrics.bleu_chrf import CorpusMetrics, score_systems
from dragoman.mt_metrics.system_ranking import SystemRanking, rank_systems
from dragoman.protocol.formatting import format_flag

MAX_EXAMPLES_PER_DIRECTION = 3


@dataclass(frozen=True)
class ArmMetrics:
    """One arm's corpus-level metrics. A file has no throughput and no failure rates."""

    arm: ArmDescription
    sentences_per_second: float | None
    failure_rates: Annotated[FailureRates | None, Field(serialization_alias="rates")]
    # The remaining fields need references.
    length_ratio: LengthRatio = None
    by_length: list[LengthBucketMetrics] = field(default_factory=list)
    by_beam: list[BeamSizeMetrics] = field(default_factory=list)


@dataclass(frozen=True)
class ArmOutput:
    arm: str
    text: str
    flags: list[str]
    chrf: float | None


@dataclass(frozen=True)
class SentenceComparison:
    line_number: LineNumber
    source: str
    reference: str | None
    outputs: list[ArmOutput]


@dataclass(frozen=True)
class ComparisonResult:
    """The result of `compare_runs`.

    Attributes:
        ranking: None if the dataset has no references.
        example_line_numbers: The lines on which each of the two best arms has its largest chrF
            advantage over the other.
    """

    arms: list[ArmMetrics]
    ranking: Annotated[SystemRanking | None, Field(serialization_alias="judgement")]
    sentences: list[SentenceComparison]
    example_line_numbers: Annotated[list[int], Field(serialization_alias="greatest_differences")]


def compare_runs(
    runner: AnalysisRunner,
    runs: list[ArmRun],
    dataset: AnalysisDataset,
    sweep_config: BeamSweepConfig,
    target_language: str,
) -> ComparisonResult:
    """Compare `runs`, the first of which is the baseline.

    If `dataset` has references, also score and rank the runs, and run each model's beam sweep.
    """
    if not dataset.references:
        return ComparisonResult(
            arms=[_compute_reference_free_metrics(run) for run in runs],
            ranking=None,
            sentences=build_sentence_comparisons(runs, {}, dataset),
            example_line_numbers=[],
        )
    system_outputs = [*(run.outputs for run in runs), dataset.sources]
    *run_scores, copy_scores = score_systems(system_outputs, dataset.references, target_language)
    scores_by_arm = {}
    arm_metrics = []
    for run, scores in zip(runs, run_scores, strict=True):
        scores_by_arm[run.arm.name] = scores
        by_beam, _ = run_beam_sweep(runner, run, dataset, sweep_config)
        arm_metrics.append(
            replace(
                _compute_reference_free_metrics(run),
                length_ratio=scores.length_ratio,
                by_length=compute_length_breakdown(scores, dataset),
                by_beam=by_beam,
            )
        )
    example_indices = _find_largest_differences(run_scores)
    return ComparisonResult(
        arms=arm_metrics,
        ranking=rank_systems(scores_by_arm, copy_scores),
        sentences=build_sentence_comparisons(runs, scores_by_arm, dataset),
        example_line_numbers=gather_items(dataset.line_numbers, example_indices),
    )


def build_sentence_comparisons(
    runs: list[ArmRun], scores_by_arm: dict[str, CorpusMetrics], dataset: AnalysisDataset
) -> list[SentenceComparison]:
    """Group the outputs of `runs` by sentence. `scores_by_arm` is empty without references."""

    def build_output(run: ArmRun, index: int) -> ArmOutput:
        name = run.arm.name
        flags = run.translations[index].flags if run.translations else []
        return ArmOutput(
            arm=name,
            text=run.outputs[index],
            flags=[format_flag(flag) for flag in flags],
            chrf=float(scores_by_arm[name].chrf.sentence_scores[index]) if scores_by_arm else None,
        )

    return [
        SentenceComparison(
            line_number=dataset.line_numbers[index],
            source=source,
            reference=dataset.get_first_reference(index),
            outputs=[build_output(run, index) for run in runs],
        )
        for index, source in enumerate(dataset.sources)
    ]


def _compute_reference_free_metrics(run: ArmRun) -> ArmMetrics:
    is_model = isinstance(run.arm, ModelArm)
    return ArmMetrics(
        arm=run.arm.description,
        sentences_per_second=run.sentences_per_second,
        failure_rates=compute_failure_rates(run.translations) if is_model else None,
    )


def _find_largest_differences(run_scores: list[CorpusMetrics]) -> list[int]:
    """Return the indices of the sentences whose chrF differs most between the two best runs."""
    if len(run_scores) < 2:
        return []
    best, runner_up, *_ = sorted(run_scores, key=lambda scores: -scores.bleu.corpus_score.value)
    deltas = best.chrf.sentence_scores - runner_up.chrf.sentence_scores
    descending = np.argsort(-deltas, kind="stable").tolist()
    ascending = descending[::-1]
    wins = [index for index in descending[:MAX_EXAMPLES_PER_DIRECTION] if deltas[index] > 0]
    losses = [index for index in ascending[:MAX_EXAMPLES_PER_DIRECTION] if deltas[index] < 0]
    return wins + losses
