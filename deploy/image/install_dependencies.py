"""Install the server's dependencies at their locked versions, for the target `cpu` or `gpu`.

pyproject.toml selects the ONNX Runtime wheel by platform, but an image selects it by target.
"""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

# The Dockerfile copies these files to this script's directory.
LOCK_PATH = Path(__file__).with_name("requirements.lock")
PYPROJECT_PATH = Path(__file__).with_name("pyproject.toml")
ONNXRUNTIME_PACKAGES = {"cpu": "onnxruntime", "gpu": "onnxruntime-gpu[cuda,cudnn]"}


def list_requirements(target: str) -> list[str]:
    project = tomllib.loads(PYPROJECT_PATH.read_text("utf-8"))["project"]
    declared = project["dependencies"] + project["optional-dependencies"]["tracing"]
    requirements = [line for line in declared if not line.startswith("onnxruntime")]
    # The lock file's pin of the CPU wheel has a marker that excludes x86 Linux.
    [version] = re.findall(r"^onnxruntime-gpu==(\S+)", LOCK_PATH.read_text("utf-8"), re.MULTILINE)
    return [*requirements, f"{ONNXRUNTIME_PACKAGES[target]}=={version}"]


if __name__ == "__main__":
    pip_install = [sys.executable, "-m", "pip", "install", "--no-cache-dir"]
    command = [*pip_install, f"--constraint={LOCK_PATH}", *list_requirements(sys.argv[1])]
    sys.exit(subprocess.call(command))
