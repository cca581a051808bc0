"""Reads and decodes lines of text incrementally, in constant memory."""

import sys
from collections.abc import Iterator, Sequence
from functools import partial
from io import IncrementalNewlineDecoder
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import webencodings

from dragoman.config.limits import MAX_TEXT_CHARACTERS
from dragoman.errors import InvalidArgument

READ_CHUNK_BYTES = 256 << 10


class OversizedLine(str):
    """An empty string that stands for a line of over MAX_TEXT_CHARACTERS, which is discarded."""


def open_input(path: Path | None) -> BinaryIO:
    """Open `path` for binary reading. None and "-" mean standard input.

    The file is unbuffered, because Python aborts at exit if a thread is still blocked on a
    buffered one.
    """
    if path is None or path == Path("-"):
        return open(sys.stdin.fileno(), "rb", buffering=0, closefd=False)
    return path.open("rb", buffering=0)


def read_all_lines(path: Path, encoding: str) -> list[str]:
    """Return all the lines that `iter_line_batches` reads from `path`. Its errors name `path`."""
    with open_input(path) as file:
        try:
            return list(chain.from_iterable(iter_line_batches(file, encoding)))
        except InvalidArgument as error:
            raise InvalidArgument(f"{path}: {error}") from None


def trim_and_check_line_counts(files: Sequence[tuple[Path, list[str]]]) -> None:
    """Check that parallel files, given as (path, lines), have equal line counts.

    If the surplus lines are all blank, as editors often append, they are deleted in place.

    Raises:
        InvalidArgument: If the line counts still differ.
    """
    min_line_count = min(len(lines) for _, lines in files)
    if not any(line.strip() for _, lines in files for line in lines[min_line_count:]):
        for _, lines in files:
            del lines[min_line_count:]
    first_path, first_lines = files[0]
    for path, lines in files:
        if len(lines) != len(first_lines):
            raise InvalidArgument(
                f"{first_path} has {len(first_lines)} lines and {path} has {len(lines)}"
            )


def count_lines(file: BinaryIO, encoding: str) -> int | None:
    """Count the remaining lines and seek back, or return None if `file` cannot be read twice.

    Counting decodes the file, so it also detects a wrong `encoding` before any work starts.
    """
    if not file.seekable() or file.isatty():
        return None
    start_offset = file.tell()
    line_count = sum(map(len, iter_line_batches(file, encoding, allow_oversized=True)))
    file.seek(start_offset)
    return line_count


def iter_line_batches(
    file: BinaryIO, encoding: str, allow_oversized: bool = False
) -> Iterator[list[str]]:
    """Yield the lines that each read completes: thousands from a file, or one from a terminal.

    A line ends at LF, CRLF or CR, which is removed. A byte order mark overrides `encoding`.
    With `allow_oversized`, a line of over MAX_TEXT_CHARACTERS becomes an `OversizedLine`.

    Raises:
        InvalidArgument: If `encoding` is unknown, or the input is invalid in it, contains NUL, or
            has an unterminated line of more than MAX_TEXT_CHARACTERS without `allow_oversized`.
    """
    if webencodings.lookup(encoding) is None:
        raise InvalidArgument(f"--encoding: {encoding!r} is unknown; try utf-8 or windows-1252")
    newline_decoder = IncrementalNewlineDecoder(None, translate=True)
    line_count = 0
    partial_line = ""
    is_discarding = False  # Whether the current line is oversized.
    try:
        byte_chunks = iter(partial(file.read, READ_CHUNK_BYTES), b"")
        text_chunks, _ = webencodings.iter_decode(byte_chunks, encoding, errors="strict")
        for text in text_chunks:
            if "\0" in text:
                raise InvalidArgument(
                    "the input has NUL bytes, so it is binary or UTF-16 with no byte order mark; "
                    "for the latter, pass --encoding utf-16le or utf-16be"
                )
            *lines, partial_line = (partial_line + newline_decoder.decode(text)).split("\n")
            if is_discarding and lines:
                lines[0] = OversizedLine()
                is_discarding = False
            yield lines
            line_count += len(lines)
            if len(partial_line) > MAX_TEXT_CHARACTERS:
                if not allow_oversized:
                    raise InvalidArgument(
                        f"line {line_count + 1} has over {MAX_TEXT_CHARACTERS} characters"
                    )
                partial_line = ""
                is_discarding = True
    except UnicodeDecodeError as error:
        line_number = line_count + 1 + error.object.count(b"\n", 0, error.start)
        raise InvalidArgument(
            f"line {line_number} is not valid {error.encoding}; specify the input's encoding, "
            "as in --encoding windows-1252"
        ) from None
    last_line = partial_line + newline_decoder.decode("", final=True)
    if is_discarding:
        yield [OversizedLine()]
    elif last_line:
        yield [last_line.removesuffix("\n")]
