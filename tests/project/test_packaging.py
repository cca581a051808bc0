"""The package metadata and the lock file."""

import platform
import sys
import tomllib
from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from support.processes import REPOSITORY_ROOT


def read_locked_names():
    lines = (REPOSITORY_ROOT / "requirements.lock").read_text().splitlines()
    return {Requirement(line).name for line in lines}


def test_requires_python_admits_only_the_tested_version():
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    tested_version = (REPOSITORY_ROOT / ".python-version").read_text().strip()
    versions = [f"3.{minor}" for minor in range(10, 20)]

    assert list(SpecifierSet(project["requires-python"]).filter(versions)) == [tested_version]


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"),
    reason="needs the CUDA build of ONNX Runtime",
)
def test_lock_pins_every_library_of_the_cuda_extra():
    cuda_names = {
        requirement.name
        for requirement in map(Requirement, requires("onnxruntime-gpu"))
        if requirement.marker and requirement.marker.evaluate({"extra": "cuda"})
    }

    assert "nvidia-curand" in cuda_names
    assert cuda_names <= read_locked_names()
