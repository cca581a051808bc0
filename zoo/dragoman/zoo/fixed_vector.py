"""The LSTM sequence-to-sequence model, without attention."""

from torch import Tensor, nn

from dragoman.zoo.architecture import Architecture
from dragoman.zoo.layers.recurrent import build_lstm, reverse_sequences
from dragoman.zoo.sequence_state import SequenceState


class FixedVectorSeq2Seq(Architecture):
    """Sutskever, Vinyals and Le (2014), "Sequence to Sequence Learning with Neural Networks".

    A deep LSTM encodes the source. Its final state, a fixed-size vector, initializes the decoder
    LSTM, which has no other access to the source.

    It differs from the paper in size (4 layers of 1,000 cells there), in using subword tokens
    instead of words, and in tying the output layer to the embedding.

    Shapes:
        encode: source [B, S] -> final hidden and cell states, each [layers, B, H]
        decode: tokens [B, T] -> LSTM outputs [B, T, H] -> [B, T, D]

    Args:
        vocabulary: The vocabulary size, V.
        width: d_model, D.
        cells: The hidden size, H.
        layers: The number of layers in each LSTM.
        reverse_source: Whether to encode the source in reverse order. That puts the first source
            words close to the first target words (section 3.3).
        dropout: The dropout probability.
    """

    def __init__(
        self,
        vocabulary: int = 8192,
        width: int = 384,
        cells: int = 640,
        layers: int = 2,
        reverse_source: bool = True,
        dropout: float = 0.0,
    ) -> None:
        super().__init__(vocabulary, width, dropout)
        self.reverse_source = reverse_source
        self.encoder = build_lstm(width, cells, layers, dropout)
        self.decoder = build_lstm(width, cells, layers, dropout)
        self.output = nn.Linear(cells, width)

    def encode(self, source: Tensor, sequence_state: SequenceState) -> None:
        x = self.drop(self.embed_tokens(source))
        if self.reverse_source:
            x = reverse_sequences(x, sequence_state.source_lengths - 1)  # EOS stays last.
        _, fixed_vector = sequence_state.run_encoder_lstm(self.encoder, x)
        sequence_state.init_lstm_state(self.decoder, fixed_vector)

    def decode(self, tokens: Tensor, positions: Tensor, sequence_state: SequenceState) -> Tensor:
        y = sequence_state.run_decoder_lstm(self.decoder, self.drop(self.embed_tokens(tokens)))
        hidden_states: Tensor = self.output(self.drop(y))
        return hidden_states
