"""A Preprocessor that identifies each sentence's language, so that some can bypass the model."""

from bisect import bisect_right
from collections.abc import Iterator
from operator import itemgetter
from typing import Self, override

from dragoman.bundle.loader import Bundle
from dragoman.bundle.manifest import UNDETERMINED_PAIR
from dragoman.bundle.tasks import ModelTask
from dragoman.bundle.tokenizer import Span
from dragoman.decoding.params import ConstraintParams
from dragoman.text.language_id.sentence_classifier import (
    ForeignLanguage,
    SentenceLanguageClassifier,
)
from dragoman.text.preprocess.normalized_block import NormalizedBlock
from dragoman.text.preprocess.preprocessor import (
    LocatedPart,
    PreprocessOptions,
    Preprocessor,
    SourcePart,
)
from dragoman.text.preprocess.segment import PreprocessedSegment, SourceSegment
from dragoman.text.preprocess.segmentation import DECORATIVE_MASK_CHARACTER, MASK_CHARACTER
from dragoman.text.quality.flags import QualityFlag

# Bounds the work for each clause of a very long sentence.
MAX_PROSE_CHARACTERS = 2000


class PassThroughText(str):
    """A sentence that is copied to the output untranslated.

    It is a str, so it is handled like the literal text between sentences, in partial output too.

    Attributes:
        source_span: Its span in the source text.
        detected_language: The code of its language.
        flags: WRONG_LANGUAGE if that is not the target language, and otherwise empty.
    """

    source_span: Span
    detected_language: str
    flags: set[QualityFlag]

    @classmethod
    def from_source_span(
        cls, source_text: str, source_span: Span, language: ForeignLanguage
    ) -> Self:
        segment = cls(source_text[slice(*source_span)])
        segment.source_span = source_span
        segment.detected_language = language.code
        segment.flags = set() if language.can_pass_through else {QualityFlag.WRONG_LANGUAGE}
        return segment


class LanguageAwarePreprocessor(Preprocessor):
    """Yields a PassThroughText for a sentence in the target language or an unsupported script.

    Any other sentence that is not in the source language goes to the model, and
    `get_wrong_language` reports it. A raw request gets no language identification.
    """

    def __init__(
        self,
        bundle: Bundle,
        task: ModelTask,
        preprocess_options: PreprocessOptions,
        constraints: ConstraintParams | None,
    ) -> None:
        super().__init__(bundle, task, preprocess_options)
        pair = task.language_pair or UNDETERMINED_PAIR
        self._classifier = SentenceLanguageClassifier(pair.source, pair.target)
        # Only decoding can satisfy these, so they disable pass-through.
        self._has_phrase_constraints = bool(
            constraints and (constraints.prefix or constraints.required or constraints.banned)
        )
        # Keyed by id(), as a segment is unhashable. The reference keeps its id from being reused.
        self._wrong_languages: dict[int, tuple[SourceSegment, str]] = {}
        # The sentence spans of the last block that had a clause.
        self._cached_block: NormalizedBlock | None = None
        self._cached_sentence_spans: list[Span] = []

    def get_wrong_language(self, segment: SourceSegment) -> str | None:
        """Return the language of a segment from `preprocess_text`, unless it is the source's."""
        entry = self._wrong_languages.get(id(segment))
        return entry[1] if entry else None

    @override
    def preprocess_text(self, text: str, field: str) -> Iterator[SourcePart]:
        for part in super().preprocess_text(text, field):
            if not isinstance(part, PreprocessedSegment):
                yield part
                continue
            language = self._classify_segment(part)
            if not language:
                yield part
            elif language.can_pass_through and not self._has_phrase_constraints:
                yield PassThroughText.from_source_span(text, part.source_span, language)
            else:
                self._wrong_languages[id(part)] = (part, language.code)
                yield part

    @override
    def preprocess_wordless_segment(self, block: NormalizedBlock, span: Span) -> list[LocatedPart]:
        """Pass a foreign sentence through if all its words are masked as out of vocabulary."""
        language = None
        has_glossary_terms = any(term.target_text for term in block.get_protected_spans(span))
        if not has_glossary_terms:
            language = self._classifier.classify_out_of_vocabulary_sentence(_get_prose(block, span))
        if not language:
            return super().preprocess_wordless_segment(block, span)
        source_span = block.map_to_source(span)
        segment = PassThroughText.from_source_span(block.source_text, source_span, language)
        return [(source_span, segment)]

    def _classify_segment(self, segment: PreprocessedSegment) -> ForeignLanguage | None:
        """A clause gets the language of its whole sentence, as it may be too short to identify."""
        span = segment.normalized_span
        if segment.is_clause:
            span = self._find_enclosing_sentence(segment.block, span)
        return self._classifier.classify_sentence(_get_prose(segment.block, span))

    def _find_enclosing_sentence(self, block: NormalizedBlock, clause_span: Span) -> Span:
        if block is not self._cached_block:
            self._cached_block = block
            self._cached_sentence_spans = list(self.find_sentence_spans(block))
        index = bisect_right(self._cached_sentence_spans, clause_span[0], key=itemgetter(0)) - 1
        return self._cached_sentence_spans[index]


def _get_prose(block: NormalizedBlock, span: Span) -> str:
    """Return the text of `span` without URLs, code and the like, but with all its words."""
    start, end = span
    text = block.pattern_masked_text[start : min(end, start + MAX_PROSE_CHARACTERS)]
    return text.replace(MASK_CHARACTER, "").replace(DECORATIVE_MASK_CHARACTER, "").strip()
