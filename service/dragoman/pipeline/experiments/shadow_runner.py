"""Runs shadow arms after the live response, on idle cores. Under load it drops them.

They have their own engine, which pauses between steps. A low thread priority would not work: a
thread that is descheduled while it holds the GIL blocks all others.
"""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Literal

from dragoman.engine.engine import Engine
from dragoman.errors import DeadlineExceeded, Overloaded
from dragoman.pipeline.execution import BlockingRunner, PreparedRequest
from dragoman.v1 import translation_pb2 as pb

MAX_REQUEST_BYTES = 8192  # Preprocessing holds the GIL, and cannot pause.
MAX_PENDING_REQUESTS = 256
MAX_CONCURRENT_REQUESTS = 4
MAX_BATCH_ROWS = 16
MEMORY_FRACTION = 1 / 8  # Of the live engine's `max_state_bytes`.
TIMEOUT_SECONDS = 10
POLL_SECONDS = 0.005

type DropCause = Literal["size", "load", "failure"]
type PrepareRequest = Callable[[], PreparedRequest[pb.TranslateResponse]]


class ShadowRunner:
    def __init__(self, live_engine: Engine) -> None:
        self._live_engine = live_engine
        self._is_closed = False
        self._pending_semaphore = threading.Semaphore(MAX_PENDING_REQUESTS)
        self._thread_pool = ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS, "dragoman-shadow")
        config = replace(
            live_engine.config,
            worker_count=1,
            max_batch_rows=MAX_BATCH_ROWS,
            max_interactive_rows=0,
            max_state_bytes=int(live_engine.config.max_state_bytes * MEMORY_FRACTION),
        )
        self.engine = Engine(config, on_step=lambda *_: self._wait_for_idle_core())

    def submit(
        self, request_bytes: int, prepare: PrepareRequest, on_drop: Callable[[DropCause], None]
    ) -> None:
        """Run the request from `prepare` in the background, or call `on_drop`. It never blocks."""
        if request_bytes > MAX_REQUEST_BYTES:
            on_drop("size")
            return
        is_busy = self._is_closed or self._live_engine.has_waiting_sequences
        if is_busy or not self._pending_semaphore.acquire(blocking=False):
            on_drop("load")
            return
        deadline = time.monotonic() + TIMEOUT_SECONDS
        self._thread_pool.submit(self._run_request, prepare, on_drop, deadline)

    def close(self) -> None:
        self._is_closed = True
        self.engine.close()
        self._thread_pool.shutdown(cancel_futures=True)

    def _run_request(
        self, prepare: PrepareRequest, on_drop: Callable[[DropCause], None], deadline: float
    ) -> None:
        try:
            time.sleep(POLL_SECONDS)  # Lets the live response be sent first.
            self._wait_for_idle_core(deadline)
            runner = BlockingRunner(timeout=deadline - time.monotonic())
            runner.run(prepare().run(self.engine, runner))
        except DeadlineExceeded, Overloaded:
            on_drop("load")
        except Exception:
            on_drop("failure")
        finally:
            self._pending_semaphore.release()

    def _wait_for_idle_core(self, deadline: float = math.inf) -> None:
        """Wait for no live work, or for two idle cores: one is left to the event loop."""
        max_busy_workers = max(0, self._live_engine.config.worker_count - 2)
        while not self._is_closed and self._live_engine.busy_worker_count > max_busy_workers:
            if time.monotonic() > deadline:
                raise DeadlineExceeded(f"no core was idle within {TIMEOUT_SECONDS} s")
            time.sleep(POLL_SECONDS)
