"""Tests the metrics against sacreBLEU, and the false positive rates of the significance tests."""

import gc
import json
import subprocess
import sys

import numpy as np
import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st

from dragoman.mt_metrics.bleu_chrf import score_system, score_systems
from dragoman.mt_metrics.bootstrap import SIGNIFICANCE_LEVEL
from dragoman.mt_metrics.system_ranking import rank_systems
from load.studies.false_positive_rate import (
    SimulatedCallers,
    simulate_live_experiment,
    simulate_offline_false_positive_rate,
)

WORDS = st.sampled_from(["der", "Hund", "läuft", ",", "3.5", "&amp;", "狗", ""])
TEXTS = st.lists(WORDS, max_size=9).map(" ".join)
SENTENCE_COUNT = 400
INTERIM_ANALYSIS_COUNT = 25


def corrupt_words(references, error_rate, seed):
    rng = np.random.default_rng(seed)
    return [
        " ".join("x" if rng.random() < error_rate else word for word in reference.split())
        for reference in references
    ]


@pytest.fixture(scope="module")
def references():
    rng = np.random.default_rng(0)
    lengths = rng.integers(3, 40, SENTENCE_COUNT)
    return [" ".join(f"w{word}" for word in rng.integers(50, size=length)) for length in lengths]


@given(
    rows=st.lists(st.tuples(TEXTS, TEXTS, TEXTS), min_size=1, max_size=6),
    language=st.sampled_from(["de", "zh"]),
)
def test_score_system_matches_sacrebleu_library(rows, language):
    outputs, *references = map(list, zip(*rows, strict=True))

    actual = score_system(outputs, references, language)

    expected_bleu = sacrebleu.BLEU(trg_lang=language).corpus_score(outputs, references)
    assert actual.bleu.corpus_score.value == expected_bleu.score
    assert actual.chrf.corpus_score.value == sacrebleu.corpus_chrf(outputs, references).score


def test_score_system_matches_sacrebleu_command(references, tmp_path):
    outputs = corrupt_words(references, error_rate=0.3, seed=1)
    (tmp_path / "output").write_text("\n".join(outputs) + "\n")
    (tmp_path / "reference").write_text("\n".join(references) + "\n")

    def run_sacrebleu(*flags):
        command = [sys.executable, "-m", "sacrebleu", "reference", "--input=output", "--width=8"]
        command += ["--metrics", "bleu", "chrf", *flags]
        return json.loads(subprocess.check_output(command, cwd=tmp_path))

    scores = score_system(outputs, [references], "de")

    assert list(scores.signatures) == [metric["signature"] for metric in run_sacrebleu()]
    estimates = [scores.bleu.corpus_score.estimate, scores.chrf.corpus_score.estimate]
    for actual, expected in zip(estimates, run_sacrebleu("--confidence"), strict=True):
        assert actual.value == pytest.approx(expected["score"], abs=1e-7)
        assert actual.high - actual.value == pytest.approx(expected["confidence_var"], rel=0.15)


def test_score_system_clears_tokenizer_caches():
    score_system(["ein geheimer Satz"], [["noch einer"]], "de")

    caches = [value for value in gc.get_objects() if type(value).__name__ == "_lru_cache_wrapper"]
    tokenizer_caches = [cache for cache in caches if cache.__module__.endswith(("_13a", "_re"))]
    assert {cache.cache_info().currsize for cache in tokenizer_caches} == {0}


def test_rank_systems_verdict_reflects_significance(references):
    poor_outputs = corrupt_words(references, error_rate=0.3, seed=1)
    good_outputs = corrupt_words(references, error_rate=0.2, seed=2)
    unrelated_outputs = ["y"] * SENTENCE_COUNT
    system_outputs = [poor_outputs, good_outputs, unrelated_outputs]
    poor, good, unrelated = score_systems(system_outputs, [references], "de")

    def rank_arms(sentence_count=SENTENCE_COUNT, **scores_by_arm):
        indices = range(sentence_count)
        subsets = {name: scores.select_sentences(indices) for name, scores in scores_by_arm.items()}
        return rank_systems(subsets, copy_baseline_scores=unrelated.select_sentences(indices))

    ranking = rank_arms(poor=poor, good=good)
    assert ranking.winner == "good"
    assert ranking.systems[1].bleu_delta.p_value < 0.002
    assert rank_arms(a=good, b=good).systems[1].bleu_delta.p_value == 1
    assert rank_arms(poor=poor, a=good, b=good).verdict.startswith("No clear winner")
    assert rank_arms(sentence_count=29, poor=poor, good=good).verdict.startswith("Not enough data")
    verdict = rank_arms(good=good, misaligned=unrelated).verdict
    assert "misaligned is not significantly better than copying" in verdict


@pytest.fixture(scope="module")
def equal_system_scores(references):
    system_outputs = [corrupt_words(references, error_rate=0.3, seed=seed) for seed in range(8)]
    return score_systems(system_outputs, [references], "de")


@pytest.mark.parametrize(("arm_count", "sentence_count"), [(2, 30), (4, 60)])
def test_rank_systems_controls_false_positive_rate(equal_system_scores, arm_count, sentence_count):
    trial_count = 160 // arm_count
    rng = np.random.default_rng(0)

    actual = simulate_offline_false_positive_rate(
        equal_system_scores, arm_count, sentence_count, trial_count, rng
    )

    standard_error = (SIGNIFICANCE_LEVEL / trial_count) ** 0.5
    assert actual <= SIGNIFICANCE_LEVEL + 2 * standard_error


@pytest.mark.parametrize(
    "callers",
    [
        SimulatedCallers(),
        SimulatedCallers(top_caller_fraction=0.5),
        SimulatedCallers(cohort_counts=(190, 10), base_good_rate=0.9),
        SimulatedCallers(cohort_counts=(70, 70, 60)),
    ],
    ids=["default", "dominant-caller", "unequal-weights", "three-arms"],
)
def test_confidence_sequence_controls_false_positive_rate_over_interim_analyses(callers):
    callers = callers._replace(ratings_per_analysis=300)
    rng = np.random.default_rng(0)

    trials = [simulate_live_experiment(callers, INTERIM_ANALYSIS_COUNT, rng) for _ in range(60)]

    false_positive_rate = np.mean([trial.first_winner_analysis is not None for trial in trials])
    assert false_positive_rate <= SIGNIFICANCE_LEVEL
    assert np.mean([trial.was_skewed for trial in trials]) <= 0.02
    # A naive z-test fails on the same data, which shows that the case is hard.
    assert np.mean([trial.was_z_test_significant for trial in trials]) > 4 * SIGNIFICANCE_LEVEL


def test_confidence_sequence_detects_better_arm():
    callers = SimulatedCallers(good_rate_delta=0.15, ratings_per_analysis=300, activity_log_std=1)
    rng = np.random.default_rng(0)

    trials = [simulate_live_experiment(callers, INTERIM_ANALYSIS_COUNT, rng) for _ in range(10)]

    assert all(trial.first_winner_analysis for trial in trials)
