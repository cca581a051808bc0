"""The target prefixes of a batch, as one reference-counted tree per sequence.

A node represents a prefix: that of its parent, plus one token. A node's index is also its slot in
the model's state cache (KV cache), so the tree is that cache's allocator. Hypotheses share the
state of their common ancestors, forking a beam copies nothing, and a search may extend any node to
which it holds a reference.

    encoder node (depth -1) -> root (BOS, depth 0) -> token -> ... -> EOS node

The encoder node's slot holds the encoder's final state. Its children are the roots, one per beam
group. A finished hypothesis is a node whose token is EOS.
"""

import numpy as np
from numpy.typing import NDArray

from dragoman.arrays import Float32Array, Int64Array, StructuredArray, grow_array
from dragoman.bundle.manifest import NO_SLOT
from dragoman.jit.decorators import gil_kernel

NODE_DTYPE = np.dtype(
    [
        ("log_probability", np.float64),  # Cumulative, over the whole prefix.
        ("score", np.float64),  # The same, after the logits processors.
        ("eos_log_probability", np.float32),  # Of EOS as the next token. Set only on request.
        ("parent", np.int32),
        ("token", np.int32),
        ("depth", np.int32),  # 0 for a root.
        ("sequence_index", np.int32),
        ("ref_count", np.int32),  # One per child, plus the references that a search holds.
        ("group", np.int16),  # The index of its root among the sequence's roots.
        ("is_truncated", np.bool_),  # EOS was forced after it, and was not the top token.
    ],
    align=True,
)
# Free nodes form a stack that is linked through "parent", so that the next slot to be allocated is
# the one most recently in the CPU's cache. This sentinel node is never allocated: its "parent" is
# the top of the stack, and its "ref_count" is the number of free nodes.
FREE_LIST_HEAD = NO_SLOT


class PrefixTree:
    """Allocates nodes, and stores their attention weights.

    Attributes:
        nodes: An array of NODE_DTYPE. `reserve_nodes`, `add_sequence` and `add_roots` may
            reallocate it, so read the attribute again after calling them.
    """

    def __init__(self, max_source_length: int) -> None:
        self.nodes: StructuredArray = np.zeros(1, NODE_DTYPE)
        # [nodes, source tokens]: the attention weights of the step that extended each node. They
        # are stored only for sequences that need them.
        self._attention = np.zeros((0, max_source_length), np.float32)

    @property
    def used_node_count(self) -> int:
        free_node_count = int(self.nodes[FREE_LIST_HEAD]["ref_count"])
        return len(self.nodes) - 1 - free_node_count

    def reserve_nodes(self, node_count: int) -> None:
        """Grow the tree if needed, so that `node_count` calls of `add_child_node` will succeed."""
        capacity = len(self.nodes)
        required_capacity = 1 + self.used_node_count + node_count
        if required_capacity > capacity:
            self.nodes = grow_array(self.nodes, max(required_capacity, 2 * capacity))
            _free_nodes_from(self.nodes, capacity)

    def add_sequence(self, sequence_index: int, bos_id: int) -> int:
        """Create and return the sequence's encoder node, which lives until `free_sequences`."""
        self.reserve_nodes(1)
        return _add_encoder_node(self.nodes, sequence_index, bos_id)

    def add_roots(self, encoder_node: int, root_count: int = 1) -> Int64Array:
        """Create and return `root_count` empty prefixes. The caller holds a reference to each."""
        self.reserve_nodes(root_count)
        return _add_roots(self.nodes, encoder_node, root_count)

    def free_sequences(self, sequence_indices: list[int]) -> None:
        """Free every node of these sequences, in one pass over the tree."""
        is_freed = np.zeros(max(sequence_indices) + 1, np.bool_)
        is_freed[sequence_indices] = True
        _free_sequences(self.nodes, is_freed)

    def get_sequence_indices(self, node_indices: Int64Array) -> Int64Array:
        return self.nodes["sequence_index"][node_indices].astype(np.int64)

    def get_path(self, node: int) -> Int64Array:
        """Return the node indices from the root to `node`, inclusive."""
        return get_node_path(self.nodes, node)

    def get_tokens(self, node: int) -> list[int]:
        """Return the prefix that `node` represents, without BOS."""
        tokens: list[int] = self.nodes["token"][self.get_path(node)[1:]].tolist()
        return tokens

    def store_attention(self, node_indices: Int64Array, attention: Float32Array) -> None:
        """Store the weights, [rows, source tokens], of the step that extends `node_indices`."""
        if len(self._attention) < len(self.nodes):
            self._attention = grow_array(self._attention, len(self.nodes))
        self._attention[node_indices, : attention.shape[1]] = attention

    def get_attention(self, node: int, source_slice: slice) -> Float32Array:
        """Return the weights, [depth, source tokens], that predicted each token of `node`."""
        return self._attention[self.get_path(node)[:-1], source_slice]

    def build_step_inputs(
        self, frontier: Int64Array, source_slots: Int64Array, source_lengths: Int64Array
    ) -> dict[str, Int64Array]:
        """Return the inputs, by name, with which the step graph extends `frontier`.

        Args:
            frontier: [rows]. The nodes to extend.
            source_slots: [sequences, source tokens]. The cache slots of each sequence's source.
            source_lengths: [sequences]. The number of source tokens.

        Returns:
            "tokens", "positions", "parents" and "slots" are [rows]. "prefix_slots" is
            [rows, max depth + 1] and "source_slots" is [rows, max source length], both padded
            with NO_SLOT.
        """
        tokens, positions, parents, prefix_slots, row_source_slots = _build_step_inputs(
            self.nodes, frontier, source_slots, source_lengths
        )
        return {
            "tokens": tokens,
            "positions": positions,
            "parents": parents,
            "prefix_slots": prefix_slots,
            "source_slots": row_source_slots,
            "slots": frontier,
        }


