"""Beam search, which with a beam size of 1 is also greedy search.

At each step, the best `size` extensions that are not EOS stay live. An EOS extension becomes a
finished hypothesis if it ranks among the best `size` of all extensions. The search stops once
`size` hypotheses have finished, unless a live one leads them all by EARLY_STOPPING_MARGIN. Without
that exception, a confident model would fill the rest of the beam with improbable EOS extensions,
and its output would stop mid-sentence.

With `groups` (Vijayakumar et al. 2016, "Diverse Beam Search"), each group is a separate beam. The
groups select in order, and a token ranks lower by `diversity_penalty` for each hypothesis of an
earlier group that selected it in the same step.
"""

import heapq
from collections import Counter

import numpy as np

from dragoman.arrays import Float32Array, Int64Array, StructuredArray
from dragoman.decoding.constraints.beam_allocation import allocate_beam_to_banks
from dragoman.decoding.constraints.constraint_processor import (
    CONSTRAINT_VIOLATION_PENALTY,
    ConstraintProcessor,
)
from dragoman.decoding.params import MAX_BEAM_GROUPS, BeamParams
from dragoman.decoding.prefix_tree import PrefixTree, add_child_node, release_nodes
from dragoman.decoding.search.base import (
    DecodeCost,
    DecodeRequest,
    FinishedHypothesis,
    SearchResult,
    SearchStrategy,
)
from dragoman.decoding.search.penalties import (
    GNMT_LENGTH_OFFSET,
    compute_length_divisor,
    compute_log_coverage,
)
from dragoman.jit.decorators import kernel, vector_kernel

# The state of one sequence's search, as the kernels read it.
BEAM_STATE_DTYPE = np.dtype(
    [
        ("group_size", np.int64),
        ("length_penalty", np.float64),
        ("length_offset", np.int64),
        ("diversity_penalty", np.float64),
        ("max_length", np.int64),
        ("needs_only_best", np.bool_),  # The search may stop once "best_score" is unbeatable.
        ("best_score", np.float64),  # Of the finished hypotheses, after length normalization.
        ("finished_counts", np.int32, (MAX_BEAM_GROUPS,)),
        (
            "best_unnormalized_scores",
            np.float64,
            (MAX_BEAM_GROUPS,),
        ),  # Before length normalization.
    ],
    align=True,
)
EARLY_STOPPING_MARGIN = 3.0  # In log-probability: a factor of 20 in probability.
# One vectorised comparison skips a block of this many tokens if none can enter the top k.
TOKEN_BLOCK_SIZE = 64
# Beam allocation for this many (hypothesis, phrase) pairs takes about as long as a model step.
PHRASE_PAIRS_PER_STEP = 30
NO_SHORTLIST = np.empty((0, 0), np.int64)

# (cumulative score, -row, -column). The greater tuple is better, so ties favour lower indices.
ScoredExtension = tuple[float, int, int]


