"""Tests of recipes, corpora, augmentation and batches."""

import bz2
import gzip
import lzma
import re
from collections import Counter
from compression import zstd
from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dragoman.errors import InvalidArgument
from dragoman.zoo.training.config.loader import find_recipe, read_recipe
from dragoman.zoo.training.config.recipe import (
    AugmentationConfig,
    CorpusConfig,
    ParallelTextConfig,
    ScheduleConfig,
)
from dragoman.zoo.training.data.augmentation import augment_pair
from dragoman.zoo.training.data.batching import BatchSampler
from dragoman.zoo.training.data.corpus import CorpusReader
from dragoman.zoo.training.data.dataset import PackedSequences, TrainingDataset

PAIRS = [("Good morning!", "Guten Morgen!"), ('"Yes," he said.', "„Ja“, sagte er.")]
ENGLISH, GERMAN = ("".join(f"{line}\n" for line in side) for side in zip(*PAIRS, strict=True))
TSV = "".join(f"{source}\t{target}\n" for source, target in PAIRS)


@pytest.fixture
def read_corpus(tmp_path):
    """A function that writes two parallel files or one TSV file, and reads them as a corpus."""

    def read_corpus(files, **options):
        for name, content in files.items():
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        keys = ["source", "target"] if len(files) == 2 else ["tsv"]
        config = ParallelTextConfig(**dict(zip(keys, files, strict=True)), **options)
        skip_counts = Counter()
        pairs = list(CorpusReader(tmp_path).read_pairs(config, skip_counts))
        return pairs, skip_counts

    return read_corpus


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("de", GERMAN.encode("utf-8-sig")),
        ("de", GERMAN.replace("\n", "\r\n").encode("utf-16")),
        ("de", GERMAN.strip()),
        ("de", GERMAN + "\n\n"),
        ("de.gz", gzip.compress(GERMAN.encode())),
        ("de.xz", lzma.compress(GERMAN.encode())),
        ("de.zst", zstd.compress(GERMAN.encode())),
        ("de.bz2", bz2.compress(GERMAN.encode())),
    ],
    ids=["bom", "utf-16", "no last newline", "blank last lines", "gz", "xz", "zst", "bz2"],
)
def test_reader_accepts_encodings_line_endings_and_compression(read_corpus, name, content):
    assert read_corpus({"en": ENGLISH, name: content}) == (PAIRS, {})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("de", GERMAN + "Noch eine.\n", "en has 2 lines and de has 3"),
        ("de", "Nur eine.\n", "en has 2 lines and de has 1"),
        ("de", GERMAN.encode("cp1252"), "de: line 2 is not valid utf-8"),
        ("de", "\n\n", "no pair has text on both sides"),
        ("de.gz", GERMAN, "de.gz: Not a gzipped file"),
        ("de.zst", GERMAN.encode(), "de.zst: Unable to decompress"),
        ("de.xz", lzma.compress(GERMAN.encode())[:-20], "de.xz: Compressed file ended"),
    ],
    ids=["longer", "shorter", "cp1252", "blank", "not gzip", "not zstd", "truncated"],
)
def test_reader_rejects_invalid_file(read_corpus, name, content, message):
    with pytest.raises(InvalidArgument, match=message):
        read_corpus({"en": ENGLISH, name: content})


def test_reader_selects_columns_by_number_or_name(read_corpus):
    assert read_corpus({"tsv": TSV}, columns=(1, 2)) == (PAIRS, {})
    assert read_corpus({"tsv": f"A title\nEN\tDE\n{TSV}"}, columns=("en", "de")) == (PAIRS, {})
    assert read_corpus({"tsv": TSV}, columns=(2, 1))[0] == [pair[::-1] for pair in PAIRS]
    with pytest.raises(InvalidArgument, match="no line names"):
        read_corpus({"tsv": TSV}, columns=("en", "de"))


