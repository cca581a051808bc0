"""Sentence splitting and clause splitting.

Both work on a block's masked text, in which each character of a protected span is MASK_CHARACTER,
or DECORATIVE_MASK_CHARACTER if the span is an emoji, a lone symbol or a footnote. The sentencex
library proposes sentence ends, and the rules here add to those and filter them.
"""

import heapq
from collections.abc import Iterable, Iterator

import regex
import sentencex

from dragoman.bundle.tokenizer import Span
from dragoman.text.linguistics.abbreviations import (
    ends_with_abbreviation,
    is_sentence_internal_period,
)
from dragoman.text.linguistics.word_lists import SENTENCE_STARTERS

MASK_CHARACTER = "\ufffc"
DECORATIVE_MASK_CHARACTER = "\ufffd"
# sentencex gets this much text at a time, because it takes quadratic time on some inputs.
SPLITTER_WINDOW_CHARACTERS = 4000
# The maximum distance from the middle of a span to the point at which it is split.
MAX_SPLIT_DISTANCE_CHARACTERS = 400
QUOTES_AND_BRACKETS = "\"'`«»\u2018\u2019\u201a“”„\u2039\u203a()[]{}<>"
# These may follow a sentence's terminator.
CLOSING_CHARACTERS = f"{QUOTES_AND_BRACKETS}*†{DECORATIVE_MASK_CHARACTER}"
# Hides quotation marks from sentencex, which would leave a whole quotation as one sentence. Models
# drop parts of such an input.
SPLITTER_INPUT_TABLE = str.maketrans({MASK_CHARACTER: "X"} | dict.fromkeys(CLOSING_CHARACTERS, " "))
# A terminator that is not the last character. Text without one skips sentencex.
MULTIPLE_SENTENCE_PREFILTER = regex.compile(r"[\p{Sentence_Terminal}…].", regex.DOTALL)
FULL_WIDTH_TERMINATORS = "。\uff01\uff1f"
# Matched right after a terminator: the closing punctuation and the space that still belong to the
# sentence, such as the `") ` of `(He said "Go.") Then`. Without a match, the sentence does not end.
# - After a full-width terminator no space is needed, so an opening quote starts the next sentence.
#   The Japanese quotative particle after a closing bracket continues the sentence: 「はい。」と.
# - After any other, a space is needed, unless a capitalized word or a caseless script follows.
SENTENCE_END_SUFFIX = regex.compile(
    rf"""(?<=[{FULL_WIDTH_TERMINATORS}]) (?![{FULL_WIDTH_TERMINATORS}])
        [\p{{Pe}}\p{{Pf}}{DECORATIVE_MASK_CHARACTER}]*+ (?! (?<=\p{{Pe}}) (?:と|って) | $ ) \s?
    | (?<![{FULL_WIDTH_TERMINATORS}]) [{regex.escape(CLOSING_CHARACTERS)}]*+
        (?: \s | (?<=[^\0-\x7f]) (?=\p{{Lo}}) | (?<=\p{{Lo}}[!?]) (?=\p{{Lo}})
        | (?=\p{{Lu}}\p{{Ll}}) )""",
    regex.VERBOSE,
)
FULL_WIDTH_SENTENCE_END = regex.compile(rf"[{FULL_WIDTH_TERMINATORS}]++")
# An abbreviation before a capitalized sentence starter: the "usw." of "Birnen usw. Dann ging er."
GERMAN_MISSED_SENTENCE_END = regex.compile(
    rf"""\b (?: usw | etc | Chr ) \.
    (?= \ (?: {"|".join(sorted(map(str.title, SENTENCE_STARTERS["de"])))} ) \b )""",
    regex.VERBOSE,
)
_HEADLINE_FOLLOWERS = (
    "The|It|He|She|They|We|This|These|There|That|But|In|On|At|As|For|If|When|After|An"
)
# The sentence ends that sentencex misses:
# - a terminator with no space after it: "Good morning.Have fun."
# - a terminator after a word that it takes for an abbreviation: "Tom told me. Anna left."
# - the space after a headline that has no terminator: "Storm hits town The roof is gone.", but not
#   the space before a title, as in "We read On the Road".
MISSED_SENTENCE_END = regex.compile(
    rf"""[.!?] (?: (?<=\p{{Ll}}{{3}}.) (?=\p{{Lu}}\p{{Ll}})
    | (?<= (?: \w'\p{{Ll}}{{1,2}} | \ (?: me|no|may|ore|ark|fed|art|ill|miss ) ) . )
      (?= \ ["“]?\p{{Lu}} ) )
    | \ (?=[A-Z]) (?= (?:{_HEADLINE_FOLLOWERS}) \ (?! \p{{Ll}}{{1,3}} \ \p{{Lu}} ) \p{{Ll}} )
      (?<=\w.)""",
    regex.VERBOSE,
)
# Matched after a candidate end, to reject it: a lowercase word after a quote, a bracket or an
# ellipsis (`"Why?" he asked`, "Wait... what"), or a comma, a semicolon or a vertical bar.
SENTENCE_CONTINUATION = regex.compile(
    rf"(?<=[{regex.escape(QUOTES_AND_BRACKETS)}…]\s|\.\.\s)[\s\p{{Pd}}]*+\p{{Ll}}|\s*[,;|]"
)

