"""Measure single sentences' latency beside a bulk request, and what they cost that request."""

import argparse
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path
from statistics import median

from dragoman.client import Client
from load.support.harness import describe_hardware, read_lines, run_server, sample_evenly

SENTENCE_COUNT = 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, required=True, help="English, one sentence per line")
    parser.add_argument("--lines", type=int, default=1000, help="lines of the bulk request")
    parser.add_argument("--pause", type=float, default=0.5, help="seconds between sentences")
    parser.add_argument("--rounds", type=int, default=3, help="the median round is reported")
    options = parser.parse_args()
    lines = read_lines(options.source)
    bulk_texts = sample_evenly(lines, options.lines)
    sentences = sample_evenly(lines, SENTENCE_COUNT)

    latency_ratios = []
    throughput_losses = []
    with (
        ThreadPoolExecutor() as executor,
        run_server("--device=cpu") as server,
        Client(server.address) as client,
    ):

        def time_request(texts: list[str]) -> float:
            start_time = time.perf_counter()
            client.translate(texts)
            return time.perf_counter() - start_time

        def iter_latencies(should_stop: Callable[[], bool]) -> Iterator[tuple[str, float]]:
            for sentence in cycle(sentences):
                time.sleep(options.pause)
                if should_stop():
                    return
                yield sentence, time_request([sentence])

        for _ in range(options.rounds):
            idle_latencies = {sentence: time_request([sentence]) for sentence in sentences}
            alone_seconds = time_request(bulk_texts)
            bulk_future = executor.submit(time_request, bulk_texts)
            latency_ratios += [
                seconds / idle_latencies[sentence]
                for sentence, seconds in iter_latencies(bulk_future.done)
            ]
            throughput_losses.append(1 - alone_seconds / bulk_future.result())

    print(describe_hardware())
    print(f"Median latency beside bulk work: {median(latency_ratios):.1f} times the idle latency")
    print(
        f"Bulk throughput lost: {median(throughput_losses):.1%} "
        f"({min(throughput_losses):.1%} to {max(throughput_losses):.1%} by round)"
    )


if __name__ == "__main__":
    main()
