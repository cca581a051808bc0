"""Parses CSV and TSV files of source and target texts, detecting the delimiter and the header."""

import csv
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from dragoman.errors import InvalidArgument
from dragoman.files.line_reader import read_all_lines

SPREADSHEET_SUFFIXES = (".xls", ".xlsx", ".ods", ".numbers")
DELIMITERS = "\t;,"  # On a tie the first wins, as it is the least likely to occur inside a cell.
# Excel's optional first line, such as "sep=;".
DELIMITER_DECLARATION_PATTERN = re.compile(r'"?sep=([^" ])"?[\t;,]*', re.IGNORECASE)
# Around a table that was copied from Markdown, such as "```csv".
CODE_FENCE_PATTERN = re.compile(r"\s*```+\w*\s*")
MAX_HEADER_SEARCH_ROWS = 10
# A header may name a column by its language.
LANGUAGE_NAME_PATTERNS = {
    "en": "english|englisch|anglais",
    "de": "german|deutsch|allemand",
    "fr": "french|français|französisch",
    "ro": "romanian|română",
}
HEADER_SUFFIX_PATTERN = r"(?:[ _-](?:terms?|text|sentences?|translations?)|[ _-]?\d| ?\(.*\))?"


class HeaderPattern(NamedTuple):
    """Regular expressions for a column's name, tried before and after its language's names."""

    preferred: str = ""
    fallback: str = ""


class NumberedRow(NamedTuple):
    line_number: int
    cells: list[str]

    def get_cell(self, index: int) -> str:
        """Return the cell at `index`, or an empty string if the row is too short."""
        return self.cells[index] if index < len(self.cells) else ""


class ParallelTable(NamedTuple):
    """A table's data rows, the indices of its two text columns, and its header if it has one."""

    rows: list[NumberedRow]
    source_index: int
    target_index: int
    header: list[str] | None = None


@contextmanager
def open_delimited_file(path: Path, encoding: str) -> Iterator[list[str]]:
    """Yield the lines of `path`, and add the path to any parsing error that the block raises."""
    if path.suffix.lower() in SPREADSHEET_SUFFIXES:
        raise InvalidArgument(f"{path}: spreadsheets are not supported; save it as CSV or TSV")
    lines = read_all_lines(path, encoding)
    try:
        yield _blank_enclosing_code_fence(lines)
    except (InvalidArgument, csv.Error) as error:
        raise InvalidArgument(f"{path}: {error}") from None


def parse_rows(lines: list[str], delimiters: str = DELIMITERS) -> list[NumberedRow]:
    """Parse `lines` as CSV, and return the rows that are not empty.

    The delimiter is the one that the first line declares, or else the one in `delimiters` that
    splits the most rows. Raises csv.Error if the quoting is invalid.
    """

    def count_split_rows(delimiter: str) -> int:
        return sum(len(row.cells) > 1 for row in _read_csv(lines, delimiter, is_strict=False))

    declaration = DELIMITER_DECLARATION_PATTERN.fullmatch(lines[0]) if lines else None
    if declaration:
        # The declaration is blanked and not removed, to preserve line numbers.
        return _read_csv(["", *lines[1:]], declaration[1], is_strict=True)
    return _read_csv(lines, max(delimiters, key=count_split_rows), is_strict=True)


