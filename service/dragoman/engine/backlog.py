"""Estimates how long the waiting work will take. Admission control decides by these estimates."""

import math
from collections import Counter
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from dragoman.engine.job import JobSequence, SchedulingContext
from dragoman.runtime.model import LoadedModel

# The time constant of the throughput average, in seconds of decoding.
DECAY_SECONDS = 2
# Step times are clamped to MAX_STEP_BASE_SECONDS + MAX_STEP_SECONDS_PER_ROW * row_count, to
# exclude one-time kernel compilation.
MAX_STEP_BASE_SECONDS = 0.1
MAX_STEP_SECONDS_PER_ROW = 0.005
# One flow counts for at most this fraction of the budget. Under round robin, the rest of it does
# not delay other flows.
MAX_FLOW_FRACTION = 1 / 4


@dataclass
class ThroughputEstimator:
    """Exponentially decayed totals of one model's steps.

    The defaults are typical of a built-in model on one CPU core.
    """

    total_seconds: float = 0.03
    total_rows: float = 500
    total_steps: float = 30

    @property
    def seconds_per_row(self) -> float:
        return self.total_seconds / self.total_rows

    @property
    def seconds_per_step(self) -> float:
        return self.total_seconds / self.total_steps

    def record_step(self, row_count: int, seconds: float) -> None:
        seconds = min(seconds, MAX_STEP_BASE_SECONDS + MAX_STEP_SECONDS_PER_ROW * row_count)
        decay = math.exp(-seconds / DECAY_SECONDS)
        self.total_seconds = decay * self.total_seconds + seconds
        self.total_rows = decay * self.total_rows + row_count
        self.total_steps = decay * self.total_steps + 1


@dataclass
class _FlowBacklog:
    caller_id: object
    sequence_count: int = 0
    seconds: float = 0


class Backlog:
    """One scheduler's waiting work, in seconds of one worker.

    The scheduler's lock guards the totals. The estimators are updated without it, and may lose an
    update.

    Attributes:
        budget_seconds: The work that may wait: `max_queue_seconds` for each worker.
        capped_total_seconds: The work that waits, with each flow capped at MAX_FLOW_FRACTION.
        seconds_by_caller: The same, for each caller that has waiting work.
    """

    def __init__(self, budget_seconds: float) -> None:
        self.budget_seconds = budget_seconds
        self.capped_total_seconds = 0.0
        self.seconds_by_caller: dict[object, float] = {}
        self._estimators: WeakKeyDictionary[LoadedModel, ThroughputEstimator] = WeakKeyDictionary()
        self._flows: dict[object, _FlowBacklog] = {}
        self._flow_counts_by_caller: Counter[object] = Counter()

    def has_flow(self, flow_id: object) -> bool:
        return flow_id in self._flows

    def count_flows(self, caller_id: object) -> int:
        """Return how many flows of this caller have waiting work."""
        return self._flow_counts_by_caller[caller_id]

    def get_estimator(self, model: LoadedModel) -> ThroughputEstimator:
        estimator = self._estimators.get(model)
        return estimator or self._estimators.setdefault(model, ThroughputEstimator())

    def reset_estimator(self, model: LoadedModel) -> None:
        self._estimators.pop(model, None)

    def estimate_seconds(self, sequences: list[JobSequence]) -> float:
        """Estimate one worker's time for `sequences`, which must be of one job."""
        costs = (sequence.cost for sequence in sequences)
        expansion_count = sum(cost.max_rows * cost.weighted_step_count for cost in costs)
        return expansion_count * self.get_estimator(sequences[0].job.model).seconds_per_row

    def add_sequences(self, context: SchedulingContext, sequences: list[JobSequence]) -> None:
        if context.flow_id not in self._flows:
            self._flows[context.flow_id] = _FlowBacklog(context.caller_id)
            self._flow_counts_by_caller[context.caller_id] += 1
        flow = self._flows[context.flow_id]
        self._update_flow(flow, len(sequences), self.estimate_seconds(sequences))

    def remove_sequences(self, flow_id: object, sequence_count: int) -> None:
        """Subtract sequences of a flow that have started or were aborted, at its mean cost."""
        flow = self._flows[flow_id]
        seconds = flow.seconds * sequence_count / flow.sequence_count
        self._update_flow(flow, -sequence_count, -seconds)
        if not flow.sequence_count:
            del self._flows[flow_id]
            self._flow_counts_by_caller[flow.caller_id] -= 1
            if not self._flow_counts_by_caller[flow.caller_id]:
                del self._flow_counts_by_caller[flow.caller_id]
                del self.seconds_by_caller[flow.caller_id]
        if not self._flows:
            self.capped_total_seconds = 0  # Discards accumulated rounding error.

    def _update_flow(self, flow: _FlowBacklog, sequence_delta: int, seconds_delta: float) -> None:
        max_seconds = MAX_FLOW_FRACTION * self.budget_seconds
        previous_seconds = min(max_seconds, flow.seconds)
        flow.sequence_count += sequence_delta
        flow.seconds += seconds_delta
        capped_delta = min(max_seconds, flow.seconds) - previous_seconds
        caller_seconds = self.seconds_by_caller.get(flow.caller_id, 0)
        self.seconds_by_caller[flow.caller_id] = caller_seconds + capped_delta
        self.capped_total_seconds += capped_delta
