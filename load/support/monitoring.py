"""Metrics scraping, process statistics and polling, for the load tests and the test suite."""

import time
from collections.abc import Callable
from urllib.request import ProxyHandler, Request, build_opener

import psutil
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from load.support.harness import ServerProcess

# The `poll_seconds` for a condition that scrapes a server whose performance is being measured.
SCRAPE_INTERVAL_SECONDS = 0.1

_NO_PROXY_OPENER = build_opener(ProxyHandler({}))


def scrape_metrics(server: ServerProcess, api_key: str = "", timeout_seconds: float = 60) -> str:
    """Return the server's /metrics, in Prometheus's text format."""
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    request = Request(server.metrics_url, headers=headers)
    with _NO_PROXY_OPENER.open(request, timeout=timeout_seconds) as response:
        body: bytes = response.read()
    return body.decode()


def scrape_samples(server: ServerProcess) -> list[Sample]:
    families = text_string_to_metric_families(scrape_metrics(server))
    return [sample for family in families for sample in family.samples]


def get_metric_total(server: ServerProcess, name: str, **labels: str) -> float:
    """Scrape `server`, and return the sum of the `dragoman_{name}` series that match `labels`."""
    return sum(
        sample.value
        for sample in scrape_samples(server)
        if sample.name == f"dragoman_{name}" and labels.items() <= sample.labels.items()
    )


def read_rss_megabytes(server: ServerProcess) -> float:
    return psutil.Process(server.process.pid).memory_info().rss / 1e6


def read_cpu_seconds(server: ServerProcess) -> float:
    cpu_times = psutil.Process(server.process.pid).cpu_times()
    return cpu_times.user + cpu_times.system


def wait_until(
    condition: Callable[[], object], timeout_seconds: float = 60, poll_seconds: float = 0.005
) -> None:
    """Call `condition` every `poll_seconds` until it returns a true value.

    Raises:
        TimeoutError: If it is still false after `timeout_seconds`.
    """
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"the condition was still false after {timeout_seconds:g} s")
        time.sleep(poll_seconds)
