"""Streams sentence pairs from parallel files or TSV files, plain or compressed."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator
from compression import bz2, gzip, lzma, zlib, zstd
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path
from random import Random
from string import ascii_lowercase
from typing import Any
from unicodedata import normalize

from dragoman.errors import InvalidArgument
from dragoman.files.line_reader import iter_line_batches
from dragoman.zoo.training.config.recipe import CorpusConfig, ParallelTextConfig, ReversalTaskConfig

SentencePair = tuple[str, str]

OPENERS_BY_SUFFIX: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".xz": lzma.open,
    ".bz2": bz2.open,
    ".zst": zstd.open,
}
DECOMPRESSION_ERRORS = (EOFError, lzma.LZMAError, zlib.error, zstd.ZstdError)
LINE_NUMBER_PATTERN = re.compile(r"0*[1-9][0-9]{0,17}")
QUOTED_CELL_PATTERN = re.compile(r'".*"')
DOUBLED_QUOTES_PATTERN = re.compile(r'"[^"]*(""[^"]*)+"')
UNCLOSED_QUOTE_PATTERN = re.compile(r'"([^"]|"")*')
UNOPENED_QUOTE_PATTERN = re.compile(r'([^"]|"")*"')


@dataclass(frozen=True)
class CorpusReader:
    """Reads the corpora of a recipe, whose paths are relative to `directory`."""

    directory: Path
    encoding: str = "utf-8"

    def check_files_exist(self, *configs: ParallelTextConfig) -> None:
        """Raise InvalidArgument if a file that `configs` name is missing."""
        for file_name in chain.from_iterable(config.file_names for config in configs):
            path = self.directory / file_name
            if not path.is_file():
                raise InvalidArgument(
                    f"{path} is not a file; --data names the directory that the recipe's paths "
                    "are relative to"
                )

    def read_pairs(
        self, config: ParallelTextConfig, skip_counts: Counter[str]
    ) -> Iterator[SentencePair]:
        """Yield normalized pairs, and count the skipped ones by reason in `skip_counts`.

        Raises:
            InvalidArgument: If a file is unreadable or malformed, or has no usable pair.
        """
        if config.reversal:
            yield from generate_reversal_pairs(config.reversal)
            return
        read_raw_pairs = self._read_tsv_pairs if config.tsv else self._read_parallel_pairs
        is_empty = True
        for raw_source, raw_target in read_raw_pairs(config, skip_counts):
            # The server normalizes spaces and applies NFC to a source, so training does the same.
            source = " ".join(raw_source.split())
            target = raw_target.strip()
            if source and target:
                is_empty = False
                yield normalize("NFC", source), normalize("NFC", target)
            else:
                skip_counts["with an empty side"] += 1
        if is_empty:
            hint = "; are its columns separated by tabs?" if config.tsv else ""
            raise InvalidArgument(f"{config}: no pair has text on both sides{hint}")

    def _read_parallel_pairs(
        self, config: ParallelTextConfig, skip_counts: Counter[str]
    ) -> Iterator[SentencePair]:
        exclude_files = config.exclude if isinstance(config, CorpusConfig) else ()
        excluded_lines = set(chain.from_iterable(map(self._read_line_numbers, exclude_files)))
        line_number = 0
        for line_number, pair in enumerate(self._read_aligned_lines(config), 1):
            if line_number in excluded_lines:
                skip_counts["listed in exclude"] += 1
            else:
                yield pair
        if max(excluded_lines, default=0) > line_number:
            raise InvalidArgument(
                f"{config}: exclude lists line {max(excluded_lines):,}, "
                f"but the files have {line_number:,} lines"
            )

    def _read_line_numbers(self, file_name: str) -> Iterator[int]:
        for line_number, line in enumerate(self._read_lines(file_name), 1):
            value = line.strip()
            if not value:
                continue
            if not LINE_NUMBER_PATTERN.fullmatch(value):
                raise InvalidArgument(
                    f"{self.directory / file_name}: line {line_number}: "
                    f"expected a line number of 1 or more, got {value[:40]!r}"
                )
            yield int(value)

    def _read_aligned_lines(self, config: ParallelTextConfig) -> Iterator[SentencePair]:
        """Zip the lines of the two files. One may have extra lines at its end if they are blank."""
        source_line_count = 0
        target_line_count = 0
        has_unpaired_text = False
        for source, target in zip_longest(*map(self._read_lines, config.file_names)):
            if source is not None:
                source_line_count += 1
            if target is not None:
                target_line_count += 1
            if source_line_count == target_line_count:
                yield source, target
            elif (source or target or "").strip():
                has_unpaired_text = True
        if has_unpaired_text:
            raise InvalidArgument(
                f"the files are not aligned: {config.source} has {source_line_count:,} lines and "
                f"{config.target} has {target_line_count:,} (a line ends at LF, CRLF or CR)"
            )

    def _read_tsv_pairs(
        self, config: ParallelTextConfig, skip_counts: Counter[str]
    ) -> Iterator[SentencePair]:
        rows = self._read_tsv_rows(config)
        column_count = 0  # Of the header, or else of the first usable row.
        match config.columns:
            case (int(source_number), int(target_number)):
                source_index = source_number - 1
                target_index = target_number - 1
            case (str(source_name), str(target_name)):
                names = (source_name.casefold(), target_name.casefold())
                for row in rows:
                    header = [cell.strip().casefold() for cell in row]
                    if set(names) <= set(header):
                        break
                else:
                    raise InvalidArgument(
                        f"{config}: no line names the tab-separated columns "
                        f"{source_name!r} and {target_name!r}"
                    )
                source_index, target_index = map(header.index, names)
                column_count = len(header)
        for row in rows:
            if len(row) <= max(source_index, target_index):
                skip_counts["with too few columns"] += 1
                continue
            column_count = column_count or len(row)
            if any(row[column_count:]):  # A tab within a sentence has shifted the cells.
                skip_counts["with more columns than the first"] += 1
            else:
                yield row[source_index], row[target_index]

    def _read_tsv_rows(self, config: ParallelTextConfig) -> Iterator[list[str]]:
        lines = (line + "\n" for line in self._read_lines(*config.file_names))
        quoting: Any = csv.QUOTE_MINIMAL if config.quoted else csv.QUOTE_NONE
        reader = csv.reader(lines, delimiter="\t", quoting=quoting, strict=True)
        max_column_count = 2
        try:
            for row in reader:
                max_column_count = max(max_column_count, len(row))
                if config.quoted is None and _looks_quoted(row, reader.line_num, max_column_count):
                    raise csv.Error(
                        "a cell appears to use CSV quoting; set quoted = true, or "
                        "quoted = false if the quotation marks are part of the text"
                    )
                yield [cell.replace("\n", " ") for cell in row]
        except csv.Error as error:
            raise InvalidArgument(f"{config}: line {reader.line_num}: {error}") from None

    def _read_lines(self, file_name: str) -> Iterator[str]:
        path = self.directory / file_name
        open_file = OPENERS_BY_SUFFIX.get(path.suffix.lower(), open)
        try:
            with open_file(path, "rb") as file:
                yield from chain.from_iterable(iter_line_batches(file, self.encoding))
        except (InvalidArgument, OSError, *DECOMPRESSION_ERRORS) as error:
            raise InvalidArgument(f"{path}: {error}") from None


def generate_reversal_pairs(config: ReversalTaskConfig) -> Iterator[SentencePair]:
    """Yield pairs of random letters and their reversal, such as ("a b c", "c b a")."""
    rng = Random(config.seed)
    for _ in range(config.pairs):
        letters = rng.choices(ascii_lowercase, k=rng.randint(1, config.longest))
        yield " ".join(letters), " ".join(reversed(letters))


def _looks_quoted(row: list[str], line_number: int, max_column_count: int) -> bool:
    """Return whether `row`, which was parsed without quoting, shows signs of CSV quoting.

    A spreadsheet quotes either every cell, or two kinds of cell: those with a quotation mark, which
    it doubles, and those with a line break, which splits the row into short rows here.
    """
    if line_number == 1 and len(row) > 1 and all(map(QUOTED_CELL_PATTERN.fullmatch, row)):
        return True
    is_short = 0 < len(row) < max_column_count
    if is_short and (
        UNCLOSED_QUOTE_PATTERN.fullmatch(row[-1]) or UNOPENED_QUOTE_PATTERN.fullmatch(row[0])
    ):
        return True
    return any(map(DOUBLED_QUOTES_PATTERN.fullmatch, row))
