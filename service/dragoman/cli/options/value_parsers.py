"""Functions for argparse's `type=`.

Each raises only ArgumentTypeError: for a ValueError, argparse would print the function's name.
"""

import math
from argparse import ArgumentTypeError
from contextlib import suppress

MAX_INT32 = 2**31 - 1
MAX_UINT64 = 2**64 - 1


def parse_int32(text: str) -> int:
    """Parse an integer that fits a proto's int32 field. The server checks its actual range."""
    value = _parse_int(text)
    if abs(value) > MAX_INT32:
        raise ArgumentTypeError(f"{text} is out of range")
    return value


def parse_positive_int(text: str) -> int:
    value = _parse_int(text)
    if value < 1:
        raise ArgumentTypeError(f"must be 1 or more, not {value}")
    return value


def parse_seed(text: str) -> int:
    value = _parse_int(text)
    if not 0 <= value <= MAX_UINT64:
        raise ArgumentTypeError(f"must be from 0 to 2^64 - 1, not {value}")
    return value


def parse_finite_float(text: str) -> float:
    with suppress(ValueError):
        value = float(text)
        if math.isfinite(value):
            return value
    raise ArgumentTypeError(f"must be a finite number, not {text!r}")


def parse_utf8_text(text: str) -> str:
    """Reject an argument with undecodable bytes, which Python passes as lone surrogates."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ArgumentTypeError("must be valid UTF-8 text") from None
    return text


def _parse_int(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise ArgumentTypeError(f"must be an integer, not {text!r}") from None
