"""Builds a bundle in a temporary directory, verifies it, and then moves it into the zoo."""

import shutil
from pathlib import Path

from pydantic import ValidationError
from safetensors.numpy import save

from dragoman.bundle.loader import Bundle, compute_file_sha256, load_bundle, read_card
from dragoman.bundle.manifest import (
    ATTENTION_OUTPUT,
    CARD_FILENAME,
    FORMAT_VERSION,
    LEXICON_FILENAME,
    MANIFEST_FILENAME,
    MAX_SEQUENCE_TOKENS,
    OPTIONAL_HASHED_FILENAMES,
    REQUIRED_HASHED_FILENAMES,
    SHORTLIST_PROJECTION_FILENAME,
    SOURCE_TOKENIZER_FILENAME,
    TOKENIZER_FILENAME,
    WEIGHTS_FILENAME,
    Manifest,
    Vocabulary,
)
from dragoman.bundle.registry import MODEL_NAME_PATTERN
from dragoman.bundle.tokenizer import Tokenizer
from dragoman.errors import DragomanError, InvalidArgument, format_validation_error
from dragoman.export.checkpoint import ModelCheckpoint
from dragoman.export.incremental_state import infer_cache_specs
from dragoman.export.onnx_graphs import write_graphs
from dragoman.export.parity import measure_max_difference
from dragoman.export.shortlist_fitting import (
    ENGLISH_SAMPLE_PATH,
    MIN_SHORTLIST_VOCABULARY_SIZE,
    fit_shortlist_projection,
)
from dragoman.export.text_attention import measure_text_attention
from dragoman.files.staging import create_staging_directory
from dragoman.runtime.device import DeviceConfig
from dragoman.runtime.model import LoadedModel
from dragoman.zoo.architecture import Architecture

# In log-probability. On the built-in models, rounding error is under 0.0001.
PARITY_TOLERANCE = 0.002
CPU_FLOAT32_CONFIG = DeviceConfig("cpu", "float32")
CPU_INT8_CONFIG = DeviceConfig("cpu", "int8")
HASHED_FILENAMES = (*REQUIRED_HASHED_FILENAMES, *OPTIONAL_HASHED_FILENAMES)
BUNDLE_FILENAMES = {MANIFEST_FILENAME, CARD_FILENAME, *HASHED_FILENAMES}
MAX_REPORTED_FILENAMES = 5
DEFAULT_CARD_TEMPLATE = 'summary = "A model of the {} architecture."\nterms = "Not stated."\n'


def export_bundle(checkpoint: ModelCheckpoint, zoo_directory: Path, model_name: str) -> float:
    """Export `checkpoint` to `zoo_directory / model_name`, replacing any bundle there on success.

    Returns:
        The largest difference from PyTorch's log-probabilities in the parity check.

    Raises:
        InvalidArgument: If the checkpoint or the destination is invalid.
        DragomanError: If that difference exceeds PARITY_TOLERANCE.
    """
    destination = check_destination(zoo_directory, model_name)
    zoo_directory.mkdir(parents=True, exist_ok=True)
    # It is in the zoo so that the rename is atomic, and hidden so that no server loads it.
    with create_staging_directory(zoo_directory) as temporary_directory:
        staging_directory = temporary_directory / model_name
        max_difference = _build_bundle(checkpoint, staging_directory)
        backup_directory = temporary_directory / ".replaced"
        try:
            if destination.exists():
                destination.rename(backup_directory)
            staging_directory.rename(destination)
        finally:
            if backup_directory.exists() and not destination.exists():
                backup_directory.rename(destination)
    return max_difference


def check_destination(zoo_directory: Path, model_name: str) -> Path:
    """Return the directory of the bundle `model_name`.

    Raises:
        InvalidArgument: If the name is invalid, or the directory holds files other than a bundle's.
    """
    if not MODEL_NAME_PATTERN.fullmatch(model_name):
        raise InvalidArgument(f"{model_name!r} does not match {MODEL_NAME_PATTERN.pattern}", "name")
    destination = zoo_directory / model_name
    if not destination.exists():
        return destination
    other_filenames = sorted({path.name for path in destination.iterdir()} - BUNDLE_FILENAMES)
    if other_filenames:
        raise InvalidArgument(
            f"{destination} holds files that are not part of a bundle, and that an export "
            f"would delete: {', '.join(other_filenames[:MAX_REPORTED_FILENAMES])}"
        )
    return destination


