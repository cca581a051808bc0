"""Time the analysis commands against baselines, and live requests with and without a shadow arm.

Example: python -m load.benchmarks.analysis_commands --test-set newstest2014
"""

import subprocess
import sys
import time
from argparse import ArgumentParser
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import requests

from dragoman.analysis.breakdowns import DEFAULT_SWEEP_BEAM_SIZES, DEFAULT_SWEEP_SENTENCE_COUNT
from dragoman.analysis.dataset import AnalysisDataset, gather_items
from dragoman.client import Beam, Client, LocalClient
from load.support.harness import (
    DRAGOMAN_COMMAND,
    describe_hardware,
    read_lines,
    run_server,
    sample_evenly,
)

SHADOW_EXPERIMENT_TOML = """[experiments.shadowed]
arms = [{name = "live", model = "transformer"}, {name = "next", model = "ensemble", shadow = true}]
"""
DEFAULT_BEAM_SIZE = 4
LATENCY_LINE_COUNT = 300
LINES_PER_BLOCK = 25
PAUSES_SECONDS = (0, 0.02)
SHADOW_DRAIN_SECONDS = 1.5

Command = Sequence[object]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument(
        "--test-set", type=Path, required=True, help="path without the .en or .de suffix"
    )
    parser.add_argument("--rounds", type=int, default=3, help="the median round is reported")
    parser.add_argument(
        "--only-translate",
        choices=["swept", "plain"],
        help="run only the baseline: the translations of `evaluate`, with or without its sweep",
    )
    options = parser.parse_args()
    lines = read_lines(Path(f"{options.test_set}.en"))
    if options.only_translate:
        run_baseline_translations(lines, include_sweep=options.only_translate == "swept")
        return

    print(describe_hardware())
    with TemporaryDirectory() as directory:
        print_command_times(options.test_set, Path(directory), options.rounds)
        config_path = Path(directory, "server.toml")
        config_path.write_text(SHADOW_EXPERIMENT_TOML)
        print_call_latencies(sample_evenly(lines, LATENCY_LINE_COUNT), config_path)


def print_command_times(test_set: Path, output_directory: Path, round_count: int) -> None:
    """Time `evaluate` against its translations alone, and `compare` against sacreBLEU."""
    source_path = f"{test_set}.en"
    reference_path = f"{test_set}.de"
    beam_path = output_directory / "beam"
    greedy_path = output_directory / "greedy"
    file_flags = ["--source", source_path, "--reference", reference_path]
    evaluate = [*DRAGOMAN_COMMAND, "evaluate", *file_flags]
    compare = [*DRAGOMAN_COMMAND, "compare", *file_flags]
    baseline = [sys.executable, "-m", "load.benchmarks.analysis_commands", "--test-set", test_set]
    sacrebleu = [sys.executable, "-m", "sacrebleu", reference_path, "-i", beam_path, greedy_path]
    # The first case writes `beam_path`, which the last one reads.
    cases: dict[str, tuple[Command, Command]] = {
        "evaluate, against its translations": (
            [*evaluate, "-o", beam_path],
            [*baseline, "--only-translate=swept"],
        ),
        "evaluate without a sweep, against its translations": (
            [*evaluate, "--beam-sizes=none"],
            [*baseline, "--only-translate=plain"],
        ),
        "compare on two files, against sacrebleu --paired-bs": (
            [*compare, f"--system={beam_path}", f"--system={greedy_path}"],
            [*sacrebleu, "-m", "bleu", "chrf", "--paired-bs", "-f", "text"],
        ),
    }
    translate = [*DRAGOMAN_COMMAND, "translate", "-i", source_path, "-o", greedy_path]
    time_command([*translate, "--raw", "--strategy=greedy"])
    for name, commands in cases.items():
        # [rounds, 2]
        durations = np.array([list(map(time_command, commands)) for _ in range(round_count)])
        seconds, baseline_seconds = np.median(durations, axis=0)
        ratio = np.median(durations[:, 0] / durations[:, 1])
        print(f"{name}: {seconds:.1f} s against {baseline_seconds:.1f}, {ratio:.2f}", flush=True)


def time_command(command: Command) -> float:
    """Run `command`, and return its wall time in seconds."""
    start_time = time.perf_counter()
    subprocess.run([*map(str, command)], check=True, capture_output=True)
    return time.perf_counter() - start_time


def run_baseline_translations(lines: list[str], include_sweep: bool) -> None:
    """Run the translations that `dragoman evaluate` needs, without any analysis."""
    sweep_indices = AnalysisDataset.from_texts(lines).sample_indices(DEFAULT_SWEEP_SENTENCE_COUNT)
    sweep_lines = gather_items(lines, sweep_indices)
    with LocalClient() as client:
        client.translate(lines, raw=True)
        if include_sweep:
            for beam_size in set(DEFAULT_SWEEP_BEAM_SIZES) - {DEFAULT_BEAM_SIZE}:
                client.translate(sweep_lines, strategy=Beam(size=beam_size), raw=True)


def print_call_latencies(lines: list[str], config_path: Path) -> None:
    """Print the latency of single sentences over gRPC, HTTP and Compare, and with a shadow arm."""
    with (
        run_server(f"--config={config_path}") as server,
        Client(server.address) as client,
        requests.Session() as session,
    ):
        session.trust_env = False  # Ignores proxy settings.
        calls: dict[str, Callable[[str], object]] = {
            "gRPC": client.translate,
            "HTTP": lambda line: session.post(f"{server.url}/v1/translate", json={"texts": [line]}),
            "Compare, of one arm": lambda line: client.compare(line, ["transformer"]),
            "with a shadow": partial(client.translate, experiment="shadowed", caller_key="a"),
        }
        for pause_seconds in PAUSES_SECONDS:
            for name, latencies in measure_latencies(calls, lines, pause_seconds).items():
                median_ms, p99_ms = 1000 * np.quantile(latencies, [0.5, 0.99])
                print(
                    f"{name}, {1000 * pause_seconds:g} ms apart: "
                    f"median {median_ms:.1f} ms, p99 {p99_ms:.1f}"
                )


def measure_latencies(
    calls: Mapping[str, Callable[[str], object]], lines: list[str], pause_seconds: float
) -> dict[str, list[float]]:
    """Return each call's seconds for each line. The calls alternate every LINES_PER_BLOCK lines."""
    latencies: dict[str, list[float]] = {name: [] for name in calls}
    for block in batched(lines, LINES_PER_BLOCK, strict=False):
        for name, call in calls.items():
            for line in block:
                start_time = time.perf_counter()
                call(line)
                latencies[name].append(time.perf_counter() - start_time)
                time.sleep(pause_seconds)
        time.sleep(SHADOW_DRAIN_SECONDS)
    return latencies


if __name__ == "__main__":
    main()
