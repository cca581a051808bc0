"""Predicates that compare a source fact (`expected`) with an output fact (`actual`).

They use only the two facts. `verification` has the comparisons that also need the text.
"""

from decimal import Decimal

import regex

from dragoman.text.facts.fact import Fact, FactType
from dragoman.text.facts.formatting import format_24_hour_time
from dragoman.text.facts.times import MINUTES_PER_HALF_DAY, get_seconds_digits


def has_equal_value(expected: Fact, actual: Fact) -> bool:
    """Return whether the facts have equal or alternative values, ignoring their units."""
    if expected.type is FactType.TIME:
        if actual.type is FactType.LITERAL:  # A 24-hour time with seconds is parsed as a literal.
            return format_24_hour_time(expected) == actual.numeral
        if get_seconds_digits(expected) != get_seconds_digits(actual):
            return False
    if FactType.LITERAL in (expected.type, actual.type) or expected.value is None:
        return expected.numeral == actual.numeral and expected.sign == actual.sign
    if (expected.type is FactType.TIME) != (actual.type is FactType.TIME):
        return False
    if expected.type is FactType.TIME and expected.is_ambiguous:
        return is_same_12_hour_time(expected, actual)
    if expected.sign == "+" and actual.sign != "+":
        return False
    return (
        expected.value == actual.value
        or actual.value in expected.alternative_values
        or expected.value in actual.alternative_values
    )


def has_equal_value_and_unit(expected: Fact, actual: Fact) -> bool:
    """Return whether the values are equal, and the facts share a unit or both have none."""
    if expected.unit and actual.unit:
        has_equal_unit = not expected.unit.unit_keys.isdisjoint(actual.unit.unit_keys)
    else:
        has_equal_unit = expected.unit is actual.unit
    return has_equal_unit and has_equal_value(expected, actual)


def has_conflicting_unit(expected: Fact, actual: Fact) -> bool:
    """Return whether both facts have a unit, and the units differ."""
    if not expected.unit or not actual.unit:
        return False
    return expected.unit.unit_keys.isdisjoint(actual.unit.unit_keys)


def is_same_12_hour_time(expected: Fact, actual: Fact) -> bool:
    """Return whether both facts are times, and are equal or 12 hours apart."""
    if expected.type is not FactType.TIME or actual.type is not FactType.TIME:
        return False
    return ((expected.value or 0) - (actual.value or 0)) % MINUTES_PER_HALF_DAY == 0


def has_equal_significant_digits(expected: Fact, actual: Fact) -> bool:
    """Return whether the numbers differ at most in sign, separators, scale or trailing zeros."""
    if not _are_rewritable_numbers(expected, actual):
        return False
    # The source may express a scale or a sign in unparsed words: "5 lakh", "a loss of 5".
    is_unscaled = expected.scale == 1 and abs(expected.value or Decimal(0)) < 1000
    has_added_scale = is_unscaled and actual.scale > 1
    if has_added_scale or (actual.sign and not expected.sign):
        return False
    # A small number word may be unrelated, unless a unit or a scale supports the match.
    if expected.is_optional or actual.is_optional:
        has_units = expected.unit and actual.unit
        if not has_units and actual.scale == 1:
            return False
    return expected.significant_digits == actual.significant_digits


def is_conversion(expected: Fact, actual: Fact) -> bool:
    """Return whether the facts are two times, or measure one dimension: 50 miles and 80 km."""
    if expected.type is FactType.TIME:
        return actual.type is FactType.TIME
    if not _are_rewritable_numbers(expected, actual) or not expected.unit or not actual.unit:
        return False
    may_be_pronoun = any(fact.is_optional and fact.value == 1 for fact in (expected, actual))
    if may_be_pronoun and expected.unit.is_optional:
        return False
    return bool(expected.unit.dimensions & actual.unit.dimensions)


def is_digit_error(expected: Fact, actual: Fact) -> bool:
    """Return whether the digits are permuted, or one of them is changed, dropped or added."""
    if not _are_rewritable_numbers(expected, actual) or actual.type is not FactType.NUMERAL:
        return False
    expected_digits = "".join(filter(str.isdecimal, expected.numeral))
    actual_digits = "".join(filter(str.isdecimal, actual.numeral))
    if len(expected_digits) == 1 or expected.is_optional:
        return False
    if sorted(expected_digits) == sorted(actual_digits):
        return True
    # {e<=1} is a fuzzy match with an edit distance of at most 1: "350" matches "360" and "35".
    return bool(regex.fullmatch(f"(?:{expected_digits}){{e<=1}}", actual_digits))


def _are_rewritable_numbers(expected: Fact, actual: Fact) -> bool:
    if expected.value is None or expected.is_ambiguous:
        return False
    return (
        expected.can_be_rewritten
        and actual.can_be_rewritten
        and expected.is_number
        and actual.is_number
    )
