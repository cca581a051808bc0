"""Graph capture on the CPU: a replay has the same results and errors as eager execution."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dragoman.runtime.compiler.quantization import prepare_matmul
from dragoman.runtime.cpu.graph_capture import CapturedGraph, EagerDispatcher
from dragoman.runtime.cpu.kernels.gather import gather_rows
from dragoman.runtime.cpu.kernels.linear import (
    MatMulOperator,
    apply_epilogue,
    normalize_rows,
    scale_columns,
)
from dragoman.runtime.cpu.ort_matmul import MatMulSession, run_matmul


@given(st.integers(0, 2**32), st.integers(1, 9), st.sampled_from(["int8", "float32"]))
def test_replay_on_new_inputs_equals_eager_execution(seed, row_count, precision):
    rng = np.random.default_rng(seed)
    table = rng.normal(size=(20, 8)).astype(np.float32)
    weights = rng.normal(size=(8, 5)).astype(np.float32)
    gain = rng.normal(size=8).astype(np.float32)
    column_parameters, attributes = prepare_matmul(weights, None, precision)
    matmul = MatMulOperator(**attributes)
    indices = rng.integers(len(table), size=row_count)

    def dispatch_layers(dispatcher):
        [x] = gather_rows(dispatcher, table, indices)
        dispatcher.call_python(np.negative, x, x)
        [normalized] = normalize_rows(dispatcher, x, gain, gain, epsilon=1e-3, subtract_mean=1)
        [scaled] = scale_columns(dispatcher, normalized, factors=gain, addend=x)
        [output] = apply_epilogue(dispatcher, *matmul(dispatcher, scaled), column_parameters)
        return output

    graph = CapturedGraph()
    actual = dispatch_layers(graph)
    indices[:] = rng.integers(len(table), size=row_count)
    graph.replay()

    np.testing.assert_array_equal(actual, dispatch_layers(EagerDispatcher()))


def test_replay_raises_the_error_of_a_failed_kernel():
    graph = CapturedGraph()
    indices = np.array([1])
    gather_rows(graph, np.zeros((2, 4), np.float32), indices)
    graph.replay()
    indices[0] = 2

    with pytest.raises(IndexError, match="out of range"):
        graph.replay()


def test_run_matmul_raises_on_a_shape_mismatch():
    _, attributes = prepare_matmul(np.ones((8, 5), np.float32), None, "float32")
    session = MatMulSession(attributes["graph"])
    x = np.ones((2, 7), np.float32)
    y = np.ones((2, 5), np.float32)

    with pytest.raises(RuntimeError, match="could not multiply"):
        run_matmul(*session.kernel_operands, x, y)


def test_matmul_session_raises_on_an_invalid_graph():
    with pytest.raises(RuntimeError, match="protobuf"):
        MatMulSession(b"not a graph")
