"""Measure a server's time to its first translation, and its peak memory idle and under load."""

import argparse
import asyncio
import os
import time
from itertools import cycle
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from dragoman.client import Client, translate_request
from load.support.harness import (
    describe_hardware,
    read_lines,
    read_peak_rss_megabytes,
    run_server,
    send_concurrently,
)

CLIENT_COUNT = 32
STARTUP_TRIAL_COUNT = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, required=True, help="English, one sentence per line")
    lines = read_lines(parser.parse_args().source)

    print(describe_hardware())
    with TemporaryDirectory() as cache_directory:
        os.environ["DRAGOMAN_CACHE"] = cache_directory  # The servers inherit it.
        print(f"First translation, empty cache: {measure_startup_seconds():.1f} s")
        durations = [measure_startup_seconds() for _ in range(STARTUP_TRIAL_COUNT)]
        print(
            f"First translation, warm cache: {median(durations):.2f} s (max {max(durations):.2f})"
        )
        print_peak_memory(lines)


def measure_startup_seconds() -> float:
    """Return the time from starting a server to receiving its first translation."""
    start_time = time.perf_counter()
    with run_server("--device=cpu") as server, Client(server.address) as client:
        client.translate("A dog runs.")
        return time.perf_counter() - start_time


def print_peak_memory(lines: list[str]) -> None:
    """Print a server's peak RSS before and after it translates `lines` with alternating models."""
    with run_server("--device=cpu") as server, Client(server.address) as client:
        model_names = [model.name for model in client.list_models().models]
        idle_megabytes = read_peak_rss_megabytes(server.process.pid)
        print(f"Peak memory with {len(model_names)} models, idle: {idle_megabytes:.0f} MB")

        requests = [
            translate_request(line, model=name) for line, name in zip(lines, cycle(model_names))
        ]
        start_time = time.perf_counter()
        asyncio.run(send_concurrently(server.address, requests, CLIENT_COUNT))
        throughput = len(lines) / (time.perf_counter() - start_time)
        peak_megabytes = read_peak_rss_megabytes(server.process.pid)
        print(
            f"Peak memory with {CLIENT_COUNT} clients at beam 4, across the models: "
            f"{peak_megabytes:.0f} MB, at {throughput:.0f} sentences/s"
        )


if __name__ == "__main__":
    main()
