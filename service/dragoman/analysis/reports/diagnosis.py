"""The report of `dragoman diagnose`: the five checks of one sentence, or their aggregates."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from statistics import fmean

from dragoman.analysis.diagnosis.attribution import Attribution
from dragoman.analysis.diagnosis.coverage import CoverageResult
from dragoman.analysis.diagnosis.diagnose import DiagnosisResult, SentenceDiagnosis
from dragoman.analysis.diagnosis.prefix_recovery import PrefixRecoveryResult
from dragoman.analysis.diagnosis.root_cause import ERROR_CAUSES
from dragoman.analysis.diagnosis.search_errors import AlternativeHypothesis
from dragoman.analysis.diagnosis.slices import SliceResult
from dragoman.analysis.diagnosis.termination import TerminationResult
from dragoman.analysis.reports import common_sections, plots
from dragoman.analysis.reports.blocks import (
    Heading,
    Paragraph,
    Plot,
    ReportBlock,
    ReportTable,
    format_estimate,
    format_number,
    format_percent,
)

COVERAGE_HEADING = Heading("1. Source coverage")
SEARCH_ERRORS_HEADING = Heading("2. Search errors")
RECOVERY_HEADING = Heading("3. Prefix recovery")
SLICES_HEADING = Heading("4. Slices")
TERMINATION_HEADING = Heading("5. Termination")
MAX_EXAMPLES_PER_CAUSE = 2
MAX_LISTED_WORDS = 8


def build_diagnosis_report(
    result: DiagnosisResult, attributions: Sequence[Attribution]
) -> Iterator[ReportBlock]:
    """Yield the report of the two values that `diagnose_arm` returns."""
    yield Heading(f"Diagnosis of {result.arm.name}", level=1)
    yield Paragraph(result.verdict, style="verdict")
    yield Paragraph(common_sections.format_arm_config(result.arm), style="note")
    if len(result.sentences) == 1:
        yield from _build_sentence_sections(result.sentences[0], attributions[0])
    else:
        yield from _build_summary_sections(result)
        yield from _build_example_sections(result.sentences, attributions)


def build_diagnosis_csv_rows(result: DiagnosisResult) -> Iterator[list[object]]:
    """Yield a header, and a row per sentence with its root cause."""
    yield ["line", "source", "reference", "arm", "output", "cause", "reason"]
    for sentence in result.sentences:
        yield [
            sentence.line_number,
            sentence.source,
            sentence.reference,
            result.arm.name,
            sentence.output,
            sentence.cause,
            sentence.reason,
        ]


def _label_coverage(coverage: CoverageResult) -> dict[str, list[str]]:
    return {
        "Omitted": coverage.omitted,
        "Duplicated": coverage.duplicated,
        "Over-attended": coverage.over_attended,
    }


def _label_termination(termination: TerminationResult) -> dict[str, bool]:
    return {
        "Ends prematurely": termination.is_premature,
        "Repetitive": termination.is_repetitive,
        "Truncated": termination.is_truncated,
        "Model prefers the empty output": termination.prefers_empty,
    }


def _build_text_rows(sentence: SentenceDiagnosis) -> list[list[str]]:
    rows = [[f"Line {sentence.line_number}", sentence.source]]
    if sentence.reference is not None:
        rows.append(["Reference", sentence.reference])
    rows.append(["Output", sentence.output])
    return rows


# One sentence


def _build_sentence_sections(
    sentence: SentenceDiagnosis, attribution: Attribution
) -> Iterator[ReportBlock]:
    yield ReportTable([], _build_text_rows(sentence))

    yield COVERAGE_HEADING
    words_by_label = _label_coverage(sentence.coverage)
    coverage_rows = [[label, ", ".join(words) or "none"] for label, words in words_by_label.items()]
    yield ReportTable([], coverage_rows)
    yield from common_sections.build_attribution_heatmap(attribution)

    yield SEARCH_ERRORS_HEADING
    alternative_rows = [
        _build_alternative_row(alternative) for alternative in sentence.alternatives
    ]
    yield ReportTable(["Candidate", "Score", "Log-probability", "chrF", "Text"], alternative_rows)
    yield Paragraph("The score is the objective that this arm's search maximizes.", style="note")

    yield RECOVERY_HEADING
    yield _build_recovery_block(sentence.recovery)

    yield SLICES_HEADING
    yield Paragraph(f"Slices of this sentence: {', '.join(sentence.slices) or 'none'}.")
    if split_source := sentence.split_source:
        delta = f"{split_source.log_probability_delta:+.2f} per token"
        split_rows = [["Translated in halves", split_source.text], ["Log-probability delta", delta]]
        yield ReportTable([], split_rows)

    yield TERMINATION_HEADING
    yield from _build_termination_blocks(sentence.termination)


def _build_alternative_row(alternative: AlternativeHypothesis) -> list[str]:
    text = alternative.text
    if alternative.flags:
        text += f" [{', '.join(alternative.flags)}]"
    return [
        alternative.label,
        format_number(alternative.score, ".3f"),
        format_number(alternative.log_probability, ".2f"),
        format_number(alternative.chrf, ".0f"),
        text,
    ]


def _build_recovery_block(recovery: PrefixRecoveryResult | None) -> ReportBlock:
    if recovery is None:
        return Paragraph("The output is too short for this check.")
    outcome = "Recovers" if recovery.has_recovered else "Does not recover"
    rows = [
        ["Forced word", f"{recovery.forced_word} instead of {recovery.replaced_word}"],
        ["Output", recovery.text],
        [outcome, f"{recovery.recovered_fraction:.0%} of the later words are generated again"],
    ]
    return ReportTable([], rows)


def _build_termination_blocks(termination: TerminationResult) -> Iterator[ReportBlock]:
    conditions = _label_termination(termination)
    rows = [[label, "yes" if is_true else "no"] for label, is_true in conditions.items()]
    steps = zip(termination.pieces, termination.eos_probabilities, strict=True)
    formatted_steps = "  ".join(f"{piece}={probability:.1g}" for piece, probability in steps)
    yield ReportTable([], [*rows, ["P(end token) at each step", formatted_steps]])
    draw = partial(plots.plot_eos_probabilities, termination.eos_probabilities)
    yield Plot("The end token's probability by step", draw)


# Several sentences


def _build_summary_sections(result: DiagnosisResult) -> Iterator[ReportBlock]:
    sentences = result.sentences
    cause_rows = [[name, format_number(count, "d")] for name, count in result.cause_counts.items()]
    yield ReportTable(["Cause", "Sentences"], cause_rows)
    yield COVERAGE_HEADING
    yield _summarize_coverage(sentences)
    yield SEARCH_ERRORS_HEADING
    yield _summarize_alternatives(sentences)
    yield RECOVERY_HEADING
    yield _summarize_recovery(sentences)
    yield SLICES_HEADING
    yield _summarize_slices(result.slices)
    if split_sources := [sentence.split_source for sentence in sentences if sentence.split_source]:
        improved_count = sum(split_source.is_improvement for split_source in split_sources)
        yield Paragraph(
            f"For {improved_count} of {len(split_sources)} long sources, the model is much more "
            "confident when it translates the two halves separately."
        )
    yield TERMINATION_HEADING
    yield _summarize_termination(sentences)


def _build_example_sections(
    sentences: list[SentenceDiagnosis], attributions: Sequence[Attribution]
) -> Iterator[ReportBlock]:
    for cause in ERROR_CAUSES:
        indices = [index for index, sentence in enumerate(sentences) if sentence.cause == cause]
        if indices:
            yield Heading(f"Examples of errors caused by the {cause}")
        for index in indices[:MAX_EXAMPLES_PER_CAUSE]:
            sentence = sentences[index]
            yield ReportTable([], [*_build_text_rows(sentence), ["Reason", sentence.reason]])
            yield from common_sections.build_attribution_heatmap(attributions[index])


def _summarize_coverage(sentences: list[SentenceDiagnosis]) -> ReportTable:
    coverages = [_label_coverage(sentence.coverage) for sentence in sentences]
    rows = []
    for label in coverages[0]:
        word_lists = [coverage[label] for coverage in coverages]
        word_counts = Counter(word for words in word_lists for word in words)
        common_words = ", ".join(word for word, _ in word_counts.most_common(MAX_LISTED_WORDS))
        rows.append([label, _format_rate(bool(words) for words in word_lists), common_words])
    return ReportTable(["Words", "Sentences", "Most common"], rows)


def _summarize_alternatives(sentences: list[SentenceDiagnosis]) -> ReportTable:
    # Every sentence has the same labels in the same order, with the arm's output first.
    output_scores = [sentence.alternatives[0].score for sentence in sentences]
    rows = []
    for alternatives in zip(*(sentence.alternatives for sentence in sentences), strict=True):
        scores = [alternative.score for alternative in alternatives]
        score_pairs = zip(scores, output_scores, strict=True)
        log_probabilities = [alternative.log_probability for alternative in alternatives]
        chrf_scores = [
            alternative.chrf for alternative in alternatives if alternative.chrf is not None
        ]
        rows.append(
            [
                alternatives[0].label,
                format_number(fmean(scores), ".3f"),
                format_number(fmean(log_probabilities), ".2f"),
                _format_rate(score > output_score for score, output_score in score_pairs),
                format_number(fmean(chrf_scores) if chrf_scores else None),
                format_number(fmean(alternative.token_count for alternative in alternatives)),
            ]
        )
    columns = [
        "Candidate (means)",
        "Score",
        "Log-probability",
        "Outscores output",
        "chrF",
        "Tokens",
    ]
    return ReportTable(columns, rows)


def _summarize_recovery(sentences: list[SentenceDiagnosis]) -> ReportTable:
    recoveries = [sentence.recovery for sentence in sentences if sentence.recovery]
    fractions = [recovery.recovered_fraction for recovery in recoveries]
    row = [
        format_number(len(recoveries), "d"),
        format_number(sum(recovery.has_recovered for recovery in recoveries), "d"),
        format_percent(fmean(fractions) if fractions else None),
    ]
    return ReportTable(["Sentences tested", "Recovered", "Later words generated again"], [row])


def _summarize_slices(slices: list[SliceResult]) -> ReportTable:
    rows = [
        [
            result.name,
            format_number(result.inside.sentence_count, "d"),
            format_percent(result.inside.error_rate),
            format_percent(result.outside.error_rate),
            format_estimate(result.inside.chrf),
            format_estimate(result.outside.chrf),
        ]
        for result in slices
    ]
    columns = ["Slice", "Sentences", "Error rate", "Error rate outside", "chrF", "chrF outside"]
    return ReportTable(columns, rows)


def _summarize_termination(sentences: list[SentenceDiagnosis]) -> ReportTable:
    terminations = [_label_termination(sentence.termination) for sentence in sentences]
    rows = [
        [label, _format_rate(termination[label] for termination in terminations)]
        for label in terminations[0]
    ]
    return ReportTable(["Output", "Sentences"], rows)


def _format_rate(conditions: Iterable[bool]) -> str:
    """Format the percentage of `conditions` that are true."""
    return format_percent(fmean(conditions))
