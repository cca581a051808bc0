"""Reads and writes HTTP bodies, within limits on their time and on the memory that they hold."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from dragoman.config.limits import MAX_MESSAGE_BYTES
from dragoman.engine.byte_budget import ByteBudget, Reservation
from dragoman.engine.config import MIB
from dragoman.errors import DeadlineExceeded

TRANSFER_TIMEOUT_SECONDS = 30  # For one whole body.
MAX_BUFFERED_BYTES = 64 * MIB
# A connection's own buffers are about this large, so a smaller body is not counted.
MAX_UNCOUNTED_BODY_BYTES = 128 << 10


class BodyTransfer:
    """Transfers the bodies of one server, which share MAX_BUFFERED_BYTES."""

    def __init__(self) -> None:
        self._budget = ByteBudget(MAX_BUFFERED_BYTES, "large HTTP bodies", "their limit in MiB")

    @asynccontextmanager
    async def read_body(self, request: web.Request) -> AsyncIterator[bytearray]:
        """Yield the body of `request`. It counts as buffered until the block ends.

        Raises:
            HTTPRequestEntityTooLarge: If it exceeds MAX_MESSAGE_BYTES.
            Overloaded: If too much of other bodies is buffered.
            DeadlineExceeded: If it does not arrive within TRANSFER_TIMEOUT_SECONDS.
        """
        body = bytearray()
        with self._budget.open_reservation() as reservation:
            try:
                await _receive_body(request, body, reservation)
                yield body
            finally:
                body.clear()  # A cancelled task in a thread pool's queue may still refer to it.

    async def send_if_large(self, request: web.Request, response: web.Response) -> None:
        """Send a large `response` now, and close the connection if it is not read in time.

        aiohttp sends a small one after the handler returns.

        Raises:
            Overloaded: If too much of other bodies is buffered. Nothing has been sent then.
        """
        byte_count = response.content_length or 0
        if byte_count <= MAX_UNCOUNTED_BODY_BYTES:
            return
        with self._budget.open_reservation() as reservation:
            reservation.resize(byte_count)
            try:
                async with asyncio.timeout(TRANSFER_TIMEOUT_SECONDS):
                    await response.prepare(request)
                    await response.write_eof()
            except TimeoutError, ConnectionError:
                if request.transport:
                    request.transport.abort()
                raise asyncio.CancelledError from None


async def _receive_body(request: web.Request, body: bytearray, reservation: Reservation) -> None:
    try:
        async with asyncio.timeout(TRANSFER_TIMEOUT_SECONDS):
            while chunk := await request.content.readany():
                body += chunk
                if len(body) > MAX_MESSAGE_BYTES:
                    raise web.HTTPRequestEntityTooLarge(MAX_MESSAGE_BYTES, len(body))
                if len(body) > MAX_UNCOUNTED_BODY_BYTES:
                    reservation.resize(len(body))
    except TimeoutError:
        raise DeadlineExceeded(
            f"the request body did not arrive within {TRANSFER_TIMEOUT_SECONDS} s"
        ) from None
