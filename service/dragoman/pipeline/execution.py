"""The stages of a request, and the two runners that execute them.

Each RPC is written once, as a coroutine that waits only through a `RequestRunner`. With an
`AsyncRunner` it runs on an event loop. With a `BlockingRunner` it never suspends, and needs no
event loop.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import copy_context
from enum import Enum, auto
from typing import Any, cast

from dragoman.cancellation import CancellationToken, create_timeout_error
from dragoman.engine.engine import Engine
from dragoman.engine.job import Job, SchedulingContext
from dragoman.errors import Unavailable
from dragoman.fork_safety import delay_fork

MAX_SMALL_REQUEST_BYTES = 2048
MAX_MEDIUM_REQUEST_BYTES = 64 << 10
MAX_LARGE_REQUEST_BYTES = 512 << 10
# A response row takes about as long to postprocess as this much text takes to preprocess.
REQUEST_BYTES_PER_RESPONSE_ROW = 32
PROGRESS_INTERVAL_SECONDS = 0.1
# A smaller job is checked only when it is done, which limits the number of requests that poll.
MIN_POLLED_SEQUENCES = 128

type ProgressCallback = Callable[[], Awaitable[None]]


class StageSize(Enum):
    """How much CPU work a stage of preprocessing or postprocessing is.

    Each size has its own threads, so no stage waits for one that is many times its size.
    """

    SMALL = auto()  # Runs inline: it costs less than dispatch to a thread.
    MEDIUM = auto()
    LARGE = auto()
    HUGE = auto()


# Few, because the stages share the GIL with the event loop and the workers.
THREAD_COUNTS_BY_STAGE_SIZE = {StageSize.MEDIUM: 4, StageSize.LARGE: 2, StageSize.HUGE: 1}


def get_stage_size(byte_count: int, may_be_small: bool = False) -> StageSize:
    """Return the `StageSize` of as much work as it takes to preprocess `byte_count` bytes.

    Set `may_be_small` if the time depends only on that size: no model has to be loaded, and no
    constraint compiled.
    """
    if may_be_small and byte_count <= MAX_SMALL_REQUEST_BYTES:
        return StageSize.SMALL
    if byte_count <= MAX_MEDIUM_REQUEST_BYTES:
        return StageSize.MEDIUM
    return StageSize.LARGE if byte_count <= MAX_LARGE_REQUEST_BYTES else StageSize.HUGE


class RequestRunner(ABC):
    """Decides on which thread a request's stages run, and how it waits for the engine."""

    @abstractmethod
    async def run_stage[Result](self, stage: Callable[[], Result], size: StageSize) -> Result:
        """Call `stage`, and return its result. If the caller is cancelled, so is the stage."""

    @abstractmethod
    async def wait_for_job(self, job: Job, on_progress: ProgressCallback | None = None) -> None:
        """Wait until `job` is done, and raise its error if it failed. If interrupted, cancel it.

        Until then, `on_progress` is called after every PROGRESS_INTERVAL_SECONDS of waiting.
        """


class AsyncRunner(RequestRunner):
    """Keeps all but small stages off the event loop. One serves all requests."""

    def __init__(self) -> None:
        self._thread_pools = {
            size: ThreadPoolExecutor(thread_count, f"dragoman-{size.name.lower()}-stage")
            for size, thread_count in THREAD_COUNTS_BY_STAGE_SIZE.items()
        }
        self._active_tokens: set[CancellationToken] = set()
        self._is_closed = False

    async def run_stage[Result](self, stage: Callable[[], Result], size: StageSize) -> Result:
        if size is StageSize.SMALL:
            with delay_fork():
                return stage()
        if self._is_closed:
            raise Unavailable("the engine has stopped")
        token = CancellationToken()
        self._active_tokens.add(token)
        context = copy_context()  # It has the request's id, for the log.
        try:
            return await asyncio.wrap_future(
                self._thread_pools[size].submit(context.run, _run_cancellable, stage, token)
            )
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task and not task.cancelling():  # `close` cancelled the stage, and not the caller.
                raise Unavailable("the engine has stopped") from None
            raise
        finally:
            token.cancel()
            self._active_tokens.remove(token)

    async def wait_for_job(self, job: Job, on_progress: ProgressCallback | None = None) -> None:
        future = asyncio.wrap_future(job.future)
        try:
            while on_progress and not future.done():
                await asyncio.wait([future], timeout=PROGRESS_INTERVAL_SECONDS)
                if not future.done():
                    await on_progress()
            await future
        finally:
            future.cancel()

    def close(self) -> None:
        """Cancel the stages in progress, which would otherwise delay the interpreter's exit."""
        self._is_closed = True
        for token in list(self._active_tokens):
            token.cancel()
        for thread_pool in self._thread_pools.values():
            thread_pool.shutdown(wait=False, cancel_futures=True)


