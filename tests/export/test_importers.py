"""Tests of imported T5 and Marian models: parity with Transformers, routing and invalid files."""

import json
import shutil
from collections import OrderedDict
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace

import pytest
import requests
import torch
from safetensors.torch import load_file

from dragoman.bundle.registry import BundleRegistry
from dragoman.bundle.tokenizer import Tokenizer
from dragoman.cli.main import main
from dragoman.client import Candidate, Greedy, LocalClient
from dragoman.errors import InvalidArgument, Unavailable, UnknownModel
from dragoman.export.checkpoint_resolver import resolve_checkpoint
from dragoman.export.importers import model_files
from dragoman.v1 import translation_pb2 as pb
from support.helpers import DECODING_OPTION_SETS, SENTENCES, get_first_segment_hypotheses
from support.hf_checkpoints import GERMAN_SENTENCES, save_random_marian, save_random_t5

pytestmark = pytest.mark.filterwarnings("ignore:Recommended")
# The source prefix that selects German, by model.
GERMAN_PREFIXES = {
    "t5": "translate to German: ",
    "flan": "translate to German: ",
    "marian": ">>deu<<",
}


@pytest.fixture(scope="module")
def hf_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("pretrained")


@pytest.fixture(scope="module")
def hf_models(hf_directory):
    """The Transformers model and tokenizer, by name."""
    return {
        "t5": save_random_t5(hf_directory / "t5"),
        "flan": save_random_t5(
            hf_directory / "flan", feed_forward_proj="gated-gelu", tie_word_embeddings=False
        ),
        "marian": save_random_marian(hf_directory / "marian"),
    }


@pytest.fixture(scope="module")
def zoo_directory(hf_directory, hf_models):
    # Transformers 5 saves a fine-tuned model without this file.
    (hf_directory / "flan" / "spiece.model").unlink()
    flags = {"flan": ["--languages=en-de", "--prefix=de-en=to English: ", "--prefix=echo=say: "]}
    directory = hf_directory / "zoo"
    for name in hf_models:
        command = ["export", str(hf_directory / name), f"--zoo={directory}", *flags.get(name, [])]
        assert main(command) == 0
    return directory


@pytest.fixture(scope="module")
def client(zoo_directory):
    with LocalClient(zoo=zoo_directory, precision="float32", workers=1) as client:
        yield client


@pytest.fixture
def t5_directory(hf_directory, hf_models, tmp_path):
    return Path(shutil.copytree(hf_directory / "t5", tmp_path / "custom"))


def import_checkpoint(directory):
    temporary_directory = directory.with_name("converted")
    temporary_directory.mkdir(exist_ok=True)
    return resolve_checkpoint(str(directory), BundleRegistry(), temporary_directory)


@pytest.mark.parametrize("name", GERMAN_PREFIXES)
@pytest.mark.parametrize("source", [SENTENCES[0], SENTENCES[-1], "A  dog’s ﬁrst ☃ ü run"])  # noqa: RUF001
@torch.no_grad()
def test_token_log_probabilities_match_transformers(client, hf_models, name, source):
    model, tokenizer = hf_models[name]
    target = GERMAN_SENTENCES[1] if name == "marian" else SENTENCES[-2]
    inputs = tokenizer(GERMAN_PREFIXES[name] + source, text_target=target, return_tensors="pt")
    expected = model(**inputs).logits.log_softmax(-1)[0].gather(1, inputs.labels.T)[:, 0]

    [item] = client.score([(source, target)], model=name).items

    [actual] = item.candidates
    assert list(actual.token_ids) == inputs.labels[0, :-1].tolist()
    assert list(actual.token_log_probabilities) == pytest.approx(expected.tolist(), abs=2e-4)


