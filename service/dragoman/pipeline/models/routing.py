"""Routes a request that names no model, such that adding a model never changes a route."""

from collections.abc import Iterator, Mapping
from enum import Enum, auto
from typing import NamedTuple

from dragoman.bundle.loader import Bundle
from dragoman.bundle.manifest import UNDETERMINED_PAIR
from dragoman.bundle.registry import BundleRegistry
from dragoman.bundle.tasks import (
    ModelTask,
    TaskQuery,
    find_task,
    format_supported_tasks,
    list_fallback_queries,
    normalize_query,
    require_task,
)
from dragoman.errors import InvalidArgument, UnknownModel
from dragoman.protocol.formatting import format_route_key

MAX_LISTED_CANDIDATES = 20  # A longer error could exceed gRPC's limit on trailers.

type _CapabilityKey = tuple[str, TaskQuery]  # A model's name, and a pair or task that it supports.


class RouteReason(Enum):
    """The rule of `Router` that decided a route, or AMBIGUOUS if none did."""

    CONFIGURED = auto()
    DEFAULT_MODEL = auto()
    ONLY_CANDIDATE = auto()
    INCUMBENT = auto()
    AMBIGUOUS = auto()


class ModelChoice(NamedTuple):
    bundle: Bundle
    task: ModelTask


class Route(NamedTuple):
    """The result of routing `query`.

    Attributes:
        choice: The chosen model and its task, or None if `reason` is AMBIGUOUS.
        candidates: The competing models, if `reason` is INCUMBENT or AMBIGUOUS.
    """

    query: TaskQuery
    reason: RouteReason
    choice: ModelChoice | None
    candidates: tuple[ModelChoice, ...] = ()

    @property
    def model_name(self) -> str:
        return self.choice.bundle.name if self.choice else ""

    @property
    def has_several_pairs(self) -> bool:
        """Whether the candidates match the query with different language pairs."""
        return len({str(candidate.task) for candidate in self.candidates}) > 1

    @property
    def candidate_names(self) -> list[str]:
        return list(dict.fromkeys(candidate.bundle.name for candidate in self.candidates))


