"""Tests that `diagnose` finds the root cause of faults that are injected into a fake model."""

import json
import math

import numpy as np
import pytest

from dragoman.analysis.dataset import AnalysisDataset
from dragoman.analysis.diagnosis.diagnose import diagnose_arm
from dragoman.analysis.diagnosis.root_cause import RootCause
from dragoman.analysis.reports.plots import MAX_AXIS_WORDS
from dragoman.analysis.runner import AnalysisRunner
from dragoman.client import Arm, Candidate
from support import fault_injection
from support.fault_injection import (
    REFERENCES,
    SOURCES,
    predict_correctly,
    predict_with_early_eos,
    predict_with_omission,
    predict_with_repetition,
    predict_with_search_error,
)
from support.helpers import SENTENCES


@pytest.fixture
def run_diagnosis(monkeypatch):
    """Diagnose SOURCES with a fake model that follows `predictor`."""

    def diagnose_predictor(predictor, has_attention=True, references=REFERENCES, **decoding):
        with fault_injection.serve_faulty_model(predictor, has_attention, monkeypatch) as client:
            runner = AnalysisRunner(client)
            [arm] = runner.resolve_arms([Arm(decoding=decoding)], languages=("", ""), is_raw=True)
            result, _ = diagnose_arm(runner, arm, AnalysisDataset.from_texts(SOURCES, references))
            return result

    return diagnose_predictor


@pytest.mark.parametrize("references", [REFERENCES, []], ids=["references", "no-references"])
@pytest.mark.parametrize("has_attention", [True, False], ids=["attention", "occlusion"])
@pytest.mark.parametrize(
    ("predictor", "expected_cause"),
    [
        (predict_correctly, RootCause.NONE),
        (predict_with_omission, RootCause.SOURCE),
        (predict_with_early_eos, RootCause.DECODER),
        (predict_with_repetition, RootCause.DECODER),
        (predict_with_search_error, RootCause.SEARCH),
    ],
)
def test_diagnosis_finds_root_cause_of_injected_fault(
    run_diagnosis, predictor, expected_cause, has_attention, references
):
    result = run_diagnosis(predictor, has_attention, references)

    assert result.cause == expected_cause
    assert len(result.sentences) == len(SOURCES)
    for sentence in result.sentences:
        assert sentence.cause == expected_cause
        assert sentence.termination.is_premature == (predictor is predict_with_early_eos)
        assert sentence.termination.is_repetitive == (predictor is predict_with_repetition)


def test_coverage_check_lists_omitted_words(run_diagnosis):
    sentences = run_diagnosis(predict_with_omission).sentences
    actual = [sentence.coverage.omitted for sentence in sentences]
    assert actual == [["black"], ["heavy"], ["black"]]


@pytest.mark.parametrize("has_attention", [True, False], ids=["attention", "occlusion"])
def test_coverage_check_lists_duplicated_words(run_diagnosis, has_attention, monkeypatch):
    def predict_with_duplication(source_words, output_words):
        encoded_words = " ".join(map(str, source_words)).replace("dogs", "dogs dogs").split()
        return predict_correctly(encoded_words, output_words)

    def compute_attention(self, source, prefix):
        has_duplicate = fault_injection.TOKEN_ID_BY_WORD["Hunde"] in prefix
        source_index = len(prefix) - 1 if has_duplicate else len(prefix)
        return np.eye(len(source), dtype=np.float32)[min(source_index, len(source) - 1)]

    monkeypatch.setattr(fault_injection.FaultyModel, "compute_attention", compute_attention)

    with_dogs, without_dogs, _ = run_diagnosis(predict_with_duplication, has_attention).sentences

    assert "dogs" in with_dogs.coverage.duplicated
    assert with_dogs.cause == RootCause.DECODER
    assert without_dogs.cause == RootCause.NONE


def test_search_error_check_finds_pruned_output(run_diagnosis):
    sentence = run_diagnosis(predict_with_search_error).sentences[0]

    alternatives = {alternative.label: alternative for alternative in sentence.alternatives}
    assert sentence.output != REFERENCES[0]
    assert alternatives["exact"].text == REFERENCES[0]
    expected = alternatives["reference"].log_probability
    assert alternatives["exact"].log_probability == pytest.approx(expected)


