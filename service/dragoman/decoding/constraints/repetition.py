"""The logits processor for the repetition penalty and the ban on repeated n-grams."""

from typing import NamedTuple

import numpy as np

from dragoman.arrays import Float32Array, Int64Array, StructuredArray
from dragoman.decoding.prefix_tree import get_node_path
from dragoman.jit.decorators import kernel

NO_COLUMN = -1


class RepetitionRule(NamedTuple):
    """One sequence's constraints on repetition. The defaults allow any.

    Attributes:
        ngram_size: No n-gram of this many tokens may occur twice, unless it is 0.
        penalty: Multiplies the log-probability of each token that is already in the output
            (Keskar et al. 2019, section 4.1).
        start_position: The number of leading output tokens that are forced, and so are exempt.
    """

    ngram_size: int = 0
    penalty: float = 1
    start_position: int = 0


RULE_DTYPE = np.dtype(
    [("ngram_size", np.int64), ("penalty", np.float32), ("start_position", np.int64)], align=True
)


class RepetitionProcessor:
    """Applies each sequence's `RepetitionRule`, for a whole batch in one kernel call."""

    def __init__(self, max_sequences: int) -> None:
        self._rules = np.array([RepetitionRule()] * max_sequences, RULE_DTYPE)

    def set_rule(self, sequence_index: int, rule: RepetitionRule) -> None:
        self._rules[sequence_index] = rule

    def compute_scores(
        self,
        nodes: StructuredArray,
        frontier: Int64Array,
        log_probabilities: Float32Array,
        shortlist_tokens: Int64Array,
    ) -> Float32Array:
        """Return a copy of `log_probabilities`, [len(frontier), columns], under the rules.

        `shortlist_tokens` has the token of each entry, or no rows if each column is a token id.
        """
        scores = log_probabilities.copy()
        _apply_rules(nodes, frontier, self._rules, log_probabilities, shortlist_tokens, scores)
        return scores


@kernel
def _apply_rules(
    nodes: StructuredArray,
    frontier: Int64Array,
    rules: StructuredArray,
    log_probabilities: Float32Array,
    shortlist_tokens: Int64Array,
    scores: Float32Array,
) -> None:
    for row, index in enumerate(frontier):
        rule = rules[nodes[index]["sequence_index"]]
        is_active = rule["ngram_size"] or rule["penalty"] != 1
        if not is_active or nodes[index]["depth"] < rule["start_position"]:
            continue
        path = get_node_path(nodes, index)[1:]
        tokens = np.empty_like(path)
        columns = np.empty_like(path)
        for position, node_index in enumerate(path):
            tokens[position] = nodes[node_index]["token"]
            columns[position] = _find_column(shortlist_tokens, row, tokens[position])
        for column in columns:
            if column != NO_COLUMN:
                scores[row, column] = log_probabilities[row, column] * rule["penalty"]
        if rule["ngram_size"]:
            _ban_repeating_tokens(tokens, columns, rule["ngram_size"] - 1, scores[row])


@kernel
def _find_column(shortlist_tokens: Int64Array, row: int, token: int) -> int:
    """Return the column of `token`'s score in `row`, or NO_COLUMN if its shortlist lacks it."""
    if not len(shortlist_tokens):
        return token
    for column in range(shortlist_tokens.shape[1]):
        if shortlist_tokens[row, column] == token:
            return column
    return NO_COLUMN


@kernel
def _ban_repeating_tokens(
    tokens: Int64Array, columns: Int64Array, context_size: int, scores: Float32Array
) -> None:
    """Mask each token that has already followed the last `context_size` of `tokens`."""
    for position in range(context_size, len(tokens)):
        is_same_context = True
        for distance in range(1, context_size + 1):
            if tokens[position - distance] != tokens[len(tokens) - distance]:
                is_same_context = False
                break
        if is_same_context and columns[position] != NO_COLUMN:
            scores[columns[position]] = -np.inf
