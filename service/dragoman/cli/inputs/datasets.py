"""Reads the test set of an analysis, from line-aligned files or from one TSV or CSV file."""

import re
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path

from dragoman.analysis.dataset import AnalysisDataset, gather_items
from dragoman.cli.inputs.delimited import (
    HeaderPattern,
    NumberedRow,
    find_columns,
    open_delimited_file,
    parse_rows,
)
from dragoman.cli.options import common
from dragoman.errors import InvalidArgument
from dragoman.files.line_reader import read_all_lines, trim_and_check_line_counts

DATASET_HEADER_PATTERNS = (
    HeaderPattern(preferred="sources?|src", fallback="original|sentence|input|text"),
    # Next to a reference column, a "translation" column is probably a system's output.
    HeaderPattern(preferred="references?|ref|gold", fallback="targets?|tgt|trg|translation"),
)
# A cell as a spreadsheet writes it to TSV: either quoted, or without any quotation mark.
SPREADSHEET_CELL_PATTERN = r'(?: *"(?:[^"\t]|"")*+"|[^"\t\n]*+)'
SPREADSHEET_TSV_PATTERN = re.compile(
    rf"{SPREADSHEET_CELL_PATTERN}(?:[\t\n]{SPREADSHEET_CELL_PATTERN})*+"
)


def add_dataset_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("test set")
    group.add_argument("--source", type=Path, metavar="FILE", help="source sentences, one per line")
    group.add_argument(
        "--reference",
        type=Path,
        metavar="FILE",
        action="append",
        default=[],
        help="reference translations, one per source line; repeat it for multiple references",
    )
    group.add_argument(
        "--tsv",
        type=Path,
        metavar="FILE",
        help="a TSV or CSV file with a source and its reference in each row, instead of --source "
        "and --reference",
    )
    common.add_encoding_argument(parser)


def load_dataset(
    options: Namespace,
    get_languages: Callable[[], tuple[str, str]],
    system_paths: Sequence[Path] = (),
) -> tuple[AnalysisDataset, list[list[str]]]:
    """Read the test set that `options` names. Lines that are blank in every file are skipped.

    Args:
        options: The flags of `add_dataset_arguments`, and optionally `texts`.
        get_languages: Returns the source and target language, by which a header may name the
            columns. It is called only for --tsv.
        system_paths: Files with the outputs of external systems, aligned with the sources.

    Returns:
        The dataset, and the outputs in each of `system_paths`.

    Raises:
        InvalidArgument: If the flags conflict, or a file is empty, malformed or misaligned.
    """
    texts: list[str] = getattr(options, "texts", [])
    input_count = sum(map(bool, (texts, options.source, options.tsv)))
    if input_count != 1 or (options.tsv and options.reference):
        choices = "--source FILE with any --reference, or --tsv FILE"
        if "texts" in options:
            choices = f"TEXT, {choices}"
        raise InvalidArgument(f"give exactly one of: {choices}")

    # A column is a path with its lines: first the sources, and then each reference set.
    if options.tsv:
        line_numbers, sources, references = _read_table(
            options.tsv, options.encoding, get_languages()
        )
        dataset_columns = [(options.tsv, sources), (options.tsv, references)]
    else:
        sources = list(texts) or read_all_lines(options.source, options.encoding)
        line_numbers = list(range(1, len(sources) + 1))
        dataset_columns = [(options.source or Path("TEXT"), sources)]
        dataset_columns += [
            (path, read_all_lines(path, options.encoding)) for path in options.reference
        ]
    system_columns = [(path, read_all_lines(path, options.encoding)) for path in system_paths]
    columns = dataset_columns + system_columns
    trim_and_check_line_counts(columns)
    for path, lines in dataset_columns:
        if not any(line.strip() for line in lines):
            raise InvalidArgument(f"{path} has no text")

    rows = zip(*(lines for _, lines in columns), strict=True)
    nonblank_indices = [index for index, row in enumerate(rows) if "".join(row).strip()]

    def select_lines(lines: list[str]) -> list[str]:
        return [lines[index].strip() for index in nonblank_indices]

    dataset = AnalysisDataset(
        sources=select_lines(sources),
        line_numbers=gather_items(line_numbers, nonblank_indices),
        references=[select_lines(lines) for _, lines in dataset_columns[1:]],
        file_line_count=len(sources),
    )
    return dataset, [select_lines(lines) for _, lines in system_columns]


def _read_table(
    path: Path, encoding: str, languages: tuple[str, str]
) -> tuple[list[int], list[str], list[str]]:
    """Return the line numbers, the sources and the references in a TSV or CSV file."""
    with open_delimited_file(path, encoding) as lines:
        table = find_columns(_parse_tsv_rows(lines), DATASET_HEADER_PATTERNS, languages)
        has_tabs = any("\t" in line for line in lines)
        if table.rows and not (table.header or has_tabs or path.suffix.lower() == ".csv"):
            raise InvalidArgument(
                "the file has no tabs and no header; if it is CSV, give it a .csv extension"
            )
        line_numbers = []
        sources = []
        references = []
        for row in table.rows:
            source = row.get_cell(table.source_index)
            reference = row.get_cell(table.target_index)
            if not source or not reference:
                raise InvalidArgument(f"line {row.line_number} lacks a source or a reference")
            if table.header and any(row.cells[len(table.header) :]):
                raise InvalidArgument(f"line {row.line_number} has more columns than the header")
            line_numbers.append(row.line_number)
            sources.append(source.replace("\n", " "))
            references.append(reference.replace("\n", " "))
        return line_numbers, sources, references


def _parse_tsv_rows(lines: list[str]) -> list[NumberedRow]:
    """Parse `lines` as TSV, or with a detected delimiter if under half of them have a tab.

    In TSV, quotation marks are literal text, unless all are placed as a spreadsheet places them.
    """
    nonblank_lines = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    tab_line_count = sum("\t" in line for _, line in nonblank_lines)
    if tab_line_count < len(nonblank_lines) / 2:
        return parse_rows(lines)
    if SPREADSHEET_TSV_PATTERN.fullmatch("\n".join(lines)) and _has_spreadsheet_quoting(lines):
        return parse_rows(lines, delimiters="\t")
    return [
        NumberedRow(number, [cell.strip() for cell in line.split("\t")])
        for number, line in nonblank_lines
    ]


def _has_spreadsheet_quoting(lines: list[str]) -> bool:
    """Return whether either all cells are quoted, or only those with special characters."""
    cells = [cell.strip() for line in lines for cell in line.split("\t") if cell.strip()]
    has_needless_quotes = any(re.fullmatch(r'"[^",;]*"', cell) for cell in cells)
    return not has_needless_quotes or all(cell[0] == '"' or cell[-1] == '"' for cell in cells)
