"""Tests of the flags, output and errors of `dragoman translate`, and of `dragoman models`."""

import io
import json
import re
import signal
import subprocess
import sys
from subprocess import PIPE

import pytest
from tqdm import tqdm

from dragoman.cli import progress
from dragoman.client import Beam, Constraints, Exact, Mbr, Sample, chunking
from dragoman.protocol.formatting import format_as_json
from support.helpers import BUILT_IN_MODEL_NAMES, SENTENCES

TRANSLATE_COMMAND = [sys.executable, "-m", "dragoman.cli", "translate"]


@pytest.fixture
def input_path(tmp_path):
    return tmp_path / "input.txt"


def test_translate_prints_translations_and_provenance(run_cli, local_client):
    output, errors = run_cli("translate", *SENTENCES[:3], "--model=attention", "--beam-size=7")

    expected = local_client.translate(SENTENCES[:3], model="attention", strategy=Beam(size=7))
    assert output.splitlines() == [translation.text for translation in expected.translations]
    assert errors == "attention (en-de, int8 on cpu): beam, size 7, length penalty 1, screened\n"


@pytest.mark.parametrize("is_remote", [False, True], ids=["local", "remote"])
def test_translate_writes_one_line_per_input_line(
    run_cli, input_path, local_client, server, monkeypatch, is_remote
):
    lines = ["", *SENTENCES, "  ", "A dog\N{LINE SEPARATOR}runs.", ""]
    input_path.write_text("".join(line + "\n" for line in lines), encoding="utf-8")
    monkeypatch.setattr(chunking, "MAX_CHUNK_TEXTS", 5)
    server_flags = ["--server", server.address] if is_remote else []

    output, _ = run_cli("translate", "-i", input_path, *server_flags)

    expected = [translation.text for translation in local_client.translate(lines).translations]
    assert output.split("\n") == [*expected, ""]


def test_translate_responds_to_each_piped_line_and_exits_at_eof():
    with subprocess.Popen(TRANSLATE_COMMAND, stdin=PIPE, stdout=PIPE, encoding="utf-8") as process:
        for line, expected_word in ("A dog runs.", "Hund"), ("A woman reads.", "Frau"):
            print(line, file=process.stdin, flush=True)
            assert expected_word in process.stdout.readline()
    assert process.returncode == 0


def test_translate_json_uses_proto_field_names(run_cli):
    output, _ = run_cli("translate", "--json", "--n-best=3", "A dog runs.", "")

    translation, blank_translation = map(json.loads, output.splitlines())
    expected_keys = {"text", "log_probability", "finish_reason", "length_ratio", "flags"}
    assert expected_keys <= translation.keys()
    assert len(translation["segments"][0]["hypotheses"]) == 3
    assert blank_translation["text"] == ""


@pytest.mark.parametrize(
    ("flags", "options", "expected_provenance"),
    [
        (
            "--strategy sample --seed 5 --samples 2 --temperature 0.5 --top-k 9 --top-p 0.9",
            {"strategy": Sample(seed=5, n=2, temperature=0.5, top_k=9, top_p=0.9)},
            "sample, seed 5, temperature 0.5, top k 9, top p 0.9, n 2",
        ),
        (
            "--strategy exact --beam-size 2 --max-expansions 70",
            {"strategy": Exact(beam_size=2, max_expansions=70)},
            "exact, beam size 2, max expansions 70, min length 0",
        ),
        (
            "--strategy mbr --beam-size 6 --n-best 2",
            {"strategy": Mbr(beam=Beam(size=6), n_best=2)},
            "mbr, beam, size 6, length penalty 1, n best 6, n best 2",
        ),
        (
            "--groups 2 --gnmt-length --ban Hund --ban der --prefix Der --alignment",
            {
                "strategy": Beam(groups=2, gnmt_length=True),
                "constraints": Constraints(banned=["Hund", "der"], prefix="Der"),
                "alignment": True,
            },
            "gnmt length, groups 2, diversity penalty 1, prefix 'Der', banned ['Hund', 'der']",
        ),
    ],
    ids=["sample", "exact", "mbr", "constrained-beam"],
)
def test_translate_decoding_flags_match_client_options(
    run_cli, local_client, flags, options, expected_provenance
):
    output, errors = run_cli("translate", "--json", "A dog runs.", *flags.split())

    [expected] = local_client.translate("A dog runs.", **options).translations
    assert output == format_as_json(expected) + "\n"
    assert expected_provenance in errors


