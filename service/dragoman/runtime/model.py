"""A loaded model: a bundle with the executors of its encoder and its decoder step."""

import ctypes
import platform
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from dragoman.bundle.loader import Bundle
from dragoman.bundle.manifest import (
    ATTENTION_OUTPUT,
    ENCODE_GRAPH_FILENAME,
    STEP_GRAPH_FILENAME,
    Manifest,
)
from dragoman.errors import DamagedBundle, DragomanError
from dragoman.runtime.cpu.executor import CpuExecutor
from dragoman.runtime.cuda.io_binding import IoBindingExecutor
from dragoman.runtime.cuda.step_executor import CudaStepExecutor
from dragoman.runtime.device import DeviceConfig
from dragoman.runtime.device_profile import Device
from dragoman.runtime.ensemble import EnsembleExecutor
from dragoman.runtime.execution_plan import ExecutionPlan
from dragoman.runtime.executor import Executor
from dragoman.runtime.plan_cache import load_or_compile_plan


@dataclass(frozen=True, eq=False)
class LoadedModel:
    """A model that is ready to run. All workers share it: per-batch state is in a `StateCache`.

    Attributes:
        has_shortlist_variant: Whether `shortlist_variant` exists.
        returns_shortlist: Whether a decoder step returns only the most probable tokens, instead of
            log-probabilities for the whole vocabulary.
    """

    bundle: Bundle
    device_config: DeviceConfig
    encoder: Executor
    decoder: Executor
    has_shortlist_variant: bool = False
    returns_shortlist: bool = False

    @classmethod
    def load(cls, bundle: Bundle, device_config: DeviceConfig, save_plans: bool = True) -> Self:
        """Load `bundle`, and compile those of its graphs that are not in the plan cache.

        Args:
            bundle: A single model. For an ensemble, see `from_ensemble`.
            device_config: The device and precision to compile for.
            save_plans: Whether to add newly compiled plans to the plan cache.

        Raises:
            DamagedBundle: If a graph is invalid, or contradicts the manifest.
        """
        encoder = _load_executor(bundle, ENCODE_GRAPH_FILENAME, device_config, save_plans)
        decoder = _load_executor(bundle, STEP_GRAPH_FILENAME, device_config, save_plans)
        _trim_heap()
        has_shortlist = (
            device_config.profile.has_exact_shortlist
            or device_config.uses_approximate_shortlist(bundle)
        )
        return cls(bundle, device_config, encoder, decoder, has_shortlist_variant=has_shortlist)

    @classmethod
    def load_uncompiled(cls, bundle: Bundle) -> Self:
        """Load the unmodified graphs into plain ONNX Runtime sessions, as a slow reference."""
        encoder = IoBindingExecutor(bundle.directory / ENCODE_GRAPH_FILENAME, "cpu", "float32")
        decoder = IoBindingExecutor(bundle.directory / STEP_GRAPH_FILENAME, "cpu", "float32")
        return cls(bundle, DeviceConfig("cpu", "float32"), encoder, decoder)

    @classmethod
    def from_ensemble(cls, ensemble: Bundle, members: Sequence[LoadedModel]) -> Self:
        """Combine the loaded `members`, which are in the order of `ensemble.members`."""
        encoder = EnsembleExecutor(ensemble, [member.encoder for member in members])
        decoder = EnsembleExecutor(ensemble, [member.decoder for member in members])
        return cls(ensemble, members[0].device_config, encoder, decoder)

    @cached_property
    def shortlist_variant(self) -> LoadedModel | None:
        """This model with `returns_shortlist` set, or None if it has no shortlist.

        The engine treats it as a separate model, so no batch mixes the two types of output.
        """
        if not self.has_shortlist_variant:
            return None
        return replace(self, has_shortlist_variant=False, returns_shortlist=True)

    @property
    def has_approximate_scores(self) -> bool:
        return self.returns_shortlist and self.device_config.uses_approximate_shortlist(self.bundle)

    @property
    def manifest(self) -> Manifest:
        return self.bundle.manifest

    @property
    def is_recurrent(self) -> bool:
        """Whether a row reads its parent's state. If not, it can share a step with its parent."""
        return "parents" in self.decoder.input_names

    def compute_state_bytes(self, source_slot_count: int, prefix_slot_count: int) -> int:
        """Return the size of a state cache with these numbers of slots."""
        source_slot_bytes, prefix_slot_bytes = self._slot_bytes
        return source_slot_count * source_slot_bytes + prefix_slot_count * prefix_slot_bytes

    @cached_property
    def _slot_bytes(self) -> tuple[int, int]:
        item_size = np.dtype(self.device_config.cache_dtype).itemsize
        source_slot_bytes = self.manifest.compute_slot_bytes("source", item_size)
        prefix_slot_bytes = self.manifest.compute_slot_bytes("prefix", item_size)
        return source_slot_bytes, prefix_slot_bytes


def create_executor(plan: ExecutionPlan, device_config: DeviceConfig, device: Device) -> Executor:
    """Create the executor of a `plan` that was compiled for `device_config`.

    `device` is where it runs. That differs from `device_config.device` only in tests, which run
    CUDA plans on the CPU.
    """
    cache_dtype = device_config.cache_dtype
    if device_config.device == "cpu":
        return CpuExecutor(plan, cache_dtype)
    # On CUDA, each of `plan.stages` is an alternative variant of the whole graph; a step runs
    # only one.
    if len(plan.stages) == 1:
        return IoBindingExecutor(plan.stages[0].graph, device, cache_dtype)
    full_output_variant, shortlist_variant = plan.stages
    return CudaStepExecutor(full_output_variant, shortlist_variant, device, cache_dtype)


def _load_executor(
    bundle: Bundle, graph_file: str, device_config: DeviceConfig, save_plan: bool
) -> Executor:
    try:
        plan = load_or_compile_plan(bundle, graph_file, device_config, save_plan)
        _validate_plan(plan, bundle.manifest, graph_file)
        return create_executor(plan, device_config, device_config.device)
    except DragomanError:
        raise
    except Exception as error:  # ONNX Runtime's exceptions have no narrower base class.
        raise DamagedBundle(bundle.name, f"{graph_file}: {error}") from error


def _validate_plan(plan: ExecutionPlan, manifest: Manifest, graph_file: str) -> None:
    # Kernels do not check bounds, so each cache tensor must have the shape that the graph expects.
    for spec in plan.cache_specs:
        if spec not in manifest.pools:
            raise ValueError(f"the graph's cache tensor ({spec}) is not in the manifest's pools")
    has_attention = any(ATTENTION_OUTPUT in stage.outputs for stage in plan.stages)
    if graph_file == STEP_GRAPH_FILENAME and manifest.has_attention and not has_attention:
        raise ValueError("the graph has no attention output, but the manifest sets has_attention")


def _trim_heap() -> None:
    """Return freed memory to the OS. Loading copies the weights, and glibc keeps those pages."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
