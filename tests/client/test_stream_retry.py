"""A client resumes its stream on another replica, without losing or repeating output."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from dragoman.client import AsyncClient, Client, stream_retry, translate_request
from dragoman.client.async_adapters import convert_to_async_iterator
from dragoman.client.stream_retry import RECONNECT_TIMEOUT_SECONDS, ReplayBuffer
from dragoman.errors import DragomanError, Unavailable
from dragoman.v1 import translation_pb2 as pb
from load.support.harness import run_server
from load.support.monitoring import get_metric_total
from support.helpers import SENTENCES

REQUEST_COUNT = 150
RESULTS_BEFORE_FAILURE = 30


def run_blocking_stream(address, requests, on_result):
    with Client(address) as client:
        for result in client.stream(requests, partial=True):
            on_result(result)


def run_async_stream(address, requests, on_result):
    async def run_stream():
        async with AsyncClient(address) as client:
            async for result in client.stream(convert_to_async_iterator(requests), partial=True):
                on_result(result)

    asyncio.run(run_stream())


@pytest.mark.parametrize("run_stream", [run_blocking_stream, run_async_stream])
def test_stream_resumes_after_its_replica_is_killed(run_stream, local_client):
    requests = [
        translate_request([f"It has {number} rooms.", SENTENCES[-1]])
        for number in range(REQUEST_COUNT)
    ]
    results = []
    has_killed_replica = threading.Event()

    def record_result(result):
        results.append(result)
        if len(results) == RESULTS_BEFORE_FAILURE:
            active_replica = max(
                replicas, key=lambda replica: get_metric_total(replica, "batch_rows_sum")
            )
            active_replica.process.kill()
            active_replica.process.wait()
            has_killed_replica.set()

    def iter_requests():
        """Withhold the last request, so that the stream cannot end before the failure."""
        yield from requests[:-1]
        has_killed_replica.wait()
        yield requests[-1]

    with run_server("--workers=1") as first_replica, run_server("--workers=1") as second_replica:
        replicas = [first_replica, second_replica]
        run_stream(
            f"{first_replica.address},{second_replica.address}", iter_requests(), record_result
        )
        [live_replica] = [replica for replica in replicas if replica.process.poll() is None]
        assert get_metric_total(live_replica, "requests_total", method="TranslateStreamItem") > 0

    sources = [text for request in requests for text in request.texts]
    expected = [translation.text for translation in local_client.translate(sources).translations]
    final_results = [result for result in results if result.HasField("response")]
    assert [result.index for result in final_results] == list(range(REQUEST_COUNT))
    actual = [
        translation.text for result in final_results for translation in result.response.translations
    ]
    assert actual == expected
    results.sort(key=lambda result: (result.index, result.partial.text_index))
    assert "".join(result.partial.text for result in results) == "".join(expected)


def test_replay_buffer_deduplicates_partial_output_and_detects_divergence():
    replay_buffer = ReplayBuffer(use_retries=True, has_server_responded=True)

    def receive_partial(text):
        """Return the text that is delivered to the caller, or None."""
        response = pb.TranslateStreamResponse(index=0, partial={"text": text})
        return response.partial.text if replay_buffer.process_response(response) else None

    assert receive_partial("Ein Hund") == "Ein Hund"

    replay_buffer.prepare_retry(Unavailable())
    assert receive_partial("Ein") is None
    assert receive_partial(" Hund rennt") == " rennt"

    replay_buffer.prepare_retry(Unavailable())
    with pytest.raises(DragomanError, match="differs from the output already delivered"):
        receive_partial("Eine Katze")


def test_replay_buffer_times_out_only_while_an_item_is_pending(monkeypatch):
    clock = SimpleNamespace(now=1)
    monkeypatch.setattr(stream_retry, "time", SimpleNamespace(monotonic=lambda: clock.now))
    replay_buffer = ReplayBuffer(use_retries=True, has_server_responded=True)

    def fail_attempt(at_time):
        clock.now = at_time
        replay_buffer.prepare_retry(Unavailable())

    fail_attempt(at_time=1000)
    fail_attempt(at_time=2000)
    next(replay_buffer.iter_requests(iter([pb.TranslateStreamRequest()])))
    fail_attempt(at_time=3000)
    with pytest.raises(Unavailable):
        fail_attempt(at_time=3000 + RECONNECT_TIMEOUT_SECONDS + 1)
