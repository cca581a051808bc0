"""Shared utilities: test sets, a server subprocess, concurrent clients and hardware information."""

import asyncio
import platform
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from joblib import cpu_count

from dragoman.client import AsyncClient
from dragoman.v1 import translation_pb2 as pb

DRAGOMAN_COMMAND = (sys.executable, "-m", "dragoman.cli")
# Captures the gRPC address and the HTTP URL.
SERVING_LOG_PATTERN = re.compile(r"serving gRPC on (\S+), .* on (\S+),")
STARTUP_POLL_SECONDS = 0.01
SIMD_FLAGS = ("avx2", "avx512f", "avx_vnni", "avx512_vnni")


class ServerProcess(NamedTuple):
    """A running `dragoman serve`, with its gRPC `address` and its HTTP `url`."""

    address: str
    url: str
    process: subprocess.Popen[bytes]
    log_path: Path

    @property
    def metrics_url(self) -> str:
        return f"{self.url}/metrics"


def read_lines(path: Path) -> list[str]:
    """Split at newlines only. `str.splitlines` would misalign a corpus that contains U+2028."""
    return path.read_text(encoding="utf-8").removesuffix("\n").split("\n")


def sample_evenly[Item](items: list[Item], max_count: int) -> list[Item]:
    """Return at most `max_count` items at a constant stride, starting with the first."""
    stride = max(1, len(items) // max_count)
    return items[::stride][:max_count]


def compute_corpus_bleu(outputs: Sequence[str], references: Sequence[str]) -> float:
    # Imported lazily, to keep it out of the processes whose memory is measured.
    from sacrebleu import corpus_bleu

    return corpus_bleu(outputs, [references]).score


def read_peak_rss_megabytes(pid: int) -> float:
    """Return the peak resident set size of a running process. Linux only."""
    [kibibytes] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kibibytes) * 1024 / 1e6


def describe_hardware() -> str:
    """Return the usable core count, the CPU model and its SIMD extensions. Linux only."""
    cpu_info = Path("/proc/cpuinfo").read_text()
    model_names = re.findall(r"model name\s*: (.*)", cpu_info) or [platform.machine()]
    simd_flags = [flag for flag in SIMD_FLAGS if flag in cpu_info]
    return f"{cpu_count()} cores of {model_names[0]} ({', '.join(simd_flags)})"


@contextmanager
def run_server(*flags: str) -> Iterator[ServerProcess]:
    """Run `dragoman serve` on free loopback ports, and yield once it is serving.

    Args:
        flags: Additional flags. They override the ports and `--linger-seconds=0`.

    Raises:
        RuntimeError: If the server exits during startup. The message contains its log.
    """
    command = [*DRAGOMAN_COMMAND, "serve", "--port=0", "--http-port=0", "--linger-seconds=0"]
    with TemporaryDirectory() as directory:
        log_path = Path(directory, "log")
        with (
            log_path.open("wb") as log_file,
            subprocess.Popen([*command, *flags], stderr=log_file) as process,
        ):
            try:
                address, url = _wait_for_addresses(process, log_path)
                yield ServerProcess(address, url, process, log_path)
            finally:
                process.terminate()


async def send_concurrently(
    address: str, requests: Sequence[pb.TranslateRequest], client_count: int
) -> list[pb.TranslateResponse]:
    """Send `requests` from `client_count` closed-loop clients; return the responses in order."""
    responses: dict[int, pb.TranslateResponse] = {}
    pending_requests = enumerate(requests)  # One iterator, shared by all clients.

    async def run_client() -> None:
        async with AsyncClient(address) as client:
            for index, request in pending_requests:
                responses[index] = await client.send(request)

    await asyncio.gather(*(run_client() for _ in range(client_count)))
    return [responses[index] for index in range(len(requests))]


def _wait_for_addresses(process: subprocess.Popen[bytes], log_path: Path) -> tuple[str, str]:
    """Return the gRPC address and the HTTP URL. It has no timeout: kernels may need compiling."""
    while not (match := SERVING_LOG_PATTERN.search(log_path.read_text("utf-8"))):
        if process.poll() is not None:
            raise RuntimeError(f"the server did not start:\n{log_path.read_text('utf-8')}")
        time.sleep(STARTUP_POLL_SECONDS)
    return match[1], match[2]
