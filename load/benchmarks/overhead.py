"""Measure what limits a server on many cores: its CPU time outside the engine, and the GIL."""

import argparse
import asyncio
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from dragoman.client import Client, translate_request
from load.support.harness import (
    ServerProcess,
    describe_hardware,
    read_lines,
    run_server,
    sample_evenly,
    send_concurrently,
)
from load.support.monitoring import read_cpu_seconds

CLIENT_COUNT = 32
WARMUP_REQUEST_COUNT = 100
WORKER_THREAD_NAME = "dragoman-worker"  # Linux truncates a thread's name to 15 bytes.
PY_SPY_PATH = Path(sys.executable).with_name("py-spy")
GIL_SAMPLES_PER_SECOND = 200
GIL_SAMPLING_SECONDS = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, required=True, help="English, one sentence per line")
    parser.add_argument("--lines", type=int, default=1000, help="lines to sample, evenly spaced")
    options = parser.parse_args()
    lines = sample_evenly(read_lines(options.source), options.lines)

    print(describe_hardware())
    with run_server("--device=cpu") as server:
        print_request_cost(server, lines)
        print_gil_fraction(server, lines)


def print_request_cost(server: ServerProcess, lines: list[str]) -> None:
    """Print the CPU time of a one-sentence request, on the engine's workers and elsewhere."""
    requests = [translate_request(line) for line in lines]
    asyncio.run(send_concurrently(server.address, requests[:WARMUP_REQUEST_COUNT], CLIENT_COUNT))
    start_engine_seconds, start_other_seconds = read_thread_seconds(server)
    asyncio.run(send_concurrently(server.address, requests, CLIENT_COUNT))
    engine_seconds, other_seconds = read_thread_seconds(server)
    engine_milliseconds = 1000 * (engine_seconds - start_engine_seconds) / len(lines)
    other_milliseconds = 1000 * (other_seconds - start_other_seconds) / len(lines)
    print(
        f"CPU time of a one-sentence request: {engine_milliseconds:.1f} ms in the engine, and "
        f"{other_milliseconds:.2f} ms outside it"
    )


def print_gil_fraction(server: ServerProcess, lines: list[str]) -> None:
    """Print the time for which the GIL is held in bulk work, relative to the server's CPU time."""
    with TemporaryDirectory() as directory, Client(server.address) as client:
        samples_path = Path(directory, "samples")
        command = [
            str(PY_SPY_PATH),
            "record",
            "--gil",
            "--nonblocking",
            "--format=raw",
            f"--rate={GIL_SAMPLES_PER_SECOND}",
            f"--duration={GIL_SAMPLING_SECONDS}",
            f"--pid={server.process.pid}",
            f"--output={samples_path}",
        ]
        start_cpu_seconds = read_cpu_seconds(server)
        start_time = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as sampler:
            while sampler.poll() is None:
                client.translate(lines)
        cpu_seconds = read_cpu_seconds(server) - start_cpu_seconds
        core_count = cpu_seconds / (time.perf_counter() - start_time)
        stack_lines = samples_path.read_text().splitlines()
    sample_count = sum(int(line.rpartition(" ")[2]) for line in stack_lines)
    wall_fraction = sample_count / (GIL_SAMPLES_PER_SECOND * GIL_SAMPLING_SECONDS)
    print(f"The GIL is held for {wall_fraction / core_count:.1%} of a bulk request's CPU time")


def read_thread_seconds(server: ServerProcess) -> tuple[float, float]:
    """Return the CPU time of the engine's workers, and that of all other threads. Linux only."""
    engine_seconds = 0.0
    other_seconds = 0.0
    for directory in Path(f"/proc/{server.process.pid}/task").iterdir():
        nanoseconds, *_ = (directory / "schedstat").read_text().split()
        if (directory / "comm").read_text().startswith(WORKER_THREAD_NAME):
            engine_seconds += int(nanoseconds) / 1e9
        else:
            other_seconds += int(nanoseconds) / 1e9
    return engine_seconds, other_seconds


if __name__ == "__main__":
    main()
