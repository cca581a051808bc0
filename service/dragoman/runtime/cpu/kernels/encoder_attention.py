"""The encoder's bidirectional multi-head self-attention."""

from collections.abc import Callable
from functools import cache

import numpy as np

from dragoman.arrays import Float32Array, Int64Array
from dragoman.jit.decorators import vector_kernel
from dragoman.jit.simd import (
    exp,
    f32,
    load_vector,
    make_zero_vector,
    maximum,
    multiply_add,
    store_vector,
)
from dragoman.runtime.cpu.graph_capture import EagerDispatcher

# Scores are computed in tiles of this many queries by this many keys.
QUERIES_PER_TILE = 4  # The kernel is unrolled by hand for this value.
KEYS_PER_VECTOR = 16


def compute_encoder_attention(
    dispatcher: EagerDispatcher,
    query: Float32Array,
    keys_and_values: Float32Array,
    lengths: Int64Array,
    position_bias: Float32Array,
    *,
    heads: int,
) -> tuple[Float32Array]:
    """Return the contexts [batch, length, width], which are zero at padding positions.

    Args:
        dispatcher: Allocates the output and calls the kernel.
        query: [batch, length, width].
        keys_and_values: [batch, length, 2 * width].
        lengths: [batch], the number of tokens in each source. Or [batch, n], if each row is a
            concatenation of up to n sources.
        position_bias: [2 * max distance + 1, heads], by a key's clipped offset from its query.
        heads: The number of attention heads.
    """
    contexts = dispatcher.allocate_array(query.shape)
    attend = _specialize_encoder_attention(query.shape[2] // heads)
    row_lengths = lengths.reshape(len(query), -1)
    dispatcher.call_kernel(attend, query, keys_and_values, row_lengths, position_bias, contexts)
    return (contexts,)


@cache
def _specialize_encoder_attention(head_size: int) -> Callable[..., None]:
    """Return a kernel for a constant `head_size`, so that a context stays in registers."""
    scale = f32(head_size**-0.5)

    @vector_kernel
    def attend(
        batch_queries: Float32Array,
        batch_keys_and_values: Float32Array,
        lengths: Int64Array,
        position_bias: Float32Array,
        batch_contexts: Float32Array,
    ) -> None:
        width = batch_queries.shape[2]
        max_distance = len(position_bias) // 2
        zero_scores = make_zero_vector(KEYS_PER_VECTOR)
        zero_context = make_zero_vector(head_size)
        end = 0
        for source_index in range(lengths.size):
            batch_row, index_in_row = divmod(source_index, lengths.shape[1])
            length = lengths[batch_row, index_in_row]
            if not index_in_row:
                end = 0
                batch_contexts[batch_row][lengths[batch_row].sum() :] = 0
            if not length:
                continue
            start = end
            end += length
            padded_length = (length + KEYS_PER_VECTOR - 1) // KEYS_PER_VECTOR * KEYS_PER_VECTOR
            last_position = length - 1
            zero_offset_index = length + QUERIES_PER_TILE - 1  # Into `bias_by_offset`.
            transposed_keys = np.empty((head_size, padded_length), f32)
            scores = np.empty((QUERIES_PER_TILE, padded_length), f32)
            flat_scores = scores.reshape(-1)
            bias_by_offset = np.empty(padded_length + zero_offset_index, f32)
            queries = batch_queries[batch_row][start:end]
            keys_and_values = batch_keys_and_values[batch_row][start:end]
            contexts = batch_contexts[batch_row][start:end]

            for head_column in range(0, width, head_size):
                # With transposed keys, a score needs no sum across SIMD lanes. The padding repeats
                # the last key.
                for position in range(padded_length):
                    key_row = min(position, last_position)
                    for i in range(head_size):
                        key_element = keys_and_values[key_row, np.uint64(head_column + i)]
                        transposed_keys[i, position] = key_element * scale
                if max_distance:
                    head = head_column // head_size
                    for i in range(len(bias_by_offset)):
                        offset = max(-max_distance, min(i - zero_offset_index, max_distance))
                        bias_by_offset[i] = position_bias[max_distance + offset, head]

                for tile_start in range(0, length, QUERIES_PER_TILE):
                    query0 = queries[tile_start, head_column:]
                    query1 = queries[min(tile_start + 1, last_position), head_column:]
                    query2 = queries[min(tile_start + 2, last_position), head_column:]
                    query3 = queries[min(tile_start + 3, last_position), head_column:]
                    for position in range(0, padded_length, KEYS_PER_VECTOR):
                        scores0 = scores1 = scores2 = scores3 = zero_scores
                        for i in range(head_size):
                            keys = load_vector(transposed_keys, i, position, KEYS_PER_VECTOR)
                            scores0 = multiply_add(query0[i], keys, scores0)
                            scores1 = multiply_add(query1[i], keys, scores1)
                            scores2 = multiply_add(query2[i], keys, scores2)
                            scores3 = multiply_add(query3[i], keys, scores3)
                        store_vector(scores, 0, position, scores0)
                        store_vector(scores, 1, position, scores1)
                        store_vector(scores, 2, position, scores2)
                        store_vector(scores, 3, position, scores3)

                    # The softmax's numerators.
                    for row in range(QUERIES_PER_TILE):
                        if max_distance:
                            bias_start = zero_offset_index - tile_start - row
                            for i in range(padded_length):
                                scores[row, i] += bias_by_offset[np.uint64(bias_start + i)]
                        max_score = scores[row, 0]
                        scores[row, length:] = max_score  # Padding must not raise the maximum.
                        for position in range(padded_length):
                            max_score = maximum(max_score, scores[row, position])
                        for position in range(padded_length):
                            scores[row, position] -= max_score
                    for i in range(len(flat_scores)):
                        flat_scores[i] = exp(flat_scores[i])

                    value_column = width + head_column
                    for row in range(min(QUERIES_PER_TILE, length - tile_start)):
                        context = zero_context
                        weight_sum = f32(0)
                        for position in range(length):
                            value = load_vector(keys_and_values, position, value_column, head_size)
                            context = multiply_add(scores[row, position], value, context)
                            weight_sum += scores[row, position]
                        context = multiply_add(f32(1) / weight_sum, context, zero_context)
                        store_vector(contexts, tile_start + row, head_column, context)

    return attend
