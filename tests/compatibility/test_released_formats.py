"""Files that commit e89170e wrote still load, score as they did, export and resume.

release-e89170e/README.md describes the files. Never regenerate them with newer code.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

from dragoman.client import Greedy, LocalClient

RELEASE_DIRECTORY = Path(__file__).with_name("release-e89170e")
EXPECTED = json.loads((RELEASE_DIRECTORY / "expected.json").read_text("utf-8"))
# Of a sentence's log-probability. The order of float32 sums differs between CPUs.
TOLERANCE = 0.002


def create_client(zoo_directory, precision="float32"):
    return LocalClient(zoo=zoo_directory, precision=precision, workers=1)


def translate_greedily(client, model, case):
    """Return the raw greedy hypothesis of `model` for one `case` of expected.json."""
    response = client.translate(
        case["source"],
        model=model,
        strategy=Greedy(),
        max_length=case["max_length"],
        raw=True,
        token_scores=True,
    )
    return response.translations[0].segments[0].hypotheses[0]


def assert_matches_recording(client, model):
    """Check the translations and scores of `model` against expected.json."""
    for case in EXPECTED[model]:
        hypothesis = translate_greedily(client, model, case)
        assert list(hypothesis.token_ids) == case["token_ids"]
        assert hypothesis.text == case["translation"]
        assert hypothesis.log_probability == pytest.approx(
            case["translation_log_probability"], abs=TOLERANCE
        )
        [item] = client.score([(case["source"], case["candidate"])], model=model).items
        assert item.candidates[0].log_probability == pytest.approx(
            case["candidate_log_probability"], abs=TOLERANCE
        )


@pytest.fixture(scope="module")
def release_client():
    with create_client(RELEASE_DIRECTORY / "zoo") as client:
        yield client


@pytest.fixture
def training_directory(tmp_path):
    """A writable copy of the recipe, its corpus and its two run directories."""
    return shutil.copytree(RELEASE_DIRECTORY / "training", tmp_path / "training")


@pytest.mark.parametrize("model", EXPECTED)
def test_released_model_translates_and_scores_as_recorded(release_client, model):
    assert_matches_recording(release_client, model)


def test_released_shortlist_is_used_in_int8():
    case = EXPECTED["tiny-transformer"][0]
    with create_client(RELEASE_DIRECTORY / "zoo", precision="int8") as client:
        response = client.translate(
            case["source"], model="tiny-transformer", strategy=Greedy(), max_length=1, raw=True
        )
    assert response.approximate_scores
    [hypothesis] = response.translations[0].segments[0].hypotheses
    assert list(hypothesis.token_ids) == case["token_ids"][:1]


def test_released_finished_run_exports_to_an_equivalent_bundle(
    run_cli, training_directory, tmp_path
):
    run_cli("export", training_directory / "finished", "--zoo", tmp_path / "zoo", "--name=trained")

    with create_client(tmp_path / "zoo") as client:
        assert_matches_recording(client, "trained")


def test_released_interrupted_run_resumes_to_the_last_step(run_cli, training_directory):
    resumed_directory = training_directory / "interrupted"
    finished_directory = training_directory / "finished"
    initial_checkpoint = torch.load(resumed_directory / "checkpoint.pt", weights_only=True)

    run_cli("train", training_directory / "recipe.toml", "--out", resumed_directory, "--device=cpu")

    actual_checkpoint = torch.load(resumed_directory / "checkpoint.pt", weights_only=True)
    expected_checkpoint = torch.load(finished_directory / "checkpoint.pt", weights_only=True)
    assert (initial_checkpoint["step"], actual_checkpoint["step"]) == (140, 150)
    assert "Resuming after step 140" in (resumed_directory / "train.log").read_text("utf-8")
    assert actual_checkpoint["losses"] == pytest.approx(expected_checkpoint["losses"], rel=0.01)
    description = json.loads((resumed_directory / "model.json").read_text("utf-8"))
    expected_description = json.loads((finished_directory / "model.json").read_text("utf-8"))
    assert description.items() >= expected_description.items()
