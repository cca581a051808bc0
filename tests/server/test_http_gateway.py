"""The HTTP gateway: the same responses and errors as gRPC, and no access from other origins."""

import json
import socket

import pytest
import requests
from google.protobuf.json_format import ParseDict

from dragoman.errors import DragomanError
from dragoman.v1 import translation_pb2 as pb
from load.support.monitoring import get_metric_total, wait_until
from support.helpers import BUILT_IN_MODEL_NAMES

JSON_HEADERS = {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
def send_request(server):
    """A function that sends an HTTP request to a path of `server`."""
    with requests.Session() as session:
        session.trust_env = False  # Ignore proxy variables.
        yield lambda method, path, **options: session.request(method, server.url + path, **options)


def test_translate_route_returns_same_translations_as_grpc(send_request, remote_client):
    body = {"texts": ["A dog runs. 😀"], "model": "attention", "decoding": {"beam": {"nBest": 2}}}

    response = send_request("POST", "/v1/translate", json=body)

    actual = ParseDict(response.json(), pb.TranslateResponse())
    expected = remote_client.send(ParseDict(body, pb.TranslateRequest()))
    assert actual.translations == expected.translations


def test_models_route_lists_built_in_models(send_request):
    models = send_request("GET", "/v1/models").json()["models"]

    assert [model["name"] for model in models] == list(BUILT_IN_MODEL_NAMES)


def test_score_route_ranks_candidates(send_request):
    item = {"source": "Yes.", "candidates": [{"text": "Nein."}, {"text": "Ja."}]}

    response = send_request("POST", "/v1/score", json={"items": [item]})

    assert response.json()["items"][0]["order"] == [1, 0]


def test_feedback_route_does_not_count_unknown_experiment(send_request):
    body = {"feedback_token": "a/b/1/0a", "rating": "RATING_GOOD"}

    assert send_request("POST", "/v1/feedback", json=body).json() == {"counted": False}


@pytest.mark.parametrize(
    ("body", "expected_status"),
    [
        ({"model": "none"}, 404),
        ({"decoding": {"beam": {"size": 1001}}}, 400),
        ({"texts": ["a"] * 10_001}, 400),
        ({"texts": ["a " * 600], "raw": True}, 400),
    ],
)
def test_gateway_returns_same_error_as_grpc(send_request, remote_client, body, expected_status):
    with pytest.raises(DragomanError) as raised:
        remote_client.send(ParseDict(body, pb.TranslateRequest()))

    response = send_request("POST", "/v1/translate", json=body)

    assert response.status_code == expected_status
    assert response.json()["message"] == str(raised.value)


@pytest.mark.parametrize(
    ("body", "expected_status", "expected_cause"),
    [
        (b"{", 400, "not JSON"),
        (b'"\xff"', 400, "not JSON"),
        (b"[" * 100_000, 400, "not JSON"),
        (b"[]", 400, "JSON object"),
        (b'{"text": "a"}', 400, 'no field named "text"'),
        (b'{"texts": "a"}', 400, "texts"),
        (b'{"texts": ["\\ud800"]}', 400, "surrogate"),
        (b'{"\\ud800": 1}', 400, ""),
        (b'{"decoding": 7}', 400, "decoding"),
        (b'{"decoding": {"max_length": 1e999}}', 400, "max_length"),
        (b'{"format": []}', 400, "format"),
        (b" " * (5 << 20), 413, "4194304 bytes"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_gateway_rejects_malformed_body_with_cause(
    send_request, body, expected_status, expected_cause
):
    response = send_request("POST", "/v1/translate", data=body, headers=JSON_HEADERS)

    assert response.status_code == expected_status
    assert response.json()["status"] == "INVALID_ARGUMENT"
    assert expected_cause in response.json()["message"]


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({"Content-Type": "text/plain"}, 415),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "other.example:9464", "Origin": "http://other.example:9464"}, 403),
        ({"Host": "localhost:9464", "Origin": "http://localhost:9464"}, 200),
        ({"Host": "[::1]"}, 200),
    ],
)
def test_gateway_accepts_only_same_origin_requests(send_request, headers, expected_status):
    response = send_request("POST", "/v1/translate", data=b"{}", headers=JSON_HEADERS | headers)

    assert response.status_code == expected_status
    assert "Access-Control-Allow-Origin" not in response.headers


def test_unknown_path_returns_json_error(send_request):
    assert send_request("GET", "/v1/translations").json()["status"] == "NOT_FOUND"


def test_other_sites_cannot_frame_playground_or_read_metrics(send_request):
    assert "frame-ancestors 'none'" in send_request("GET", "/").headers["Content-Security-Policy"]
    assert send_request("GET", "/metrics", headers={"Host": "other.example"}).status_code == 403


def test_client_disconnect_aborts_request(server):
    body = json.dumps({"texts": ["Yes."] * 2000, "decoding": {"min_length": 200}})
    headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    _, _, port = server.url.rpartition(":")
    initial_count = get_metric_total(server, "requests_total", status="CANCELLED")

    with socket.create_connection(("127.0.0.1", int(port))) as connection:
        connection.sendall(f"POST /v1/translate HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
        wait_until(lambda: get_metric_total(server, "running_rows"))

    wait_until(lambda: not get_metric_total(server, "running_rows"))
    assert get_metric_total(server, "requests_total", status="CANCELLED") == initial_count + 1
