"""The TranslateStream RPC: reads ahead within a window, decodes together, responds in order."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable

from dragoman.engine.job import SchedulingContext
from dragoman.errors import Unavailable
from dragoman.pipeline.pipeline import Pipeline
from dragoman.pipeline.stream_item import StreamItem
from dragoman.v1 import translation_pb2 as pb

# Both are in the unit of `StreamItem.size`.
READ_AHEAD_WINDOW_SIZE = 2048  # Reading pauses while items of this total size await a response.
SORT_WINDOW_SIZE = 512  # The engine sorts this much of the stream by length.

# Returns None at the end of the stream. An async generator would keep its last request alive.
type ReadStreamRequest = Callable[[], Awaitable[pb.TranslateStreamRequest | None]]


class TranslationStream:
    """One stream. Create it on an event loop: it starts calling `read_request` at once."""

    def __init__(
        self, pipeline: Pipeline, read_request: ReadStreamRequest, caller: str = ""
    ) -> None:
        self._pipeline = pipeline
        self._read_request = read_request
        self._caller = caller
        self._flow_id = object()
        self._pending_items: asyncio.Queue[StreamItem | None] = asyncio.Queue()  # None ends it.
        self._read_count = 0
        self._total_read_size = 0
        self._total_completed_size = 0
        self._item_completed = asyncio.Event()
        self._reader = asyncio.create_task(self._read_items())
        self._reader.add_done_callback(lambda _: self._pending_items.put_nowait(None))

    def stop_reading(self) -> None:
        """Make the stream complete the items that it has submitted, and then raise Unavailable."""
        self._reader.cancel()

    async def iter_responses(self) -> AsyncGenerator[pb.TranslateStreamResponse]:
        """Yield the responses in request order. Closing the generator aborts the pending items."""
        item = None
        try:
            while item := await self._pending_items.get():
                async for response in item.iter_responses():
                    yield response
                self._total_completed_size += item.size
                self._item_completed.set()
            if self._reader.cancelled():
                raise Unavailable("the server is stopping; resend the items that have no response")
            self._reader.result()
        finally:
            self._reader.cancel()
            if item:
                item.cancel()
            while not self._pending_items.empty():
                if item := self._pending_items.get_nowait():
                    item.cancel()

    async def _read_items(self) -> None:
        while await self._start_next_item():
            while self._total_read_size - self._total_completed_size >= READ_AHEAD_WINDOW_SIZE:
                self._item_completed.clear()
                await self._item_completed.wait()

    async def _start_next_item(self) -> bool:
        """Read and submit one item. Return False if there is none."""
        request = await self._read_request()
        if request is None:
            return False
        item = StreamItem(self._pipeline, self._read_count)
        sort_window_index = self._total_read_size // SORT_WINDOW_SIZE
        try:
            await item.start(
                request, SchedulingContext(self._flow_id, sort_window_index, self._caller)
            )
        except asyncio.CancelledError:
            item.cancel()
            raise
        self._pending_items.put_nowait(item)
        self._read_count += 1
        self._total_read_size += item.size
        return True
