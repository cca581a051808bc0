"""The errors that callers see. They are the same in process and over gRPC."""

from pydantic import ValidationError

# Keeps the message short enough to be sent whole in gRPC's trailers.
MAX_REPORTED_VIOLATIONS = 5


class DragomanError(Exception):
    """Base class. A message names the cause, and never quotes the text being translated."""


class InvalidArgument(DragomanError):
    """A setting or an input is invalid. Retrying the same request will not help.

    Attributes:
        field: The path of the invalid field, such as "texts[3]" or "decoding.beam.size". It is
            empty if no single field is the cause.
        description: The message without that path.
    """

    def __init__(self, description: str, field: str = "") -> None:
        super().__init__(f"{field}: {description}" if field else description)
        self.field = field
        self.description = description

    @classmethod
    def from_validation_error(
        cls, error: ValidationError, field_prefix: str = ""
    ) -> InvalidArgument:
        """Convert pydantic's error. `field` is that of its first violation."""
        first_violation, *other_violations = _list_violations(error, field_prefix)
        description = "; ".join([first_violation.description, *map(str, other_violations)])
        return cls(description, first_violation.field)

    def add_field_prefix(self, parent_field: str) -> InvalidArgument:
        """Return a copy of this error whose `field` is nested under `parent_field`."""
        field = f"{parent_field}.{self.field}" if self.field else parent_field
        return InvalidArgument(self.description, field)


class UnknownModel(DragomanError):
    """No model or experiment has that name, or no model offers that task."""


class Overloaded(DragomanError):
    """The queue is full, or the API key's rate limit is reached. Retry after `retry_seconds`."""

    def __init__(self, message: str, retry_seconds: float | None = None) -> None:
        super().__init__(message)
        self.retry_seconds = retry_seconds


class Unauthenticated(DragomanError):
    """The API key is missing or invalid."""


class DeadlineExceeded(DragomanError):
    """The deadline passed, or cannot be met. The request's work was cancelled."""


class Unavailable(DragomanError):
    """The server is unreachable or stopping, or the device cannot be used."""


class DamagedBundle(DragomanError):
    """A bundle cannot be loaded."""

    def __init__(self, name: str, cause: object) -> None:
        super().__init__(f"bundle {name!r} cannot be loaded: {cause}")


def format_validation_error(error: ValidationError, field_prefix: str = "") -> str:
    """Format pydantic's violations on one line, each as "field: description"."""
    return str(InvalidArgument.from_validation_error(error, field_prefix))


def _list_violations(error: ValidationError, field_prefix: str) -> list[InvalidArgument]:
    violations = []
    for detail in error.errors()[:MAX_REPORTED_VIOLATIONS]:
        description = detail["msg"].removeprefix("Value error, ")
        field = ".".join(map(str, (field_prefix, *detail["loc"]))).removeprefix(".")
        violations.append(InvalidArgument(description, field))
    return violations
