"""The long-lived objects that all requests share."""

import logging
from dataclasses import replace
from typing import NamedTuple

from joblib import cpu_count

from dragoman.config.settings import ServerSettings, Settings
from dragoman.engine.config import MIB, EngineConfig
from dragoman.engine.engine import Engine
from dragoman.pipeline.execution import AsyncRunner
from dragoman.pipeline.experiments.feedback import FeedbackHandler
from dragoman.pipeline.experiments.metrics import ExperimentMetrics
from dragoman.pipeline.experiments.registry import ExperimentRegistry
from dragoman.pipeline.experiments.shadow_runner import ShadowRunner
from dragoman.pipeline.metrics import Metrics
from dragoman.pipeline.models.model_manager import ModelManager
from dragoman.pipeline.models.routing_log import RoutingLog
from dragoman.pipeline.response_size import ResponseSizeLimit
from dragoman.runtime.device_profile import DeviceProfile
from dragoman.runtime.model import LoadedModel

log = logging.getLogger(__name__)


class Snapshot(NamedTuple):
    """What is in service. A reload replaces it whole, so no request sees half of a change."""

    models: ModelManager
    experiments: ExperimentRegistry


class Pipeline:
    """Owns the models, the engine and the metrics. `dispatch.handle_request` runs requests on it.

    Only a server has experiments, shadow arms, and limits on queue time and on message sizes.
    """

    def __init__(
        self, settings: Settings, is_server: bool = False, models: ModelManager | None = None
    ) -> None:
        """Start the engine.

        Args:
            settings: ServerSettings if `is_server`.
            is_server: Whether the pipeline serves remote callers.
            models: Another pipeline's models, to share instead of loading them again.
        """
        models = models or ModelManager(settings)
        config = _build_engine_config(settings, models.device_config.profile)
        experiment_settings = {}
        if is_server:
            assert isinstance(settings, ServerSettings)
            config = _add_server_limits(config, settings)
            experiment_settings = settings.experiments
        self.snapshot = Snapshot(models, ExperimentRegistry(experiment_settings, models.registry))
        self.metrics = Metrics()
        self.experiment_metrics = ExperimentMetrics(self.metrics.registry)
        self.feedback_handler = FeedbackHandler(self.experiment_metrics)
        self.engine = Engine(config, on_step=self.metrics.record_step)
        self.metrics.register_scheduler_gauges(self.engine.schedulers)
        self.async_runner = AsyncRunner()
        self.response_size_limit = ResponseSizeLimit(is_enforced=is_server)
        self.shadow_runner: ShadowRunner | None = None
        self._routing_log = RoutingLog()
        if is_server:
            self.install_snapshot(self.snapshot)

    @property
    def models(self) -> ModelManager:
        return self.snapshot.models

    def install_snapshot(self, snapshot: Snapshot) -> None:
        """Serve new requests from `snapshot`, and retire the models that it does not use."""
        models, experiments = snapshot
        if not self.shadow_runner and any(experiment.shadow_arms for experiment in experiments):
            self.shadow_runner = ShadowRunner(self.engine)
        unused_models = models.evict_unused_models()
        self.snapshot = snapshot
        self.experiment_metrics.set_experiments(experiments)
        self.metrics.set_models(models.list_bundles())
        self.metrics.set_max_queue_seconds(self.engine.config.max_queue_seconds)
        self._routing_log.log_changes(models.router)
        for experiment in experiments:
            log.info("running the experiment %s, version %s", experiment.name, experiment.version)
        self.retire_models(unused_models)

    def retire_models(self, models: list[LoadedModel]) -> None:
        """Have every engine free its state for `models`, once their requests have finished."""
        engines = [self.engine]
        if self.shadow_runner:
            engines.append(self.shadow_runner.engine)
        variants = [model.shortlist_variant for model in models if model.shortlist_variant]
        for engine in engines:
            for model in models + variants:
                engine.retire_model(model)

    def close(self) -> None:
        if self.shadow_runner:
            self.shadow_runner.close()
        self.engine.close()
        self.async_runner.close()


def _build_engine_config(settings: Settings, profile: DeviceProfile) -> EngineConfig:
    return EngineConfig(
        # joblib's count respects CPU affinity and the cgroup's quota.
        worker_count=settings.workers or profile.default_worker_count or cpu_count(),
        max_batch_rows=settings.batch_rows or profile.default_batch_rows,
        max_queued_sequences=settings.max_queued_sentences,
        max_state_bytes=settings.max_state_mib * MIB,
        max_request_expansions=settings.max_request_expansions,
        max_interactive_rows=profile.max_interactive_rows,
    )


def _add_server_limits(config: EngineConfig, settings: ServerSettings) -> EngineConfig:
    return replace(
        config,
        max_queue_seconds=settings.max_queue_seconds,
        max_in_flight_request_bytes=settings.max_requests_mib * MIB,
        max_streams=settings.max_streams,
    )
