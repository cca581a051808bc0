"""Bundle verification, and bundle discovery in a zoo directory."""

import json
import shutil
from contextlib import contextmanager

import pytest

from dragoman.bundle.loader import compute_file_sha256, load_bundle
from dragoman.bundle.manifest import (
    CARD_FILENAME,
    MANIFEST_FILENAME,
    REQUIRED_HASHED_FILENAMES,
    STEP_GRAPH_FILENAME,
)
from dragoman.bundle.registry import BundleRegistry
from dragoman.client import LocalClient
from dragoman.errors import DamagedBundle, InvalidArgument
from support.helpers import BUILT_IN_MODEL_NAMES

REQUIRED_FILENAMES = (MANIFEST_FILENAME, CARD_FILENAME, *REQUIRED_HASHED_FILENAMES)


@contextmanager
def edit_manifest(directory):
    """Yield the manifest as a dict, and write it back afterwards."""
    path = directory / MANIFEST_FILENAME
    manifest = json.loads(path.read_text())
    yield manifest
    path.write_text(json.dumps(manifest))


@pytest.mark.parametrize("filename", REQUIRED_FILENAMES)
@pytest.mark.parametrize("damage", ["missing", "empty", "truncated"])
def test_loader_error_names_damaged_file(bundle_directory, filename, damage):
    path = bundle_directory / filename
    match damage:
        case "missing":
            path.unlink()
        case "empty":
            path.write_bytes(b"")
        case "truncated":
            path.write_bytes(path.read_bytes()[:-5])

    with pytest.raises(DamagedBundle, match=f"bundle 'mine' cannot be loaded: {filename}: ."):
        BundleRegistry(bundle_directory.parent).get_bundle("mine")


def test_loader_reports_newer_format_version_before_unknown_keys(bundle_directory):
    with edit_manifest(bundle_directory) as manifest:
        manifest.update(format_version=99, unknown_key=1)

    with pytest.raises(DamagedBundle, match="format version 99"):
        load_bundle(bundle_directory)


def test_loader_error_names_invalid_graph(bundle_directory):
    graph_path = bundle_directory / STEP_GRAPH_FILENAME
    graph_path.write_bytes(b"not a graph")
    with edit_manifest(bundle_directory) as manifest:
        manifest["sha256"][STEP_GRAPH_FILENAME] = compute_file_sha256(graph_path)

    with (
        LocalClient(zoo=bundle_directory.parent) as client,
        pytest.raises(DamagedBundle, match=r"'mine'.*step\.onnx"),
    ):
        client.translate("A dog runs.", model="mine")


@pytest.mark.parametrize(
    "corrupt_manifest",
    [
        lambda manifest: manifest["pools"].pop(),
        lambda manifest: manifest["pools"][0].update(width=8),
        lambda manifest: manifest["pools"][0].update(kind="source"),
        lambda manifest: manifest["vocabulary"].update(end=5),
        lambda manifest: manifest.update(length_limit=100_000),
    ],
    ids=["missing cache", "cache width", "cache type", "EOS id", "length limit"],
)
def test_loader_rejects_manifest_inconsistent_with_files(bundle_directory, corrupt_manifest):
    with edit_manifest(bundle_directory) as manifest:
        corrupt_manifest(manifest)

    with (
        LocalClient(zoo=bundle_directory.parent) as client,
        pytest.raises(DamagedBundle, match="'mine'"),
    ):
        client.translate("A dog runs.", model="mine")


def test_registry_adds_zoo_bundles_and_overrides_built_in_ones(bundle_directory):
    zoo_directory = bundle_directory.parent
    shutil.copytree(bundle_directory, zoo_directory / "attention")
    shutil.copytree(bundle_directory, zoo_directory / ".half-written")
    (zoo_directory / "notes").mkdir()
    (zoo_directory / "README.txt").touch()

    registry = BundleRegistry(zoo_directory)

    assert registry.names == sorted([*BUILT_IN_MODEL_NAMES, "mine"])
    assert registry.get_bundle("attention").directory == zoo_directory / "attention"


def test_registry_rejects_zoo_that_is_not_a_directory_of_bundles(bundle_directory):
    with pytest.raises(InvalidArgument, match=r"zoo: .* is a bundle; specify its parent directory"):
        BundleRegistry(bundle_directory)
    with pytest.raises(InvalidArgument, match=r"zoo: .* is not a directory"):
        BundleRegistry(bundle_directory / "missing")
