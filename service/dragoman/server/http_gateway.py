"""The HTTP transport: the unary RPCs as JSON, the playground's static files, and /metrics."""

import asyncio
import ipaddress
import json
import math
import re
from base64 import b64decode
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from importlib.resources import files

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from google.protobuf.message import Message
from grpc import StatusCode
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from dragoman.config.limits import MAX_MESSAGE_BYTES
from dragoman.config.settings import ServerSettings
from dragoman.errors import DeadlineExceeded, InvalidArgument, Overloaded
from dragoman.pipeline.execution import RequestRunner, get_stage_size
from dragoman.pipeline.pipeline import Pipeline
from dragoman.pipeline.request_parsing import parse_json_message
from dragoman.protocol.error_details import compute_retry_delay_milliseconds, convert_error_to_proto
from dragoman.protocol.formatting import format_as_json
from dragoman.protocol.status_codes import REQUEST_ID_METADATA_KEY
from dragoman.server.call_handler import CallContext, CallHandler
from dragoman.server.http_transfer import BodyTransfer
from dragoman.v1 import translation_pb2 as pb

# The POST routes under /v1/.
REQUEST_TYPES_BY_ROUTE: dict[str, type[Message]] = {
    "translate": pb.TranslateRequest,
    "compare": pb.CompareRequest,
    "score": pb.ScoreRequest,
    "feedback": pb.FeedbackRequest,
}
# The filename and the content type of each path.
PLAYGROUND_FILES = {
    "/": ("index.html", "text/html"),
    "/playground.css": ("playground.css", "text/css"),
    "/playground.js": ("playground.js", "text/javascript"),
    "/cards.js": ("cards.js", "text/javascript"),
    "/code.js": ("code.js", "text/javascript"),
}
# The mapping of google/rpc/code.proto.
HTTP_STATUS_BY_STATUS_CODE = {
    StatusCode.INVALID_ARGUMENT: HTTPStatus.BAD_REQUEST,
    StatusCode.UNAUTHENTICATED: HTTPStatus.UNAUTHORIZED,
    StatusCode.PERMISSION_DENIED: HTTPStatus.FORBIDDEN,
    StatusCode.NOT_FOUND: HTTPStatus.NOT_FOUND,
    StatusCode.RESOURCE_EXHAUSTED: HTTPStatus.TOO_MANY_REQUESTS,
    StatusCode.INTERNAL: HTTPStatus.INTERNAL_SERVER_ERROR,
    StatusCode.UNAVAILABLE: HTTPStatus.SERVICE_UNAVAILABLE,
    StatusCode.DEADLINE_EXCEEDED: HTTPStatus.GATEWAY_TIMEOUT,
}
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class HttpCallContext(CallContext):
    """Reads a call from an HTTP request, and builds the HTTP response for its outcome."""

    def __init__(self, request: web.Request) -> None:
        self._request = request
        self._response_headers: dict[str, str] = {}
        self._error: pb.Error | None = None
        self._http_status: int | None = None  # Set if HTTP has a more specific status than gRPC.

    async def read_request(
        self, request_type: type[Message], transfer: BodyTransfer, runner: RequestRunner
    ) -> Message:
        """Parse the body as a `request_type`. Raises InvalidArgument if it is malformed."""
        if self._request.method != "POST":
            return request_type()
        # Against CSRF: a form cannot send this type, and a cross-origin script needs a preflight.
        if self._request.content_type != "application/json":
            self._http_status = HTTPStatus.UNSUPPORTED_MEDIA_TYPE
            raise InvalidArgument("Content-Type must be application/json")
        try:
            async with transfer.read_body(self._request) as body:
                return await runner.run_stage(
                    lambda: parse_json_message(json.loads(body), request_type),
                    get_stage_size(len(body), may_be_small=True),
                )
        except web.HTTPRequestEntityTooLarge:
            self._http_status = HTTPStatus.CONTENT_TOO_LARGE
            raise InvalidArgument(
                f"the request body exceeds the limit of {MAX_MESSAGE_BYTES} bytes"
            ) from None
        except DeadlineExceeded:
            self._http_status = HTTPStatus.REQUEST_TIMEOUT
            raise
        except (ValueError, RecursionError, web.RequestPayloadError) as error:
            raise InvalidArgument(f"the body is not JSON: {error}") from None
        except ConnectionError:  # The client has disconnected.
            raise asyncio.CancelledError from None

    def get_metadata(self) -> Mapping[str, str]:
        headers = self._request.headers
        return {
            "authorization": _convert_basic_to_bearer(headers.get("Authorization", "")),
            REQUEST_ID_METADATA_KEY: headers.get(REQUEST_ID_METADATA_KEY, ""),
            "traceparent": headers.get("traceparent", ""),
        }

    def get_peer(self) -> str:
        return str(self._request.get_extra_info("peername"))

    def get_remaining_seconds(self) -> None:
        return None

    def set_success(self, request_id: str) -> None:
        self._response_headers["X-Request-Id"] = request_id

    def set_error(self, error: pb.Error, request_id: str, retry_seconds: float | None) -> None:
        self._error = error
        headers = self._response_headers
        headers["X-Request-Id"] = request_id
        if error.status == StatusCode.UNAUTHENTICATED.name:
            headers["WWW-Authenticate"] = 'Basic realm="Any name, and an API key"'
        if retry_seconds is not None:
            delay_milliseconds = compute_retry_delay_milliseconds(retry_seconds)
            headers["Retry-After"] = str(math.ceil(delay_milliseconds / 1000))

    async def build_response(self, message: Message, runner: RequestRunner) -> web.Response:
        """Return the HTTP response of a call that succeeded with `message`."""
        size = get_stage_size(message.ByteSize(), may_be_small=True)
        text = await runner.run_stage(partial(format_as_json, message), size)
        return web.json_response(text=text, headers=self._response_headers)

    def build_error_response(self) -> web.Response:
        """Return the HTTP response of a call that failed. `set_error` must have been called."""
        assert self._error
        response = _build_error_response(self._error, self._http_status)
        response.headers.update(self._response_headers)
        if self._http_status == HTTPStatus.REQUEST_TIMEOUT:
            response.force_close()
        return response


