"""Tests of the Compare RPC, and of the `compare` and `evaluate` commands."""

import asyncio
import csv
import json
import math

import pytest
import sacrebleu

from dragoman.analysis.breakdowns import BeamSweepConfig
from dragoman.analysis.dataset import AnalysisDataset
from dragoman.analysis.evaluation import ErrorCounts, evaluate_run, score_references
from dragoman.analysis.runner import AnalysisRunner
from dragoman.client import Arm, AsyncLocalClient, Beam, Greedy
from dragoman.errors import DeadlineExceeded, InvalidArgument, UnknownModel
from dragoman.mt_metrics.bleu_chrf import score_system
from load.support.monitoring import get_metric_total
from support import fault_injection
from support.helpers import INJECTION_TEXT, SENTENCES, write_lines

SOURCES = [*SENTENCES, *AnalysisDataset.load_demo().sources]
DEFAULT_ARM_MODELS = ["fixed-vector", "attention", "transformer"]


def get_texts(response):
    return [translation.text for translation in response.translations]


def evaluate_faulty_model(predictor, dataset, monkeypatch, **scoring_options):
    with fault_injection.serve_faulty_model(
        predictor, has_attention=True, monkeypatch=monkeypatch
    ) as client:
        runner = AnalysisRunner(client)
        [arm] = runner.resolve_arms([Arm()], languages=("", ""), is_raw=True)
        run = runner.run_arm(arm, dataset)
        return evaluate_run(
            runner,
            arm,
            run=run,
            scores=score_system(run.outputs, dataset.references, "de"),
            dataset=dataset,
            scored_references=score_references(runner, arm, dataset, **scoring_options),
            sweep_config=BeamSweepConfig(beam_sizes=(16,)),
        )


@pytest.fixture(scope="module")
def references(local_client):
    return get_texts(local_client.translate(SOURCES, raw=True, strategy=Beam(size=6)))


@pytest.fixture
def source_path(tmp_path):
    return write_lines(tmp_path / "en", SOURCES)


@pytest.fixture
def reference_path(references, tmp_path):
    return write_lines(tmp_path / "de", references)


@pytest.fixture
def run_on_test_set(run_cli, source_path, reference_path, server):
    """Run a command on `source_path` and `reference_path`, against the shared server."""

    def run_command(command, *flags, status=0):
        test_set_flags = ["--source", source_path, "--reference", reference_path]
        return run_cli(command, *test_set_flags, "--server", server.address, *flags, status=status)

    return run_command


# The Compare RPC


def test_compare_default_arms_match_separate_translations(client):
    response = client.compare(SENTENCES[:4], alignment=True)

    expected_names = [f"{model} (beam 4)" for model in DEFAULT_ARM_MODELS]
    assert [arm.name for arm in response.arms] == expected_names
    assert not response.HasField("judgement")
    for model, arm in zip(DEFAULT_ARM_MODELS, response.arms, strict=True):
        expected = client.translate(SENTENCES[:4], model=model, alignment=model != "fixed-vector")
        assert arm.response.translations == expected.translations


def test_compare_ranks_model_external_system_and_copy_baseline(client, references):
    arms = [
        Arm(model="fixed-vector", decoding={"greedy": {}}),
        Arm(name="external", outputs=references),
    ]

    response = client.compare(SOURCES, arms, references=references)

    model, external, copy_baseline = response.judgement.standings
    model_outputs = get_texts(response.arms[0].response)
    assert response.judgement.winner == "external"
    assert model.arm == "fixed-vector (greedy)"
    assert model.bleu.value == sacrebleu.corpus_bleu(model_outputs, [references]).score
    assert copy_baseline.chrf.value == sacrebleu.corpus_chrf(SOURCES, [references]).score
    assert external.bleu_gain.value == pytest.approx(100 - model.bleu.value)
    assert "tok:13a" in response.judgement.signature


