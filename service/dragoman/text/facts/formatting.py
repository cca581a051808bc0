"""Formats facts for the target language, and simplifies them so that a model copies them."""

import datetime
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal

from babel.dates import format_time
from babel.numbers import format_compact_decimal, format_decimal, get_currency_name
from babel.units import format_unit

from dragoman.text.edit_buffer import TextEdit
from dragoman.text.facts.conventions import LocaleConventions
from dragoman.text.facts.fact import Fact, FactType
from dragoman.text.facts.times import get_hour_and_minute, get_seconds_digits
from dragoman.text.facts.unit_names import CURRENCY_DIMENSION, UnitMention

MIN_COMPACT_VALUE = 10**6  # From this value on, a scale is formatted as a word: "5 Millionen".
# A number that the source spells out gets a scale word only up to this many significant digits,
# and group separators only from this value on.
MAX_COMPACT_DIGITS = 4
MIN_GROUPED_VALUE = 10_000
MAX_FRACTION_DIGITS = 12
# Unit symbols that are the same in every language: "%", "km", "m²", "kWh", "GB", "km/h", "°C". Any
# other symbol, such as "lbs", is an abbreviation, and is spelled out.
INTERNATIONAL_SYMBOL = re.compile(r"%|[kMGTmcµμ]?(?:[mglLBW]|Wh|Hz|cal|J)[²³]?|km/h|m/s|.*°.*")
NO_BREAK_SPACE_TABLE = str.maketrans("\u00a0", " ")


def simplify_source_facts(
    text: str, facts: Sequence[Fact], target_conventions: LocaleConventions
) -> Iterator[TextEdit]:
    """Yield edits of the source `text` that rewrite the `facts` that models often mistranslate.

    "11:30 p.m." becomes "23:30" if the target language uses the 24-hour clock, ".5" becomes "0.5",
    and "seventy-six" becomes "76".
    """
    for fact in facts:
        if fact.is_12_hour and target_conventions.uses_24_hour_clock:
            yield TextEdit(fact.start, fact.end, format_24_hour_time(fact))
        elif fact.type is FactType.NUMERAL and fact.numeral.startswith("."):
            numeral_start = text.index(fact.numeral, fact.start)
            yield TextEdit(numeral_start, numeral_start, "0")
        elif _is_compound_number(fact, text):
            end = fact.number_end or fact.end
            yield TextEdit(fact.start, end, fact.sign + fact.numeral)


def format_fact(fact: Fact, target_conventions: LocaleConventions) -> str:
    """Return `fact`, including any unit, in the format of the target language."""
    if fact.type is FactType.TIME:
        return _format_time(fact, target_conventions)
    if fact.type is FactType.LITERAL:
        return fact.numeral
    if fact.type is FactType.BARE_UNIT:
        assert fact.unit
        is_plural = fact.unit.text.endswith("s") or fact.unit.text == "feet"
        count = Decimal(2 if is_plural else 1)
        return _format_with_unit("", count, fact.unit, target_conventions).strip()
    number = format_number(fact, target_conventions)
    if not fact.unit:
        return number
    return _format_with_unit(number, fact.value or Decimal(0), fact.unit, target_conventions)


def format_number(fact: Fact, target_conventions: LocaleConventions) -> str:
    """Format the sign, number and scale of `fact`, keeping trailing zeros and digit grouping."""
    if fact.value is None:
        return fact.sign + fact.numeral
    value = abs(fact.value)
    is_spelled_out = fact.type is FactType.NUMBER_WORDS
    is_round = is_spelled_out and len(fact.significant_digits) <= MAX_COMPACT_DIGITS
    if value >= MIN_COMPACT_VALUE and (fact.scale > 1 or is_round):
        number = format_compact_decimal(
            value,
            format_type="long",
            locale=target_conventions.locale,
            fraction_digits=MAX_FRACTION_DIGITS,
        )
        return fact.sign + number.translate(NO_BREAK_SPACE_TABLE)
    if is_spelled_out or fact.scale > 1:
        value = value.normalize()
        is_grouped = value >= MIN_GROUPED_VALUE or fact.scale > 1
    else:
        separator_count = sum(not character.isdecimal() for character in fact.numeral)
        decimal_separator_count = f"{value:f}".count(".")
        is_grouped = separator_count > decimal_separator_count
    fraction_digits = len(f"{value:f}".partition(".")[2])
    pattern = "#,##0." + "0" * fraction_digits if fraction_digits else "#,##0"
    number = format_decimal(value, pattern, target_conventions.locale, group_separator=is_grouped)
    return fact.sign + number


def _is_compound_number(fact: Fact, text: str) -> bool:
    """Return whether `fact` is like "seventy-six", and not like "twenty" or "two million"."""
    if fact.type is not FactType.NUMBER_WORDS or fact.is_optional or fact.scale > 1:
        return False
    if fact.unit and fact.number_end is None:
        return False
    return len(fact.significant_digits) > 1 and not text[fact.start : fact.number_end].isalpha()


def format_24_hour_time(time: Fact) -> str:
    """Return `time` as "9:05", or as "23:59:30" if it has seconds."""
    hour, minute = get_hour_and_minute(time)
    seconds = get_seconds_digits(time)
    return f"{hour}:{minute:02}:{seconds}" if seconds else f"{hour}:{minute:02}"


def _format_time(time: Fact, conventions: LocaleConventions) -> str:
    if time.is_ambiguous and ":" in time.numeral:  # It may be a score or a duration.
        return time.numeral
    if conventions.uses_24_hour_clock or time.is_ambiguous:
        return f"{format_24_hour_time(time)} {conventions.hour_word}".strip()
    seconds = get_seconds_digits(time)
    hour, minute = get_hour_and_minute(time)
    clock_time = datetime.time(hour, minute, int(seconds or 0))
    return format_time(clock_time, "medium" if seconds else "short", locale=conventions.locale)


def _format_with_unit(
    number: str, value: Decimal, unit: UnitMention, conventions: LocaleConventions
) -> str:
    """Attach `unit` to the formatted `number`. `value` selects the plural form."""
    dimension, _, unit_code = unit.primary_key.partition("-")
    is_currency = dimension == CURRENCY_DIMENSION
    if is_currency and unit.is_symbol and conventions.has_currency_prefix:
        unsigned = number.lstrip("+-")
        space = " " if unit.text.isalpha() else ""
        return f"{number.removesuffix(unsigned)}{unit.text}{space}{unsigned}"
    if unit.is_symbol and (is_currency or INTERNATIONAL_SYMBOL.fullmatch(unit.text)):
        return f"{number} {unit.text}"
    if is_currency:
        currency_name = get_currency_name(unit_code, abs(value), conventions.locale)
        if unit.text.isalpha():  # "Rupees" names no country, so neither may its translation.
            currency_name = conventions.unit_names.find_currency_noun(currency_name)
        return f"{number} {currency_name}"
    # Babel selects the plural form from the number that it formats, so format a dummy count, and
    # then replace it with `number`.
    count = 1 if abs(value) == 1 else 5
    measurement = format_unit(count, unit.primary_key, "long", locale=conventions.locale)
    return measurement.replace(str(count), number, 1).translate(NO_BREAK_SPACE_TABLE)
