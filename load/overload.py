"""Test load shedding: measure a server's capacity, then offer it a multiple of that load."""

import argparse
import asyncio
import gc
import secrets
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import NamedTuple

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from dragoman.client import Beam, translate_request
from load.support.harness import (
    ServerProcess,
    describe_hardware,
    read_peak_rss_megabytes,
    run_server,
)
from load.support.http2_client import Http2Channel
from load.support.monitoring import read_cpu_seconds, scrape_metrics
from load.support.request_generator import TEXTS_OPTION_HELP, read_texts
from load.support.thresholds import CheckResult, compute_quantile, report_checks

TRANSLATE_METHOD_PATH = "/dragoman.v1.TranslationService/Translate"

# Thresholds.
MIN_GOODPUT_FRACTION = 0.9  # Of the capacity.
MIN_OFFERED_FRACTION = 0.98  # Of the target rate.
MIN_LOW_RATE_SUCCESS_FRACTION = 0.95
MAX_REJECTION_SECONDS = 0.05

REQUEST_TIMEOUT_SECONDS = 30
PROBE_TIMEOUT_SECONDS = 5
PROBE_INTERVAL_SECONDS = 1
LOW_RATE_PAUSE_SECONDS = 0.2
TICK_SECONDS = 0.005  # Waking for each request would take CPU time from the server.
RAMP_UP_FRACTION = 0.1  # Responses in this initial fraction of a phase do not count as goodput.
DISTINCT_REQUEST_COUNT = 3000


class SerializedRequest(NamedTuple):
    message: bytes
    # The unit of work, so that a server gains nothing by accepting only short requests.
    character_count: int


class ResponseRecord(NamedTuple):
    end_seconds: float  # From the start of the phase.
    latency_seconds: float
    character_count: int


@dataclass
class LoadPhase:
    """The outcomes of one caller's requests during `duration_seconds`."""

    duration_seconds: float
    start_time: float = field(default_factory=time.monotonic)
    sent_count: int = 0
    responses: list[ResponseRecord] = field(default_factory=list)
    rejection_latencies: list[float] = field(default_factory=list)
    failure_counts: Counter[str] = field(default_factory=Counter)

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self.start_time

    @property
    def is_running(self) -> bool:
        return self.elapsed_seconds < self.duration_seconds

    @property
    def goodput(self) -> float:
        """Source characters translated per second, between the ramp-up and the phase's end."""
        ramp_up_seconds = RAMP_UP_FRACTION * self.duration_seconds
        character_count = sum(
            response.character_count
            for response in self.responses
            if ramp_up_seconds <= response.end_seconds < self.duration_seconds
        )
        return character_count / ((1 - RAMP_UP_FRACTION) * self.duration_seconds)

    def format_latencies(self) -> str:
        latencies = [response.latency_seconds for response in self.responses]
        p50_seconds = compute_quantile(latencies, 0.5)
        p99_seconds = compute_quantile(latencies, 0.99)
        return f"{1000 * p50_seconds:.0f} ms at p50 and {1000 * p99_seconds:.0f} ms at p99"


class LoadGenerator:
    """A caller with its own API key and connection. It neither retries nor parses responses."""

    def __init__(self, address: str, api_key: str, requests: list[SerializedRequest]) -> None:
        self._channel = Http2Channel(
            address, TRANSLATE_METHOD_PATH, api_key, REQUEST_TIMEOUT_SECONDS
        )
        self._requests = cycle(requests)

    async def run_closed_loop(
        self, duration_seconds: float, concurrency: int, pause_seconds: float = 0
    ) -> LoadPhase:
        """Run `concurrency` loops that each send, await the response, and pause."""
        phase = LoadPhase(duration_seconds)

        async def send_sequentially() -> None:
            while phase.is_running:
                await self._send_request(phase)
                await asyncio.sleep(pause_seconds)

        await asyncio.gather(*(send_sequentially() for _ in range(concurrency)))
        return phase

    async def run_open_loop(self, duration_seconds: float, rate: float) -> LoadPhase:
        """Send `rate` requests per second, without waiting for the earlier ones."""
        phase = LoadPhase(duration_seconds)
        started_count = 0
        async with asyncio.TaskGroup() as calls:
            while phase.is_running:
                scheduled_count = int(rate * phase.elapsed_seconds)
                for _ in range(started_count, scheduled_count):
                    calls.create_task(self._send_request(phase))
                started_count = scheduled_count
                await asyncio.sleep(TICK_SECONDS)
        return phase

    def close(self) -> None:
        self._channel.close()

    async def _send_request(self, phase: LoadPhase) -> None:
        request = next(self._requests)
        start_seconds = phase.elapsed_seconds
        phase.sent_count += 1
        code, has_retry_hint = await self._channel.call_unary(request.message)
        end_seconds = phase.elapsed_seconds
        latency = end_seconds - start_seconds
        if code is grpc.StatusCode.OK:
            phase.responses.append(ResponseRecord(end_seconds, latency, request.character_count))
        elif code is grpc.StatusCode.RESOURCE_EXHAUSTED and has_retry_hint:
            phase.rejection_latencies.append(latency)
        else:
            phase.failure_counts[code.name] += 1


