"""Parses the command line, runs a subcommand, and converts its errors to an exit status."""

import gc
import io
import logging
import os
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from typing import NamedTuple

from dragoman.errors import DragomanError

EXIT_ERROR = 1
# The statuses that a shell reports for SIGINT and SIGPIPE.
EXIT_INTERRUPTED = 130
EXIT_BROKEN_PIPE = 141
# With the default threshold, the garbage collector runs hundreds of times during imports.
GC_THRESHOLD = 50_000


class Command(NamedTuple):
    """A subcommand, whose module defines `add_arguments(parser)` and `run(options)`."""

    module_name: str
    description: str


COMMANDS_BY_NAME = {
    "serve": Command(
        "dragoman.cli.commands.serve", "Serve the models over gRPC and HTTP, with a web playground."
    ),
    "translate": Command(
        "dragoman.cli.commands.translate",
        "Translate arguments, a file or standard input, with one output line per input line.",
    ),
    "score": Command(
        "dragoman.cli.commands.score",
        "Compute the log-probabilities of given translations, or rerank a Moses n-best list.",
    ),
    "compare": Command(
        "dragoman.cli.commands.compare",
        "Compare models, search strategies and external systems on the same sentences. With "
        "references, rank them by BLEU and test for significance.",
    ),
    "evaluate": Command(
        "dragoman.cli.commands.evaluate",
        "Evaluate one model on a test set: BLEU and chrF by source length and beam size, "
        "perplexity, and search errors.",
    ),
    "diagnose": Command(
        "dragoman.cli.commands.diagnose",
        "Attribute translation errors to the source representation, the decoder or the search.",
    ),
    "experiment": Command(
        "dragoman.cli.commands.experiment",
        "Read a live A/B experiment's metrics from Prometheus, and test whether an arm has won.",
    ),
    "models": Command(
        "dragoman.cli.commands.models",
        "List the models with their cards, and the default model of each language pair and task.",
    ),
    "health": Command(
        "dragoman.cli.commands.health",
        "Check a server's readiness or liveness. Exit with status 0 if it passes, and 1 if not.",
    ),
    "export": Command(
        "dragoman.cli.commands.export",
        "Convert a checkpoint, or a T5 or Marian model, to a bundle that can be served.",
    ),
    "train": Command(
        "dragoman.cli.commands.train", "Train a model on parallel text, or resume a training run."
    ),
    "reversal": Command(
        "dragoman.cli.commands.reversal",
        "Train small models to reverse letter sequences, and plot their accuracy by length.",
    ),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` (default: the process's arguments), and return its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    options = _build_parser(argv).parse_args(argv)

    gc.set_threshold(GC_THRESHOLD)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        exit_status: int = options.run(options) or 0
        sys.stdout.flush()
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except BrokenPipeError:
        # Otherwise Python would flush the closed pipe again at exit, and print an error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_BROKEN_PIPE
    except (DragomanError, OSError) as error:
        print(f"dragoman: {error}", file=sys.stderr)
        return EXIT_ERROR
    return exit_status


def _build_parser(argv: Sequence[str]) -> ArgumentParser:
    """Build a parser for `argv`, importing only the module of the subcommand that it names."""
    parser = ArgumentParser(
        prog="dragoman",
        description="Serve, analyze and train neural machine translation models: fixed-vector "
        "RNNs, RNNs with attention, and Transformers.",
    )
    invoked_name = next((argument for argument in argv if argument in COMMANDS_BY_NAME), None)
    # Subcommands must also run from a source tree, which has no version metadata.
    if invoked_name is None or invoked_name != argv[0]:
        parser.add_argument("--version", action="version", version=version("dragoman"))
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in COMMANDS_BY_NAME.items():
        subparser = subparsers.add_parser(
            name, help=command.description, description=command.description, allow_abbrev=False
        )
        if name == invoked_name:
            module = import_module(command.module_name)
            module.add_arguments(subparser)
            subparser.set_defaults(run=module.run)
    return parser
