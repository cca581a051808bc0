"""Decides whether each fact of a segment reaches the model as it is, simplified, or masked.

A fact is a number, an amount, a measurement or a clock time: see `dragoman.text.facts`.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dragoman.bundle.tokenizer import Span
from dragoman.text.edit_buffer import TextEdit
from dragoman.text.facts.conventions import LocaleConventions
from dragoman.text.facts.fact import Fact, FactType
from dragoman.text.facts.formatting import format_fact, format_number, simplify_source_facts
from dragoman.text.facts.parser import find_facts, parse_numeral
from dragoman.text.preprocess.normalized_block import NormalizedBlock, ProtectedSpan

# Models do not copy more placeholders than this reliably.
MAX_PLACEHOLDERS_PER_SEGMENT = 8


class SourceFacts(NamedTuple):
    """The facts of a segment, and the masked text to which their offsets refer."""

    text: str
    facts: Sequence[Fact]


class FactMaskingPlan(NamedTuple):
    """The changes to make to the facts of a segment.

    Attributes:
        source_facts: All the facts of the segment.
        simplification_edits: Edits of the facts that stay visible, relative to the segment.
        protected_spans: The facts to mask, relative to the block's normalized text. Each
            `target_text` is the fact in the target language.
    """

    source_facts: SourceFacts
    simplification_edits: list[TextEdit]
    protected_spans: list[ProtectedSpan]


class FactMaskingPlanner:
    """Parses facts by the source language's conventions, and formats them by the target's."""

    def __init__(
        self, source_conventions: LocaleConventions, target_conventions: LocaleConventions
    ) -> None:
        self._source = source_conventions
        self._target = target_conventions

    def plan_segment(
        self, block: NormalizedBlock, span: Span, fact_offsets_to_mask: Sequence[int] = ()
    ) -> FactMaskingPlan:
        """Plan the facts of the segment at `span` of `block.normalized_text`.

        A fact with an out-of-vocabulary character is always masked. Those that start at
        `fact_offsets_to_mask` of the normalized text are masked too, in that order, until the
        segment has MAX_PLACEHOLDERS_PER_SEGMENT placeholders.
        """
        source_facts = self._find_facts(block, span)
        text, facts = source_facts
        if not facts:
            return FactMaskingPlan(source_facts, [], [])
        offset = span[0]
        masked_facts = [
            fact
            for fact in facts
            if block.get_protected_spans((offset + fact.start, offset + fact.end))
        ]
        masks = [self._mask_fact(fact, text, offset, keeps_unit=False) for fact in masked_facts]
        if fact_offsets_to_mask:
            facts_by_start = {
                offset + fact.start: fact
                for fact in facts
                if fact not in masked_facts and not fact.is_part_of_word
            }
            requested_facts = [
                facts_by_start[start] for start in fact_offsets_to_mask if start in facts_by_start
            ]
            free_count = max(0, MAX_PLACEHOLDERS_PER_SEGMENT - len(block.get_protected_spans(span)))
            for fact in requested_facts[:free_count]:
                # The model inflects "18 months" better than a rule does.
                keeps_unit = bool(fact.number_end and fact.unit and fact.unit.is_optional)
                masks.append(self._mask_fact(fact, text, offset, keeps_unit))
                masked_facts.append(fact)
        visible_facts = [fact for fact in facts if fact not in masked_facts]
        edits = list(simplify_source_facts(text, visible_facts, self._target))
        return FactMaskingPlan(source_facts, edits, masks)

    def localize_numbers(self, block: NormalizedBlock, span: Span) -> Iterator[tuple[Span, str]]:
        """Yield a source span and its replacement for each number of a segment without words.

        A bare "3.5" is unchanged: it may number a section, and has no other value in the target
        language, as "1,299" does.
        """
        if not (self._source.is_known_language and self._target.is_known_language):
            return
        text, facts = self._find_facts(block, span)
        offset = span[0]
        for fact in facts:
            if fact.type is not FactType.NUMERAL or fact.value is None or fact.numeral.isdecimal():
                continue
            value_in_target = parse_numeral(fact.numeral, self._target)
            changes_value = value_in_target not in (None, abs(fact.value))
            separator_count = sum(not character.isdecimal() for character in fact.numeral)
            if not (changes_value or fact.unit or fact.sign or separator_count > 1):
                continue
            source_span = block.map_to_source((offset + fact.start, offset + fact.end))
            if not block.get_markup_tokens(source_span):
                yield source_span, format_fact(fact, self._target)
                continue
            # Markup inside the fact must be preserved, so only the numeral is replaced.
            start = offset + text.index(fact.numeral, fact.start)
            source_span = block.map_to_source((start, start + len(fact.numeral)))
            if not block.get_markup_tokens(source_span):
                yield source_span, format_number(fact, self._target).removeprefix(fact.sign)

    def _find_facts(self, block: NormalizedBlock, span: Span) -> SourceFacts:
        """Parse the facts in `span`. One may contain out-of-vocabulary symbols, such as "¥"."""
        start, end = span
        text = block.pattern_masked_text[start:end]
        facts = find_facts(text, self._source)
        if any(_conflicts_with_mask(fact, block, start) for fact in facts):
            text = block.masked_text[start:end]
            facts = find_facts(text, self._source)
        return SourceFacts(text, facts)

    def _mask_fact(self, fact: Fact, text: str, offset: int, keeps_unit: bool) -> ProtectedSpan:
        """Return the protected span for `fact`. With `keeps_unit`, it covers only the number."""
        if keeps_unit and fact.number_end:
            end = fact.number_end
            target_text = format_number(fact, self._target)
        else:
            end = fact.end
            target_text = format_fact(fact, self._target)
            if fact.unit and fact.number_end and text.startswith("-", fact.number_end):
                target_text = target_text.replace(" ", "-")  # As in "a 50-yard line".
        if text[fact.start] == "\N{MINUS SIGN}":
            target_text = target_text.replace("-", "\N{MINUS SIGN}", 1)
        return ProtectedSpan(offset + fact.start, offset + end, target_text)


def _conflicts_with_mask(fact: Fact, block: NormalizedBlock, offset: int) -> bool:
    """Return whether `fact` overlaps a glossary term, or a protected span that it cannot absorb."""
    start = offset + fact.start
    end = offset + fact.end
    return any(
        span.target_text or fact.is_part_of_word or span.start < start or span.end > end
        for span in block.get_protected_spans((start - 1, end + 1))
        if span.start < end and start < span.end
    )
