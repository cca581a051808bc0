"""The gRPC transport: passes each RPC of TranslationService to `CallHandler`."""

import asyncio
from collections.abc import Mapping
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass
from grpc import StatusCode
from grpc.aio import AbortError, ServicerContext

from dragoman.errors import InvalidArgument
from dragoman.protocol.error_details import build_error_trailers, truncate_status_message
from dragoman.protocol.status_codes import REQUEST_ID_METADATA_KEY, SERVICE_NAME
from dragoman.server.call_handler import CallContext, CallHandler
from dragoman.v1 import translation_pb2 as pb


class GrpcCallContext(CallContext):
    """Reports a call's outcome as a gRPC status, with google.rpc details in its trailers."""

    def __init__(self, context: ServicerContext[Any, Any]) -> None:
        self._context = context

    def get_metadata(self) -> Mapping[str, str]:
        metadata: Any = self._context.invocation_metadata()
        return dict(metadata or ())

    def get_peer(self) -> str:
        return self._context.peer()

    def get_remaining_seconds(self) -> float | None:
        return self._context.time_remaining()

    def set_success(self, request_id: str) -> None:
        self._context.set_trailing_metadata(((REQUEST_ID_METADATA_KEY, request_id),))

    def set_error(self, error: pb.Error, request_id: str, retry_seconds: float | None) -> None:
        self._context.set_code(StatusCode[error.status])
        self._context.set_details(truncate_status_message(error.message))
        self._context.set_trailing_metadata(build_error_trailers(error, request_id, retry_seconds))


class GrpcServicer:
    """Implements TranslationService. All unary RPCs share one method.

    It parses the requests itself, because gRPC would report a malformed one as UNKNOWN and log it
    as a fault of the server.
    """

    def __init__(self, call_handler: CallHandler) -> None:
        self._call_handler = call_handler

    def add_to_server(self, server: grpc.aio.Server) -> None:
        handlers: dict[str, Any] = {}
        for method in pb.DESCRIPTOR.services_by_name["TranslationService"].methods:
            serialize = GetMessageClass(method.output_type).SerializeToString
            if method.client_streaming:
                handlers[method.name] = grpc.stream_stream_rpc_method_handler(
                    self._handle_stream_call, response_serializer=serialize
                )
            else:
                handlers[method.name] = grpc.unary_unary_rpc_method_handler(
                    partial(self._handle_unary_call, GetMessageClass(method.input_type)),
                    response_serializer=serialize,
                )
        generic_handler = grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)
        server.add_generic_rpc_handlers([generic_handler])

    async def _handle_unary_call(
        self, request_type: type[Message], content: bytes, context: ServicerContext[Any, Any]
    ) -> Message | None:
        async def read_request() -> Message:
            return _parse_message(request_type, content)

        response = await self._call_handler.handle_unary_call(
            request_type, read_request, GrpcCallContext(context)
        )
        if response is None:
            # Returning would send an empty message, after which no client retries (gRFC A6).
            try:
                await context.abort(context.code(), context.details())
            except AbortError as error:
                # gRPC keeps the error, whose traceback would form a cycle with this frame.
                error.__traceback__ = None
        return response

    async def _handle_stream_call(self, _: object, context: ServicerContext[Any, Any]) -> None:
        async def read_request() -> pb.TranslateStreamRequest | None:
            content = await context.read()
            if content is grpc.aio.EOF:
                return None
            return _parse_message(pb.TranslateStreamRequest, content)

        async def write_response(response: pb.TranslateStreamResponse) -> None:
            try:
                await context.write(response)
            except grpc.aio.InternalError:  # gRPC's error for a write to a call that has ended.
                raise asyncio.CancelledError from None

        await self._call_handler.handle_stream_call(
            read_request, write_response, GrpcCallContext(context)
        )


def _parse_message[Request: Message](request_type: type[Request], content: bytes) -> Request:
    try:
        return request_type.FromString(content)
    except DecodeError:
        raise InvalidArgument(
            f"the message is not a valid {request_type.__name__}: its protobuf encoding is "
            "malformed, or a string is not UTF-8"
        ) from None
