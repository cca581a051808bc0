"""`dragoman train`: trains a model from a recipe, or resumes a run."""

from argparse import ArgumentParser, Namespace
from importlib.util import find_spec
from pathlib import Path

from dragoman.errors import Unavailable

REQUIRED_MODULES = ("torch", "sacrebleu", "matplotlib")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "recipe", metavar="RECIPE", help="a TOML recipe file, or the name of a built-in recipe"
    )
    parser.add_argument(
        "--data",
        type=Path,
        metavar="DIR",
        help="the base directory of the recipe's relative paths (default: the recipe file's "
        "directory, or the current directory for a built-in recipe)",
    )
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="the run directory; an interrupted run in it is resumed (default: runs/RECIPE)",
    )
    add_recipe_override_argument(parser)
    parser.add_argument(
        "--finish",
        action="store_true",
        help="write the final model of an interrupted run, without training further",
    )
    parser.add_argument(
        "--device",
        choices=["auto", "cpu", "cuda"],
        default="auto",
        help="the device to train on (default: auto, which uses CUDA if it is available)",
    )
    parser.add_argument(
        "--encoding",
        default="utf-8",
        help="the encoding of the corpus files (default: %(default)s)",
    )


def add_recipe_override_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override a recipe key, as in --set schedule.steps=100; repeatable",
    )


def require_training_extra() -> None:
    """Raise Unavailable if a package of the `train` extra is not installed."""
    if missing_modules := [name for name in REQUIRED_MODULES if not find_spec(name)]:
        raise Unavailable(
            f"training needs {' and '.join(missing_modules)}: install the `train` extra "
            '(in a clone: pip install ".[train]")'
        )


def run(options: Namespace) -> None:
    require_training_extra()

    # Imported late, so that --help does not load PyTorch.
    from dragoman.zoo.training.config.loader import find_recipe, read_recipe
    from dragoman.zoo.training.data.corpus import CorpusReader
    from dragoman.zoo.training.distributed import init_distributed_context
    from dragoman.zoo.training.run import train_model

    recipe_path = find_recipe(options.recipe)
    recipe = read_recipe(recipe_path, options.set)
    data_directory = options.data or Path(options.recipe).parent
    run_directory = options.out or Path("runs", recipe_path.stem)
    corpus_reader = CorpusReader(data_directory, options.encoding)
    with init_distributed_context(options.device) as context:
        train_model(recipe, corpus_reader, run_directory, context, finalize_only=options.finish)
