"""Test data and small helper functions that many tests share."""

from dragoman.client import Beam, Constraints, Exact, Greedy, Mbr, Sample

BASE_MODEL_NAMES = ("attention", "fixed-vector", "transformer")
BUILT_IN_MODEL_NAMES = tuple(sorted([*BASE_MODEL_NAMES, "ensemble"]))

SENTENCES = [
    "Yes.",
    "A dog runs.",
    "Good morning!",
    "Where is the station?",
    "The shop closes at six.",
    "My brother is cooking soup.",
    "A woman in a red coat is reading a book.",
    "We did not know that the bridge was closed.",
    "Three boys play football in the street until it gets dark.",
    "The minister said that prices had risen by 4 percent since March.",
    "If the weather holds, the harvest will be the largest that the valley has seen for years.",
    "After the storm had passed, people came out of their houses, looked at the fallen trees and "
    "began, without anyone asking them, to clear the road that leads to the hospital.",
]

DECODING_OPTION_SETS = [
    {"strategy": Greedy()},
    {"strategy": Beam(size=6, n_best=3, gnmt_length=True)},
    {"strategy": Beam(size=6, n_best=3, groups=3)},
    {"strategy": Sample(seed=1, n=3, top_p=0.9)},
    {"strategy": Exact(max_expansions=300)},
    {"strategy": Mbr(sample=Sample(seed=2, n=8))},
    {"strategy": Mbr(beam=Beam(size=5))},
    {"constraints": Constraints(required=["heute"], banned=["der"], repetition_penalty=1.2)},
]

# Arguments for a request that would take an hour to complete.
LONG_RUNNING_REQUEST = {"texts": ["Yes."] * 2000, "strategy": Beam(size=30), "min_length": 500}

EXPERIMENT_TOML = """
[experiments.eras]
default = true
arms = [
    { name = "old", model = "fixed-vector", decoding = { greedy = {} } },
    { name = "new", model = "transformer" },
    { name = "next", model = "attention", shadow = true },
]
"""
# Metacharacters of spreadsheets, HTML, Rich, Matplotlib, shells, terminals and templates.
INJECTION_TEXT = (
    "=1+1 <img src=x onerror=alert(1)> [bold]$\\frac{$ it's `id` \x1b[2J \u202e {{7*7}} 😀 dogs"
)


def get_first_segment_hypotheses(response):
    """Return the hypotheses for the first segment of the response's first text."""
    return response.translations[0].segments[0].hypotheses


def write_lines(path, lines):
    """Write newline-terminated `lines` in UTF-8, and return `path`."""
    path.write_text("".join(line + "\n" for line in lines), encoding="utf-8")
    return path
