"""A client for the PromQL queries of `dragoman experiment`, over Prometheus's HTTP API."""

import json
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import requests

from dragoman.config.hosts import (
    ALLOW_PLAINTEXT_KEYS_VARIABLE,
    are_plaintext_keys_allowed,
    is_loopback_host,
)
from dragoman.errors import InvalidArgument, Unavailable

METRIC_PREFIX = "dragoman_experiment_"
QUERY_TIMEOUT_SECONDS = 120  # Prometheus's default query timeout.
SECONDS_BY_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800, "y": 31_536_000}
MAX_FIRST_SCRAPE_SECONDS = 600  # From an arm's start until a scrape must have recorded it.


class MetricSample(NamedTuple):
    labels: dict[str, str]
    value: float


@dataclass(frozen=True)
class PrometheusClient:
    """Runs instant queries. Each raises InvalidArgument for a bad `url`, or else Unavailable.

    Attributes:
        url: The base URL. The scheme defaults to http.
        lookback_window: A PromQL duration, such as "90d". Older series are ignored.
        bearer_token: Sent with each query, unless it is empty.
        ca_path: A PEM file of the CAs that verify the server, instead of the default ones.
    """

    url: str
    lookback_window: str
    bearer_token: str = field(default="", repr=False)
    ca_path: Path | None = None

    def query_arms(self, running_only: bool = False) -> list[MetricSample]:
        """Return a sample for each arm of each version of each experiment.

        A sample's value is the latest time at which a replica started that arm. `running_only`
        excludes the versions that no replica runs now.
        """
        series = f"{METRIC_PREFIX}arm_start_seconds"
        if not running_only:
            series = f"max_over_time({series}[{self.lookback_window}])"
        labels = "experiment, version, arm, model, weights_sha256, search, first_cohort, cohorts"
        return self._run_query(f"max by ({labels}) ({series})")

    def query_totals(
        self, counter_names: Iterable[str], experiment: str, version: str
    ) -> list[MetricSample]:
        """Return the totals of several counters at one instant, named by the label `counter`.

        Totals are summed over all processes, including those that have exited. A process that two
        scrape jobs cover is counted once.
        """
        selector = _format_selector(experiment, version)
        labels = "arm, cohort, rating, cause"
        expressions = []
        for name in counter_names:
            latest = f"max_over_time({METRIC_PREFIX}{name}_total{selector}[{self.lookback_window}])"
            total = f"sum by ({labels}) (max by ({labels}, process) ({latest}))"
            expressions.append(f'label_replace({total}, "counter", "{name}", "", "")')
        return self._run_query(" or ".join(expressions))

    def covers_start(self, experiment: str, version: str) -> bool:
        """Return whether the data in `lookback_window` goes back to the version's start.

        If it does not, then retention or that window may hide replicas that have stopped since.
        """
        series = f"{METRIC_PREFIX}arm_start_seconds{_format_selector(experiment, version)}"
        start_query = f"min(min_over_time({series}[{self.lookback_window}]))"
        start_times = [sample.value for sample in self._run_query(start_query)]
        now = time.time()
        start_time = min(start_times, default=now)
        if start_time < now - parse_duration_seconds(self.lookback_window):
            return False
        scrape_deadline = min(now, start_time + MAX_FIRST_SCRAPE_SECONDS)
        window = f"[{2 * MAX_FIRST_SCRAPE_SECONDS}s] @ {scrape_deadline:.3f}"
        return bool(self._run_query(f"count(count_over_time({series}{window}))"))

    def _run_query(self, query: str) -> list[MetricSample]:
        response, address = self._send_query(query)
        if response.status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise Unavailable(
                f"Prometheus at {address} denied access with HTTP {response.status_code}; give a "
                "valid token with --prometheus-token-file"
            )
        try:
            body = response.json()
            if body["status"] != "success":
                raise Unavailable(f"Prometheus at {address} rejected a query: {body['error']}")
            # Prometheus and Thanos report a failed store in the first, VictoriaMetrics the second.
            if body.get("warnings") or body.get("isPartial"):
                causes = "; ".join(body.get("warnings") or ["it is marked as partial"])
                raise Unavailable(
                    f"the response of Prometheus at {address} may lack data, so the totals could "
                    f"be wrong: {causes}"
                )
            return [
                MetricSample(labels=series["metric"], value=float(series["value"][1]))
                for series in body["data"]["result"]
            ]
        except ValueError, LookupError, TypeError:
            raise Unavailable(
                f"{address} responded with HTTP {response.status_code}, "
                "and not as Prometheus's API does"
            ) from None

    def _send_query(self, query: str) -> tuple[requests.Response, str]:
        """Return the HTTP response, and the server's address without any credentials."""
        url = (self.url if "://" in self.url else f"http://{self.url}").rstrip("/")
        try:
            url_parts = urlsplit(url)
            address = url_parts.netloc.rpartition("@")[2]
            is_local = is_loopback_host(url_parts.hostname or "")
            is_protected = is_local or url_parts.scheme == "https" or are_plaintext_keys_allowed()
            if (self.bearer_token or url_parts.password) and not is_protected:
                raise InvalidArgument(
                    f"the credentials would be sent to {address} unencrypted; use https://, or if "
                    f"the network encrypts them, set {ALLOW_PLAINTEXT_KEYS_VARIABLE}=true"
                )
            response = requests.get(
                f"{url}/api/v1/query",
                {"query": query},
                headers={"Authorization": f"Bearer {self.bearer_token}"}
                if self.bearer_token
                else {},
                proxies=dict.fromkeys(["http", "https", "all"], "") if is_local else None,
                verify=str(self.ca_path) if self.ca_path else True,
                timeout=QUERY_TIMEOUT_SECONDS,
            )
        except requests.exceptions.SSLError:
            raise Unavailable(
                f"cannot verify the TLS certificate of {address}; name its CA with --prometheus-ca"
            ) from None
        except ValueError:
            description = "must be a URL, such as http://localhost:9090"
            raise InvalidArgument(description, "--prometheus") from None
        except requests.RequestException as error:
            cause = type(error).__name__
            raise Unavailable(f"cannot reach Prometheus at {address}: {cause}") from None
        return response, address


def parse_duration_seconds(duration: str) -> int:
    """Convert a PromQL duration of one unit, such as "90d"."""
    return int(duration[:-1]) * SECONDS_BY_UNIT[duration[-1]]


def _format_selector(experiment: str, version: str) -> str:
    # Any JSON string is also a PromQL string.
    return f"{{experiment={json.dumps(experiment)}, version={json.dumps(version)}}}"
