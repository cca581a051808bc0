"""The Transformer. Section numbers refer to Vaswani et al. (2017), "Attention Is All You Need"."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dragoman.bundle.manifest import MAX_SEQUENCE_TOKENS
from dragoman.zoo.architecture import Architecture
from dragoman.zoo.layers.dropout import Dropout
from dragoman.zoo.sequence_state import SequenceState

MAX_TIMESCALE = 10000  # Of the sinusoidal positional encoding.


class MultiHeadAttention(nn.Module):
    """The layer norm and the projections of one attention sublayer (section 3.2.2).

    `SequenceState` computes the attention itself, in its three forms (section 3.2.3): encoder
    self-attention, causal self-attention and cross-attention.
    """

    def __init__(self, d_model: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(d_model)
        self.query = nn.Linear(d_model, d_model)
        self.key_value = nn.Linear(d_model, 2 * d_model)
        self.output = nn.Linear(d_model, d_model)


class TransformerEncoderLayer(nn.Module):
    """Pre-norm self-attention and feed-forward sublayers: [B, S, D] -> [B, S, D].

    `norm`, `expand` and `contract` are the feed-forward sublayer's layer norm and linear layers.
    """

    def __init__(self, d_model: int, head_count: int, ffn_size: int, dropout: float) -> None:
        super().__init__()
        self.head_count = head_count
        self.drop = Dropout(dropout)
        self.self_attention = MultiHeadAttention(d_model)
        self.norm = nn.LayerNorm(d_model)
        self.expand = nn.Linear(d_model, ffn_size)
        self.contract = nn.Linear(ffn_size, d_model)

    def forward(self, x: Tensor, sequence_state: SequenceState) -> Tensor:
        attention = self.self_attention
        normalized = attention.norm(x)
        context = sequence_state.attend_within_source(
            attention.query(normalized), attention.key_value(normalized), self.head_count
        )
        return self.apply_feed_forward(x + self.drop(attention.output(context)))

    def apply_feed_forward(self, x: Tensor) -> Tensor:
        """Apply the feed-forward sublayer (section 3.3), with its residual connection."""
        output: Tensor = self.drop(self.contract(F.relu(self.expand(self.norm(x)))))
        return x + output


class TransformerDecoderLayer(TransformerEncoderLayer):
    """Causal self-attention, cross-attention and feed-forward sublayers: [B, T, D] -> [B, T, D]."""

    def __init__(self, d_model: int, head_count: int, ffn_size: int, dropout: float) -> None:
        super().__init__(d_model, head_count, ffn_size, dropout)
        self.cross_attention = MultiHeadAttention(d_model)

    def forward(self, x: Tensor, sequence_state: SequenceState) -> Tensor:
        attention = self.self_attention
        normalized = attention.norm(x)
        context = sequence_state.attend_to_prefix(
            attention, attention.query(normalized), attention.key_value(normalized), self.head_count
        )
        x = x + self.drop(attention.output(context))

        attention = self.cross_attention
        query = attention.query(attention.norm(x))
        context = sequence_state.attend_to_source(attention, query, self.head_count)
        return self.apply_feed_forward(x + self.drop(attention.output(context)))


class Transformer(Architecture):
    """The encoder-decoder of Vaswani et al. (2017), which has attention and no recurrence.

    It differs from the paper in normalizing before each sublayer instead of after it, and in having
    a deep encoder and a shallow decoder. The paper has 6 layers in each, with a d_model of 512.

    Shapes:
        encode: source [B, S] -> [B, S, D] -> keys and values [B, S, 2D] for each decoder layer
        decode: tokens [B, T] -> [B, T, D]

    Args:
        vocabulary: The vocabulary size, V.
        width: d_model, D.
        heads: The number of attention heads, which must divide D.
        inner_width: The feed-forward size, d_ff.
        encoder_layers: The number of encoder layers.
        decoder_layers: The number of decoder layers.
        dropout: The dropout probability.
    """

    def __init__(
        self,
        vocabulary: int = 8192,
        width: int = 384,
        heads: int = 6,
        inner_width: int = 1024,
        encoder_layers: int = 5,
        decoder_layers: int = 2,
        dropout: float = 0.0,
    ) -> None:
        super().__init__(vocabulary, width, dropout)
        self.encoder = nn.ModuleList(
            TransformerEncoderLayer(width, heads, inner_width, dropout)
            for _ in range(encoder_layers)
        )
        self.decoder = nn.ModuleList(
            TransformerDecoderLayer(width, heads, inner_width, dropout)
            for _ in range(decoder_layers)
        )
        self.encoder_norm = nn.LayerNorm(width)
        self.decoder_norm = nn.LayerNorm(width)

    def encode(self, source: Tensor, sequence_state: SequenceState) -> None:
        x = self._embed_with_positions(source, torch.arange(source.shape[1], device=source.device))
        for layer in self.encoder:
            x = layer(x, sequence_state)
        x = self.encoder_norm(x)
        for layer in self.decoder:
            assert isinstance(layer, TransformerDecoderLayer)
            attention = layer.cross_attention
            sequence_state.store_source_key_values(attention, attention.key_value(x))

    def decode(self, tokens: Tensor, positions: Tensor, sequence_state: SequenceState) -> Tensor:
        y = self._embed_with_positions(tokens, positions)
        for layer in self.decoder:
            y = layer(y, sequence_state)
        hidden_states: Tensor = self.decoder_norm(y)
        return hidden_states

    def _embed_with_positions(self, tokens: Tensor, positions: Tensor) -> Tensor:
        positional_encoding = compute_positional_encoding(self.width, tokens.device)
        x = self.embed_tokens(tokens) + F.embedding(positions, positional_encoding)
        embeddings: Tensor = self.drop(x)
        return embeddings


def compute_positional_encoding(d_model: int, device: torch.device) -> Tensor:
    """Return the sinusoidal encodings [1 + MAX_SEQUENCE_TOKENS, d_model] of section 3.5.

    All sines come before all cosines. The paper interleaves them.
    """
    even_indices = torch.arange(0, d_model, 2, device=device)
    frequencies = torch.exp(even_indices * -math.log(MAX_TIMESCALE) / d_model)
    angles = torch.arange(1 + MAX_SEQUENCE_TOKENS, device=device)[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], -1)
