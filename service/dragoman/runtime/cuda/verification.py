"""Checks a model's outputs on CUDA against those of its unmodified graphs on the CPU."""

from collections.abc import Iterator
from contextlib import ExitStack, closing

import numpy as np

from dragoman.arrays import Float32Array
from dragoman.bundle.manifest import (
    LOG_PROBABILITIES_OUTPUT,
    SHORTLIST_LOG_PROBABILITIES_OUTPUT,
    SHORTLIST_TOKENS_OUTPUT,
)
from dragoman.errors import Unavailable
from dragoman.runtime.cuda.row_grouping import ROWS_PER_GROUP
from dragoman.runtime.executor import OutputTensors
from dragoman.runtime.model import LoadedModel
from dragoman.runtime.step_runner import StepRunner, tokenize_sources

# More sentences than ROWS_PER_GROUP, so that single rows are not padded to groups.
SAMPLE_TEXTS = (
    "Yes.",
    "A dog runs.",
    "The train to Hamburg leaves at nine.",
    "Two children are playing on the beach.",
    "Please tell me whether the museum is open on Mondays during the winter.",
)
MAX_SOURCE_TOKENS = 32
STEP_COUNT = 4
# The largest accepted difference in a log-probability.
TOLERANCE_BY_PRECISION = {"float32": 0.01, "float16": 0.3}


def verify_cuda_model(model: LoadedModel) -> None:
    """Decode a few sentences with `model` and with its shortlist variant, singly and as beams.

    Raises:
        Unavailable: If a run fails, or a log-probability differs from the CPU's in float32.
    """
    failure = f"{model.bundle.name} does not work in {model.device_config}"
    try:
        reference_model = LoadedModel.load_uncompiled(model.bundle)
        differences = [
            difference
            for rows_per_source in (1, ROWS_PER_GROUP)
            for difference in _iter_differences(model, reference_model, rows_per_source)
        ]
    except Exception as error:  # ONNX Runtime's exceptions have no narrower base class.
        raise Unavailable(f"{failure}: {error}") from error
    max_difference = np.max(differences)  # Unlike the built-in max, np.max propagates NaN.
    tolerance = TOLERANCE_BY_PRECISION[model.device_config.precision]
    if not max_difference <= tolerance:
        raise Unavailable(
            f"{failure}: a log-probability differs from the CPU's by {max_difference:.3g}, and "
            f"the tolerance is {tolerance}"
        )


def _iter_differences(
    model: LoadedModel, reference_model: LoadedModel, rows_per_source: int
) -> Iterator[float]:
    """Yield the largest difference of each step and variant, on the reference's own prefixes."""
    assert model.shortlist_variant
    vocabulary = model.manifest.vocabulary
    source, source_lengths = tokenize_sources(model.bundle, [], SAMPLE_TEXTS, MAX_SOURCE_TOKENS)
    with ExitStack() as stack:

        def start_runner(variant: LoadedModel) -> StepRunner:
            runner = StepRunner(variant, source, source_lengths, STEP_COUNT, rows_per_source)
            return stack.enter_context(closing(runner))

        reference_runner = start_runner(reference_model)
        full_runner = start_runner(model)
        shortlist_runner = start_runner(model.shortlist_variant)
        rows = np.arange(len(source) * rows_per_source)
        tokens = np.full(len(rows), vocabulary.start)
        for _ in range(STEP_COUNT):
            expected = reference_runner.run_step(tokens)[LOG_PROBABILITIES_OUTPUT]
            expected[:, list(vocabulary.never_written)] = -np.inf
            # A source's rows take tokens of different ranks, so that their prefixes differ.
            next_tokens = np.argsort(-expected)[rows, rows % rows_per_source]
            actual = full_runner.run_step(tokens)[LOG_PROBABILITIES_OUTPUT]
            yield np.abs(actual[rows, next_tokens] - expected[rows, next_tokens]).max()
            yield _measure_shortlist_difference(shortlist_runner.run_step(tokens), expected)
            tokens = next_tokens


def _measure_shortlist_difference(outputs: OutputTensors, expected: Float32Array) -> float:
    """Compare each row's best token with `expected` for that token, and with its maximum."""
    rows = np.arange(len(expected))
    scores = outputs[SHORTLIST_LOG_PROBABILITIES_OUTPUT]
    best_columns = scores.argmax(axis=1)
    best_tokens = outputs[SHORTLIST_TOKENS_OUTPUT][rows, best_columns]
    expected_scores = np.stack([expected[rows, best_tokens], expected.max(axis=1)])
    return float(np.abs(scores[rows, best_columns] - expected_scores).max())