class BeamSearch(SearchStrategy[BeamParams]):
    """The frontier is ordered by sequence, then by group, then by rank within the group."""

    def __init__(self, tree: PrefixTree, eos_id: int, max_sequences: int) -> None:
        super().__init__(tree, eos_id, max_sequences)
        self._total_beam_size = 0
        # The remaining attributes are indexed by sequence.
        self._states = np.zeros(max_sequences, BEAM_STATE_DTYPE)
        self._requests: dict[int, DecodeRequest[BeamParams]] = {}
        self._finished: dict[int, list[FinishedHypothesis]] = {}
        self._processors_with_phrases: dict[int, ConstraintProcessor] = {}

    @staticmethod
    def estimate_cost(request: DecodeRequest[BeamParams]) -> DecodeCost:
        cost = DecodeCost.from_row_count(request.search_params.size, request)
        if not request.constraint_processor:
            return cost
        pair_count = cost.max_rows * len(request.constraint_processor.required_phrases)
        slowdown = 1 + pair_count // PHRASE_PAIRS_PER_STEP
        return cost._replace(weighted_step_count=cost.weighted_step_count * slowdown)

    @staticmethod
    def needs_attention(request: DecodeRequest[BeamParams]) -> bool:
        return request.search_params.coverage_penalty > 0

    def add_sequence(
        self, sequence_index: int, encoder_node: int, request: DecodeRequest[BeamParams]
    ) -> None:
        params = request.search_params
        self._states[sequence_index] = (
            params.size // params.groups,  # group_size
            params.length_penalty,
            GNMT_LENGTH_OFFSET if params.gnmt_length else 0,  # length_offset
            params.diversity_penalty or 0,
            request.max_length,
            params.n_best == params.groups == 1 and not params.coverage_penalty,  # needs_only_best
            -np.inf,  # best_score
            0,  # finished_counts
            -np.inf,  # best_unnormalized_scores
        )
        self._requests[sequence_index] = request
        self._finished[sequence_index] = []
        if request.constraint_processor and request.constraint_processor.required_phrases:
            self._processors_with_phrases[sequence_index] = request.constraint_processor
        self._total_beam_size += params.size
        roots = self._tree.add_roots(encoder_node, params.groups)
        self.frontier = np.concatenate([self.frontier, roots])

    def advance_frontier(
        self,
        log_probabilities: Float32Array,
        scores: Float32Array,
        shortlist_tokens: Int64Array = NO_SHORTLIST,
    ) -> list[SearchResult]:
        """See SearchStrategy. With shortlists, `shortlist_tokens` has the token of each score."""
        for sequence_index, constraint_processor in self._processors_with_phrases.items():
            self._allocate_beam(sequence_index, constraint_processor, scores)
        # A beam can gain `size` live nodes and `size` EOS nodes in one step.
        self._tree.reserve_nodes(2 * self._total_beam_size)
        self.frontier, new_hypotheses, finished_sequences = _advance_beams(
            self._tree.nodes,
            self._states,
            self.frontier,
            log_probabilities,
            scores,
            shortlist_tokens,
            self._eos_id,
            self._total_beam_size,
        )
        for sequence_index, eos_node, score in new_hypotheses:
            request = self._requests[sequence_index]
            if coverage_penalty := request.search_params.coverage_penalty:
                attention = self._tree.get_attention(eos_node, request.text_slice)
                score += coverage_penalty * compute_log_coverage(attention)
            self._finished[sequence_index].append((eos_node, score))
        results = []
        for sequence_index in finished_sequences:
            results.append(SearchResult(sequence_index, self._select_n_best(sequence_index)))
            self._release_sequence(sequence_index)
        return results

    def abort_sequence(self, sequence_index: int) -> None:
        is_kept = self._tree.get_sequence_indices(self.frontier) != sequence_index
        self.frontier = self.frontier[is_kept]
        self._release_sequence(sequence_index)

    def get_stable_prefix(self, sequence_index: int) -> list[int]:
        """Return the common prefix of the live hypotheses and the best finished one."""
        live_nodes = self.frontier[self._tree.get_sequence_indices(self.frontier) == sequence_index]
        best_finished_nodes = [node for node, _ in self._select_n_best(sequence_index)[:1]]
        prefixes = map(self._tree.get_tokens, [*live_nodes, *best_finished_nodes])
        stable_prefix = []
        for tokens_at_position in zip(*prefixes, strict=False):
            if len(set(tokens_at_position)) > 1:
                break
            stable_prefix.append(tokens_at_position[0])
        return stable_prefix

    def _release_sequence(self, sequence_index: int) -> None:
        request = self._requests.pop(sequence_index)
        self._total_beam_size -= request.search_params.size
        self._processors_with_phrases.pop(sequence_index, None)
        del self._finished[sequence_index]

    def _allocate_beam(
        self, sequence_index: int, constraint_processor: ConstraintProcessor, scores: Float32Array
    ) -> None:
        """Mask the sequence's rows of `scores` by dynamic beam allocation, for required phrases."""
        [rows] = np.nonzero(self._tree.get_sequence_indices(self.frontier) == sequence_index)
        parents = self.frontier[rows]
        sequence_scores = scores[rows[0] : rows[-1] + 1]  # A view.
        beam_size = self._requests[sequence_index].search_params.size
        extensions = _find_top_extensions(
            self._tree.nodes,
            parents,
            sequence_scores,
            beam_size,
            previous_group_nodes=parents[:0],
            diversity_penalty=0.0,
        )
        allocate_beam_to_banks(
            tree=self._tree,
            parents=parents,
            scores=sequence_scores,
            top_extensions=[
                (-negative_row, -negative_token) for _, negative_row, negative_token in extensions
            ],
            constraint_processor=constraint_processor,
            beam_size=beam_size,
            eos_id=self._eos_id,
        )

    def _select_n_best(self, sequence_index: int) -> list[FinishedHypothesis]:
        """Return up to `n_best` of the sequence's finished hypotheses, best first."""
        request = self._requests[sequence_index]
        has_groups = request.search_params.groups > 1
        hypotheses = self._finished[sequence_index]
        if has_groups:
            hypotheses = self._drop_duplicate_outputs(hypotheses)
        hypotheses = _sort_by_score(hypotheses)
        if request.constraint_processor:
            hypotheses = self._drop_violations(hypotheses) or hypotheses
        if has_groups:
            hypotheses = self._interleave_groups(hypotheses)
        return _sort_by_score(hypotheses[: request.search_params.n_best])

    def _drop_duplicate_outputs(
        self, hypotheses: list[FinishedHypothesis]
    ) -> list[FinishedHypothesis]:
        """Keep each output for the first group that finished it.

        On CUDA the scores of duplicates differ by rounding, so they must not decide the group.
        """
        first_by_tokens: dict[tuple[int, ...], FinishedHypothesis] = {}
        for node, score in hypotheses:
            first_by_tokens.setdefault(tuple(self._tree.get_tokens(node)), (node, score))
        return list(first_by_tokens.values())

    def _drop_violations(self, hypotheses: list[FinishedHypothesis]) -> list[FinishedHypothesis]:
        """Drop the hypotheses that have incurred CONSTRAINT_VIOLATION_PENALTY."""
        nodes = self._tree.nodes
        threshold = -CONSTRAINT_VIOLATION_PENALTY / 2
        return [(node, score) for node, score in hypotheses if nodes[node]["score"] > threshold]

    def _interleave_groups(self, hypotheses: list[FinishedHypothesis]) -> list[FinishedHypothesis]:
        """Reorder sorted `hypotheses`: every group's best, then every group's second, and so on."""
        counts_by_group: Counter[int] = Counter()
        ranks_by_node = {}
        for node, _ in hypotheses:
            group = self._tree.nodes[node]["group"]
            ranks_by_node[node] = counts_by_group[group]
            counts_by_group[group] += 1
        return sorted(hypotheses, key=lambda hypothesis: ranks_by_node[hypothesis[0]])


