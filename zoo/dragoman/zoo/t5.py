"""The T5 Transformer, for imported T5 and Flan-T5 models."""

import math
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dragoman.zoo.architecture import Architecture
from dragoman.zoo.layers.activations import ACTIVATIONS
from dragoman.zoo.sequence_state import SequenceState

# T5's residual stream overflows float16. Only RMS norms read it, so it is scaled down by this
# factor. A power of two leaves float32 results unchanged bit for bit.
RESIDUAL_SCALE = 2**-6
# Keeps rounding error from putting a distance on a bucket boundary into the bucket below.
BUCKET_ROUNDING_TOLERANCE = 1e-9


class ScaledLinear(nn.Linear):
    """A linear layer without bias, whose weight is multiplied by a constant `scale`.

    Scaling the weight, and not the output, lets the runtime fold the constant into it.
    """

    def __init__(self, in_features: int, out_features: int, scale: float = 1) -> None:
        super().__init__(in_features, out_features, bias=False)
        self.scale = scale

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight * self.scale)


class T5Attention(nn.Module):
    """The RMS norm and the projections of one attention sublayer."""

    def __init__(self, d_model: int, head_count: int, head_size: int, epsilon: float) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(d_model, epsilon)
        # SequenceState divides the scores by sqrt(head_size) and T5 does not, so this cancels it.
        self.query = ScaledLinear(d_model, head_count * head_size, scale=head_size**0.5)
        self.key_value = ScaledLinear(d_model, 2 * head_count * head_size)
        self.output = ScaledLinear(head_count * head_size, d_model, scale=RESIDUAL_SCALE)


class T5FeedForward(nn.Module):
    """A pre-norm feed-forward sublayer, without its residual connection: [..., D] -> [..., D].

    `expand`, `gated` and `contract` are wi_0, wi_1 and wo in Hugging Face Transformers.
    """

    def __init__(
        self, d_model: int, ffn_size: int, activation: str, is_gated: bool, epsilon: float
    ) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(d_model, epsilon)
        self.activation = ACTIVATIONS[activation]
        self.expand = ScaledLinear(d_model, ffn_size)
        self.gated = ScaledLinear(d_model, ffn_size) if is_gated else None
        self.contract = ScaledLinear(ffn_size, d_model, scale=RESIDUAL_SCALE)

    def forward(self, x: Tensor) -> Tensor:
        normalized = self.norm(x)
        activations = self.activation(self.expand(normalized))
        if self.gated is not None:
            activations = activations * self.gated(normalized)
        output: Tensor = self.contract(activations)
        return output


class T5Layer(nn.Module):
    """The sublayers of one block. `cross_attention` is None in the encoder."""

    def __init__(
        self,
        self_attention: T5Attention,
        cross_attention: T5Attention | None,
        feed_forward: T5FeedForward,
    ) -> None:
        super().__init__()
        self.self_attention = self_attention
        self.cross_attention = cross_attention
        self.feed_forward = feed_forward


class RelativePositionBias(nn.Embedding):
    """A learned attention bias for each head and each bucket of query-to-key offsets (section 2.1).

    Half of the buckets hold one distance each. The others grow logarithmically to `max_distance`.
    """

    def __init__(
        self, bucket_count: int, head_count: int, max_distance: int, is_bidirectional: bool
    ) -> None:
        super().__init__(bucket_count, head_count)
        buckets_per_direction = bucket_count // 2 if is_bidirectional else bucket_count
        exact_bucket_count = buckets_per_direction // 2
        log_bucket_count = buckets_per_direction - exact_bucket_count

        def compute_bucket(offset: int) -> int:
            distance = abs(offset) if is_bidirectional else max(0, -offset)
            bucket = distance
            if distance >= exact_bucket_count:
                log_range = math.log(max_distance / exact_bucket_count)
                fraction = math.log(distance / exact_bucket_count) / log_range
                log_bucket = int(fraction * log_bucket_count + BUCKET_ROUNDING_TOLERANCE)
                bucket = min(exact_bucket_count + log_bucket, buckets_per_direction - 1)
            if is_bidirectional and offset > 0:
                bucket += buckets_per_direction
            return bucket

        offsets = range(-max_distance, max_distance + 1)
        self.bucket_indices = [compute_bucket(offset) for offset in offsets]

    def compute_bias_table(self) -> Tensor:
        """Return the `position_bias` [2 * max_distance + 1, heads] that `SequenceState` takes."""
        return self.weight[torch.tensor(self.bucket_indices, device=self.weight.device)]


