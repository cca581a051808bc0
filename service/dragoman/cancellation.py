"""Cooperative cancellation of a request's CPU work outside the engine.

Python cannot interrupt a thread. So each loop whose length depends on the request calls
`raise_if_cancelled`, which consults the `CancellationToken` of the stage that it runs in.
"""

import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextvars import ContextVar

from dragoman.errors import DeadlineExceeded


class CancellationToken:
    """Stops a stage after `cancel`, or `timeout` seconds after construction."""

    def __init__(self, timeout: float | None = None) -> None:
        self._timeout = timeout
        self._start_time = time.monotonic()
        self._is_cancelled = False

    @property
    def remaining_seconds(self) -> float | None:
        if self._timeout is None:
            return None
        return max(0, self._start_time + self._timeout - time.monotonic())

    def cancel(self) -> None:
        self._is_cancelled = True

    def run[Result](self, stage: Callable[[], Result]) -> Result:
        """Call `stage` with this as the token that `raise_if_cancelled` consults."""
        with _CURRENT_TOKEN.set(self):
            self.raise_if_cancelled()
            return stage()

    def raise_if_cancelled(self) -> None:
        if self._is_cancelled:
            raise CancelledError
        if self.remaining_seconds == 0:
            raise create_timeout_error(self._timeout)


_CURRENT_TOKEN: ContextVar[CancellationToken | None] = ContextVar("token", default=None)


def raise_if_cancelled() -> None:
    """Raise CancelledError or DeadlineExceeded if the current stage's result is not needed."""
    if token := _CURRENT_TOKEN.get():
        token.raise_if_cancelled()


def create_timeout_error(timeout: float | None) -> DeadlineExceeded:
    return DeadlineExceeded(f"no response within the timeout of {timeout} s")