def main() -> int:
    options = parse_arguments()
    api_keys = {name: secrets.token_hex(16) for name in ("high-rate", "low-rate", "monitor")}
    print(describe_hardware())
    with TemporaryDirectory() as directory:
        keys_path = Path(directory, "keys")
        keys_path.write_text("".join(f"{name} {key}\n" for name, key in api_keys.items()))
        with run_server(f"--api-keys-file={keys_path}", *options.server_flags) as server:
            return report_checks(asyncio.run(run_overload_test(server, api_keys, options)))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=Path, help=TEXTS_OPTION_HELP)
    parser.add_argument("--sentences", type=int, default=1, help="sentences per request")
    parser.add_argument("--beam-size", type=int, help="above 64, the requests are heavy")
    parser.add_argument("--times", type=float, default=5, help="load, as a multiple of capacity")
    parser.add_argument("--seconds", type=float, default=120, help="duration of the overload")
    parser.add_argument(
        "--capacity-seconds",
        type=float,
        default=20,
        help="duration of each capacity measurement, before and after the overload",
    )
    parser.add_argument(
        "--at-once", type=int, default=128, help="sentences in flight while capacity is measured"
    )
    parser.add_argument(
        "--most-megabytes", type=float, default=750, help="threshold for the server's peak RSS"
    )
    parser.add_argument("server_flags", nargs="*", help="flags for the server, after --")
    return parser.parse_args()


