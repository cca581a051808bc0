"""Detects the one source language of a request whose `source_language` is "auto"."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice

import regex

from dragoman.errors import InvalidArgument
from dragoman.text.language_id.identifier import (
    MAX_IDENTIFIED_CHARACTERS,
    NO_LANGUAGE_CODE,
    compute_language_probabilities,
    get_most_probable_language,
)
from dragoman.text.language_id.sentence_classifier import WORD
from dragoman.text.markup.plain_text import parse_plain_text_blocks
from dragoman.text.markup.tokens import TextBlock, check_markup_count, render_block
from dragoman.text.patterns.protected_spans import PROTECTED_SPAN_PATTERN

MAX_SAMPLE_SENTENCES = 100
MAX_SAMPLE_CHARACTERS = MAX_SAMPLE_SENTENCES * MAX_IDENTIFIED_CHARACTERS
# An unexpected language gets the request rejected, so it needs more evidence than an expected one.
MIN_EXPECTED_PROBABILITY = 0.15
MIN_UNEXPECTED_PROBABILITY = 0.5
# The odds of the detected language against every other expected language.
MIN_EXPECTED_ODDS = 5
MIN_UNEXPECTED_ODDS = 100
# Text up to and including its terminators. This is approximate, as the exact rules for splitting
# depend on the language that is being detected.
SENTENCE = regex.compile(r"\P{Sentence_Terminal}+\p{Sentence_Terminal}*")


def detect_source_language(
    texts: Iterable[str], is_html: bool, source_codes: Collection[str], target_code: str
) -> str | None:
    """Return the code of the language that most of `texts` is in, or None if that is unclear.

    Each of the first MAX_SAMPLE_SENTENCES sentences votes with its length. Sentences in
    `target_code` pass through whatever the source is, so it wins only if nothing else has a vote.

    Args:
        texts: The request's texts.
        is_html: Whether they are HTML.
        source_codes: The languages that can be translated, which need less evidence.
        target_code: The requested target language, or "".
    """
    sample = list(islice(_iter_sentences(texts, is_html), MAX_SAMPLE_SENTENCES))
    votes = Counter[str]()
    for sentence in sample:
        if code := _identify_language(sentence, source_codes):
            votes[code] += len(sentence)
    if not votes:  # Labels that are too short one by one may be enough together.
        return _identify_language(" ".join(sample), source_codes) if sample else None
    return max(votes, key=lambda code: (code != target_code, votes[code]))


def _identify_language(sentence: str, source_codes: Collection[str]) -> str | None:
    """Return the language of `sentence`, or None if the evidence is below the thresholds."""
    probabilities = compute_language_probabilities(sentence)
    code = get_most_probable_language(probabilities)
    is_expected = code in source_codes
    min_probability = MIN_EXPECTED_PROBABILITY if is_expected else MIN_UNEXPECTED_PROBABILITY
    min_odds = MIN_EXPECTED_ODDS if is_expected else MIN_UNEXPECTED_ODDS
    if code == NO_LANGUAGE_CODE or probabilities[code] < min_probability:
        return None
    if not is_expected and all(word[0].isupper() for word in WORD.findall(sentence)):
        return None  # It may be a name.
    other_probabilities = (probabilities.get(other, 0) for other in source_codes if other != code)
    return code if probabilities[code] >= min_odds * max(other_probabilities, default=0) else None


def _iter_sentences(texts: Iterable[str], is_html: bool) -> Iterator[str]:
    """Yield the sentences of `texts`, without markup, code, addresses or format specifiers."""
    for text in texts:
        # A text that exceeds a limit is rejected later by the preprocessor, with its field path.
        with suppress(InvalidArgument):
            check_markup_count(text)
            for block in _parse_blocks(text, is_html):
                prose = render_block(text, block).text[:MAX_SAMPLE_CHARACTERS]
                sentences = SENTENCE.findall(PROTECTED_SPAN_PATTERN.sub(" ", prose))
                yield from (sentence.strip() for sentence in sentences if WORD.search(sentence))


def _parse_blocks(text: str, is_html: bool) -> Iterable[TextBlock]:
    if not is_html:
        return parse_plain_text_blocks(text, language="", joins_lines=False)
    from dragoman.text.markup.html import parse_html_blocks  # Slow to import.

    return parse_html_blocks(text, target_language=None)
