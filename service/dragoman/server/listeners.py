"""Binds the server's three ports: gRPC, HTTP, and a plaintext gRPC port for health probes."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

import grpc
from aiohttp import web
from grpc_health.v1.health import SERVICE_NAME as HEALTH_SERVICE_NAME
from grpc_health.v1.health_pb2_grpc import add_HealthServicer_to_server
from grpc_reflection.v1alpha import reflection
from prometheus_client import disable_created_metrics

from dragoman.config.limits import MAX_MESSAGE_BYTES
from dragoman.config.settings import ServerSettings
from dragoman.errors import Unavailable
from dragoman.protocol.status_codes import SERVICE_NAME
from dragoman.server.auth.interceptor import ApiKeyInterceptor
from dragoman.server.auth.tls import CertificateStore
from dragoman.server.call_handler import CallHandler
from dragoman.server.grpc_servicer import GrpcServicer
from dragoman.server.health import HealthReporter

# With SO_REUSEPORT, which is gRPC's default, a second server would silently share the port.
EXCLUSIVE_PORT_OPTION = ("grpc.so_reuseport", 0)
GRPC_SERVER_OPTIONS = (
    EXCLUSIVE_PORT_OPTION,
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Allows the keepalive pings by which clients detect a dead server.
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),
    # gRPC cancels the pending calls beyond these limits, and no client retries CANCELLED.
    ("grpc.server.max_pending_requests", 20_000),
    ("grpc.server.max_pending_requests_hard_limit", 30_000),
)
PROBE_SERVER_OPTIONS = (EXCLUSIVE_PORT_OPTION, ("grpc.max_receive_message_length", 1024))
FLUSH_TIMEOUT_SECONDS = 1.0  # At shutdown, for sending the responses that are already built.


class GrpcListener(NamedTuple):
    server: grpc.aio.Server
    address: str
    port: int


def create_grpc_listener(
    call_handler: CallHandler,
    health: HealthReporter,
    certificates: CertificateStore | None,
    settings: ServerSettings,
) -> GrpcListener:
    """Bind the gRPC port for translation, health and reflection. The caller starts the server.

    Raises:
        Unavailable: If the port cannot be bound.
    """
    interceptors = []
    if call_handler.api_keys:
        interceptors.append(ApiKeyInterceptor(call_handler.api_keys, call_handler))
    max_age_milliseconds = round(1000 * settings.max_connection_age_seconds)
    options = [*GRPC_SERVER_OPTIONS, ("grpc.max_connection_age_ms", max_age_milliseconds)]
    server = grpc.aio.server(interceptors=interceptors, options=options)
    GrpcServicer(call_handler).add_to_server(server)
    add_HealthServicer_to_server(health.servicer, server)
    service_names = (SERVICE_NAME, HEALTH_SERVICE_NAME, reflection.SERVICE_NAME)
    reflection.enable_server_reflection(service_names, server)
    address = _format_address(settings.host, settings.port)
    port = _bind_port(server, address, flag="--port", certificates=certificates)
    return GrpcListener(server, _format_address(settings.host, port), port)


@asynccontextmanager
async def serve_health_probes(
    health: HealthReporter, settings: ServerSettings
) -> AsyncIterator[str]:
    """Serve only the health service, in plaintext, on `health_port`. Yields the bound address."""
    server = grpc.aio.server(options=PROBE_SERVER_OPTIONS)
    add_HealthServicer_to_server(health.servicer, server)
    address = _format_address(settings.host, settings.health_port or 0)
    port = _bind_port(server, address, flag="--health-port")
    await server.start()
    try:
        yield _format_address(settings.host, port)
    finally:
        await server.stop(None)


@asynccontextmanager
async def serve_http(
    application: web.Application, certificates: CertificateStore | None, settings: ServerSettings
) -> AsyncIterator[str]:
    """Serve `application` on `http_port`, over TLS if there are `certificates`. Yields its URL."""
    disable_created_metrics()  # type: ignore[no-untyped-call]
    # aiohttp's log would quote malformed requests, and so the text of users.
    logging.getLogger("aiohttp.server").disabled = True
    runner = web.AppRunner(
        application,
        access_log=None,
        handler_cancellation=True,
        shutdown_timeout=FLUSH_TIMEOUT_SECONDS,
    )
    await runner.setup()
    try:
        ssl_context = certificates.ssl_context if certificates else None
        site = web.TCPSite(runner, settings.host, settings.http_port, ssl_context=ssl_context)
        try:
            await site.start()
        except OSError as error:
            raise Unavailable(
                f"cannot listen on {settings.host}:{settings.http_port} for HTTP: "
                f"{error.strerror}. Choose another port with --http-port"
            ) from None
        scheme = "https" if ssl_context else "http"
        port = runner.addresses[0][1]
        yield f"{scheme}://{_format_address(settings.host, port)}"
    finally:
        await runner.cleanup()


def _format_address(host: str, port: int) -> str:
    is_ipv6 = ":" in host
    return f"[{host}]:{port}" if is_ipv6 else f"{host}:{port}"


def _bind_port(
    server: grpc.aio.Server, address: str, flag: str, certificates: CertificateStore | None = None
) -> int:
    """Bind `address`, and return its port. `flag` is the option that the error message suggests."""
    try:
        if certificates:
            return server.add_secure_port(address, certificates.create_grpc_credentials())
        return server.add_insecure_port(address)
    except RuntimeError:
        raise Unavailable(
            f"cannot listen on {address}; is the port taken? Choose another with {flag}"
        ) from None
