"""Ancestral sampling, with a temperature and with top-k, top-p and epsilon truncation.

Top-k (Fan et al. 2018), top-p (Holtzman et al. 2020) and epsilon (Hewitt et al. 2022) are each
applied as a threshold on a token's probability.

Samples with the same prefix share a node, and therefore a batch row. Each random number is a hash
of the seed, the source, the sample's index and the position, so it does not depend on the rest of
the batch (batch invariance).
"""

import hashlib
import heapq

import numpy as np

from dragoman.arrays import Float32Array, Int64Array, StructuredArray
from dragoman.decoding.params import SamplingParams
from dragoman.decoding.prefix_tree import PrefixTree, add_child_node, release_nodes
from dragoman.decoding.search.base import DecodeCost, DecodeRequest, SearchResult, SearchStrategy
from dragoman.jit.decorators import kernel, vector_kernel
from dragoman.jit.simd import exp, f32, maximum

# The parameters of one sequence's search, as the kernels read them.
SAMPLER_STATE_DTYPE = np.dtype(
    [
        ("random_key", np.uint64),
        ("temperature", np.float32),
        ("top_k", np.int32),
        ("top_p", np.float32),
        ("epsilon", np.float32),
    ]
)
# The columns of `live_samples`.
NODE_COLUMN = 0
SAMPLE_INDEX_COLUMN = 1
# A draw first selects a block of this many tokens by the blocks' sums, and then a token in it.
TOKEN_BLOCK_SIZE = 64
MIN_EXPONENT = f32(-80)  # At or below this exponent, a token's weight is 0.
# Up to this temperature, sampling is greedy: dividing by it could overflow.
MAX_GREEDY_TEMPERATURE = 1e-6


class SamplingSearch(SearchStrategy[SamplingParams]):
    """Draws `n` independent samples per sequence, and returns them in order of sample index."""

    def __init__(self, tree: PrefixTree, eos_id: int, max_sequences: int) -> None:
        super().__init__(tree, eos_id, max_sequences)
        # [unfinished samples, 2]: the node and the sample index of each, in frontier order.
        self._live_samples: Int64Array = np.empty((0, 2), np.int64)
        # The remaining attributes are indexed by sequence.
        self._states = np.zeros(max_sequences, SAMPLER_STATE_DTYPE)
        self._sample_counts: dict[int, int] = {}
        self._eos_nodes: dict[int, dict[int, int]] = {}  # The inner key is the sample index.

    @staticmethod
    def estimate_cost(request: DecodeRequest[SamplingParams]) -> DecodeCost:
        return DecodeCost.from_row_count(request.search_params.n, request)

    def add_sequence(
        self, sequence_index: int, encoder_node: int, request: DecodeRequest[SamplingParams]
    ) -> None:
        params = request.search_params
        key_material = f"{params.seed} {request.source_tokens}".encode()
        key = int.from_bytes(hashlib.blake2b(key_material, digest_size=8).digest())
        is_greedy = params.temperature <= MAX_GREEDY_TEMPERATURE
        temperature = 1 if is_greedy else params.temperature
        top_k = 1 if is_greedy else params.top_k
        self._states[sequence_index] = (key, temperature, top_k, params.top_p, params.epsilon)
        self._sample_counts[sequence_index] = params.n
        self._eos_nodes[sequence_index] = {}
        [root] = self._tree.add_roots(encoder_node)
        self.frontier = np.append(self.frontier, root)
        new_samples = [(root, sample_index) for sample_index in range(params.n)]
        self._live_samples = np.concatenate([self._live_samples, new_samples])

    def advance_frontier(
        self, log_probabilities: Float32Array, scores: Float32Array
    ) -> list[SearchResult]:
        self._tree.reserve_nodes(len(self._live_samples))
        self.frontier, self._live_samples, finished_samples = _advance_samples(
            self._tree.nodes,
            self._states,
            self.frontier,
            self._live_samples,
            log_probabilities,
            scores,
            self._eos_id,
        )
        results = []
        for sequence_index, sample_index, eos_node in finished_samples:
            eos_nodes = self._eos_nodes[sequence_index]
            eos_nodes[sample_index] = eos_node
            if len(eos_nodes) == self._sample_counts[sequence_index]:
                results.append(self._finish_sequence(sequence_index))
        return results

    def abort_sequence(self, sequence_index: int) -> None:
        is_node_kept = self._tree.get_sequence_indices(self.frontier) != sequence_index
        self.frontier = self.frontier[is_node_kept]
        sample_nodes = self._live_samples[:, NODE_COLUMN]
        is_sample_kept = self._tree.get_sequence_indices(sample_nodes) != sequence_index
        self._live_samples = self._live_samples[is_sample_kept]
        del self._eos_nodes[sequence_index]

    def get_stable_prefix(self, sequence_index: int) -> list[int]:
        """Return the tokens that sample 0 has drawn so far, without EOS."""
        if (eos_node := self._eos_nodes[sequence_index].get(0)) is not None:
            return self._tree.get_tokens(eos_node)[:-1]
        is_first_sample = self._live_samples[:, SAMPLE_INDEX_COLUMN] == 0
        first_nodes = self._live_samples[is_first_sample, NODE_COLUMN]
        [node] = first_nodes[self._tree.get_sequence_indices(first_nodes) == sequence_index]
        return self._tree.get_tokens(node)

    def _finish_sequence(self, sequence_index: int) -> SearchResult:
        nodes = self._tree.nodes
        indexed_eos_nodes = sorted(self._eos_nodes.pop(sequence_index).items())
        hypotheses = [(node, float(nodes[node]["score"])) for _, node in indexed_eos_nodes]
        return SearchResult(sequence_index, hypotheses)


