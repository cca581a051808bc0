"""Device selection, and data-parallel training in the process group that torchrun starts."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

import torch
from numpy.typing import NDArray
from torch import Tensor, distributed

from dragoman.errors import Unavailable


@dataclass(frozen=True)
class DistributedContext:
    """This process's device and rank. Without torchrun, `world_size` is 1."""

    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def is_leader(self) -> bool:
        """Whether this is the one rank that validates and writes files."""
        return self.rank == 0

    @property
    def has_bfloat16(self) -> bool:
        """Whether the device has native bfloat16. Emulation is slower than float32."""
        if self.device.type == "cuda":
            return bool(torch.cuda.is_bf16_supported(including_emulation=False))
        return bool(torch.cpu.get_capabilities().get("avx512_bf16"))

    def broadcast_from_leader[T](self, compute_value: Callable[[], T]) -> T:
        """Call `compute_value` on the leader only, and return its result on every rank."""
        values = [compute_value() if self.is_leader else None]
        if self.world_size > 1:
            distributed.broadcast_object_list(values)
        return cast(T, values[0])

    def all_reduce_sum(self, value: Tensor) -> float:
        """Return the sum of the scalar `value` over ranks. This synchronizes with the device."""
        if self.world_size > 1:
            distributed.all_reduce(value)
        return value.item()

    def copy_to_device(self, array: NDArray[Any]) -> Tensor:
        """Return `array` as a tensor on the device. A copy to a GPU is asynchronous."""
        tensor = torch.from_numpy(array)
        if self.device.type == "cuda":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor

    def __str__(self) -> str:
        if self.device.type == "cuda":
            return f"{self.world_size} x {torch.cuda.get_device_name(self.device)}"
        return f"{self.world_size * torch.get_num_threads()} x CPU thread"


@contextmanager
def init_distributed_context(device_name: str) -> Iterator[DistributedContext]:
    """Select a device, and join the process group if torchrun started this process.

    Args:
        device_name: "auto", "cpu" or "cuda".

    Raises:
        Unavailable: If there is no GPU for this process's LOCAL_RANK.
    """
    device = torch.device("cpu")
    if device_name == "cuda" or (device_name == "auto" and torch.cuda.is_available()):
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        gpu_count = torch.cuda.device_count()
        if device.index >= gpu_count:
            raise Unavailable(f"there is no {device}: PyTorch finds {gpu_count} GPUs")
        torch.cuda.set_device(device)
        # cuDNN builds an attention plan for each input shape, and batches have hundreds of shapes.
        torch.backends.cuda.enable_cudnn_sdp(False)
    if not distributed.is_available() or not distributed.is_torchelastic_launched():
        yield DistributedContext(device)
        return
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield DistributedContext(device, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
