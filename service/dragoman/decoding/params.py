"""The decoding parameters of a request, with every default, range and cross-field check.

Each pydantic model mirrors a message in proto/dragoman/v1/translation.proto, which documents the
fields. Requests are converted by field name, so the names are public: do not rename them.
"""

import secrets
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from dragoman.bundle.manifest import MAX_SEQUENCE_TOKENS

# The fields of the proto's `Decoding.strategy` oneof.
STRATEGY_NAMES = ("beam", "greedy", "sample", "exact", "mbr")

MAX_BEAM_SIZE = 1000
MAX_BEAM_GROUPS = 64
MAX_SAMPLES = 1000
MAX_OUTPUT_TOKENS = MAX_SEQUENCE_TOKENS
MAX_PHRASE_CHARACTERS = 200
# Stricter limits on repetition could exhaust a vocabulary shortlist.
MIN_SHORTLIST_NGRAM_SIZE = 3
MAX_SHORTLIST_REPETITION_PENALTY = 2
# These two apply with required phrases. A beam of 4 positions several phrases poorly.
DEFAULT_CONSTRAINED_BEAM_SIZE = 10
MAX_CONSTRAINED_BEAM_SIZE = 128
DEFAULT_MBR_CANDIDATE_COUNT = 32
DEFAULT_MBR_EPSILON = 0.02
DEFAULT_SEED_BITS = 48  # A JavaScript number represents such a seed exactly.
# The default `max_length` is this multiple of the source length, plus this margin.
DEFAULT_MAX_LENGTH_RATIO = 2
DEFAULT_MAX_LENGTH_MARGIN = 10


def _require_range(minimum: float, maximum: float) -> AfterValidator:
    """Return a validator whose error names both bounds, which pydantic's own does not."""

    def check_range(value: float) -> float:
        if not minimum <= value <= maximum:
            raise ValueError(f"must be from {minimum} to {maximum}, not {value}")
        return value

    return AfterValidator(check_range)


def _check_upper_bound(
    name: str, value: int, *, maximum_name: str, maximum: int, minimum: int = 1
) -> None:
    """Raise ValueError if `value` exceeds `maximum`. `minimum` only appears in the message."""
    if value > maximum:
        raise ValueError(
            f"{name} must be from {minimum} to {maximum_name} ({maximum}), not {value}"
        )


def _check_phrase(text: str) -> str:
    if not 0 < len(text.strip()) <= MAX_PHRASE_CHARACTERS or "\0" in text:
        raise ValueError(f"must have from 1 to {MAX_PHRASE_CHARACTERS} characters, and no NUL")
    return text


PhraseText = Annotated[str, AfterValidator(_check_phrase)]
LengthPenalty = Annotated[float, _require_range(0, 5)]


class _BaseParams(BaseModel):
    model_config = ConfigDict(extra="forbid")

    def set_defaults(self, **values: object) -> None:
        """Assign those of `values` whose fields have not been set explicitly."""
        for name in values.keys() - self.model_fields_set:
            setattr(self, name, values[name])


class GreedyParams(_BaseParams):
    """Mirrors the proto's `Greedy`, which has no fields."""


class BeamParams(_BaseParams):
    """Mirrors the proto's `Beam`."""

    size: Annotated[int, _require_range(1, MAX_BEAM_SIZE)] = 4
    length_penalty: LengthPenalty = 1.0
    n_best: Annotated[int, _require_range(1, MAX_BEAM_SIZE)] = 1
    gnmt_length: bool = False
    coverage_penalty: Annotated[float, _require_range(0, 5)] = 0.0
    groups: Annotated[int, _require_range(1, MAX_BEAM_GROUPS)] = 1
    diversity_penalty: Annotated[float, _require_range(0, 100)] | None = None

    @model_validator(mode="after")
    def _resolve_dependent_fields(self) -> Self:
        _check_upper_bound("n_best", self.n_best, maximum_name="size", maximum=self.size)
        if self.size % self.groups:
            raise ValueError(f"groups must be a divisor of size ({self.size}), not {self.groups}")
        if self.groups > 1:
            self.set_defaults(diversity_penalty=1.0)
        elif self.diversity_penalty is not None:
            raise ValueError("diversity_penalty needs groups of 2 or more")
        return self