def test_translate_printed_seed_reproduces_every_chunk(run_cli, monkeypatch):
    monkeypatch.setattr(chunking, "MAX_CHUNK_TEXTS", 2)
    expected, errors = run_cli("translate", "--strategy=sample", *SENTENCES)
    [seed] = re.findall(r"seed (\d+)", errors)

    actual, _ = run_cli("translate", "--strategy=sample", "--seed", seed, *SENTENCES)

    assert actual == expected


def test_translate_partial_output_equals_complete_output(run_cli):
    expected, _ = run_cli("translate", "", *SENTENCES)
    actual, _ = run_cli("translate", "--partial", "", *SENTENCES)
    assert actual == expected


def test_translate_exits_on_sigint_while_waiting_for_input():
    with subprocess.Popen(
        TRANSLATE_COMMAND, stdin=PIPE, stdout=PIPE, stderr=PIPE, text=True
    ) as process:
        print("Yes.", file=process.stdin, flush=True)
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=100) == 130
        assert process.stderr.read().count("\n") == 1  # Only the provenance line.


def test_translate_summarizes_quality_flags_by_line(run_cli):
    _, errors = run_cli("translate", "--max-length=4", SENTENCES[-1], "Yes.", SENTENCES[-2])
    assert errors.endswith("cut off: lines 1, 3\nlow coverage: lines 1, 3\n")


def test_translate_rejects_only_the_oversized_line(run_cli, input_path, server):
    input_path.write_text("A dog runs.\n\n" + "the " * 600 + "\nYes.\n")
    flags = ["-i", input_path, "--raw", "--server", server.address]

    output, errors = run_cli("translate", *flags, status=1)

    assert [bool(line) for line in output.splitlines()] == [True, False, False, True]
    assert "1 of 4 lines were rejected" in errors
    assert "line 3: the text has 601 " in errors


def test_translate_shows_progress_bar_on_terminal(run_cli, input_path, monkeypatch):
    class FakeTerminal(io.StringIO):
        def isatty(self):
            return True

    terminal = FakeTerminal()

    def create_undelayed_bar(**options):
        return tqdm(**options | {"file": terminal, "mininterval": 0, "delay": 0})

    monkeypatch.setattr(progress, "tqdm", create_undelayed_bar)
    input_path.write_text("Yes.\n" * 7)

    run_cli("translate", "-i", input_path)

    assert "7/7" in terminal.getvalue()


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("translate Yes. --model=gpt", "the models are attention, "),
        ("translate Yes. --beam-size=0", "must be from 1 to 1000"),
        ("translate Yes. --strategy=greedy --beam-size=2", "does not apply to --strategy greedy"),
        ("translate Yes. --n-best=2", "need --json"),
        ("translate Yes. --precision=int4", "precision: "),
        ("translate Yes. --server=localhost:0 --precision=int8", "its own settings"),
        ("translate -i no-such-file", "No such file"),
        ("translate Yes. --top-k=5", "--top-k: does not apply to --strategy beam"),
        ("translate Yes. --strategy=mbr --beam-size=8 --seed=1", "--seed: does not apply to"),
        (
            "translate Yes. --strategy=mbr --beam-size=8 --temperature=0.5",
            "--temperature: does not apply to --strategy mbr with these flags",
        ),
        ("translate Yes. --strategy=sample --require=Ja", "needs a beam"),
        ("export ensemble --zoo=no-such-zoo", "no weights of its own"),
        ("export transformer", "--zoo"),
        ("export gpt --zoo=no-such-zoo", "Hugging Face name"),
    ],
)
def test_invalid_arguments_print_one_error_line(run_cli, arguments, expected_message):
    output, errors = run_cli(*arguments.split(), status=1)
    assert output == ""
    assert errors.count("\n") == 1
    assert expected_message in errors


def test_models_command_lists_model_cards(run_cli, server, tiny_zoo):
    local_output = run_cli("models").out
    assert local_output.count("Non-commercial use only") == len(BUILT_IN_MODEL_NAMES)
    assert run_cli("models", "--server", server.address).out == local_output
    json_lines = run_cli("models", "--json", "--zoo", tiny_zoo).out.splitlines()
    assert "tiny-attention" in [json.loads(line)["name"] for line in json_lines]


def test_translate_imports_no_torch_and_no_runtime_when_remote(server):
    def list_imported_modules(*flags):
        script = (
            "import sys; from dragoman.cli.main import main; "
            f"assert main(['translate', 'Yes.', *{flags}]) == 0; print(*sys.modules)"
        )
        return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())

    assert {"torch", "onnxruntime"} & list_imported_modules() == {"onnxruntime"}
    assert {"numba", "onnxruntime"}.isdisjoint(list_imported_modules("--server", server.address))
