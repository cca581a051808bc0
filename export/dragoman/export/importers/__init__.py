"""Imports models in the Hugging Face Transformers format, without running any of their code."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import ModelCard
from safetensors.torch import save_file

from dragoman.bundle.manifest import (
    CARD_FILENAME,
    SOURCE_TOKENIZER_FILENAME,
    TOKENIZER_FILENAME,
    WEIGHTS_FILENAME,
    BundleCard,
)
from dragoman.errors import InvalidArgument
from dragoman.export.checkpoint import ModelCheckpoint
from dragoman.export.importers import marian, t5
from dragoman.export.importers.common import TokenizerProto
from dragoman.export.importers.model_files import CONFIG_FILENAME, ModelFiles

# Keyed by `model_type` in config.json.
IMPORTERS = {"t5": t5.convert_model, "mt5": t5.convert_model, "marian": marian.convert_model}
PRETRAINED_MAX_TOKENS = 512  # The maximum source length in training, for both T5 and Marian.


def import_model(model_files: ModelFiles, temporary_directory: Path) -> ModelCheckpoint:
    """Convert a pretrained model to a checkpoint whose files are in `temporary_directory`.

    Raises:
        InvalidArgument: If the model's type has no importer, or a file is missing or invalid.
    """
    model_type = model_files.read_json(CONFIG_FILENAME).get("model_type")
    if not isinstance(model_type, str) or model_type not in IMPORTERS:
        raise InvalidArgument(
            f"{model_files.name} is a model of the type {model_type!r}; "
            f"the types that can be imported are {', '.join(IMPORTERS)}"
        )
    model = IMPORTERS[model_type](model_files)

    weights_path = temporary_directory / WEIGHTS_FILENAME
    save_file(model.tensors, weights_path)
    tokenizer_path = temporary_directory / TOKENIZER_FILENAME
    _write_tokenizer(model.tokenizer_proto, tokenizer_path)
    source_tokenizer_path = None
    if model.source_tokenizer_proto:
        source_tokenizer_path = temporary_directory / SOURCE_TOKENIZER_FILENAME
        _write_tokenizer(model.source_tokenizer_proto, source_tokenizer_path)
    card_fields = model.card_fields | {
        "summary": f"{model_files}, imported. {model.card_fields['summary']}",
        "terms": _read_license_terms(model_files),
    }
    card_path = temporary_directory / CARD_FILENAME
    card_path.write_text(BundleCard.model_validate(card_fields).to_toml(), encoding="utf-8")
    return ModelCheckpoint(
        weights=weights_path,
        tokenizer=tokenizer_path,
        architecture=model.architecture,
        hyperparameters=model.hyperparameters,
        languages=model.languages,
        trained_length=PRETRAINED_MAX_TOKENS,
        card=card_path,
        tasks=model.tasks,
        source_tokenizer=source_tokenizer_path,
    )


def _write_tokenizer(tokenizer_proto: TokenizerProto, path: Path) -> None:
    # <unk> decodes to no text, as in Transformers. A response flag reports the loss.
    tokenizer_proto.trainer_spec.unk_surface = ""
    path.write_bytes(tokenizer_proto.SerializeToString())


def _read_license_terms(model_files: ModelFiles) -> str:
    with suppress(Exception):  # A missing or unreadable README.md states no license.
        license_name = ModelCard.load(model_files.require_file("README.md")).data["license"]
        if license_name:
            return f"Its makers give the licence as {license_name}."
    return "Not stated."
