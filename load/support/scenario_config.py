"""The Locust scenarios: their request types, load profiles and thresholds."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

EXPERIMENT_NAME = "load"
# Fractions of a spike's duration. Rejections may continue after the peak, while the queue drains.
PEAK_START_FRACTION = 0.4
PEAK_END_FRACTION = 0.6
RECOVERY_END_FRACTION = 0.7


@dataclass(frozen=True)
class Scenario:
    """A load profile, and the thresholds that a run must meet.

    Attributes:
        rate: Requests per second at the peak, in an open loop. With 0 the loop is closed: each
            user sends a request when its previous one completes.
        off_peak_load_fraction: The fraction of the load that is offered outside the peak.
        max_latency_seconds: The threshold for the latency at `latency_quantile`.
        min_throughput: The threshold for completed translations per second.
    """

    request_type: Literal["plain", "mixed", "experiment"]
    duration_seconds: float = 30
    user_count: int = 16
    rate: float = 0
    off_peak_load_fraction: float = 1
    max_failure_fraction: float = 0
    latency_quantile: float = 0.99
    max_latency_seconds: float = 2
    min_throughput: float = 10

    def get_load_fraction(self, elapsed_seconds: float) -> float:
        progress = elapsed_seconds / self.duration_seconds
        is_peak = PEAK_START_FRACTION <= progress < PEAK_END_FRACTION
        return 1 if is_peak else self.off_peak_load_fraction

    def allows_rejection(self, elapsed_seconds: float) -> bool:
        """Return whether load shedding is acceptable: only in a spike's peak and recovery."""
        progress = elapsed_seconds / self.duration_seconds
        is_spike = self.off_peak_load_fraction < 1
        return is_spike and PEAK_START_FRACTION <= progress < RECOVERY_END_FRACTION

    def generate_send_times(self) -> Iterator[float]:
        """Yield the scheduled time of each open-loop request, in seconds from the start."""
        send_time = 0.0
        while send_time < self.duration_seconds:
            yield send_time
            send_time += 1 / (self.rate * self.get_load_fraction(send_time))


SCENARIOS = {
    "steady": Scenario("plain", rate=40, max_latency_seconds=1, min_throughput=36),
    "mixed": Scenario("mixed", max_latency_seconds=5),
    "ab": Scenario("experiment"),
    "spike": Scenario(
        "plain", rate=600, off_peak_load_fraction=0.05, max_latency_seconds=8, min_throughput=24
    ),
    "soak": Scenario(
        "mixed", duration_seconds=1800, rate=20, max_latency_seconds=5, min_throughput=18
    ),
}
