"""The `field` and `description` of an InvalidArgument reach every kind of client."""

import asyncio
from contextlib import closing

import grpc
import pytest
import requests
from google.rpc.error_details_pb2 import BadRequest
from google.rpc.status_pb2 import Status

from dragoman.client import AsyncClient, AsyncLocalClient, Beam, Client, translate_request
from dragoman.config.settings import ServerSettings
from dragoman.errors import InvalidArgument
from dragoman.pipeline.pipeline import Pipeline
from dragoman.server import call_handler, lifecycle
from dragoman.v1.translation_pb2_grpc import TranslationServiceStub

INVALID_REQUEST = translate_request("Yes.", strategy=Beam(size=0))
FIELD = "decoding.beam.size"
DESCRIPTION = "must be from 1 to 1000, not 0"
MESSAGE = f"{FIELD}: {DESCRIPTION}"


def get_client_error(client):
    with pytest.raises(InvalidArgument) as raised:
        client.send(INVALID_REQUEST)
    return raised.value


async def get_async_client_error(client):
    async with client:
        with pytest.raises(InvalidArgument) as raised:
            await client.send(INVALID_REQUEST)
    return raised.value


def get_stock_client_error(address):
    """Return the status message and the field violation that a generated stub receives."""
    with grpc.insecure_channel(address) as channel:
        call = TranslationServiceStub(channel).Translate.future(INVALID_REQUEST)
        assert call.code() == grpc.StatusCode.INVALID_ARGUMENT
    status = Status.FromString(dict(call.trailing_metadata())["grpc-status-details-bin"])
    assert status.message == call.details()  # grpc_status.rpc_status.from_call requires this.
    bad_request = BadRequest()
    assert any(detail.Unpack(bad_request) for detail in status.details)
    [violation] = bad_request.field_violations
    return status.message, violation


def get_http_error(url, body):
    with requests.Session() as session:
        session.trust_env = False  # Ignore proxy variables.
        return session.post(f"{url}/v1/translate", json=body).json()


def test_blocking_clients_raise_field_and_description(client):
    error = get_client_error(client)

    assert (error.field, error.description, str(error)) == (FIELD, DESCRIPTION, MESSAGE)


@pytest.mark.parametrize("is_remote", [False, True])
def test_async_clients_raise_field_and_description(server, is_remote):
    async def get_error():
        client = AsyncClient(server.address) if is_remote else AsyncLocalClient(workers=1)
        return await get_async_client_error(client)

    error = asyncio.run(get_error())

    assert (error.field, error.description, str(error)) == (FIELD, DESCRIPTION, MESSAGE)


def test_stream_item_error_has_field_and_description(client):
    rejected_item, next_item = client.stream([INVALID_REQUEST, translate_request("Yes.")])

    error = rejected_item.error
    assert (error.field, error.description, error.message) == (FIELD, DESCRIPTION, MESSAGE)
    assert next_item.response.translations


def test_stock_grpc_client_receives_bad_request_detail(server):
    message, violation = get_stock_client_error(server.address)

    assert (violation.field, violation.description, message) == (FIELD, DESCRIPTION, MESSAGE)


def test_http_error_has_field_and_description(server):
    assert get_http_error(server.url, {"decoding": {"beam": {"size": 0}}}) == {
        "status": "INVALID_ARGUMENT",
        "message": MESSAGE,
        "field": FIELD,
        "description": DESCRIPTION,
    }


def test_http_error_without_field_has_empty_field_and_description(server):
    error = get_http_error(server.url, {"model": "none"})

    assert (error["status"], error["field"], error["description"]) == ("NOT_FOUND", "", "")


@pytest.mark.parametrize(
    ("description", "is_truncated"),
    [
        pytest.param("x" * 2900, False, id="long"),
        pytest.param("ü" * 490, False, id="largest-trailers"),
        pytest.param("x" * 100_000, True, id="very-long"),
        pytest.param("ü%😀" * 10_000, True, id="very-long-percent-encoded"),
    ],
)
def test_long_message_keeps_status_and_field(description, is_truncated, monkeypatch):
    async def reject_request(*arguments):
        raise InvalidArgument(description, FIELD)

    def get_blocking_error(address):
        with Client(address) as client:
            return get_client_error(client)

    async def check_clients(pipeline, settings):
        async with lifecycle.start_server(pipeline, settings) as (address, url):
            async_error = await get_async_client_error(AsyncClient(address))
            blocking_error = await asyncio.to_thread(get_blocking_error, address)
            message, violation = await asyncio.to_thread(get_stock_client_error, address)
            http_error = await asyncio.to_thread(get_http_error, url, {})
        for error in async_error, blocking_error:
            assert (error.field, str(error)) == (FIELD, message)
            if is_truncated:
                assert error.description.endswith("...")
                assert description.startswith(error.description.removesuffix("..."))
            else:
                assert error.description == description
        assert violation.field == FIELD
        assert (http_error["field"], http_error["description"]) == (FIELD, description)

    monkeypatch.setattr(call_handler, "handle_request", reject_request)
    monkeypatch.setattr(lifecycle, "warm_up_pipeline", lambda pipeline: None)
    settings = ServerSettings(port=0, http_port=0, workers=1)
    with closing(Pipeline(settings)) as pipeline:
        asyncio.run(check_clients(pipeline, settings))
