"""Adapts the separator between two segments to the target language's use of spaces."""

import regex

from dragoman.bundle.tokenizer import Span
from dragoman.text.edit_buffer import TextEdit
from dragoman.text.linguistics.unspaced_scripts import (
    FULL_WIDTH_LANGUAGES,
    SELF_DELIMITING_CHARACTER,
)
from dragoman.text.preprocess.normalized_block import NormalizedBlock

SPACED_SEPARATORS = {"\uff0c": ", ", "、": ", ", "\uff1b": "; "}
FULL_WIDTH_SEPARATORS = {", ": "\uff0c", "; ": "\uff1b", ": ": "\uff1a"}
# The opening brackets and quotes, such as "「" or "“", at the end of the range. Matches in reverse.
OPENING_PUNCTUATION = regex.compile(r"(?r)[\p{Ps}\p{Pi}]*+")
# The gap between two sentences: closing punctuation, one space, and opening punctuation. In
# `He came." (She left`, it is `" (`.
SPACE_AFTER_SENTENCE = regex.compile(
    r"""(?<=[.!?…]["')\p{Pf}]{0,2})["')\p{Pf}]*+(?P<space> )["'(\p{Pi}]*+"""
)
# The length of the lookbehind in SPACE_AFTER_SENTENCE.
MAX_LOOKBEHIND_CHARACTERS = 3


def adapt_separator(
    block: NormalizedBlock, previous_span: Span, next_span: Span, target_language: str
) -> TextEdit | None:
    """Return the edit of `block.source_text` that the gap between two segments needs, if any.

    `previous_span` and `next_span` are the segments' spans in `block.normalized_text`.
    """
    gap = (previous_span[1], next_span[0])
    if target_language in FULL_WIDTH_LANGUAGES:
        return _remove_space(block, gap)
    return _add_space(block, gap, next_span)


def _add_space(block: NormalizedBlock, gap: Span, next_span: Span) -> TextEdit | None:
    """Separate segments of an unspaced script. The space precedes opening quotes and tags."""
    start, end = gap
    separator = block.masked_text[start:end]
    if separator in SPACED_SEPARATORS:
        return _replace_text(block, gap, SPACED_SEPARATORS[separator])
    if " " in separator:
        return None
    if not SELF_DELIMITING_CHARACTER.search(block.masked_text, start - 1, end + 1):
        return None
    opening = OPENING_PUNCTUATION.match(block.masked_text, start, end)
    source_span = block.map_to_source((opening.start() if opening else end, next_span[1]))
    offset = block.extend_over_adjacent_tags(source_span)[0]
    return TextEdit(offset, offset, " ")


def _remove_space(block: NormalizedBlock, gap: Span) -> TextEdit | None:
    start, end = gap
    separator = block.masked_text[start:end]
    if separator in FULL_WIDTH_SEPARATORS:
        return _replace_text(block, gap, FULL_WIDTH_SEPARATORS[separator])
    context = block.masked_text[max(0, start - MAX_LOOKBEHIND_CHARACTERS) : end]
    match = SPACE_AFTER_SENTENCE.fullmatch(context, len(context) - len(separator))
    if not match:
        return None
    offset = end - len(context) + match.start("space")
    return _replace_text(block, (offset, offset + 1), "")


def _replace_text(block: NormalizedBlock, span: Span, replacement: str) -> TextEdit | None:
    """Return the source edit for the normalized `span`, or None if it has markup or a newline."""
    source_span = block.map_to_source(span)
    return None if block.get_markup_tokens(source_span) else TextEdit(*source_span, replacement)
