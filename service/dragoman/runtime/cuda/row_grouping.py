"""Groups a decoder step's rows by sequence, and pads them to the shapes that have a CUDA graph.

The hypotheses of a beam have the same source and mostly the same ancestors. The graph therefore
gathers the union of a group's slots once, and a distance matrix gives each row its attention mask
and its relative positions.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dragoman.arrays import Int64Array
from dragoman.bundle.manifest import NO_SLOT
from dragoman.jit.decorators import kernel

SLOT_LIST_INPUTS = ("prefix_slots", "source_slots")
# Suffixes of a slot list's name, for the two inputs that replace it in a grouped graph.
SHARED_SLOTS_SUFFIX = ".shared"  # [groups, length]
DISTANCES_SUFFIX = ".distances"  # [groups, rows per group, length]
# The input that lists each real row's index among the padded rows, and the output for those rows.
ROW_INDICES = "row_indices"
UNPADDED_LOG_PROBABILITIES = "log_probabilities.unpadded"
MASKED_DISTANCE = -1
ROWS_PER_GROUP = 4
# If grouping would multiply the row count by more than this, each row is its own group.
MAX_PADDING_RATIO = 1.7
SLOT_LIST_ALIGNMENT = 8  # The fused attention kernel needs the rows of its mask aligned.
# The shapes that have a CUDA graph. A small batch's step time does not depend on its list length.
SMALL_BATCH_ROW_BUCKETS = (4, 16, 64, 128)
SMALL_BATCH_LENGTH_BUCKETS = (64, 256)
LARGE_BATCH_ROW_BUCKETS = (256, 384, 512, 640, 768, 896, 1024)
LARGE_BATCH_LENGTH_BUCKETS = (32, 48, 64, 96, 128, 192, 256)
ROW_BUCKETS = SMALL_BATCH_ROW_BUCKETS + LARGE_BATCH_ROW_BUCKETS


class StepShape(NamedTuple):
    """The dimensions of a step's inputs, including padding."""

    row_count: int
    rows_per_group: int
    slot_list_length: int


class RowGrouper:
    """Builds grouped and padded inputs for the graph whose inputs are `input_names`."""

    def __init__(self, input_names: frozenset[str]) -> None:
        self._input_names = input_names
        self._grouped_list_names = [
            name for name in SLOT_LIST_INPUTS if name + SHARED_SLOTS_SUFFIX in input_names
        ]
        self._per_row_list_names = [name for name in SLOT_LIST_INPUTS if name in input_names]

    def iter_buckets(self, max_rows: int) -> Iterator[StepShape]:
        """Yield every shape that `find_bucket` can return for a step of up to `max_rows` rows."""
        group_sizes = (1, ROWS_PER_GROUP) if self._grouped_list_names else (1,)
        for row_count in ROW_BUCKETS:
            for rows_per_group in group_sizes:
                for length in self._get_length_buckets(row_count):
                    yield StepShape(row_count, rows_per_group, length)
            if row_count >= MAX_PADDING_RATIO * max_rows:
                return

    def find_bucket(self, shape: StepShape) -> StepShape | None:
        """Return the smallest bucket that contains `shape`, or None if there is none."""
        row_count = _round_up_to_bucket(shape.row_count, ROW_BUCKETS)
        if row_count is None:
            return None
        length = _round_up_to_bucket(shape.slot_list_length, self._get_length_buckets(row_count))
        if length is None:
            return None
        return StepShape(row_count, shape.rows_per_group, length)

    def group_rows_by_sequence(
        self, inputs: Mapping[str, Int64Array]
    ) -> tuple[StepShape, Int64Array]:
        """Return the smallest shape for `inputs`, and each row's index among the padded rows."""
        row_count = len(inputs["tokens"])
        row_indices = np.arange(row_count)
        rows_per_group = 1
        if self._grouped_list_names:
            grouped_indices = _assign_row_indices(inputs["source_slots"], ROWS_PER_GROUP)
            # Padding must not push a step beyond the largest bucket.
            max_padded_rows = min(MAX_PADDING_RATIO * row_count, max(row_count, ROW_BUCKETS[-1]))
            if grouped_indices[-1] < max(ROWS_PER_GROUP, max_padded_rows):
                row_indices = grouped_indices
                rows_per_group = ROWS_PER_GROUP
        lengths = [inputs[name].shape[1] for name in self._per_row_list_names]
        lengths += [
            _count_max_group_slots(inputs[name], row_indices, rows_per_group)
            for name in self._grouped_list_names
        ]
        shape = StepShape(
            row_count=_round_up_to_multiple(int(row_indices[-1]) + 1, rows_per_group),
            rows_per_group=rows_per_group,
            slot_list_length=_round_up_to_multiple(max(lengths, default=1), SLOT_LIST_ALIGNMENT),
        )
        return shape, row_indices

    def build_padded_inputs(
        self, inputs: Mapping[str, Int64Array], shape: StepShape, row_indices: Int64Array
    ) -> dict[str, NDArray[Any]]:
        """Return the graph's inputs, padded to `shape`, with row i at `row_indices[i]`.

        A padding row repeats the row before it, so it writes the same values to the same slot.
        """
        input_rows = np.searchsorted(row_indices, np.arange(shape.row_count), "right") - 1
        padded_inputs: dict[str, NDArray[Any]] = {
            name: value[input_rows] for name, value in inputs.items() if name in self._input_names
        }
        for name in self._per_row_list_names:
            padding = ((0, 0), (0, shape.slot_list_length - inputs[name].shape[1]))
            padded_inputs[name] = np.pad(padded_inputs[name], padding, constant_values=NO_SLOT)
        for name in self._grouped_list_names:
            groups = input_rows.reshape(-1, shape.rows_per_group)
            slots, distances = _merge_slot_lists(inputs[name], groups, shape.slot_list_length)
            padded_inputs[name + SHARED_SLOTS_SUFFIX] = slots
            padded_inputs[name + DISTANCES_SUFFIX] = distances
        return padded_inputs

    def _get_length_buckets(self, row_count: int) -> tuple[int, ...]:
        if not self._grouped_list_names and not self._per_row_list_names:
            return SMALL_BATCH_LENGTH_BUCKETS[-1:]
        if row_count in SMALL_BATCH_ROW_BUCKETS:
            return SMALL_BATCH_LENGTH_BUCKETS
        return LARGE_BATCH_LENGTH_BUCKETS


