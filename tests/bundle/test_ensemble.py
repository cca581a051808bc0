"""Ensembles: loading ensemble.toml, and averaging the members' probabilities."""

import shutil
from unittest.mock import Mock

import numpy as np
import pytest

from dragoman.bundle.manifest import ENSEMBLE_FILENAME
from dragoman.bundle.registry import BundleRegistry
from dragoman.client import LocalClient
from dragoman.config.settings import Settings
from dragoman.errors import DamagedBundle
from dragoman.pipeline.models.model_manager import ModelManager
from support.helpers import SENTENCES, get_first_segment_hypotheses

SOURCE = SENTENCES[6]
TARGET = "Eine Frau mit rotem Mantel liest gerade ein Buch."


def write_ensemble(zoo_directory, config_text):
    """Add an ensemble called "blend" to `zoo_directory`."""
    (zoo_directory / "blend").mkdir(parents=True)
    (zoo_directory / "blend" / ENSEMBLE_FILENAME).write_text(config_text)


def compute_token_probabilities(client, model):
    [item] = client.score([(SOURCE, TARGET)], model=model).items
    return np.exp(item.candidates[0].token_log_probabilities)


def test_ensemble_averages_probabilities_by_weight_across_architectures(tmp_path):
    write_ensemble(tmp_path, "[members]\nfixed-vector = 1\nattention = 2\ntransformer = 5")

    with LocalClient(zoo=tmp_path) as client:
        member_probabilities = [
            compute_token_probabilities(client, name)
            for name in ("fixed-vector", "attention", "transformer")
        ]
        actual = compute_token_probabilities(client, "blend")
        response = client.translate(SOURCE, model="blend", alignment=True)
        [model_info] = [model for model in client.list_models().models if model.name == "blend"]

    expected = np.average(member_probabilities, axis=0, weights=[1, 2, 5])
    np.testing.assert_allclose(actual, expected, rtol=1e-4)
    [hypothesis] = get_first_segment_hypotheses(response)
    assert max(link.weight for link in hypothesis.alignment) <= 1
    assert model_info.members == {"fixed-vector": 1 / 8, "attention": 2 / 8, "transformer": 5 / 8}
    assert model_info.card.terms.startswith("Non-commercial")


def test_ensemble_shares_executors_with_its_members(bundle_directory, monkeypatch):
    zoo_directory = bundle_directory.parent
    shutil.copytree(bundle_directory, zoo_directory / "copy")
    write_ensemble(zoo_directory, "members = {mine = 1, copy = 1}")
    manager = ModelManager(Settings.load(zoo=zoo_directory))
    ensemble, *members = [
        manager.get_model(manager.registry.get_bundle(name)) for name in ("blend", "mine", "copy")
    ]
    for member in members:
        monkeypatch.setattr(member.decoder, "create_context", Mock())

    ensemble.decoder.create_context()

    for member in members:
        member.decoder.create_context.assert_called_once()


def test_ensemble_digest_depends_on_members_and_normalized_weights(tmp_path):
    def compute_digest(members_toml, zoo_name):
        write_ensemble(tmp_path / zoo_name, f"members = {members_toml}")
        return BundleRegistry(tmp_path / zoo_name).get_bundle("blend").weights_sha256

    built_in_digest = BundleRegistry().get_bundle("ensemble").weights_sha256
    assert compute_digest("{transformer = 3, attention = 3}", "equal") == built_in_digest
    assert compute_digest("{transformer = 3, attention = 1}", "unequal") != built_in_digest


def test_built_in_ensemble_ignores_zoo_overrides_of_its_members(bundle_directory):
    shutil.copytree(bundle_directory, bundle_directory.parent / "attention")

    actual = BundleRegistry(bundle_directory.parent).get_bundle("ensemble")

    expected = BundleRegistry().get_bundle("ensemble")
    assert actual.weights_sha256 == expected.weights_sha256


@pytest.mark.parametrize(
    ("config_text", "expected_cause"),
    [
        ("members = {mine = 1, attention = 1}", "attention and mine have different tokenizers"),
        ("members = {gpt = 1, attention = 1}", "unknown model 'gpt'"),
        ("members = {blend = 1, attention = 1}", "blend is itself an ensemble"),
        ("members = {attention = 1}", "members: .*at least 2"),
        ("members = {attention = 1, transformer = 0}", "members.transformer: .*greater than 0"),
        ("members = {attention = 1, transformer = nan}", "members.transformer: "),
        ("format_version = 2", "format version 2"),
        ("attention, transformer", "Expected"),
    ],
)
def test_load_ensemble_rejects_invalid_config(bundle_directory, config_text, expected_cause):
    write_ensemble(bundle_directory.parent, config_text)
    expected_message = f"'blend' cannot be loaded: {ENSEMBLE_FILENAME}: .*{expected_cause}"

    with pytest.raises(DamagedBundle, match=expected_message):
        BundleRegistry(bundle_directory.parent).get_bundle("blend")
