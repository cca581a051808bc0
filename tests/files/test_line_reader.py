"""Incremental line reading: newlines, encodings and invalid input."""

import io
from itertools import chain
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dragoman.errors import InvalidArgument
from dragoman.files import line_reader

LINES = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\r\n\0\ufeff"))


def read_lines(data, encoding="utf-8"):
    return list(chain.from_iterable(line_reader.iter_line_batches(io.BytesIO(data), encoding)))


@given(
    expected=st.lists(LINES, min_size=1),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    has_final_newline=st.booleans(),
    chunk_bytes=st.integers(1, 50),
)
def test_line_reader_round_trips_any_newline_encoding_and_chunk_size(
    expected, newline, encoding, has_final_newline, chunk_bytes
):
    text = newline.join(expected)
    if has_final_newline or not expected[-1]:  # An empty last line exists only if it is terminated.
        text += newline
    with patch.object(line_reader, "READ_CHUNK_BYTES", chunk_bytes):
        assert read_lines(text.encode(encoding)) == expected


def test_line_reader_decodes_legacy_encoding_only_if_specified():
    data = "Tea.\nA café.\n".encode("cp1252")
    assert read_lines(data, "Windows-1252") == ["Tea.", "A café."]
    with pytest.raises(InvalidArgument, match=r"line 2 is not valid utf-8.*--encoding"):
        read_lines(data)


@pytest.mark.parametrize(
    ("data", "encoding", "expected_message"),
    [
        ("Tea.".encode("utf-16le"), "utf-8", "UTF-16 with no byte order mark"),
        (b"Tea.", "klingon", "--encoding: 'klingon' is unknown"),
        (b"Tea.\n" + b"x" * (3 << 20), "utf-8", "line 2 has over"),
    ],
    ids=["no byte order mark", "unknown encoding", "line too long"],
)
def test_line_reader_rejects_invalid_input(data, encoding, expected_message):
    with pytest.raises(InvalidArgument, match=expected_message):
        read_lines(data, encoding)
