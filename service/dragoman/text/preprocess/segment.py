"""Builds the model input for one sentence or clause, with placeholders for its protected spans."""

import html
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

import regex

from dragoman.bundle.tokenizer import Span
from dragoman.text.edit_buffer import EditBuffer, TextEdit
from dragoman.text.linguistics.unspaced_scripts import SELF_DELIMITING_CHARACTER
from dragoman.text.markup.quote_escapes import escape_quotes
from dragoman.text.markup.tag_tree import TagNode, build_tag_tree
from dragoman.text.markup.tokens import MarkupToken, MarkupType
from dragoman.text.preprocess.abbreviation_expansion import expand_abbreviations
from dragoman.text.preprocess.emoji import extract_decorative_emoji
from dragoman.text.preprocess.fact_masking import FactMaskingPlan, SourceFacts
from dragoman.text.preprocess.normalization import SourceNormalizer
from dragoman.text.preprocess.normalized_block import (
    TAG_MARKUP_TYPES,
    NormalizedBlock,
    ProtectedSpan,
)
from dragoman.text.preprocess.truecasing import truecase_text

# Two protected spans share a placeholder if only this separates them: "%s/%s", "{a} {b}".
MERGEABLE_GAP = regex.compile(r"[-/:=|\\]?| ")
# In a segment with many protected spans, the items of a list share one too: "%s, %s; %s".
MERGEABLE_LIST_GAP = regex.compile(r" ?\W? ?")
MAX_SPANS_WITHOUT_LIST_MERGING = 4
MAX_TAGGED_PHRASES_PER_SEGMENT = 32
WORD_OR_MASK_CHARACTER = regex.compile(r"[\w\ufffc\ufffd]")


class PlaceholderSpan(NamedTuple):
    """A protected span that a placeholder has replaced in the model input.

    Attributes:
        target_text: What replaces the placeholder in the translation.
        placeholder: Such as "<x0>" or "X1".
        placeholder_offset: Its offset in the model input.
        is_translated: Whether `target_text` is a translation, and not a copy of the source.
        word_adjacency: Whether the span touched a word before it, and one after it. The model
            input has an added space on each such side.
        is_fact: Whether the span is a fact. If so, `target_text` is plain text, and is escaped
            with the rest of the translation.
    """

    target_text: str
    placeholder: str
    placeholder_offset: int
    is_translated: bool
    word_adjacency: tuple[bool, bool]
    is_fact: bool = False


@dataclass(slots=True)
class SourceSegment:
    """One input sequence for the model. A raw request has one for each text.

    Attributes:
        source_span: The span of the source text that the segment's translation replaces.
        text: The model input.
        tokens: The token ids of `text`, with the task's prefix and the end token.
    """

    source_span: Span
    text: str
    tokens: list[int]


