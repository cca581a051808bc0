"""The KV cache: one batch's attention keys and values and its recurrent states."""

from collections.abc import Mapping
from typing import Literal

import numpy as np

from dragoman.arrays import Int64Array
from dragoman.bundle.manifest import (
    CACHE_INPUT_PREFIX,
    LOG_PROBABILITIES_OUTPUT,
    SHORTLIST_LOG_PROBABILITIES_OUTPUT,
    SHORTLIST_TOKENS_OUTPUT,
)
from dragoman.runtime.executor import CacheTensors, OutputTensors, lock_cache_memory
from dragoman.runtime.model import LoadedModel


class StateCache:
    """Owns one batch's cache tensors, and runs the model's graphs on them.

    Each tensor is [slots, width]. A "source" tensor holds the encoder's results, and a "prefix"
    tensor has a slot for each decoded token. The caller allocates the slots and passes their
    indices in the graph inputs, which docs/bundles.md defines. Only the thread that created the
    cache may use it.

    Attributes:
        output_names: The outputs that every decoder step returns.
    """

    def __init__(self, model: LoadedModel) -> None:
        profile = model.device_config.profile
        self._model = model
        self._encoder_context = model.encoder.create_context()
        self._decoder_context = model.decoder.create_context()
        self._tensors: CacheTensors = {}
        self._slot_counts = {"source": 0, "prefix": 0}
        self._max_step_rows = profile.max_step_rows
        self.output_names: tuple[str, ...] = (LOG_PROBABILITIES_OUTPUT,)
        if model.returns_shortlist:
            self.output_names = (SHORTLIST_LOG_PROBABILITIES_OUTPUT, SHORTLIST_TOKENS_OUTPUT)
            slot_bytes = model.compute_state_bytes(source_slot_count=1, prefix_slot_count=1)
            max_slot_count = profile.max_initial_cache_bytes // slot_bytes
            slot_count = min(profile.initial_slot_count, max_slot_count)
            self.ensure_capacity("source", slot_count)
            self.ensure_capacity("prefix", slot_count)

    @property
    def allocated_bytes(self) -> int:
        slot_counts = self._slot_counts
        return self._model.compute_state_bytes(slot_counts["source"], slot_counts["prefix"])

    def ensure_capacity(self, cache_kind: Literal["source", "prefix"], slot_count: int) -> None:
        """Grow the tensors of `cache_kind` to `slot_count` slots, and keep their contents."""
        if slot_count <= self._slot_counts[cache_kind]:
            return
        self._slot_counts[cache_kind] = slot_count
        self._invalidate_contexts()
        executor = self._model.decoder
        with lock_cache_memory(executor):
            for spec in self._model.manifest.pools:
                if spec.kind == cache_kind:
                    name = CACHE_INPUT_PREFIX + spec.name
                    # No variable refers to the old tensor, so it is freed under the lock.
                    self._tensors[name] = executor.allocate_cache(
                        slot_count, spec.width, self._tensors.get(name)
                    )

    def close(self) -> None:
        """Free the tensors under the executor's lock, which garbage collection would not hold."""
        self._invalidate_contexts()
        with lock_cache_memory(self._model.decoder):
            self._tensors.clear()

    def warm_up(self, max_rows: int) -> None:
        """Prepare the decoder for steps of up to `max_rows` rows."""
        self._decoder_context.warm_up(self._tensors, self.output_names, max_rows)

    def run_encoder(self, inputs: Mapping[str, Int64Array]) -> None:
        """Encode a batch of sources into the slots that `inputs` names."""
        self._encoder_context.run(inputs, self._tensors, ())

    def run_decoder_step(
        self, inputs: Mapping[str, Int64Array], extra_output_names: tuple[str, ...] = ()
    ) -> OutputTensors:
        """Run one decoder step, in slices if it has more than the device's `max_step_rows` rows.

        Args:
            inputs: The step graph's inputs, each with one row per prefix.
            extra_output_names: Outputs to return besides `output_names`.

        Returns:
            Arrays with one row per prefix. They are valid until this thread next runs a graph.
        """
        row_count = len(inputs["tokens"])
        output_names = self.output_names + extra_output_names
        if row_count <= self._max_step_rows:
            return self._decoder_context.run(inputs, self._tensors, output_names)
        outputs: OutputTensors = {}
        for start in range(0, row_count, self._max_step_rows):
            rows = slice(start, start + self._max_step_rows)
            slice_inputs = {name: value[rows] for name, value in inputs.items()}
            slice_outputs = self._decoder_context.run(slice_inputs, self._tensors, output_names)
            for name, value in slice_outputs.items():
                if name not in outputs:
                    outputs[name] = np.empty((row_count, value.shape[1]), value.dtype)
                outputs[name][rows] = value
        return outputs

    def _invalidate_contexts(self) -> None:
        self._encoder_context.invalidate()
        self._decoder_context.invalidate()
