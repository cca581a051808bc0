"""The scheduler: decides which waiting sequences join which worker's batch.

This is continuous batching. A worker calls `schedule` before each decoder step, and `release` when
sequences leave its batch, so a short sequence never waits for a whole batch to finish.
"""

import math
import threading
import time
import weakref
from collections import Counter
from collections.abc import Sized
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from dragoman.engine.backlog import Backlog
from dragoman.engine.config import EngineConfig
from dragoman.engine.fair_queue import FairQueue
from dragoman.engine.job import Job, JobSequence
from dragoman.errors import Unavailable
from dragoman.runtime.model import LoadedModel

# A batch's limit on source tokens, per row of `max_batch_rows`. Its state cache grows with them.
SOURCE_TOKENS_PER_ROW = 16
# While many sequences wait, a batch above this fraction of its limits is not refilled: the
# encoder is faster on many sources at once.
REFILL_FRACTION = 3 / 4


class ScheduledSequences(NamedTuple):
    model: LoadedModel
    sequences: list[JobSequence]


@dataclass
class _ModelWorkload:
    """The waiting and running work of one model."""

    queue: FairQueue = field(default_factory=FairQueue)
    total_row_count: int = 0  # Of waiting and running sequences.
    reserved_rows_by_worker: Counter[int] = field(default_factory=Counter)
    source_tokens_by_worker: Counter[int] = field(default_factory=Counter)