class Router:
    """An immutable routing table for one registry. It opens only the bundles that a request needs.

    The first of these rules that applies decides:

    1. The `routes` entry for the pair or task.
    2. The default model, if it matches.
    3. The only model that matches. An ensemble counts only if no other model matches.
    4. Of several, the one that has supported it for longest in this process: the incumbent.
    """

    def __init__(
        self,
        registry: BundleRegistry,
        default_model: str,
        routes: Mapping[str, str],
        previous: Router | None = None,
    ) -> None:
        """Validate `routes`, and find the incumbents.

        Args:
            registry: The bundles to choose from.
            default_model: The name of the default model.
            routes: A model name for each key, such as "en-fr", "*-fr" or "summarize".
            previous: The router that this one replaces in a reload.

        Raises:
            InvalidArgument: If an entry of `routes` names a model that cannot serve it.
        """
        self.default_model = default_model
        self._registry = registry
        self._configured_choices = dict(
            self._parse_route(key, model_name) for key, model_name in routes.items()
        )
        # The reload at which each capability first appeared. At start all are equally old, and
        # this is empty.
        self._generations = self._assign_generations(previous) if previous else {}

    @property
    def has_configured_routes(self) -> bool:
        return bool(self._configured_choices)

    def choose_model(self, query: TaskQuery) -> ModelChoice:
        """Return the model and the task for `query`.

        Raises:
            UnknownModel: If no model matches.
            InvalidArgument: If the route is ambiguous.
        """
        route = self.find_route(query)
        if route.choice:
            return route.choice
        raise InvalidArgument(describe_ambiguity(route))

    def find_route(self, query: TaskQuery) -> Route:
        """Return the route of `query`, even if ambiguous. Raises UnknownModel if there is none."""
        if choice := self._find_configured_choice(query):
            return Route(query, RouteReason.CONFIGURED, choice)
        default_bundle = self._registry.get_bundle(self.default_model)
        if task := find_task(default_bundle, query):
            # The default model supplies the languages that `query` omits. That pair may be routed.
            if choice := self._find_configured_choice(_build_query(task)):
                return Route(query, RouteReason.CONFIGURED, choice)
            return Route(query, RouteReason.DEFAULT_MODEL, ModelChoice(default_bundle, task))
        return self._route_among_matches(query)

    def list_routes(self) -> list[Route]:
        """List the route of every pair and task that a model supports or `routes` names."""
        queries = {query for _, query in self._list_capability_keys()}
        queries.discard(TaskQuery(UNDETERMINED_PAIR.source, UNDETERMINED_PAIR.target))
        queries |= self._configured_choices.keys() - set(map(normalize_query, queries))
        sorted_queries = sorted(queries, key=lambda query: (query.task, query))
        return [self.find_route(query) for query in sorted_queries]

    def _parse_route(self, key: str, model_name: str) -> tuple[TaskQuery, ModelChoice]:
        source, separator, target = key.partition("-")
        if separator:
            query = TaskQuery(source.strip("*"), target.strip("*"))
        else:
            query = TaskQuery(task=key)
        try:
            bundle = self._registry.get_bundle(model_name)
            return normalize_query(query), ModelChoice(bundle, require_task(bundle, query))
        except (InvalidArgument, UnknownModel) as error:
            raise InvalidArgument(str(error), f"routes.{key}") from None

    def _find_configured_choice(self, query: TaskQuery) -> ModelChoice | None:
        """Look up the entry for exactly `query`. "fr-CA" falls back to the entry for "fr"."""
        if not self._configured_choices:
            return None
        for fallback_query in list_fallback_queries(query):
            if choice := self._configured_choices.get(fallback_query):
                # The model may have a closer pair than the entry's.
                return ModelChoice(choice.bundle, find_task(choice.bundle, query) or choice.task)
        return None

    def _route_among_matches(self, query: TaskQuery) -> Route:
        """Apply rules 3 and 4."""
        matches = self._list_matches(query)
        # If `query` has one language, a matching model's pair may be routed to another model.
        overrides = [self._find_configured_choice(_build_query(match.task)) for match in matches]
        candidates = [override or match for override, match in zip(overrides, matches, strict=True)]
        if _count_models(candidates) == 1:
            reason = RouteReason.CONFIGURED if overrides[0] else RouteReason.ONLY_CANDIDATE
            return Route(query, reason, candidates[0])
        generations = [self._get_generation(match) for match in matches]
        oldest_generation = min(generations)
        oldest_candidates = [
            candidate
            for candidate, generation in zip(candidates, generations, strict=True)
            if generation == oldest_generation
        ]
        if _count_models(oldest_candidates) == 1:
            return Route(query, RouteReason.INCUMBENT, oldest_candidates[0], tuple(candidates))
        return Route(query, RouteReason.AMBIGUOUS, choice=None, candidates=tuple(candidates))

    def _list_matches(self, query: TaskQuery) -> list[ModelChoice]:
        """List each model's first match for `query`. Ensembles are listed only as a last resort."""
        bundles = self._list_bundles()
        matches = [
            ModelChoice(bundle, task) for bundle in bundles if (task := find_task(bundle, query))
        ]
        if not matches:
            supported_tasks = format_supported_tasks(bundles)
            raise UnknownModel(f"no model supports {query}; the models support {supported_tasks}")
        return [match for match in matches if not match.bundle.members] or matches

    def _get_generation(self, choice: ModelChoice) -> int:
        return self._generations.get((choice.bundle.name, _build_query(choice.task)), 0)

    def _assign_generations(self, previous: Router) -> dict[_CapabilityKey, int]:
        """Keep the generations of `previous`, and give each new capability the next one."""
        generations = previous._generations or dict.fromkeys(previous._list_capability_keys(), 0)
        next_generation = max(generations.values(), default=0) + 1
        return {key: generations.get(key, next_generation) for key in self._list_capability_keys()}

    def _list_capability_keys(self) -> list[_CapabilityKey]:
        return [
            (bundle.name, query)
            for bundle in self._list_bundles()
            for query in _iter_supported_queries(bundle)
        ]

    def _list_bundles(self) -> list[Bundle]:
        return [self._registry.get_bundle(name) for name in self._registry.names]


def describe_ambiguity(route: Route) -> str:
    """Return a message that lists the route's candidates, and says how to choose between them."""
    names = route.candidate_names
    listed_names = ", ".join(names[:MAX_LISTED_CANDIDATES])
    if len(names) > MAX_LISTED_CANDIDATES:
        listed_names += ", and more"
    return f"several models support {route.query}: {listed_names}; {_describe_resolution(route)}"


def _describe_resolution(route: Route) -> str:
    choice = route.choice or route.candidates[0]
    route_key = str(choice.task)
    request_fields = "a model"
    if route.has_several_pairs:
        route_key = format_route_key(*normalize_query(route.query))
        if not (route.query.source_language and route.query.target_language):
            request_fields = "a model or both languages"
    return (
        f"name {request_fields} in the request, "
        f"or add an entry such as {route_key}={choice.bundle.name} to the routes setting"
    )


def _build_query(task: ModelTask) -> TaskQuery:
    """Return the query for exactly `task`."""
    if task.language_pair:
        return TaskQuery(task.language_pair.source, task.language_pair.target)
    return TaskQuery(task=task.name)


def _count_models(choices: list[ModelChoice]) -> int:
    return len({choice.bundle.name for choice in choices})


def _iter_supported_queries(bundle: Bundle) -> Iterator[TaskQuery]:
    yield from (TaskQuery(pair.source, pair.target) for pair in bundle.manifest.languages)
    yield from (TaskQuery(task=name) for name in bundle.manifest.tasks)
