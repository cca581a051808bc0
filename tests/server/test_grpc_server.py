"""The server process over gRPC: status codes, health, reflection, metrics, startup, shutdown."""

import asyncio
import logging
import signal
import socket
from contextlib import closing

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from dragoman.bundle.manifest import WEIGHTS_FILENAME
from dragoman.bundle.tokenizer import Tokenizer
from dragoman.client import AsyncClient, Beam, Client, Flag, Greedy, translate_request
from dragoman.config.settings import ServerSettings
from dragoman.errors import DragomanError, InvalidArgument, Unavailable, UnknownModel
from dragoman.pipeline.pipeline import Pipeline
from dragoman.protocol.status_codes import SERVICE_NAME
from dragoman.server.lifecycle import start_server
from dragoman.v1.translation_pb2_grpc import TranslationServiceStub
from load.support.harness import run_server
from load.support.monitoring import get_metric_total, scrape_metrics, scrape_samples, wait_until
from support.helpers import (
    LONG_RUNNING_REQUEST,
    SENTENCES,
)

PRIVATE_TEXT = "Zanzibar"
EXIT_TIMEOUT_SECONDS = 100


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.address) as channel:
        yield channel


def start_call(channel, timeout=None, **options):
    """Start a Translate call through the generated stub, and return its future."""
    return TranslationServiceStub(channel).Translate.future(translate_request(**options), timeout)


def is_idle(server):
    gauge_names = ("queued_sentences", "running_rows", "reserved_bytes")
    return not any(get_metric_total(server, name) for name in gauge_names)


def get_health_status(channel, service_name=""):
    return HealthStub(channel).Check(HealthCheckRequest(service=service_name)).status


def test_server_maps_errors_to_status_codes(channel):
    unknown_model_call = start_call(channel, texts="Yes.", model="gpt")
    invalid_length_call = start_call(channel, texts="Yes.", max_length=0)

    assert unknown_model_call.code() == grpc.StatusCode.NOT_FOUND
    assert invalid_length_call.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_server_offers_health_and_reflection(channel):
    assert get_health_status(channel) == HealthCheckResponse.SERVING
    assert get_health_status(channel, SERVICE_NAME) == HealthCheckResponse.SERVING
    database = ProtoReflectionDescriptorDatabase(channel)
    assert {SERVICE_NAME, "grpc.health.v1.Health"} <= set(database.get_services())
    assert database.FindFileContainingSymbol(SERVICE_NAME).package == "dragoman.v1"


@pytest.mark.parametrize(("status", "timeout"), [("CANCELLED", None), ("DEADLINE_EXCEEDED", 2)])
def test_server_aborts_work_of_cancelled_or_expired_call(server, channel, status, timeout):
    def count_calls():
        return get_metric_total(server, "requests_total", status=status)

    wait_until(lambda: is_idle(server))
    initial_count = count_calls()
    call = start_call(channel, timeout=timeout, **LONG_RUNNING_REQUEST)
    if status == "CANCELLED":
        wait_until(lambda: get_metric_total(server, "running_rows"))
        call.cancel()

    assert call.code().name == status
    wait_until(lambda: count_calls() == initial_count + 1)
    wait_until(lambda: is_idle(server))


def test_full_queue_rejects_large_requests_while_health_is_serving():
    with (
        run_server("--max-queued-sentences=100") as server,
        grpc.insecure_channel(server.address) as channel,
    ):
        long_call = start_call(channel, **LONG_RUNNING_REQUEST)
        wait_until(lambda: get_metric_total(server, "queued_sentences"))

        rejected_call = start_call(channel, **LONG_RUNNING_REQUEST)
        assert rejected_call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert start_call(channel, texts="Yes.").code() == grpc.StatusCode.OK
        assert get_health_status(channel) == HealthCheckResponse.SERVING

        long_call.cancel()
        wait_until(lambda: is_idle(server))
        assert start_call(channel, texts="Yes.", min_length=200).code() == grpc.StatusCode.OK


def test_oversized_request_or_response_is_invalid_argument(remote_client):
    with pytest.raises(InvalidArgument, match="the request has"):
        remote_client.translate([" " * 1000] * 5000)
    with pytest.raises(InvalidArgument, match="the response would have"):
        remote_client.translate([" " * 415] * 10_000)
    # This one is rejected from an estimate, before its hour of decoding.
    with pytest.raises(InvalidArgument, match="max_receive_message_length"):
        remote_client.translate(**LONG_RUNNING_REQUEST, token_scores=True)


def test_metrics_agree_with_response(server, remote_client):
    labels = {
        "model": "attention",
        "strategy": "beam",
        "beam_size": "17-64",
        "traffic": "live",
        "language_pair": "en-de",
    }
    metric_names = (
        "output_length_ratio_count",
        "output_length_ratio_sum",
        "cut_off_outputs_total",
        "source_tokens_total",
        "output_tokens_total",
    )
    initial_totals = {name: get_metric_total(server, name, **labels) for name in metric_names}

    response = remote_client.translate(
        ["Yes.", " ", SENTENCES[-1]], model="attention", strategy=Beam(size=17), max_length=6
    )

    complete, _, truncated = response.translations
    segments = [*complete.segments, *truncated.segments]
    expected_increases = {
        "output_length_ratio_count": 2,
        "output_length_ratio_sum": complete.length_ratio + truncated.length_ratio,
        "cut_off_outputs_total": 1,
        "source_tokens_total": sum(segment.source_length for segment in segments),
        "output_tokens_total": sum(
            len(segment.hypotheses[0].token_ids) + 1 for segment in segments
        ),
    }
    actual_increases = {
        name: get_metric_total(server, name, **labels) - initial_total
        for name, initial_total in initial_totals.items()
    }
    assert actual_increases == pytest.approx(expected_increases)
    for name in "requests_total", "request_seconds_sum", "queue_seconds_sum", "batch_rows_sum":
        assert get_metric_total(server, name, model="attention") > 0


