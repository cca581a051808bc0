"""Tests of exporting bundles, and of the graphs of the built-in models."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from safetensors.torch import load_file, save_file

from dragoman.bundle.loader import load_bundle
from dragoman.bundle.manifest import (
    ENCODE_GRAPH_FILENAME,
    MANIFEST_FILENAME,
    STEP_GRAPH_FILENAME,
    TOKENIZER_FILENAME,
    WEIGHTS_FILENAME,
)
from dragoman.bundle.registry import BUILT_IN_MODELS_DIRECTORY, BundleRegistry
from dragoman.cli.main import main
from dragoman.client import LocalClient
from dragoman.errors import DragomanError, InvalidArgument
from dragoman.export.checkpoint_resolver import resolve_checkpoint
from dragoman.export.exporter import PARITY_TOLERANCE, export_bundle
from dragoman.export.incremental_state import IncrementalState
from dragoman.export.parity import measure_max_difference
from dragoman.runtime.model import LoadedModel
from support.helpers import BASE_MODEL_NAMES, SENTENCES
from support.random_checkpoints import create_tiny_checkpoint


@pytest.fixture
def checkpoint(tmp_path):
    return create_tiny_checkpoint("fixed-vector", tmp_path)


def snapshot_directory(directory):
    """Map each path under `directory` to its bytes, or to None if it is not a file."""
    return {path: path.read_bytes() if path.is_file() else None for path in directory.rglob("*")}


@pytest.mark.parametrize("name", BASE_MODEL_NAMES)
def test_reexported_built_in_model_translates_identically(name, local_client, tmp_path):
    assert main(["export", name, "--name", "reexported", "--zoo", str(tmp_path)]) == 0

    with LocalClient(zoo=tmp_path) as client:
        actual = client.translate(SENTENCES, model="reexported")
    expected = local_client.translate(SENTENCES, model=name)
    assert actual.weights_sha256 == expected.weights_sha256
    assert actual.translations == expected.translations
    assert load_bundle(tmp_path / "reexported").card == BundleRegistry().get_bundle(name).card


@pytest.mark.parametrize("name", BASE_MODEL_NAMES)
def test_built_in_graphs_match_pytorch(name, tmp_path):
    torch_model = resolve_checkpoint(name, BundleRegistry(), tmp_path).load_model()
    loaded_model = LoadedModel.load_uncompiled(BundleRegistry().get_bundle(name))
    assert measure_max_difference(torch_model, loaded_model) < PARITY_TOLERANCE


@pytest.mark.parametrize("name", BASE_MODEL_NAMES)
@pytest.mark.parametrize("graph_filename", [ENCODE_GRAPH_FILENAME, STEP_GRAPH_FILENAME])
def test_graph_is_standard_onnx_with_external_weights(name, graph_filename):
    path = BUILT_IN_MODELS_DIRECTORY / name / graph_filename
    onnx.checker.check_model(path)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    assert session.get_outputs()
    assert path.stat().st_size < 200_000
    initializers = onnx.load(path).graph.initializer
    weights = load_file(path.with_name(WEIGHTS_FILENAME))
    external_tensors = [tensor for tensor in initializers if tensor.name in weights]
    assert external_tensors
    for tensor in external_tensors:
        np.testing.assert_array_equal(onnx.numpy_helper.to_array(tensor), weights[tensor.name])


def test_graphs_contain_no_local_paths(tiny_zoo):
    for graph_path in tiny_zoo.glob("*/*.onnx"):
        for path in tiny_zoo, sys.prefix, Path(__file__).parents[2]:
            assert str(path).encode() not in graph_path.read_bytes()


def test_failed_parity_check_keeps_existing_bundle(checkpoint, bundle_directory, monkeypatch):
    zoo_directory = bundle_directory.parent
    expected = snapshot_directory(zoo_directory)
    run_decoder_lstm = IncrementalState.run_decoder_lstm
    monkeypatch.setattr(
        IncrementalState, "run_decoder_lstm", lambda *arguments: 1.1 * run_decoder_lstm(*arguments)
    )

    with pytest.raises(DragomanError, match="ONNX differs from PyTorch"):
        export_bundle(checkpoint, zoo_directory, bundle_directory.name)

    assert snapshot_directory(zoo_directory) == expected


def test_export_replaces_existing_bundle(checkpoint, bundle_directory):
    export_bundle(checkpoint, bundle_directory.parent, bundle_directory.name)

    assert load_bundle(bundle_directory).manifest.architecture == "fixed-vector"
    assert list(bundle_directory.parent.iterdir()) == [bundle_directory]


def test_export_rejects_destination_with_other_files(checkpoint, bundle_directory):
    (bundle_directory / "notes.txt").write_text("notes")
    with pytest.raises(InvalidArgument, match=r"would delete: notes\.txt"):
        export_bundle(checkpoint, bundle_directory.parent, bundle_directory.name)


@pytest.mark.parametrize("name", ["../up", ".hidden", "", "a/b", "a b"])
def test_export_rejects_invalid_model_name(checkpoint, tmp_path, name):
    with pytest.raises(InvalidArgument, match="does not match") as error_info:
        export_bundle(checkpoint, tmp_path / "zoo", name)
    assert error_info.value.field == "name"


def test_bare_weights_file_is_identified_by_hash_or_shapes(tmp_path):
    built_in_directory = BUILT_IN_MODELS_DIRECTORY / "attention"
    path = Path(shutil.copy(built_in_directory / WEIGHTS_FILENAME, tmp_path))
    checkpoint = resolve_checkpoint(str(path), BundleRegistry(), tmp_path)
    assert checkpoint.card == built_in_directory / "card.toml"

    save_file({name: tensor / 2 for name, tensor in load_file(path).items()}, path)
    checkpoint = resolve_checkpoint(str(path), BundleRegistry(), tmp_path)
    assert (checkpoint.architecture, checkpoint.card) == ("attention", None)


def test_bare_weights_file_is_identified_despite_a_corrupt_bundle(tmp_path):
    zoo_directory = tmp_path / "zoo"
    corrupt_directory = zoo_directory / "a-corrupt-bundle"  # Sorts before "attention".
    corrupt_directory.mkdir(parents=True)
    (corrupt_directory / MANIFEST_FILENAME).write_text("{")
    built_in_directory = BUILT_IN_MODELS_DIRECTORY / "attention"
    path = shutil.copy(built_in_directory / WEIGHTS_FILENAME, tmp_path)

    checkpoint = resolve_checkpoint(str(path), BundleRegistry(zoo_directory), tmp_path)

    assert checkpoint.card == built_in_directory / "card.toml"


def test_export_rejects_invalid_checkpoint(checkpoint, tmp_path):
    def assert_rejected(checkpoint, message):
        with pytest.raises(InvalidArgument, match=message):
            export_bundle(checkpoint, tmp_path / "zoo", "bad")

    assert_rejected(replace(checkpoint, tokenizer=tmp_path / "none"), "no tokenizer at")
    assert_rejected(replace(checkpoint, tokenizer=checkpoint.weights), "not a SentencePiece model")
    larger_tokenizer = BUILT_IN_MODELS_DIRECTORY / "attention" / TOKENIZER_FILENAME
    assert_rejected(replace(checkpoint, tokenizer=larger_tokenizer), "8192 pieces")
    assert_rejected(replace(checkpoint, card=checkpoint.weights), "not TOML")
    with pytest.raises(InvalidArgument, match="none of the architectures"):
        resolve_checkpoint(str(checkpoint.weights), BundleRegistry(), tmp_path)
    with pytest.raises(InvalidArgument, match="not a valid safetensors file"):
        resolve_checkpoint(str(checkpoint.tokenizer), BundleRegistry(), tmp_path)

    tensors = load_file(checkpoint.weights)
    tensors["output.bias"] = torch.full_like(tensors["output.bias"], torch.nan)
    save_file(tensors, checkpoint.weights)
    assert_rejected(checkpoint, r"output\.bias holds NaN")
    assert list((tmp_path / "zoo").iterdir()) == []
