"""`dragoman diagnose`: finds the root cause of errors in one sentence or a sample of a test set."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace

from dragoman.analysis.dataset import AnalysisDataset
from dragoman.analysis.diagnosis.diagnose import diagnose_arm
from dragoman.analysis.reports import common_sections
from dragoman.analysis.reports.diagnosis import build_diagnosis_csv_rows, build_diagnosis_report
from dragoman.analysis.runner import AnalysisRunner
from dragoman.cli.inputs import datasets
from dragoman.cli.options import arms, common, decoding, reporting
from dragoman.cli.options.value_parsers import parse_positive_int, parse_utf8_text
from dragoman.errors import InvalidArgument

DEFAULT_SENTENCE_COUNT = 100


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "texts",
        nargs="*",
        metavar="TEXT",
        type=parse_utf8_text,
        help="source sentences to diagnose, instead of a test set",
    )
    parser.add_argument(
        "--expected",
        action="append",
        type=parse_utf8_text,
        metavar="TEXT",
        help="the reference translation of a TEXT argument; repeat it once per TEXT",
    )
    datasets.add_dataset_arguments(parser)
    selection_group = parser.add_mutually_exclusive_group()
    selection_group.add_argument(
        "--sentences",
        type=parse_positive_int,
        default=DEFAULT_SENTENCE_COUNT,
        metavar="N",
        help="diagnose N evenly spaced sentences of the test set (default: %(default)s)",
    )
    selection_group.add_argument(
        "--line",
        type=parse_positive_int,
        metavar="N",
        help="diagnose only line N of the test set, counting from 1",
    )
    common.add_model_argument(parser)
    common.add_language_arguments(parser)
    reporting.add_report_arguments(parser, csv_description="its output and root cause")
    decoding.add_decoding_arguments(parser)
    common.add_client_arguments(parser)
    parser.set_defaults(raw=True)


def run(options: Namespace) -> None:
    if options.expected and (len(options.expected) != len(options.texts) or options.reference):
        raise InvalidArgument("--expected must be given once per TEXT, and without --reference")
    if not all(text.strip() for text in options.texts):
        raise InvalidArgument("a TEXT argument is blank")
    input_paths = [options.source, options.tsv, *options.reference]
    with (
        reporting.open_result_writer(options, input_paths) as writer,
        common.open_client(options) as client,
    ):
        runner = AnalysisRunner(client)
        arm, dataset = arms.load_arm_and_dataset(runner, options)
        if options.expected:
            dataset = replace(dataset, references=[options.expected])
        result, attributions = diagnose_arm(runner, arm, _select_sentences(dataset, options))
        writer.write_csv(build_diagnosis_csv_rows(result))
        writer.write_result(
            result,
            build_diagnosis_report(result, attributions),
            build_appendix=lambda: common_sections.build_model_card_section([result.arm]),
        )


def _select_sentences(dataset: AnalysisDataset, options: Namespace) -> AnalysisDataset:
    if not options.line:
        return dataset.select_subset(dataset.sample_indices(options.sentences))
    nonblank_indices = dataset.sample_indices(len(dataset))
    indices = [index for index in nonblank_indices if dataset.line_numbers[index] == options.line]
    if not indices:
        raise InvalidArgument(f"the test set has no sentence on line {options.line}", "--line")
    return dataset.select_subset(indices)