@pytest.mark.parametrize("name", GERMAN_PREFIXES)
def test_greedy_search_matches_transformers(client, hf_models, zoo_directory, name):
    model, tokenizer = hf_models[name]
    bundle = BundleRegistry(zoo_directory).get_bundle(name)
    for source in SENTENCES[::3]:
        [expected] = model.generate(
            **tokenizer(GERMAN_PREFIXES[name] + source, return_tensors="pt"),
            min_new_tokens=12,
            max_new_tokens=12,
            forced_eos_token_id=None,
            use_cache=False,
            suppress_tokens=list(bundle.manifest.vocabulary.never_written),
        )
        response = client.translate(
            source, model=name, strategy=Greedy(), min_length=12, max_length=12
        )

        assert list(get_first_segment_hypotheses(response)[0].token_ids) == expected[1:].tolist()
        expected_words = tokenizer.decode(expected, skip_special_tokens=True).split()
        assert response.translations[0].text.split() == expected_words


@pytest.mark.parametrize("name", ["t5", "marian"])
@pytest.mark.parametrize("options", DECODING_OPTION_SETS)
def test_search_scores_match_forced_scores_for_every_strategy(client, name, options):
    response = client.translate(SENTENCES[1], model=name, max_length=9, **options)
    hypotheses = get_first_segment_hypotheses(response)
    candidates = [Candidate(token_ids=hypothesis.token_ids) for hypothesis in hypotheses]
    [item] = client.score([(SENTENCES[1], candidates)], model=name).items

    actual = [hypothesis.log_probability for hypothesis in hypotheses]
    expected = [candidate.log_probability for candidate in item.candidates]
    assert actual == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("transformer", "translate", "en", "de")),
        ({"target_language": " DE-at"}, ("transformer", "translate", "en", "de")),
        ({"target_language": "fr"}, ("t5", "translate", "en", "fr")),
        (
            {"source_language": "en_US", "target_language": "nl"},
            ("marian", "translate", "en", "nl"),
        ),
        ({"source_language": "de"}, ("flan", "translate", "de", "en")),
        ({"model": "t5"}, ("t5", "translate", "en", "de")),
        ({"model": "t5", "task": "Summarize"}, ("t5", "summarize", "", "")),
        ({"task": "echo"}, ("flan", "echo", "", "")),
    ],
)
def test_request_is_routed_by_languages_and_task(client, options, expected):
    responses = [client.translate("Yes.", **options), client.score([("Yes.", "No.")], **options)]
    for response in responses:
        actual = (response.model, response.task, response.source_language, response.target_language)
        assert actual == expected


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        (
            {"model": "t5", "target_language": "es"},
            InvalidArgument,
            "to 'es'; it supports en-de, en-fr",
        ),
        ({"model": "flan", "target_language": "fr"}, InvalidArgument, "it supports en-de, de-en"),
        (
            {"model": "attention", "task": "summarize"},
            InvalidArgument,
            "not support the task 'summ",
        ),
        ({"task": "summarize", "target_language": "de"}, UnknownModel, "task 'summarize' to 'de'"),
        ({"source_language": "x" * 50_000}, UnknownModel, r"^.{0,300}en-nl"),
    ],
)
def test_unsupported_languages_or_task_are_rejected(client, options, error_type, message):
    with pytest.raises(error_type, match=message):
        client.translate("Yes.", **options)


def test_task_is_equivalent_to_its_prefix(client):
    options = {"model": "t5", "max_length": 9}
    [actual] = client.translate("A dog runs.", task="summarize", **options).translations
    [expected] = client.translate("summarize: A dog runs.", task="prompt", **options).translations
    assert (actual.text, actual.log_probability) == (expected.text, expected.log_probability)


@pytest.mark.parametrize("name", ["t5", "marian"])
def test_alignment_excludes_task_prefix(client, name):
    [item] = client.score([("a", "in der den")], model=name, alignment=True).items
    source_spans = {(link.source_start, link.source_end) for link in item.candidates[0].alignment}
    assert source_spans == {(0, 1)}


def test_unknown_source_character_is_flagged(client):
    [translation] = client.translate("A ☃.", model="t5", raw=True).translations
    assert pb.FLAG_UNKNOWN_PIECE in translation.flags
    assert pb.FLAG_UNKNOWN_PIECE not in client.translate("A ☃.", raw=True).translations[0].flags