def _sort_by_score(hypotheses: list[FinishedHypothesis]) -> list[FinishedHypothesis]:
    return sorted(hypotheses, key=lambda hypothesis: -hypothesis[1])


@kernel
def _advance_beams(
    nodes: StructuredArray,
    states: StructuredArray,
    frontier: Int64Array,
    log_probabilities: Float32Array,
    scores: Float32Array,
    shortlist_tokens: Int64Array,
    eos_id: int,
    total_beam_size: int,
) -> tuple[Int64Array, list[tuple[int, int, float]], list[int]]:
    """Advance every beam by one step.

    Returns:
        The next frontier; the (sequence index, EOS node, score) of each hypothesis that finished;
        and the indices of the sequences whose search has stopped.
    """
    next_frontier = np.empty(total_beam_size, np.int64)
    live_count = 0  # The used length of `next_frontier`.
    sequence_offset = 0  # Where the current sequence starts in `next_frontier`.
    new_hypotheses = []
    finished_sequences = []
    start_row = 0
    while start_row < len(frontier):  # One group per iteration.
        sequence_index = nodes[frontier[start_row]]["sequence_index"]
        group = nodes[frontier[start_row]]["group"]
        end_row, is_last_group = _find_group_end(nodes, frontier, start_row)
        state = states[sequence_index]
        group_size = state["group_size"]
        group_offset = live_count

        extensions = _find_top_extensions(
            nodes,
            parents=frontier[start_row:end_row],
            scores=scores[start_row:end_row],
            beam_size=group_size,
            previous_group_nodes=next_frontier[sequence_offset:group_offset],
            diversity_penalty=state["diversity_penalty"],
        )
        for rank, (_, negative_row, negative_column) in enumerate(extensions):
            row = start_row - negative_row
            column = -negative_column
            token = shortlist_tokens[row, column] if len(shortlist_tokens) else column
            # EOS competes with all extensions, and any other token only with the live ones.
            better_count = rank if token == eos_id else live_count - group_offset
            if better_count >= group_size:
                continue
            node = add_child_node(
                nodes, frontier[row], token, log_probabilities[row, column], scores[row, column]
            )
            if token == eos_id:
                unnormalized_score = nodes[node]["score"]
                score = _normalize_score(state, unnormalized_score, nodes[node]["depth"])
                new_hypotheses.append((sequence_index, node, score))
                state["finished_counts"][group] += 1
                state["best_unnormalized_scores"][group] = max(
                    state["best_unnormalized_scores"][group], unnormalized_score
                )
                state["best_score"] = max(state["best_score"], score)
            else:
                next_frontier[live_count] = node
                live_count += 1

        if live_count > group_offset:
            best_live_score = nodes[next_frontier[group_offset]]["score"]
            if _should_stop_group(state, group, best_live_score):
                release_nodes(nodes, next_frontier[group_offset:live_count])
                live_count = group_offset
        if is_last_group:
            if live_count == sequence_offset:
                finished_sequences.append(sequence_index)
            sequence_offset = live_count
        start_row = end_row
    release_nodes(nodes, frontier)
    return next_frontier[:live_count], new_hypotheses, finished_sequences


