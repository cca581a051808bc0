"""The TranslateStream RPC: ordering, per-item errors, partial outputs and backpressure."""

import asyncio
from contextlib import closing
from itertools import islice
from queue import SimpleQueue

import pytest

from dragoman.client import (
    AsyncClient,
    AsyncLocalClient,
    Beam,
    Client,
    Constraints,
    Greedy,
    LocalClient,
    translate_request,
)
from dragoman.errors import Unavailable
from dragoman.pipeline import stream
from load.support.harness import run_server
from load.support.monitoring import get_metric_total, wait_until
from support.helpers import (
    DECODING_OPTION_SETS,
    LONG_RUNNING_REQUEST,
    SENTENCES,
)

REQUESTS = [translate_request(SENTENCES[::3], **options) for options in DECODING_OPTION_SETS]


@pytest.fixture(scope="module")
def unary_translations(local_client):
    """The translations of each of REQUESTS when it is sent alone."""
    return [local_client.send(request).translations for request in REQUESTS]


def test_stream_responses_are_in_order_and_equal_unary_responses(client, unary_translations):
    items = list(client.stream(REQUESTS))

    assert [item.index for item in items] == list(range(len(REQUESTS)))
    assert [item.response.translations for item in items] == unary_translations


def test_empty_stream_has_no_responses(client):
    assert list(client.stream([])) == []


def test_error_fails_only_its_item_or_its_text(client):
    requests = [
        translate_request("Yes.", model="gpt"),
        translate_request("Yes.", max_length=0),
        translate_request(["Yes.", "the " * 600, "No."], raw=True),
    ]

    unknown_model_item, invalid_item, mixed_item = client.stream(requests)

    assert unknown_model_item.error.status == "NOT_FOUND"
    assert invalid_item.error.status == "INVALID_ARGUMENT"
    first, overlong, last = mixed_item.response.translations
    assert first.text == "Ja."
    assert last.text == "Nein."
    assert overlong.error.message.startswith("texts[1]")
    assert " has 601 " in overlong.error.message


@pytest.mark.parametrize(
    "options", [*DECODING_OPTION_SETS, {"constraints": Constraints(prefix="😀 😀")}]
)
def test_partial_outputs_join_to_the_translation(client, options):
    request = translate_request([SENTENCES[-1], " ", SENTENCES[-2]], **options)

    *partial_items, final_item = client.stream([request], partial=True)

    for index, translation in enumerate(final_item.response.translations):
        deltas = [item.partial.text for item in partial_items if item.partial.text_index == index]
        assert "".join(deltas) == translation.text


def test_partial_output_arrives_during_the_search_and_closing_aborts_it(server, remote_client):
    def is_engine_idle():
        gauges = "running_rows", "queued_sentences"
        return not any(get_metric_total(server, gauge) for gauge in gauges)

    request = translate_request(**LONG_RUNNING_REQUEST | {"strategy": Greedy()})
    with closing(remote_client.stream([request], partial=True)) as items:
        assert next(items).partial.text
        assert get_metric_total(server, "running_rows")
    wait_until(is_engine_idle)


def test_request_can_wait_for_the_previous_response(client):
    request_queue = SimpleQueue()
    with closing(client.stream(iter(request_queue.get, None))) as items:
        for text, expected in ("Yes.", "Ja."), ("No.", "Nein."):
            request_queue.put(translate_request(text))
            assert next(items).response.translations[0].text == expected
    request_queue.put(None)


def test_read_ahead_is_limited_to_the_window(local_client, monkeypatch):
    window_size = 30
    hypothesis_count = 3
    monkeypatch.setattr(stream, "READ_AHEAD_WINDOW_SIZE", window_size)
    read_count = 0

    def generate_requests():
        nonlocal read_count
        while True:
            read_count += 1
            yield translate_request("Yes.", strategy=Beam(n_best=hypothesis_count))

    with closing(local_client.stream(generate_requests())) as items:
        read_ahead_counts = [read_count - item.index for item in islice(items, 100)]

    assert 1 < max(read_ahead_counts) <= window_size // hypothesis_count


def test_text_above_the_memory_limit_fails_alone():
    with LocalClient(max_state_mib=1) as client:
        [item] = client.stream([translate_request(["Yes.", SENTENCES[-1]])])

    accepted, rejected = item.response.translations
    assert accepted.text == "Ja."
    assert rejected.error.field == "texts[1]"
    assert "could take 2 MiB" in rejected.error.description


def test_full_queue_applies_backpressure_without_rejecting_items():
    with LocalClient(max_queued_sentences=1, batch_rows=4, workers=1) as client:
        items = list(client.stream([translate_request(["Yes.", "No."])] * 8))

    assert [len(item.response.translations) for item in items] == [2] * 8


def test_request_iterator_error_is_raised_after_earlier_responses(client):
    def generate_requests():
        yield translate_request("Yes.")
        raise KeyError

    items = client.stream(generate_requests())

    assert next(items).response.translations
    with pytest.raises(KeyError):
        next(items)


def test_metrics_count_stream_items_by_status(server, remote_client):
    def count_items(status):
        labels = {"method": "TranslateStreamItem", "status": status}
        return get_metric_total(server, "requests_total", **labels)

    previous_ok_count = count_items("OK")
    previous_not_found_count = count_items("NOT_FOUND")
    requests = [translate_request("Yes.", model=model) for model in ("", "gpt", "")]

    list(remote_client.stream(requests, partial=True))

    assert count_items("OK") == previous_ok_count + 2
    assert count_items("NOT_FOUND") == previous_not_found_count + 1


def test_stopping_server_completes_submitted_items_and_ends_the_stream():
    request_queue = SimpleQueue()
    with (
        run_server("--shutdown-seconds=3000") as server,
        Client(server.address, retries=False) as client,
    ):
        items = client.stream(iter(request_queue.get, None), partial=True)
        request_queue.put(translate_request(SENTENCES * 20, strategy=Greedy()))
        next(items)

        server.process.terminate()

        assert next(item for item in items if item.HasField("response")).response.translations
        with pytest.raises(Unavailable, match="stopping"):
            next(items)
        assert server.process.wait(100) == 0
    request_queue.put(None)


@pytest.mark.parametrize("is_remote", [False, True])
def test_async_clients_stream_and_score(local_client, server, unary_translations, is_remote):
    score_items = [("Yes.", ["Ja.", "Nein."])]

    async def generate_requests():
        for request in REQUESTS:
            yield request

    async def check_client():
        async with AsyncClient(server.address) if is_remote else AsyncLocalClient() as client:
            for requests in REQUESTS, generate_requests():
                actual = [item.response.translations async for item in client.stream(requests)]
                assert actual == unary_translations
            score_response = await client.score(score_items)
            assert score_response.items == local_client.score(score_items).items

    asyncio.run(check_client())
