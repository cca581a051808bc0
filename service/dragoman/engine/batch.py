"""A running batch: the sequences that one worker decodes together with one model."""

from collections.abc import Iterator

import numpy as np

from dragoman.arrays import Int64Array
from dragoman.bundle.manifest import ATTENTION_OUTPUT, NO_SLOT
from dragoman.decoding.batch_search import BatchSearch
from dragoman.decoding.results import DecodeResult
from dragoman.engine.job import JobSequence
from dragoman.runtime.model import LoadedModel
from dragoman.runtime.state_cache import StateCache


class Batch:
    """Connects the search (`batch_search`) to the model and its KV cache (`state_cache`).

    Sequences join and leave between steps. While a sequence is in the batch, it has an index below
    `max_sequences`, which is its key in `sequences`.
    """

    def __init__(self, model: LoadedModel, max_sequences: int) -> None:
        self.sequences: dict[int, JobSequence] = {}
        self.state_cache = StateCache(model)
        self.batch_search = BatchSearch(model.bundle, max_sequences, model.returns_shortlist)
        self._model = model
        self._free_indices = list(range(max_sequences))
        self._source_slots = _SourceSlotAllocator(max_sequences, model.manifest.length_limit)

    def add_sequences(self, sequences: list[JobSequence]) -> None:
        """Run the encoder on `sequences`, and start their searches."""
        for group in self._group_by_length(sequences):
            self._encode_group(group)

    def run_step(self) -> tuple[int, list[tuple[JobSequence, DecodeResult]]]:
        """Run one decoder step. Return its row count, and the sequences that have finished."""
        tree = self.batch_search.tree
        frontier = self.batch_search.get_frontier()
        self.state_cache.ensure_capacity("prefix", len(tree.nodes))
        inputs = tree.build_step_inputs(
            frontier, self._source_slots.slots, self._source_slots.lengths
        )
        extra_outputs = (ATTENTION_OUTPUT,) if self.batch_search.sequences_needing_attention else ()
        outputs = self.state_cache.run_decoder_step(inputs, extra_outputs)
        finished = self.batch_search.advance_frontier(frontier, outputs)
        return len(frontier), [(self._remove_sequence(index), result) for index, result in finished]

    def remove_aborted(self) -> list[JobSequence]:
        """Remove and return the sequences of jobs that were cancelled or have failed."""
        indices = [
            index for index, sequence in self.sequences.items() if sequence.job.future.done()
        ]
        for index in indices:
            self.batch_search.abort_sequence(index)
        return [self._remove_sequence(index) for index in indices]

    def _group_by_length(self, sequences: list[JobSequence]) -> Iterator[list[JobSequence]]:
        """Yield the groups for one encoder run each. A group's first source is its longest."""
        profile = self._model.device_config.profile
        longest, *others = sorted(sequences, key=lambda sequence: -sequence.source_length)
        group = [longest]
        token_count = longest.source_length
        padding_count = 0
        for sequence in others:
            token_count += sequence.source_length
            if not self._model.encoder.packs_sources:
                padding_count += group[0].source_length - sequence.source_length
            if (
                padding_count > profile.max_encoder_padding_tokens
                or token_count + padding_count > profile.max_encoder_tokens
            ):
                yield group
                group = []
                token_count = sequence.source_length
                padding_count = 0
            group.append(sequence)
        yield group

    def _encode_group(self, group: list[JobSequence]) -> None:
        indices = [self._free_indices.pop() for _ in group]
        padded_length = group[0].source_length
        pad_id = self._model.manifest.vocabulary.pad
        source = np.full((len(group), padded_length), pad_id, np.int64)
        encoder_nodes = []
        for sequence, index, row in zip(group, indices, source, strict=True):
            row[: sequence.source_length] = sequence.request.source_tokens
            self.sequences[index] = sequence
            self._source_slots.allocate(index, sequence.source_length)
            encoder_nodes.append(self.batch_search.add_sequence(index, sequence.request))
        self.state_cache.ensure_capacity("source", self._source_slots.capacity)
        self.state_cache.ensure_capacity("prefix", len(self.batch_search.tree.nodes))
        self.state_cache.run_encoder(
            {
                "source": source,
                "lengths": self._source_slots.lengths[indices],
                "source_slots": self._source_slots.slots[indices, :padded_length],
                "slots": np.array(encoder_nodes, np.int64),
            }
        )

    def _remove_sequence(self, index: int) -> JobSequence:
        self._source_slots.free(index)
        self._free_indices.append(index)
        return self.sequences.pop(index)


class _SourceSlotAllocator:
    """Assigns each source token a slot in the state cache's source tensors.

    Attributes:
        slots: [max_sequences, max_source_length] each sequence's slots, padded with NO_SLOT.
        lengths: [max_sequences] each sequence's source length.
        capacity: The slot count that the state cache must have.
    """

    def __init__(self, max_sequences: int, max_source_length: int) -> None:
        self.slots: Int64Array = np.full((max_sequences, max_source_length), NO_SLOT, np.int64)
        self.lengths: Int64Array = np.zeros(max_sequences, np.int64)
        self.capacity = NO_SLOT + 1
        self._free_slots: list[int] = []

    def allocate(self, sequence_index: int, length: int) -> None:
        if len(self._free_slots) < length:
            new_capacity = max(2 * self.capacity, self.capacity + length)
            self._free_slots[:0] = reversed(range(self.capacity, new_capacity))
            self.capacity = new_capacity
        self.slots[sequence_index, :length] = self._free_slots[-length:]
        self.lengths[sequence_index] = length
        del self._free_slots[-length:]

    def free(self, sequence_index: int) -> None:
        self._free_slots += self.slots[sequence_index, : self.lengths[sequence_index]].tolist()
        self.slots[sequence_index] = NO_SLOT
