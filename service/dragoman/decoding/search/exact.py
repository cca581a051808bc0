"""Exact search: finds the most probable output by depth-first branch and bound.

From Stahlberg and Byrne (2019), "On NMT Search Errors and Model Errors: Cat Got Your Tongue?".

Log-probability never increases as a prefix grows, so a prefix that is already less probable than
some finished hypothesis can be pruned. A beam search provides the first such lower bound. A
depth-first search then extends every prefix that is still above the bound. The paper extends one
prefix at a time, whereas this extends the deepest MAX_ROWS_PER_STEP together. It therefore holds
at most MAX_ROWS_PER_STEP nodes of each depth, whatever `max_expansions` is.
"""

from dataclasses import replace

import numpy as np

from dragoman.arrays import Float32Array, Int64Array, StructuredArray
from dragoman.decoding.params import BeamParams, ExactParams
from dragoman.decoding.prefix_tree import PrefixTree, add_child_node, release_nodes
from dragoman.decoding.search.base import (
    OVERHEAD_NODE_COUNT,
    DecodeCost,
    DecodeRequest,
    FinishedHypothesis,
    SearchResult,
    SearchStrategy,
)
from dragoman.decoding.search.beam import BeamSearch
from dragoman.jit.decorators import kernel

MAX_ROWS_PER_STEP = 64
# A prefix that is waiting to be extended. It has no node yet, and holds a reference to its parent.
PENDING_PREFIX_DTYPE = np.dtype(
    [
        ("total_score", np.float64),  # Cumulative, over the whole prefix.
        ("parent", np.int64),
        ("token", np.int64),
        ("log_probability", np.float32),  # Of "token" alone.
        ("score", np.float32),  # Of "token" alone.
    ]
)


