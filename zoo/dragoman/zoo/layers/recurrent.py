"""Layers and helpers that the recurrent architectures share."""

import torch
from torch import Tensor, nn


def build_lstm(
    input_size: int, hidden_size: int, layer_count: int = 1, dropout: float = 0.0
) -> nn.LSTM:
    """Build a batch-first LSTM whose forget gates have a bias of 1.

    That bias lets gradients flow across many positions from the start of training. `dropout`
    applies between layers.
    """
    lstm = nn.LSTM(
        input_size,
        hidden_size,
        num_layers=layer_count,
        batch_first=True,
        dropout=dropout if layer_count > 1 else 0.0,
    )
    forget_gate = slice(hidden_size, 2 * hidden_size)
    for name, parameter in lstm.named_parameters():
        if name.startswith("bias_ih"):
            nn.init.ones_(parameter[forget_gate])
    return lstm


def reverse_sequences(x: Tensor, lengths: Tensor) -> Tensor:
    """Reverse the first `lengths[b]` positions of each row b of `x` [B, S, D]. The rest stay."""
    positions = torch.arange(x.shape[1], device=x.device)
    row_lengths = lengths[:, None]
    gather_indices = torch.where(positions < row_lengths, row_lengths - 1 - positions, positions)
    return x[torch.arange(x.shape[0], device=x.device)[:, None], gather_indices]


class ChoGRUCell(nn.Module):
    """The GRU of Cho et al. (2014), section 2.3.

    It applies the reset gate before the recurrent matmul. `nn.GRUCell` applies it afterwards.

    Attributes:
        input: Projects an input to [..., 3H]: its terms of the update gate, the reset gate and the
            candidate state. The caller applies it to all positions at once.
        gates: The recurrent weights of the two gates.
        proposal: The recurrent weights of the candidate state.
    """

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.input = nn.Linear(input_size, 3 * hidden_size)
        self.gates = nn.Linear(hidden_size, 2 * hidden_size, bias=False)
        self.proposal = nn.Linear(hidden_size, hidden_size, bias=False)
        for matrix in (*self.gates.weight.chunk(2), self.proposal.weight):
            nn.init.orthogonal_(matrix)

    def forward(self, state: Tensor, projected_input: Tensor) -> Tensor:
        """Return the next state [B, H]. `projected_input` [B, 3H] is an output of `self.input`."""
        update_gate, reset_gate, candidate_input = self.compute_gates(state, projected_input)
        candidate_preactivation = candidate_input + self.proposal(reset_gate * state)
        return self.update_state(state, update_gate, candidate_preactivation)

    def compute_gates(
        self, state: Tensor, projected_input: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the update gate, the reset gate and the candidate's input term, each [B, H]."""
        split_sizes = [2 * self.hidden_size, self.hidden_size]
        gate_input, candidate_input = projected_input.split(split_sizes, -1)
        update_gate, reset_gate = torch.sigmoid(gate_input + self.gates(state)).chunk(2, -1)
        return update_gate, reset_gate, candidate_input

    @staticmethod
    def update_state(state: Tensor, update_gate: Tensor, candidate_preactivation: Tensor) -> Tensor:
        """Interpolate between the candidate state and `state`. A gate of 1 keeps `state`."""
        candidate = torch.tanh(candidate_preactivation)
        return candidate + update_gate * (state - candidate)


def maxout(x: Tensor) -> Tensor:
    """Apply maxout (Goodfellow et al., 2013) to the two halves of `x`: [..., 2N] -> [..., N]."""
    return torch.maximum(*x.chunk(2, -1))
