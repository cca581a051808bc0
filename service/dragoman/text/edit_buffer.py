"""A text with an edit log, which maps spans between the original and the edited text."""

from bisect import bisect_left
from collections.abc import Iterable
from operator import itemgetter
from typing import NamedTuple

from dragoman.bundle.tokenizer import Span

EDIT_SPAN_KEY = itemgetter(0, 1)


class TextEdit(NamedTuple):
    """Replaces `text[start:end]`. It is an insertion if `start == end`."""

    start: int
    end: int
    replacement: str


class EditBuffer:
    """Applies rounds of edits to `text`, and logs them so that offsets can be mapped both ways."""

    __slots__ = ("_rounds", "text")

    def __init__(self, text: str) -> None:
        self.text = text
        # For each round: the ranges that it replaced, and the ranges of their replacements.
        self._rounds: list[tuple[list[Span], list[Span]]] = []

    def apply_edits(self, edits: Iterable[TextEdit]) -> bool:
        """Apply one round of `edits`, and return whether there were any.

        Their offsets refer to the current `text`, and they must not overlap. Insertions at the
        same offset keep their order.
        """
        sorted_edits = sorted(edits, key=EDIT_SPAN_KEY)
        if not sorted_edits:
            return False
        parts: list[str] = []
        new_ranges = []
        cursor = 0
        shift = 0
        for start, end, replacement in sorted_edits:
            parts += self.text[cursor:start], replacement
            new_ranges.append((start + shift, start + shift + len(replacement)))
            cursor = end
            shift += len(replacement) - (end - start)
        self.text = "".join(parts) + self.text[cursor:]
        old_ranges = list(map(EDIT_SPAN_KEY, sorted_edits))
        self._rounds.append((old_ranges, new_ranges))
        return True

    def map_to_edited(self, span: Span) -> Span:
        """Map `span` of the original text to the current `text`."""
        for old_ranges, new_ranges in self._rounds:
            span = _map_span(span, old_ranges, new_ranges)
        return span

    def map_to_original(self, span: Span) -> Span:
        """Map `span` of the current `text` to the original text."""
        for old_ranges, new_ranges in reversed(self._rounds):
            span = _map_span(span, new_ranges, old_ranges)
        return span


def _map_span(span: Span, from_ranges: list[Span], to_ranges: list[Span]) -> Span:
    """Map `span` across one round of edits, in which `from_ranges[i]` became `to_ranges[i]`.

    The result covers every edit that `span` overlaps, and excludes edits adjacent to it.
    """
    start, end = span
    index = bisect_left(from_ranges, (start + 1,)) - 1  # The last edit that starts by `start`.
    if index >= 0:
        distance = start - from_ranges[index][1]
        start = to_ranges[index][0] if distance < 0 else to_ranges[index][1] + distance
    index = bisect_left(from_ranges, (end,)) - 1  # The last edit that starts before `end`.
    if index >= 0:
        end = to_ranges[index][1] + max(0, end - from_ranges[index][1])
    return min(start, end), end
