"""Test that no request is lost in a rolling restart, a model reload or the crash of a replica."""

import argparse
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import cycle, islice
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import NamedTuple

from dragoman.bundle.registry import BundleRegistry
from dragoman.client import Client
from dragoman.errors import DragomanError
from load.support.harness import DRAGOMAN_COMMAND, ServerProcess, describe_hardware, run_server
from load.support.monitoring import SCRAPE_INTERVAL_SECONDS, get_metric_total, wait_until
from load.support.request_generator import TEXTS_OPTION_HELP, read_texts
from load.support.thresholds import CheckResult, compute_quantile, report_checks

MODEL_NAME = "live"
OLD_BUNDLE_NAME = "attention"
NEW_BUNDLE_NAME = "transformer"
REPLICA_COUNT = 2
REQUEST_TIMEOUT_SECONDS = 60
SHUTDOWN_TIMEOUT_SECONDS = 60
BULK_JOB_TIMEOUT_SECONDS = 600
MAX_REPORTED_ERRORS = 3
STREAM_ITEM_METHOD = "TranslateStreamItem"


class Replica:
    """A server process that restarts on the same port."""

    def __init__(self, flags: list[str]) -> None:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            free_port = listener.getsockname()[1]
        self._flags = [*flags, f"--port={free_port}"]
        self._exit_stack = ExitStack()
        self.server = self._start_server()

    def restart(self) -> int:
        """Send SIGTERM, start a new process, and return the exit status of the old one."""
        self.server.process.terminate()
        exit_status = self.server.process.wait(SHUTDOWN_TIMEOUT_SECONDS)
        self.close()
        self.server = self._start_server()
        return exit_status

    def count_completed_requests(self, method: str = "Translate") -> float:
        return get_metric_total(self.server, "requests_total", method=method, status="OK")

    def close(self) -> None:
        self._exit_stack.close()

    def _start_server(self) -> ServerProcess:
        return self._exit_stack.enter_context(run_server(*self._flags))


class ResponseRecord(NamedTuple):
    weights_sha256: str
    latency_seconds: float


class BackgroundLoad:
    """Closed-loop threads that share one client with its default retries and load balancing."""

    def __init__(self, client: Client, texts: list[str], thread_count: int) -> None:
        self._client = client
        self._texts = texts
        self._thread_count = thread_count
        self.responses: list[ResponseRecord] = []
        self.errors: list[str] = []

    @contextmanager
    def run(self) -> Iterator[None]:
        """Send single sentences until the `with` block exits."""
        stop_event = threading.Event()
        with ThreadPoolExecutor(self._thread_count) as executor:
            futures = [
                executor.submit(self._send_requests, Random(seed), stop_event)
                for seed in range(self._thread_count)
            ]
            try:
                yield
            finally:
                stop_event.set()
        for future in futures:
            future.result()

    def build_result(self, name: str, has_succeeded: bool, details: str) -> CheckResult:
        """Return a result that passes if the operation `has_succeeded` and no request failed."""
        latencies = [response.latency_seconds for response in self.responses]
        request_count = len(self.errors) + len(self.responses)
        top_errors = Counter(self.errors).most_common(MAX_REPORTED_ERRORS)
        error_details = "".join(f"; {count} {error}" for error, count in top_errors)
        return CheckResult(
            name,
            has_succeeded and bool(self.responses) and not self.errors,
            f"{len(self.errors)} of {request_count} requests failed, "
            f"p99 {compute_quantile(latencies, 0.99):.2f} s, "
            f"slowest {compute_quantile(latencies, 1):.2f} s; {details}{error_details}",
        )

    def _send_requests(self, rng: Random, stop_event: threading.Event) -> None:
        while not stop_event.is_set():
            text = rng.choice(self._texts)
            start_time = time.monotonic()
            try:
                response = self._client.translate(
                    text, model=MODEL_NAME, timeout=REQUEST_TIMEOUT_SECONDS
                )
            except DragomanError as error:
                self.errors.append(f"{type(error).__name__}: {error}")
            else:
                latency_seconds = time.monotonic() - start_time
                self.responses.append(ResponseRecord(response.weights_sha256, latency_seconds))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=Path, help=TEXTS_OPTION_HELP)
    parser.add_argument("--callers", type=int, default=16, help="concurrent client threads")
    parser.add_argument(
        "--settle-seconds", type=float, default=5, help="load duration before and after each change"
    )
    parser.add_argument("--lines", type=int, default=3000, help="line count of the bulk job")
    parser.add_argument("server_flags", nargs="*", help="flags for the servers, after --")
    options = parser.parse_args()
    texts = read_texts(options.texts)

    print(describe_hardware())
    with ExitStack() as stack:
        zoo = Path(stack.enter_context(TemporaryDirectory()))
        publish_bundle(zoo, OLD_BUNDLE_NAME)
        flags = [f"--zoo={zoo}", "--workers=1", "--linger-seconds=2", *options.server_flags]
        replicas = [stack.enter_context(closing(Replica(flags))) for _ in range(REPLICA_COUNT)]
        addresses = ",".join(replica.server.address for replica in replicas)
        with Client(addresses) as client:
            load = BackgroundLoad(client, texts, options.callers)
            result = check_rolling_restart(replicas, load, options.settle_seconds)
            exit_status = report_checks([result])

            load = BackgroundLoad(client, texts, options.callers)
            result = check_model_reload(replicas, zoo, load, options.settle_seconds)
            exit_status |= report_checks([result])
        result = check_bulk_job_failover(replicas, addresses, texts, options.lines)
        return exit_status | report_checks([result])


