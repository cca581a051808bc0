"""Minimum Bayes risk (MBR) reranking (Eikema and Aziz 2020), with chrF (Popovic 2015) as utility.

Each candidate is compared with the mean n-gram counts of all the candidates, instead of pairwise
(Vamvas and Sennrich 2024, "Linear-time Minimum Bayes Risk Decoding with Reference Aggregation").
"""

from fastchrf import aggregate_chrf

from dragoman.bundle.tokenizer import Tokenizer
from dragoman.decoding.results import Hypothesis


def rerank_by_mbr(
    candidates: list[Hypothesis], tokenizer: Tokenizer, n_best: int
) -> list[Hypothesis]:
    """Return the `n_best` candidates with distinct texts, with their chrF as their `score`.

    A candidate that violates a constraint ranks below those that do not. Of candidates with the
    same text, the most probable is kept, but all count as pseudo-references.
    """
    texts = [tokenizer.decode(candidate.tokens) for candidate in candidates]
    best_by_text: dict[str, Hypothesis] = {}
    for text, candidate in zip(texts, candidates, strict=True):
        best = best_by_text.get(text)
        if best is None or candidate.log_probability > best.log_probability:
            best_by_text[text] = candidate
    [utilities] = aggregate_chrf([list(best_by_text)], [texts])  # Releases the GIL.
    rescored = [
        candidate._replace(score=utility)
        for candidate, utility in zip(best_by_text.values(), utilities, strict=True)
    ]
    return sorted(rescored, key=_get_sort_key)[:n_best]


def _get_sort_key(candidate: Hypothesis) -> tuple[bool, float, float]:
    return bool(candidate.unmet_constraints), -candidate.score, -candidate.log_probability
