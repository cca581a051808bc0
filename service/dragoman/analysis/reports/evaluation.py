"""The report of `dragoman evaluate`."""

from collections.abc import Iterator

from dragoman.analysis.evaluation import (
    ErrorCounts,
    EvaluationResult,
    ExampleTranslation,
    WiderBeamResult,
)
from dragoman.analysis.reports import common_sections
from dragoman.analysis.reports.blocks import (
    Heading,
    Paragraph,
    ReportBlock,
    ReportTable,
    TableCell,
    format_estimate,
    format_number,
    highlight_differences,
)
from dragoman.mt_metrics.bootstrap import Estimate
from dragoman.protocol.formatting import format_count


def build_evaluation_report(result: EvaluationResult) -> Iterator[ReportBlock]:
    sentence_count = format_count(result.sentence_count, "sentence")
    yield Heading(f"{result.arm.name} on {sentence_count}", level=1)
    yield _build_summary_table(result)
    yield from _build_length_section(result)
    yield from common_sections.build_beam_sweep_section([(result.arm, result.by_beam)])
    if result.error_counts:
        yield from _build_errors_section(result.error_counts, result.wider_beam)
    yield from _build_examples_section("Best sentences", result.best_examples)
    yield from _build_examples_section("Worst sentences", result.worst_examples)
    yield Paragraph(common_sections.HIGHLIGHT_NOTE, style="note")


def _build_summary_table(result: EvaluationResult) -> ReportTable:
    rows = [
        ["Arm", common_sections.format_arm_config(result.arm)],
        ["BLEU", _format_metric(result.bleu, result.bleu_interval, result.bleu_signature)],
        ["chrF", _format_metric(result.chrf, result.chrf_interval, result.chrf_signature)],
    ]
    if perplexity := result.perplexity:
        values = f"{perplexity.per_token:.4g} per token, {perplexity.per_word:.4g} per word"
        sample_size = format_count(perplexity.sentence_count, "sentence")
        rows.append(["Perplexity", f"{values}, on {sample_size}"])
    length_ratio = format_number(result.length_ratio, ".3f")
    rates = result.failure_rates
    failures = (
        f"{rates.empty:.1%} empty, {rates.repetitive:.1%} repetitive, "
        f"{rates.truncated:.1%} truncated"
    )
    rows += [
        [common_sections.LENGTH_RATIO_LABEL, f"{length_ratio} (output / reference)"],
        ["Outputs", failures],
        ["Speed", f"{result.sentences_per_second:.1f} sentences per second"],
    ]
    return ReportTable([], rows)


def _format_metric(score: float, interval: tuple[float, float] | None, signature: str) -> str:
    estimate = Estimate(score, *interval) if interval else Estimate(score)
    return f"{format_estimate(estimate)}  {signature}"


def _build_length_section(result: EvaluationResult) -> Iterator[ReportBlock]:
    yield from common_sections.build_length_section({result.arm.name: result.by_length})
    columns = ["Source words", "Sentences", "BLEU", "chrF", common_sections.LENGTH_RATIO_LABEL]
    rows = [
        [
            bucket.word_range,
            format_number(bucket.sentence_count, ","),
            format_estimate(bucket.bleu),
            format_estimate(bucket.chrf),
            format_number(bucket.length_ratio, ".3f"),
        ]
        for bucket in result.by_length
    ]
    yield ReportTable(columns, rows)
    yield Paragraph(common_sections.CONFIDENCE_INTERVAL_NOTE, style="note")


def _build_errors_section(
    counts: ErrorCounts, wider_beam: WiderBeamResult | None
) -> Iterator[ReportBlock]:
    sample_size = format_count(counts.sentence_count, "sentence")
    yield Heading(f"Search errors and model errors, on {sample_size}")
    categories = [
        (
            counts.search_errors,
            "search",
            "The model prefers the reference, or a wider beam's output, to this output",
        ),
        (counts.model_errors, "model", "The model prefers its output to the reference"),
        (counts.exact_matches, "none", "The output equals the reference"),
    ]
    rows = [[format_number(count, ","), name, meaning] for count, name, meaning in categories]
    yield ReportTable(["Sentences", "Error", "Meaning"], rows)
    if wider_beam:
        yield Paragraph(
            f"A beam of size {wider_beam.beam_size} ran on {wider_beam.sentence_count} of these "
            f"sentences. It reveals {wider_beam.higher_score_count} of the search errors, and "
            f"its output has a higher chrF for {wider_beam.higher_chrf_count} of those. Other "
            "search errors may be undetected."
        )


def _build_examples_section(
    title: str, examples: list[ExampleTranslation]
) -> Iterator[ReportBlock]:
    if examples:
        yield Heading(title)
    for example in examples:
        yield Heading(f"Line {example.line_number}, chrF {example.chrf:.0f}", level=3)
        rows: list[list[TableCell]] = [
            ["Source", example.source],
            ["Reference", example.reference],
            ["Output", highlight_differences(example.output, example.reference)],
        ]
        yield ReportTable([], rows)
