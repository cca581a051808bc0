"""An executor that runs the members of an ensemble and averages their probabilities."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from dragoman.arrays import Int64Array
from dragoman.bundle.ensemble import format_member_cache_name
from dragoman.bundle.loader import Bundle
from dragoman.bundle.manifest import ATTENTION_OUTPUT, CACHE_INPUT_PREFIX, LOG_PROBABILITIES_OUTPUT
from dragoman.runtime.executor import (
    CacheTensors,
    ExecutionContext,
    Executor,
    OutputTensors,
    lock_cache_memory,
)

MIN_PROBABILITY = np.finfo(np.float32).tiny


class EnsembleExecutor:
    """The `Executor` of an ensemble. All of `member_executors` must be on the same device."""

    def __init__(self, ensemble: Bundle, member_executors: Sequence[Executor]) -> None:
        self._ensemble = ensemble
        self._member_executors = member_executors
        self.input_names = frozenset(
            name for executor in member_executors for name in executor.input_names
        )
        self.packs_sources = all(executor.packs_sources for executor in member_executors)

    def create_context(self) -> _EnsembleContext:
        member_contexts = [executor.create_context() for executor in self._member_executors]
        return _EnsembleContext(self._ensemble, member_contexts)

    def allocate_cache(self, slot_count: int, width: int, existing_cache: Any | None) -> Any:
        return self._member_executors[0].allocate_cache(slot_count, width, existing_cache)

    def lock_device_memory(self) -> AbstractContextManager[None]:
        return lock_cache_memory(self._member_executors[0])


class _EnsembleContext:
    def __init__(self, ensemble: Bundle, member_contexts: Sequence[ExecutionContext]) -> None:
        self._members = list(zip(member_contexts, ensemble.members, strict=True))

    def run(
        self, inputs: Mapping[str, Int64Array], caches: CacheTensors, output_names: tuple[str, ...]
    ) -> OutputTensors:
        """Return weighted means. That of the attention is over the members that have attention."""
        outputs: OutputTensors = {}
        total_weights = dict.fromkeys(output_names, 0.0)
        for context, (member, weight) in self._members:
            member_output_names = tuple(
                name
                for name in output_names
                if name != ATTENTION_OUTPUT or member.manifest.has_attention
            )
            member_caches = _select_member_caches(caches, member)
            for name, value in context.run(inputs, member_caches, member_output_names).items():
                if name == LOG_PROBABILITIES_OUTPUT:
                    np.exp(value, out=value)
                value *= weight
                if total_weights[name]:
                    outputs[name] += value
                else:
                    outputs[name] = value.copy()  # The next member may reuse this buffer.
                total_weights[name] += weight
        if ATTENTION_OUTPUT in outputs:
            outputs[ATTENTION_OUTPUT] /= total_weights[ATTENTION_OUTPUT]
        if LOG_PROBABILITIES_OUTPUT in outputs:
            probabilities = outputs[LOG_PROBABILITIES_OUTPUT]
            np.clip(probabilities, MIN_PROBABILITY, 1, out=probabilities)
            np.log(probabilities, out=probabilities)
        return outputs

    def invalidate(self) -> None:
        for context, _ in self._members:
            context.invalidate()

    def warm_up(self, caches: CacheTensors, output_names: tuple[str, ...], max_rows: int) -> None:
        """Do nothing: only shortlist steps need warming up, and an ensemble has none."""


def _select_member_caches(caches: CacheTensors, member: Bundle) -> CacheTensors:
    """Return the ensemble's cache tensors that belong to `member`, by the member's input names."""
    member_caches = {}
    for spec in member.manifest.pools:
        ensemble_input_name = CACHE_INPUT_PREFIX + format_member_cache_name(member, spec)
        member_caches[CACHE_INPUT_PREFIX + spec.name] = caches[ensemble_input_name]
    return member_caches
