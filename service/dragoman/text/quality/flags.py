"""Quality flags, and the checks that run on the model's output before postprocessing.

`DecodingPass` sets the other flags.
"""

from collections.abc import Iterator
from enum import Enum, auto

import regex

from dragoman.bundle.loader import Bundle
from dragoman.decoding.results import DecodeResult
from dragoman.text.quality.repetition import find_repetitions

# The accepted range of the output's weighted length, as a multiple of the source's. The upper bound
# is extended by LENGTH_TOLERANCE_CHARACTERS, and the lower bound by half of that.
MIN_LENGTH_RATIO = 0.7
MAX_LENGTH_RATIO = 1.7
LENGTH_TOLERANCE_CHARACTERS = 15

# One character of Chinese, Japanese or Korean: "狗", "の", "한".
CJK_CHARACTER = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}]")
FIRST_CJK_CHARACTER = "\u1100"
CJK_CHARACTER_WEIGHT = 3  # One carries about as much information as this many Latin letters.

# An output is untranslated if it has this fraction of the source's lower-case words, and the source
# has at least MIN_COPY_CHECK_WORDS of them.
MIN_COPIED_WORD_FRACTION = 0.7
MIN_COPY_CHECK_WORDS = 4


class QualityFlag(Enum):
    """Mirrors the proto's `Flag` enum, which documents the members. They are matched by name."""

    EMPTY = auto()
    CUT_OFF = auto()
    REPEATED = auto()
    SOURCE_TOO_LONG = auto()
    CONSTRAINT_UNMET = auto()
    UNPROVED = auto()
    UNKNOWN_PIECE = auto()
    TOO_SHORT = auto()
    TOO_LONG = auto()
    UNTRANSLATED = auto()
    NUMBER_CHANGED = auto()
    SPAN_REPAIRED = auto()
    LOW_COVERAGE = auto()
    WRONG_LANGUAGE = auto()


def compute_output_flags(
    bundle: Bundle, source_tokens: list[int], result: DecodeResult, output_text: str
) -> set[QualityFlag]:
    """Return the flags that apply to any task, for the source and the best hypothesis.

    `output_text` is the decoded text of `result.hypotheses[0]`.
    """
    hypothesis = result.hypotheses[0]
    flags = set(compute_source_flags(bundle, source_tokens))
    if not output_text.strip():
        flags.add(QualityFlag.EMPTY)
    if hypothesis.is_truncated:
        flags.add(QualityFlag.CUT_OFF)
    if find_repetitions(hypothesis.tokens, source_tokens, bundle.tokenizer):
        flags.add(QualityFlag.REPEATED)
    if hypothesis.unmet_constraints:
        flags.add(QualityFlag.CONSTRAINT_UNMET)
    if result.is_proved_optimal is False:  # It is None if the search attempts no proof.
        flags.add(QualityFlag.UNPROVED)
    if bundle.tokenizer.unk_id in hypothesis.tokens:
        flags.add(QualityFlag.UNKNOWN_PIECE)
    return flags


def compute_source_flags(bundle: Bundle, source_tokens: list[int]) -> Iterator[QualityFlag]:
    """Yield the flags for a source that exceeds the trained length or has an unknown token."""
    if len(source_tokens) > bundle.manifest.trained_length:
        yield QualityFlag.SOURCE_TOO_LONG
    if bundle.tokenizer.unk_id in source_tokens:
        yield QualityFlag.UNKNOWN_PIECE


def compute_translation_flags(source_text: str, output_text: str) -> Iterator[QualityFlag]:
    """Yield the flags that apply only to translation. Neither text may be empty."""
    source_length = compute_weighted_length(source_text)
    output_length = compute_weighted_length(output_text)
    if output_length < MIN_LENGTH_RATIO * source_length - LENGTH_TOLERANCE_CHARACTERS / 2:
        yield QualityFlag.TOO_SHORT
    if output_length > MAX_LENGTH_RATIO * source_length + LENGTH_TOLERANCE_CHARACTERS:
        yield QualityFlag.TOO_LONG
    if _is_untranslated(source_text, output_text):
        yield QualityFlag.UNTRANSLATED


def compute_weighted_length(text: str) -> int:
    """Return the length of a non-empty `text`, with CJK_CHARACTER_WEIGHT for a CJK character."""
    if max(text) < FIRST_CJK_CHARACTER:
        return len(text)
    return len(text) + (CJK_CHARACTER_WEIGHT - 1) * len(CJK_CHARACTER.findall(text))


def _is_untranslated(source_text: str, output_text: str) -> bool:
    if source_text.casefold() == output_text.casefold():
        return any(map(str.isalpha, source_text))
    # A correct translation copies names, so only lower-case words are counted.
    source_words = list(filter(str.islower, source_text.split()))
    if len(source_words) < MIN_COPY_CHECK_WORDS:
        return False
    output_words = set(output_text.split())
    copied_count = sum(word in output_words for word in source_words)
    return copied_count >= MIN_COPIED_WORD_FRACTION * len(source_words)
