"""Parses clock times, in digits and in English words."""

import re
from collections.abc import Iterator
from decimal import Decimal
from functools import lru_cache

from dragoman.text.facts.conventions import LocaleConventions
from dragoman.text.facts.fact import Fact, FactType

MINUTES_PER_HOUR = 60
HOURS_PER_HALF_DAY = 12
MINUTES_PER_HALF_DAY = HOURS_PER_HALF_DAY * MINUTES_PER_HOUR
FIRST_HOUR_OF_NIGHT = 6  # "At night", 6 to 11 are before midnight.

# An hour with an optional minute, not inside a word, a number or an amount: "9", "11:30", "21.30".
# {0} is a prefix for the group names, so that one pattern can contain this twice.
_CLOCK = r"(?<![\w.,:$£€])(?P<{0}hour>2[0-4]|[01]?\d)(?:(?P<{0}colon>[:.])(?P<{0}minute>[0-5]\d))?"
# "am", "pm", "a.m." or "p. m.". The last period is excluded if it also ends the sentence.
_ENGLISH_MERIDIEM = r"[ap]\.?\ ?m\b(?:\.(?!\W*$))?"
# Only "a.m.", "pm" or "p.m.", because in other languages "am" may be a word.
_OTHER_MERIDIEM = r"(?:a\.m|p\.?m)\b(?:\.(?!\W*$))?"

