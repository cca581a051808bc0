"""Fixtures for all tests, and an environment that is isolated from the user's settings."""

import atexit
import os
import shutil
import tempfile
from contextlib import closing

import pytest
from hypothesis import HealthCheck, settings

# The kernel cache directory is selected when Dragoman is imported. This must run first, which is
# why the fixtures import lazily.
for name in [name for name in os.environ if name.startswith("DRAGOMAN_")]:
    del os.environ[name]
os.environ["DRAGOMAN_CACHE"] = tempfile.mkdtemp(prefix="dragoman-tests-")
os.environ["DRAGOMAN_DEVICE"] = "cpu"
atexit.register(shutil.rmtree, os.environ["DRAGOMAN_CACHE"], ignore_errors=True)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def local_client():
    from dragoman.client import LocalClient

    with LocalClient(workers=2) as client:
        yield client


@pytest.fixture(scope="session")
def server():
    """A `dragoman serve` subprocess with the built-in models."""
    from load.support.harness import run_server

    with run_server("--workers=2") as server:
        yield server


@pytest.fixture(scope="session")
def remote_client(server):
    from dragoman.client import Client

    with Client(server.address) as client:
        yield client


@pytest.fixture(scope="module", params=["local_client", "remote_client"])
def client(request):
    """Runs a test twice: in process, and over gRPC."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def engine():
    """An engine for tests that use the fake model."""
    from support.fake_model import start_engine

    with closing(start_engine()) as engine:
        yield engine


@pytest.fixture(scope="session")
def tiny_zoo(tmp_path_factory):
    """A zoo with a small, untrained bundle per architecture, named tiny-ARCHITECTURE."""
    from dragoman.export.exporter import export_bundle
    from support.random_checkpoints import TINY_HYPERPARAMETERS, create_tiny_checkpoint

    zoo = tmp_path_factory.mktemp("zoo")
    for architecture in TINY_HYPERPARAMETERS:
        checkpoint = create_tiny_checkpoint(architecture, tmp_path_factory.mktemp("checkpoint"))
        export_bundle(checkpoint, zoo, f"tiny-{architecture}")
    return zoo


@pytest.fixture
def bundle_directory(tiny_zoo, tmp_path):
    """A copy of a bundle that the test may modify. It is the only one in its zoo directory."""
    return shutil.copytree(tiny_zoo / "tiny-transformer", tmp_path / "zoo" / "mine")


@pytest.fixture
def run_cli(capsys):
    """A function that runs the CLI in process, asserts its exit `status` and returns its output."""
    from dragoman.cli.main import main

    def run_cli(*arguments, status=0):
        assert main([*map(str, arguments)]) == status
        return capsys.readouterr()

    return run_cli
