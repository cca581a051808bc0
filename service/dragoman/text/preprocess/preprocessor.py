"""Splits a text into segments for the model, and the literal text between them."""

from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Literal, NamedTuple

import regex

from dragoman.bundle.loader import Bundle
from dragoman.bundle.tasks import ModelTask
from dragoman.bundle.tokenizer import Span
from dragoman.cancellation import raise_if_cancelled
from dragoman.config.limits import MAX_TEXT_CHARACTERS
from dragoman.errors import InvalidArgument
from dragoman.text.facts.conventions import get_locale_conventions
from dragoman.text.markup.plain_text import parse_plain_text_blocks
from dragoman.text.markup.quote_escapes import find_always_escaped_quotes, may_have_quote_escapes
from dragoman.text.markup.tokens import MarkupType, TextBlock, check_markup_count
from dragoman.text.preprocess.emoji import find_emoji_sentence_ends
from dragoman.text.preprocess.fact_masking import MAX_PLACEHOLDERS_PER_SEGMENT, FactMaskingPlanner
from dragoman.text.preprocess.glossary import Glossary, GlossaryTerm
from dragoman.text.preprocess.normalization import get_source_normalizer
from dragoman.text.preprocess.normalized_block import TAG_MARKUP_TYPES, NormalizedBlock
from dragoman.text.preprocess.segment import (
    PreprocessedSegment,
    SourceSegment,
    build_preprocessed_segment,
    capitalize_term,
    format_protected_span,
)
from dragoman.text.preprocess.segmentation import (
    DECORATIVE_MASK_CHARACTER,
    MASK_CHARACTER,
    bisect_span,
    split_at_clause_boundary,
    split_sentences,
    trim_span,
)
from dragoman.text.preprocess.separators import adapt_separator
from dragoman.text.preprocess.truecasing import LETTER
from dragoman.text.tokenization import tokenize_within_limits

# The translation of a longer segment could exceed the maximum output length.
MAX_SEGMENT_TOKENS = 200
# Models tend to drop the end of a longer sentence, so it is split at a clause boundary.
CLAUSE_SPLIT_THRESHOLD_TOKENS = 80
# When a sentence is retried in clauses, a longer clause is split again.
MAX_RETRY_CLAUSE_CHARACTERS = 120
# SentencePiece's default limit on the length of a piece.
MAX_PIECE_CHARACTERS = 16
# A mask character and the non-letters after it, which include any masks that could share its
# placeholder. The masked text of "%s, %d and %s" has two.
MASKED_RUN = regex.compile(r"[\ufffc\ufffd]\PL*+")
# A letter, or a number to localize, such as "3.5".
TRANSLATABLE_TEXT = regex.compile(r"\pL|\d[.,]\d")

# A segment for the model, or a literal that is copied to the output.
SourcePart = str | SourceSegment
# (the span of the source text that the part replaces, the part)
type LocatedPart = tuple[Span, SourcePart]
# The normalized span of a sentence or a clause, and its parts.
type SegmentParts = tuple[Span, list[LocatedPart]]
SplittingMode = Literal["sentences", "wrapped", "none"]


class PreprocessOptions(NamedTuple):
    """The fields of a request that control preprocessing.

    Attributes:
        is_raw: Whether to bypass the text layer, and send each text to the model unchanged.
        is_html: Whether the texts are HTML.
        splitting: "sentences" ends a segment at each sentence end and line break, "wrapped" joins
            the lines of a paragraph first, and "none" splits only what exceeds the model's limit.
        glossary: Terms that have a fixed translation, or that stay untranslated.
    """

    is_raw: bool = False
    is_html: bool = False
    splitting: SplittingMode = "sentences"
    glossary: Sequence[GlossaryTerm] = ()


