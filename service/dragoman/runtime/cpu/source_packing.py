"""Concatenates a batch of sources into one row, for an encoder that has no recurrence.

Such an encoder treats each token separately, except in attention. Packing spares it the padding.
It also leaves few distinct input shapes, so their captured graphs are reused.
"""

from collections.abc import Mapping

import numpy as np

from dragoman.arrays import Int64Array
from dragoman.bundle.manifest import NO_SLOT
from dragoman.runtime.execution_plan import ExecutionPlan

# The input [batch, length] that replaces an encoder's computation of each token's position.
SOURCE_POSITIONS_INPUT = "source_positions"
# SourceAttention separates the sources of a row. The others treat each token separately.
PACKABLE_OPERATORS = frozenset(
    {"SourceAttention", "GatherRows", "Scale", "Normalize", "MatMul", "Epilogue", "Store"}
)
PACKED_LENGTH_MULTIPLE = 4


def can_pack_sources(plan: ExecutionPlan) -> bool:
    """Return whether `plan` is an encoder that accepts the result of `pack_sources`."""
    input_names = {name for stage in plan.stages for name in stage.inputs}
    return (
        "source" in input_names
        and "slots" not in input_names  # It has one element per source, and not per token.
        and all(stage.operator_name in PACKABLE_OPERATORS for stage in plan.stages)
    )


def add_source_positions(inputs: Mapping[str, Int64Array]) -> dict[str, Int64Array]:
    """Return an encoder's `inputs` with SOURCE_POSITIONS_INPUT."""
    source_count, length = inputs["source"].shape
    positions = np.tile(np.arange(length), (source_count, 1))
    return {**inputs, SOURCE_POSITIONS_INPUT: positions}


def pack_sources(inputs: Mapping[str, Int64Array]) -> dict[str, Int64Array]:
    """Convert the result of `add_source_positions` to arrays [1, packed length].

    "lengths" lists the sources' lengths, followed by zeros. The tokens that round the packed length
    up are stored in NO_SLOT.
    """
    lengths = inputs["lengths"]
    is_token = inputs[SOURCE_POSITIONS_INPUT] < lengths[:, None]
    token_count = int(lengths.sum())
    packed_length = token_count + -token_count % PACKED_LENGTH_MULTIPLE

    def pad_row(values: Int64Array, padding: int) -> Int64Array:
        row = np.full((1, packed_length), padding)
        row[0, : len(values)] = values
        return row

    return {
        "source": pad_row(inputs["source"][is_token], padding=0),
        SOURCE_POSITIONS_INPUT: pad_row(inputs[SOURCE_POSITIONS_INPUT][is_token], padding=0),
        "source_slots": pad_row(inputs["source_slots"][is_token], padding=NO_SLOT),
        "lengths": pad_row(lengths, padding=0),
    }
