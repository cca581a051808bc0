"""Check a server for leaks of memory, scheduler state and metric series.

Sends many requests with random lengths and search strategies, and cancels a tenth of them.
"""

import argparse
import asyncio
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from random import Random

from dragoman.client import AsyncClient, Client
from dragoman.errors import DragomanError, UnknownModel
from load.support.harness import ServerProcess, describe_hardware, run_server
from load.support.monitoring import (
    SCRAPE_INTERVAL_SECONDS,
    get_metric_total,
    read_rss_megabytes,
    scrape_samples,
    wait_until,
)
from load.support.request_generator import TEXTS_OPTION_HELP, build_mixed_request, read_texts
from load.support.thresholds import CheckResult, report_checks

ROUND_COUNT = 10
WARMUP_ROUND_COUNT = 2
CONCURRENCY = 16
CANCEL_FRACTION = 0.1
MAX_CANCEL_DELAY_SECONDS = 0.1
MAX_MEMORY_GROWTH = 0.05
REQUEST_TIMEOUT_SECONDS = 120
DRAIN_TIMEOUT_SECONDS = 10
# Each must be 0 on an idle server.
GAUGE_NAMES = ("queued_sentences", "running_rows", "reserved_bytes")


class CancellingSender:
    """Sends random requests, cancels CANCEL_FRACTION of them, and counts the outcomes."""

    def __init__(self, client: AsyncClient, texts: list[str], model_names: list[str]) -> None:
        self._client = client
        self._texts = texts
        self._model_names = model_names
        self._rng = Random(0)
        self._cancel_count = 0  # Includes the cancellations that are still pending.
        self.sent_count = 0
        self.outcome_counts = Counter[str]()

    async def send_until(self, target_count: int) -> None:
        """Send one request at a time until `sent_count` reaches `target_count`."""
        while self.sent_count < target_count:
            self.sent_count += 1
            outcome = await self._send_request()
            self.outcome_counts[outcome] += 1

    async def _send_request(self) -> str:
        _, request = build_mixed_request(self._rng, self._texts, self._model_names)
        call = asyncio.create_task(self._client.send(request, REQUEST_TIMEOUT_SECONDS))
        if self._cancel_count < CANCEL_FRACTION * self.sent_count:
            self._cancel_count += 1
            await asyncio.wait([call], timeout=self._rng.uniform(0, MAX_CANCEL_DELAY_SECONDS))
            if call.cancel():
                await asyncio.wait([call])
            if call.cancelled():
                return "cancelled"
            self._cancel_count -= 1  # It completed first, so a later request is cancelled instead.
        try:
            await call
        except DragomanError as error:
            return type(error).__name__
        return "completed"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=Path, help=TEXTS_OPTION_HELP)
    parser.add_argument(
        "--requests", type=int, default=20_000, help="request count; the first fifth is warmup"
    )
    parser.add_argument("--names", type=int, default=1000, help="unknown model names to request")
    parser.add_argument("server_flags", nargs="*", help="flags for the server, after --")
    options = parser.parse_args()
    texts = read_texts(options.texts)

    print(describe_hardware())
    with run_server(*options.server_flags) as server:
        results = asyncio.run(check_memory_growth(server, texts, options.requests))
        results.append(check_idle_gauges(server))
        results.append(check_metric_cardinality(server, options.names))
        return report_checks(results)


async def check_memory_growth(
    server: ServerProcess, texts: list[str], request_count: int
) -> list[CheckResult]:
    """Send `request_count` requests, and check their outcomes and the RSS growth after warmup."""
    rss_megabytes_by_round = []
    start_time = time.monotonic()
    async with AsyncClient(server.address) as client:
        models = (await client.list_models(REQUEST_TIMEOUT_SECONDS)).models
        sender = CancellingSender(client, texts, [model.name for model in models])
        for round_number in range(1, ROUND_COUNT + 1):
            target_count = request_count * round_number // ROUND_COUNT
            await asyncio.gather(*(sender.send_until(target_count) for _ in range(CONCURRENCY)))
            megabytes = read_rss_megabytes(server)
            rss_megabytes_by_round.append(megabytes)
            seconds = time.monotonic() - start_time
            print(f"{sender.sent_count} requests, {seconds:.0f} s: {megabytes:.0f} MB", flush=True)

    outcome_counts = sender.outcome_counts
    warm_megabytes = rss_megabytes_by_round[WARMUP_ROUND_COUNT - 1]
    final_megabytes = rss_megabytes_by_round[-1]
    growth = final_megabytes / warm_megabytes - 1
    return [
        CheckResult(
            "outcomes",
            outcome_counts.keys() == {"completed", "cancelled"},
            ", ".join(f"{count} {outcome}" for outcome, count in outcome_counts.most_common()),
        ),
        CheckResult(
            "memory",
            growth < MAX_MEMORY_GROWTH,
            f"{warm_megabytes:.0f} MB after warmup and {final_megabytes:.0f} MB at the end, "
            f"{growth:+.1%} (under {MAX_MEMORY_GROWTH:.0%})",
        ),
    ]


def check_idle_gauges(server: ServerProcess) -> CheckResult:
    """Check that the gauges in GAUGE_NAMES return to 0 within DRAIN_TIMEOUT_SECONDS."""

    def read_gauges() -> dict[str, float]:
        values = {sample.name: sample.value for sample in scrape_samples(server)}
        return {name: values[f"dragoman_{name}"] for name in GAUGE_NAMES}

    def is_idle() -> bool:
        return not any(read_gauges().values())

    with suppress(TimeoutError):  # The result reports it.
        wait_until(is_idle, DRAIN_TIMEOUT_SECONDS, poll_seconds=SCRAPE_INTERVAL_SECONDS)
    gauges = read_gauges()
    details = ", ".join(f"{name} {value:g}" for name, value in gauges.items())
    return CheckResult("idle gauges", not any(gauges.values()), details)


def check_metric_cardinality(server: ServerProcess, name_count: int) -> CheckResult:
    """Check that requests for `name_count` unknown models fail, and add no metric series."""

    def is_rejected(model_name: str) -> bool:
        try:
            client.translate("A dog runs.", model=model_name, timeout=REQUEST_TIMEOUT_SECONDS)
        except UnknownModel:
            return True
        return False

    def has_counted_rejection() -> bool:
        return get_metric_total(server, "requests_total", status="NOT_FOUND") > 0

    with Client(server.address) as client:
        is_rejected("unknown")  # Creates the one series that all unknown names share.
        with suppress(TimeoutError):
            wait_until(has_counted_rejection, poll_seconds=SCRAPE_INTERVAL_SECONDS)
        initial_series_count = len(scrape_samples(server))
        rejected_count = sum(is_rejected(f"unknown-{index}") for index in range(name_count))
    final_series_count = len(scrape_samples(server))
    return CheckResult(
        "unknown models",
        rejected_count == name_count and final_series_count == initial_series_count,
        f"{rejected_count} of {name_count} rejected; "
        f"{initial_series_count} series before and {final_series_count} after",
    )


if __name__ == "__main__":
    sys.exit(main())
