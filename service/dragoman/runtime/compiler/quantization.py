"""Prepares weight matrices for the CPU's matmul, with symmetric per-column int8 quantization."""

from functools import cache
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from dragoman.arrays import Float32Array
from dragoman.runtime.compiler.graph import ONNX_IR_VERSION, Array
from dragoman.runtime.cpu.ort_matmul import MatMulSession, run_matmul
from dragoman.runtime.device_profile import Precision

MAX_INT8_WEIGHT = 127
MAX_UINT8_ACTIVATION = 255
MIN_COLUMN_MAGNITUDE = 1e-30  # Keeps the scale of an all-zero column positive.
MATMUL_OPSET_VERSION = 23


def prepare_matmul(
    weights: Float32Array, bias: Float32Array | None, precision: Precision
) -> tuple[Float32Array, dict[str, Any]]:
    """Prepare `x @ weights + bias`, for `weights` [K, N] and `bias` [N].

    Returns:
        The `column_parameters` [3, N] of `apply_epilogue`, and the keyword arguments of
        `MatMulOperator`.
    """
    column_count = weights.shape[1]
    stored_weights: Array
    if precision == "int8":
        stored_weights, scales = quantize_weights(weights)
        quantization_levels = detect_quantization_levels()
    else:
        stored_weights = weights
        scales = np.ones(column_count)
        quantization_levels = 0
    # Sum the rounded weights, so that the zero-point correction cancels the accumulator's offset.
    column_sums = stored_weights.sum(axis=0, dtype=np.float64) * scales
    if bias is None:
        bias = np.zeros(column_count, np.float32)
    column_parameters = np.stack([scales, column_sums, bias]).astype(np.float32)
    attributes = {
        "graph": _build_matmul_graph(stored_weights),
        "column_count": column_count,
        "quantization_levels": quantization_levels,
    }
    return column_parameters, attributes


def quantize_weights(weights: Float32Array) -> tuple[Array, Array]:
    """Return `weights` [K, N] as int8, and the scale [N] of each column."""
    scales = np.maximum(np.abs(weights).max(axis=0), MIN_COLUMN_MAGNITUDE) / MAX_INT8_WEIGHT
    return np.rint(weights / scales).astype(np.int8), scales


@cache
def detect_quantization_levels() -> int:
    """Return the number of activation levels: 256, or 128 if the u8 x s8 matmul saturates.

    Without VNNI, x86 adds pairs of products in 16 bits, which holds 2 x 127 x 127 but not
    2 x 255 x 127. ONNX Runtime selects the kernel, so a probe is more reliable than CPU flags.
    """
    activations = np.full((4, 64), MAX_UINT8_ACTIVATION, np.uint8)
    weights = np.full((64, 64), MAX_INT8_WEIGHT, np.int8)
    session = MatMulSession(_build_matmul_graph(weights))
    actual = np.empty(activations.shape, np.int32)
    run_matmul(*session.kernel_operands, activations, actual)
    expected = activations.astype(np.int32) @ weights
    return 256 if np.array_equal(actual, expected) else 128


def _build_matmul_graph(weights: Array) -> bytes:
    """Return the serialized model `y = x @ weights`, for int8 or float32 `weights` [K, N]."""
    is_quantized = weights.dtype == np.int8
    input_type = TensorProto.UINT8 if is_quantized else TensorProto.FLOAT
    output_type = TensorProto.INT32 if is_quantized else TensorProto.FLOAT
    input_size, output_size = weights.shape
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger" if is_quantized else "MatMul", ["x", "w"], ["y"])],
        name="matmul",
        inputs=[helper.make_tensor_value_info("x", input_type, ["rows", input_size])],
        outputs=[helper.make_tensor_value_info("y", output_type, ["rows", output_size])],
        initializer=[numpy_helper.from_array(weights, "w")],
    )
    opsets = [helper.make_opsetid("", MATMUL_OPSET_VERSION)]
    model = helper.make_model(graph, ir_version=ONNX_IR_VERSION, opset_imports=opsets)
    return bytes(model.SerializeToString())
