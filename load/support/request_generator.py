"""Random requests for the load tests, and the check that restricts load to loopback addresses."""

import re
from collections.abc import Sequence
from pathlib import Path
from random import Random
from typing import NamedTuple

from dragoman.client import Beam, Exact, Greedy, Mbr, Sample, translate_request
from dragoman.client.requests import Strategy
from dragoman.config.hosts import is_loopback_host
from dragoman.v1 import translation_pb2 as pb

DEFAULT_TEXTS = [
    "A dog runs.",
    "The train to Hamburg leaves at nine.",
    "Two children are building a castle of sand on the beach.",
    "Please tell me whether the museum is open on Mondays during the winter.",
    "Although it had rained all week, the farmers managed to bring in most of the harvest.",
    "The council said on Tuesday that the old bridge, which has been closed to lorries for three "
    "years, will be replaced as soon as the regional government agrees to share the cost.",
]
TEXTS_OPTION_HELP = "English text file, one sentence per line; default: a few built-in sentences"
PARAGRAPH_PROBABILITY = 0.1
MAX_PARAGRAPH_SENTENCES = 6
ADDRESS_PATTERN = re.compile(r"(?:\[(?P<ipv6>[0-9a-fA-F:]+)\]|(?P<host>[\w.]+)):\d+")


class WeightedStrategy(NamedTuple):
    name: str
    strategy: Strategy
    weight: int  # The relative frequency in mixed traffic.


MIXED_STRATEGIES = (
    WeightedStrategy("greedy", Greedy(), weight=35),
    WeightedStrategy("beam 4", Beam(size=4), weight=40),
    WeightedStrategy("beam 12", Beam(size=12), weight=5),
    WeightedStrategy("sample", Sample(top_p=0.9), weight=14),
    WeightedStrategy("mbr", Mbr(sample=Sample(n=8)), weight=4),
    WeightedStrategy("exact", Exact(max_expansions=200), weight=2),
)


def read_texts(path: str | Path | None) -> list[str]:
    """Return the non-blank lines of `path`, or DEFAULT_TEXTS without one. Exit if it has none."""
    lines = Path(path).read_text(encoding="utf-8-sig").split("\n") if path else DEFAULT_TEXTS
    texts = [line for line in lines if line.strip()]
    if not texts:
        raise SystemExit(f"{path} has no text")
    return texts


def build_mixed_request(
    rng: Random, texts: Sequence[str], model_names: Sequence[str]
) -> tuple[str, pb.TranslateRequest]:
    """Return a random strategy's name, and a request that uses it with a random model.

    The request's text is a prefix of one of `texts`, or a paragraph of several.
    """
    weights = [entry.weight for entry in MIXED_STRATEGIES]
    [selected] = rng.choices(MIXED_STRATEGIES, weights)
    if rng.random() < PARAGRAPH_PROBABILITY:
        sentence_count = rng.randint(2, MAX_PARAGRAPH_SENTENCES)
        text = " ".join(rng.choices(texts, k=sentence_count))
    else:
        words = rng.choice(texts).split()
        word_count = rng.randint(1, len(words))
        text = " ".join(words[:word_count])
    model_name = rng.choice(model_names)
    return selected.name, translate_request(text, model=model_name, strategy=selected.strategy)


def is_loopback(addresses: str) -> bool:
    """Return whether each comma-separated `host:port` is `localhost` or a loopback IP address.

    Host names are not resolved, because a later lookup could return a different address.
    """
    return all(map(_is_loopback_address, addresses.split(",")))


def _is_loopback_address(address: str) -> bool:
    match = ADDRESS_PATTERN.fullmatch(address)
    if not match:
        return False
    return is_loopback_host(match["ipv6"] or match["host"])
