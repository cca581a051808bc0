"""Tests of the loss, dropout and scheduled sampling against straightforward implementations."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from dragoman.zoo import ARCHITECTURES
from dragoman.zoo.layers.dropout import Dropout
from dragoman.zoo.training.config.recipe import InputPolicyConfig
from dragoman.zoo.training.loss import MAX_LOGITS_PER_CHUNK, TrainingLoss
from dragoman.zoo.training.scheduled_sampling import (
    compute_teacher_forcing_ratio,
    sample_decoder_inputs,
)
from support.random_checkpoints import VOCABULARY_SIZE, create_random_tokens, create_tiny_model

SOURCE_LENGTHS = torch.tensor([6, 3])


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_training_loss_and_gradients_match_autograd(architecture, monkeypatch):
    monkeypatch.setitem(MAX_LOGITS_PER_CHUNK, "cpu", 3 * VOCABULARY_SIZE)
    model = create_tiny_model(architecture)
    source = create_random_tokens(2, 6)
    prefix = create_random_tokens(2, 5)
    label_indices = torch.tensor([0, 1, 2, 5, 6, 7, 8, 9])
    labels = create_random_tokens(8)
    loss_module = TrainingLoss(model, label_smoothing=0.1)
    actual = loss_module(source, SOURCE_LENGTHS, prefix, label_indices, labels)

    hidden_states, state = model.run_teacher_forcing(source, SOURCE_LENGTHS, prefix)
    scores = model.compute_log_probabilities(hidden_states, state).flatten(0, 1)[label_indices]
    expected = F.cross_entropy(scores, labels, label_smoothing=0.1, reduction="sum")
    auxiliary_loss = model.compute_auxiliary_loss(state)
    if auxiliary_loss is not None:
        expected = expected + auxiliary_loss.flatten()[label_indices].sum()
    actual_gradients = torch.autograd.grad(actual / len(labels), list(model.parameters()))
    expected_gradients = torch.autograd.grad(expected / len(labels), list(model.parameters()))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(actual_gradients, expected_gradients, rtol=1e-4, atol=1e-5)


def test_coverage_loss_is_overlap_with_earlier_attention():
    model = create_tiny_model("pointer-generator")
    source = create_random_tokens(2, 6)
    _, state = model.run_teacher_forcing(source, SOURCE_LENGTHS, create_random_tokens(2, 5))
    attention = state.pointer_weights  # [B, T, S]
    torch.testing.assert_close(attention.sum(-1), torch.ones(2, 5))
    overlaps = [attention[:, step].minimum(attention[:, :step].sum(1)).sum(-1) for step in range(5)]
    torch.testing.assert_close(model.compute_auxiliary_loss(state), torch.stack(overlaps, 1))


@pytest.mark.parametrize("probability", [0.05, 0.3, 0.9])
def test_dropout_zeroes_each_column_at_its_rate_and_preserves_mean(probability):
    torch.manual_seed(0)
    ones = torch.ones(40_001, 7)
    output = Dropout(probability)(ones)
    zero_fractions = (output == 0).float().mean(0).tolist()
    assert zero_fractions == pytest.approx([probability] * 7, abs=0.01)
    assert output.mean() == pytest.approx(1, abs=0.02)
    assert Dropout(probability).eval()(ones).equal(ones)


@given(
    st.sampled_from(["linear", "exponential", "inverse-sigmoid"]),
    st.floats(0.01, 0.99),
    st.integers(1000, 10**6),
)
def test_teacher_forcing_ratio_decays_from_one_to_final_ratio(decay, final_ratio, step_count):
    policy = InputPolicyConfig(name="scheduled-sampling", decay=decay, last_share=final_ratio)
    steps = [step_count * tenths // 10 for tenths in range(11)]
    ratios = [compute_teacher_forcing_ratio(policy, step, step_count) for step in steps]
    assert (ratios[0], ratios[-1]) == pytest.approx((1, final_ratio), abs=0.02)
    assert all(earlier > later for earlier, later in pairwise(ratios))


@pytest.mark.parametrize(("name", "expected"), [("teacher-forcing", 1), ("free-running", 0)])
def test_teacher_forcing_ratio_is_constant_without_scheduled_sampling(name, expected):
    policy = InputPolicyConfig(name=name)
    assert compute_teacher_forcing_ratio(policy, step=5, step_count=10) == expected


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_decoder_input_is_gold_or_predicted_from_earlier_inputs(architecture):
    model = create_tiny_model(architecture)
    source = create_random_tokens(2, 6)
    gold_prefix = create_random_tokens(2, 101)
    prefix = sample_decoder_inputs(
        model, source, SOURCE_LENGTHS, gold_prefix, teacher_forcing_ratio=0.5, should_sample=False
    )
    assert model.training
    predictions = model(source, SOURCE_LENGTHS, prefix).argmax(-1)[:, :-1]
    is_gold = prefix[:, 1:] == gold_prefix[:, 1:]
    is_predicted = prefix[:, 1:] == predictions
    assert (is_gold | is_predicted).all()
    assert 75 < is_gold.sum() < 125


def test_free_running_samples_from_model_distribution():
    row_count = 20_000
    model = create_tiny_model("transformer")
    source = create_random_tokens(1, 2)
    lengths = torch.tensor([2])
    gold_prefix = create_random_tokens(1, 2)
    prefix = sample_decoder_inputs(
        model,
        source.expand(row_count, -1),
        lengths.expand(row_count),
        gold_prefix.expand(row_count, -1),
        teacher_forcing_ratio=0,
        should_sample=True,
    )
    actual = prefix[:, 1].bincount(minlength=VOCABULARY_SIZE) / row_count
    expected = model(source, lengths, gold_prefix)[0, 0].exp()
    torch.testing.assert_close(actual, expected, atol=0.01, rtol=0)
