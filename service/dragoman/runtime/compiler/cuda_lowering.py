"""Lowering for CUDA: grouped attention, an exact top-k shortlist, and optionally float16."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper

from dragoman.bundle.manifest import (
    ATTENTION_OUTPUT,
    CACHE_OUTPUT_PREFIX,
    LOG_PROBABILITIES_OUTPUT,
    MAX_SEQUENCE_TOKENS,
    SHORTLIST_LOG_PROBABILITIES_OUTPUT,
    SHORTLIST_TOKENS_OUTPUT,
    Vocabulary,
)
from dragoman.runtime.compiler.builder import GraphBuilder
from dragoman.runtime.compiler.float16 import convert_to_float16
from dragoman.runtime.compiler.graph import (
    Array,
    OnnxGraph,
    get_node_attributes,
    get_padded_output_names,
    get_recurrent_parameters,
)
from dragoman.runtime.cuda.row_grouping import (
    DISTANCES_SUFFIX,
    ROW_INDICES,
    SHARED_SLOTS_SUFFIX,
    UNPADDED_LOG_PROBABILITIES,
)
from dragoman.runtime.device import MAX_SHORTLIST_BEAM_SIZE
from dragoman.runtime.device_profile import Precision

# Added to a masked attention score. Minus infinity can become NaN in a fused kernel.
ATTENTION_MASK_VALUE = -60_000


def lower_for_cuda(
    graph: OnnxGraph, vocabulary: Vocabulary, precision: Precision
) -> list[OnnxGraph]:
    """Return the variants of `graph` for CUDA.

    An encoder has one. A decoder step has two: one with all outputs, and one with only the
    shortlist, which runs as a CUDA graph.
    """
    variants = [graph]
    if LOG_PROBABILITIES_OUTPUT in graph.outputs:
        lowering = _StepLowering(graph, vocabulary)
        shortlist_outputs = [SHORTLIST_LOG_PROBABILITIES_OUTPUT, SHORTLIST_TOKENS_OUTPUT]
        all_outputs = [UNPADDED_LOG_PROBABILITIES, ATTENTION_OUTPUT, *shortlist_outputs]
        variants = [lowering.build_variant(all_outputs), lowering.build_variant(shortlist_outputs)]
    if precision == "float16":
        return [convert_to_float16(variant) for variant in variants]
    return variants


class _GroupLayout(NamedTuple):
    """The names of the values that all attention layers over one slot list share."""

    key_indices: str
    value_indices: str
    query_shape: str


class _StepLowering:
    """Rewrites a decoder step to use only operators that a CUDA graph can capture."""

    def __init__(self, graph: OnnxGraph, vocabulary: Vocabulary) -> None:
        self._graph = graph
        self._builder = GraphBuilder()
        self._value_infos = dict(graph.value_infos)
        self._layouts_by_slot_list: dict[str, _GroupLayout] = {}
        self._masks_by_slot_list_and_bias: dict[tuple[str, str], str] = {}
        for node in graph.nodes:
            if node.op_type == "DotAttention":
                self._add_grouped_attention(node)
            elif node.op_type == "LSTM":
                self._add_lstm_cell(node)
            else:
                self._builder.nodes.append(node)
        self._add_exact_shortlist(vocabulary)
        self._add_unpadded_output(vocabulary)

    def build_variant(self, output_names: list[str]) -> OnnxGraph:
        """Return the graph that updates the state cache and has those `output_names` that exist."""
        outputs = [name for name in output_names if name in self._value_infos]
        outputs += [name for name in self._graph.outputs if name.startswith(CACHE_OUTPUT_PREFIX)]
        variant = replace(
            self._graph,
            nodes=self._builder.nodes,
            outputs=outputs,
            constants=self._graph.constants | self._builder.constants,
            value_infos=self._value_infos,
        ).eliminate_dead_nodes()
        grouped_suffixes = (SHARED_SLOTS_SUFFIX, DISTANCES_SUFFIX)
        grouped_inputs = [name for name in self._value_infos if name.endswith(grouped_suffixes)]
        available_inputs = [*self._graph.inputs, ROW_INDICES, *grouped_inputs]
        used_names = {name for node in variant.nodes for name in node.input}
        return replace(variant, inputs=[name for name in available_inputs if name in used_names])

    def _add_grouped_attention(self, node: NodeProto) -> None:
        """Let each group's rows attend to the union of their slots, under a mask for each row."""
        add_op = self._builder.add_op
        query, cache, slot_list, position_bias = node.input
        width = self._value_infos[query].type.tensor_type.shape.dim[1].dim_value
        head_count = get_node_attributes(node)["heads"]
        layout = self._ensure_group_layout(slot_list)
        mask = self._ensure_attention_mask(slot_list, position_bias)
        half_rows = add_op("Reshape", cache, np.array([-1, width]))
        queries = add_op("Reshape", query, layout.query_shape)
        keys = add_op("Gather", half_rows, layout.key_indices)
        values = add_op("Gather", half_rows, layout.value_indices)
        contexts = add_op(
            "Attention",
            queries,
            keys,
            values,
            mask,
            q_num_heads=head_count,
            kv_num_heads=head_count,
        )
        add_op("Reshape", contexts, np.array([-1, width]), output_name=node.output[0])

    def _ensure_group_layout(self, slot_list: str) -> _GroupLayout:
        """On the first use of `slot_list`, declare its grouped inputs and add its layout."""
        if slot_list not in self._layouts_by_slot_list:
            add_op = self._builder.add_op
            shared_slots = slot_list + SHARED_SLOTS_SUFFIX
            distances = slot_list + DISTANCES_SUFFIX
            length_symbol = f"{slot_list}_shared"
            self._declare_tensor(shared_slots, TensorProto.INT32, "groups", length_symbol)
            self._declare_tensor(
                distances, TensorProto.INT16, "groups", "group_rows", length_symbol
            )
            # In a cache tensor reshaped to half-rows, keys are at even indices and values at odd.
            key_indices = add_op("Add", shared_slots, shared_slots)
            value_indices = add_op("Add", key_indices, np.array(1, np.int32))
            group_shape = add_op("Shape", distances, end=2)
            query_shape = add_op("Concat", group_shape, np.array([-1]), axis=0)
            layout = _GroupLayout(key_indices, value_indices, query_shape)
            self._layouts_by_slot_list[slot_list] = layout
        return self._layouts_by_slot_list[slot_list]

    def _ensure_attention_mask(self, slot_list: str, position_bias: str) -> str:
        """Return the additive mask [groups, heads, group rows, length], added on its first use."""
        masks = self._masks_by_slot_list_and_bias
        key = (slot_list, position_bias)
        if key not in masks:
            add_op = self._builder.add_op
            distances = add_op("Cast", slot_list + DISTANCES_SUFFIX, to=TensorProto.INT32)
            bias_table = _index_bias_by_distance(self._graph.constants[position_bias])
            heads_last_mask = add_op("Gather", bias_table, distances)
            masks[key] = add_op("Transpose", heads_last_mask, perm=[0, 3, 1, 2])
        return masks[key]

    def _add_lstm_cell(self, node: NodeProto) -> None:
        """Expand one LSTM step. cuDNN's copies from the host, which a CUDA graph cannot capture."""
        add_op = self._builder.add_op
        x, _, _, _, _, hidden_state, cell_state = node.input
        _, hidden_output_name, cell_output_name = get_padded_output_names(node, 3)
        input_weights, recurrent_weights, bias = get_recurrent_parameters(node, self._graph)
        cell_input = add_op("Concat", x, hidden_state, axis=-1)
        projection = add_op("MatMul", cell_input, np.hstack([input_weights, recurrent_weights]).T)
        preactivations = add_op("Add", projection, bias)
        *gates, candidate = self._builder.add_node(
            "Split", [preactivations], ["", "", "", ""], axis=-1, num_outputs=4
        )
        input_gate, output_gate, forget_gate = (add_op("Sigmoid", gate) for gate in gates)
        cell_update = add_op("Mul", input_gate, add_op("Tanh", candidate))
        retained_cell = add_op("Mul", forget_gate, cell_state)
        next_cell = add_op("Add", retained_cell, cell_update, output_name=cell_output_name)
        add_op("Mul", output_gate, add_op("Tanh", next_cell), output_name=hidden_output_name)

    def _add_exact_shortlist(self, vocabulary: Vocabulary) -> None:
        """Add EOS and the top k other tokens, to avoid copying the vocabulary to the host."""
        add_op = self._builder.add_op
        top_k = min(MAX_SHORTLIST_BEAM_SIZE, vocabulary.size)
        suppression_mask = np.zeros(vocabulary.size, np.float32)
        suppression_mask[[vocabulary.end, *vocabulary.never_written]] = -np.inf
        masked_scores = add_op("Add", LOG_PROBABILITIES_OUTPUT, suppression_mask)
        top_scores, top_tokens = self._builder.add_node(
            "TopK", [masked_scores, np.array([top_k])], ["", ""], sorted=0
        )
        eos_scores = add_op("Gather", LOG_PROBABILITIES_OUTPUT, np.array([vocabulary.end]), axis=1)
        add_op(
            "Concat", eos_scores, top_scores, axis=1, output_name=SHORTLIST_LOG_PROBABILITIES_OUTPUT
        )
        first_column = add_op("Gather", top_tokens, np.array([0]), axis=1)
        zero_column = add_op("Mul", first_column, np.array(0))
        eos_tokens = add_op("Add", zero_column, np.array(vocabulary.end))
        add_op("Concat", eos_tokens, top_tokens, axis=1, output_name=SHORTLIST_TOKENS_OUTPUT)
        self._declare_tensor(
            SHORTLIST_LOG_PROBABILITIES_OUTPUT, TensorProto.FLOAT, "rows", 1 + top_k
        )
        self._declare_tensor(SHORTLIST_TOKENS_OUTPUT, TensorProto.INT64, "rows", 1 + top_k)

    def _add_unpadded_output(self, vocabulary: Vocabulary) -> None:
        """Drop the padding rows on the device, so that the host receives each row once."""
        self._declare_tensor(ROW_INDICES, TensorProto.INT64, "unpadded_rows")
        self._declare_tensor(
            UNPADDED_LOG_PROBABILITIES, TensorProto.FLOAT, "unpadded_rows", vocabulary.size
        )
        self._builder.add_op(
            "Gather", LOG_PROBABILITIES_OUTPUT, ROW_INDICES, output_name=UNPADDED_LOG_PROBABILITIES
        )

    def _declare_tensor(self, name: str, element_type: int, *shape: str | int) -> None:
        self._value_infos[name] = helper.make_tensor_value_info(name, element_type, shape)


def _index_bias_by_distance(position_bias: Array) -> Array:
    """Convert a relative position bias [2 * max distance + 1, heads] to a table by distance.

    Row d is for a key d positions before its query. The last row, at MASKED_DISTANCE, masks a key.
    """
    max_distance = len(position_bias) // 2
    rows = position_bias[np.maximum(0, max_distance - np.arange(MAX_SEQUENCE_TOKENS + 1))]
    return np.vstack([rows, np.full_like(rows[:1], ATTENTION_MASK_VALUE)])
