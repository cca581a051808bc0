"""`dragoman reversal`: shows the fixed-vector bottleneck on a sequence reversal task."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from dragoman.cli.commands.train import add_recipe_override_argument, require_training_extra

PLOT_FILENAME = "accuracy.png"
TABLE_COLUMN_COUNT = 5


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--sizes",
        type=int,
        nargs="+",
        default=[16, 48, 128],
        metavar="N",
        help="the hidden sizes of the fixed-vector models; the attention model uses the smallest "
        "(default: 16 48 128)",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("runs/reversal"),
        metavar="DIR",
        help="the output directory for the training runs and the plot (default: %(default)s)",
    )
    add_recipe_override_argument(parser)


def run(options: Namespace) -> None:
    require_training_extra()

    # Imported late, so that --help does not load PyTorch.
    from dragoman.zoo.training.reversal_study import measure_reversal_accuracy, plot_accuracy_curves

    hidden_sizes = sorted(set(options.sizes))
    model_count = len(hidden_sizes) + 1  # With the attention model.
    print(f"Training {model_count} models; their logs are in {options.out}", file=sys.stderr)
    curves = measure_reversal_accuracy(hidden_sizes, options.set, options.out)
    plot_path = options.out / PLOT_FILENAME
    plot_accuracy_curves(curves, plot_path)

    # The table has evenly spaced lengths, ending with the longest.
    all_lengths = list(curves[0].accuracy_by_length)
    stride = max(1, len(all_lengths) // TABLE_COLUMN_COUNT)
    lengths = all_lengths[::-stride][::-1]
    print(f"{'Accuracy by length':<20}", *(f"{length:>5}" for length in lengths))
    for curve in curves:
        cells = [f"{curve.accuracy_by_length[length]:>5.0%}" for length in lengths]
        print(f"{curve.name:<20}", *cells)
    print(f"Wrote the plot to {plot_path}")
