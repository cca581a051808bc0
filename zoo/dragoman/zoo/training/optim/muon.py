"""The Muon optimizer (Jordan et al., 2024), scaled as in Liu et al. (2025), "Muon is Scalable"."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

NEWTON_SCHULZ_STEPS = 5
# Each Newton-Schulz step maps a singular value s to A * s + B * s**3 + C * s**5.
QUINTIC_A = 3.4445
QUINTIC_B = -4.7750
QUINTIC_C = 2.0315
MIN_MATRIX_NORM = 1e-7
# The typical root mean square of an AdamW update, to which Muon's updates are scaled.
ADAMW_UPDATE_RMS = 0.2


class Muon(torch.optim.Optimizer):
    """SGD with Nesterov momentum, whose update of each matrix is orthogonalized.

    This is `torch.optim.Muon` with `match_rms_adamw`, batched over all matrices of the same shape.
    PyTorch's launches over twenty kernels for each matrix, which takes longer on a GPU than the
    arithmetic does.
    """

    def __init__(
        self,
        matrices: Iterable[Tensor],
        lr: float,
        momentum: float,
        weight_decay: float,
        uses_mixed_precision: bool,
    ) -> None:
        self._dtype = torch.bfloat16 if uses_mixed_precision else torch.float32
        matrices_by_shape = defaultdict(list)
        for matrix in matrices:
            matrices_by_shape[matrix.shape].append(matrix)
        groups = [{"params": group} for group in matrices_by_shape.values()]
        super().__init__(groups, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            matrices = group["params"]
            learning_rate = group["lr"]
            momentum = group["momentum"]
            gradients = torch.stack([matrix.grad for matrix in matrices])
            state = self.state[matrices[0]]  # The first matrix holds the whole group's state.
            if not state:
                state["velocity"] = torch.zeros_like(gradients)
            velocity = state["velocity"].lerp_(gradients, 1 - momentum)
            nesterov_updates = gradients.lerp_(velocity, momentum)
            updates = orthogonalize_matrices(nesterov_updates, self._dtype)
            scale = ADAMW_UPDATE_RMS * max(matrices[0].shape) ** 0.5
            torch._foreach_mul_(matrices, 1 - learning_rate * group["weight_decay"])
            torch._foreach_add_(matrices, updates.unbind(), alpha=-learning_rate * scale)


def orthogonalize_matrices(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Move the singular values of `matrices` [N, rows, columns] close to 1, computing in dtype."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x: Tensor = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=MIN_MATRIX_NORM)
    x = (x.mT if is_tall else x).to(dtype)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=QUINTIC_B, alpha=QUINTIC_C)
        x = torch.baddbmm(x, polynomial, x, beta=QUINTIC_A)
    # A foreach operation is a single kernel only if its operands have the same dtype and strides.
    return (x.mT if is_tall else x).contiguous().to(matrices.dtype)
