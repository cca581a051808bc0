"""The server's lifecycle: warmup, serving, hot reload and graceful shutdown."""

import asyncio
import gc
import logging
import signal
import sys
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, closing
from typing import Any, NamedTuple

from dragoman.config.settings import ServerSettings
from dragoman.pipeline.pipeline import Pipeline
from dragoman.pipeline.warmup import warm_up_pipeline
from dragoman.server.auth.tls import CertificateStore
from dragoman.server.call_handler import CallHandler
from dragoman.server.file_watcher import WatchTarget, watch_files
from dragoman.server.health import HealthReporter
from dragoman.server.http_gateway import create_http_application
from dragoman.server.listeners import (
    FLUSH_TIMEOUT_SECONDS,
    GrpcListener,
    create_grpc_listener,
    serve_health_probes,
    serve_http,
)
from dragoman.server.model_reload import ModelReloader
from dragoman.server.telemetry.log_handler import NonBlockingLogHandler

# Bounds how long a thread that preprocesses a large text keeps the GIL from the event loop, which
# may have requests to reject.
GIL_SWITCH_INTERVAL_SECONDS = 0.001
# Allocations between garbage collections, each of which pauses all threads.
GC_ALLOCATION_THRESHOLD = 5000
DRAIN_POLL_SECONDS = 0.02

log = logging.getLogger(__name__)


class ServerAddresses(NamedTuple):
    grpc_address: str
    http_url: str


class _SignalEvents:
    """Installs the process's signal handlers. SIGTERM and SIGINT stop, and SIGHUP reloads."""

    def __init__(self) -> None:
        self.stop_requested = asyncio.Event()
        self.reload_requested = asyncio.Event()
        self.has_received_sigint = False
        self._loop = asyncio.get_running_loop()
        signal.signal(signal.SIGTERM, self._request_stop)
        signal.signal(signal.SIGINT, self._request_stop)
        if hasattr(signal, "SIGHUP"):  # Windows has none.
            signal.signal(signal.SIGHUP, self._request_reload)

    def _request_stop(self, signal_number: int, frame: object) -> None:
        if signal_number == signal.SIGINT:
            self.has_received_sigint = True
        self._loop.call_soon_threadsafe(self.stop_requested.set)

    def _request_reload(self, signal_number: int, frame: object) -> None:
        self._loop.call_soon_threadsafe(self.reload_requested.set)


async def serve(settings: ServerSettings, read_settings: Callable[[], ServerSettings]) -> None:
    """Run a server until SIGTERM or SIGINT. It takes over the process's logging and signals.

    Args:
        settings: The settings to start with.
        read_settings: Reads the settings again, for a reload.
    """
    logging.basicConfig(handlers=[NonBlockingLogHandler(settings.log_format)], force=True)
    logging.getLogger("dragoman").setLevel(logging.INFO)
    sys.setswitchinterval(GIL_SWITCH_INTERVAL_SECONDS)
    signals = _SignalEvents()
    health = HealthReporter()
    with closing(Pipeline(settings, is_server=True)) as pipeline:
        model_names = ", ".join(pipeline.models.registry.names)
        log.info("loading %s: %s", model_names, pipeline.models.device_config)
        async with start_server(
            pipeline,
            settings,
            health=health,
            read_settings=read_settings,
            reload_requested=signals.reload_requested,
        ) as addresses:
            # Scripts parse this line to find the ports.
            log.info(
                "serving gRPC on %s, and the playground and /metrics on %s, with %d workers",
                addresses.grpc_address,
                addresses.http_url,
                pipeline.engine.config.worker_count,
            )
            # Otherwise a full collection would traverse everything imported and compiled so far.
            gc.freeze()
            gc.set_threshold(GC_ALLOCATION_THRESHOLD)
            await signals.stop_requested.wait()
            log.info("stopping")
            await health.set_ready(False)
            if not signals.has_received_sigint:
                # Load balancers send requests until they notice that the server is not ready.
                await asyncio.sleep(settings.linger_seconds)