# A symbol, a dash, a control or combining character, or a bullet, but not MASK_CHARACTER.
_DECORATION_CHARACTER = r"[\p{So}\p{Sm}\p{Sk}\p{Pd}\p{C}\p{M}*#_•·/\\--\ufffc]"
# Whitespace, decorative masks, and symbols that a space separates from the sentence: the "=== " and
# the " ===" of "=== End ===". The trailing pattern matches in reverse.
LEADING_DECORATION = regex.compile(rf"(?V1)(?:[\s\ufffd]++|{_DECORATION_CHARACTER}++\s)*+")
TRAILING_DECORATION = regex.compile(rf"(?V1r)(?:[\s\ufffd]++|\s{_DECORATION_CHARACTER}++)*+")
CLOSING_DELIMITERS_BY_OPENING = {
    '"': '"',
    "“": "”“",
    "„": "“”",
    "«": "»",
    "(": ")",
    "[": "]",
    "「": "」",
}
OPENING_DELIMITERS_BY_CLOSING = {'"': '"', "”": "“„", "»": "«", ")": "(", "]": "[", "」": "「"}

_CONJUNCTIONS = (
    "and|but|or|so|because|which|while|although|when|whereas|where|if|that|who|after|before|until"
)
# The space after a terminator, as in "rains. we", or the position after a full-width terminator.
TERMINATOR_BOUNDARY = regex.compile(r"(?<=[.!?]\p{Pf}?)\s|(?<=[。\uff01\uff1f])")
# In order of preference. The matched text belongs to neither clause.
CLAUSE_BOUNDARIES = [
    TERMINATOR_BOUNDARY,
    regex.compile(r"[;:]\s|\s\p{Pd}++\s|[—\uff1b]"),  # A semicolon, a colon or a dash.
    regex.compile(rf",\s(?=(?:{_CONJUNCTIONS})\s)"),  # A comma before a conjunction.
    regex.compile(r",\s|[\uff0c、]"),  # Any comma.
    regex.compile(rf"\s(?=(?:{_CONJUNCTIONS})\s)"),  # The space before a conjunction.
]
FALLBACK_BOUNDARIES = [
    regex.compile(r"\s"),
    regex.compile(r"\b"),
    regex.compile(r"(?<!\ufffc)|(?!\ufffc)"),  # Any position that is not inside a protected span.
]


def split_sentences(
    masked_text: str, pattern_masked_text: str, language: str, known_ends: Iterable[int] = ()
) -> Iterator[Span]:
    """Yield the spans of the sentences, which partition `masked_text`.

    Args:
        masked_text: The block, with every protected span masked.
        pattern_masked_text: The same with glossary terms visible, as one such as "Acme Inc." may
            end a sentence.
        language: The language code of the text.
        known_ends: Offsets of further candidate sentence ends.
    """
    start = 0
    extra_ends = sorted([*_find_missed_ends(masked_text, language), *known_ends])
    if extra_ends or MULTIPLE_SENTENCE_PREFILTER.search(pattern_masked_text):
        splitter_input = pattern_masked_text.translate(SPLITTER_INPUT_TABLE)
        for end in heapq.merge(_find_splitter_ends(splitter_input, language), extra_ends):
            suffix = SENTENCE_END_SUFFIX.match(masked_text, end)
            if (
                not suffix
                or suffix.end() <= start
                or SENTENCE_CONTINUATION.match(masked_text, suffix.end())
                or is_sentence_internal_period(pattern_masked_text, start, end, language)
            ):
                continue
            yield start, suffix.end()
            start = suffix.end()
    yield start, len(masked_text)


