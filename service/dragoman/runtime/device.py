"""Device and precision selection."""

import logging
from dataclasses import dataclass
from typing import Literal

from dragoman.bundle.loader import Bundle
from dragoman.bundle.manifest import SHORTLIST_PROJECTION_FILENAME
from dragoman.errors import InvalidArgument, Unavailable
from dragoman.runtime.cuda.availability import find_cuda_unavailable_reason
from dragoman.runtime.device_profile import DEVICE_PROFILES, Device, DeviceProfile, Precision

# The widest beam that a shortlist has enough tokens for, on any device.
MAX_SHORTLIST_BEAM_SIZE = 16
CUDA_DEFECT_WARNING = (
    "on CUDA, Transformer models are known to return wrong translations and to crash the process; "
    "use the CPU for them"
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DeviceConfig:
    """The device and precision that a model runs with."""

    device: Device
    precision: Precision

    @property
    def profile(self) -> DeviceProfile:
        return DEVICE_PROFILES[self.device]

    @property
    def cache_dtype(self) -> str:
        """The state cache's dtype. With int8, float16 costs no quality and halves memory reads."""
        return "float32" if self.precision == "float32" else "float16"

    def uses_approximate_shortlist(self, bundle: Bundle) -> bool:
        """Return whether shortlists come from the bundle's low-rank output layer."""
        return self.precision == "int8" and SHORTLIST_PROJECTION_FILENAME in bundle.manifest.sha256

    def __str__(self) -> str:
        return f"{self.precision} on {self.device}"


def select_device(
    device: Device | Literal["auto"], precision: Precision | Literal["auto"]
) -> DeviceConfig:
    """Resolve the `device` and `precision` settings.

    The device "auto" is the CPU, because of CUDA_DEFECT_WARNING, unless only CUDA supports
    `precision`. The precision "auto" is the device's default.

    Raises:
        InvalidArgument: If `device` does not support `precision`.
        Unavailable: If the settings require CUDA and it is not usable.
    """
    supporting_devices = [
        name
        for name, profile in DEVICE_PROFILES.items()
        if precision == "auto" or precision in profile.precisions
    ]
    if device == "auto":
        device = "cpu" if "cpu" in supporting_devices else "cuda"
    if device not in supporting_devices:
        supported_precisions = " or ".join(DEVICE_PROFILES[device].precisions)
        raise InvalidArgument(f"{device} runs {supported_precisions}, not {precision}", "precision")
    if device == "cuda":
        _require_cuda()
        log.warning(CUDA_DEFECT_WARNING)

    if precision == "auto":
        precision = DEVICE_PROFILES[device].precisions[0]
    return DeviceConfig(device, precision)


def _require_cuda() -> None:
    if unavailable_reason := find_cuda_unavailable_reason():
        raise Unavailable(
            f"cannot use CUDA: {unavailable_reason}. It requires an NVIDIA GPU, its driver, and "
            'the libraries of the `cuda` extra (in a clone: pip install ".[cuda]")'
        )
