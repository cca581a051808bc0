"""Incremental decoding for any architecture, with its state in the state cache (KV cache).

Each cache tensor is [slots, size], and is named after the module that uses it. The names are part
of the bundle format, in which a cache tensor is called a pool.
"""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.onnx import ops

from dragoman.bundle.manifest import CUSTOM_OP_DOMAIN, MAX_SEQUENCE_TOKENS, CacheSpec
from dragoman.zoo.architecture import Architecture
from dragoman.zoo.layers.recurrent import ChoGRUCell
from dragoman.zoo.sequence_state import LSTMState, RecurrenceStep, SequenceState

# The cache tensors of a copy mechanism.
SOURCE_TOKENS_CACHE_NAME = "source.pieces"
COVERAGE_CACHE_NAME = "source.coverage"
# A cached token id is two digits in this radix, each of which float16 represents exactly.
TOKEN_ID_RADIX = 1024


def infer_cache_specs(model: Architecture) -> tuple[CacheSpec, ...]:
    """Run `model` on one token, and return a spec for each tensor of state that it keeps."""
    layer_names = _get_layer_names(model)
    tokens = torch.zeros(1, 1, dtype=torch.int64)
    _, state = model.run_teacher_forcing(tokens, source_lengths=torch.tensor([1]), prefix=tokens)
    specs = []
    for layer, tensor in (state.prefix_key_values | state.recurrent_states).items():
        specs.append(CacheSpec(name=layer_names[layer], kind="prefix", width=tensor.shape[-1]))
    for layer, tensor in (state.source_key_values | state.source_vectors).items():
        specs.append(CacheSpec(name=layer_names[layer], kind="source", width=tensor.shape[-1]))
    for lstm in state.lstm_states:
        for layer_index in range(lstm.num_layers):
            for name in _get_lstm_cache_names(layer_names[lstm], layer_index):
                specs.append(CacheSpec(name=name, kind="prefix", width=lstm.hidden_size))
    if state.pointer_state:
        specs.append(CacheSpec(name=SOURCE_TOKENS_CACHE_NAME, kind="source", width=2))
        specs.append(CacheSpec(name=COVERAGE_CACHE_NAME, kind="prefix", width=MAX_SEQUENCE_TOKENS))
    return tuple(specs)


