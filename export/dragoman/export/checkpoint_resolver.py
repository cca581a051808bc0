"""Resolves the argument of `dragoman export` to a `ModelCheckpoint`."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal

import torch
from pydantic import PositiveInt
from safetensors import SafetensorError, safe_open

from dragoman.bundle.loader import Bundle, compute_file_sha256, load_bundle
from dragoman.bundle.manifest import (
    CARD_FILENAME,
    CHECKPOINT_FILENAME,
    LEXICON_FILENAME,
    MANIFEST_FILENAME,
    RUN_METADATA_FILENAME,
    SHORTLIST_PROJECTION_FILENAME,
    SOURCE_TOKENIZER_FILENAME,
    TOKENIZER_FILENAME,
    WEIGHTS_FILENAME,
    Hyperparameters,
    LanguagePair,
    StrictSchema,
)
from dragoman.bundle.registry import BundleRegistry
from dragoman.errors import DamagedBundle, InvalidArgument
from dragoman.export.checkpoint import ModelCheckpoint
from dragoman.export.importers import import_model
from dragoman.export.importers.model_files import CONFIG_FILENAME, HubModelFiles, ModelFiles
from dragoman.zoo import ARCHITECTURES
from dragoman.zoo.architecture import Architecture

HUB_NAME_PATTERN = re.compile(
    r"(?P<repository>\w[\w.-]*/[\w.-]+)(?<!\.safetensors)(?:@(?P<revision>\S+))?"
)


class RunMetadata(StrictSchema):
    """The metadata file that `dragoman train` writes next to a finished run's weights."""

    format_version: Literal[1]
    architecture: str
    hyperparameters: Hyperparameters
    languages: tuple[LanguagePair, ...]
    trained_length: PositiveInt


def resolve_checkpoint(
    name_or_path: str, registry: BundleRegistry, temporary_directory: Path
) -> ModelCheckpoint:
    """Return the checkpoint that `name_or_path` refers to.

    Args:
        name_or_path: In order of precedence: a weights file; the directory of a Transformers model,
            a run or a bundle; a model in `registry`; or a Hub repository, as owner/name@revision.
        registry: The known models.
        temporary_directory: Where an imported model's converted files are written.

    Raises:
        InvalidArgument: If it is none of those, or is invalid.
        Unavailable: If a download from the Hub fails.
    """
    path = Path(name_or_path)
    if path.name == WEIGHTS_FILENAME and (
        path.with_name(RUN_METADATA_FILENAME).exists() or path.with_name(MANIFEST_FILENAME).exists()
    ):
        return resolve_checkpoint(str(path.parent.resolve()), registry, temporary_directory)
    if path.is_file():
        return _identify_weights_file(path, registry)
    if (path / CONFIG_FILENAME).exists():
        return import_model(ModelFiles(name_or_path), temporary_directory)
    if (path / RUN_METADATA_FILENAME).exists():
        return _read_run_checkpoint(path)
    if (path / CHECKPOINT_FILENAME).exists():
        raise InvalidArgument(
            f"the run in {name_or_path} has not finished; repeat its `dragoman train` command to "
            "resume it, or add --finish to write the model without further training"
        )
    if name_or_path in registry.names and not (path / MANIFEST_FILENAME).exists():
        return get_bundle_checkpoint(registry.get_bundle(name_or_path))
    if path.is_dir():
        return get_bundle_checkpoint(load_bundle(path.resolve()))
    if match := HUB_NAME_PATTERN.fullmatch(name_or_path):
        hub_files = HubModelFiles(match["repository"], match["revision"])
        return import_model(hub_files, temporary_directory)
    raise InvalidArgument(
        f"{name_or_path} is not a file, a directory, a Hugging Face name such as "
        f"google-t5/t5-small, or a model; the models are {', '.join(registry.names)}"
    )


def get_bundle_checkpoint(bundle: Bundle) -> ModelCheckpoint:
    """Return the checkpoint within `bundle`, or raise InvalidArgument if it is an ensemble."""
    if bundle.members:
        raise InvalidArgument(f"{bundle.name} is an ensemble, and has no weights of its own")
    manifest = bundle.manifest

    def find_optional_file(filename: str) -> Path | None:
        return bundle.directory / filename if filename in manifest.sha256 else None

    return ModelCheckpoint(
        weights=bundle.directory / WEIGHTS_FILENAME,
        tokenizer=bundle.directory / TOKENIZER_FILENAME,
        architecture=manifest.architecture,
        hyperparameters=manifest.hyperparameters,
        languages=manifest.languages,
        trained_length=manifest.trained_length,
        card=bundle.directory / CARD_FILENAME,
        tasks=manifest.tasks,
        source_tokenizer=find_optional_file(SOURCE_TOKENIZER_FILENAME),
        shortlist_projection_path=find_optional_file(SHORTLIST_PROJECTION_FILENAME),
        lexicon=find_optional_file(LEXICON_FILENAME),
        text_attention=manifest.text_attention,
    )


def _read_run_checkpoint(run_directory: Path) -> ModelCheckpoint:
    run_files = ModelFiles(str(run_directory))
    metadata = run_files.read_validated_json(RUN_METADATA_FILENAME, RunMetadata)
    return ModelCheckpoint(
        weights=run_directory / WEIGHTS_FILENAME,
        tokenizer=run_directory / TOKENIZER_FILENAME,
        architecture=metadata.architecture,
        hyperparameters=metadata.hyperparameters,
        languages=metadata.languages,
        trained_length=metadata.trained_length,
        card=run_directory / CARD_FILENAME,
        lexicon=run_files.find_file(LEXICON_FILENAME),
    )


def _identify_weights_file(path: Path, registry: BundleRegistry) -> ModelCheckpoint:
    """Identify a bare weights file by its hash, or else by its tensors' names and shapes."""
    # A copy of a known model's weights keeps that model's card, and so its license terms.
    sha256 = compute_file_sha256(path)
    for name in registry.names:
        with suppress(DamagedBundle):  # An unrelated corrupt bundle must not fail the export.
            bundle = registry.get_bundle(name)
            if bundle.weights_sha256 == sha256:
                return get_bundle_checkpoint(bundle)
    try:
        with safe_open(path, "numpy") as file:
            names = file.keys()
            shapes = {name: tuple(file.get_slice(name).get_shape()) for name in names}
    except SafetensorError as error:
        raise InvalidArgument(f"{path} is not a valid safetensors file: {error}") from error
    for architecture, model_class in ARCHITECTURES.items():
        if shapes == _get_default_shapes(model_class):
            return ModelCheckpoint(path, path.with_name(TOKENIZER_FILENAME), architecture)
    raise InvalidArgument(
        f"the tensors in {path} have the names and shapes of none of the architectures: "
        + ", ".join(ARCHITECTURES)
    )


def _get_default_shapes(model_class: Callable[..., Architecture]) -> dict[str, tuple[int, ...]]:
    with torch.device("meta"):
        return {name: tuple(tensor.shape) for name, tensor in model_class().state_dict().items()}