@dataclass(slots=True)
class PreprocessedSegment(SourceSegment):
    """A sentence or a clause, with what postprocessing needs to restore its spans and markup.

    Attributes:
        block: The block that contains the segment.
        normalized_span: The segment's span in `block.normalized_text`.
        edit_buffer: The edits from that span's text to `text`.
        is_html: Whether the translation must be escaped as HTML.
        source_facts: The facts to verify in the translation.
        is_clause: Whether the segment is only part of a sentence.
        is_overlong: Whether that sentence exceeded the model's limits.
        placeholder_spans: The placeholders of `text`, in order.
        tag_tree: The inline tags, with offsets in `text`, or None if there are none.
        special_whitespace: The offset in `text` and the source form of each space that was a line
            break or an entity such as &nbsp;.
        entities: The HTML entities in `source_span`.
        emoji_anchor_spans: The spans in `text` of the words that decorative emoji stay beside.
    """

    block: NormalizedBlock
    normalized_span: Span
    edit_buffer: EditBuffer
    is_html: bool
    source_facts: SourceFacts
    is_clause: bool = False
    is_overlong: bool = False
    placeholder_spans: Sequence[PlaceholderSpan] = ()
    tag_tree: TagNode | None = None
    special_whitespace: Sequence[tuple[int, str]] = ()
    entities: Sequence[MarkupToken] = ()
    emoji_anchor_spans: Sequence[Span] = ()

    @property
    def normalized_text(self) -> str:
        """The segment before placeholder substitution and truecasing."""
        return self.block.normalized_text[slice(*self.normalized_span)]

    @property
    def differs_from_source(self) -> bool:
        """Whether the model input differs from the source text in `source_span`."""
        return self.text != self.block.source_text[self.source_span[0] : self.source_span[1]]

    def map_to_source(self, span: Span) -> Span:
        """Map a span of the model input to the source text."""
        start, end = self.edit_buffer.map_to_original(span)
        offset = self.normalized_span[0]
        return self.block.map_to_source((offset + start, offset + end))

    def find_tagged_phrase_spans(self) -> list[Span]:
        """Return the spans of `text` whose translations in isolation help to project the tags.

        They are the contents of elements, the anchors of emoji, and pairs of adjacent elements.
        """
        if not self.tag_tree:
            return []
        spans = [(node.start, node.end) for node in self.tag_tree.iter_descendants()]
        spans += self.emoji_anchor_spans
        spans += self._find_adjacent_pairs(self.tag_tree)
        tagged_phrase_spans = [
            (start, end)
            for start, end in dict.fromkeys(spans)
            if (start, end) != (0, len(self.text)) and any(map(str.isalpha, self.text[start:end]))
        ]
        return tagged_phrase_spans[:MAX_TAGGED_PHRASES_PER_SEGMENT]

    def _find_adjacent_pairs(self, root: TagNode) -> Iterator[Span]:
        """Yield the span of each two adjacent elements, whose translation may be one compound."""
        for parent in root, *root.iter_descendants():
            nonempty_children = (child for child in parent.children if child.start < child.end)
            for first, second in pairwise(nonempty_children):
                if self.text[first.end : second.start] in ("", " ", "-"):
                    yield first.start, second.end


def build_preprocessed_segment(
    block: NormalizedBlock,
    normalized_span: Span,
    normalizer: SourceNormalizer,
    is_html: bool,
    fact_plan: FactMaskingPlan,
) -> PreprocessedSegment:
    """Build the segment for `normalized_span` of `block`. The caller sets its `tokens`.

    Truecasing, abbreviation expansion, `fact_plan`, the removal of decorative emoji and placeholder
    substitution are applied together, as one round of edits.
    """
    offset, segment_end = normalized_span
    source_span = block.extend_over_adjacent_tags(block.map_to_source(normalized_span))
    buffer = EditBuffer(block.normalized_text[offset:segment_end])
    segment = PreprocessedSegment(
        source_span=source_span,
        text=buffer.text,
        tokens=[],
        block=block,
        normalized_span=normalized_span,
        edit_buffer=buffer,
        is_html=is_html,
        source_facts=fact_plan.source_facts,
    )
    masked_text = block.masked_text[offset:segment_end]
    markup_tokens = block.get_markup_tokens(source_span)
    spans = block.get_protected_spans(normalized_span)
    edits = _find_word_edits(masked_text, normalizer, block.language)
    if fact_plan.simplification_edits or fact_plan.protected_spans:
        edits, spans = _apply_fact_plan(fact_plan, edits, spans, offset)
    if not spans and not markup_tokens and not edits:
        return segment

    spans = _merge_adjacent_spans(spans, block)
    spans, emoji_with_tokens = extract_decorative_emoji(spans, block, normalized_span)
    for emoji, emoji_token in emoji_with_tokens:
        edits.append(_create_removal_edit(masked_text, emoji.span))
        # The emoji's token includes the tags around it.
        markup_tokens = [
            token
            for token in markup_tokens
            if not emoji_token.start <= token.start < emoji_token.end
        ]

    placeholders = normalizer.select_placeholders(len(spans), masked_text.upper())
    adjacencies = []
    for span, placeholder in zip(spans, placeholders, strict=True):
        start = span.start - offset
        end = span.end - offset
        adjacency = _get_word_adjacency(masked_text, start, end)
        adjacencies.append(adjacency)
        edits.append(TextEdit(start, end, _pad_placeholder(placeholder, adjacency)))
    buffer.apply_edits(edits)

    segment.text = buffer.text
    segment.placeholder_spans = [
        _create_placeholder_span(
            segment, span, placeholder, adjacency, is_fact=span in fact_plan.protected_spans
        )
        for span, placeholder, adjacency in zip(spans, placeholders, adjacencies, strict=True)
    ]
    segment.emoji_anchor_spans = [
        buffer.map_to_edited(emoji.anchor_span) for emoji, _ in emoji_with_tokens
    ]
    tags = [token for token in markup_tokens if token.type in TAG_MARKUP_TYPES]
    tags += [emoji_token for _, emoji_token in emoji_with_tokens]
    if tags:
        tags.sort(key=attrgetter("start"))
        tags_with_offsets = [(_map_tag_to_model_input(segment, tag), tag) for tag in tags]
        segment.tag_tree = build_tag_tree(tags_with_offsets, block.source_text, len(segment.text))
    segment.special_whitespace = list(_find_special_whitespace(segment, markup_tokens, spans))
    segment.entities = [token for token in markup_tokens if token.type is MarkupType.ENTITY]
    return segment


