"""A word-translation table, with which the adequacy check compares a source and its translation.

Words are reduced to stems. A stem is *covered* if the other text contains the stem itself or one
of its translations. The search is by substring, so it also finds the parts of a compound.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator, NonNegativeInt, PositiveFloat

from dragoman.bundle.manifest import StrictSchema

STEM_LENGTH = 6
MIN_SUBSTRING_LENGTH = 4  # A shorter stem must match a whole word.
# The key of the entry that applies to every stem without one, such as a name.
UNKNOWN_STEM = ""
_UNSPACED_LETTERS = "\u3040-\u30ff\u3400-\u9fff"  # Each Han or kana character is one word.
WORD_PATTERN = re.compile(rf"[^\W\d_{_UNSPACED_LETTERS}]+|[{_UNSPACED_LETTERS}]")
FIELD_SEPARATOR = "|"


class LexiconEntry(NamedTuple):
    """One stem's translations, and the evidence that its coverage provides.

    Evidence is a log-likelihood ratio: that the other text is a translation and not unrelated.
    """

    hit_evidence: float  # Positive. Applies if the stem is covered.
    miss_evidence: float  # Negative. Applies if it is not.
    search_keys: Sequence[str]  # Of its translations.

    def serialize(self) -> str:
        """Return the entry as it is stored in lexicon.json."""
        fields = [str(self.hit_evidence), str(self.miss_evidence), *self.search_keys]
        return FIELD_SEPARATOR.join(fields)


class LexiconTable:
    """One direction of a lexicon. Its rows are parsed on first use, which keeps loading short."""

    def __init__(self, rows: Mapping[str, str]) -> None:
        """`rows` maps each stem to its serialized LexiconEntry."""
        self._rows = rows
        self._entries: dict[str, LexiconEntry] = {}
        self._unknown_entry = self._parse_entry(UNKNOWN_STEM)

    def compute_evidence(self, words: Sequence[str], search_text: str) -> list[float]:
        """Return, for each of `words`, the evidence that `search_text` translates it."""
        get_entry = self._entries.get
        evidence = []
        for word in words:
            stem = word[:STEM_LENGTH]
            hit_evidence, miss_evidence, search_keys = get_entry(stem) or self._find_entry(stem)
            for key in search_keys:
                if key in search_text:
                    evidence.append(hit_evidence)
                    break
            else:
                is_copied = build_search_key(stem) in search_text
                evidence.append(hit_evidence if is_copied else miss_evidence)
        return evidence

    def _find_entry(self, stem: str) -> LexiconEntry:
        if stem not in self._rows:
            return self._unknown_entry
        entry = self._parse_entry(stem)
        self._entries[stem] = entry
        return entry

    def _parse_entry(self, stem: str) -> LexiconEntry:
        hit_evidence, miss_evidence, *search_keys = self._rows[stem].split(FIELD_SEPARATOR)
        return LexiconEntry(float(hit_evidence), float(miss_evidence), search_keys)


def _check_rows(rows: dict[str, str]) -> dict[str, str]:
    if UNKNOWN_STEM not in rows:
        raise ValueError("must have an entry for unknown stems, under the empty key")
    return rows


type LexiconRows = Annotated[dict[str, str], AfterValidator(_check_rows)]


class Lexicon(StrictSchema):
    """The contents of lexicon.json. The field names are stored, so do not rename them."""

    format_version: Literal[1] = 1
    pair_count: NonNegativeInt  # Of the corpus that it was estimated from.
    length_ratio: PositiveFloat  # Target characters per source character in that corpus.
    source: LexiconRows  # By source stem.
    target: LexiconRows  # By target stem.

    @cached_property
    def source_table(self) -> LexiconTable:
        return LexiconTable(self.source)

    @cached_property
    def target_table(self) -> LexiconTable:
        return LexiconTable(self.target)


def split_words(text: str) -> list[str]:
    """Return the words of `text` in lower case, without digits and punctuation."""
    return WORD_PATTERN.findall(text.lower())


def build_search_text(words: Sequence[str]) -> str:
    """Join `words` with a space on both sides of each, so that a key can match a whole word."""
    return f" {' '.join(words)} "


def build_search_key(stem: str) -> str:
    """Return the substring by which `stem` is found in a search text."""
    return stem if len(stem) >= MIN_SUBSTRING_LENGTH else f" {stem} "
