"""An LSTM encoder-decoder with additive attention, in the style of GNMT."""

import torch
from torch import Tensor, nn

from dragoman.zoo.architecture import Architecture
from dragoman.zoo.layers.recurrent import build_lstm, reverse_sequences
from dragoman.zoo.sequence_state import SequenceState


class AttentionSeq2Seq(Architecture):
    """An LSTM decoder that attends to an annotation of every source token.

    The additive attention is from Bahdanau, Cho and Bengio (2015), "Neural Machine Translation by
    Jointly Learning to Align and Translate". The LSTMs, the residual stack over one bidirectional
    layer, and the query from the bottom decoder layer are from Wu et al. (2016), "Google's Neural
    Machine Translation System". No layer's input depends on its own previous output through the
    attention, so each layer trains on whole sentences in one call.

    Shapes:
        encode: source [B, S] -> annotations [B, S, H] -> keys [B, S, A]
        decode: tokens [B, T] -> queries [B, T, A] -> context [B, T, H] -> [B, T, D]

    Args:
        vocabulary: The vocabulary size, V.
        width: d_model, D.
        cells: The hidden size, H. Each direction of the bidirectional layer has half of it.
        residual_layers: The number of encoder layers above the bidirectional one.
        alignment_width: The hidden size of the attention, A.
        dropout: The dropout probability.
    """

    def __init__(
        self,
        vocabulary: int = 8192,
        width: int = 384,
        cells: int = 512,
        residual_layers: int = 2,
        alignment_width: int = 256,
        dropout: float = 0.0,
    ) -> None:
        super().__init__(vocabulary, width, dropout)
        self.left_to_right = build_lstm(width, cells // 2)
        self.right_to_left = build_lstm(width, cells // 2)
        self.encoder = nn.ModuleList(build_lstm(cells, cells) for _ in range(residual_layers))
        # The two decoder layers.
        self.bottom = build_lstm(width, cells)
        self.top = build_lstm(2 * cells, cells)
        # The alignment model of Bahdanau's appendix A.1.2: v . tanh(W s + U h).
        self.query = nn.Linear(cells, alignment_width, bias=False)  # W
        self.key = nn.Linear(cells, alignment_width)  # U
        self.energy = nn.Linear(alignment_width, 1, bias=False)  # v
        self.output = nn.Linear(2 * cells, width)

    def encode(self, source: Tensor, sequence_state: SequenceState) -> None:
        lengths = sequence_state.source_lengths
        x = self.drop(self.embed_tokens(source))
        forward_outputs, _ = sequence_state.run_encoder_lstm(self.left_to_right, x)
        reversed_x = reverse_sequences(x, lengths)
        backward_outputs, _ = sequence_state.run_encoder_lstm(self.right_to_left, reversed_x)
        annotations = torch.cat([forward_outputs, reverse_sequences(backward_outputs, lengths)], -1)
        for layer in self.encoder:
            assert isinstance(layer, nn.LSTM)
            layer_outputs, _ = sequence_state.run_encoder_lstm(layer, self.drop(annotations))
            annotations = annotations + layer_outputs
        key_values = torch.cat([self.key(annotations), annotations], -1)
        sequence_state.store_source_key_values(self.key, key_values)
        sequence_state.init_lstm_state(self.bottom)
        sequence_state.init_lstm_state(self.top)

    def decode(self, tokens: Tensor, positions: Tensor, sequence_state: SequenceState) -> Tensor:
        y = sequence_state.run_decoder_lstm(self.bottom, self.drop(self.embed_tokens(tokens)))
        context = sequence_state.attend_additively(self.key, self.query(y), self.energy.weight[0])
        y = y + sequence_state.run_decoder_lstm(self.top, self.drop(torch.cat([y, context], -1)))
        hidden_states: Tensor = self.output(self.drop(torch.cat([y, context], -1)))
        return hidden_states
