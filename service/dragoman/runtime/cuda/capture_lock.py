"""A process-wide readers-writer lock that gives a thread the GPU while it captures a CUDA graph.

ONNX Runtime captures in CUDA's global mode, in which another thread's copy or allocation fails and
invalidates the capture. Neither mode of the lock is reentrant.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_reader_count_changed = threading.Condition()
# Held by a writer while it waits and while it runs, so that new readers cannot starve it.
_writer_lock = threading.Lock()
_reader_count = 0


@contextmanager
def shared_lock() -> Iterator[None]:
    """Hold the lock for any GPU work other than capture."""
    global _reader_count
    with _writer_lock, _reader_count_changed:
        _reader_count += 1
    try:
        yield
    finally:
        with _reader_count_changed:
            _reader_count -= 1
            _reader_count_changed.notify()


@contextmanager
def exclusive_lock() -> Iterator[None]:
    """Hold the lock to capture or destroy CUDA graphs."""
    with _writer_lock:
        with _reader_count_changed:
            _reader_count_changed.wait_for(lambda: not _reader_count)
        yield
