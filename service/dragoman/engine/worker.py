"""The worker loop: schedule sequences, run one decoder step, deliver the finished results."""

import os
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from weakref import WeakSet

from dragoman.engine.batch import Batch
from dragoman.engine.job import Job, JobSequence
from dragoman.engine.scheduler import Scheduler
from dragoman.errors import Unavailable
from dragoman.fork_safety import delay_fork
from dragoman.runtime.model import LoadedModel

LIVENESS_POLL_SECONDS = 0.1

type StepCallback = Callable[[str, int], None]  # Gets the model's name and the step's row count.
type ScheduledCallback = Callable[[list[JobSequence]], None]


@dataclass
class _ModelRunQueue:
    """The sequences that a worker holds for one model. They outlive a batch that fails.

    Attributes:
        virtual_seconds: Time spent on this model. The model with the least runs next.
        sequences: All that must eventually be released to the scheduler.
        pending_sequences: Those that enter the batch before the next step.
        isolated_retries: After a failed step, the sequences of each job in it. They run again one
            job at a time, so that only the job that caused the error fails.
    """

    virtual_seconds: float
    sequences: set[JobSequence] = field(default_factory=set)
    pending_sequences: list[JobSequence] = field(default_factory=list)
    isolated_retries: list[list[JobSequence]] = field(default_factory=list)


