"""Scheduled sampling: replacing some of the decoder's gold inputs with its own predictions.

From Bengio et al. (2015), "Scheduled Sampling for Sequence Prediction with Recurrent Neural
Networks".
"""

import math
from bisect import bisect

import torch
from torch import Tensor

from dragoman.zoo.architecture import Architecture
from dragoman.zoo.sequence_state import SequenceState
from dragoman.zoo.training.config.recipe import InputPolicyConfig

# The values that are searched for the constant k of the inverse sigmoid decay.
DECAY_CONSTANTS = range(1, 1 << 32)


def compute_teacher_forcing_ratio(
    input_policy: InputPolicyConfig, step: int, step_count: int
) -> float:
    """Return the probability of a gold input at `step`, which is epsilon in section 2.4.

    Each decay's constant is chosen so that it reaches `input_policy.last_share` at `step_count`.
    """
    if input_policy.name == "teacher-forcing":
        return 1.0
    if input_policy.name == "free-running":
        return 0.0
    final_ratio = input_policy.last_share
    if input_policy.decay == "linear":
        return 1 - (1 - final_ratio) * step / step_count
    if input_policy.decay == "exponential":
        return math.pow(final_ratio, step / step_count)
    index = bisect(
        DECAY_CONSTANTS, final_ratio, key=lambda k: _compute_inverse_sigmoid(k, step_count)
    )
    return _compute_inverse_sigmoid(DECAY_CONSTANTS[index], step)


def _compute_inverse_sigmoid(k: int, step: int) -> float:
    """Return k / (k + exp(step / k)), in a form that does not overflow."""
    odds = k * math.exp(-step / k)
    return odds / (odds + 1)


@torch.no_grad()
def sample_decoder_inputs(
    model: Architecture,
    source: Tensor,
    source_lengths: Tensor,
    gold_prefix: Tensor,
    teacher_forcing_ratio: float,
    should_sample: bool,
) -> Tensor:
    """Return decoder inputs [B, T] that mix gold tokens with the model's predictions.

    No gradient flows through a prediction, so a teacher-forced pass over the result is the paper's
    method, except that the predictions are made without dropout.

    Args:
        model: The model, which ends in training mode.
        source: Source token ids [B, S].
        source_lengths: Their lengths [B].
        gold_prefix: The gold decoder inputs [B, T]. The first, BOS, is always kept.
        teacher_forcing_ratio: The probability of keeping each gold token. The others are replaced
            by the model's prediction given the mixed inputs before them.
        should_sample: Whether a prediction is a sample, as opposed to the argmax.
    """
    model.eval()
    sequence_state = SequenceState(source_lengths)
    model.encode(source, sequence_state)
    prefix = gold_prefix.clone()
    positions = torch.arange(prefix.shape[1], device=prefix.device)
    keeps_gold = torch.rand(prefix.shape, device=prefix.device) < teacher_forcing_ratio
    for position in range(1, len(positions)):
        previous = slice(position - 1, position)
        hidden_states = model.decode(prefix[:, previous], positions[previous], sequence_state)
        log_probabilities = model.compute_log_probabilities(hidden_states, sequence_state)[:, 0]
        predicted_ids = (
            _sample_tokens(log_probabilities) if should_sample else log_probabilities.argmax(1)
        )
        gold_ids = gold_prefix[:, position]
        prefix[:, position] = torch.where(keeps_gold[:, position], gold_ids, predicted_ids)
    model.train()
    return prefix


def _sample_tokens(log_probabilities: Tensor) -> Tensor:
    """Sample one token id for each row of `log_probabilities` [B, V], by inverting the CDF.

    That takes one random number for each row. `torch.multinomial` draws one for each element.
    """
    cumulative = log_probabilities.float().contiguous().exp_().cumsum_(1)
    totals = cumulative[:, -1:]
    return torch.searchsorted(cumulative, torch.rand_like(totals) * totals)[:, 0]