class ExactSearch(SearchStrategy[ExactParams]):
    """Runs each sequence in two phases: a beam search, and then a depth-first search.

    The frontier has the rows of the beam searches first, and then those of each depth-first one.
    """

    def __init__(self, tree: PrefixTree, eos_id: int, max_sequences: int) -> None:
        super().__init__(tree, eos_id, max_sequences)
        self._beam_search = BeamSearch(tree, eos_id, max_sequences)
        # Both are keyed by sequence index. The first has (encoder node, max_expansions).
        self._sequences_in_beam_phase: dict[int, tuple[int, int]] = {}
        self._depth_first_searches: dict[int, _DepthFirstSearch] = {}

    @staticmethod
    def estimate_cost(request: DecodeRequest[ExactParams]) -> DecodeCost:
        max_expansions = request.search_params.max_expansions
        beam_cost = BeamSearch.estimate_cost(_create_beam_request(request))
        max_depth_first_nodes = min(
            max_expansions + OVERHEAD_NODE_COUNT,
            DecodeCost.from_row_count(MAX_ROWS_PER_STEP, request).max_nodes,
        )
        depth_first_step_count = max_expansions // MAX_ROWS_PER_STEP
        return DecodeCost(
            max_rows=MAX_ROWS_PER_STEP,
            max_nodes=beam_cost.max_nodes + max_depth_first_nodes,
            max_expansions=beam_cost.max_expansions + max_expansions,
            weighted_step_count=beam_cost.weighted_step_count + depth_first_step_count,
            # The stack of pending prefixes, and its copy during a push.
            extra_bytes=2 * max_expansions * PENDING_PREFIX_DTYPE.itemsize,
        )

    def add_sequence(
        self, sequence_index: int, encoder_node: int, request: DecodeRequest[ExactParams]
    ) -> None:
        max_expansions = request.search_params.max_expansions
        self._sequences_in_beam_phase[sequence_index] = (encoder_node, max_expansions)
        self._beam_search.add_sequence(sequence_index, encoder_node, _create_beam_request(request))
        self._rebuild_frontier()

    def advance_frontier(
        self, log_probabilities: Float32Array, scores: Float32Array
    ) -> list[SearchResult]:
        beam_row_count = len(self._beam_search.frontier)
        results = self._advance_depth_first_phase(
            log_probabilities[beam_row_count:], scores[beam_row_count:]
        )
        if beam_row_count:
            results += self._advance_beam_phase(
                log_probabilities[:beam_row_count], scores[:beam_row_count]
            )
        self._rebuild_frontier()
        return results

    def abort_sequence(self, sequence_index: int) -> None:
        if self._sequences_in_beam_phase.pop(sequence_index, None):
            self._beam_search.abort_sequence(sequence_index)
        self._depth_first_searches.pop(sequence_index, None)
        self._rebuild_frontier()

    def _advance_depth_first_phase(
        self, log_probabilities: Float32Array, scores: Float32Array
    ) -> list[SearchResult]:
        results = []
        start_row = 0
        for sequence_index, search in list(self._depth_first_searches.items()):
            rows = slice(start_row, start_row + len(search.frontier))
            start_row = rows.stop
            search.advance_frontier(log_probabilities[rows], scores[rows])
            if not len(search.frontier):
                del self._depth_first_searches[sequence_index]
                results.append(search.build_result(sequence_index))
        return results

    def _advance_beam_phase(
        self, log_probabilities: Float32Array, scores: Float32Array
    ) -> list[SearchResult]:
        """Move finished beams to the second phase, and return those that have no hypothesis."""
        empty_results = []
        for result in self._beam_search.advance_frontier(log_probabilities, scores):
            encoder_node, max_expansions = self._sequences_in_beam_phase.pop(result.sequence_index)
            if result.finished_hypotheses:
                self._depth_first_searches[result.sequence_index] = _DepthFirstSearch(
                    tree=self._tree,
                    eos_id=self._eos_id,
                    encoder_node=encoder_node,
                    max_expansions=max_expansions,
                    initial_hypothesis=result.finished_hypotheses[0],
                )
            else:
                empty_results.append(result)
        return empty_results

    def _rebuild_frontier(self) -> None:
        frontiers = [search.frontier for search in self._depth_first_searches.values()]
        self.frontier = np.concatenate([self._beam_search.frontier, *frontiers])


def _create_beam_request(request: DecodeRequest[ExactParams]) -> DecodeRequest[BeamParams]:
    beam_params = BeamParams(size=request.search_params.beam_size, length_penalty=0)
    return replace(request, search_params=beam_params)  # type: ignore[return-value, arg-type]


