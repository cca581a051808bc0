"""The approximate shortlist: low-rank logits select the few tokens whose exact logits are computed.

The top tokens are selected without sorting the vocabulary. Token i belongs to stripe
i % STRIPE_COUNT, and a threshold that the maxima of k stripes exceed admits at least k tokens.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dragoman.arrays import Float32Array, Int64Array
from dragoman.jit.decorators import kernel, vector_kernel
from dragoman.jit.simd import (
    MASKED_LOGIT,
    approximate_exp,
    compute_greater_than_mask,
    count_trailing_zeros,
    exp,
    f32,
    maximum,
    prefetch,
)
from dragoman.runtime.cpu.graph_capture import CACHE_LINE_BYTES, EagerDispatcher
from dragoman.runtime.cpu.kernels.linear import (
    COLUMN_BIAS,
    COLUMN_SCALE,
    COLUMN_WEIGHT_SUM,
    ROW_MINIMUM,
    ROW_SCALE,
)

STRIPE_COUNT = 256
COMPARE_BLOCK_SIZE = 64
VOCABULARY_TOKENS_PER_CANDIDATE = 320
MIN_CANDIDATE_COUNT = 32
MAX_CANDIDATE_COUNT = 100
# The threshold is found by bisection, at most this far below the largest logit.
THRESHOLD_SEARCH_RANGE = 64
THRESHOLD_BISECTION_STEPS = 12


def compute_min_candidate_count(vocabulary_size: int) -> int:
    """Return the minimum number of candidate tokens in a row, not counting EOS.

    It grows with the vocabulary, as more candidates allow a lower rank, which saves more there.
    """
    candidate_count = vocabulary_size // VOCABULARY_TOKENS_PER_CANDIDATE
    return min(max(MIN_CANDIDATE_COUNT, candidate_count), MAX_CANDIDATE_COUNT)


def compute_approximate_shortlist(
    dispatcher: EagerDispatcher,
    accumulator: NDArray[Any],
    row_quantization: Float32Array,
    column_parameters: Float32Array,
    features: Float32Array,
    weights: NDArray[np.int8],
    scales_and_biases: Float32Array,
    *,
    eos_id: int,
) -> tuple[Float32Array, Int64Array]:
    """Return the log-probabilities and the ids of each row's most probable tokens.

    Args:
        dispatcher: Allocates the outputs and calls the kernel.
        accumulator: [rows, vocabulary]. With the next two, the approximate logits before
            dequantization, as `apply_epilogue` takes them.
        row_quantization: [rows, 2].
        column_parameters: [3, vocabulary].
        features: [rows, width], the input of the output layer.
        weights: [vocabulary, width], the output layer's weights.
        scales_and_biases: [vocabulary, 2], the scale of each token's weights, and its bias.
        eos_id: The token in column 0 of every row.

    Returns:
        Two arrays with room for EOS and 1.5 times the minimum shortlist size. Unused columns have a
        log-probability of minus infinity.
    """
    max_candidate_count = compute_min_candidate_count(len(weights)) * 3 // 2
    shape = (len(accumulator), 1 + max_candidate_count)
    scores = dispatcher.allocate_array(shape)
    tokens = dispatcher.allocate_array(shape, np.int64)
    approximate_operands = (accumulator, row_quantization, column_parameters)
    exact_operands = (features, weights, scales_and_biases)
    dispatcher.call_kernel(
        _fill_shortlist, *approximate_operands, *exact_operands, eos_id, scores, tokens
    )
    return scores, tokens


@vector_kernel
def _fill_shortlist(
    accumulator: NDArray[Any],
    row_quantization: Float32Array,
    column_parameters: Float32Array,
    features: Float32Array,
    weights: NDArray[np.int8],
    scales_and_biases: Float32Array,
    eos_id: int,
    scores: Float32Array,
    tokens: Int64Array,
) -> None:
    vocabulary_size = accumulator.shape[1]
    max_candidate_count = tokens.shape[1] - 1
    min_candidate_count = max_candidate_count * 2 // 3
    stripe_length = (vocabulary_size + STRIPE_COUNT - 1) // STRIPE_COUNT
    striped_logits = np.empty((stripe_length, STRIPE_COUNT), f32)
    approximate_logits = striped_logits.reshape(-1)
    stripe_maxima = np.empty(STRIPE_COUNT, f32)
    candidates = np.empty(vocabulary_size + 1, np.int64)
    approximate_logits[vocabulary_size:] = MASKED_LOGIT
    for row in range(len(accumulator)):
        minimum = row_quantization[row, ROW_MINIMUM]
        row_scale = row_quantization[row, ROW_SCALE]
        for i in range(vocabulary_size):
            approximate_logits[i] = (
                f32(accumulator[row, i]) * row_scale * column_parameters[COLUMN_SCALE, i]
                + minimum * column_parameters[COLUMN_WEIGHT_SUM, i]
                + column_parameters[COLUMN_BIAS, i]
            )
        threshold, max_logit = _find_threshold(striped_logits, stripe_maxima, min_candidate_count)
        candidate_count = _collect_candidates(striped_logits, threshold, candidates, weights)
        if candidate_count > max_candidate_count:
            _move_best_to_front(
                candidates[:candidate_count], approximate_logits, max_candidate_count
            )
            candidate_count = max_candidate_count

        tokens[row] = eos_id
        scores[row] = -np.inf
        for i in range(candidate_count):
            candidate = candidates[i]
            tokens[row, 1 + i] = candidate
            approximate_logits[candidate] = MASKED_LOGIT
        for column in range(1 + candidate_count):
            token = tokens[row, column]
            dot_product = f32(0)
            for i in range(features.shape[1]):
                dot_product += features[row, i] * f32(weights[np.uint64(token), i])
            logit = dot_product * scales_and_biases[token, 0] + scales_and_biases[token, 1]
            scores[row, column] = logit
            max_logit = maximum(max_logit, logit)

        # The softmax normalizer has exact logits for the shortlist, and approximate ones elsewhere.
        exp_sum = f32(0)
        for i in range(vocabulary_size):
            exp_sum += approximate_exp(approximate_logits[i] - max_logit)
        for column in range(1 + candidate_count):
            exp_sum += exp(scores[row, column] - max_logit)
        log_normalizer = max_logit + np.log(exp_sum)
        for column in range(1 + candidate_count):
            scores[row, column] -= log_normalizer


@vector_kernel
def _find_threshold(
    striped_logits: Float32Array, stripe_maxima: Float32Array, min_count: int
) -> tuple[np.float32, np.float32]:
    """Return a threshold that `min_count` stripes exceed, and the largest logit.

    `stripe_maxima` [STRIPE_COUNT] is scratch memory.
    """
    stripe_maxima[:] = MASKED_LOGIT
    for row in range(len(striped_logits)):
        for stripe in range(STRIPE_COUNT):
            stripe_maxima[stripe] = maximum(stripe_maxima[stripe], striped_logits[row, stripe])
    max_logit = f32(MASKED_LOGIT)
    for stripe in range(STRIPE_COUNT):
        max_logit = maximum(max_logit, stripe_maxima[stripe])
    threshold = max_logit - f32(THRESHOLD_SEARCH_RANGE)
    increment = f32(THRESHOLD_SEARCH_RANGE / 2)
    for _ in range(THRESHOLD_BISECTION_STEPS):
        above_count = np.int32(0)  # With 32 bits, a vector has as many counters as logits.
        for stripe in range(STRIPE_COUNT):
            is_above = stripe_maxima[stripe] > threshold + increment
            above_count = np.int32(above_count + np.int32(is_above))
        # A multiplication avoids an unpredictable branch.
        threshold += increment * f32(above_count >= min_count)
        increment *= f32(0.5)
    return threshold, max_logit


@vector_kernel
def _collect_candidates(
    striped_logits: Float32Array,
    threshold: np.float32,
    candidates: Int64Array,
    weights: NDArray[np.int8],
) -> int:
    """Fill `candidates` with the tokens above `threshold`, and return their count."""
    count = 0
    for row in range(len(striped_logits)):
        for start in range(0, STRIPE_COUNT, COMPARE_BLOCK_SIZE):
            mask = compute_greater_than_mask(
                striped_logits, row, start, threshold, COMPARE_BLOCK_SIZE
            )
            while mask:
                candidates[count] = row * STRIPE_COUNT + start + count_trailing_zeros(mask)
                for column in range(0, weights.shape[1], CACHE_LINE_BYTES):
                    prefetch(weights, candidates[count], column)
                mask &= mask - 1  # Clears the lowest set bit.
                count += 1
    return count


@kernel
def _move_best_to_front(candidates: Int64Array, logits: Float32Array, count: int) -> None:
    """Selection-sort the `count` best `candidates`. Numba's own sort takes seconds to compile."""
    for rank in range(count):
        best_index = rank
        for index in range(rank + 1, len(candidates)):
            if logits[candidates[index]] > logits[candidates[best_index]]:
                best_index = index
        candidates[rank], candidates[best_index] = candidates[best_index], candidates[rank]
