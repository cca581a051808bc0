"""`dragoman compare`: runs several arms on one dataset, with an optional quality gate."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from functools import cache

from dragoman.analysis.arms import FileArm, ModelArm
from dragoman.analysis.breakdowns import DEFAULT_SWEEP_BEAM_SIZES, BeamSweepConfig
from dragoman.analysis.comparison import compare_runs
from dragoman.analysis.dataset import AnalysisDataset
from dragoman.analysis.reports import common_sections
from dragoman.analysis.reports.comparison import build_comparison_report
from dragoman.analysis.runner import AnalysisRunner
from dragoman.cli.inputs import datasets
from dragoman.cli.options import arms, common, decoding, reporting
from dragoman.cli.options.arms import SystemOutputFile
from dragoman.cli.options.value_parsers import parse_finite_float, parse_utf8_text
from dragoman.errors import InvalidArgument
from dragoman.mt_metrics.system_ranking import SystemRanking
from dragoman.v1 import translation_pb2 as pb


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "texts",
        nargs="*",
        metavar="TEXT",
        type=parse_utf8_text,
        help="sentences to translate (default, with no test set: 20 built-in sentences)",
    )
    datasets.add_dataset_arguments(parser)
    arm_group = parser.add_argument_group(
        "arms",
        "An arm is one system to compare. Repeat these flags; the first arm is the baseline.",
    )
    arm_group.add_argument(
        "--arm",
        "--model",
        dest="arms",
        action="append",
        type=parse_utf8_text,
        metavar="'MODEL [FLAG...]'",
        help="a model, optionally followed by search flags and --name NAME that apply only to "
        "this arm (default: an arm for each model that supports the language pair)",
    )
    arm_group.add_argument(
        "--system",
        dest="arms",
        action="append",
        type=arms.parse_system_file,
        metavar="[NAME=]FILE",
        help="a file with an external system's translations, one per source line",
    )
    common.add_language_arguments(parser)
    arms.add_text_layer_arguments(parser)
    arms.add_sweep_arguments(parser, default_help_suffix=" with --report, otherwise none")
    reporting.add_report_arguments(
        parser, csv_description="every arm's output, quality flags and chrF"
    )
    gate_group = parser.add_argument_group(
        "quality gate",
        f"Exit with status {reporting.EXIT_QUALITY_GATE_FAILED} if an arm fails one of these "
        "checks. They need references.",
    )
    gate_group.add_argument(
        "--min-bleu",
        type=parse_finite_float,
        metavar="X",
        help="the minimum BLEU of each arm; with several arms, the baseline is exempt",
    )
    gate_group.add_argument(
        "--max-drop",
        type=parse_finite_float,
        metavar="X",
        help="the maximum number of BLEU points by which an arm may be below the baseline",
    )
    decoding.add_decoding_arguments(parser)
    common.add_client_arguments(parser)


def run(options: Namespace) -> int:
    _check_options(options)
    system_paths = [system.path for system in _list_system_files(options)]
    input_paths = [options.source, options.tsv, *options.reference, *system_paths]
    beam_sizes = options.beam_sizes
    if beam_sizes is None:
        beam_sizes = DEFAULT_SWEEP_BEAM_SIZES if options.report else ()
    sweep_config = BeamSweepConfig(beam_sizes, max_sentences=options.sweep_sentences)
    with (
        reporting.open_result_writer(options, input_paths) as writer,
        common.open_client(options) as client,
    ):
        runner = AnalysisRunner(client)
        resolved_arms, dataset, target_language = _load_arms_and_dataset(runner, options)
        runs = [runner.run_arm(arm, dataset) for arm in resolved_arms]
        result = compare_runs(runner, runs, dataset, sweep_config, target_language)
        writer.write_csv(common_sections.build_comparison_csv_rows(result.sentences))
        writer.write_result(
            result,
            build_comparison_report(result),
            build_appendix=lambda: common_sections.build_html_appendix(runner, runs, dataset),
        )
    failures = list(_iter_gate_failures(result.ranking, options)) if result.ranking else []
    return reporting.report_gate_failures(failures)


def _check_options(options: Namespace) -> None:
    has_gate = options.min_bleu is not None or options.max_drop is not None
    has_references = options.reference or options.tsv
    if (has_gate or options.beam_sizes) and not has_references:
        raise InvalidArgument("--min-bleu, --max-drop and --beam-sizes need references")
    if options.max_drop is not None and len(options.arms or []) < 2:
        raise InvalidArgument("--max-drop needs at least two arms, with the baseline first")


def _list_system_files(options: Namespace) -> list[SystemOutputFile]:
    return [spec for spec in options.arms or [] if isinstance(spec, SystemOutputFile)]


def _load_arms_and_dataset(
    runner: AnalysisRunner, options: Namespace
) -> tuple[list[ModelArm | FileArm], AnalysisDataset, str]:
    """Return the resolved arms, the dataset and the target language.

    The arms are resolved lazily, so that most input errors are reported before a model is loaded.
    """
    requested_languages = arms.get_language_pair(options)
    system_paths = [system.path for system in _list_system_files(options)]

    @cache
    def parse_arm_specs() -> list[pb.Arm | SystemOutputFile]:
        specs = options.arms or runner.list_default_models(requested_languages)
        return [arms.parse_arm(spec, options) if isinstance(spec, str) else spec for spec in specs]

    def resolve_languages() -> tuple[str, str]:
        model_specs = [spec for spec in parse_arm_specs() if isinstance(spec, pb.Arm)]
        if not model_specs:
            return requested_languages
        [first_arm] = runner.resolve_arms(model_specs[:1], requested_languages, is_raw=True)
        assert isinstance(first_arm, ModelArm)
        return first_arm.languages

    if options.texts or options.source or options.tsv or options.reference or system_paths:
        dataset, system_outputs = datasets.load_dataset(options, resolve_languages, system_paths)
    else:
        dataset = AnalysisDataset.load_demo()
        system_outputs = []
    remaining_outputs = iter(system_outputs)
    arm_specs = [
        spec if isinstance(spec, pb.Arm) else FileArm(spec.name, next(remaining_outputs))
        for spec in parse_arm_specs()
    ]
    resolved_arms = runner.resolve_arms(arm_specs, requested_languages, is_raw=options.raw)
    _, target_language = resolve_languages()
    return resolved_arms, dataset, target_language


def _iter_gate_failures(ranking: SystemRanking, options: Namespace) -> Iterator[str]:
    baseline, *candidates, _copy_baseline = ranking.systems
    for system in candidates or [baseline]:
        if options.min_bleu is not None and system.bleu.value < options.min_bleu:
            yield f"{system.arm} has {system.bleu.value:.2f} BLEU, below --min-bleu"
        if options.max_drop is not None and system.bleu_delta is not None:
            bleu_drop = -system.bleu_delta.value
            if bleu_drop > options.max_drop:
                yield f"{system.arm} drops {bleu_drop:.2f} BLEU, more than --max-drop"
