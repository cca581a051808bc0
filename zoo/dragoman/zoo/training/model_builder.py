"""Builds the model that a recipe describes, with random weights or those of a parent model."""

import json
import tomllib
from dataclasses import dataclass
from inspect import signature
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from dragoman.bundle.lexicon import Lexicon
from dragoman.bundle.loader import read_lexicon
from dragoman.bundle.manifest import (
    CARD_FILENAME,
    LEXICON_FILENAME,
    MANIFEST_FILENAME,
    RUN_METADATA_FILENAME,
    WEIGHTS_FILENAME,
    BundleCard,
    Hyperparameters,
    LanguagePair,
)
from dragoman.errors import InvalidArgument
from dragoman.zoo import TRAINABLE_ARCHITECTURES
from dragoman.zoo.architecture import Architecture
from dragoman.zoo.training.config.recipe import ModelConfig
from dragoman.zoo.training.model_lookup import find_model_directory

ZERO_ALLOWED_HYPERPARAMETERS = ("residual_layers", "coverage_loss")


@dataclass(frozen=True)
class InitializedModel:
    """A model that is ready to train, and the metadata to store with its weights.

    `hyperparameters` has every constructor argument, with a dropout of 0 for serving. The
    `inherited_` fields are those of the parent model, `model.start_from`.
    """

    model: Architecture
    architecture: str
    hyperparameters: Hyperparameters
    inherited_card: BundleCard | None = None
    inherited_trained_length: int = 0
    inherited_lexicon: Lexicon | None = None
    inherited_languages: tuple[LanguagePair, ...] = ()


def build_model(
    config: ModelConfig, vocabulary_size: int, data_directory: Path
) -> InitializedModel:
    """Build a new model, or load `config.start_from`, which is relative to `data_directory`.

    Raises:
        InvalidArgument: If a hyperparameter is invalid, or the parent model cannot be loaded.
        UnknownModel: If the parent model does not exist.
    """
    if config.start_from:
        parent_directory = find_model_directory(config.start_from, data_directory)
        return _load_parent_model(parent_directory, config.dropout)
    assert config.architecture
    model_class = TRAINABLE_ARCHITECTURES[config.architecture]
    hyperparameters = _resolve_hyperparameters(config.architecture, config.hyperparameters)
    hyperparameters |= {"vocabulary": vocabulary_size, "dropout": 0.0}
    try:
        model = model_class(**hyperparameters | {"dropout": config.dropout})
        # Some incompatible sizes fail only in a forward pass.
        tokens = torch.zeros(1, 1, dtype=torch.int64)
        model(source=tokens, source_lengths=torch.tensor([1]), prefix=tokens)
    except (RuntimeError, ValueError, ZeroDivisionError) as error:
        raise InvalidArgument(
            f"the sizes are incompatible: {error}", "model.hyperparameters"
        ) from None
    return InitializedModel(model, config.architecture, hyperparameters)


def _resolve_hyperparameters(architecture: str, overrides: Hyperparameters) -> Hyperparameters:
    """Validate `overrides`, and merge them into the defaults of the architecture's constructor."""
    defaults = {
        name: parameter.default
        for name, parameter in signature(TRAINABLE_ARCHITECTURES[architecture]).parameters.items()
        if name not in ("vocabulary", "dropout")
    }
    for name, value in overrides.items():
        field = f"model.hyperparameters.{name}"
        if name not in defaults:
            raise InvalidArgument(f"{architecture} has only {', '.join(defaults)}", field)
        expected_type = type(defaults[name])
        is_int_for_float = type(value) is int and expected_type is float
        if type(value) is not expected_type and not is_int_for_float:
            raise InvalidArgument(
                f"{value} does not have the type of its default, {defaults[name]}", field
            )
        min_value = 0 if name in ZERO_ALLOWED_HYPERPARAMETERS else 1
        if not isinstance(value, str | bool) and not value >= min_value:  # This also rejects NaN.
            raise InvalidArgument(f"must be {min_value} or more", field)
    return defaults | overrides


def _load_parent_model(directory: Path, dropout: float) -> InitializedModel:
    """Load the finished run or the bundle in `directory`, to be trained with `dropout`."""
    metadata_path = directory / RUN_METADATA_FILENAME
    if not metadata_path.exists():
        metadata_path = directory / MANIFEST_FILENAME
    lexicon_path = directory / LEXICON_FILENAME
    try:
        metadata = json.loads(metadata_path.read_bytes())
        architecture = metadata["architecture"]
        hyperparameters = metadata["hyperparameters"]
        model = TRAINABLE_ARCHITECTURES[architecture](**hyperparameters | {"dropout": dropout})
        model.load_state_dict(load_file(directory / WEIGHTS_FILENAME))
        card = BundleCard(**tomllib.loads((directory / CARD_FILENAME).read_text("utf-8-sig")))
        return InitializedModel(
            model,
            architecture,
            hyperparameters,
            inherited_card=card,
            inherited_trained_length=metadata["trained_length"],
            inherited_lexicon=read_lexicon(lexicon_path) if lexicon_path.exists() else None,
            inherited_languages=tuple(map(LanguagePair.model_validate, metadata["languages"])),
        )
    except (KeyError, TypeError, ValueError, RuntimeError, SafetensorError) as error:
        raise InvalidArgument(
            f"{directory} cannot be loaded: {error!r}", "model.start_from"
        ) from None
