"""The parser of Moses n-best lists."""

import pytest

from dragoman.cli.inputs.n_best import parse_n_best_lists
from dragoman.errors import InvalidArgument


def test_index_with_more_digits_than_python_converts_is_rejected():
    with pytest.raises(InvalidArgument, match="line 2 is not like"):
        parse_n_best_lists(["0 ||| Ja.", "9" * 5000 + " ||| Nein."], sentence_count=1)
