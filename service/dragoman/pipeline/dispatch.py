"""Sends each unary request to the handler of its RPC. `stream.py` handles TranslateStream."""

from functools import partial

from google.protobuf.message import Message

from dragoman.decoding.batch_search import estimate_decode_cost
from dragoman.decoding.search.base import DecodeCost, DecodeRequest
from dragoman.engine.job import SchedulingContext
from dragoman.pipeline.compare import handle_compare
from dragoman.pipeline.execution import BlockingRunner, RequestRunner, StageSize
from dragoman.pipeline.models.listing import build_list_models_response
from dragoman.pipeline.pipeline import Pipeline
from dragoman.pipeline.request_parsing import parse_decoding
from dragoman.pipeline.score.handler import handle_score
from dragoman.pipeline.translate.handler import handle_translate
from dragoman.v1 import translation_pb2 as pb


async def handle_request(
    pipeline: Pipeline,
    request: Message,
    runner: RequestRunner,
    context: SchedulingContext | None = None,
) -> Message:
    """Return the response to `request`. Cancelling the coroutine aborts the request's work.

    Args:
        pipeline: The models and the engine to use.
        request: The request message of any unary RPC.
        runner: `pipeline.async_runner` on an event loop; see also `handle_request_blocking`.
        context: The caller and the deadline. By default the request is an anonymous flow.

    Raises:
        DragomanError: If the request is invalid, or admission control rejects it.
    """
    context = context or SchedulingContext(flow_id=object())
    admission = pipeline.engine.admission
    if isinstance(request, pb.TranslateRequest):
        admission.check_light_queue_capacity(context, partial(_estimate_min_cost, request))
    with admission.reserve_request_bytes(request.ByteSize()):
        match request:
            case pb.TranslateRequest():
                return await handle_translate(pipeline, request, runner, context)
            case pb.ScoreRequest():
                return await handle_score(pipeline, request, runner, context)
            case pb.CompareRequest():
                return await handle_compare(pipeline, request, runner, context)
            case pb.FeedbackRequest():
                experiments = pipeline.snapshot.experiments
                return pipeline.feedback_handler.handle_request(request, experiments)
            case pb.ListModelsRequest():
                # It may have to read the bundles from disk.
                list_models = partial(build_list_models_response, pipeline.models)
                return await runner.run_stage(list_models, StageSize.MEDIUM)
    raise TypeError(f"no RPC takes a {type(request).__name__}")


def handle_request_blocking(
    pipeline: Pipeline, request: Message, timeout: float | None = None
) -> Message:
    """Run `handle_request` on this thread. Raises DeadlineExceeded after `timeout` seconds."""
    runner = BlockingRunner(timeout)
    return runner.run(handle_request(pipeline, request, runner))


def _estimate_min_cost(request: pb.TranslateRequest) -> DecodeCost:
    """Return the cost of the request's search on an empty source, without reading its texts."""
    decoding = parse_decoding(request.decoding)
    decode_request = DecodeRequest(
        source_tokens=[],
        search_params=decoding.search_params,
        min_length=decoding.min_length,
        max_length=decoding.compute_max_length(source_length=0),
    )
    return estimate_decode_cost(decode_request)
