"""Conversion of a graph from float32 to float16."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper

from dragoman.bundle.manifest import CACHE_OUTPUT_PREFIX
from dragoman.runtime.compiler.graph import OnnxGraph, get_node_attributes


def convert_to_float16(graph: OnnxGraph) -> OnnxGraph:
    """Convert the arithmetic and the state cache of `graph`. Its other outputs stay float32.

    ONNX Runtime's softmax and normalization operators still accumulate in float32.
    """
    nodes = [
        helper.make_node("Cast", node.input, node.output, to=TensorProto.FLOAT16)
        if node.op_type == "Cast" and get_node_attributes(node)["to"] == TensorProto.FLOAT
        else node
        for node in graph.nodes
    ]
    value_infos = deepcopy(graph.value_infos)
    for value_info in value_infos.values():
        if value_info.type.tensor_type.elem_type == TensorProto.FLOAT:
            value_info.type.tensor_type.elem_type = TensorProto.FLOAT16
    constants = {
        name: value.astype(np.float16) if value.dtype == np.float32 else value
        for name, value in graph.constants.items()
    }
    float16_graph = replace(graph, nodes=nodes, value_infos=value_infos, constants=constants)
    for name in graph.outputs:
        is_float = graph.value_infos[name].type.tensor_type.elem_type == TensorProto.FLOAT
        if is_float and not name.startswith(CACHE_OUTPUT_PREFIX):
            float16_graph = _cast_output_to_float32(float16_graph, name, graph.value_infos[name])
    return float16_graph


def _cast_output_to_float32(graph: OnnxGraph, name: str, output_info: ValueInfoProto) -> OnnxGraph:
    """Cast on the device: NumPy's conversion takes longer than copying twice the bytes."""
    float16_name = f"{name}.float16"
    nodes = deepcopy(graph.nodes)
    for node in nodes:
        for value_names in node.input, node.output:
            value_names[:] = [
                float16_name if value_name == name else value_name for value_name in value_names
            ]
    nodes.append(helper.make_node("Cast", [float16_name], [name], to=TensorProto.FLOAT))
    return replace(graph, nodes=nodes, value_infos=graph.value_infos | {name: output_info})