class _DepthFirstSearch:
    """The branch-and-bound phase of one sequence. It has finished when `frontier` is empty."""

    def __init__(
        self,
        tree: PrefixTree,
        eos_id: int,
        encoder_node: int,
        max_expansions: int,
        initial_hypothesis: FinishedHypothesis,
    ) -> None:
        self.frontier = tree.add_roots(encoder_node)
        self._tree = tree
        self._eos_id = eos_id
        self._max_expansions = max_expansions
        self._expansion_count = 0
        self._best_node, self._best_score = initial_hypothesis
        # The highest score of a prefix that was dropped only to stay within `max_expansions`.
        self._max_dropped_score = -np.inf
        # The top is at the end. Each step's entries are sorted by depth, and then by score.
        self._stack = np.empty(0, PENDING_PREFIX_DTYPE)

    @property
    def _pruning_threshold(self) -> float:
        return max(self._best_score, self._max_dropped_score)

    def advance_frontier(self, log_probabilities: Float32Array, scores: Float32Array) -> None:
        self._tree.reserve_nodes(MAX_ROWS_PER_STEP + 1)  # The next frontier, and one EOS node.
        self._expansion_count += len(self.frontier)
        self._update_best_hypothesis(log_probabilities, scores)
        self._push_and_prune(self._find_extensions(log_probabilities, scores))
        release_nodes(self._tree.nodes, self.frontier)
        self.frontier = _create_nodes(self._tree.nodes, self._stack[-MAX_ROWS_PER_STEP:])
        self._stack = self._stack[:-MAX_ROWS_PER_STEP]

    def build_result(self, sequence_index: int) -> SearchResult:
        return SearchResult(
            sequence_index,
            finished_hypotheses=[(self._best_node, self._best_score)],
            expansion_count=self._expansion_count,
            is_proved_optimal=self._best_score >= self._max_dropped_score,
        )

    def _update_best_hypothesis(
        self, log_probabilities: Float32Array, scores: Float32Array
    ) -> None:
        nodes = self._tree.nodes
        eos_id = self._eos_id
        total_scores = nodes["score"][self.frontier] + scores[:, eos_id]
        row = total_scores.argmax()
        if total_scores[row] > self._best_score:
            release_nodes(nodes, np.array([self._best_node]))
            parent = self.frontier[row]
            self._best_node = add_child_node(
                nodes, parent, eos_id, log_probabilities[row, eos_id], scores[row, eos_id]
            )
            self._best_score = float(total_scores[row])

    def _find_extensions(
        self, log_probabilities: Float32Array, scores: Float32Array
    ) -> StructuredArray:
        """Return the frontier's extensions above the pruning threshold, as pending prefixes.

        The comparison is in float32 and rounds down, so a few just below it may be included.
        """
        prefix_scores = self._tree.nodes["score"][self.frontier]
        thresholds = np.nextafter(np.float32(self._pruning_threshold - prefix_scores), -np.inf)
        rows, tokens = np.divmod(np.flatnonzero(scores > thresholds[:, None]), scores.shape[1])
        extensions = np.empty(len(rows), PENDING_PREFIX_DTYPE)
        extensions["parent"] = self.frontier[rows]
        extensions["token"] = tokens
        extensions["log_probability"] = log_probabilities[rows, tokens]
        extensions["score"] = scores[rows, tokens]
        extensions["total_score"] = prefix_scores[rows] + extensions["score"]
        return extensions

    def _push_and_prune(self, extensions: StructuredArray) -> None:
        """Push `extensions`, and keep only as many prefixes as there are expansions left."""
        nodes = self._tree.nodes
        remaining_count = self._max_expansions - self._expansion_count
        total_scores = np.concatenate([self._stack["total_score"], extensions["total_score"]])
        total_scores = total_scores[total_scores > self._pruning_threshold]
        if len(total_scores) > remaining_count:
            # This forfeits no proof: an optimum below this score could only be proved by
            # extending all these prefixes, which exceeds `max_expansions`.
            cutoff_index = -remaining_count - 1
            self._max_dropped_score = float(np.partition(total_scores, cutoff_index)[cutoff_index])
        threshold = self._pruning_threshold

        # This also drops every EOS extension, because none exceeds `_best_score`.
        extensions = extensions[extensions["total_score"] > threshold]
        depths = nodes["depth"][extensions["parent"]]
        extensions = extensions[np.lexsort((extensions["total_score"], depths))]
        np.add.at(nodes["ref_count"], extensions["parent"], 1)
        is_pruned = self._stack["total_score"] <= threshold
        if is_pruned.any():
            release_nodes(nodes, self._stack["parent"][is_pruned])
            self._stack = self._stack[~is_pruned]
        self._stack = np.concatenate([self._stack, extensions])


@kernel
def _create_nodes(nodes: StructuredArray, pending_prefixes: StructuredArray) -> Int64Array:
    """Create a node for each pending prefix, and return their indices."""
    node_indices = np.empty(len(pending_prefixes), np.int64)
    for row, prefix in enumerate(pending_prefixes):
        parent = prefix["parent"]
        node_indices[row] = add_child_node(
            nodes, parent, prefix["token"], prefix["log_probability"], prefix["score"]
        )
        nodes[parent]["ref_count"] -= 1  # The child's reference replaces the pending prefix's.
    return node_indices
