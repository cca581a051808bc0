"""Lowering for the CPU: replaces layers with calls of the operators in `OPERATOR_FACTORIES`.

A node that matches no rule stays in ONNX, where it is correct but slower.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np
from onnx import NodeProto, helper
from safetensors.numpy import load_file

from dragoman.bundle.loader import Bundle
from dragoman.bundle.manifest import (
    CACHE_INPUT_PREFIX,
    LOG_PROBABILITIES_OUTPUT,
    SHORTLIST_LOG_PROBABILITIES_OUTPUT,
    SHORTLIST_PROJECTION_FILENAME,
    SHORTLIST_TOKENS_OUTPUT,
)
from dragoman.jit.simd import MASKED_LOGIT
from dragoman.runtime.compiler.builder import GraphBuilder
from dragoman.runtime.compiler.graph import (
    Array,
    OnnxGraph,
    get_node_attributes,
    get_padded_output_names,
    get_recurrent_parameters,
)
from dragoman.runtime.compiler.linear_fusion import FusedLinearLayer, find_linear_layers
from dragoman.runtime.compiler.quantization import prepare_matmul, quantize_weights
from dragoman.runtime.compiler.source_positions import lift_source_positions
from dragoman.runtime.device import DeviceConfig
from dragoman.runtime.device_profile import Precision

# The names of the values that `_equalize_output_layer` adds.
FEATURE_SCALES = "feature_scales"
EQUALIZED_FEATURES = "equalized_features"
MIN_FEATURE_SCALE = 1e-12
ONNX_DEFAULT_EPSILON = 1e-5


def lower_for_cpu(graph: OnnxGraph, bundle: Bundle, device_config: DeviceConfig) -> OnnxGraph:
    """Return `graph` with kernel calls, and with shortlist outputs if `device_config` uses them."""
    builder = GraphBuilder()
    graph = lift_source_positions(graph)
    layers = find_linear_layers(graph)
    output_layer = layers.get(LOG_PROBABILITIES_OUTPUT)
    if output_layer and device_config.precision == "int8":
        graph = _equalize_output_layer(graph, output_layer)
    _lower_nodes(builder, graph, layers, device_config.precision)

    outputs = graph.outputs
    if output_layer and device_config.uses_approximate_shortlist(bundle):
        _add_approximate_shortlist(builder, output_layer, graph.constants[FEATURE_SCALES], bundle)
        outputs = [*outputs, SHORTLIST_LOG_PROBABILITIES_OUTPUT, SHORTLIST_TOKENS_OUTPUT]

    cache_type = helper.np_dtype_to_tensor_dtype(np.dtype(device_config.cache_dtype))
    cache_value_infos = {
        name: helper.make_tensor_value_info(name, cache_type, None)
        for name in graph.inputs
        if name.startswith(CACHE_INPUT_PREFIX)
    }
    lowered_graph = replace(
        graph,
        nodes=builder.nodes,
        outputs=outputs,
        constants=graph.constants | builder.constants,
        value_infos=graph.value_infos | cache_value_infos,
    )
    return lowered_graph.eliminate_dead_nodes()  # These include the nodes that were fused.


def _lower_nodes(
    builder: GraphBuilder,
    graph: OnnxGraph,
    layers: dict[str, FusedLinearLayer],
    precision: Precision,
) -> None:
    """Add each node of `graph` to `builder`, as a kernel call if a rule matches it."""
    constants = graph.constants
    # Layers with the same input, such as query, key and value projections, share one matmul.
    pending_layers_by_input: dict[str, list[FusedLinearLayer]] = defaultdict(list)
    for layer in layers.values():
        pending_layers_by_input[layer.input_name].append(layer)
    epilogues_by_output: dict[str, NodeProto] = {}
    gathered_names: set[str] = set()
    scale_operands_by_output: dict[str, tuple[str, str]] = {}

    for node in graph.nodes:
        output_name = node.output[0]
        attributes = get_node_attributes(node)
        match node.op_type, list(node.input):
            case _ if output_name in layers:
                sibling_layers = pending_layers_by_input.pop(layers[output_name].input_name, None)
                if sibling_layers:
                    epilogues_by_output |= _add_shared_matmul(builder, sibling_layers, precision)
                builder.nodes.append(epilogues_by_output[output_name])
            case "LayerNormalization" | "RMSNormalization", [x, gain, *bias] if (
                gain in constants and constants[gain].ndim == 1
            ):
                builder.add_operator_call(
                    "Normalize",
                    (x, gain, bias[0] if bias else np.zeros_like(constants[gain])),
                    [output_name],
                    epsilon=attributes.get("epsilon", ONNX_DEFAULT_EPSILON),
                    subtract_mean=int(node.op_type == "LayerNormalization"),
                )
            case "Gather", [table_name, indices] if not attributes.get("axis") and (
                table_name.startswith(CACHE_INPUT_PREFIX)
                or _is_embedding(constants.get(table_name))
            ):
                table: str | Array = table_name
                if table_name in constants:
                    table = _compress_embedding(constants[table_name], precision)
                builder.add_operator_call("GatherRows", (table, indices), [output_name])
                gathered_names.add(output_name)
            case "Mul", [x, factors] if factors == FEATURE_SCALES or (
                x in gathered_names and _is_scalar(constants.get(factors))
            ):
                scale_operands_by_output[output_name] = (x, factors)
                builder.add_operator_call("Scale", (x, factors), [output_name])
            case "Add", [x, addend] if x in scale_operands_by_output and (
                graph.have_same_shape(x, addend)
            ):
                operands = (*scale_operands_by_output[x], addend)
                builder.add_operator_call("Scale", operands, [output_name])
            case "LSTM" | "GRU", _:
                _add_recurrent_layer(builder, node, graph, precision)
            case _:
                builder.nodes.append(node)


def _equalize_output_layer(graph: OnnxGraph, layer: FusedLinearLayer) -> OnnxGraph:
    """Center and rescale `layer`'s weights in place for int8, and scale its input to match.

    A softmax is invariant to the component that all tokens share, so that is subtracted. T5's
    features are huge where its weights are tiny, so each feature's weights are then scaled to unit
    variance. This reduces the layer's quantization error at least thirtyfold.
    """
    centered_weights = layer.weights - layer.weights.mean(axis=1, keepdims=True)
    feature_scales: Array = np.maximum(centered_weights.std(axis=1), MIN_FEATURE_SCALE)
    scale_node = helper.make_node("Mul", [layer.input_name, FEATURE_SCALES], [EQUALIZED_FEATURES])
    layer.input_name = EQUALIZED_FEATURES
    layer.weights = centered_weights / feature_scales[:, None]
    index = [node.output[0] for node in graph.nodes].index(layer.output_name)
    nodes = [*graph.nodes[:index], scale_node, *graph.nodes[index:]]
    return replace(graph, nodes=nodes, constants=graph.constants | {FEATURE_SCALES: feature_scales})


def _add_shared_matmul(
    builder: GraphBuilder, layers: list[FusedLinearLayer], precision: Precision
) -> dict[str, NodeProto]:
    """Add one matmul for `layers`, which have the same input.

    Returns:
        Each layer's epilogue node, by its output name. The caller adds it to `builder` once the
        layer's residual or gate has been computed.
    """
    weights = np.hstack([layer.weights for layer in layers])
    biases = [
        np.zeros(layer.weights.shape[1]) if layer.bias is None else layer.bias for layer in layers
    ]
    column_parameters, attributes = prepare_matmul(weights, np.hstack(biases), precision)
    matmul_outputs = builder.add_operator_call(
        "MatMul", [layers[0].input_name], ["", ""], **attributes
    )
    epilogues_by_output = {}
    start_column = 0
    for layer in layers:
        end_column = start_column + layer.weights.shape[1]
        layer_parameters = column_parameters[:, start_column:end_column].copy()
        [output_name] = builder.add_operator_call(
            "Epilogue",
            (*matmul_outputs, layer_parameters, layer.residual_or_gate_name),
            [layer.output_name],
            column_offset=start_column,
            activation=int(layer.activation),
            is_gated=int(layer.is_gated),
        )
        epilogues_by_output[output_name] = builder.nodes.pop()
        start_column = end_column
    return epilogues_by_output


def _add_linear_layer(builder: GraphBuilder, layer: FusedLinearLayer, precision: Precision) -> str:
    """Add the matmul and the epilogue of `layer`, and return the name of its output."""
    [(output_name, epilogue)] = _add_shared_matmul(builder, [layer], precision).items()
    builder.nodes.append(epilogue)
    return output_name


def _add_approximate_shortlist(
    builder: GraphBuilder, output_layer: FusedLinearLayer, feature_scales: Array, bundle: Bundle
) -> None:
    """Add low-rank approximate logits for all tokens, and exact logits for the best of them."""
    factors = load_file(bundle.directory / SHORTLIST_PROJECTION_FILENAME)
    vocabulary = bundle.manifest.vocabulary
    down_projection = FusedLinearLayer(
        input_name=output_layer.input_name,
        weights=factors["down"] / feature_scales[:, None],
        bias=factors["down_bias"],
    )
    low_rank_features = _add_linear_layer(builder, down_projection, "int8")

    approximate_weights = (factors["up"] * feature_scales) @ output_layer.weights
    approximate_bias = factors["bias"].copy()
    approximate_bias[[vocabulary.end, *vocabulary.never_written]] = MASKED_LOGIT
    column_parameters, attributes = prepare_matmul(approximate_weights, approximate_bias, "int8")
    matmul_outputs = builder.add_operator_call(
        "MatMul", [low_rank_features], ["", ""], **attributes
    )

    quantized_weights, scales = quantize_weights(output_layer.weights)
    bias = np.zeros_like(scales) if output_layer.bias is None else output_layer.bias
    operands: tuple[str | Array, ...] = (
        *matmul_outputs,
        column_parameters,
        output_layer.input_name,
        np.ascontiguousarray(quantized_weights.T),
        np.stack([scales, bias], axis=1).astype(np.float32),
    )
    output_names = [SHORTLIST_LOG_PROBABILITIES_OUTPUT, SHORTLIST_TOKENS_OUTPUT]
    builder.add_operator_call("Shortlist", operands, output_names, eos_id=vocabulary.end)


def _add_recurrent_layer(
    builder: GraphBuilder, node: NodeProto, graph: OnnxGraph, precision: Precision
) -> None:
    """Lower an LSTM with an initial state (a decoder's) to one step, and any other to a scan."""
    x, _, _, _, lengths, *initial_state = node.input
    input_weights, recurrent_weights, bias = get_recurrent_parameters(node, graph)
    output_names = get_padded_output_names(node, 3 if node.op_type == "LSTM" else 2)
    # The input's term of the gates, for all steps in one matmul: [time, batch, gates * hidden].
    input_projection = FusedLinearLayer(x, input_weights.T, bias)
    input_gates = _add_linear_layer(builder, input_projection, precision)
    if initial_state:
        hidden_state, cell_state = initial_state
        recurrent_projection = FusedLinearLayer(
            hidden_state, recurrent_weights.T, bias=None, residual_or_gate_name=input_gates
        )
        gates = _add_linear_layer(builder, recurrent_projection, precision)
        next_hidden, _ = builder.add_operator_call(
            "LSTMCell", (gates, cell_state), output_names[1:]
        )
        direction_axis = np.array([1], np.int64)
        builder.add_op("Unsqueeze", next_hidden, direction_axis, output_name=output_names[0])
    else:
        column_parameters, attributes = prepare_matmul(recurrent_weights.T, None, precision)
        operands = (input_gates, lengths, column_parameters)
        builder.add_operator_call(f"{node.op_type}Scan", operands, output_names, **attributes)


def _is_scalar(constant: Array | None) -> bool:
    return constant is not None and constant.ndim == 0


def _is_embedding(constant: Array | None) -> bool:
    return constant is not None and constant.dtype == np.float32 and constant.ndim == 2


def _compress_embedding(table: Array, precision: Precision) -> Array:
    """Convert `table` to float16 if that is lossless, or if int8 matmuls would hide the loss."""
    if np.abs(table).max() > np.finfo(np.float16).max:
        return table
    float16_table = table.astype(np.float16)
    if precision == "int8" or np.array_equal(table, float16_table):
        return float16_table
    return table
