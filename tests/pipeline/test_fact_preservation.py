"""Property tests that real models preserve the values of times, amounts and measurements.

The oracle is a regular expression for the correct German forms of each generated fact. It is built
independently of `text.facts`.
"""

import re
from typing import NamedTuple

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from dragoman.v1 import translation_pb2 as pb
from support.helpers import BUILT_IN_MODEL_NAMES


class Phrase(NamedTuple):
    english: str
    german_pattern: str


# Lookarounds that reject a partial match: the "5" of "15", "-5", "5,2" or "5 Millionen".
NOT_AFTER_NUMBER = r"(?<![\d.,:-])(?<!minus )"
NOT_BEFORE_NUMBER = r"(?![.,:]?\d)(?![ -](?:M(?:illi|io|rd)|Billi|Tausend))"
# These map an English currency prefix, scale or unit to a pattern for its German forms.
CURRENCIES = {
    "$": r"(?:US)?\$|(?:US-)?Dollar|USD",
    "£": "£|(?:britische\\w* )?Pfund|GBP",
    "€": "€|Euro|EUR",
    "¥": "¥|Yen|JPY",
    "CA$": r"CA\$|CAD|kanadische\w* Dollar",
    "A$": r"AU?\$|AUD|australische\w* Dollar",
    "HK$": r"HK\$|HKD|Hongkong-Dollar",
    "CHF ": "CHF|(?:Schweizer )?Franken",
}
SCALES = {
    "": "",
    " million": r"[ -](?:Million(?:en)?|Mio\.?)",
    " billion": r"[ -](?:Milliarden?|Mrd\.?)",
    "bn": r"[ -](?:Milliarden?|Mrd\.?)",
}
UNITS = {
    "miles": "Meile",
    "feet": "Fuß|Füße|ft",
    "inches": "Zoll|Inch",
    "yards": "Yard",
    "acres": "Acre",
    "square feet": "Quadratfuß",
    "square miles": "Quadratmeile",
    "gallons": "Gallone",
    "ounces": "Unze|oz",
    "oz": "Unze|oz",
    "lbs": "Pfund|lb",
    "mph": "mph|Meilen pro Stunde",
    "km": "km|Kilometer",
    "kg": "kg|Kilo",
    "mg": "mg|Milligramm",
    "liters": "Liter|l\\b",
    "GB": "GB|Gigabyte",
}
# By value: the English and the German word.
ONES = {
    1: ("one", "ein"),
    2: ("two", "zwei"),
    3: ("three", "drei"),
    6: ("six", "sechs"),
    7: ("seven", "sieben"),
    9: ("nine", "neun"),
}
TENS = {20: ("twenty", "zwanzig"), 40: ("forty", "vierzig"), 70: ("seventy", "siebzig")}


@st.composite
def numbers(draw, max_integer=9_999_999):
    integer = draw(st.integers(13, 999) | st.integers(13, max_integer))
    fraction = draw(st.sampled_from(["", "", "5", "25", "07", "99"]))
    german_integer = f"{integer:,}".replace(",", "[. ]?")
    if fraction:
        return Phrase(f"{integer:,}.{fraction}", f"{german_integer},{fraction}0?")
    return Phrase(f"{integer:,}", f"{german_integer}(?:,00)?")


@st.composite
def times(draw):
    hour = draw(st.integers(0, 23))
    minute = draw(st.sampled_from([0, 0, 5, 15, 30, 48]))
    meridiem_template = draw(st.sampled_from([" {}.m.", " {}m", "{}m", " {}M"]))
    meridiem = meridiem_template.format("a" if hour < 12 else "p")
    clock = f"{hour % 12 or 12}" + (f":{minute:02}" if minute else "")
    german_minute = f"[:.]{minute:02}" if minute else "(?:[:.]00| Uhr)"
    english = clock + (meridiem.upper() if meridiem.endswith("M") else meridiem)
    return Phrase(english, rf"(?<![\d:.])0?{hour}{german_minute}(?!\d)")


@st.composite
def amounts(draw):
    symbol = draw(st.sampled_from(list(CURRENCIES)))
    scale = draw(st.sampled_from(list(SCALES)))
    number = draw(numbers(999 if scale else 9_999_999))
    is_negative = draw(st.booleans())
    sign = "(?:-|minus )" if is_negative else NOT_AFTER_NUMBER
    value = number.german_pattern + SCALES[scale]
    currency = f"(?:{CURRENCIES[symbol]})"
    english = symbol + number.english + scale
    german_patterns = [
        f"{sign}{value}[ -]?{currency}",  # "-25 €"
        f"{currency} {sign}{value}{NOT_BEFORE_NUMBER}",  # "€ -25"
    ]
    if is_negative:
        english = f"-{english}"
        german_patterns.append(f"-{currency} {value}{NOT_BEFORE_NUMBER}")  # "-€ 25"
    return Phrase(english, "|".join(german_patterns))


