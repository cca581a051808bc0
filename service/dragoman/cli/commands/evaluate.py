"""`dragoman evaluate`: reports on one model and search strategy, with an optional quality gate."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from dragoman.analysis.breakdowns import DEFAULT_SWEEP_BEAM_SIZES, BeamSweepConfig
from dragoman.analysis.comparison import build_sentence_comparisons
from dragoman.analysis.dataset import AnalysisDataset
from dragoman.analysis.evaluation import (
    DEFAULT_SCORED_SENTENCE_COUNT,
    evaluate_run,
    score_references,
)
from dragoman.analysis.reports import common_sections
from dragoman.analysis.reports.evaluation import build_evaluation_report
from dragoman.analysis.runner import AnalysisRunner
from dragoman.cli.inputs import datasets
from dragoman.cli.options import arms, common, decoding, reporting
from dragoman.cli.options.value_parsers import parse_finite_float, parse_positive_int
from dragoman.errors import InvalidArgument
from dragoman.mt_metrics.bleu_chrf import score_system


def add_arguments(parser: ArgumentParser) -> None:
    datasets.add_dataset_arguments(parser)
    common.add_model_argument(parser)
    common.add_language_arguments(parser)
    arms.add_text_layer_arguments(parser)
    arms.add_sweep_arguments(parser)
    reporting.add_report_arguments(parser, csv_description="its output, quality flags and chrF")
    parser.add_argument(
        "--scored-sentences",
        type=parse_positive_int,
        default=DEFAULT_SCORED_SENTENCE_COUNT,
        metavar="N",
        help="measure perplexity and search errors on N evenly spaced sentences "
        "(default: %(default)s)",
    )
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="also write the translations to FILE"
    )
    parser.add_argument(
        "--min-bleu",
        type=parse_finite_float,
        metavar="X",
        help=f"exit with status {reporting.EXIT_QUALITY_GATE_FAILED} if BLEU is below X",
    )
    decoding.add_decoding_arguments(parser)
    common.add_client_arguments(parser)


def run(options: Namespace) -> int:
    if not (options.reference or options.tsv):
        raise InvalidArgument("give --source FILE with --reference FILE, or --tsv FILE")
    input_paths = [options.source, options.tsv, *options.reference]
    beam_sizes = DEFAULT_SWEEP_BEAM_SIZES if options.beam_sizes is None else options.beam_sizes
    with (
        reporting.open_result_writer(options, input_paths) as writer,
        common.open_client(options) as client,
    ):
        runner = AnalysisRunner(client)
        arm, dataset = arms.load_arm_and_dataset(runner, options)
        # This comes first, so that an invalid reference is reported before the longer work.
        scored_references = score_references(runner, arm, dataset, options.scored_sentences)
        arm_run = runner.run_arm(arm, dataset)
        scores = score_system(arm_run.outputs, dataset.references, arm.target_language)
        result = evaluate_run(
            runner,
            arm,
            run=arm_run,
            scores=scores,
            dataset=dataset,
            scored_references=scored_references,
            sweep_config=BeamSweepConfig(beam_sizes, max_sentences=options.sweep_sentences),
        )
        if options.output:
            lines = (
                arm_run.outputs if options.tsv else _restore_blank_lines(arm_run.outputs, dataset)
            )
            writer.write_translations(lines)
        if options.csv:
            sentences = build_sentence_comparisons([arm_run], {arm.name: scores}, dataset)
            writer.write_csv(common_sections.build_comparison_csv_rows(sentences))
        writer.write_result(
            result,
            build_evaluation_report(result),
            build_appendix=lambda: common_sections.build_html_appendix(runner, [arm_run], dataset),
        )
    failures = []
    if options.min_bleu is not None and result.bleu < options.min_bleu:
        failures.append(f"{arm.name} has {result.bleu:.2f} BLEU, below --min-bleu")
    return reporting.report_gate_failures(failures)


def _restore_blank_lines(outputs: list[str], dataset: AnalysisDataset) -> list[str]:
    """Align `outputs` with the source file, whose blank lines `dataset` excludes."""
    outputs_by_line = dict(zip(dataset.line_numbers, outputs, strict=True))
    return [outputs_by_line.get(number, "") for number in range(1, dataset.file_line_count + 1)]
