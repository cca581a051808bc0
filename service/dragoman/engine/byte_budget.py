"""A limit on the total size of the requests that are in one phase of their processing."""

import math
import threading
from typing import Self

from dragoman.engine.config import DEFAULT_RETRY_SECONDS, MIB
from dragoman.errors import Overloaded


class ByteBudget:
    """Counts reserved bytes against `max_bytes`. It is thread-safe.

    Args:
        max_bytes: The limit. One reservation may exceed it while there is no other.
        subject: What holds the reservations, for the error message, as in "large requests".
        limit_name: The limit's name in that message.
    """

    def __init__(self, max_bytes: float, subject: str, limit_name: str) -> None:
        self._max_bytes = max_bytes
        self._subject = subject
        self._limit_name = limit_name
        self._lock = threading.Lock()
        self._byte_counts: dict[Reservation, int] = {}
        self._total_bytes = 0

    def open_reservation(self) -> Reservation:
        """Return a reservation of 0 bytes. It is a context manager that closes it."""
        reservation = Reservation(self)
        with self._lock:
            self._byte_counts[reservation] = 0
        return reservation

    def resize_reservation(
        self, reservation: Reservation, byte_count: int, limit_factor: float
    ) -> None:
        """See `Reservation.resize`."""
        with self._lock:
            if reservation not in self._byte_counts:
                return
            other_bytes = self._total_bytes - self._byte_counts[reservation]
            if other_bytes and other_bytes + byte_count > limit_factor * self._max_bytes:
                raise Overloaded(
                    f"too many {self._subject}: those in progress have {other_bytes} bytes, this "
                    f"one has {byte_count}, and {self._limit_name} is {self._max_bytes // MIB}; "
                    "try again later",
                    DEFAULT_RETRY_SECONDS,
                )
            self._byte_counts[reservation] = byte_count
            self._total_bytes = other_bytes + byte_count

    def close_reservation(self, reservation: Reservation) -> None:
        with self._lock:
            self._total_bytes -= self._byte_counts.pop(reservation, 0)


class Reservation:
    """One request's part of a `ByteBudget`."""

    def __init__(self, budget: ByteBudget) -> None:
        self._budget = budget

    def resize(self, byte_count: int, limit_factor: float = 1) -> None:
        """Hold `byte_count` bytes in all. After `close` it does nothing.

        Raises:
            Overloaded: If the total would exceed `limit_factor` times the budget's limit.
        """
        self._budget.resize_reservation(self, byte_count, limit_factor)

    def force_resize(self, byte_count: int) -> None:
        """Hold `byte_count` bytes whatever the limit, for memory that is already in use."""
        self.resize(byte_count, limit_factor=math.inf)

    def close(self) -> None:
        self._budget.close_reservation(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
