"""The fact parser, which finds the numbers, amounts, measurements and times in a sentence."""

import re
from collections.abc import Iterator
from decimal import Decimal
from functools import lru_cache
from operator import attrgetter

from dragoman.text.facts.conventions import SCALE_LETTERS, LocaleConventions
from dragoman.text.facts.fact import Fact, FactType
from dragoman.text.facts.number_words import WORD, find_number_words
from dragoman.text.facts.times import find_digit_times, find_spelled_out_times
from dragoman.text.facts.unit_names import CURRENCY_CODES, CURRENCY_DIMENSION, UnitMention

DIGIT = re.compile(r"\d")
UNIVERSAL_GROUP_SEPARATORS = " '\u2019\u00a0\u202f"  # They separate thousands in any language.
# Digits with any separators, valid or not: "1 250", "1,250.50", "12.05.2020", ".5".
NUMERAL = re.compile(
    rf"""(?=[\d.]) (?: \d{{1,3}} (?: [{UNIVERSAL_GROUP_SEPARATORS}] \d{{3}} (?!\d) )+ | \d+
    | (?<![\w.)%"]) \.\d+ )
    (?: [.,] \d+ )*""",
    re.VERBOSE,
)
# Digits to copy verbatim: a date or a fraction (03/04/2021, 1/2), feet and inches (5'11"), a
# duration (1:02:30), or a code with a leading zero (007) or with 16 or more digits.
LITERAL = re.compile(
    r"""(?=\d) (?<![\d.,:]) (?: \d+ (?: /\d+ )+ | \d['\u2032]\d\d?["\u2033]?
    | \d+:\d\d:\d\d (?! \ ?[apAP]\.?[mM] ) | 0\d\d+ (?<! \d\s\d\d\d ) | \d{16,} ) (?! [.,]?\d )""",
    re.VERBOSE,
)
CURRENCY_SIGNS = "$£€¥\u20a0-\u20c0"
# A scale letter that ends a word: the "m" of "$5m".
SCALE_LETTER = re.compile(r"[kmb](?!\w)", re.IGNORECASE)
# The suffix of "1990s", "90's" or the German "90er".
DECADE_SUFFIX = re.compile(r"'?s\b|er\b")
# The text before a year that may be abbreviated: the apostrophe of "'98", the "2007-" of "2007-10".
YEAR_CONTEXT = re.compile(r"(?:'|\d{4} ?[-\u2013] ?)\Z")
# A number and a space that end the searched text, with the first digits in group 1: "5 ", "2.5% ".
PREVIOUS_NUMBER = re.compile(r"(?<![\w.,])(\d+)[\d.,]*%? \Z")
LATIN_LETTER = re.compile(r"[A-Za-z\u00c0-\u024f]")
# The text between a number and its unit, which may be empty: a space or a hyphen ("50-yard"), and
# any preposition ("5 millions de dollars", "millions of USD").
UNIT_GAP = re.compile(r"[ \u00a0\u202f-]?(?:de |d'|of (?=[A-Z]{3}\b))?")
# A quotation mark that may open a quotation. A straight one after a digit may be an inch mark.
OPENING_QUOTE = re.compile(r'(?<!\d)"|[“„]')
INCH_MARK = UnitMention(frozenset(["length-inch"]), '"', is_symbol=True)
MAX_INCHES = 120
MAX_QUOTATION_LENGTH = 500
MAX_NUMERAL_LENGTH = 24
MAX_PREFIX_LENGTH = 20
MAX_YEAR_CONTEXT_LENGTH = len("2007 - ")
MAX_SCALE = 10**12  # Scale words multiply ("thousand million") until they reach this.


def find_facts(text: str, conventions: LocaleConventions) -> list[Fact]:
    """Return the facts of `text`, sorted by offset. No two overlap."""
    candidates = _find_digit_candidates(text, conventions)
    candidates += find_spelled_out_times(text, conventions)
    words = WORD.findall(text)
    for fact in find_number_words(text, words, conventions.language):
        _parse_prefix(fact, text, conventions)
        _parse_suffix(fact, text, conventions)
        candidates.append(fact)
    if not conventions.unit_names.customary_names.isdisjoint(words):
        candidates += _find_bare_units(text, conventions)
    return _remove_overlaps(candidates)


def find_digit_facts(text: str, conventions: LocaleConventions) -> list[Fact]:
    """Return only the facts that are written in digits. This is much faster than `find_facts`."""
    return _remove_overlaps(_find_digit_candidates(text, conventions))


def parse_numeral(numeral: str, conventions: LocaleConventions) -> Decimal | None:
    """Return the value of `numeral`, or None if it is too long or has invalid separators."""
    if len(numeral) > MAX_NUMERAL_LENGTH:
        return None
    if numeral.isdecimal():
        return Decimal(numeral)
    match = _compile_number_pattern(conventions).fullmatch(numeral)
    if not match:
        return None
    integer_digits = "".join(filter(str.isdecimal, match["integer"]))
    return Decimal(f"{integer_digits}.{match['fraction'] or ''}")


