"""Records each call as a counter increment, a log line and a span. None contains users' text."""

import logging
import random
import re
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from google.protobuf.message import Message

from dragoman.config.settings import ServerSettings
from dragoman.errors import InvalidArgument
from dragoman.pipeline.metrics import Metrics
from dragoman.protocol.status_codes import REQUEST_ID_METADATA_KEY
from dragoman.v1 import translation_pb2 as pb

if TYPE_CHECKING:
    from dragoman.server.telemetry.tracing import CallTracer

# A request id from the client is used only if it matches.
REQUEST_ID_PATTERN = re.compile(r"[\w.:-]{1,64}", re.ASCII)
GENERATED_REQUEST_ID_BYTES = 8
# Under overload, logging every rejection would reduce throughput.
MAX_LOGGED_OVERLOADS_PER_SECOND = 10
DURATION_DECIMALS = 4

log = logging.getLogger(__name__)


class CallRecord:
    """What is known about one call. `CallHandler` fills it in as the call proceeds.

    Attributes:
        method: The RPC's name. It is empty if the call was rejected before it reached an RPC.
        metadata: The request's metadata or headers.
        model: The requested model if it exists, and later the model that produced the response.
        caller: The name of the API key, if any.
        status: The name of the gRPC status code.
    """

    def __init__(self, method: str, metadata: Mapping[str, str]) -> None:
        self.method = method
        self.metadata = metadata
        self.model = ""
        self.caller = ""
        self.status = "OK"
        self.start_time = time.perf_counter()
        self.request_id = metadata.get(REQUEST_ID_METADATA_KEY, "")
        if not REQUEST_ID_PATTERN.fullmatch(self.request_id):
            self.request_id = random.randbytes(GENERATED_REQUEST_ID_BYTES).hex()
        self._response_fields: dict[str, str | float] = {}

    def add_response_fields(self, response: Message) -> None:
        """Keep the parts of `response` that the access log shows."""
        fields = self._response_fields
        if isinstance(response, pb.TranslateResponse | pb.ScoreResponse):
            self.model = response.model
            fields["queue_seconds"] = round(response.timing.queue_seconds, DURATION_DECIMALS)
        if isinstance(response, pb.TranslateResponse):
            fields["strategy"] = response.decoding.WhichOneof("strategy") or ""
            fields["texts"] = len(response.translations)
            fields["arm"] = response.assignment.arm

    def build_log_fields(self) -> dict[str, str | float]:
        """Return the fields of the log line and the span. Their keys are a public interface."""
        return {
            "request_id": self.request_id,
            "method": self.method,
            "status": self.status,
            "model": self.model,
            "caller": self.caller,
            **self._response_fields,
        }


class AccessLog:
    """Counts every call, logs those that `log_requests` selects, and traces if so configured."""

    def __init__(self, metrics: Metrics, settings: ServerSettings) -> None:
        self._metrics = metrics
        self._log_requests = settings.log_requests
        self._tracer = _create_tracer(settings.otlp_endpoint) if settings.otlp_endpoint else None
        self._overload_second = 0
        self._overload_count = 0  # Within `_overload_second`.

    def record_call(self, record: CallRecord) -> None:
        """Record a call that has just ended."""
        self._metrics.record_call(record.method, record.model, record.status)
        should_log = self._should_log(record)
        if not (should_log or self._tracer):
            return
        seconds = time.perf_counter() - record.start_time
        fields = record.build_log_fields()
        if self._tracer:
            fields["trace_id"] = self._tracer.record_span(record.metadata, seconds, fields)
        if should_log:
            fields["seconds"] = round(seconds, DURATION_DECIMALS)
            log.info("request", extra={"fields": fields})

    def close(self) -> None:
        if self._tracer:
            self._tracer.close()

    def _should_log(self, record: CallRecord) -> bool:
        """Apply `log_requests`, and the rate limit on lines about overload."""
        if record.status == "OK":
            return self._log_requests == "all"
        if record.status == "RESOURCE_EXHAUSTED":
            second = int(record.start_time)
            if second != self._overload_second:
                self._overload_second = second
                self._overload_count = 0
            self._overload_count += 1
            if self._overload_count > MAX_LOGGED_OVERLOADS_PER_SECOND:
                return False
        return self._log_requests != "none"


def _create_tracer(otlp_endpoint: str) -> CallTracer:
    try:
        from dragoman.server.telemetry.tracing import CallTracer
    except ImportError:
        raise InvalidArgument("needs the `tracing` extra", "otlp_endpoint") from None
    return CallTracer(otlp_endpoint)
