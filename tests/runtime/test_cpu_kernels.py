"""The CPU operators against their references: a bundle's ONNX functions, PyTorch and NumPy."""

from functools import cache

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from dragoman.bundle.manifest import NO_SLOT
from dragoman.export.onnx_graphs import ONNX_FUNCTIONS_PATH
from dragoman.jit.simd import approximate_exp, exp, tanh
from dragoman.runtime.compiler.quantization import prepare_matmul
from dragoman.runtime.cpu.graph_capture import EagerDispatcher
from dragoman.runtime.cpu.kernels.cached_attention import (
    compute_additive_attention,
    compute_additive_attention_weights,
    compute_dot_attention,
    compute_dot_attention_weights,
    store_rows,
)
from dragoman.runtime.cpu.kernels.encoder_attention import compute_encoder_attention
from dragoman.runtime.cpu.kernels.linear import (
    Activation,
    MatMulOperator,
    apply_epilogue,
    normalize_rows,
)
from dragoman.runtime.ort_session import create_session

SLOT_COUNT = 50
ONNX_INPUT_TYPES = {
    "query": "float[R, D]",
    "cache": "float[N, W]",
    "slots": "int64[R, T]",
    "energy": "float[D]",
    "bias": "float[O, H]",
    "queries": "float[B, S, D]",
    "keys_and_values": "float[B, S, W]",
    "lengths": "int64[B]",
}

seeds = st.integers(0, 2**32)
cache_dtypes = st.sampled_from([np.float16, np.float32])
head_shapes = st.sampled_from([(2, 12), (6, 64)])  # The number of heads, and their size.
max_distances = st.sampled_from([0, 3, 128])
length_lists = st.lists(st.integers(1, 40), min_size=1, max_size=6)
widths = st.integers(1, 70)


@cache
def create_onnx_function_session(function, input_names):
    declarations = ", ".join(f"{ONNX_INPUT_TYPES[name]} {name}" for name in input_names)
    arguments = ", ".join(input_names)
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 23, "dragoman": 1]>'
        f"g ({declarations}) => (float[] y) {{ y = dragoman.{function} ({arguments}) }}"
    )
    model.functions.extend(onnx.parser.parse_model(ONNX_FUNCTIONS_PATH.read_text()).functions)
    return create_session(model.SerializeToString(), "cpu")


def run_onnx_function(function, **inputs):
    """Run a function of functions.onnxtxt, with `inputs` in the order of its parameters."""
    if "cache" in inputs:
        inputs["cache"] = inputs["cache"].astype(np.float32)
    return create_onnx_function_session(function, tuple(inputs)).run(None, inputs)[0]


def run_operator(operator, *operands, **attributes):
    [output] = operator(EagerDispatcher(), *operands, **attributes)
    return output


def create_position_bias(seed, max_distance, head_count):
    shape = (2 * max_distance + 1, head_count)
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def create_attention_inputs(seed, lengths, query_width, cache_width, cache_dtype):
    rng = np.random.default_rng(seed)
    query = 2 * rng.normal(size=(len(lengths), query_width)).astype(np.float32)
    kv_cache = rng.normal(size=(SLOT_COUNT, cache_width)).astype(cache_dtype)
    slots = rng.integers(1, SLOT_COUNT, (len(lengths), max(lengths)))
    slots[np.arange(max(lengths)) >= np.array(lengths)[:, None]] = NO_SLOT
    return query, kv_cache, slots


@given(seeds, length_lists, head_shapes, cache_dtypes, max_distances)
def test_dot_attention_matches_onnx_and_is_batch_invariant(
    seed, lengths, head_shape, cache_dtype, max_distance
):
    heads, head_size = head_shape
    width = heads * head_size
    query, kv_cache, slots = create_attention_inputs(seed, lengths, width, 2 * width, cache_dtype)
    bias = create_position_bias(seed, max_distance, heads)
    onnx_inputs = {"query": query, "cache": kv_cache, "slots": slots}

    actual = run_operator(compute_dot_attention, query, kv_cache, slots, bias, heads=heads)
    expected = run_onnx_function(f"DotAttention <heads = {heads}>", **onnx_inputs, bias=bias)
    np.testing.assert_allclose(actual, expected, atol=2e-5)

    actual_weights = run_operator(
        compute_dot_attention_weights, query, kv_cache, slots, heads=heads
    )
    expected_weights = run_onnx_function(f"DotWeights <heads = {heads}>", **onnx_inputs)
    np.testing.assert_allclose(actual_weights, expected_weights, atol=2e-5)

    first_row_inputs = (query[:1], kv_cache, slots[:1, : lengths[0]].copy(), bias)
    unbatched = run_operator(compute_dot_attention, *first_row_inputs, heads=heads)
    np.testing.assert_array_equal(unbatched, actual[:1])


@given(seeds, length_lists, widths, widths, cache_dtypes)
def test_additive_attention_matches_onnx(seed, lengths, key_width, value_width, cache_dtype):
    cache_width = key_width + value_width
    query, kv_cache, slots = create_attention_inputs(
        seed, lengths, key_width, cache_width, cache_dtype
    )
    energy = np.linspace(-1, 1, key_width, dtype=np.float32)
    inputs = {"query": query, "cache": kv_cache, "slots": slots, "energy": energy}

    actual = run_operator(compute_additive_attention, **inputs)
    expected = run_onnx_function("AdditiveAttention", **inputs)
    np.testing.assert_allclose(actual, expected, atol=2e-5)

    actual_weights = run_operator(compute_additive_attention_weights, **inputs)
    expected_weights = run_onnx_function("AdditiveWeights", **inputs)
    np.testing.assert_allclose(actual_weights, expected_weights, atol=2e-5)


