"""The access log, tracing, and the non-blocking log handler."""

import json
import queue
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from dragoman.client import Client, translate_request
from dragoman.v1.translation_pb2_grpc import TranslationServiceStub
from load.support.harness import SERVING_LOG_PATTERN, run_server

TIMEOUT_SECONDS = 60
PRIVATE_TEXT = "Zanzibar"


class FakeTraceCollector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self, port):
        self.endpoint = f"http://127.0.0.1:{port}"
        self.export_requests = queue.SimpleQueue()

    def Export(self, request, context):
        self.export_requests.put(request)
        return trace_service_pb2.ExportTraceServiceResponse()


@pytest.fixture
def trace_collector():
    grpc_server = grpc.server(ThreadPoolExecutor(1))
    collector = FakeTraceCollector(grpc_server.add_insecure_port("127.0.0.1:0"))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, grpc_server)
    grpc_server.start()
    yield collector
    grpc_server.stop(None)


def test_call_is_logged_and_traced_with_request_id_and_without_text(trace_collector):
    trace_id = "ab" * 16
    parent_span_id = "cd" * 8
    invalid_request_id = "a b"
    metadata = [
        ("traceparent", f"00-{trace_id}-{parent_span_id}-01"),
        ("x-request-id", invalid_request_id),
    ]
    with run_server(f"--otlp-endpoint={trace_collector.endpoint}") as server:
        with grpc.insecure_channel(server.address) as channel:
            stub = TranslationServiceStub(channel)
            _, call = stub.Translate.with_call(translate_request(PRIVATE_TEXT), metadata=metadata)
        server.process.terminate()
        server.process.wait(TIMEOUT_SECONDS)
        log_text = server.log_path.read_text()
    export_request = trace_collector.export_requests.get(timeout=TIMEOUT_SECONDS)

    records = [json.loads(line) for line in log_text.splitlines()]
    [access_record] = [record for record in records if record["message"] == "request"]
    assert access_record["request_id"] == dict(call.trailing_metadata())["x-request-id"]
    assert access_record["request_id"] != invalid_request_id
    assert access_record["status"] == "OK"
    assert access_record["model"] == "transformer"
    assert access_record["trace_id"] == trace_id
    [span] = export_request.resource_spans[0].scope_spans[0].spans
    assert span.trace_id.hex() == trace_id
    assert span.name.endswith("/Translate")
    assert PRIVATE_TEXT not in log_text + str(export_request)


def test_full_stderr_pipe_blocks_neither_requests_nor_shutdown():
    call_count = 1000  # Their log lines exceed the capacity of a pipe.
    arguments = ["serve", "--port=0", "--http-port=0", "--linger-seconds=0"]
    command = [sys.executable, "-m", "dragoman.cli", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            matches = map(SERVING_LOG_PATTERN.search, process.stderr)
            address = next(match[1] for match in matches if match)
            with Client(address) as client:
                for _ in range(call_count):
                    assert client.list_models(timeout=TIMEOUT_SECONDS).models
        finally:
            process.terminate()
        assert process.wait(TIMEOUT_SECONDS) == 0
        assert 0 < len(process.stderr.readlines()) < call_count
