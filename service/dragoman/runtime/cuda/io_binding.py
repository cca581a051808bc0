"""An executor with one session, to which each cache tensor is bound as both input and output."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Self

import numpy as np
import onnxruntime as ort

from dragoman.arrays import Int64Array, grow_array
from dragoman.bundle.manifest import CACHE_INPUT_PREFIX, CACHE_OUTPUT_PREFIX
from dragoman.runtime.cuda.capture_lock import shared_lock
from dragoman.runtime.device_profile import Device
from dragoman.runtime.executor import CacheTensors, OutputTensors
from dragoman.runtime.ort_session import OrtSession, create_session, describe_host_buffer


class IoBindingExecutor:
    """An `Executor` that keeps nothing between runs, and so is its own `ExecutionContext`."""

    def __init__(self, graph: bytes | Path, device: Device, cache_dtype: str) -> None:
        with shared_lock():
            self._session = create_session(graph, device)
        self._device = device
        self._cache_dtype = cache_dtype
        self.input_names = frozenset(value.name for value in self._session.get_inputs())
        self.packs_sources = False
        self.output_shapes = {value.name: value.shape for value in self._session.get_outputs()}

    def create_context(self) -> Self:
        return self

    def run(
        self,
        inputs: Mapping[str, Int64Array],
        caches: CacheTensors,
        output_names: tuple[str, ...],
        output_buffers: OutputTensors | None = None,
    ) -> OutputTensors:
        """Return `output_names` as new arrays, and write further outputs into `output_buffers`."""
        with shared_lock():
            binding = self._session.io_binding()
            for name in self.input_names - caches.keys():
                binding.bind_cpu_input(name, inputs[name])
            for name in output_names:
                binding.bind_output(name, "cpu")
            for name, buffer in (output_buffers or {}).items():
                binding.bind_output(name, **describe_host_buffer(buffer))
            bind_caches(self._session, binding, caches)
            self._session.run_with_iobinding(binding)
            # The binding owns the memory of its outputs, so they are copied.
            outputs = zip(output_names, binding.get_outputs(), strict=False)
            return {name: value.numpy().copy() for name, value in outputs}

    def invalidate(self) -> None:
        pass

    def warm_up(self, caches: CacheTensors, output_names: tuple[str, ...], max_rows: int) -> None:
        pass

    def allocate_cache(
        self, slot_count: int, width: int, existing_cache: ort.OrtValue | None
    ) -> ort.OrtValue:
        # Copying through the host is slow, but capacities double, so caches seldom grow.
        if existing_cache is None:
            host_rows = np.zeros((0, width), self._cache_dtype)
        else:
            host_rows = existing_cache.numpy()
        return ort.OrtValue.ortvalue_from_numpy(grow_array(host_rows, slot_count), self._device)

    def lock_device_memory(self) -> AbstractContextManager[None]:
        """Keep other threads from capturing a CUDA graph, which an allocation would invalidate."""
        return shared_lock()


def bind_caches(session: OrtSession, binding: ort.IOBinding, caches: CacheTensors) -> None:
    """Bind each cache tensor to its input and its output, so that a run updates it in place."""
    for graph_input in session.get_inputs():
        if graph_input.name in caches:
            binding.bind_ortvalue_input(graph_input.name, caches[graph_input.name])
    for graph_output in session.get_outputs():
        if graph_output.name.startswith(CACHE_OUTPUT_PREFIX):
            input_name = CACHE_INPUT_PREFIX + graph_output.name.removeprefix(CACHE_OUTPUT_PREFIX)
            binding.bind_ortvalue_output(graph_output.name, caches[input_name])