def test_empty_and_repeating_outputs_are_flagged_and_counted(server, remote_client):
    def count_empty_outputs():
        return get_metric_total(server, "empty_outputs_total", traffic="study")

    def count_repeating_outputs():
        return get_metric_total(server, "repeating_outputs_total", traffic="live")

    initial_empty_count = count_empty_outputs()
    initial_repeating_count = count_repeating_outputs()
    source = SENTENCES[-1]
    wide_beam = Beam(size=500, length_penalty=0)

    [empty] = remote_client.translate(source, model="fixed-vector", strategy=wide_beam).translations
    [repeating] = remote_client.translate("Yes.", strategy=Greedy(), min_length=200).translations

    assert (empty.text, empty.flags, empty.length_ratio) == (source, [Flag.FLAG_EMPTY], 0)
    assert Flag.FLAG_REPEATED in repeating.flags
    assert count_empty_outputs() == initial_empty_count + 1
    assert count_repeating_outputs() == initial_repeating_count + 1


def test_request_parameters_do_not_increase_metric_cardinality(server, remote_client):
    def count_series_after_requests(beam_sizes):
        for size in beam_sizes:
            remote_client.translate("Yes.", strategy=Beam(size=size, length_penalty=size / 9))
            with pytest.raises(UnknownModel):
                remote_client.translate("Yes.", model=f"model-{size}")
        return len(scrape_samples(server))

    assert count_series_after_requests([5]) == count_series_after_requests(range(6, 17))


def test_metrics_and_log_contain_no_user_text():
    with run_server() as server, Client(server.address) as client:
        assert PRIVATE_TEXT in client.translate(f"We fly to {PRIVATE_TEXT}.").translations[0].text
        with pytest.raises(DragomanError):
            client.translate(f"{PRIVATE_TEXT} " * 600, raw=True)
        with pytest.raises(DragomanError):
            client.translate("Yes.", model=PRIVATE_TEXT)

        assert PRIVATE_TEXT not in scrape_metrics(server)
        server.process.terminate()
        server.process.wait(EXIT_TIMEOUT_SECONDS)
        log_text = server.log_path.read_text()
        assert "INVALID_ARGUMENT" in log_text
        assert PRIVATE_TEXT not in log_text


def test_internal_error_reveals_no_user_text(monkeypatch, caplog):
    def raise_with_text(tokenizer, text):
        raise ValueError(text)

    async def cause_internal_error(pipeline, settings):
        async with (
            start_server(pipeline, settings) as addresses,
            AsyncClient(addresses.grpc_address) as client,
        ):
            monkeypatch.setattr(Tokenizer, "encode", raise_with_text)
            with pytest.raises(DragomanError, match="the server failed") as raised:
                await client.translate(PRIVATE_TEXT)
            return raised.value

    settings = ServerSettings(port=0, http_port=0)
    with closing(Pipeline(settings)) as pipeline, caplog.at_level(logging.INFO):
        error = asyncio.run(cause_internal_error(pipeline, settings))

    assert "ValueError" in caplog.text
    assert PRIVATE_TEXT not in caplog.text + str(error)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_shutdown_drains_requests_without_waiting_for_health_watch(signal_number):
    texts = SENTENCES * 20
    with (
        run_server("--shutdown-seconds=3000") as server,
        grpc.insecure_channel(server.address) as channel,
    ):
        health_updates = HealthStub(channel).Watch(HealthCheckRequest(service=SERVICE_NAME))
        assert next(health_updates).status == HealthCheckResponse.SERVING
        call = start_call(channel, texts=texts)
        wait_until(lambda: get_metric_total(server, "running_rows") or call.done())

        server.process.send_signal(signal_number)

        assert next(health_updates).status == HealthCheckResponse.NOT_SERVING
        assert len(call.result().translations) == len(texts)
        assert server.process.wait(EXIT_TIMEOUT_SECONDS) == 0
        assert "Traceback" not in server.log_path.read_text()


def test_request_that_exceeds_shutdown_grace_period_gets_unavailable():
    with (
        run_server("--shutdown-seconds=0.2") as server,
        grpc.insecure_channel(server.address) as channel,
    ):
        call = start_call(channel, **LONG_RUNNING_REQUEST)
        wait_until(lambda: get_metric_total(server, "running_rows"))
        server.process.terminate()

        assert call.code() == grpc.StatusCode.UNAVAILABLE
        assert server.process.wait(EXIT_TIMEOUT_SECONDS) == 0
    with Client(server.address) as client, pytest.raises(Unavailable):
        client.translate("Yes.")


def test_startup_fails_if_another_server_has_the_grpc_port(server):
    _, _, port = server.address.rpartition(":")
    with pytest.raises(RuntimeError, match="is the port taken"), run_server(f"--port={port}"):
        pass


def test_startup_fails_if_http_port_is_in_use():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        _, port = listener.getsockname()
        with (
            pytest.raises(RuntimeError, match="Choose another port with --http-port"),
            run_server(f"--http-port={port}"),
        ):
            pass


def test_startup_fails_if_a_bundle_is_damaged(bundle_directory):
    (bundle_directory / WEIGHTS_FILENAME).write_bytes(b"")
    expected_message = f"bundle '{bundle_directory.name}' cannot be loaded: {WEIGHTS_FILENAME}"
    with (
        pytest.raises(RuntimeError, match=expected_message),
        run_server(f"--zoo={bundle_directory.parent}"),
    ):
        pass
