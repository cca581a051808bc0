"""Attention and recurrence, which are all the operations that span positions, in PyTorch.

This is the implementation for training. `export.incremental_state` has the one for serving.
`architecture.py` defines the shape symbols.
"""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from dragoman.zoo.layers.recurrent import ChoGRUCell

LSTMState = tuple[Tensor, Tensor]  # The hidden and cell states, each [layers, B, H].
# (state, one position's input) -> (next state, that position's output)
RecurrenceStep = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class SequenceState:
    """The encoder outputs, KV cache and recurrent states of one batch, keyed by layer.

    A decoder may be run on whole targets at once, or one position at a time.

    In all methods, `key_values` holds each position's key and value, concatenated along the last
    axis. A `position_bias` [2 * max_distance + 1, heads] is added to the attention scores. Its row
    is the offset from the query to the key, clamped to +-max_distance, plus max_distance.
    """

    def __init__(self, source_lengths: Tensor) -> None:
        self.source_lengths = source_lengths  # [B]
        self.source_key_values: dict[nn.Module, Tensor] = {}
        self.source_vectors: dict[nn.Module, Tensor] = {}
        self.prefix_key_values: dict[nn.Module, Tensor] = {}
        self.lstm_states: dict[nn.LSTM, LSTMState] = {}
        self.recurrent_states: dict[nn.Module, Tensor] = {}
        # For a copy mechanism: the source token ids [B, S], and their coverage [B, S].
        self.pointer_state: tuple[Tensor, Tensor] | None = None

    # Encoder operations.

    def run_encoder_lstm(self, lstm: nn.LSTM, x: Tensor) -> tuple[Tensor, LSTMState]:
        """Run `lstm` over `x` [B, S, D]. Return the outputs [B, S, H] and the final state."""
        lengths = self.source_lengths.cpu()
        packed_inputs = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        packed_outputs, final_state = lstm(packed_inputs)
        outputs, _ = pad_packed_sequence(packed_outputs, batch_first=True, total_length=x.shape[1])
        return outputs, final_state

    def run_encoder_gru(self, gru_cell: ChoGRUCell, x: Tensor) -> tuple[Tensor, Tensor]:
        """Run `gru_cell` over `x` [B, S, D]. Return outputs [B, S, H] and final states [B, H]."""
        states = [x.new_zeros(len(x), gru_cell.hidden_size)]
        for step_input in gru_cell.input(x).unbind(1):
            states.append(gru_cell(states[-1], step_input))
        outputs = torch.stack(states[1:], 1)
        return outputs, outputs[torch.arange(len(x), device=x.device), self.source_lengths - 1]

    def attend_within_source(
        self,
        query: Tensor,
        key_values: Tensor,
        head_count: int,
        position_bias: Tensor | None = None,
    ) -> Tensor:
        """Apply multi-head attention of `query` [B, S, D] over `key_values` [B, S, 2D].

        Source padding is masked. The result has the shape of `query`.
        """
        mask = self._build_source_mask(key_values.shape[1], key_values.device)[:, None, None]
        return _compute_dot_product_attention(query, key_values, head_count, mask, position_bias)

    def store_source_key_values(self, layer: nn.Module, key_values: Tensor) -> None:
        """Store the `key_values` [B, S, key size + value size] that `layer` will attend to."""
        self.source_key_values[layer] = key_values

    def store_source_vector(self, layer: nn.Module, vector: Tensor) -> None:
        """Store one `vector` [B, size] for each sentence, for `get_source_vector`."""
        self.source_vectors[layer] = vector

    def init_lstm_state(self, lstm: nn.LSTM, state: LSTMState | None = None) -> None:
        """Set the initial state of the decoder's `lstm`. The default is zeros."""
        if state is None:
            shape = (lstm.num_layers, self.source_lengths.shape[0], lstm.hidden_size)
            zeros = torch.zeros(shape, device=self.source_lengths.device)
            state = (zeros, zeros)
        self.lstm_states[lstm] = state

    def init_recurrent_state(self, layer: nn.Module, state: Tensor) -> None:
        """Set the initial `state` [B, H] for `run_recurrence`."""
        self.recurrent_states[layer] = state

    def init_pointer_state(self, source: Tensor) -> None:
        """Store the token ids `source` [B, S] for copying, and set their coverage to zero."""
        self.pointer_state = (source, torch.zeros_like(source, dtype=torch.float32))

    # Decoder operations.

    def get_source_vector(self, layer: nn.Module) -> Tensor:
        """Return the stored vector as [B, 1, size], which broadcasts over target positions."""
        return self.source_vectors[layer][:, None]

    def run_decoder_lstm(self, lstm: nn.LSTM, y: Tensor) -> Tensor:
        """Advance the state of `lstm` over `y` [B, T, D], and return the outputs [B, T, H]."""
        outputs, self.lstm_states[lstm] = lstm(y, self.lstm_states[lstm])
        return cast(Tensor, outputs)

    def run_recurrence(self, layer: nn.Module, step_function: RecurrenceStep, y: Tensor) -> Tensor:
        """Advance the state of `layer` by calling `step_function` on each position of `y`.

        `y` is [B, T, input size], and the result is [B, T, output size].
        """
        state = self.recurrent_states[layer]
        outputs = []
        for step_input in y.unbind(1):
            state, output = step_function(state, step_input)
            outputs.append(output)
        self.recurrent_states[layer] = state
        return torch.stack(outputs, 1)

    def attend_to_prefix(
        self,
        layer: nn.Module,
        query: Tensor,
        key_values: Tensor,
        head_count: int,
        position_bias: Tensor | None = None,
    ) -> Tensor:
        """Append `key_values` [B, T, 2D] to the KV cache, and apply causal self-attention."""
        if layer in self.prefix_key_values:
            key_values = torch.cat([self.prefix_key_values[layer], key_values], 1)
        self.prefix_key_values[layer] = key_values
        return _compute_dot_product_attention(
            query, key_values, head_count, mask=None, position_bias=position_bias
        )

    def attend_to_source(self, layer: nn.Module, query: Tensor, head_count: int) -> Tensor:
        """Apply cross-attention of `query` [B, T, D] over the stored source keys and values."""
        return self.attend_within_source(query, self.source_key_values[layer], head_count)

    def attend_additively(self, layer: nn.Module, query: Tensor, energy_weights: Tensor) -> Tensor:
        """Sum the source values, weighted by softmax(energy_weights . tanh(query + key)).

        `energy_weights` is [A]. `query` is [B, T, A], or [B, A] within `run_recurrence`. The result
        has the same leading axes, and the size of a value.
        """
        attention_size = len(energy_weights)
        keys, values = self._split_keys_and_values(layer, attention_size)
        queries = query.view(len(query), -1, 1, attention_size)
        contexts = self._compute_additive_weights(queries + keys[:, None], energy_weights) @ values
        return contexts.view(*query.shape[:-1], -1)

    def attend_with_coverage(
        self, layer: nn.Module, query: Tensor, energy_weights: Tensor, coverage_weights: Tensor
    ) -> Tensor:
        """Like `attend_additively`, but add `coverage_weights` [A] * coverage to each key.

        A source token's coverage is the sum of its attention weights at earlier target positions.
        This also sets `pointer_weights` and `coverage`, both [B, T, S], for the positions of
        `query`.
        """
        assert self.pointer_state
        keys, values = self._split_keys_and_values(layer, len(energy_weights))
        source, coverage = self.pointer_state
        weights_by_step = []
        coverage_by_step = []
        for step_query in query.split(1, 1):
            preactivations = torch.addcmul(
                step_query + keys, coverage[..., None].to(keys), coverage_weights.to(keys)
            )
            weights = self._compute_additive_weights(preactivations[:, None], energy_weights)[:, 0]
            weights_by_step.append(weights)
            coverage_by_step.append(coverage)
            coverage = coverage + weights
        self.pointer_state = (source, coverage)
        self.pointer_weights = torch.stack(weights_by_step, 1)
        self.coverage = torch.stack(coverage_by_step, 1)
        return self.pointer_weights @ values

    def add_copy_probabilities(self, probabilities: Tensor, copy_probability: Tensor) -> Tensor:
        """Return `probabilities` [..., V] plus `copy_probability` [..., 1] * the copy distribution.

        The copy distribution gives each source token its latest attention weight.
        """
        assert self.pointer_state
        source, _ = self.pointer_state
        token_ids = source[:, None].expand_as(self.pointer_weights)
        copied = (self.pointer_weights * copy_probability).to(probabilities)
        return probabilities.scatter_add(-1, token_ids, copied)

    def _split_keys_and_values(self, layer: nn.Module, key_size: int) -> tuple[Tensor, Tensor]:
        key_values = self.source_key_values[layer]
        return key_values[..., :key_size], key_values[..., key_size:]

    def _compute_additive_weights(self, preactivations: Tensor, energy_weights: Tensor) -> Tensor:
        """Return the attention weights [B, T, S] for `preactivations` [B, T, S, A]."""
        scores = torch.tanh(preactivations) @ energy_weights
        mask = self._build_source_mask(scores.shape[-1], scores.device)
        return scores.masked_fill(~mask[:, None], -torch.inf).softmax(-1)

    def _build_source_mask(self, padded_length: int, device: torch.device) -> Tensor:
        """Return a mask [B, S] that is False at padding."""
        return torch.arange(padded_length, device=device) < self.source_lengths[:, None]


def _compute_dot_product_attention(
    query: Tensor,
    key_values: Tensor,
    head_count: int,
    mask: Tensor | None,
    position_bias: Tensor | None,
) -> Tensor:
    """Apply multi-head scaled dot-product attention, which is causal if `mask` is None."""
    queries, keys, values = (
        torch.unflatten(x, -1, (head_count, -1)).transpose(1, 2)  # [B, heads, length, head size]
        for x in (query, *key_values.chunk(2, -1))
    )
    query_count = queries.shape[2]
    if position_bias is not None:
        positions = torch.arange(keys.shape[2], device=queries.device)
        max_distance = len(position_bias) // 2
        offsets = positions - positions[-query_count:, None]  # [queries, keys]
        bias_rows = offsets.clamp(-max_distance, max_distance) + max_distance
        bias = position_bias[bias_rows].permute(2, 0, 1)
        is_visible = offsets <= 0 if mask is None else mask
        mask = torch.where(is_visible, bias, -torch.inf)
    # A single query is at the last position, so it attends to every key.
    is_causal = mask is None and query_count > 1
    context = F.scaled_dot_product_attention(queries, keys, values, mask, is_causal=is_causal)
    return context.transpose(1, 2).flatten(2)
