"""The gRPC clients, which balance calls over a server's replicas and retry transient errors."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator
from typing import Any, Unpack

import grpc
from google.protobuf.message import Message

from dragoman.client.address import parse_server_address
from dragoman.client.base import (
    AsyncTranslator,
    StreamRequest,
    StreamResponse,
    Translator,
    check_message_size,
)
from dragoman.client.channel import (
    DEFAULT_ADDRESS,
    ConnectionOptions,
    build_auth_metadata,
    create_channel,
)
from dragoman.client.rpc_errors import convert_rpc_errors
from dragoman.client.stream_retry import ReplayBuffer
from dragoman.errors import DragomanError
from dragoman.v1.translation_pb2_grpc import TranslationServiceStub


class _GrpcClientBase:
    """The code that is the same for a blocking channel and an asyncio channel."""

    def __init__(self, grpc_module: Any, address: str, options: ConnectionOptions) -> None:
        if unknown_names := options.keys() - ConnectionOptions.__annotations__.keys():
            raise TypeError(f"there is no option {', '.join(sorted(unknown_names))}")
        server_address = parse_server_address(address)
        self._address = address
        self._metadata = build_auth_metadata(server_address, options)
        self._use_retries = options.get("retries", True)
        self._channel = create_channel(grpc_module, server_address, options)
        self._stub: Any = TranslationServiceStub(self._channel)
        self._has_server_responded = False

    def _invoke_unary_rpc(self, request: Message, timeout: float | None) -> Any:
        """Return the response, or on an asyncio channel an awaitable of it."""
        check_message_size(request)
        method_name = type(request).__name__.removesuffix("Request")
        method = getattr(self._stub, method_name)
        return method(request, timeout=timeout, metadata=self._metadata)

    def _invoke_stream_rpc(
        self, items: Iterator[StreamRequest] | AsyncIterator[StreamRequest]
    ) -> Any:
        return self._stub.TranslateStream(items, metadata=self._metadata)

    def _create_replay_buffer(self) -> ReplayBuffer:
        return ReplayBuffer(
            use_retries=self._use_retries,
            has_server_responded=self._has_server_responded,
        )


class Client(_GrpcClientBase, Translator):
    """A blocking client of a server.

    Args:
        address: Any gRPC target, or a comma-separated list of IP addresses with ports.
        **options: The API key, TLS and retries; see `ConnectionOptions`.
    """

    def __init__(
        self, address: str = DEFAULT_ADDRESS, **options: Unpack[ConnectionOptions]
    ) -> None:
        super().__init__(grpc, address, options)

    def close(self) -> None:
        self._channel.close()

    def _call_unary(self, request: Message, timeout: float | None) -> Message:
        with convert_rpc_errors(self._address):
            response: Message = self._invoke_unary_rpc(request, timeout)
        self._has_server_responded = True
        return response

    def _call_stream(self, items: Iterator[StreamRequest]) -> Generator[StreamResponse]:
        replay_buffer = self._create_replay_buffer()
        while True:
            call = self._invoke_stream_rpc(replay_buffer.iter_requests(items))
            try:
                with convert_rpc_errors(self._address):
                    for response in call:
                        if replay_buffer.process_response(response):
                            yield response
                return
            except DragomanError as error:
                time.sleep(replay_buffer.prepare_retry(error))
            finally:
                call.cancel()


class AsyncClient(_GrpcClientBase, AsyncTranslator):
    """The asyncio form of `Client`. Create it inside the event loop that will use it."""

    def __init__(
        self, address: str = DEFAULT_ADDRESS, **options: Unpack[ConnectionOptions]
    ) -> None:
        super().__init__(grpc.aio, address, options)

    async def close(self) -> None:
        await self._channel.close()

    async def _call_unary(self, request: Message, timeout: float | None) -> Message:
        with convert_rpc_errors(self._address):
            response: Message = await self._invoke_unary_rpc(request, timeout)
        self._has_server_responded = True
        return response

    async def _call_stream(
        self, items: AsyncIterator[StreamRequest]
    ) -> AsyncGenerator[StreamResponse]:
        replay_buffer = self._create_replay_buffer()
        call = None
        try:
            while True:
                call = self._invoke_stream_rpc(replay_buffer.iter_requests_async(items))
                try:
                    with convert_rpc_errors(self._address):
                        async for response in call:
                            if replay_buffer.process_response(response):
                                yield response
                    return
                except DragomanError as error:
                    await asyncio.sleep(replay_buffer.prepare_retry(error))
        finally:
            replay_buffer.close()
            if call:
                call.cancel()
