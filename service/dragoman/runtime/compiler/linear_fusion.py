"""Operator fusion: finds each matmul with the bias, activation and residual that follow it."""

from collections import defaultdict
from dataclasses import dataclass, replace

from onnx import NodeProto, helper

from dragoman.runtime.compiler.graph import Array, OnnxGraph, get_node_attributes
from dragoman.runtime.cpu.kernels.linear import Activation


@dataclass
class FusedLinearLayer:
    """`activation(input @ weights + bias)`, optionally plus a residual or times a gate.

    Attributes:
        weights: [K, N].
        bias: [N], or None.
        output_name: The output of the last fused node, or "" to generate a name.
        residual_or_gate_name: A value with the shape of the output, or "" if there is none.
        is_gated: Whether that value multiplies the output, instead of being added to it.
    """

    input_name: str
    weights: Array
    bias: Array | None
    output_name: str = ""
    activation: Activation = Activation.NONE
    residual_or_gate_name: str = ""
    is_gated: bool = False


def find_linear_layers(graph: OnnxGraph) -> dict[str, FusedLinearLayer]:
    """Return the graph's linear layers by output name, in the order of their matmuls."""
    graph = _fuse_swish(graph)
    consumers_by_value: dict[str, list[NodeProto]] = defaultdict(list)
    for node in graph.nodes:
        for name in node.input:
            consumers_by_value[name].append(node)

    layers: dict[str, FusedLinearLayer] = {}
    for node in graph.nodes:
        layer = _match_matmul(node, graph)
        if layer is None:
            continue
        while len(consumers_by_value[layer.output_name]) == 1:
            [consumer] = consumers_by_value[layer.output_name]
            # The sum of two matmuls is fused into the first only.
            if consumer.output[0] in layers or not _try_fuse_node(layer, consumer, graph):
                break
        layers[layer.output_name] = layer
    return layers


def _fuse_swish(graph: OnnxGraph) -> OnnxGraph:
    """Replace `x * sigmoid(x)`, for which the opset has no operator, with a single node."""
    sigmoid_inputs_by_output = {
        node.output[0]: node.input[0] for node in graph.nodes if node.op_type == "Sigmoid"
    }
    nodes = [
        helper.make_node("Swish", node.input[:1], node.output)
        if node.op_type == "Mul" and sigmoid_inputs_by_output.get(node.input[1]) == node.input[0]
        else node
        for node in graph.nodes
    ]
    return replace(graph, nodes=nodes).eliminate_dead_nodes()


def _match_matmul(node: NodeProto, graph: OnnxGraph) -> FusedLinearLayer | None:
    """Return `node` as a layer if it multiplies by a constant matrix, or else None."""
    if node.op_type not in ("MatMul", "Gemm"):
        return None
    input_name, *parameter_names = node.input
    attributes = get_node_attributes(node)
    is_scaled = attributes.get("alpha", 1) != 1 or attributes.get("beta", 1) != 1
    has_constant_parameters = all(name in graph.constants for name in parameter_names)
    if is_scaled or attributes.get("transA") or not has_constant_parameters:
        return None
    weights, *bias = (graph.constants[name] for name in parameter_names)
    if weights.ndim != 2:
        return None
    return FusedLinearLayer(
        input_name=input_name,
        weights=weights.T if attributes.get("transB") else weights,
        bias=bias[0] if bias else None,
        output_name=node.output[0],
    )


def _try_fuse_node(layer: FusedLinearLayer, node: NodeProto, graph: OnnxGraph) -> bool:
    """Extend `layer` in place with its consumer `node`, and return whether that was possible.

    The epilogue's order is fixed: bias, activation, and then residual or gate.
    """
    if layer.residual_or_gate_name:
        return False
    operand_name = next((name for name in node.input if name != layer.output_name), "")
    constant = graph.constants.get(operand_name)
    has_bias_shape = constant is not None and constant.shape == layer.weights.shape[1:]
    if (
        node.op_type in ("Add", "Mul")
        and constant is None
        and graph.have_same_shape(operand_name, layer.output_name)
    ):
        layer.residual_or_gate_name = operand_name
        layer.is_gated = node.op_type == "Mul"
    elif layer.activation:
        return False
    elif node.op_type == "Add" and layer.bias is None and has_bias_shape:
        layer.bias = constant
    elif activation := _match_activation(node):
        layer.activation = activation
    else:
        return False
    layer.output_name = node.output[0]
    return True


def _match_activation(node: NodeProto) -> Activation:
    match node.op_type, get_node_attributes(node):
        case "Relu", _:
            return Activation.RELU
        case "Swish", _:
            return Activation.SWISH
        case "Gelu", {"approximate": b"tanh"}:
            return Activation.GELU
        case "LogSoftmax", attributes if attributes.get("axis", -1) == -1:
            return Activation.LOG_SOFTMAX
    return Activation.NONE
