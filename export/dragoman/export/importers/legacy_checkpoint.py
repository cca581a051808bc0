"""Reads a state dict in PyTorch's format from before version 1.6, without running its code.

`torch.load(weights_only=True)` rejects this format. A file has five pickles: a magic number, a
version, system information, the state dict, and the keys of its storages. Each storage follows, as
an element count and the raw elements.
"""

import pickle
from collections import OrderedDict
from math import prod
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
ELEMENT_COUNT_BYTES = 8
DTYPES_BY_STORAGE_NAME = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


class DisallowedGlobal(pickle.UnpicklingError):
    """The pickle refers to a class or a function that a state dict does not need."""


class _TensorView(NamedTuple):
    storage_key: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _StateDictUnpickler(pickle.Unpickler):
    """Gives a pickle only OrderedDict, dtypes and functions that return plain data.

    It records each storage's dtype in `dtypes_by_key`.
    """

    def __init__(self, file: IO[bytes], dtypes_by_key: dict[str, torch.dtype]) -> None:
        super().__init__(file, encoding="utf-8")
        self._dtypes_by_key = dtypes_by_key

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda key, offset, shape, strides, *_: _TensorView(
                    key, offset, shape, strides
                )
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor_view, *_: tensor_view
            case "torch" | "torch.cuda", _ if name in DTYPES_BY_STORAGE_NAME:
                return DTYPES_BY_STORAGE_NAME[name]
        raise DisallowedGlobal(f"{module}.{name}")

    def persistent_load(self, persistent_id: Any) -> Any:
        kind, dtype, key, _, _, view_metadata = persistent_id
        if kind != "storage" or view_metadata is not None:
            raise ValueError("it refers to something other than a whole storage")
        self._dtypes_by_key[key] = dtype
        return key


def load_legacy_state_dict(path: Path) -> dict[str, Tensor]:
    """Return the tensors in the file at `path`, by name.

    Raises:
        DisallowedGlobal: If the file holds more than tensors.
        ValueError: If it is corrupt, or of another format.
    """
    try:
        with path.open("rb") as file:
            return _read_state_dict(file, file_bytes=path.stat().st_size)
    except DisallowedGlobal:
        raise
    except Exception as error:  # A corrupt pickle can raise any exception.
        raise ValueError(str(error) or type(error).__name__) from error


def _read_state_dict(file: IO[bytes], file_bytes: int) -> dict[str, Tensor]:
    dtypes_by_key: dict[str, torch.dtype] = {}

    def read_pickle() -> Any:
        return _StateDictUnpickler(file, dtypes_by_key).load()

    if read_pickle() != MAGIC_NUMBER:
        raise ValueError("it is not a PyTorch file")
    read_pickle()  # The version, which has always been 1001.
    read_pickle()  # The system information. Storages are little-endian on every system.
    views_by_name: dict[str, _TensorView] = read_pickle()
    storages_by_key = {}
    for key in read_pickle():
        dtype = dtypes_by_key[key]
        byte_count = dtype.itemsize * int.from_bytes(file.read(ELEMENT_COUNT_BYTES), "little")
        if not 0 < byte_count <= file_bytes - file.tell():
            raise ValueError("it is truncated, or has an empty tensor")
        storages_by_key[key] = torch.frombuffer(bytearray(file.read(byte_count)), dtype=dtype)
    tensors = {}
    for name, view in views_by_name.items():
        storage = storages_by_key[view.storage_key]
        if prod(view.shape) > len(storage):
            raise ValueError(f"{name} has more elements than its storage")
        tensors[name] = storage.as_strided(view.shape, view.strides, view.offset)
    return tensors
