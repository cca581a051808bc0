"""Adapters between blocking and async iterators, for the streams of the local client.

They use daemon threads, unlike asyncio's executor, since one may still be blocked on reading a
terminal when the program exits.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator
from concurrent.futures import Future
from queue import SimpleQueue
from threading import Thread

LOOP_JOIN_TIMEOUT_SECONDS = 1


async def convert_to_async_iterator[Value](values: Iterator[Value]) -> AsyncIterator[Value]:
    """Yield `values`, which a thread reads on demand. `values` must not raise or yield None."""
    pending_reads: SimpleQueue[Future[Value | None] | None] = SimpleQueue()  # None ends the thread.

    def read_values() -> None:
        while True:
            future = pending_reads.get()
            if future is None or not future.set_running_or_notify_cancel():
                return
            future.set_result(next(values, None))

    Thread(target=read_values, daemon=True).start()
    try:
        while True:
            future: Future[Value | None] = Future()
            pending_reads.put(future)
            value = await asyncio.wrap_future(future)
            if value is None:
                return
            yield value
    finally:
        pending_reads.put(None)


def convert_to_blocking_iterator[Value](values: AsyncGenerator[Value]) -> Generator[Value]:
    """Yield `values`, which must not yield None.

    They run on a new event loop in another thread, since the caller's may have a running loop.
    """
    loop = asyncio.new_event_loop()
    stop_requested = asyncio.Event()

    def run_loop() -> None:
        # On exit, the runner cancels every task and closes every async generator.
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(stop_requested.wait())

    async def read_next_value() -> Value | None:
        return await anext(values, None)

    thread = Thread(target=run_loop, daemon=True)
    thread.start()
    try:
        while True:
            value = asyncio.run_coroutine_threadsafe(read_next_value(), loop).result()
            if value is None:
                return
            yield value
    finally:
        loop.call_soon_threadsafe(stop_requested.set)
        thread.join(LOOP_JOIN_TIMEOUT_SECONDS)
