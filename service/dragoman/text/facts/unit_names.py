"""An index of the names and symbols of units and currencies in one language, built from CLDR."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from babel import Locale

CURRENCY_DIMENSION = "currency"
# A unit's key is CLDR's, such as "length-mile", or "currency-" and an ISO 4217 code.
UNITS_BY_DIMENSION = {
    "length": "kilometer meter centimeter millimeter mile nautical-mile yard foot inch",
    "area": "square-kilometer hectare square-meter square-centimeter square-mile acre square-yard "
    "square-foot square-inch",
    "volume": "cubic-meter cubic-centimeter cubic-yard cubic-foot cubic-inch liter centiliter "
    "milliliter gallon quart pint cup fluid-ounce tablespoon teaspoon barrel",
    "mass": "tonne kilogram gram milligram microgram stone pound ounce",
    "speed": "kilometer-per-hour meter-per-second mile-per-hour knot",
    "temperature": "celsius fahrenheit",
    "angle": "degree",
    "duration": "year month week day hour minute second millisecond",
    "digital": "terabyte gigabyte gigabit megabyte megabit kilobyte",
    "energy": "kilocalorie kilojoule kilowatt-hour",
    "power": "gigawatt megawatt kilowatt watt horsepower",
    "electric": "volt",
    "frequency": "gigahertz megahertz kilohertz hertz",
    "pressure": "pound-force-per-square-inch",
    "concentr": "percent",
}
CURRENCY_CODES = """USD EUR GBP JPY CHF CNY INR RUB CAD AUD NZD HKD SGD TWD BRL MXN ZAR KRW SEK NOK
    DKK PLN CZK HUF RON ILS AED THB"""
# The currency that "dollars" or "Pfund" means when no country is named.
DEFAULT_CURRENCY_CODES = "USD", "GBP", "JPY", "CHF", "CNY", "INR", "RUB"
# Key prefixes of the units that a translation may omit: their names are also ordinary words, or
# they may be implied ("aged 30").
OPTIONAL_UNIT_PREFIXES = (
    "duration-",
    "angle-",
    "volume-cup",
    "volume-barrel",
    "mass-stone",
    "speed-knot",
)
# The keys of the units that models convert to metric units, or mistranslate as them: "length-mile",
# "mass-ounce".
CUSTOMARY_UNIT_KEY = re.compile(
    r"(?:length-(?:mile|yard|foot|inch)|area-acre|volume-gallon|-ounce)$"
)
# CLDR symbols that more often have another meaning.
AMBIGUOUS_SYMBOLS = frozenset(["in", "st", "ac", "c", "d", "w", "y", "s", "J", "M", "T", "W", "V"])

# Names that CLDR lacks. One that starts with "=" is a symbol, and is case-sensitive.
EXTRA_UNIT_NAMES = {
    "en": {
        "length-kilometer": "kilometre|kilometres|=kms",
        "length-meter": "metre|metres",
        "length-centimeter": "centimetre|centimetres",
        "length-millimeter": "millimetre|millimetres",
        "length-yard": "=yds",
        "area-square-kilometer": "square kilometre|square kilometres|square km|sq km",
        "area-square-meter": "square metre|square metres|sq m|sqm",
        "area-square-foot": "sq. ft|sqft|square ft",
        "area-square-mile": "sq miles",
        "volume-cubic-meter": "cubic metre|cubic metres",
        "volume-liter": "litre|litres|=l",
        "volume-milliliter": "millilitre|millilitres|=ml",
        "volume-fluid-ounce": "fl. oz",
        "mass-tonne": "ton|tons|tonne|tonnes|metric tonnes",
        "mass-kilogram": "kilo|kilos|=kgs",
        "mass-microgram": "=mcg|=µg",
        "mass-pound": "=lbs",
        "speed-kilometer-per-hour": "kilometres per hour|kilometres an hour|kilometers an hour|kph",
        "speed-meter-per-second": "metres per second",
        "speed-mile-per-hour": "miles an hour|=MPH",
        "temperature-celsius": "celsius|degrees centigrade|degrees c|=C",
        "temperature-fahrenheit": "fahrenheit|degrees f|=F",
        "concentr-percent": "per cent|pct",
        "currency-USD": "u.s. dollar|u.s. dollars|american dollars|bucks",
        "currency-GBP": "pounds sterling|quid",
        "currency-RUB": "rouble|roubles",
    },
    "de": {
        "length-foot": "Füße",
        "length-inch": "Inch",
        "mass-kilogram": "Kilo",
        "speed-kilometer-per-hour": "Stundenkilometer",
        "speed-mile-per-hour": "=mph",
        "currency-GBP": "Pfund Sterling",
    },
    "fr": {
        "concentr-percent": "pourcent",
        "speed-mile-per-hour": "=mph",
        "currency-USD": "dollar américain|dollars américains|dollars us",
    },
}
# Case endings, which CLDR's data in Babel does not list.
INFLECTION_SUFFIXES = {"de": ("", "n", "s", "en", "er")}
EXTRA_CURRENCY_SYMBOLS = {"US$": "USD", "C$": "CAD", "AU$": "AUD", "S$": "SGD", "₽": "RUB"}

CURRENCY_STEM_LENGTH = 5  # "Rupie" and "Rupien" have one stem.
MAX_NAME_LENGTH = 36
# A zero-width match where a name may end: before a character that is not a letter or a digit (but
# not before the "/h" of "km/h"), or after any Chinese or Japanese character.
NAME_END = re.compile(r"(?<=\S)(?![^\W_]|/\w)|(?<=[\u3040-\u9fff])")
SEPARATOR_TO_SPACE_TABLE = str.maketrans("-\u00a0\u202f", "   ")


class UnitMention(NamedTuple):
    """An occurrence of a unit's or a currency's name or symbol in a text."""

    unit_keys: frozenset[str]  # Several if the name is ambiguous, as "pounds" is.
    text: str  # As written.
    is_symbol: bool

    @property
    def primary_key(self) -> str:
        """The key to format with. A physical unit is preferred: "Pfund" also fits the currency."""
        return min(self.unit_keys, key=lambda key: (key.startswith(CURRENCY_DIMENSION), key))

    @property
    def dimensions(self) -> set[str]:
        return {key.partition("-")[0] for key in self.unit_keys}

    @property
    def is_optional(self) -> bool:
        return any(key.startswith(OPTIONAL_UNIT_PREFIXES) for key in self.unit_keys)


class UnitNameIndex:
    """Maps the unit and currency names of `locale`, with their inflections, to unit keys.

    Attributes:
        customary_names: The lower-case names of the units that match CUSTOMARY_UNIT_KEY.
    """

    def __init__(self, locale: Locale) -> None:
        self._locale = locale
        self._keys_by_name = defaultdict[str, set[str]](set)  # Names are in lower case.
        self._keys_by_symbol = defaultdict[str, set[str]](set)
        self._currency_stem_counts = Counter(
            word[:CURRENCY_STEM_LENGTH]
            for name in locale.currencies.values()
            for word in _split_name(name)
        )
        self._add_units()
        self._add_currencies()
        for key, names in EXTRA_UNIT_NAMES.get(locale.language, {}).items():
            for name in names.split("|"):
                if name.startswith("="):
                    self._keys_by_symbol[name[1:]].add(key)
                else:
                    self._add_name(name, key)
        self.customary_names = frozenset(
            name
            for name, keys in self._keys_by_name.items()
            if any(map(CUSTOMARY_UNIT_KEY.search, keys))
        )
        self._initials = {name[:2] for name in (*self._keys_by_name, *self._keys_by_symbol)}

    def match_unit(self, text: str, start: int) -> UnitMention | None:
        """Return the longest name or symbol that starts at `text[start]`, or None."""
        window = text[start : start + MAX_NAME_LENGTH].translate(SEPARATOR_TO_SPACE_TABLE)
        initials = window[:1], window[:2], window[:1].lower(), window[:2].lower()
        if self._initials.isdisjoint(initials):
            return None
        for end in reversed([match.start() for match in NAME_END.finditer(window)]):
            if keys := self._keys_by_symbol.get(window[:end]):
                return UnitMention(frozenset(keys), text[start : start + end], is_symbol=True)
            if keys := self._keys_by_name.get(window[:end].lower()):
                return UnitMention(frozenset(keys), text[start : start + end], is_symbol=False)
        return None

    def parse_currency_symbol(self, symbol: str) -> UnitMention:
        """Return the currency of `symbol`. An unknown symbol gets a unit key of its own."""
        keys = self._keys_by_symbol.get(symbol, {f"{CURRENCY_DIMENSION}-{symbol}"})
        return UnitMention(frozenset(keys), symbol, is_symbol=True)

    def find_currency_noun(self, name: str) -> str:
        """Return "Dollar" for "US-Dollar": the word that most other currencies' names share."""
        words = name.translate(SEPARATOR_TO_SPACE_TABLE).split()
        # No other currency is a yen. In such a tie, use the position of the noun in "US Dollar".
        dollar_words = _split_name(self._locale.currencies.get("USD", "USD"))
        is_noun_first = max(dollar_words, key=self._count_currency_word) == dollar_words[0]
        return max(words if is_noun_first else reversed(words), key=self._count_currency_word)

    def _count_currency_word(self, word: str) -> int:
        return self._currency_stem_counts[word[:CURRENCY_STEM_LENGTH].lower()]

    def is_mentioned(self, unit: UnitMention, text: str) -> bool:
        """Return whether `text` has a name of `unit`, also inside a word, or a symbol of it."""
        lowercase_text = text.lower().translate(SEPARATOR_TO_SPACE_TABLE)
        # English has no compounds, and its "percentage" is not "percent".
        name_end = r"\b" if self._locale.language == "en" else ""
        for name, keys in self._keys_by_name.items():
            is_candidate = name in lowercase_text and keys & unit.unit_keys
            if is_candidate and re.search(re.escape(name) + name_end, lowercase_text):
                return True
        symbols = [symbol for symbol, keys in self._keys_by_symbol.items() if keys & unit.unit_keys]
        if unit.is_symbol:
            symbols.append(unit.text)
        # A symbol may be adjacent to digits, but not to letters: "5km", but not "Denkmal".
        return any(
            re.search(rf"(?<![^\W\d]){re.escape(symbol)}(?![^\W\d])", text) for symbol in symbols
        )

    def _add_units(self) -> None:
        # Babel has no public way to list a unit's forms.
        patterns = self._locale._data["unit_patterns"]
        for dimension, names in UNITS_BY_DIMENSION.items():
            for key in (f"{dimension}-{name}" for name in names.split()):
                forms = patterns.get(key, {})
                for name in _strip_patterns(forms.get("long", {})):
                    self._add_name(name, key)
                for symbol in set(_strip_patterns(forms.get("short", {}))) - AMBIGUOUS_SYMBOLS:
                    if symbol.lower() not in self._keys_by_name:
                        self._keys_by_symbol[symbol].add(key)

    def _add_currencies(self) -> None:
        plural_names = self._locale._data["currency_names_plural"]
        for code in CURRENCY_CODES.split():
            key = f"{CURRENCY_DIMENSION}-{code}"
            symbol_tables = self._locale.currency_symbols, Locale("en").currency_symbols
            for symbol in code, *(table.get(code, code) for table in symbol_tables):
                self._keys_by_symbol[symbol].add(key)
            names = {self._locale.currencies.get(code, code), *plural_names.get(code, {}).values()}
            for name in names:
                self._add_name(name, key)
                if code in DEFAULT_CURRENCY_CODES:
                    self._add_name(self.find_currency_noun(name), key)
        for symbol, code in EXTRA_CURRENCY_SYMBOLS.items():
            self._keys_by_symbol[symbol].add(f"{CURRENCY_DIMENSION}-{code}")

    def _add_name(self, name: str, key: str) -> None:
        """Index `name` with every inflection of its first and last words."""
        suffixes = INFLECTION_SUFFIXES.get(self._locale.language, ("",))
        first_word, *other_words = _split_name(name)
        last_suffixes = suffixes if other_words else ("",)
        for first_suffix, last_suffix in product(suffixes, last_suffixes):
            inflected = " ".join([first_word + first_suffix, *other_words]) + last_suffix
            self._keys_by_name[inflected].add(key)


def _split_name(name: str) -> list[str]:
    return name.lower().translate(SEPARATOR_TO_SPACE_TABLE).split()


def _strip_patterns(patterns_by_plural_form: dict[str, str]) -> Iterator[str]:
    """Yield the name in each pattern that puts it after the number, as "{0} miles" does."""
    for plural_form, pattern in patterns_by_plural_form.items():
        if plural_form != "per" and pattern.startswith("{0}"):
            yield pattern.removeprefix("{0}").translate(SEPARATOR_TO_SPACE_TABLE).strip()
