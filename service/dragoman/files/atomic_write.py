"""Atomic file replacement, so that no reader sees a partially written file."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from dragoman.errors import InvalidArgument
from dragoman.files.staging import create_staging_directory


@contextmanager
def open_output(path: Path | None) -> Iterator[IO[str]]:
    """Open a command's output as UTF-8 text. None and "-" mean standard output.

    A regular file is replaced atomically, and only if the block succeeds. A pipe or a device is
    written directly.

    Raises:
        InvalidArgument: If the file or its directory is read-only, or the directory is missing.
    """
    if path is None or path == Path("-"):
        yield sys.stdout
        return
    if path.exists() and not path.is_file():
        with path.open("w", encoding="utf-8") as stream:
            yield stream
        return
    path = path.resolve()
    if not os.access(path.parent, os.W_OK):
        raise InvalidArgument(f"{path} cannot be written: its directory is read-only or missing")
    if path.exists() and not os.access(path, os.W_OK):
        raise InvalidArgument(f"{path} cannot be written: the file is read-only")
    # The output stays in an anonymous file until it is complete, so SIGKILL leaves no partial file.
    with tempfile.TemporaryFile("w+", encoding="utf-8", newline="", dir=path.parent) as buffer_file:
        yield buffer_file
        buffer_file.seek(0)
        with (
            replace_atomically(path) as temporary_path,
            temporary_path.open("w", encoding="utf-8", newline="") as file,
        ):
            shutil.copyfileobj(buffer_file, file)


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write a file to, which then replaces `path` and keeps its mode.

    Readers see the old file or the whole new one. If the block raises, `path` is unchanged.
    """
    with create_staging_directory(path.parent) as directory:
        temporary_path = directory / path.name
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)
