"""The input of an export: the paths of a model's files, and its metadata."""

from dataclasses import dataclass, field
from inspect import signature
from pathlib import Path

import torch
from safetensors.torch import load_file

from dragoman.bundle.manifest import (
    MAX_SEQUENCE_TOKENS,
    UNDETERMINED_PAIR,
    Hyperparameters,
    LanguagePair,
)
from dragoman.errors import InvalidArgument
from dragoman.zoo import ARCHITECTURES
from dragoman.zoo.architecture import Architecture

MAX_REPORTED_CAUSE_LENGTH = 400


@dataclass(frozen=True)
class ModelCheckpoint:
    """A trained model, and everything that its bundle records about it.

    Attributes:
        weights: The safetensors file.
        tokenizer: The SentencePiece model.
        architecture: A key of ARCHITECTURES.
        hyperparameters: The arguments of the architecture's constructor.
        languages: The language pairs that the model translates.
        trained_length: The maximum source length in training, in tokens.
        card: The model card. If None, a default one is written.
        tasks: The prefix of each task other than translation.
        source_tokenizer: The source's SentencePiece model, if it differs from `tokenizer`.
        shortlist_projection_path: The fitted low-rank projection that selects the shortlist. It is
            reused unless there are `calibration_texts`.
        calibration_texts: Source sentences on which to fit the shortlist projection and measure
            `text_attention`.
        lexicon: The lexicon of the adequacy check.
        text_attention: The manifest's value, if it has been measured before.
    """

    weights: Path
    tokenizer: Path
    architecture: str
    hyperparameters: Hyperparameters = field(default_factory=dict)
    languages: tuple[LanguagePair, ...] = (UNDETERMINED_PAIR,)
    trained_length: int = MAX_SEQUENCE_TOKENS
    card: Path | None = None
    tasks: dict[str, str] = field(default_factory=dict)
    source_tokenizer: Path | None = None
    shortlist_projection_path: Path | None = None
    calibration_texts: tuple[str, ...] = ()
    lexicon: Path | None = None
    text_attention: float | None = None

    def resolve_hyperparameters(self) -> Hyperparameters:
        """Return all constructor arguments, so that a bundle does not depend on the defaults."""
        bound_arguments = signature(ARCHITECTURES[self.architecture]).bind(**self.hyperparameters)
        bound_arguments.apply_defaults()
        return dict(bound_arguments.arguments)

    def load_model(self) -> Architecture:
        """Return the model in float32 and in evaluation mode.

        Raises:
            InvalidArgument: If the architecture is unknown, or if the weights are not finite
                float16 or float32 tensors of the shapes that `hyperparameters` imply.
        """
        if self.architecture not in ARCHITECTURES:
            raise InvalidArgument(f"this release has no architecture {self.architecture!r}")
        tensors = load_file(self.weights)
        for name, tensor in tensors.items():
            if tensor.dtype not in (torch.float16, torch.float32):
                raise InvalidArgument(
                    f"{self.weights}: {name} is {tensor.dtype}, not float16 or float32"
                )
            if not tensor.isfinite().all():
                raise InvalidArgument(f"{self.weights}: {name} holds NaN or infinity")
        try:
            # The meta device allocates no memory for shapes that have not been validated yet.
            with torch.device("meta"):
                model = ARCHITECTURES[self.architecture](**self.hyperparameters)
            state_dict = {name: tensor.float() for name, tensor in tensors.items()}
            model.load_state_dict(state_dict, assign=True)
        except (RuntimeError, TypeError) as error:
            cause = " ".join(str(error).split())[:MAX_REPORTED_CAUSE_LENGTH]
            raise InvalidArgument(
                f"the weights do not match the hyperparameters: {cause}"
            ) from None
        return model.eval()
