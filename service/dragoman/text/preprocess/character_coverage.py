"""Finds out-of-vocabulary spans: text that a model's tokenizer cannot represent."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache

import regex

from dragoman.bundle.tokenizer import Span, Tokenizer
from dragoman.text.linguistics.unspaced_scripts import UNSPACED_SCRIPTS

# A model has seen enough of these, even if its tokenizer spells them in bytes.
COMMON_CHARACTERS = string.ascii_letters + string.digits + "[]&+%$£€"
NON_LATIN_LETTER = regex.compile(r"(?!\p{Latin})\pL")
# A model supports a script if this fraction of its vocabulary's pieces are in that script.
MIN_SCRIPT_FRACTION = 0.05
ZERO_WIDTH_JOINERS = "\N{ZERO WIDTH NON-JOINER}\N{ZERO WIDTH JOINER}"
BYTE_PIECE_PREFIX = "<0x"  # As in "<0x80>".
MASK_CHARACTERS = "\ufffc\ufffd"
UNSPACED_CHARACTER = regex.compile(f"[{UNSPACED_SCRIPTS}]")
WORD_CHARACTER = regex.compile(r"\w")
# Matched against a string with one class code for each character of the text.
# - Supported: w (letter), d (digit), p (period or comma), o (other).
# - Unsupported: W (word character), U (of an unspaced script), S (symbol).
# It matches a whole word with an unsupported letter ("Łódź" is "WwwW"), a run of unsupported
# characters of an unspaced script, or unsupported symbols with the numbers that touch them ("₹1.5"
# is "Sdpd").
OUT_OF_VOCABULARY_SPAN = regex.compile(
    r"""(?<![wdW]) [wd]*+ W [wdW]*+
    | U++
    | (?: (?<![wdWp]) d++ (?:pd++)*+ )? S++ (?: d++ (?:pd++)*+ (?![wdW]) )?""",
    regex.VERBOSE,
)


class CharacterCoverage:
    """Decides which characters a model supports.

    A character is unsupported if the tokenizer encodes it as the unknown token, or drops it. A
    tokenizer with byte fallback never produces that token. With one, a character that is encoded as
    bytes is supported only if it is a letter or a punctuation mark that a source language may use.

    Attributes:
        round_trip_characters: The supported characters that tokenization leaves unchanged.
    """

    def __init__(self, tokenizer: Tokenizer, pieces: Sequence[str], is_english_only: bool) -> None:
        """Analyze `pieces`, the vocabulary of `tokenizer`.

        `is_english_only` is whether English is the model's only known source language.
        """
        self._tokenizer = tokenizer
        # A few letters of another script are in most vocabularies, and no model has learned them.
        other_script_count = sum(1 for piece in pieces if NON_LATIN_LETTER.search(piece))
        self._is_latin_only = other_script_count < MIN_SCRIPT_FRACTION * len(pieces)
        self._has_byte_fallback = "<0x80>" in pieces
        self._byte_scripts: set[str] = set()
        if self._has_byte_fallback and not (self._is_latin_only and is_english_only):
            self._byte_scripts = _find_scripts(pieces)
        self._piece_characters = frozenset("".join(pieces))
        self._is_supported = lru_cache(maxsize=1 << 15)(self._compute_is_supported)

        self.round_trip_characters = {" "} | {
            piece
            for piece in (*pieces, *COMMON_CHARACTERS)
            if len(piece) == 1
            and not self._is_in_unsupported_script(piece)
            and self._survives_round_trip(piece)
        }
        characters = re.escape("".join(sorted(self.round_trip_characters)))
        # `re` compiles a large character set to a bitmap, which is faster than `regex` here.
        self._candidate_pattern = re.compile(f"[^{characters}{MASK_CHARACTERS}]")

    def find_out_of_vocabulary_spans(self, text: str) -> Iterator[Span]:
        """Yield each word with an unsupported letter, and unsupported symbols with their numbers.

        In an unspaced script, only the unsupported characters themselves are yielded.
        """
        candidates = set(self._candidate_pattern.findall(text))
        unsupported = {character for character in candidates if not self._is_supported(character)}
        if not unsupported:
            return
        code_table = {
            ord(character): _classify_character(character, character not in unsupported)
            for character in set(text)
        }
        codes = list(text.translate(code_table))
        for index in self._find_supported_in_context(text, unsupported):
            codes[index] = _classify_character(text[index], is_supported=True)
        for match in OUT_OF_VOCABULARY_SPAN.finditer("".join(codes)):
            yield match.span()

    def _compute_is_supported(self, character: str) -> bool:
        if self._is_in_unsupported_script(character):
            return False
        tokens = self._tokenizer.encode(character)[:-1]
        if self._tokenizer.unk_id in tokens:
            return False
        decoded = self._tokenizer.decode(tokens)
        if not decoded.strip():  # Removed by normalization. A joiner only shapes its word.
            return character in ZERO_WIDTH_JOINERS and not self._is_latin_only
        category = unicodedata.category(character)
        if category == "No" and decoded != character:  # Normalization would turn 10² into 102.
            return False
        pieces = self._tokenizer.convert_ids_to_pieces(tokens)
        if not any(piece.startswith(BYTE_PIECE_PREFIX) for piece in pieces):
            return True
        if category.startswith("P"):
            return bool(self._byte_scripts) and not character.isascii()
        return category[0] in "LM" and _get_script(character) in self._byte_scripts

    def _find_supported_in_context(self, text: str, unsupported: set[str]) -> Iterator[int]:
        """Yield the offsets of characters that are unknown alone, but part of a longer piece."""
        if self._has_byte_fallback:
            return
        in_pieces = unsupported & self._piece_characters
        candidates = set(filter(self._is_letter_of_supported_script, in_pieces))
        if not candidates:
            return
        tokens = self._tokenizer.encode(text)[:-1]
        for token, span in zip(tokens, self._tokenizer.compute_encoded_spans(text), strict=False):
            if token != self._tokenizer.unk_id:
                yield from (index for index in range(*span) if text[index] in candidates)

    def _is_letter_of_supported_script(self, character: str) -> bool:
        return character.isalpha() and not self._is_in_unsupported_script(character)

    def _is_in_unsupported_script(self, character: str) -> bool:
        return self._is_latin_only and bool(NON_LATIN_LETTER.match(character))

    def _survives_round_trip(self, text: str) -> bool:
        return self._tokenizer.decode(self._tokenizer.encode(text)[:-1]) == text


@lru_cache(maxsize=1 << 15)
def _classify_character(character: str, is_supported: bool) -> str:
    """Return the class code that OUT_OF_VOCABULARY_SPAN uses."""
    if UNSPACED_CHARACTER.match(character):
        return "o" if is_supported else "U"
    if not is_supported:
        return "W" if WORD_CHARACTER.match(character) else "S"
    if character.isdecimal():
        return "d"
    if character in ".,":
        return "p"
    return "w" if WORD_CHARACTER.match(character) else "o"


def _find_scripts(pieces: Sequence[str]) -> set[str]:
    """Return the scripts that have at least MIN_SCRIPT_FRACTION of the alphabetic `pieces`."""
    counts = Counter(_get_script(piece[-1]) for piece in pieces if piece[-1].isalpha())
    min_count = MIN_SCRIPT_FRACTION * counts.total()
    return {script for script, count in counts.items() if count >= min_count}


def _get_script(character: str) -> str:
    """Return the first word of the character's Unicode name, such as LATIN or CJK."""
    return unicodedata.name(character, "").partition(" ")[0]
