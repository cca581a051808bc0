"""Malformed messages, and callers that stall or cancel."""

import asyncio
import json
import os
import sys
from contextlib import closing
from urllib.parse import urlsplit

import grpc
import pytest

from dragoman.client import AsyncClient, translate_request
from dragoman.config.settings import ServerSettings
from dragoman.pipeline.pipeline import Pipeline
from dragoman.protocol.status_codes import SERVICE_NAME
from dragoman.server import http_transfer, lifecycle
from dragoman.v1 import translation_pb2 as pb
from dragoman.v1.translation_pb2_grpc import TranslationServiceStub
from load.support.monitoring import get_metric_total, wait_until

MALFORMED_MESSAGE = b"\x0a\x05\xff"
# A fenced block costs no decoding, and its response is as large.
LARGE_TEXT = "```\n" + "x" * 900_000 + "\n```"


def run_with_server(monkeypatch, scenario, **overrides):
    """Run the coroutine function `scenario` on the addresses of a server in this process."""
    monkeypatch.setattr(lifecycle, "warm_up_pipeline", lambda pipeline: None)
    settings = ServerSettings.load(port=0, http_port=0, workers=1, shutdown_seconds=0, **overrides)

    async def run_scenario():
        async with lifecycle.start_server(pipeline, settings) as addresses, asyncio.timeout(200):
            return await scenario(addresses)

    with closing(Pipeline(settings, is_server=True)) as pipeline:
        return asyncio.run(run_scenario())


async def start_upload(url, text, withheld_byte_count):
    address = urlsplit(url)
    body = json.dumps({"texts": [text]}).encode()
    head = (
        f"POST /v1/translate HTTP/1.1\r\nHost: {address.netloc}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    writer.write(head.encode() + body[: len(body) - withheld_byte_count])
    return reader, writer


async def read_http_status(connection):
    reader, writer = connection
    status_line = await reader.readline()
    writer.transport.abort()
    return int(status_line.split()[1])


def test_malformed_message_is_invalid_argument_and_not_a_server_error(server):
    log_length = len(server.log_path.read_text())

    with grpc.insecure_channel(server.address) as channel:
        unary_call = channel.unary_unary(f"/{SERVICE_NAME}/Translate").future(MALFORMED_MESSAGE)
        stream_method = channel.stream_stream(f"/{SERVICE_NAME}/TranslateStream")
        for call in unary_call, stream_method(iter([MALFORMED_MESSAGE])):
            assert call.code() == grpc.StatusCode.INVALID_ARGUMENT
            assert "protobuf encoding is malformed" in call.details()

    wait_until(lambda: server.log_path.read_text()[log_length:].count("INVALID_ARGUMENT") == 2)
    assert "ERROR" not in server.log_path.read_text()[log_length:].upper()


def test_slow_reader_that_cancels_is_counted_as_cancelled(server):
    def count_streams(**labels):
        return get_metric_total(server, "requests_total", method="TranslateStream", **labels)

    def count_items():
        return get_metric_total(server, "requests_total", method="TranslateStreamItem")

    initial_count = count_streams()
    initial_cancelled_count = count_streams(status="CANCELLED")
    initial_item_count = count_items()
    item = pb.TranslateStreamRequest(request=translate_request([LARGE_TEXT] * 4))

    with grpc.insecure_channel(server.address, [("grpc.http2.bdp_probe", 0)]) as channel:
        call = TranslationServiceStub(channel).TranslateStream(iter([item] * 4))
        wait_until(lambda: count_items() > initial_item_count)  # The server is writing.
        call.cancel()
        wait_until(lambda: count_streams() > initial_count)

    assert count_streams(status="CANCELLED") == initial_cancelled_count + 1


def test_unread_streams_leave_the_byte_budget_to_other_streams(monkeypatch):
    request = translate_request([LARGE_TEXT] * 2)

    async def scenario(addresses):
        options = [("grpc.http2.bdp_probe", 0)]
        async with grpc.aio.insecure_channel(addresses.grpc_address, options) as channel:
            items = [pb.TranslateStreamRequest(request=request)] * 3
            calls = [TranslationServiceStub(channel).TranslateStream(iter(items)) for _ in range(3)]
            await asyncio.gather(*(call.initial_metadata() for call in calls))
            async with AsyncClient(addresses.grpc_address) as client:
                return [item.response async for item in client.stream([request])]

    [response] = run_with_server(monkeypatch, scenario, max_requests_mib=1)

    assert [translation.text for translation in response.translations] == [LARGE_TEXT] * 2


def test_stalled_upload_times_out(monkeypatch):
    monkeypatch.setattr(http_transfer, "TRANSFER_TIMEOUT_SECONDS", 0.1)

    async def scenario(addresses):
        return await read_http_status(await start_upload(addresses.http_url, "Yes.", 1))

    assert run_with_server(monkeypatch, scenario) == 408


def test_stalled_uploads_share_a_byte_limit_that_small_requests_bypass(monkeypatch):
    monkeypatch.setattr(http_transfer, "MAX_BUFFERED_BYTES", 1 << 20)

    async def scenario(addresses):
        connections = [await start_upload(addresses.http_url, LARGE_TEXT, 1) for _ in range(2)]
        tasks = [asyncio.create_task(read_http_status(connection)) for connection in connections]
        first_status = await next(asyncio.as_completed(tasks))
        return first_status, await read_http_status(await start_upload(addresses.http_url, "", 0))

    assert run_with_server(monkeypatch, scenario) == (429, 200)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a niceness per thread")
def test_light_workers_have_the_priority_of_the_process():
    with closing(Pipeline(ServerSettings.load(workers=1), is_server=True)) as pipeline:
        light_worker, heavy_worker, _ = pipeline.engine.workers
        process_niceness = os.getpriority(os.PRIO_PROCESS, 0)
        wait_until(lambda: not pipeline.engine.busy_worker_count)

        assert os.getpriority(os.PRIO_PROCESS, light_worker.native_id) == process_niceness
        assert os.getpriority(os.PRIO_PROCESS, heavy_worker.native_id) > process_niceness
