"""The pipeline of a local client, which follows the client into a forked process."""

import os
import threading
import weakref
from typing import Any

from dragoman.config.settings import Settings
from dragoman.errors import Unavailable
from dragoman.fork_safety import delay_fork
from dragoman.pipeline.pipeline import Pipeline


class PerProcessPipeline:
    """Owns a pipeline for each process that uses it, and closes it when garbage collected.

    A forked child has none of its parent's threads, so it starts its own engine. It shares the
    loaded models with the parent, copy-on-write.

    Args:
        overrides: Fields of `Settings`.
    """

    def __init__(self, overrides: dict[str, Any]) -> None:
        self._settings = Settings.load(**overrides)
        self._lock = threading.Lock()
        self._is_closed = False
        self._adopt_pipeline(Pipeline(self._settings))

    def get_pipeline(self) -> Pipeline:
        """Return this process's pipeline.

        Raises:
            Unavailable: After `close`, or after a fork if the device is CUDA.
        """
        if self._is_closed:
            raise Unavailable("the client is closed")
        if self._process_id != os.getpid():
            with delay_fork(), self._lock:
                if self._process_id != os.getpid():
                    self._restart_after_fork()
        return self._pipeline

    def close(self) -> None:
        self._is_closed = True
        self._finalizer.detach()
        if self._process_id == os.getpid():
            self._pipeline.close()

    def _restart_after_fork(self) -> None:
        models = self._pipeline.models
        if models.device_config.device == "cuda":
            raise Unavailable(
                "CUDA does not work in a forked process; create the client after the fork, or "
                'pass device="cpu"'
            )
        self._finalizer.detach()
        self._adopt_pipeline(Pipeline(self._settings, models=models))

    def _adopt_pipeline(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._process_id = os.getpid()
        self._finalizer = weakref.finalize(self, _close_in_background, pipeline, self._process_id)
        self._finalizer.atexit = False  # The engine closes itself at exit.


def _close_in_background(pipeline: Pipeline, process_id: int) -> None:
    """Close `pipeline` on a new thread: the collector may be running on one of its workers."""
    if process_id == os.getpid():
        threading.Thread(target=pipeline.close, daemon=True).start()
