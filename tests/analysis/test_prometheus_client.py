"""The queries of `dragoman experiment`, against a stub of Prometheus's HTTP API."""

import json
import ssl
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import trustme

from dragoman.analysis.experiments.prometheus import PrometheusClient
from dragoman.errors import InvalidArgument, Unavailable

DAY_SECONDS = 86_400


def build_body(*values, **fields):
    result = [{"metric": {}, "value": [0, str(value)]} for value in values]
    return {"status": "success", "data": {"result": result}, **fields}


@contextmanager
def serve_prometheus(respond, ssl_context=None):
    """Yield the port of a server that sends the (status, body) that `respond(request)` returns."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = respond(self)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *arguments):
            """Keep the access log out of the test output."""

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        if ssl_context:
            server.socket = ssl_context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


@pytest.mark.parametrize("fields", [{"warnings": ["a store is down"]}, {"isPartial": True}])
def test_partial_response_is_an_error(fields):
    with (
        serve_prometheus(lambda request: (200, build_body(1, **fields))) as port,
        pytest.raises(Unavailable, match="may lack data"),
    ):
        PrometheusClient(f"127.0.0.1:{port}", "90d").query_arms()


@pytest.mark.parametrize(
    ("age_days", "retains_start", "expected"),
    [(5, True, True), (20, False, False), (99, True, False)],
)
def test_covers_start_detects_retention_and_a_short_lookback(age_days, retains_start, expected):
    def respond(request):
        if "count_over_time" in request.path:
            return 200, build_body(1) if retains_start else build_body()
        return 200, build_body(time.time() - age_days * DAY_SECONDS)

    with serve_prometheus(respond) as port:
        assert PrometheusClient(f"127.0.0.1:{port}", "90d").covers_start("eras", "1") is expected


def test_command_sends_its_token_to_a_server_of_its_own_ca(run_cli, tmp_path):
    def respond(request):
        is_authorized = request.headers["Authorization"] == "Bearer secret"
        return (200, build_body()) if is_authorized else (401, {})

    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    ssl_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(ssl_context)
    (tmp_path / "token").write_text("secret\r\n")

    with serve_prometheus(respond, ssl_context) as port:
        arguments = ["experiment", f"--prometheus=https://127.0.0.1:{port}"]
        assert "--prometheus-ca" in run_cli(*arguments, status=1).err
        arguments.append(f"--prometheus-ca={tmp_path / 'ca.pem'}")
        assert "denied access" in run_cli(*arguments, status=1).err
        arguments.append(f"--prometheus-token-file={tmp_path / 'token'}")
        assert "has no experiment metrics" in run_cli(*arguments, status=1).err


def test_token_does_not_cross_a_network_unencrypted(monkeypatch):
    monkeypatch.setattr("requests.get", lambda *arguments, **options: pytest.fail("it was sent"))

    with pytest.raises(InvalidArgument, match="unencrypted"):
        PrometheusClient("http://prometheus.example", "90d", bearer_token="secret").query_arms()