def _find_digit_candidates(text: str, conventions: LocaleConventions) -> list[Fact]:
    """Return the literals, times and numerals, which may overlap, in that order of priority."""
    first_digit = DIGIT.search(text)
    if not first_digit:
        return []
    start = first_digit.start()
    candidates = [
        Fact(FactType.LITERAL, *match.span(), numeral=match[0])
        for match in LITERAL.finditer(text, start)
    ]
    candidates += find_digit_times(text, start, conventions)
    numerals = NUMERAL.finditer(text, max(0, start - len(".")))
    return candidates + [_parse_numeral_fact(match, conventions) for match in numerals]


@lru_cache(maxsize=256)
def _compile_number_pattern(conventions: LocaleConventions) -> re.Pattern[str]:
    """Return a pattern for a numeral that is valid in the language: "1.250,50" in German."""
    group = f"[{re.escape(conventions.group_symbol)}{UNIVERSAL_GROUP_SEPARATORS}]"
    # Groups of two are Indian: 12,34,567.
    integer = rf"\d*|[1-9]\d{{0,2}}(?:{group}\d{{2,3}})*{group}\d{{3}}"
    decimal = re.escape(conventions.decimal_symbol)
    return re.compile(rf"(?P<integer>{integer})(?:{decimal}(?P<fraction>\d+))?")


@lru_cache(maxsize=256)
def _compile_prefix_pattern(conventions: LocaleConventions) -> re.Pattern[str]:
    """Return a pattern for the sign and the currency, both optional, that end the searched text.

    It matches "-", "minus ", "-$", "$-", "CA$" and "USD ". A currency that follows another number,
    as in "5 € 10", is not matched unless it is directly attached to this one ("5 €10").
    """
    codes = "|".join(CURRENCY_CODES.split())
    # Directly after a number or a word, a dash is a range or a hyphen.
    sign = r"(?<![\w)%.\-\u2013+])[-+\u2212\u2013]"
    return re.compile(
        rf"""(?: (?P<sign> {sign} ) | \b (?<![\d%]\ )
            (?P<word> (?i:{conventions.minus_word_pattern}) ) \ )?
        (?: (?<![\d.,]\ ) (?<!\d)
            (?P<currency> (?: \b[A-Z]{{1,3}} )? [{CURRENCY_SIGNS}] | \b(?:{codes}) ) [\ \u00a0]?
            (?P<inner_sign> [-+\u2212] )?
          | (?P<bound_currency> [{CURRENCY_SIGNS}] ) (?<![\d][{CURRENCY_SIGNS}])
          | (?P<bound_code> \b[A-Z]{{1,3}} [{CURRENCY_SIGNS}] ) )? \Z""",
        re.VERBOSE,
    )


def _parse_numeral_fact(match: re.Match[str], conventions: LocaleConventions) -> Fact:
    """Return the fact for a match of NUMERAL, with its sign, currency, scale and unit."""
    text = match.string
    value = parse_numeral(match[0], conventions)
    fact = Fact(FactType.NUMERAL, *match.span(), value=value, numeral=match[0])
    _parse_prefix(fact, text, conventions)
    if fact.start and LATIN_LETTER.match(text, fact.start - 1):
        fact.is_part_of_word = True
    else:
        _parse_suffix(fact, text, conventions)
    if len(match[0]) in (2, 4) and match[0].isdecimal():
        fact.alternative_values = _find_year_alternatives(match)
        if fact.end == match.end() and DECADE_SUFFIX.match(text, fact.end):
            fact.is_part_of_word = True
    return fact


def _parse_prefix(fact: Fact, text: str, conventions: LocaleConventions) -> None:
    """Extend `fact` over a sign and a currency before it."""
    window_start = max(0, fact.start - MAX_PREFIX_LENGTH)
    prefix = _compile_prefix_pattern(conventions).search(text, window_start, fact.start)
    if not prefix or not prefix[0]:
        return
    is_range = prefix["sign"] and _continues_range(fact, text, prefix.start())
    fact.start = prefix.end("sign") if is_range else prefix.start()
    if symbol := prefix["currency"] or prefix["bound_currency"] or prefix["bound_code"]:
        fact.unit = conventions.unit_names.parse_currency_symbol(symbol)
    if not is_range and (sign := prefix["sign"] or prefix["inner_sign"] or prefix["word"]):
        fact.sign = "+" if sign == "+" else "-"
    if fact.sign == "-" and fact.value is not None:
        fact.value = -fact.value


