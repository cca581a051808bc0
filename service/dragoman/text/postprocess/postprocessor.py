"""The postprocessor, which turns a model's output into the translation of one segment."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from dragoman.bundle.loader import Bundle
from dragoman.bundle.manifest import UNDETERMINED_PAIR
from dragoman.bundle.tasks import ModelTask
from dragoman.bundle.tokenizer import Span
from dragoman.decoding.params import DecodingParams
from dragoman.text.edit_buffer import EditBuffer, TextEdit
from dragoman.text.facts.conventions import get_locale_conventions
from dragoman.text.facts.verification import FactCheckResult, verify_facts
from dragoman.text.postprocess import repairs, restoration
from dragoman.text.postprocess.final_punctuation import (
    FINAL_PUNCTUATION_CHARACTERS,
    repair_final_punctuation,
)
from dragoman.text.postprocess.placeholders import (
    build_source_with_sentinels,
    replace_placeholders_with_sentinels,
)
from dragoman.text.postprocess.tag_projection import project_tags, project_whitespace
from dragoman.text.postprocess.word_alignment import WordAligner
from dragoman.text.preprocess.segment import PreprocessedSegment, SourceSegment
from dragoman.text.quality.repetition import compute_repetition_free_length
from dragoman.text.tokenization import AlignmentLink, DetokenizedOutput

# Where postprocessing may start to change a partial output: at a digit, the "<" of a placeholder,
# an incomplete UTF-8 sequence, a disallowed character, or a leading or double space. In
# "Es sind 24 km", it matches the "2".
UNSTABLE_TEXT_START = re.compile(rf"[\d<\ufffd{repairs.DISALLOWED_CHARACTERS}]|^ |  ")


class PostprocessResult(NamedTuple):
    output: DetokenizedOutput  # With the final text, and alignment links to the request's text.
    is_span_repaired: bool  # Whether the model's placeholders had to be repaired.
    fact_check: FactCheckResult  # The errors that remain after any repair.


class Postprocessor:
    """Postprocesses the outputs of one request. Each output goes through these steps, in order:

    1. Repair the model's text: repetitions, unknown tokens and whitespace (`repairs`).
    2. Replace placeholders with sentinels, one for each placeholder span (`placeholders`).
    3. Verify and repair numbers, amounts and times (`facts.verification`).
    4. Match the source's final punctuation (`final_punctuation`).
    5. Restore letter case, spacing and typography (`restoration`).
    6. Insert tags (`tag_projection`), replace the sentinels, and escape the text.

    All steps edit one EditBuffer, so that alignment links can be mapped to the final text.
    """

    def __init__(self, bundle: Bundle, task: ModelTask, decoding: DecodingParams) -> None:
        self._tokenizer = bundle.tokenizer
        self._target_language = ""
        if task.language_pair:
            self._target_language = task.language_pair.target.partition("_")[0]
        language_pair = task.language_pair or UNDETERMINED_PAIR
        self._source_conventions = get_locale_conventions(language_pair.source)
        self._target_conventions = get_locale_conventions(language_pair.target)
        # A repair must not undo the text or the minimum length that the request asks for.
        constraints = decoding.constraints
        has_forced_text = bool(constraints and (constraints.prefix or constraints.required))
        self._allows_repairs = decoding.min_length <= 1 and not has_forced_text

    def postprocess_output(
        self,
        output: DetokenizedOutput,
        segment: PreprocessedSegment,
        tagged_phrase_translations: Mapping[Span, str],
    ) -> PostprocessResult:
        """Return the translation of `segment` that results from the model's `output`.

        Args:
            output: One hypothesis for `segment`.
            segment: The preprocessed source.
            tagged_phrase_translations: For the spans of `segment.find_tagged_phrase_spans()`, the
                model's translation of each in isolation. They improve word alignment, and may be
                omitted.
        """
        edit_buffer = self._repair_model_output(output, segment)
        source_text = build_source_with_sentinels(segment)

        def build_aligner() -> WordAligner:
            attention_links = (
                (link.source_span, edit_buffer.map_to_edited(link.target_span))
                for link in output.alignment_links
            )
            return WordAligner(
                source_text, edit_buffer.text, attention_links, tagged_phrase_translations
            )

        is_span_repaired = False
        if segment.placeholder_spans or "<x" in edit_buffer.text:
            is_span_repaired = replace_placeholders_with_sentinels(
                edit_buffer, segment, build_aligner
            )
            edit_buffer.apply_edits(restoration.restore_facts(edit_buffer.text, segment))

        fact_check = self._repair_facts(edit_buffer, segment)

        if self._allows_repairs and not output.hypothesis.is_truncated:
            punctuation_edits = repair_final_punctuation(
                source_text=segment.text,
                target_text=edit_buffer.text,
                source_language=segment.block.language,
                target_language=self._target_language,
            )
            edit_buffer.apply_edits(punctuation_edits)

        edit_buffer.apply_edits(restoration.restore_case_and_spacing(edit_buffer.text, segment))
        if segment.differs_from_source:
            edit_buffer.apply_edits(restoration.restore_typography(edit_buffer.text, segment))
        if segment.is_clause:
            edit_buffer.apply_edits(self._format_as_clause(edit_buffer.text, segment))

        edit_buffer.apply_edits(
            _restore_markup(edit_buffer.text, source_text, segment, build_aligner)
        )

        translation = DetokenizedOutput(
            hypothesis=output.hypothesis,
            text=edit_buffer.text,
            pieces=output.pieces,
            alignment_links=_map_alignment_links(output, segment, edit_buffer),
        )
        return PostprocessResult(translation, is_span_repaired, fact_check)

    def compute_stable_prefix(self, stable_tokens: list[int], segment: PreprocessedSegment) -> str:
        """Return a prefix of the final translation of any output that starts with `stable_tokens`.

        It ends before the first text that a repair could change, so it is safe to stream.
        """
        if not can_stream_prefix(segment):
            return ""
        token_count = compute_repetition_free_length(stable_tokens)
        if self._tokenizer.unk_id in stable_tokens:
            token_count = min(token_count, stable_tokens.index(self._tokenizer.unk_id))
        text = self._tokenizer.decode(stable_tokens[:token_count])
        stable_text = UNSTABLE_TEXT_START.split(text, maxsplit=1)[0]
        return stable_text.rstrip().rstrip(FINAL_PUNCTUATION_CHARACTERS)

    def _repair_model_output(
        self, output: DetokenizedOutput, segment: PreprocessedSegment
    ) -> EditBuffer:
        edit_buffer = EditBuffer(output.text)
        tokens = output.hypothesis.tokens
        tokenizer = self._tokenizer
        if self._allows_repairs:
            edit_buffer.apply_edits(repairs.remove_repetitions(tokens, segment.tokens, tokenizer))
        # The offsets of the tokens are valid only in the unedited text.
        if self._target_language == "de" and edit_buffer.text == output.text:
            edit_buffer.apply_edits(repairs.restore_umlauts(tokens, output.text, tokenizer))
        edit_buffer.apply_edits(repairs.normalize_whitespace(edit_buffer.text))
        if not edit_buffer.text.strip():  # The untranslated source is better than no text.
            edit_buffer.apply_edits([TextEdit(0, len(edit_buffer.text), segment.text)])
        return edit_buffer

    def _repair_facts(
        self, edit_buffer: EditBuffer, segment: PreprocessedSegment
    ) -> FactCheckResult:
        """Verify the facts, apply the repairs if allowed, and return the errors that remain."""
        source_text, source_facts = segment.source_facts
        result = verify_facts(
            source_facts=source_facts,
            source_text=source_text,
            output_text=edit_buffer.text,
            source_conventions=self._source_conventions,
            target_conventions=self._target_conventions,
        )
        if not self._allows_repairs:
            return result
        edit_buffer.apply_edits(result.repair_edits + result.style_edits)
        return FactCheckResult(
            missing_facts=result.missing_facts, hallucinated_facts=result.hallucinated_facts
        )

    def _format_as_clause(self, text: str, segment: PreprocessedSegment) -> Iterator[TextEdit]:
        """Remove the initial capital and the final period that the model adds to a clause."""
        first_word = text.partition(" ")[0].rstrip(",")
        # A word that is a single token in lower case is assumed not to be a noun or a name.
        is_common_word = len(self._tokenizer.encode(first_word.lower())) == 2  # Including EOS.
        has_added_capital = segment.text[0].islower() and first_word.istitle()
        if self._allows_repairs and has_added_capital and is_common_word:
            yield TextEdit(0, 1, first_word[0].lower())
        if text[1:].endswith(".") and segment.text[-1].isalnum():
            yield TextEdit(len(text) - 1, len(text), "")


def can_stream_prefix(segment: SourceSegment) -> bool:
    """Return whether the start of the segment's translation is known before decoding finishes."""
    if not isinstance(segment, PreprocessedSegment):
        return True
    return not (
        segment.differs_from_source
        or segment.placeholder_spans
        or segment.is_html
        or segment.is_clause
        or segment.source_facts.facts
        or segment.block.escaped_quotes
        or segment.normalized_text.isupper()
    )


def _restore_markup(
    text: str,
    source_text: str,
    segment: PreprocessedSegment,
    build_aligner: Callable[[], WordAligner],
) -> Iterator[TextEdit]:
    """Yield the last round of edits. As it is one round, no inserted tag or span is escaped."""
    if segment.tag_tree:
        yield from project_tags(segment.tag_tree, len(text), build_aligner())
    if segment.special_whitespace:
        yield from project_whitespace(segment.special_whitespace, source_text, text)
    if segment.placeholder_spans:
        yield from restoration.restore_placeholder_spans(text, segment)
    if segment.is_html:
        yield from restoration.escape_html(text, segment)
    if segment.block.escaped_quotes:
        yield from restoration.escape_quotes(text, segment)


def _map_alignment_links(
    output: DetokenizedOutput, segment: PreprocessedSegment, edit_buffer: EditBuffer
) -> list[AlignmentLink]:
    """Map the links to the request's text and the final text, omitting those of deleted tokens."""
    links = []
    for link in output.alignment_links:
        start, end = edit_buffer.map_to_edited(link.target_span)
        if start < end:
            source_span = segment.map_to_source(link.source_span)
            links.append(AlignmentLink(source_span, (start, end), link.weight))
    return links
