"""Post and Vilar (2018), "Fast Lexically Constrained Decoding with Dynamic Beam Allocation".

Candidate extensions are grouped into *banks* by how many tokens of the required phrases they have
matched, and the beam is divided among the banks. A hypothesis that has incurred the cost of a
phrase therefore need not outscore those that have not.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, zip_longest

import numpy as np

from dragoman.arrays import Float32Array, Int64Array
from dragoman.decoding.constraints.constraint_processor import ConstraintProcessor
from dragoman.decoding.prefix_tree import PrefixTree

RowTokenPair = tuple[int, int]  # An index into `scores`.


def allocate_beam_to_banks(
    tree: PrefixTree,
    parents: Int64Array,
    scores: Float32Array,
    top_extensions: Iterable[RowTokenPair],
    constraint_processor: ConstraintProcessor,
    beam_size: int,
    eos_id: int,
) -> None:
    """Mask all but the allocated extensions, so that an ordinary beam step selects those.

    Args:
        tree: The tree that contains `parents`.
        parents: [rows]. The live hypotheses of one sequence.
        scores: [rows, vocabulary]. The next-token scores, which are masked in place.
        top_extensions: The extensions with the highest cumulative scores.
        constraint_processor: The sequence's constraints.
        beam_size: The maximum number of unfinished extensions to keep.
        eos_id: An extension by this token is kept only if it ranks in the first `beam_size`.
    """
    prefixes = [tree.get_tokens(node) for node in parents]
    prefix_scores = tree.nodes["score"][parents]
    candidates = {*top_extensions, *enumerate(scores.argmax(1).tolist())}
    for row, prefix in enumerate(prefixes):
        advancing_tokens = constraint_processor.find_advancing_tokens(prefix, scores[row])
        candidates.update((row, token) for token in advancing_tokens)
    allowed = [pair for pair in sorted(candidates) if scores[pair] > -np.inf]
    ranked = sorted(allowed, key=lambda pair: -(prefix_scores[pair[0]] + scores[pair]))

    banks: dict[int, list[RowTokenPair]] = defaultdict(list)
    for row, token in ranked:
        matched_count = constraint_processor.count_matched_tokens([*prefixes[row], token])
        banks[matched_count].append((row, token))
    descending_banks = [banks[matched_count] for matched_count in sorted(banks, reverse=True)]
    round_robin = [pair for pair in chain(*zip_longest(*descending_banks)) if pair]
    # The highest-scoring extension comes second. Otherwise a beam that is smaller than the number
    # of banks would have to emit its phrases immediately, regardless of where they belong.
    by_priority = list(dict.fromkeys([*round_robin[:1], *ranked[:1], *round_robin]))

    finished = [(row, token) for row, token in by_priority[:beam_size] if token == eos_id]
    unfinished = [(row, token) for row, token in by_priority if token != eos_id][:beam_size]
    allocated_scores = {pair: scores[pair] for pair in finished + unfinished}
    scores[:] = -np.inf
    for pair, score in allocated_scores.items():
        scores[pair] = score