@st.composite
def measurements(draw):
    number = draw(numbers(99_999))
    unit = draw(st.sampled_from(list(UNITS)))
    pattern = f"{NOT_AFTER_NUMBER}{number.german_pattern}[ -]?(?:{UNITS[unit]})"
    return Phrase(f"{number.english} {unit}", pattern)


@st.composite
def temperatures(draw):
    degrees = draw(st.integers(-60, 110))
    letter, name = draw(st.sampled_from([("C", "Celsius"), ("F", "Fahrenheit")]))
    unit = draw(st.sampled_from([f"°{letter}", f" degrees {name}"]))
    sign = "(?:-|minus )" if degrees < 0 else NOT_AFTER_NUMBER
    return Phrase(f"{degrees}{unit}", f"{sign}{abs(degrees)} ?(?:° ?{letter}|Grad {name})")


@st.composite
def counts(draw):
    if draw(st.booleans()):
        number = draw(numbers())
        return Phrase(number.english, NOT_AFTER_NUMBER + number.german_pattern + NOT_BEFORE_NUMBER)
    tens = draw(st.sampled_from(list(TENS)))
    ones = draw(st.sampled_from(list(ONES)))
    english_tens, german_tens = TENS[tens]
    english_ones, german_ones = ONES[ones]
    digits_pattern = f"{NOT_AFTER_NUMBER}{tens + ones}{NOT_BEFORE_NUMBER}"
    words_pattern = rf"\b{german_ones}und{german_tens}"
    return Phrase(f"{english_tens}-{english_ones}", f"{digits_pattern}|{words_pattern}")


TEMPLATES = [
    ("The outage began at {} on Monday.", [times()]),
    ("We close at {}", [times()]),
    ("The train leaves at {} and arrives at {} in Paris.", [times(), times()]),
    ("Your balance is {}.", [amounts()]),
    ("The company reported {} last year, after {} the year before.", [amounts(), amounts()]),
    ("Total: {}", [amounts()]),
    ("It is about {}.", [measurements()]),
    ("They measured {} before noon and paid {} for it.", [measurements(), amounts()]),
    ("The temperature reached {} at {} yesterday.", [temperatures(), times()]),
    ("We sent {} boxes to the school.", [counts()]),
    ("Of {} people, {} had answered by {} on Friday.", [counts(), counts(), times()]),
]
# A case is a template and the phrases that fill it.
CASES = st.one_of(
    st.tuples(st.just(template), st.tuples(*phrases)) for template, phrases in TEMPLATES
)
CASE_BATCHES = st.lists(CASES, min_size=10, max_size=10)
# Shrinking a batch takes minutes of decoding, and a failure already names its sentence.
PHASES = [Phase.generate]


def translate_cases(client, model, cases):
    """Yield each source, its translation, and the phrases that the translation lacks."""
    sources = [
        template.format(*(phrase.english for phrase in phrases)) for template, phrases in cases
    ]
    translations = client.translate(sources, model=model).translations
    for source, (_, phrases), translation in zip(sources, cases, translations, strict=True):
        missing_phrases = [
            phrase.english
            for phrase in phrases
            if not re.search(phrase.german_pattern, translation.text, re.IGNORECASE)
        ]
        yield source, translation, missing_phrases


@settings(max_examples=30, phases=PHASES)
@given(CASE_BATCHES)
def test_transformer_preserves_every_fact(local_client, cases):
    for source, translation, missing_phrases in translate_cases(local_client, "transformer", cases):
        assert not missing_phrases, (source, translation.text)


@pytest.mark.parametrize(
    "model", [model for model in BUILT_IN_MODEL_NAMES if model != "transformer"]
)
@settings(max_examples=10, phases=PHASES)
@given(cases=CASE_BATCHES)
def test_other_models_preserve_or_flag_every_fact(local_client, model, cases):
    for source, translation, missing_phrases in translate_cases(local_client, model, cases):
        is_flagged = pb.FLAG_NUMBER_CHANGED in translation.flags
        assert is_flagged or not missing_phrases, (source, translation.text)
