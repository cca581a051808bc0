"""The adequacy check, which detects omissions, additions and hallucinations in an output.

It uses the length ratio and the model's lexicon or, for a model without one, attention coverage.
The result is a risk score, scaled so that it is RISK_FLAG_THRESHOLD at any of the thresholds.
They are set so that under 1% of the human references of newstest2013 reach it. Of two outputs, the
one with the lower risk is better.
"""

import math
from collections.abc import Iterable, Sequence

from dragoman.bundle.lexicon import Lexicon, build_search_text, split_words
from dragoman.bundle.loader import Bundle
from dragoman.bundle.manifest import LanguagePair
from dragoman.text.quality.flags import compute_weighted_length

RISK_FLAG_THRESHOLD = 1.0
NEGLIGIBLE_RISK = 0.5  # Risks below this are treated as equal.

# Additive smoothing, so that a difference of one word does not dominate the score of a short text.
SMOOTHING_CHARACTERS = 10
SMOOTHING_WORDS = 4

# Evidence is a score per word: positive if the other text has its translation, and negative if
# not. A gap is the run of consecutive words with the most negative sum.

# With a lexicon. An output is unrelated if the evidence against it, divided by the square root of
# the word count, reaches UNRELATED_THRESHOLD.
UNRELATED_THRESHOLD = 3.3
# It omits or adds text if the log length ratio, plus GAP_WEIGHT times the evidence of a gap,
# reaches one of these.
OMISSION_THRESHOLD = 0.6
ADDITION_THRESHOLD = 0.9
GAP_WEIGHT = 0.027
# Below this length deficit, an output is unusually long, and is also checked for added text.
MIN_TYPICAL_LENGTH_DEFICIT = -0.15

# With attention. A source token is uncovered if its total attention is less than this.
MIN_TOKEN_COVERAGE = 0.15
UNCOVERED_FRACTION_THRESHOLD = 0.4
ATTENTION_OMISSION_THRESHOLD = 0.5
UNCOVERED_TOKEN_WEIGHT = 0.04
ATTENTION_DEFICIT_THRESHOLD = 0.35  # As a fraction of the typical attention to the text.
# Characters per character of English, in WMT's news test sets.
LENGTH_RATIOS_TO_ENGLISH = {"en": 1.0, "de": 1.12, "fr": 1.15}
DEFAULT_LENGTH_RATIO = 0.8  # Low enough that a terse language is not flagged for omission.


class AdequacyChecker:
    """Scores the adequacy of one model's outputs for one language pair."""

    def __init__(self, bundle: Bundle, language_pair: LanguagePair) -> None:
        self._lexicon = bundle.lexicon
        self._text_attention = bundle.manifest.text_attention
        source_ratio = LENGTH_RATIOS_TO_ENGLISH.get(language_pair.source.partition("_")[0])
        target_ratio = LENGTH_RATIOS_TO_ENGLISH.get(language_pair.target.partition("_")[0])
        self._length_ratio = DEFAULT_LENGTH_RATIO
        if source_ratio and target_ratio:
            self._length_ratio = target_ratio / source_ratio

    def compute_risk(
        self,
        source_text: str,
        output_text: str,
        coverage: Sequence[float] = (),
        output_token_count: int = 0,
    ) -> float:
        """Return the risk that `output_text` is inadequate. RISK_FLAG_THRESHOLD or more is flagged.

        Args:
            source_text: The model's input.
            output_text: The model's output, which must not be empty.
            coverage: For each source token, its attention summed over the output tokens, if known.
                It is unused if the model has a lexicon.
            output_token_count: The number of output tokens that `coverage` is summed over.
        """
        if self._lexicon:
            return compute_lexical_risk(self._lexicon, source_text, output_text)
        expected_length = self._length_ratio * compute_weighted_length(source_text)
        deficit = _compute_length_deficit(expected_length, compute_weighted_length(output_text))
        if not coverage:
            return deficit / OMISSION_THRESHOLD
        evidence = [1 if attention >= MIN_TOKEN_COVERAGE else -1 for attention in coverage]
        uncovered_fraction = evidence.count(-1) / (len(evidence) + SMOOTHING_WORDS)
        deficit += UNCOVERED_TOKEN_WEIGHT * _compute_max_gap(evidence)
        attention_deficit = self._compute_attention_deficit(coverage, output_token_count)
        return max(
            uncovered_fraction / UNCOVERED_FRACTION_THRESHOLD,
            deficit / ATTENTION_OMISSION_THRESHOLD,
            attention_deficit / ATTENTION_DEFICIT_THRESHOLD,
        )

    def _compute_attention_deficit(self, coverage: Sequence[float], token_count: int) -> float:
        """Return the fraction by which the attention to the source is below the model's typical.

        A model that hallucinates attends to the EOS token instead of the source text.
        """
        if not self._text_attention:
            return 0
        expected_total = self._text_attention * token_count
        smoothing = self._text_attention * SMOOTHING_WORDS
        return (expected_total - sum(coverage)) / (expected_total + smoothing)


def compute_lexical_risk(lexicon: Lexicon, source_text: str, output_text: str) -> float:
    """Return the greatest of the risks that `output_text` is unrelated, omits or adds text."""
    source_words = split_words(source_text)
    output_words = split_words(output_text)
    source_evidence = lexicon.source_table.compute_evidence(
        source_words, build_search_text(output_words)
    )
    length_deficit = _compute_length_deficit(
        lexicon.length_ratio * len(source_text), len(output_text)
    )
    deficit = length_deficit + GAP_WEIGHT * _compute_max_gap(source_evidence)
    is_covered = sum(source_evidence) > 0 and deficit / OMISSION_THRESHOLD < NEGLIGIBLE_RISK
    if is_covered and length_deficit > MIN_TYPICAL_LENGTH_DEFICIT:  # True of most outputs.
        return deficit / OMISSION_THRESHOLD

    output_evidence = lexicon.target_table.compute_evidence(
        output_words, build_search_text(source_words)
    )
    word_count = len(source_words) + len(output_words) + SMOOTHING_WORDS
    unrelatedness = -(sum(source_evidence) + sum(output_evidence)) / math.sqrt(word_count)
    # A paraphrase leaves a gap on both sides, and the two cancel out.
    deficit -= GAP_WEIGHT * _compute_max_gap(output_evidence)
    return max(
        unrelatedness / UNRELATED_THRESHOLD,
        deficit / OMISSION_THRESHOLD,
        -deficit / ADDITION_THRESHOLD,
    )


def _compute_length_deficit(expected_length: float, actual_length: int) -> float:
    """Return the smoothed log ratio of the lengths, which is positive if the output is short."""
    smoothed_expected = expected_length + SMOOTHING_CHARACTERS
    smoothed_actual = actual_length + SMOOTHING_CHARACTERS
    return math.log(smoothed_expected / smoothed_actual)


def _compute_max_gap(evidence: Iterable[float]) -> float:
    """Return the greatest total evidence against any run of consecutive words or tokens."""
    max_gap = 0.0
    gap = 0.0
    for value in evidence:
        gap -= value
        if gap < 0:
            gap = 0.0
        elif gap > max_gap:
            max_gap = gap
    return max_gap
