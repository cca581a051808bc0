"""Readiness and liveness, reported through the standard gRPC health service."""

import asyncio
import logging

from grpc_health.v1 import health
from grpc_health.v1.health_pb2 import HealthCheckResponse

from dragoman.engine.engine import Engine
from dragoman.protocol.status_codes import LIVENESS_SERVICE_NAME, SERVICE_NAME

LIVENESS_POLL_SECONDS = 0.5
READINESS_SERVICE_NAMES = ("", SERVICE_NAME)

log = logging.getLogger(__name__)


class HealthReporter:
    """Keeps the statuses of `servicer` current. A server that is not live is also not ready."""

    def __init__(self) -> None:
        self.servicer = health.aio.HealthServicer()
        self._is_ready = False
        self._is_live = True

    async def set_ready(self, is_ready: bool) -> None:
        self._is_ready = is_ready
        await self._publish_statuses()

    async def monitor_liveness(self, engine: Engine, stuck_seconds: float) -> None:
        """Fail liveness while a step of `engine` exceeds `stuck_seconds`. Runs until cancelled."""
        while True:
            await asyncio.sleep(LIVENESS_POLL_SECONDS)
            is_live = not engine.is_stuck(stuck_seconds)
            if is_live != self._is_live:
                self._is_live = is_live
                log.error("the engine %s", "has recovered" if is_live else "is stuck")
                await self._publish_statuses()

    async def _publish_statuses(self) -> None:
        await self._publish_status(LIVENESS_SERVICE_NAME, self._is_live)
        for service_name in READINESS_SERVICE_NAMES:
            await self._publish_status(service_name, self._is_ready and self._is_live)

    async def _publish_status(self, service_name: str, is_serving: bool) -> None:
        status = HealthCheckResponse.SERVING if is_serving else HealthCheckResponse.NOT_SERVING
        await self.servicer.set(service_name, status)
