"""Measures how the time and the peak memory of `dragoman translate` grow with the file size."""

import re
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

REPETITION_COUNTS = (1, 10)
# The child reports its own peak RSS, because the rusage that a parent gets includes the parent's.
CLI_SCRIPT = """
import sys
from dragoman.cli.main import main
assert main() == 0
print(open("/proc/self/status").read(), file=sys.stderr)
"""


class FileMeasurement(NamedTuple):
    line_count: int
    seconds: float  # From process start to exit.
    peak_megabytes: float


def measure_file_scaling(lines: list[str], flags: list[str]) -> Iterator[FileMeasurement]:
    """Translate a file of `lines` with these `flags`, for each count in REPETITION_COUNTS."""
    with TemporaryDirectory() as directory:
        input_path = Path(directory, "text")
        command = [sys.executable, "-c", CLI_SCRIPT, "translate", f"--input={input_path}", *flags]
        for repetition_count in REPETITION_COUNTS:
            input_path.write_text("\n".join(lines * repetition_count), encoding="utf-8")
            start_time = time.perf_counter()
            result = subprocess.run(command, capture_output=True, text=True, check=True)
            seconds = time.perf_counter() - start_time
            [kibibytes] = re.findall(r"VmHWM:\s*(\d+)", result.stderr)
            peak_megabytes = int(kibibytes) * 1024 / 1e6
            yield FileMeasurement(repetition_count * len(lines), seconds, peak_megabytes)