@asynccontextmanager
async def start_server(
    pipeline: Pipeline,
    settings: ServerSettings,
    health: HealthReporter | None = None,
    read_settings: Callable[[], ServerSettings] | None = None,
    reload_requested: asyncio.Event | None = None,
) -> AsyncIterator[ServerAddresses]:
    """Warm up `pipeline`, and serve it inside the `async with` block. Drain the calls on exit.

    Args:
        pipeline: The models and the engine. The caller closes it.
        settings: The ports, the credentials and the timeouts.
        health: Lets the caller fail readiness before it leaves the block.
        read_settings: Reads the settings again, for a reload. By default they never change.
        reload_requested: Setting it reloads the API keys, the certificates and the models.

    Raises:
        InvalidArgument: If the API keys or the certificates are invalid.
        DamagedBundle: If a model cannot be loaded.
        Unavailable: If a port cannot be bound.
    """
    health = health or HealthReporter()
    reload_requested = reload_requested or asyncio.Event()
    call_handler = CallHandler(pipeline, settings)
    model_reloader = ModelReloader(pipeline, settings, read_settings or (lambda: settings))

    # Models come last, so that their slow reload delays no other.
    targets = []
    if api_keys := call_handler.api_keys:
        targets.append(WatchTarget("keys", api_keys.list_paths, api_keys.reload))
    certificates = None
    if settings.tls_cert and settings.tls_key:
        certificates = CertificateStore(settings.tls_cert, settings.tls_key, settings.tls_client_ca)
        targets.append(WatchTarget("certificates", certificates.list_paths, certificates.reload))
    targets.append(WatchTarget("models", model_reloader.list_paths, model_reloader.reload))

    async with AsyncExitStack() as stack:

        def start_task(coroutine: Coroutine[Any, Any, None]) -> None:
            task = asyncio.create_task(coroutine)
            stack.callback(task.cancel)

        stack.callback(call_handler.close)
        await health.set_ready(False)
        if settings.health_port is not None:
            probe_address = await stack.enter_async_context(serve_health_probes(health, settings))
            log.info("answering probes on %s", probe_address)
        # Warmup precedes binding, so that any client that can connect can be served.
        await asyncio.to_thread(warm_up_pipeline, pipeline)
        listener = create_grpc_listener(call_handler, health, certificates, settings)
        application = create_http_application(
            call_handler, pipeline, settings, grpc_port=listener.port
        )
        http_url = await stack.enter_async_context(serve_http(application, certificates, settings))
        await listener.server.start()
        start_task(health.monitor_liveness(pipeline.engine, settings.stuck_seconds))
        start_task(
            watch_files(targets, settings.reload_seconds, reload_requested, pipeline.metrics)
        )
        await health.set_ready(True)
        try:
            yield ServerAddresses(listener.address, http_url)
        finally:
            await health.set_ready(False)
            await _drain_calls(listener, call_handler, settings.shutdown_seconds)


async def _drain_calls(
    listener: GrpcListener, call_handler: CallHandler, grace_seconds: float
) -> None:
    """Reject new calls, wait up to `grace_seconds` for the open ones, and stop the gRPC server.

    `Server.stop` alone would wait its whole grace period for an open health Watch or reflection
    stream. So a second, shorter `stop` follows as soon as the translation calls have ended.
    """
    call_handler.is_stopping = True
    deadline = time.monotonic() + grace_seconds
    graceful_stop = asyncio.create_task(listener.server.stop(grace_seconds))
    while call_handler.open_call_count and time.monotonic() < deadline:
        for stream in call_handler.open_streams:
            stream.stop_reading()
        await asyncio.sleep(DRAIN_POLL_SECONDS)
    await listener.server.stop(FLUSH_TIMEOUT_SECONDS)
    await graceful_stop
