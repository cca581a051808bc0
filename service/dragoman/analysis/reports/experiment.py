"""The report of `dragoman experiment`."""

from collections.abc import Iterator
from functools import partial

from dragoman.analysis.experiments.significance import ExperimentArmResult, ExperimentResult
from dragoman.analysis.reports import plots
from dragoman.analysis.reports.blocks import (
    Heading,
    NumericCell,
    Paragraph,
    Plot,
    ReportBlock,
    ReportTable,
    format_estimate,
    format_number,
    format_percent,
)
from dragoman.mt_metrics.bootstrap import Estimate


def build_experiment_report(result: ExperimentResult) -> Iterator[ReportBlock]:
    yield Heading(f"Experiment {result.experiment}, version {result.version}", level=1)
    yield Paragraph(result.verdict, style="verdict")
    for warning in result.warnings:
        yield Paragraph(f"Warning: {warning}", style="warning")
    yield _build_traffic_table(result.arms)
    if not any(arm.response_count for arm in result.arms):
        return
    yield from _build_ratings_section(result.arms)
    yield from _build_flags_and_latency_section(result.arms)
    note = (
        "Deltas are from the control, in percentage points. Cohorts have equal weight, whatever "
        f"their traffic. The {100 * (1 - result.significance_level):g}% confidence intervals stay "
        "valid however often this report is run."
    )
    if result.other_versions:
        note += f" Other versions: {', '.join(result.other_versions)}."
    yield Paragraph(note, style="note")


def _build_traffic_table(arms: list[ExperimentArmResult]) -> ReportTable:
    rows = [
        [
            arm.name,
            format_percent(arm.weight) if arm.weight else NumericCell("shadow"),
            format_number(arm.response_count, ","),
            format_percent(arm.failure_rate),
            _format_arm_config(arm),
        ]
        for arm in arms
    ]
    return ReportTable(["Arm", "Weight", "Responses", "No response", "Model and search"], rows)


def _build_ratings_section(arms: list[ExperimentArmResult]) -> Iterator[ReportBlock]:
    yield Heading("Ratings")
    deltas_by_arm = {arm.name: arm.good_rate_delta for arm in arms if arm.good_rate_delta}
    if deltas_by_arm:
        draw = partial(plots.plot_rating_deltas, deltas_by_arm)
        yield Plot("Each arm's rate of good ratings, minus the control's", draw)
    rows = [
        [
            arm.name,
            format_number(arm.good_count, ","),
            format_number(arm.bad_count, ","),
            format_number(arm.rated_cohort_count, ","),
            format_percent(arm.good_rate),
            format_estimate(arm.good_rate_delta, "+.1f", scale=100),
        ]
        for arm in arms
        if arm.weight
    ]
    yield ReportTable(["Arm", "Good", "Bad", "Cohorts", "Rated good", "Delta"], rows)


def _build_flags_and_latency_section(arms: list[ExperimentArmResult]) -> Iterator[ReportBlock]:
    yield Heading("Quality flags and latency")
    rows = [
        [
            arm.name,
            format_percent(arm.flag_rate),
            format_estimate(arm.flag_rate_delta, "+.1f", scale=100),
            format_number(None if arm.latency_seconds is None else 1000 * arm.latency_seconds),
            _format_ratio(arm.latency_ratio),
        ]
        for arm in arms
    ]
    yield ReportTable(["Arm", "Flagged", "Delta", "Latency (ms)", "Ratio to the control"], rows)


def _format_arm_config(arm: ExperimentArmResult) -> str:
    text = f"{arm.model}: {arm.search_method}"
    if arm.dropped_by_cause:
        counts = [f"{count:,} for {cause}" for cause, count in sorted(arm.dropped_by_cause.items())]
        text += f" (dropped requests: {', '.join(counts)})"
    return text


def _format_ratio(ratio: Estimate | None) -> NumericCell:
    if ratio is None:
        return NumericCell()
    interval = "" if ratio.low is None else f" ({ratio.low:.2f} to {ratio.high:.2f})"
    return NumericCell(f"{ratio.value:.2f}{interval}")
