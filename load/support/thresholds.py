"""Threshold checks of a load test: their results, the report and the exit status."""

import math
import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class CheckResult(NamedTuple):
    name: str
    passed: bool
    details: str  # The measured values and the threshold.


def report_checks(results: Iterable[CheckResult], to_stderr: bool = False) -> int:
    """Print each result as it arrives, and return the exit status: 1 if any failed, else 0."""
    stream = sys.stderr if to_stderr else sys.stdout
    exit_status = 0
    for result in results:
        label = "met" if result.passed else "MISSED"
        print(f"{label:6}  {result.name}: {result.details}", file=stream, flush=True)
        if not result.passed:
            exit_status = 1
    return exit_status


def compute_quantile(values: Sequence[float], fraction: float) -> float:
    """Return the nearest-rank quantile. Without `values` it is NaN, which fails every threshold."""
    if not values:
        return math.nan
    return sorted(values)[math.ceil(fraction * len(values)) - 1]
