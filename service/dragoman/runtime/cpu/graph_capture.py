"""Graph capture and replay on the CPU, the counterpart of CUDA graphs.

An operator makes every allocation and every call through its dispatcher, and by itself only takes
views. `EagerDispatcher` runs the calls immediately. `CapturedGraph` records them, and replays them
on the current contents of the same arrays. That skips the Python code between the calls, which for
a few rows costs as much as the arithmetic. docs/jit.md has the lifetime rules.
"""

import math
import threading
from bisect import insort
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from dragoman.arrays import allocate_mmap_array
from dragoman.runtime.cpu.native_calls import build_call_record, execute_call_records
from dragoman.runtime.ort_session import CpuSession

Array = NDArray[Any]
CACHE_LINE_BYTES = 64
INITIAL_SCRATCH_BYTES = 64 << 20  # Pages that are never written take no memory.


class EagerDispatcher:
    """Runs each call immediately, and records nothing."""

    def allocate_array(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Array:
        """Return an uninitialized array."""
        return np.empty(shape, dtype)

    def call_kernel(self, kernel: Callable[..., None], *operands: Any) -> None:
        """Call a Numba kernel that returns None. `operands` are arrays and scalars."""
        kernel(*operands)

    def call_python(self, function: Callable[..., None], *operands: Any) -> None:
        function(*operands)

    def run_session(self, session: CpuSession, *operands: Array) -> list[Array]:
        return session.run(*operands)

    def release_unused_arrays(self, live_arrays: Iterable[Array]) -> None:
        """Allow reuse of the memory of every array that is not viewed by one of `live_arrays`."""


class _ScratchArena(threading.local):
    """The memory that all of a thread's captured graphs share, as they run one at a time."""

    def __init__(self) -> None:
        self.buffer = allocate_mmap_array((INITIAL_SCRATCH_BYTES,), np.uint8)


_SCRATCH_ARENA = _ScratchArena()


class _Allocation(NamedTuple):
    start_offset: int
    end_offset: int
    block_id: int


class _KernelSequence:
    """Consecutive kernel calls, which run in a single call from Python."""

    def __init__(self) -> None:
        self._python_calls: list[Callable[[], None]] = []  # These also keep the operands alive.
        self._records: list[Array] = []

    def append(self, kernel: Callable[..., None], operands: tuple[Any, ...]) -> None:
        self._records.append(build_call_record(kernel, operands))
        self._python_calls.append(partial(kernel, *operands))

    @cached_property
    def _record_addresses(self) -> Array:
        return np.array([record.ctypes.data for record in self._records])

    def __call__(self) -> None:
        completed_count = execute_call_records(self._record_addresses)
        # A native call loses its exception. Repeating the failed call from Python raises it.
        for call in self._python_calls[completed_count:]:
            call()


class CapturedGraph(EagerDispatcher):
    """Records calls, and runs them on `replay`.

    Its arrays keep their contents only until this thread captures or replays another graph.
    """

    def __init__(self) -> None:
        self._calls: list[Callable[[], None]] = []
        self._resume_index = 0  # The calls before it already ran during capture.
        self._live_allocations: list[_Allocation] = []  # Sorted by offset.
        self._blocks: list[Array] = []  # Kept alive, because sessions are bound to raw addresses.

    def replay(self) -> None:
        """Run the recorded calls. The first replay skips those that ran during capture."""
        start_index = self._resume_index
        self._resume_index = 0
        for call in self._calls[start_index:]:
            call()

    def allocate_array(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Array:
        """Allocate first-fit in the scratch arena. Low offsets are likely in the CPU cache."""
        byte_count = math.prod(shape) * np.dtype(dtype).itemsize
        start_offset = 0
        for allocation in self._live_allocations:
            if start_offset + byte_count <= allocation.start_offset:
                break
            start_offset = allocation.end_offset
        end_offset = start_offset + byte_count
        if end_offset > len(_SCRATCH_ARENA.buffer):
            _SCRATCH_ARENA.buffer = allocate_mmap_array((2 * end_offset,), np.uint8)
        # Slicing a memoryview makes the block, and not the arena, the `base` of all its views.
        block = np.asarray(_SCRATCH_ARENA.buffer.data[start_offset:end_offset])
        self._blocks.append(block)
        aligned_end_offset = end_offset + -byte_count % CACHE_LINE_BYTES
        insort(self._live_allocations, _Allocation(start_offset, aligned_end_offset, id(block)))
        return np.ndarray(shape, dtype, block)

    def call_kernel(self, kernel: Callable[..., None], *operands: Any) -> None:
        sequence = self._calls[-1] if self._calls else None
        if not isinstance(sequence, _KernelSequence):
            sequence = _KernelSequence()
            self._calls.append(sequence)
        sequence.append(kernel, operands)

    def call_python(self, function: Callable[..., None], *operands: Any) -> None:
        self._calls.append(partial(function, *operands))

    def run_session(self, session: CpuSession, *operands: Array) -> list[Array]:
        # Inferring the output shapes may run the session, so its operands must be computed first.
        self.replay()
        self._resume_index = len(self._calls)
        outputs = [self.allocate_array(*spec) for spec in session.infer_output_specs(*operands)]
        self.call_python(session.bind_buffers(operands, outputs))
        return outputs

    def release_unused_arrays(self, live_arrays: Iterable[Array]) -> None:
        live_block_ids = {id(array.base) for array in live_arrays}
        self._live_allocations = [
            allocation
            for allocation in self._live_allocations
            if allocation.block_id in live_block_ids
        ]