def test_compare_gives_arms_unique_names(local_client):
    arms = [
        "attention",
        "attention",
        Arm(model="attention", decoding={"beam": {"length_penalty": 2}}),
    ]
    assert [arm.name for arm in local_client.compare([], arms).arms] == [
        "attention (beam, size 4, length penalty 1)",
        "attention (beam, size 4, length penalty 1) #2",
        "attention (beam 4, length penalty 2)",
    ]


@pytest.mark.parametrize(
    ("arms", "options", "error_type", "message"),
    [
        (["attention"] * 17, {}, InvalidArgument, "may have 16"),
        (["attention", "none"], {}, UnknownModel, r"arms\[1\]"),
        (
            [Arm(decoding={"beam": {"size": 0}})],
            {},
            InvalidArgument,
            r"arms\[0\]\.decoding\.beam\.size",
        ),
        ([Arm(outputs=["a", "b"])], {}, InvalidArgument, "must have a name"),
        ([Arm(name="x", outputs=["a"])], {}, InvalidArgument, r"has 1 entries, .* per text \(2\)"),
        ([], {"references": ["a"] * 3}, InvalidArgument, r"has 3 entries, .* per text \(2\)"),
        ([], {"references": ["a", "b" * 20_000]}, InvalidArgument, "16384 characters"),
        ([], {"target_language": "fr"}, UnknownModel, "no model supports"),
    ],
)
def test_compare_rejects_invalid_request(client, arms, options, error_type, message):
    with pytest.raises(error_type, match=message):
        client.compare(["Yes.", "No."], arms, **options)


def test_compare_is_not_counted_as_live_traffic(remote_client, server):
    expected = get_metric_total(server, "output_length_ratio_count", traffic="live")
    remote_client.compare("Yes.")
    assert get_metric_total(server, "output_length_ratio_count", traffic="live") == expected


def test_compare_enforces_deadline(client):
    with pytest.raises(DeadlineExceeded):
        client.compare(["Yes."] * 500, [Arm(decoding={"min_length": 500})] * 3, timeout=0.2)


def test_compare_works_with_async_local_client():
    async def send_compare():
        async with AsyncLocalClient(workers=1) as client:
            return await client.compare("A dog runs.", ["attention"])

    response = asyncio.run(send_compare())
    assert "Hund" in get_texts(response.arms[0].response)[0]


# dragoman compare


def test_compare_command_defaults_to_demo_sentences_and_raw_models(run_cli):
    result = json.loads(run_cli("compare", "--json").out)

    word_counts = [len(sentence["source"].split()) for sentence in result["sentences"]]
    assert [metrics["arm"]["model"] for metrics in result["arms"]] == DEFAULT_ARM_MODELS
    assert all(metrics["arm"]["search"].endswith("raw") for metrics in result["arms"])
    assert len(word_counts) == 20
    assert word_counts == sorted(word_counts)


def test_compare_command_verdict_matches_rpc(run_on_test_set, references, remote_client):
    flags = ["--arm", "attention --beam-size 2", "--arm", "transformer --name candidate"]
    flags.append("--length-penalty=0.5")
    arms = [
        Arm(model="attention", decoding={"beam": {"size": 2, "length_penalty": 0.5}}),
        Arm(model="transformer", name="candidate", decoding={"beam": {"length_penalty": 0.5}}),
    ]

    actual = json.loads(run_on_test_set("compare", *flags, "--json").out)["judgement"]
    expected = remote_client.compare(SOURCES, arms, references=references, raw=True).judgement

    assert actual["verdict"] == expected.verdict
    assert expected.winner == "candidate"
    assert "candidate is best" in run_on_test_set("compare", *flags).out


def test_compare_command_arm_strategy_discards_inherited_strategy_flags(run_cli, server):
    flags = ["--beam-size=8", "--arm=attention", "--arm=attention --strategy greedy", "--json"]
    result = json.loads(run_cli("compare", "Yes.", *flags, "--server", server.address).out)
    actual = [metrics["arm"]["name"] for metrics in result["arms"]]
    assert actual == ["attention (beam 8)", "attention (greedy)"]


