"""The post-norm Transformer of Marian, for imported OPUS-MT models."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dragoman.zoo.architecture import Architecture
from dragoman.zoo.layers.activations import ACTIVATIONS
from dragoman.zoo.layers.dropout import Dropout
from dragoman.zoo.sequence_state import SequenceState
from dragoman.zoo.transformer import MultiHeadAttention, compute_positional_encoding


class MarianEncoderLayer(nn.Module):
    """Post-norm self-attention and feed-forward sublayers: [B, S, D] -> [B, S, D].

    `expand`, `contract` and `norm` are the feed-forward sublayer's linear layers and layer norm.
    """

    def __init__(
        self, d_model: int, head_count: int, ffn_size: int, activation: str, dropout: float
    ) -> None:
        super().__init__()
        self.head_count = head_count
        self.activation = ACTIVATIONS[activation]
        self.drop = Dropout(dropout)
        self.self_attention = MultiHeadAttention(d_model)
        self.expand = nn.Linear(d_model, ffn_size)
        self.contract = nn.Linear(ffn_size, d_model)
        self.norm = nn.LayerNorm(d_model)

    def forward(self, x: Tensor, sequence_state: SequenceState) -> Tensor:
        attention = self.self_attention
        context = sequence_state.attend_within_source(
            attention.query(x), attention.key_value(x), self.head_count
        )
        return self.apply_feed_forward(self.add_and_normalize(x, attention, context))

    def add_and_normalize(
        self, x: Tensor, attention: MultiHeadAttention, context: Tensor
    ) -> Tensor:
        """Project `context`, add it to the residual stream `x`, and apply layer norm."""
        output: Tensor = attention.norm(x + self.drop(attention.output(context)))
        return output

    def apply_feed_forward(self, x: Tensor) -> Tensor:
        """Apply the feed-forward sublayer, with its residual connection and layer norm."""
        output: Tensor = self.norm(x + self.drop(self.contract(self.activation(self.expand(x)))))
        return output


class MarianDecoderLayer(MarianEncoderLayer):
    """Causal self-attention, cross-attention and feed-forward sublayers: [B, T, D] -> [B, T, D]."""

    def __init__(
        self, d_model: int, head_count: int, ffn_size: int, activation: str, dropout: float
    ) -> None:
        super().__init__(d_model, head_count, ffn_size, activation, dropout)
        self.cross_attention = MultiHeadAttention(d_model)

    def forward(self, x: Tensor, sequence_state: SequenceState) -> Tensor:
        attention = self.self_attention
        context = sequence_state.attend_to_prefix(
            attention, attention.query(x), attention.key_value(x), self.head_count
        )
        x = self.add_and_normalize(x, attention, context)

        attention = self.cross_attention
        context = sequence_state.attend_to_source(attention, attention.query(x), self.head_count)
        return self.apply_feed_forward(self.add_and_normalize(x, attention, context))


class Marian(Architecture):
    """A Transformer that normalizes after each sublayer, as Vaswani et al. (2017) did.

    From Junczys-Dowmunt et al. (2018), "Marian: Fast Neural Machine Translation in C++", as used by
    Tiedemann and Thottingal (2020), "OPUS-MT". The defaults are those of opus-mt-en-de.

    Shapes:
        encode: source [B, S] -> [B, S, D] -> keys and values [B, S, 2D] for each decoder layer
        decode: tokens [B, T] -> [B, T, D]

    Args:
        vocabulary: The vocabulary size, V.
        width: d_model, D.
        encoder_heads: The number of attention heads in an encoder layer.
        decoder_heads: The number of attention heads in a decoder layer.
        encoder_inner_width: The feed-forward size of an encoder layer.
        decoder_inner_width: The feed-forward size of a decoder layer.
        encoder_layers: The number of encoder layers.
        decoder_layers: The number of decoder layers.
        activation: The feed-forward activation, a key of ACTIVATIONS.
        scales_embedding: Whether to multiply the embeddings by sqrt(D).
        dropout: The dropout probability.
    """

    def __init__(
        self,
        vocabulary: int = 58101,
        width: int = 512,
        encoder_heads: int = 8,
        decoder_heads: int = 8,
        encoder_inner_width: int = 2048,
        decoder_inner_width: int = 2048,
        encoder_layers: int = 6,
        decoder_layers: int = 6,
        activation: str = "swish",
        scales_embedding: bool = True,
        dropout: float = 0.0,
    ) -> None:
        super().__init__(vocabulary, width, dropout)
        self.scales_embedding = scales_embedding
        self.encoder = nn.ModuleList(
            MarianEncoderLayer(width, encoder_heads, encoder_inner_width, activation, dropout)
            for _ in range(encoder_layers)
        )
        self.decoder = nn.ModuleList(
            MarianDecoderLayer(width, decoder_heads, decoder_inner_width, activation, dropout)
            for _ in range(decoder_layers)
        )
        self.output_bias = nn.Parameter(torch.zeros(vocabulary))

    def encode(self, source: Tensor, sequence_state: SequenceState) -> None:
        x = self._embed_with_positions(source, torch.arange(source.shape[1], device=source.device))
        for layer in self.encoder:
            x = layer(x, sequence_state)
        for layer in self.decoder:
            assert isinstance(layer, MarianDecoderLayer)
            attention = layer.cross_attention
            sequence_state.store_source_key_values(attention, attention.key_value(x))

    def decode(self, tokens: Tensor, positions: Tensor, sequence_state: SequenceState) -> Tensor:
        y = self._embed_with_positions(tokens, positions)
        for layer in self.decoder:
            y = layer(y, sequence_state)
        return y

    def get_output_layer(self) -> tuple[Tensor, Tensor]:
        return self.embedding.weight, self.output_bias

    def _embed_with_positions(self, tokens: Tensor, positions: Tensor) -> Tensor:
        x = self.embed_tokens(tokens) if self.scales_embedding else self.embedding(tokens)
        positional_encoding = compute_positional_encoding(self.width, tokens.device)
        embeddings: Tensor = self.drop(x + F.embedding(positions, positional_encoding))
        return embeddings
