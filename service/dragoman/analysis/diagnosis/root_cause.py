"""The decision rules that map one sentence's check results to the component at fault."""

from collections.abc import Mapping
from enum import StrEnum

from dragoman.analysis.diagnosis.coverage import CoverageResult
from dragoman.analysis.diagnosis.prefix_recovery import PrefixRecoveryResult
from dragoman.analysis.diagnosis.search_errors import (
    CONSTRAINED_LABEL,
    OUTPUT_LABEL,
    AlternativeHypothesis,
)
from dragoman.analysis.diagnosis.split_source import SplitSourceResult
from dragoman.analysis.diagnosis.termination import TerminationResult

# Another search nearly always finds a slightly higher score. That counts as a search error only if
# the alternative's chrF is higher by this much...
MIN_CHRF_IMPROVEMENT = 10
# ...or, without a reference, if its score is higher by this fraction.
MIN_RELATIVE_SCORE_IMPROVEMENT = 0.25
# This smaller fraction suffices for an alternative that covers the words that the output omits.
MIN_RELATIVE_SCORE_IMPROVEMENT_IF_COMPLETE = 0.05
# In characters, relative to the output. A shorter alternative is more probable by length alone.
MIN_ALTERNATIVE_LENGTH_RATIO = 0.9
LOW_CHRF_THRESHOLD = 35
# In a shorter output, one wrong word can legitimately change the rest.
MIN_OUTPUT_WORDS_FOR_RECOVERY = 10
DEGENERATE_FLAGS = {"empty", "repeated", "cut off", "too short", "too long"}


class RootCause(StrEnum):
    """The component that an error is attributed to. The values appear in `--json` and `--csv`."""

    SOURCE = "source representation"
    DECODER = "decoder"
    SEARCH = "search"
    NONE = "none found"


ERROR_CAUSES = (RootCause.SOURCE, RootCause.DECODER, RootCause.SEARCH)


def select_relevant_alternatives(
    coverage: CoverageResult,
    alternatives: dict[str, AlternativeHypothesis],
    termination: TerminationResult,
) -> list[AlternativeHypothesis]:
    """Return the alternatives whose omissions `find_root_cause` needs, which are costly to find."""
    output = alternatives[OUTPUT_LABEL]
    higher_scoring = [
        alternative for alternative in alternatives.values() if _outscores(alternative, output)
    ]
    relevant = []
    if higher_scoring and coverage.omitted:
        relevant.append(max(higher_scoring, key=lambda alternative: alternative.score))
    if termination.is_premature:
        relevant.append(alternatives[CONSTRAINED_LABEL])
    return relevant


def find_root_cause(
    coverage: CoverageResult,
    alternatives: dict[str, AlternativeHypothesis],
    recovery: PrefixRecoveryResult | None,
    split_source: SplitSourceResult | None,
    termination: TerminationResult,
    omissions_by_label: Mapping[str, list[str]],
    is_constrained: bool,
) -> tuple[RootCause, str]:
    """Return the cause of the first rule that matches one sentence, and the reason in English.

    Search errors are tested first: an error that a better search fixes is not the model's.
    `omissions_by_label` has the source words that each of `select_relevant_alternatives` omits, and
    `is_constrained` says whether the arm has constraints or length limits.
    """
    output = alternatives[OUTPUT_LABEL]
    omitted_words = ", ".join(coverage.omitted)
    exceeds_capacity = split_source is not None and split_source.is_improvement
    # If the source exceeds the representation's capacity, full coverage is only a coincidence.
    complete_labels = {
        label for label, words in omissions_by_label.items() if not words and not exceeds_capacity
    }
    missed_alternatives = [
        alternative
        for alternative in alternatives.values()
        if _shows_search_error(
            alternative, output, is_complete=alternative.label in complete_labels
        )
    ]
    if missed_alternatives:
        best = max(missed_alternatives, key=lambda alternative: alternative.score)
        explanation = (
            "the constraints may exclude it" if is_constrained else "the search did not find it"
        )
        return RootCause.SEARCH, (
            f"The model gives a better output a higher score ({best.label}: {best.score:.2f} "
            f"against {output.score:.2f}), but {explanation}."
        )
    if termination.is_repetitive:
        return RootCause.DECODER, (
            "The output repeats itself, and no search finds a valid output with a higher score."
        )
    if termination.is_truncated:
        return RootCause.SEARCH, "The output was truncated at the maximum length."
    if termination.is_premature:
        omitted_when_extended = omissions_by_label[CONSTRAINED_LABEL]
        if len(omitted_when_extended) <= len(coverage.omitted) / 2:
            return RootCause.DECODER, (
                "The output ends prematurely, with an end-token probability of "
                f"{termination.eos_probabilities[-1]:.2g}. When forced to continue, the decoder "
                "translates the omitted words, so the source representation has them."
            )
    if exceeds_capacity:
        reason = "The model is much more confident on each half of the source than on the whole."
        if omitted_words:
            reason += f" The output omits: {omitted_words}."
        return RootCause.SOURCE, reason
    if coverage.omitted:
        return RootCause.SOURCE, (
            f"The output is equally probable without these source words: {omitted_words}."
        )
    if "unknown piece" in output.flags:
        return RootCause.SOURCE, "The model's vocabulary lacks a character of this sentence."
    if "number changed" in output.flags:
        return RootCause.SOURCE, "A number in the source is missing or changed in the output."
    if coverage.duplicated:
        duplicated_words = ", ".join(coverage.duplicated)
        return RootCause.DECODER, f"These words are translated more than once: {duplicated_words}."

    has_low_chrf = output.chrf is not None and output.chrf < LOW_CHRF_THRESHOLD
    is_long = len(output.text.split()) >= MIN_OUTPUT_WORDS_FOR_RECOVERY
    if has_low_chrf and is_long and recovery and not recovery.has_recovered:
        return RootCause.DECODER, (
            "The output is far from the reference, and the decoder does not recover from one "
            "forced wrong word."
        )
    opening = "The output is far from the reference, but no" if has_low_chrf else "No"
    return RootCause.NONE, (
        f"{opening} check finds an error. The checks cannot detect a mistranslated word."
    )


def _outscores(alternative: AlternativeHypothesis, output: AlternativeHypothesis) -> bool:
    """Return whether `alternative` is a different, non-degenerate text with a higher score."""
    is_valid = bool(alternative.text.strip()) and DEGENERATE_FLAGS.isdisjoint(alternative.flags)
    return is_valid and alternative.score > output.score and alternative.text != output.text


def _shows_search_error(
    alternative: AlternativeHypothesis, output: AlternativeHypothesis, is_complete: bool
) -> bool:
    """Return whether `alternative` both outscores `output` and is a better translation.

    `is_complete` says that `alternative` is known to omit no source word.
    """

    def improves_score_by(fraction: float) -> bool:
        return alternative.score > (1 - fraction) * output.score  # Scores are negative.

    if not _outscores(alternative, output):
        return False
    if DEGENERATE_FLAGS.intersection(output.flags):
        return True
    if is_complete and improves_score_by(MIN_RELATIVE_SCORE_IMPROVEMENT_IF_COMPLETE):
        return True
    if alternative.chrf is None or output.chrf is None:
        is_long_enough = len(alternative.text) >= MIN_ALTERNATIVE_LENGTH_RATIO * len(output.text)
        return is_long_enough and improves_score_by(MIN_RELATIVE_SCORE_IMPROVEMENT)
    return alternative.chrf > output.chrf + MIN_CHRF_IMPROVEMENT
