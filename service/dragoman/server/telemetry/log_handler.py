"""The server's log handler: JSON or text lines on stderr, each with the current request id."""

import json
import logging
import os
import sys
import threading
import time
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from queue import SimpleQueue

CURRENT_REQUEST_ID: ContextVar[str | None] = ContextVar("request_id", default=None)
MAX_QUEUED_LINES = 10_000
CLOSE_TIMEOUT_SECONDS = 1
# Writes are batched, so that a busy server does not wake a thread for each line.
WRITE_INTERVAL_SECONDS = 0.02
STDERR_FILE_DESCRIPTOR = 2
STOP_SENTINEL = ""


class NonBlockingLogHandler(logging.Handler):
    """Writes from a thread, and drops lines if stderr blocks, so a full pipe stalls no request.

    Args:
        log_format: "json", "text", or "auto" for text on a terminal and JSON elsewhere.
    """

    def __init__(self, log_format: str) -> None:
        super().__init__()
        self._is_json = log_format == "json" or (log_format == "auto" and not sys.stderr.isatty())
        self._queued_lines: SimpleQueue[str] = SimpleQueue()
        self._writer = threading.Thread(target=self._write_lines, name="dragoman-log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._queued_lines.qsize() < MAX_QUEUED_LINES:
            self._queued_lines.put(self._format_line(record) + "\n")

    def close(self) -> None:
        self._queued_lines.put(STOP_SENTINEL)
        self._writer.join(CLOSE_TIMEOUT_SECONDS)
        super().close()

    def _format_line(self, record: logging.LogRecord) -> str:
        """Format `record` with the non-empty values of its `fields`, which `extra` may supply."""
        timestamp = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        header = {"time": timestamp, "level": record.levelname, "message": record.getMessage()}
        fields = {"request_id": CURRENT_REQUEST_ID.get(), **getattr(record, "fields", {})}
        fields = {name: value for name, value in fields.items() if value not in (None, "")}
        if record.exc_info and record.exc_info[0]:
            # Only the type, since the message of a library's exception could quote a user's text.
            fields["exception"] = record.exc_info[0].__name__
        if self._is_json:
            return json.dumps(header | fields)
        assignments = [f"{name}={value}" for name, value in fields.items()]
        return " ".join([*header.values(), *assignments])

    def _write_lines(self) -> None:
        lines: list[str] = []
        while STOP_SENTINEL not in lines:
            time.sleep(WRITE_INTERVAL_SECONDS)
            line_count = max(1, self._queued_lines.qsize())  # If there is none, wait for one.
            lines = [self._queued_lines.get() for _ in range(line_count)]
            unwritten_bytes = "".join(lines).encode(errors="replace")
            with suppress(OSError):
                while unwritten_bytes:
                    # Not through sys.stderr, whose lock the interpreter needs in order to exit.
                    byte_count = os.write(STDERR_FILE_DESCRIPTOR, unwritten_bytes)
                    unwritten_bytes = unwritten_bytes[byte_count:]
