"""The recurrent continuous translation model: a convolutional encoder and a plain RNN decoder."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dragoman.zoo.architecture import Architecture
from dragoman.zoo.layers.recurrent import reverse_sequences
from dragoman.zoo.sequence_state import SequenceState


class ConvolutionalSentenceModel(nn.Module):
    """The sentence encoder of Kalchbrenner and Blunsom (2013), section 3.1.

    Depthwise convolutions with kernel sizes 2, 3, 4, ... shorten the sentence until the next kernel
    is longer than what remains. A top matrix of the remaining length reduces that to one vector.

    Attributes:
        kernels: All kernels, concatenated along the last axis: [D, 1, 1, sum(kernel_sizes)].
        tops: The top matrices, indexed by remaining length - 1 and by position:
            [max_kernel_size, max_kernel_size, D].
    """

    def __init__(self, d_model: int, max_kernel_size: int) -> None:
        super().__init__()
        self.kernel_sizes = list(range(2, max_kernel_size + 1))
        # Each kernel is initialized near a sum, scaled to preserve the magnitude of its input.
        scales = torch.cat([torch.full([size], size**-0.5) for size in self.kernel_sizes])
        self.kernels = nn.Parameter(scales * (0.5 + 0.7 * torch.randn(d_model, 1, 1, len(scales))))
        top_lengths = torch.arange(1, max_kernel_size + 1)[:, None, None]
        top_shape = (max_kernel_size, max_kernel_size, d_model)
        self.tops = nn.Parameter(torch.ones(top_shape) * top_lengths**-0.5)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        """Reduce the embeddings `x` [B, S, D], with `lengths` [B], to sentence vectors [B, D]."""
        positions = torch.arange(x.shape[1], device=x.device)
        x = x.transpose(1, 2)[:, :, None]  # [B, D, 1, S]: images of height 1.
        remaining_lengths = lengths
        kernels = self.kernels.split(self.kernel_sizes, -1)
        for size, kernel in zip(self.kernel_sizes, kernels, strict=True):
            if not torch.compiler.is_exporting() and size * (size - 1) // 2 >= len(positions):
                break  # No sentence in the batch is long enough for this kernel.
            convolved = F.conv2d(F.pad(x, (0, size - 1)), kernel, groups=len(kernel))
            kernel_fits = remaining_lengths >= size
            x = torch.where(kernel_fits[:, None, None, None], torch.tanh(convolved), x)
            remaining_lengths = torch.where(
                kernel_fits, remaining_lengths - size + 1, remaining_lengths
            )

        # If more positions remain than the largest top matrix has, that matrix is tiled.
        max_top_length = len(self.tops)
        top_offsets = (remaining_lengths[:, None].clamp(max=max_top_length) - 1) * max_top_length
        top_weights = F.embedding(top_offsets + positions % max_top_length, self.tops.flatten(0, 1))
        is_remaining = (positions < remaining_lengths[:, None])[..., None]
        terms = torch.where(is_remaining, top_weights * x[:, :, 0].mT, 0)
        # Unlike sum, cumsum adds sequentially, so padding does not change the rounding.
        return terms.cumsum(1)[:, -1]


class RecurrentContinuousTranslationModel(Architecture):
    """An RNN language model that adds the source's sentence vector to its input at every step.

    This is RCTM I, from section 3.2 of Kalchbrenner and Blunsom (2013), "Recurrent Continuous
    Translation Models". The comments give the paper's symbols.

    It differs from the paper in using a full softmax instead of word classes. Also, the sentence
    vector is scaled by sqrt(D) and has no final nonlinearity, so that it affects the decoder from
    the start of training.

    Shapes:
        encode: source [B, S] -> sentence vector [B, D] -> [B, H]
        decode: tokens [B, T] -> RNN states [B, T, H] -> [B, T, D]

    Args:
        vocabulary: The vocabulary size, V.
        width: d_model, D.
        cells: The hidden size, H.
        widest_kernel: The maximum kernel size, about sqrt(2 * the maximum source length).
        reverse_source: Whether to encode the source in reverse order.
        dropout: The dropout probability.
    """

    def __init__(
        self,
        vocabulary: int = 8192,
        width: int = 256,
        cells: int = 256,
        widest_kernel: int = 16,
        reverse_source: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__(vocabulary, width, dropout)
        self.reverse_source = reverse_source
        self.sentence_model = ConvolutionalSentenceModel(width, widest_kernel)
        self.sentence = nn.Linear(width, cells)  # S
        self.input = nn.Linear(width, cells, bias=False)  # I, together with the embedding
        self.recurrence = nn.Linear(cells, cells, bias=False)  # R
        self.output = nn.Linear(cells, width)  # O, together with the embedding

    def encode(self, source: Tensor, sequence_state: SequenceState) -> None:
        lengths = sequence_state.source_lengths
        x = self.drop(self.embedding(source))  # Scaled embeddings would saturate tanh.
        if self.reverse_source:
            x = reverse_sequences(x, lengths - 1)  # EOS stays last.
        sentence_vector = self.sentence(self.sentence_model(x, lengths) * self.width**0.5)
        sequence_state.store_source_vector(self.sentence, sentence_vector)
        sequence_state.init_recurrent_state(self.recurrence, torch.zeros_like(sentence_vector))

    def decode(self, tokens: Tensor, positions: Tensor, sequence_state: SequenceState) -> Tensor:
        def run_step(state: Tensor, step_input: Tensor) -> tuple[Tensor, Tensor]:
            state = torch.tanh(self.recurrence(state) + step_input)
            return state, state

        y = self.drop(self.embed_tokens(tokens))
        step_inputs = self.input(y) + sequence_state.get_source_vector(self.sentence)
        states = sequence_state.run_recurrence(self.recurrence, run_step, step_inputs)
        hidden_states: Tensor = self.output(self.drop(states))
        return hidden_states
