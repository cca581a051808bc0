"""End-to-end tests: each architecture learns to reverse letters, and is exported and served."""

import pytest

from dragoman.cli.main import main
from dragoman.client import Client
from dragoman.zoo import TRAINABLE_ARCHITECTURES
from load.support.harness import run_server

pytestmark = pytest.mark.system

HYPERPARAMETERS = {
    "rctm": "width=64, cells=96, widest_kernel=3",
    "gru": "width=24, cells=64, maxout_units=48",
    "fixed-vector": "width=24, cells=64, layers=1",
    "rnnsearch": "width=24, cells=24, alignment_width=16, maxout_units=32",
    "attention": "width=24, cells=32, residual_layers=0, alignment_width=16",
    "pointer-generator": "width=24, cells=24",
    "transformer": "width=32, heads=2, inner_width=32, encoder_layers=1, decoder_layers=1",
}
SOURCES = ["d o g", "c a t", "e m u", "o x", "i"]


def build_task_flags(max_length, step_count):
    return [
        f"--set=corpora=[{{reversal={{pairs=20000, longest={max_length}}}}}]",
        "--set=validation.reversal={pairs=10, longest=3}",
        "--set=batches.pieces=320",
        f"--set=schedule.steps={step_count}",
    ]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """A client of a server that has a trained model of each architecture."""
    directory = tmp_path_factory.mktemp("reversal")
    zoo_flag = f"--zoo={directory / 'zoo'}"
    for architecture, hyperparameters in HYPERPARAMETERS.items():
        run_directory = str(directory / f"reversal-{architecture}")
        flags = [
            f"--out={run_directory}",
            "--device=cpu",
            f'--set=model={{architecture="{architecture}", hyperparameters={{{hyperparameters}}}}}',
            *build_task_flags(max_length=3, step_count=400),
        ]
        assert main(["train", "reversal", *flags]) == 0
        assert main(["export", run_directory, zoo_flag]) == 0
    with run_server(zoo_flag) as server, Client(server.address) as client:
        yield client


@pytest.mark.parametrize("architecture", TRAINABLE_ARCHITECTURES)
def test_trained_model_reverses_letters_over_grpc(client, architecture):
    response = client.translate(SOURCES, model=f"reversal-{architecture}", raw=True)
    actual = [translation.text for translation in response.translations]
    assert actual == [source[::-1] for source in SOURCES]


def test_reversal_command_shows_fixed_vector_bottleneck(run_cli, tmp_path):
    flags = build_task_flags(max_length=5, step_count=600)
    output = run_cli("reversal", "--sizes", 12, "--out", tmp_path, *flags).out
    header, *rows, _ = output.splitlines()
    assert header.split()[-5:] == ["1", "2", "3", "4", "5"]
    accuracies = {
        name: [int(cell.removesuffix("%")) for cell in cells]
        for name, *cells in map(str.split, rows)
    }
    fixed_vector = accuracies["fixed-vector-12"]
    assert fixed_vector[-1] + 15 < min(fixed_vector[0], *accuracies["attention-12"])
    assert (tmp_path / "accuracy.png").read_bytes().startswith(b"\x89PNG")
