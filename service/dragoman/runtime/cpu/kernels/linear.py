"""Linear and normalization layers.

A linear layer has three parts: a kernel quantizes the input, ONNX Runtime multiplies, and an
epilogue kernel dequantizes and applies the bias, the activation and the residual.
"""

from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dragoman.arrays import Float32Array
from dragoman.jit.decorators import vector_kernel
from dragoman.jit.simd import MASKED_LOGIT, exp, f32, maximum, sigmoid
from dragoman.runtime.cpu.graph_capture import EagerDispatcher
from dragoman.runtime.cpu.ort_matmul import MatMulSession, run_matmul

# A matmul's result before dequantization: int32, or float32 if it is not quantized.
MatMulAccumulator = NDArray[Any]
# The columns of `row_quantization` [rows, 2]. A level represents minimum + level * scale.
ROW_MINIMUM = 0
ROW_SCALE = 1
# The rows of `column_parameters` [3, N].
COLUMN_SCALE = 0
COLUMN_WEIGHT_SUM = 1
COLUMN_BIAS = 2
MIN_ROW_RANGE = f32(1e-30)  # Keeps the scale of a constant row positive.
GELU_SIGMOID_SCALE = f32(2 * np.sqrt(2 / np.pi))
GELU_CUBIC_COEFFICIENT = f32(0.044715)


class Activation(IntEnum):
    NONE = 0
    RELU = 1
    GELU = 2  # The tanh approximation.
    SWISH = 3
    LOG_SOFTMAX = 4


class MatMulOperator:
    """Multiplies by a constant matrix, after quantizing each input row separately.

    ONNX Runtime's dynamic quantization uses one scale for the whole batch, which would break batch
    invariance.

    Args:
        graph: The serialized model that multiplies by the weights [K, N].
        column_count: N.
        quantization_levels: The number of uint8 levels of the input, or 0 for float32.
    """

    def __init__(self, graph: bytes, column_count: int, quantization_levels: int) -> None:
        self._session = MatMulSession(graph)
        self._column_count = column_count
        self._quantization_levels = quantization_levels
        self._input_dtype = np.uint8 if quantization_levels else f32
        self._accumulator_dtype = np.int32 if quantization_levels else f32

    def __call__(
        self, dispatcher: EagerDispatcher, x: Float32Array
    ) -> tuple[MatMulAccumulator, Float32Array]:
        """Return the accumulator [..., N] of `x` [..., K], and its `row_quantization`."""
        rows = _flatten_to_rows(x)
        quantized_rows = dispatcher.allocate_array(rows.shape, self._input_dtype)
        row_quantization = dispatcher.allocate_array((len(rows), 2))
        dispatcher.call_kernel(
            _quantize_rows, rows, self._quantization_levels, quantized_rows, row_quantization
        )
        accumulator_shape = (len(rows), self._column_count)
        accumulator = dispatcher.allocate_array(accumulator_shape, self._accumulator_dtype)
        dispatcher.call_kernel(
            run_matmul, *self._session.kernel_operands, quantized_rows, accumulator
        )
        return accumulator.reshape(*x.shape[:-1], -1), row_quantization


def apply_epilogue(
    dispatcher: EagerDispatcher,
    accumulator: MatMulAccumulator,
    row_quantization: Float32Array,
    column_parameters: Float32Array,
    residual_or_gate: Float32Array | None = None,
    *,
    column_offset: int = 0,
    activation: int = Activation.NONE,
    is_gated: int = False,
) -> tuple[Float32Array]:
    """Return `activation(x @ weights + bias)` [..., N] from the outputs of a `MatMulOperator`.

    Args:
        dispatcher: Allocates the output and calls the kernel.
        accumulator: [..., at least `column_offset` + N].
        row_quantization: [rows, 2], each input row's minimum and scale.
        column_parameters: [3, N], each column's scale, sum of weights, and bias.
        residual_or_gate: [..., N], which is applied after the activation.
        column_offset: This layer's first column, in an accumulator that several layers share.
        activation: An `Activation`.
        is_gated: Whether to multiply by `residual_or_gate`, instead of adding it.
    """
    output = dispatcher.allocate_array((*accumulator.shape[:-1], column_parameters.shape[1]))
    output_rows = _flatten_to_rows(output)
    dispatcher.call_kernel(
        _apply_epilogue,
        _flatten_to_rows(accumulator),
        row_quantization,
        column_parameters,
        _flatten_optional_operand(residual_or_gate, output_rows),
        output_rows,
        column_offset,
        int(activation),
        int(is_gated),
    )
    return (output,)


def normalize_rows(
    dispatcher: EagerDispatcher,
    x: Float32Array,
    gain: Float32Array,
    bias: Float32Array,
    *,
    epsilon: float,
    subtract_mean: int,
) -> tuple[Float32Array]:
    """Normalize the last axis of `x`: LayerNorm if `subtract_mean` is 1, and RMSNorm if it is 0."""
    output = dispatcher.allocate_array(x.shape)
    rows = _flatten_to_rows(x)
    output_rows = _flatten_to_rows(output)
    dispatcher.call_kernel(_normalize_rows, rows, gain, bias, output_rows, epsilon, subtract_mean)
    return (output,)


