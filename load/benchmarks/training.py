"""Compare training throughput with JoeyNMT's, and measure peak memory on a million pairs."""

import argparse
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from dragoman.bundle.manifest import TOKENIZER_FILENAME
from dragoman.zoo.training.config.loader import find_recipe, read_recipe
from dragoman.zoo.training.data.corpus import CorpusReader
from load.benchmarks.baselines.joeynmt import measure_joeynmt_throughput
from load.studies.train_variants import NO_PLACEHOLDERS_OVERRIDE
from load.support.harness import DRAGOMAN_COMMAND, describe_hardware
from load.support.thresholds import CheckResult, report_checks

RECIPE_NAME = "small-transformer"
ROUND_COUNT = 3
MIN_SPEEDUP = 2
MAX_MEGABYTES = 2000
BUILT_IN_HYPERPARAMETERS = (
    "{width=384, heads=6, inner_width=1024, encoder_layers=5, decoder_layers=2}"
)
# Each trainer logs its throughput twice, and the first interval is discarded as warmup.
OVERRIDES_BY_MODEL_SIZE = {
    "small": ["schedule.steps=50", "validation.every=25"],
    "built-in": [
        f"model.hyperparameters={BUILT_IN_HYPERPARAMETERS}",
        "tokenizer.pieces=8192",
        "batches.pieces=4096",
        "schedule.steps=12",
        "validation.every=6",
    ],
}
OPTIMIZER_OVERRIDES = {"Muon": "optimizer.muon=true", "AdamW": "optimizer.muon=false"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=[*OVERRIDES_BY_MODEL_SIZE, "memory"])
    parser.add_argument(
        "--data", type=Path, required=True, help="data directory of the built-in recipes"
    )
    options = parser.parse_args()
    print(describe_hardware(), flush=True)
    with TemporaryDirectory() as directory:
        return report_checks(run_checks(options.parts, options.data, Path(directory)))


def run_checks(
    part_names: list[str], data_directory: Path, work_directory: Path
) -> Iterator[CheckResult]:
    for name in part_names:
        if name == "memory":
            yield check_peak_memory(data_directory, work_directory)
        else:
            yield from check_throughput(name, data_directory, work_directory)


def check_throughput(
    model_size: str, data_directory: Path, work_directory: Path
) -> Iterator[CheckResult]:
    """Check that each optimizer trains at least MIN_SPEEDUP times as fast as JoeyNMT."""
    overrides = [
        *OVERRIDES_BY_MODEL_SIZE[model_size],
        NO_PLACEHOLDERS_OVERRIDE,
        create_validation_override(work_directory),
    ]
    recipe = read_recipe(find_recipe(RECIPE_NAME), overrides)
    rates_by_optimizer: dict[str, list[float]] = {name: [] for name in OPTIMIZER_OVERRIDES}
    baseline_rates = []
    for round_index in range(ROUND_COUNT):
        for name, optimizer_override in OPTIMIZER_OVERRIDES.items():
            run_directory = work_directory / f"{model_size}-{name}-{round_index}"
            log, _ = run_training([*overrides, optimizer_override], data_directory, run_directory)
            logged_rates = re.findall(r"([\d,]+) target pieces/s", log)
            rates_by_optimizer[name].append(float(logged_rates[-1].replace(",", "")))
        rate, baseline_parameter_count = measure_joeynmt_throughput(
            recipe,
            CorpusReader(data_directory),
            tokenizer_path=run_directory / TOKENIZER_FILENAME,
            output_directory=run_directory / "joeynmt",
        )
        baseline_rates.append(rate)

    [parameter_count] = re.findall(r"Training ([\d,]+) parameters", log)
    model = f"{model_size} ({parameter_count} parameters; JoeyNMT {baseline_parameter_count:,})"
    baseline_rate = median(baseline_rates)
    for name, rates in rates_by_optimizer.items():
        yield CheckResult(
            f"{model}, with {name}",
            median(rates) >= MIN_SPEEDUP * baseline_rate,
            f"{median(rates):,.0f} target tokens/s ({min(rates):,.0f}-{max(rates):,.0f}), "
            f"{median(rates) / baseline_rate:.2f} times JoeyNMT's {baseline_rate:,.0f}",
        )


def check_peak_memory(data_directory: Path, work_directory: Path) -> CheckResult:
    """Train the small model and a new tokenizer on the built-in Transformer's corpora."""
    corpora = [
        f'{{source="{corpus.source}", target="{corpus.target}"}}'
        for corpus in read_recipe(find_recipe("transformer")).corpora
    ]
    overrides = [
        f"corpora=[{', '.join(corpora)}]",
        "schedule.steps=20",
        create_validation_override(work_directory),
    ]
    log, peak_megabytes = run_training(overrides, data_directory, work_directory / "memory")
    [pair_count] = re.findall(r"An epoch has ([\d,]+) pairs", log)
    return CheckResult(
        f"peak memory for {pair_count} pairs",
        peak_megabytes < MAX_MEGABYTES,
        f"{peak_megabytes:,.0f} MB",
    )


def run_training(
    overrides: list[str], data_directory: Path, run_directory: Path
) -> tuple[str, float]:
    """Run `dragoman train` on the CPU, and return its log and its peak RSS in megabytes.

    Raises:
        RuntimeError: If the command fails.
    """
    command = [*DRAGOMAN_COMMAND, "train", RECIPE_NAME, "--device=cpu"]
    command += [f"--data={data_directory}", f"--out={run_directory}"]
    command += [f"--set={override}" for override in overrides]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        log = process.stderr.read()
        _, wait_status, usage = os.wait4(process.pid, 0)
    if wait_status:
        raise RuntimeError(log)
    return log, usage.ru_maxrss * 1024 / 1e6


def create_validation_override(directory: Path) -> str:
    """Write a one-line validation set, and return the recipe override that selects it."""
    path = directory / "one-line"
    path.write_text("A dog.\n")
    quoted_path = json.dumps(str(path))
    return f"validation={{source={quoted_path}, target={quoted_path}}}"


if __name__ == "__main__":
    sys.exit(main())