class Worker(threading.Thread):
    """A decoding thread. It has one batch per model, and gives the busy models equal time."""

    def __init__(
        self,
        index: int,
        scheduler: Scheduler,
        on_step: StepCallback,
        on_scheduled: ScheduledCallback = lambda sequences: None,
    ) -> None:
        """`on_scheduled` gets sequences as they leave the queue, and may fail their jobs."""
        super().__init__(name=f"dragoman-worker-{index}", daemon=True)
        self.batches: dict[LoadedModel, Batch] = {}
        self._index = index
        self._scheduler = scheduler
        self._on_step = on_step
        self._on_scheduled = on_scheduled
        self._run_queues: dict[LoadedModel, _ModelRunQueue] = {}
        self._seen_abort_count: int | None = 0  # None forces a search for aborted sequences.
        self._pending_commands: deque[Callable[[], None]] = deque()  # To run on this thread.
        self._retired_models: WeakSet[LoadedModel] = WeakSet()
        self._step_start_time: float | None = None

    def is_stuck(self, max_step_seconds: float) -> bool:
        if not self.is_alive():
            return True
        start_time = self._step_start_time
        return start_time is not None and time.perf_counter() - start_time > max_step_seconds

    def warm_up(self, model: LoadedModel) -> None:
        """Have the worker allocate its batch for `model`, and wait for that."""
        future = Future[None]()

        def warm_up_batch() -> None:
            try:
                self._get_batch(model).state_cache.warm_up(self._scheduler.config.max_batch_rows)
                future.set_result(None)
            except Exception as error:
                future.set_exception(error)

        self._post_command(warm_up_batch)
        while not wait([future], timeout=LIVENESS_POLL_SECONDS).done:
            if not self.is_alive():
                raise Unavailable("the engine has stopped")
        future.result()

    def retire_model(self, model: LoadedModel) -> None:
        """Have the worker free its batch for `model` as soon as that is empty."""

        def mark_retired() -> None:
            self._retired_models.add(model)
            if model not in self._run_queues:
                self._close_batch(model)

        self._post_command(mark_retired)

    def run(self) -> None:
        if sys.platform == "linux":  # Elsewhere, niceness applies to the whole process.
            os.nice(self._scheduler.config.niceness)
        while not self._scheduler.is_closed:
            while self._pending_commands:
                with delay_fork():
                    self._pending_commands.popleft()()
            self._schedule_sequences()
            if self._run_queues:
                with delay_fork():
                    self._try_step(self._select_model())
        for model, run_queue in list(self._run_queues.items()):
            self._fail_sequences(
                model, list(run_queue.sequences), Unavailable("the engine has stopped")
            )
        for model in list(self.batches):
            self._close_batch(model)

    def _select_model(self) -> LoadedModel:
        """Return the busy model that has had the least time."""
        run_queues = self._run_queues
        return min(run_queues, key=lambda model: run_queues[model].virtual_seconds)

    def _post_command(self, command: Callable[[], None]) -> None:
        self._pending_commands.append(command)
        self._scheduler.wake_all_workers()

    def _get_batch(self, model: LoadedModel) -> Batch:
        if model not in self.batches:
            self.batches[model] = Batch(model, self._scheduler.config.max_batch_rows)
        return self.batches[model]

    def _close_batch(self, model: LoadedModel) -> None:
        if batch := self.batches.pop(model, None):
            batch.state_cache.close()

    def _schedule_sequences(self) -> None:
        self._release_aborted()
        if any(run_queue.isolated_retries for run_queue in self._run_queues.values()):
            return
        if self._run_queues:
            scheduled = self._scheduler.schedule(self._index)
        else:
            scheduled = self._scheduler.wait_and_schedule(self._index, self._pending_commands)
        if scheduled:
            virtual_now = min(
                (run_queue.virtual_seconds for run_queue in self._run_queues.values()),
                default=0.0,
            )
            run_queue = self._run_queues.setdefault(scheduled.model, _ModelRunQueue(virtual_now))
            run_queue.sequences.update(scheduled.sequences)
            run_queue.pending_sequences += scheduled.sequences
            self._on_scheduled(scheduled.sequences)
            self._release_aborted()

    def _release_aborted(self) -> None:
        """Release the sequences of the jobs that were cancelled or failed since the last call."""
        abort_count = self._scheduler.abort_count
        if abort_count == self._seen_abort_count:
            return
        self._seen_abort_count = abort_count
        for model, run_queue in list(self._run_queues.items()):
            aborted = [
                sequence for sequence in run_queue.pending_sequences if sequence.job.future.done()
            ]
            run_queue.pending_sequences = [
                sequence for sequence in run_queue.pending_sequences if sequence not in aborted
            ]
            if model in self.batches:
                aborted += self.batches[model].remove_aborted()
            self._release_sequences(model, aborted)

    def _try_step(self, model: LoadedModel) -> None:
        try:
            self._run_step(model)
        except Exception as error:
            self._handle_failed_step(model, error)
        finally:
            self._step_start_time = None

    def _run_step(self, model: LoadedModel) -> None:
        start_time = self._step_start_time = time.perf_counter()
        run_queue = self._run_queues[model]
        batch = self._get_batch(model)
        if run_queue.isolated_retries and not batch.sequences:
            run_queue.pending_sequences = run_queue.isolated_retries.pop()
            self._seen_abort_count = None  # Its job may have been cancelled while it waited.
        if run_queue.pending_sequences:
            batch.add_sequences(run_queue.pending_sequences)
            run_queue.pending_sequences = []
        row_count, finished = batch.run_step()
        seconds = time.perf_counter() - start_time
        run_queue.virtual_seconds += seconds
        self._scheduler.record_step(model, row_count, seconds)
        self._on_step(model.bundle.name, row_count)
        if finished:
            self._release_sequences(model, [sequence for sequence, _ in finished])
        for sequence, result in finished:
            sequence.job.finish_sequence(sequence.job_sequence_index, result)

    def _handle_failed_step(self, model: LoadedModel, error: Exception) -> None:
        """Fail the batch's only job, or else retry each of its jobs alone."""
        run_queue = self._run_queues[model]
        batched_sequences = run_queue.sequences.difference(*run_queue.isolated_retries)
        sequences_by_job: defaultdict[Job, list[JobSequence]] = defaultdict(list)
        for sequence in batched_sequences:
            sequences_by_job[sequence.job].append(sequence)
        self._close_batch(model)
        run_queue.pending_sequences = []
        if len(sequences_by_job) > 1:
            run_queue.isolated_retries += sequences_by_job.values()
        else:
            self._fail_sequences(model, list(batched_sequences), error)

    def _fail_sequences(
        self, model: LoadedModel, sequences: list[JobSequence], error: Exception
    ) -> None:
        self._release_sequences(model, sequences)
        for sequence in sequences:
            sequence.job.fail(error)

    def _release_sequences(self, model: LoadedModel, sequences: list[JobSequence]) -> None:
        run_queue = self._run_queues[model]
        run_queue.sequences.difference_update(sequences)
        if not run_queue.sequences:
            del self._run_queues[model]
            self._evict_empty_batches(newly_idle_model=model)
        self._scheduler.release(self._index, model, sequences)

    def _evict_empty_batches(self, newly_idle_model: LoadedModel) -> None:
        """Keep empty batches for reuse, within the device's limits on their memory."""
        profile = newly_idle_model.device_config.profile
        batch = self.batches.get(newly_idle_model)
        is_large = batch and batch.state_cache.allocated_bytes > profile.max_retained_cache_bytes
        if is_large or newly_idle_model in self._retired_models:
            self._close_batch(newly_idle_model)
        idle_models = self.batches.keys() - self._run_queues.keys() - {newly_idle_model}
        sizes = {model: self.batches[model].state_cache.allocated_bytes for model in idle_models}
        while sum(sizes.values()) > profile.max_idle_models_cache_bytes:
            largest_model = max(sizes, key=sizes.__getitem__)
            self._close_batch(largest_model)
            del sizes[largest_model]
