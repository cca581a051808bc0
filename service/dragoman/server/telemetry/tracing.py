"""Exports an OpenTelemetry span for each call. It is imported only if `otlp_endpoint` is set."""

import time
from collections.abc import Mapping

from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME as SERVICE_NAME_ATTRIBUTE
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, format_trace_id
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from dragoman.protocol.status_codes import SERVICE_NAME

EXPORT_TIMEOUT_SECONDS = 2  # Also bounds how long an unreachable collector delays shutdown.
# By OpenTelemetry's conventions, only these statuses make a server's span an error.
SERVER_ERROR_STATUSES = {"INTERNAL", "UNAVAILABLE", "DEADLINE_EXCEEDED"}


class CallTracer:
    """Sends spans in batches to the OTLP/gRPC collector at `endpoint`."""

    def __init__(self, endpoint: str) -> None:
        default_resource = Resource.create({SERVICE_NAME_ATTRIBUTE: "dragoman"})
        resource = default_resource.merge(OTELResourceDetector().detect())  # OTEL_* variables win.
        self._provider = TracerProvider(resource=resource)
        exporter = OTLPSpanExporter(endpoint, timeout=EXPORT_TIMEOUT_SECONDS)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("dragoman")

    def record_span(
        self, metadata: Mapping[str, str], seconds: float, fields: Mapping[str, str | float]
    ) -> str:
        """Record the span of a call that has just ended, and return its trace id.

        Args:
            metadata: The request's metadata, whose `traceparent` names the parent span, if any.
            seconds: The call's duration.
            fields: The call's access-log fields, which become the span's attributes.
        """
        carrier = {"traceparent": metadata.get("traceparent", "")}
        span = self._tracer.start_span(
            name=f"{SERVICE_NAME}/{fields['method']}",
            context=TraceContextTextMapPropagator().extract(carrier),
            kind=SpanKind.SERVER,
            attributes={f"dragoman.{name}": value for name, value in fields.items() if value != ""},
            start_time=time.time_ns() - int(seconds * 1e9),
        )
        if fields["status"] in SERVER_ERROR_STATUSES:
            span.set_status(StatusCode.ERROR)
        span.end()
        return format_trace_id(span.get_span_context().trace_id)

    def close(self) -> None:
        self._provider.shutdown()
