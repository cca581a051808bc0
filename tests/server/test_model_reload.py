"""Hot reload of bundles, ensembles and experiments."""

import shutil
import weakref
from contextlib import closing

import pytest

from dragoman.bundle.manifest import ENSEMBLE_FILENAME, WEIGHTS_FILENAME
from dragoman.client import translate_request
from dragoman.config.settings import ServerSettings
from dragoman.errors import DragomanError, UnknownModel
from dragoman.pipeline.dispatch import handle_request_blocking
from dragoman.pipeline.execution import BlockingRunner
from dragoman.pipeline.pipeline import Pipeline
from dragoman.pipeline.translate.handler import preprocess_request
from dragoman.server.model_reload import ModelReloader
from load.support.monitoring import wait_until
from support.helpers import EXPERIMENT_TOML, SENTENCES


@pytest.fixture
def zoo_directory(tmp_path):
    return tmp_path / "zoo"


@pytest.fixture
def config_path(tmp_path):
    path = tmp_path / "server.toml"
    path.write_text("")
    return path


@pytest.fixture
def write_bundle(tiny_zoo, zoo_directory):
    """A function that writes or replaces a bundle in `zoo_directory`, and returns its directory."""

    def write_bundle(name, architecture):
        shutil.rmtree(zoo_directory / name, ignore_errors=True)
        return shutil.copytree(tiny_zoo / f"tiny-{architecture}", zoo_directory / name)

    return write_bundle


@pytest.fixture
def read_settings(config_path, zoo_directory):
    return lambda: ServerSettings.load(config_path, zoo=zoo_directory, workers=1)


@pytest.fixture
def pipeline(write_bundle, read_settings):
    """A server's pipeline, whose zoo directory has a bundle named "custom"."""
    write_bundle("custom", architecture="transformer")
    with closing(Pipeline(read_settings(), is_server=True)) as pipeline:
        yield pipeline


@pytest.fixture
def reload_models(pipeline, read_settings):
    reloader = ModelReloader(pipeline, read_settings(), read_settings)
    reloader.reload()
    return reloader.reload


def get_weights_hash(pipeline, model):
    """Return the hash of the weights that now serve a request for `model`."""
    request = translate_request("Yes.", model=model, max_length=3)
    return handle_request_blocking(pipeline, request).weights_sha256


def test_running_request_finishes_on_old_model_which_is_then_freed(
    pipeline, write_bundle, reload_models
):
    old_hash = get_weights_hash(pipeline, "custom")
    built_in_bundle = pipeline.models.registry.get_bundle("transformer")
    request = translate_request(SENTENCES, model="custom", max_length=9)
    prepared = preprocess_request(pipeline, request)
    old_model_reference = weakref.ref(prepared.job.model)

    write_bundle("custom", architecture="attention")
    write_bundle("added", architecture="fixed-vector")
    reload_models()

    runner = BlockingRunner(timeout=60)
    response = runner.run(prepared.run(pipeline.engine, runner))
    assert response.weights_sha256 == old_hash
    assert get_weights_hash(pipeline, "custom") != old_hash
    assert get_weights_hash(pipeline, "added")
    assert pipeline.models.registry.get_bundle("transformer") is built_in_bundle
    del prepared
    wait_until(lambda: old_model_reference() is None)


def test_damaged_bundle_keeps_old_version_and_does_not_block_other_bundles(
    pipeline, write_bundle, reload_models, zoo_directory
):
    old_hash = get_weights_hash(pipeline, "custom")
    damaged_names = ["custom", "broken"]
    for name in damaged_names:
        (write_bundle(name, architecture="attention") / WEIGHTS_FILENAME).write_bytes(b"")
    write_bundle("valid", architecture="attention")

    for _ in range(2):  # Every reload fails until the bundles are repaired or removed.
        with pytest.raises(DragomanError, match=r"'broken' cannot be loaded.*'custom' cannot be"):
            reload_models()

    assert get_weights_hash(pipeline, "custom") == old_hash
    assert get_weights_hash(pipeline, "valid") != old_hash

    for name in damaged_names:
        shutil.rmtree(zoo_directory / name)
    reload_models()
    for name in damaged_names:
        with pytest.raises(UnknownModel):
            get_weights_hash(pipeline, name)


def test_ensemble_reloads_when_a_member_changes(
    pipeline, write_bundle, reload_models, zoo_directory
):
    write_bundle("other", architecture="attention")
    ensemble_directory = zoo_directory / "both"
    ensemble_directory.mkdir()
    ensemble_toml = "format_version = 1\n[members]\ncustom = 1\nother = 1\n"
    (ensemble_directory / ENSEMBLE_FILENAME).write_text(ensemble_toml)
    reload_models()
    old_hash = get_weights_hash(pipeline, "both")

    write_bundle("custom", architecture="fixed-vector")
    reload_models()

    assert get_weights_hash(pipeline, "both") != old_hash


def test_experiments_reload_and_keep_the_models_that_they_use(
    pipeline, write_bundle, reload_models, config_path, zoo_directory
):
    def get_assignment():
        return handle_request_blocking(pipeline, translate_request("Yes.")).assignment

    def list_model_names_in_workers():
        workers = pipeline.engine.workers
        return [model.bundle.name for worker in workers for model in list(worker.batches)]

    config_path.write_text(EXPERIMENT_TOML.replace("fixed-vector", "custom"))
    reload_models()
    first_assignment = get_assignment()
    assert first_assignment.arm == "old"

    write_bundle("custom", architecture="attention")
    reload_models()
    second_version = get_assignment().version
    assert second_version != first_assignment.version

    # The new settings are invalid, and the old settings need the bundle that is removed.
    config_path.write_text("experiments = 3")
    shutil.rmtree(zoo_directory / "custom")
    write_bundle("unused", architecture="transformer")
    with pytest.raises(DragomanError, match="custom"):
        reload_models()
    assert get_assignment().version == second_version
    wait_until(lambda: "unused" not in list_model_names_in_workers())

    config_path.write_text("max_streams = 1")
    with pytest.raises(DragomanError, match="max_streams needs a restart"):
        reload_models()

    config_path.write_text("")
    reload_models()
    assert not get_assignment().arm
