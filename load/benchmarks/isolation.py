"""Measure how much concurrent heavy requests increase the latency of a short greedy request."""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import quantiles

from dragoman.client import Beam, Client, Constraints, Exact, Greedy, Mbr, Sample
from dragoman.client.requests import TranslateOptions
from load.support.harness import describe_hardware, run_server

TRIAL_COUNT = 200
PAUSE_SECONDS = 0.02
RAMP_UP_SECONDS = 1
HEAVY_TEXTS = [
    "The council said on Tuesday that the old bridge will be replaced as soon as it can pay."
] * 200
HEAVY_REQUESTS_BY_CASE: dict[str, list[TranslateOptions]] = {
    "nothing": [],
    "an exact search and a beam of 1,000": [
        TranslateOptions(strategy=Exact(max_expansions=200_000), min_length=40),
        TranslateOptions(strategy=Beam(size=1000)),
    ],
    "MBR of 1,000 samples": [TranslateOptions(strategy=Mbr(sample=Sample(n=1000)))],
    "a beam of 1,000 with constraints": [
        TranslateOptions(
            strategy=Beam(size=1000),
            constraints=Constraints(banned=["Rat"], no_repeat_ngram_size=3),
        )
    ],
    "a beam of 128 with required words": [
        TranslateOptions(strategy=Beam(size=128), constraints=Constraints(required=["Rat", "auch"]))
    ],
}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(f"{describe_hardware()}\n")
    print("| Concurrent load | Median ms | 95th percentile | Slowest |")
    print("|---|--:|--:|--:|")
    for name, heavy_requests in HEAVY_REQUESTS_BY_CASE.items():
        latencies_ms = measure_latencies_ms(heavy_requests)
        cut_points = quantiles(latencies_ms, n=20)
        median_ms = cut_points[9]
        p95_ms = cut_points[18]
        print(f"| {name} | {median_ms:.1f} | {p95_ms:.1f} | {max(latencies_ms):.1f} |")


def measure_latencies_ms(heavy_requests: list[TranslateOptions]) -> list[float]:
    """Time TRIAL_COUNT short requests on a new server, while `heavy_requests` are running.

    Raises:
        RuntimeError: If a heavy request finishes before the last trial.
    """
    with (
        ThreadPoolExecutor() as executor,
        run_server("--device=cpu", "--shutdown-seconds=0") as server,
        Client(server.address) as client,
    ):
        futures = [
            executor.submit(client.translate, HEAVY_TEXTS, **options) for options in heavy_requests
        ]
        time.sleep(RAMP_UP_SECONDS)
        latencies_ms = []
        for _ in range(TRIAL_COUNT):
            time.sleep(PAUSE_SECONDS)
            start_time = time.perf_counter()
            client.translate("A dog runs.", strategy=Greedy())
            latencies_ms.append(1000 * (time.perf_counter() - start_time))
        for future in futures:
            if future.done():
                message = "a heavy request finished before the last trial"
                raise RuntimeError(message) from future.exception()
    return latencies_ms


if __name__ == "__main__":
    main()
