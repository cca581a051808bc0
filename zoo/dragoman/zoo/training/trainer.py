"""The training loop, with periodic validation, checkpointing and early stopping."""

import math
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import NoReturn

import torch
from tqdm import tqdm

from dragoman.errors import InvalidArgument
from dragoman.zoo.training.config.recipe import Recipe
from dragoman.zoo.training.distributed import DistributedContext
from dragoman.zoo.training.outputs.checkpoint import TrainingCheckpoint
from dragoman.zoo.training.outputs.progress import ProgressReporter
from dragoman.zoo.training.train_step import TrainStep
from dragoman.zoo.training.validation import Validator

# Between validations, the host synchronizes with the GPU only to log the loss.
LOG_INTERVAL_STEPS = 100


@dataclass
class Trainer:
    """Trains `train_step.model`, and records the progress in `checkpoint`."""

    recipe: Recipe
    checkpoint: TrainingCheckpoint
    train_step: TrainStep
    validator: Validator
    distributed_context: DistributedContext
    reporter: ProgressReporter

    def run_training(self, checkpoint_path: Path) -> None:
        """Train from `checkpoint.step` until `schedule.steps`, or until early stopping.

        The checkpoint is saved to `checkpoint_path` after each validation.

        Raises:
            InvalidArgument: If the loss is not finite.
        """
        checkpoint = self.checkpoint
        step_count = self.recipe.schedule.steps
        validation = self.recipe.validation
        if checkpoint.step:
            self._restore_checkpoint()
        elif self.recipe.model.start_from:
            checkpoint.scores[0] = self._run_validation()

        with self.reporter.create_progress_bar(checkpoint.step, step_count) as progress_bar:
            while checkpoint.step < step_count:
                if checkpoint.validations_since_best == validation.patience:
                    self.reporter.log_message(
                        f"Stopped early: BLEU has not improved in {validation.patience} validations"
                    )
                    break
                start_time = perf_counter()
                validation_step = min(checkpoint.step + validation.every, step_count)
                self.train_step.seed_dropout(checkpoint.step)
                while checkpoint.step < validation_step:
                    log_step = min(checkpoint.step + LOG_INTERVAL_STEPS, validation_step)
                    self._train_until(log_step, progress_bar)
                score = self._run_validation()
                weights = self.train_step.model.state_dict()
                checkpoint.record_validation(score, weights, best_count=validation.average)
                checkpoint.seconds += perf_counter() - start_time
                checkpoint.hardware = self.train_step.hardware_description
                if self.distributed_context.is_leader:
                    self._save_checkpoint(checkpoint_path)

    def _restore_checkpoint(self) -> None:
        self.train_step.model.load_state_dict(self.checkpoint.weights)
        optimizers = self.train_step.optimizers
        for optimizer, state_dict in zip(optimizers, self.checkpoint.optimizers, strict=True):
            optimizer.load_state_dict(state_dict)
        self.reporter.log_message(f"Resuming after step {self.checkpoint.step:,}")

    def _save_checkpoint(self, path: Path) -> None:
        optimizers = self.train_step.optimizers
        self.checkpoint.optimizers = [optimizer.state_dict() for optimizer in optimizers]
        self.checkpoint.save(path)
        self.reporter.plot_learning_curve(self.checkpoint)

    def _train_until(self, end_step: int, progress_bar: tqdm[NoReturn]) -> None:
        """Run the steps before `end_step`, and log their loss per token and their throughput."""
        checkpoint = self.checkpoint
        start_time = perf_counter()
        steps = range(checkpoint.step, end_step)
        loss_sum = torch.zeros((), device=self.distributed_context.device)
        token_count = 0
        for step in steps:
            batch_loss, batch_token_count = self.train_step.run_step(step)
            loss_sum += batch_loss
            token_count += batch_token_count
            progress_bar.update()
        loss = self.distributed_context.all_reduce_sum(loss_sum) / token_count
        elapsed_seconds = perf_counter() - start_time
        if not math.isfinite(loss):
            raise InvalidArgument(f"the loss is {loss} by step {end_step:,}: lower schedule.rate")

        checkpoint.step = end_step
        checkpoint.losses[end_step] = loss
        checkpoint.target_pieces += token_count
        epoch = end_step / len(self.train_step.batch_sampler)
        self.reporter.log_message(
            f"Step {end_step:,}: epoch {epoch:.2f}, loss {loss:.3f}, "
            f"{1000 * elapsed_seconds / len(steps):.1f} ms a step, "
            f"{token_count / elapsed_seconds:,.0f} target pieces/s"
        )

    def _run_validation(self) -> float:
        """Compute and log the validation BLEU on the leader, and return it on every rank."""
        start_time = perf_counter()
        score = self.distributed_context.broadcast_from_leader(
            lambda: self.validator.compute_bleu(self.train_step.model)
        )
        self.reporter.log_message(
            f"Step {self.checkpoint.step:,}: validation BLEU {score:.2f}, "
            f"in {perf_counter() - start_time:.1f} s"
        )
        return score
