"""One A/B experiment. Callers are hashed into cohorts, which are allocated to arms by weight."""

import hashlib
import json
import math
import secrets
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from dragoman.bundle.loader import Bundle
from dragoman.bundle.registry import BundleRegistry
from dragoman.bundle.tasks import TaskQuery, require_task, resolve_query_languages
from dragoman.config.settings import ArmSettings, ExperimentSettings
from dragoman.errors import InvalidArgument, UnknownModel
from dragoman.mt_metrics.confidence_sequence import MIN_COHORTS_PER_ARM
from dragoman.pipeline.request_parsing import parse_decoding, parse_json_message, parse_task_query
from dragoman.pipeline.response_building import convert_decoding
from dragoman.pipeline.translate.decode_requests import check_decoding_is_supported
from dragoman.protocol.formatting import convert_to_dict
from dragoman.text.tokenization import require_attention
from dragoman.v1 import translation_pb2 as pb

MIN_COHORT_COUNT = 200  # There are more if the smallest arm needs them.
NO_COHORT_LABEL = "none"  # For a request without a `caller_key`.
STUDY_COHORT_LABEL = "study"  # In the feedback token of test traffic.
TOKEN_NONCE_BYTES = 8  # Makes each feedback token unique, so that it is rated only once.
VERSION_LENGTH = 12


@dataclass(frozen=True, eq=False)
class Arm:
    """A model and a search.

    Attributes:
        decoding: With its defaults filled in, except for a seed, which each request draws.
        cohorts: The cohorts that it serves. It is empty for a shadow arm.
        hypothesis_count: Hypotheses per segment.
    """

    name: str
    bundle: Bundle
    decoding: pb.Decoding
    cohorts: range
    hypothesis_count: int

    @property
    def is_shadow(self) -> bool:
        return not self.cohorts


class Experiment:
    """An A/B experiment.

    Its `version` is a hash of each arm's name, `weights_sha256`, decoding parameters and cohorts.
    """

    def __init__(self, name: str, settings: ExperimentSettings, bundles: BundleRegistry) -> None:
        self.name = name
        cohorts_by_arm = _allocate_cohorts([arm for arm in settings.arms if not arm.shadow])
        self.cohort_count = sum(map(len, cohorts_by_arm.values()))
        self.arms: list[Arm] = []
        for index, arm in enumerate(settings.arms):
            try:
                self.arms.append(_build_arm(arm, cohorts_by_arm.get(arm.name, range(0)), bundles))
            except (InvalidArgument, UnknownModel) as error:
                raise InvalidArgument(str(error), f"experiments.{name}.arms.{index}") from None
        self.live_arms = [arm for arm in self.arms if not arm.is_shadow]
        self.shadow_arms = [arm for arm in self.arms if arm.is_shadow]
        self.version = _compute_version(self.arms)

    def assign_caller(self, caller_key: str) -> Assignment:
        """Assign an arm by the hash of `caller_key`.

        The hash omits the version, so that replacing a model keeps callers in their arm.
        """
        if not caller_key:
            return self.assign_cohort(None)
        digest = hashlib.sha256(f"{self.name}\0{caller_key}".encode()).digest()
        return self.assign_cohort(int.from_bytes(digest[:8]) * self.cohort_count >> 64)

    def assign_cohort(self, cohort: int | None) -> Assignment:
        """A request with no cohort gets the first arm, which is the control."""
        arm = next(arm for arm in self.live_arms if (cohort or 0) in arm.cohorts)
        return Assignment(self, arm, cohort)

    def resolve_common_query(self, request: pb.TranslateRequest) -> TaskQuery:
        """Return the task and languages of `request`, as every arm will get them.

        Raises InvalidArgument if any live arm cannot serve it, as the arms' traffic would differ.
        """
        query = resolve_query_languages(self.live_arms[0].bundle, parse_task_query(request))
        for arm in self.live_arms:
            require_task(arm.bundle, query)
            if request.alignment:
                require_attention(arm.bundle, "alignment")
            if request.brief and arm.hypothesis_count > 1:
                raise InvalidArgument(f"omits the hypotheses that {arm.name} lists", "brief")
        return query