class IncrementalState(SequenceState):
    """A `SequenceState` that emits symbolic ONNX operators during tracing, and computes nothing.

    The decoder's methods take one position for each hypothesis: [rows, size], not [B, T, size].

    Attributes:
        inputs: The graph's inputs, which docs/bundles.md defines.
        caches: The cache tensors before the graph runs, by name.
        updated_caches: The cache tensors that the graph has written, by name.
        emit_attention_weights: Emits the weights [rows, S] of the last cross-attention layer, which
            gives the best word alignment. It is None if the model has no cross-attention.
    """

    def __init__(
        self, model: Architecture, inputs: Mapping[str, Tensor], caches: Mapping[str, Tensor]
    ) -> None:
        super().__init__(inputs.get("lengths", torch.empty(0)))
        self._layer_names = _get_layer_names(model)
        self.inputs = inputs
        self.caches = caches
        self.updated_caches: dict[str, Tensor] = {}
        self.emit_attention_weights: Callable[[], Tensor] | None = None

    # Encoder operations.

    def run_encoder_lstm(self, lstm: nn.LSTM, x: Tensor) -> tuple[Tensor, LSTMState]:
        x = x.transpose(0, 1)
        lengths = self.source_lengths.int()
        hidden_states = []
        cell_states = []
        for layer_index in range(lstm.num_layers):
            x, hidden, cell = _emit_lstm_layer(lstm, layer_index, x, lengths=lengths)
            hidden_states.append(hidden)
            cell_states.append(cell)
        return x.transpose(0, 1), (torch.cat(hidden_states), torch.cat(cell_states))

    def run_encoder_gru(self, gru_cell: ChoGRUCell, x: Tensor) -> tuple[Tensor, Tensor]:
        batch_size, length, _ = x.shape
        hidden_size = gru_cell.hidden_size
        bias = F.pad(gru_cell.input.bias, (0, 3 * hidden_size))  # The recurrent bias is zero.
        recurrent_weight = torch.cat([gru_cell.gates.weight, gru_cell.proposal.weight])
        operands = [
            x.transpose(0, 1),
            gru_cell.input.weight[None],
            recurrent_weight[None],
            bias[None],
            self.source_lengths.int(),
        ]
        outputs, final_state = ops.symbolic_multi_out(
            "GRU",
            operands,
            {"hidden_size": hidden_size},
            dtypes=[torch.float32] * 2,
            shapes=[(length, 1, batch_size, hidden_size), (1, batch_size, hidden_size)],
        )
        return outputs.squeeze(1).transpose(0, 1), final_state.squeeze(0)

    def attend_within_source(
        self,
        query: Tensor,
        key_values: Tensor,
        head_count: int,
        position_bias: Tensor | None = None,
    ) -> Tensor:
        bias = _make_bias_operand(position_bias, head_count)
        operands = [query, key_values, self.source_lengths, bias]
        return _emit_function_call("SourceAttention", operands, query.shape, heads=head_count)

    def store_source_key_values(self, layer: nn.Module, key_values: Tensor) -> None:
        self._write_cache(self._layer_names[layer], self.inputs["source_slots"], key_values)

    def store_source_vector(self, layer: nn.Module, vector: Tensor) -> None:
        """Store `vector` in the slot of the first source token."""
        self._write_cache(self._layer_names[layer], self.inputs["source_slots"][:, 0], vector)

    def init_lstm_state(self, lstm: nn.LSTM, state: LSTMState | None = None) -> None:
        super().init_lstm_state(lstm, state)
        hidden, cell = self.lstm_states[lstm]
        for layer_index in range(lstm.num_layers):
            hidden_name, cell_name = _get_lstm_cache_names(self._layer_names[lstm], layer_index)
            self._write_cache(hidden_name, self.inputs["slots"], hidden[layer_index])
            self._write_cache(cell_name, self.inputs["slots"], cell[layer_index])

    def init_recurrent_state(self, layer: nn.Module, state: Tensor) -> None:
        self._write_cache(self._layer_names[layer], self.inputs["slots"], state)

    def init_pointer_state(self, source: Tensor) -> None:
        digits = torch.stack([source // TOKEN_ID_RADIX, source % TOKEN_ID_RADIX], -1)
        self._write_cache(SOURCE_TOKENS_CACHE_NAME, self.inputs["source_slots"], digits.float())
        coverage = torch.zeros(source.shape[0], MAX_SEQUENCE_TOKENS)
        self._write_cache(COVERAGE_CACHE_NAME, self.inputs["slots"], coverage)

    # Decoder operations.

    def get_source_vector(self, layer: nn.Module) -> Tensor:
        return self._get_cache(layer).index_select(0, self.inputs["source_slots"][:, 0])

    def run_decoder_lstm(self, lstm: nn.LSTM, y: Tensor) -> Tensor:
        for layer_index in range(lstm.num_layers):
            hidden_name, cell_name = _get_lstm_cache_names(self._layer_names[lstm], layer_index)
            hidden = self._read_parent_state(hidden_name)
            cell = self._read_parent_state(cell_name)
            _, hidden, cell = _emit_lstm_layer(
                lstm, layer_index, y[None], initial_state=(hidden[None], cell[None])
            )
            y = hidden.squeeze(0)
            cell = cell.squeeze(0)
            self._write_cache(hidden_name, self.inputs["slots"], y)
            self._write_cache(cell_name, self.inputs["slots"], cell)
        return y

    def run_recurrence(self, layer: nn.Module, step_function: RecurrenceStep, y: Tensor) -> Tensor:
        cache_name = self._layer_names[layer]
        state, output = step_function(self._read_parent_state(cache_name), y)
        self._write_cache(cache_name, self.inputs["slots"], state)
        return output

    def attend_to_prefix(
        self,
        layer: nn.Module,
        query: Tensor,
        key_values: Tensor,
        head_count: int,
        position_bias: Tensor | None = None,
    ) -> Tensor:
        cache = self._write_cache(self._layer_names[layer], self.inputs["slots"], key_values)
        bias = _make_bias_operand(position_bias, head_count)
        operands = [query, cache, self.inputs["prefix_slots"], bias]
        return _emit_function_call("DotAttention", operands, query.shape, heads=head_count)

    def attend_to_source(self, layer: nn.Module, query: Tensor, head_count: int) -> Tensor:
        slots = self.inputs["source_slots"]
        operands = [query, self._get_cache(layer), slots]
        self.emit_attention_weights = partial(
            _emit_function_call, "DotWeights", operands, slots.shape, heads=head_count
        )
        bias = _make_bias_operand(None, head_count)
        return _emit_function_call("DotAttention", [*operands, bias], query.shape, heads=head_count)

    def attend_additively(self, layer: nn.Module, query: Tensor, energy_weights: Tensor) -> Tensor:
        cache = self._get_cache(layer)
        slots = self.inputs["source_slots"]
        operands = [query, cache, slots, energy_weights]
        self.emit_attention_weights = partial(
            _emit_function_call, "AdditiveWeights", operands, slots.shape
        )
        value_size = cache.shape[1] - len(energy_weights)
        return _emit_function_call("AdditiveAttention", operands, (query.shape[0], value_size))

    def attend_with_coverage(
        self, layer: nn.Module, query: Tensor, energy_weights: Tensor, coverage_weights: Tensor
    ) -> Tensor:
        cache = self._get_cache(layer)
        slots = self.inputs["source_slots"]
        row_count = query.shape[0]
        value_size = cache.shape[1] - len(energy_weights)
        coverage = self._read_parent_state(COVERAGE_CACHE_NAME)
        context, self.pointer_weights, coverage = ops.symbolic_multi_out(
            f"{CUSTOM_OP_DOMAIN}::CoveredAttention",
            [query, cache, slots, energy_weights, coverage_weights, coverage],
            dtypes=[torch.float32] * 3,
            shapes=[(row_count, value_size), slots.shape, (row_count, MAX_SEQUENCE_TOKENS)],
            version=1,
        )
        self._write_cache(COVERAGE_CACHE_NAME, self.inputs["slots"], coverage)
        self.emit_attention_weights = lambda: self.pointer_weights
        return context

    def add_copy_probabilities(self, probabilities: Tensor, copy_probability: Tensor) -> Tensor:
        cache = self.caches[SOURCE_TOKENS_CACHE_NAME]
        digits = F.embedding(self.inputs["source_slots"], cache).long()
        token_ids = digits[..., 0] * TOKEN_ID_RADIX + digits[..., 1]
        return probabilities.scatter_add(-1, token_ids, self.pointer_weights * copy_probability)

    def _get_cache(self, layer: nn.Module) -> Tensor:
        return self.caches[self._layer_names[layer]]

    def _read_parent_state(self, cache_name: str) -> Tensor:
        """Return each row's state [rows, size] after its previous token."""
        return self.caches[cache_name].index_select(0, self.inputs["parents"])

    def _write_cache(self, cache_name: str, slots: Tensor, rows: Tensor) -> Tensor:
        """Write `rows` to `slots`, and return the updated cache tensor."""
        cache = self.caches[cache_name]
        updated_cache = _emit_function_call("Store", [cache, slots, rows], cache.shape)
        self.updated_caches[cache_name] = updated_cache
        return updated_cache


def _get_layer_names(model: Architecture) -> dict[nn.Module, str]:
    return {layer: name for name, layer in model.named_modules()}


def _get_lstm_cache_names(lstm_name: str, layer_index: int) -> tuple[str, str]:
    return f"{lstm_name}.{layer_index}.hidden", f"{lstm_name}.{layer_index}.cell"


def _make_bias_operand(position_bias: Tensor | None, head_count: int) -> Tensor:
    """Replace None with zeros, because an ONNX function cannot test for a missing operand."""
    return torch.zeros(1, head_count) if position_bias is None else position_bias


def _emit_function_call(
    function_name: str, operands: list[Tensor], output_shape: tuple[int, ...], **attributes: int
) -> Tensor:
    """Emit a call of a function in functions.onnxtxt that has one output."""
    return ops.symbolic(
        f"{CUSTOM_OP_DOMAIN}::{function_name}",
        operands,
        {**attributes},
        dtype=torch.float32,
        shape=output_shape,
        version=1,
    )


def _emit_lstm_layer(
    lstm: nn.LSTM,
    layer_index: int,
    x: Tensor,
    lengths: Tensor | None = None,
    initial_state: tuple[Tensor, ...] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """Emit ONNX's LSTM operator for one layer of `lstm`, over `x` [T, B, D].

    Returns:
        The outputs [T, B, H], the final hidden state [1, B, H] and the final cell state [1, B, H].
    """

    def convert_parameter(name: str) -> Tensor:
        """Reorder the gates from PyTorch's order to ONNX's, and add the direction axis."""
        parameter = getattr(lstm, f"{name}_l{layer_index}")
        input_gate, forget_gate, cell_gate, output_gate = parameter.chunk(4)
        return torch.cat([input_gate, output_gate, forget_gate, cell_gate])[None]

    length, batch_size, _ = x.shape
    state_shape = (1, batch_size, lstm.hidden_size)
    bias = torch.cat([convert_parameter("bias_ih"), convert_parameter("bias_hh")], 1)
    input_weight = convert_parameter("weight_ih")
    recurrent_weight = convert_parameter("weight_hh")
    outputs, hidden, cell = ops.symbolic_multi_out(
        "LSTM",
        [x, input_weight, recurrent_weight, bias, lengths, *initial_state],
        {"hidden_size": lstm.hidden_size},
        dtypes=[torch.float32] * 3,
        shapes=[(length, *state_shape), state_shape, state_shape],
    )
    return outputs.squeeze(1), hidden, cell
