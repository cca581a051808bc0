"""The arms of an analysis (a model with decoding parameters, or a file) and their outputs."""

from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from dragoman.protocol.formatting import convert_to_dict, format_search_method
from dragoman.v1 import translation_pb2 as pb

GNMT_LENGTH_OFFSET = 5


@dataclass(frozen=True)
class ArmDescription:
    """The provenance of an arm, as every result reports it. A file has only a name."""

    name: str
    model: str | None = None
    search_method: Annotated[str | None, Field(serialization_alias="search")] = None
    decoding: dict[str, Any] | None = None
    language_pair: Annotated[str | None, Field(serialization_alias="languages")] = None
    weights_sha256: str | None = None
    precision: str | None = None
    device: str | None = None
    parameter_count: Annotated[int | None, Field(serialization_alias="parameters")] = None
    # These two come from the model card.
    summary: str | None = None
    training: str | None = None


@dataclass(frozen=True)
class ModelArm:
    """A model with its decoding parameters.

    Attributes:
        dry_run_response: The response to a request with no texts, which has the resolved model,
            languages and decoding parameters, with every default filled in.
    """

    name: str
    model: pb.Model
    dry_run_response: pb.TranslateResponse

    @property
    def description(self) -> ArmDescription:
        response = self.dry_run_response
        return ArmDescription(
            name=self.name,
            model=response.model,
            search_method=format_search_method(response),
            decoding=convert_to_dict(response.decoding),
            language_pair="-".join(self.languages),
            weights_sha256=response.weights_sha256,
            precision=response.precision,
            device=response.device,
            parameter_count=self.model.parameters,
            summary=self.model.card.summary,
            training=self.model.card.training,
        )

    @property
    def decoding(self) -> pb.Decoding:
        return self.dry_run_response.decoding

    @property
    def is_raw(self) -> bool:
        """Whether the arm bypasses the text layer."""
        return self.dry_run_response.raw

    @property
    def source_language(self) -> str:
        return self.dry_run_response.source_language

    @property
    def target_language(self) -> str:
        return self.dry_run_response.target_language

    @property
    def languages(self) -> tuple[str, str]:
        return self.source_language, self.target_language

    @property
    def length_penalty(self) -> float:
        """The search's length penalty, or the default beam's for a search that has none."""
        if self.decoding.HasField("beam"):
            return self.decoding.beam.length_penalty
        return 0 if self.decoding.HasField("exact") else 1

    @property
    def is_constrained(self) -> bool:
        decoding = self.decoding
        has_length_limits = decoding.max_length > 0 or decoding.min_length > 1
        return decoding.HasField("constraints") or has_length_limits

    def compute_ranking_score(self, hypothesis: pb.Hypothesis) -> float:
        """Return the score that this arm's search maximizes, without any coverage penalty."""
        offset = GNMT_LENGTH_OFFSET if self.decoding.beam.gnmt_length else 0
        token_count = len(hypothesis.token_ids) + 1  # With EOS.
        length = (offset + token_count) / (offset + 1)
        return float(hypothesis.log_probability / length**self.length_penalty)

    def build_beam_decoding(self, beam_size: int) -> pb.Decoding:
        """Return this arm's decoding parameters, changed to a 1-best beam search in one group."""
        decoding = pb.Decoding()
        decoding.CopyFrom(self.decoding)
        decoding.beam.size = beam_size
        decoding.beam.length_penalty = self.length_penalty
        decoding.beam.n_best = 1
        decoding.beam.groups = 1
        decoding.beam.ClearField("diversity_penalty")
        return decoding

    def build_request(
        self, texts: list[str], decoding: pb.Decoding | None = None
    ) -> pb.TranslateRequest:
        """Build a request for `texts` that counts as analysis traffic, which alerts exclude.

        `decoding`, if given, replaces the arm's decoding parameters.
        """
        return pb.TranslateRequest(
            texts=texts,
            model=self.dry_run_response.model,
            decoding=self.decoding if decoding is None else decoding,
            source_language=self.source_language,
            target_language=self.target_language,
            raw=self.is_raw,
            study=True,
        )


class FileArm(NamedTuple):
    """The outputs of an external system, one per source."""

    name: str
    outputs: list[str]

    @property
    def description(self) -> ArmDescription:
        return ArmDescription(self.name)


@dataclass(frozen=True)
class ArmRun:
    """An arm's outputs on a dataset. Only a model has `translations` and `elapsed_seconds`."""

    arm: ModelArm | FileArm
    outputs: list[str]
    translations: list[pb.Translation] = field(default_factory=list)
    elapsed_seconds: float | None = None

    @property
    def sentences_per_second(self) -> float | None:
        return len(self.outputs) / self.elapsed_seconds if self.elapsed_seconds else None


def get_top_hypothesis(translation: pb.Translation) -> pb.Hypothesis:
    """Return the best hypothesis of a raw `translation`, or an empty one for a blank source."""
    return translation.segments[0].hypotheses[0] if translation.segments else pb.Hypothesis()
