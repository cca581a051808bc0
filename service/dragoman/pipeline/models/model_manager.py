"""The models in service: chooses one for a request, and loads each on first use."""

import threading
from copy import copy
from pathlib import Path

from dragoman.bundle.loader import Bundle
from dragoman.bundle.registry import BundleRegistry
from dragoman.bundle.tasks import ModelTask, TaskQuery, find_task, require_task
from dragoman.config.settings import Settings
from dragoman.errors import UnknownModel
from dragoman.pipeline.models.routing import Router
from dragoman.runtime.cuda.verification import verify_cuda_model
from dragoman.runtime.device import select_device
from dragoman.runtime.model import LoadedModel

# Any other architecture sorts after these.
ARCHITECTURES_OLDEST_FIRST = (
    "rctm",
    "gru",
    "fixed-vector",
    "rnnsearch",
    "attention",
    "pointer-generator",
    "transformer",
)


class ModelManager:
    """One version of the zoo. A reload creates the next one with `create_successor`."""

    def __init__(self, settings: Settings) -> None:
        self.registry = BundleRegistry(settings.zoo)
        self.router = Router(self.registry, settings.default_model, settings.routes)
        self.device_config = select_device(settings.device, settings.precision)
        self._loaded_models: dict[Bundle, LoadedModel] = {}
        self._loaded_names: set[str] = set()
        self._load_lock = threading.RLock()

    def create_successor(self, zoo_directory: Path | None) -> ModelManager:
        """Rescan `zoo_directory`. The successor shares the loaded models of unchanged bundles.

        Its `router` is still this manager's, and must be replaced before it serves requests.
        """
        successor = copy(self)
        successor.registry = BundleRegistry(zoo_directory, self.registry)
        successor._loaded_models = dict(self._loaded_models)
        successor._loaded_names = set()
        return successor

    def choose_model(self, model_name: str, query: TaskQuery) -> tuple[Bundle, ModelTask]:
        """Return the named bundle, or the router's choice if `model_name` is empty, and its task.

        Raises:
            UnknownModel: If there is no such model, or no model fits `query`.
            InvalidArgument: If the named model does not fit `query`, or several models do.
        """
        if not model_name:
            return self.router.choose_model(query)
        bundle = self.registry.get_bundle(model_name)
        return bundle, require_task(bundle, query)

    def get_model(self, bundle: Bundle) -> LoadedModel:
        """Return the loaded model of `bundle`. The first call loads it, which takes seconds."""
        if bundle not in self._loaded_models:
            with self._load_lock:
                if bundle not in self._loaded_models:
                    self._loaded_models[bundle] = self._load_model(bundle)
                    self._loaded_names.add(bundle.name)
        return self._loaded_models[bundle]

    def get_metric_label(self, model_name: str, query: TaskQuery) -> str:
        """Return the name of the loaded model that a request asks for, or "" if there is none.

        An unknown `model_name` returns "", which bounds the label's cardinality.
        """
        try:
            name = model_name or self.router.find_route(query).model_name
        except UnknownModel:
            return ""
        return name if name in self._loaded_names else ""

    def list_bundles(self) -> list[Bundle]:
        return [self.registry.get_bundle(name) for name in self.registry.names]

    def list_bundles_by_architecture_age(self, query: TaskQuery) -> list[Bundle]:
        """List the bundles that fit `query`, without ensembles, oldest architecture first."""
        ranks = {name: rank for rank, name in enumerate(ARCHITECTURES_OLDEST_FIRST)}
        bundles = [
            bundle
            for bundle in self.list_bundles()
            if not bundle.members and find_task(bundle, query)
        ]
        return sorted(
            bundles, key=lambda bundle: ranks.get(bundle.manifest.architecture, len(ranks))
        )

    def is_bundle_loaded(self, bundle: Bundle) -> bool:
        return bundle in self._loaded_models

    def are_candidate_models_loaded(self, model_name: str, query: TaskQuery) -> bool:
        """Return whether every model that a request could be routed to is loaded."""
        if model_name:
            return model_name in self._loaded_names
        if any(query) or self.router.has_configured_routes:
            return len(self._loaded_names) == len(self.registry.names)
        return self.router.default_model in self._loaded_names

    def list_models_not_in(self, other: ModelManager) -> list[LoadedModel]:
        loaded = self._loaded_models.items()
        return [model for bundle, model in loaded if not other.is_bundle_loaded(bundle)]

    def evict_unused_models(self) -> list[LoadedModel]:
        """Remove and return the loaded models that no bundle in `registry` needs."""
        bundles = self.list_bundles()
        members = {member for bundle in bundles for member, _ in bundle.members}
        self._loaded_names = {bundle.name for bundle in bundles if self.is_bundle_loaded(bundle)}
        unused_bundles = self._loaded_models.keys() - {*bundles, *members}
        return [self._loaded_models.pop(bundle) for bundle in unused_bundles]

    def _load_model(self, bundle: Bundle) -> LoadedModel:
        if bundle.members:
            members = [self.get_model(member) for member, _ in bundle.members]
            return LoadedModel.from_ensemble(bundle, members)
        model = LoadedModel.load(bundle, self.device_config)
        if self.device_config.device == "cuda":
            verify_cuda_model(model)
        return model
