"""Truecasing: converts uppercase and title-case text, which is rare in training, to normal case.

The tokenizer serves as the frequency model: the more frequent a form, the fewer pieces it has.
"""

from collections.abc import Iterator
from functools import lru_cache

import regex

from dragoman.bundle.tokenizer import Tokenizer
from dragoman.text.edit_buffer import TextEdit

LETTER = regex.compile(r"\pL")
LOWERCASE_LETTER = regex.compile(r"\p{Ll}")
TWO_UPPERCASE_LETTERS = regex.compile(r"\p{Lu}\p{Lu}")
# A whole word in uppercase, such as "STOP" or "DON'T", but not a letter of "U.S.".
UPPERCASE_WORD = regex.compile(r"(?<![\w.])\p{Lu}++(?:'\p{Lu}++)?(?!\w|\.\w)")
# Consecutive uppercase words: "WARNING: VERY HOT".
UPPERCASE_WORD_RUN = regex.compile(
    rf"{UPPERCASE_WORD.pattern}(?:[ ,:-]++{UPPERCASE_WORD.pattern})*+"
)
# Text whose lowercase words have at most three letters: "The Man Takes a Train to London".
TITLE_CASE_TEXT = regex.compile(r"(?:(?:\p{Lu}\S*+|\p{Ll}{1,3}|[^\pL\s]++)(?: |$))++")
# A capitalized word after a word or a comma, and not before a hyphen: each word but the first of
# "He Takes A Train".
CAPITALIZED_WORD = regex.compile(r"(?<=[\w,] )(?:\p{Lu}\p{Ll}++|A(?= \p{Lu}\p{Ll}))(?![\w-]|\.\w)")
# Capitalized words after the first. A text with fewer may be a name: "The New York Times".
MIN_TITLE_CASE_WORDS = 4
# In an uppercase run, fewer letters of common words than this may be an acronym: "WHO".
MIN_EMPHASIS_LETTERS = 4
# In a text that is all uppercase, a shorter run is converted only if it is a common word.
MIN_UPPERCASE_RUN_CHARACTERS = 3


def truecase_text(text: str, tokenizer: Tokenizer) -> Iterator[TextEdit]:
    """Yield the edits that truecase the sentence `text`.

    A sentence in uppercase or title case is converted as a whole. In any other, a run of uppercase
    words is converted only if it is more likely to be emphasis than an acronym.
    """
    if TITLE_CASE_TEXT.fullmatch(text):
        yield from _truecase_title(text, tokenizer)
    if not TWO_UPPERCASE_LETTERS.search(text):
        return
    is_all_uppercase = not LOWERCASE_LETTER.search(text)
    first_letter = LETTER.search(text)
    for run in UPPERCASE_WORD_RUN.finditer(text):
        for word in _select_words_to_convert(run, is_all_uppercase, tokenizer):
            replacement = _get_most_frequent_form(word[0], tokenizer)
            if first_letter and word.start() == first_letter.start():
                replacement = replacement[0].upper() + replacement[1:]
            yield TextEdit(word.start(), word.end(), replacement)


def _select_words_to_convert(
    run: regex.Match[str], is_all_uppercase: bool, tokenizer: Tokenizer
) -> list[regex.Match[str]]:
    words = list(UPPERCASE_WORD.finditer(run.string, *run.span()))
    common_words = [word[0] for word in words if _is_common_word(word[0], tokenizer)]
    is_mostly_common = 2 * len(common_words) >= len(words)
    is_emphasis = is_mostly_common and sum(map(len, common_words)) >= MIN_EMPHASIS_LETTERS
    if is_emphasis or common_words == ["NOT"]:
        return words
    if not is_all_uppercase:
        return []
    if len(run[0]) >= MIN_UPPERCASE_RUN_CHARACTERS:
        return words
    return [word for word in words if word[0] in common_words]


def _truecase_title(text: str, tokenizer: Tokenizer) -> Iterator[TextEdit]:
    """Lowercase the words of a title, unless most of them are rare, as those of a name are."""
    words = list(CAPITALIZED_WORD.finditer(text, 1))
    ordinary_words = [
        word for word in words if _get_most_frequent_form(word[0].upper(), tokenizer).islower()
    ]
    common_count = sum(_count_pieces(word[0].lower(), tokenizer) == 1 for word in ordinary_words)
    if len(words) >= MIN_TITLE_CASE_WORDS and 2 * common_count > len(words):
        for word in ordinary_words:
            yield TextEdit(word.start(), word.end(), word[0].lower())


def _is_common_word(word: str, tokenizer: Tokenizer) -> bool:
    """Return whether `word` is one piece in lowercase, and one letter or several pieces as is."""
    if _count_pieces(word.lower(), tokenizer) != 1:
        return False
    return len(word) == 1 or _count_pieces(word, tokenizer) > 1


def _get_most_frequent_form(word: str, tokenizer: Tokenizer) -> str:
    """Return the letter case of the uppercase `word` that has the fewest pieces."""
    if word.partition("'")[0] == "I":
        return word.capitalize()
    forms = (word.lower(), word.capitalize(), word)
    return min(forms, key=lambda form: _count_pieces(form, tokenizer))


@lru_cache(maxsize=1 << 14)
def _count_pieces(word: str, tokenizer: Tokenizer) -> int:
    """Count the pieces of `word`, without the end token or any piece that is only a space."""
    tokens = tokenizer.encode(word)[:-1]
    return int((~tokenizer.whitespace_token_mask[tokens]).sum())
