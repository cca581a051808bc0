"""Every size and default that differs between the CPU and CUDA."""

import math
from dataclasses import dataclass
from typing import Literal

Device = Literal["cpu", "cuda"]
Precision = Literal["int8", "float16", "float32"]


@dataclass(frozen=True)
class DeviceProfile:
    """The constants of one type of device.

    Attributes:
        precisions: The supported precisions. The first is the default.
        default_worker_count: The default of the `workers` setting. None means one per core.
        default_batch_rows: The default of the `batch_rows` setting.
        max_interactive_rows: Hypotheses of short requests that may run beside bulk work, on a
            worker of their own. 0 suits a device on which a wide step is as fast as a narrow one.
        max_step_rows: A wider decoder step runs in slices, which bounds its scratch memory.
        max_encoder_tokens: Source tokens in one encoder run, unless a single source has more.
        max_encoder_padding_tokens: Padding tokens in one encoder run.
        max_retained_cache_bytes: An empty batch's state cache is freed if it exceeds this size.
        max_idle_models_cache_bytes: The maximum total size of the state caches of a worker's other
            empty batches.
        has_exact_shortlist: Whether every model can return its top tokens instead of all logits.
        initial_slot_count: The size at which a shortlist model's state cache starts.
        max_initial_cache_bytes: Reduces `initial_slot_count` for a model with large slots.
    """

    precisions: tuple[Precision, ...]
    default_worker_count: int | None
    default_batch_rows: int
    max_interactive_rows: int
    max_step_rows: int
    max_encoder_tokens: int
    max_encoder_padding_tokens: int
    max_retained_cache_bytes: int
    max_idle_models_cache_bytes: float
    has_exact_shortlist: bool
    initial_slot_count: int
    max_initial_cache_bytes: int


DEVICE_PROFILES: dict[Device, DeviceProfile] = {
    "cpu": DeviceProfile(
        precisions=("int8", "float32"),
        default_worker_count=None,
        default_batch_rows=128,
        max_interactive_rows=24,
        max_step_rows=128,
        max_encoder_tokens=384,
        max_encoder_padding_tokens=32,
        max_retained_cache_bytes=64 << 20,
        max_idle_models_cache_bytes=8 << 20,
        has_exact_shortlist=False,
        initial_slot_count=0,
        max_initial_cache_bytes=0,
    ),
    # Growing or freeing a state cache discards its CUDA graphs, so caches start large and stay.
    "cuda": DeviceProfile(
        precisions=("float16", "float32"),
        default_worker_count=2,
        default_batch_rows=1024,
        max_interactive_rows=0,
        max_step_rows=1024,
        max_encoder_tokens=16_384,
        max_encoder_padding_tokens=4096,
        max_retained_cache_bytes=8 << 30,
        max_idle_models_cache_bytes=math.inf,
        has_exact_shortlist=True,
        initial_slot_count=40_000,
        max_initial_cache_bytes=1 << 30,
    ),
}
