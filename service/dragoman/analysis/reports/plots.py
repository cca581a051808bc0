"""The plots of HTML reports.

Each function draws on a figure from the HTML renderer, so terminal output never imports matplotlib.
"""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from dragoman.analysis.breakdowns import BeamSizeMetrics, LengthBucketMetrics
from dragoman.analysis.diagnosis.attribution import Attribution
from dragoman.analysis.reports.blocks import escape_control_characters
from dragoman.mt_metrics.bootstrap import Estimate

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MARKERS = "os^Dv<>P"  # Series must be distinguishable without color.
MAX_LABEL_CHARACTERS = 24
MAX_AXIS_WORDS = 60
MIN_PLOTTED_PROBABILITY = 1e-12
LEGEND_WIDTH_CHARACTERS = 90
LEGEND_MARKER_CHARACTERS = 6


def plot_bleu_by_length(
    metrics_by_arm: Mapping[str, Sequence[LengthBucketMetrics]], figure: Figure
) -> None:
    axes = figure.subplots()
    for buckets in metrics_by_arm.values():
        _plot_series(axes, range(len(buckets)), [bucket.bleu for bucket in buckets])
    # Every arm has the same buckets.
    tick_labels = [f"{bucket.word_range}\n({bucket.sentence_count:,})" for bucket in buckets]
    axes.set_xticks(range(len(buckets)), tick_labels)
    axes.set(xlabel="Source words (sentence count)", ylabel="BLEU", ylim=(0, None))
    _add_legend(figure, axes, list(metrics_by_arm))


def plot_beam_sweep(
    metrics_by_arm: Mapping[str, Sequence[BeamSizeMetrics]], figure: Figure
) -> None:
    """Plot BLEU and the length ratio against beam size, side by side."""
    bleu_axes, length_axes = figure.subplots(1, 2)
    for sweep in metrics_by_arm.values():
        beam_sizes = [metrics.beam_size for metrics in sweep]
        # The points are paired by sentence, so separate intervals would overstate their noise.
        bleu_scores = [Estimate(metrics.bleu.value) for metrics in sweep]
        length_ratios = [Estimate(metrics.length_ratio or 0) for metrics in sweep]
        _plot_series(bleu_axes, beam_sizes, bleu_scores)
        _plot_series(length_axes, beam_sizes, length_ratios)
    for axes, label in (bleu_axes, "BLEU"), (length_axes, "Length ratio (output / reference)"):
        axes.set_xscale("log", base=2)
        axes.set_xticks(beam_sizes, map(str, beam_sizes))
        axes.set(xlabel="Beam size", ylabel=label)
    length_axes.axhline(1, color="grey", linewidth=0.8, linestyle=":")
    _add_legend(figure, bleu_axes, list(metrics_by_arm))


def plot_attribution_heatmap(attribution: Attribution, figure: Figure) -> None:
    """Plot `attribution.weights`, for the first MAX_AXIS_WORDS of the source and the output."""
    source_labels = _format_tick_labels(attribution.source_words)
    output_labels = _format_tick_labels(attribution.output_words)
    column_count = len(source_labels)
    row_count = len(output_labels)
    figure.set_size_inches(2.6 + 0.26 * column_count, 1.6 + 0.24 * row_count)
    axes = figure.subplots()
    weights = attribution.weights[:row_count, :column_count]
    image = axes.imshow(weights, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="none")
    axes.set_xticks(
        range(column_count), source_labels, rotation=60, ha="right", rotation_mode="anchor"
    )
    axes.set_yticks(range(row_count), output_labels)
    figure.colorbar(image, label=f"Weight, by {attribution.method}")


def plot_eos_probabilities(probabilities: Sequence[float], figure: Figure) -> None:
    figure.set_figheight(2.6)
    axes = figure.subplots()
    steps = range(1, len(probabilities) + 1)
    log_probabilities = [math.log10(max(value, MIN_PLOTTED_PROBABILITY)) for value in probabilities]
    axes.plot(steps, log_probabilities, marker="o", markersize=4)
    axes.locator_params(integer=True)
    axes.set(xlabel="Step", ylabel="log10 P(end token)", ylim=(None, 0.5))


def plot_rating_deltas(deltas_by_arm: Mapping[str, Estimate], figure: Figure) -> None:
    """Draw a forest plot. A delta with no interval gets error bars of 100 percentage points."""
    arm_count = len(deltas_by_arm)
    figure.set_figheight(1.2 + 0.45 * arm_count)
    axes = figure.subplots()
    for row, delta in enumerate(deltas_by_arm.values()):
        radius = 1 if delta.high is None else delta.high - delta.value
        axes.errorbar(100 * delta.value, row, xerr=100 * radius, marker="o", capsize=4, color="C0")
    axes.axvline(0, color="grey", linewidth=0.8)
    axes.set_yticks(range(arm_count), map(escape_control_characters, deltas_by_arm))
    axes.set_xlabel("Rate of good ratings minus the control's (percentage points)")
    axes.set_ylim(arm_count - 0.5, -0.5)


def _plot_series(axes: Axes, x_values: Sequence[int], estimates: Sequence[Estimate]) -> None:
    """Plot a line, with a vertical bar for each confidence interval."""
    marker = MARKERS[len(axes.lines) % len(MARKERS)]
    [line] = axes.plot(x_values, [estimate.value for estimate in estimates], marker=marker)
    lows = [estimate.value if estimate.low is None else estimate.low for estimate in estimates]
    highs = [estimate.value if estimate.high is None else estimate.high for estimate in estimates]
    axes.vlines(x_values, lows, highs, color=line.get_color(), alpha=0.45, linewidth=3)
    axes.grid(axis="y", alpha=0.25)


def _add_legend(figure: Figure, axes: Axes, names: list[str]) -> None:
    entry_width = max(map(len, names)) + LEGEND_MARKER_CHARACTERS
    column_count = max(1, LEGEND_WIDTH_CHARACTERS // entry_width)
    # Without the leading space, matplotlib would drop a name that starts with an underscore.
    labels = [f" {escape_control_characters(name)}" for name in names]
    figure.legend(axes.lines[: len(names)], labels, loc="outside upper center", ncols=column_count)


def _format_tick_labels(words: list[str]) -> list[str]:
    return [
        escape_control_characters(word)[:MAX_LABEL_CHARACTERS] for word in words[:MAX_AXIS_WORDS]
    ]
