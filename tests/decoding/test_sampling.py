"""Sampling, compared with the exact distribution of outputs."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.fake_model import EOS_ID, FakeModel, decode_hypotheses

SOURCE = [4, 5]
SEED_COUNT = 20
SAMPLES_PER_SEED = 1000
MIN_EXPECTED_COUNT = 5  # The usual condition for a chi-squared test.


def compute_token_distribution(model, prefix, temperature=1, top_k=0, top_p=1, epsilon=0):
    """Return the probability of each next token that survives truncation."""
    tokens = [EOS_ID, *model.word_ids]
    log_probabilities = model.compute_next_log_probabilities(SOURCE, prefix)[tokens]
    weights = np.exp(log_probabilities.astype(float) / temperature)
    top_indices = np.argsort(-weights)[: top_k or None]
    probabilities = weights[top_indices] / weights[top_indices].sum()
    probabilities = probabilities[probabilities.cumsum() - probabilities < top_p]
    kept_count = max(1, (probabilities / probabilities.sum() >= epsilon).sum())
    probabilities = probabilities[:kept_count]
    return {
        tokens[index]: probability / probabilities.sum()
        for index, probability in zip(top_indices, probabilities, strict=False)
    }


def compute_output_distribution(model, params, max_length, prefix=()):
    """Return the probability of each output, given that it starts with `prefix`."""
    if len(prefix) == max_length:
        return {prefix: 1}
    distribution = {}
    for token, token_probability in compute_token_distribution(model, prefix, **params).items():
        if token == EOS_ID:
            distribution[prefix] = token_probability
            continue
        completions = compute_output_distribution(model, params, max_length, (*prefix, token))
        for output, probability in completions.items():
            distribution[output] = token_probability * probability
    return distribution


@pytest.mark.parametrize(("word_count", "max_length"), [(3, 3), (150, 1)])
@pytest.mark.parametrize(
    "params",
    [
        {},
        {"temperature": 0.5},
        {"temperature": 3},
        {"top_k": 3},
        {"top_p": 0.8},
        {"epsilon": 0.025},
        {"temperature": 2, "top_k": 40, "top_p": 0.9, "epsilon": 0.02},
    ],
)
def test_sample_frequencies_match_model_distribution(engine, word_count, max_length, params):
    model = FakeModel(word_count)
    actual_counts = Counter()
    for seed in range(SEED_COUNT):
        sample = {"seed": seed, "n": SAMPLES_PER_SEED, **params}
        job = model.create_job([SOURCE], sample=sample, min_length=0, max_length=max_length)
        [hypotheses] = decode_hypotheses(engine, job)
        actual_counts.update(tuple(hypothesis.tokens) for hypothesis in hypotheses)

    expected_counts = {
        output: SEED_COUNT * SAMPLES_PER_SEED * probability
        for output, probability in compute_output_distribution(model, params, max_length).items()
    }
    assert actual_counts.keys() <= expected_counts.keys()
    chi_squared_terms = [
        (actual_counts[output] - expected_count) ** 2 / expected_count
        for output, expected_count in expected_counts.items()
        if expected_count >= MIN_EXPECTED_COUNT
    ]
    degrees_of_freedom = len(chi_squared_terms)
    standard_deviation = (2 * degrees_of_freedom) ** 0.5
    assert sum(chi_squared_terms) < degrees_of_freedom + 4 * standard_deviation


@pytest.mark.parametrize(
    "params",
    [{"temperature": 0}, {"temperature": 1e-5}, {"top_k": 1}, {"top_p": 0}, {"epsilon": 1}],
)
def test_sampling_is_greedy_at_extreme_parameter_values(engine, params):
    model = FakeModel(150)
    [[greedy]] = decode_hypotheses(engine, model.create_job([SOURCE], greedy={}))

    [samples] = decode_hypotheses(engine, model.create_job([SOURCE], sample={"n": 3, **params}))

    actual = [(sample.tokens, sample.log_probability) for sample in samples]
    assert actual == [(greedy.tokens, greedy.log_probability)] * 3


@given(st.integers(0, 2**64 - 2))
def test_seed_determines_each_sample_regardless_of_sample_count(engine, seed):
    model = FakeModel(150)

    def draw_samples(seed, sample_count):
        job = model.create_job([SOURCE], sample={"seed": seed, "n": sample_count})
        [samples] = decode_hypotheses(engine, job)
        return samples

    samples = draw_samples(seed, 4)
    assert draw_samples(seed, 9)[:4] == samples
    assert draw_samples(seed + 1, 4) != samples
    for sample in draw_samples(seed, 2):
        assert sample.log_probability == model.compute_log_probability(SOURCE, sample.tokens)
