"""The Node example, on stock gRPC: DNS-based replica discovery, retry hints and error details."""

import json
import os
import shutil
import socketserver
import struct
import subprocess
import threading
from contextlib import contextmanager
from ipaddress import ip_address

import pytest

from dragoman.client import Client
from load.support.harness import run_server
from load.support.monitoring import get_metric_total, wait_until
from support.processes import REPOSITORY_ROOT, run_command, run_command_checked

pytestmark = pytest.mark.system

EXAMPLE_DIRECTORY = REPOSITORY_ROOT / "examples" / "node"
API_KEY = "a-key-for-the-node-example"

# See RFC 1035, section 4.1.
DNS_HEADER_BYTES = 12
DNS_TYPE_AND_CLASS_BYTES = 4
DNS_TYPE_A = 1
DNS_CLASS_IN = 1
DNS_AUTHORITATIVE_RESPONSE_FLAGS = 0x8580
DNS_QUESTION_NAME_POINTER = 0xC000 | DNS_HEADER_BYTES
# The name, the type, the class, a TTL of 0, and the length of an IPv4 address.
DNS_A_RECORD_PREFIX = struct.pack(
    "!HHHIH", DNS_QUESTION_NAME_POINTER, DNS_TYPE_A, DNS_CLASS_IN, 0, 4
)


@pytest.fixture(scope="module")
def node_command(tmp_path_factory):
    """The command that runs a copy of the example, installed from its lock file."""
    root = tmp_path_factory.mktemp("node")
    (root / "proto").symlink_to(REPOSITORY_ROOT / "proto")
    directory = root / "examples" / "node"
    shutil.copytree(EXAMPLE_DIRECTORY, directory, ignore=shutil.ignore_patterns("node_modules"))
    run_command_checked("npm", "ci", "--ignore-scripts", "--no-audit", cwd=directory)
    return ["node", directory / "translate.js"]


def build_dns_response(query, ip_addresses):
    name_end = query.index(0, DNS_HEADER_BYTES) + 1
    [record_type] = struct.unpack_from("!H", query, name_end)
    records = []
    if record_type == DNS_TYPE_A:
        records = [DNS_A_RECORD_PREFIX + ip_address(address).packed for address in ip_addresses]
    query_id = query[:2]
    # The flags, then the counts of questions, answers, authority records and additional records.
    header = struct.pack("!5H", DNS_AUTHORITATIVE_RESPONSE_FLAGS, 1, len(records), 0, 0)
    question = query[DNS_HEADER_BYTES : name_end + DNS_TYPE_AND_CLASS_BYTES]
    return b"".join([query_id, header, question, *records])


@contextmanager
def run_dns_server(ip_addresses):
    """Resolve every name to the current contents of the list `ip_addresses`. Yield the UDP port."""

    class DnsHandler(socketserver.BaseRequestHandler):
        def handle(self):
            query, udp_socket = self.request
            udp_socket.sendto(build_dns_response(query, ip_addresses), self.client_address)

    with socketserver.UDPServer(("127.0.0.1", 0), DnsHandler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def test_node_and_python_clients_discover_a_new_replica(node_command):
    flags = ["--workers=1", "--max-connection-age-seconds=1"]
    ip_addresses = ["127.0.0.1"]
    # Without this, grpc-js uses the system resolver instead of the DNS server in the target.
    environment = os.environ | {"GRPC_NODE_USE_ALTERNATIVE_RESOLVER": "true"}

    def have_both_clients_reached(replica):
        """Send a request from each client. The metrics distinguish the clients by model."""
        print("A dog runs.", file=node_process.stdin, flush=True)
        assert "Hund" in node_process.stdout.readline()
        response = python_client.translate("A dog runs.", model="transformer")
        assert "Hund" in response.translations[0].text
        return all(
            get_metric_total(replica, "requests_total", model=model, status="OK")
            for model in ("attention", "transformer")
        )

    with run_server(*flags) as first_replica, run_dns_server(ip_addresses) as dns_port:
        port = first_replica.address.rpartition(":")[2]
        target = f"dns://127.0.0.1:{dns_port}/dragoman.test:{port}"
        with (
            subprocess.Popen(
                [*node_command, target, "--model=attention"],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            ) as node_process,
            Client(target) as python_client,
        ):
            wait_until(lambda: have_both_clients_reached(first_replica))
            with run_server(*flags, "--host=127.0.0.2", f"--port={port}") as second_replica:
                ip_addresses.append("127.0.0.2")
                wait_until(lambda: have_both_clients_reached(second_replica))

                first_replica.process.kill()
                first_replica.process.wait()
                for _ in range(4):
                    assert have_both_clients_reached(second_replica)
    assert node_process.returncode == 0


def test_node_client_follows_retry_hints_and_decodes_error_details(node_command, tmp_path):
    keys_path = tmp_path / "keys"
    keys_path.write_text(f"node {API_KEY} 1\n")  # One request per second.
    environment = os.environ | {"DRAGOMAN_API_KEY": API_KEY}

    def translate_lines(line_count, *flags):
        text = "A dog runs.\n" * line_count
        return run_command(*node_command, server.address, *flags, input=text, env=environment)

    with run_server("--workers=1", f"--api-keys-file={keys_path}") as server:
        result_without_retries = translate_lines(30, "--no-retries")
        result_with_retries = translate_lines(3)

    assert result_without_retries.returncode == 1
    error = json.loads(result_without_retries.stderr.splitlines()[0])
    assert error["status"] == error["google.rpc.ErrorInfo"]["reason"] == "RESOURCE_EXHAUSTED"
    assert error["google.rpc.RequestInfo"]["requestId"]
    retry_delay = error["google.rpc.RetryInfo"]["retryDelay"]
    expected_pushback_ms = 1e3 * retry_delay["seconds"] + retry_delay["nanos"] / 1e6
    assert error["pushbackMs"] > 0
    assert error["pushbackMs"] == pytest.approx(expected_pushback_ms, abs=1)
    assert result_with_retries.returncode == 0, result_with_retries.stderr
    assert result_with_retries.stdout.count("Hund") == 3


def test_node_lock_file_has_no_registry_urls():
    packages = json.loads((EXAMPLE_DIRECTORY / "package-lock.json").read_text())["packages"]

    assert "node_modules/@grpc/grpc-js" in packages
    assert [name for name, package in packages.items() if "resolved" in package] == []
