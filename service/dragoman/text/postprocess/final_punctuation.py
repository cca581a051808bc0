"""Makes a translation end with the same punctuation as its source, or with none."""

from collections.abc import Iterator
from typing import NamedTuple

import regex

from dragoman.text.edit_buffer import TextEdit
from dragoman.text.linguistics.abbreviations import ends_with_abbreviation
from dragoman.text.linguistics.unspaced_scripts import FULL_WIDTH_LANGUAGES

_FULL_WIDTH = {".": "。", ",": "\uff0c", ";": "\uff1b", ":": "\uff1a", "!": "\uff01", "?": "\uff1f"}
_ARABIC = {",": "\u060c", ";": "\u061b", "?": "\u061f"}
_DANDA = {".": "\u0964"}
# By language: a map from ASCII punctuation to the language's own, where they differ.
PUNCTUATION_BY_LANGUAGE: dict[str, dict[str, str]] = {
    **dict.fromkeys(FULL_WIDTH_LANGUAGES, _FULL_WIDTH),
    **dict.fromkeys(["ar", "fa"], _ARABIC),
    **dict.fromkeys(["hi", "bn", "ne"], _DANDA),
    "ur": _ARABIC | {".": "\u06d4"},
    "hy": {".": "\u0589"},
    "am": {".": "\u1362"},
    "km": {".": "\u17d4"},
    "my": {".": "\u104b"},
    "th": {".": ""},
    "el": {"?": ";"},
}
ASCII_PUNCTUATION_EQUIVALENTS = {"…": "...", "、": ",", "\uff0e": "."} | {
    localized_mark: ascii_mark
    for localized_marks in PUNCTUATION_BY_LANGUAGE.values()
    for ascii_mark, localized_mark in localized_marks.items()
    if not localized_mark.isascii()
}
ASCII_PUNCTUATION_TABLE = str.maketrans(ASCII_PUNCTUATION_EQUIVALENTS)
PUNCTUATION_CHARACTERS = ".,;:!?" + "".join(ASCII_PUNCTUATION_EQUIVALENTS)
CLOSING_DELIMITERS = "\"')]«»“”\u2018\u2019\u2039\u203a」』\uff09"
# `repair_final_punctuation` changes only a trailing run of these.
FINAL_PUNCTUATION_CHARACTERS = f"{PUNCTUATION_CHARACTERS}{CLOSING_DELIMITERS} "
# An English ordinal, with its digits in group 1: "3rd", "21st".
ORDINAL_NUMBER = regex.compile(r"\b(\d{1,3})(?:st|nd|rd|th)\b")


class FinalPunctuation(NamedTuple):
    """The trailing run of FINAL_PUNCTUATION_CHARACTERS in a text."""

    start: int
    punctuation: str  # Converted to ASCII, from both inside and outside the closing delimiters.
    closing_delimiters: str  # Closing quotation marks and brackets.


def repair_final_punctuation(
    source_text: str, target_text: str, source_language: str, target_language: str
) -> Iterator[TextEdit]:
    """Yield at most one edit, which gives `target_text` the final punctuation of `source_text`.

    The punctuation is converted to that of `target_language`. Closing quotation marks and brackets
    are kept, as is the period of an abbreviation or an ordinal number.
    """
    if _ends_with_same_single_character(source_text, target_text):  # The common case.
        return
    expected = _parse_final_punctuation(source_text, source_language)
    actual = _parse_final_punctuation(target_text, target_language)
    if expected.punctuation == actual.punctuation or not expected.start or not actual.start:
        return
    is_inside_delimiters = (
        bool(expected.closing_delimiters) and source_text[expected.start] in PUNCTUATION_CHARACTERS
    )
    if is_inside_delimiters and actual.punctuation:
        return  # Languages differ in how they punctuate around a quotation.
    if "¿" in target_text or "¡" in target_text:
        return  # The final mark is one of a pair.
    source_length = len(source_text)
    if not actual.punctuation and ends_with_abbreviation(
        source_text, source_length, source_language
    ):
        return  # The source's period may belong only to the abbreviation.

    start = actual.start
    punctuation = expected.punctuation
    if _is_word_period(source_text, target_text, start, target_language):
        start += 1
        if punctuation == ".":
            punctuation = ""
    if ".." not in punctuation:  # An ellipsis is not localized.
        localized_marks = PUNCTUATION_BY_LANGUAGE.get(target_language, {})
        punctuation = punctuation.translate(str.maketrans(localized_marks))
    if is_inside_delimiters:
        yield TextEdit(start, len(target_text), punctuation + actual.closing_delimiters)
    else:
        yield TextEdit(start, len(target_text), actual.closing_delimiters + punctuation)


def _ends_with_same_single_character(source_text: str, target_text: str) -> bool:
    """Return whether both texts end with the same character, directly after a letter or digit."""
    return (
        source_text[-1] == target_text[-1:]
        and source_text[-2:-1].isalnum()
        and target_text[-2:-1].isalnum()
    )


def _parse_final_punctuation(text: str, language: str) -> FinalPunctuation:
    start = len(text.rstrip(FINAL_PUNCTUATION_CHARACTERS))
    suffix = text[start:]
    marks = [character for character in suffix if character in PUNCTUATION_CHARACTERS]
    delimiters = [character for character in suffix if character not in PUNCTUATION_CHARACTERS]
    punctuation = "".join(marks).translate(ASCII_PUNCTUATION_TABLE)
    if language == "el":  # The Greek question mark is a semicolon.
        punctuation = punctuation.replace(";", "?")
    if ends_with_abbreviation(text, start + 1, language) and punctuation[1:] not in ("", ".."):
        punctuation = punctuation[1:]  # The period of "etc.," belongs to the abbreviation.
    return FinalPunctuation(start, punctuation, "".join(delimiters).rstrip())


def _is_word_period(source_text: str, target_text: str, offset: int, target_language: str) -> bool:
    """Return whether `target_text[offset]` is the period of an abbreviation or an ordinal."""
    if not target_text.startswith(".", offset):
        return False
    if ends_with_abbreviation(target_text, offset + 1, target_language):
        return True
    ordinals = ORDINAL_NUMBER.findall(source_text)
    return any(target_text.endswith(f" {digits}", 0, offset) for digits in ordinals)
