"""The output flags of the analysis commands, and the writer of their text, JSON, HTML and CSV."""

import csv
import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from pydantic import TypeAdapter

from dragoman.analysis.reports.blocks import CONTROL_CHARACTER_PATTERN, ReportBlock
from dragoman.errors import InvalidArgument
from dragoman.files.atomic_write import open_output

EXIT_QUALITY_GATE_FAILED = 3
OUTPUT_FLAG_NAMES = ("report", "csv", "output")
FORMULA_PREFIXES = tuple("=+-@\t\r")


def add_report_arguments(parser: ArgumentParser, csv_description: str | None = None) -> None:
    """Add --json and --report, and --csv if `csv_description` says what its rows contain."""
    group = parser.add_argument_group("output")
    group.add_argument(
        "--json", action="store_true", help="print the result as one JSON object instead of tables"
    )
    group.add_argument(
        "--report",
        type=Path,
        metavar="FILE",
        help="also write a self-contained HTML report with plots",
    )
    if csv_description:
        group.add_argument(
            "--csv",
            type=Path,
            metavar="FILE",
            help=f"also write a CSV file that lists each sentence with {csv_description}",
        )


class ResultWriter:
    """Writes an analysis result to standard output, and to the files that flags have requested."""

    def __init__(self, files_by_flag: dict[str, IO[str]], is_json: bool) -> None:
        self._files_by_flag = files_by_flag
        self._is_json = is_json

    def write_result(
        self,
        result: object,
        blocks: Iterable[ReportBlock],
        build_appendix: Callable[[], Iterable[ReportBlock]] | None = None,
    ) -> None:
        """Print the result, and write the file of --report.

        Args:
            result: The dataclass that --json prints.
            blocks: The report, for the terminal and for HTML.
            build_appendix: Returns further blocks for HTML. It is called only with --report.
        """
        # The renderers are imported late, because matplotlib and rich are slow to load.
        blocks = list(blocks)
        if "report" in self._files_by_flag:
            from dragoman.analysis.reports.html_renderer import render_html_report

            appendix = build_appendix() if build_appendix else ()
            self._files_by_flag["report"].write(render_html_report([*blocks, *appendix]))
        if self._is_json:
            print(_format_json(result))
        else:
            from dragoman.analysis.reports.terminal_renderer import print_blocks

            print_blocks(blocks)

    def write_csv(self, rows: Iterable[Sequence[object]]) -> None:
        """Write `rows` to the file of --csv, if there is one."""
        if "csv" in self._files_by_flag:
            file = self._files_by_flag["csv"]
            file.write("\N{BYTE ORDER MARK}")  # Excel needs it to detect UTF-8.
            csv.writer(file).writerows([_escape_formula(cell) for cell in row] for row in rows)

    def write_translations(self, lines: Iterable[str]) -> None:
        """Write `lines` to the file of --output, which must have been given."""
        self._files_by_flag["output"].writelines(line + "\n" for line in lines)


@contextmanager
def open_result_writer(
    options: Namespace, input_paths: Iterable[Path | None] = ()
) -> Iterator[ResultWriter]:
    """Open the output files. Call it before the analysis, so that an unwritable path fails early.

    Raises:
        InvalidArgument: If an output is "-", is one of `input_paths`, or is another output.
    """
    used_paths = {path.resolve() for path in input_paths if path}
    paths_by_flag = {}
    for name in OUTPUT_FLAG_NAMES:
        path = getattr(options, name, None)
        if path is None:
            continue
        if path.resolve() in used_paths or path == Path("-"):
            description = "must be a file that is not an input or another output"
            raise InvalidArgument(description, f"--{name} {path}")
        used_paths.add(path.resolve())
        paths_by_flag[name] = path
    with ExitStack() as stack:
        files_by_flag = {
            name: stack.enter_context(open_output(path)) for name, path in paths_by_flag.items()
        }
        yield ResultWriter(files_by_flag, is_json=options.json)


def report_gate_failures(failures: Sequence[str]) -> int:
    """Print the quality gate's `failures` to standard error, and return the exit status."""
    for failure in failures:
        print(f"dragoman: {failure}", file=sys.stderr)
    return EXIT_QUALITY_GATE_FAILED if failures else 0


def _format_json(result: object) -> str:
    """Serialize a result dataclass under its fields' serialization aliases."""
    document = TypeAdapter(type(result)).dump_python(result, by_alias=True)
    text = json.dumps(document, ensure_ascii=False)
    # With ensure_ascii=False, `json` leaves non-ASCII control characters unescaped.
    return CONTROL_CHARACTER_PATTERN.sub(lambda match: json.dumps(match[0])[1:-1], text)


def _escape_formula(cell: object) -> object:
    """Prevent CSV injection: a spreadsheet evaluates a cell that starts like a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(FORMULA_PREFIXES)
    return f"'{cell}" if is_formula else cell
