"""The flags that define the arms of an analysis, and its beam sweep."""

import shlex
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple, NoReturn

from dragoman.analysis.arms import ModelArm
from dragoman.analysis.breakdowns import DEFAULT_SWEEP_BEAM_SIZES, DEFAULT_SWEEP_SENTENCE_COUNT
from dragoman.analysis.dataset import AnalysisDataset
from dragoman.analysis.runner import AnalysisRunner
from dragoman.cli.inputs.datasets import load_dataset
from dragoman.cli.options import decoding
from dragoman.cli.options.value_parsers import parse_positive_int, parse_utf8_text
from dragoman.errors import InvalidArgument
from dragoman.protocol.formatting import is_auto_language
from dragoman.v1 import translation_pb2 as pb

MAX_BEAM_SIZE = 1000


class SystemOutputFile(NamedTuple):
    """The value of --system: a file with an external system's translations."""

    name: str
    path: Path


class _ArmParser(ArgumentParser):
    """Raises InvalidArgument where ArgumentParser would exit."""

    def error(self, message: str) -> NoReturn:
        raise InvalidArgument(message)


def add_sweep_arguments(parser: ArgumentParser, default_help_suffix: str = "") -> None:
    group = parser.add_argument_group("beam sweep", "Measures quality as a function of beam size.")
    default_sizes = ",".join(map(str, DEFAULT_SWEEP_BEAM_SIZES))
    group.add_argument(
        "--beam-sizes",
        type=_parse_beam_sizes,
        metavar="N,...",
        help="the beam sizes to try, or none to skip the sweep "
        f"(default: {default_sizes}{default_help_suffix})",
    )
    group.add_argument(
        "--sweep-sentences",
        type=parse_positive_int,
        default=DEFAULT_SWEEP_SENTENCE_COUNT,
        metavar="N",
        help="run the sweep on N evenly spaced sentences (default: %(default)s)",
    )


def add_text_layer_arguments(parser: ArgumentParser) -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--raw",
        action="store_true",
        default=True,
        help="measure the model alone, without preprocessing or postprocessing (the default)",
    )
    group.add_argument(
        "--text-layer",
        action="store_false",
        dest="raw",
        help="measure the model with preprocessing and postprocessing, as it is served",
    )


def parse_system_file(text: str) -> SystemOutputFile:
    """Parse "[NAME=]FILE". The name of an existing file is not split, even if it contains "="."""
    name, _, path = parse_utf8_text(text).partition("=")
    if name and path and not Path(text).exists():
        return SystemOutputFile(name, Path(path))
    return SystemOutputFile(text, Path(text))


def parse_arm(arm_spec: str, options: Namespace) -> pb.Arm:
    """Parse an arm such as "attention --beam-size 12".

    The arm inherits the command's decoding flags from `options`. If it has its own --strategy, it
    does not inherit the strategy-specific ones. Raises InvalidArgument for an invalid flag.
    """
    parser = _ArmParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--name")
    parser.add_argument("arm_model", metavar="MODEL", nargs="?")
    decoding.add_decoding_arguments(parser)
    try:
        arguments = shlex.split(arm_spec)
        inherited_options = deepcopy(options)
        if any(argument.partition("=")[0] == "--strategy" for argument in arguments):
            decoding.reset_strategy_options(inherited_options)
        arm_options = parser.parse_args(arguments, inherited_options)
        arm_decoding = decoding.build_decoding(arm_options)
        return pb.Arm(name=arm_options.name, model=arm_options.arm_model, decoding=arm_decoding)
    except (InvalidArgument, ValueError) as error:
        raise InvalidArgument(f"{arm_spec}: {error}" if arm_spec else str(error)) from None


def load_arm_and_dataset(
    runner: AnalysisRunner, options: Namespace
) -> tuple[ModelArm, AnalysisDataset]:
    """Return the arm of --model, and the test set.

    The test set is read first, so that most input errors are reported before a model is loaded.
    """

    def resolve_arm() -> ModelArm:
        arm_message = parse_arm(options.model or "", options)
        [arm] = runner.resolve_arms([arm_message], get_language_pair(options), is_raw=options.raw)
        assert isinstance(arm, ModelArm)
        return arm

    dataset, _ = load_dataset(options, get_languages=lambda: resolve_arm().languages)
    return resolve_arm(), dataset


def get_language_pair(options: Namespace) -> tuple[str, str]:
    """Return --from and --to, each empty if omitted. Raises InvalidArgument for --from auto."""
    if is_auto_language(options.source_language):
        raise InvalidArgument(
            "--from auto is for translate and score; give the test set's language, such as en"
        )
    return options.source_language or "", options.target_language or ""


def _parse_beam_sizes(text: str) -> tuple[int, ...]:
    if text.lower() == "none":
        return ()
    sizes = tuple(map(parse_positive_int, text.split(",")))
    if max(sizes) > MAX_BEAM_SIZE:
        raise ArgumentTypeError(f"a beam size must be at most {MAX_BEAM_SIZE}, not {max(sizes)}")
    return sizes
