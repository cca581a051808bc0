"""Check that callers who stall or abandon their calls cannot exhaust a server.

Each phase misbehaves in one way, while a second caller sends one request at a time.
"""

import argparse
import asyncio
import json
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import grpc

from dragoman.client import Arm, AsyncClient, translate_request
from dragoman.errors import DragomanError
from dragoman.v1 import translation_pb2 as pb
from dragoman.v1.translation_pb2_grpc import TranslationServiceStub
from load.support.harness import (
    ServerProcess,
    describe_hardware,
    read_peak_rss_megabytes,
    run_server,
)
from load.support.monitoring import get_metric_total, read_rss_megabytes
from load.support.request_generator import TEXTS_OPTION_HELP, read_texts
from load.support.thresholds import CheckResult, compute_quantile, report_checks

# The bound that docs/operating.md states, over the memory of the idle server.
MAX_ADDED_MEGABYTES = 1400
STREAM_COUNT = 64  # The most that a server with the default settings admits.
CANCELLED_STREAM_COUNT = 32
UPLOAD_COUNT = 150
ABANDONED_CALL_COUNT = 8
REFERENCE_COUNT = 6000
LARGE_TEXT_CHARACTERS = 1_900_000  # Two of them nearly fill a message.
ITEMS_PER_STREAM = 4
PAGE_CHARACTERS = 80_000
ABANDON_TIMEOUT_SECONDS = 1
REQUEST_TIMEOUT_SECONDS = 10
REQUEST_INTERVAL_SECONDS = 0.2
SEPARATE_CONNECTION_OPTIONS = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]

# Starts the misbehaviour, which lasts until the stack is closed.
type Phase = Callable[[ServerProcess, list[str], AsyncExitStack], Awaitable[None]]


def build_untranslatable_texts() -> list[str]:
    """Return texts that cost no decoding, so that the responses are as large and come at once."""
    return ["```\n" + "x" * LARGE_TEXT_CHARACTERS + "\n```"] * 2


def build_large_item(texts: list[str]) -> pb.TranslateStreamRequest:
    return pb.TranslateStreamRequest(request=translate_request(texts, brief=True))


async def open_stream(
    server: ServerProcess, item: pb.TranslateStreamRequest, stack: AsyncExitStack
) -> Any:
    """Send `item` repeatedly on a new connection, and return the call without reading it."""
    channel = grpc.aio.insecure_channel(server.address, SEPARATE_CONNECTION_OPTIONS)
    stack.push_async_callback(channel.close, None)
    stub: Any = TranslationServiceStub(channel)
    return stub.TranslateStream(iter([item] * ITEMS_PER_STREAM))


async def leave_streams_unread(
    server: ServerProcess, sentences: list[str], stack: AsyncExitStack
) -> None:
    item = build_large_item(build_untranslatable_texts())
    for _ in range(STREAM_COUNT):
        await open_stream(server, item, stack)


async def leave_prose_streams_unread(
    server: ServerProcess, sentences: list[str], stack: AsyncExitStack
) -> None:
    item = build_large_item([repeat_to_length(sentences, LARGE_TEXT_CHARACTERS)] * 2)
    for _ in range(STREAM_COUNT):
        await open_stream(server, item, stack)


async def cancel_streams(
    server: ServerProcess, sentences: list[str], stack: AsyncExitStack
) -> None:
    item = build_large_item(build_untranslatable_texts())
    for _ in range(CANCELLED_STREAM_COUNT):
        async with AsyncExitStack() as stream_stack:
            call = await open_stream(server, item, stream_stack)
            await call.initial_metadata()  # The server has started to write the first response.
            call.cancel()