def test_compare_command_quality_gate_sets_exit_status(run_on_test_set, run_cli, reference_path):
    arguments = ["compare", "--system", f"released={reference_path}", "--model=attention"]

    assert not run_on_test_set(*arguments, "--max-drop=90", "--min-bleu=10").err
    assert "attention (beam 4) drops" in run_on_test_set(*arguments, "--max-drop=1", status=3).err
    assert "below --min-bleu" in run_on_test_set(*arguments, "--min-bleu=99", status=3).err
    assert "need references" in run_cli("compare", "Yes.", "--min-bleu=1", status=1).err


# dragoman evaluate


def test_evaluate_command_quality_gate_sets_exit_status(run_on_test_set):
    _, errors = run_on_test_set("evaluate", "--beam-sizes=none", "--min-bleu=100.5", status=3)
    assert "below --min-bleu" in errors


def test_evaluate_command_matches_sacrebleu_and_score_rpc(
    run_on_test_set, references, remote_client, tmp_path
):
    output_path = tmp_path / "output"
    flags = ["--model=attention", "--beam-sizes=1,8", "-o", output_path, "--json"]

    result = json.loads(run_on_test_set("evaluate", *flags).out)

    outputs = output_path.read_text().splitlines()
    assert outputs == get_texts(remote_client.translate(SOURCES, model="attention", raw=True))
    expected_bleu = sacrebleu.corpus_bleu(outputs, [references])
    assert result["bleu"] == expected_bleu.score
    assert result["length_over_reference"] == expected_bleu.ratio
    assert result["chrf"] == sacrebleu.corpus_chrf(outputs, [references]).score

    items = remote_client.score(zip(SOURCES, references, strict=True), model="attention").items
    token_scores = [score for item in items for score in item.candidates[0].token_log_probabilities]
    expected_perplexity = math.exp(-sum(token_scores) / len(token_scores))
    assert result["perplexity"]["per_piece"] == pytest.approx(expected_perplexity)

    greedy = remote_client.translate(SOURCES, model="attention", strategy=Greedy(), raw=True)
    expected_greedy_bleu = sacrebleu.corpus_bleu(get_texts(greedy), [references])
    assert result["by_beam"][0]["bleu"]["value"] == expected_greedy_bleu.score

    short_indices = [index for index, source in enumerate(SOURCES) if len(source.split()) <= 10]
    short_outputs = [outputs[index] for index in short_indices]
    short_references = [references[index] for index in short_indices]
    expected_short_bleu = sacrebleu.corpus_bleu(short_outputs, [short_references])
    assert result["by_length"][0]["sentences"] == len(short_indices)
    assert result["by_length"][0]["bleu"]["value"] == expected_short_bleu.score

    assert sum(result["errors"].values()) == len(SOURCES)
    assert result["best"][0]["chrf"] == 100
    assert result["worst"][0]["chrf"] < 100


@pytest.mark.parametrize(
    ("predictor", "expected_counts", "expected_repetitive_rate"),
    [
        (
            fault_injection.predict_correctly,
            ErrorCounts(search_errors=0, model_errors=0, exact_matches=3),
            0,
        ),
        (
            fault_injection.predict_with_search_error,
            ErrorCounts(search_errors=3, model_errors=0, exact_matches=0),
            0,
        ),
        (
            fault_injection.predict_with_repetition,
            ErrorCounts(search_errors=0, model_errors=3, exact_matches=0),
            1,
        ),
    ],
)
def test_evaluate_run_distinguishes_search_errors_from_model_errors(
    predictor, expected_counts, expected_repetitive_rate, monkeypatch
):
    dataset = AnalysisDataset.from_texts(fault_injection.SOURCES, fault_injection.REFERENCES)
    result = evaluate_faulty_model(predictor, dataset, monkeypatch)

    assert result.error_counts == expected_counts
    assert result.failure_rates.repetitive == expected_repetitive_rate
    assert result.wider_beam.higher_chrf_count == expected_counts.search_errors