def format_protected_span(
    protected_span: ProtectedSpan, block: NormalizedBlock, is_html: bool
) -> str:
    """Return the output for `protected_span`: its escaped target, or else its source text."""
    if not protected_span.target_text:
        return block.get_verbatim_text(protected_span)
    target = escape_quotes(protected_span.target_text, block.escaped_quotes)
    return html.escape(target, quote=False) if is_html else target


def capitalize_term(term: str) -> str:
    """Capitalize `term` to start a sentence, unless its first word has a capital, as "iPhone"."""
    return term[0].upper() + term[1:] if term.split()[0].islower() else term


def _find_word_edits(
    masked_text: str, normalizer: SourceNormalizer, language: str
) -> list[TextEdit]:
    """Return the truecasing edits and the abbreviation expansions, which take precedence."""
    edits = list(truecase_text(masked_text, normalizer.tokenizer))
    expansions = list(expand_abbreviations(masked_text)) if language == "en" else []
    if not expansions:
        return edits
    expanded_starts = {expansion.start for expansion in expansions}
    return [edit for edit in edits if edit.start not in expanded_starts] + expansions


def _apply_fact_plan(
    plan: FactMaskingPlan, edits: list[TextEdit], spans: list[ProtectedSpan], offset: int
) -> tuple[list[TextEdit], list[ProtectedSpan]]:
    """Add the plan's edits and spans to `edits` and `spans`, in place of those that they overlap.

    Edits are relative to the segment, which starts at `offset`, and spans to the block.
    """
    fact_ranges = [(edit.start, edit.end) for edit in plan.simplification_edits]
    fact_ranges += [(span.start - offset, span.end - offset) for span in plan.protected_spans]

    def overlaps_fact(start: int, end: int) -> bool:
        return any(start < fact_end and fact_start < end for fact_start, fact_end in fact_ranges)

    edits = [edit for edit in edits if not overlaps_fact(edit.start, edit.end)]
    spans = [span for span in spans if not overlaps_fact(span.start - offset, span.end - offset)]
    return edits + plan.simplification_edits, sorted(spans + plan.protected_spans)


def _merge_adjacent_spans(
    spans: list[ProtectedSpan], block: NormalizedBlock
) -> list[ProtectedSpan]:
    """Merge neighboring verbatim spans that a mergeable gap, and no tag, separates."""
    is_list = len(spans) > MAX_SPANS_WITHOUT_LIST_MERGING
    gap_pattern = MERGEABLE_LIST_GAP if is_list else MERGEABLE_GAP
    merged = spans[:1]
    for span in spans[1:]:
        previous = merged[-1]
        source_gap = block.map_to_source((previous.end - 1, span.start + 1))
        gap_tokens = block.get_markup_tokens(source_gap)
        if (
            not (previous.target_text or span.target_text)
            and gap_pattern.fullmatch(block.normalized_text, previous.end, span.start)
            and not any(token.type in TAG_MARKUP_TYPES for token in gap_tokens)
        ):
            merged[-1] = ProtectedSpan(previous.start, span.end)
        else:
            merged.append(span)
    return merged


