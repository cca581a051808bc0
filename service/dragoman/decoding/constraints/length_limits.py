"""The logits processor that every search uses: length limits and suppressed tokens."""

import numpy as np
from numpy.typing import NDArray

from dragoman.arrays import Float32Array, Int64Array, StructuredArray
from dragoman.bundle.loader import Bundle
from dragoman.jit.decorators import gil_kernel

NO_LIMIT = -1
SHORTLIST_EOS_COLUMN = 0


class LengthLimitProcessor:
    """Enforces `min_length` and `max_length`, and masks suppressed tokens, for a whole batch.

    The rows of a sequence that has no limits are not modified. Forced decoding relies on that.
    """

    def __init__(self, bundle: Bundle, max_sequences: int, returns_shortlist: bool) -> None:
        vocabulary = bundle.manifest.vocabulary
        if returns_shortlist:
            self._eos_column = SHORTLIST_EOS_COLUMN
            self._suppressed_ids = np.empty(0, np.int64)  # A shortlist contains none.
        else:
            self._eos_column = vocabulary.end
            self._suppressed_ids = np.array(vocabulary.never_written, np.int64)
        self._is_whitespace = bundle.tokenizer.whitespace_token_mask
        self._limits = np.full((max_sequences, 2), NO_LIMIT)  # Columns: min_length, max_length.

    def set_limits(self, sequence_index: int, min_length: int, max_length: int) -> None:
        """Set the sequence's inclusive limits, in tokens without EOS."""
        self._limits[sequence_index] = min_length, max_length

    def clear_limits(self, sequence_index: int) -> None:
        self._limits[sequence_index] = NO_LIMIT

    def apply_limits(
        self, nodes: StructuredArray, frontier: Int64Array, log_probabilities: Float32Array
    ) -> None:
        """Set the disallowed entries of `log_probabilities`, [len(frontier), columns], to -inf.

        EOS is disallowed below `min_length` and, unless that is 0, after a prefix that is all
        whitespace. At `max_length` only EOS is allowed, and the node's "is_truncated" records
        whether EOS was not the top token.

        Raises:
            ArithmeticError: If a row is NaN.
        """
        _apply_limits(
            nodes,
            frontier,
            log_probabilities,
            self._limits,
            self._eos_column,
            self._suppressed_ids,
            self._is_whitespace,
        )


@gil_kernel
def _apply_limits(
    nodes: StructuredArray,
    frontier: Int64Array,
    log_probabilities: Float32Array,
    limits: Int64Array,
    eos_column: int,
    suppressed_ids: Int64Array,
    is_whitespace: NDArray[np.bool_],
) -> None:
    for row, index in enumerate(frontier):
        node = nodes[index]
        scores = log_probabilities[row]
        min_length, max_length = limits[node["sequence_index"]]
        if np.isnan(scores[eos_column]):  # A softmax propagates one NaN to its whole row.
            raise ArithmeticError("the model returned a log-probability that is not finite")
        if max_length == NO_LIMIT:
            continue
        for token in suppressed_ids:
            scores[token] = -np.inf
        if node["depth"] == max_length:
            node["is_truncated"] = scores.argmax() != eos_column
            eos_score = scores[eos_column]
            scores[:] = -np.inf
            scores[eos_column] = eos_score
        elif node["depth"] < min_length or (min_length and _is_blank(nodes, index, is_whitespace)):
            scores[eos_column] = -np.inf


@gil_kernel
def _is_blank(nodes: StructuredArray, index: int, is_whitespace: NDArray[np.bool_]) -> bool:
    """Return whether every token in the prefix of node `index` is whitespace."""
    while nodes[index]["depth"] and is_whitespace[nodes[index]["token"]]:
        index = nodes[index]["parent"]
    return bool(nodes[index]["depth"] == 0)