def test_diagnosis_finds_no_search_error_with_wide_beam(run_diagnosis):
    assert run_diagnosis(predict_with_search_error, beam={"size": 16}).cause == RootCause.NONE


def test_diagnosis_attributes_truncation_to_search(run_diagnosis):
    assert run_diagnosis(predict_correctly, max_length=3).cause == RootCause.SEARCH


def test_prefix_recovery_check_detects_decoder_that_cannot_recover(run_diagnosis):
    def predict_eos_after_error(source_words, output_words):
        translated_words = source_words[: len(output_words)]
        if output_words == [fault_injection.DICTIONARY.get(word) for word in translated_words]:
            return predict_correctly(source_words, output_words)
        return {fault_injection.EOS: 0.95}

    robust_sentences = run_diagnosis(predict_correctly).sentences
    fragile_sentences = run_diagnosis(predict_eos_after_error).sentences

    assert all(sentence.recovery.has_recovered for sentence in robust_sentences)
    assert not any(sentence.recovery.has_recovered for sentence in fragile_sentences)


def test_slice_check_detects_reordering(run_diagnosis):
    def predict_reversed(source_words, output_words):
        return predict_correctly(source_words[::-1], output_words)

    monotonic_result = run_diagnosis(predict_correctly)
    reversed_result = run_diagnosis(predict_reversed, has_attention=False)

    assert "heavy reordering" not in monotonic_result.sentences[0].slices
    assert "heavy reordering" in reversed_result.sentences[0].slices


def test_score_trace_matches_eos_scores_of_each_prefix(client):
    source = SENTENCES[8]
    [traced_item] = client.score([(source, "Drei Jungen spielen Fußball.")], trace=True).items
    [hypothesis] = traced_item.candidates
    lengths = range(1, len(hypothesis.token_ids) + 1)
    prefixes = ["", *(Candidate(token_ids=hypothesis.token_ids[:length]) for length in lengths)]

    [untraced_item] = client.score([(source, prefixes)]).items

    expected = [candidate.token_log_probabilities[-1] for candidate in untraced_item.candidates]
    assert list(hypothesis.end_log_probabilities) == pytest.approx(expected, abs=1e-4)
    attention_shape = (len(hypothesis.pieces), len(traced_item.source_pieces))
    assert np.reshape(hypothesis.attention, attention_shape).sum(1) == pytest.approx(1, abs=1e-2)
    assert not untraced_item.source_pieces


def test_diagnose_command_finds_fixed_vector_bottleneck(run_cli, server):
    long_source = AnalysisDataset.load_demo().sources[-2]
    arguments = ["diagnose", long_source, "--server", server.address]

    result = json.loads(run_cli(*arguments, "--model=fixed-vector", "--json").out)
    transformer_report = run_cli(*arguments).out

    assert result["cause"] == "source representation"
    assert result["arm"]["model"] == "fixed-vector"
    assert result["arm"]["decoding"]["beam"]["size"] == 4
    [sentence] = result["sentences"]
    assert sentence["coverage"]["method"] == "occlusion"
    assert "long input" in sentence["slices"]
    assert sentence["halves"]["helps"]
    assert all(math.isfinite(alternative["score"]) for alternative in sentence["rivals"])
    assert "for transformer" in transformer_report
    assert "more confident on each half" not in transformer_report


@pytest.mark.parametrize(
    "text",
    ["?", "a", "😀", "Yes " * (MAX_AXIS_WORDS + 1), "12 \u200b 13"],
    ids=["punctuation", "letter", "emoji", "long", "zero-width-space"],
)
def test_diagnose_command_reports_on_unusual_source(run_cli, server, text, tmp_path):
    html_path = tmp_path / "report.html"
    flags = ["--expected=Ja", "--server", server.address, "--report", html_path]
    assert "Diagnosis of transformer" in run_cli("diagnose", text, *flags).out
    assert "Prefix recovery" in html_path.read_text()
