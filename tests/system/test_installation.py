"""Installation into an empty virtual environment, and a first call with grpcurl."""

import json
import os
import shutil
import sys
import venv

import pytest

from load.support.monitoring import get_metric_total
from support.helpers import BUILT_IN_MODEL_NAMES
from support.processes import REPOSITORY_ROOT, run_command, run_command_checked

pytestmark = pytest.mark.system

TRANSLATE_METHOD = "dragoman.v1.TranslationService/Translate"
MAX_WHEEL_BYTES = 95_000_000


@pytest.fixture(scope="module")
def environment_directory(tmp_path_factory):
    """A virtual environment. The second installation reuses the first one's dependencies."""
    directory = tmp_path_factory.mktemp("environment")
    venv.create(directory, with_pip=True)
    return directory


@pytest.mark.parametrize("package_source", ["wheel", "git"])
def test_installed_package_translates_without_torch_or_a_checkout(
    package_source, environment_directory, tmp_path
):
    if package_source == "wheel":
        pip_arguments = ["wheel", "--no-deps", "-w", tmp_path, REPOSITORY_ROOT]
        run_command_checked(sys.executable, "-m", "pip", *pip_arguments)
        [package] = tmp_path.glob("*.whl")
        assert package.stat().st_size < MAX_WHEEL_BYTES
    else:
        package = f"git+{REPOSITORY_ROOT.as_uri()}"
    pip = environment_directory / "bin/pip"
    dragoman = environment_directory / "bin/dragoman"
    lock_path = REPOSITORY_ROOT / "requirements.lock"
    run_command_checked(pip, "uninstall", "--yes", "dragoman")
    run_command_checked(pip, "install", "--no-compile", "--constraint", lock_path, package)
    isolation = {"cwd": tmp_path, "env": {"HOME": str(environment_directory), "PATH": os.defpath}}

    assert "Hund" in run_command_checked(dragoman, "translate", "A dog runs.", **isolation)
    assert "torch" not in run_command_checked(pip, "list")
    assert "non-commercial" in run_command_checked(pip, "show", "dragoman")
    export_result = run_command(dragoman, "export", "transformer", "--zoo=zoo", **isolation)
    assert export_result.returncode == 1
    assert "the `export` extra" in export_result.stderr


@pytest.mark.parametrize("model", BUILT_IN_MODEL_NAMES)
def test_grpcurl_translates_through_server_reflection(server, model):
    request = {"texts": ["A dog runs."], "model": model, "decoding": {"beam": {"size": 12}}}
    initial_count = get_metric_total(server, "requests_total", model=model, status="OK")

    response = run_command_checked(
        "grpcurl", "-plaintext", "-d", json.dumps(request), server.address, TRANSLATE_METHOD
    )

    assert "Hund" in json.loads(response)["translations"][0]["text"]
    assert get_metric_total(server, "requests_total", model=model, status="OK") == initial_count + 1


def test_make_serve_names_the_missing_python(tmp_path):
    for name in "Makefile", ".python-version", "pyproject.toml", "requirements.lock":
        shutil.copy(REPOSITORY_ROOT / name, tmp_path)

    result = run_command("make", "serve", "PYTHON=python-missing", cwd=tmp_path)

    assert result.returncode != 0
    assert "uv python install 3." in result.stderr