def _continues_range(fact: Fact, text: str, dash_offset: int) -> bool:
    """Return whether the dash at `dash_offset` joins an ascending range, and is not a sign.

    The dash of "5 -10" joins a range, and that of "in 2007 -10" is a sign.
    """
    previous = PREVIOUS_NUMBER.search(text, max(0, dash_offset - MAX_PREFIX_LENGTH), dash_offset)
    return bool(previous and fact.value and int(previous[1]) < fact.value)


def _parse_suffix(fact: Fact, text: str, conventions: LocaleConventions) -> None:
    """Extend `fact` over the scale and the unit that follow it."""
    has_currency_prefix = fact.unit is not None
    while fact.scale < MAX_SCALE and (scale := conventions.scale_pattern.match(text, fact.end)):
        _apply_scale(fact, conventions.scales_by_word.get(scale[1].lower(), 1), scale.end())
    if fact.scale == 1 and (letter := SCALE_LETTER.match(text, fact.end)):
        if has_currency_prefix:
            _apply_scale(fact, SCALE_LETTERS[letter[0].lower()], letter.end())
        else:
            fact.is_ambiguous = True
    if not has_currency_prefix:
        fact.number_end = fact.end
    unit_start = gap.end() if (gap := UNIT_GAP.match(text, fact.end)) else fact.end
    unit = None if fact.is_ambiguous else conventions.unit_names.match_unit(text, unit_start)
    if _has_inch_mark(fact, text):
        fact.unit = INCH_MARK
        fact.end += 1
    elif unit and _can_attach_unit(unit, fact):
        fact.unit = unit
        fact.end = unit_start + len(unit.text)
    elif LATIN_LETTER.match(text, fact.end):
        fact.is_part_of_word = True


def _has_inch_mark(fact: Fact, text: str) -> bool:
    """Return whether an inch mark follows `fact`, as in 27" wide, and cannot close a quotation."""
    if fact.unit or fact.type is not FactType.NUMERAL or not text.startswith('" ', fact.end):
        return False
    window_start = max(0, fact.start - MAX_QUOTATION_LENGTH)
    opening_quote = OPENING_QUOTE.search(text, window_start, fact.start)
    return 0 < (fact.value or 0) <= MAX_INCHES and not opening_quote


def _can_attach_unit(unit: UnitMention, fact: Fact) -> bool:
    """Return whether `unit`, which follows `fact` in the text, belongs to it."""
    if fact.unit:  # A currency code may follow an amount that has a symbol: "$40 CAD".
        return unit.is_symbol and unit.text.isalpha() and CURRENCY_DIMENSION in unit.dimensions
    return fact.type is FactType.NUMERAL or not fact.is_part_of_word or not unit.is_optional


def _apply_scale(fact: Fact, scale: int, end: int) -> None:
    fact.scale *= scale
    fact.end = end
    if fact.value is not None:
        fact.value *= scale


def _find_year_alternatives(match: re.Match[str]) -> frozenset[Decimal]:
    """Return the other values by which a translation may express a year or a decade.

    The 1990s may become the 90s, the 1800s the 19th century, and '98 may become 1998.
    """
    number = int(match[0])
    is_decade = number % 10 == 0 and DECADE_SUFFIX.match(match.string, match.end())
    window_start = max(0, match.start() - MAX_YEAR_CONTEXT_LENGTH)
    year_context = YEAR_CONTEXT.search(match.string, window_start, match.start())
    if len(match[0]) == 2 and (is_decade or year_context):
        return frozenset([Decimal(1900 + number), Decimal(2000 + number)])
    if is_decade:
        return frozenset([Decimal(number % 100 or number // 100 + 1)])
    return frozenset([Decimal(number % 100)] if year_context else [])


def _find_bare_units(text: str, conventions: LocaleConventions) -> Iterator[Fact]:
    """Yield each name of a customary unit, such as "miles", whether or not it has a number."""
    for word in WORD.finditer(text):
        if word[0] in conventions.unit_names.customary_names:
            start = word.start()
            if unit := conventions.unit_names.match_unit(text, start):
                yield Fact(FactType.BARE_UNIT, start, start + len(unit.text), unit=unit)


def _remove_overlaps(candidates: list[Fact]) -> list[Fact]:
    """Of overlapping facts, keep the one that starts first or, in a tie, is listed first."""
    if len(candidates) < 2:
        return candidates
    facts: list[Fact] = []
    for fact in sorted(candidates, key=attrgetter("start")):
        previous = facts[-1] if facts else None
        if (
            not previous
            or fact.start > previous.end
            or (fact.start == previous.end and not _merge_scales(previous, fact))
        ):
            facts.append(fact)
    return facts


def _merge_scales(first: Fact, second: Fact) -> bool:
    """If they are one number, as 1亿2000万 is, add `second` to `first` and return True."""
    if first.value is None or second.value is None or first.unit or not second.is_number:
        return False
    if first.scale == 1 or second.sign or second.value >= first.scale:
        return False
    first.value += second.value
    first.end = second.end
    first.number_end = second.number_end
    first.unit = second.unit
    return True
