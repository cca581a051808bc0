"""Turns an encoder's token positions into a graph input, so that its sources can be packed."""

from dataclasses import replace

from onnx import NodeProto, TensorProto, helper

from dragoman.runtime.compiler.graph import OnnxGraph, get_node_attributes
from dragoman.runtime.cpu.source_packing import SOURCE_POSITIONS_INPUT


def lift_source_positions(graph: OnnxGraph) -> OnnxGraph:
    """Rewrite `x + table[arange(source length)]` to index the table with SOURCE_POSITIONS_INPUT.

    The rows of the table then have the shape of `x`, instead of being broadcast over the batch.
    A graph without that pattern is returned unchanged.
    """
    producers = {name: node for node in graph.nodes for name in node.output}
    for index, node in enumerate(graph.nodes):
        if node.op_type != "Gather" or get_node_attributes(node).get("axis"):
            continue
        table, indices = node.input
        [rows] = node.output
        consumers = [consumer for consumer in graph.nodes if rows in consumer.input]
        is_only_added = [consumer.op_type for consumer in consumers] == ["Add"]
        if not (is_only_added and _is_source_range(indices, producers, graph)):
            continue
        sum_type = graph.value_infos[consumers[0].output[0]].type
        positions_info = helper.make_tensor_value_info(
            SOURCE_POSITIONS_INPUT, TensorProto.INT64, None
        )
        gather = helper.make_node("Gather", [table, SOURCE_POSITIONS_INPUT], [rows])
        value_infos = {
            SOURCE_POSITIONS_INPUT: positions_info,
            rows: helper.make_value_info(rows, sum_type),
        }
        return replace(
            graph,
            nodes=[*graph.nodes[:index], gather, *graph.nodes[index + 1 :]],
            inputs=[*graph.inputs, SOURCE_POSITIONS_INPUT],
            value_infos=graph.value_infos | value_infos,
        )
    return graph


def _is_source_range(name: str, producers: dict[str, NodeProto], graph: OnnxGraph) -> bool:
    """Return whether the value `name` is `Range(0, Squeeze(Shape(source)[1:2]), 1)`."""
    range_node = producers.get(name)
    if not range_node or range_node.op_type != "Range":
        return False
    start, limit, delta = range_node.input
    squeeze_node = producers.get(limit)
    if not squeeze_node or squeeze_node.op_type != "Squeeze":
        return False
    shape_node = producers.get(squeeze_node.input[0])
    return bool(
        shape_node
        and (shape_node.op_type, list(shape_node.input)) == ("Shape", ["source"])
        and get_node_attributes(shape_node) == {"start": 1, "end": 2}
        and graph.constants.get(start) == 0
        and graph.constants.get(delta) == 1
    )
