"""The gRPC status code of each error, and the names that clients and the server share."""

from grpc import StatusCode

from dragoman import errors

# Both are also names in the health service: for readiness, and for liveness.
SERVICE_NAME = "dragoman.v1.TranslationService"
LIVENESS_SERVICE_NAME = "liveness"

REQUEST_ID_METADATA_KEY = "x-request-id"
RETRY_PUSHBACK_METADATA_KEY = "grpc-retry-pushback-ms"
STATUS_DETAILS_METADATA_KEY = "grpc-status-details-bin"

STATUS_CODE_BY_ERROR: dict[type, StatusCode] = {
    errors.InvalidArgument: StatusCode.INVALID_ARGUMENT,
    errors.UnknownModel: StatusCode.NOT_FOUND,
    errors.Unauthenticated: StatusCode.UNAUTHENTICATED,
    errors.Overloaded: StatusCode.RESOURCE_EXHAUSTED,
    errors.DeadlineExceeded: StatusCode.DEADLINE_EXCEEDED,
    errors.Unavailable: StatusCode.UNAVAILABLE,
}
ERROR_BY_STATUS_CODE: dict[StatusCode, type[errors.DragomanError]] = {
    status_code: error_type for error_type, status_code in STATUS_CODE_BY_ERROR.items()
}
