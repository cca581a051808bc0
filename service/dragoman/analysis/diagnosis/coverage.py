"""The source coverage check: words that an output omits, translates twice, or over-attends to."""

from dataclasses import dataclass

import numpy as np

from dragoman.analysis.diagnosis.attribution import (
    OCCLUSION_ALIGNMENT_THRESHOLD,
    Attribution,
    normalize_word,
    strip_punctuation,
)

# A word is omitted if occluding it costs the output less log-probability than this. Attention does
# not detect omissions: a model attends to the words that it skips almost as much as to the others.
MIN_OCCLUSION_LOSS = 0.5
# Attention per source token, where each output word contributes 1. About 0.1% of words exceed it.
MAX_ATTENTION_PER_TOKEN = 2.5
# A correct translation omits many function words. Without a stop list, length identifies them.
STOP_WORDS = {
    "en": """about actually all also and any are because been being both but can could did does down
    each even for from had has have her here him his into its just may might more most much not now
    off one ones only our out over own really same shall she should some still such than that the
    their them then there these they this those through too very was way well were what when which
    while who whom whose will with would you your"""
}
MIN_CONTENT_WORD_LENGTH = 3
MIN_CONTENT_WORD_LENGTH_WITHOUT_STOP_LIST = 5


@dataclass(frozen=True)
class CoverageResult:
    """The source's content words with each coverage problem.

    Attributes:
        method: "attention" or "occlusion", the basis of `duplicated` and `over_attended`.
            `omitted` is always based on occlusion.
    """

    method: str
    omitted: list[str]
    duplicated: list[str]
    over_attended: list[str]


def check_coverage(attribution: Attribution, source_language: str) -> CoverageResult:
    words = [strip_punctuation(word) for word in attribution.source_words]
    content_indices = find_content_indices(attribution.source_words, source_language)
    duplicated_indices = _find_duplicated_indices(attribution)
    attention_per_token = attribution.weights.sum(0) / attribution.source_token_counts
    return CoverageResult(
        method=attribution.method,
        omitted=[words[index] for index in find_omitted_indices(attribution, source_language)],
        duplicated=[words[index] for index in content_indices if index in duplicated_indices],
        over_attended=[
            words[index]
            for index in content_indices
            if attention_per_token[index] > MAX_ATTENTION_PER_TOKEN
        ],
    )


def find_omitted_indices(attribution: Attribution, source_language: str) -> list[int]:
    """Return the indices of the source's content words that the output does not depend on."""
    words = [normalize_word(word) for word in attribution.source_words]
    losses = attribution.occlusion.sum(0)
    # A repeated word is covered if any occurrence is, as one can substitute for the occluded one.
    covered_words = {
        word for word, loss in zip(words, losses, strict=True) if loss >= MIN_OCCLUSION_LOSS
    }
    content_indices = find_content_indices(words, source_language)
    return [index for index in content_indices if words[index] not in covered_words]


def find_content_indices(words: list[str], language: str) -> list[int]:
    return [index for index, word in enumerate(words) if is_content_word(word, language)]


def is_content_word(word: str, language: str) -> bool:
    """Return whether `word` has a digit, or is long enough and not a stop word."""
    word = normalize_word(word)
    stop_words = STOP_WORDS.get(language, "").split()
    min_length = (
        MIN_CONTENT_WORD_LENGTH if stop_words else MIN_CONTENT_WORD_LENGTH_WITHOUT_STOP_LIST
    )
    return any(map(str.isdigit, word)) or (len(word) >= min_length and word not in stop_words)


def _find_duplicated_indices(attribution: Attribution) -> set[int]:
    """Return the indices of the source words that are translated more often than they occur."""
    source_words = [normalize_word(word) for word in attribution.source_words]
    output_words = [normalize_word(word) for word in attribution.output_words]
    alignment = attribution.aligned_source_indices
    duplicated_indices = set()
    for output_word, source_index in zip(output_words, alignment, strict=True):
        if source_index is None or len(output_word) <= MIN_CONTENT_WORD_LENGTH:
            continue
        # Masks over the output words.
        is_aligned = np.array(alignment) == source_index
        is_dependent = attribution.occlusion[:, source_index] > OCCLUSION_ALIGNMENT_THRESHOLD
        is_same_word = np.array(output_words) == output_word
        translation_count = np.sum((is_aligned | is_dependent) & is_same_word)
        if translation_count > source_words.count(source_words[source_index]):
            duplicated_indices.add(source_index)
    return duplicated_indices
