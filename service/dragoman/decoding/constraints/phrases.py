"""Whole-word matching of required and banned phrases in text that is generated token by token."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

import numpy as np

from dragoman.arrays import Int64Array
from dragoman.bundle.tokenizer import Tokenizer

# Patterns for `Tokenizer.find_matching_tokens`, which delimits each token's text with NULs.
TOKEN_START_PATTERN = r"\x00"
WORD_BOUNDARY_PATTERN = r"[^\w\x00]"  # A non-word character within a token.
WORD_BOUNDARY_OR_TOKEN_END_PATTERN = r"\W"
ANY_CHARACTER_PATTERN = r"(?s:.)"

WORD_CHARACTER_PATTERN = re.compile(r"\w")


class PhraseMatcher:
    """Matches one phrase as whole words, case-sensitively.

    Attributes:
        text: The phrase, with its whitespace normalized.
        tokens: Its canonical tokenization, without EOS.
    """

    def __init__(self, text: str, tokenizer: Tokenizer) -> None:
        self.text = " ".join(text.split())
        self.tokens = tokenizer.encode(self.text)[:-1]
        self.starts_with_word_character = _is_word_character(self.text[0])
        self.ends_with_word_character = _is_word_character(self.text[-1])
        # A phrase that starts or ends with punctuation needs no word boundary on that side.
        left_boundary = r"(?<!\w)" if self.starts_with_word_character else ""
        right_boundary = r"(?!\w)" if self.ends_with_word_character else ""
        self._pattern = re.compile(left_boundary + re.escape(self.text) + right_boundary)

    def occurs_in(self, text: str) -> bool:
        return self.text in text and self._pattern.search(text) is not None

    def count_partial_match_tokens(self, tokens: list[int]) -> int:
        """Return the length of the longest proper prefix of `self.tokens` that ends `tokens`."""
        for length in range(len(self.tokens) - 1, 0, -1):
            if tokens[-length:] == self.tokens[:length]:
                return length
        return 0


class BannedPhraseIndex:
    """Finds the tokens that would complete a banned phrase, in any tokenization of it.

    A phrase is complete only with the following token, which shows that its last word has ended.
    By then, a search that keeps no alternative hypotheses could only append letters to the word.
    Such a search sets `is_strict`, which treats the end of any token as the end of a word.
    """

    def __init__(
        self, phrases: Sequence[PhraseMatcher], tokenizer: Tokenizer, is_strict: bool
    ) -> None:
        self._word_end_pattern = (
            WORD_BOUNDARY_OR_TOKEN_END_PATTERN if is_strict else WORD_BOUNDARY_PATTERN
        )
        self._find_tokens = cache(tokenizer.find_matching_tokens)
        self._eos_id = tokenizer.vocabulary.end
        self._phrases_by_prefix: dict[str, list[PhraseMatcher]] = defaultdict(list)
        for phrase in phrases:
            for length in range(1, len(phrase.text) + 1):
                self._phrases_by_prefix[phrase.text[:length]].append(phrase)
        self._max_phrase_length = max((len(phrase.text) for phrase in phrases), default=0)

        # The tokens that contain a whole phrase, whatever text precedes them.
        self._always_banned_tokens = self._find_all_tokens(
            (WORD_BOUNDARY_PATTERN if phrase.starts_with_word_character else ANY_CHARACTER_PATTERN)
            + self._build_remainder_pattern(phrase, matched_length=0)
            for phrase in phrases
        )
        # The tokens that start with a whole phrase. They are allowed if they continue a word.
        self._tokens_banned_after_boundary = self._find_all_tokens(
            TOKEN_START_PATTERN + self._build_remainder_pattern(phrase, matched_length=0)
            for phrase in phrases
        )

    def find_completing_tokens(self, text: str) -> Iterator[Int64Array]:
        """Yield arrays of the tokens that would complete a phrase if appended to `text`."""
        yield self._always_banned_tokens
        if not _is_word_character(text[-1:]):
            yield self._tokens_banned_after_boundary
        for length in range(1, min(len(text), self._max_phrase_length) + 1):
            for phrase in self._phrases_by_prefix.get(text[-length:], ()):
                previous_character = text[-length - 1 : -length]
                if phrase.starts_with_word_character and _is_word_character(previous_character):
                    continue
                remainder_pattern = self._build_remainder_pattern(phrase, length)
                yield self._find_tokens(TOKEN_START_PATTERN + remainder_pattern)
                if length == len(phrase.text):
                    yield np.array([self._eos_id])

    def _find_all_tokens(self, patterns: Iterable[str]) -> Int64Array:
        return np.concatenate([np.empty(0, np.int64), *map(self._find_tokens, patterns)])

    def _build_remainder_pattern(self, phrase: PhraseMatcher, matched_length: int) -> str:
        """Return a lookahead for what follows the first `matched_length` characters of `phrase`."""
        word_end_pattern = self._word_end_pattern if phrase.ends_with_word_character else ""
        return f"(?={re.escape(phrase.text[matched_length:])}{word_end_pattern})"


def _is_word_character(character: str) -> bool:
    return WORD_CHARACTER_PATTERN.match(character) is not None