@kernel
def _advance_samples(
    nodes: StructuredArray,
    states: StructuredArray,
    frontier: Int64Array,
    live_samples: Int64Array,
    log_probabilities: Float32Array,
    scores: Float32Array,
    eos_id: int,
) -> tuple[Int64Array, Int64Array, list[tuple[int, int, int]]]:
    """Draw one token for each of `live_samples`.

    Returns:
        The next frontier; the next `live_samples`; and the (sequence index, sample index, EOS
        node) of each sample that finished.
    """
    next_frontier = np.empty(len(live_samples), np.int64)
    next_row_count = 0
    next_samples = np.empty_like(live_samples)
    next_sample_count = 0
    finished_samples = []
    block_count = (scores.shape[1] + TOKEN_BLOCK_SIZE - 1) // TOKEN_BLOCK_SIZE
    weight_blocks = np.zeros((block_count, TOKEN_BLOCK_SIZE), f32)
    start = 0
    for row, parent in enumerate(frontier):
        sequence_index = nodes[parent]["sequence_index"]
        position = nodes[parent]["depth"]
        state = states[sequence_index]
        end = start
        while end < len(live_samples) and live_samples[end, NODE_COLUMN] == parent:
            end += 1
        sample_indices = live_samples[start:end, SAMPLE_INDEX_COLUMN]
        start = end

        block_sums = _compute_weights(scores[row], state, weight_blocks)
        draws = []
        for sample_index in sample_indices:
            uniform = _generate_uniform(state["random_key"], sample_index, position)
            draws.append((_draw_token(weight_blocks, block_sums, uniform), sample_index))
        # The heap makes equal tokens adjacent. A sort would too, but is slow to compile in Numba.
        heapq.heapify(draws)
        node = -1
        previous_token = -1
        while draws:
            token, sample_index = heapq.heappop(draws)
            if token != previous_token:
                node = add_child_node(
                    nodes, parent, token, log_probabilities[row, token], scores[row, token]
                )
                previous_token = token
                if token != eos_id:
                    next_frontier[next_row_count] = node
                    next_row_count += 1
            if token == eos_id:
                finished_samples.append((sequence_index, sample_index, node))
            else:
                next_samples[next_sample_count, NODE_COLUMN] = node
                next_samples[next_sample_count, SAMPLE_INDEX_COLUMN] = sample_index
                next_sample_count += 1
    release_nodes(nodes, frontier)
    return next_frontier[:next_row_count], next_samples[:next_sample_count], finished_samples


