"""The device-independent interface for running a graph that updates a state cache in place."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, runtime_checkable

from numpy.typing import NDArray

from dragoman.arrays import Int64Array
from dragoman.bundle.manifest import ATTENTION_OUTPUT

# By graph input name. The tensors are of the type that the executor's `allocate_cache` returns.
CacheTensors = dict[str, Any]
OutputTensors = dict[str, NDArray[Any]]


class Executor(Protocol):
    """A compiled graph. It has no per-batch state, so all workers share it.

    Attributes:
        input_names: The inputs that the graph reads. It ignores any others.
        packs_sources: Whether it is an encoder that spends no time on the padding of its sources.
    """

    input_names: frozenset[str]
    packs_sources: bool

    def create_context(self) -> ExecutionContext: ...

    def allocate_cache(self, slot_count: int, width: int, existing_cache: Any | None) -> Any:
        """Return a tensor [slot_count, width] that starts with the rows of `existing_cache`.

        The caller must hold `lock_cache_memory`.
        """


class ExecutionContext(Protocol):
    """An executor's buffers for one batch. Only the thread that created it may use it."""

    def run(
        self, inputs: Mapping[str, Int64Array], caches: CacheTensors, output_names: tuple[str, ...]
    ) -> OutputTensors:
        """Run the graph, update `caches` in place, and return the outputs in `output_names`.

        The caller may modify the outputs. They are valid until this thread next runs any context.
        """

    def invalidate(self) -> None:
        """Discard captured graphs. Call this whenever a cache tensor is reallocated or freed."""

    def warm_up(self, caches: CacheTensors, output_names: tuple[str, ...], max_rows: int) -> None:
        """Do the one-time setup, such as graph capture, for up to `max_rows` rows.

        It writes only to NO_SLOT.
        """


@runtime_checkable
class SupportsDeviceMemoryLock(Protocol):
    """An optional part of `Executor`, for a device on which allocation needs synchronization."""

    def lock_device_memory(self) -> AbstractContextManager[None]: ...


def lock_cache_memory(executor: Executor) -> AbstractContextManager[None]:
    """Return the context manager to hold while allocating or freeing `executor`'s cache tensors."""
    if isinstance(executor, SupportsDeviceMemoryLock):
        return executor.lock_device_memory()
    return nullcontext()


def trim_attention_padding(
    outputs: OutputTensors, inputs: Mapping[str, Int64Array]
) -> OutputTensors:
    """Drop the attention columns of the padding that a context added to `source_slots`."""
    if ATTENTION_OUTPUT not in outputs:
        return outputs
    source_length = inputs["source_slots"].shape[1]
    return outputs | {ATTENTION_OUTPUT: outputs[ATTENTION_OUTPUT][:, :source_length]}
