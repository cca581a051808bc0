"""Delays `os.fork` until no other thread is in a decoder step or in a request's stage.

Only the forking thread exists in the child. A lock that another thread held, in Numba, in ONNX
Runtime's allocator or in the import system, would therefore never be released there.
"""

import os
import threading
from importlib import import_module
from weakref import WeakSet

# These lock themselves before a fork, and a thread may use them inside `delay_fork`.
MODULES_WITH_FORK_HOOKS = ("concurrent.futures.thread", "filelock", "logging")


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.lock = threading.RLock()
        with _registry_lock:
            _thread_locks.add(self.lock)


# A lock for each thread, so that threads never contend with each other.
_thread_locks: WeakSet[threading.RLock] = WeakSet()
_registry_lock = threading.RLock()
_locks_held_for_fork: list[threading.RLock] = []
_thread_state = _ThreadState()


def delay_fork() -> threading.RLock:
    """Return a context manager in whose block no other thread can fork.

    The block must not wait for a thread that has yet to enter such a block.
    """
    return _thread_state.lock


def _acquire_locks() -> None:
    _registry_lock.acquire()
    for lock in list(_thread_locks):
        lock.acquire()
        _locks_held_for_fork.append(lock)


def _release_locks() -> None:
    while _locks_held_for_fork:
        _locks_held_for_fork.pop().release()
    _registry_lock.release()


if hasattr(os, "register_at_fork"):  # Windows cannot fork.
    # The hook that is registered last runs first.
    for module_name in MODULES_WITH_FORK_HOOKS:
        import_module(module_name)
    os.register_at_fork(
        before=_acquire_locks, after_in_parent=_release_locks, after_in_child=_release_locks
    )
