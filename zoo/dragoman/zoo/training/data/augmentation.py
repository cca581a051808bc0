"""Data augmentation: placeholders to copy, missing final periods, and lowercase sources."""

import re
from collections import Counter
from random import Random

from dragoman.zoo.training.config.recipe import AugmentationConfig
from dragoman.zoo.training.data.corpus import SentencePair

PLACEHOLDER_COUNT = 8
PLACEHOLDERS = [f"<x{index}>" for index in range(PLACEHOLDER_COUNT)]
# For a tokenizer whose vocabulary lacks PLACEHOLDERS.
FALLBACK_PLACEHOLDERS = [f"X{index + 1}" for index in range(PLACEHOLDER_COUNT)]
WORD_PATTERN = re.compile(r"\w+(?:[.,]\d+)*")  # "3.5" and "1,000" are one word each.
# Shorter capitalized words, such as "In" and "So", occur in both languages by chance.
MIN_NAME_LENGTH = 3


def augment_pair(
    pair: SentencePair,
    config: AugmentationConfig,
    rng: Random,
    placeholders: list[str] = PLACEHOLDERS,
) -> SentencePair:
    """Apply each augmentation to `pair` with its probability in `config`."""
    source, target = pair
    if rng.random() < config.placeholders:
        source, target = _insert_placeholders(source, target, rng, placeholders)
    if (
        rng.random() < config.drop_full_stops
        and _has_final_period(source)
        and _has_final_period(target)
    ):
        source = source[:-1]
        target = target[:-1]
    if rng.random() < config.lower_case:
        source = source.lower()
    return source, target


def _insert_placeholders(
    source: str, target: str, rng: Random, placeholders: list[str]
) -> SentencePair:
    """Replace the names and numbers that occur exactly once on each side with `placeholders`."""
    if any(placeholder in source or placeholder in target for placeholder in placeholders):
        return source, target
    source_counts = Counter(WORD_PATTERN.findall(source))
    target_counts = Counter(WORD_PATTERN.findall(target))
    copied_words = [
        word
        for word, count in source_counts.items()
        if count == target_counts[word] == 1 and _is_name_or_number(word)
    ]
    shuffled_placeholders = rng.sample(placeholders, len(placeholders))
    placeholders_by_word = dict(zip(copied_words, shuffled_placeholders, strict=False))

    def replace_word(match: re.Match[str]) -> str:
        return placeholders_by_word.get(match[0], match[0])

    return WORD_PATTERN.sub(replace_word, source), WORD_PATTERN.sub(replace_word, target)


def _is_name_or_number(word: str) -> bool:
    return word[0].isdigit() or (word[0].isupper() and len(word) >= MIN_NAME_LENGTH)


def _has_final_period(text: str) -> bool:
    return len(text) > 1 and text.endswith(".") and not text.endswith("..")
