"""Tests of whole training runs on a six-word language, and of the parts of a training step."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tomllib
from collections import Counter
from copy import deepcopy
from random import Random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from torch.utils._python_dispatch import TorchDispatchMode

from dragoman.bundle.loader import read_lexicon
from dragoman.bundle.manifest import BundleCard
from dragoman.bundle.registry import BundleRegistry
from dragoman.cli.main import main
from dragoman.errors import InvalidArgument, UnknownModel
from dragoman.export.checkpoint_resolver import resolve_checkpoint
from dragoman.export.exporter import export_bundle
from dragoman.zoo import ARCHITECTURES
from dragoman.zoo.training.config.loader import read_recipe
from dragoman.zoo.training.data.corpus import CorpusReader
from dragoman.zoo.training.data.dataset import build_dataset
from dragoman.zoo.training.data.tokenizer import load_or_train_tokenizer
from dragoman.zoo.training.distributed import DistributedContext
from dragoman.zoo.training.model_builder import build_model
from dragoman.zoo.training.optim.muon import Muon
from dragoman.zoo.training.outputs.checkpoint import TrainingCheckpoint
from dragoman.zoo.training.outputs.progress import ProgressReporter
from dragoman.zoo.training.outputs.run_directory import lock_run_directory
from dragoman.zoo.training.train_step import TrainStep
from dragoman.zoo.training.validation import Validator
from support.helpers import BASE_MODEL_NAMES
from support.random_checkpoints import TINY_HYPERPARAMETERS

WORDS = {"one": "eins", "two": "zwei", "red": "rot", "dog": "Hund", "cat": "Katze", "old": "alt"}
BASE_RECIPE = """
languages = { source = "en", target = "de" }
corpora = [{ tsv = "train.tsv", columns = [1, 2] }]
validation = { tsv = "dev.tsv", columns = [1, 2], every = 100 }
batches = { pieces = 256, longest = 20 }
schedule = { steps = 300, rate = 0.01, warm_up = 10 }
"""
TRANSFORMER_RECIPE = """
extends = "base.toml"
tokenizer.pieces = 400

[model]
architecture = "transformer"
hyperparameters = { width=32, heads=2, inner_width=64, encoder_layers=1, decoder_layers=1 }
"""
SHORT_RUN_OVERRIDES = ["schedule.steps=12", "validation.every=4", "validation.average=2"]
TERMS_OVERRIDE = 'card.terms="For tests."'
KILL_AT_STEP_7_SCRIPT = """
import os, signal, sys
from dragoman.cli.main import main
from dragoman.zoo.training.train_step import TrainStep

original_run_step = TrainStep.run_step

def run_step(self, step):
    assert not {"grpc", "onnxruntime", "numba"} & set(sys.modules)
    if step == 7:
        os.kill(os.getpid(), signal.SIGKILL)
    return original_run_step(self, step)

