"""Admission control and load shedding: every decision to reject work for lack of capacity."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from dragoman.decoding.search.base import DecodeCost
from dragoman.engine.byte_budget import ByteBudget, Reservation
from dragoman.engine.config import DEFAULT_RETRY_SECONDS, MIB, EngineConfig
from dragoman.engine.job import Job, JobSequence, SchedulingContext
from dragoman.engine.scheduler import Scheduler
from dragoman.errors import DeadlineExceeded, InvalidArgument, Overloaded

# The definition of a light job. See `AdmissionController.is_light`.
MAX_LIGHT_BATCH_FRACTION = 1 / 2
MAX_LIGHT_MEAN_STEPS = 128
# The definition of an interactive job. See `AdmissionController._is_interactive`.
MIN_BULK_LOAD_FRACTION = 3 / 4  # Of the rows that the light workers' batches can hold.
MAX_INTERACTIVE_CALLER_FLOWS = 3
# A caller under its fair share is admitted up to this multiple of a limit.
BURST_FACTOR = 2
# A job fails at submission if its estimated run time exceeds both DEADLINE_MISS_FACTOR times the
# remaining time and MIN_REJECTED_RUN_SECONDS.
DEADLINE_MISS_FACTOR = 3
MIN_REJECTED_RUN_SECONDS = 1
MIN_WAIT_BEFORE_SHEDDING_SECONDS = 0.05
# Smaller requests do not count towards `max_in_flight_request_bytes`: the queue's limits
# bound them.
MAX_UNCOUNTED_REQUEST_BYTES = 2048
MAX_BURST_STREAM_ITEM_BYTES = 256 << 10
# A caller with nothing queued may add this fraction of `max_queued_sequences` to a full queue.
MAX_OVERFLOW_JOB_FRACTION = 1 / 20


class AdmissionController:
    """Accepts or rejects work, and assigns each job to a scheduler: light, heavy or interactive.

    After the server has checked the API key and its rate limit, the checks run in this order, so
    that the cheapest rejection comes first:

    1. `reserve_stream`, when a stream opens: `max_streams`.
    2. `check_light_queue_capacity`, before tokenization: `max_queue_seconds`, for a unary
       Translate request with a light search.
    3. `reserve_request_bytes`, before tokenization: `max_in_flight_request_bytes` (the setting
       `max_requests_mib`). For streams, `reserve_stream_item_bytes` applies the same limit to a
       separate total, because they wait for it and could otherwise keep it full.
    4. `check_state_size`, as each sequence is built: `max_state_mib`.
    5. `admit_job`, at submission: `max_request_expansions`, `max_queue_seconds`,
       `max_queued_sequences` (the setting `max_queued_sentences`), and for a light job, its
       deadline. An interactive job starts at once, so only the first applies to it.
    6. `shed_late_sequences`, as a light sequence leaves the queue: its deadline again.

    A stream's items skip check 2, because its read-ahead window bounds them. Overloaded means that
    a retry may succeed, and InvalidArgument that it cannot.
    """

    def __init__(
        self, config: EngineConfig, light: Scheduler, heavy: Scheduler, interactive: Scheduler
    ) -> None:
        self._config = config
        self._light = light
        self._heavy = heavy
        self._interactive = interactive
        self._lock = threading.Lock()
        max_bytes = config.max_in_flight_request_bytes
        self._unary_budget = ByteBudget(max_bytes, "large requests", "max_requests_mib")
        self.stream_budget = ByteBudget(max_bytes, "large stream items", "max_requests_mib")
        self._stream_counts_by_caller: Counter[str] = Counter()

    def is_light(self, costs: Sequence[DecodeCost], largest_memory_bytes: int = 0) -> bool:
        """Return whether a job whose sequences have these `costs` is light.

        It is if each sequence fits in half a batch and in the light scheduler's memory, and the
        sequences average at most MAX_LIGHT_MEAN_STEPS decoder steps.
        """
        max_rows = max(1, self._config.max_batch_rows * MAX_LIGHT_BATCH_FRACTION)
        step_count = sum(cost.weighted_step_count for cost in costs)
        return (
            max(cost.max_rows for cost in costs) <= max_rows
            and step_count <= MAX_LIGHT_MEAN_STEPS * len(costs)
            and largest_memory_bytes <= self._light.config.max_state_bytes
        )

    @contextmanager
    def reserve_stream(self, caller: str) -> Iterator[None]:
        """Count an open stream.

        The limit is `max_streams`, times BURST_FACTOR if `caller` has no open stream.
        """
        counts = self._stream_counts_by_caller
        max_streams = self._config.max_streams
        with self._lock:
            limit = max_streams if counts[caller] else BURST_FACTOR * max_streams
            if counts.total() >= limit:
                raise Overloaded(
                    f"too many open streams: {counts.total()} are open, and max_streams is "
                    f"{max_streams}; try again later",
                    DEFAULT_RETRY_SECONDS,
                )
            counts[caller] += 1
        try:
            yield
        finally:
            with self._lock:
                counts -= Counter([caller])  # In place. It also deletes a count of 0.

    def check_light_queue_capacity(
        self, context: SchedulingContext, estimate_min_cost: Callable[[], DecodeCost]
    ) -> None:
        """Raise Overloaded if the light queue is full and the request's search is light.

        Args:
            context: The request's origin.
            estimate_min_cost: Returns the cost of the request's search on the shortest source. It
                is called only if the queue is full.
        """
        with self._light.lock:
            has_capacity = _is_within_queue_time_limit(self._light, context)
        if not has_capacity and self.is_light([estimate_min_cost()]):
            raise _create_full_queue_error(self._light)

    @contextmanager
    def reserve_request_bytes(self, byte_count: int) -> Iterator[None]:
        """Reserve `byte_count` against `max_in_flight_request_bytes`, or raise Overloaded.

        A tokenized request uses many times that much memory.
        """
        if byte_count <= MAX_UNCOUNTED_REQUEST_BYTES:
            yield
            return
        with self._unary_budget.open_reservation() as reservation:
            reservation.resize(byte_count)
            yield

    def reserve_stream_item_bytes(self, reservation: Reservation, byte_count: int) -> None:
        """Resize a `reservation` of `stream_budget` to an item's `byte_count`, or raise Overloaded.

        An item of up to MAX_BURST_STREAM_ITEM_BYTES may exceed the limit by BURST_FACTOR, so that
        it does not wait for other streams' huge items.
        """
        may_burst = byte_count <= MAX_BURST_STREAM_ITEM_BYTES
        reservation.resize(byte_count, limit_factor=BURST_FACTOR if may_burst else 1)

    def check_state_size(self, sequence: JobSequence, field: str = "") -> None:
        """Raise InvalidArgument for `field` if `sequence` needs more memory than it could get."""
        max_bytes = self._heavy.config.max_state_bytes
        if sequence.max_memory_bytes > max_bytes:
            raise InvalidArgument(
                f"one sentence could take {sequence.max_memory_bytes // MIB + 1} MiB of state, and "
                f"max_state_mib allows it {max_bytes // MIB}; ask for fewer or shorter hypotheses",
                field,
            )

    def admit_job(self, job: Job, skip_checks: bool = False) -> None:
        """Check `job`, unless `skip_checks` is True, and add it to the scheduler of its class.

        Raises:
            InvalidArgument: If the job exceeds a limit by itself.
            Overloaded: If the queue is full, or the wait would pass the job's deadline.
            DeadlineExceeded: If the job could not meet its deadline even with no wait.
        """
        largest = max(job.sequences, key=lambda sequence: sequence.max_memory_bytes)
        costs = [sequence.cost for sequence in job.sequences]
        scheduler = self._light if self.is_light(costs, largest.max_memory_bytes) else self._heavy
        if not skip_checks:
            self.check_state_size(largest)
            self._check_expansions(costs)
        with scheduler.lock:
            if scheduler is self._light and self._is_interactive(job):
                self._interactive.add_job(job)
                return
            if not skip_checks:
                self._check_queue(scheduler, job)
            scheduler.add_job(job)

    def shed_late_sequences(self, sequences: list[JobSequence]) -> None:
        """Fail the jobs of the light `sequences` that have waited too long to finish in time."""
        for sequence in sequences:
            job = sequence.job
            if job.context.deadline is None:
                continue
            # A job that started at once is late through its own size, which a retry cannot fix.
            has_waited = job.queue_seconds > MIN_WAIT_BEFORE_SHEDDING_SECONDS
            if has_waited and not self._can_finish_by(sequence, job.context.deadline):
                job.fail(self._create_deadline_overload_error())

    def _is_interactive(self, job: Job) -> bool:
        """Return whether the light `job` should bypass the light workers. Hold their lock.

        It should if their batches are wide, and if the interactive worker has capacity for it.
        Narrow batches are less efficient, so a job that is itself part of a stream or of a flood of
        requests does not.
        """
        config = self._config
        backlog = self._light.backlog
        min_bulk_rows = MIN_BULK_LOAD_FRACTION * config.worker_count * config.max_batch_rows
        if (
            self._light.total_row_count <= min_bulk_rows
            or backlog.has_flow(job.context.flow_id)
            or backlog.count_flows(job.context.caller_id) > MAX_INTERACTIVE_CALLER_FLOWS
        ):
            return False
        interactive = self._interactive
        row_count = sum(sequence.cost.max_rows for sequence in job.sequences)
        byte_count = sum(sequence.max_memory_bytes for sequence in job.sequences)
        with interactive.lock:
            return (
                interactive.total_row_count + row_count <= interactive.config.max_batch_rows
                and interactive.reserved_bytes + byte_count <= interactive.config.max_state_bytes
            )

    def _check_queue(self, scheduler: Scheduler, job: Job) -> None:
        if not _is_within_queue_time_limit(scheduler, job.context):
            raise _create_full_queue_error(scheduler)
        _check_queue_length(scheduler, job)
        # The duration of a heavy job is too uncertain to compare with a deadline.
        if scheduler is self._light:
            self._check_deadline(job)

    def _check_expansions(self, costs: list[DecodeCost]) -> None:
        expansion_count = sum(cost.max_expansions for cost in costs)
        if expansion_count > self._config.max_request_expansions:
            raise InvalidArgument(
                f"this request could extend {expansion_count} prefixes, and max_request_expansions "
                f"is {self._config.max_request_expansions}; send fewer texts at a time"
            )

    def _check_deadline(self, job: Job) -> None:
        deadline = job.context.deadline
        if deadline is None:
            return
        backlog = self._light.backlog
        run_seconds = backlog.estimate_seconds(job.sequences) / self._config.worker_count
        remaining_seconds = deadline - time.monotonic()
        if run_seconds > max(MIN_REJECTED_RUN_SECONDS, DEADLINE_MISS_FACTOR * remaining_seconds):
            raise DeadlineExceeded(
                f"this request would take about {run_seconds:.0f} s, which is past its deadline"
            )
        # Under round robin, the job waits for its caller's queued work, and for at most the same
        # amount from each other caller.
        caller_seconds = backlog.seconds_by_caller.get(job.context.caller_id, 0)
        seconds_ahead = min(
            backlog.capped_total_seconds, caller_seconds * len(backlog.seconds_by_caller)
        )
        if wait_seconds := seconds_ahead / self._config.worker_count:
            longest = max(job.sequences, key=lambda sequence: sequence.cost.weighted_step_count)
            if not self._can_finish_by(longest, deadline - wait_seconds):
                raise self._create_deadline_overload_error()

    def _can_finish_by(self, sequence: JobSequence, deadline: float) -> bool:
        estimator = self._light.backlog.get_estimator(sequence.job.model)
        run_seconds = sequence.cost.weighted_step_count * estimator.seconds_per_step
        return time.monotonic() + run_seconds <= deadline

    def _create_deadline_overload_error(self) -> Overloaded:
        return Overloaded(
            "the server is too busy to respond within this deadline; try again later",
            retry_seconds=self._light.capped_queued_seconds / 2,
        )


def _is_within_queue_time_limit(scheduler: Scheduler, context: SchedulingContext) -> bool:
    """Return whether the waiting work is under `max_queue_seconds` for this flow and caller."""
    backlog = scheduler.backlog
    # A flow that is already queued is a stream, and its read-ahead window bounds it.
    if backlog.capped_total_seconds < backlog.budget_seconds or backlog.has_flow(context.flow_id):
        return True
    fair_share_seconds = backlog.budget_seconds / (len(backlog.seconds_by_caller) + 1)
    is_under_fair_share = backlog.seconds_by_caller.get(context.caller_id, 0) < fair_share_seconds
    return (
        is_under_fair_share and backlog.capped_total_seconds < BURST_FACTOR * backlog.budget_seconds
    )


def _check_queue_length(scheduler: Scheduler, job: Job) -> None:
    """Raise Overloaded if `job` would exceed `max_queued_sequences`.

    An empty queue accepts any job, so that a retry can succeed. A full one accepts a small job of a
    caller that has nothing queued, so that one huge job does not exclude all other callers.
    """
    queued_count = scheduler.queued_sequence_count
    max_count = scheduler.config.max_queued_sequences
    is_small = len(job.sequences) <= MAX_OVERFLOW_JOB_FRACTION * max_count
    if is_small and job.context.caller_id not in scheduler.backlog.seconds_by_caller:
        return
    if queued_count and queued_count + len(job.sequences) > max_count:
        raise Overloaded(
            f"the queue is full: {queued_count} sentences wait, this request has "
            f"{len(job.sequences)}, and max_queued_sentences is {max_count}; try again later",
            DEFAULT_RETRY_SECONDS,
        )


def _create_full_queue_error(scheduler: Scheduler) -> Overloaded:
    return Overloaded(
        f"the queue is full: about {scheduler.capped_queued_seconds:.1f} s of work waits, and "
        f"max_queue_seconds is {scheduler.config.max_queue_seconds:g}; try again later",
        retry_seconds=scheduler.capped_queued_seconds / 2,
    )