class MbrBeamParams(BeamParams):
    """Mirrors the proto's `Beam` as the source of MBR candidates, with a larger default size."""

    size: Annotated[int, _require_range(1, MAX_BEAM_SIZE)] = DEFAULT_MBR_CANDIDATE_COUNT


class SamplingParams(_BaseParams):
    """Mirrors the proto's `Sample`."""

    seed: Annotated[int, _require_range(0, 2**64 - 1)] = Field(
        default_factory=lambda: secrets.randbits(DEFAULT_SEED_BITS)
    )
    temperature: Annotated[float, _require_range(0, 10)] = 1.0
    top_k: Annotated[int, _require_range(0, 2**31 - 1)] = 0
    top_p: Annotated[float, _require_range(0, 1)] = 1.0
    epsilon: Annotated[float, _require_range(0, 1)] = 0.0
    n: Annotated[int, _require_range(1, MAX_SAMPLES)] = 1


class ExactParams(_BaseParams):
    """Mirrors the proto's `Exact`."""

    beam_size: Annotated[int, _require_range(1, 64)] = 10
    max_expansions: Annotated[int, _require_range(1, 1_000_000)] = 50_000


type SearchParams = BeamParams | SamplingParams | ExactParams


class MbrParams(_BaseParams):
    """Mirrors the proto's `Mbr`. The candidates are sampled unless `beam` is set."""

    sample: SamplingParams | None = None
    beam: MbrBeamParams | None = None
    n_best: Annotated[int, _require_range(1, MAX_SAMPLES)] = 1

    @model_validator(mode="after")
    def _resolve_dependent_fields(self) -> Self:
        if self.beam:
            self.beam.set_defaults(n_best=self.beam.size)
            candidate_count = self.beam.n_best
        else:
            self.sample = self.sample or SamplingParams()
            self.sample.set_defaults(n=DEFAULT_MBR_CANDIDATE_COUNT, epsilon=DEFAULT_MBR_EPSILON)
            candidate_count = self.sample.n
        _check_upper_bound(
            "n_best", self.n_best, maximum_name="the number of candidates", maximum=candidate_count
        )
        return self


class ConstraintParams(_BaseParams):
    """Mirrors the proto's `Constraints`."""

    prefix: str = Field("", max_length=16_384)
    required: list[PhraseText] = Field([], max_length=16)
    banned: list[PhraseText] = Field([], max_length=256)
    no_repeat_ngram_size: Annotated[int, _require_range(0, MAX_OUTPUT_TOKENS)] = 0
    repetition_penalty: Annotated[float, _require_range(1, 10)] = 1.0

    @property
    def affects_few_tokens(self) -> bool:
        """Whether a step's best allowed tokens are, in practice, among its 30 most probable."""
        has_text_constraints = self.prefix or self.required or self.banned
        return (
            not has_text_constraints
            and not 0 < self.no_repeat_ngram_size < MIN_SHORTLIST_NGRAM_SIZE
            and self.repetition_penalty <= MAX_SHORTLIST_REPETITION_PENALTY
        )


