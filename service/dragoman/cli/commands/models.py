"""`dragoman models`: lists the models with their cards, and the routing table."""

import json
import shutil
import textwrap
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence

from dragoman.cli.options import common
from dragoman.protocol.formatting import convert_to_dict, format_route_key
from dragoman.v1 import translation_pb2 as pb

MAX_LINE_WIDTH = 100
LABEL_COLUMN_WIDTH = 12
ROUTE_REASON_DESCRIPTIONS = {
    pb.ROUTE_REASON_CONFIGURED: "set in routes",
    pb.ROUTE_REASON_DEFAULT_MODEL: "the default model",
    pb.ROUTE_REASON_ONLY_CANDIDATE: "the only candidate",
    pb.ROUTE_REASON_INCUMBENT: "until a restart; set routes to one of {candidates}",
    pb.ROUTE_REASON_AMBIGUOUS: "ambiguous; set routes to one of {candidates}",
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object per model")
    common.add_client_arguments(parser, setting_names=["zoo", "routes"])


def run(options: Namespace) -> None:
    # Listing runs no model, so it uses the cheapest engine settings.
    with common.open_client(options, device="cpu", precision="auto", workers=1) as client:
        response = client.list_models()
    if options.json:
        print("\n".join(_format_json(model, response.routes) for model in response.models))
        return
    print("\n\n".join(_format_card(model, response.default_model) for model in response.models))
    print("\nRoutes, for requests that name no model")
    for line in _format_routes(response.routes):
        print(line)


def _format_json(model: pb.Model, routes: Sequence[pb.Route]) -> str:
    """Format `model`, with the `routes` that it serves or is a candidate for."""
    model_routes = [route for route in routes if model.name in (route.model, *route.candidates)]
    fields = convert_to_dict(model) | {"routes": [convert_to_dict(route) for route in model_routes]}
    return json.dumps(fields, ensure_ascii=False)


def _format_routes(routes: Sequence[pb.Route]) -> Iterator[str]:
    keys = [
        format_route_key(route.source_language, route.target_language, route.task)
        for route in routes
    ]
    key_width = max(map(len, keys), default=0)
    for key, route in zip(keys, routes, strict=True):
        candidates = ", ".join(route.candidates)
        reason = ROUTE_REASON_DESCRIPTIONS[route.reason].format(candidates=candidates)
        yield f"  {key:{key_width}}  {route.model or 'rejected'} ({reason})"


def _format_card(model: pb.Model, default_model_name: str) -> str:
    card = model.card
    language_pairs = ", ".join(f"{pair.source}-{pair.target}" for pair in model.languages)
    members = ", ".join(f"{name} {weight:.3g}" for name, weight in sorted(model.members.items()))
    rows = [
        ("", card.summary),
        ("Model", f"{model.architecture}, {model.parameters:,} parameters, {language_pairs}"),
        ("Tasks", ", ".join(sorted(model.tasks))),
        ("Members", members),
        *(("Paper", paper) for paper in card.papers),
        ("Training", card.training),
        ("Quality", card.quality),
        ("Limits", card.limits),
        ("Terms", card.terms),
        ("Weights", model.weights_sha256),
    ]
    width = min(MAX_LINE_WIDTH, shutil.get_terminal_size().columns)
    indent = " " * LABEL_COLUMN_WIDTH
    lines = [f"{model.name} (the default)" if model.name == default_model_name else model.name]
    for label, text in rows:
        if text:
            prefix = f"  {label}".ljust(LABEL_COLUMN_WIDTH)
            lines.append(
                textwrap.fill(text, width, initial_indent=prefix, subsequent_indent=indent)
            )
    return "\n".join(lines)