def test_reader_counts_skipped_rows_by_reason(read_corpus):
    pairs, skip_counts = read_corpus(
        {"tsv": TSV + "Alone\nNo.\t \nA\tstray\ttab\n"}, columns=(1, 2)
    )
    assert pairs == PAIRS
    assert skip_counts == {
        "with too few columns": 1,
        "with an empty side": 1,
        "with more columns than the first": 1,
    }


def test_reader_requires_quoted_option_for_csv_quoting(read_corpus):
    files = {"tsv": TSV.replace('"Yes," he said.', '"""Yes,"" he\nsaid."')}
    assert read_corpus(files, columns=(1, 2), quoted=True)[0] == PAIRS
    for line in ['"A ""B"""\tC\n', '"A"\t"B"\n']:
        with pytest.raises(InvalidArgument, match=r"line 1: .* quoted = true"):
            read_corpus({"tsv": line}, columns=(1, 2))


@pytest.mark.parametrize("column", range(3))
def test_reader_does_not_truncate_quoted_cell_at_line_break(read_corpus, column):
    cells = ["One", "Eins", "a note"]
    cells[column] = f'"{cells[column]}\nmore"'
    files = {"tsv": "Two\tZwei\tnone\n" + "\t".join(cells)}
    with pytest.raises(InvalidArgument, match="quoted = true"):
        read_corpus(files, columns=(1, 2))
    expected = [("One more", "Eins"), ("One", "Eins more"), ("One", "Eins")][column]
    assert read_corpus(files, columns=(1, 2), quoted=True) == ([("Two", "Zwei"), expected], {})


def test_reader_accepts_quotation_that_spans_rows(read_corpus):
    pairs = [('"Come in.', '"Herein.'), ('Sit down."', 'Setz dich."')]
    assert read_corpus({"tsv": "\n".join(map("\t".join, pairs))}, columns=(1, 2)) == (pairs, {})


def test_reader_normalizes_sources_like_the_server(read_corpus):
    files = {"en": "The\xa0cafe\u0301  is\topen?", "fr": "Le cafe\u0301 est ouvert\xa0?"}
    assert read_corpus(files)[0] == [("The café is open?", "Le café est ouvert\xa0?")]


def test_built_in_recipes_differ_only_in_model_and_steps():
    steps = {"transformer": 12_453, "attention": 22_685, "fixed-vector": 34_297}
    varying_keys = {"model": {"architecture"}, "schedule": {"steps"}, "card": {"summary", "papers"}}
    expected = read_recipe(find_recipe("transformer")).model_dump(exclude=varying_keys)
    for name in steps:
        recipe = read_recipe(find_recipe(name))
        assert (recipe.model.architecture, recipe.schedule.steps) == (name, steps[name])
        assert recipe.model_dump(exclude=varying_keys) == expected


def test_small_recipes_differ_only_in_model():
    varying_keys = {"model": {"architecture", "hyperparameters"}, "card": {"papers"}}
    recipes = {path.stem: read_recipe(path) for path in find_recipe("small").parent.glob("small-*")}
    expected = recipes["small-transformer"].model_dump(exclude=varying_keys)
    for name, recipe in recipes.items():
        assert name == f"small-{recipe.model.architecture}"
        assert recipe.model_dump(exclude=varying_keys) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_recipe_overrides_the_recipe_that_it_extends(tmp_path, encoding):
    path = tmp_path / "custom.toml"
    path.write_text('extends = "attention"\r\nschedule.rate = 0.5\r\n', encoding)
    recipe = read_recipe(path, ["schedule.warm_up=7"])
    assert recipe.schedule == ScheduleConfig(steps=22_685, rate=0.5, warm_up=7)


