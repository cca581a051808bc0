"""The CPU executor. Its cache tensors are NumPy arrays that the kernels update in place."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from dragoman.arrays import Float32Array, Int64Array, grow_array
from dragoman.bundle.manifest import CACHE_OUTPUT_PREFIX, MAX_SEQUENCE_TOKENS, NO_SLOT
from dragoman.jit.decorators import gil_kernel
from dragoman.runtime.cpu.graph_capture import Array, CapturedGraph, EagerDispatcher
from dragoman.runtime.cpu.kernels.registry import OPERATOR_FACTORIES
from dragoman.runtime.cpu.source_packing import add_source_positions, can_pack_sources, pack_sources
from dragoman.runtime.device_profile import DEVICE_PROFILES
from dragoman.runtime.execution_plan import ExecutionPlan, PlanStage
from dragoman.runtime.executor import CacheTensors, OutputTensors, trim_attention_padding
from dragoman.runtime.ort_session import CpuSession

SLOT_LIST_BUFFER_SHAPE = (DEVICE_PROFILES["cpu"].max_step_rows, MAX_SEQUENCE_TOKENS + 1)
MAX_CAPTURED_GRAPHS = 256  # Per execution context. Each takes some tens of kilobytes.

_INTERNED_CONSTANTS: WeakValueDictionary[object, Array] = WeakValueDictionary()


class _ScheduledStage(NamedTuple):
    function: Callable[..., Any]
    stage: PlanStage
    # The values that no later stage reads. Releasing them at once lets the next array reuse memory
    # that is still in the CPU cache.
    dead_names: set[str]


class _Capture(NamedTuple):
    graph: CapturedGraph
    input_buffers: dict[str, Int64Array]
    outputs: OutputTensors


class CpuExecutor:
    """The `Executor` of a plan that was compiled for the CPU."""

    def __init__(self, plan: ExecutionPlan, cache_dtype: str) -> None:
        self._cache_dtype = cache_dtype
        self._constants = {name: _intern_constant(value) for name, value in plan.constants.items()}
        self._stages = [
            (_create_stage_function(stage), stage.copy_without_graph()) for stage in plan.stages
        ]
        self._schedules_by_output_names: dict[tuple[str, ...], list[_ScheduledStage]] = {}
        self.input_names = frozenset(name for stage in plan.stages for name in stage.inputs)
        self.packs_sources = can_pack_sources(plan)

    def create_context(self) -> _CpuContext:
        return _CpuContext(self)

    def allocate_cache(
        self, slot_count: int, width: int, existing_cache: Float32Array | None
    ) -> Float32Array:
        if existing_cache is None:
            existing_cache = np.zeros((0, width), self._cache_dtype)
        return grow_array(existing_cache, slot_count)

    def dispatch_stages(
        self, dispatcher: EagerDispatcher, inputs: Mapping[str, Any], output_names: tuple[str, ...]
    ) -> OutputTensors:
        """Issue to `dispatcher` the stages that compute `output_names` or update the state cache.

        `inputs` includes the cache tensors. If `dispatcher` is a `CapturedGraph`, the returned
        arrays are filled when it is replayed.
        """
        schedules = self._schedules_by_output_names
        if output_names not in schedules:
            schedules[output_names] = self._schedule_stages(output_names)
        external_values = {**self._constants, **inputs, "": None}  # "" is an omitted input.
        live_values: dict[str, Any] = {}
        for function, stage, dead_names in schedules[output_names]:
            operands = [
                live_values[name] if name in live_values else external_values[name]
                for name in stage.inputs
            ]
            live_values.update(zip(stage.outputs, function(dispatcher, *operands), strict=True))
            for name in dead_names:
                live_values.pop(name, None)
            dispatcher.release_unused_arrays(live_values.values())
        return {name: live_values[name] for name in output_names}

    def _schedule_stages(self, output_names: tuple[str, ...]) -> list[_ScheduledStage]:
        """Drop the stages whose outputs are unused, and find the last use of each value."""
        live_names = set(output_names)
        reversed_schedule = []
        for function, stage in reversed(self._stages):
            updates_cache = any(name.startswith(CACHE_OUTPUT_PREFIX) for name in stage.outputs)
            if updates_cache or live_names.intersection(stage.outputs):
                dead_names = {*stage.inputs, *stage.outputs} - live_names
                reversed_schedule.append(_ScheduledStage(function, stage, dead_names))
                live_names.update(stage.inputs)
        return reversed_schedule[::-1]


class _CpuContext:
    """Captures a graph for each input shape, and replays it when that shape recurs."""

    def __init__(self, executor: CpuExecutor) -> None:
        self._executor = executor
        self._captures: dict[object, _Capture] = {}
        # Slot lists change width at every step, so captured graphs read them padded to the maximum.
        self._slot_list_buffers: dict[str, Int64Array] = defaultdict(
            lambda: np.full(SLOT_LIST_BUFFER_SHAPE, NO_SLOT)
        )

    def run(
        self, inputs: Mapping[str, Int64Array], caches: CacheTensors, output_names: tuple[str, ...]
    ) -> OutputTensors:
        if "source" in inputs:
            inputs = add_source_positions(inputs)
        if self._executor.packs_sources:
            inputs = pack_sources(inputs)
        shape = inputs["source" if "source" in inputs else "tokens"].shape
        key = (shape, output_names)
        if len(shape) == 2 and shape[0] > 1:
            # The shape of a padded batch seldom recurs, so this capture is not kept. It still
            # avoids waiting for the GIL between kernels.
            capture = self._capture_graph(inputs, caches, output_names)
        elif key in self._captures:
            capture = self._captures[key]
            for name, buffer in capture.input_buffers.items():
                _copy_input(inputs[name], buffer)
        else:
            if len(self._captures) >= MAX_CAPTURED_GRAPHS:
                oldest_key = next(iter(self._captures))
                del self._captures[oldest_key]
            capture = self._capture_graph(inputs, caches, output_names)
            self._captures[key] = capture
        capture.graph.replay()
        return trim_attention_padding(capture.outputs, inputs)

    def invalidate(self) -> None:
        self._captures.clear()

    def warm_up(self, caches: CacheTensors, output_names: tuple[str, ...], max_rows: int) -> None:
        """Do nothing: capturing a graph adds only milliseconds to a first run."""

    def _capture_graph(
        self, inputs: Mapping[str, Int64Array], caches: CacheTensors, output_names: tuple[str, ...]
    ) -> _Capture:
        is_decoder_step = "tokens" in inputs
        input_buffers = {}
        for name in self._executor.input_names & inputs.keys():
            value = inputs[name]
            if is_decoder_step and value.ndim == 2:
                input_buffers[name] = self._slot_list_buffers[name][: len(value)]
            else:
                input_buffers[name] = np.empty_like(value)
            _copy_input(value, input_buffers[name])
        graph = CapturedGraph()
        outputs = self._executor.dispatch_stages(graph, input_buffers | caches, output_names)
        return _Capture(graph, input_buffers, outputs)


def _intern_constant(constant: Array) -> Array:
    """Return the one shared copy of `constant`. Both graphs of a model contain its embedding."""
    # Numba specializes a kernel on these flags, which differ between a new plan and a cached one.
    constant = np.require(constant, requirements=["C_CONTIGUOUS", "WRITEABLE"])
    key = (constant.dtype, constant.shape, hashlib.sha256(constant.ravel().data).digest())
    return _INTERNED_CONSTANTS.setdefault(key, constant)


def _create_stage_function(stage: PlanStage) -> Callable[..., Any]:
    """Return a function from a dispatcher and the stage's inputs to the stage's outputs."""
    if not stage.operator_name:
        session = CpuSession(stage.graph)
        return lambda dispatcher, *operands: dispatcher.run_session(session, *operands)
    create_function = OPERATOR_FACTORIES[stage.operator_name]
    if stage.graph:
        return create_function(graph=stage.graph, **stage.attributes)
    return create_function(**stage.attributes)


def _copy_input(value: Int64Array, buffer: Int64Array) -> None:
    if value.shape == buffer.shape:
        buffer[...] = value
    else:
        _copy_slot_lists(value, buffer)


@gil_kernel
def _copy_slot_lists(slot_lists: Int64Array, buffer: Int64Array) -> None:
    """Copy `slot_lists` into the wider `buffer`, and clear the remains of any longer lists."""
    list_length = slot_lists.shape[1]
    for row in range(len(slot_lists)):
        for column in range(buffer.shape[1]):
            if column >= list_length and buffer[row, column] == NO_SLOT:
                break
            buffer[row, column] = slot_lists[row, column] if column < list_length else NO_SLOT
