"""Converts errors to and from their wire forms: `pb.Error`, and google.rpc details in trailers."""

import logging
import random
import traceback
from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate
from typing import Any
from urllib.parse import quote

from google.rpc.error_details_pb2 import BadRequest, ErrorInfo, RequestInfo, RetryInfo
from google.rpc.status_pb2 import Status
from grpc import StatusCode

from dragoman.errors import DragomanError, InvalidArgument, Overloaded
from dragoman.protocol.status_codes import (
    ERROR_BY_STATUS_CODE,
    REQUEST_ID_METADATA_KEY,
    RETRY_PUSHBACK_METADATA_KEY,
    STATUS_CODE_BY_ERROR,
    STATUS_DETAILS_METADATA_KEY,
)
from dragoman.v1 import translation_pb2 as pb

MIN_RETRY_SECONDS = 0.05
MAX_RETRY_JITTER_FACTOR = 1.5
# gRPC clients reject trailers of over 8 kB, and lose the status. The trailers hold the message
# percent-encoded, again in google.rpc.Status, and a third time as a field violation's description.
MAX_STATUS_MESSAGE_BYTES = 3000  # After percent-encoding.
MAX_VIOLATION_DESCRIPTION_BYTES = 1000
TRUNCATION_SUFFIX = "..."
# gRPC percent-encodes every byte of a status message but these.
UNENCODED_CHARACTERS = "".join(map(chr, range(ord(" "), ord("~") + 1))).replace("%", "")

type Metadata = tuple[tuple[str, Any], ...]

log = logging.getLogger(__name__)


def convert_error_to_proto(error: Exception) -> pb.Error:
    """Return what the caller may be told of `error`. An unexpected one is logged instead."""
    status_code = STATUS_CODE_BY_ERROR.get(type(error))
    if status_code is None:
        # Its message may quote the user's text, so only its type and traceback are logged.
        stack = "".join(traceback.format_tb(error.__traceback__))
        log.error("a request failed with %s:\n%s", type(error).__name__, stack)
        message = "the server failed; its log has the traceback"
        return pb.Error(status=StatusCode.INTERNAL.name, message=message)
    proto = pb.Error(status=status_code.name, message=str(error))
    if isinstance(error, InvalidArgument) and error.field:
        proto.field = error.field
        proto.description = error.description
    return proto


def truncate_status_message(message: str) -> str:
    """Return `message`, shortened if necessary so that it fits in gRPC's trailers."""
    if _count_percent_encoded_bytes(message) <= MAX_STATUS_MESSAGE_BYTES:
        return message
    end_offsets = list(accumulate(map(_count_percent_encoded_bytes, message)))
    length = bisect_right(end_offsets, MAX_STATUS_MESSAGE_BYTES - len(TRUNCATION_SUFFIX))
    return message[:length] + TRUNCATION_SUFFIX


def compute_retry_delay_milliseconds(retry_seconds: float) -> int:
    """Return the delay to suggest, with jitter so that rejected callers do not retry together."""
    jitter_factor = random.uniform(1, MAX_RETRY_JITTER_FACTOR)
    return round(1000 * max(MIN_RETRY_SECONDS, retry_seconds) * jitter_factor)


def build_error_trailers(error: pb.Error, request_id: str, retry_seconds: float | None) -> Metadata:
    """Return the trailing metadata of a failed call.

    Args:
        error: The error, from `convert_error_to_proto`. The call's status message must be
            `truncate_status_message(error.message)`, since clients compare it with the trailers.
        request_id: The call's id.
        retry_seconds: For an overload, the delay to suggest. It is also sent as the pushback that
            stock gRPC clients obey.
    """
    trailers: list[tuple[str, Any]] = [(REQUEST_ID_METADATA_KEY, request_id)]
    status_number, _ = StatusCode[error.status].value
    status = Status(code=status_number, message=truncate_status_message(error.message))
    status.details.add().Pack(ErrorInfo(reason=error.status, domain="dragoman"))
    status.details.add().Pack(RequestInfo(request_id=request_id))
    if error.field:
        violation = BadRequest.FieldViolation(field=error.field)
        if len(error.description.encode()) <= MAX_VIOLATION_DESCRIPTION_BYTES:
            violation.description = error.description
        status.details.add().Pack(BadRequest(field_violations=[violation]))
    if retry_seconds is not None:
        delay_milliseconds = compute_retry_delay_milliseconds(retry_seconds)
        retry_info = RetryInfo()
        retry_info.retry_delay.FromMilliseconds(delay_milliseconds)
        status.details.add().Pack(retry_info)
        trailers.append((RETRY_PUSHBACK_METADATA_KEY, str(delay_milliseconds)))
    trailers.append((STATUS_DETAILS_METADATA_KEY, status.SerializeToString()))
    return tuple(trailers)


def convert_status_to_error(
    status_code: StatusCode, message: str, trailers: Iterable[tuple[str, Any]]
) -> DragomanError:
    """Rebuild the error that the server raised, from a failed call's status and trailers."""
    metadata = dict(iter(trailers))  # Iterate the pairs: grpc.aio.Metadata also has `keys`.
    error_type = ERROR_BY_STATUS_CODE.get(status_code, DragomanError)
    if error_type is Overloaded and RETRY_PUSHBACK_METADATA_KEY in metadata:
        return Overloaded(message, int(metadata[RETRY_PUSHBACK_METADATA_KEY]) / 1000)
    if error_type is InvalidArgument:
        field = _find_violated_field(metadata.get(STATUS_DETAILS_METADATA_KEY, b""))
        # The violation omits a long description, but the message has it.
        return InvalidArgument(message.removeprefix(f"{field}: "), field)
    return error_type(message)


def _count_percent_encoded_bytes(text: str) -> int:
    return len(quote(text, safe=UNENCODED_CHARACTERS))


def _find_violated_field(serialized_status: bytes) -> str:
    bad_request = BadRequest()
    for detail in Status.FromString(serialized_status).details:
        if detail.Unpack(bad_request) and bad_request.field_violations:
            return str(bad_request.field_violations[0].field)
    return ""
