"""Fact verification: pairs the facts of a translation with those of its source, by value.

A pair that differs yields an edit that repairs the translation. An unpaired fact is reported as
missing or hallucinated. Throughout, `expected` is a source fact and `actual` is an output fact.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal

import regex

from dragoman.text.edit_buffer import TextEdit
from dragoman.text.facts.conventions import LocaleConventions
from dragoman.text.facts.fact import MAX_SMALL_NUMBER, Fact, FactType
from dragoman.text.facts.formatting import format_fact, format_number
from dragoman.text.facts.number_words import NUMBER_WORD_LANGUAGES, WORD, has_number_word
from dragoman.text.facts.parser import LATIN_LETTER, find_digit_facts, find_facts
from dragoman.text.facts.time_matching import find_time_in_numbers
from dragoman.text.facts.times import MINUTES_PER_HALF_DAY
from dragoman.text.facts.unit_checks import (
    ParsedText,
    is_currency_misplaced,
    is_unit_hallucinated,
    is_unit_missing,
    is_unit_substituted,
)
from dragoman.text.facts.value_matching import (
    has_conflicting_unit,
    has_equal_significant_digits,
    has_equal_value,
    has_equal_value_and_unit,
    is_conversion,
    is_digit_error,
    is_same_12_hour_time,
)

# A translation may have these for words of its source: "a fortnight", "all day", "a century".
PARAPHRASE_VALUES = frozenset([14, 24, 100])
MINUTE_NUMERALS = frozenset(f"{minute:02}" for minute in range(10))
DIGIT_GROUP = re.compile(r"\d{1,15}")
# A dash at the end of the searched text that is a detached minus sign: the "- " of "Heute - 5", but
# not that of the range "3 - 5".
SPACED_DASH = re.compile(r"(?<!\S)(?:[-\u2013\u2212]|(?<![\d%] )[-\u2013\u2212] )\Z")
# A likely version number: one that ends in ".0" ("2.0"), or one after a capitalized word that does
# not start the sentence (the "3.11" of "use Python 3.11").
VERSION_NUMBER = regex.compile(r"\d\d?\.0$|(?<=\pL,? \p{Lu}\pL+ )\d\d?\.\d\d?$")
# Words that make a number negative, in English, German or French: "ten degrees below zero".
BELOW_ZERO = re.compile(r"below (?:zero|freezing)|unter null|sous zéro", re.IGNORECASE)
MIN_SCALE_PREFIX_LENGTH = 5
MAX_RANGE_GAP_LENGTH = len(" and ")

type FactPairPredicate = Callable[[Fact, Fact], bool]  # Takes a source fact and an output fact.


@dataclass(slots=True)
class FactCheckResult:
    """The errors in an output's facts. No two of its edits overlap.

    Attributes:
        repair_edits: Edits of the output that correct a value or a unit.
        style_edits: Edits that keep the meaning, such as moving a currency symbol.
        missing_facts: Source facts that the output lacks, and that no edit restores.
        hallucinated_facts: Output facts that have no counterpart in the source.
    """

    repair_edits: list[TextEdit] = field(default_factory=list)
    style_edits: list[TextEdit] = field(default_factory=list)
    missing_facts: list[Fact] = field(default_factory=list)
    hallucinated_facts: list[Fact] = field(default_factory=list)

    @property
    def error_count(self) -> int:
        return len(self.repair_edits) + len(self.missing_facts) + len(self.hallucinated_facts)


def verify_facts(
    source_facts: Sequence[Fact],
    source_text: str,
    output_text: str,
    source_conventions: LocaleConventions,
    target_conventions: LocaleConventions,
) -> FactCheckResult:
    """Compare `source_facts`, parsed from `source_text`, with the facts of `output_text`."""
    source = ParsedText(source_text, source_facts, source_conventions)
    # The fast path, for most sentences: if the digits agree, number words need not be parsed.
    if not any(map(_needs_number_words, source_facts)):
        digit_facts = find_digit_facts(output_text, target_conventions)
        if not digit_facts and not any(map(_is_in_digits, source_facts)):
            return FactCheckResult()
        output = ParsedText(output_text, digit_facts, target_conventions)
        result = _FactVerifier(source, output).verify()
        if not result.error_count:
            return result
    output_facts = find_facts(output_text, target_conventions)
    output = ParsedText(output_text, output_facts, target_conventions)
    return _FactVerifier(source, output).verify()


def _is_in_digits(fact: Fact) -> bool:
    return fact.type not in (FactType.NUMBER_WORDS, FactType.BARE_UNIT)


def _needs_number_words(expected: Fact) -> bool:
    """Return whether number words in the output could show an error that its digits do not."""
    if _is_in_digits(expected):
        return expected.value == 1  # It may be omitted, but not replaced by another number.
    return not (expected.is_optional and expected.value == 1 and not expected.unit)


class _FactVerifier:
    """Pairs the facts of both sides in several passes, from the strongest evidence to the weakest.

    An instance is used for one call of `verify`.
    """

    def __init__(self, source: ParsedText, output: ParsedText) -> None:
        self._source = source
        self._output = output
        self._unpaired_expected = [
            fact for fact in source.facts if fact.type is not FactType.BARE_UNIT
        ]
        self._unpaired_actual = [
            fact for fact in output.facts if fact.type is not FactType.BARE_UNIT
        ]
        self._result = FactCheckResult()

    def verify(self) -> FactCheckResult:
        for predicate in has_equal_value_and_unit, self._has_equal_value_in_context:
            for expected, actual in self._pair_facts(predicate):
                self._verify_unit(expected, actual)
        if self._unpaired_expected:
            self._pair_unequal_facts()
        self._report_unpaired_facts()
        self._verify_bare_units()
        return self._result

    def _pair_unequal_facts(self) -> None:
        for expected, actual in self._pair_facts(is_same_12_hour_time):
            self._repair_fact(expected, actual)
        self._pair_times_with_numbers()
        for expected, actual in self._pair_facts(has_equal_significant_digits):
            self._repair_number(expected, actual)
        for expected, actual in self._pair_facts(is_conversion, must_be_unique=True):
            self._repair_fact(expected, actual)
        # Languages differ in how they divide a date or a list into numbers.
        self._unpaired_expected = _split_numerals(self._unpaired_expected)
        self._unpaired_actual = _split_numerals(self._unpaired_actual)
        self._pair_facts(self._has_equal_value_in_context)
        for expected, actual in self._pair_facts(is_digit_error, must_be_unique=True):
            self._repair_number(expected, actual)

    def _pair_times_with_numbers(self) -> None:
        """Pair a time on either side with the plain numbers that express it on the other."""
        for time in [fact for fact in self._unpaired_expected if fact.type is FactType.TIME]:
            conventions = self._output.conventions
            numbers = find_time_in_numbers(
                time,
                facts=self._unpaired_actual,
                text=self._output.text,
                conventions=conventions,
                allows_12_hour_clock=time.is_ambiguous or not conventions.uses_24_hour_clock,
            )
            if numbers:
                self._unpaired_expected.remove(time)
                self._unpaired_actual = _exclude_facts(self._unpaired_actual, numbers)
                self._pad_minute(numbers[-1])
        for time in [fact for fact in self._unpaired_actual if fact.type is FactType.TIME]:
            numbers = find_time_in_numbers(
                time,
                facts=self._unpaired_expected,
                text=self._source.text,
                conventions=self._source.conventions,
                allows_12_hour_clock=True,
            )
            if numbers:
                self._unpaired_actual.remove(time)
                self._unpaired_expected = _exclude_facts(self._unpaired_expected, numbers)

    def _pad_minute(self, number: Fact) -> None:
        """Repair the last `number` of a time if it is a one-digit minute, as in "9:5 Uhr"."""
        if len(number.numeral) == 1 and self._output.text.endswith(":", 0, number.start):
            edit = TextEdit(number.start, number.start + 1, f"0{number.numeral}")
            self._result.repair_edits.append(edit)

    def _pair_facts(
        self, predicate: FactPairPredicate, must_be_unique: bool = False
    ) -> list[tuple[Fact, Fact]]:
        """Remove and return pairs of unpaired facts that satisfy `predicate`.

        If a fact has several candidates, the one nearest in relative position is used, or none if
        `must_be_unique`.
        """
        candidates = [
            (expected, actual)
            for expected in self._unpaired_expected
            for actual in self._unpaired_actual
            if predicate(expected, actual)
        ]
        if must_be_unique:
            counts = Counter(fact for pair in candidates for fact in pair)
            candidates = [pair for pair in candidates if all(counts[fact] == 1 for fact in pair)]
        elif len(candidates) > 1:
            candidates.sort(key=self._compute_relative_distance)
        pairs = []
        paired_facts: set[Fact] = set()
        for expected, actual in candidates:
            if expected not in paired_facts and actual not in paired_facts:
                paired_facts.update((expected, actual))
                self._unpaired_expected.remove(expected)
                self._unpaired_actual.remove(actual)
                pairs.append((expected, actual))
        return pairs

    def _compute_relative_distance(self, pair: tuple[Fact, Fact]) -> float:
        expected, actual = pair
        return abs(expected.start / len(self._source.text) - actual.start / len(self._output.text))

    def _has_equal_value_in_context(self, expected: Fact, actual: Fact) -> bool:
        """Extend `has_equal_value` to equal digits whose sign or scale is in the nearby text."""
        if has_equal_value(expected, actual):
            return True
        if not expected.is_number or not actual.is_number:
            return False
        if expected.significant_digits != actual.significant_digits:
            return False
        if expected.sign != actual.sign:
            is_negated = expected.value is not None and -expected.value == actual.value
            return is_negated and not expected.sign and bool(BELOW_ZERO.search(self._source.text))
        are_languages_known = (
            self._source.conventions.is_known_language
            and self._output.conventions.is_known_language
        )
        if expected.is_ambiguous or not are_languages_known:
            return True
        if expected.value is None or expected.is_part_of_word:  # It has no separators to localize.
            return expected.numeral == actual.numeral
        if expected.numeral == actual.numeral and self._may_be_version(expected):
            return True
        if self._has_scale_of_range(expected, actual):
            return True
        return self._has_scale_in_next_word(expected, actual)

    def _may_be_version(self, expected: Fact) -> bool:
        """Return whether the number is like that of "Groups 2.0", which must not be localized."""
        is_bare_numeral = expected.end - expected.start == len(expected.numeral)
        return is_bare_numeral and bool(
            VERSION_NUMBER.match(self._source.text, expected.start, expected.end)
        )

    def _has_scale_of_range(self, expected: Fact, actual: Fact) -> bool:
        """Return whether `actual` has the scale of a range, as "5 Mio." for "5 to 10 million"."""
        return expected.value is not None and any(
            0 < next_fact.start - expected.end <= MAX_RANGE_GAP_LENGTH
            and expected.value * next_fact.scale == actual.value
            for next_fact in self._source.facts
        )

    def _has_scale_in_next_word(self, expected: Fact, actual: Fact) -> bool:
        """Return whether the scale starts a compound, or has an inflection that CLDR lacks."""
        following_text = self._output.text[actual.end :].lstrip(" -").lower()
        return actual.value is not None and any(
            actual.value * scale == expected.value
            and following_text.startswith(word[:MIN_SCALE_PREFIX_LENGTH])
            for word, scale in self._output.conventions.scales_by_word.items()
        )

    def _verify_unit(self, expected: Fact, actual: Fact) -> None:
        """Repair or report the unit of a pair whose values are equal."""
        if not expected.is_number or not actual.is_number or expected.is_ambiguous:
            return
        if has_conflicting_unit(expected, actual):
            self._repair_fact(expected, actual)
        elif self._has_irreparable_unit(expected, actual):
            self._result.missing_facts.append(expected)
        elif is_currency_misplaced(expected, actual, self._output):
            self._result.style_edits.append(self._create_fact_edit(expected, actual))

    def _has_irreparable_unit(self, expected: Fact, actual: Fact) -> bool:
        if is_unit_missing(expected, actual, self._output):
            return True
        return is_unit_hallucinated(expected, actual, self._source)

    def _repair_number(self, expected: Fact, actual: Fact) -> None:
        """Replace the number. A correct unit is kept, as the model inflected it for its context."""
        if actual.number_end is None or has_conflicting_unit(expected, actual):
            self._repair_fact(expected, actual)
            return
        number = format_number(expected, self._output.conventions)
        edit = self._create_edit(expected, actual.start, actual.number_end, number)
        self._result.repair_edits.append(edit)
        if self._has_irreparable_unit(expected, actual):
            self._result.missing_facts.append(expected)

    def _repair_fact(self, expected: Fact, actual: Fact) -> None:
        self._result.repair_edits.append(self._create_fact_edit(expected, actual))

    def _create_fact_edit(self, expected: Fact, actual: Fact) -> TextEdit:
        replacement = format_fact(expected, self._output.conventions)
        return self._create_edit(expected, actual.start, actual.end, replacement)

    def _create_edit(self, expected: Fact, start: int, end: int, replacement: str) -> TextEdit:
        """Return an edit of the output from `start` to `end`, fitted to the adjacent text."""
        text = self._output.text
        if expected.sign and (dash := SPACED_DASH.search(text, max(0, start - len("- ")), start)):
            start = dash.start()
        if text.startswith("-", end) and WORD.match(text, end + 1):
            # It starts a hyphenated compound: "5-Millionen-Euro-Projekt".
            replacement = replacement.replace(" ", "-")
        elif LATIN_LETTER.match(text, end):
            replacement += " "
        return TextEdit(start, end, replacement)

    def _report_unpaired_facts(self) -> None:
        unexplained_facts = [fact for fact in self._unpaired_actual if not self._is_in_source(fact)]
        has_unexplained_number = any(fact.value not in (0, 1) for fact in unexplained_facts)
        for expected in self._unpaired_expected:
            if self._is_missing(expected, has_unexplained_number):
                self._result.missing_facts.append(expected)
        self._result.hallucinated_facts += filter(_is_hallucination, unexplained_facts)

    def _is_in_source(self, actual: Fact) -> bool:
        """Return whether an unpaired fact repeats a source fact, or is part of a source word."""
        if any(has_equal_value_and_unit(fact, actual) for fact in self._source.facts):
            return True
        if actual.value is None:
            return False
        return has_number_word(actual.value, self._source.text, self._source.conventions.language)

    def _is_missing(self, expected: Fact, has_unexplained_number: bool) -> bool:
        """Return whether an unpaired source fact is an error, and not a valid paraphrase.

        The check is stricter if the output `has_unexplained_number`, which may have replaced it.
        """
        value = expected.value
        if value is None or is_unit_missing(expected, None, self._output):
            return True
        if expected.is_optional and value == 1:  # "One" is also a pronoun and an article.
            return False
        target_language = self._output.conventions.language
        if not has_unexplained_number:
            if expected.is_optional or value == 1:
                return False
            is_small = expected.is_number and 0 <= value <= MAX_SMALL_NUMBER and value == int(value)
            may_be_spelled_out = is_small or expected.type is FactType.NUMBER_WORDS
            if may_be_spelled_out and target_language not in NUMBER_WORD_LANGUAGES:
                return False  # The number words of that language cannot be parsed.
            if any(has_equal_value_and_unit(expected, fact) for fact in self._output.facts):
                return False  # The source has it twice.
        return not any(
            has_number_word(accepted_value, self._output.text, target_language)
            for accepted_value in (value, *expected.alternative_values)
        )

    def _verify_bare_units(self) -> None:
        for fact in self._source.facts:
            if fact.type is not FactType.BARE_UNIT or not fact.unit:
                continue
            if is_unit_substituted(fact.unit, self._source, self._output):
                self._result.missing_facts.append(fact)


def _is_hallucination(actual: Fact) -> bool:
    """Return whether a fact that is not in the source is unlikely to paraphrase its words."""
    if actual.type is FactType.NUMBER_WORDS or actual.is_part_of_word:
        return False
    value = actual.value
    if actual.type is FactType.TIME:  # 12:00 and 0:00 may translate "noon" and "midnight".
        return value is not None and value % MINUTES_PER_HALF_DAY != 0
    if actual.numeral in MINUTE_NUMERALS and not actual.is_digit_group:  # As in "41:05".
        return True
    return value is None or (abs(value) > MAX_SMALL_NUMBER and value not in PARAPHRASE_VALUES)


def _exclude_facts(facts: list[Fact], excluded_facts: list[Fact]) -> list[Fact]:
    return [fact for fact in facts if fact not in excluded_facts]


def _split_numerals(facts: list[Fact]) -> list[Fact]:
    """Replace each numeral such as "12.05.2020" or "5 200" with a fact per group of digits."""
    split_facts = []
    for fact in facts:
        if fact.type is FactType.NUMERAL and (fact.value is None or " " in fact.numeral):
            split_facts += [
                Fact(
                    FactType.NUMERAL,
                    fact.start,
                    fact.end,
                    value=Decimal(digits),
                    numeral=digits,
                    is_digit_group=True,
                )
                for digits in DIGIT_GROUP.findall(fact.numeral)
            ]
        else:
            split_facts.append(fact)
    return split_facts