def find_columns(
    rows: list[NumberedRow],
    header_patterns: tuple[HeaderPattern, HeaderPattern],
    languages: tuple[str, str],
) -> ParallelTable:
    """Find the source and target columns by a header, or else take the only two columns.

    Args:
        rows: The non-empty rows. Those above a header, such as a title, are dropped.
        header_patterns: The names of the source column and of the target column.
        languages: The source and target language, whose codes and names also identify columns.

    Raises:
        InvalidArgument: If the columns are ambiguous.
    """
    source_pattern, target_pattern = header_patterns
    source_language, target_language = languages
    for index, row in enumerate(rows[:MAX_HEADER_SEARCH_ROWS]):
        source_indices = _match_columns(row.cells, source_pattern, source_language)
        target_indices = _match_columns(row.cells, target_pattern, target_language)
        if source_indices and target_indices and source_indices != target_indices:
            if len(source_indices) > 1 or len(target_indices) > 1:
                raise InvalidArgument(
                    f"line {row.line_number}: the header has more than one source or target "
                    "column; rename the extra one"
                )
            if index > 0 and _is_data_row_above(rows[index - 1], row):
                raise InvalidArgument(
                    f"line {row.line_number} looks like a header, but directly follows a data row; "
                    "put a header on the first line, or remove the lines above this one"
                )
            return ParallelTable(
                rows[index + 1 :], source_indices[0], target_indices[0], header=row.cells
            )
        if _count_named_languages(row.cells) > 1:
            raise InvalidArgument(
                f"line {row.line_number}: the header lacks {' or '.join(languages)}"
            )
    return _find_unnamed_columns(rows)


def _blank_enclosing_code_fence(lines: list[str]) -> list[str]:
    """Blank the first and the last non-empty line if both are code fences."""
    filled_indices = [index for index, line in enumerate(lines) if line.strip()]
    edge_indices = filled_indices[:1] + filled_indices[-1:]
    if not all(CODE_FENCE_PATTERN.fullmatch(lines[index]) for index in edge_indices):
        return lines
    return ["" if index in edge_indices else line for index, line in enumerate(lines)]


def _read_csv(lines: list[str], delimiter: str, is_strict: bool) -> list[NumberedRow]:
    terminated_lines = (line + "\n" for line in lines)
    reader = csv.reader(
        terminated_lines, delimiter=delimiter, skipinitialspace=True, strict=is_strict
    )
    try:
        rows = [NumberedRow(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise csv.Error(f"line {reader.line_num}: {error}; check for an unclosed quote") from None
    return [row for row in rows if any(row.cells)]


def _match_columns(cells: list[str], header_pattern: HeaderPattern, language: str) -> list[int]:
    """Return the indices of the `cells` that match the first name pattern that matches any."""
    language_code_pattern = f"{re.escape(language)}(?:[_-][a-z]{{2}})?" if language else ""
    name_patterns = [
        header_pattern.preferred,
        language_code_pattern,
        LANGUAGE_NAME_PATTERNS.get(language),
        header_pattern.fallback,
    ]
    for name_pattern in filter(None, name_patterns):
        pattern = re.compile(rf"(?:{name_pattern}){HEADER_SUFFIX_PATTERN}", re.IGNORECASE)
        if indices := [index for index, cell in enumerate(cells) if pattern.fullmatch(cell)]:
            return indices
    return []


def _count_named_languages(cells: list[str]) -> int:
    return sum(
        bool(_match_columns(cells, HeaderPattern(), language))
        for language in LANGUAGE_NAME_PATTERNS
    )


def _is_data_row_above(previous_row: NumberedRow, header_row: NumberedRow) -> bool:
    """Return whether a two-column header directly follows a row with both cells filled."""
    is_adjacent = previous_row.line_number == header_row.line_number - 1
    has_two_columns = len(previous_row.cells) == len(header_row.cells) == 2
    return is_adjacent and has_two_columns and all(previous_row.cells)


def _find_unnamed_columns(rows: list[NumberedRow]) -> ParallelTable:
    """Take the first non-empty column as the source, and the next as the target."""
    filled_indices = (index for row in rows for index, cell in enumerate(row.cells) if cell)
    source_index = min(filled_indices, default=0)
    target_index = source_index + 1
    for row in rows:
        if any(row.cells[target_index + 1 :]):
            raise InvalidArgument(
                f"line {row.line_number} has more than two columns; add a header that names the "
                "source and target columns, or quote the cell that contains the delimiter"
            )
    return ParallelTable(rows, source_index, target_index)