def create_http_application(
    call_handler: CallHandler, pipeline: Pipeline, settings: ServerSettings, grpc_port: int
) -> web.Application:
    """Return the application of the HTTP port. `grpc_port` is for the playground's snippets."""
    transfer = BodyTransfer()

    async def handle_rpc(request_type: type[Message], request: web.Request) -> web.Response:
        context = HttpCallContext(request)
        read_request = partial(context.read_request, request_type, transfer, pipeline.async_runner)
        response = await call_handler.handle_unary_call(request_type, read_request, context)
        if response is None:
            return context.build_error_response()
        http_response = await context.build_response(response, pipeline.async_runner)
        del response
        try:
            await transfer.send_if_large(request, http_response)
        except Overloaded as error:
            request_id = http_response.headers["X-Request-Id"]
            context.set_error(convert_error_to_proto(error), request_id, error.retry_seconds)
            return context.build_error_response()
        return http_response

    async def handle_scrape(request: web.Request) -> web.Response:
        body = await asyncio.to_thread(generate_latest, pipeline.metrics.registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    middleware = _create_access_middleware(call_handler, settings)
    application = web.Application(middlewares=[middleware])
    application.on_response_prepare.append(_add_security_headers)
    router = application.router
    router.add_get("/metrics", handle_scrape)
    router.add_get("/v1/models", partial(handle_rpc, pb.ListModelsRequest))
    for route, request_type in REQUEST_TYPES_BY_ROUTE.items():
        router.add_post(f"/v1/{route}", partial(handle_rpc, request_type))
    for path, (filename, content_type) in PLAYGROUND_FILES.items():
        router.add_get(path, _create_file_handler(filename, content_type, grpc_port))
    return application


def _create_access_middleware(call_handler: CallHandler, settings: ServerSettings) -> Middleware:
    """Return the middleware that checks the Host, the Origin and the API key of every request.

    A page of any site can send requests to any address, so even a loopback server needs the first
    two checks. The middleware also converts exceptions to JSON.
    """
    configured_hosts = settings.http_hosts.lower().replace(",", " ").split()
    allowed_hosts = {"localhost", settings.host.lower(), *configured_hosts}

    def is_host_allowed(request: web.Request) -> bool:
        # Against DNS rebinding: a site that points its name at this address is the same origin.
        host = re.sub(r":\d*$", "", request.host.lower())
        is_remote_scrape = request.path == "/metrics" and not settings.is_loopback
        return host in allowed_hosts or _is_ip_address(host.strip("[]")) or is_remote_scrape

    async def handle_if_allowed(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not is_host_allowed(request):
            return _build_forbidden_response("this host name is not in http_hosts")
        if _is_cross_origin(request):
            return _build_forbidden_response("cross-origin requests are not allowed")
        context = HttpCallContext(request)
        if not call_handler.try_authenticate_call(context):
            return context.build_error_response()
        return await handler(request)

    @web.middleware
    async def check_access(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            response = await handle_if_allowed(request, handler)
        except web.HTTPClientError as error:  # An unknown path, or the wrong method for it.
            not_found = pb.Error(status=StatusCode.NOT_FOUND.name, message=error.reason)
            response = _build_error_response(not_found, error.status)
        except Exception as error:
            error_proto = convert_error_to_proto(error)
            response = _build_error_response(error_proto, HTTPStatus.INTERNAL_SERVER_ERROR)
        return response

    return check_access


async def _add_security_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(SECURITY_HEADERS)


def _create_file_handler(filename: str, content_type: str, grpc_port: int) -> Handler:
    template = (files(__package__) / "playground" / filename).read_text("utf-8")
    text = template.replace("{{grpc_port}}", str(grpc_port))

    async def handle_file(request: web.Request) -> web.Response:
        return web.Response(text=text, content_type=content_type)

    return handle_file


def _build_error_response(error: pb.Error, http_status: int | None = None) -> web.Response:
    """Return `error` as JSON. By default the HTTP status is the equivalent of `error.status`."""
    http_status = http_status or HTTP_STATUS_BY_STATUS_CODE[StatusCode[error.status]]
    return web.json_response(text=format_as_json(error), status=http_status)


def _build_forbidden_response(message: str) -> web.Response:
    error = pb.Error(status=StatusCode.PERMISSION_DENIED.name, message=message)
    return _build_error_response(error)


def _convert_basic_to_bearer(authorization: str) -> str:
    """Treat a Basic password as a bearer token, since a browser can send a key in no other way."""
    scheme, _, credentials = authorization.partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            _, _, password = b64decode(credentials).decode().partition(":")
            return f"Bearer {password}"
    return authorization


def _is_cross_origin(request: web.Request) -> bool:
    origin = request.headers.get("Origin")
    if origin is None:
        return False
    _, _, origin_host = origin.partition("://")
    return origin_host.lower() != request.host.lower()


def _is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
