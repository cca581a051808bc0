"""API keys, rate limits and TLS: on every RPC and HTTP route, and across a hot reload."""

import asyncio
import signal
import threading

import grpc
import pytest
import requests
import trustme
from google.rpc.error_details_pb2 import RequestInfo, RetryInfo
from google.rpc.status_pb2 import Status
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from dragoman.client import AsyncClient, Client, translate_request
from dragoman.config.settings import ServerSettings
from dragoman.errors import InvalidArgument, Overloaded, Unauthenticated, Unavailable
from dragoman.server.auth.api_keys import ApiKeyStore, RateLimiter
from dragoman.server.http_gateway import PLAYGROUND_FILES, REQUEST_TYPES_BY_ROUTE
from dragoman.v1 import translation_pb2 as pb
from dragoman.v1.translation_pb2_grpc import TranslationServiceStub
from load.support.harness import run_server
from load.support.monitoring import wait_until

KEY = "k" * 20
LOW_RATE_KEY = "l" * 20
MEDIUM_RATE_KEY = "m" * 20
NEW_KEY = "n" * 20
KEYS_FILE_TEXT = f"# A comment.\nweb {KEY}\nlow {LOW_RATE_KEY} 0.01\nmedium {MEDIUM_RATE_KEY} 2\n"
RPC_METHODS = pb.DESCRIPTOR.services_by_name["TranslationService"].methods
HTTP_ROUTES = [
    *(("GET", path) for path in (*PLAYGROUND_FILES, "/metrics", "/v1/models", "/none")),
    *(("POST", f"/v1/{route}") for route in REQUEST_TYPES_BY_ROUTE),
]


def send_http_request(method, url, **options):
    with requests.Session() as session:
        session.trust_env = False  # Ignore proxy variables.
        return session.request(method, url, json={}, **options)


def is_call_accepted(call):
    try:
        call()
    except Unavailable, Unauthenticated, requests.ConnectionError:
        return False
    return True


def build_auth_metadata(key):
    return [("authorization", f"Bearer {key}")]


@pytest.fixture(scope="module")
def keys_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "keys"
    path.write_text(KEYS_FILE_TEXT)
    return path


@pytest.fixture(scope="module")
def auth_server(keys_path):
    """A server that requires the API keys of `keys_path`."""
    with run_server(f"--api-keys-file={keys_path}", "--reload-seconds=0.05") as server:
        yield server


@pytest.mark.parametrize(
    "authorization", [None, "Bearer " + "x" * 20, KEY, "Bearer ", "Bearer web"]
)
def test_every_rpc_and_route_except_health_requires_valid_key(auth_server, authorization, run_cli):
    metadata = [("authorization", authorization)] if authorization else []
    with grpc.insecure_channel(auth_server.address) as channel:
        for method in RPC_METHODS:
            rpc = channel.stream_stream(f"/{method.containing_service.full_name}/{method.name}")
            assert rpc(iter([b""]), metadata=metadata).code() == grpc.StatusCode.UNAUTHENTICATED
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            ProtoReflectionDescriptorDatabase(channel).get_services()
    for method, path in HTTP_ROUTES:
        response = send_http_request(method, auth_server.url + path, headers=dict(metadata))
        assert response.status_code == 401
    assert run_cli("health", "--server", auth_server.address).out == "SERVING\n"


def test_valid_key_authenticates_clients_commands_and_browsers(
    auth_server, run_cli, tmp_path, monkeypatch
):
    async def translate_in_stream():
        async with AsyncClient(auth_server.address, api_key=KEY) as client:
            return [item async for item in client.stream([translate_request("A dog runs.")])]

    [item] = asyncio.run(translate_in_stream())
    assert "Hund" in item.response.translations[0].text

    assert send_http_request("GET", auth_server.url, auth=("anyone", KEY)).ok
    headers = {"Authorization": f"bearer {KEY}"}
    assert send_http_request("GET", auth_server.metrics_url, headers=headers).ok

    command = ["translate", "A dog runs.", "--server", auth_server.address]
    assert "API key is needed" in run_cli(*command, status=1).err
    key_path = tmp_path / "key"
    key_path.write_text(KEY + "\r\n", encoding="utf-8-sig")
    assert "Hund" in run_cli(*command, "--api-key-file", key_path).out
    monkeypatch.setenv("DRAGOMAN_API_KEY", KEY)
    assert "Hund" in run_cli(*command).out


