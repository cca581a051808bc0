"""Renders report blocks as text on standard output, with rich."""

from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from dragoman.analysis.reports.blocks import (
    Heading,
    HighlightedCell,
    NumericCell,
    Paragraph,
    ReportBlock,
    ReportTable,
    TableCell,
    escape_control_characters,
)

MIN_REDIRECTED_WIDTH = 120
MAX_UNDERLINED_HEADING_LEVEL = 2
PARAGRAPH_STYLES = {"verdict": "bold", "warning": "yellow", "note": "dim", "plain": ""}


def print_blocks(blocks: Iterable[ReportBlock]) -> None:
    """Print `blocks`, skipping the plots."""
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = max(console.width, MIN_REDIRECTED_WIDTH)
    # The output is captured because rich would exit the process itself on a closed pipe.
    with console.capture() as capture:
        for block in blocks:
            match block:
                case Heading(text, level):
                    is_underlined = level <= MAX_UNDERLINED_HEADING_LEVEL
                    heading_style = "bold underline" if is_underlined else "bold"
                    console.print(_render_text(text, heading_style), end="\n\n")
                case Paragraph(text, style):
                    console.print(_render_text(text, PARAGRAPH_STYLES[style]), end="\n\n")
                case ReportTable():
                    console.print(_render_table(block), "")
    lines = capture.get().rstrip().split("\n")
    print("\n".join(line.rstrip() for line in lines))


def _render_table(block: ReportTable) -> Table:
    has_header = bool(block.columns)
    border = box.SIMPLE_HEAD if has_header else None
    table = Table(box=border, show_header=has_header, show_edge=False, pad_edge=False)
    for index, cells in enumerate(zip(*block.rows, strict=True)):
        header = _render_text(block.columns[index] if has_header else "")
        if all(isinstance(cell, NumericCell) for cell in cells):
            min_width = max(map(len, cells))
            table.add_column(header, justify="right", overflow="fold", min_width=min_width)
        else:
            table.add_column(header, overflow="fold")
    for row in block.rows:
        table.add_row(*map(_render_text, row))
    return table


def _render_text(cell: TableCell, style: str = "") -> Text:
    """Convert `cell` to a `Text`, in which rich does not parse markup as it does in a `str`."""
    if isinstance(cell, HighlightedCell):
        return Text(" ").join(
            Text(escape_control_characters(word), "red" if is_highlighted else "")
            for word, is_highlighted in cell.words
        )
    return Text(escape_control_characters(cell), style)
