"""The compiler's intermediate representation: ONNX nodes, with constants as NumPy arrays."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from safetensors import safe_open

from dragoman.bundle.manifest import CACHE_INPUT_PREFIX, WEIGHTS_FILENAME, CacheSpec

Array = NDArray[Any]
ONNX_IR_VERSION = 10


@dataclass(frozen=True)
class OnnxGraph:
    """A graph that is rewritten with `dataclasses.replace`. `nodes` are in topological order."""

    nodes: list[onnx.NodeProto]
    inputs: list[str]
    outputs: list[str]
    constants: dict[str, Array]
    value_infos: dict[str, onnx.ValueInfoProto]
    opsets: dict[str, int]
    functions: list[onnx.FunctionProto]

    def get_cache_specs(self) -> list[CacheSpec]:
        """Return the state cache tensors, whose inputs have the shape [KIND_capacity, width]."""
        specs = []
        for name in self.inputs:
            if name.startswith(CACHE_INPUT_PREFIX):
                slot_axis, width_axis = self.value_infos[name].type.tensor_type.shape.dim
                spec = CacheSpec(
                    name=name.removeprefix(CACHE_INPUT_PREFIX),
                    kind=slot_axis.dim_param.removesuffix("_capacity"),
                    width=width_axis.dim_value,
                )
                specs.append(spec)
        return specs

    def have_same_shape(self, *names: str) -> bool:
        """Return whether the values' shapes are known and equal."""
        first_shape, *other_shapes = (
            self._get_value_info(name).type.tensor_type.shape for name in names
        )
        is_known = first_shape.dim and all(axis.WhichOneof("value") for axis in first_shape.dim)
        return bool(is_known) and all(shape == first_shape for shape in other_shapes)

    def to_proto(self) -> onnx.GraphProto:
        """Convert to ONNX, with only the constants that a node uses."""
        used_names = dict.fromkeys(name for node in self.nodes for name in node.input)
        initializers = [
            numpy_helper.from_array(self.constants[name], name)
            for name in used_names
            if name in self.constants
        ]
        return helper.make_graph(
            self.nodes,
            name="lowered",
            inputs=[self._get_value_info(name) for name in self.inputs],
            outputs=[self._get_value_info(name) for name in self.outputs],
            initializer=initializers,
        )

    def serialize_model(self) -> bytes:
        """Return a self-contained ONNX model, with its weights and its local functions."""
        opsets = [helper.make_opsetid(domain, version) for domain, version in self.opsets.items()]
        model = helper.make_model(
            self.to_proto(),
            ir_version=ONNX_IR_VERSION,
            opset_imports=opsets,
            functions=self.functions,
        )
        return bytes(model.SerializeToString())

    def eliminate_dead_nodes(self) -> OnnxGraph:
        """Return a copy without the nodes that no output depends on."""
        live_names = set(self.outputs)
        live_nodes = []
        for node in reversed(self.nodes):
            if live_names.intersection(filter(None, node.output)):
                live_names.update(node.input)
                live_nodes.append(node)
        return replace(self, nodes=live_nodes[::-1])

    def _get_value_info(self, name: str) -> onnx.ValueInfoProto:
        """Default to float32: no other value that lowering adds crosses a partition boundary."""
        if name in self.value_infos:
            return self.value_infos[name]
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)


def load_graph(path: Path) -> OnnxGraph:
    """Load a bundle's graph with its weights, and fold the nodes that depend only on constants."""
    model = onnx.load(path, load_external_data=False)
    graph = model.graph
    opsets = {opset.domain: opset.version for opset in model.opset_import}
    constants: dict[str, Array] = {}
    # External data is read by name, not by its stored path, so a graph cannot open other files.
    with safe_open(path.with_name(WEIGHTS_FILENAME), "numpy") as weights:
        for tensor in graph.initializer:
            if tensor.external_data:
                constants[tensor.name] = weights.get_tensor(tensor.name)
            else:
                constants[tensor.name] = numpy_helper.to_array(tensor)
    nodes = _fold_constants(list(graph.node), constants, opsets)
    value_infos = (*graph.value_info, *graph.input, *graph.output)
    return OnnxGraph(
        nodes=nodes,
        inputs=[value_info.name for value_info in graph.input],
        outputs=[value_info.name for value_info in graph.output],
        constants=constants,
        value_infos={value_info.name: value_info for value_info in value_infos},
        opsets=opsets,
        functions=list(model.functions),
    )


def get_node_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def get_padded_output_names(node: onnx.NodeProto, output_count: int) -> list[str]:
    """Return the node's first `output_count` output names, with "" for each omitted one."""
    return [*node.output, *[""] * output_count][:output_count]


def get_recurrent_parameters(node: onnx.NodeProto, graph: OnnxGraph) -> tuple[Array, Array, Array]:
    """Return the parameters of a unidirectional LSTM or GRU node.

    Returns:
        The input weights [gates * hidden, input], the recurrent weights [gates * hidden, hidden],
        and the sum of the input and recurrent biases [gates * hidden].
    """
    input_weights, recurrent_weights, biases = (
        graph.constants[name][0] for name in node.input[1:4]
    )
    return input_weights, recurrent_weights, biases.reshape(2, -1).sum(axis=0)


def _fold_constants(
    nodes: list[onnx.NodeProto], constants: dict[str, Array], opsets: dict[str, int]
) -> list[onnx.NodeProto]:
    """Evaluate the standard nodes with constant inputs into `constants`, and return the others."""
    use_counts = Counter(name for node in nodes for name in node.input)
    remaining_nodes = []
    for node in nodes:
        if node.domain or not all(name in constants for name in node.input):
            remaining_nodes.append(node)
            continue
        operands = {name: constants[name] for name in node.input}
        outputs: Any = ReferenceEvaluator(node, opsets).run(None, operands)
        constants.update(zip(node.output, outputs, strict=True))
        use_counts.subtract(node.input)
        for name in operands:
            if not use_counts[name]:
                del constants[name]
    return remaining_nodes
