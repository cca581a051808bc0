"""The benchmarks and studies run, and the baseline gets an equivalent model. Nothing is timed."""

import sys
from contextlib import closing
from functools import partial

import pytest

from dragoman.bundle.manifest import TOKENIZER_FILENAME
from dragoman.bundle.registry import BundleRegistry
from load.benchmarks.backends import BackendProcess, build_ctranslate2_backend
from load.benchmarks.baselines.ctranslate2_converter import convert_to_ctranslate2
from load.benchmarks.cases import BEAM_4_WORKLOAD
from load.support.harness import compute_corpus_bleu
from support.helpers import SENTENCES, write_lines
from support.processes import REPOSITORY_ROOT, run_command_checked

pytestmark = pytest.mark.system


def test_ctranslate2_conversion_translates_like_the_bundle(local_client, tmp_path):
    bundle = BundleRegistry().get_bundle("transformer")
    convert_to_ctranslate2(bundle, original_model_name="", output_directory=tmp_path)
    build_backend = partial(
        build_ctranslate2_backend,
        model_directory=str(tmp_path),
        tokenizer_path=str(bundle.directory / TOKENIZER_FILENAME),
        prefix="",
        worker_count=1,
        thread_count=1,
        batch_size=16,
    )
    pairs = [(source, "") for source in SENTENCES]

    with closing(BackendProcess(build_backend)) as backend:
        actual = backend.time_requests([pairs], BEAM_4_WORKLOAD).outputs

    expected = [translation.text for translation in local_client.translate(SENTENCES).translations]
    assert compute_corpus_bleu(actual, expected) > 80


def test_beside_bulk_benchmark_reports_both_figures(tmp_path):
    source_path = write_lines(tmp_path / "en", SENTENCES * 10)
    command = [sys.executable, "-m", "load.benchmarks.beside_bulk", f"--source={source_path}"]

    report = run_command_checked(*command, "--rounds=1", "--pause=0", cwd=REPOSITORY_ROOT)

    assert "times the idle latency" in report
    assert "Bulk throughput lost" in report


def test_strategies_study_reports_no_search_errors_for_exact_search(tmp_path):
    source_path = write_lines(tmp_path / "en", ["Yes.", "A dog runs."])
    reference_path = write_lines(tmp_path / "de", ["Ja.", "Ein Hund rennt."])
    command = [sys.executable, "-m", "load.studies.strategies", "--models=transformer"]
    command += [f"--source={source_path}", f"--reference={reference_path}"]

    table = run_command_checked(*command, cwd=REPOSITORY_ROOT)

    assert "proved 2 of 2" in table
    assert "| exact | 100.0 | 1.00 | 0.0% | 0.0% |" in table