def scale_columns(
    dispatcher: EagerDispatcher,
    x: Float32Array,
    factors: Float32Array,
    addend: Float32Array | None = None,
) -> tuple[Float32Array]:
    """Return `x * factors + addend`, for `factors` that are a scalar or one per column."""
    output = dispatcher.allocate_array(x.shape)
    output_rows = _flatten_to_rows(output)
    addends = _flatten_optional_operand(addend, output_rows)
    column_factors = np.resize(factors, x.shape[-1])
    rows = _flatten_to_rows(x)
    dispatcher.call_kernel(_scale_columns, rows, column_factors, addends, output_rows)
    return (output,)


def _flatten_to_rows(x: NDArray[Any]) -> NDArray[Any]:
    return x.reshape(-1, x.shape[-1])


def _flatten_optional_operand(
    operand: Float32Array | None, output_rows: Float32Array
) -> Float32Array:
    """Flatten `operand`. For None, return an array with no rows, which a kernel ignores."""
    return output_rows[:0] if operand is None else _flatten_to_rows(operand)


@vector_kernel
def _scale_columns(
    rows: Float32Array, factors: Float32Array, addends: Float32Array, output: Float32Array
) -> None:
    for row in range(len(rows)):
        for i in range(len(factors)):
            scaled = rows[row, i] * factors[i]
            output[row, i] = scaled + (addends[row, i] if len(addends) else f32(0))


@vector_kernel
def _normalize_rows(
    rows: Float32Array,
    gain: Float32Array,
    bias: Float32Array,
    output: Float32Array,
    epsilon: float,
    subtract_mean: int,
) -> None:
    width = len(gain)
    for row in range(len(rows)):
        row_sum = f32(0)
        if subtract_mean:
            for i in range(width):
                row_sum += rows[row, i]
        mean = row_sum / f32(width)
        square_sum = f32(0)
        for i in range(width):
            square_sum += (rows[row, i] - mean) * (rows[row, i] - mean)
        scale = f32(1) / np.sqrt(square_sum / f32(width) + f32(epsilon))
        for i in range(width):
            output[row, i] = (rows[row, i] - mean) * scale * gain[i] + bias[i]


@vector_kernel
def _quantize_rows(
    rows: Float32Array, level_count: int, output: NDArray[Any], row_quantization: Float32Array
) -> None:
    """Map each row's range onto `level_count` levels, or copy the row if `level_count` is 0."""
    for row in range(len(rows)):
        if not level_count:
            row_quantization[row, ROW_MINIMUM] = 0
            row_quantization[row, ROW_SCALE] = 1
            for i in range(rows.shape[1]):
                output[row, i] = rows[row, i]
            continue
        max_value = rows[row, 0]
        negated_min_value = -rows[row, 0]
        for i in range(rows.shape[1]):
            max_value = maximum(max_value, rows[row, i])
            negated_min_value = maximum(negated_min_value, -rows[row, i])
        row_scale = maximum(max_value + negated_min_value, MIN_ROW_RANGE) / f32(level_count - 1)
        inverse_row_scale = f32(1) / row_scale
        row_quantization[row, ROW_MINIMUM] = -negated_min_value
        row_quantization[row, ROW_SCALE] = row_scale
        for i in range(rows.shape[1]):
            output[row, i] = np.int32(
                (rows[row, i] + negated_min_value) * inverse_row_scale + f32(0.5)
            )


@vector_kernel
def _apply_epilogue(
    accumulator: MatMulAccumulator,
    row_quantization: Float32Array,
    column_parameters: Float32Array,
    residual_or_gate: Float32Array,
    output: Float32Array,
    column_offset: int,
    activation: int,
    is_gated: int,
) -> None:
    """Make all passes over one row before the next, so that it stays in the L1 cache."""
    width = column_parameters.shape[1]
    lower_bound = f32(0 if activation == Activation.RELU else MASKED_LOGIT)
    for row in range(len(accumulator)):
        minimum = row_quantization[row, ROW_MINIMUM]
        row_scale = row_quantization[row, ROW_SCALE]
        for i in range(width):
            accumulated = f32(accumulator[row, np.uint64(column_offset + i)])
            y = (
                accumulated * row_scale * column_parameters[COLUMN_SCALE, i]
                + minimum * column_parameters[COLUMN_WEIGHT_SUM, i]
            )
            output[row, i] = maximum(y + column_parameters[COLUMN_BIAS, i], lower_bound)

        if activation == Activation.GELU:
            for i in range(width):
                y = output[row, i]
                gate = sigmoid(GELU_SIGMOID_SCALE * (y + GELU_CUBIC_COEFFICIENT * y * y * y))
                output[row, i] = y * gate
        elif activation == Activation.SWISH:
            for i in range(width):
                output[row, i] *= sigmoid(output[row, i])
        elif activation == Activation.LOG_SOFTMAX:
            max_logit = f32(MASKED_LOGIT)
            exp_sum = f32(0)
            for i in range(width):
                max_logit = maximum(max_logit, output[row, i])
            for i in range(width):
                exp_sum += exp(output[row, i] - max_logit)
            log_normalizer = max_logit + np.log(exp_sum)
            for i in range(width):
                output[row, i] -= log_normalizer

        if len(residual_or_gate) and is_gated:
            for i in range(width):
                output[row, i] *= residual_or_gate[row, i]
        elif len(residual_or_gate):
            for i in range(width):
                output[row, i] += residual_or_gate[row, i]