def test_translate_command_reports_languages_and_task(zoo_directory, run_cli):
    command = ["translate", "Yes.", "--zoo", zoo_directory]
    assert run_cli(*command, "--to", "fr").err.startswith("t5 (en-fr, int8")
    assert run_cli(*command, "--task", "cola").err.startswith("t5 (cola, int8")


def test_imported_bundle_resolves_with_languages_and_both_tokenizers(zoo_directory, tmp_path):
    registry = BundleRegistry(zoo_directory)
    checkpoint = resolve_checkpoint("marian", registry, tmp_path)
    assert checkpoint.languages == registry.get_bundle("marian").manifest.languages
    source_ids = Tokenizer(checkpoint.source_tokenizer).encode(SENTENCES[-1])
    assert source_ids != Tokenizer(checkpoint.tokenizer).encode(SENTENCES[-1])


def test_importer_reads_pickled_sharded_bfloat16_weights(t5_directory):
    expected = load_file(import_checkpoint(t5_directory).weights)
    weights_path = t5_directory / "model.safetensors"
    tensors = {name: tensor.bfloat16() for name, tensor in load_file(weights_path).items()}
    weights_path.unlink()
    weight_map = {name: f"part-{index % 2}.bin" for index, name in enumerate(tensors)}
    for shard_name in set(weight_map.values()):
        shard = {name: tensors[name] for name in tensors if weight_map[name] == shard_name}
        torch.save(shard, t5_directory / shard_name)
    index_path = t5_directory / "pytorch_model.bin.index.json"
    index_path.write_text(json.dumps({"weight_map": weight_map}))

    actual = load_file(import_checkpoint(t5_directory).weights)
    torch.testing.assert_close(actual, expected, rtol=0.01, atol=0)


def test_importer_reads_the_format_from_before_pytorch_1_6(t5_directory):
    expected = load_file(import_checkpoint(t5_directory).weights)
    tensors = OrderedDict(load_file(t5_directory / "model.safetensors"))
    tensors._metadata = {"": {"version": 1}}  # As `Module.state_dict` sets it.
    embedding = tensors["shared.weight"]
    tensors["shared.weight"] = torch.nn.Parameter(torch.cat([embedding.T] * 2).T[:, 24:])
    (t5_directory / "model.safetensors").unlink()
    path = t5_directory / "pytorch_model.bin"
    torch.save(tensors, path, _use_new_zipfile_serialization=False)

    actual = load_file(import_checkpoint(t5_directory).weights)

    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InvalidArgument, match="is corrupt: it is truncated"):
        import_checkpoint(t5_directory)


@pytest.mark.parametrize("uses_zip", [True, False])
def test_importer_runs_no_code_from_model_files(t5_directory, uses_zip):
    marker = t5_directory / "ran"

    class TouchOnUnpickle:
        def __reduce__(self):
            return Path.touch, (marker,)

    config = json.loads((t5_directory / "config.json").read_text())
    config["auto_map"] = {"AutoModelForSeq2SeqLM": "custom.Model", "AutoConfig": "custom.Config"}
    (t5_directory / "config.json").write_text(json.dumps(config))
    (t5_directory / "custom.py").write_text(f"open({str(marker)!r}, 'w')")
    assert import_checkpoint(t5_directory).architecture == "t5"

    (t5_directory / "model.safetensors").unlink()
    torch.save(
        {"shared.weight": TouchOnUnpickle()},
        t5_directory / "pytorch_model.bin",
        _use_new_zipfile_serialization=uses_zip,
    )
    with pytest.raises(InvalidArgument, match="could run code"):
        import_checkpoint(t5_directory)
    assert not marker.exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model_type": "bart"}, "type 'bart'; the types that can be imported are t5"),
        ({"num_layers": 3}, r"lack encoder\.block\.1"),
        ({"d_ff": 10**9}, "do not match the hyperparameters"),
        ({"feed_forward_proj": "gated-tanh"}, "'tanh' is not one of relu"),
        ({"eos_token_id": 2}, "eos_token_id"),
    ],
)
def test_importer_rejects_invalid_config(t5_directory, overrides, message):
    config_path = t5_directory / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | overrides))
    with pytest.raises(InvalidArgument, match=message):
        import_checkpoint(t5_directory).load_model()


