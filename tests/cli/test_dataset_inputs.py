"""Tests of `load_dataset` on line-aligned files, and on TSV and CSV in their common dialects."""

import csv
import io
from argparse import Namespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dragoman.cli.inputs.datasets import load_dataset
from dragoman.errors import InvalidArgument
from support.helpers import write_lines

PAIRS = [('"Yes," he said.', '"Ja", sagte er.'), ("It is 5' 3\" long; no more.", "Schön.")]
CELLS = st.text('ab ,;"ä=', min_size=1, max_size=8).map(lambda text: f"x{text}y")
HEADERS = [[], [("Source", "REFERENCE")], [("My test set", ""), ("", ""), ("en", "de")]]


def load_files(source=None, references=(), tsv=None, system_paths=()):
    options = Namespace(source=source, reference=list(references), tsv=tsv, encoding="utf-8")
    return load_dataset(options, lambda: ("en", "de"), system_paths)


def load_table_pairs(directory, content, encoding="utf-8"):
    """Write `content` to a .tsv file, and return the (source, reference) pairs loaded from it."""
    path = directory / "test-set.tsv"
    path.write_bytes(content.encode(encoding))
    dataset, _ = load_files(tsv=path)
    return list(zip(dataset.sources, *dataset.references, strict=True))


def format_csv(rows, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **dialect).writerows(rows)
    return buffer.getvalue()


def format_unquoted_tsv(rows):
    return "".join("\t".join(row) + "\n" for row in rows)


@given(
    pairs=st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4),
    header_rows=st.sampled_from(HEADERS),
    quoting=st.sampled_from([None, csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_load_dataset_round_trips_tsv(tmp_path_factory, pairs, header_rows, quoting, encoding):
    rows = [*header_rows, *pairs, ("", "")]
    if quoting is None:
        content = format_unquoted_tsv(rows)
    else:
        content = format_csv(rows, delimiter="\t", quoting=quoting)
    assert load_table_pairs(tmp_path_factory.mktemp("dataset"), content, encoding) == pairs


@pytest.mark.parametrize(
    "content",
    [
        format_unquoted_tsv(PAIRS),
        format_csv([("text", "translation"), *PAIRS]),
        format_csv([("English", "German"), *PAIRS], delimiter=";"),
        format_unquoted_tsv(
            [("source", "translation", "reference", "note"), *((en, "x", de) for en, de in PAIRS)]
        ),
        format_unquoted_tsv([("English sentence", "German sentence"), *PAIRS]),
        format_unquoted_tsv([("id", "de", "en"), *(("7", de, en) for en, de in PAIRS)]),
    ],
)
def test_load_dataset_detects_delimiter_and_columns(content, tmp_path):
    assert load_table_pairs(tmp_path, content) == PAIRS


def test_load_dataset_keeps_literal_quotation_marks(tmp_path):
    expected = [
        ('"Go away."', '"Geh weg."'),
        ('"It starts', '"Es beginnt'),
        ('and ends."', 'und endet."'),
    ]
    assert load_table_pairs(tmp_path, format_unquoted_tsv(expected)) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\tb\nc\n", "line 2 lacks a source or a reference"),
        ("a\tb\nc\td\te\n", "line 2 has more than two columns"),
        ("source\treference\na\tb\nc\td\te\n", "line 3 has more columns"),
        ("source\treference\n", "has no text"),
        ("source\tref1\tref2\na\tb\tc\n", "more than one source or target column"),
        ("a\tb\nEnglish\tDeutsch\nc\td\n", "line 2 looks like a header"),
        ("Hi, you.\nYes, sir.\n", "no tabs and no header"),
    ],
)
def test_load_dataset_rejects_ambiguous_table(content, message, tmp_path):
    with pytest.raises(InvalidArgument, match=message):
        load_table_pairs(tmp_path, content)


def test_load_dataset_skips_blank_lines_and_keeps_line_numbers(tmp_path):
    source_path = write_lines(tmp_path / "en", ["a", "", "b", "", ""])
    reference_path = write_lines(tmp_path / "de", ["A", "", "B"])
    system_path = write_lines(tmp_path / "system", ["", "", "y"])

    dataset, [outputs] = load_files(source_path, [reference_path], system_paths=[system_path])

    assert dataset.line_numbers == [1, 3]
    assert dataset.sources == ["a", "b"]
    assert outputs == ["", "y"]


def test_load_dataset_rejects_misaligned_files(tmp_path):
    source_path = write_lines(tmp_path / "long", ["A", "", "B"])
    reference_path = write_lines(tmp_path / "short", ["a", "b"])
    with pytest.raises(InvalidArgument, match=r"long has 3 lines and .*short has 2"):
        load_files(source_path, [reference_path])
