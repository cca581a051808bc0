"""The locale conventions of one language for numbers, currencies and times."""

import re
from collections.abc import Iterator
from functools import lru_cache

from babel import Locale, UnknownLocaleError
from babel.numbers import get_decimal_symbol, get_group_symbol

from dragoman.text.facts.unit_names import SEPARATOR_TO_SPACE_TABLE, UnitNameIndex

# Data that CLDR lacks, by language.
EXTRA_SCALES = {
    "en": {"hundred": 100, "millions": 10**6, "mn": 10**6, "bn": 10**9, "tn": 10**12},
    "de": {"mio": 10**6, "mrd": 10**9},
}
MINUS_WORDS = {"en": "minus|negative", "de": "minus|abzüglich", "fr": "moins", "es": "menos"}
HOUR_WORDS = {"en": "o'clock", "de": "Uhr", "nl": "uur"}
# These letters are scales only in an amount of money: "$5m", but not "5m tall".
SCALE_LETTERS = {"k": 10**3, "m": 10**6, "b": 10**9}


class LocaleConventions:
    """The locale data that parsing and formatting need. Use `get_locale_conventions`, which caches.

    An undetermined ("und") or unknown `language_tag` gets CLDR's root locale.
    """

    def __init__(self, language_tag: str) -> None:
        try:
            self.locale = Locale.parse(language_tag) if language_tag != "und" else Locale("root")
        except UnknownLocaleError, ValueError:
            self.locale = Locale("root")
        self.language = self.locale.language
        # In an unknown language, a number's separators do not determine its value.
        self.is_known_language = self.language != "root"
        self.decimal_symbol = get_decimal_symbol(self.locale)
        self.group_symbol = get_group_symbol(self.locale)
        self.unit_names = UnitNameIndex(self.locale)
        self.scales_by_word = dict(self._find_scales()) | EXTRA_SCALES.get(self.language, {})
        scale_words = "|".join(map(re.escape, sorted(self.scales_by_word, key=len, reverse=True)))
        # A scale word, in group 1, after an optional space or hyphen: " million", "-Mrd.", "亿". It
        # must end at a word boundary, unless it is Chinese or Japanese. (?!) never matches.
        self.scale_pattern = re.compile(
            rf"[ \u00a0-]?({scale_words or '(?!)'})(?:(?<=[\u3040-\u9fff])|(?![^\W_]))",
            re.IGNORECASE,
        )
        self.minus_word_pattern = MINUS_WORDS.get(self.language, "minus")
        self.hour_word = HOUR_WORDS.get(self.language, "")
        self.uses_24_hour_clock = "H" in self.locale.time_formats["short"].pattern
        self.has_currency_prefix = self.locale.currency_formats["standard"].pattern[0] == "¤"
        # Maps a name such as "in the evening" to CLDR's key, such as "evening1".
        self.day_periods: dict[str, str] = {
            name.lower(): key
            for key, name in self.locale.day_periods["format"]["wide"].items()
            if key[-1].isdigit()
        }

    def _find_scales(self) -> Iterator[tuple[str, int]]:
        """Yield scale words with their factors, from CLDR patterns such as "00 million"."""
        for length in "long", "short":
            for patterns in self.locale.compact_decimal_formats.get(length, {}).values():
                for magnitude, number_pattern in patterns.items():
                    pattern = number_pattern.pattern.replace("'", "")
                    pattern = pattern.translate(SEPARATOR_TO_SPACE_TABLE)
                    word = pattern.lstrip("0").strip().lower()
                    if pattern.startswith("0") and (len(word) > 1 or not word.isascii()):
                        yield word, int(magnitude) // 10 ** (pattern.count("0") - 1)


@lru_cache(maxsize=256)
def get_locale_conventions(language_tag: str) -> LocaleConventions:
    """Return the cached conventions for a model's `language_tag`, such as "de" or "pt_BR"."""
    return LocaleConventions(language_tag)
