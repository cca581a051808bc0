"""How a remote client connects: addresses, retries, TLS, proxies and the API key."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.parse import urlsplit

import grpc
import pytest
import trustme
from grpc_health.v1.health import HealthServicer
from grpc_health.v1.health_pb2 import HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import add_HealthServicer_to_server

from dragoman.client import Client
from dragoman.client.address import parse_server_address
from dragoman.client.channel import build_auth_metadata
from dragoman.config.settings import ServerSettings
from dragoman.errors import InvalidArgument, Unavailable
from dragoman.protocol.status_codes import SERVICE_NAME
from dragoman.v1 import translation_pb2 as pb
from dragoman.v1 import translation_pb2_grpc as pb_grpc
from load.support.monitoring import wait_until
from support.processes import find_free_ports

API_KEY = "k" * 20


class CountingServicer(pb_grpc.TranslationServiceServicer):
    """Fails the first `failure_count` Translate calls as UNAVAILABLE."""

    def __init__(self, failure_count=0):
        self.failure_count = failure_count
        self.call_count = 0

    def Translate(self, request, context):
        self.call_count += 1
        if self.call_count <= self.failure_count:
            context.abort(grpc.StatusCode.UNAVAILABLE, "try again")
        return pb.TranslateResponse(model="stub")


@contextmanager
def serve_stub(servicer, certificate=None):
    """Yield the port of a server that reports NOT_SERVING, as one does after SIGTERM."""
    server = grpc.server(ThreadPoolExecutor(4))
    pb_grpc.add_TranslationServiceServicer_to_server(servicer, server)
    health = HealthServicer()
    health.set(SERVICE_NAME, HealthCheckResponse.NOT_SERVING)
    add_HealthServicer_to_server(health, server)
    if certificate:
        key_pair = certificate.private_key_pem.bytes(), certificate.cert_chain_pems[0].bytes()
        port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([key_pair]))
    else:
        port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield port
    finally:
        server.stop(None)


@pytest.fixture
def authority(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    return authority


def test_only_replica_is_used_while_it_is_not_ready():
    with serve_stub(CountingServicer()) as port, Client(f"127.0.0.1:{port}") as client:
        assert client.translate("Yes.").model == "stub"


def test_request_of_almost_the_maximum_size_is_retried():
    servicer = CountingServicer(failure_count=2)

    with serve_stub(servicer) as port, Client(f"127.0.0.1:{port}") as client:
        assert client.translate("x" * 4_190_000).model == "stub"

    assert servicer.call_count == 3


@pytest.mark.parametrize(
    ("host", "certified_name", "options"),
    [
        ("127.0.0.1", "127.0.0.1", {}),
        ("localhost", "localhost", {}),
        ("127.0.0.1", "dragoman.example", {"tls_server_name": "dragoman.example"}),
    ],
)
def test_list_of_replicas_passes_hostname_verification(
    authority, tmp_path, host, certified_name, options
):
    certificate = authority.issue_cert(certified_name)
    servicers = [CountingServicer(), CountingServicer()]

    with (
        serve_stub(servicers[0], certificate) as first_port,
        serve_stub(servicers[1], certificate) as second_port,
        Client(
            f"{host}:{first_port},{host}:{second_port}", tls_ca=tmp_path / "ca.pem", **options
        ) as client,
    ):
        wait_until(lambda: client.translate("Yes.") and all(s.call_count for s in servicers))


@pytest.mark.parametrize(
    ("certified_name", "uses_tls", "has_ca", "expected_message"),
    [
        ("other.example", True, True, "not valid for that name"),
        ("127.0.0.1", True, False, "its CA is not trusted"),
        ("127.0.0.1", False, False, "may require TLS"),
        (None, True, True, "does not use TLS"),
    ],
)
def test_tls_mismatch_is_explained(
    authority, tmp_path, certified_name, uses_tls, has_ca, expected_message
):
    certificate = certified_name and authority.issue_cert(certified_name)
    ca_path = tmp_path / "ca.pem" if has_ca else None

    with (
        serve_stub(CountingServicer(), certificate) as port,
        Client(f"127.0.0.1:{port}", tls=uses_tls, tls_ca=ca_path, retries=False) as client,
        pytest.raises(Unavailable, match=expected_message),
    ):
        client.translate("Yes.")


def test_http_port_is_explained(server):
    with (
        Client(urlsplit(server.url).netloc, retries=False) as client,
        pytest.raises(Unavailable, match="is an HTTP port"),
    ):
        client.translate("Yes.")


def test_url_is_rejected():
    with pytest.raises(InvalidArgument, match="must be HOST:PORT"):
        Client("http://localhost:50051")


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1", "dns:///localhost"])
def test_loopback_calls_bypass_the_proxy(monkeypatch, host):
    [unused_port] = find_free_ports(1)
    monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{unused_port}")
    for name in "no_proxy", "no_grpc_proxy":
        monkeypatch.delenv(name, raising=False)

    with serve_stub(CountingServicer()) as port, Client(f"{host}:{port}") as client:
        assert client.translate("Yes.").model == "stub"


@pytest.mark.parametrize(
    "address",
    [
        "dragoman.example:50051",
        "localhost.example:50051",
        "dns://127.0.0.1:53/dragoman.example:50051",
        "127.0.0.1:1,192.0.2.1:1",
        "ipv6:[2001:db8::1]:1",
    ],
)
def test_key_crosses_a_network_only_with_tls_or_permission(monkeypatch, address):
    server_address = parse_server_address(address)
    monkeypatch.setenv("DRAGOMAN_API_KEY", API_KEY)

    with pytest.raises(InvalidArgument, match="unencrypted"):
        build_auth_metadata(server_address, {})
    assert build_auth_metadata(server_address, {"tls": True})
    assert build_auth_metadata(server_address, {"allow_plaintext_keys": True})
    monkeypatch.setenv("DRAGOMAN_ALLOW_PLAINTEXT_KEYS", "true")
    assert build_auth_metadata(server_address, {})


@pytest.mark.parametrize(
    "address", ["localhost:1", "[::1]:1", "ipv4:127.0.0.1:1,127.0.0.2:1", "unix:/run/dragoman"]
)
def test_key_needs_no_tls_on_this_computer(address):
    assert build_auth_metadata(parse_server_address(address), {"api_key": API_KEY})


def test_server_accepts_keys_from_a_network_only_with_tls_or_permission():
    settings = {"host": "0.0.0.0", "api_keys_file": "keys"}

    with pytest.raises(InvalidArgument, match="unencrypted"):
        ServerSettings.load(**settings)
    assert ServerSettings.load(**settings, tls_cert="a", tls_key="b")
    assert ServerSettings.load(**settings, allow_plaintext_keys=True)