@given(seeds, length_lists.map(np.array), head_shapes, max_distances)
def test_encoder_attention_matches_onnx_and_is_batch_invariant(
    seed, lengths, head_shape, max_distance
):
    heads, head_size = head_shape
    width = heads * head_size
    rng = np.random.default_rng(seed)
    batch_shape = (len(lengths), max(lengths))
    queries = 2 * rng.normal(size=(*batch_shape, width)).astype(np.float32)
    keys_and_values = 2 * rng.normal(size=(*batch_shape, 2 * width)).astype(np.float32)
    bias = create_position_bias(seed, max_distance, heads)
    inputs = {
        "queries": queries,
        "keys_and_values": keys_and_values,
        "lengths": lengths,
        "bias": bias,
    }

    actual = run_operator(compute_encoder_attention, *inputs.values(), heads=heads)
    expected = run_onnx_function(f"SourceAttention <heads = {heads}>", **inputs)
    is_token = np.arange(max(lengths)) < lengths[:, None]
    np.testing.assert_allclose(actual[is_token], expected[is_token], atol=1e-4)

    first_source = [array[:1, : lengths[0]].copy() for array in (queries, keys_and_values)]
    unbatched = run_operator(
        compute_encoder_attention, *first_source, lengths[:1], bias, heads=heads
    )
    np.testing.assert_array_equal(unbatched, actual[:1, : lengths[0]])


@given(seeds, st.integers(2, 70), st.booleans())
def test_normalize_rows_matches_pytorch(seed, width, subtract_mean):
    x, gain, bias = (
        torch.randn(shape, generator=torch.manual_seed(seed))
        for shape in ((2, 3, width), [width], [width])
    )
    normalize = F.layer_norm if subtract_mean else F.rms_norm
    expected = normalize(x, [width], gain, eps=1e-3) + bias

    operands = (x.numpy(), gain.numpy(), bias.numpy())
    actual = run_operator(normalize_rows, *operands, epsilon=1e-3, subtract_mean=int(subtract_mean))

    np.testing.assert_allclose(actual, expected, atol=1e-4)


@given(seeds, cache_dtypes)
def test_store_rows_rounds_like_numpy(seed, cache_dtype):
    rng = np.random.default_rng(seed)
    kv_cache = np.ones((9, 37), cache_dtype)
    slots = rng.permutation(9)[:6].reshape(2, 3)
    rows = (rng.normal(size=(2, 3, 37)) * 10.0 ** rng.integers(-7, 4)).astype(np.float32)
    expected = kv_cache.copy()
    expected[slots] = rows

    run_operator(store_rows, kv_cache, slots, rows)

    np.testing.assert_array_equal(kv_cache, expected)


@given(
    seed=seeds,
    input_size=widths,
    output_size=widths,
    activation=st.sampled_from(Activation),
    precision=st.sampled_from(["float32", "int8"]),
    input_scale=st.sampled_from([0, 1e-3, 1, 1e3]),
)
def test_linear_layer_matches_float64(
    seed, input_size, output_size, activation, precision, input_scale
):
    rng = np.random.default_rng(seed)
    x = input_scale * rng.normal(size=(2, 3, input_size)).astype(np.float32)
    weights = rng.normal(size=(input_size, output_size)).astype(np.float32)
    bias = rng.normal(size=output_size).astype(np.float32)
    residual = rng.normal(size=(2, 3, output_size)).astype(np.float32)
    y = x.astype(np.float64) @ weights + bias
    expected = {
        Activation.NONE: y,
        Activation.RELU: np.maximum(y, 0),
        Activation.GELU: F.gelu(torch.from_numpy(y), approximate="tanh").numpy(),
        Activation.SWISH: F.silu(torch.from_numpy(y)).numpy(),
        Activation.LOG_SOFTMAX: y - np.logaddexp.reduce(y, -1, keepdims=True),
    }[activation]
    column_parameters, attributes = prepare_matmul(weights, bias, precision)

    matmul_outputs = MatMulOperator(**attributes)(EagerDispatcher(), x)
    actual = run_operator(
        apply_epilogue, *matmul_outputs, column_parameters, residual, activation=activation
    )

    relative_tolerance = {"float32": 1e-5, "int8": 0.03}[precision]
    max_error = 1e-5 + 2 * relative_tolerance * input_scale * input_size**0.5
    if activation is Activation.LOG_SOFTMAX:
        max_error *= 2  # The normalizer has the error of the largest logit, too.
    np.testing.assert_allclose(actual, expected + residual, rtol=0, atol=max_error)


@given(st.floats(-80, 80, width=32))
def test_exp_matches_numpy(x):
    assert exp(np.float32(x)) == pytest.approx(np.exp(x), rel=1e-5)
    assert approximate_exp(np.float32(x)) == pytest.approx(np.exp(x), rel=0.04)


@given(st.floats(-1e6, 1e6, width=32))
def test_tanh_matches_numpy(x):
    assert tanh(np.float32(x)) == pytest.approx(np.tanh(x), abs=1e-6)
