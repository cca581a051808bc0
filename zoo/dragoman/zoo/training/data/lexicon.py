"""Estimates the bilingual lexicon of the adequacy check from a model's training pairs."""

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import count
from random import Random

import numpy as np

from dragoman.bundle.lexicon import (
    STEM_LENGTH,
    UNKNOWN_STEM,
    Lexicon,
    LexiconEntry,
    LexiconTable,
    build_search_key,
    build_search_text,
    split_words,
)
from dragoman.zoo.training.data.corpus import SentencePair
from dragoman.zoo.training.data.ibm_model1 import SparseRows, estimate_translations

HELD_OUT_INTERVAL = 8  # Every nth pair is held out, to calibrate the hit rates.
MIN_STEM_COUNT = 10  # A stem in fewer sentences gets no entry.
MIN_PROBABILITY = 0.02  # The minimum p(translation | stem).
# A translation must be this many times as probable given the stem as in any sentence.
MIN_LIFT = 2
# The weight, in sentences, of the unknown stems' coverage rate in that of a stem with an entry.
PRIOR_WEIGHT = 3
MAX_HIT_RATE = 0.97  # Human translators paraphrase even the most regular words.
MIN_CHANCE_RATE = 0.01  # Two sentences of one text share words more often than random ones do.


class _StemIndex:
    """The distinct stems of each sentence of one side of a corpus."""

    def __init__(self) -> None:
        self._ids: dict[str, int] = defaultdict(count().__next__)
        self._values = array("i")
        self._offsets = array("q", [0])

    def add_sentence(self, text: str) -> None:
        stems = dict.fromkeys(word[:STEM_LENGTH] for word in split_words(text))
        self._values.extend(map(self._ids.__getitem__, stems))
        self._offsets.append(len(self._values))

    def select_frequent_stems(self) -> tuple[list[str], SparseRows]:
        """Return the stems in MIN_STEM_COUNT or more sentences, and each sentence's indices."""
        values = np.asarray(self._values)
        is_frequent = np.bincount(values, minlength=len(self._ids)) >= MIN_STEM_COUNT
        stems = [stem for stem, stem_id in self._ids.items() if is_frequent[stem_id]]
        new_ids = is_frequent.cumsum(dtype=np.int32) - 1
        is_kept = is_frequent[values]
        dropped_before = np.searchsorted(np.flatnonzero(~is_kept), self._offsets)
        offsets = np.asarray(self._offsets) - dropped_before
        return stems, SparseRows(new_ids[values[is_kept]], offsets, len(stems))


def estimate_lexicon(pairs: Iterable[SentencePair]) -> Lexicon:
    """Find the translations of each stem with IBM Model 1, and calibrate them on held-out pairs.

    `pairs` must have at least one pair, and no empty text.
    """
    sources = _StemIndex()
    targets = _StemIndex()
    held_out_pairs: list[SentencePair] = []
    pair_count = 0
    for source, target in pairs:
        if pair_count % HELD_OUT_INTERVAL == 0:
            held_out_pairs.append((source, target))
        else:
            sources.add_sentence(source)
            targets.add_sentence(target)
        pair_count += 1
    Random(0).shuffle(held_out_pairs)
    source_side = sources.select_frequent_stems()
    target_side = targets.select_frequent_stems()
    source_length = sum(len(source) for source, _ in held_out_pairs)
    target_length = sum(len(target) for _, target in held_out_pairs)
    reversed_pairs = [(target, source) for source, target in held_out_pairs]
    return Lexicon(
        pair_count=pair_count,
        length_ratio=round(target_length / source_length, 4),
        source=_calibrate_rows(_find_search_keys(*source_side, *target_side), held_out_pairs),
        target=_calibrate_rows(_find_search_keys(*target_side, *source_side), reversed_pairs),
    )


def _find_search_keys(
    source_stems: list[str], sources: SparseRows, target_stems: list[str], targets: SparseRows
) -> dict[str, list[str]]:
    """Return each source stem's translations, the most probable first."""
    if not source_stems or not target_stems:
        return {}
    candidates, probabilities = estimate_translations(sources, targets)
    target_rates = targets.count_rows_by_id() / (len(targets.offsets) - 1)
    min_probabilities = np.maximum(MIN_PROBABILITY, MIN_LIFT * target_rates[candidates])
    is_translation = probabilities >= min_probabilities
    search_keys = {}
    for row, stem in enumerate(source_stems):
        columns = np.argsort(-probabilities[row], kind="stable")
        translations = candidates[row, columns[is_translation[row, columns]]]
        keys = [build_search_key(target_stems[translation]) for translation in translations]
        # Drop a key that contains another, as "wind" also matches "winden".
        search_keys[stem] = [key for key in keys if sum(other in key for other in keys) == 1]
    return search_keys


def _calibrate_rows(
    search_keys: dict[str, list[str]], pairs: Sequence[SentencePair]
) -> dict[str, str]:
    """Measure how often each stem is covered by its translation, and by another sentence's.

    `pairs` must be in random order, as the other sentence is the previous pair's target.
    """
    search_keys = search_keys | {UNKNOWN_STEM: []}
    # With evidence of 1 and 0, the table counts hits.
    table = LexiconTable(
        {stem: LexiconEntry(1, 0, keys).serialize() for stem, keys in search_keys.items()}
    )
    occurrences = Counter[str]()
    hits = defaultdict[str, float](float)
    chance_hits = defaultdict[str, float](float)
    unrelated_text = ""
    for source, target in pairs:
        words = split_words(source)
        search_text = build_search_text(split_words(target))
        stems = [word[:STEM_LENGTH] for word in words]
        row_keys = [stem if stem in search_keys else UNKNOWN_STEM for stem in stems]
        occurrences.update(row_keys)
        for totals, text in (hits, search_text), (chance_hits, unrelated_text):
            for row_key, is_hit in zip(row_keys, table.compute_evidence(words, text), strict=True):
                totals[row_key] += is_hit
        unrelated_text = search_text

    def estimate_rate(totals: dict[str, float], stem: str) -> float:
        prior = (totals[UNKNOWN_STEM] + 1) / (occurrences[UNKNOWN_STEM] + 2)
        return (totals[stem] + PRIOR_WEIGHT * prior) / (occurrences[stem] + PRIOR_WEIGHT)

    rows = {}
    for stem, keys in sorted(search_keys.items()):
        hit_rate = min(estimate_rate(hits, stem), MAX_HIT_RATE)
        chance_rate = min(max(estimate_rate(chance_hits, stem), MIN_CHANCE_RATE), hit_rate)
        hit_evidence = math.log(hit_rate / chance_rate)
        miss_evidence = math.log((1 - hit_rate) / (1 - chance_rate))
        rows[stem] = LexiconEntry(round(hit_evidence, 1), round(miss_evidence, 1), keys).serialize()
    return rows
