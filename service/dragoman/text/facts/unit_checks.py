"""Checks of a translation's units and currencies that need the text around the facts."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from dragoman.text.facts.conventions import LocaleConventions
from dragoman.text.facts.fact import Fact, FactType
from dragoman.text.facts.number_words import WORD
from dragoman.text.facts.unit_names import UnitMention

# The text between the two numbers of a range: a dash, a slash or a short word, as in "5 bis 10".
RANGE_GAP = re.compile(r" ?[-\u2013/] ?| \w{1,4} ")
# A space and the first two letters of a capitalized word: " Cz" in "5 Czech crowns".
CAPITALIZED_WORD = re.compile(r" [A-Z][A-Za-z]")


class ParsedText(NamedTuple):
    """One side of a translation: the source or the output."""

    text: str
    facts: Sequence[Fact]
    conventions: LocaleConventions


def is_unit_missing(expected: Fact, actual: Fact | None, output: ParsedText) -> bool:
    """Return whether `output` lacks the required unit of the source fact `expected`.

    `actual` is the output fact that is paired with `expected`, if any. The unit need not be
    attached to it: it may be part of a compound, or at the other end of a range.
    """
    unit = expected.unit
    if not unit or unit.is_optional or not output.conventions.is_known_language:
        return False
    if actual and actual.unit:
        return False
    searched_text = _get_unit_context(actual, output) if actual else output.text
    return not output.conventions.unit_names.is_mentioned(unit, searched_text)


def is_unit_hallucinated(expected: Fact, actual: Fact, source: ParsedText) -> bool:
    """Return whether the output fact `actual` has a unit that `source` does not mention."""
    unit = actual.unit
    if not unit or expected.unit or unit.is_optional or not source.conventions.is_known_language:
        return False
    if CAPITALIZED_WORD.match(source.text, expected.end):  # It may start an unknown unit's name.
        return False
    is_copied = len(unit.text) > 1 and unit.text.lower() in source.text.lower()
    return not is_copied and not source.conventions.unit_names.is_mentioned(unit, source.text)


def is_unit_substituted(unit: UnitMention, source: ParsedText, output: ParsedText) -> bool:
    """Return whether `output` lacks the source's `unit`, and adds another of the same dimension."""
    source_names = source.conventions.unit_names
    target_names = output.conventions.unit_names
    if target_names.is_mentioned(unit, output.text):
        return False
    for word in WORD.finditer(output.text):
        output_unit = target_names.match_unit(output.text, word.start())
        if not output_unit or output_unit.is_symbol or not output_unit.dimensions & unit.dimensions:
            continue
        if not source_names.is_mentioned(output_unit, source.text):
            return True
    return False


def is_currency_misplaced(expected: Fact, actual: Fact, output: ParsedText) -> bool:
    """Return whether `actual` has a currency symbol before it, in a language that puts it after."""
    is_prefix = actual.unit and actual.number_end is None and not actual.unit.text.isalpha()
    is_range = output.text.startswith(("-", "\u2013"), actual.end)
    if not is_prefix or is_range or actual.is_part_of_word or not expected.unit:
        return False
    return output.conventions.is_known_language and not output.conventions.has_currency_prefix


def _get_unit_context(number: Fact, output: ParsedText) -> str:
    """Return the text around `number` in which a unit can belong to it.

    That text ends at the nearest number or time on each side, unless it forms a range with
    `number`. It excludes a unit that directly follows the previous number.
    """
    start = 0
    end = len(output.text)
    for fact in output.facts:
        is_boundary = fact.is_number or fact.type is FactType.TIME
        if fact is number or not is_boundary:
            continue
        if fact.is_number and _is_range(number, fact, output.text):
            continue
        if fact.start > number.start:
            end = fact.start
            break
        start = fact.end
    if start and output.text.startswith(" ", start):
        previous_unit = output.conventions.unit_names.match_unit(output.text, start + 1)
        if previous_unit:
            start += 1 + len(previous_unit.text)
    return output.text[start:end]


def _is_range(first: Fact, second: Fact, text: str) -> bool:
    """Return whether the two facts, in either order, are the ends of a range in `text`."""
    gap = text[min(first.end, second.end) : max(first.start, second.start)]
    return bool(RANGE_GAP.fullmatch(gap))
