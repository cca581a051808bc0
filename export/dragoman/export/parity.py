"""The parity check: incremental decoding of a bundle against teacher forcing in PyTorch."""

import numpy as np
import torch

from dragoman.arrays import Float32Array, Int64Array
from dragoman.bundle.manifest import LOG_PROBABILITIES_OUTPUT
from dragoman.runtime.model import LoadedModel
from dragoman.runtime.step_runner import StepRunner
from dragoman.zoo.architecture import Architecture

# Each batch's source lengths and prefix length. No padded size is one of those in
# `onnx_graphs.TRACED_AXIS_SIZES`, so a size that tracing has made constant fails the check.
PARITY_BATCH_SHAPES = (((1,), 1), ((3, 11, 1, 8, 11), 9), ((70, 33, 70), 40))


def measure_max_difference(torch_model: Architecture, loaded_model: LoadedModel) -> float:
    """Return the largest absolute difference in any log-probability on a few random batches."""
    vocabulary_size = loaded_model.manifest.vocabulary.size
    rng = np.random.default_rng(0)
    differences = []
    for source_lengths, prefix_length in PARITY_BATCH_SHAPES:
        lengths = np.array(source_lengths, np.int64)
        source = rng.integers(vocabulary_size, size=(len(lengths), lengths.max()))
        prefix = rng.integers(vocabulary_size, size=(len(lengths), prefix_length))
        with torch.no_grad():
            expected = torch_model(*map(torch.from_numpy, (source, lengths, prefix)))
        actual = compute_stepwise_log_probabilities(loaded_model, source, lengths, prefix)
        differences.append(np.abs(actual - expected.numpy()).max())
    return float(np.max(differences))  # Unlike the built-in max, np.max propagates NaN.


def compute_stepwise_log_probabilities(
    model: LoadedModel, source: Int64Array, source_lengths: Int64Array, prefix: Int64Array
) -> Float32Array:
    """Decode `prefix` [B, T] one position at a time, and return log-probabilities [B, T, V]."""
    runner = StepRunner(model, source, source_lengths, max_steps=prefix.shape[1])
    steps = [runner.run_step(tokens)[LOG_PROBABILITIES_OUTPUT].copy() for tokens in prefix.T]
    return np.stack(steps, axis=1)
