"""The pointer-generator network: an LSTM encoder-decoder with a copy mechanism and coverage."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dragoman.zoo.architecture import Architecture
from dragoman.zoo.layers.recurrent import build_lstm, reverse_sequences
from dragoman.zoo.sequence_state import SequenceState

# The smallest positive float16. Adding it keeps every log-probability finite.
MIN_PROBABILITY = 2**-24
SIMD_LANE_COUNT = 16


class PointerGenerator(Architecture):
    """A model that mixes generating a token from the vocabulary with copying one from the source.

    From See, Liu and Manning (2017), "Get To The Point: Summarization with Pointer-Generator
    Networks", which also gives the default sizes.

    It differs from the paper in using coverage from the first training step, in having no bias b'
    in equation 4, and in having no extended vocabulary, because every source token is in the
    vocabulary. The paper does not specify the decoder's initial state. Here a ReLU layer computes
    it from the final states of the encoder's two directions.

    Shapes:
        encode: source [B, S] -> annotations [B, S, 2H] -> keys [B, S, H]
        decode: tokens [B, T] -> attention weights [B, T, S] -> context [B, T, 2H] -> [B, T, D + 1]

    Args:
        vocabulary: The vocabulary size, V.
        width: d_model, D.
        cells: The hidden size of the LSTMs and of the attention, H.
        coverage_loss: The weight of the coverage loss, which is lambda in the paper.
        dropout: The dropout probability.
    """

    has_softmax_output = False

    def __init__(
        self,
        vocabulary: int = 8192,
        width: int = 128,
        cells: int = 256,
        coverage_loss: float = 1.0,
        dropout: float = 0.0,
    ) -> None:
        super().__init__(vocabulary, width, dropout)
        self.coverage_loss = coverage_loss
        self.left_to_right = build_lstm(width, cells)
        self.right_to_left = build_lstm(width, cells)
        self.first_hidden = nn.Linear(2 * cells, cells)
        self.first_cell = nn.Linear(2 * cells, cells)
        self.decoder = build_lstm(width, cells)
        # Equation 11: v . tanh(W_h h + W_s s + w_c c + b).
        self.key = nn.Linear(2 * cells, cells)  # W_h and b
        self.query = nn.Linear(cells, cells, bias=False)  # W_s
        self.coverage = nn.Parameter(torch.randn(cells) * cells**-0.5)  # w_c
        self.energy = nn.Linear(cells, 1, bias=False)  # v
        self.output = nn.Linear(3 * cells, width)  # V of equation 4. The embedding is V'.
        self.switch = nn.Linear(3 * cells + width, 1)  # The logit of p_gen, in equation 8.

    def encode(self, source: Tensor, sequence_state: SequenceState) -> None:
        lengths = sequence_state.source_lengths
        x = self.drop(self.embed_tokens(source))
        forward_outputs, forward_state = sequence_state.run_encoder_lstm(self.left_to_right, x)
        backward_outputs, backward_state = sequence_state.run_encoder_lstm(
            self.right_to_left, reverse_sequences(x, lengths)
        )
        annotations = torch.cat([forward_outputs, reverse_sequences(backward_outputs, lengths)], -1)
        key_values = torch.cat([self.key(annotations), annotations], -1)
        sequence_state.store_source_key_values(self.key, key_values)

        hidden, cell = (
            torch.cat(directions, -1)
            for directions in zip(forward_state, backward_state, strict=True)
        )
        initial_state = (F.relu(self.first_hidden(hidden)), F.relu(self.first_cell(cell)))
        sequence_state.init_lstm_state(self.decoder, initial_state)
        sequence_state.init_pointer_state(source)

    def decode(self, tokens: Tensor, positions: Tensor, sequence_state: SequenceState) -> Tensor:
        """Return hidden states [..., D + 1], whose last column is the logit of p_gen."""
        y = self.drop(self.embed_tokens(tokens))
        states = sequence_state.run_decoder_lstm(self.decoder, y)
        context = sequence_state.attend_with_coverage(
            self.key, self.query(states), self.energy.weight[0], self.coverage
        )
        features = self.drop(torch.cat([states, context], -1))
        return torch.cat([self.output(features), self.switch(torch.cat([features, y], -1))], -1)

    def compute_log_probabilities(
        self, hidden_states: Tensor, sequence_state: SequenceState
    ) -> Tensor:
        """Return the log of the mixture [..., V] of generating and copying (equation 9)."""
        hidden_states, switch_logit = hidden_states.split(self.width, -1)
        # This softmax gives the sigmoid and its complement. Computing 1 - sigmoid would round a
        # small copy probability to 0.
        switch_logits = torch.cat([switch_logit, torch.zeros_like(switch_logit)], -1)
        generate_probability, copy_probability = switch_logits.float().softmax(-1).chunk(2, -1)
        generated = self.compute_logits(hidden_states).float().softmax(-1) * generate_probability
        probabilities = sequence_state.add_copy_probabilities(generated, copy_probability)
        return _compute_batch_invariant_log(probabilities + MIN_PROBABILITY)

    def compute_auxiliary_loss(self, sequence_state: SequenceState) -> Tensor:
        """Return the coverage loss [B, T], which penalizes repeated attention (equation 12)."""
        overlap = torch.minimum(sequence_state.pointer_weights, sequence_state.coverage)
        return self.coverage_loss * overlap.sum(-1)


def _compute_batch_invariant_log(x: Tensor) -> Tensor:
    """Return log(x), computed on rows that are padded to a multiple of SIMD_LANE_COUNT.

    ONNX Runtime rounds the elements after a tensor's last full SIMD vector differently, so without
    the padding a row's result would depend on its index in the batch.
    """
    padding = -x.shape[-1] % SIMD_LANE_COUNT
    if not padding:
        return x.log()
    return F.pad(x, (0, padding), value=1).log()[..., :-padding]
