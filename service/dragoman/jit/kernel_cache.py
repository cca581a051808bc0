"""Stores the machine code of kernels on disk, in place of Numba's own cache.

Numba's cache has an index per function, which concurrent processes corrupt. It also has no
checksums, fails on a full disk, and misses a change to an imported constant or kernel.
"""

import gzip
import pickle
import sys
from pathlib import Path
from types import FunctionType
from typing import IO, Any

import numba
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult

from dragoman.files.disk_cache import (
    compute_cache_key,
    get_cache_directory,
    read_cache_entry,
    write_cache_entry,
)
from dragoman.jit.module_fingerprint import compute_module_fingerprint

COMPRESSION_LEVEL = 1  # gzip is used for its checksum.


class KernelCache(NullCache):
    """The cache of one kernel, with a file for each signature and CPU type.

    The `__qualname__` of `function` must identify it within its module.
    """

    def __init__(self, function: FunctionType) -> None:
        self._key_parts = (
            compute_module_fingerprint(function.__module__),
            function.__module__,
            function.__qualname__,
            sys.implementation.cache_tag,
            numba.__version__,
        )

    def load_overload(self, signature: Any, target_context: Any) -> CompileResult | None:
        target_context.refresh()
        entry = read_cache_entry(self._get_path(signature, target_context), _read_entry)
        if entry is None:
            return None
        stored_signature, reduced_result = entry
        if stored_signature != signature:  # Different types can have the same `repr`.
            return None
        result: CompileResult = CompileResult._rebuild(target_context, *reduced_result)
        return result

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:  # The code has addresses of this process.
            return
        content = gzip.compress(serialize.dumps((signature, result._reduce())), COMPRESSION_LEVEL)
        path = self._get_path(signature, result.target_context)
        write_cache_entry(path, lambda file: file.write(content))

    def _get_path(self, signature: Any, target_context: Any) -> Path:
        cpu_description = target_context.codegen().magic_tuple()
        key = compute_cache_key([*self._key_parts, signature, cpu_description])
        return get_cache_directory() / "kernels" / f"{key}.gz"


def _read_entry(file: IO[bytes]) -> Any:
    # All is decompressed first, so that the checksum is verified before anything is unpickled.
    return pickle.loads(gzip.decompress(file.read()))
