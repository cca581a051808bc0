"""API keys, which identify callers, and the rate limit of each caller."""

import asyncio
import hashlib
import math
import re
import time
from dataclasses import dataclass
from pathlib import Path

from dragoman.errors import InvalidArgument, Overloaded, Unauthenticated
from dragoman.files.line_reader import read_all_lines

MIN_KEY_CHARACTERS = 16
COMMENT_PATTERN = re.compile(r"(^|\s)#.*")
ENTRY_PATTERN = re.compile(
    r"(?P<name>[\w.@-]{1,64})[\s,;]+"
    r"(?!['\"])(?P<key>[!-+\--:<-~]+)"  # Visible ASCII without the separators, and not quoted.
    r"(?:[\s,;]+(?P<rate>\d+(?:\.\d+)?))?[\s,;]*"
)
ENTRY_FORMAT_DESCRIPTION = (
    f"a name, an unquoted key of {MIN_KEY_CHARACTERS} or more ASCII characters, "
    "and optionally a rate"
)


@dataclass
class RateLimiter:
    """One caller's token bucket. Its capacity is one second of requests, and at least one."""

    name: str  # The caller's name in the keys file. Several keys may share it.
    rate: float  # In requests per second. 0 means unlimited.
    tokens: float = math.inf
    refill_time: float = 0
    waiting_stream_count: int = 0

    def acquire(self, is_stream: bool = False) -> None:
        """Take the token for one request or stream item. Raise Overloaded if there is none."""
        if not self.rate:
            return
        now = time.monotonic()
        capacity = max(1, self.rate)
        self.tokens = min(capacity, self.tokens + (now - self.refill_time) * self.rate)
        self.refill_time = now
        # A waiting stream would take every token first, so a unary call may borrow one.
        may_borrow = self.waiting_stream_count > 0 and not is_stream
        required_tokens = 0 if may_borrow else 1
        if self.tokens < required_tokens:
            raise Overloaded(
                f"rate limit exceeded: this API key may send {self.rate:g} requests a second",
                retry_seconds=(required_tokens - self.tokens) / self.rate,
            )
        self.tokens -= 1

    async def wait_for_token(self, seconds: float) -> None:
        """Sleep for `seconds` on behalf of a stream. Meanwhile, unary calls may borrow a token."""
        self.waiting_stream_count += 1
        try:
            await asyncio.sleep(seconds)
        finally:
            self.waiting_stream_count -= 1


class ApiKeyStore:
    """The keys in the file at `path`, whose lines are `NAME KEY [REQUESTS_PER_SECOND]`.

    `default_rate` applies to the lines that have no rate. At startup the file must have a key.
    """

    def __init__(self, path: Path, default_rate: float) -> None:
        self._path = path
        self._default_rate = default_rate
        self._limiters_by_key_hash: dict[bytes, RateLimiter] = {}
        self.reload()
        if not self._limiters_by_key_hash:
            raise InvalidArgument(f"{path} has no keys; a line has {ENTRY_FORMAT_DESCRIPTION}")

    def list_paths(self) -> list[Path]:
        return [self._path]

    def reload(self) -> None:
        """Read the file again. An empty file revokes every key. Callers keep their token buckets.

        Raises:
            InvalidArgument: If a line is invalid, in which case nothing changes. The message never
                quotes the file.
        """
        names_by_key_hash, rates_by_name = self._parse_file()
        old_limiters = {limiter.name: limiter for limiter in self._limiters_by_key_hash.values()}
        limiters_by_name = {}
        for name, rate in rates_by_name.items():
            limiter = old_limiters.get(name) or RateLimiter(name, rate)
            limiter.rate = rate
            limiters_by_name[name] = limiter
        self._limiters_by_key_hash = {
            key_hash: limiters_by_name[name] for key_hash, name in names_by_key_hash.items()
        }

    def authenticate(self, authorization: str) -> RateLimiter:
        """Return the caller's rate limiter for the header value `Bearer KEY`.

        Raises:
            Unauthenticated: If the key is missing or unknown.
        """
        if not authorization:
            raise Unauthenticated("an API key is needed, as `authorization: Bearer KEY`")
        scheme, _, key = authorization.partition(" ")
        rate_limiter = self._limiters_by_key_hash.get(_hash_key(key.strip()))
        if scheme.lower() != "bearer" or not rate_limiter:
            raise Unauthenticated("the API key is not valid")
        return rate_limiter

    def _parse_file(self) -> tuple[dict[bytes, str], dict[str, float]]:
        """Return the caller's name for each key's hash, and the rate for each name."""
        names_by_key_hash: dict[bytes, str] = {}
        rates_by_name: dict[str, float] = {}
        for line_number, raw_line in enumerate(read_all_lines(self._path, "utf-8"), 1):
            line = COMMENT_PATTERN.sub("", raw_line).strip()
            if not line:
                continue
            location = f"{self._path}: line {line_number}"
            entry = ENTRY_PATTERN.fullmatch(line)
            if not entry or len(entry["key"]) < MIN_KEY_CHARACTERS:
                raise InvalidArgument(f"{location} must have {ENTRY_FORMAT_DESCRIPTION}")
            name = entry["name"]
            key_hash = _hash_key(entry["key"])
            rate = float(entry["rate"] or self._default_rate)
            if key_hash in names_by_key_hash:
                raise InvalidArgument(f"{location} repeats the key of an earlier line")
            if rates_by_name.get(name, rate) != rate:
                raise InvalidArgument(f"{location} gives the name of an earlier line another rate")
            names_by_key_hash[key_hash] = name
            rates_by_name[name] = rate
        return names_by_key_hash, rates_by_name


def _hash_key(key: str) -> bytes:
    """Return the hash by which `key` is looked up, so that timing reveals nothing about keys."""
    return hashlib.sha256(key.encode(errors="replace")).digest()
