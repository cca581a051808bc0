"""The termination check: premature EOS, repetition, truncation and bias to the empty output."""

import math
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from dragoman.analysis.diagnosis.attribution import Attribution
from dragoman.analysis.diagnosis.coverage import find_content_indices, find_omitted_indices
from dragoman.analysis.diagnosis.search_errors import (
    EMPTY_LABEL,
    OUTPUT_LABEL,
    REFERENCE_LABEL,
    AlternativeHypothesis,
)

# Both ratios are in characters, relative to the reference, or to the source if there is none.
# A shorter output is premature if it omits the source's last content word.
MIN_LENGTH_RATIO = 0.8
# A longer output is considered repetitive if it was truncated.
MAX_LENGTH_RATIO = 1.5


@dataclass(frozen=True)
class TerminationResult:
    """How one output ends.

    Attributes:
        pieces: The output's pieces, the last of which is EOS.
        eos_probabilities: The probability of EOS at the step of each piece.
        prefers_empty: Whether the output is empty, or the empty output has a higher
            log-probability.
    """

    pieces: list[str]
    eos_probabilities: Annotated[list[float], Field(serialization_alias="end_probabilities")]
    is_premature: Annotated[bool, Field(serialization_alias="early")]
    is_repetitive: Annotated[bool, Field(serialization_alias="looping")]
    is_truncated: Annotated[bool, Field(serialization_alias="cut_off")]
    prefers_empty: bool


def check_termination(
    attribution: Attribution, alternatives: dict[str, AlternativeHypothesis], source_language: str
) -> TerminationResult:
    """Classify how an output ends. `alternatives` is one element of `find_alternatives`."""
    output = alternatives[OUTPUT_LABEL]
    if REFERENCE_LABEL in alternatives:
        expected_length = len(alternatives[REFERENCE_LABEL].text)
    else:
        expected_length = len(" ".join(attribution.source_words))
    is_short = len(output.text) < MIN_LENGTH_RATIO * expected_length
    is_long = len(output.text) > MAX_LENGTH_RATIO * expected_length
    is_blank = not output.text.strip()
    is_truncated = "cut off" in output.flags

    content_indices = find_content_indices(attribution.source_words, source_language)
    omitted_indices = find_omitted_indices(attribution, source_language)
    omits_last_word = bool(content_indices) and content_indices[-1] in omitted_indices
    is_empty_more_probable = alternatives[EMPTY_LABEL].log_probability > output.log_probability
    hypothesis = attribution.traced_hypothesis
    return TerminationResult(
        pieces=list(hypothesis.pieces),
        eos_probabilities=list(map(math.exp, hypothesis.end_log_probabilities)),
        is_premature=not is_truncated and (is_blank or (is_short and omits_last_word)),
        is_repetitive="repeated" in output.flags or (is_truncated and is_long),
        is_truncated=is_truncated,
        prefers_empty=output.token_count == 0 or is_empty_more_probable,
    )