class Assignment(NamedTuple):
    """A request's arm and cohort.

    Attributes:
        cohort: None if the request has no `caller_key`.
        is_study: Whether it is test traffic, which the experiment's results exclude.
    """

    experiment: Experiment
    arm: Arm
    cohort: int | None
    is_study: bool = False

    @property
    def labels(self) -> tuple[str, str, str]:
        """The values of the metric labels experiment, version and arm."""
        return self.experiment.name, self.experiment.version, self.arm.name

    @property
    def cohort_label(self) -> str:
        return NO_COHORT_LABEL if self.cohort is None else str(self.cohort)

    def to_proto(self) -> pb.Assignment:
        experiment, version, arm = self.labels
        cohort_label = STUDY_COHORT_LABEL if self.is_study else self.cohort_label
        token = f"{experiment}/{version}/{cohort_label}/{secrets.token_hex(TOKEN_NONCE_BYTES)}"
        return pb.Assignment(experiment=experiment, version=version, arm=arm, feedback_token=token)

    def list_shadow_assignments(self) -> list[Assignment]:
        """List the same cohort's assignment to each shadow arm. A shadow has no shadows."""
        if self.arm.is_shadow:
            return []
        return [self._replace(arm=arm) for arm in self.experiment.shadow_arms]

    def build_arm_request(self, request: pb.TranslateRequest) -> pb.TranslateRequest:
        """Return a copy of `request` with the arm's model and search."""
        query = self.experiment.resolve_common_query(request)
        arm_request = pb.TranslateRequest(decoding=self.arm.decoding)
        arm_request.MergeFrom(request)
        arm_request.model = self.arm.bundle.name
        arm_request.source_language = query.source_language
        arm_request.target_language = query.target_language
        arm_request.task = query.task
        if self.arm.is_shadow:  # Its response is discarded.
            arm_request.alignment = arm_request.token_scores = arm_request.brief = False
        return arm_request


def _allocate_cohorts(live_arms: list[ArmSettings]) -> dict[str, range]:
    """Return consecutive ranges of cohorts, by arm name, in proportion to the arms' weights."""
    total_weight = sum(arm.weight for arm in live_arms)
    fractions = [arm.weight / total_weight for arm in live_arms]
    # Both roundings allow for floating-point error in the fractions.
    cohort_count = max(MIN_COHORT_COUNT, math.ceil(round(MIN_COHORTS_PER_ARM / min(fractions), 6)))
    ends = [math.floor(cohort_count * fraction + 0.5 + 1e-6) for fraction in accumulate(fractions)]
    bounds = pairwise([0, *ends])
    return {arm.name: range(*bound) for arm, bound in zip(live_arms, bounds, strict=True)}


def _build_arm(settings: ArmSettings, cohorts: range, bundles: BundleRegistry) -> Arm:
    bundle = bundles.get_bundle(settings.model)
    configured = parse_json_message(settings.decoding, pb.Decoding)
    params = parse_decoding(configured)
    check_decoding_is_supported(bundle, require_task(bundle, TaskQuery()), params)
    decoding = convert_decoding(params)
    samplers = (decoding.sample, configured.sample), (decoding.mbr.sample, configured.mbr.sample)
    for sampler, configured_sampler in samplers:
        if sampler.HasField("seed") and not configured_sampler.HasField("seed"):
            sampler.ClearField("seed")
    return Arm(settings.name, bundle, decoding, cohorts, params.returned_hypothesis_count)


def _compute_version(arms: list[Arm]) -> str:
    definition = [
        [arm.name, arm.bundle.weights_sha256, convert_to_dict(arm.decoding), str(arm.cohorts)]
        for arm in arms
    ]
    digest = hashlib.sha256(json.dumps(definition, sort_keys=True).encode())
    return digest.hexdigest()[:VERSION_LENGTH]
