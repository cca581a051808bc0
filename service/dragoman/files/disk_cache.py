"""The on-disk cache of compiled graphs and kernels: its location, its keys and its size limit.

An entry is one file, named by a hash of all that it depends on and replaced atomically, so
concurrent processes need no lock. Its reader verifies a checksum, and treats any error as a miss.
"""

import hashlib
import logging
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO

from platformdirs import user_cache_path

from dragoman.errors import InvalidArgument
from dragoman.files.atomic_write import replace_atomically

KEY_HEX_DIGITS = 32
# Eviction deletes only what matches, since DRAGOMAN_CACHE may name a directory with other files.
KEY_GLOB = "[0-9a-f]" * KEY_HEX_DIGITS
ENTRY_GLOBS = (f"graphs/{KEY_GLOB}.zip", f"kernels/{KEY_GLOB}.gz")
DEFAULT_MAX_CACHE_MIB = 4096

log = logging.getLogger(__name__)


def get_cache_directory() -> Path:
    """Return $DRAGOMAN_CACHE, or else the platform's user cache directory. It may not exist."""
    return Path(os.environ.get("DRAGOMAN_CACHE") or user_cache_path("dragoman"))


def get_max_cache_bytes() -> int:
    """Return the limit on the entries' total size, from $DRAGOMAN_MAX_CACHE_MIB.

    Raises:
        InvalidArgument: If the variable is not a whole number.
    """
    value = os.environ.get("DRAGOMAN_MAX_CACHE_MIB") or str(DEFAULT_MAX_CACHE_MIB)
    if not value.isdecimal():
        raise InvalidArgument(f"must be a whole number, not {value!r}", "DRAGOMAN_MAX_CACHE_MIB")
    return int(value) << 20


def compute_cache_key(parts: Iterable[object]) -> str:
    """Hash the `repr` of each of `parts`, which must be the same in every process."""
    return hashlib.sha256(repr(tuple(parts)).encode()).hexdigest()[:KEY_HEX_DIGITS]


def read_cache_entry[Value](path: Path, read: Callable[[IO[bytes]], Value]) -> Value | None:
    """Return what `read` parses from the file at `path`, or None if that raises any exception."""
    with suppress(OSError):  # A read-only cache is still used.
        os.utime(path)
    with suppress(Exception), path.open("rb") as file:
        return read(file)
    return None


def write_cache_entry(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """Have `write` fill the file at `path`. A full or read-only disk is only logged."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            write(file)
    except OSError as error:
        log.debug("cannot write the cache entry %s: %s", path, error)


def evict_cache_entries(max_remaining_bytes: int) -> None:
    """Delete the least recently used entries, until at most `max_remaining_bytes` remain."""
    statuses: dict[Path, os.stat_result] = {}
    for entry_glob in ENTRY_GLOBS:
        for path in get_cache_directory().glob(entry_glob):
            with suppress(OSError):  # Another process has evicted it.
                statuses[path] = path.stat()
    total_bytes = 0
    for path in sorted(statuses, key=lambda path: statuses[path].st_mtime, reverse=True):
        total_bytes += statuses[path].st_size
        if total_bytes > max_remaining_bytes:
            with suppress(OSError):
                path.unlink()