class BlockingRunner(RequestRunner):
    """Runs one request on the calling thread. `timeout` is in seconds, from construction."""

    def __init__(self, timeout: float | None = None) -> None:
        self._timeout = timeout
        self._token = CancellationToken(timeout)

    def run[Result](self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        """Run `coroutine`, which must wait only through this runner, and return its result."""
        try:
            coroutine.send(None)
        except StopIteration as stop:
            return cast(Result, stop.value)
        coroutine.close()
        raise RuntimeError("the coroutine awaited something other than its BlockingRunner")

    async def run_stage[Result](self, stage: Callable[[], Result], size: StageSize) -> Result:
        return _run_cancellable(stage, self._token)

    async def wait_for_job(self, job: Job, on_progress: ProgressCallback | None = None) -> None:
        try:
            while on_progress and not job.future.done():
                if wait([job.future], PROGRESS_INTERVAL_SECONDS).not_done:
                    await on_progress()  # Its stages raise once the timeout has passed.
            job.future.result(self._token.remaining_seconds)
        except TimeoutError:
            raise create_timeout_error(self._timeout) from None
        finally:
            job.future.cancel()


def _run_cancellable[Result](stage: Callable[[], Result], token: CancellationToken) -> Result:
    with delay_fork():
        return token.run(stage)


class PreparedRequest[Response](ABC):
    """A request that has been validated and preprocessed into `job`."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._is_polled = len(job.sequences) >= MIN_POLLED_SEQUENCES
        row_count = sum(sequence.cost.max_rows for sequence in job.sequences)
        self._postprocess_size = get_stage_size(
            REQUEST_BYTES_PER_RESPONSE_ROW * row_count, may_be_small=True
        )

    async def run(
        self, engine: Engine, runner: RequestRunner, context: SchedulingContext | None = None
    ) -> Response:
        """Submit `job`, and return the response. Raises the errors of `Engine.submit`."""
        engine.submit(self.job, context)
        return await self.complete(engine, runner)

    async def complete(self, engine: Engine, runner: RequestRunner) -> Response:
        """Wait for the submitted `job` and for any retries, and return the response.

        A large request's results are checked and retried while `job` runs, so that the workers do
        not wait for that.
        """
        size = self._postprocess_size
        retry_jobs: list[Job] = []

        async def submit_retries() -> None:
            if retry_job := await runner.run_stage(self.prepare_retry_job, size):
                # The request was admitted, and its output must not depend on the server's load.
                context = self.job.context._replace(deadline=None)
                engine.submit(retry_job, context, skip_admission=True)
                retry_jobs.append(retry_job)

        try:
            await runner.wait_for_job(self.job, submit_retries if self._is_polled else None)
            await submit_retries()
            for retry_job in retry_jobs:
                await runner.wait_for_job(retry_job)
        finally:
            for retry_job in retry_jobs:
                retry_job.future.cancel()
        return await runner.run_stage(self.build_response, size)

    def prepare_retry_job(self) -> Job | None:
        """Check the new results of `job`, and return a job for any that must be decoded again."""
        return None

    @abstractmethod
    def build_response(self) -> Response:
        """Postprocess the results of the finished jobs, and record the request's metrics."""
