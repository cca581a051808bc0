"""The steps that gRPC and HTTP calls share: authentication, rate limits, error mapping, logging."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import aclosing, contextmanager
from functools import partial

from google.protobuf.message import Message

from dragoman.config.settings import ServerSettings
from dragoman.engine.job import SchedulingContext
from dragoman.errors import Overloaded, Unauthenticated, Unavailable
from dragoman.pipeline.dispatch import handle_request
from dragoman.pipeline.pipeline import Pipeline
from dragoman.pipeline.request_parsing import parse_task_query
from dragoman.pipeline.stream import ReadStreamRequest, TranslationStream
from dragoman.protocol.error_details import convert_error_to_proto
from dragoman.server.auth.api_keys import ApiKeyStore, RateLimiter
from dragoman.server.telemetry.access_log import AccessLog, CallRecord
from dragoman.server.telemetry.log_handler import CURRENT_REQUEST_ID
from dragoman.v1 import translation_pb2 as pb

# A client's timer fires slightly before the server's copy of its deadline.
DEADLINE_SLACK_SECONDS = 0.1


class CallContext(ABC):
    """One call, as a transport presents it to `CallHandler`."""

    @abstractmethod
    def get_metadata(self) -> Mapping[str, str]:
        """Return the request's metadata or headers, by lowercase name."""

    @abstractmethod
    def get_peer(self) -> str:
        """Return the client's address, which identifies a caller that has no API key."""

    @abstractmethod
    def get_remaining_seconds(self) -> float | None:
        """Return the time until the call's deadline, or None if it has no deadline."""

    @abstractmethod
    def set_success(self, request_id: str) -> None:
        """Attach `request_id` to the response of a call that succeeded."""

    @abstractmethod
    def set_error(self, error: pb.Error, request_id: str, retry_seconds: float | None) -> None:
        """Make the call fail with `error`. `retry_seconds` is None unless it is an overload."""


