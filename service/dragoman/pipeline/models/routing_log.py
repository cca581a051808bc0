"""Logs the routing table at start, and its changes after each reload."""

import logging
from contextlib import suppress
from typing import NamedTuple

from dragoman.bundle.tasks import TaskQuery
from dragoman.errors import UnknownModel
from dragoman.pipeline.models.routing import Route, Router, RouteReason, describe_ambiguity
from dragoman.protocol.formatting import format_route_key

REASON_DESCRIPTIONS = {
    RouteReason.CONFIGURED: "set in routes",
    RouteReason.DEFAULT_MODEL: "the default model",
    RouteReason.ONLY_CANDIDATE: "the only candidate",
}

log = logging.getLogger(__name__)


class _LogEntry(NamedTuple):
    level: int
    message: str


class RoutingLog:
    """Remembers the last routing table, so that an unchanged route is not logged again."""

    def __init__(self) -> None:
        self._entries: dict[TaskQuery, _LogEntry] = {}
        self._routed_queries: set[TaskQuery] = set()

    def log_changes(self, router: Router) -> None:
        """Log the routes that were added, changed or removed since the previous call."""
        routes = router.list_routes()
        logged_routes = routes + _list_contested_partial_routes(router, routes)
        entries = {route.query: _build_log_entry(route) for route in logged_routes}
        for query, entry in entries.items():
            if entry != self._entries.get(query):
                log.log(entry.level, "%s", entry.message)
        routed_queries = {route.query for route in routes}
        for query in sorted(self._routed_queries - routed_queries):
            log.warning("route %s: removed", format_route_key(*query))
        self._entries = entries
        self._routed_queries = routed_queries


def _list_contested_partial_routes(router: Router, routes: list[Route]) -> list[Route]:
    """List the routes of one-language queries that several pairs match, and an incumbent serves.

    A new de-fr model does not contest en-fr, but it does contest a request that names only "fr".
    """
    partial_queries = set()
    for route in routes:
        if route.query.source_language and route.query.target_language:
            partial_queries.add(TaskQuery(source_language=route.query.source_language))
            partial_queries.add(TaskQuery(target_language=route.query.target_language))
    contested_routes = []
    for query in sorted(partial_queries):
        # A configured pair may have a source language that no model lists.
        with suppress(UnknownModel):
            route = router.find_route(query)
            if route.reason is RouteReason.INCUMBENT and route.has_several_pairs:
                contested_routes.append(route)
    return contested_routes


def _build_log_entry(route: Route) -> _LogEntry:
    prefix = f"route {format_route_key(*route.query)}:"
    if route.reason is RouteReason.AMBIGUOUS:
        message = f"{prefix} requests are rejected, as {describe_ambiguity(route)}"
        return _LogEntry(logging.WARNING, message)
    if route.reason is RouteReason.INCUMBENT:
        message = (
            f"{prefix} {route.model_name}, only until a restart; requests will then be rejected, "
            f"as {describe_ambiguity(route)}"
        )
        return _LogEntry(logging.WARNING, message)
    message = f"{prefix} {route.model_name} ({REASON_DESCRIPTIONS[route.reason]})"
    return _LogEntry(logging.INFO, message)
