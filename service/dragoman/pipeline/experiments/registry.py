"""The running experiments. Finds the assignment of a request or of a feedback token."""

import re
import reprlib
from collections.abc import Iterator, Mapping

from dragoman.bundle.registry import BundleRegistry
from dragoman.config.limits import MAX_CALLER_KEY_BYTES
from dragoman.config.settings import ExperimentSettings
from dragoman.errors import InvalidArgument, UnknownModel
from dragoman.pipeline.experiments.experiment import (
    NO_COHORT_LABEL,
    STUDY_COHORT_LABEL,
    Assignment,
    Experiment,
)
from dragoman.v1 import translation_pb2 as pb

FEEDBACK_TOKEN_PATTERN = re.compile(
    r"(?P<experiment>[^/]+)/(?P<version>[0-9a-f]+)"
    rf"/(?P<cohort>{NO_COHORT_LABEL}|{STUDY_COHORT_LABEL}|[0-9]{{1,4}})/[0-9a-f]{{1,32}}"
)


class ExperimentRegistry:
    def __init__(
        self, settings_by_name: Mapping[str, ExperimentSettings], bundles: BundleRegistry
    ) -> None:
        """Raises InvalidArgument if an arm names a model or a search that cannot run."""
        self._experiments: dict[str, Experiment] = {}
        self._default_experiment: Experiment | None = None
        for name, settings in settings_by_name.items():
            self._experiments[name] = Experiment(name, settings, bundles)
            if settings.default:
                self._default_experiment = self._experiments[name]

    def __iter__(self) -> Iterator[Experiment]:
        return iter(self._experiments.values())

    def assign_request(self, request: pb.TranslateRequest) -> Assignment | None:
        """Assign `request` in the experiment that it names, or else in the default one.

        The default experiment takes only requests that choose neither a model nor a search.
        """
        if len(request.caller_key.encode()) > MAX_CALLER_KEY_BYTES:
            raise InvalidArgument(f"may have {MAX_CALLER_KEY_BYTES} bytes", "caller_key")
        chooses_model_or_search = request.model or request.decoding.ByteSize()
        if request.experiment:
            if chooses_model_or_search:
                raise InvalidArgument(
                    "it chooses the model and the search, so leave out model and decoding",
                    "experiment",
                )
            assignment = self._get_experiment(request.experiment).assign_caller(request.caller_key)
            return assignment._replace(is_study=request.study)
        if chooses_model_or_search or request.study or not self._default_experiment:
            return None
        try:
            self._default_experiment.resolve_common_query(request)
        except InvalidArgument:  # A model outside the experiment may still serve it.
            return None
        return self._default_experiment.assign_caller(request.caller_key)

    def find_assignment(self, feedback_token: str) -> Assignment | None:
        """Return None for test traffic, or a version that is not running and so has no labels."""
        if match := FEEDBACK_TOKEN_PATTERN.fullmatch(feedback_token):
            experiment = self._experiments.get(match["experiment"])
            if not experiment or experiment.version != match["version"]:
                return None
            if match["cohort"] == STUDY_COHORT_LABEL:
                return None
            cohort = None if match["cohort"] == NO_COHORT_LABEL else int(match["cohort"])
            if cohort is None or cohort < experiment.cohort_count:
                return experiment.assign_cohort(cohort)
        raise InvalidArgument("is not a token from a response's assignment", "feedback_token")

    def _get_experiment(self, name: str) -> Experiment:
        if name not in self._experiments:
            names = ", ".join(self._experiments) or "none; they are set in a server's configuration"
            raise UnknownModel(f"no experiment is called {reprlib.repr(name)}; there are {names}")
        return self._experiments[name]