async def run_overload_test(
    server: ServerProcess, api_keys: dict[str, str], options: argparse.Namespace
) -> list[CheckResult]:
    """Measure capacity, overload the server, measure capacity again, and check the thresholds.

    During the overload, a low-rate caller with another API key tests fairness, and probes test
    that health checks and metrics remain available.
    """
    requests = build_requests(read_texts(options.texts), options.sentences, options.beam_size)
    mean_character_count = sum(request.character_count for request in requests) / len(requests)
    high_rate_caller = LoadGenerator(server.address, api_keys["high-rate"], requests)
    low_rate_caller = LoadGenerator(server.address, api_keys["low-rate"], requests)
    concurrency = max(2, options.at_once // options.sentences)
    gc.freeze()  # The pause of a full collection would be measured as server latency.
    async with AsyncExitStack() as stack:
        stack.callback(high_rate_caller.close)
        stack.callback(low_rate_caller.close)
        health_channel = await stack.enter_async_context(grpc.aio.insecure_channel(server.address))
        warmup_seconds = options.capacity_seconds / 4
        await high_rate_caller.run_closed_loop(warmup_seconds, concurrency)
        before_phase = await high_rate_caller.run_closed_loop(options.capacity_seconds, concurrency)
        target_rate = options.times * before_phase.goodput / mean_character_count

        client_cpu_start = time.process_time()
        server_cpu_start = read_cpu_seconds(server)
        overload_phase, low_rate_phase, health_result, metrics_result = await asyncio.gather(
            high_rate_caller.run_open_loop(options.seconds, target_rate),
            low_rate_caller.run_closed_loop(
                options.seconds, concurrency=1, pause_seconds=LOW_RATE_PAUSE_SECONDS
            ),
            run_probe("health", options.seconds, lambda: is_serving(health_channel)),
            run_probe("metrics", options.seconds, lambda: has_metrics(server, api_keys["monitor"])),
        )
        overload_seconds = overload_phase.elapsed_seconds
        client_cores = (time.process_time() - client_cpu_start) / overload_seconds
        server_cores = (read_cpu_seconds(server) - server_cpu_start) / overload_seconds
        # Capacity is measured again, because the speed of a shared machine drifts.
        after_phase = await high_rate_caller.run_closed_loop(options.capacity_seconds, concurrency)

    for label, phase in ("before", before_phase), ("after", after_phase):
        print(
            f"Capacity {label}: {phase.goodput / mean_character_count:.0f} requests per second "
            f"({phase.goodput:.0f} characters), with {len(phase.rejection_latencies)} rejections"
        )
    print(f"Cores used under overload: server {server_cores:.2f}, client {client_cores:.2f}")
    capacity = (before_phase.goodput + after_phase.goodput) / 2
    return [
        *check_overload_phase(overload_phase, low_rate_phase, target_rate, capacity),
        health_result,
        metrics_result,
        check_low_rate_phase(low_rate_phase),
        check_peak_memory(server, options.most_megabytes),
    ]


def check_overload_phase(
    phase: LoadPhase, low_rate_phase: LoadPhase, target_rate: float, capacity: float
) -> list[CheckResult]:
    """Check the offered load, the goodput, the outcomes and the latency of rejections.

    Args:
        phase: The outcomes of the high-rate caller.
        low_rate_phase: Those of the other caller, whose responses are also completed work.
        target_rate: The requests per second that the high-rate caller should have sent.
        capacity: The server's goodput without overload, in characters per second.
    """
    min_sent_count = MIN_OFFERED_FRACTION * target_rate * phase.duration_seconds
    actual_rate = phase.sent_count / phase.duration_seconds
    goodput = phase.goodput + low_rate_phase.goodput
    goodput_fraction = goodput / capacity if capacity else 0
    rejected_count = len(phase.rejection_latencies)
    rejection_p50_seconds = compute_quantile(phase.rejection_latencies, 0.5)
    rejection_p99_seconds = compute_quantile(phase.rejection_latencies, 0.99)
    outcome_details = (
        f"{len(phase.responses)} completed, {rejected_count} rejected with a retry hint, "
        f"{phase.failure_counts.total()} other"
    )
    if phase.failure_counts:
        outcome_details += f" {dict(phase.failure_counts)}"
    return [
        CheckResult(
            "offered",
            phase.sent_count >= min_sent_count > 0,
            f"{actual_rate:.0f} requests per second, for a target of {target_rate:.0f}",
        ),
        CheckResult(
            "completed work",
            goodput_fraction >= MIN_GOODPUT_FRACTION,
            f"{goodput_fraction:.1%} of capacity (at least {MIN_GOODPUT_FRACTION:.0%}), "
            f"in {phase.format_latencies()}",
        ),
        CheckResult(
            "outcomes", len(phase.responses) + rejected_count == phase.sent_count, outcome_details
        ),
        CheckResult(
            "refusals",
            rejection_p99_seconds < MAX_REJECTION_SECONDS,
            f"{1000 * rejection_p50_seconds:.1f} ms at p50, {1000 * rejection_p99_seconds:.1f} ms "
            f"at p99 (under {1000 * MAX_REJECTION_SECONDS:g})",
        ),
    ]


def check_low_rate_phase(phase: LoadPhase) -> CheckResult:
    completed_count = len(phase.responses)
    return CheckResult(
        "polite caller",
        completed_count >= MIN_LOW_RATE_SUCCESS_FRACTION * phase.sent_count,
        f"{completed_count} of {phase.sent_count} completed "
        f"(at least {MIN_LOW_RATE_SUCCESS_FRACTION:.0%}), in {phase.format_latencies()}",
    )


def check_peak_memory(server: ServerProcess, max_megabytes: float) -> CheckResult:
    peak_megabytes = read_peak_rss_megabytes(server.process.pid)
    details = f"{peak_megabytes:.0f} MB at the peak (under {max_megabytes:g})"
    return CheckResult("memory", peak_megabytes < max_megabytes, details)


def build_requests(
    texts: list[str], sentence_count: int, beam_size: int | None
) -> list[SerializedRequest]:
    """Return DISTINCT_REQUEST_COUNT requests, each with `sentence_count` random `texts`."""
    rng = Random(0)
    strategy = Beam(size=beam_size) if beam_size else None
    requests = []
    for _ in range(DISTINCT_REQUEST_COUNT):
        sentences = rng.choices(texts, k=sentence_count)
        message = translate_request(sentences, strategy=strategy).SerializeToString()
        requests.append(SerializedRequest(message, character_count=sum(map(len, sentences))))
    return requests


async def run_probe(
    name: str, duration_seconds: float, probe: Callable[[], Awaitable[bool]]
) -> CheckResult:
    """Call `probe` periodically for `duration_seconds`, and check that it always returns True."""
    phase = LoadPhase(duration_seconds)
    latencies = []
    success_count = 0
    while phase.is_running:
        start_seconds = phase.elapsed_seconds
        if await probe():
            success_count += 1
        latencies.append(phase.elapsed_seconds - start_seconds)
        await asyncio.sleep(PROBE_INTERVAL_SECONDS)
    return CheckResult(
        name,
        success_count == len(latencies),
        f"{success_count} of {len(latencies)} probes succeeded, "
        f"the slowest in {1000 * max(latencies):.0f} ms",
    )


async def is_serving(channel: grpc.aio.Channel) -> bool:
    check_health = channel.unary_unary(
        "/grpc.health.v1.Health/Check",
        HealthCheckRequest.SerializeToString,
        HealthCheckResponse.FromString,
    )
    try:
        response = await check_health(HealthCheckRequest(), timeout=PROBE_TIMEOUT_SECONDS)
    except grpc.RpcError:
        return False
    return bool(response.status == HealthCheckResponse.SERVING)


async def has_metrics(server: ServerProcess, api_key: str) -> bool:
    try:
        metrics = await asyncio.to_thread(scrape_metrics, server, api_key, PROBE_TIMEOUT_SECONDS)
    except OSError:
        return False
    return "dragoman_requests_total" in metrics


if __name__ == "__main__":
    sys.exit(main())
