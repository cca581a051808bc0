"""The study that produces docs/findings.md, run on models whose differences are known."""

import shutil
import sys

import pytest

from dragoman.bundle.registry import BUILT_IN_MODELS_DIRECTORY, BundleRegistry
from dragoman.client import Beam, LocalClient
from load.studies import paper_replication
from load.studies.train_variants import train_and_export_variants
from load.support.harness import compute_corpus_bleu
from support.helpers import SENTENCES

pytestmark = pytest.mark.system

# The built-in transformer replaces these models, and the weaker fixed-vector model all others.
STRONG_MODEL_NAMES = {"forwards-0", "fixed-vector-1", "free-running-0", "rnnsearch-0"}
ROUNDING_TOLERANCE = 0.11


@pytest.fixture(scope="module")
def float32_client():
    with LocalClient(precision="float32") as client:
        yield client


@pytest.fixture
def data_directory(float32_client, tmp_path):
    """A corpus in Multi30k's layout, whose references are the transformer's translations."""
    translations = float32_client.translate(SENTENCES).translations
    references = [translation.text for translation in translations]
    for split in "dev", "test":
        (tmp_path / split).mkdir()
        for language, lines in ("en", SENTENCES), ("de", references):
            (tmp_path / split / f"multi30k.{language}").write_text("\n".join(lines), "utf-8")
    return tmp_path


def copy_built_in_models(variant_seed_counts, output_directory, **_):
    """A fake `train_and_export_variants`."""
    names = {
        name
        for variant, seed_count in variant_seed_counts
        for name in variant.get_model_names(seed_count)
    }
    for name in names:
        built_in_name = "transformer" if name in STRONG_MODEL_NAMES else "fixed-vector"
        shutil.copytree(BUILT_IN_MODELS_DIRECTORY / built_in_name, output_directory / name)
    return output_directory


def test_paper_replication_tables_report_each_models_score(
    float32_client, data_directory, monkeypatch, capsys
):
    monkeypatch.setattr(paper_replication, "train_and_export_variants", copy_built_in_models)
    monkeypatch.setattr(paper_replication, "ENSEMBLE_MEMBER_COUNT", 2)
    ensemble_study = paper_replication.STUDIES["ensemble"]._replace(seed_count=2)
    monkeypatch.setitem(paper_replication.STUDIES, "ensemble", ensemble_study)
    parts = ["reversal", "ensemble", "regimes", "length"]
    options = [f"--data={data_directory}", f"--out={data_directory / 'zoo'}", "--seeds=1"]
    monkeypatch.setattr(sys, "argv", ["paper_replication", *parts, *options])

    paper_replication.main()

    table_rows = (line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines())
    cells_by_row = {name: cells for name, *cells in table_rows}
    references = (data_directory / "test/multi30k.de").read_text("utf-8").splitlines()

    def assert_row_equals(name, expected):
        actual = [float(cell) for cell in cells_by_row[name] if cell]
        assert actual == pytest.approx(expected, abs=ROUNDING_TOLERANCE)

    def compute_bleu(*model_names, beam_size=4):
        outputs = []
        for name in model_names:
            response = float32_client.translate(
                SENTENCES, model=name, strategy=Beam(size=beam_size), raw=True
            )
            outputs += [translation.text for translation in response.translations]
        return compute_corpus_bleu(outputs, references * len(model_names))

    weak_bleu = compute_bleu("fixed-vector")
    strong_bleu = compute_bleu("transformer")
    bleu_delta = strong_bleu - weak_bleu
    assert_row_equals("In order", [strong_bleu, strong_bleu])
    assert_row_equals("Reversed", [weak_bleu, weak_bleu, -bleu_delta])
    assert_row_equals("All", [len(SENTENCES), weak_bleu, strong_bleu, bleu_delta])

    member_names = ("fixed-vector", "transformer")
    for beam_size in 1, 2, 12:
        pooled_bleu, ensemble_bleu, delta = map(float, cells_by_row[str(beam_size)][:3])
        expected_pooled_bleu = compute_bleu(*member_names, beam_size=beam_size)
        assert pooled_bleu == pytest.approx(expected_pooled_bleu, abs=ROUNDING_TOLERANCE)
        assert delta == pytest.approx(ensemble_bleu - pooled_bleu, abs=ROUNDING_TOLERANCE)
        for name in member_names:
            assert ensemble_bleu != round(compute_bleu(name, beam_size=beam_size), 1)

    weak_recovery = float(cells_by_row["teacher-forcing"][3])
    strong_recovery = float(cells_by_row["free-running"][3])
    recovery_delta = strong_recovery - weak_recovery
    assert 0 < weak_recovery < strong_recovery <= 100
    assert_row_equals("scheduled-sampling", [weak_bleu, weak_bleu, 0, weak_recovery, 0])
    assert_row_equals(
        "free-running", [strong_bleu, strong_bleu, bleu_delta, strong_recovery, recovery_delta]
    )


def test_train_and_export_variants_applies_shared_and_variant_overrides(data_directory):
    overrides = [
        'corpora=[{source="dev/multi30k.en", target="dev/multi30k.de"}]',
        "model.hyperparameters={width=16, cells=16}",
        "schedule.steps=2",
    ]

    zoo = train_and_export_variants(
        [(paper_replication.FORWARD_SOURCE_VARIANT, 1)],
        overrides,
        data_directory,
        output_directory=data_directory / "runs",
        job_count=1,
    )

    hyperparameters = BundleRegistry(zoo).get_bundle("forwards-0").manifest.hyperparameters
    assert hyperparameters["cells"] == 16
    assert hyperparameters["reverse_source"] is False