def test_rate_limit_is_per_key_across_transports_and_reports_retry_delay(auth_server):
    with (
        Client(auth_server.address, api_key=LOW_RATE_KEY, retries=False) as limited_client,
        Client(auth_server.address, api_key=KEY) as unlimited_client,
    ):
        limited_client.translate("Yes.")
        with pytest.raises(Overloaded, match=r"0\.01 requests a second") as raised:
            limited_client.translate("Yes.")
        unlimited_client.translate("Yes.")
    assert raised.value.retry_seconds > 20

    response = send_http_request("POST", auth_server.url + "/v1/translate", auth=("", LOW_RATE_KEY))
    assert response.status_code == 429
    assert int(response.headers["Retry-After"]) > 20

    with grpc.insecure_channel(auth_server.address) as channel:
        stub = TranslationServiceStub(channel)
        metadata = [*build_auth_metadata(LOW_RATE_KEY), ("x-request-id", "request-1")]
        call = stub.Translate.future(pb.TranslateRequest(), metadata=metadata)
        status = Status.FromString(dict(call.trailing_metadata())["grpc-status-details-bin"])
    retry_info = RetryInfo()
    request_info = RequestInfo()
    assert sum(detail.Unpack(retry_info) for detail in status.details) == 1
    assert sum(detail.Unpack(request_info) for detail in status.details) == 1
    assert retry_info.retry_delay.seconds > 20
    assert request_info.request_id == "request-1"


def test_client_retries_after_suggested_delay(auth_server):
    with Client(auth_server.address, api_key=MEDIUM_RATE_KEY) as client:
        for _ in range(6):
            assert client.list_models().models


def test_rate_limiter_lends_one_token_to_unary_call_while_stream_waits():
    async def acquire_while_stream_waits():
        rate_limiter = RateLimiter("web", rate=0.01)
        rate_limiter.acquire(is_stream=True)
        stream_task = asyncio.create_task(rate_limiter.wait_for_token(100))
        await asyncio.sleep(0)
        rate_limiter.acquire()
        with pytest.raises(Overloaded):
            rate_limiter.acquire()
        stream_task.cancel()

    asyncio.run(acquire_while_stream_waits())


def test_one_key_cannot_use_all_stream_slots(auth_server):
    input_ended = threading.Event()
    with grpc.insecure_channel(auth_server.address) as channel:
        stub = TranslationServiceStub(channel)
        # Each input blocks until `input_ended` is set, and then ends without an item.
        calls = [
            stub.TranslateStream(iter(input_ended.wait, True), metadata=build_auth_metadata(KEY))
            for _ in range(ServerSettings().max_streams + 1)
        ]
        wait_until(lambda: any(call.done() for call in calls))

        other_call = stub.TranslateStream(iter([]), metadata=build_auth_metadata(LOW_RATE_KEY))

        assert other_call.code() == grpc.StatusCode.OK
        input_ended.set()
        assert {call.code().name for call in calls} == {"OK", "RESOURCE_EXHAUSTED"}


def test_malformed_http_request_is_logged_with_its_request_id(auth_server):
    headers = {"X-Request-Id": "malformed", "Content-Type": "text/plain"}
    url = auth_server.url + "/v1/translate"

    response = send_http_request("POST", url, auth=("", KEY), headers=headers)

    assert response.status_code == 415
    assert response.headers["X-Request-Id"] == "malformed"
    wait_until(lambda: '"request_id": "malformed"' in auth_server.log_path.read_text())


def test_keys_reload_while_serving_and_invalid_file_changes_nothing(auth_server, keys_path):
    def has_counted_failed_reload():
        metrics = send_http_request("GET", auth_server.metrics_url, auth=("", NEW_KEY)).text
        return 'outcome="failed",part="keys"} 1' in metrics

    with (
        Client(auth_server.address, api_key=KEY) as old_client,
        Client(auth_server.address, api_key=NEW_KEY) as new_client,
    ):
        keys_path.write_text(f"web {NEW_KEY}\n")
        wait_until(lambda: is_call_accepted(new_client.list_models))
        assert not is_call_accepted(old_client.list_models)

        keys_path.write_text("web short\n")
        wait_until(has_counted_failed_reload)

        keys_path.write_text("")
        wait_until(lambda: not is_call_accepted(new_client.list_models))

        keys_path.write_text(KEYS_FILE_TEXT)
        wait_until(lambda: is_call_accepted(old_client.list_models))