def publish_bundle(zoo: Path, built_in_name: str) -> str:
    """Atomically link MODEL_NAME in `zoo` to a built-in bundle, and return its weights' SHA-256."""
    bundle = BundleRegistry().get_bundle(built_in_name)
    temporary_link = zoo / ".next"
    temporary_link.symlink_to(bundle.directory)
    temporary_link.replace(zoo / MODEL_NAME)
    return bundle.weights_sha256


def check_rolling_restart(
    replicas: list[Replica], load: BackgroundLoad, settle_seconds: float
) -> CheckResult:
    """Restart the replicas one by one. Each must exit with status 0 and receive traffic again."""
    exit_statuses = []
    recovered_count = 0
    with load.run():
        time.sleep(settle_seconds)
        for replica in replicas:
            exit_statuses.append(replica.restart())
            with suppress(TimeoutError):  # The result reports it.
                wait_until(replica.count_completed_requests, poll_seconds=SCRAPE_INTERVAL_SECONDS)
                recovered_count += 1
            time.sleep(settle_seconds)
    return load.build_result(
        "restarts",
        has_succeeded=not any(exit_statuses) and recovered_count == len(replicas),
        details=f"exit statuses {exit_statuses}, and {recovered_count} of {len(replicas)} "
        "received traffic again",
    )


def check_model_reload(
    replicas: list[Replica], zoo: Path, load: BackgroundLoad, settle_seconds: float
) -> CheckResult:
    """Replace the model's bundle in `zoo`. Every replica must start to serve the new weights."""

    def is_serving_new_weights() -> bool:
        labels = {"model": MODEL_NAME, "weights_sha256": new_sha256}
        for replica in replicas:
            if not get_metric_total(replica.server, "model_info", **labels):
                return False
        return bool(load.responses) and load.responses[-1].weights_sha256 == new_sha256

    reload_seconds = None
    with load.run():
        with suppress(TimeoutError):  # The result reports both timeouts.
            wait_until(lambda: load.responses)
        time.sleep(settle_seconds)
        new_sha256 = publish_bundle(zoo, NEW_BUNDLE_NAME)
        start_time = time.monotonic()
        with suppress(TimeoutError):
            wait_until(is_serving_new_weights, poll_seconds=SCRAPE_INTERVAL_SECONDS)
            reload_seconds = time.monotonic() - start_time
        time.sleep(settle_seconds)

    new_count = sum(response.weights_sha256 == new_sha256 for response in load.responses)
    old_count = len(load.responses) - new_count
    details = f"{old_count} responses from the old weights and {new_count} from the new, "
    if reload_seconds is None:
        details += "which at least one replica never served"
    else:
        details += f"which both replicas served after {reload_seconds:.1f} s"
    return load.build_result("reload", has_succeeded=reload_seconds is not None, details=details)


def check_bulk_job_failover(
    replicas: list[Replica], addresses: str, texts: list[str], line_count: int
) -> CheckResult:
    """Kill the replica that serves a `dragoman translate` stream. The output must not change."""
    # The lines are numbered, so that a duplicated or reordered line changes the output.
    numbered_texts = enumerate(islice(cycle(texts), line_count), 1)
    input_lines = [f"{text} That was {number}.\n".encode() for number, text in numbered_texts]
    command = [*DRAGOMAN_COMMAND, "translate", f"--server={addresses}"]
    expected_output = subprocess.run(
        command,
        input=b"".join(input_lines),
        capture_output=True,
        check=True,
        timeout=BULK_JOB_TIMEOUT_SECONDS,
    ).stdout
    initial_item_counts = {
        replica: replica.count_completed_requests(STREAM_ITEM_METHOD) for replica in replicas
    }
    replica_killed = threading.Event()

    def find_active_replicas() -> list[Replica]:
        return [
            replica
            for replica in replicas
            if replica.count_completed_requests(STREAM_ITEM_METHOD) > initial_item_counts[replica]
        ]

    def write_input() -> None:
        """Delay the last line, so that the job cannot finish before its replica is killed."""
        assert job.stdin
        with job.stdin:
            job.stdin.write(b"".join(input_lines[:-1]))
            job.stdin.flush()
            replica_killed.wait(BULK_JOB_TIMEOUT_SECONDS)
            job.stdin.write(input_lines[-1])

    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job,
        ThreadPoolExecutor() as executor,
    ):
        assert job.stdout
        output_lines: list[bytes] = []
        executor.submit(write_input)
        read_future = executor.submit(output_lines.extend, job.stdout)
        try:
            wait_until(
                lambda: output_lines and find_active_replicas(),
                timeout_seconds=BULK_JOB_TIMEOUT_SECONDS,
                poll_seconds=SCRAPE_INTERVAL_SECONDS,
            )
            [active_replica] = find_active_replicas()
            active_replica.server.process.kill()
            active_replica.server.process.wait()
            line_count_at_kill = len(output_lines)
            replica_killed.set()
            exit_status = job.wait(BULK_JOB_TIMEOUT_SECONDS)
            read_future.result()
        finally:
            replica_killed.set()
            job.kill()

    is_identical = b"".join(output_lines) == expected_output
    comparison = "equal to" if is_identical else "NOT equal to"
    return CheckResult(
        "bulk job",
        exit_status == 0 and is_identical and len(output_lines) == line_count,
        f"its replica was killed at line {line_count_at_kill}; exit status {exit_status}, "
        f"{len(output_lines)} of {line_count} lines, {comparison} an uninterrupted run's",
    )


if __name__ == "__main__":
    sys.exit(main())