@kernel
def _find_group_end(
    nodes: StructuredArray, frontier: Int64Array, start_row: int
) -> tuple[int, bool]:
    """Return the group's exclusive end row, and whether it is its sequence's last live group."""
    first_node = nodes[frontier[start_row]]
    for row in range(start_row + 1, len(frontier)):
        node = nodes[frontier[row]]
        is_next_sequence = node["sequence_index"] != first_node["sequence_index"]
        if is_next_sequence or node["group"] != first_node["group"]:
            return row, is_next_sequence
    return len(frontier), True


@kernel
def _normalize_score(state: np.void, unnormalized_score: float, length: int) -> float:
    divisor = compute_length_divisor(length, state["length_penalty"], state["length_offset"])
    return unnormalized_score / divisor


@kernel
def _should_stop_group(state: np.void, group: int, best_live_score: float) -> bool:
    if (
        state["finished_counts"][group] >= state["group_size"]
        and best_live_score < state["best_unnormalized_scores"][group] + EARLY_STOPPING_MARGIN
    ):
        return True
    # Log-probability never increases, so no live hypothesis can finish with a higher score.
    upper_bound = _normalize_score(state, best_live_score, state["max_length"] + 1)
    return bool(state["needs_only_best"] and state["best_score"] >= upper_bound)


@kernel
def _find_top_extensions(
    nodes: StructuredArray,
    parents: Int64Array,
    scores: Float32Array,
    beam_size: int,
    previous_group_nodes: Int64Array,
    diversity_penalty: float,
) -> list[ScoredExtension]:
    """Return the top `2 * beam_size` finite extensions of `parents`, best first.

    That leaves `beam_size` live ones even if every row contributes an EOS. `scores` is
    [len(parents), columns]. A token loses `diversity_penalty` for each of `previous_group_nodes`
    that ends with it.
    """
    heap = [(-np.inf, 0, 0)] * (2 * beam_size)
    threshold = -np.inf  # The lowest score in the heap.
    for row, parent in enumerate(parents):
        prefix_score = nodes[parent]["score"]
        row_scores = scores[row]
        for block_start in range(0, len(row_scores), TOKEN_BLOCK_SIZE):
            block_end = block_start + TOKEN_BLOCK_SIZE
            if block_end <= len(row_scores) and not _block_has_score_above(
                row_scores, block_start, np.float32(threshold - prefix_score)
            ):
                continue
            for column in range(block_start, min(block_end, len(row_scores))):
                total_score = prefix_score + row_scores[column]
                if total_score > threshold:
                    for node in previous_group_nodes:
                        if nodes[node]["token"] == column:
                            total_score -= diversity_penalty
                    heapq.heappushpop(heap, (total_score, -row, -column))
                    threshold = heap[0][0]
    ascending = [heapq.heappop(heap) for _ in range(len(heap))]
    return [extension for extension in ascending[::-1] if extension[0] > -np.inf]


@vector_kernel
def _block_has_score_above(scores: Float32Array, block_start: int, threshold: np.float32) -> bool:
    has_score_above = False
    for offset in range(TOKEN_BLOCK_SIZE):
        # An unsigned index avoids Numba's check for a negative one.
        has_score_above |= scores[np.uint64(block_start + offset)] > threshold
    return has_score_above