def test_override_discards_inherited_keys_that_contradict_it():
    def read_with(*overrides):
        return read_recipe(find_recipe("small-transformer"), overrides)

    validation = read_with('validation={tsv="custom.tsv", columns=[1, 2]}').validation
    assert (validation.file_names, validation.every) == (["custom.tsv"], 500)
    assert read_with('tokenizer.reuse="attention"').tokenizer.reuse == "attention"
    assert read_with('model.architecture="transformer"') == read_with()
    gru_recipe = read_with("model.hyperparameters.cells=8", 'model.architecture="gru"')
    assert (gru_recipe.model.hyperparameters, gru_recipe.card.papers) == ({"cells": 8}, ())
    card = read_with('corpora=[{source="a", target="b"}]', 'card.terms="Custom."').card
    assert (card.terms, card.data, card.limits) == ("Custom.", "", "")
    assert card.papers == read_with().card.papers != ()
    start_from = 'model.start_from="attention"'
    assert read_with(start_from).schedule == ScheduleConfig(steps=2000, rate=0.0002, warm_up=100)
    assert read_with(start_from, "schedule.rate=0.002").schedule.rate == 0.002


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("schedule.step = 3", "schedule.step: Extra inputs"),
        ("schedule.rate = inf", "schedule.rate: Input should be a finite"),
        ("schedule.rate = 0,5", "is not TOML.*line 1"),
        ('model.architecture = "bert"', "an architecture: rctm, gru, "),
        ('model = {start_from = "attention", architecture = "gru"}', "cannot be combined"),
        ('tokenizer = {pieces = 500, reuse = "attention"}', "size of a new tokenizer"),
        ('languages.target = "pt-BR"', "languages.target: .* such as en or pt_BR"),
        ('languages.prefix = "to German: "', "has no prefix"),
        ('corpora = [{tsv = "a"}]', "corpora.0: set the source and target columns"),
        ('corpora = [{source = "a"}]', "either source and target"),
        ('corpora = [{source="a", target="b", distillation_weight=1}]', "set model.start_from"),
        ('extends = "custom.toml"', "extends itself"),
        ('extends = "missing.toml"', "neither a file nor a built-in recipe"),
    ],
)
def test_invalid_recipe_error_names_the_cause(tmp_path, line, message):
    path = tmp_path / "custom.toml"
    path.write_text(line if "extends" in line else f'{line}\nextends = "transformer"')
    with pytest.raises(InvalidArgument, match=message):
        read_recipe(path)


def test_learning_rate_warms_up_holds_and_decays():
    schedule = ScheduleConfig(steps=8, rate=4, warm_up=2, decay=0.5)
    assert [schedule.compute_learning_rate(step) for step in range(8)] == [2, 4, 4, 4, 4, 3, 2, 1]


WORD_LISTS = st.lists(
    st.sampled_from(["Tom", "Köln", "Tomas", "3.5", "3", "In", "und"]), min_size=1
)


@given(WORD_LISTS, WORD_LISTS, st.integers(0, 99))
def test_placeholders_replace_names_and_numbers_that_occur_once_per_side(source, target, seed):
    def find_replacements(augmented_text, original_words):
        word_pairs = zip(augmented_text.split(), original_words, strict=True)
        return {word: original for word, original in word_pairs if word != original}

    pair = (" ".join(source), " ".join(target))
    config = AugmentationConfig(placeholders=1)
    augmented_source, augmented_target = augment_pair(pair, config, Random(seed))
    replacements = find_replacements(augmented_source, source)
    unique_words = {word for word in source if source.count(word) == target.count(word) == 1}
    assert replacements == find_replacements(augmented_target, target)
    assert set(replacements.values()) == unique_words - {"In", "und"}
    assert all(re.fullmatch("<x[0-7]>", placeholder) for placeholder in replacements)


def test_augmentation_drops_both_final_periods_and_lowercases_source():
    config = AugmentationConfig(placeholders=0, drop_full_stops=1, lower_case=1)
    assert augment_pair(("A dog.", "Ein Hund."), config, Random(0)) == ("a dog", "Ein Hund")
    assert augment_pair(("Go.", "Geh!"), config, Random(0)) == ("go.", "Geh!")


