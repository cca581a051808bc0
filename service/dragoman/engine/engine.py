"""The engine's entry point. It owns the admission controller, the schedulers and the workers."""

import atexit
import os
import time
from dataclasses import replace

from dragoman.engine.admission import AdmissionController
from dragoman.engine.config import EngineConfig
from dragoman.engine.job import Job, SchedulingContext
from dragoman.engine.scheduler import Scheduler
from dragoman.engine.worker import StepCallback, Worker
from dragoman.errors import Unavailable
from dragoman.runtime.model import LoadedModel

LIGHT_MEMORY_FRACTION = 1 / 4  # Of `max_state_bytes`. Heavy jobs get the rest.
INTERACTIVE_MEMORY_FRACTION = 1 / 8  # Of the light jobs' memory.
# For the workers of heavy jobs. Light workers keep the process's priority, because with a lower
# one they would also yield to every other process on the host.
HEAVY_NICENESS = 5


class Engine:
    """Runs jobs on worker threads. It is thread-safe.

    Light and heavy jobs (see `AdmissionController.is_light`) each have a scheduler, memory and
    workers. One step of a wide beam takes longer than a whole short translation; on a separate
    thread, the operating system can preempt it. For the same reason, a short light job that would
    share the wide steps of bulk work goes to a third scheduler, which has one interactive worker.
    """

    def __init__(
        self, config: EngineConfig, on_step: StepCallback = lambda model_name, row_count: None
    ) -> None:
        """Start the workers. Each calls `on_step` after every decoder step."""
        self.config = config
        self._process_id = os.getpid()
        light_bytes = int(config.max_state_bytes * LIGHT_MEMORY_FRACTION)
        heavy_bytes = config.max_state_bytes - light_bytes
        interactive_config = _build_interactive_config(config, light_bytes)
        light_bytes -= interactive_config.max_state_bytes
        light = Scheduler(replace(config, max_state_bytes=light_bytes))
        heavy = Scheduler(replace(config, max_state_bytes=heavy_bytes, niceness=HEAVY_NICENESS))
        interactive = Scheduler(interactive_config)
        self.schedulers = light, heavy, interactive
        self.admission = AdmissionController(config, light, heavy, interactive)
        indices = range(config.worker_count)
        self._light_workers = [
            Worker(index, light, on_step, on_scheduled=self.admission.shed_late_sequences)
            for index in indices
        ]
        self.workers = self._light_workers + [Worker(index, heavy, on_step) for index in indices]
        self.workers.append(Worker(0, interactive, on_step))
        for worker in self.workers:
            worker.start()
        # A worker that is inside ONNX Runtime when the interpreter exits would abort the process.
        atexit.register(self.close)

    @property
    def busy_worker_count(self) -> int:
        return sum(scheduler.busy_worker_count for scheduler in self.schedulers)

    @property
    def has_waiting_sequences(self) -> bool:
        return any(scheduler.queued_sequence_count for scheduler in self.schedulers)

    def is_stuck(self, max_step_seconds: float) -> bool:
        """Return whether a worker has died, or has spent over `max_step_seconds` in one step."""
        return any(worker.is_stuck(max_step_seconds) for worker in self.workers)

    def submit(
        self, job: Job, context: SchedulingContext | None = None, skip_admission: bool = False
    ) -> None:
        """Enqueue `job`, whose `future` then gets its results.

        Raises the errors of `AdmissionController.admit_job`, unless `skip_admission` is True.
        """
        if not job.sequences:
            job.future.set_result([])
            return
        job.submit_time = time.perf_counter()
        job.context = context or job.context
        self.admission.admit_job(job, skip_admission)

    def warm_up(self, model: LoadedModel) -> None:
        """Have each light worker allocate its batch for `model`, and wait for that."""
        for worker in self._light_workers:
            worker.warm_up(model)

    def reset_throughput_estimate(self, model: LoadedModel) -> None:
        """Discard the step times measured so far, such as those of a warmup."""
        for scheduler in self.schedulers:
            scheduler.backlog.reset_estimator(model)

    def retire_model(self, model: LoadedModel) -> None:
        """Free the workers' batches for `model` once its current sequences have finished."""
        for worker in self.workers:
            worker.retire_model(model)

    def close(self) -> None:
        """Fail the unfinished jobs with Unavailable, and wait for the workers to exit."""
        if os.getpid() != self._process_id:
            return  # A forked child has none of the workers, and their locks may be held.
        for scheduler in self.schedulers:
            for job in scheduler.close():
                job.fail(Unavailable("the engine has stopped"))
        for worker in self.workers:
            worker.join()
        atexit.unregister(self.close)


def _build_interactive_config(config: EngineConfig, light_bytes: int) -> EngineConfig:
    memory_fraction = INTERACTIVE_MEMORY_FRACTION if config.max_interactive_rows else 0
    return replace(
        config,
        worker_count=1,
        max_batch_rows=config.max_interactive_rows,
        max_state_bytes=int(light_bytes * memory_fraction),
    )
