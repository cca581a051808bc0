"""Decides whether a sentence is in the target language, or in a third language.

A source sentence that passes through untranslated is a silent error, so every rule here requires
strong evidence, and a sentence without it is treated as being in the source language.
"""

import re
import sys
from functools import lru_cache
from itertools import filterfalse
from typing import NamedTuple

import regex

from dragoman.text.language_id.identifier import (
    NO_LANGUAGE_CODE,
    compute_language_probabilities,
    get_identifiable_languages,
    get_language_code,
    get_most_probable_language,
)

# Frequent in English and rare as words of other languages, unlike "in", "was", "to" or "of".
ENGLISH_MARKER_WORDS = """the and that with this from have you your they their them were would which
    there been what when who about said could should its it's she his our not after than into
    these those because how does did if it""".split()  # noqa: SIM905
# One of those as a whole word. A capitalized one counts only at the start of the sentence, as a
# later one is usually part of a name or a title: "The dog" matches, and "Visit The Hague" does not.
ENGLISH_MARKER = re.compile(
    rf"(?<![^ ])(?:{'|'.join(ENGLISH_MARKER_WORDS)})(?![\w-])"
    rf"|^(?:{'|'.join(map(str.capitalize, ENGLISH_MARKER_WORDS))})(?![\w-])"
)
# A letter, then letters, combining marks, apostrophes and hyphens: "l'arc-en-ciel".
WORD = regex.compile(r"\pL[\pL\pM'-]*")
# A short lowercase word between capitalized ones: the "zu " of "Universität zu Köln", and the "von
# der " of "Ursula von der Leyen".
NAME_PARTICLES = regex.compile(r"(?<=\b\p{Lu}\S* )(?:v[ao]n )?\p{Ll}{1,3} (?=\p{Lu})")
# Two adjacent non-Latin letters, as in "東京". A single one may be a symbol, such as "π".
NON_LATIN_WORD = regex.compile(r"(?:(?![\p{Latin}\p{Common}])\pL\pM*){2}")
CASELESS_LETTER = regex.compile(r"\p{Lo}")
# A sentence is too short to separate the members of a group.
CONFUSABLE_GROUPS = ({"bs", "hr", "sr"}, {"id", "ms"}, {"da", "nn", "no"})

MIN_WORD_COUNT = 2
MAX_CHECKED_WORDS = 64


class EvidenceThresholds(NamedTuple):
    """The evidence needed that a sentence is in another language than the source language."""

    min_probability: float  # Of that language.
    min_odds: float  # Of that language against the source language.


# Calibrated on dev and training sets; `python -m load.studies.language_identification`
# measures the result.
TARGET_LANGUAGE_THRESHOLDS = EvidenceThresholds(min_probability=0.15, min_odds=20)
THIRD_LANGUAGE_THRESHOLDS = EvidenceThresholds(min_probability=0.5, min_odds=100)
# The target language is more likely than a third one, such as Luxembourgish for German.
TARGET_PRIOR_ODDS = 4
# The odds against the source language that must remain once names are removed.
MIN_COMMON_WORD_ODDS = 2
# The odds for the source language, against the target language, that make one word a source word.
MIN_SOURCE_WORD_ODDS = 8
# A sentence that passes through may have this fraction of source words.
MAX_LOAN_WORD_FRACTION = 0.125


class ForeignLanguage(NamedTuple):
    """The language of a sentence that is not in the source language."""

    code: str
    # True only if the whole sentence is in the target language. Otherwise it is to be flagged.
    can_pass_through: bool


