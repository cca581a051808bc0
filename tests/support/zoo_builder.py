"""Builds test zoos whose models declare chosen language pairs and tasks."""

import json
import shutil

from dragoman.bundle.manifest import MANIFEST_FILENAME
from dragoman.bundle.registry import BUILT_IN_MODELS_DIRECTORY


def add_model(zoo_directory, name, pairs, tasks=()):
    """Add a copy of a built-in bundle that declares `pairs`, such as "en-fr", and `tasks`."""
    directory = zoo_directory / name
    shutil.rmtree(directory, ignore_errors=True)
    shutil.copytree(BUILT_IN_MODELS_DIRECTORY / "transformer", directory)
    manifest = json.loads((directory / MANIFEST_FILENAME).read_text())
    languages = [pair.split("-") for pair in pairs]
    manifest["languages"] = [{"source": source, "target": target} for source, target in languages]
    manifest["tasks"] = {task: f"{task}: " for task in tasks}
    (directory / MANIFEST_FILENAME).write_text(json.dumps(manifest))


def add_ensemble(zoo_directory, name, members):
    """Add an ensemble of the models named in `members`, with equal weights."""
    (zoo_directory / name).mkdir()
    weight_lines = "".join(f'"{member}" = 1\n' for member in members)
    (zoo_directory / name / "ensemble.toml").write_text(f"[members]\n{weight_lines}")
