"""Decoder attention over the KV cache, and writes to that cache.

These operators implement a bundle's ONNX functions, whose bodies first gather every row's keys and
values into a padded copy. The kernels read the cache in place, and stop at each row's own length.
Tests check that the two agree.

In every operator, `slots` [rows, length] lists the cache slots that each row attends to, padded
with NO_SLOT, and each slot holds a key followed by a value.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dragoman.arrays import Float32Array, Int64Array
from dragoman.bundle.manifest import NO_SLOT
from dragoman.jit.decorators import kernel, vector_kernel
from dragoman.jit.simd import (
    MASKED_LOGIT,
    dot,
    exp,
    f32,
    load_vector,
    make_zero_vector,
    maximum,
    multiply_add,
    narrow_to_cache_dtype,
    prefetch,
    store_vector,
    tanh,
    widen_to_float32,
)
from dragoman.runtime.cpu.graph_capture import CACHE_LINE_BYTES, EagerDispatcher

CpuCacheTensor = NDArray[Any]  # [slots, width], of float32 or float16.
# A batch's state exceeds the CPU caches, and the hardware prefetcher cannot predict its slots.
PREFETCH_DISTANCE_ROWS = 2
# A kernel takes an empty array for an omitted operand.
OMITTED_VECTOR = np.empty(0, f32)
OMITTED_MATRIX = np.empty((0, 0), f32)
NO_COVERAGE_OPERANDS = (OMITTED_VECTOR, OMITTED_MATRIX, OMITTED_MATRIX)


def store_rows(
    dispatcher: EagerDispatcher, cache: CpuCacheTensor, slots: Int64Array, rows: Float32Array
) -> tuple[CpuCacheTensor]:
    """Write `rows` [..., width] to `slots` [...] of `cache`, in place."""
    flat_rows = rows.reshape(-1, cache.shape[1])
    cache_view = view_float16_as_uint16(cache)
    dispatcher.call_kernel(_scatter_rows, cache_view, slots.reshape(-1), flat_rows)
    return (cache,)


def compute_dot_attention(
    dispatcher: EagerDispatcher,
    query: Float32Array,
    cache: CpuCacheTensor,
    slots: Int64Array,
    position_bias: Float32Array,
    *,
    heads: int,
) -> tuple[Float32Array]:
    """Return the multi-head scaled dot-product attention [rows, width] of `query` [rows, width].

    `position_bias` [2 * max distance + 1, heads] is added to the scores, by each key's offset from
    the query. A query's position is that of its last slot.
    """
    contexts = dispatcher.allocate_array(query.shape)
    attend = _specialize_dot_attention(heads, query.shape[1] // heads)
    inputs = (query, view_float16_as_uint16(cache), slots, position_bias)
    dispatcher.call_kernel(attend, *inputs, contexts, OMITTED_MATRIX)
    return (contexts,)


def compute_dot_attention_weights(
    dispatcher: EagerDispatcher,
    query: Float32Array,
    cache: CpuCacheTensor,
    slots: Int64Array,
    *,
    heads: int,
) -> tuple[Float32Array]:
    """Return the weights [rows, length] of dot-product attention with no bias, mean over heads."""
    weights = dispatcher.allocate_array(slots.shape)
    unused_contexts = dispatcher.allocate_array(query.shape)
    attend = _specialize_dot_attention(heads, query.shape[1] // heads)
    zero_bias = np.zeros((1, heads), f32)
    inputs = (query, view_float16_as_uint16(cache), slots, zero_bias)
    dispatcher.call_kernel(attend, *inputs, unused_contexts, weights)
    return (weights,)


def compute_additive_attention(
    dispatcher: EagerDispatcher,
    query: Float32Array,
    cache: CpuCacheTensor,
    slots: Int64Array,
    energy: Float32Array,
) -> tuple[Float32Array]:
    """Return the contexts [rows, value width] for the scores `energy . tanh(query + key)`.

    `query` is [rows, key width], and `energy` is [key width].
    """
    contexts = dispatcher.allocate_array((len(query), cache.shape[1] - len(energy)))
    inputs = (query, view_float16_as_uint16(cache), slots, energy)
    dispatcher.call_kernel(
        _attend_additively, *inputs, contexts, OMITTED_MATRIX, *NO_COVERAGE_OPERANDS
    )
    return (contexts,)


def compute_additive_attention_weights(
    dispatcher: EagerDispatcher,
    query: Float32Array,
    cache: CpuCacheTensor,
    slots: Int64Array,
    energy: Float32Array,
) -> tuple[Float32Array]:
    """Return the weights [rows, length] of `compute_additive_attention`."""
    weights = dispatcher.allocate_array(slots.shape)
    empty_contexts = dispatcher.allocate_array((len(query), 0))
    inputs = (query, view_float16_as_uint16(cache), slots, energy)
    dispatcher.call_kernel(
        _attend_additively, *inputs, empty_contexts, weights, *NO_COVERAGE_OPERANDS
    )
    return (weights,)


def compute_coverage_attention(
    dispatcher: EagerDispatcher,
    query: Float32Array,
    cache: CpuCacheTensor,
    slots: Int64Array,
    energy: Float32Array,
    coverage_gain: Float32Array,
    coverage: Float32Array,
) -> tuple[Float32Array, Float32Array, Float32Array]:
    """Compute additive attention with `coverage_gain` times a token's coverage added to its key.

    `coverage_gain` is [key width], and `coverage` is [rows, max source length].

    Returns:
        The contexts, the weights [rows, length], and `coverage` plus those weights.
    """
    contexts = dispatcher.allocate_array((len(query), cache.shape[1] - len(energy)))
    weights = dispatcher.allocate_array(slots.shape)
    next_coverage = dispatcher.allocate_array(coverage.shape)
    inputs = (query, view_float16_as_uint16(cache), slots, energy)
    coverage_operands = (coverage_gain, coverage, next_coverage)
    dispatcher.call_kernel(_attend_additively, *inputs, contexts, weights, *coverage_operands)
    return contexts, weights, next_coverage


def view_float16_as_uint16(tensor: CpuCacheTensor) -> CpuCacheTensor:
    """Return a view that Numba accepts, as it has no float16. A float32 `tensor` is unchanged."""
    return tensor.view(np.uint16) if tensor.itemsize == 2 else tensor


@kernel
def _scatter_rows(cache: CpuCacheTensor, slots: Int64Array, rows: Float32Array) -> None:
    for row, slot in enumerate(slots):
        for i in range(cache.shape[1]):
            cache[slot, i] = narrow_to_cache_dtype(rows[row, i], cache)


@cache
def _specialize_dot_attention(head_count: int, head_size: int) -> Callable[..., None]:
    """Return a kernel for a constant `head_size`, so that a query and context stay in registers."""
    value_offset = head_count * head_size
    scale = f32(head_size**-0.5)

    @vector_kernel
    def attend(
        queries: Float32Array,
        cache: CpuCacheTensor,
        slots: Int64Array,
        position_bias: Float32Array,
        contexts: Float32Array,
        mean_weights: Float32Array,
    ) -> None:
        # One row's scores as a flat [heads, length], and later their exponentials.
        scores = np.empty(head_count * slots.shape[1], f32)
        max_distance = len(position_bias) // 2
        zero = make_zero_vector(head_size)
        mean_weights[:] = 0
        for row in range(len(queries)):
            length = _count_slots(slots[row])
            prefetch_slots = slots[min(row + PREFETCH_DISTANCE_ROWS, len(queries) - 1)]

            for head in range(head_count):
                query = load_vector(queries, row, head * head_size, head_size)
                max_score = f32(MASKED_LOGIT)
                for position in range(length):
                    # Each head prefetches an equal part of the slot's key and value.
                    for column in range(0, 2 * head_size, CACHE_LINE_BYTES // cache.itemsize):
                        prefetch(cache, prefetch_slots[position], 2 * head * head_size + column)
                    key = load_vector(cache, slots[row, position], head * head_size, head_size)
                    score = scale * dot(query, key)
                    if max_distance:
                        score += position_bias[max(0, max_distance + 1 + position - length), head]
                    max_score = maximum(max_score, score)
                    scores[np.uint64(head * length + position)] = score
                for position in range(length):
                    scores[np.uint64(head * length + position)] -= max_score

            for i in range(head_count * length):  # One loop for all heads, to fill SIMD vectors.
                scores[i] = exp(scores[i])

            for head in range(head_count):
                context = zero
                weight_sum = f32(0)
                value_column = value_offset + head * head_size
                for position in range(length):
                    weight = scores[np.uint64(head * length + position)]
                    value = load_vector(cache, slots[row, position], value_column, head_size)
                    context = multiply_add(weight, value, context)
                    weight_sum += weight
                normalized_context = multiply_add(f32(1) / weight_sum, context, zero)
                store_vector(contexts, row, head * head_size, normalized_context)
                if len(mean_weights):
                    for position in range(length):
                        weight = scores[head * length + position]
                        mean_weights[row, position] += weight / (weight_sum * head_count)

    return attend


@vector_kernel
def _attend_additively(
    queries: Float32Array,
    cache: CpuCacheTensor,
    slots: Int64Array,
    energy: Float32Array,
    contexts: Float32Array,
    output_weights: Float32Array,
    coverage_gain: Float32Array,
    coverage: Float32Array,
    next_coverage: Float32Array,
) -> None:
    """Fill those of `contexts`, `output_weights` and `next_coverage` that are not empty."""
    contexts[:] = 0
    output_weights[:] = 0
    weights = np.empty(slots.shape[1], f32)
    query_with_coverage = np.empty(len(coverage_gain), f32)
    for row in range(len(queries)):
        length = _count_slots(slots[row])
        query = query_with_coverage if len(coverage_gain) else queries[row]
        for position in range(length):
            slot = slots[row, position]
            score = f32(0)
            for i in range(len(coverage_gain)):
                query_with_coverage[i] = (
                    queries[row, i] + coverage_gain[i] * coverage[row, position]
                )
            for i in range(len(energy)):
                score += energy[i] * tanh(query[i] + widen_to_float32(cache[slot, i]))
            weights[position] = score
        _apply_softmax(weights, length)
        for position in range(next_coverage.shape[1]):
            increment = weights[position] if position < length else f32(0)
            next_coverage[row, position] = coverage[row, position] + increment
        for position in range(length):
            value = cache[slots[row, position], len(energy) :]
            weight = weights[position]
            if len(output_weights):
                output_weights[row, position] = weight
            for i in range(contexts.shape[1]):
                contexts[row, i] += weight * widen_to_float32(value[i])


@kernel
def _count_slots(slots: Int64Array) -> int:
    """Return the length of `slots` without its padding, but at least 1."""
    length = 1
    while length < len(slots) and slots[length] != NO_SLOT:
        length += 1
    return length


@vector_kernel
def _apply_softmax(scores: Float32Array, length: int) -> None:
    """Replace `scores[:length]` with its softmax."""
    max_score = scores[0]
    exp_sum = f32(0)
    for i in range(length):
        max_score = maximum(max_score, scores[i])
    for i in range(length):
        scores[i] = exp(scores[i] - max_score)
        exp_sum += scores[i]
    for i in range(length):
        scores[i] /= exp_sum
