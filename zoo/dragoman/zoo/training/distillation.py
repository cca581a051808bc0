"""Word-level distillation from the parent model, which limits forgetting in fine-tuning.

On a distilled pair, the model learns the parent's distribution of each next token instead of the
reference token. That gradient is zero until the model drifts from its parent, whereas the reference
token's is mostly noise on text that the parent has already learned.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from dragoman.zoo.architecture import Architecture
from dragoman.zoo.sequence_state import SequenceState


@dataclass(frozen=True)
class SoftTargets:
    """The parent's predictions at M positions of a batch.

    Attributes:
        indices: The positions [M] in the flattened decoder inputs.
        log_probabilities: The parent's distribution [M, V] at each.
        weights: The loss weight [M] of each.
    """

    indices: Tensor
    log_probabilities: Tensor
    weights: Tensor


def compute_log_probabilities_at(
    model: Architecture, hidden_states: Tensor, sequence_state: SequenceState, indices: Tensor
) -> Tensor:
    """Return log-probabilities [M, V] at `indices` [M] of the flattened `hidden_states` [B, T]."""
    if model.has_softmax_output:
        selected_states = hidden_states.flatten(0, 1).index_select(0, indices)
        return model.compute_log_probabilities(selected_states, sequence_state)
    log_probabilities = model.compute_log_probabilities(hidden_states, sequence_state)
    return log_probabilities.flatten(0, 1).index_select(0, indices)


def compute_distillation_loss(log_probabilities: Tensor, targets: SoftTargets) -> Tensor:
    """Return the weighted sum of KL(parent || model), given the model's `log_probabilities`."""
    divergences = F.kl_div(
        log_probabilities, targets.log_probabilities, reduction="none", log_target=True
    )
    return torch.sum(divergences.sum(1) * targets.weights)