class DecodingParams(_BaseParams):
    """Mirrors the proto's `Decoding`.

    After validation, one field of STRATEGY_NAMES is set: `beam` by default. Lengths are in tokens,
    and exclude EOS.
    """

    greedy: GreedyParams | None = None
    beam: BeamParams | None = None
    sample: SamplingParams | None = None
    exact: ExactParams | None = None
    mbr: MbrParams | None = None
    min_length: Annotated[int, _require_range(0, MAX_OUTPUT_TOKENS)] = 1
    max_length: Annotated[int, _require_range(1, MAX_OUTPUT_TOKENS)] | None = None
    constraints: ConstraintParams | None = None
    exact_scores: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _set_constrained_beam_size(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Raise the default beam size if there are required phrases."""
        is_beam = fields.keys() & STRATEGY_NAMES <= {"beam"}
        if is_beam and fields.get("constraints", {}).get("required"):
            beam_fields = {"size": DEFAULT_CONSTRAINED_BEAM_SIZE} | fields.get("beam", {})
            return fields | {"beam": beam_fields}
        return fields

    @model_validator(mode="after")
    def _resolve_dependent_fields(self) -> Self:
        if not any(getattr(self, name) for name in STRATEGY_NAMES):
            self.beam = BeamParams()
        if self.is_map_search:
            # The most probable output may be the empty one, so do not exclude it by default.
            self.set_defaults(min_length=0)
        if self.max_length is not None:
            _check_upper_bound(
                "min_length",
                self.min_length,
                maximum_name="max_length",
                maximum=self.max_length,
                minimum=0,
            )
        if self.constraints:
            self._check_strategy_supports_constraints(self.constraints)
        return self

    def _check_strategy_supports_constraints(self, constraints: ConstraintParams) -> None:
        if self.exact and constraints.repetition_penalty != 1:
            raise ValueError(
                "exact search maximises the unmodified model probability, "
                "and so takes no constraints.repetition_penalty"
            )
        search_params = self.search_params
        supports_required_phrases = isinstance(search_params, ExactParams) or (
            isinstance(search_params, BeamParams)
            and not self.greedy
            and search_params.groups == 1
            and search_params.size <= MAX_CONSTRAINED_BEAM_SIZE
        )
        if constraints.required and not supports_required_phrases:
            raise ValueError(
                "constraints.required needs a beam search with one group and a size of at most "
                f"{MAX_CONSTRAINED_BEAM_SIZE}, or exact search"
            )

    @property
    def strategy_name(self) -> str:
        return next(name for name in STRATEGY_NAMES if getattr(self, name))

    @property
    def search_params(self) -> SearchParams:
        """The parameters of the SearchStrategy to run.

        Greedy search runs as a beam of size 1. MBR reranks the results of a beam or of sampling.
        """
        owner = self.mbr or self
        return owner.beam or owner.sample or self.exact or _GREEDY_BEAM_PARAMS

    @property
    def returned_hypothesis_count(self) -> int:
        """The maximum number of hypotheses that are returned for one sequence."""
        if n_best_params := self.mbr or self.beam:
            return n_best_params.n_best
        return self.sample.n if self.sample else 1

    @property
    def is_map_search(self) -> bool:
        """Whether this is maximum a posteriori (MAP) search.

        True for exact search, and for beam search with no length or coverage penalty. False for
        greedy search and sampling.
        """
        beam = self.beam
        return bool(self.exact or (beam and beam.length_penalty == beam.coverage_penalty == 0))

    def can_use_shortlist(self, max_beam_size: int) -> bool:
        """Return whether the search reads only EOS and the top `max_beam_size` allowed tokens."""
        beam = self.beam
        is_plain_beam = (
            beam and beam.size <= max_beam_size and beam.groups == 1 and not beam.coverage_penalty
        )
        keeps_most_tokens = not self.constraints or self.constraints.affects_few_tokens
        return bool(self.greedy or is_plain_beam) and keeps_most_tokens

    def compute_max_length(self, source_length: int, required_token_count: int = 0) -> int:
        """Return `max_length` if it is set, or else a default that grows with the source.

        Args:
            source_length: The number of source tokens.
            required_token_count: The number of tokens in the prefix and the required phrases.
        """
        if self.max_length is not None:
            return self.max_length
        margin = required_token_count + DEFAULT_MAX_LENGTH_MARGIN
        default_length = min(DEFAULT_MAX_LENGTH_RATIO * source_length + margin, MAX_OUTPUT_TOKENS)
        return max(self.min_length, default_length)


class RankingParams(_BaseParams):
    """Mirrors the proto's `Ranking`, which orders the candidates of a Score request."""

    length_penalty: LengthPenalty = 1.0
    own_weight: Annotated[float, _require_range(0, 1)] = 0.0


_GREEDY_BEAM_PARAMS = BeamParams(size=1, length_penalty=0)
