"""Access to a pretrained model's files, in a local directory or on the Hugging Face Hub."""

import json
import logging
import pickle
from http import HTTPStatus
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from dragoman.errors import InvalidArgument, Unavailable, format_validation_error
from dragoman.export.importers.legacy_checkpoint import load_legacy_state_dict

CONFIG_FILENAME = "config.json"
WEIGHTS_FILENAMES = ("model.safetensors", "pytorch_model.bin")
ZIP_SIGNATURE = b"PK\x03\x04"  # PyTorch has written zip archives since version 1.6.

log = logging.getLogger(__name__)


class ModelFiles:
    """The files in the local directory `name`. A missing or invalid one raises InvalidArgument."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __str__(self) -> str:
        return Path(self.name).resolve().name

    def find_file(self, file_name: str) -> Path | None:
        """Return the local path of `file_name`, or None if the model has no such file."""
        path = Path(self.name, file_name)
        return path if path.is_file() else None

    def require_file(self, file_name: str) -> Path:
        path = self.find_file(file_name)
        if path is None:
            raise InvalidArgument(f"{self.name} has no {file_name}")
        return path

    def read_json(self, file_name: str) -> dict[str, Any]:
        try:
            fields = json.loads(self.require_file(file_name).read_bytes())
        except ValueError as error:
            raise InvalidArgument(f"{self.name}: {file_name} is not JSON: {error}") from None
        if not isinstance(fields, dict):
            raise InvalidArgument(f"{self.name}: {file_name} is not a JSON object")
        return fields

    def read_validated_json[Schema: BaseModel](
        self, file_name: str, schema: type[Schema]
    ) -> Schema:
        try:
            return schema.model_validate(self.read_json(file_name))
        except ValidationError as error:
            raise InvalidArgument(
                f"{self.name}: {file_name}: {format_validation_error(error)}"
            ) from None

    def load_tensors(self) -> PretrainedTensors:
        """Load the weights, which may be sharded, from safetensors or else from a pickle."""
        for file_name in WEIGHTS_FILENAMES:
            index_name = f"{file_name}.index.json"
            if self.find_file(file_name):
                shard_names = [file_name]
            elif self.find_file(index_name):
                shard_names = sorted(set(self.read_json(index_name).get("weight_map", {}).values()))
            else:
                continue
            tensors = PretrainedTensors()
            for shard_name in shard_names:
                tensors.update(self._load_shard(shard_name))
            return tensors
        raise InvalidArgument(f"{self.name} has neither {' nor '.join(WEIGHTS_FILENAMES)}")

    def _load_shard(self, file_name: str) -> dict[str, Tensor]:
        # Only the last component is used, so that an index cannot refer outside the directory.
        path = self.require_file(Path(file_name).name)
        try:
            if file_name.endswith(".safetensors"):
                return load_file(path)
            if not _has_zip_signature(path):
                return load_legacy_state_dict(path)
            return dict(torch.load(path, map_location="cpu", weights_only=True))
        except pickle.UnpicklingError:
            raise InvalidArgument(
                f"{self.name}: {file_name} holds more than tensors, and reading it could run code"
            ) from None
        except (SafetensorError, RuntimeError, EOFError, OSError, ValueError) as error:
            raise InvalidArgument(f"{self.name}: {file_name} is corrupt: {error}") from None


class HubModelFiles(ModelFiles):
    """The files of the Hub repository `name`, downloaded on demand and all from one commit.

    A failed download raises Unavailable.
    """

    def __init__(self, name: str, revision: str | None) -> None:
        super().__init__(name)
        self._revision = revision
        self._snapshot_directory: Path | None = None
        self._cache_only_files: ModelFiles | None = None  # Set once the Hub is unreachable.
        # Pin the revision. The Hub's cache names a snapshot's directory after its commit.
        self._snapshot_directory = self.require_file(CONFIG_FILENAME).parent
        self._revision = self._snapshot_directory.name

    def __str__(self) -> str:
        return f"{self.name} at {self._revision}"

    def find_file(self, file_name: str) -> Path | None:
        if self._cache_only_files:
            return self._cache_only_files.find_file(file_name)
        try:
            return Path(hf_hub_download(self.name, file_name, revision=self._revision))
        except Exception as error:  # The Hub, its HTTP library and the disk share no base class.
            # Use the status code, because a mirror's 404 lacks the header from which the library
            # chooses an exception type.
            cause = error.__cause__ or error
            response = getattr(error, "response", None) or getattr(cause, "response", None)
            status_code = getattr(response, "status_code", None)
            if self._snapshot_directory and status_code == HTTPStatus.NOT_FOUND:
                return None
            if self._try_switch_to_cache():
                return self.find_file(file_name)
            raise self._create_download_error(file_name, status_code, cause) from error

    def _try_switch_to_cache(self) -> bool:
        """Use only the cached files from now on, if they include weights, which come last."""
        directory = self._snapshot_directory
        names = [*WEIGHTS_FILENAMES, *(f"{name}.index.json" for name in WEIGHTS_FILENAMES)]
        if not directory or not any((directory / name).is_file() for name in names):
            return False
        log.warning("the Hugging Face Hub is unavailable; using the cached files of %s", self)
        self._cache_only_files = ModelFiles(str(directory))
        return True

    def _create_download_error(
        self, file_name: str, status_code: int | None, cause: BaseException
    ) -> Unavailable:
        cause_text = " ".join(str(cause).split())
        if status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            cause_text = (
                f"access is denied (HTTP {status_code}), so the name is wrong, or the model is "
                "private or gated. For a gated model, accept its terms on its page, and set "
                "HF_TOKEN or run `hf auth login`"
            )
        return Unavailable(
            f"{self.name} is not a file or a directory, and its {file_name} cannot be "
            f"downloaded from the Hugging Face Hub: {cause_text}"
        )


def _has_zip_signature(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(ZIP_SIGNATURE)) == ZIP_SIGNATURE


class PretrainedTensors(dict[str, Tensor]):
    """A Transformers state dict, in which a missing name raises InvalidArgument."""

    def __missing__(self, name: str) -> Tensor:
        raise InvalidArgument(f"the weights lack {name}, which {CONFIG_FILENAME} requires")

    def concatenate_tensors(self, *names: str) -> Tensor:
        """Return a copy of the named tensors, joined on axis 0, in float16 or float32."""
        tensor = torch.cat([self[name] for name in names])
        return tensor if tensor.dtype == torch.float16 else tensor.float()

    def find_first_name(self, *names: str) -> str:
        """Return the first of `names` that is present, or else `names[0]`.

        A tied weight may be saved under any one of its names.
        """
        return next((name for name in names if name in self), names[0])
