"""The report sections and CSV rows that several commands share."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial

from dragoman.analysis.arms import ArmDescription, ArmRun, ModelArm, get_top_hypothesis
from dragoman.analysis.breakdowns import BeamSizeMetrics, LengthBucketMetrics
from dragoman.analysis.comparison import SentenceComparison
from dragoman.analysis.dataset import AnalysisDataset
from dragoman.analysis.diagnosis.attribution import Attribution, compute_attributions
from dragoman.analysis.reports import plots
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
from dragoman.analysis.runner import AnalysisRunner
from dragoman.mt_metrics.bootstrap import MIN_BOOTSTRAP_SENTENCES
from dragoman.protocol.formatting import format_count
from dragoman.v1 import translation_pb2 as pb

# These two select the source whose heatmaps an HTML report shows.
PREFERRED_HEATMAP_WORD_COUNT = 14
MAX_HEATMAP_CHARACTERS = 400
HIGHLIGHT_NOTE = "Highlighted words are missing from the reference, or in a different order there."
CONFIDENCE_INTERVAL_NOTE = (
    f"± gives a 95% confidence interval, which needs at least {MIN_BOOTSTRAP_SENTENCES} sentences."
)
LENGTH_RATIO_LABEL = "Length ratio"


def format_arm_config(arm: ArmDescription) -> str:
    if not arm.model:
        return "outputs from a file"
    runtime = f"{arm.precision} on {arm.device}"
    return f"{arm.model} ({arm.language_pair}, {runtime}): {arm.search_method}"


def build_length_section(
    metrics_by_arm: Mapping[str, Sequence[LengthBucketMetrics]],
) -> Iterator[ReportBlock]:
    """Yield the heading and the plot of BLEU by source length. The caller adds a table."""
    yield Heading("Quality by source length")
    yield Plot("BLEU by source length in words", partial(plots.plot_bleu_by_length, metrics_by_arm))


def build_beam_sweep_section(
    sweeps: Iterable[tuple[ArmDescription, Sequence[BeamSizeMetrics]]],
) -> Iterator[ReportBlock]:
    """Yield a plot and a table of `sweeps`. Arms that differ only in beam size share one sweep."""
    sweeps_by_label: dict[str, Sequence[BeamSizeMetrics]] = {}
    for arm, sweep in sweeps:
        if not sweep:
            continue
        label = f"{arm.model}, length penalty {sweep[0].length_penalty:g}"
        if label in sweeps_by_label and sweeps_by_label[label] != sweep:
            label = f"settings of {arm.name}"
        sweeps_by_label[label] = sweep
    if not sweeps_by_label:
        return
    sentence_count = next(iter(sweeps_by_label.values()))[0].sentence_count
    yield Heading(f"Quality by beam size, on {format_count(sentence_count, 'sentence')}")
    yield Plot(
        "BLEU and length ratio by beam size", partial(plots.plot_beam_sweep, sweeps_by_label)
    )
    rows = [
        [
            label if index == 0 else "",
            format_number(metrics.beam_size, "d"),
            format_estimate(metrics.bleu),
            format_estimate(metrics.chrf),
            format_number(metrics.length_ratio, ".3f"),
            format_percent(metrics.empty_rate),
        ]
        for label, sweep in sweeps_by_label.items()
        for index, metrics in enumerate(sweep)
    ]
    yield ReportTable(["Model", "Beam", "BLEU", "chrF", LENGTH_RATIO_LABEL, "Empty"], rows)


def build_attribution_heatmap(attribution: Attribution) -> Iterator[ReportBlock]:
    """Yield a heatmap, unless the source or the output is empty."""
    if attribution.output_words and attribution.source_words:
        description = f"Attribution of output words to source words, by {attribution.method}"
        yield Plot(description, partial(plots.plot_attribution_heatmap, attribution))


def build_model_card_section(arms: Sequence[ArmDescription]) -> Iterator[ReportBlock]:
    """Yield a summary of the card of each distinct model in `arms`."""
    arms_by_model = {arm.model: arm for arm in arms if arm.model}
    if arms_by_model:
        yield Heading("Models")
    for model_name, arm in arms_by_model.items():
        yield Heading(model_name, level=3)
        values_by_label = {
            "Summary": arm.summary,
            "Size": f"{arm.parameter_count:,} parameters",
            "Data and training": arm.training or "Not stated in the model card.",
            "Weights": arm.weights_sha256,
        }
        yield ReportTable([], [[label, value] for label, value in values_by_label.items() if value])


def build_html_appendix(
    runner: AnalysisRunner, runs: Sequence[ArmRun], dataset: AnalysisDataset
) -> Iterator[ReportBlock]:
    """Yield each model's heatmap of one sentence, which takes more requests, and its card."""
    index = _choose_heatmap_sentence(dataset)
    model_runs = [(run.arm, run) for run in runs if isinstance(run.arm, ModelArm)]
    if index is not None and model_runs:
        yield Heading(f"Attention maps of line {dataset.line_numbers[index]}")
        yield Paragraph(
            "Each row shows the source words that an output word attends to. For a model without "
            "attention, it shows the probability that the word loses when each source word is "
            "deleted.",
            style="note",
        )
        sentence = dataset.select_subset([index])
        for arm, run in model_runs:
            output: str | pb.Hypothesis = run.outputs[index]
            if arm.is_raw:
                output = get_top_hypothesis(run.translations[index])
            [attribution] = compute_attributions(runner, arm, sentence, [output])
            yield Heading(arm.name, level=3)
            yield from build_attribution_heatmap(attribution)
    yield from build_model_card_section([run.arm.description for run in runs])


def build_comparison_csv_rows(sentences: Sequence[SentenceComparison]) -> Iterator[list[object]]:
    """Yield a header, and a row per sentence with each arm's output, flags and chrF."""
    header: list[object] = ["line", "source", "reference"]
    for output in sentences[0].outputs:
        header += [output.arm, f"{output.arm}: flags", f"{output.arm}: chrF"]
    yield header
    for sentence in sentences:
        row: list[object] = [sentence.line_number, sentence.source, sentence.reference]
        for output in sentence.outputs:
            chrf = None if output.chrf is None else round(output.chrf, 2)
            row += [output.text, ", ".join(output.flags), chrf]
        yield row


def _choose_heatmap_sentence(dataset: AnalysisDataset) -> int | None:
    """Return the index of the source nearest the preferred length, with short words on a tie."""

    def compute_cost(index: int) -> tuple[int, int]:
        words = dataset.sources[index].split()
        return abs(len(words) - PREFERRED_HEATMAP_WORD_COUNT), max(map(len, words))

    eligible_indices = [
        index
        for index in dataset.sample_indices(len(dataset))
        if len(dataset.sources[index]) <= MAX_HEATMAP_CHARACTERS
    ]
    return min(eligible_indices, key=compute_cost, default=None)
