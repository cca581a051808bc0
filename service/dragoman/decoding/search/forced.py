"""Forced decoding (teacher forcing): computes the log-probabilities of given target sequences.

Targets with a common prefix share its nodes, and therefore its batch rows.
"""

import math
from typing import NamedTuple

import numpy as np

from dragoman.arrays import Float32Array, Int64Array, StructuredArray
from dragoman.decoding.prefix_tree import PrefixTree, add_child_node
from dragoman.decoding.search.base import (
    OVERHEAD_NODE_COUNT,
    DecodeCost,
    DecodeRequest,
    SearchResult,
    SearchStrategy,
)
from dragoman.jit.decorators import kernel

# The preferred number of rows per sequence, if the model can score several positions in one step.
TARGET_ROWS_PER_STEP = 64
PADDING_TOKEN = -1


class ForcedDecodingParams(NamedTuple):
    """The targets to score against one source.

    Attributes:
        target_sequences: The token ids of each target, without EOS.
        is_recurrent: Whether the model is recurrent, and so scores one position per step.
    """

    target_sequences: list[list[int]]
    is_recurrent: bool

    @property
    def token_count(self) -> int:
        """The total length of the targets, including the EOS of each."""
        return sum(len(target) + 1 for target in self.target_sequences)

    @property
    def step_schedule(self) -> tuple[int, int]:
        """The number of steps, and the number of target positions that each step scores."""
        position_count = max(map(len, self.target_sequences)) + 1
        if self.is_recurrent:
            return position_count, 1
        max_positions_per_step = max(1, TARGET_ROWS_PER_STEP // len(self.target_sequences))
        step_count = math.ceil(position_count / max_positions_per_step)
        return step_count, math.ceil(position_count / step_count)


class _SequenceState(NamedTuple):
    last_step: int
    eos_nodes: list[int]  # In the order of `target_sequences`.


class ForcedSearch(SearchStrategy[ForcedDecodingParams]):
    """Builds a sequence's whole tree when it is added. The steps fill in the log-probabilities."""

    def __init__(self, tree: PrefixTree, eos_id: int, max_sequences: int) -> None:
        super().__init__(tree, eos_id, max_sequences)
        self._current_step = 0
        # The nodes that have no log-probability yet, parents first, and the step that scores each.
        self._unscored_nodes = np.empty(0, np.int64)
        self._scheduled_steps = np.empty(0, np.int64)
        self._states: dict[int, _SequenceState] = {}  # By sequence index.

    @staticmethod
    def estimate_cost(request: DecodeRequest[ForcedDecodingParams]) -> DecodeCost:
        params = request.search_params
        step_count, positions_per_step = params.step_schedule
        return DecodeCost(
            max_rows=positions_per_step * len(params.target_sequences),
            max_nodes=params.token_count + OVERHEAD_NODE_COUNT,
            max_expansions=params.token_count,
            weighted_step_count=step_count,
        )

    def add_sequence(
        self, sequence_index: int, encoder_node: int, request: DecodeRequest[ForcedDecodingParams]
    ) -> None:
        params = request.search_params
        targets = params.target_sequences
        step_count, positions_per_step = params.step_schedule

        # Sorting makes the targets that share a prefix adjacent.
        sorted_indices = sorted(range(len(targets)), key=targets.__getitem__)
        shape = (len(targets), step_count * positions_per_step)
        padded_targets = np.full(shape, PADDING_TOKEN, np.int64)
        for padded_target, index in zip(padded_targets, sorted_indices, strict=True):
            padded_target[: len(targets[index]) + 1] = [*targets[index], self._eos_id]
        [root] = self._tree.add_roots(encoder_node)
        self._tree.reserve_nodes(params.token_count)
        new_nodes, eos_nodes = _insert_targets(self._tree.nodes, root, padded_targets)

        indexed_eos_nodes = sorted(zip(sorted_indices, eos_nodes.tolist(), strict=True))
        self._states[sequence_index] = _SequenceState(
            last_step=self._current_step + step_count - 1,
            eos_nodes=[node for _, node in indexed_eos_nodes],
        )
        positions = self._tree.nodes["depth"][new_nodes].astype(np.int64) - 1
        scheduled_steps = self._current_step + positions // positions_per_step
        self._set_schedule(
            np.concatenate([self._unscored_nodes, new_nodes]),
            np.concatenate([self._scheduled_steps, scheduled_steps]),
        )

    def advance_frontier(
        self, log_probabilities: Float32Array, scores: Float32Array
    ) -> list[SearchResult]:
        is_due = self._scheduled_steps == self._current_step
        due_nodes = self._unscored_nodes[is_due]
        _set_log_probabilities(self._tree.nodes, due_nodes, self.frontier, log_probabilities)
        finished_sequences = [
            sequence_index
            for sequence_index, state in self._states.items()
            if state.last_step == self._current_step
        ]
        self._current_step += 1
        self._set_schedule(self._unscored_nodes[~is_due], self._scheduled_steps[~is_due])
        return [self._finish_sequence(sequence_index) for sequence_index in finished_sequences]

    def abort_sequence(self, sequence_index: int) -> None:
        is_kept = self._tree.get_sequence_indices(self._unscored_nodes) != sequence_index
        self._set_schedule(self._unscored_nodes[is_kept], self._scheduled_steps[is_kept])
        del self._states[sequence_index]

    def _finish_sequence(self, sequence_index: int) -> SearchResult:
        nodes = self._tree.nodes
        eos_nodes = self._states.pop(sequence_index).eos_nodes
        hypotheses = [(node, float(nodes[node]["log_probability"])) for node in eos_nodes]
        return SearchResult(sequence_index, hypotheses)

    def _set_schedule(self, unscored_nodes: Int64Array, scheduled_steps: Int64Array) -> None:
        """Replace the schedule, and set `frontier` to the parents of the nodes that are due."""
        self._unscored_nodes = unscored_nodes
        self._scheduled_steps = scheduled_steps
        due_nodes = unscored_nodes[scheduled_steps == self._current_step]
        self.frontier = _find_unique_parents(self._tree.nodes, due_nodes)


@kernel
def _insert_targets(
    nodes: StructuredArray, root: int, padded_targets: Int64Array
) -> tuple[Int64Array, Int64Array]:
    """Insert the sorted rows of `padded_targets`, [targets, positions], under `root`.

    Returns:
        The new nodes in breadth-first order, and the last node of each target.
    """
    new_nodes = np.empty(padded_targets.size, np.int64)
    node_count = 0
    last_nodes = np.full(len(padded_targets), root)
    newest_node = root
    for position in range(padded_targets.shape[1]):
        for target_index in range(len(padded_targets)):
            token = padded_targets[target_index, position]
            if token == PADDING_TOKEN:
                continue
            parent = last_nodes[target_index]
            if nodes[newest_node]["parent"] != parent or nodes[newest_node]["token"] != token:
                newest_node = add_child_node(nodes, parent, token, log_probability=0.0, score=0.0)
                new_nodes[node_count] = newest_node
                node_count += 1
            last_nodes[target_index] = newest_node
    return new_nodes[:node_count], last_nodes


@kernel
def _find_unique_parents(nodes: StructuredArray, children: Int64Array) -> Int64Array:
    """Return the parents of `children`, in order. Siblings must be adjacent."""
    parents = np.empty_like(children)
    parent_count = 0
    for child in children:
        parent = nodes[child]["parent"]
        if not parent_count or parents[parent_count - 1] != parent:
            parents[parent_count] = parent
            parent_count += 1
    return parents[:parent_count]


@kernel
def _set_log_probabilities(
    nodes: StructuredArray,
    children: Int64Array,
    frontier: Int64Array,
    log_probabilities: Float32Array,
) -> None:
    """Set the cumulative log-probabilities of `children`, whose unique parents are `frontier`."""
    row = 0
    for child in children:
        node = nodes[child]
        if frontier[row] != node["parent"]:
            row += 1
        prefix_log_probability = nodes[node["parent"]]["log_probability"]
        node["log_probability"] = prefix_log_probability + log_probabilities[row, node["token"]]