def _build_bundle(checkpoint: ModelCheckpoint, directory: Path) -> float:
    """Write a bundle to the new `directory`, and return the parity check's largest difference."""
    model = checkpoint.load_model()
    vocabulary = _read_vocabulary(checkpoint.tokenizer, model.embedding.num_embeddings)
    directory.mkdir()
    _write_card(checkpoint, directory / CARD_FILENAME)
    shutil.copyfile(checkpoint.weights, directory / WEIGHTS_FILENAME)
    shutil.copyfile(checkpoint.tokenizer, directory / TOKENIZER_FILENAME)
    if checkpoint.source_tokenizer:
        shutil.copyfile(checkpoint.source_tokenizer, directory / SOURCE_TOKENIZER_FILENAME)
    if checkpoint.lexicon:
        shutil.copyfile(checkpoint.lexicon, directory / LEXICON_FILENAME)
    cache_specs = infer_cache_specs(model)
    step_output_names = write_graphs(model, cache_specs, directory)
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        architecture=checkpoint.architecture,
        hyperparameters=checkpoint.resolve_hyperparameters(),
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        languages=checkpoint.languages,
        tasks=checkpoint.tasks,
        vocabulary=vocabulary,
        trained_length=checkpoint.trained_length,
        length_limit=MAX_SEQUENCE_TOKENS,
        pools=cache_specs,
        has_attention=ATTENTION_OUTPUT in step_output_names,
        sha256={},
    )
    bundle = _write_manifest(manifest, directory)

    # Check the graphs as a stock ONNX runtime runs them, and as Dragoman compiles them.
    max_difference = max(
        _check_parity(model, LoadedModel.load_uncompiled(bundle)),
        _check_parity(model, LoadedModel.load(bundle, CPU_FLOAT32_CONFIG, save_plans=False)),
    )
    if _write_shortlist_projection(checkpoint, model, bundle):
        bundle = _write_manifest(manifest, directory)
    # This also caches the compiled plans, which are keyed by the hashes of the files, so that the
    # first translation does not wait for compilation.
    int8_model = LoadedModel.load(bundle, CPU_INT8_CONFIG)
    if text_attention := _resolve_text_attention(checkpoint, int8_model):
        _write_manifest(manifest.model_copy(update={"text_attention": text_attention}), directory)
    return max_difference


def _select_calibration_texts(checkpoint: ModelCheckpoint) -> tuple[str, ...]:
    """Return `checkpoint.calibration_texts`, or else built-in texts if the sources are English."""
    if not checkpoint.calibration_texts and all(
        pair.source in ("en", "eng") for pair in checkpoint.languages
    ):
        return tuple(ENGLISH_SAMPLE_PATH.read_text(encoding="utf-8").splitlines())
    return checkpoint.calibration_texts


def _resolve_text_attention(checkpoint: ModelCheckpoint, model: LoadedModel) -> float | None:
    """Return the manifest's `text_attention`, which only a model without a lexicon needs."""
    if checkpoint.lexicon or not model.manifest.has_attention:
        return None
    texts = _select_calibration_texts(checkpoint)
    return measure_text_attention(model, texts) if texts else checkpoint.text_attention


def _write_shortlist_projection(
    checkpoint: ModelCheckpoint, model: Architecture, bundle: Bundle
) -> bool:
    """Copy or fit a shortlist projection, and return whether `bundle` now has one."""
    path = bundle.directory / SHORTLIST_PROJECTION_FILENAME
    if checkpoint.shortlist_projection_path and not checkpoint.calibration_texts:
        shutil.copyfile(checkpoint.shortlist_projection_path, path)
        return True
    texts = _select_calibration_texts(checkpoint)
    has_large_vocabulary = bundle.manifest.vocabulary.size >= MIN_SHORTLIST_VOCABULARY_SIZE
    if not (texts and model.has_softmax_output and has_large_vocabulary):
        return False
    # These plans are not cached, because the shortlist will change them.
    int8_model = LoadedModel.load(bundle, CPU_INT8_CONFIG, save_plans=False)
    tensors = fit_shortlist_projection(model, int8_model, texts)
    if not tensors:
        return False
    path.write_bytes(save(tensors))
    return True


def _write_manifest(manifest: Manifest, directory: Path) -> Bundle:
    """Write `manifest` with the hashes of the files now in `directory`, and load the bundle."""
    hashes = {
        filename: compute_file_sha256(directory / filename)
        for filename in HASHED_FILENAMES
        if (directory / filename).exists()
    }
    manifest = manifest.model_copy(update={"sha256": hashes})
    manifest_json = manifest.model_dump_json(indent=2, exclude_none=True)
    (directory / MANIFEST_FILENAME).write_text(manifest_json + "\n", encoding="utf-8")
    return load_bundle(directory)


def _check_parity(torch_model: Architecture, loaded_model: LoadedModel) -> float:
    max_difference = measure_max_difference(torch_model, loaded_model)
    if not max_difference <= PARITY_TOLERANCE:  # This also rejects NaN.
        raise DragomanError(
            f"ONNX differs from PyTorch by {max_difference:.2g} in log-probability, "
            f"and the tolerance is {PARITY_TOLERANCE}; nothing was written"
        )
    return max_difference


def _read_vocabulary(tokenizer_path: Path, expected_size: int) -> Vocabulary:
    if not tokenizer_path.is_file():
        raise InvalidArgument(
            f"there is no tokenizer at {tokenizer_path}; name one with --tokenizer"
        )
    try:
        vocabulary = Tokenizer(tokenizer_path).vocabulary
    except ValidationError as error:
        raise InvalidArgument(f"{tokenizer_path} needs pad, unk and eos pieces") from error
    except RuntimeError as error:
        raise InvalidArgument(f"{tokenizer_path} is not a SentencePiece model") from error
    if vocabulary.size != expected_size:
        raise InvalidArgument(
            f"{tokenizer_path} has {vocabulary.size} pieces, and the model has {expected_size}"
        )
    return vocabulary


def _write_card(checkpoint: ModelCheckpoint, path: Path) -> None:
    """Validate the checkpoint's card and copy it to `path`, or write a default card."""
    if checkpoint.card is None:
        path.write_text(DEFAULT_CARD_TEMPLATE.format(checkpoint.architecture), encoding="utf-8")
        return
    try:
        read_card(checkpoint.card)
    except ValidationError as error:
        raise InvalidArgument(f"{checkpoint.card}: {format_validation_error(error)}") from error
    except ValueError as error:
        raise InvalidArgument(f"{checkpoint.card} is not TOML in UTF-8: {error}") from error
    shutil.copyfile(checkpoint.card, path)