TrainStep.run_step = run_step
main()
"""


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    rng = Random(0)

    def generate_tsv(pair_count):
        sentences = [rng.sample(list(WORDS), rng.randint(3, 6)) for _ in range(pair_count)]
        lines = [f"{' '.join(words)}\t{' '.join(map(WORDS.get, words))}\n" for words in sentences]
        return "".join(lines)

    skipped_lines = "one\t\n" + "one " * 30 + "\teins\n"
    (directory / "train.tsv").write_text(generate_tsv(300) + skipped_lines)
    (directory / "dev.tsv").write_text(generate_tsv(12))
    (directory / "base.toml").write_text(BASE_RECIPE)
    (directory / "transformer.toml").write_text(TRANSFORMER_RECIPE)
    return directory


@pytest.fixture(scope="module")
def recipe_path(data_directory):
    return data_directory / "transformer.toml"


@pytest.fixture(scope="module")
def finished_run(recipe_path):
    run_directory = recipe_path.with_name("trained")
    assert main(build_train_command(recipe_path, run_directory, TERMS_OVERRIDE)) == 0
    return run_directory


@pytest.fixture(autouse=True)
def skip_learning_curve(monkeypatch):
    """Plotting takes longer than a short run. `finished_run`, which is set up first, does plot."""
    monkeypatch.setattr(ProgressReporter, "plot_learning_curve", lambda self, checkpoint: None)


def build_train_command(recipe_path, run_directory, *overrides):
    override_flags = [f"--set={override}" for override in overrides]
    return ["train", str(recipe_path), f"--out={run_directory}", "--device=cpu", *override_flags]


def load_checkpoint(run_directory):
    return TrainingCheckpoint.load(run_directory / "checkpoint.pt")


def load_card(run_directory):
    return BundleCard(**tomllib.loads((run_directory / "card.toml").read_text("utf-8")))


def load_model(run_directory):
    metadata = json.loads((run_directory / "model.json").read_text())
    model = ARCHITECTURES[metadata["architecture"]](**metadata["hyperparameters"])
    model.load_state_dict(load_file(run_directory / "weights.safetensors"))
    return model


def load_tokenizer(run_directory):
    return SentencePieceProcessor(model_file=str(run_directory / "pieces.model"))


def test_run_writes_a_model_that_translates(finished_run):
    tokenizer = load_tokenizer(finished_run)
    pairs = [("old red cat two", ""), ("dog one old", "")]
    validator = Validator(pairs, tokenizer, max_batch_tokens=256)
    actual = validator.translate_sources(load_model(finished_run))
    assert actual == ["alt rot Katze zwei", "Hund eins alt"]
    weights = load_file(finished_run / "weights.safetensors")
    assert {tensor.dtype for tensor in weights.values()} == {torch.float16}
    assert (finished_run / "curve.png").read_bytes().startswith(b"\x89PNG")
    metadata = json.loads((finished_run / "model.json").read_text())
    assert metadata.pop("hyperparameters")["dropout"] == 0
    assert metadata == {
        "format_version": 1,
        "architecture": "transformer",
        "languages": [{"source": "en", "target": "de", "prefix": ""}],
        "trained_length": len(tokenizer.encode(" ".join(WORDS), add_eos=True)),
    }


def test_run_writes_a_lexicon_that_export_includes(finished_run, tmp_path):
    checkpoint = resolve_checkpoint(str(finished_run), BundleRegistry(), tmp_path)
    export_bundle(checkpoint, tmp_path, "exported")
    lexicon = BundleRegistry(tmp_path).get_bundle("exported").lexicon
    assert set(lexicon.source) == {"", *WORDS}
    assert set(lexicon.target) == {"", *map(str.lower, WORDS.values())}


def test_card_and_log_record_data_cost_and_score(finished_run):
    card = load_card(finished_run)
    corpus_summary = "300 pairs; skipped 1 with an empty side; skipped 1 over 20"
    for expected in corpus_summary, "Cost: 300 steps", '"rate":0.01':
        assert expected in card.training
    assert card.quality.startswith("Greedy BLEU 100.00 on dev.tsv")
    log = (finished_run / "train.log").read_text()
    assert corpus_summary in log
    assert card.quality in log


def test_validator_matches_unbatched_greedy_search(finished_run):
    model = load_model(finished_run)
    tokenizer = load_tokenizer(finished_run)
    texts = ["cat", "one two red dog cat old one two", "dog dog", "red old one", "zebra!"]

    def translate_unbatched(text):
        source = torch.tensor([tokenizer.encode(text, add_eos=True)])
        prefix = [tokenizer.bos_id()]
        first_allowed_id = tokenizer.eos_id()  # The lower ids are pad, unk and BOS.
        while prefix[-1] != tokenizer.eos_id() and len(prefix) <= 2 * source.numel() + 10:
            scores = model(source, torch.tensor([source.numel()]), torch.tensor([prefix]))
            prefix.append(first_allowed_id + int(scores[0, -1, first_allowed_id:].argmax()))
        return tokenizer.decode(prefix)

    validator = Validator([(text, text) for text in texts], tokenizer, max_batch_tokens=256)
    assert validator.translate_sources(model) == [translate_unbatched(text) for text in texts]


def test_killed_run_resumes_to_identical_weights(run_cli, recipe_path, tmp_path):
    overrides = [
        *SHORT_RUN_OVERRIDES,
        "augmentation.lower_case=0.5",
        "augmentation.placeholders=0.5",
        'regime.name="scheduled-sampling"',
    ]
    resumed_run = tmp_path / "resumed"
    reference_run = tmp_path / "reference"
    command = build_train_command(recipe_path, resumed_run, *overrides)
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    process = subprocess.run(
        [sys.executable, "-c", KILL_AT_STEP_7_SCRIPT, *command], env=environment
    )
    assert process.returncode == -signal.SIGKILL
    assert "Resuming after step 4" in run_cli(*command).err

    run_cli(*build_train_command(recipe_path, reference_run, *overrides))
    actual = load_checkpoint(resumed_run).weights
    torch.testing.assert_close(actual, load_checkpoint(reference_run).weights, rtol=0, atol=0)
    expected_bytes = (reference_run / "weights.safetensors").read_bytes()
    assert (resumed_run / "weights.safetensors").read_bytes() == expected_bytes


def test_finish_flag_writes_model_of_interrupted_run(run_cli, recipe_path, tmp_path, monkeypatch):
    original_run_step = TrainStep.run_step

    def interrupt_at_step_7(self, step):
        if step == 7:
            raise KeyboardInterrupt
        return original_run_step(self, step)

    monkeypatch.setattr(TrainStep, "run_step", interrupt_at_step_7)
    command = build_train_command(recipe_path, tmp_path, *SHORT_RUN_OVERRIDES)
    assert "holds no run" in run_cli(*command, "--finish", status=1).err
    assert "add --finish" in run_cli(*command, status=130).err
    assert "has not finished" in run_cli("export", tmp_path, f"--zoo={tmp_path}/zoo", status=1).err
    run_cli(*command, "--finish")
    assert "Cost: 4 steps" in load_card(tmp_path).training
    expected = load_checkpoint(tmp_path).weights
    torch.testing.assert_close(load_model(tmp_path).state_dict(), expected, atol=0.002, rtol=0.001)


def test_repeated_run_backs_up_each_edited_card(run_cli, recipe_path, finished_run, tmp_path):
    run_directory = shutil.copytree(finished_run, tmp_path / "run")
    command = build_train_command(recipe_path, run_directory, TERMS_OVERRIDE)
    card_path = run_directory / "card.toml"
    edited_cards = [card_path.read_bytes() + comment for comment in (b"# 1", b"# 2")]
    for number, edited_card in enumerate(edited_cards, 1):
        card_path.write_bytes(edited_card)
        assert f"card-{number}.toml" in run_cli(*command).err
    run_cli(*command)
    assert [path.read_bytes() for path in sorted(run_directory.glob("card-*"))] == edited_cards
    assert load_card(run_directory) == load_card(finished_run)


def test_registry_ignores_run_directory_in_zoo(finished_run):
    registry = BundleRegistry(finished_run.parent)
    assert registry.names == BundleRegistry().names
    with pytest.raises(UnknownModel, match="'trained' is a training run"):
        registry.get_bundle("trained")


def test_weights_file_resolves_to_checkpoint_of_its_run(finished_run, tmp_path):
    weights_path = finished_run / "weights.safetensors"
    actual = resolve_checkpoint(str(weights_path), BundleRegistry(), tmp_path)
    assert actual == resolve_checkpoint(str(finished_run.resolve()), BundleRegistry(), tmp_path)


def test_dataset_samples_a_corpus_and_limits_its_length(recipe_path, finished_run, tmp_path):
    (tmp_path / "train.tsv").write_text("a\tb\n" * 500 + f"{'a ' * 20}\tb\n" * 500)
    recipe = read_recipe(recipe_path)
    corpus = recipe.corpora[0].model_copy(update={"sample_fraction": 0.2, "max_length": 10})
    recipe = recipe.model_copy(update={"corpora": [corpus]})

    dataset = build_dataset(recipe, CorpusReader(tmp_path), load_tokenizer(finished_run), log=print)

    assert 70 < len(dataset.sources.lengths) < 130
    assert dataset.sources.lengths.max() <= 10
    assert "by random sampling" in dataset.description


def test_validation_runs_one_thread_per_batch_with_the_same_outputs(finished_run):
    model = load_model(finished_run)
    thread_counts = set()
    model.embedding.register_forward_hook(lambda *_: thread_counts.add(torch.get_num_threads()))
    pairs = [("dog " * length, "Hund") for length in range(1, 7)]
    validator = Validator(pairs, load_tokenizer(finished_run), max_batch_tokens=20)
    initial_thread_count = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        expected = validator.translate_sources(model)
        torch.set_num_threads(3)

        assert validator.translate_sources(model) == expected
        assert thread_counts == {1}
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(initial_thread_count)


def test_dataset_has_placeholders_by_default(recipe_path, finished_run, tmp_path):
    (tmp_path / "train.tsv").write_text("Tom dog\tTom Hund\n" * 200)
    tokenizer = load_tokenizer(finished_run)
    dataset = build_dataset(read_recipe(recipe_path), CorpusReader(tmp_path), tokenizer, log=print)
    for sequences in dataset.sources, dataset.targets:
        assert 10 < tokenizer.decode(sequences.tokens.tolist()).count("<x") < 40


def test_dataset_uses_fallback_placeholders_if_tokenizer_lacks_them(recipe_path, tmp_path):
    (tmp_path / "train.tsv").write_text("Tom dog\tTom Hund\n" * 200)
    SentencePieceTrainer.train(
        sentence_iterator=iter(["Tom dog Hund X12345678"]),
        model_prefix=tmp_path / "pieces",
        model_type="char",
        pad_id=3,
    )
    tokenizer = load_tokenizer(tmp_path)
    dataset = build_dataset(read_recipe(recipe_path), CorpusReader(tmp_path), tokenizer, log=print)
    for sequences in dataset.sources, dataset.targets:
        assert tokenizer.unk_id() not in sequences.tokens
        assert 10 < tokenizer.decode(sequences.tokens.tolist()).count("X") < 40


def test_reused_tokenizer_is_rejected_if_it_lacks_source_letters(data_directory, tmp_path):
    recipe = read_recipe(data_directory / "base.toml", ['model.start_from="transformer"'])
    (tmp_path / "train.tsv").write_text("Schöne Grüße\tKind regards\n", "utf-8")
    assert load_or_train_tokenizer(recipe, CorpusReader(tmp_path))
    (tmp_path / "train.tsv").write_text("Un garçon\tA boy\nUn chat\tA cat\n", "utf-8")
    with pytest.raises(InvalidArgument, match="50% of the sources have, such as ç"):
        load_or_train_tokenizer(recipe, CorpusReader(tmp_path))


def test_input_policies_reduce_loss_differently(run_cli, recipe_path, tmp_path):
    final_losses = set()
    for policy in "teacher-forcing", "scheduled-sampling", "free-running":
        overrides = [f'regime.name="{policy}"', "schedule.steps=20", "validation.every=10"]
        run_cli(*build_train_command(recipe_path, tmp_path / policy, *overrides))
        first_loss, final_loss = load_checkpoint(tmp_path / policy).losses.values()
        assert final_loss < first_loss - 0.2
        final_losses.add(final_loss)
    assert len(final_losses) == 3


def test_data_parallel_run_matches_single_process(run_cli, recipe_path, tmp_path):
    # Some batches of 12 tokens have a single row, which leaves one rank with an empty shard.
    overrides = ["schedule.steps=6", "batches.pieces=12", "model.dropout=0"]
    parallel_run = tmp_path / "parallel"
    reference_run = tmp_path / "reference"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun_flags = ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = build_train_command(recipe_path, parallel_run, *overrides)
    subprocess.run([*torchrun, *torchrun_flags, "-m", "dragoman.cli", *command], check=True)
    run_cli(*build_train_command(recipe_path, reference_run, *overrides))
    expected = load_checkpoint(reference_run).losses
    assert load_checkpoint(parallel_run).losses == pytest.approx(expected, rel=1e-4)
    assert (parallel_run / "train.log").read_text().count("Wrote") == 1


def test_fine_tuning_starts_from_parent_and_stops_early(run_cli, data_directory, finished_run):
    overrides = [
        "schedule.rate=1e-9",
        "validation.every=1",
        "validation.patience=2",
        f"model.start_from='{finished_run}'",
        f"validation.tsv='{data_directory / 'dev.tsv'}'",
    ]
    tuned_run = data_directory / "tuned"
    run_cli(*build_train_command(data_directory / "base.toml", tuned_run, *overrides))
    card = load_card(tuned_run)
    assert "Cost: 2 steps" in card.training
    assert load_card(finished_run).training in card.training
    assert "Before fine-tuning it scored 100.00" in card.quality
    assert card.terms == "For tests."
    assert str(data_directory) not in card.to_toml()
    expected = load_model(finished_run).state_dict()
    torch.testing.assert_close(load_checkpoint(tuned_run).weights, expected)


@pytest.mark.parametrize("name", BASE_MODEL_NAMES)
def test_build_model_loads_built_in_parent(data_directory, name):
    recipe = read_recipe(data_directory / "base.toml", [f'model.start_from="{name}"'])
    actual = build_model(recipe.model, vocabulary_size=8192, data_directory=data_directory)
    assert actual.architecture == name
    assert actual.model.drop.p == 0.1
    assert "Non-commercial" in actual.inherited_card.terms
    assert actual.inherited_lexicon.source == BundleRegistry().get_bundle(name).lexicon.source


@pytest.mark.parametrize(("target_language", "is_inherited"), [("de", True), ("nl", False)])
def test_fine_tuning_on_little_data_inherits_lexicon_of_same_pair(
    run_cli, data_directory, finished_run, tmp_path, target_language, is_inherited
):
    (tmp_path / "small.tsv").write_text("red cat\trot Katze\n" * 20)
    overrides = [
        f"corpora=[{{tsv='{tmp_path / 'small.tsv'}', columns=[1, 2]}}]",
        f"model.start_from='{finished_run}'",
        f'languages.target="{target_language}"',
        "schedule.steps=1",
    ]
    run_cli(*build_train_command(data_directory / "base.toml", tmp_path / "run", *overrides))
    lexicon = read_lexicon(tmp_path / "run" / "lexicon.json")
    parent_lexicon = read_lexicon(finished_run / "lexicon.json")
    assert (lexicon.source == parent_lexicon.source) == is_inherited


@pytest.mark.parametrize(("distillation_weight", "is_retained"), [(0, False), (5, True)])
def test_distilled_corpus_trains_on_parent_instead_of_reference(
    run_cli, data_directory, finished_run, tmp_path, distillation_weight, is_retained
):
    sources = [
        line.split("\t")[0] for line in (data_directory / "train.tsv").read_text().splitlines()
    ]
    wrong_path = tmp_path / "wrong.tsv"
    wrong_path.write_text("".join(f"{source}\talt alt alt alt\n" for source in sources))
    corpus = f"tsv='{wrong_path}', columns=[1, 2], distillation_weight={distillation_weight}"
    overrides = [
        f"corpora=[{{{corpus}}}]",
        f"model.start_from='{finished_run}'",
        "schedule.steps=40",
        "schedule.rate=0.002",
    ]
    run_cli(*build_train_command(data_directory / "base.toml", tmp_path / "run", *overrides))
    assert (load_checkpoint(tmp_path / "run").scores[40] > 90) == is_retained


@pytest.mark.parametrize("architecture", ["transformer", "attention", "pointer-generator"])
def test_loss_of_mixed_batch_is_cross_entropy_plus_weighted_divergence(
    data_directory, architecture
):
    corpora = (
        "corpora=[{tsv='dev.tsv', columns=[1, 2]}, "
        "{tsv='dev.tsv', columns=[2, 1], distillation_weight=3}]"
    )
    recipe = read_recipe(data_directory / "base.toml", [corpora, 'model.start_from="transformer"'])
    tokenizer = SentencePieceProcessor(
        model_proto=load_or_train_tokenizer(recipe, CorpusReader(data_directory))
    )
    dataset = build_dataset(recipe, CorpusReader(data_directory), tokenizer, log=print)
    torch.manual_seed(0)
    model = ARCHITECTURES[architecture](
        tokenizer.vocab_size(), **TINY_HYPERPARAMETERS[architecture]
    ).eval()
    parent = deepcopy(model)
    context = DistributedContext(torch.device("cpu"))
    train_step = TrainStep(model, recipe, dataset, tokenizer, context)
    train_step.uses_mixed_precision = False
    with torch.no_grad():
        model.embedding.weight.add_(0.5 * torch.randn_like(model.embedding.weight))
    distilled_index = len(dataset.sources.lengths) - 1

    indices = np.array([distilled_index])
    source = torch.from_numpy(dataset.sources.build_padded_batch(indices, tokenizer.pad_id()))
    target = torch.from_numpy(dataset.targets.build_padded_batch(indices, tokenizer.pad_id()))
    prefix = torch.cat([torch.tensor([[tokenizer.bos_id()]]), target[:, :-1]], dim=1)
    inputs = (source, torch.tensor([source.shape[1]]), prefix)
    parent_scores = parent(*inputs)
    divergence = torch.sum(parent_scores.exp() * (parent_scores - model(*inputs)))
    assert divergence > 0.01
    expected = train_step.compute_summed_loss(np.array([0, 1]), step=0) + 3 * divergence
    actual = train_step.compute_summed_loss(np.array([0, distilled_index, 1]), step=0)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_checkpoint_averages_best_weights():
    checkpoint = TrainingCheckpoint(recipe={}, tokenizer=b"", data_checksum=0)
    for step, score in enumerate([5, 9, 7, 7, 1]):
        checkpoint.step = step
        checkpoint.record_validation(score, {"weight": torch.tensor(float(step))}, best_count=2)
    assert checkpoint.average_best_weights() == {"weight": (1 + 3) / 2}
    assert checkpoint.validations_since_best == 3


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.hyperparameters.depth=2", "transformer has only width, heads"),
        ("model.hyperparameters.heads=2.5", "2.5 does not have the type of its default, 6"),
        ("model.hyperparameters.heads=5", "the sizes are incompatible"),
        ("model.hyperparameters.decoder_layers=0", "decoder_layers: must be 1 or more"),
        ('model.architecture="t5"', "an architecture: rctm"),
        ("tokenizer.pieces=50", "cannot learn 50 pieces"),
        ("batches.longest=2", "every pair has over 2 pieces"),
        ('validation.tsv="missing.tsv"', "missing.tsv is not a file"),
        ("schedule={steps=5, rate=1e30}", "lower schedule.rate"),
        ("model.architecture=attention", "is not TOML"),
        ('regime.decay="linear"', "teacher-forcing has no decay"),
        ('regime={name="scheduled-sampling", last_share=0}', "only a linear decay"),
    ],
)
def test_train_command_reports_invalid_setting(run_cli, recipe_path, tmp_path, override, message):
    assert message in run_cli(*build_train_command(recipe_path, tmp_path, override), status=1).err


def test_resume_rejects_incompatible_run_directory(run_cli, finished_run, tmp_path):
    data_directory = shutil.copytree(finished_run.parent, tmp_path / "data")
    run_directory = data_directory / finished_run.name
    checkpoint_path = run_directory / "checkpoint.pt"

    def get_resume_error(*overrides):
        recipe_path = data_directory / "transformer.toml"
        return run_cli(*build_train_command(recipe_path, run_directory, *overrides), status=1).err

    assert "differs in schedule" in get_resume_error("schedule.rate=0.5")
    with lock_run_directory(run_directory):
        assert "a run is in progress" in get_resume_error()
    for path in data_directory / "train.tsv", data_directory / "dev.tsv":
        original_text = path.read_text()
        path.write_text(original_text + "one\teins\n")
        assert "started with different data" in get_resume_error()
        path.write_text(original_text)
    checkpoint_path.write_bytes(checkpoint_path.read_bytes()[:5000])
    assert "cannot be read as a checkpoint" in get_resume_error()
    torch.save({"format_version": 2}, checkpoint_path)
    assert "has format version 2" in get_resume_error()
    checkpoint_path.unlink()
    assert "already holds a model" in get_resume_error()


def test_muon_matches_pytorch():
    torch.manual_seed(0)
    shapes = [(8, 24), (24, 8), (8, 24), (24, 8), (12, 16)]
    initial_matrices = [torch.randn(shape) for shape in shapes]
    actual_matrices = [matrix.clone() for matrix in initial_matrices]
    expected_matrices = [matrix.clone() for matrix in initial_matrices]
    settings = {"lr": 0.1, "momentum": 0.95, "weight_decay": 0.05}
    optimizers = [
        Muon(actual_matrices, **settings, uses_mixed_precision=False),
        torch.optim.Muon(expected_matrices, **settings, adjust_lr_fn="match_rms_adamw"),
    ]
    for _ in range(5):
        for actual, expected in zip(actual_matrices, expected_matrices, strict=True):
            actual.grad = expected.grad = torch.randn_like(actual)
        for optimizer in optimizers:
            optimizer.step()
    # The tolerance is for PyTorch's implementation, which computes in bfloat16.
    for initial, actual, expected in zip(
        initial_matrices, actual_matrices, expected_matrices, strict=True
    ):
        assert (actual - expected).norm() < 0.03 * (expected - initial).norm()


def test_mixed_precision_step_does_not_synchronize_with_device(recipe_path, finished_run):
    synchronizing_operators = {"_local_scalar_dense", "nonzero", "masked_select", "equal"}
    operator_counts = Counter()

    class OperatorCounter(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operator_counts[operator.overloadpacket.__name__] += 1
            return operator(*args, **kwargs or {})

    recipe = read_recipe(recipe_path)
    tokenizer = load_tokenizer(finished_run)
    dataset = build_dataset(recipe, CorpusReader(recipe_path.parent), tokenizer, log=print)
    distributed_context = DistributedContext(torch.device("cpu"))
    model = load_model(finished_run)
    train_step = TrainStep(model, recipe, dataset, tokenizer, distributed_context)
    train_step.uses_mixed_precision = False
    batch_indices = train_step.batch_sampler.get_batch_indices(0)
    float32_loss = train_step.compute_summed_loss(batch_indices, step=0).item()
    train_step.uses_mixed_precision = True
    with OperatorCounter():
        loss, _ = train_step.run_step(0)
    assert 0 < abs(loss.item() - float32_loss) < 0.02 * float32_loss
    assert operator_counts["_fused_adamw_"]
    assert synchronizing_operators.isdisjoint(operator_counts)
