"""Hot reload: polls the files of the API keys, the certificates and the models for changes."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from dragoman.bundle.registry import get_file_signatures
from dragoman.errors import DragomanError
from dragoman.pipeline.metrics import Metrics

log = logging.getLogger(__name__)


class WatchTarget:
    """A group of files that are reloaded together.

    Args:
        name: The group's name in the log, and its `part` label in the reload metrics.
        list_paths: Returns the current paths of the files.
        reload: Loads the files. If it raises, whatever it could not replace stays in service.
    """

    def __init__(
        self, name: str, list_paths: Callable[[], Iterable[Path]], reload: Callable[[], None]
    ) -> None:
        self.name = name
        self._list_paths = list_paths
        self._reload = reload
        self._loaded_signatures = get_file_signatures(list_paths())
        self._polled_signatures = self._loaded_signatures

    def reload_if_changed(self, is_forced: bool, metrics: Metrics) -> None:
        """Poll the files, and reload them if `is_forced` or if a change has become stable.

        A change is stable once two successive polls agree, since a group of files is seldom
        written atomically. A failed reload is logged and counted, and is not raised.
        """
        signatures = get_file_signatures(self._list_paths())
        is_changed = signatures != self._loaded_signatures
        is_stable = signatures == self._polled_signatures
        self._polled_signatures = signatures
        if not (is_forced or (is_changed and is_stable)):
            return
        self._loaded_signatures = signatures
        try:
            self._reload()
        except Exception as error:
            cause = error if isinstance(error, DragomanError | OSError) else type(error).__name__
            log.error(
                "reloading the %s failed; the previous version stays in service: %s",
                self.name,
                cause,
            )
            metrics.record_reload(self.name, "failed")
        else:
            log.info("reloaded the %s", self.name)
            metrics.record_reload(self.name, "done")


async def watch_files(
    targets: Sequence[WatchTarget],
    poll_seconds: float,
    reload_requested: asyncio.Event,
    metrics: Metrics,
) -> None:
    """Reload each of `targets` when its files change, until cancelled.

    Args:
        targets: The groups of files, in the order in which they are checked.
        poll_seconds: The interval between polls. With 0, only `reload_requested` causes a reload.
        reload_requested: Setting it reloads every target, changed or not.
        metrics: Counts the reloads.
    """
    for target in targets:
        metrics.initialize_reload_series(target.name)
    while True:
        with suppress(TimeoutError):
            await asyncio.wait_for(reload_requested.wait(), poll_seconds or None)
        is_forced = reload_requested.is_set()
        reload_requested.clear()
        for target in targets:
            await asyncio.to_thread(target.reload_if_changed, is_forced, metrics)
