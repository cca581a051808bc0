"""Beam search, compared with a reference implementation and with brute force."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import fault_injection
from support.fake_model import EOS_ID, FakeModel, compute_attention, decode_hypotheses

SOURCES = st.lists(st.integers(4, 6), min_size=1, max_size=5)
LENGTH_PENALTIES = st.sampled_from([0, 0.6, 1, 2])
EARLY_STOPPING_MARGIN = 3


def list_allowed_tokens(model, prefix, min_length, max_length):
    if len(prefix) == max_length:
        return [EOS_ID]
    is_blank = not model.tokenizer.decode(prefix).strip()
    if len(prefix) < min_length or (min_length and is_blank):
        return list(model.word_ids)
    return [*model.word_ids, EOS_ID]


def run_reference_beam_search(model, source, size, length_penalty, min_length, max_length):
    """Return the (tokens, log-probability) of every finished hypothesis, best first."""
    # Both lists hold (log-probability, tokens).
    live = [(0.0, [])]
    finished = []
    while live and (len(finished) < size or live[0][0] >= max(finished)[0] + EARLY_STOPPING_MARGIN):
        extensions = []
        for prefix_score, prefix in live:
            scores = model.compute_next_log_probabilities(source, prefix)
            for token in list_allowed_tokens(model, prefix, min_length, max_length):
                extensions.append((prefix_score + float(scores[token]), [*prefix, token]))
        extensions.sort(key=lambda extension: -extension[0])
        finished += [(score, tokens) for score, tokens in extensions[:size] if tokens[-1] == EOS_ID]
        live = [(score, tokens) for score, tokens in extensions if tokens[-1] != EOS_ID][:size]
    finished.sort(key=lambda hypothesis: -hypothesis[0] / len(hypothesis[1]) ** length_penalty)
    return [(tokens[:-1], log_probability) for log_probability, tokens in finished]


@given(SOURCES, st.sampled_from([3, 150]), st.integers(1, 20), LENGTH_PENALTIES, st.data())
def test_beam_search_matches_reference(engine, source, word_count, size, length_penalty, data):
    model = FakeModel(word_count)
    max_length = data.draw(st.integers(1, 7))
    min_length = data.draw(st.integers(0, max_length))
    n_best = data.draw(st.integers(1, size))
    lengths = {"min_length": min_length, "max_length": max_length}
    beam = {"size": size, "length_penalty": length_penalty, "n_best": n_best}

    [hypotheses] = decode_hypotheses(engine, model.create_job([source], beam=beam, **lengths))

    expected = run_reference_beam_search(model, source, size, length_penalty, **lengths)
    actual = [(hypothesis.tokens, hypothesis.log_probability) for hypothesis in hypotheses]
    assert actual == expected[:n_best]


@given(SOURCES, LENGTH_PENALTIES, st.integers(0, 3))
def test_exhaustive_beam_ranks_every_output(engine, source, length_penalty, min_length):
    model = FakeModel()
    beam = {"size": 1000, "n_best": 1000, "length_penalty": length_penalty}
    job = model.create_job([source], beam=beam, min_length=min_length, max_length=4)

    [hypotheses] = decode_hypotheses(engine, job)

    def compute_score(tokens):
        return model.compute_log_probability(source, tokens) / (len(tokens) + 1) ** length_penalty

    expected = sorted(model.enumerate_outputs(min_length, 4), key=compute_score, reverse=True)
    expected_scores = [compute_score(tokens) for tokens in expected]
    assert [hypothesis.tokens for hypothesis in hypotheses] == expected
    assert [hypothesis.score for hypothesis in hypotheses] == pytest.approx(expected_scores)


def test_beam_search_does_not_stop_confident_model_early(monkeypatch):
    with fault_injection.serve_faulty_model(
        fault_injection.predict_correctly, has_attention=True, monkeypatch=monkeypatch
    ) as client:
        response = client.translate(fault_injection.SOURCES, raw=True)

    actual = [translation.text for translation in response.translations]
    assert actual == fault_injection.REFERENCES


@given(SOURCES)
def test_greedy_search_selects_top_token_at_each_step(engine, source):
    model = FakeModel()
    lengths = {"min_length": 0, "max_length": 9}
    expected = []
    while len(expected) < lengths["max_length"]:
        scores = model.compute_next_log_probabilities(source, expected)
        top_token = max([EOS_ID, *model.word_ids], key=scores.__getitem__)
        if top_token == EOS_ID:
            break
        expected.append(top_token)

    [[greedy]] = decode_hypotheses(engine, model.create_job([source], greedy={}, **lengths))
    [[beam]] = decode_hypotheses(engine, model.create_job([source], beam={"size": 1}, **lengths))

    expected_log_probability = model.compute_log_probability(source, expected)
    assert greedy.tokens == beam.tokens == expected
    assert greedy.log_probability == beam.log_probability == expected_log_probability


def test_hypothesis_is_truncated_only_if_eos_was_not_top_token(engine):
    model = FakeModel()
    job = model.create_job([[4]], beam={"size": 40, "n_best": 40}, max_length=3)

    [hypotheses] = decode_hypotheses(engine, job)

    at_limit = [hypothesis for hypothesis in hypotheses if len(hypothesis.tokens) == 3]
    below_limit = [hypothesis for hypothesis in hypotheses if len(hypothesis.tokens) < 3]
    # The ids below EOS_ID are suppressed.
    expected = [
        model.compute_next_log_probabilities([4], hypothesis.tokens)[EOS_ID:].argmax() != 0
        for hypothesis in at_limit
    ]
    assert [hypothesis.is_truncated for hypothesis in at_limit] == expected
    assert set(expected) == {True, False}
    assert not any(hypothesis.is_truncated for hypothesis in below_limit)


@given(SOURCES, st.booleans(), st.sampled_from([0, 0.2, 1]))
def test_gnmt_penalties_match_published_formulas(engine, source, gnmt_length, coverage_penalty):
    model = FakeModel()
    beam = {
        "size": 1000,
        "n_best": 5,
        "length_penalty": 0.6,
        "gnmt_length": gnmt_length,
        "coverage_penalty": coverage_penalty,
    }

    [hypotheses] = decode_hypotheses(engine, model.create_job([source], beam=beam, max_length=3))

    def compute_score(tokens):
        length = len(tokens) + 1
        divisor = ((5 + length) / 6 if gnmt_length else length) ** 0.6
        coverage = sum(compute_attention(source, tokens[:position]) for position in range(length))
        log_coverage = np.log(coverage.clip(1e-10, 1)).sum()
        log_probability = model.compute_log_probability(source, tokens)
        return log_probability / divisor + coverage_penalty * log_coverage

    expected = sorted(model.enumerate_outputs(1, 3), key=compute_score, reverse=True)[:5]
    expected_scores = [compute_score(tokens) for tokens in expected]
    actual_scores = [hypothesis.score for hypothesis in hypotheses]
    assert [hypothesis.tokens for hypothesis in hypotheses] == expected
    assert actual_scores == pytest.approx(expected_scores, abs=1e-4)


@given(SOURCES, st.floats(0, 3), st.integers(2, 4))
def test_groups_of_size_one_match_greedy_searches_with_diversity_penalty(
    engine, source, penalty, groups
):
    model = FakeModel(6)
    length = 4
    expected_outputs = [[] for _ in range(groups)]
    for _ in range(length):
        selection_counts = np.zeros(model.vocabulary_size)
        for tokens in expected_outputs:
            log_probabilities = model.compute_next_log_probabilities(source, tokens)
            scores = log_probabilities - penalty * selection_counts
            tokens.append(max(model.word_ids, key=scores.__getitem__))
            selection_counts[tokens[-1]] += 1
    beam = {"size": groups, "groups": groups, "n_best": groups, "diversity_penalty": penalty}
    job = model.create_job([source], beam=beam, min_length=length, max_length=length)

    [hypotheses] = decode_hypotheses(engine, job)

    actual = sorted(tuple(hypothesis.tokens) for hypothesis in hypotheses)
    assert actual == sorted({tuple(tokens) for tokens in expected_outputs})
    for hypothesis in hypotheses:
        expected = model.compute_log_probability(source, hypothesis.tokens)
        assert hypothesis.log_probability == expected


def test_n_best_list_includes_best_hypothesis_of_each_group(engine):
    beam = {"size": 12, "groups": 3, "n_best": 3, "diversity_penalty": 100}
    job = FakeModel(20).create_job([[4]], beam=beam, min_length=3, max_length=3)

    [hypotheses] = decode_hypotheses(engine, job)

    assert len({hypothesis.tokens[0] for hypothesis in hypotheses}) == 3


@given(SOURCES)
def test_token_scores_and_alignment_follow_each_hypothesis_path(engine, source):
    model = FakeModel()
    source = [*source, EOS_ID]
    request_options = {"with_token_scores": True, "with_alignment": True}
    job = model.create_job([source], request_options, beam={"size": 5, "n_best": 5})

    [hypotheses] = decode_hypotheses(engine, job)

    for hypothesis in hypotheses:
        tokens = hypothesis.tokens
        expected_scores = [
            model.compute_next_log_probabilities(source, tokens[:position])[token]
            for position, token in enumerate([*tokens, EOS_ID])
        ]
        attention = [
            compute_attention(source, tokens[:position])[:-1] for position in range(len(tokens))
        ]
        assert hypothesis.token_log_probabilities == pytest.approx(expected_scores)
        assert hypothesis.alignment == [(row.argmax(), row.max()) for row in attention]


@given(
    SOURCES,
    st.sampled_from([{"beam": {"size": 3}}, {"greedy": {}}, {"sample": {"seed": 1, "n": 3}}]),
)
def test_stable_prefix_only_grows_and_starts_first_hypothesis(engine, source, strategy):
    stable_prefixes = []
    job = FakeModel().create_job([source], {"on_progress": stable_prefixes.append}, **strategy)

    [hypotheses] = decode_hypotheses(engine, job)

    assert stable_prefixes
    assert stable_prefixes == sorted(stable_prefixes, key=len)
    assert all(hypotheses[0].tokens[: len(prefix)] == prefix for prefix in stable_prefixes)
