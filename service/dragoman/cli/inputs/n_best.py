"""Moses n-best lists, whose lines are `sentence index ||| translation ||| features ||| score`."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from dragoman.errors import InvalidArgument

FEATURE_NAME = "dragoman"
MAX_QUOTED_CHARACTERS = 40
MAX_INDEX_DIGITS = 20


class NBestEntry(NamedTuple):
    """One candidate translation. `extra_fields` follow the score, as a word alignment does."""

    line_number: int
    text: str
    features: str = ""
    total_score: float | None = None
    extra_fields: Sequence[str] = ()

    def format_rescored_line(
        self, sentence_index: int, log_probability: float, score: float
    ) -> str:
        """Format the entry with `log_probability` as a new feature, and `score` as its total."""
        features = f"{self.features} {FEATURE_NAME}= {log_probability:.6f}".lstrip()
        fields = [str(sentence_index), self.text, features, f"{score:.6f}", *self.extra_fields]
        return " ||| ".join(fields)


NBestList = list[NBestEntry]


def parse_n_best_lists(lines: Iterable[str], sentence_count: int) -> list[NBestList]:
    """Return the entries of each of `sentence_count` sentences, which are numbered from 0.

    The features and the score are optional. Raises InvalidArgument for a malformed line.
    """
    n_best_lists: list[NBestList] = [[] for _ in range(sentence_count)]
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        index_field, *fields = (field.strip() for field in line.split("|||"))
        if not fields or not index_field.isdecimal() or len(index_field) > MAX_INDEX_DIGITS:
            raise InvalidArgument(
                f"line {line_number} is not like: 0 ||| text ||| features ||| score"
            )
        sentence_index = int(index_field)
        if sentence_index >= sentence_count:
            raise InvalidArgument(
                f"line {line_number} is for sentence {index_field}, and the source has "
                f"{sentence_count} sentences, numbered from 0"
            )
        text, features, score_field = [*fields, "", ""][:3]
        total_score = _parse_score(score_field, line_number)
        entry = NBestEntry(line_number, text, features, total_score, extra_fields=fields[3:])
        n_best_lists[sentence_index].append(entry)
    return n_best_lists


def _parse_score(field: str, line_number: int) -> float | None:
    if not field:
        return None
    with suppress(ValueError):
        score = float(field)
        if math.isfinite(score):
            return score
    excerpt = field[:MAX_QUOTED_CHARACTERS]
    raise InvalidArgument(f"line {line_number}: the score {excerpt!r} is not a number such as -1.5")