@pytest.mark.parametrize(
    "filename", ["config.json", "model.safetensors", "spiece.model", "tokenizer.json"]
)
def test_importer_error_names_truncated_file(t5_directory, filename):
    path = t5_directory / filename
    path.write_bytes(path.read_bytes()[:333])
    with pytest.raises(InvalidArgument, match=filename):
        import_checkpoint(t5_directory)


@pytest.mark.parametrize("name", ["t5", "marian"])
def test_importer_preserves_added_token_ids(hf_directory, hf_models, tmp_path, name):
    directory = shutil.copytree(hf_directory / name, tmp_path / "custom")
    model, tokenizer = deepcopy(hf_models[name])
    tokenizer.add_tokens(["COVID", tokenizer.convert_ids_to_tokens(20)])
    model.resize_token_embeddings(max(len(tokenizer), model.config.vocab_size))
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)

    imported_tokenizer = Tokenizer(import_checkpoint(directory).tokenizer)

    assert tokenizer.convert_tokens_to_ids("COVID") in imported_tokenizer.encode("the COVID")
    token_ids = list(range(80))
    assert imported_tokenizer.convert_ids_to_pieces(token_ids) == tokenizer.convert_ids_to_tokens(
        token_ids
    )


def test_directory_takes_precedence_over_model_of_same_name(t5_directory, tmp_path, monkeypatch):
    t5_directory.rename(tmp_path / "transformer")
    monkeypatch.chdir(tmp_path)
    assert resolve_checkpoint("transformer", BundleRegistry(), tmp_path).architecture == "t5"


def test_export_requires_prefix_for_new_language_pair(t5_directory, run_cli):
    arguments = ["export", t5_directory, "--zoo", t5_directory.parent / "zoo"]
    assert "--prefix en-es=TEXT" in run_cli(*arguments, "--languages=en-es", status=1).err


def test_hub_import_downloads_all_files_from_one_commit(t5_directory, tmp_path, monkeypatch):
    snapshot = t5_directory.rename(tmp_path / "abc123")
    downloads = []
    (snapshot / "README.md").write_text("---\nlicense: apache-2.0\n---\n")

    def download_file(name, filename, revision):
        downloads.append((name, revision))
        if not (snapshot / filename).exists():
            raise requests.HTTPError(response=SimpleNamespace(status_code=404))
        return snapshot / filename

    monkeypatch.setattr(model_files, "hf_hub_download", download_file)
    card = resolve_checkpoint("maker/model@v2", BundleRegistry(), tmp_path).card.read_text()

    assert downloads[0] == ("maker/model", "v2")
    assert set(downloads[1:]) == {("maker/model", "abc123")}
    assert "maker/model at abc123" in card
    assert "apache-2.0" in card


def test_hub_import_needs_no_hub_only_if_the_weights_are_cached(
    t5_directory, tmp_path, monkeypatch
):
    def download_file(name, filename, revision):
        if not (t5_directory / filename).exists():
            raise requests.ConnectionError("the network is down")
        return t5_directory / filename

    monkeypatch.setattr(model_files, "hf_hub_download", download_file)

    assert resolve_checkpoint("maker/model", BundleRegistry(), tmp_path).architecture == "t5"
    (t5_directory / "model.safetensors").unlink()
    with pytest.raises(Unavailable, match="the network is down"):
        resolve_checkpoint("maker/model", BundleRegistry(), tmp_path)


def test_hub_import_explains_a_gated_model(tmp_path, monkeypatch):
    def download_file(name, filename, revision):
        raise requests.HTTPError("401", response=SimpleNamespace(status_code=401))

    monkeypatch.setattr(model_files, "hf_hub_download", download_file)

    with pytest.raises(Unavailable, match="accept its terms on its page, and set HF_TOKEN"):
        resolve_checkpoint("maker/model", BundleRegistry(), tmp_path)