class T5(Architecture):
    """A pre-norm Transformer with RMS norm, relative position biases and no bias in linear layers.

    From Raffel et al. (2020), "Exploring the Limits of Transfer Learning with a Unified
    Text-to-Text Transformer". Flan-T5's gated feed-forward layer is from Shazeer (2020), "GLU
    Variants Improve Transformer". The defaults are those of T5-small.

    Shapes:
        encode: source [B, S] -> [B, S, D] -> keys and values [B, S, 2 * heads * head_width]
        decode: tokens [B, T] -> [B, T, D]

    Args:
        vocabulary: The vocabulary size, V.
        width: d_model, D.
        heads: The number of attention heads.
        head_width: The size of each head, d_kv.
        inner_width: The feed-forward size, d_ff.
        encoder_layers: The number of encoder layers.
        decoder_layers: The number of decoder layers.
        buckets: The number of relative position buckets.
        reach: The maximum relative distance. Larger distances share its bucket.
        epsilon: The epsilon of the RMS norms.
        activation: The feed-forward activation, a key of ACTIVATIONS.
        is_gated: Whether the feed-forward layers are gated linear units.
        is_tied: Whether the output layer is tied to the embedding.
        scales_output: Whether to divide the logits by sqrt(D).
        dropout: The dropout probability.
    """

    def __init__(
        self,
        vocabulary: int = 32128,
        width: int = 512,
        heads: int = 8,
        head_width: int = 64,
        inner_width: int = 2048,
        encoder_layers: int = 6,
        decoder_layers: int = 6,
        buckets: int = 32,
        reach: int = 128,
        epsilon: float = 1e-6,
        activation: str = "relu",
        is_gated: bool = False,
        is_tied: bool = True,
        scales_output: bool = True,
        dropout: float = 0.0,
    ) -> None:
        super().__init__(vocabulary, width, dropout)
        self.head_count = heads
        epsilon *= RESIDUAL_SCALE**2  # It is added to the mean square of the scaled stream.
        build_attention = partial(T5Attention, width, heads, head_width, epsilon)
        build_feed_forward = partial(
            T5FeedForward, width, inner_width, activation, is_gated=is_gated, epsilon=epsilon
        )
        self.encoder = nn.ModuleList(
            T5Layer(build_attention(), None, build_feed_forward()) for _ in range(encoder_layers)
        )
        self.decoder = nn.ModuleList(
            T5Layer(build_attention(), build_attention(), build_feed_forward())
            for _ in range(decoder_layers)
        )
        self.encoder_positions = RelativePositionBias(buckets, heads, reach, is_bidirectional=True)
        self.decoder_positions = RelativePositionBias(buckets, heads, reach, is_bidirectional=False)
        self.encoder_norm = nn.RMSNorm(width, epsilon)
        self.decoder_norm = nn.RMSNorm(width, epsilon)
        self.output = None if is_tied else nn.Linear(width, vocabulary, bias=False)
        self.output_scale = width**-0.5 if scales_output else 1.0

    def encode(self, source: Tensor, sequence_state: SequenceState) -> None:
        x = self.embed_tokens(source)
        position_bias = self.encoder_positions.compute_bias_table()
        for layer in self.encoder:
            assert isinstance(layer, T5Layer)
            attention = layer.self_attention
            normalized = attention.norm(x)
            query = attention.query(normalized)
            context = sequence_state.attend_within_source(
                query, attention.key_value(normalized), self.head_count, position_bias
            )
            x = x + self.drop(attention.output(context))
            x = x + self.drop(layer.feed_forward(x))
        x = self.drop(self.encoder_norm(x))
        for layer in self.decoder:
            cross_attention = layer.cross_attention
            assert isinstance(cross_attention, T5Attention)
            sequence_state.store_source_key_values(cross_attention, cross_attention.key_value(x))

    def decode(self, tokens: Tensor, positions: Tensor, sequence_state: SequenceState) -> Tensor:
        y = self.embed_tokens(tokens)
        position_bias = self.decoder_positions.compute_bias_table()
        for layer in self.decoder:
            assert isinstance(layer, T5Layer)
            attention = layer.self_attention
            normalized = attention.norm(y)
            query = attention.query(normalized)
            context = sequence_state.attend_to_prefix(
                attention, query, attention.key_value(normalized), self.head_count, position_bias
            )
            y = y + self.drop(attention.output(context))

            assert layer.cross_attention
            attention = layer.cross_attention
            query = attention.query(attention.norm(y))
            context = sequence_state.attend_to_source(attention, query, self.head_count)
            y = y + self.drop(attention.output(context))
            y = y + self.drop(layer.feed_forward(y))
        hidden_states: Tensor = self.drop(self.decoder_norm(y))
        return hidden_states

    def embed_tokens(self, tokens: Tensor) -> Tensor:
        """Return the embeddings [..., D] of `tokens`, scaled by RESIDUAL_SCALE, after dropout."""
        embeddings: Tensor = self.drop(self.embedding(tokens) * RESIDUAL_SCALE)
        return embeddings

    def get_output_layer(self) -> tuple[Tensor, None]:
        return (self.output or self.embedding).weight * self.output_scale, None
