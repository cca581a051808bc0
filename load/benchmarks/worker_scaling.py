"""Measure how bulk throughput on the CPU grows with the number of workers."""

import argparse
import time
from pathlib import Path
from statistics import median

from dragoman.client import LocalClient
from load.support.harness import describe_hardware, read_lines, sample_evenly


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, required=True, help="English, one sentence per line")
    parser.add_argument("--model", default="transformer")
    parser.add_argument("--zoo", type=Path, help="directory that contains an imported model")
    parser.add_argument(
        "--workers", type=int, nargs="+", default=[1, 2, 4, 8, 16], help="worker counts"
    )
    parser.add_argument("--lines", type=int, default=150, help="lines per worker")
    parser.add_argument("--rounds", type=int, default=3, help="the median round is reported")
    options = parser.parse_args()
    sample = sample_evenly(read_lines(options.source), options.lines)
    print(f"{options.model}, {options.source.name} on {describe_hardware()}\n")
    print("| Workers | Sentences/s | Speedup |\n|--:|--:|--:|")
    rates = []
    for worker_count in options.workers:
        # Repeating the sample gives every worker count the same work per worker.
        rates.append(measure_throughput(sample * worker_count, worker_count, options))
        print(f"| {worker_count} | {rates[-1]:.1f} | {rates[-1] / rates[0]:.2f} |", flush=True)


def measure_throughput(lines: list[str], worker_count: int, options: argparse.Namespace) -> float:
    """Return sentences per second for one raw, in-process request at beam 4."""
    durations = []
    with LocalClient(zoo=options.zoo, device="cpu", workers=worker_count) as client:
        client.translate(lines[: 4 * worker_count], model=options.model, raw=True)
        for _ in range(options.rounds):
            start_time = time.perf_counter()
            client.translate(lines, model=options.model, raw=True)
            durations.append(time.perf_counter() - start_time)
    return len(lines) / median(durations)


if __name__ == "__main__":
    main()