def _round_up_to_bucket(value: int, buckets: tuple[int, ...]) -> int | None:
    return next((bucket for bucket in buckets if bucket >= value), None)


def _round_up_to_multiple(value: int, factor: int) -> int:
    return math.ceil(value / factor) * factor


@kernel
def _assign_row_indices(source_slots: Int64Array, rows_per_group: int) -> Int64Array:
    """Return each row's index after padding that makes each sequence start a new group."""
    row_indices = np.zeros(len(source_slots), np.int64)
    for row in range(1, len(row_indices)):
        row_indices[row] = row_indices[row - 1] + 1
        if source_slots[row, 0] != source_slots[row - 1, 0]:
            row_indices[row] += -row_indices[row] % rows_per_group
    return row_indices


@kernel
def _count_max_group_slots(
    slot_lists: Int64Array, row_indices: Int64Array, rows_per_group: int
) -> int:
    """Return the largest number of distinct slots in the `slot_lists` of one group."""
    max_slot_count = 0
    slot_count = 0
    group_start_row = 0
    is_new = np.empty(slot_lists.shape[1], np.int64)
    for row in range(len(slot_lists)):
        if row_indices[row] % rows_per_group == 0:
            slot_count = 0
            group_start_row = row
        # The loops over `position` are innermost, so that they are vectorized.
        for position in range(len(is_new)):
            is_new[position] = slot_lists[row, position] != NO_SLOT
        # A slot has the same position in every list that contains it.
        for earlier_row in range(group_start_row, row):
            for position in range(len(is_new)):
                is_new[position] &= slot_lists[earlier_row, position] != slot_lists[row, position]
        slot_count += int(is_new.sum())
        max_slot_count = max(max_slot_count, slot_count)
    return max_slot_count


@kernel
def _merge_slot_lists(
    slot_lists: Int64Array, groups: Int64Array, merged_length: int
) -> tuple[NDArray[np.int32], NDArray[np.int16]]:
    """Merge the slot lists of each group, where `groups` [groups, rows per group] lists its rows.

    Returns:
        Each group's distinct slots [groups, merged_length], and each slot's distance from the end
        of each row's list [groups, rows per group, merged_length], or else MASKED_DISTANCE.
    """
    shared_slots = np.full((len(groups), merged_length), NO_SLOT, np.int32)
    distances = np.full((*groups.shape, merged_length), MASKED_DISTANCE, np.int16)
    merged_columns = np.empty((groups.shape[1], slot_lists.shape[1]), np.int64)
    for group, rows in enumerate(groups):
        slot_count = 0
        for member, row in enumerate(rows):
            list_length = slot_lists.shape[1]
            while list_length > 1 and slot_lists[row, list_length - 1] == NO_SLOT:
                list_length -= 1
            for position in range(list_length):
                slot = slot_lists[row, position]
                column = slot_count
                for earlier_member in range(member):
                    if slot_lists[rows[earlier_member], position] == slot:
                        column = merged_columns[earlier_member, position]
                if column == slot_count:
                    slot_count += 1
                merged_columns[member, position] = column
                shared_slots[group, column] = slot
                distances[group, member, column] = list_length - 1 - position
    return shared_slots, distances
