"""A block of text without its markup, with normalized characters and masked protected spans."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

import regex

from dragoman.bundle.tokenizer import Span
from dragoman.cancellation import raise_if_cancelled
from dragoman.text.edit_buffer import EditBuffer, TextEdit
from dragoman.text.linguistics.unspaced_scripts import mask_unspaced_text
from dragoman.text.markup.quote_escapes import find_quote_escapes
from dragoman.text.markup.tokens import MarkupToken, MarkupType, TextBlock, render_block
from dragoman.text.patterns.protected_spans import EMOJI, FOOTNOTE_REFERENCE, PROTECTED_SPAN_PATTERN
from dragoman.text.preprocess.glossary import Glossary
from dragoman.text.preprocess.normalization import SourceNormalizer
from dragoman.text.preprocess.segmentation import DECORATIVE_MASK_CHARACTER, MASK_CHARACTER

TAG_MARKUP_TYPES = (MarkupType.OPEN, MarkupType.CLOSE, MarkupType.ZERO_WIDTH)
SYMBOL = regex.compile(r"[\pS§¶†]")
# A protected span that is not part of a sentence if it is at the sentence's edge: an emoji, a run
# of symbols between spaces ("==>"), or an inline object or a footnote after the terminator (the
# "[1]" of "It is old.[1]").
DECORATIVE_SPAN = regex.compile(
    rf"""{EMOJI} | (?<!\S) [^\w\s{{%\ufffc]{{1,80}}+ (?!\S)
    | (?<=[.!?]["”]?) (?: \ufffc++ | {FOOTNOTE_REFERENCE} ) (?!\S)""",
    regex.VERBOSE,
)
# Ruling out a span at one of these characters is slow. Matching it lets the scan be cancelled.
PROTECTED_SPAN_OR_STRAY = regex.compile(
    rf"(?: {PROTECTED_SPAN_PATTERN.pattern} ) | (?P<stray> [{{<] )", PROTECTED_SPAN_PATTERN.flags
)
START_KEY = attrgetter("start")
END_KEY = attrgetter("end")


class ProtectedSpan(NamedTuple):
    """A span of the normalized text that is hidden from the model."""

    start: int
    end: int
    # A glossary term's target, or a localized fact. Empty if the span is copied verbatim.
    target_text: str = ""


class NormalizedBlock:
    """The normalized and masked forms of a `TextBlock`, with offset mappings to the source text.

    Attributes:
        source_text: The whole text of which the block is a part.
        language: The source language code, without a region or a script.
        escaped_quotes: The quotation marks that the translation must escape with a backslash.
        normalized_text: The block without markup or quote escapes, in normalized characters.
        masked_text: `normalized_text` with a mask character for each character of a protected
            span. The two have the same offsets.
        pattern_masked_text: Like `masked_text`, but with only the matches of
            PROTECTED_SPAN_PATTERN masked. Glossary terms and out-of-vocabulary words are visible.
    """

    def __init__(
        self,
        source_text: str,
        text_block: TextBlock,
        normalizer: SourceNormalizer,
        glossary: Glossary | None,
        language: str,
    ) -> None:
        self.source_text = source_text
        self.language = language
        self._source_offset = text_block.start
        self._markup_tokens = text_block.markup_tokens

        self._buffer = render_block(source_text, text_block)
        quote_escapes = list(find_quote_escapes(self._buffer.text))
        self._buffer.apply_edits(quote_escapes)
        self.escaped_quotes = text_block.escaped_quotes.union(
            edit.replacement for edit in quote_escapes
        )
        self._buffer.apply_edits(normalizer.normalize_characters(self._buffer.text))
        self.normalized_text = self._buffer.text

        self.masked_text = self.normalized_text
        self._protected_spans: list[ProtectedSpan] = []  # Sorted and disjoint.
        self._protect_spans(_find_protected_spans(self.normalized_text))
        self.pattern_masked_text = self.masked_text
        if glossary:
            terms = glossary.find_terms(self.normalized_text)
            self._protect_spans(
                ProtectedSpan(*term) for term in terms if not self._splits_protected_span(term)
            )
        if text_block.markup_tokens:
            self._protect_spans(self._find_symbol_entities())
        spans = normalizer.character_coverage.find_out_of_vocabulary_spans(self.masked_text)
        self._protect_spans(ProtectedSpan(*span) for span in spans)

    def map_to_source(self, normalized_span: Span) -> Span:
        """Map a span of `normalized_text` to `source_text`."""
        start, end = self._buffer.map_to_original(normalized_span)
        return self._source_offset + start, self._source_offset + end

    def map_markup_to_normalized(self, markup_token: MarkupToken) -> Span:
        """Return the span of `markup_token` in `normalized_text`. That of a tag is empty."""
        offset = self._source_offset
        return self._buffer.map_to_edited((markup_token.start - offset, markup_token.end - offset))

    def extend_over_adjacent_tags(self, source_span: Span) -> Span:
        """Extend `source_span` over the opening tags before it and the closing tags after it."""
        start, end = source_span
        tokens = self._markup_tokens
        index = bisect_left(tokens, start, key=START_KEY) - 1
        while index >= 0 and tokens[index].type is MarkupType.OPEN and tokens[index].end == start:
            start = tokens[index].start
            index -= 1
        index = bisect_left(tokens, end, key=START_KEY)
        while (
            index < len(tokens)
            and tokens[index].type is MarkupType.CLOSE
            and tokens[index].start == end
        ):
            end = tokens[index].end
            index += 1
        return start, end

    def get_markup_tokens(self, source_span: Span) -> list[MarkupToken]:
        """Return the markup tokens that start in `source_span`."""
        start_index = bisect_left(self._markup_tokens, source_span[0], key=START_KEY)
        end_index = bisect_left(self._markup_tokens, source_span[1], key=START_KEY)
        return self._markup_tokens[start_index:end_index]

    def get_protected_spans(self, normalized_span: Span) -> list[ProtectedSpan]:
        """Return the protected spans that overlap `normalized_span`, clipped to it."""
        if not self._protected_spans:
            return []
        min_start, max_end = normalized_span
        start_index = bisect_left(self._protected_spans, min_start + 1, key=END_KEY)
        end_index = bisect_left(self._protected_spans, max_end, key=START_KEY)
        return [
            ProtectedSpan(max(start, min_start), min(end, max_end), target_text)
            for start, end, target_text in self._protected_spans[start_index:end_index]
        ]

    def get_verbatim_text(self, protected_span: ProtectedSpan) -> str:
        """Return the source text of `protected_span`, without tags, which are restored separately.

        A bare "<" in HTML is escaped, so that it cannot start a tag in the translation.
        """
        start, end = self.map_to_source(protected_span[:2])
        edits = []
        for token in self.get_markup_tokens((start, end)):
            if token.type in TAG_MARKUP_TYPES:
                edits.append(TextEdit(token.start - start, token.end - start, ""))
            elif self.source_text[token.start : token.end] == "<":
                edits.append(TextEdit(token.start - start, token.end - start, "&lt;"))
        buffer = EditBuffer(self.source_text[start:end])
        buffer.apply_edits(edits)
        return buffer.text

    def _protect_spans(self, spans: Iterable[ProtectedSpan]) -> None:
        """Mask and record `spans`. Each replaces any protected span that it contains."""
        new_spans = list(spans)
        if not new_spans:
            return
        buffer = EditBuffer(self.masked_text)
        buffer.apply_edits(
            TextEdit(start, end, self._select_mask_character(start, end) * (end - start))
            for start, end, _ in new_spans
        )
        self.masked_text = buffer.text
        all_spans = new_spans + self._protected_spans
        self._protected_spans = []
        for span in sorted(all_spans, key=lambda span: (span.start, -span.end)):
            if not self._protected_spans or span.start >= self._protected_spans[-1].end:
                self._protected_spans.append(span)

    def _select_mask_character(self, start: int, end: int) -> str:
        raise_if_cancelled()
        match = DECORATIVE_SPAN.match(self.normalized_text, start)
        return DECORATIVE_MASK_CHARACTER if match and match.end() == end else MASK_CHARACTER

    def _splits_protected_span(self, term: TextEdit) -> bool:
        """Return whether `term` starts or ends inside a protected span, as "dog" in "dog.txt"."""
        spans = self.get_protected_spans((term.start - 1, term.end + 1))
        return any(start < term.start < end or start < term.end < end for start, end, _ in spans)

    def _find_symbol_entities(self) -> Iterator[ProtectedSpan]:
        """Yield the unmasked entities that are symbols, such as &copy;, which a model might drop.

        The model must see &amp;, which is a word of the sentence.
        """
        for token in self._markup_tokens:
            if token.type is not MarkupType.ENTITY:
                continue
            start, end = self.map_markup_to_normalized(token)
            symbol = SYMBOL.match(self.masked_text, start)
            if symbol and symbol[0] not in (MASK_CHARACTER, DECORATIVE_MASK_CHARACTER):
                yield ProtectedSpan(start, end)


def _find_protected_spans(text: str) -> Iterator[ProtectedSpan]:
    for match in PROTECTED_SPAN_OR_STRAY.finditer(mask_unspaced_text(text)):
        raise_if_cancelled()
        if not match["stray"]:
            yield ProtectedSpan(*match.span())
