"""Atomic file replacement."""

import stat
import subprocess
import sys

import pytest

from dragoman.errors import InvalidArgument
from dragoman.files.atomic_write import open_output, replace_atomically


@pytest.fixture
def existing_path(tmp_path):
    path = tmp_path / "output.txt"
    path.write_text("old")
    return path


def test_replace_atomically_creates_file_when_block_exits(tmp_path):
    path = tmp_path / "output.txt"

    with replace_atomically(path) as temporary_path:
        temporary_path.write_text("new")
        assert not path.exists()

    assert path.read_text() == "new"
    assert list(tmp_path.iterdir()) == [path]


def test_replace_atomically_never_modifies_old_file(existing_path):
    with existing_path.open() as old_file:
        with replace_atomically(existing_path) as temporary_path:
            temporary_path.write_text("new")
            assert existing_path.read_text() == "old"

        assert existing_path.read_text() == "new"
        assert old_file.read() == "old"


def test_replace_atomically_preserves_mode(existing_path):
    existing_path.chmod(0o640)

    with replace_atomically(existing_path) as temporary_path:
        temporary_path.write_text("new")

    assert stat.S_IMODE(existing_path.stat().st_mode) == 0o640


@pytest.mark.parametrize("error_type", [OSError, KeyboardInterrupt])
def test_replace_atomically_keeps_old_file_if_block_raises(existing_path, error_type):
    def write_and_raise():
        with replace_atomically(existing_path) as temporary_path:
            temporary_path.write_text("partial")
            raise error_type

    with pytest.raises(error_type):
        write_and_raise()

    assert existing_path.read_text() == "old"
    assert list(existing_path.parent.iterdir()) == [existing_path]


def test_replace_atomically_keeps_old_file_if_block_writes_nothing(existing_path):
    with pytest.raises(FileNotFoundError), replace_atomically(existing_path):
        pass

    assert existing_path.read_text() == "old"
    assert list(existing_path.parent.iterdir()) == [existing_path]


def test_open_output_rejects_missing_directory(tmp_path):
    with (
        pytest.raises(InvalidArgument, match="its directory is read-only or missing"),
        open_output(tmp_path / "missing" / "output.txt"),
    ):
        pass


KILLED_WRITER_SCRIPT = """
import os, sys
from pathlib import Path
from dragoman.files.atomic_write import replace_atomically

with replace_atomically(Path(sys.argv[1])) as temporary_path:
    temporary_path.write_text("partial")
    os._exit(0)
"""


def test_replace_atomically_removes_the_files_of_a_killed_writer(existing_path):
    subprocess.run([sys.executable, "-c", KILLED_WRITER_SCRIPT, existing_path], check=True)
    assert len(list(existing_path.parent.iterdir())) == 2

    with replace_atomically(existing_path) as temporary_path:
        temporary_path.write_text("new")

    assert list(existing_path.parent.iterdir()) == [existing_path]


def test_replace_atomically_keeps_the_files_of_a_running_writer(tmp_path):
    with replace_atomically(tmp_path / "first") as first_path:
        first_path.write_text("first")
        with replace_atomically(tmp_path / "second") as second_path:
            second_path.write_text("second")

    assert sorted(path.read_text() for path in tmp_path.iterdir()) == ["first", "second"]
