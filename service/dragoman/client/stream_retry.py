"""Resumes a failed stream on another replica, so that each item gets one response, in order."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Iterator

from dragoman.client.base import StreamRequest, StreamResponse
from dragoman.errors import DragomanError, Overloaded, Unavailable

CONNECT_TIMEOUT_SECONDS = 2
# Applies after the first response, as the server may be restarting, or when it is overloaded.
RECONNECT_TIMEOUT_SECONDS = 60
DEFAULT_RETRY_DELAY_SECONDS = 0.25


class ReplayBuffer:
    """Keeps a stream's items until they have a response, and resends them after a failure.

    Each attempt is one TranslateStream call. It sends the items of `iter_requests`, and passes
    each response to `process_response`. If it fails, `prepare_retry` sets up the next attempt.
    Indexes count from the start of the whole stream, not of the attempt.

    Args:
        use_retries: Whether to retry at all.
        has_server_responded: Whether an earlier call of this client succeeded.
    """

    def __init__(self, use_retries: bool, has_server_responded: bool) -> None:
        self._use_retries = use_retries
        self._has_server_responded = has_server_responded
        self._pending_items: dict[int, StreamRequest] = {}  # By index.
        self._read_count = 0
        self._completed_count = 0
        self._attempt_number = 0
        self._attempt_first_index = 0
        self._attempt_start_time = time.monotonic()
        self._first_failure_time: float | None = None
        # The partial output of the first pending item, by text index.
        self._delivered_outputs: dict[int, str] = {}  # What the caller has, from all attempts.
        self._received_outputs: dict[int, str] = {}  # What this attempt has received.
        self._source_lock = threading.Lock()
        self._read_task: asyncio.Future[None] | None = None

    def iter_requests(self, source: Iterator[StreamRequest]) -> Iterator[StreamRequest]:
        """Return the items of this attempt: the pending ones, and then the rest of `source`.

        The thread of an earlier attempt may still be blocked on `source`. The item that it reads
        is buffered for this attempt.
        """
        attempt_number = self._attempt_number

        def iter_items(index: int) -> Iterator[StreamRequest]:
            while attempt_number == self._attempt_number:
                if index == self._read_count:
                    with self._source_lock:
                        if index == self._read_count:
                            self._add_item(next(source, None))
                item = self._pending_items.get(index)
                if item is None:
                    return
                index += 1
                yield item

        return iter_items(self._attempt_first_index)

    def iter_requests_async(
        self, source: AsyncIterator[StreamRequest]
    ) -> AsyncIterator[StreamRequest]:
        """Like `iter_requests`, for an async `source`. Call `close` when the stream ends."""

        async def read_item() -> None:
            self._add_item(await anext(source, None))

        async def iter_items(index: int) -> AsyncIterator[StreamRequest]:
            while True:
                if index == self._read_count:
                    if not self._read_task or self._read_task.done():
                        self._read_task = asyncio.ensure_future(read_item())
                    # gRPC cancels this generator with its attempt, but the read must continue.
                    await asyncio.shield(self._read_task)
                item = self._pending_items.get(index)
                if item is None:
                    return
                index += 1
                yield item

        return iter_items(self._attempt_first_index)

    def process_response(self, response: StreamResponse) -> bool:
        """Rewrite `response` in place for the caller, and return whether it has anything new.

        Its index becomes that in the whole stream, and a partial output loses the text that an
        earlier attempt delivered.

        Raises:
            DragomanError: If a partial output contradicts the text that was already delivered.
        """
        response.index += self._attempt_first_index
        self._first_failure_time = None
        self._has_server_responded = True
        if response.HasField("partial"):
            return self._remove_delivered_text(response)
        del self._pending_items[response.index]
        self._completed_count += 1
        self._delivered_outputs = {}
        self._received_outputs = {}
        return True

    def prepare_retry(self, error: DragomanError) -> float:
        """Set up the attempt that follows `error`, and return the seconds to wait before it.

        Raises:
            DragomanError: `error` itself, if it is not transient or the timeout has passed.
        """
        now = time.monotonic()
        attempt_seconds = now - self._attempt_start_time
        was_idle = not self._pending_items and attempt_seconds > CONNECT_TIMEOUT_SECONDS
        # An attempt that stayed open while idle had connected, so it ended the previous outage.
        if was_idle or self._first_failure_time is None:
            self._first_failure_time = now
        timeout_seconds = CONNECT_TIMEOUT_SECONDS
        if self._has_server_responded or isinstance(error, Overloaded):
            timeout_seconds = RECONNECT_TIMEOUT_SECONDS
        is_retryable = self._use_retries and isinstance(error, Unavailable | Overloaded)
        if not is_retryable or now - self._first_failure_time > timeout_seconds:
            raise error

        delay_seconds = DEFAULT_RETRY_DELAY_SECONDS
        if isinstance(error, Overloaded) and error.retry_seconds:
            delay_seconds = error.retry_seconds
        self._attempt_number += 1
        self._attempt_first_index = self._completed_count
        self._attempt_start_time = now + delay_seconds
        self._received_outputs = {}
        return delay_seconds

    def close(self) -> None:
        """Stop reading the source."""
        self._attempt_number += 1
        if self._read_task:
            self._read_task.cancel()

    def _add_item(self, item: StreamRequest | None) -> None:
        """Buffer an item from the source. None means that the source is exhausted."""
        if item is None:
            return
        if not self._pending_items:
            self._first_failure_time = None  # The timeout counts only while an item is pending.
        self._pending_items[self._read_count] = item
        self._read_count += 1

    def _remove_delivered_text(self, response: StreamResponse) -> bool:
        """Trim the partial output of `response`, and return whether any text remains."""
        text_index = response.partial.text_index
        delivered = self._delivered_outputs.get(text_index, "")
        received = self._received_outputs.get(text_index, "") + response.partial.text
        self._received_outputs[text_index] = received
        if not (received.startswith(delivered) or delivered.startswith(received)):
            raise DragomanError(
                f"cannot resume stream item {response.index}, text {text_index}: the new replica's "
                "partial output differs from the output already delivered"
            )
        if len(received) <= len(delivered):
            return False
        response.partial.text = received.removeprefix(delivered)
        self._delivered_outputs[text_index] = received
        return True
