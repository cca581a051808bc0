"""The training loss: cross-entropy with label smoothing (Szegedy et al., 2016)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dragoman.zoo.architecture import Architecture
from dragoman.zoo.training.distillation import (
    SoftTargets,
    compute_distillation_loss,
    compute_log_probabilities_at,
)

# By device type. On the CPU, a chunk of this size stays in the processor's cache.
MAX_LOGITS_PER_CHUNK = {"cpu": 1 << 21, "cuda": 1 << 28}


class TrainingLoss(nn.Module):
    """The teacher-forced pass and its loss, in one module for DistributedDataParallel to wrap."""

    def __init__(self, model: Architecture, label_smoothing: float) -> None:
        super().__init__()
        self.model = model
        self._label_smoothing = label_smoothing

    def forward(
        self,
        source: Tensor,
        source_lengths: Tensor,
        prefix: Tensor,
        label_indices: Tensor,
        labels: Tensor,
        soft_targets: SoftTargets | None = None,
    ) -> Tensor:
        """Return the loss, with any auxiliary loss, summed over the target tokens.

        Args:
            source: Source token ids [B, S].
            source_lengths: Their lengths [B].
            prefix: Decoder inputs [B, T].
            label_indices: The indices [N] in the flattened `prefix` that have a reference token.
            labels: The token ids [N] to predict at those indices.
            soft_targets: The parent model's predictions for the distilled pairs, if any.
        """

        def select_labelled(x: Tensor) -> Tensor:
            return x.flatten(0, 1).index_select(0, label_indices)

        model = self.model
        smoothing = self._label_smoothing
        hidden_states, sequence_state = model.run_teacher_forcing(source, source_lengths, prefix)
        if model.has_softmax_output:
            loss: Tensor = _FusedLinearCrossEntropy.apply(
                select_labelled(hidden_states), *model.get_output_layer(), labels, smoothing
            )
        else:
            log_probabilities = compute_log_probabilities_at(
                model, hidden_states, sequence_state, label_indices
            )
            loss = (1 - smoothing) * F.nll_loss(log_probabilities, labels, reduction="sum")
            loss = loss - smoothing * log_probabilities.mean(1).sum()
        if soft_targets:
            log_probabilities = compute_log_probabilities_at(
                model, hidden_states, sequence_state, soft_targets.indices
            )
            loss = loss + compute_distillation_loss(log_probabilities, soft_targets)
        auxiliary_loss = model.compute_auxiliary_loss(sequence_state)
        return loss if auxiliary_loss is None else loss + select_labelled(auxiliary_loss).sum()


class _FusedLinearCrossEntropy(torch.autograd.Function):
    """The output layer fused with the label-smoothed cross-entropy, summed over rows.

    The gradient of the logits is the softmax minus the smoothed one-hot label. So `forward`
    computes the loss and the gradients in one pass over the vocabulary, where autograd takes ten.
    """

    @staticmethod
    def forward(
        context: Any,
        hidden_states: Tensor,  # [N, D]
        weight: Tensor,  # [V, D]
        bias: Tensor | None,  # [V]
        labels: Tensor,  # [N]
        smoothing: float,
    ) -> Tensor:
        device_type = hidden_states.device.type
        vocabulary_size = len(weight)
        dtype = weight.dtype
        if torch.is_autocast_enabled(device_type):
            dtype = torch.get_autocast_dtype(device_type)
        chunk_size = max(1, MAX_LOGITS_PER_CHUNK[device_type] // vocabulary_size)
        hidden_chunks = hidden_states.to(dtype).split(chunk_size)
        label_chunks = labels[:, None].split(chunk_size)
        cast_weight = weight.to(dtype)

        hidden_gradients = []
        weight_gradient = torch.zeros_like(weight)
        bias_gradient = None if bias is None else torch.zeros_like(bias)
        negative_log_likelihoods = []
        label_logits = []
        for hidden_chunk, label_chunk in zip(hidden_chunks, label_chunks, strict=True):
            logits = F.linear(hidden_chunk, cast_weight, bias)
            probabilities = logits.softmax(1, dtype)
            label_probabilities = probabilities.gather(1, label_chunk)
            clamped = label_probabilities.float().clamp(min=torch.finfo(dtype).tiny)
            negative_log_likelihoods.append(-clamped.log())
            label_logits.append(logits.gather(1, label_chunk))
            # This overwrites `probabilities`.
            logit_gradients = probabilities.scatter_(
                1, label_chunk, label_probabilities - (1 - smoothing)
            ).sub_(smoothing / vocabulary_size)
            hidden_gradients.append(logit_gradients @ cast_weight)
            weight_gradient += logit_gradients.T @ hidden_chunk
            if bias_gradient is not None:
                bias_gradient += logit_gradients.sum(0)
        context.gradients = (torch.cat(hidden_gradients), weight_gradient, bias_gradient)

        # Label smoothing needs the mean log-probability over the vocabulary. That is the label's
        # log-probability minus the margin of the label's logit over the mean logit.
        mean_logit_sum = (hidden_states.sum(0, dtype=weight.dtype) * weight.mean(0)).sum()
        if bias is not None:
            mean_logit_sum += len(hidden_states) * bias.mean()
        margin_sum = torch.cat(label_logits).sum(dtype=weight.dtype) - mean_logit_sum
        return torch.cat(negative_log_likelihoods).sum() + smoothing * margin_sum

    @staticmethod
    def backward(context: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        [scale] = output_gradients
        gradients = [None if tensor is None else tensor * scale for tensor in context.gradients]
        return *gradients, None, None  # `labels` and `smoothing` have no gradient.