class Preprocessor:
    """Preprocesses the texts of one request.

    A text is parsed into blocks. Each block is normalized, masked and split into sentences, and a
    sentence that is too long for the model is split into clauses.

    A subclass can override two hooks: `preprocess_text`, which yields every segment for the model,
    and `preprocess_wordless_segment`, which gets those that bypass it. `find_sentence_spans` gives
    it the sentence boundaries that this class uses.

    Attributes:
        is_raw: Whether the text layer is bypassed, by request or because the task is not
            translation: a summary cannot be made sentence by sentence.
    """

    def __init__(self, bundle: Bundle, task: ModelTask, options: PreprocessOptions) -> None:
        """Raise InvalidArgument if `options` conflict, or if their glossary is invalid."""
        self._bundle = bundle
        self._task = task
        self._options = options
        self.is_raw = options.is_raw or not task.language_pair
        if self.is_raw:
            _check_raw_options(options)
            return

        self._normalizer = get_source_normalizer(bundle)
        self._glossary = Glossary(options.glossary, self._normalizer) if options.glossary else None
        self._is_splitting_enabled = options.splitting != "none"
        self._max_tokens = bundle.manifest.length_limit
        if self._is_splitting_enabled:
            trained_length = bundle.manifest.trained_length
            self._max_tokens = min(self._max_tokens, trained_length, MAX_SEGMENT_TOKENS)
        pair = task.language_pair
        assert pair
        self._source_language = pair.source.partition("_")[0]
        self._target_language = pair.target.partition("_")[0]
        self._fact_planner = FactMaskingPlanner(
            get_locale_conventions(pair.source), get_locale_conventions(pair.target)
        )

    def preprocess_text(self, text: str, field: str) -> Iterator[SourcePart]:
        """Yield the parts of `text` in order.

        Its translation is their concatenation, with each segment replaced by its own translation.

        Raises:
            InvalidArgument: For `field`, if `text` exceeds a limit on its length or markup.
        """
        if self.is_raw:
            yield self._preprocess_raw_text(text, field)
            return
        if len(text) > MAX_TEXT_CHARACTERS:
            raise InvalidArgument(
                f"the text has {len(text)} characters, and the limit is {MAX_TEXT_CHARACTERS}",
                field,
            )
        try:
            check_markup_count(text)
            blocks = self._parse_blocks(text)
            parts = (part for block in blocks for part in self._preprocess_block(text, block))
            yield from _fill_gaps(text, (0, len(text)), parts)
        except InvalidArgument as error:
            raise error.add_field_prefix(field) from None

    def preprocess_wordless_segment(self, block: NormalizedBlock, span: Span) -> list[LocatedPart]:
        """Return the replacements for a segment that has no unmasked letter, in source order.

        Such a segment bypasses the model. Its glossary terms are translated and its numbers are
        localized here, and whatever no replacement covers is copied to the output.

        Args:
            block: The block that contains the segment.
            span: The segment's span in `block.normalized_text`.
        """
        parts = [
            *self._translate_glossary_terms(block, span),
            *self._fact_planner.localize_numbers(block, span),
        ]
        return sorted(parts, key=itemgetter(0))

    def find_sentence_spans(self, block: NormalizedBlock) -> Iterable[Span]:
        """Return the spans of the sentences of `block`, which partition its normalized text."""
        block_span = (0, len(block.masked_text))
        if not self._is_splitting_enabled:
            return [block_span]
        language = self._source_language
        emoji_ends: Iterable[int] = ()
        if DECORATIVE_MASK_CHARACTER in block.masked_text:
            spans = [(start, end) for start, end, _ in block.get_protected_spans(block_span)]
            emoji_ends = find_emoji_sentence_ends(block.normalized_text, spans, language)
        return split_sentences(block.masked_text, block.pattern_masked_text, language, emoji_ends)

    def replace_facts_with_placeholders(
        self, segment: PreprocessedSegment, fact_offsets_to_mask: Sequence[int]
    ) -> list[SourcePart]:
        """Rebuild `segment` for a retry, with placeholders for some of its facts.

        Args:
            segment: The segment to retry.
            fact_offsets_to_mask: The starts of the facts to mask, in the block's normalized text.

        Returns:
            The new segment, or an empty list if it is unchanged or too long for the model.
        """
        retry_segment = self._build_segment(
            segment.block, segment.normalized_span, fact_offsets_to_mask
        )
        retry_segment.is_clause = segment.is_clause
        retry_segment.is_overlong = segment.is_overlong
        is_within_limit = len(retry_segment.tokens) <= self._bundle.manifest.length_limit
        return [retry_segment] if is_within_limit and retry_segment.text != segment.text else []

    def split_into_clauses(
        self, segment: PreprocessedSegment, fact_offsets_to_mask: Sequence[int]
    ) -> list[SourcePart]:
        """Split `segment` for a retry.

        `fact_offsets_to_mask` applies as in `replace_facts_with_placeholders`.

        Returns:
            The parts that replace `segment`, or an empty list if it cannot be split.
        """
        block = segment.block
        spans = self._find_clause_spans(block, segment.normalized_span, MAX_RETRY_CLAUSE_CHARACTERS)
        if not self._is_splitting_enabled or len(spans) == 1:
            return []
        clauses = self._build_clauses(block, spans, segment.is_overlong, fact_offsets_to_mask)
        parts = self._join_segments(block, clauses)
        return list(_fill_gaps(block.source_text, segment.source_span, parts))

    def encode_tagged_phrase(self, phrase: str) -> list[int]:
        """Return the source tokens with which to translate a nonempty `phrase` in isolation."""
        # A model without attention translates it better if it has the form of a sentence.
        if not self._bundle.manifest.has_attention:
            phrase = f"{phrase[0].upper()}{phrase[1:]}."
        return self._encode_source(phrase)

    def _encode_source(self, text: str) -> list[int]:
        return self._task.prefix_tokens + self._normalizer.tokenizer.encode(text)

    def _preprocess_raw_text(self, text: str, field: str) -> SourcePart:
        if not text.strip():
            return text
        tokens = tokenize_within_limits(text, self._bundle, field, self._task)
        return SourceSegment((0, len(text)), text, tokens)

    def _parse_blocks(self, text: str) -> Iterable[TextBlock]:
        """Parse the markup of `text`, and record in each block which quotes the text escapes."""
        blocks = self._parse_markup(text)
        if not may_have_quote_escapes(text):
            return blocks
        blocks = list(blocks)
        escaped_quotes = find_always_escaped_quotes(text, blocks)
        return [block._replace(escaped_quotes=escaped_quotes) for block in blocks]

    def _parse_markup(self, text: str) -> Iterable[TextBlock]:
        if not self._options.is_html:
            return parse_plain_text_blocks(
                text,
                self._source_language,
                joins_lines=self._options.splitting != "sentences",
                is_single_block=not self._is_splitting_enabled,
            )
        from dragoman.text.markup.html import parse_html_blocks  # Slow to import.

        # Between variants of one language, `lang` does not identify text that is translated.
        is_variant = self._target_language == self._source_language
        return parse_html_blocks(text, None if is_variant else self._target_language)

    def _preprocess_block(self, text: str, text_block: TextBlock) -> Iterator[LocatedPart]:
        raise_if_cancelled()
        if self._glossary or TRANSLATABLE_TEXT.search(text, text_block.start, text_block.end):
            block = NormalizedBlock(
                text, text_block, self._normalizer, self._glossary, self._source_language
            )
            yield from self._join_segments(block, self._split_into_segments(block))

    def _join_segments(
        self, block: NormalizedBlock, segments: Iterable[SegmentParts]
    ) -> Iterator[LocatedPart]:
        """Yield the parts of `segments`, and the separators that the target language changes."""
        previous_span: Span | None = None
        for span, parts in segments:
            if not parts:
                continue
            if previous_span:
                edit = adapt_separator(block, previous_span, span, self._target_language)
                if edit:
                    yield (edit.start, edit.end), edit.replacement
            yield from parts
            previous_span = span

    def _split_into_segments(self, block: NormalizedBlock) -> Iterator[SegmentParts]:
        """Yield the sentences of `block`, bisecting each until its parts are within the limits."""
        masked_text = block.masked_text
        for sentence_span in self.find_sentence_spans(block):
            stack = [sentence_span]
            is_overlong = False
            while stack:
                raise_if_cancelled()
                span = trim_span(masked_text, stack.pop())
                if not LETTER.search(masked_text, *span):
                    yield span, self.preprocess_wordless_segment(block, span)
                elif segment := self._build_segment_within_limits(block, span, is_overlong):
                    yield from self._split_long_segment(segment)
                else:
                    stack += reversed(bisect_span(masked_text, span, self._source_language))
                    is_overlong = True

    def _split_long_segment(self, segment: PreprocessedSegment) -> Iterator[SegmentParts]:
        """Yield `segment`, or its clauses if it exceeds CLAUSE_SPLIT_THRESHOLD_TOKENS."""
        token_count = len(segment.tokens) - len(self._task.prefix_tokens)
        if self._is_splitting_enabled and token_count > CLAUSE_SPLIT_THRESHOLD_TOKENS:
            start, end = segment.normalized_span
            max_characters = (end - start) * CLAUSE_SPLIT_THRESHOLD_TOKENS // token_count
            spans = self._find_clause_spans(segment.block, segment.normalized_span, max_characters)
            if len(spans) > 1:
                yield from self._build_clauses(segment.block, spans, segment.is_overlong)
                return
        yield segment.normalized_span, [(segment.source_span, segment)]

    def _find_clause_spans(
        self, block: NormalizedBlock, span: Span, max_characters: int
    ) -> list[Span]:
        """Split `span` at a clause boundary, and recursively each half over `max_characters`."""
        halves = split_at_clause_boundary(block.masked_text, span, self._source_language)
        if not halves:
            return [span]
        clause_spans = []
        for start, end in halves:
            if end - start > max_characters:
                clause_spans += self._find_clause_spans(block, (start, end), max_characters)
            else:
                clause_spans.append((start, end))
        return clause_spans

    def _build_clauses(
        self,
        block: NormalizedBlock,
        spans: list[Span],
        is_overlong: bool,
        fact_offsets_to_mask: Sequence[int] = (),
    ) -> Iterator[SegmentParts]:
        for untrimmed_span in spans:
            span = trim_span(block.masked_text, untrimmed_span)
            if not LETTER.search(block.masked_text, *span):
                yield span, self.preprocess_wordless_segment(block, span)
                continue
            clause = self._build_segment(block, span, fact_offsets_to_mask)
            clause.is_clause = True
            clause.is_overlong = is_overlong
            yield span, [(clause.source_span, clause)]

    def _build_segment(
        self, block: NormalizedBlock, span: Span, fact_offsets_to_mask: Sequence[int] = ()
    ) -> PreprocessedSegment:
        fact_plan = self._fact_planner.plan_segment(block, span, fact_offsets_to_mask)
        segment = build_preprocessed_segment(
            block, span, self._normalizer, is_html=self._options.is_html, fact_plan=fact_plan
        )
        segment.tokens = self._encode_source(segment.text)
        return segment

    def _build_segment_within_limits(
        self, block: NormalizedBlock, span: Span, is_overlong: bool
    ) -> PreprocessedSegment | None:
        """Return the segment for `span`, or None if it has too many tokens or placeholders.

        `is_overlong` is whether `span` is part of a sentence that has already been bisected.
        """
        can_split = self._is_splitting_enabled
        max_tokens = self._max_tokens
        masked_text = block.masked_text
        length = span[1] - span[0]
        # Two lower bounds, which reject most oversized spans without tokenizing them.
        if length - masked_text.count(MASK_CHARACTER, *span) > max_tokens * MAX_PIECE_CHARACTERS:
            return None
        if can_split and len(MASKED_RUN.findall(masked_text, *span)) > MAX_PLACEHOLDERS_PER_SEGMENT:
            return None

        segment = self._build_segment(block, span)
        segment.is_clause = is_overlong
        segment.is_overlong = is_overlong
        # Text that had to be bisected is not an ordinary sentence, and is translated better in
        # short clauses.
        if is_overlong and can_split:
            max_tokens //= 2
        exceeds_limit = len(segment.tokens) > max_tokens or (
            can_split and len(segment.placeholder_spans) > MAX_PLACEHOLDERS_PER_SEGMENT
        )
        return None if exceeds_limit and length > 1 else segment

    def _translate_glossary_terms(
        self, block: NormalizedBlock, span: Span
    ) -> Iterator[LocatedPart]:
        """Yield the target of each glossary term in `span`, followed by any markup in the term."""
        for term in block.get_protected_spans(span):
            if not term.target_text:
                continue
            source_span = block.map_to_source((term.start, term.end))
            markup = "".join(
                block.source_text[token.start : token.end]
                for token in block.get_markup_tokens(source_span)
                if token.type in (*TAG_MARKUP_TYPES, MarkupType.SOFT_LINE_BREAK)
            )
            target = format_protected_span(term, block, self._options.is_html)
            if term.start == span[0] and block.normalized_text[term.start].isupper():
                target = capitalize_term(target)
            yield source_span, target + markup


def _check_raw_options(options: PreprocessOptions) -> None:
    if options.is_html or options.glossary or options.splitting == "wrapped":
        reason = "a raw request bypasses" if options.is_raw else "is only for translation"
        raise InvalidArgument(
            f"HTML, a glossary and wrapped lines need the text layer, which {reason}"
        )


def _fill_gaps(text: str, span: Span, parts: Iterable[LocatedPart]) -> Iterator[SourcePart]:
    """Yield `parts`, and as literals the ranges of `span` of `text` that they do not cover."""
    cursor, span_end = span
    for (start, end), part in parts:
        if cursor < start:
            yield text[cursor:start]
        if part:
            yield part
        cursor = end
    if cursor < span_end:
        yield text[cursor:span_end]