def create_sequences(lengths):
    """Return sequences of `lengths`, in which every token of sequence i is i + 1."""
    return PackedSequences(np.arange(1, len(lengths) + 1).repeat(lengths), np.array(lengths))


def create_dataset(length_pairs):
    sources, targets = map(create_sequences, zip(*length_pairs, strict=True))
    return TrainingDataset(
        sources, targets, np.zeros(len(sources.lengths), np.float32), description=""
    )


LENGTH_PAIRS = st.lists(st.tuples(st.integers(1, 30), st.integers(1, 30)), min_size=1)


@given(LENGTH_PAIRS, st.integers(1, 200), st.integers(0, 3))
def test_sampler_yields_each_pair_once_per_epoch_within_limit(length_pairs, max_tokens, epoch):
    dataset = create_dataset(length_pairs)
    sampler = BatchSampler(dataset, max_tokens, seed=0)
    epoch_indices = []
    for step in range(epoch * len(sampler), (epoch + 1) * len(sampler)):
        indices = sampler.get_batch_indices(step)
        epoch_indices.extend(indices)
        for sequences in (dataset.sources, dataset.targets):
            batch = sequences.build_padded_batch(indices, pad_id=0)
            assert batch.size <= max_tokens or len(indices) == 1
            assert batch.tolist() == [
                [index + 1] * length + [0] * (batch.shape[1] - length)
                for index, length in zip(indices, sequences.lengths[indices], strict=True)
            ]
    assert sorted(epoch_indices) == list(range(len(length_pairs)))


def test_sampler_reshuffles_each_epoch():
    sampler = BatchSampler(create_dataset([(4, 4)] * 100), max_batch_tokens=50, seed=0)
    assert len({frozenset(sampler.get_batch_indices(step)) for step in range(20)}) == 20


def read_targets_with_exclude(directory, exclude_content):
    (directory / "en").write_text("one\n\nthree\nfour\n")
    (directory / "de").write_text("eins\n\ndrei\nvier\n")
    (directory / "exclude.txt").write_bytes(exclude_content)
    skip_counts = Counter()
    corpus = CorpusConfig(source="en", target="de", exclude=("exclude.txt",))
    pairs = CorpusReader(directory).read_pairs(corpus, skip_counts)
    return [target for _, target in pairs], skip_counts


@pytest.mark.parametrize("exclude_content", [b"3\n", b"3", b"\xef\xbb\xbf 3 \r\n\r\n03\r\n"])
def test_exclude_counts_empty_lines_in_its_line_numbers(tmp_path, exclude_content):
    targets, skip_counts = read_targets_with_exclude(tmp_path, exclude_content)
    assert targets == ["eins", "vier"]
    assert skip_counts == {"listed in exclude": 1, "with an empty side": 1}


@pytest.mark.parametrize(
    ("exclude_content", "message"),
    [
        (b"1\n0\n", "exclude.txt: line 2: expected a line number of 1 or more, got '0'"),
        (b"1,2\n", "got '1,2'"),
        (b"5\n", "exclude lists line 5, but the files have 4 lines"),
    ],
)
def test_invalid_exclude_file_is_rejected(tmp_path, exclude_content, message):
    with pytest.raises(InvalidArgument, match=message):
        read_targets_with_exclude(tmp_path, exclude_content)


def test_empty_exclude_is_omitted_from_stored_recipe():
    assert "exclude" not in CorpusConfig(source="en", target="de").model_dump(mode="json")


def test_tuned_recipes_share_their_data():
    corpora = read_recipe(find_recipe("tuned-transformer")).corpora
    for name in "attention", "fixed-vector":
        recipe = read_recipe(find_recipe(f"tuned-{name}"))
        assert (recipe.model.start_from, recipe.corpora) == (f"first-stage/{name}", corpora)
