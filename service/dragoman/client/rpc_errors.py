"""Converts gRPC's exceptions to those of `dragoman.errors`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from dragoman.errors import Unavailable
from dragoman.protocol.error_details import convert_status_to_error
from dragoman.protocol.status_codes import REQUEST_ID_METADATA_KEY

# gRPC reports the cause of a connection failure only in its message. The first match applies.
CONNECTION_FAILURE_CAUSES = {
    "http1.x server": "that is an HTTP port; use the gRPC port, which is 50051 by default",
    "selected alpn": "that is not a gRPC port; the server's default is 50051",
    "connection refused": "nothing listens on that port",
    "wrong_version_number": "that port does not use TLS",
    "hostname verification": "the server's certificate is not valid for that name",
    "certificate_verify_failed": "the server's certificate is expired, or its CA is not trusted",
    "errors resolving": "the hostname does not resolve",
    "dns resolution failed": "the hostname does not resolve",
    "socket closed": "the connection closed; the server may require TLS or a client certificate",
}


@contextmanager
def convert_rpc_errors(target: str) -> Iterator[None]:
    """Re-raise a `grpc.RpcError` of a call to `target` as the exception for its status."""
    try:
        yield
    except grpc.RpcError as error:
        trailers: Any = error.trailing_metadata() or ()
        message = error.details() or ""
        is_from_server = any(key == REQUEST_ID_METADATA_KEY for key, _ in trailers)
        if error.code() is grpc.StatusCode.UNAVAILABLE and not is_from_server:
            raise Unavailable(f"cannot reach {target}: {_describe_failure(message)}") from error
        raise convert_status_to_error(error.code(), message, trailers) from error


def _describe_failure(grpc_message: str) -> str:
    for fragment, cause in CONNECTION_FAILURE_CAUSES.items():
        if fragment in grpc_message.lower():
            return cause
    return grpc_message
