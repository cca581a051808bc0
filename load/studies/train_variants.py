"""Trains and exports variants of the small recipes in parallel. Interrupted runs are resumed."""

import filecmp
import os
import subprocess
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from joblib import cpu_count
from tqdm import tqdm

from dragoman.bundle.manifest import WEIGHTS_FILENAME
from load.support.harness import DRAGOMAN_COMMAND

# Neither the papers nor JoeyNMT use placeholder augmentation.
NO_PLACEHOLDERS_OVERRIDE = "augmentation.placeholders=0"


@dataclass(frozen=True)
class RecipeVariant:
    """The recipe `small-{architecture}`, with `overrides` in the syntax of `--set`."""

    name: str
    architecture: str
    overrides: tuple[str, ...] = ()

    def get_model_names(self, seed_count: int) -> list[str]:
        return [f"{self.name}-{seed}" for seed in range(seed_count)]


def train_and_export_variants(
    variant_seed_counts: Iterable[tuple[RecipeVariant, int]],
    overrides: list[str],
    data_directory: Path,
    output_directory: Path,
    job_count: int,
) -> Path:
    """Train each variant once per seed, and return the zoo directory with the exported bundles.

    Args:
        variant_seed_counts: Each variant, with its number of seeds.
        overrides: Recipe overrides for all variants. A variant's own take precedence.
        data_directory: The `--data` of `dragoman train`.
        output_directory: Receives a run directory per model, and the zoo.
        job_count: The number of parallel training processes, which divide the cores.

    Raises:
        RuntimeError: If training or export fails.
    """
    zoo = output_directory / "zoo"
    environment = os.environ | {"OMP_NUM_THREADS": str(max(1, cpu_count() // job_count))}
    runs = {
        name: (variant, seed)
        for variant, seed_count in variant_seed_counts
        for seed, name in enumerate(variant.get_model_names(seed_count))
    }

    def run_dragoman(*arguments: object) -> None:
        command = [*DRAGOMAN_COMMAND, *map(str, arguments)]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"{' '.join(command)} failed:\n{result.stderr}")

    def train_and_export(name: str) -> None:
        variant, seed = runs[name]
        run_directory = output_directory / name
        all_overrides = [NO_PLACEHOLDERS_OVERRIDE, *overrides, f"seed={seed}", *variant.overrides]
        flags = [f"--data={data_directory}", f"--out={run_directory}"]
        flags += [f"--set={override}" for override in all_overrides]
        # This runs for a finished run too, so that one from a different recipe is rejected.
        run_dragoman("train", f"small-{variant.architecture}", *flags)

        trained_path = run_directory / WEIGHTS_FILENAME
        exported_path = zoo / name / WEIGHTS_FILENAME
        if not (exported_path.exists() and filecmp.cmp(trained_path, exported_path, shallow=False)):
            run_dragoman("export", run_directory, "--zoo", zoo)

    with ThreadPoolExecutor(job_count) as executor:
        results = executor.map(train_and_export, runs)
        list(tqdm(results, desc="Training", total=len(runs), unit=" models"))
    return zoo