def trim_span(masked_text: str, span: Span) -> Span:
    """Remove whitespace, decoration, and unpaired quotes and brackets from the edges of `span`."""
    start, end = span
    if leading := LEADING_DECORATION.match(masked_text, start, end):
        start = leading.end()
    if trailing := TRAILING_DECORATION.match(masked_text, start, end):
        end = trailing.start()
    if start < end:
        closing_delimiters = CLOSING_DELIMITERS_BY_OPENING.get(masked_text[start])
        if closing_delimiters and _has_none_of(closing_delimiters, masked_text[start + 1 : end]):
            start += 1
    if start < end:
        opening_delimiters = OPENING_DELIMITERS_BY_CLOSING.get(masked_text[end - 1])
        if opening_delimiters and _has_none_of(opening_delimiters, masked_text[start : end - 1]):
            end -= 1
    # A removed delimiter may have had a space inside it, as French quotation marks do.
    if masked_text.startswith(" ", start, end):
        start += 1
    if masked_text.endswith(" ", start, end):
        end -= 1
    return start, end


def bisect_span(masked_text: str, span: Span, language: str = "en") -> tuple[Span, Span]:
    """Split `span` in two near its middle: between clauses if possible, or else between words."""
    boundaries = CLAUSE_BOUNDARIES + FALLBACK_BOUNDARIES
    if halves := _split_near_middle(masked_text, span, language, boundaries):
        return halves
    # The middle is deep inside a protected span, which is left out of both halves.
    start, end = span
    middle = (start + end) // 2
    left_end = start + len(masked_text[start:middle].rstrip(MASK_CHARACTER))
    right_start = end - len(masked_text[middle:end].lstrip(MASK_CHARACTER))
    return (start, left_end), (right_start, end)


def split_at_clause_boundary(
    masked_text: str, span: Span, language: str
) -> tuple[Span, Span] | None:
    """Split `span` near its middle, at punctuation or before a conjunction, or return None."""
    return _split_near_middle(masked_text, span, language, CLAUSE_BOUNDARIES)


def _split_near_middle(
    masked_text: str, span: Span, language: str, boundaries: list[regex.Pattern[str]]
) -> tuple[Span, Span] | None:
    """Split at the most central match of the first of `boundaries` that matches near the middle."""
    start, end = span
    middle = (start + end) // 2
    max_distance = min((end - start) // 3, MAX_SPLIT_DISTANCE_CHARACTERS)
    window_start = max(start + 1, middle - max_distance)
    window_end = min(end, middle + max_distance + 1)
    for boundary in boundaries:
        # One more character is visible, so that the end of the window is not a word boundary.
        matches = boundary.finditer(masked_text, window_start, min(end, window_end + 1))
        gaps = [match.span() for match in matches if match.end() < window_end]
        if boundary is TERMINATOR_BOUNDARY:
            gaps = [
                gap for gap in gaps if not _is_internal_period(masked_text, start, gap[0], language)
            ]
        if gaps:
            left_end, right_start = min(gaps, key=lambda gap: abs(gap[0] - middle))
            return (start, left_end), (right_start, end)
    return None


def _is_internal_period(masked_text: str, start: int, end: int, language: str) -> bool:
    if ends_with_abbreviation(masked_text, end, language):
        return True
    return is_sentence_internal_period(masked_text, start, end, language)


def _find_missed_ends(masked_text: str, language: str) -> list[int]:
    """Return the candidate sentence ends that sentencex would miss, unsorted."""
    ends = [
        match.start() if match[0] == " " else match.end()
        for match in MISSED_SENTENCE_END.finditer(masked_text)
    ]
    if not masked_text.isascii():
        ends += [match.end() for match in FULL_WIDTH_SENTENCE_END.finditer(masked_text)]
    if language == "de":
        ends += [match.end() for match in GERMAN_MISSED_SENTENCE_END.finditer(masked_text)]
    return ends


def _find_splitter_ends(text: str, language: str) -> Iterator[int]:
    """Yield the end, before any whitespace, of each sentence that sentencex finds but the last."""
    cursor = 0
    while True:
        window_start = cursor
        window_end = window_start + SPLITTER_WINDOW_CHARACTERS
        sentences = sentencex.segment(language, text[window_start:window_end])
        for sentence in sentences[:-1]:  # The last may continue past the window.
            sentence_start = text.index(sentence, cursor)
            cursor = sentence_start + len(sentence)
            yield sentence_start + len(sentence.rstrip())
        if window_end >= len(text):
            return
        cursor = max(cursor, window_start + SPLITTER_WINDOW_CHARACTERS // 2)


def _has_none_of(characters: str, text: str) -> bool:
    return not any(character in text for character in characters)