class SentenceLanguageClassifier:
    """Identifies the sentences that are not in the source language of one language pair.

    Its methods always return None unless py3langid supports both `source_tag` and `target_tag`.
    """

    def __init__(self, source_tag: str, target_tag: str) -> None:
        self._source_code = get_language_code(source_tag)
        self._target_code = get_language_code(target_tag)
        self._source_group = _get_confusable_group(self._source_code)

    def classify_sentence(self, sentence: str) -> ForeignLanguage | None:
        """Return the language of `sentence`, or None if it may be the source language."""
        if sentence.isupper():
            sentence = sentence.capitalize()
        if self._source_code == "en" and ENGLISH_MARKER.search(sentence):
            return None
        words = WORD.findall(sentence)[:MAX_CHECKED_WORDS]
        distinct_word_count = len(set(map(str.lower, words)))
        if distinct_word_count < MIN_WORD_COUNT and not NON_LATIN_WORD.search(sentence):
            return None
        if not self._is_pair_supported():
            return None
        probabilities = compute_language_probabilities(sentence)
        code = get_most_probable_language(probabilities)
        if TARGET_PRIOR_ODDS * probabilities[self._target_code] > probabilities[code]:
            code = self._target_code
        if code == NO_LANGUAGE_CODE or code in self._source_group:
            return None
        is_target = code == self._target_code
        thresholds = TARGET_LANGUAGE_THRESHOLDS if is_target else THIRD_LANGUAGE_THRESHOLDS
        if probabilities[code] < thresholds.min_probability:
            return None
        if probabilities[code] < thresholds.min_odds * probabilities[self._source_code]:
            return None
        if self._is_explained_by_names(words, code):
            return None
        return ForeignLanguage(code, can_pass_through=is_target and not self._is_mixed(words))

    def classify_out_of_vocabulary_sentence(self, sentence: str) -> ForeignLanguage | None:
        """Classify a sentence whose words are all out of the translation model's vocabulary.

        A non-Latin script is evidence in itself, so the most probable language needs no threshold.
        A Latin word with a rare letter is usually a name, and gets the normal rules.
        """
        if not NON_LATIN_WORD.search(sentence):
            return self.classify_sentence(sentence)
        if not self._is_pair_supported():
            return None
        probabilities = compute_language_probabilities(sentence)
        del probabilities[NO_LANGUAGE_CODE]
        code = get_most_probable_language(probabilities)
        if code in self._source_group:
            return None
        return ForeignLanguage(code, can_pass_through=code == self._target_code)

    def _is_pair_supported(self) -> bool:
        return {self._source_code, self._target_code} <= get_identifiable_languages()

    def _is_explained_by_names(self, words: list[str], code: str) -> bool:
        """Return whether the evidence for `code` may come from names alone.

        "Schäuble and Müller resign" looks German as a whole, and English in its common words.
        A sentence with no common words may be one name: it is never in a third language, and is
        in the target language only if it starts and ends in it.
        """
        if common_words := _list_common_words(words):
            odds = _compute_odds(" ".join(common_words), code, self._source_code)
            return odds < MIN_COMMON_WORD_ODDS
        if code != self._target_code:
            return True
        edge_odds = (
            _compute_word_odds(word, code, self._source_code) for word in (words[0], words[-1])
        )
        return min(edge_odds) < MIN_COMMON_WORD_ODDS

    def _is_mixed(self, words: list[str]) -> bool:
        """Return whether a target sentence has source words: "Select Änderungen übernehmen"."""
        checked_words = words
        if _list_common_words(words):
            checked_words = [words[0], *filterfalse(_is_capitalized, words[1:])]
        source_words = [
            word
            for word in checked_words
            if _compute_word_odds(word, self._source_code, self._target_code) > MIN_SOURCE_WORD_ODDS
        ]
        # In a script without spaces, one "word" can be a whole clause.
        if any(map(CASELESS_LETTER.search, source_words)):
            return True
        return len(source_words) > MAX_LOAN_WORD_FRACTION * len(checked_words)


def _list_common_words(words: list[str]) -> list[str]:
    """List the words that are not capitalized and are not particles within a name."""
    without_particles = NAME_PARTICLES.sub("", " ".join(words))
    return list(filterfalse(_is_capitalized, without_particles.split()))


def _is_capitalized(word: str) -> bool:
    return word[0].isupper()


def _compute_odds(text: str, code: str, other_code: str) -> float:
    """Return how many times more probable `text` is in `code` than in `other_code`."""
    probabilities = compute_language_probabilities(text.lower())
    return probabilities[code] / max(probabilities[other_code], sys.float_info.min)


@lru_cache(maxsize=4096)
def _compute_word_odds(word: str, code: str, other_code: str) -> float:
    return _compute_odds(word, code, other_code)


def _get_confusable_group(code: str) -> set[str]:
    return next((group for group in CONFUSABLE_GROUPS if code in group), {code})