async def stall_uploads(server: ServerProcess, sentences: list[str], stack: AsyncExitStack) -> None:
    url = urlsplit(server.url)
    body = json.dumps({"texts": build_untranslatable_texts()}).encode()
    head = (
        f"POST /v1/translate HTTP/1.1\r\nHost: {url.netloc}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    for _ in range(UPLOAD_COUNT):
        _, writer = await asyncio.open_connection(url.hostname, url.port)
        stack.callback(writer.transport.abort)
        writer.write(head.encode() + body[:-1])
        with suppress(ConnectionError):
            await writer.drain()


async def abandon_calls(server: ServerProcess, sentences: list[str], stack: AsyncExitStack) -> None:
    client = await stack.enter_async_context(AsyncClient(server.address, retries=False))
    texts = [sentences[index % len(sentences)] for index in range(REFERENCE_COUNT)]
    arms = [Arm(name=name, outputs=texts) for name in "ab"]
    for _ in range(ABANDONED_CALL_COUNT):
        with suppress(DragomanError):
            await client.compare(texts, arms, references=texts, timeout=ABANDON_TIMEOUT_SECONDS)
        with suppress(DragomanError):
            await client.translate("*a " * 100_000, timeout=ABANDON_TIMEOUT_SECONDS)


PHASES: dict[str, Phase] = {
    "unread streams": leave_streams_unread,
    "unread streams of prose": leave_prose_streams_unread,
    "cancelled streams": cancel_streams,
    "stalled uploads": stall_uploads,
    "abandoned calls": abandon_calls,
}


def repeat_to_length(sentences: list[str], character_count: int) -> str:
    text = "\n".join(sentences) + "\n"
    return (text * (character_count // len(text) + 1))[:character_count]


class SequentialCaller:
    """Alternates between a sentence and a page, and records each latency or error."""

    def __init__(self, client: AsyncClient, sentence: str) -> None:
        self._client = client
        self._texts = sentence, f"{sentence}\n```\n{'x' * PAGE_CHARACTERS}\n```"
        self.latencies: list[float] = []
        self.errors: list[str] = []

    async def send_forever(self) -> None:
        while True:
            for text in self._texts:
                start_time = time.monotonic()
                try:
                    await self._client.translate(text, timeout=REQUEST_TIMEOUT_SECONDS)
                except DragomanError as error:
                    self.errors.append(str(error))
                else:
                    self.latencies.append(time.monotonic() - start_time)
                await asyncio.sleep(REQUEST_INTERVAL_SECONDS)


async def run_phase(
    name: str, server: ServerProcess, sentences: list[str], hold_seconds: float
) -> CheckResult:
    """Run one phase, keep its connections open for `hold_seconds`, and check the other caller."""
    async with AsyncExitStack() as stack:
        client = await stack.enter_async_context(AsyncClient(server.address, retries=False))
        caller = SequentialCaller(client, sentences[0])
        stack.callback(asyncio.create_task(caller.send_forever()).cancel)
        await PHASES[name](server, sentences, stack)
        await asyncio.sleep(hold_seconds)
        megabytes = read_rss_megabytes(server)
    details = (
        f"the other caller had {len(caller.latencies)} responses, the slowest after "
        f"{compute_quantile(caller.latencies, 1):.2f} s, and {len(caller.errors)} errors; "
        f"the server had {megabytes:.0f} MB"
    )
    passed = bool(caller.latencies) and not caller.errors
    return CheckResult(name, passed, "; ".join([details, *caller.errors[:1]]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=Path, help=TEXTS_OPTION_HELP)
    parser.add_argument("--seconds", type=float, default=20, help="how long each phase is held")
    parser.add_argument("server_flags", nargs="*", help="flags for the server, after --")
    options = parser.parse_args()
    sentences = read_texts(options.texts)

    print(describe_hardware())
    with run_server(*options.server_flags) as server:
        idle_megabytes = read_rss_megabytes(server)
        phase_status = report_checks(
            asyncio.run(run_phase(name, server, sentences, options.seconds)) for name in PHASES
        )
        peak_megabytes = read_peak_rss_megabytes(server.process.pid)
        internal_count = get_metric_total(server, "requests_total", status="INTERNAL")
        results = [
            CheckResult(
                "memory",
                peak_megabytes - idle_megabytes < MAX_ADDED_MEGABYTES,
                f"{idle_megabytes:.0f} MB when idle, and a peak of {peak_megabytes:.0f} MB "
                f"(under {MAX_ADDED_MEGABYTES} MB more)",
            ),
            CheckResult("INTERNAL errors", not internal_count, f"{internal_count:g}"),
        ]
        return report_checks(results) or phase_status


if __name__ == "__main__":
    sys.exit(main())