def test_evaluate_run_counts_what_a_wider_beam_finds_as_search_errors(monkeypatch):
    # The references score far below the outputs, and the sweep has more sentences than are scored.
    references = ["Orte Orte Orte Orte Orte Orte Orte Orte"] * len(fault_injection.SOURCES)
    dataset = AnalysisDataset.from_texts(fault_injection.SOURCES, references)
    result = evaluate_faulty_model(
        fault_injection.predict_with_search_error, dataset, monkeypatch, max_sentences=1
    )

    assert result.wider_beam.higher_score_count == len(dataset)
    assert result.error_counts.search_errors == result.error_counts.sentence_count == len(dataset)


def test_evaluate_command_keeps_constraints_in_sweep_and_blank_lines_in_output(
    run_on_test_set, source_path, reference_path, references, tmp_path
):
    write_lines(source_path, [*SOURCES, ""])
    write_lines(reference_path, [*references, ""])
    output_path = tmp_path / "output"
    flags = ["--strategy=greedy", "--ban=der", "--beam-sizes=1", "-o", output_path, "--json"]

    result = json.loads(run_on_test_set("evaluate", *flags).out)

    assert result["by_beam"][0]["bleu"]["value"] == result["bleu"]
    assert result["wider_beam"] is None
    assert len(output_path.read_text().splitlines()) == len(SOURCES) + 1


def test_evaluate_command_reports_empty_outputs_that_text_layer_hides(run_on_test_set):
    flags = ["--model=fixed-vector", "--strategy=exact", "--max-expansions=100"]
    flags += ["--beam-sizes=none", "--json"]

    raw_result = json.loads(run_on_test_set("evaluate", *flags).out)
    text_layer_result = json.loads(run_on_test_set("evaluate", *flags, "--text-layer").out)

    assert raw_result["rates"]["empty"] > 0.1
    assert raw_result["worst"][0]["output"] == ""
    assert text_layer_result["worst"][0]["output"] != ""


def test_evaluate_command_names_line_of_oversized_source(run_on_test_set, source_path):
    write_lines(source_path, [*SOURCES[:-1], "word " * 600])
    assert f"line {len(SOURCES)}: the text has 601 " in run_on_test_set("evaluate", status=1).err


def test_evaluate_command_names_line_of_oversized_reference(
    run_on_test_set, reference_path, references
):
    write_lines(reference_path, ["Wort " * 600, *references[1:]])
    _, errors = run_on_test_set("evaluate", "--beam-sizes=none", status=1)
    assert "a candidate translation of line 1: the text has " in errors


def test_evaluate_command_rejects_output_path_that_is_an_input(run_on_test_set, reference_path):
    _, errors = run_on_test_set("evaluate", "-o", reference_path, status=1)
    assert "must be a file that is not an input" in errors


@pytest.mark.parametrize("command", ["compare", "evaluate", "diagnose"])
def test_reports_escape_user_text(run_cli, command, server, tmp_path):
    source_path = write_lines(tmp_path / "en", [INJECTION_TEXT])
    html_path = tmp_path / "report.html"
    csv_path = tmp_path / "report.csv"
    flags = ["--source", source_path, "--reference", source_path, "--server", server.address]

    terminal_output, _ = run_cli(command, *flags, "--report", html_path, "--csv", csv_path)

    html = html_path.read_text()
    assert "[bold]" in terminal_output
    assert {"\x1b", "\u202e"}.isdisjoint(terminal_output + html)
    assert "<img src=x" not in html
    assert "&lt;img src=x" in html
    _, row = csv.reader(csv_path.read_text("utf-8-sig").splitlines())
    assert row[1] == f"'{INJECTION_TEXT}"
    assert not any(cell.startswith("=") for cell in row)
