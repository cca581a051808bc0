"""The interface of a search strategy, with its input and output types.

To add a search strategy, edit these files. Paths are under service/dragoman/, except in steps 1
and 8. `sampling.py` is a complete example.

1. proto/dragoman/v1/translation.proto: add a message for its parameters, and a field in the
   `strategy` oneof of `Decoding`. The field's name must be the message's name in lower case. Run
   `make stubs`.
2. decoding/params.py: add a pydantic model with the same field names, and a field for it in
   `DecodingParams`. Extend STRATEGY_NAMES, `SearchParams`, and the properties `search_params` and
   `returned_hypothesis_count`. Extend `_check_strategy_supports_constraints`
   if it handles required phrases.
3. decoding/search/<name>.py: subclass `SearchStrategy`.
4. decoding/batch_search.py: map the parameter class to the subclass in SEARCH_STRATEGIES. The
   engine needs no change. If the strategy keeps alternative hypotheses, add its parameter class to
   the `isinstance` test that sets `keeps_alternatives` in `ConstraintProcessor.__init__`
   (decoding/constraints/constraint_processor.py), for banned phrases.
5. pipeline/translate/decode_requests.py: handle the parameter class in
   `_is_within_attention_row_limit`, which decides whether attention is recorded.
   pipeline/warmup.py: add a request, so that its kernels are compiled at startup. If it has a seed,
   clear the default in pipeline/experiments/experiment.py (`_build_arm`).
6. client/__init__.py: export the message. client/requests.py: add it to `Strategy`, and to the
   error message in `translate_request`. client/chunking.py: count its rows and outputs, if it has
   more than one per sequence.
7. cli/options/decoding.py: add the `--strategy` choice and its flags. server/playground/index.html
   and server/playground/cards.js: add its name. server/playground/playground.js: add its
   parameters to `readDecoding`.
8. tests/decoding/: test it against brute force, with `FakeModel`. tests/compatibility/surface/:
   record the new public names. docs/decoding.md and CHANGELOG.md: document it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dragoman.arrays import Float32Array, Int64Array
from dragoman.decoding.constraints.constraint_processor import ConstraintProcessor
from dragoman.decoding.params import MbrParams
from dragoman.decoding.prefix_tree import PrefixTree

# The nodes of a sequence that represent no output token: its encoder node and its root.
OVERHEAD_NODE_COUNT = 2

FinishedHypothesis = tuple[int, float]  # The EOS node, and the score by which it is ranked.


@dataclass(frozen=True, eq=False, slots=True)
class DecodeRequest[Params]:
    """The source and the decoding options of one sequence.

    Attributes:
        source_tokens: The task prefix, the source text and EOS.
        search_params: The search's parameters. Their type selects the SearchStrategy.
        min_length: The minimum number of output tokens, without EOS.
        max_length: The maximum number of output tokens, without EOS.
        constraint_processor: The constraints, if any.
        mbr_params: If set, the search's hypotheses are reranked by MBR.
        with_token_scores: Fill `Hypothesis.token_log_probabilities`.
        with_alignment: Fill `Hypothesis.alignment`.
        on_progress: Called on a worker thread after each step, with the stable prefix: the tokens
            with which the first hypothesis is certain to start.
        task_prefix_length: The number of leading `source_tokens` that select the task.
        with_eos_scores: Fill `Hypothesis.eos_log_probabilities`.
        with_attention: Fill `Hypothesis.attention`.
        with_coverage: Fill `Hypothesis.coverage`.
    """

    source_tokens: list[int]
    search_params: Params
    min_length: int
    max_length: int
    constraint_processor: ConstraintProcessor | None = None
    mbr_params: MbrParams | None = None
    with_token_scores: bool = False
    with_alignment: bool = False
    on_progress: Callable[[list[int]], None] | None = None
    task_prefix_length: int = 0
    with_eos_scores: bool = False
    with_attention: bool = False
    with_coverage: bool = False

    @property
    def text_slice(self) -> slice:
        """The part of `source_tokens` after the task prefix, including EOS."""
        return slice(self.task_prefix_length, len(self.source_tokens))

    @property
    def estimated_output_length(self) -> int:
        """The tokens of the source text and of the constraints, clamped to the length limits."""
        length = len(self.source_tokens[self.text_slice])
        if self.constraint_processor:
            length += self.constraint_processor.required_token_count
        return max(self.min_length, min(self.max_length, length))


class DecodeCost(NamedTuple):
    """The resources that one DecodeRequest needs, for scheduling and admission control.

    Attributes:
        max_rows: An upper bound on its batch rows in one step.
        max_nodes: An upper bound on the prefix tree nodes that it holds at once.
        max_expansions: An upper bound on its rows, summed over all steps.
        weighted_step_count: Its expected number of decoder steps, multiplied by any slowdown per
            step, such as that of required phrases.
        extra_bytes: An upper bound on the memory that it needs outside the state cache.
    """

    max_rows: int
    max_nodes: int
    max_expansions: int
    weighted_step_count: int
    extra_bytes: int = 0

    @classmethod
    def from_row_count(cls, row_count: int, request: DecodeRequest[object]) -> DecodeCost:
        """Return the cost of `row_count` hypotheses that share no nodes and grow at every step."""
        max_step_count = request.max_length + 1  # The last step produces EOS.
        return cls(
            max_rows=row_count,
            max_nodes=row_count * (max_step_count + OVERHEAD_NODE_COUNT),
            max_expansions=row_count * max_step_count,
            weighted_step_count=request.estimated_output_length,
        )


class SearchResult(NamedTuple):
    """A finished search. BatchSearch builds a DecodeResult from it."""

    sequence_index: int
    finished_hypotheses: Sequence[FinishedHypothesis]
    expansion_count: int | None = None
    is_proved_optimal: bool | None = None


class SearchStrategy[Params](ABC):
    """A search algorithm. One instance serves all the sequences of a batch that use it.

    A sequence's result must not depend on the other sequences in the batch (batch invariance).
    A strategy should release the nodes that it discards during the search, but need not release
    those of a finished or aborted sequence: BatchSearch frees them all.

    Args:
        tree: The batch's prefix tree, which all its strategies share.
        eos_id: The token that finishes a hypothesis.
        max_sequences: The exclusive upper bound on a `sequence_index`.

    Attributes:
        frontier: The nodes that the model is to extend in the next step. `add_sequence`,
            `advance_frontier` and `abort_sequence` must each keep it up to date.
    """

    def __init__(self, tree: PrefixTree, eos_id: int, max_sequences: int) -> None:
        self.frontier: Int64Array = np.empty(0, np.int64)  # A sequence's nodes are contiguous.
        self._tree = tree
        self._eos_id = eos_id

    @staticmethod
    @abstractmethod
    def estimate_cost(request: DecodeRequest[Params]) -> DecodeCost:
        """Return the cost of `request`. The search must stay within its upper bounds."""

    @staticmethod
    def needs_attention(request: DecodeRequest[Params]) -> bool:
        """Return whether the search reads `PrefixTree.get_attention` for `request`."""
        return False

    @abstractmethod
    def add_sequence(
        self, sequence_index: int, encoder_node: int, request: DecodeRequest[Params]
    ) -> None:
        """Start a search: create its roots under `encoder_node`, and add them to `frontier`."""

    @abstractmethod
    def advance_frontier(
        self, log_probabilities: Float32Array, scores: Float32Array
    ) -> list[SearchResult]:
        """Extend the nodes of `frontier`, replace it, and return the searches that finished.

        Args:
            log_probabilities: [len(frontier), vocabulary]. The model's output, in which the
                length limits have set disallowed tokens to -inf.
            scores: The same after the request's constraints. The search selects tokens by these.
        """

    @abstractmethod
    def abort_sequence(self, sequence_index: int) -> None:
        """Remove an unfinished sequence from `frontier`, and discard its state."""

    def get_stable_prefix(self, sequence_index: int) -> list[int]:
        """Return the tokens with which the sequence's first hypothesis is certain to start."""
        return []
