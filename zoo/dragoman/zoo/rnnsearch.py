"""RNNsearch: the GRU encoder-decoder that introduced attention."""

import torch
from torch import Tensor, nn

from dragoman.zoo.architecture import Architecture
from dragoman.zoo.layers.recurrent import ChoGRUCell, maxout, reverse_sequences
from dragoman.zoo.sequence_state import SequenceState


class RNNsearch(Architecture):
    """A bidirectional GRU encoder, and a GRU decoder with additive attention.

    From Bahdanau, Cho and Bengio (2015), "Neural Machine Translation by Jointly Learning to Align
    and Translate". It follows appendix A.2, which also gives the default sizes and the symbols in
    the comments. The previous state is the attention query, and the context is an input to the
    next state, so the decoder runs one position at a time even in training.

    The output layer uses the new state, as in equation 4. The appendix uses the previous state.

    Shapes:
        encode: source [B, S] -> annotations [B, S, 2H] -> keys [B, S, A]
        decode: tokens [B, T] -> states and contexts [B, T, 3H] -> [B, T, maxout_units] -> [B, T, D]

    Args:
        vocabulary: The vocabulary size, V.
        width: d_model, D.
        cells: The hidden size, H.
        alignment_width: The hidden size of the attention, A.
        maxout_units: The output size of the maxout layer.
        dropout: The dropout probability.
    """

    def __init__(
        self,
        vocabulary: int = 8192,
        width: int = 620,
        cells: int = 1000,
        alignment_width: int = 1000,
        maxout_units: int = 500,
        dropout: float = 0.0,
    ) -> None:
        super().__init__(vocabulary, width, dropout)
        self.left_to_right = ChoGRUCell(width, cells)
        self.right_to_left = ChoGRUCell(width, cells)
        self.first_state = nn.Linear(cells, cells)  # W_s
        self.decoder = ChoGRUCell(width, cells)
        self.context = nn.Linear(2 * cells, 3 * cells, bias=False)  # C_z, C_r and C
        self.query = nn.Linear(cells, alignment_width, bias=False)  # W_a
        self.key = nn.Linear(2 * cells, alignment_width)  # U_a
        self.energy = nn.Linear(alignment_width, 1, bias=False)  # v_a
        self.deep_output = nn.Linear(3 * cells + width, 2 * maxout_units)  # U_o, C_o and V_o
        self.output = nn.Linear(maxout_units, width, bias=False)  # W_o, together with the embedding

    def encode(self, source: Tensor, sequence_state: SequenceState) -> None:
        lengths = sequence_state.source_lengths
        x = self.drop(self.embed_tokens(source))
        forward_outputs, _ = sequence_state.run_encoder_gru(self.left_to_right, x)
        backward_outputs, backward_state = sequence_state.run_encoder_gru(
            self.right_to_left, reverse_sequences(x, lengths)
        )
        annotations = torch.cat([forward_outputs, reverse_sequences(backward_outputs, lengths)], -1)
        key_values = torch.cat([self.key(annotations), annotations], -1)
        sequence_state.store_source_key_values(self.key, key_values)
        initial_state = torch.tanh(self.first_state(backward_state))
        sequence_state.init_recurrent_state(self.decoder, initial_state)

    def decode(self, tokens: Tensor, positions: Tensor, sequence_state: SequenceState) -> Tensor:
        def run_step(state: Tensor, step_input: Tensor) -> tuple[Tensor, Tensor]:
            query = self.query(state)
            context = sequence_state.attend_additively(self.key, query, self.energy.weight[0])
            state = self.decoder(state, step_input + self.context(context))
            return state, torch.cat([state, context], -1)

        y = self.drop(self.embed_tokens(tokens))
        step_outputs = sequence_state.run_recurrence(self.decoder, run_step, self.decoder.input(y))
        maxout_inputs = self.deep_output(torch.cat([self.drop(step_outputs), y], -1))
        hidden_states: Tensor = self.output(self.drop(maxout(maxout_inputs)))
        return hidden_states
