"""Parses spelled-out numbers, in the languages that the text2num library supports."""

import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from functools import lru_cache
from itertools import islice, pairwise
from typing import Any

from text_to_num import Token, alpha2digit, find_numbers, text2num

from dragoman.text.facts.fact import MAX_SMALL_NUMBER, Fact, FactType

NUMBER_WORD_LANGUAGES = frozenset(["da", "de", "en", "es", "fr", "it", "nl", "pt"])
# A run of letters: "seventy" and "six" in "seventy-six".
WORD = re.compile(r"[^\W\d_]+")
# A year from 1300 to 2099, which English says as two numbers: "nineteen eighty-four".
SPOKEN_YEAR = re.compile(r"(?:1[3-9]|20)\d\d")
MAX_WORD_LENGTH = 64
MIN_PREFIX_LENGTH = 3
MAX_VALUE = 10**15  # The library reports values as floats.
MAX_CACHED_WORDS = 1 << 15

# A cache of the words that are known not to be numbers.
_non_number_words_by_language: dict[str, set[str]] = {
    language: set() for language in NUMBER_WORD_LANGUAGES
}


class _WordToken(Token):  # type: ignore[misc]
    def __init__(self, word: str) -> None:
        self._word = word

    def text(self) -> str:
        return self._word


def find_number_words(text: str, words: Sequence[str], language: str) -> Iterator[Fact]:
    """Yield the cardinals and ordinals of `text`, without their units.

    `words` are the matches of WORD in `text`.
    """
    if language not in NUMBER_WORD_LANGUAGES:
        return
    number_words = _select_number_words(words, language)
    if not number_words:
        return
    indices = [index for index, word in enumerate(words) if word in number_words]
    matches = list(islice(WORD.finditer(text), indices[-1] + 1))
    run_start = indices[0]
    for index, next_index in pairwise(indices):
        if not _may_be_one_number(matches[index : next_index + 1]):
            yield from _parse_word_run(matches[run_start : index + 1], language)
            run_start = next_index
    yield from _parse_word_run(matches[run_start : indices[-1] + 1], language)


def has_number_word(value: Decimal, text: str, language: str) -> bool:
    """Return whether a word of `text` starts with `value`, as "fünfjährig" does with 5."""
    return language in NUMBER_WORD_LANGUAGES and any(
        _parse_number_prefix(word[:MAX_WORD_LENGTH], language) == value
        for word in WORD.findall(text)
    )


def _select_number_words(words: Sequence[str], language: str) -> set[str]:
    """Return the `words` that are numbers.

    One set difference removes most words, which is faster than a cached call for each.
    """
    non_number_words = _non_number_words_by_language[language]
    unseen_words = set(words) - non_number_words
    number_words = {word for word in unseen_words if _is_number_word(word, language)}
    if len(non_number_words) > MAX_CACHED_WORDS:
        non_number_words.clear()
    new_words = unseen_words - number_words
    non_number_words.update(word for word in new_words if len(word) <= MAX_WORD_LENGTH)
    return number_words


@lru_cache(maxsize=1 << 10)  # For the number words, which the cache of non-numbers omits.
def _is_number_word(word: str, language: str) -> bool:
    if language == "en" and (word in ("o", "O") or word[-1] in "sS"):  # o'clock, hundreds
        return False
    return len(word) <= MAX_WORD_LENGTH and bool(alpha2digit(word, language, 0)[0].isdigit())


@lru_cache(maxsize=1 << 12)
def _parse_number_prefix(word: str, language: str) -> int | None:
    """Return the value of the longest prefix of `word` that is a number, or None."""
    for length in range(len(word), MIN_PREFIX_LENGTH - 1, -1):
        try:
            return int(text2num(word[:length], language))
        except ValueError:
            continue
    return None


def _may_be_one_number(words: list[re.Match[str]]) -> bool:
    """Return whether the first and last of `words` may belong to the same number.

    At most one word, such as "and", may be between them, and only spaces or hyphens as separators.
    """
    return len(words) <= 3 and all(
        left.string[left.end() : right.start()] in (" ", "-") for left, right in pairwise(words)
    )


def _parse_spoken_year(numbers: list[Any]) -> str | None:
    """Return "1984" for the two numbers of "nineteen eighty-four"."""
    if len(numbers) != 2 or numbers[0].end != numbers[1].start:
        return None
    digits = numbers[0].text + numbers[1].text
    return digits if SPOKEN_YEAR.fullmatch(digits) and len(numbers[1].text) == 2 else None


def _parse_word_run(words: list[re.Match[str]], language: str) -> Iterator[Fact]:
    """Yield the numbers in a run of consecutive `words`."""
    numbers = find_numbers([_WordToken(word[0]) for word in words], language, 0)
    if language == "en" and (year := _parse_spoken_year(numbers)):
        start = words[0].start()
        end = words[-1].end()
        yield Fact(FactType.NUMBER_WORDS, start, end, value=Decimal(year), numeral=year)
        return
    # Two numbers in a row may be a time or a fraction: "ten thirty", "one third".
    is_ambiguous = any(left.end == right.start for left, right in pairwise(numbers))
    for number in numbers:
        if not number.value < MAX_VALUE:
            continue
        value = Decimal(f"{number.value:.15g}")
        is_one_word = number.end - number.start == 1
        is_scale_alone = is_one_word and value >= 100 and str(value).rstrip("0") == "1"
        is_vague = is_ambiguous or is_scale_alone or (number.is_ordinal and is_one_word)
        yield Fact(
            FactType.NUMBER_WORDS,
            start=words[number.start].start(),
            end=words[number.end - 1].end(),
            value=value,
            numeral=number.text,
            # "Half a million" and "a quarter of a million" may be written in digits.
            alternative_values=frozenset([value / 2, value / 4] if is_scale_alone else []),
            is_part_of_word=is_vague or number.is_ordinal,
            is_optional=is_vague or (is_one_word and value <= MAX_SMALL_NUMBER),
        )
