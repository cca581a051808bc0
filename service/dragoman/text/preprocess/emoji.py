"""Distinguishes a decorative emoji from one that stands for a word.

A model that gets a placeholder beside a noun tends to drop the noun, so a decorative emoji is
removed from the model input and anchored to a neighboring word.
"""

from collections.abc import Iterator
from typing import NamedTuple

import regex

from dragoman.bundle.tokenizer import Span
from dragoman.text.linguistics.word_lists import (
    ENGLISH_FUNCTION_WORDS,
    ENGLISH_SUBJECT_PRONOUNS,
    ENGLISH_TRANSITIVE_VERBS,
    SENTENCE_STARTERS,
)
from dragoman.text.markup.tokens import MarkupToken, MarkupType
from dragoman.text.patterns.protected_spans import EMOJI
from dragoman.text.preprocess.normalized_block import NormalizedBlock, ProtectedSpan
from dragoman.text.preprocess.segmentation import DECORATIVE_MASK_CHARACTER

CONTEXT_LENGTH = 48  # Characters examined before an emoji.
MAX_FUNCTION_WORD_LENGTH = 3  # For a language without a word list.
# Legal signs, arrows and operators are pictographs too, but are part of the sentence.
_OPERATORS = r"[©®™\u2139\u2194-\u21aa\u25b6\u25c0\u2716\u2795-\u2797\u27a1\u2b05-\u2b07\ufffd]"
# Emoji other than those, with optional single spaces: "🎉 🎂".
EMOJI_RUN = regex.compile(rf"(?: (?!{_OPERATORS}) (?:{EMOJI}) \ ? )++", regex.VERBOSE)
# A heart emoji or "<3", which may be a verb: "Dogs <3 walks".
HEART = regex.compile(r"[\u2665\u2764\U0001f493-\U0001f49f]|<3")
# The last word of the range, and one optional punctuation mark: "dog's, ". Matches in reverse.
PREVIOUS_WORD = regex.compile(r"(?r)(?P<word>\w++(?:'\pL++)?)(?P<punctuation>[,;:)\"”]?) ?\Z")
# A word after an optional space: " it's".
NEXT_WORD = regex.compile(r" ?(?P<word>\w++(?:'\pL++)?)")


class DecorativeEmoji(NamedTuple):
    """An emoji that is removed from the model input. Both spans are relative to the segment."""

    span: Span  # The emoji, with the space between it and its anchor.
    anchor_span: Span  # The word that it stays beside.

    @property
    def follows_anchor(self) -> bool:
        return self.anchor_span[0] < self.span[0]


def extract_decorative_emoji(
    protected_spans: list[ProtectedSpan], block: NormalizedBlock, segment_span: Span
) -> tuple[list[ProtectedSpan], list[tuple[DecorativeEmoji, MarkupToken]]]:
    """Separate the decorative emoji from the other `protected_spans` of a segment.

    Returns:
        The spans that still need a placeholder, and each decorative emoji with a zero-width markup
        token, by which postprocessing restores it as it does a tag.
    """
    offset, segment_end = segment_span
    # Other protected spans stay masked, so that none is chosen as an anchor.
    masked_text = block.masked_text[offset:segment_end]
    if DECORATIVE_MASK_CHARACTER not in masked_text:
        return protected_spans, []
    remaining_spans: list[ProtectedSpan] = []
    emoji_with_tokens: list[tuple[DecorativeEmoji, MarkupToken]] = []
    for span in protected_spans:
        emoji = None
        if not span.target_text:
            start = span.start - offset
            end = span.end - offset
            span_text = block.normalized_text[span.start : span.end]
            text = masked_text[:start] + span_text + masked_text[end:]
            emoji = _find_decorative_emoji(text, (start, end), block.language)
        token = _create_markup_token(emoji, block, offset) if emoji else None
        if emoji and token:
            emoji_with_tokens.append((emoji, token))
        else:
            remaining_spans.append(span)
    return remaining_spans, emoji_with_tokens


def find_emoji_sentence_ends(
    text: str, protected_spans: list[Span], language: str
) -> Iterator[int]:
    """Yield the start of each emoji in `protected_spans` that acts as a period.

    It follows a lowercase word and precedes a sentence starter: "We won 🎉 The cup is here".
    """
    sentence_starters = SENTENCE_STARTERS.get(language, ())
    for start, end in protected_spans:
        following = NEXT_WORD.match(text, end)
        if not following or not following["word"][0].isupper():
            continue
        next_word = following["word"].partition("'")[0]
        precedes_starter = next_word != "I" and next_word.lower() in sentence_starters
        previous = PREVIOUS_WORD.match(text, max(0, start - CONTEXT_LENGTH), start)
        follows_lowercase = previous is not None and previous["word"].islower()
        if precedes_starter and follows_lowercase and EMOJI_RUN.fullmatch(text, start, end):
            yield start


def _create_markup_token(
    emoji: DecorativeEmoji, block: NormalizedBlock, offset: int
) -> MarkupToken | None:
    """Return a token that covers `emoji` and its own tags, or None if those are unbalanced."""
    token_type = MarkupType.TRAILING_ZERO_WIDTH if emoji.follows_anchor else MarkupType.ZERO_WIDTH
    start, end = block.map_to_source((offset + emoji.span[0], offset + emoji.span[1]))
    outer_start, outer_end = block.extend_over_adjacent_tags((start, end))
    candidates = [(start, end)]
    candidates += [(start, tag.end) for tag in block.get_markup_tokens((end, outer_end))]
    candidates += [(tag.start, end) for tag in block.get_markup_tokens((outer_start, start))]
    for span in candidates:
        tags = block.get_markup_tokens(span)
        opened = [tag.start for tag in tags if tag.type is MarkupType.OPEN]
        closed = [tag.opening_tag_start for tag in reversed(tags) if tag.type is MarkupType.CLOSE]
        if opened == closed:
            return MarkupToken(*span, token_type)
    return None


def _find_decorative_emoji(text: str, span: Span, language: str) -> DecorativeEmoji | None:
    """Return the emoji at `span` of the sentence `text`, or None if `span` acts as a word."""
    start, end = span
    if not EMOJI_RUN.fullmatch(text, start, end):
        return None
    previous = PREVIOUS_WORD.match(text, max(0, start - CONTEXT_LENGTH), start)
    following = NEXT_WORD.match(text, end)
    if not previous or previous["word"].isdecimal():
        return None
    previous_word = previous["word"].lower()
    if language == "en" and previous_word in ENGLISH_SUBJECT_PRONOUNS:
        return None

    precedes_content = bool(following and _is_content_word(following["word"].lower(), language))
    follows_verb = language == "en" and previous_word in ENGLISH_TRANSITIVE_VERBS
    follows_content = _is_content_word(previous_word, language) and not follows_verb
    if follows_content and not previous["punctuation"]:
        is_verb = precedes_content and HEART.fullmatch(text[start:end].rstrip("\ufe0f"))
        anchor_span = previous.span("word")
        return None if is_verb else DecorativeEmoji((anchor_span[1], end), anchor_span)
    if following and precedes_content:
        anchor_span = following.span("word")
        return DecorativeEmoji((start, anchor_span[0]), anchor_span)
    return None


def _is_content_word(word: str, language: str) -> bool:
    if language == "en":
        return word.partition("'")[0] not in ENGLISH_FUNCTION_WORDS
    return len(word) > MAX_FUNCTION_WORD_LENGTH