@pytest.mark.parametrize(
    "line", ["web\t{0}\t5", "web,{0},5", " web ; {0} ;5;  # a note", "web {0} 5.0\r"]
)
def test_key_store_accepts_common_separators_and_utf16(line, tmp_path):
    path = tmp_path / "keys"
    path.write_text("\n" + line.format(KEY) + "\n", encoding="utf-16")

    rate_limiter = ApiKeyStore(path, default_rate=0).authenticate(f"Bearer {KEY}")

    assert (rate_limiter.name, rate_limiter.rate) == ("web", 5)


@pytest.mark.parametrize(
    "text",
    [
        "",
        KEY,
        f"a {KEY} many",
        f"a {KEY}\nb {KEY}",
        f"a {KEY} 1\na {NEW_KEY} 2",
        "a " + KEY[:9],
        f'a "{KEY}"',
    ],
)
def test_key_store_rejects_invalid_file_without_quoting_keys(text, tmp_path):
    path = tmp_path / "keys"
    path.write_text(text)

    with pytest.raises(InvalidArgument, match=r"line \d|no keys") as raised:
        ApiKeyStore(path, default_rate=0)

    assert KEY[:9] not in str(raised.value)


def create_certificates(directory):
    """Write a new CA, and its certificates for a server and a client, into `directory`."""
    authority = trustme.CA()
    directory.mkdir()
    authority.cert_pem.write_to_path(directory / "ca")
    for role in "server", "client":
        certificate = authority.issue_cert("127.0.0.1")
        certificate.cert_chain_pems[0].write_to_path(directory / role)
        certificate.private_key_pem.write_to_path(directory / f"{role}.key")
    return directory


def replace_symlink(path, target):
    """Point `path` at `target` atomically, as Kubernetes does to update a mounted secret."""
    temporary_path = path.with_name("next")
    temporary_path.symlink_to(target)
    temporary_path.replace(path)


def list_accepting_ports(server, ca_directory, client_directory):
    """Return which of "grpc" and "http" complete a call.

    The client trusts the CA in `ca_directory`, and presents the certificate in `client_directory`,
    or no certificate if that is None.
    """
    ca_path = str(ca_directory / "ca")
    grpc_options = {"tls_ca": ca_path, "retries": False}
    http_options = {"verify": ca_path}
    if client_directory:
        certificate_path = str(client_directory / "client")
        key_path = str(client_directory / "client.key")
        grpc_options |= {"tls_cert": certificate_path, "tls_key": key_path}
        http_options["cert"] = (certificate_path, key_path)
    ports = []
    with Client(server.address, **grpc_options) as client:
        if is_call_accepted(client.list_models):
            ports.append("grpc")
    if is_call_accepted(lambda: send_http_request("GET", server.metrics_url, **http_options)):
        ports.append("http")
    return ports


def test_mutual_tls_applies_to_both_ports_and_rotates(tmp_path, run_cli):
    both_ports = ["grpc", "http"]
    old_directory = create_certificates(tmp_path / "old")
    new_directory = create_certificates(tmp_path / "new")
    mount_path = tmp_path / "mounted"
    replace_symlink(mount_path, old_directory)
    server_flags = [
        f"--tls-cert={mount_path}/server",
        f"--tls-key={mount_path}/server.key",
        f"--tls-client-ca={mount_path}/ca",
        "--reload-seconds=0",
    ]
    client_flags = [
        f"--tls-ca={old_directory}/ca",
        f"--tls-client-cert={old_directory}/client",
        f"--tls-client-key={old_directory}/client.key",
    ]
    with run_server(*server_flags) as server:
        assert list_accepting_ports(server, old_directory, old_directory) == both_ports
        assert list_accepting_ports(server, old_directory, None) == []
        assert list_accepting_ports(server, old_directory, new_directory) == []
        assert list_accepting_ports(server, new_directory, old_directory) == []
        with Client(server.address, retries=False) as plaintext_client:
            assert not is_call_accepted(plaintext_client.list_models)
        assert "transformer" in run_cli("models", "--server", server.address, *client_flags).out

        replace_symlink(mount_path, new_directory)
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: list_accepting_ports(server, new_directory, new_directory) == both_ports)
        assert list_accepting_ports(server, new_directory, old_directory) == []
        assert list_accepting_ports(server, old_directory, old_directory) == []

        # A key that does not match its certificate changes nothing.
        (new_directory / "server.key").write_bytes((old_directory / "server.key").read_bytes())
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "certificates failed" in server.log_path.read_text())
        assert list_accepting_ports(server, new_directory, new_directory) == both_ports
