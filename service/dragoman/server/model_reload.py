"""Hot reload of bundles, routes and experiments. Running requests finish on the old models."""

from collections.abc import Callable
from pathlib import Path

from dragoman.bundle.manifest import ENSEMBLE_FILENAME
from dragoman.config.settings import ServerSettings
from dragoman.errors import DamagedBundle, DragomanError
from dragoman.pipeline.experiments.registry import ExperimentRegistry
from dragoman.pipeline.models.model_manager import ModelManager
from dragoman.pipeline.models.routing import Router
from dragoman.pipeline.pipeline import Pipeline, Snapshot
from dragoman.pipeline.warmup import warm_up_model, warm_up_shadow_arms

# A change to any other setting needs a restart.
RELOADABLE_SETTING_NAMES = {"experiments", "default_model", "routes"}


class ModelReloader:
    """`reload` builds a snapshot from the zoo directory and the settings, and installs it.

    Args:
        pipeline: The pipeline whose snapshot is replaced.
        settings: The settings that `pipeline` is running with.
        read_settings: Reads the settings again.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        settings: ServerSettings,
        read_settings: Callable[[], ServerSettings],
    ) -> None:
        self._pipeline = pipeline
        self._zoo_directory = settings.zoo
        self._config_path = settings.config
        self._installed_settings = settings
        self._read_settings = read_settings
        self._startup_settings = read_settings()

    def list_paths(self) -> list[Path]:
        """Return the files to watch: the configuration file, and those of every bundle."""
        paths = [self._config_path] if self._config_path else []
        if self._zoo_directory:
            paths += sorted(self._zoo_directory.glob("[!.]*/*"))
        return paths

    def reload(self) -> None:
        """Install every valid change.

        Raises:
            DragomanError: Afterwards, if any change was invalid. The message lists them all.
        """
        models = self._pipeline.models.create_successor(self._zoo_directory)
        error_messages = self._warm_up_changed_models(models)
        for message in self._install_with_new_settings(models):
            if message not in error_messages:
                error_messages.append(message)
        if error_messages:
            raise DragomanError("; ".join(error_messages))

    def _warm_up_changed_models(self, models: ModelManager) -> list[str]:
        """Load the new and changed bundles. Revert those that fail, and return their errors."""
        registry = models.registry

        def is_ensemble(name: str) -> bool:
            return (registry.get_directory(name) / ENSEMBLE_FILENAME).exists()

        error_messages = []
        for name in sorted(registry.names, key=is_ensemble):  # Members before their ensembles.
            try:
                if not models.is_bundle_loaded(registry.get_bundle(name)):
                    warm_up_model(self._pipeline, models, name)
            except Exception as error:
                is_damaged_bundle_error = isinstance(error, DamagedBundle)
                error_messages.append(
                    str(error if is_damaged_bundle_error else DamagedBundle(name, error))
                )
                registry.revert_bundle(name, self._pipeline.models.registry)
        return error_messages

    def _install_with_new_settings(self, models: ModelManager) -> list[str]:
        """Install `models` with the settings as they are now, and return any error messages."""
        try:
            settings = self._read_settings()
            self._install_snapshot(models, settings)
        except DragomanError as error:
            return [str(error), *self._install_with_previous_settings(models)]
        startup_values = dict(self._startup_settings)
        changed_names = {name for name, value in settings if value != startup_values[name]}
        if ignored_names := changed_names - RELOADABLE_SETTING_NAMES:
            return [f"a change to {', '.join(sorted(ignored_names))} needs a restart"]
        return []

    def _install_with_previous_settings(self, models: ModelManager) -> list[str]:
        """Install `models` with the last valid settings. If that fails, discard `models`."""
        try:
            self._install_snapshot(models, self._installed_settings)
        except DragomanError as error:
            self._pipeline.retire_models(models.list_models_not_in(self._pipeline.models))
            return [str(error)]
        return []

    def _install_snapshot(self, models: ModelManager, settings: ServerSettings) -> None:
        registry = models.registry
        registry.get_bundle(settings.default_model)  # Raises UnknownModel if it is missing.
        previous_router = self._pipeline.models.router
        models.router = Router(registry, settings.default_model, settings.routes, previous_router)
        experiments = ExperimentRegistry(settings.experiments, registry)
        self._pipeline.install_snapshot(Snapshot(models, experiments))
        self._installed_settings = settings
        warm_up_shadow_arms(self._pipeline)
