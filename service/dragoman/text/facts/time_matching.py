"""Matches a clock time with facts that were parsed as plain numbers: "at 8", "20 Uhr 30"."""

import re
from collections.abc import Sequence
from decimal import Decimal
from itertools import pairwise

from dragoman.text.facts.conventions import LocaleConventions
from dragoman.text.facts.fact import Fact, FactType
from dragoman.text.facts.times import HOURS_PER_HALF_DAY, get_hour_and_minute

# Words after which a number may be an hour. In a language without an entry, any number may.
HOUR_PREPOSITIONS = {
    "en": "at|by|until|till|from|to|before|after|around|about|between|and|past",
    "de": "um|bis|von|ab|gegen|vor|nach|zwischen|und",
    "fr": "à|de|vers|avant|après|entre|et",
}
MAX_GAP_LENGTH = len(" heures ")  # Between an hour and its minute.
MINUTE_SEPARATOR = re.compile(r"[.,]")


def find_time_in_numbers(
    time: Fact,
    facts: Sequence[Fact],
    text: str,
    conventions: LocaleConventions,
    allows_12_hour_clock: bool,
) -> list[Fact]:
    """Return the one or two of `facts` that express `time`, or an empty list.

    Args:
        time: A fact of type TIME, from the other side of the translation.
        facts: The candidates, in text order.
        text: The text that contains `facts`.
        conventions: The conventions of the language of `text`.
        allows_12_hour_clock: Whether 8 may express 20:00.
    """
    hour, minute = get_hour_and_minute(time)
    hours = {hour}
    if allows_12_hour_clock:
        hours.add(hour % HOURS_PER_HALF_DAY or HOURS_PER_HALF_DAY)

    # One decimal number: "21.30".
    for fact in facts:
        hour_digits, *minute_digits = MINUTE_SEPARATOR.split(fact.numeral)
        has_minute = fact.type is FactType.NUMERAL and minute_digits == [f"{minute:02}"]
        if has_minute and hour_digits.isdecimal() and int(hour_digits) in hours:
            return [fact]
    # Two numbers: "21 Uhr 30".
    for first, second in pairwise(facts):
        is_adjacent = second.start - first.end <= MAX_GAP_LENGTH
        has_minute = second.is_number and second.value == minute
        if is_adjacent and has_minute and _get_whole_hour(first) in hours:
            return [first, second]
    # The hour alone: "at 8".
    if minute == 0:
        for fact in facts:
            if fact.is_number and fact.value in hours and _may_be_hour(fact, text, conventions):
                return [fact]
    return []


def _get_whole_hour(fact: Fact) -> Decimal | int | None:
    """Return the value of a number, or the hour of a time whose minute is 0, or else None."""
    if fact.type is not FactType.TIME:
        return fact.value
    hour, minute = get_hour_and_minute(fact)
    return None if minute else hour


def _may_be_hour(fact: Fact, text: str, conventions: LocaleConventions) -> bool:
    """Return whether the context of the number `fact` suggests an hour of the day."""
    if fact.unit:  # In French, "20 heures" is a time as well as a duration.
        return "duration-hour" in fact.unit.unit_keys and conventions.language == "fr"
    prepositions = HOUR_PREPOSITIONS.get(conventions.language)
    if not prepositions:
        return True
    # The text before the number ends with a preposition ("at ") or the start of a range ("9-").
    prefix_pattern = rf"(?:\b(?:{prepositions}) |\d[-\u2013])\Z"
    has_hour_prefix = bool(re.search(prefix_pattern, text[: fact.start], re.IGNORECASE))
    return has_hour_prefix or text.startswith(("-", "\u2013"), fact.end)