class CallHandler:
    """Runs the calls of both transports on one pipeline. Use it only on the event loop.

    Attributes:
        api_keys: None if the server requires no API key.
        open_call_count: The number of calls in progress, including streams.
        open_streams: The streams in progress.
        is_stopping: Set it to reject new calls as UNAVAILABLE.
    """

    def __init__(self, pipeline: Pipeline, settings: ServerSettings) -> None:
        self.api_keys: ApiKeyStore | None = None
        if settings.api_keys_file:
            self.api_keys = ApiKeyStore(settings.api_keys_file, default_rate=settings.rate_limit)
        self.open_call_count = 0
        self.open_streams: set[TranslationStream] = set()
        self.is_stopping = False
        self._pipeline = pipeline
        self._access_log = AccessLog(pipeline.metrics, settings)

    async def handle_unary_call(
        self,
        request_type: type[Message],
        read_request: Callable[[], Awaitable[Message]],
        context: CallContext,
    ) -> Message | None:
        """Return the response to a unary call, or None after setting its error on `context`.

        Args:
            request_type: The request's message class, which determines the RPC.
            read_request: Returns the request. It is called only after authentication and the rate
                limit, so that a rejected message is never parsed.
            context: The transport's view of the call.
        """
        pipeline = self._pipeline
        method = request_type.__name__.removesuffix("Request")
        with self._track_call(method, context) as record:
            if rate_limiter := self._accept_call(record):
                rate_limiter.acquire()
            request = await read_request()
            if isinstance(request, pb.TranslateRequest | pb.ScoreRequest):
                query = parse_task_query(request)
                record.model = pipeline.models.get_metric_label(request.model, query)
            remaining_seconds = context.get_remaining_seconds()
            deadline = None if remaining_seconds is None else time.monotonic() + remaining_seconds
            scheduling_context = SchedulingContext(
                flow_id=object(), caller=record.caller or context.get_peer(), deadline=deadline
            )
            response = await handle_request(
                pipeline, request, pipeline.async_runner, scheduling_context
            )
            record.add_response_fields(response)
            return response
        return None

    async def handle_stream_call(
        self,
        read_request: ReadStreamRequest,
        write_response: Callable[[pb.TranslateStreamResponse], Awaitable[None]],
        context: CallContext,
    ) -> None:
        """Run a TranslateStream call. An error that ends the whole stream is set on `context`."""
        with self._track_call("TranslateStream", context) as record:
            self._accept_call(record)
            caller = record.caller or context.get_peer()
            if self.api_keys:
                read_request = partial(self._read_throttled_request, read_request, record)
            with self._pipeline.engine.admission.reserve_stream(caller):
                stream = TranslationStream(self._pipeline, read_request, caller)
                self.open_streams.add(stream)
                try:
                    await self._write_stream_responses(stream, write_response)
                finally:
                    self.open_streams.remove(stream)

    def try_authenticate_call(self, context: CallContext) -> bool:
        """Return whether the call may proceed. If not, log it and set its error on `context`.

        This is for a request that has not been read yet, or that is not a translation RPC.
        """
        if not self.api_keys:
            return True
        try:
            self.api_keys.authenticate(context.get_metadata().get("authorization", ""))
        except Unauthenticated:
            with self._track_call("", context):
                raise
            return False
        return True

    def close(self) -> None:
        self._access_log.close()

    @contextmanager
    def _track_call(self, method: str, context: CallContext) -> Iterator[CallRecord]:
        """Count and log a call. Its exception is suppressed, and becomes the error of `context`."""
        record = CallRecord(method, context.get_metadata())
        CURRENT_REQUEST_ID.set(record.request_id)
        self.open_call_count += 1
        try:
            yield record
            context.set_success(record.request_id)
        except asyncio.CancelledError:
            remaining_seconds = context.get_remaining_seconds()
            is_late = remaining_seconds is not None and remaining_seconds < DEADLINE_SLACK_SECONDS
            record.status = "DEADLINE_EXCEEDED" if is_late else "CANCELLED"
            raise
        except Exception as error:
            error_proto = convert_error_to_proto(error)
            record.status = error_proto.status
            retry_seconds = (error.retry_seconds or 0) if isinstance(error, Overloaded) else None
            context.set_error(error_proto, record.request_id, retry_seconds)
            error.__traceback__ = None  # Its frames would keep the request in a reference cycle.
        finally:
            self.open_call_count -= 1
            self._access_log.record_call(record)

    def _accept_call(self, record: CallRecord) -> RateLimiter | None:
        """Authenticate a new call, and reject it if the server is stopping."""
        rate_limiter = self._authenticate(record)
        # By now gRPC rejects its own calls, but the HTTP port stays open for /metrics.
        if self.is_stopping:
            raise Unavailable("the server is stopping")
        return rate_limiter

    def _authenticate(self, record: CallRecord) -> RateLimiter | None:
        """Set `record.caller`, and return its rate limiter, or None if no API key is required."""
        if not self.api_keys:
            return None
        rate_limiter = self.api_keys.authenticate(record.metadata.get("authorization", ""))
        record.caller = rate_limiter.name
        return rate_limiter

    async def _read_throttled_request(
        self, read_request: ReadStreamRequest, record: CallRecord
    ) -> pb.TranslateStreamRequest | None:
        """Read a request at the API key's rate. Raise Unauthenticated if the key is revoked."""
        request = await read_request()
        while request is not None and (rate_limiter := self._authenticate(record)):
            try:
                rate_limiter.acquire(is_stream=True)
                break
            except Overloaded as error:
                await rate_limiter.wait_for_token(error.retry_seconds or 0)
        return request

    async def _write_stream_responses(
        self,
        stream: TranslationStream,
        write_response: Callable[[pb.TranslateStreamResponse], Awaitable[None]],
    ) -> None:
        async with aclosing(stream.iter_responses()) as responses:
            async for item in responses:
                if not item.HasField("partial"):
                    self._pipeline.metrics.record_call(
                        "TranslateStreamItem", item.response.model, item.error.status or "OK"
                    )
                await write_response(item)  # Backpressure: it waits while the client does not read.
