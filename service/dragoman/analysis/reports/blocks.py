"""The document model of a report, and cell formatting. Its strings are plain text, not markup."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import compress
from typing import TYPE_CHECKING, Literal, NamedTuple

import regex

from dragoman.mt_metrics.bootstrap import Estimate

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Characters that a terminal would interpret, or that would reorder the surrounding text.
CONTROL_CHARACTER_PATTERN = regex.compile(
    r"[\p{Cc}\p{Zl}\p{Zp}\p{Cs}\u202a-\u202e\u2066-\u2069\ufffe\uffff]"
)


class NumericCell(str):
    """A table cell that is right-aligned."""


class HighlightedCell(NamedTuple):
    """A table cell of (word, is_highlighted) pairs."""

    words: list[tuple[str, bool]]


TableCell = str | HighlightedCell


@dataclass(frozen=True)
class Heading:
    text: str
    level: int = 2


@dataclass(frozen=True)
class Paragraph:
    text: str
    style: Literal["plain", "verdict", "warning", "note"] = "plain"


@dataclass
class ReportTable:
    """A table. A column whose cells are all empty is dropped.

    Attributes:
        columns: The column headers. Empty for a table whose rows are (label, value) pairs.
    """

    columns: Sequence[str]
    rows: Sequence[Sequence[TableCell]]

    def __post_init__(self) -> None:
        if self.columns:
            is_used = [any(row[index] for row in self.rows) for index in range(len(self.columns))]
            self.columns = list(compress(self.columns, is_used))
            self.rows = [list(compress(row, is_used)) for row in self.rows]


@dataclass(frozen=True)
class Plot:
    """A plot, which only the HTML renderer draws. `description` is its alt text."""

    description: str
    draw: Callable[[Figure], None]


ReportBlock = Heading | Paragraph | ReportTable | Plot


def escape_control_characters(text: str) -> str:
    """Replace each control character with its Python escape sequence."""
    return CONTROL_CHARACTER_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text)


def format_number(value: float | None, format_spec: str = ".1f") -> NumericCell:
    return NumericCell("" if value is None else format(value, format_spec))


def format_percent(fraction: float | None) -> NumericCell:
    return format_number(fraction, ".1%")


def format_estimate(
    estimate: Estimate | None, format_spec: str = ".1f", scale: float = 1
) -> NumericCell:
    """Format an estimate with a symmetric interval as "23.9 ± 0.6", multiplied by `scale`."""
    if estimate is None:
        return NumericCell()
    text = format(scale * estimate.value, format_spec)
    if estimate.high is not None:
        radius = scale * (estimate.high - estimate.value)
        text += f" ± {radius:{format_spec.lstrip('+')}}"
    return NumericCell(text)


def highlight_differences(text: str, reference: str) -> HighlightedCell:
    """Highlight the words of `text` that `reference` does not have in the same order."""
    words = text.split()
    blocks = SequenceMatcher(None, words, reference.split()).get_matching_blocks()
    matched = {index for block in blocks for index in range(block.a, block.a + block.size)}
    return HighlightedCell([(word, index not in matched) for index, word in enumerate(words)])