@vector_kernel
def _compute_weights(
    scores: Float32Array, state: np.void, weight_blocks: Float32Array
) -> Float32Array:
    """Convert `scores` to unnormalized probabilities, and return the sum of each block.

    `weight_blocks`, [blocks, TOKEN_BLOCK_SIZE], receives the weights. The largest is 1, and those
    that top-k, top-p or epsilon exclude are 0.
    """
    weights = weight_blocks.reshape(-1)
    max_score = scores[0]
    for token in range(len(scores)):
        max_score = maximum(max_score, scores[token])
    inverse_temperature = f32(1) / state["temperature"]
    for token in range(len(scores)):
        exponent = (scores[token] - max_score) * inverse_temperature
        weights[token] = exp(exponent) if exponent > MIN_EXPONENT else f32(0)

    # Each truncation applies to the tokens that the previous one kept.
    threshold = f32(0)
    if state["top_k"]:
        threshold = _find_threshold(weights, threshold, f32(state["top_k"]), count_tokens=True)
    if state["top_p"] < 1:
        kept_mass = _sum_kept_weights(weights, threshold, count_tokens=False)
        required_mass = state["top_p"] * kept_mass
        threshold = _find_threshold(weights, threshold, required_mass, count_tokens=False)
    if state["epsilon"]:
        kept_mass = _sum_kept_weights(weights, threshold, count_tokens=False)
        threshold = maximum(threshold, min(state["epsilon"] * kept_mass, f32(1)))

    block_sums = np.empty(len(weight_blocks), f32)
    for block in range(len(weight_blocks)):
        total = f32(0)
        for offset in range(TOKEN_BLOCK_SIZE):
            weight = weight_blocks[block, offset]
            weight_blocks[block, offset] = weight if weight >= threshold else f32(0)
            total += weight_blocks[block, offset]
        block_sums[block] = total
    return block_sums


@kernel
def _find_threshold(
    weights: Float32Array, min_threshold: np.float32, required_sum: np.float32, count_tokens: bool
) -> np.float32:
    """Return the highest threshold in [`min_threshold`, 1] that keeps at least `required_sum`.

    It bisects, which is much faster than sorting `weights`. The bisection is over bit patterns,
    whose order as integers equals that of the positive floats.
    """
    low = np.int64(f32(min_threshold).view(np.int32))
    high = np.int64(f32(1).view(np.int32))
    while low < high:
        middle = (low + high + 1) // 2
        if _sum_kept_weights(weights, np.int32(middle).view(f32), count_tokens) >= required_sum:
            low = middle
        else:
            high = middle - 1
    return f32(np.int32(low).view(f32))


@vector_kernel
def _sum_kept_weights(
    weights: Float32Array, threshold: np.float32, count_tokens: bool
) -> np.float32:
    """Return the sum of the `weights` at or above `threshold`, or their count if `count_tokens`."""
    total = f32(0)
    for token in range(len(weights)):
        weight = weights[token]
        total += (f32(1) if count_tokens else weight) if weight >= threshold else f32(0)
    return total


@kernel
def _draw_token(weight_blocks: Float32Array, block_sums: Float32Array, uniform: float) -> int:
    """Map `uniform`, in [0, 1), to a token by inverse transform sampling."""
    block, remainder = _search_cumulative_sum(block_sums, uniform * float(block_sums.sum()))
    offset, _ = _search_cumulative_sum(weight_blocks[block], remainder)
    return block * TOKEN_BLOCK_SIZE + offset


@kernel
def _search_cumulative_sum(weights: Float32Array, value: float) -> tuple[int, float]:
    """Return the first index at which the cumulative sum of `weights` exceeds `value`.

    The second result is `value` minus the preceding weights. A zero weight is never selected.
    """
    last_nonzero_index = 0
    for index in range(len(weights)):
        if weights[index] > 0:
            if value < weights[index]:
                return index, value
            last_nonzero_index = index
            value -= weights[index]
    return last_nonzero_index, np.inf  # Rounding has made `value` exceed the total.


@kernel
def _generate_uniform(key: np.uint64, sample_index: int, position: int) -> float:
    """Return a number in [0, 1) from SplitMix64 (Steele et al. 2014), which has random access."""
    counter = np.uint64((sample_index << 32) + position)
    bits = key + counter * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits = bits ^ (bits >> np.uint64(31))
    return float(bits >> np.uint64(11)) / 2.0**53  # The top 53 bits fill a float64's significand.