class Scheduler:
    """The queues of one scheduling class, light or heavy. It is thread-safe.

    It accepts every job: `AdmissionController` decides what reaches it.

    Attributes:
        lock: Reentrant. Hold it to make a check and `add_job` atomic.
        abort_count: Incremented when a job is cancelled or fails. A worker that sees a new value
            releases its aborted sequences.
        reserved_bytes: The sum of the running sequences' `max_memory_bytes`.
    """

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self.lock = threading.RLock()
        self.backlog = Backlog(config.max_queue_seconds * config.worker_count)
        self.queued_sequence_count = 0
        self.reserved_row_count = 0
        self.reserved_bytes = 0
        self.abort_count = 0
        self.is_closed = False
        self._workloads: dict[LoadedModel, _ModelWorkload] = {}  # In round-robin order.
        self._idle_workers: list[threading.Condition] = []

    @property
    def capped_queued_seconds(self) -> float:
        """The estimated waiting work per worker, with each flow capped as in `Backlog`."""
        return self.backlog.capped_total_seconds / self.config.worker_count

    @property
    def busy_worker_count(self) -> int:
        return self.config.worker_count - len(self._idle_workers)

    @property
    def total_row_count(self) -> int:
        """The hypotheses of all waiting and running sequences. Hold `lock` to read it."""
        return sum(workload.total_row_count for workload in self._workloads.values())

    def add_job(self, job: Job) -> None:
        """Enqueue the sequences of `job`. Raises Unavailable after `close`."""
        with self.lock:
            if self.is_closed:
                raise Unavailable("the engine has stopped")
            if job.model not in self._workloads:
                self._workloads[job.model] = _ModelWorkload()
            workload = self._workloads[job.model]
            workload.queue.add_job(job)
            workload.total_row_count += _count_rows(job.sequences)
            self.backlog.add_sequences(job.context, job.sequences)
            self.queued_sequence_count += len(job.sequences)
            self._wake_one_worker()
        job.future.add_done_callback(partial(self._dequeue_aborted_job, weakref.ref(job)))

    def schedule(self, worker_index: int) -> ScheduledSequences | None:
        """Return sequences to add to a busy worker's batch, if any. Idle workers have priority."""
        if not self.queued_sequence_count:
            return None
        with self.lock:
            return None if self._idle_workers else self._select_sequences(worker_index)

    def wait_and_schedule(
        self, worker_index: int, pending_commands: Sized
    ) -> ScheduledSequences | None:
        """Block an idle worker until there are sequences for it.

        Returns None instead once the scheduler closes or `pending_commands` is not empty.
        """
        with self.lock:
            condition = threading.Condition(self.lock)
            self._idle_workers.append(condition)
            scheduled = None
            while not self.is_closed and not len(pending_commands):
                if scheduled := self._select_sequences(worker_index):
                    break
                condition.wait()
            self._idle_workers.remove(condition)
            self._wake_one_worker()
            return scheduled

    def release(self, worker_index: int, model: LoadedModel, sequences: list[JobSequence]) -> None:
        """Free the rows and memory of `sequences`, which have left the worker's batch."""
        row_count = _count_rows(sequences)
        token_count = sum(sequence.source_length for sequence in sequences)
        with self.lock:
            workload = self._workloads[model]
            workload.total_row_count -= row_count
            workload.reserved_rows_by_worker[worker_index] -= row_count
            workload.source_tokens_by_worker[worker_index] -= token_count
            self.reserved_row_count -= row_count
            self.reserved_bytes -= sum(sequence.max_memory_bytes for sequence in sequences)
            self._remove_model_if_idle(model)
            self._wake_one_worker()

    def record_step(self, model: LoadedModel, row_count: int, seconds: float) -> None:
        """Update the model's throughput estimate, if the queue is limited by time."""
        if self.config.max_queue_seconds < math.inf:
            self.backlog.get_estimator(model).record_step(row_count, seconds)

    def wake_all_workers(self) -> None:
        """Make the idle workers check their pending commands."""
        with self.lock:
            for condition in self._idle_workers:
                condition.notify()

    def close(self) -> set[Job]:
        """Stop scheduling, and return the jobs that still have waiting sequences."""
        with self.lock:
            self.is_closed = True
            self._wake_one_worker()
            return {
                sequence.job for workload in self._workloads.values() for sequence in workload.queue
            }

    def _wake_one_worker(self) -> None:
        """Wake the worker that was busy last, whose CPU cache may still hold the weights.

        That worker wakes the next one as it leaves `wait_and_schedule`.
        """
        if self._idle_workers and (self.queued_sequence_count or self.is_closed):
            self._idle_workers[-1].notify()

    def _select_sequences(self, worker_index: int) -> ScheduledSequences | None:
        for model, workload in self._workloads.items():
            if not workload.queue:
                continue
            if not self._has_memory_for(workload.queue.peek()):
                return None  # If smaller sequences could overtake it, it might starve.
            if sequences := self._fill_batch(workload, worker_index):
                self._workloads[model] = self._workloads.pop(model)
                return ScheduledSequences(model, sequences)
        return None

    def _fill_batch(self, workload: _ModelWorkload, worker_index: int) -> list[JobSequence]:
        """Dequeue sequences up to the batch's limits and the worker's equal share of the rows."""
        max_rows = self.config.max_batch_rows
        max_tokens = SOURCE_TOKENS_PER_ROW * max_rows
        row_count = workload.reserved_rows_by_worker[worker_index]
        token_count = workload.source_tokens_by_worker[worker_index]
        target_row_count = math.ceil(workload.total_row_count / self.config.worker_count)
        fill_fraction = max(row_count / max_rows, token_count / max_tokens)
        has_many_waiting_sequences = REFILL_FRACTION * target_row_count > row_count
        if fill_fraction > REFILL_FRACTION and has_many_waiting_sequences:
            # Defer the refill, so that the encoder later runs on more sources at once.
            return []
        sequences: list[JobSequence] = []
        while workload.queue and row_count < target_row_count and token_count < max_tokens:
            sequence = workload.queue.peek()
            exceeds_rows = row_count > 0 and row_count + sequence.cost.max_rows > max_rows
            if exceeds_rows or not self._has_memory_for(sequence):
                break
            workload.queue.pop()
            self._mark_running(sequence)
            sequences.append(sequence)
            row_count += sequence.cost.max_rows
            token_count += sequence.source_length
        workload.reserved_rows_by_worker[worker_index] = row_count
        workload.source_tokens_by_worker[worker_index] = token_count
        return sequences

    def _mark_running(self, sequence: JobSequence) -> None:
        job = sequence.job
        job.start_time = job.start_time or time.perf_counter()
        self.backlog.remove_sequences(job.context.flow_id, 1)
        self.queued_sequence_count -= 1
        self.reserved_row_count += sequence.cost.max_rows
        self.reserved_bytes += sequence.max_memory_bytes

    def _has_memory_for(self, sequence: JobSequence) -> bool:
        return self.reserved_bytes + sequence.max_memory_bytes <= self.config.max_state_bytes

    def _dequeue_aborted_job(self, job_reference: weakref.ref[Job], future: Future[Any]) -> None:
        """Dequeue the sequences of a job that was cancelled or has failed."""
        job = job_reference()
        if not job or not (future.cancelled() or future.exception()):
            return
        with self.lock:
            self.abort_count += 1
            workload = self._workloads.get(job.model)
            if workload and (removed := workload.queue.remove_job(job)):
                workload.total_row_count -= _count_rows(removed)
                self.backlog.remove_sequences(job.context.flow_id, len(removed))
                self.queued_sequence_count -= len(removed)
                self._remove_model_if_idle(job.model)
            self._wake_one_worker()

    def _remove_model_if_idle(self, model: LoadedModel) -> None:
        """Drop the reference, so that a retired model can be freed."""
        if not self._workloads[model].total_row_count:
            del self._workloads[model]


def _count_rows(sequences: list[JobSequence]) -> int:
    return sum(sequence.cost.max_rows for sequence in sequences)
