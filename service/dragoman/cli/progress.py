"""Progress reporting for line-oriented commands: a progress bar, and a summary of quality flags."""

import sys
from collections import Counter
from collections.abc import Iterable
from typing import IO, Self

from tqdm import tqdm

from dragoman.protocol.formatting import format_flag
from dragoman.v1 import translation_pb2 as pb

MAX_LISTED_LINES_PER_FLAG = 10


class ProgressReporter:
    """Writes output above a progress bar, and on exit lists the flagged lines on standard error.

    Attributes:
        line_count: The number of input lines recorded so far.
        flag_counts: The number of those lines with each quality flag.
    """

    def __init__(
        self, total_line_count: int | None, is_quiet: bool = False, output: IO[str] | None = None
    ) -> None:
        """Start the bar, unless `is_quiet`. `output` defaults to standard output."""
        self.line_count = 0
        self.flag_counts: Counter[pb.Flag.ValueType] = Counter()
        self._output = output
        self._line_numbers_by_flag: dict[pb.Flag.ValueType, list[int]] = {}
        self._bar = tqdm(
            total=total_line_count,
            unit=" lines",
            delay=1,
            leave=False,
            disable=True if is_quiet else None,  # None shows the bar only on a terminal.
        )

    def record_line(self, flags: Iterable[pb.Flag.ValueType]) -> None:
        """Count the next input line, whose translation has these quality `flags`."""
        self.line_count += 1
        self._bar.update()
        for flag in flags:
            self.flag_counts[flag] += 1
            if self.flag_counts[flag] <= MAX_LISTED_LINES_PER_FLAG:
                self._line_numbers_by_flag.setdefault(flag, []).append(self.line_count)

    def write_output(self, text: str) -> None:
        with self._bar.external_write_mode():
            print(text, end="", flush=True, file=self._output)

    def print_warning(self, message: str) -> None:
        self._bar.write(message, file=sys.stderr)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exc_type: object, *_: object) -> None:
        self._bar.close()
        if exc_type is not BrokenPipeError:
            self._print_flag_summary()

    def _print_flag_summary(self) -> None:
        for flag, line_numbers in self._line_numbers_by_flag.items():
            noun = "lines" if len(line_numbers) > 1 else "line"
            summary = f"{format_flag(flag)}: {noun} {', '.join(map(str, line_numbers))}"
            if unlisted_count := self.flag_counts[flag] - len(line_numbers):
                summary += f" and {unlisted_count} more"
            print(summary, file=sys.stderr)
