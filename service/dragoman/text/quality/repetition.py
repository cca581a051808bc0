"""Detection of degenerate repetition: an n-gram that is repeated consecutively in an output.

It works on tokens, so it also finds repetitions inside a word. A token sequence is converted to a
string with one character per token id, which lets a regular expression do the search.
"""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from dragoman.bundle.tokenizer import Tokenizer

MAX_NGRAM_TOKENS = 48
# The number of consecutive occurrences that count as a repetition, in a source and in an output.
MIN_SOURCE_REPEATS = 2
MIN_OUTPUT_REPEATS = 3
# By minimum repeat count: the shortest n-gram, in group 1, and all its consecutive occurrences.
# With a minimum of 3, it matches "ababab" in "xabababy", and group 1 is "ab".
REPETITION_PATTERNS = {
    min_repeats: re.compile(rf"(.{{1,{MAX_NGRAM_TOKENS}}}?)\1{{{min_repeats - 1},}}", re.DOTALL)
    for min_repeats in (MIN_SOURCE_REPEATS, MIN_OUTPUT_REPEATS)
}
# Correct text repeats digits, periods and syllables ("1000000", "Schifffahrt", "die die die"), so
# these need more occurrences.
MIN_NON_LETTER_REPEATS = 13
MIN_SYLLABLE_REPEATS = 4
MAX_SYLLABLE_LETTERS = 3


class Repetition(NamedTuple):
    start: int  # A token index.
    ngram_length: int  # In tokens.
    repeat_count: int  # Including the first occurrence.


def find_repetitions(
    output_tokens: list[int], source_tokens: list[int], tokenizer: Tokenizer
) -> list[Repetition]:
    """Return the output's repetitions that have a higher repeat count than any in the source."""
    repetitions = list(_scan_repetitions(output_tokens, tokenizer, MIN_OUTPUT_REPEATS))
    if not repetitions:
        return []
    max_repeat_count = count_max_source_repeats(source_tokens, tokenizer)
    return [repetition for repetition in repetitions if repetition.repeat_count > max_repeat_count]


def count_max_source_repeats(source_tokens: list[int], tokenizer: Tokenizer) -> int:
    """Return the highest repeat count in `source_tokens`, which end with EOS. It is at least 1.

    A partial last occurrence counts too: "no, no, no" has 3, though the last has no comma.
    """
    max_repeat_count = 1
    for min_repeats in REPETITION_PATTERNS:
        repetitions = _scan_repetitions(source_tokens[:-1], tokenizer, min_repeats)
        for start, ngram_length, repeat_count in repetitions:
            next_token = source_tokens[start + ngram_length * repeat_count]
            if ngram_length > 1 and next_token == source_tokens[start]:
                repeat_count += 1
            max_repeat_count = max(max_repeat_count, repeat_count)
    return max_repeat_count


def compute_repetition_free_length(tokens: list[int]) -> int:
    """Return the length of a prefix of `tokens` that repetition removal keeps, whatever follows."""
    sequence = _encode_as_string(tokens)
    if match := REPETITION_PATTERNS[MIN_OUTPUT_REPEATS].search(sequence):
        return match.end(1)
    # Find the longest suffix that could be the start of an n-gram's second and third occurrences.
    for start in range(max(1, len(sequence) - 2 * MAX_NGRAM_TOKENS), len(sequence)):
        suffix = sequence[start:]
        ngram_lengths = range(1, min(start, MAX_NGRAM_TOKENS) + 1)
        if any(sequence.startswith(suffix, start - length) for length in ngram_lengths):
            return start
    return len(sequence)


def _scan_repetitions(
    tokens: list[int], tokenizer: Tokenizer, min_repeats: int
) -> Iterator[Repetition]:
    """Yield non-overlapping repetitions that have at least `min_repeats` occurrences."""
    uses_output_minimum = min_repeats == MIN_OUTPUT_REPEATS
    if uses_output_minimum and len(set(pairwise(tokens))) == len(tokens) - 1:
        return  # The fast path, for most outputs: no bigram occurs twice.
    for match in REPETITION_PATTERNS[min_repeats].finditer(_encode_as_string(tokens)):
        ngram = list(map(ord, match[1]))
        repeat_count = len(match[0]) // len(ngram)
        letter_count = sum(map(str.isalpha, tokenizer.decode(ngram)))
        is_syllable = len(ngram) == 1 and letter_count <= MAX_SYLLABLE_LETTERS
        if letter_count == 0:
            required_count = MIN_NON_LETTER_REPEATS
        elif letter_count == 1 or (uses_output_minimum and is_syllable):
            required_count = MIN_SYLLABLE_REPEATS
        else:
            required_count = min_repeats
        if repeat_count >= required_count:
            yield Repetition(match.start(), len(ngram), repeat_count)


def _encode_as_string(tokens: list[int]) -> str:
    return "".join(map(chr, tokens))