@gil_kernel
def add_child_node(
    nodes: StructuredArray, parent: int, token: int, log_probability: float, score: float
) -> int:
    """Create a child of `parent`, and return its index. The caller holds a reference to it.

    `log_probability` and `score` are those of `token` alone, not cumulative. The capacity must
    have been reserved with `PrefixTree.reserve_nodes`.
    """
    index = _allocate_node(nodes)
    node = nodes[index]
    parent_node = nodes[parent]
    parent_node["ref_count"] += 1
    node["log_probability"] = parent_node["log_probability"] + log_probability
    node["score"] = parent_node["score"] + score
    node["parent"] = parent
    node["token"] = token
    node["depth"] = parent_node["depth"] + 1
    node["sequence_index"] = parent_node["sequence_index"]
    node["group"] = parent_node["group"]
    return index


@gil_kernel
def release_nodes(nodes: StructuredArray, node_indices: Int64Array) -> None:
    """Drop one reference to each node, and free the nodes and ancestors that have none left."""
    for index in node_indices:
        while index != NO_SLOT:
            node = nodes[index]
            node["ref_count"] -= 1
            if node["ref_count"]:
                break
            parent = node["parent"]
            _free_node(nodes, index)
            index = parent


@gil_kernel
def _allocate_node(nodes: StructuredArray) -> int:
    index: int = nodes[FREE_LIST_HEAD]["parent"]
    assert index != FREE_LIST_HEAD, "the prefix tree has no free node: call reserve_nodes first"
    nodes[FREE_LIST_HEAD]["parent"] = nodes[index]["parent"]
    nodes[FREE_LIST_HEAD]["ref_count"] -= 1
    nodes[index]["ref_count"] = 1
    nodes[index]["is_truncated"] = False
    return index


@gil_kernel
def _free_node(nodes: StructuredArray, index: int) -> None:
    nodes[index]["parent"] = nodes[FREE_LIST_HEAD]["parent"]
    nodes[index]["ref_count"] = 0
    nodes[FREE_LIST_HEAD]["parent"] = index
    nodes[FREE_LIST_HEAD]["ref_count"] += 1


@gil_kernel
def _free_nodes_from(nodes: StructuredArray, start_index: int) -> None:
    for index in range(len(nodes) - 1, start_index - 1, -1):
        _free_node(nodes, index)


@gil_kernel
def _free_sequences(nodes: StructuredArray, is_freed: NDArray[np.bool_]) -> None:
    for index in range(len(nodes) - 1, FREE_LIST_HEAD, -1):
        node = nodes[index]
        sequence_index = node["sequence_index"]
        if sequence_index < len(is_freed) and is_freed[sequence_index] and node["ref_count"]:
            _free_node(nodes, index)


@gil_kernel
def _add_encoder_node(nodes: StructuredArray, sequence_index: int, bos_id: int) -> int:
    index = _allocate_node(nodes)
    node = nodes[index]
    node["log_probability"] = 0
    node["score"] = 0
    node["parent"] = NO_SLOT
    node["token"] = bos_id  # The roots copy it.
    node["depth"] = -1
    node["sequence_index"] = sequence_index
    return index


@gil_kernel
def _add_roots(nodes: StructuredArray, encoder_node: int, root_count: int) -> Int64Array:
    roots = np.empty(root_count, np.int64)
    bos_id = nodes[encoder_node]["token"]
    for group in range(root_count):
        roots[group] = add_child_node(nodes, encoder_node, bos_id, log_probability=0.0, score=0.0)
        nodes[roots[group]]["group"] = group
    return roots


@gil_kernel
def get_node_path(nodes: StructuredArray, index: int) -> Int64Array:
    """Return the node indices from the root to node `index`, inclusive."""
    path = np.empty(nodes[index]["depth"] + 1, np.int64)
    for depth in range(len(path) - 1, -1, -1):
        path[depth] = index
        index = nodes[index]["parent"]
    return path


@gil_kernel
def _build_step_inputs(
    nodes: StructuredArray,
    frontier: Int64Array,
    source_slots: Int64Array,
    source_lengths: Int64Array,
) -> tuple[Int64Array, Int64Array, Int64Array, Int64Array, Int64Array]:
    row_count = len(frontier)
    max_depth = 0
    max_source_length = 0
    for index in frontier:
        max_depth = max(max_depth, nodes[index]["depth"])
        max_source_length = max(max_source_length, source_lengths[nodes[index]["sequence_index"]])
    tokens, positions, parents = np.empty((3, row_count), np.int64)
    prefix_slots = np.zeros((row_count, max_depth + 1), np.int64)  # Padded with NO_SLOT.
    row_source_slots = np.empty((row_count, max_source_length), np.int64)
    for row, index in enumerate(frontier):
        node = nodes[index]
        tokens[row] = node["token"]
        positions[row] = node["depth"]
        parents[row] = node["parent"]
        for position in range(node["depth"], -1, -1):
            if row and prefix_slots[row - 1, position] == index:
                # Copying the ancestors shared with the previous row is faster than following links.
                for shared_position in range(position + 1):
                    prefix_slots[row, shared_position] = prefix_slots[row - 1, shared_position]
                break
            prefix_slots[row, position] = index
            index = nodes[index]["parent"]
        sequence_slots = source_slots[node["sequence_index"]]
        row_slots = row_source_slots[row]
        for position in range(max_source_length):
            row_slots[position] = sequence_slots[position]
    return tokens, positions, parents, prefix_slots, row_source_slots
