"""The RNN encoder-decoder that introduced the gated recurrent unit (GRU)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dragoman.zoo.architecture import Architecture
from dragoman.zoo.layers.recurrent import ChoGRUCell, maxout, reverse_sequences
from dragoman.zoo.sequence_state import SequenceState


class GRUEncoderDecoder(Architecture):
    """A GRU encoder-decoder that is conditioned on the source summary c at every step.

    From Cho et al. (2014), "Learning Phrase Representations using RNN Encoder-Decoder for
    Statistical Machine Translation". It follows appendix A, which also gives the default sizes and
    the symbols in the comments. In `FixedVectorSeq2Seq`, by contrast, the source only initializes
    the decoder.

    Shapes:
        encode: source [B, S] -> summary [B, H]
        decode: tokens [B, T] -> GRU states [B, T, H] -> [B, T, maxout_units] -> [B, T, D]

    Args:
        vocabulary: The vocabulary size, V.
        width: d_model, D.
        cells: The hidden size, H.
        maxout_units: The output size of the maxout layer.
        reverse_source: Whether to encode the source in reverse order.
        dropout: The dropout probability.
    """

    def __init__(
        self,
        vocabulary: int = 8192,
        width: int = 100,
        cells: int = 1000,
        maxout_units: int = 500,
        reverse_source: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__(vocabulary, width, dropout)
        self.reverse_source = reverse_source
        self.encoder = ChoGRUCell(width, cells)
        self.decoder = ChoGRUCell(width, cells)
        self.summary = nn.Linear(cells, cells)  # V
        self.first_state = nn.Linear(cells, cells)  # V'
        self.to_decoder = nn.Linear(cells, 3 * cells, bias=False)  # C_z, C_r and C
        self.to_output = nn.Linear(cells, 2 * maxout_units, bias=False)  # O_c
        self.deep_output = nn.Linear(cells + width, 2 * maxout_units)  # O_h and O_y
        self.output = nn.Linear(maxout_units, width, bias=False)  # G_r. The embedding is G_l.

    def encode(self, source: Tensor, sequence_state: SequenceState) -> None:
        x = self.drop(self.embed_tokens(source))
        if self.reverse_source:
            x = reverse_sequences(x, sequence_state.source_lengths - 1)  # EOS stays last.
        _, final_state = sequence_state.run_encoder_gru(self.encoder, x)
        summary = torch.tanh(self.summary(final_state))
        sequence_state.init_recurrent_state(self.decoder, torch.tanh(self.first_state(summary)))
        sequence_state.store_source_vector(self.to_decoder, self.to_decoder(summary))
        sequence_state.store_source_vector(self.to_output, self.to_output(summary))

    def decode(self, tokens: Tensor, positions: Tensor, sequence_state: SequenceState) -> Tensor:
        gru_cell = self.decoder
        y = self.drop(self.embed_tokens(tokens))
        projected_summary = sequence_state.get_source_vector(self.to_decoder)
        gate_summary, candidate_summary = projected_summary.split(2 * gru_cell.hidden_size, -1)
        candidate_summary = candidate_summary.flatten(0, -2)  # [B, H], the shape of a state.

        def run_step(state: Tensor, step_input: Tensor) -> tuple[Tensor, Tensor]:
            # The decoder applies its reset gate after the matmul, and to the summary too.
            update_gate, reset_gate, candidate_input = gru_cell.compute_gates(state, step_input)
            recurrent_input = reset_gate * (gru_cell.proposal(state) + candidate_summary)
            state = gru_cell.update_state(state, update_gate, candidate_input + recurrent_input)
            return state, state

        step_inputs = gru_cell.input(y) + F.pad(gate_summary, (0, gru_cell.hidden_size))
        states = self.drop(sequence_state.run_recurrence(gru_cell, run_step, step_inputs))
        maxout_inputs = self.deep_output(torch.cat([states, y], -1))
        maxout_inputs = maxout_inputs + sequence_state.get_source_vector(self.to_output)
        hidden_states: Tensor = self.output(self.drop(maxout(maxout_inputs)))
        return hidden_states