def _create_removal_edit(masked_text: str, span: Span) -> TextEdit:
    """Return an edit that deletes `span`, and leaves a space if two words would be joined."""
    start, end = span
    needs_space = masked_text[start - 1].isalnum() and _starts_spaced_word(masked_text, end)
    return TextEdit(start, end, " " if needs_space else "")


def _get_word_adjacency(masked_text: str, start: int, end: int) -> tuple[bool, bool]:
    """Return whether a word of a spaced script ends at `start`, and whether one starts at `end`."""
    previous = masked_text[max(0, start - 1) : start]
    follows_word = previous.isalnum() and not SELF_DELIMITING_CHARACTER.match(previous)
    return follows_word, _starts_spaced_word(masked_text, end)


def _starts_spaced_word(masked_text: str, offset: int) -> bool:
    character = masked_text[offset : offset + 1]
    is_word = bool(WORD_OR_MASK_CHARACTER.match(character))
    return is_word and not SELF_DELIMITING_CHARACTER.match(character)


def _pad_placeholder(placeholder: str, word_adjacency: tuple[bool, bool]) -> str:
    follows_word, precedes_word = word_adjacency
    return (" " if follows_word else "") + placeholder + (" " if precedes_word else "")


def _create_placeholder_span(
    segment: PreprocessedSegment,
    span: ProtectedSpan,
    placeholder: str,
    word_adjacency: tuple[bool, bool],
    is_fact: bool,
) -> PlaceholderSpan:
    if is_fact:
        target_text = span.target_text
    else:
        target_text = format_protected_span(span, segment.block, segment.is_html)
    placeholder_offset = _map_offset_to_model_input(segment, span.start)
    follows_word, _ = word_adjacency
    if follows_word:
        placeholder_offset += 1  # The space that `_pad_placeholder` added.
    return PlaceholderSpan(
        target_text=target_text,
        placeholder=placeholder,
        placeholder_offset=placeholder_offset,
        is_translated=bool(span.target_text),
        word_adjacency=word_adjacency,
        is_fact=is_fact,
    )


def _map_offset_to_model_input(segment: PreprocessedSegment, normalized_offset: int) -> int:
    """Map an offset in the block to `segment.text`. One inside an edit maps to the edit's start."""
    start, end = segment.normalized_span
    return segment.edit_buffer.map_to_edited((normalized_offset - start, end - start))[0]


def _map_tag_to_model_input(segment: PreprocessedSegment, tag: MarkupToken) -> int:
    """Return the offset of `tag` in `segment.text`. A tag in a protected span moves to its edge."""
    start, end = segment.normalized_span
    normalized_offset = min(max(segment.block.map_markup_to_normalized(tag)[0], start), end)
    if tag.type in (MarkupType.CLOSE, MarkupType.TRAILING_ZERO_WIDTH):
        return segment.edit_buffer.map_to_edited((0, normalized_offset - start))[1]
    return _map_offset_to_model_input(segment, normalized_offset)


def _find_special_whitespace(
    segment: PreprocessedSegment, markup_tokens: list[MarkupToken], spans: list[ProtectedSpan]
) -> Iterator[tuple[int, str]]:
    """Yield the items of `special_whitespace`, except those that a verbatim span already copies."""
    block = segment.block
    for token in markup_tokens:
        if not token.rendered_text.isspace():
            continue
        offset = block.map_markup_to_normalized(token)[0]
        if not any(span.start <= offset < span.end and not span.target_text for span in spans):
            source_form = block.source_text[token.start : token.end]
            yield _map_offset_to_model_input(segment, offset), source_form
