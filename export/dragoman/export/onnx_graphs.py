"""Traces an architecture into a bundle's two ONNX graphs: the encoder and one decoder step.

The graphs contain no weights. They refer to the bundle's safetensors file as external data.
"""

import json
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx
import onnx_ir
import onnxscript.optimizer
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn

from dragoman.bundle.manifest import (
    ATTENTION_OUTPUT,
    CACHE_INPUT_PREFIX,
    CACHE_OUTPUT_PREFIX,
    ENCODE_GRAPH_FILENAME,
    FEATURES_OUTPUT,
    LOG_PROBABILITIES_OUTPUT,
    STEP_GRAPH_FILENAME,
    WEIGHTS_FILENAME,
    CacheSpec,
)
from dragoman.export.incremental_state import IncrementalState
from dragoman.zoo.architecture import Architecture

OPSET_VERSION = 23  # The first with the Attention operator.
IR_VERSION = 10
ONNX_FUNCTIONS_PATH = Path(__file__).with_name("functions.onnxtxt")
ONNX_DTYPES_BY_SAFETENSORS_DTYPE = {"F16": onnx.TensorProto.FLOAT16, "F32": onnx.TensorProto.FLOAT}
SAFETENSORS_HEADER_LENGTH_BYTES = 8
WEIGHT_NAME_PREFIX = "model."  # From the attribute `_GraphModule.model`.
MAX_FOLDED_CONSTANT_SIZE = 1024

# The axes of each graph's inputs, and the size at which each axis is traced. The names are part of
# the bundle format: see docs/bundles.md.
ENCODE_INPUT_AXES = {
    "source": ("sentences", "source_length"),
    "lengths": ("sentences",),
    "source_slots": ("sentences", "source_length"),
    "slots": ("sentences",),
}
STEP_INPUT_AXES = {
    "tokens": ("rows",),
    "positions": ("rows",),
    "slots": ("rows",),
    "parents": ("rows",),
    "prefix_slots": ("rows", "prefix_length"),
    "source_slots": ("rows", "source_length"),
}
TRACED_AXIS_SIZES = {
    "sentences": 2,
    "rows": 2,
    "source_length": 7,
    "prefix_length": 5,
    "source_capacity": 17,
    "prefix_capacity": 13,
}

# The body of a graph. It returns the outputs by name, except for the updated cache tensors.
GraphFunction = Callable[[Architecture, IncrementalState], dict[str, Tensor]]


def write_graphs(
    model: Architecture, cache_specs: tuple[CacheSpec, ...], bundle_directory: Path
) -> list[str]:
    """Write both graphs to `bundle_directory`, which must already hold the weights file.

    Returns:
        The names of the step graph's outputs.
    """
    encode_graph = _trace_graph(_GraphModule(model, _run_encoder), ENCODE_INPUT_AXES, cache_specs)
    _write_graph(encode_graph, bundle_directory / ENCODE_GRAPH_FILENAME)
    step_graph = _trace_graph(_GraphModule(model, _run_decoder_step), STEP_INPUT_AXES, cache_specs)
    _write_graph(step_graph, bundle_directory / STEP_GRAPH_FILENAME)
    return [output.name for output in step_graph.graph.output]


def _run_encoder(model: Architecture, state: IncrementalState) -> dict[str, Tensor]:
    model.encode(state.inputs["source"], state)
    return {}


def _run_decoder_step(model: Architecture, state: IncrementalState) -> dict[str, Tensor]:
    features = model.decode(state.inputs["tokens"], state.inputs["positions"], state)
    attention_outputs = {}
    if state.emit_attention_weights:
        attention_outputs[ATTENTION_OUTPUT] = state.emit_attention_weights()
    return {
        LOG_PROBABILITIES_OUTPUT: model.compute_log_probabilities(features, state),
        FEATURES_OUTPUT: features,
        **attention_outputs,
    }


class _GraphModule(nn.Module):
    """Wraps a `GraphFunction` for `torch.onnx.export`. Calling it sets `output_names`."""

    def __init__(self, model: Architecture, graph_function: GraphFunction) -> None:
        super().__init__()
        self.model = model
        self.graph_function = graph_function
        self.output_names: list[str] = []

    def forward(self, inputs: dict[str, Tensor], caches: dict[str, Tensor]) -> list[Tensor]:
        state = IncrementalState(self.model, inputs, caches)
        outputs = self.graph_function(self.model, state)
        for name, cache in state.updated_caches.items():
            outputs[CACHE_OUTPUT_PREFIX + name] = cache
        self.output_names = list(outputs)
        return list(outputs.values())


@contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    """Suppress the warnings about PyTorch's exporter's internals, which users cannot act on."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


@_suppress_exporter_warnings()
def _trace_graph(
    module: _GraphModule, input_axes: dict[str, tuple[str, ...]], cache_specs: tuple[CacheSpec, ...]
) -> onnx.ModelProto:
    """Trace and optimize `module`. The weights that it uses become inputs of the graph."""
    inputs = {
        name: torch.ones([TRACED_AXIS_SIZES[axis] for axis in axes], dtype=torch.int64)
        for name, axes in input_axes.items()
    }
    capacity_axes = {spec.name: f"{spec.kind}_capacity" for spec in cache_specs}
    caches = {
        spec.name: torch.zeros(TRACED_AXIS_SIZES[capacity_axes[spec.name]], spec.width)
        for spec in cache_specs
    }
    with torch.no_grad():
        module.eval()(inputs, caches)  # Sets `output_names`.
        program = torch.onnx.export(
            module,
            kwargs={"inputs": inputs, "caches": caches},
            input_names=[*inputs, *(CACHE_INPUT_PREFIX + name for name in caches)],
            output_names=module.output_names,
            dynamic_shapes=(
                {name: dict(enumerate(axes)) for name, axes in input_axes.items()},
                {name: {0: axis} for name, axis in capacity_axes.items()},
            ),
            opset_version=OPSET_VERSION,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    return _optimize_graph(program.model)


def _optimize_graph(model: onnx_ir.Model) -> onnx.ModelProto:
    graph = model.graph
    # Make the weights inputs, because constant folding would embed copies of initializers.
    for name in [name for name in graph.initializers if name.startswith(WEIGHT_NAME_PREFIX)]:
        weight = graph.initializers.pop(name)
        weight.const_value = None
        graph.inputs.append(weight)
    onnxscript.optimizer.optimize(model, output_size_limit=MAX_FOLDED_CONSTANT_SIZE)
    for unused_input in [value for value in graph.inputs if not value.uses()]:
        graph.inputs.remove(unused_input)
    # The metadata has stack traces, which contain paths of the exporting machine.
    ClearMetadataAndDocStringPass()(model)
    proto: onnx.ModelProto = onnx_ir.to_proto(model)
    for value in (*proto.graph.input, *proto.graph.output, *proto.graph.value_info):
        value.ClearField("metadata_props")
    return proto


def _write_graph(model: onnx.ModelProto, path: Path) -> None:
    """Add the weight references and the local functions to `model`, and write it to `path`."""
    _link_external_weights(model.graph, path.with_name(WEIGHTS_FILENAME))
    functions = onnx.parser.parse_model(ONNX_FUNCTIONS_PATH.read_text()).functions
    op_types = {node.op_type for node in model.graph.node}
    # Function calls nest at most one level deep.
    op_types |= {
        node.op_type
        for function in functions
        if function.name in op_types
        for node in function.node
    }
    model.functions.extend(function for function in functions if function.name in op_types)
    model.graph.name = path.stem
    model.ir_version = IR_VERSION
    model.producer_name = "dragoman"
    model.producer_version = ""
    path.write_bytes(model.SerializeToString())


def _link_external_weights(graph: onnx.GraphProto, weights_path: Path) -> None:
    """Replace each weight input with external data in the safetensors file, cast to float32."""
    with weights_path.open("rb") as file:
        header_length = int.from_bytes(file.read(SAFETENSORS_HEADER_LENGTH_BYTES), "little")
        header = json.loads(file.read(header_length))
        data_offset = file.tell()
    weight_inputs = [value for value in graph.input if value.name.startswith(WEIGHT_NAME_PREFIX)]
    for weight_input in weight_inputs:
        name = weight_input.name.removeprefix(WEIGHT_NAME_PREFIX)
        start, end = header[name]["data_offsets"]
        tensor = graph.initializer.add(
            name=name,
            dims=header[name]["shape"],
            data_type=ONNX_DTYPES_BY_SAFETENSORS_DTYPE[header[name]["dtype"]],
            data_location=onnx.TensorProto.EXTERNAL,
        )
        tensor.external_data.add(key="location", value=weights_path.name)
        tensor.external_data.add(key="offset", value=str(data_offset + start))
        tensor.external_data.add(key="length", value=str(end - start))
        cast = onnx.helper.make_node("Cast", [name], [weight_input.name], to=onnx.TensorProto.FLOAT)
        graph.node.insert(0, cast)
        graph.input.remove(weight_input)
