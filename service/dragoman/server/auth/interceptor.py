"""The gRPC interceptor that requires an API key for every service except health."""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from grpc_health.v1 import health

from dragoman.errors import Unauthenticated
from dragoman.server.auth.api_keys import ApiKeyStore
from dragoman.server.call_handler import CallHandler
from dragoman.server.grpc_servicer import GrpcCallContext

HEALTH_METHOD_PREFIX = f"/{health.SERVICE_NAME}/"

MethodHandler = Any  # grpc.RpcMethodHandler, which cannot be subscripted at run time.


class ApiKeyInterceptor(grpc.aio.ServerInterceptor):
    """Rejects a call that has no valid API key, before its request message is read."""

    def __init__(self, api_keys: ApiKeyStore, call_handler: CallHandler) -> None:
        self._api_keys = api_keys
        self._call_handler = call_handler

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[MethodHandler]], handler_call_details: Any
    ) -> MethodHandler:
        if not handler_call_details.method.startswith(HEALTH_METHOD_PREFIX):
            metadata = dict(handler_call_details.invocation_metadata)
            try:
                self._api_keys.authenticate(metadata.get("authorization", ""))
            except Unauthenticated:
                # A streaming handler fits every RPC, and runs without waiting for a message.
                return grpc.stream_stream_rpc_method_handler(self._reject_call)
        return await continuation(handler_call_details)

    async def _reject_call(self, requests: object, context: Any) -> None:
        # This second check logs the call and sets its error, unless a reload has added the key.
        if self._call_handler.try_authenticate_call(GrpcCallContext(context)):
            message = "the API keys were reloaded during the call; try again"
            await context.abort(grpc.StatusCode.UNAVAILABLE, message)
