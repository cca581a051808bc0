"""Runs a loaded model step by step without the engine, for checks and measurements."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from dragoman.arrays import Int64Array
from dragoman.bundle.loader import Bundle
from dragoman.bundle.manifest import NO_SLOT
from dragoman.runtime.executor import OutputTensors
from dragoman.runtime.model import LoadedModel
from dragoman.runtime.state_cache import StateCache


class StepRunner:
    """Encodes a batch, and then extends each row by one token per step.

    Cache slots are assigned in random order, because the engine's are not contiguous either.

    Args:
        model: The model to run.
        source: Padded source token ids [B, S].
        source_lengths: Their lengths [B].
        max_steps: The maximum number of calls of `run_step`.
        rows_per_source: The number of adjacent rows that share a source, as those of a beam do.
    """

    def __init__(
        self,
        model: LoadedModel,
        source: Int64Array,
        source_lengths: Int64Array,
        max_steps: int,
        rows_per_source: int = 1,
    ) -> None:
        rng = np.random.default_rng(0)
        row_count = len(source) * rows_per_source
        prefix_slot_count = row_count * (max_steps + 1)
        self._position = 0
        self._state_cache = StateCache(model)
        # Slot 0 is NO_SLOT, so the usable slots start at 1.
        self._state_cache.ensure_capacity("source", 1 + source.size)
        self._state_cache.ensure_capacity("prefix", 1 + prefix_slot_count)
        source_slots = 1 + rng.permutation(source.size).reshape(source.shape)
        source_slots[np.arange(source.shape[1]) >= source_lengths[:, None]] = NO_SLOT
        self._source_slots = source_slots.repeat(rows_per_source, axis=0)
        # Column 0 holds the decoder's initial state, and column t + 1 the state after position t.
        self._prefix_slots = 1 + rng.permutation(prefix_slot_count).reshape(row_count, -1)
        initial_slots = self._prefix_slots[::rows_per_source, 0]
        self._prefix_slots[:, 0] = initial_slots.repeat(rows_per_source)
        inputs = _make_contiguous(
            source=source, lengths=source_lengths, source_slots=source_slots, slots=initial_slots
        )
        self._state_cache.run_encoder(inputs)

    def run_step(self, tokens: Int64Array, *extra_output_names: str) -> OutputTensors:
        """Append `tokens` [rows], and return the log-probabilities and the named extra outputs."""
        position = self._position
        self._position += 1
        token_slots = self._prefix_slots[:, 1:]
        is_in_prefix = np.arange(token_slots.shape[1]) <= position
        inputs = _make_contiguous(
            tokens=tokens,
            positions=np.full(len(tokens), position),
            slots=token_slots[:, position],
            parents=self._prefix_slots[:, position],
            prefix_slots=np.where(is_in_prefix, token_slots, NO_SLOT),
            source_slots=self._source_slots,
        )
        return self._state_cache.run_decoder_step(inputs, extra_output_names)

    def keep_rows(self, row_mask: NDArray[np.bool_]) -> None:
        """Remove the rows for which `row_mask` is false from the batch."""
        self._source_slots = self._source_slots[row_mask]
        self._prefix_slots = self._prefix_slots[row_mask]

    def close(self) -> None:
        """Free the state cache. On CUDA, garbage collection is not safe while workers run."""
        self._state_cache.close()


def tokenize_sources(
    bundle: Bundle, task_prefix_tokens: list[int], texts: Iterable[str], max_text_tokens: int
) -> tuple[Int64Array, Int64Array]:
    """Return the padded source token ids [B, S] of `texts`, and their lengths [B].

    Each source is `task_prefix_tokens`, at most `max_text_tokens` of the text, and the EOS token.
    """
    vocabulary = bundle.manifest.vocabulary
    sources = []
    for text in texts:
        *text_ids, _ = bundle.source_tokenizer.encode(text)
        sources.append([*task_prefix_tokens, *text_ids[:max_text_tokens], vocabulary.end])
    lengths = np.array([len(source) for source in sources])
    padded_sources = np.full((len(sources), lengths.max()), vocabulary.pad)
    for row, source in enumerate(sources):
        padded_sources[row, : len(source)] = source
    return padded_sources, lengths


def _make_contiguous(**inputs: Int64Array) -> dict[str, Int64Array]:
    return {name: np.ascontiguousarray(array) for name, array in inputs.items()}
