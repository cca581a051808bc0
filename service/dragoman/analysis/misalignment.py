"""Detects references that are shifted against their sources, as by one missing line."""

from collections.abc import Sequence
from functools import lru_cache
from statistics import fmean
from typing import NamedTuple

WINDOW_SENTENCES = 12
MIN_WINDOW_SENTENCES = 4
OFFSETS = (1, -1, 2, -2, 3, -3, 4, -4, 5, -5)
NGRAM_CHARACTERS = 3
# A window is misaligned if an offset multiplies its similarity by this, and reaches the minimum.
MIN_SIMILARITY_RATIO = 1.8
MIN_SHIFTED_SIMILARITY = 0.2
MAX_CACHED_TEXTS = 128


class Misalignment(NamedTuple):
    """From about `start_index`, output i resembles reference i + `offset`."""

    start_index: int
    offset: int


def find_misalignment(outputs: Sequence[str], references: Sequence[str]) -> Misalignment | None:
    """Return the first window in which `outputs` match `references` much better at an offset."""

    @lru_cache(MAX_CACHED_TEXTS)
    def extract_ngrams(text: str) -> set[str]:
        text = text.lower()
        return {text[start : start + NGRAM_CHARACTERS] for start in range(len(text))}

    def compute_similarity(window: range, offset: int) -> float:
        """Return the mean Dice coefficient of the character n-grams, or 0 for too few pairs."""
        coefficients = []
        for index in window:
            if 0 <= index + offset < len(references):
                output = extract_ngrams(outputs[index])
                reference = extract_ngrams(references[index + offset])
                total_count = max(1, len(output) + len(reference))
                coefficients.append(2 * len(output & reference) / total_count)
        return fmean(coefficients) if len(coefficients) >= MIN_WINDOW_SENTENCES else 0

    for start_index in range(0, len(outputs), WINDOW_SENTENCES):
        window = range(start_index, min(len(outputs), start_index + WINDOW_SENTENCES))
        aligned_similarity = compute_similarity(window, 0)
        threshold = max(MIN_SHIFTED_SIMILARITY, MIN_SIMILARITY_RATIO * aligned_similarity)
        similarities = {offset: compute_similarity(window, offset) for offset in OFFSETS}
        best_offset = max(OFFSETS, key=similarities.__getitem__)
        if similarities[best_offset] >= threshold:
            return Misalignment(start_index, best_offset)
    return None
