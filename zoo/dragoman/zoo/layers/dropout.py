"""Dropout (Srivastava et al., 2014), with a faster mask on the CPU."""

import math

import torch
from torch import Tensor, nn

INT16_VALUE_COUNT = 1 << 16
INT16S_PER_INT64 = 4
MIN_INT64 = -(2**63)


class Dropout(nn.Dropout):
    """Dropout that, on the CPU, splits each random int64 into four int16 samples.

    PyTorch's CPU dropout draws a random number for each element, which takes longer than the
    preceding layer.
    """

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p and input.is_cpu):
            return super().forward(input)
        word_count = math.ceil(input.numel() / INT16S_PER_INT64)
        random_words = torch.empty(word_count, dtype=torch.int64).random_(MIN_INT64, None)
        samples = random_words.view(torch.int16)[: input.numel()].view(input.shape)
        is_kept = samples >= int((self.p - 0.5) * INT16_VALUE_COUNT)
        return input * is_kept.to(input.dtype).mul_(1 / (1 - self.p))
