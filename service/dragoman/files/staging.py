"""Temporary directories beside a destination. A later process removes those of a killed one."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

STAGING_PREFIX = ".dragoman-staging-"
LOCK_FILENAME = "lock"
CONTENT_DIRECTORY_NAME = "content"


@contextmanager
def create_staging_directory(parent_directory: Path) -> Iterator[Path]:
    """Yield an empty hidden directory under `parent_directory`, and delete it afterwards.

    Its files can be renamed into `parent_directory` atomically. The directories that killed
    processes have left there are deleted first.
    """
    _remove_abandoned_directories(parent_directory)
    with (
        tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=parent_directory) as directory,
        FileLock(Path(directory, LOCK_FILENAME)),
    ):
        content_directory = Path(directory, CONTENT_DIRECTORY_NAME)
        content_directory.mkdir()
        try:
            yield content_directory
        finally:
            shutil.rmtree(content_directory)  # Under the lock, so no other process also does.


def _remove_abandoned_directories(parent_directory: Path) -> None:
    """Delete each staging directory whose lock is free, which the owner's death guarantees.

    An owner creates the content directory only once it has the lock, so a new one is never matched.
    """
    for content_directory in parent_directory.glob(f"{STAGING_PREFIX}*/{CONTENT_DIRECTORY_NAME}"):
        directory = content_directory.parent
        with suppress(OSError):  # The lock is held, or the directory is another user's.
            lock = FileLock(directory / LOCK_FILENAME, blocking=False)
            lock.acquire()
            lock.release()
            shutil.rmtree(directory)
