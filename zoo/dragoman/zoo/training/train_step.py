"""One optimization step. Nothing here synchronizes the host with the GPU."""

from copy import deepcopy

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from dragoman.arrays import Float32Array
from dragoman.zoo.architecture import Architecture
from dragoman.zoo.training.config.recipe import Recipe
from dragoman.zoo.training.data.batching import BatchSampler
from dragoman.zoo.training.data.dataset import Int64Array, TrainingDataset
from dragoman.zoo.training.data.tokenizer import SentencePieceTokenizer
from dragoman.zoo.training.distillation import SoftTargets, compute_log_probabilities_at
from dragoman.zoo.training.distributed import DistributedContext
from dragoman.zoo.training.loss import TrainingLoss
from dragoman.zoo.training.optim.factory import GRADIENT_SCALE, build_optimizers
from dragoman.zoo.training.scheduled_sampling import (
    compute_teacher_forcing_ratio,
    sample_decoder_inputs,
)


class TrainStep:
    """Runs the forward pass, the backward pass and the optimizers on one batch at a time."""

    def __init__(
        self,
        model: Architecture,
        recipe: Recipe,
        dataset: TrainingDataset,
        tokenizer: SentencePieceTokenizer,
        distributed_context: DistributedContext,
    ) -> None:
        self.model = model.to(distributed_context.device)
        self.uses_mixed_precision = (
            recipe.optimizer.mixed_precision and distributed_context.has_bfloat16
        )
        precision = "mixed bfloat16" if self.uses_mixed_precision else "float32"
        self.hardware_description = f"{distributed_context} in {precision}"
        self.optimizers = build_optimizers(model, recipe, self.uses_mixed_precision)
        self.batch_sampler = BatchSampler(dataset, recipe.batches.pieces, recipe.seed)
        self._recipe = recipe
        self._dataset = dataset
        self._distributed_context = distributed_context
        self._pad_id = tokenizer.pad_id()
        self._bos_id = tokenizer.bos_id()
        self._parameters = list(model.parameters())
        # `model` has its parent's weights until the trainer restores a checkpoint or takes a step.
        self._parent_model = deepcopy(model).eval() if dataset.distillation_weights.any() else None
        self._loss_module: nn.Module = TrainingLoss(model, recipe.optimizer.label_smoothing)
        if distributed_context.world_size > 1:
            self._loss_module = DistributedDataParallel(self._loss_module)

    def seed_dropout(self, step: int) -> None:
        """Seed PyTorch's generator from the recipe's seed, `step` and the rank.

        The trainer calls this at each checkpoint, so checkpoints need not store generator state.
        """
        seeds = np.random.SeedSequence([self._recipe.seed, step, self._distributed_context.rank])
        torch.manual_seed(int(seeds.generate_state(1)[0]))

    def run_step(self, step: int) -> tuple[Tensor, int]:
        """Update the weights on the batch of `step`.

        The ranks split one global batch, so the number of ranks does not change what is learned.

        Returns:
            The summed loss of this rank's shard, and the target token count of the global batch.
        """
        rank = self._distributed_context.rank
        world_size = self._distributed_context.world_size
        batch_indices = self.batch_sampler.get_batch_indices(step)
        token_count = int(self._dataset.targets.lengths[batch_indices].sum())
        shard_indices = batch_indices[rank::world_size]
        if len(shard_indices):
            loss = self.compute_summed_loss(shard_indices, step)
        else:
            # A rank with an empty shard must still take part in the all-reduce of the gradients.
            loss = 0 * self.compute_summed_loss(batch_indices[:1], step)

        # The all-reduce divides by world_size.
        torch.autograd.backward(loss * (GRADIENT_SCALE * world_size / token_count))
        max_norm = GRADIENT_SCALE * self._recipe.optimizer.clip_norm
        nn.utils.clip_grad_norm_(self._parameters, max_norm)
        learning_rate = self._recipe.schedule.compute_learning_rate(step)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach(), token_count

    def compute_summed_loss(self, indices: Int64Array, step: int) -> Tensor:
        """Return the loss, summed over target tokens, of the dataset's pairs at `indices`."""
        sources = self._dataset.sources
        targets = self._dataset.targets
        copy_to_device = self._distributed_context.copy_to_device
        source = copy_to_device(sources.build_padded_batch(indices, self._pad_id))
        source_lengths = copy_to_device(sources.lengths[indices])
        target = targets.build_padded_batch(indices, self._pad_id)
        prefix = copy_to_device(np.insert(target[:, :-1], 0, self._bos_id, axis=1))
        is_token = np.arange(target.shape[1]) < targets.lengths[indices, None]
        distillation_weights = is_token * self._dataset.distillation_weights[indices, None]
        label_indices = np.flatnonzero(is_token & (distillation_weights == 0))

        input_policy = self._recipe.regime
        ratio = compute_teacher_forcing_ratio(input_policy, step, self._recipe.schedule.steps)
        if ratio < 1:
            with self._create_autocast():
                prefix = sample_decoder_inputs(
                    self.model,
                    source,
                    source_lengths,
                    gold_prefix=prefix,
                    teacher_forcing_ratio=ratio,
                    should_sample=input_policy.samples,
                )
        soft_targets = self._predict_with_parent(
            source, source_lengths, prefix, distillation_weights
        )
        # A separate context, because autocast would reuse the weights that it cast under no_grad.
        with self._create_autocast():
            loss: Tensor = self._loss_module(
                source,
                source_lengths,
                prefix,
                label_indices=copy_to_device(label_indices),
                labels=copy_to_device(target.flat[label_indices]),
                soft_targets=soft_targets,
            )
        return loss

    @torch.no_grad()
    def _predict_with_parent(
        self, source: Tensor, source_lengths: Tensor, prefix: Tensor, weights: Float32Array
    ) -> SoftTargets | None:
        """Return the parent's predictions where `weights` [B, T] is not 0, or None if nowhere."""
        if self._parent_model is None or not weights.any():
            return None
        copy_to_device = self._distributed_context.copy_to_device
        row_indices = np.flatnonzero(weights.any(axis=1))
        rows = copy_to_device(row_indices)
        indices_in_rows = copy_to_device(np.flatnonzero(weights[row_indices]))
        with self._create_autocast():
            hidden_states, sequence_state = self._parent_model.run_teacher_forcing(
                source[rows], source_lengths[rows], prefix[rows]
            )
            log_probabilities = compute_log_probabilities_at(
                self._parent_model, hidden_states, sequence_state, indices_in_rows
            )
        indices = np.flatnonzero(weights)
        return SoftTargets(
            copy_to_device(indices), log_probabilities, copy_to_device(weights.flat[indices])
        )

    def _create_autocast(self) -> torch.autocast:
        device_type = self._distributed_context.device.type
        return torch.autocast(device_type, torch.bfloat16, enabled=self.uses_mixed_precision)
