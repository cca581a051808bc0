"""Runs the searches of one batch, so that sequences with different strategies share a step.

The *frontier* is the array of prefix tree nodes that the model extends next, one per batch row.
The engine repeats: `get_frontier`, run the model, `advance_frontier`. Sequences can be added or
aborted between any two steps (continuous batching).
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dragoman.arrays import Float32Array, Int64Array
from dragoman.bundle.loader import Bundle
from dragoman.bundle.manifest import (
    ATTENTION_OUTPUT,
    LOG_PROBABILITIES_OUTPUT,
    SHORTLIST_LOG_PROBABILITIES_OUTPUT,
    SHORTLIST_TOKENS_OUTPUT,
)
from dragoman.decoding.constraints.constraint_processor import (
    ConstraintProcessor,
    unmask_fully_masked_rows,
)
from dragoman.decoding.constraints.length_limits import SHORTLIST_EOS_COLUMN, LengthLimitProcessor
from dragoman.decoding.constraints.repetition import RepetitionProcessor, RepetitionRule
from dragoman.decoding.params import BeamParams, ExactParams, MbrBeamParams, SamplingParams
from dragoman.decoding.prefix_tree import PrefixTree
from dragoman.decoding.results import DecodeResult, Hypothesis
from dragoman.decoding.search.base import DecodeCost, DecodeRequest, SearchResult, SearchStrategy
from dragoman.decoding.search.beam import NO_SHORTLIST, BeamSearch
from dragoman.decoding.search.exact import ExactSearch
from dragoman.decoding.search.forced import ForcedDecodingParams, ForcedSearch
from dragoman.decoding.search.mbr import rerank_by_mbr
from dragoman.decoding.search.sampling import SamplingSearch

# The strategy for each exact type of `DecodeRequest.search_params`.
SEARCH_STRATEGIES: dict[type, type[SearchStrategy[Any]]] = {
    BeamParams: BeamSearch,
    MbrBeamParams: BeamSearch,
    SamplingParams: SamplingSearch,
    ExactParams: ExactSearch,
    ForcedDecodingParams: ForcedSearch,
}


def estimate_decode_cost(request: DecodeRequest[object]) -> DecodeCost:
    return SEARCH_STRATEGIES[type(request.search_params)].estimate_cost(request)


def needs_attention(request: DecodeRequest[object]) -> bool:
    """Return whether the request's output or its search uses the model's attention weights."""
    if request.with_alignment or request.with_attention or request.with_coverage:
        return True
    return SEARCH_STRATEGIES[type(request.search_params)].needs_attention(request)


class BatchSearch:
    """The decoding state of one batch: its prefix tree, logits processors and searches.

    Args:
        bundle: The model's bundle.
        max_sequences: The exclusive upper bound on a `sequence_index`. The caller assigns the
            indices, and may reuse one after its sequence has finished or been aborted.
        returns_shortlist: Whether the model returns shortlists instead of full distributions. Every
            request must then satisfy `DecodingParams.can_use_shortlist`.
    """

    def __init__(self, bundle: Bundle, max_sequences: int, returns_shortlist: bool = False) -> None:
        self.tree = PrefixTree(bundle.manifest.length_limit)
        self.sequences_needing_attention: set[int] = set()
        self._bundle = bundle
        self._eos_id = bundle.manifest.vocabulary.end
        self._max_sequences = max_sequences
        self._length_limits = LengthLimitProcessor(bundle, max_sequences, returns_shortlist)
        self._repetition = RepetitionProcessor(max_sequences)
        self._beam_search = BeamSearch(self.tree, self._eos_id, max_sequences)
        # The other strategies are created on first use.
        self._searches: dict[type, SearchStrategy[Any]] = {BeamSearch: self._beam_search}
        # The remaining attributes hold, or are keyed by, sequence indices.
        self._requests: dict[int, DecodeRequest[object]] = {}
        self._constraint_processors: dict[int, ConstraintProcessor] = {}
        self._sequences_reporting_progress: set[int] = set()
        self._sequences_needing_eos_scores: set[int] = set()

    def get_frontier(self) -> Int64Array:
        """Return the nodes to extend in the next step, grouped by search strategy."""
        frontiers = [search.frontier for search in self._searches.values()]
        return np.concatenate(frontiers) if len(frontiers) > 1 else frontiers[0]

    def add_sequence(self, sequence_index: int, request: DecodeRequest[object]) -> int:
        """Start a search, and return its encoder node: the slot for the encoder's final state."""
        bos_id = self._bundle.manifest.vocabulary.start
        encoder_node = self.tree.add_sequence(sequence_index, bos_id)
        self._requests[sequence_index] = request
        if not isinstance(request.search_params, ForcedDecodingParams):
            self._length_limits.set_limits(sequence_index, request.min_length, request.max_length)
        if request.constraint_processor:
            self._constraint_processors[sequence_index] = request.constraint_processor
            self._repetition.set_rule(sequence_index, request.constraint_processor.repetition_rule)
        if needs_attention(request):
            self.sequences_needing_attention.add(sequence_index)
        # MBR has no stable prefix, because it selects its output after the search has finished.
        if request.on_progress and not request.mbr_params:
            self._sequences_reporting_progress.add(sequence_index)
        if request.with_eos_scores:
            self._sequences_needing_eos_scores.add(sequence_index)
        self._get_search(sequence_index).add_sequence(sequence_index, encoder_node, request)
        return encoder_node

    def advance_frontier(
        self, frontier: Int64Array, model_outputs: Mapping[str, Any]
    ) -> list[tuple[int, DecodeResult]]:
        """Advance every search by one step, and remove the sequences that finish.

        Args:
            frontier: [rows]. The result of `get_frontier`.
            model_outputs: The step graph's outputs by name, with one row per frontier node. The
                log-probabilities are modified in place.

        Returns:
            The index and the result of each finished sequence.

        Raises:
            ArithmeticError: If the model returned NaN, or a result has no finite probability.
        """
        if (attention := model_outputs.get(ATTENTION_OUTPUT)) is not None:
            self._store_attention(frontier, attention)
        if SHORTLIST_TOKENS_OUTPUT in model_outputs:
            search_results = self._advance_shortlist_beams(
                frontier,
                model_outputs[SHORTLIST_LOG_PROBABILITIES_OUTPUT],
                model_outputs[SHORTLIST_TOKENS_OUTPUT],
            )
        else:
            log_probabilities = model_outputs[LOG_PROBABILITIES_OUTPUT]
            search_results = self._advance_searches(frontier, log_probabilities)
        results = [
            (search_result.sequence_index, self._finish_sequence(search_result))
            for search_result in search_results
        ]
        if results:
            self.tree.free_sequences([sequence_index for sequence_index, _ in results])
        for sequence_index in self._sequences_reporting_progress:
            if on_progress := self._requests[sequence_index].on_progress:
                on_progress(self._get_search(sequence_index).get_stable_prefix(sequence_index))
        return results

    def abort_sequence(self, sequence_index: int) -> None:
        """Remove an unfinished sequence, and free its nodes."""
        self._get_search(sequence_index).abort_sequence(sequence_index)
        self._release_sequence(sequence_index)
        self.tree.free_sequences([sequence_index])

    def _get_search(self, sequence_index: int) -> SearchStrategy[Any]:
        strategy = SEARCH_STRATEGIES[type(self._requests[sequence_index].search_params)]
        if strategy not in self._searches:
            self._searches[strategy] = strategy(self.tree, self._eos_id, self._max_sequences)
        return self._searches[strategy]

    def _store_attention(self, frontier: Int64Array, attention: Float32Array) -> None:
        sequence_indices = self.tree.get_sequence_indices(frontier)
        is_needed = np.isin(sequence_indices, list(self.sequences_needing_attention))
        self.tree.store_attention(frontier[is_needed], attention[is_needed])

    def _advance_shortlist_beams(
        self, frontier: Int64Array, log_probabilities: Float32Array, tokens: Int64Array
    ) -> list[SearchResult]:
        """Advance the beam searches, whose only constraints with a shortlist are on repetition."""
        nodes = self.tree.nodes
        self._length_limits.apply_limits(nodes, frontier, log_probabilities)
        scores = log_probabilities
        if self._constraint_processors:
            scores = self._repetition.compute_scores(nodes, frontier, log_probabilities, tokens)
            unmask_fully_masked_rows(log_probabilities, scores, SHORTLIST_EOS_COLUMN)
        return self._beam_search.advance_frontier(log_probabilities, scores, tokens)

    def _advance_searches(
        self, frontier: Int64Array, log_probabilities: Float32Array
    ) -> list[SearchResult]:
        """Apply the logits processors, and pass each strategy the rows of its own frontier."""
        nodes = self.tree.nodes
        if self._sequences_needing_eos_scores:  # Before the length limits mask EOS.
            nodes["eos_log_probability"][frontier] = log_probabilities[:, self._eos_id]
        self._length_limits.apply_limits(nodes, frontier, log_probabilities)
        scores = log_probabilities
        if self._constraint_processors:
            scores = self._compute_constrained_scores(frontier, log_probabilities)
        search_results = []
        start_row = 0
        for search in self._searches.values():
            if row_count := len(search.frontier):
                rows = slice(start_row, start_row + row_count)
                search_results += search.advance_frontier(log_probabilities[rows], scores[rows])
                start_row += row_count
        return search_results

    def _compute_constrained_scores(
        self, frontier: Int64Array, log_probabilities: Float32Array
    ) -> Float32Array:
        scores = self._repetition.compute_scores(
            self.tree.nodes, frontier, log_probabilities, NO_SHORTLIST
        )
        for row, sequence_index in enumerate(self.tree.get_sequence_indices(frontier).tolist()):
            processor = self._constraint_processors.get(sequence_index)
            if processor and processor.has_text_constraints:
                processor.apply_text_constraints(self.tree.get_tokens(frontier[row]), scores[row])
        unmask_fully_masked_rows(log_probabilities, scores, self._eos_id)
        return scores

    def _finish_sequence(self, search_result: SearchResult) -> DecodeResult:
        request = self._requests[search_result.sequence_index]
        hypotheses = [
            self._build_hypothesis(request, eos_node, score)
            for eos_node, score in search_result.finished_hypotheses
        ]
        are_finite = all(math.isfinite(hypothesis.log_probability) for hypothesis in hypotheses)
        if not hypotheses or not are_finite:
            raise ArithmeticError(
                f"model {self._bundle.name} produced no output with a finite log-probability"
            )
        if mbr_params := request.mbr_params:
            hypotheses = rerank_by_mbr(hypotheses, self._bundle.tokenizer, mbr_params.n_best)
        self._release_sequence(search_result.sequence_index)
        return DecodeResult(
            hypotheses, search_result.expansion_count, search_result.is_proved_optimal
        )

    def _build_hypothesis(
        self, request: DecodeRequest[object], eos_node: int, score: float
    ) -> Hypothesis:
        nodes = self.tree.nodes
        path = self.tree.get_path(eos_node)  # BOS, the output tokens, EOS.
        tokens = nodes["token"][path[1:-1]].tolist()
        cumulative = nodes["log_probability"][path]

        alignment: list[tuple[int, float]] = []
        coverage: list[float] = []
        needs_token_attention = request.with_alignment or request.with_coverage
        if needs_token_attention and len(request.source_tokens[request.text_slice]) > 1:
            # Drop EOS on both axes: the source's EOS attracts attention, but aligns with no word.
            weights = self.tree.get_attention(eos_node, request.text_slice)[:-1, :-1]
            if request.with_alignment:
                source_indices = weights.argmax(1).tolist()
                alignment = list(zip(source_indices, weights.max(1).tolist(), strict=True))
            if request.with_coverage:
                coverage = weights.sum(0).tolist()

        unmet_constraints: Sequence[str] = ()
        if request.constraint_processor:
            unmet_constraints = request.constraint_processor.find_unmet_constraints(tokens)
        token_log_probabilities: Sequence[float] = ()
        if request.with_token_scores:
            token_log_probabilities = (cumulative[1:] - cumulative[:-1]).tolist()
        eos_log_probabilities: Sequence[float] = ()
        if request.with_eos_scores:
            eos_log_probabilities = nodes["eos_log_probability"][path[:-1]].tolist()
        attention: Sequence[float] = ()
        if request.with_attention:
            attention = self.tree.get_attention(eos_node, request.text_slice).ravel().tolist()

        return Hypothesis(
            tokens=tokens,
            log_probability=float(cumulative[-1]),
            score=score,
            is_truncated=bool(nodes["is_truncated"][path[-2]]),
            unmet_constraints=unmet_constraints,
            token_log_probabilities=token_log_probabilities,
            alignment=alignment,
            eos_log_probabilities=eos_log_probabilities,
            attention=attention,
            coverage=coverage,
        )

    def _release_sequence(self, sequence_index: int) -> None:
        del self._requests[sequence_index]
        if self._constraint_processors.pop(sequence_index, None):
            self._repetition.set_rule(sequence_index, RepetitionRule())
        self.sequences_needing_attention.discard(sequence_index)
        self._sequences_reporting_progress.discard(sequence_index)
        self._sequences_needing_eos_scores.discard(sequence_index)
        self._length_limits.clear_limits(sequence_index)
