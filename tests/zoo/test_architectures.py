"""Tests of each architecture in PyTorch."""

import pytest
import torch

from dragoman.zoo import ARCHITECTURES
from dragoman.zoo.sequence_state import SequenceState
from support.random_checkpoints import create_random_tokens, create_tiny_model


@pytest.fixture(params=ARCHITECTURES)
def model(request):
    return create_tiny_model(request.param)


@torch.no_grad()
def test_model_ignores_source_padding(model):
    source = create_random_tokens(2, 9)
    prefix = create_random_tokens(2, 5)
    actual = model(source, torch.tensor([4, 9]), prefix)[:1]
    expected = model(source[:1, :4], torch.tensor([4]), prefix[:1])
    torch.testing.assert_close(actual, expected)


@torch.no_grad()
def test_decoder_is_causal(model):
    source = create_random_tokens(1, 6)
    lengths = torch.tensor([6])
    prefix = create_random_tokens(1, 7)
    actual = model(source, lengths, prefix)[:, :3]
    torch.testing.assert_close(actual, model(source, lengths, prefix[:, :3]))


@torch.no_grad()
def test_incremental_decoding_matches_teacher_forcing(model):
    source = create_random_tokens(2, 6)
    lengths = torch.tensor([6, 3])
    prefix = create_random_tokens(2, 5)
    state = SequenceState(lengths)
    model.encode(source, state)
    steps = []
    for position in range(5):
        hidden_states = model.decode(prefix[:, [position]], torch.tensor([position]), state)
        steps.append(model.compute_log_probabilities(hidden_states, state))
    torch.testing.assert_close(torch.cat(steps, 1), model(source, lengths, prefix))


@pytest.mark.parametrize("architecture", ["rctm", "gru", "fixed-vector"])
def test_reverse_source_keeps_eos_last(architecture):
    model = create_tiny_model(architecture)
    source = torch.tensor([[5, 6, 7, 3]])
    reversed_source = torch.tensor([[7, 6, 5, 3]])
    lengths = torch.tensor([4])
    prefix = create_random_tokens(1, 3)
    expected = model(source, lengths, prefix)
    model.reverse_source = not model.reverse_source
    assert model(reversed_source, lengths, prefix).equal(expected)
    assert not model(source, lengths, prefix).equal(expected)


def test_pointer_generator_outputs_only_source_tokens_when_p_gen_is_zero():
    model = create_tiny_model("pointer-generator")
    torch.nn.init.constant_(model.switch.bias, -50)
    source = torch.tensor([[7, 9, 7, 11]])  # The last token is padding.
    probabilities = model(source, torch.tensor([3]), create_random_tokens(1, 5)).exp()
    torch.testing.assert_close(probabilities[..., [7, 9]].sum(-1), torch.ones(1, 5))


def test_every_parameter_gets_a_gradient(model):
    model.train()
    source = create_random_tokens(2, 12)
    log_probabilities = model(source, torch.tensor([12, 3]), create_random_tokens(2, 5))
    labels = create_random_tokens(10)
    torch.nn.functional.nll_loss(log_probabilities.flatten(0, 1), labels).backward()
    assert [name for name, parameter in model.named_parameters() if not parameter.grad.any()] == []
