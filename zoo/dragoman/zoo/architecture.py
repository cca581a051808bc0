"""The base class of the encoder-decoder architectures.

Docstrings in this package give tensor shapes in these symbols:

    B  batch size       S  source length, padded    D  d_model, the embedding size
    V  vocabulary size  T  target length, padded    H  hidden size of a recurrent layer
    A  hidden size of additive attention

Constructor arguments of architectures, and module attributes that hold parameters or submodules,
are the stored format. Bundles and checkpoints use them as the names of hyperparameters, weights
and cache tensors, so they cannot be renamed. Each class explains those that are not standard.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dragoman.zoo.layers.dropout import Dropout
from dragoman.zoo.sequence_state import SequenceState


class Architecture(nn.Module, ABC):
    """An encoder-decoder model that does all attention and recurrence through a `SequenceState`.

    One definition therefore serves both training and export. In training, `decode` gets whole
    target sentences [B, T]. In export it gets one token for each hypothesis, and
    `export.incremental_state.IncrementalState` keeps the rest in the state cache (KV cache).

    The source embedding, the target embedding and the output layer are tied. The older papers have
    three separate matrices.

    Args:
        vocabulary: The vocabulary size, V.
        width: d_model, D.
        dropout: The dropout probability.
    """

    # Whether `compute_log_probabilities` is the log-softmax of `compute_logits`. If so, training
    # can fuse the output layer with the loss, and serving can use a vocabulary shortlist.
    has_softmax_output = True

    def __init__(self, vocabulary: int, width: int, dropout: float) -> None:
        super().__init__()
        self.width = width
        self.drop = Dropout(dropout)
        self.embedding = nn.Embedding(vocabulary, width)
        nn.init.normal_(self.embedding.weight, std=width**-0.5)

    @abstractmethod
    def encode(self, source: Tensor, sequence_state: SequenceState) -> None:
        """Encode the token ids `source` [B, S], and store the result in `sequence_state`."""

    @abstractmethod
    def decode(self, tokens: Tensor, positions: Tensor, sequence_state: SequenceState) -> Tensor:
        """Run the decoder, and advance `sequence_state` past `tokens`.

        Args:
            tokens: Target token ids: [B, T] in training, and [rows] in export.
            positions: Their indices in the target, broadcastable to the shape of `tokens`.
            sequence_state: The state after `encode` and any earlier calls of `decode`.

        Returns:
            The hidden states [..., D], each of which predicts the next token.
        """

    def embed_tokens(self, tokens: Tensor) -> Tensor:
        """Return the embeddings [..., D] of `tokens`, scaled by sqrt(D)."""
        embeddings: Tensor = self.embedding(tokens) * self.width**0.5
        return embeddings

    def get_output_layer(self) -> tuple[Tensor, Tensor | None]:
        """Return the output layer's weight [V, D], and its bias [V] if it has one."""
        return self.embedding.weight, None

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Project `hidden_states` [..., D] to logits [..., V]."""
        return F.linear(hidden_states, *self.get_output_layer())

    def compute_log_probabilities(
        self, hidden_states: Tensor, sequence_state: SequenceState
    ) -> Tensor:
        """Return log-probabilities [..., V] for the `hidden_states` of the latest `decode`."""
        return self.compute_logits(hidden_states).log_softmax(-1)

    def compute_auxiliary_loss(self, sequence_state: SequenceState) -> Tensor | None:
        """Return any additional loss [B, T] for the positions of the latest `decode`."""
        return None

    def run_teacher_forcing(
        self, source: Tensor, source_lengths: Tensor, prefix: Tensor
    ) -> tuple[Tensor, SequenceState]:
        """Encode a batch, and decode all of its target positions at once.

        Args:
            source: Right-padded source token ids [B, S].
            source_lengths: Their lengths [B], including the EOS token.
            prefix: Right-padded decoder inputs [B, T], which start with the BOS token.

        Returns:
            The hidden states [B, T, D], and the final state.
        """
        sequence_state = SequenceState(source_lengths)
        self.encode(source, sequence_state)
        positions = torch.arange(prefix.shape[1], device=prefix.device)
        return self.decode(prefix, positions, sequence_state), sequence_state

    def forward(self, source: Tensor, source_lengths: Tensor, prefix: Tensor) -> Tensor:
        """Return log-probabilities [B, T, V]. The arguments are as in `run_teacher_forcing`."""
        hidden_states, sequence_state = self.run_teacher_forcing(source, source_lengths, prefix)
        return self.compute_log_probabilities(hidden_states, sequence_state)
