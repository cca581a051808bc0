"""Graph partitioning: splits a lowered CPU graph into ONNX subgraphs and kernel calls."""

from collections import defaultdict
from dataclasses import replace

from onnx import NodeProto

from dragoman.bundle.manifest import CUSTOM_OP_DOMAIN
from dragoman.runtime.compiler.graph import Array, OnnxGraph, get_node_attributes
from dragoman.runtime.execution_plan import ExecutionPlan, PlanStage


def partition_graph(graph: OnnxGraph) -> ExecutionPlan:
    """Return a plan with one stage per kernel call, and as few ONNX subgraphs as possible."""
    nodes_by_level = _assign_levels(graph)
    stages: list[PlanStage] = []
    constants: dict[str, Array] = {}
    for level, nodes in sorted(nodes_by_level.items()):
        if _is_kernel_level(level):
            for node in nodes:
                stages.append(_create_kernel_stage(node))
                constants |= {
                    name: graph.constants[name] for name in node.input if name in graph.constants
                }
        else:
            live_names = set(graph.outputs)
            for other_level, other_nodes in nodes_by_level.items():
                if other_level > level:
                    live_names.update(name for node in other_nodes for name in node.input)
            stages.append(_create_subgraph_stage(graph, nodes, live_names))
    return ExecutionPlan(stages, constants)


def _assign_levels(graph: OnnxGraph) -> dict[int, list[NodeProto]]:
    """Put each node in the first level of its type at which all its inputs are available."""
    nodes_by_level: dict[int, list[NodeProto]] = defaultdict(list)
    levels_by_value: dict[str, int] = {}
    for node in graph.nodes:
        level = max((levels_by_value.get(name, 0) for name in node.input), default=0)
        is_kernel_call = node.domain == CUSTOM_OP_DOMAIN
        if _is_kernel_level(level) != is_kernel_call:
            level += 1
        nodes_by_level[level].append(node)
        levels_by_value.update(dict.fromkeys(filter(None, node.output), level))
    return nodes_by_level


def _is_kernel_level(level: int) -> bool:
    """Odd levels hold kernel calls, and even levels hold standard ONNX nodes."""
    return level % 2 == 1


def _create_kernel_stage(node: NodeProto) -> PlanStage:
    attributes = get_node_attributes(node)
    matmul_graph = attributes.pop("graph", b"")
    return PlanStage(
        inputs=list(node.input),
        outputs=list(node.output),
        operator_name=node.op_type,
        attributes=attributes,
        graph=matmul_graph,
    )


def _create_subgraph_stage(
    graph: OnnxGraph, nodes: list[NodeProto], live_names: set[str]
) -> PlanStage:
    """Return the stage that runs `nodes` and outputs those of their values in `live_names`."""
    produced_names = [name for node in nodes for name in node.output if name]
    consumed_names = dict.fromkeys(name for node in nodes for name in node.input if name)
    inputs = [
        name
        for name in consumed_names
        if name not in produced_names and name not in graph.constants
    ]
    outputs = [name for name in produced_names if name in live_names]
    subgraph = replace(graph, nodes=nodes, inputs=inputs, outputs=outputs, functions=[])
    return PlanStage(inputs, outputs, graph=subgraph.serialize_model())
