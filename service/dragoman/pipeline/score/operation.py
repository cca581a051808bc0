"""Builds a forced-decoding job from candidate translations, and ranks them by its results."""

from collections.abc import Sequence
from typing import NamedTuple

from dragoman.bundle.tasks import ModelTask
from dragoman.cancellation import raise_if_cancelled
from dragoman.config.limits import MAX_CANDIDATES_PER_SOURCE, MAX_TEXT_HYPOTHESES_PER_REQUEST
from dragoman.decoding.params import MAX_OUTPUT_TOKENS, RankingParams
from dragoman.decoding.results import DecodeResult, Hypothesis
from dragoman.decoding.search.base import DecodeRequest
from dragoman.decoding.search.forced import ForcedDecodingParams
from dragoman.decoding.search.penalties import compute_length_divisor
from dragoman.engine.job import Job
from dragoman.errors import InvalidArgument
from dragoman.runtime.model import LoadedModel
from dragoman.text.quality.flags import QualityFlag, compute_source_flags
from dragoman.text.tokenization import (
    DetokenizedOutput,
    detokenize_hypothesis,
    require_attention,
    tokenize_within_limits,
)

MAX_OWN_SCORE_MAGNITUDE = 1e100
DEFAULT_OWN_WEIGHT = 0.5  # Applies if the candidates have an `own_score`.


class ScoringCandidate(NamedTuple):
    """A translation to score, as `text` or as `tokens`. `own_score` is the caller's score of it."""

    text: str
    tokens: list[int]
    own_score: float | None


class ScoringItem(NamedTuple):
    source_text: str
    candidates: list[ScoringCandidate]


class ScoringResult(NamedTuple):
    outputs: list[DetokenizedOutput]  # In the order of the candidates.
    ranked_indices: list[int]  # Of the candidates, best first.
    flags: list[QualityFlag]
    source_pieces: list[str]  # Empty without a trace.


class ScoreOperation:
    """Run `job`, and then call `build_results`."""

    def __init__(
        self,
        items: Sequence[ScoringItem],
        model: LoadedModel,
        task: ModelTask,
        ranking: RankingParams,
        with_alignment: bool,
        with_trace: bool,
    ) -> None:
        """Tokenize `items`. Raises InvalidArgument if one exceeds a limit.

        `with_trace` adds each step's end-token probability and attention to the results.
        """
        self.ranking = ranking
        self._bundle = model.bundle
        self._items = items
        self._check_candidates([candidate for item in items for candidate in item.candidates])
        if with_alignment:
            require_attention(self._bundle, "alignment")
        self._decode_requests: list[DecodeRequest[ForcedDecodingParams]] = []
        for index, item in enumerate(items):
            field = f"items[{index}]"
            source_tokens = tokenize_within_limits(
                item.source_text, self._bundle, f"{field}.source", task
            )
            candidate_tokens = self._tokenize_candidates(item, f"{field}.candidates")
            decode_request = DecodeRequest(
                source_tokens,
                ForcedDecodingParams(candidate_tokens, model.is_recurrent),
                min_length=0,
                max_length=MAX_OUTPUT_TOKENS,
                with_token_scores=True,
                with_alignment=with_alignment,
                task_prefix_length=len(task.prefix_tokens),
                with_eos_scores=with_trace,
                with_attention=with_trace and self._bundle.manifest.has_attention,
            )
            self._decode_requests.append(decode_request)
        self.job = Job(model, self._decode_requests)

    def build_results(self) -> list[ScoringResult]:
        """Return a result per item. `job` must be done."""
        rows = zip(self._items, self._decode_requests, self.job.future.result(), strict=True)
        return [self._build_result(item, request, result) for item, request, result in rows]

    def _check_candidates(self, candidates: list[ScoringCandidate]) -> None:
        if len(candidates) > MAX_TEXT_HYPOTHESES_PER_REQUEST:
            description = (
                f"a request may have {MAX_TEXT_HYPOTHESES_PER_REQUEST} candidates, "
                f"not {len(candidates)}"
            )
            raise InvalidArgument(description, "items")
        own_scores = [
            candidate.own_score for candidate in candidates if candidate.own_score is not None
        ]
        if own_scores:
            self.ranking.set_defaults(own_weight=DEFAULT_OWN_WEIGHT)
        if (own_scores or self.ranking.own_weight) and len(own_scores) < len(candidates):
            raise InvalidArgument(
                f"{len(own_scores)} of {len(candidates)} candidates have one; "
                "give it for all, or for none and with no ranking.own_weight",
                "own_score",
            )
        if not all(abs(score) < MAX_OWN_SCORE_MAGNITUDE for score in own_scores):
            raise InvalidArgument("must be a finite number", "own_score")

    def _tokenize_candidates(self, item: ScoringItem, field: str) -> list[list[int]]:
        count = len(item.candidates)
        if not 1 <= count <= MAX_CANDIDATES_PER_SOURCE:
            description = f"there must be 1 to {MAX_CANDIDATES_PER_SOURCE}, not {count}"
            raise InvalidArgument(description, field)
        return [
            self._tokenize_candidate(candidate, f"{field}[{index}]")
            for index, candidate in enumerate(item.candidates)
        ]

    def _tokenize_candidate(self, candidate: ScoringCandidate, field: str) -> list[int]:
        """Return the candidate's tokens, without the end token."""
        raise_if_cancelled()
        tokens = candidate.tokens
        if not tokens:
            return tokenize_within_limits(candidate.text, self._bundle, field)[:-1]
        if candidate.text:
            raise InvalidArgument("has both text and token_ids; give one", field)
        if len(tokens) > MAX_OUTPUT_TOKENS:
            description = f"has {len(tokens)} tokens, and the limit is {MAX_OUTPUT_TOKENS}"
            raise InvalidArgument(description, field)
        vocabulary = self._bundle.manifest.vocabulary
        if min(tokens) < 0 or max(tokens) >= vocabulary.size or vocabulary.end in tokens:
            raise InvalidArgument(
                f"must be from 0 to {vocabulary.size - 1}, "
                f"without the end token ({vocabulary.end})",
                f"{field}.token_ids",
            )
        return tokens

    def _build_result(
        self, item: ScoringItem, request: DecodeRequest[ForcedDecodingParams], result: DecodeResult
    ) -> ScoringResult:
        bundle = self._bundle
        outputs = []
        for candidate, hypothesis in zip(item.candidates, result.hypotheses, strict=True):
            raise_if_cancelled()
            scored = hypothesis._replace(score=self._compute_ranking_score(candidate, hypothesis))
            outputs.append(detokenize_hypothesis(scored, item.source_text, bundle, candidate.text))
        ranked_indices = sorted(range(len(outputs)), key=lambda i: -outputs[i].hypothesis.score)
        flags = list(compute_source_flags(bundle, request.source_tokens))
        source_pieces = []
        if request.with_eos_scores:
            text_tokens = request.source_tokens[request.text_slice]
            source_pieces = bundle.source_tokenizer.convert_ids_to_pieces(text_tokens)
        return ScoringResult(outputs, ranked_indices, flags, source_pieces)

    def _compute_ranking_score(self, candidate: ScoringCandidate, hypothesis: Hypothesis) -> float:
        """Interpolate between the length-normalized log-probability and the caller's score."""
        own_weight = self.ranking.own_weight
        divisor = compute_length_divisor(len(hypothesis.tokens) + 1, self.ranking.length_penalty, 0)
        model_term = (1 - own_weight) * hypothesis.log_probability / divisor
        return model_term + own_weight * (candidate.own_score or 0)
