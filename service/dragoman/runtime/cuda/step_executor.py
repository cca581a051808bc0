"""The CUDA executor of the decoder step. Shortlist steps replay a CUDA graph per shape bucket."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from dragoman.arrays import Float32Array, Int64Array, allocate_mmap_array
from dragoman.bundle.manifest import (
    ATTENTION_OUTPUT,
    LOG_PROBABILITIES_OUTPUT,
    NO_SLOT,
    SHORTLIST_LOG_PROBABILITIES_OUTPUT,
    SHORTLIST_TOKENS_OUTPUT,
)
from dragoman.runtime.cuda.capture_lock import exclusive_lock, shared_lock
from dragoman.runtime.cuda.io_binding import IoBindingExecutor, bind_caches
from dragoman.runtime.cuda.row_grouping import (
    ROW_INDICES,
    SLOT_LIST_INPUTS,
    UNPADDED_LOG_PROBABILITIES,
    RowGrouper,
    StepShape,
)
from dragoman.runtime.device_profile import Device
from dragoman.runtime.execution_plan import PlanStage
from dragoman.runtime.executor import CacheTensors, OutputTensors, trim_attention_padding
from dragoman.runtime.ort_session import OrtSession, create_session

UNCAPTURED_GRAPH_ID = -1  # The `gpu_graph_id` with which ONNX Runtime runs without capturing.
PER_ROW_SCALAR_INPUTS = ("tokens", "positions", "slots", "parents")
SHORTLIST_OUTPUT_DTYPES = {
    SHORTLIST_LOG_PROBABILITIES_OUTPUT: "float32",
    SHORTLIST_TOKENS_OUTPUT: "int64",
}


class CudaStepExecutor:
    """The `Executor` of the two variants of a decoder step that `lower_for_cuda` produces."""

    def __init__(
        self,
        full_output_variant: PlanStage,
        shortlist_variant: PlanStage,
        device: Device,
        cache_dtype: str,
    ) -> None:
        self.full_output_executor = IoBindingExecutor(
            full_output_variant.graph, device, cache_dtype
        )
        self.shortlist_variant = shortlist_variant
        self.device = device
        self.input_names = self.full_output_executor.input_names
        self.packs_sources = False

    def create_context(self) -> _CudaStepContext:
        return _CudaStepContext(self)

    def allocate_cache(
        self, slot_count: int, width: int, existing_cache: ort.OrtValue | None
    ) -> ort.OrtValue:
        return self.full_output_executor.allocate_cache(slot_count, width, existing_cache)

    def lock_device_memory(self) -> AbstractContextManager[None]:
        return self.full_output_executor.lock_device_memory()


class _BoundGraph(NamedTuple):
    """An I/O binding with its device buffers, which a CUDA graph needs at fixed addresses."""

    binding: ort.IOBinding
    run_options: ort.RunOptions
    inputs: dict[str, ort.OrtValue]
    outputs: dict[str, ort.OrtValue]


class _CudaStepContext:
    def __init__(self, executor: CudaStepExecutor) -> None:
        self._executor = executor
        self._graph_ids = count(1)
        self._full_output_grouper = RowGrouper(executor.full_output_executor.input_names)
        self._shortlist_grouper = RowGrouper(frozenset(executor.shortlist_variant.inputs))
        # Each context has its own session, because ONNX Runtime runs all of a session's CUDA graphs
        # on one stream, and stores them per thread.
        self._session: OrtSession | None = None
        self._graphs_by_bucket: dict[StepShape, _BoundGraph] = {}
        _, vocabulary_size = executor.full_output_executor.output_shapes[UNPADDED_LOG_PROBABILITIES]
        self._host_rows: Float32Array = np.empty((0, vocabulary_size), np.float32)

    def run(
        self, inputs: Mapping[str, Int64Array], caches: CacheTensors, output_names: tuple[str, ...]
    ) -> OutputTensors:
        if (
            SHORTLIST_LOG_PROBABILITIES_OUTPUT not in output_names
            or ATTENTION_OUTPUT in output_names
        ):
            return self._run_full_output_graph(inputs, caches, output_names)
        shape, row_indices = self._shortlist_grouper.group_rows_by_sequence(inputs)
        padded_outputs = self._run_shortlist_graph(inputs, caches, shape, row_indices)
        return _drop_padding_rows(padded_outputs, row_indices)

    def invalidate(self) -> None:
        if self._session:
            with exclusive_lock():
                self._graphs_by_bucket.clear()
                self._session = None  # This destroys its CUDA graphs.

    def warm_up(self, caches: CacheTensors, output_names: tuple[str, ...], max_rows: int) -> None:
        """Capture the CUDA graph of every bucket for up to `max_rows` rows."""
        if SHORTLIST_LOG_PROBABILITIES_OUTPUT not in output_names:
            return
        dummy_inputs = dict.fromkeys(PER_ROW_SCALAR_INPUTS, np.full(1, NO_SLOT))
        dummy_inputs |= dict.fromkeys(SLOT_LIST_INPUTS, np.full((1, 1), NO_SLOT))
        # Largest first, so that the smaller graphs reuse its scratch memory.
        for shape in sorted(self._shortlist_grouper.iter_buckets(max_rows), reverse=True):
            self._run_shortlist_graph(dummy_inputs, caches, shape, row_indices=np.arange(1))

    def _run_full_output_graph(
        self, inputs: Mapping[str, Int64Array], caches: CacheTensors, output_names: tuple[str, ...]
    ) -> OutputTensors:
        shape, row_indices = self._full_output_grouper.group_rows_by_sequence(inputs)
        padded_inputs = self._full_output_grouper.build_padded_inputs(inputs, shape, row_indices)
        padded_inputs[ROW_INDICES] = row_indices
        output_buffers: OutputTensors = {}
        if LOG_PROBABILITIES_OUTPUT in output_names:
            output_buffers[UNPADDED_LOG_PROBABILITIES] = self._reserve_host_rows(len(row_indices))
        padded_names = tuple(name for name in output_names if name != LOG_PROBABILITIES_OUTPUT)
        padded_outputs = self._executor.full_output_executor.run(
            padded_inputs, caches, padded_names, output_buffers
        )
        outputs = _drop_padding_rows(trim_attention_padding(padded_outputs, inputs), row_indices)
        if output_buffers:
            outputs[LOG_PROBABILITIES_OUTPUT] = output_buffers[UNPADDED_LOG_PROBABILITIES]
        return outputs

    def _reserve_host_rows(self, row_count: int) -> Float32Array:
        """Return a reused [row_count, vocabulary] buffer. A new one would fault on every page."""
        capacity, vocabulary_size = self._host_rows.shape
        if capacity < row_count:
            new_capacity = max(row_count, 2 * capacity)
            self._host_rows = allocate_mmap_array((new_capacity, vocabulary_size), np.float32)
        return self._host_rows[:row_count]

    def _run_shortlist_graph(
        self,
        inputs: Mapping[str, Int64Array],
        caches: CacheTensors,
        shape: StepShape,
        row_indices: Int64Array,
    ) -> OutputTensors:
        """Replay or capture the CUDA graph for `shape`, or run uncaptured if it fits no bucket."""
        grouper = self._shortlist_grouper
        bucket = grouper.find_bucket(shape)
        padded_inputs = grouper.build_padded_inputs(inputs, bucket or shape, row_indices)
        graph = self._graphs_by_bucket.get(bucket) if bucket else None
        with shared_lock() if graph else exclusive_lock():
            if not self._session:
                self._session = create_session(
                    self._executor.shortlist_variant.graph,
                    self._executor.device,
                    enable_cuda_graph=True,
                )
            if graph:
                for name, value in padded_inputs.items():
                    graph.inputs[name].update_inplace(value)
            else:
                graph_id = next(self._graph_ids) if bucket else UNCAPTURED_GRAPH_ID
                graph = self._bind_graph(padded_inputs, caches, graph_id)
            self._session.run_with_iobinding(graph.binding, graph.run_options)
            if bucket:
                self._graphs_by_bucket[bucket] = graph
            scores, tokens = (value.numpy() for value in graph.outputs.values())
            outputs = {
                SHORTLIST_LOG_PROBABILITIES_OUTPUT: scores.copy(),
                SHORTLIST_TOKENS_OUTPUT: tokens.copy(),
            }
            del graph  # An uncaptured run's device buffers must be freed under the lock.
        return outputs

    def _bind_graph(
        self, inputs: dict[str, NDArray[Any]], caches: CacheTensors, graph_id: int
    ) -> _BoundGraph:
        assert self._session
        device = self._executor.device
        shortlist_width = self._session.get_outputs()[0].shape[1]
        output_shape = (len(inputs["tokens"]), shortlist_width)
        copy_to_device = ort.OrtValue.ortvalue_from_numpy
        graph = _BoundGraph(
            binding=self._session.io_binding(),
            run_options=ort.RunOptions(),
            inputs={name: copy_to_device(value, device) for name, value in inputs.items()},
            outputs={
                name: copy_to_device(np.zeros(output_shape, dtype), device)
                for name, dtype in SHORTLIST_OUTPUT_DTYPES.items()
            },
        )
        graph.run_options.add_run_config_entry("gpu_graph_id", str(graph_id))
        for name, value in graph.inputs.items():
            graph.binding.bind_ortvalue_input(name, value)
        for name, value in graph.outputs.items():
            graph.binding.bind_ortvalue_output(name, value)
        bind_caches(self._session, graph.binding, caches)
        return graph


def _drop_padding_rows(outputs: OutputTensors, row_indices: Int64Array) -> OutputTensors:
    is_contiguous = row_indices[-1] == len(row_indices) - 1
    selection = slice(len(row_indices)) if is_contiguous else row_indices
    return {name: rows[selection] for name, rows in outputs.items()}
