"""Ranks systems on a test set by BLEU, and states whether the best is significantly better."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from dragoman.mt_metrics import COPY_BASELINE_NAME
from dragoman.mt_metrics.bleu_chrf import CorpusMetrics
from dragoman.mt_metrics.bootstrap import MIN_BOOTSTRAP_SENTENCES, Estimate


@dataclass(frozen=True)
class SystemScores:
    """One system's scores. The deltas are from the first system, and so None for that one."""

    arm: str
    bleu: Estimate
    chrf: Estimate
    bleu_delta: Annotated[Estimate | None, Field(serialization_alias="bleu_gain")]
    chrf_delta: Annotated[Estimate | None, Field(serialization_alias="chrf_gain")]


@dataclass(frozen=True)
class SystemRanking:
    """The result of `rank_systems`. The serialization aliases are keys of `compare --json`.

    Attributes:
        systems: The arms in their input order, and then the copy baseline.
        winner: The arm whose BLEU is significantly above every other arm's, if there is one.
        verdict: The conclusion, in English.
    """

    systems: Annotated[list[SystemScores], Field(serialization_alias="standings")]
    bleu_signature: Annotated[str, Field(serialization_alias="signature")]
    chrf_signature: str
    winner: str | None
    verdict: str


def rank_systems(
    scores_by_arm: Mapping[str, CorpusMetrics], copy_baseline_scores: CorpusMetrics
) -> SystemRanking:
    """Compare the arms with paired bootstrap tests.

    Args:
        scores_by_arm: The arms' scores on one test set. The first arm is the baseline.
        copy_baseline_scores: The scores of the untranslated source. The verdict warns of each arm
            that is not significantly better.
    """
    baseline = next(iter(scores_by_arm.values()))
    named_scores = [*scores_by_arm.items(), (COPY_BASELINE_NAME, copy_baseline_scores)]
    sentence_count = len(baseline.bleu.sentence_statistics)
    if sentence_count < MIN_BOOTSTRAP_SENTENCES:
        winner = None
        verdict = (
            f"Not enough data: a verdict needs {MIN_BOOTSTRAP_SENTENCES} sentences, "
            f"not {sentence_count}."
        )
    else:
        winner, verdict = _find_winner(scores_by_arm)
        verdict = " ".join([verdict, *_iter_copy_warnings(scores_by_arm, copy_baseline_scores)])
    bleu_signature, chrf_signature = baseline.signatures
    return SystemRanking(
        systems=[_build_system_scores(name, scores, baseline) for name, scores in named_scores],
        bleu_signature=bleu_signature,
        chrf_signature=chrf_signature,
        winner=winner,
        verdict=verdict,
    )


def _build_system_scores(name: str, scores: CorpusMetrics, baseline: CorpusMetrics) -> SystemScores:
    bleu = scores.bleu.corpus_score
    chrf = scores.chrf.corpus_score
    is_baseline = scores is baseline
    return SystemScores(
        arm=name,
        bleu=bleu.estimate,
        chrf=chrf.estimate,
        bleu_delta=None if is_baseline else bleu.estimate_delta(baseline.bleu.corpus_score),
        chrf_delta=None if is_baseline else chrf.estimate_delta(baseline.chrf.corpus_score),
    )


def _find_winner(scores_by_arm: Mapping[str, CorpusMetrics]) -> tuple[str | None, str]:
    """Return the winner, if any, and the verdict.

    The leader must beat every other arm. That intersection-union test needs no correction for
    multiple comparisons.
    """
    bleu = {name: scores.bleu.corpus_score for name, scores in scores_by_arm.items()}
    chrf = {name: scores.chrf.corpus_score for name, scores in scores_by_arm.items()}
    leader, *other_arms = sorted(bleu, key=lambda name: -bleu[name].value)
    if not other_arms:
        return None, f"{leader} scores {bleu[leader].value:.1f} BLEU, and is the only arm."
    bleu_deltas = {name: bleu[leader].estimate_delta(bleu[name]) for name in other_arms}
    for name, delta in bleu_deltas.items():
        if not delta.excludes_zero:
            margin = _format_margin(delta, name)
            return None, f"No clear winner: {leader} is {margin}, which is not significant."
    runner_up = other_arms[0]
    verdict = f"{leader} is best: {_format_margin(bleu_deltas[runner_up], runner_up)}."
    for name in other_arms:
        chrf_delta = chrf[leader].estimate_delta(chrf[name])
        if chrf_delta.excludes_zero and chrf_delta.value < 0:
            verdict += f" However, {name} has a chrF that is {-chrf_delta.value:.1f} higher."
    return leader, verdict


def _format_margin(delta: Estimate, other_arm: str) -> str:
    interval = f"95% interval {delta.low:.1f} to {delta.high:.1f}"
    return f"{delta.value:.1f} BLEU above {other_arm} ({interval}, p = {delta.p_value:.3f})"


def _iter_copy_warnings(
    scores_by_arm: Mapping[str, CorpusMetrics], copy_baseline_scores: CorpusMetrics
) -> Iterator[str]:
    for name, scores in scores_by_arm.items():
        delta = scores.bleu.corpus_score.estimate_delta(copy_baseline_scores.bleu.corpus_score)
        if delta.value <= 0 or not delta.excludes_zero:
            yield (
                f"{name} is not significantly better than copying the source; "
                "check that the files are line-aligned."
            )
