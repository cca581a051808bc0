"""Word alignment between a source sentence and its translation.

The score of a target word combines three signals: the model's attention, similar spelling (to the
source phrase, or to the translation of that phrase in isolation), and relative position.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping

import numpy as np
import regex

from dragoman.arrays import Float32Array
from dragoman.bundle.tokenizer import Span
from dragoman.text.linguistics.unspaced_scripts import UNSPACED_SCRIPTS
from dragoman.text.linguistics.word_lists import FUNCTION_WORDS

# A word with its numeric or apostrophe continuations ("dog", "1,250.50", "don't"), or else any one
# character but whitespace: a punctuation mark, or a character of an unspaced script ("東").
WORD_TOKEN = regex.compile(rf"(?V1)[\w--[{UNSPACED_SCRIPTS}]]++(?:['.,:-]\d++|'\pL++)*+|\S")
PUNCTUATION_OR_SYMBOL = regex.compile(r"[\pP\pS]")
QUOTE_NORMALIZATION_TABLE = str.maketrans(dict.fromkeys("“”„«»", '"'))

# A target word is aligned if the weighted sum of its signals exceeds ALIGNMENT_THRESHOLD.
ATTENTION_WEIGHT = 0.35
SPELLING_WEIGHT = 0.7
POSITION_WEIGHT = 0.3
ALIGNMENT_THRESHOLD = 0.57
# The position signal falls from 1 to 0 over this fraction of the sentence's length.
POSITION_WINDOW_FRACTION = 0.3
MIN_POSITION_SCORE = -0.5

# The spelling similarity of an inflected form or a compound. That of an equal word is 1.
PARTIAL_MATCH_SIMILARITY = 0.8
MIN_PARTIAL_MATCH_LENGTH = 3  # In letters.
MIN_STEM_LENGTH = 4  # In letters.


class WordTokens:
    """The words and punctuation marks of a text. A word index counts both.

    Attributes:
        starts: The character offset in `text` at which each token starts.
        ends: The character offset at which each token ends.
        normalized_forms: The text of each token, case-folded and with ASCII quotation marks.
        is_word: A boolean mask that is false for punctuation marks and symbols.
    """

    def __init__(self, text: str) -> None:
        matches = list(WORD_TOKEN.finditer(text))
        self.text = text
        self.starts: list[int] = [match.start() for match in matches]
        self.ends: list[int] = [match.end() for match in matches]
        self.normalized_forms = [
            match[0].casefold().translate(QUOTE_NORMALIZATION_TABLE) for match in matches
        ]
        self.is_word = np.array(
            [not PUNCTUATION_OR_SYMBOL.match(match[0]) for match in matches], bool
        )

    def __len__(self) -> int:
        return len(self.normalized_forms)

    def get_span(self, index: int) -> Span:
        return self.starts[index], self.ends[index]

    def get_overlapping_indices(self, start: int, end: int) -> range:
        """Return the indices of the tokens that overlap `text[start:end]`."""
        stop_index = bisect_left(self.starts, end) if start < end else 0
        return range(bisect_right(self.ends, start), stop_index)

    def get_overlapping_forms(self, start: int, end: int) -> list[str]:
        """Return the normalized forms of the tokens that overlap `text[start:end]`."""
        indices = self.get_overlapping_indices(start, end)
        return self.normalized_forms[indices.start : indices.stop]

    def has_word(self, start: int, end: int) -> bool:
        """Return whether `text[start:end]` overlaps a token that is not punctuation or a symbol."""
        indices = self.get_overlapping_indices(start, end)
        return bool(self.is_word[indices.start : indices.stop].any())

    def find_phrase(self, phrase_forms: list[str]) -> list[slice]:
        """Return the word indices of each occurrence of the sequence `phrase_forms`."""
        if not phrase_forms:
            return []
        windows = (slice(index, index + len(phrase_forms)) for index in range(len(self)))
        return [window for window in windows if self.normalized_forms[window] == phrase_forms]


class WordAligner:
    """Scores the words of a translation against character spans of its source.

    Every array that it returns has the shape [len(target_words)].

    Args:
        source_text: The model's input.
        target_text: Its translation.
        attention_links: For each output token, the span of the source token that it attended to,
            and its own span in `target_text`. Empty for a model without attention.
        tagged_phrase_translations: By source span, the model's translation of it in isolation.
    """

    def __init__(
        self,
        source_text: str,
        target_text: str,
        attention_links: Iterable[tuple[Span, Span]],
        tagged_phrase_translations: Mapping[Span, str],
    ) -> None:
        self.source_words = WordTokens(source_text)
        self.target_words = WordTokens(target_text)
        self._tagged_phrase_translations = tagged_phrase_translations
        target_count = len(self.target_words)
        # [target word, source word]: the fraction of the target word's links to the source word.
        self._attention = np.zeros((target_count, len(self.source_words)), np.float32)
        for source_span, target_span in attention_links:
            rows = self.target_words.get_overlapping_indices(*target_span)
            columns = self.source_words.get_overlapping_indices(*source_span)
            self._attention[rows.start : rows.stop, columns.start : columns.stop] += 1
        self._attention /= np.maximum(self._attention.sum(1, keepdims=True), 1)
        self._relative_positions = (np.arange(target_count) + 0.5) / max(1, target_count)
        self._best_target_index_cache: dict[int, int] = {}

    def compute_alignment_scores(self, source_span: Span) -> Float32Array:
        """Return each target word's score: positive if it likely translates part of the span."""
        source_indices = self.source_words.get_overlapping_indices(*source_span)
        source_count = max(1, len(self.source_words))
        distance = np.maximum(
            source_indices.start / source_count - self._relative_positions,
            self._relative_positions - source_indices.stop / source_count,
        )
        position_scores = np.clip(1 - distance / POSITION_WINDOW_FRACTION, MIN_POSITION_SCORE, 1)
        scores = self.compute_evidence(source_span)
        scores += POSITION_WEIGHT * position_scores - ALIGNMENT_THRESHOLD

        # If the phrase or its translation occurs verbatim exactly once, only that match is aligned.
        source_forms = self.source_words.get_overlapping_forms(*source_span)
        for phrase_forms in source_forms, self._get_phrase_translation_forms(source_span):
            occurrences = self.target_words.find_phrase(phrase_forms)
            if len(occurrences) == 1 and scores[occurrences[0]].mean() > 0:
                scores = np.minimum(scores, 0) - 1
                scores[occurrences[0]] = 1
                break
        return scores

    def compute_evidence(self, source_span: Span) -> Float32Array:
        """Return each target word's score from attention and spelling, without its position."""
        columns = self.source_words.get_overlapping_indices(*source_span)
        attention = self._attention[:, columns.start : columns.stop].sum(1)
        word_attention = attention * self.target_words.is_word
        similarity = self.compute_spelling_similarity(source_span)
        evidence = ATTENTION_WEIGHT * word_attention + SPELLING_WEIGHT * similarity
        return np.asarray(evidence, np.float32)

    def compute_spelling_similarity(self, source_span: Span) -> Float32Array:
        """Return each target word's similarity, from 0 to 1, to the span's candidate forms."""
        candidate_forms = self.get_candidate_forms(source_span)
        target_forms = self.target_words.normalized_forms
        similarities = [_compute_similarity(form, candidate_forms) for form in target_forms]
        return np.array(similarities, np.float32)

    def find_compound_candidates(self, source_span: Span) -> list[int]:
        """Return the target word indices that match the span's phrase translation.

        The result is empty unless the phrase translation is one word. Its short words, such as an
        article, are not counted.
        """
        phrase_forms = self._get_phrase_translation_forms(source_span)
        long_forms = {form for form in phrase_forms if len(form) >= MIN_STEM_LENGTH}
        if len(long_forms) != 1:
            return []
        return [
            index
            for index, form in enumerate(self.target_words.normalized_forms)
            if _compute_similarity(form, long_forms)
        ]

    def get_candidate_forms(self, source_span: Span) -> set[str]:
        """Return the normalized words of `source_span` and of its phrase translation."""
        return {
            *self.source_words.get_overlapping_forms(*source_span),
            *self._get_phrase_translation_forms(source_span),
        }

    def find_best_target_index(self, source_index: int) -> int:
        """Return the index of the target word that aligns best with the word `source_index`."""
        if source_index not in self._best_target_index_cache:
            scores = self.compute_alignment_scores(self.source_words.get_span(source_index))
            self._best_target_index_cache[source_index] = int(scores.argmax())
        return self._best_target_index_cache[source_index]

    def _get_phrase_translation_forms(self, source_span: Span) -> list[str]:
        return WordTokens(self._tagged_phrase_translations.get(source_span, "")).normalized_forms


def _compute_similarity(form: str, candidate_forms: set[str]) -> float:
    """Return 1 for an exact match, PARTIAL_MATCH_SIMILARITY for a partial one, or else 0."""
    if form in candidate_forms:
        return 1
    if len(form) < MIN_PARTIAL_MATCH_LENGTH:
        return 0
    for candidate in candidate_forms:
        if len(candidate) < MIN_PARTIAL_MATCH_LENGTH:
            continue
        # An inflection changes the last letter, or adds one or two.
        if form[:-1] == candidate[:-1]:
            return PARTIAL_MATCH_SIMILARITY
        if candidate in (form[:-1], form[:-2]) and candidate not in FUNCTION_WORDS:
            return PARTIAL_MATCH_SIMILARITY
        # A compound contains the candidate, perhaps without its last two letters.
        stem = candidate[: max(MIN_STEM_LENGTH, len(candidate) - 2)]
        if len(stem) >= MIN_STEM_LENGTH and stem in form:
            return PARTIAL_MATCH_SIMILARITY
    return 0
