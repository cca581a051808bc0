"""The report of `dragoman compare`."""

from collections.abc import Iterator

from dragoman.analysis.comparison import ArmMetrics, ComparisonResult, SentenceComparison
from dragoman.analysis.reports import common_sections
from dragoman.analysis.reports.blocks import (
    Heading,
    NumericCell,
    Paragraph,
    ReportBlock,
    ReportTable,
    TableCell,
    format_estimate,
    format_number,
    format_percent,
    highlight_differences,
)
from dragoman.mt_metrics.bootstrap import MIN_BOOTSTRAP_SENTENCES
from dragoman.mt_metrics.system_ranking import SystemRanking
from dragoman.protocol.formatting import format_count


def build_comparison_report(result: ComparisonResult) -> Iterator[ReportBlock]:
    """Yield the report. With references and a large dataset, it shows only example sentences."""
    sentence_count = len(result.sentences)
    yield Heading(f"Comparison on {format_count(sentence_count, 'sentence')}", level=1)
    if not result.ranking:
        yield from map(_build_sentence_table, result.sentences)
        yield from _build_arms_section(result.arms)
        return
    yield from _build_ranking_section(result.ranking)
    yield from _build_arms_section(result.arms)
    yield from _build_length_section(result.arms)
    sweeps = [(metrics.arm, metrics.by_beam) for metrics in result.arms]
    yield from common_sections.build_beam_sweep_section(sweeps)

    if sentence_count < MIN_BOOTSTRAP_SENTENCES:
        title = "Sentences"
        sentences = result.sentences
    else:
        title = "Sentences on which the two best arms differ most"
        sentences_by_line = {sentence.line_number: sentence for sentence in result.sentences}
        sentences = [sentences_by_line[number] for number in result.example_line_numbers]
    if sentences:
        yield Heading(title)
        yield from map(_build_sentence_table, sentences)
        yield Paragraph(common_sections.HIGHLIGHT_NOTE, style="note")


def _build_ranking_section(ranking: SystemRanking) -> Iterator[ReportBlock]:
    yield Paragraph(ranking.verdict, style="verdict")
    rows = [
        [
            system.arm,
            format_estimate(system.bleu),
            format_estimate(system.bleu_delta, "+.1f"),
            format_number(system.bleu_delta.p_value if system.bleu_delta else None, ".3f"),
            format_estimate(system.chrf),
            format_estimate(system.chrf_delta, "+.1f"),
            format_number(system.chrf_delta.p_value if system.chrf_delta else None, ".3f"),
        ]
        for system in ranking.systems
    ]
    yield ReportTable(["Arm", "BLEU", "BLEU delta", "p", "chrF", "chrF delta", "p"], rows)
    yield Paragraph(
        f"{common_sections.CONFIDENCE_INTERVAL_NOTE} Deltas are from the first arm, and p-values "
        f"are by paired bootstrap. BLEU: {ranking.bleu_signature}. chrF: {ranking.chrf_signature}.",
        style="note",
    )


def _build_arms_section(arms: list[ArmMetrics]) -> Iterator[ReportBlock]:
    yield Heading("Arms")
    config_rows = [
        [metrics.arm.name, common_sections.format_arm_config(metrics.arm)] for metrics in arms
    ]
    yield ReportTable([], config_rows)
    columns = ["Arm", "Parameters", "Sentences/s", "Empty", "Repetitive", "Truncated"]
    columns.append(common_sections.LENGTH_RATIO_LABEL)
    yield ReportTable(columns, [_build_arm_row(metrics) for metrics in arms])


def _build_arm_row(metrics: ArmMetrics) -> list[str]:
    parameter_count = metrics.arm.parameter_count
    rates = metrics.failure_rates
    return [
        metrics.arm.name,
        NumericCell(f"{parameter_count / 1e6:.1f}M" if parameter_count else ""),
        format_number(metrics.sentences_per_second),
        format_percent(rates.empty if rates else None),
        format_percent(rates.repetitive if rates else None),
        format_percent(rates.truncated if rates else None),
        format_number(metrics.length_ratio, ".3f"),
    ]


def _build_length_section(arms: list[ArmMetrics]) -> Iterator[ReportBlock]:
    buckets_by_arm = {metrics.arm.name: metrics.by_length for metrics in arms}
    yield from common_sections.build_length_section(buckets_by_arm)
    rows = [
        [name, *(format_estimate(bucket.bleu) for bucket in buckets)]
        for name, buckets in buckets_by_arm.items()
    ]
    buckets = arms[0].by_length  # Every arm has the same buckets.
    rows.append(["Sentences", *(format_number(bucket.sentence_count, ",") for bucket in buckets)])
    yield ReportTable(["BLEU by source words", *(bucket.word_range for bucket in buckets)], rows)


def _build_sentence_table(sentence: SentenceComparison) -> ReportTable:
    rows: list[list[TableCell]] = [[f"Line {sentence.line_number}", sentence.source]]
    if sentence.reference is not None:
        rows.append(["Reference", sentence.reference])
    for output in sentence.outputs:
        reference = output.text if sentence.reference is None else sentence.reference
        cell = highlight_differences(output.text, reference)
        notes = list(output.flags)
        if output.chrf is not None:
            notes.append(f"chrF {output.chrf:.0f}")
        if notes:
            cell.words.append((f"[{', '.join(notes)}]", False))
        rows.append([output.arm, cell])
    return ReportTable([], rows)
