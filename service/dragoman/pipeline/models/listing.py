"""The ListModels RPC."""

from dragoman.bundle.loader import Bundle
from dragoman.pipeline.models.model_manager import ModelManager
from dragoman.pipeline.models.routing import Route, RouteReason
from dragoman.v1 import translation_pb2 as pb

PROTO_ROUTE_REASONS = {
    RouteReason.CONFIGURED: pb.ROUTE_REASON_CONFIGURED,
    RouteReason.DEFAULT_MODEL: pb.ROUTE_REASON_DEFAULT_MODEL,
    RouteReason.ONLY_CANDIDATE: pb.ROUTE_REASON_ONLY_CANDIDATE,
    RouteReason.INCUMBENT: pb.ROUTE_REASON_INCUMBENT,
    RouteReason.AMBIGUOUS: pb.ROUTE_REASON_AMBIGUOUS,
}


def build_list_models_response(models: ModelManager) -> pb.ListModelsResponse:
    return pb.ListModelsResponse(
        models=[_convert_bundle(bundle) for bundle in models.list_bundles()],
        default_model=models.router.default_model,
        routes=[_convert_route(route) for route in models.router.list_routes()],
    )


def _convert_bundle(bundle: Bundle) -> pb.Model:
    manifest = bundle.manifest
    return pb.Model(
        name=bundle.name,
        architecture=manifest.architecture,
        parameters=manifest.parameters,
        weights_sha256=bundle.weights_sha256,
        languages=[pb.LanguagePair(**pair.model_dump()) for pair in manifest.languages],
        trained_length=manifest.trained_length,
        length_limit=manifest.length_limit,
        card=pb.ModelCard(**bundle.card.model_dump()),
        has_attention=manifest.has_attention,
        members={member.name: weight for member, weight in bundle.members},
        tasks=manifest.tasks,
    )


def _convert_route(route: Route) -> pb.Route:
    return pb.Route(
        source_language=route.query.source_language,
        target_language=route.query.target_language,
        task=route.query.task,
        model=route.model_name,
        reason=PROTO_ROUTE_REASONS[route.reason],
        candidates=route.candidate_names,
    )
