"""The fixed-vector bottleneck, measured on the task of reversing a sequence of letters.

It compares fixed-vector models of several hidden sizes with an attention model.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from joblib import Parallel, delayed
from matplotlib.figure import Figure

from dragoman.zoo.training.config.loader import BUILT_IN_RECIPE_DIRECTORY, read_recipe
from dragoman.zoo.training.config.recipe import Recipe, ReversalTaskConfig
from dragoman.zoo.training.data.corpus import CorpusReader, generate_reversal_pairs
from dragoman.zoo.training.distributed import DistributedContext
from dragoman.zoo.training.run import train_model
from dragoman.zoo.training.validation import Validator

MEAN_TEST_PAIRS_PER_LENGTH = 100
TEST_SEED = 2
MAX_TEST_BATCH_TOKENS = 8192
EMBEDDING_SIZE = 32
# By architecture, in TOML. The embedding size and the hidden size are added to these.
FIXED_HYPERPARAMETERS = {
    "fixed-vector": "layers=1, reverse_source=false",
    "attention": f"residual_layers=0, alignment_width={EMBEDDING_SIZE}",
}


@dataclass(frozen=True)
class AccuracyCurve:
    """For each source length, the fraction of letters that a model outputs at the right index."""

    name: str
    accuracy_by_length: dict[int, float]


def measure_reversal_accuracy(
    hidden_sizes: Sequence[int], overrides: Sequence[str], output_directory: Path
) -> list[AccuracyCurve]:
    """Train and evaluate the models in parallel, each on one core.

    Args:
        hidden_sizes: The sizes of the fixed-vector models. The attention model has the smallest.
        overrides: Changes to the `reversal` recipe, as for `read_recipe`.
        output_directory: The parent of the run directories.

    Returns:
        A curve for each of `hidden_sizes`, and then the attention model's.
    """
    variants = [("fixed-vector", hidden_size) for hidden_size in hidden_sizes]
    variants.append(("attention", min(hidden_sizes)))
    recipes = {
        f"{architecture}-{hidden_size}": _read_variant_recipe(architecture, hidden_size, overrides)
        for architecture, hidden_size in variants
    }
    # The last models are the slowest, so they start first.
    curves = Parallel(n_jobs=-1)(
        delayed(_train_and_evaluate)(recipe, output_directory / name)
        for name, recipe in reversed(recipes.items())
    )
    return list(curves)[::-1]


def plot_accuracy_curves(curves: Sequence[AccuracyCurve], path: Path) -> None:
    """Write a plot of accuracy against source length to the image file `path`."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for curve in curves:
        lengths = list(curve.accuracy_by_length)
        accuracies = list(curve.accuracy_by_length.values())
        line_style = "s--" if curve.name.startswith("attention") else "o-"
        axes.plot(lengths, accuracies, line_style, label=curve.name, markersize=4)
    axes.set(xlabel="Letters to reverse", ylabel="Accuracy per letter", ylim=(0, 1.03))
    axes.locator_params("x", integer=True)
    axes.legend(title="Model and hidden size")
    figure.savefig(path)


def _read_variant_recipe(architecture: str, hidden_size: int, overrides: Sequence[str]) -> Recipe:
    sizes = f"width={EMBEDDING_SIZE}, cells={hidden_size}"
    model_overrides = [
        f'model.architecture="{architecture}"',
        f"model.hyperparameters={{{sizes}, {FIXED_HYPERPARAMETERS[architecture]}}}",
    ]
    return read_recipe(BUILT_IN_RECIPE_DIRECTORY / "reversal.toml", [*model_overrides, *overrides])


def _train_and_evaluate(recipe: Recipe, run_directory: Path) -> AccuracyCurve:
    model, tokenizer = train_model(
        recipe,
        CorpusReader(run_directory),
        run_directory,
        DistributedContext(torch.device("cpu")),
        is_quiet=True,
    )
    max_length = max(corpus.reversal.longest for corpus in recipe.corpora if corpus.reversal)
    test_config = ReversalTaskConfig(
        pairs=MEAN_TEST_PAIRS_PER_LENGTH * max_length, longest=max_length, seed=TEST_SEED
    )
    test_pairs = list(generate_reversal_pairs(test_config))
    outputs = Validator(test_pairs, tokenizer, MAX_TEST_BATCH_TOKENS).translate_sources(model)
    accuracies = defaultdict[int, list[float]](list)
    for (_, reference), output in zip(test_pairs, outputs, strict=True):
        letters = reference.split()
        letter_pairs = zip(letters, output.split(), strict=False)
        correct_count = sum(expected == actual for expected, actual in letter_pairs)
        accuracies[len(letters)].append(correct_count / len(letters))
    means = {length: float(np.mean(accuracies[length])) for length in sorted(accuracies)}
    return AccuracyCurve(run_directory.name, means)