HOUR_NAMES = "one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
# "Five to ten" is omitted, as it is more often a range.
MINUTES_BY_PHRASE = {
    "five past": 5,
    "ten past": 10,
    "quarter past": 15,
    "twenty past": 20,
    "twenty-five past": 25,
    "half past": 30,
    "quarter to": -15,
}
# A phrase of MINUTES_BY_PHRASE and an hour: "half past three", "a quarter to 1 pm". The lookarounds
# exclude a business quarter and a quantity: "last quarter to 5", "quarter to 5 percent".
SPELLED_OUT_TIME = re.compile(
    rf"""(?<![\w-]) (?<! last\ | this\ | next\ ) (?<! first\ | third\ ) (?<! second\ | fourth\ )
    (?: a\ (?=quarter) )? (?P<phrase> {"|".join(map(re.escape, MINUTES_BY_PHRASE))} )
    \ (?P<hour> {"|".join(HOUR_NAMES)} | 1[0-2] | [1-9] )
    (?: \ ? (?P<meridiem> {_ENGLISH_MERIDIEM} )
      | (?: \ o'clock )? \b (?! [.,]\d | % | - | \ (?: per | [mb]illion | third | quarter ) ) )""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)


@lru_cache(maxsize=256)
def _compile_time_pattern(conventions: LocaleConventions) -> re.Pattern[str]:
    """Return a pattern for _CLOCK and the optional parts that follow it, which are, in order:

    1. Seconds, only before a meridiem: "11:59:30 PM".
    2. A French minute: "20h30".
    3. The language's hour word: "13 Uhr".
    4. A meridiem ("8 pm"), a day period ("8 Uhr abends"), or a lookahead to the end of a range
       that has a meridiem (the 9 of "9-11 pm").
    """
    meridiem = _ENGLISH_MERIDIEM if conventions.language == "en" else _OTHER_MERIDIEM
    periods = "|".join(map(re.escape, conventions.day_periods)) or "(?!)"
    return re.compile(
        rf"""(?=\d) {_CLOCK.format("")} (?: (?P<seconds> :[0-5]\d ) (?=\ ?{meridiem}) )?
        (?: \ ?h\ ? (?P<french_minute> [0-5]\d ) \b )? (?! [.,:]?\d )
        (?: [\ -] (?P<hour_word> {re.escape(conventions.hour_word) or "(?!)"} ) \b )?
        (?: \ ? (?P<meridiem> {meridiem} ) | \ (?P<period> {periods} ) \b
          | (?= (?: \ ?[-\u2013]\ ? | \ (?: to | and | or | until | till ) \ )
            {_CLOCK.format("end_")} \ ? (?P<end_meridiem> {meridiem} ) ) )?""",
        re.VERBOSE | re.IGNORECASE,
    )


def find_digit_times(text: str, start: int, conventions: LocaleConventions) -> Iterator[Fact]:
    """Yield the times in `text[start:]`: "11:30 p.m.", "13 Uhr", "20h30", the 9 of "9-11 pm"."""
    for match in _compile_time_pattern(conventions).finditer(text, start):
        has_meridiem = bool(match["meridiem"] or match["end_meridiem"])
        is_clock = match["colon"] == ":" or match["french_minute"] or match["hour_word"]
        if not (has_meridiem or is_clock):
            continue
        hour, is_ambiguous = _resolve_hour(match, conventions)
        minute = int(match["minute"] or match["french_minute"] or 0)
        hour_and_minute = ":".join(filter(None, [match["hour"], match["minute"]]))
        yield Fact(
            FactType.TIME,
            *match.span(),
            value=Decimal(hour * MINUTES_PER_HOUR + minute),
            numeral=hour_and_minute + (match["seconds"] or ""),
            is_ambiguous=is_ambiguous,
            is_12_hour=has_meridiem,
        )


def find_spelled_out_times(text: str, conventions: LocaleConventions) -> Iterator[Fact]:
    """Yield English times such as "half past three", which is not the German "halb drei"."""
    if conventions.language != "en" or not (" past " in text or "uarter to " in text):
        return
    for match in SPELLED_OUT_TIME.finditer(text):
        hour_text = match["hour"].lower()
        hour = int(hour_text) if hour_text.isdecimal() else HOUR_NAMES.index(hour_text) + 1
        if match["meridiem"]:
            hour %= HOURS_PER_HALF_DAY
            hour += HOURS_PER_HALF_DAY if match["meridiem"][0] in "pP" else 0
        minute_offset = MINUTES_BY_PHRASE[match["phrase"].lower()]
        minutes = (hour * MINUTES_PER_HOUR + minute_offset) % (2 * MINUTES_PER_HALF_DAY)
        yield Fact(
            FactType.TIME,
            *match.span(),
            value=Decimal(minutes),
            is_ambiguous=not match["meridiem"],
            is_12_hour=True,
        )


def get_seconds_digits(time: Fact) -> str:
    """Return the two digits of the seconds of `time`, or "" if it has none."""
    fields = time.numeral.split(":")
    return fields[2] if len(fields) > 2 else ""


def get_hour_and_minute(time: Fact) -> tuple[int, int]:
    """Return the hour of `time`, from 0 to 23, and its minute."""
    assert time.value is not None
    return divmod(int(time.value), MINUTES_PER_HOUR)


def _resolve_hour(match: re.Match[str], conventions: LocaleConventions) -> tuple[int, bool]:
    """Return the hour from 0 to 23, and whether it could also be twelve hours later."""
    hour = int(match["hour"])
    if not 1 <= hour <= HOURS_PER_HALF_DAY:
        return hour % (2 * HOURS_PER_HALF_DAY), False
    clock_hour = hour % HOURS_PER_HALF_DAY
    if match["meridiem"]:
        is_pm = match["meridiem"][0] in "pP"
    elif match["end_meridiem"]:
        crosses_half_day = clock_hour > int(match["end_hour"]) % HOURS_PER_HALF_DAY
        is_pm = (match["end_meridiem"][0] in "pP") != crosses_half_day
    elif period := conventions.day_periods.get((match["period"] or "").lower()):
        if period.startswith("night") or hour == HOURS_PER_HALF_DAY:
            is_pm = period.startswith("afternoon") or clock_hour >= FIRST_HOUR_OF_NIGHT
        else:
            is_pm = not period.startswith("morning")
    else:
        return hour, True
    return clock_hour + (HOURS_PER_HALF_DAY if is_pm else 0), False
