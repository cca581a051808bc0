"""Character normalization and the choice of placeholders, which both depend on the tokenizer."""

import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain, count, islice

import regex

from dragoman.bundle.loader import Bundle
from dragoman.bundle.manifest import UNDETERMINED_PAIR
from dragoman.text.edit_buffer import TextEdit
from dragoman.text.preprocess.character_coverage import CharacterCoverage

INVISIBLE_CHARACTERS = (
    "\N{SOFT HYPHEN}\N{ZERO WIDTH SPACE}\N{WORD JOINER}\N{ZERO WIDTH NO-BREAK SPACE}"
)
# Replacements for typographic punctuation, used only if the tokenizer lacks the character.
ASCII_FALLBACKS = {
    **dict.fromkeys("\u2018\u2019\u201a\u2032\u02bc\u00b4", "'"),
    **dict.fromkeys("“”„«»\u2033", '"'),
    **dict.fromkeys("\u2010\u2011\u2012\u2013", "-"),
    "—": " - ",
    "…": "...",
}
# Skips runs of ASCII words with single spaces, and matches one of:
# - space: any whitespace but a single plain space, or invisible characters, such as a soft hyphen
# - apostrophe: a typographic apostrophe or an acute accent between two letters
# - ligature: a ligature, such as U+FB01 for "fi", or a full-width letter or digit
# - accented: a letter with combining marks, such as "e" and U+0301
# - a key of ASCII_FALLBACKS, such as "…"
UNNORMALIZED_TEXT = regex.compile(
    rf"""[!-~]++ (?: [ ][!-~]++ )*+ (?!\pM) (*SKIP) (*FAIL)
    | (?P<space> (?! [ ](?![\s{INVISIBLE_CHARACTERS}]) ) [\s\x1c-\x1f{INVISIBLE_CHARACTERS}]++ )
    | (?P<apostrophe> (?<=\pL) [\u2019\u02bc\u00b4] (?=\pL) )
    | (?P<ligature> [\ufb00-\ufb06\u0132\u0133\uff10-\uff19\uff21-\uff3a\uff41-\uff5a] )
    | (?P<accented> \pL\pM{{1,4}} ) | [{"".join(ASCII_FALLBACKS)}]""",
    regex.VERBOSE,
)
PLACEHOLDER_PIECE = regex.compile(r"<x\d>")


class SourceNormalizer:
    """Adapts source text to one model's vocabulary. `get_source_normalizer` caches instances.

    Attributes:
        tokenizer: The model's source tokenizer.
        character_coverage: Finds the spans that the tokenizer cannot represent.
        placeholder_pieces: The pieces such as "<x0>" that the model was trained to copy, if any.
    """

    def __init__(self, bundle: Bundle) -> None:
        self.tokenizer = bundle.source_tokenizer
        pieces = self.tokenizer.convert_ids_to_pieces(range(self.tokenizer.vocabulary.size))
        source_languages = {pair.source.partition("_")[0] for pair in bundle.manifest.languages}
        is_english_only = source_languages <= {"en", UNDETERMINED_PAIR.source}
        self.character_coverage = CharacterCoverage(self.tokenizer, pieces, is_english_only)
        self.placeholder_pieces = [piece for piece in pieces if PLACEHOLDER_PIECE.fullmatch(piece)]

    def normalize_characters(self, text: str) -> Iterator[TextEdit]:
        """Yield edits that unify spaces and apostrophes, compose accents and expand ligatures."""
        if text.isascii() and text.isprintable() and "  " not in text:
            return
        for match in UNNORMALIZED_TEXT.finditer(text):
            replacement = self._normalize_match(match)
            if replacement != match[0]:
                yield TextEdit(*match.span(), replacement)

    def select_placeholders(self, placeholder_count: int, text: str) -> list[str]:
        """Return `placeholder_count` distinct placeholders.

        The model's own pieces come first, and then the words X1, X2, ... that `text` does not
        contain. Every model that was tested copies such words.
        """
        words = (f"X{number}" for number in count(1))
        unused_words = (word for word in words if word not in text)
        return list(islice(chain(self.placeholder_pieces, unused_words), placeholder_count))

    def _normalize_match(self, match: regex.Match[str]) -> str:
        text = match[0]
        match match.lastgroup:
            case "space":
                return " " if text.strip(INVISIBLE_CHARACTERS) else ""
            case "apostrophe":
                return "'"
            case "ligature" | "accented":
                return unicodedata.normalize("NFKC", text)
        if text in self.character_coverage.round_trip_characters:
            return text
        has_adjacent_space = " " in match.string[max(0, match.start() - 1) : match.end() + 1]
        return ASCII_FALLBACKS[text].strip() if has_adjacent_space else ASCII_FALLBACKS[text]


@lru_cache(maxsize=64)
def get_source_normalizer(bundle: Bundle) -> SourceNormalizer:
    """Return the shared normalizer of `bundle`. Creating one scans the whole vocabulary."""
    return SourceNormalizer(bundle)
