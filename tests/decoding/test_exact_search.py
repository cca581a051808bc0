"""Exact search, compared with brute force."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dragoman.decoding.prefix_tree import PrefixTree
from dragoman.decoding.search import exact
from support.fake_model import FakeModel, run_job

SOURCES = st.lists(st.integers(4, 6), min_size=1, max_size=5)


def find_most_probable_output(model, source, min_length, max_length):
    outputs = model.enumerate_outputs(min_length, max_length)
    return max(outputs, key=lambda tokens: model.compute_log_probability(source, tokens))


@given(SOURCES, st.integers(0, 6), st.integers(1, 3), st.sampled_from([1, 3, 64]))
def test_exact_search_finds_and_proves_optimum(engine, source, min_length, beam_size, max_rows):
    model = FakeModel()
    lengths = {"min_length": min_length, "max_length": 6}

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(exact, "MAX_ROWS_PER_STEP", max_rows)
        job = model.create_job([source], exact={"beam_size": beam_size}, **lengths)
        [result] = run_job(engine, job)

    expected = find_most_probable_output(model, source, **lengths)
    expected_log_probability = model.compute_log_probability(source, expected)
    [hypothesis] = result.hypotheses
    assert hypothesis.tokens == expected
    assert hypothesis.log_probability == hypothesis.score == expected_log_probability
    assert result.is_proved_optimal


@given(SOURCES, st.integers(1, 150))
def test_exact_search_respects_max_expansions_and_claims_no_false_proof(
    engine, source, max_expansions
):
    model = FakeModel()
    length = 6
    lengths = {"min_length": length, "max_length": length}
    beam = {"size": 1, "length_penalty": 0}
    [beam_result] = run_job(engine, model.create_job([source], beam=beam, **lengths))
    params = {"beam_size": 1, "max_expansions": max_expansions}

    [result] = run_job(engine, model.create_job([source], exact=params, **lengths))

    [hypothesis] = result.hypotheses
    assert result.expansion_count <= max_expansions
    assert hypothesis.log_probability >= beam_result.hypotheses[0].log_probability
    if result.is_proved_optimal:
        assert hypothesis.tokens == find_most_probable_output(model, source, **lengths)
        assert max_expansions >= length + 1


def test_exact_search_batches_expansions_and_bounds_node_count(engine, monkeypatch):
    used_node_counts = []
    reserve_nodes = PrefixTree.reserve_nodes

    def record_and_reserve_nodes(tree, node_count):
        used_node_counts.append(tree.used_node_count)
        reserve_nodes(tree, node_count)

    monkeypatch.setattr(PrefixTree, "reserve_nodes", record_and_reserve_nodes)
    model = FakeModel(6)
    max_expansions = 8000
    params = {"max_expansions": max_expansions}
    job = model.create_job([[4]], exact=params, min_length=18, max_length=18)
    [sequence] = job.sequences

    [result] = run_job(engine, job)

    assert result.expansion_count == max_expansions
    assert result.is_proved_optimal is False
    assert len(model.step_row_counts) < max_expansions / 30
    assert max(used_node_counts) <= sequence.cost.max_nodes < max_expansions / 4
