"""The training checkpoint: all the state that resuming a run needs, in one file."""

from dataclasses import dataclass, field
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, Self

import torch
from torch import Tensor

from dragoman.errors import InvalidArgument
from dragoman.files.atomic_write import replace_atomically

CHECKPOINT_FORMAT_VERSION = 1

StateDict = dict[str, Tensor]


@dataclass
class TrainingCheckpoint:
    """The state of a run. The field names are the keys of the stored file, so they cannot change.

    Attributes:
        recipe: The recipe, as JSON values.
        tokenizer: The serialized SentencePiece model.
        data_checksum: The CRC-32 of the training and validation pairs.
        step: The number of completed steps.
        target_pieces: The number of target tokens in those steps.
        seconds: The time spent on training and validation.
        hardware: The devices and the precision of the latest step.
        weights: The weights at the latest validation.
        optimizers: The state dict of each optimizer.
        losses: The training loss per token, by step.
        scores: The validation BLEU, by step.
        best_weights: The weights with the best scores, by step.
    """

    recipe: dict[str, Any]
    tokenizer: bytes
    data_checksum: int
    step: int = 0
    target_pieces: int = 0
    seconds: float = 0.0
    hardware: str = ""
    weights: StateDict = field(default_factory=dict)
    optimizers: list[dict[str, Any]] = field(default_factory=list)
    losses: dict[int, float] = field(default_factory=dict)
    scores: dict[int, float] = field(default_factory=dict)
    best_weights: dict[int, StateDict] = field(default_factory=dict)

    def record_validation(self, score: float, weights: StateDict, best_count: int) -> None:
        """Record `score` and `weights` for the current step, and keep the `best_count` best.

        Ties go to the later step.
        """
        self.scores[self.step] = score
        self.weights = {name: tensor.to("cpu", copy=True) for name, tensor in weights.items()}
        candidates = self.best_weights | {self.step: self.weights}
        ranked_steps = sorted(candidates, key=lambda step: (self.scores[step], step))
        self.best_weights = {step: candidates[step] for step in sorted(ranked_steps[-best_count:])}

    @property
    def validations_since_best(self) -> int:
        scores = list(self.scores.values())
        return len(scores) - 1 - scores.index(max(scores)) if scores else 0

    def average_best_weights(self) -> StateDict:
        """Return the elementwise mean of `best_weights` (checkpoint averaging)."""
        state_dicts = self.best_weights.values()
        return {
            name: torch.stack([state_dict[name] for state_dict in state_dicts]).mean(0)
            for name in self.weights
        }

    def save(self, path: Path) -> None:
        """Replace the file `path` atomically."""
        with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            torch.save({"format_version": CHECKPOINT_FORMAT_VERSION, **vars(self)}, file)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a checkpoint, or raise InvalidArgument if it is corrupt or of another version."""
        try:
            fields = dict(torch.load(path, map_location="cpu", weights_only=True))
            version = fields.pop("format_version")
            if version != CHECKPOINT_FORMAT_VERSION:
                raise InvalidArgument(
                    f"{path} has format version {version}, "
                    f"and this release reads version {CHECKPOINT_FORMAT_VERSION}"
                )
            return cls(**fields)
        except UnpicklingError, EOFError, OSError, RuntimeError, LookupError, TypeError:
            raise InvalidArgument(
                f"{path} cannot be read as a checkpoint; delete it to start again"
            ) from None
