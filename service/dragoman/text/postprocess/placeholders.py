"""Placeholder repair: makes an output contain each placeholder of its segment exactly once.

A placeholder is "<x0>" or "X1", depending on the model's vocabulary. This module replaces it with a
sentinel: one private-use character, which encodes an index into `segment.placeholder_spans`. The
later steps therefore need not know the model's placeholder syntax.
"""

import re
from collections.abc import Callable, Iterator, Sequence

from dragoman.text.edit_buffer import EditBuffer, TextEdit
from dragoman.text.patterns.protected_spans import UNNUMBERED_FORMAT_SPECIFIER
from dragoman.text.postprocess.word_alignment import WordAligner
from dragoman.text.preprocess.segment import PlaceholderSpan, PreprocessedSegment

FIRST_SENTINEL_CODE_POINT = 0xE000
# One character of Unicode's Private Use Area.
SENTINEL_PATTERN = re.compile("[\ue000-\uf8ff]")
# A placeholder, in group 1, and any space before it: " <x0>", "X12".
PLACEHOLDER_PATTERN = re.compile(r" ?(<x\d>|X\d+)")


def build_source_with_sentinels(segment: PreprocessedSegment) -> str:
    """Return `segment.text` with sentinels for placeholders, padded so that no offset changes."""
    if not segment.placeholder_spans:
        return segment.text
    edits = []
    for index, placeholder_span in enumerate(segment.placeholder_spans):
        start = placeholder_span.placeholder_offset
        length = len(placeholder_span.placeholder)
        edits.append(TextEdit(start, start + length, _get_sentinel(index).ljust(length)))
    edit_buffer = EditBuffer(segment.text)
    edit_buffer.apply_edits(edits)
    return edit_buffer.text


def get_placeholder_span(
    sentinel_match: re.Match[str], segment: PreprocessedSegment
) -> PlaceholderSpan:
    """Return the placeholder span that a match of SENTINEL_PATTERN refers to."""
    return segment.placeholder_spans[ord(sentinel_match[0]) - FIRST_SENTINEL_CODE_POINT]


def replace_placeholders_with_sentinels(
    edit_buffer: EditBuffer, segment: PreprocessedSegment, build_aligner: Callable[[], WordAligner]
) -> bool:
    """Edit the output so that it has one sentinel for each placeholder span, and no placeholders.

    Args:
        edit_buffer: The model's output, which is edited in place.
        segment: Its source.
        build_aligner: Returns an aligner for the text that `edit_buffer` has at that time. It is
            called only if a missing placeholder has to be inserted.

    Returns:
        Whether the model omitted, duplicated or invented a placeholder, or changed the order of
        unnumbered format specifiers.
    """
    missing_indices = {
        span.placeholder: index for index, span in enumerate(segment.placeholder_spans)
    }
    edits = []
    extra_matches = []
    for match in PLACEHOLDER_PATTERN.finditer(edit_buffer.text):
        if match[1] in missing_indices:
            edits.append(TextEdit(*match.span(1), _get_sentinel(missing_indices.pop(match[1]))))
        elif _is_placeholder(match[1], segment):
            extra_matches.append(match)
    has_mismatch = bool(missing_indices or extra_matches)

    # A duplicated or invented placeholder most likely replaces one that is missing.
    for match in extra_matches:
        if missing_indices:
            first_missing_index = missing_indices.pop(next(iter(missing_indices)))
            edits.append(TextEdit(*match.span(1), _get_sentinel(first_missing_index)))
        else:
            edits.append(TextEdit(*match.span(), ""))
    edit_buffer.apply_edits(edits)
    if edit_buffer.text.startswith(" "):
        edit_buffer.apply_edits([TextEdit(0, 1, "")])

    if missing_indices:
        span_indices = list(missing_indices.values())
        edit_buffer.apply_edits(_insert_sentinels(span_indices, segment, build_aligner()))
    is_reordered = edit_buffer.apply_edits(_restore_specifier_order(edit_buffer.text, segment))
    return has_mismatch or is_reordered


def _is_placeholder(word: str, segment: PreprocessedSegment) -> bool:
    """Return whether a match of PLACEHOLDER_PATTERN is one, and not a name as in "BMW X5"."""
    if word.startswith("<"):
        return True
    placeholders = [
        span.placeholder for span in segment.placeholder_spans if span.placeholder[0] == "X"
    ]
    return word in placeholders or (bool(placeholders) and word not in segment.text)


def _insert_sentinels(
    span_indices: Sequence[int], segment: PreprocessedSegment, aligner: WordAligner
) -> Iterator[TextEdit]:
    """Insert each sentinel before the translation of the source word that follows its placeholder.

    One that precedes every source word goes at the start, and one that follows every source word
    goes before the final punctuation.
    """
    source = aligner.source_words
    target = aligner.target_words
    for span_index in span_indices:
        sentinel = _get_sentinel(span_index)
        source_offset = segment.placeholder_spans[span_index].placeholder_offset
        source_index = source.get_overlapping_indices(source_offset, source_offset + 1).start
        following_indices = [
            index for index in range(source_index + 1, len(source)) if source.is_word[index]
        ]
        if not following_indices or not target:
            offset = len(target.text.rstrip(".!?:;, "))
            yield TextEdit(offset, offset, f" {sentinel}" if offset else sentinel)
        elif not source.is_word[:source_index].any():
            yield TextEdit(0, 0, f"{sentinel} ")
        else:
            offset = target.starts[aligner.find_best_target_index(following_indices[0])]
            separator = " " if target.text[:offset][-1:].isalnum() else ""
            yield TextEdit(offset, offset, f"{separator}{sentinel} ")


def _restore_specifier_order(text: str, segment: PreprocessedSegment) -> Iterator[TextEdit]:
    """Restore the source order of specifiers such as %s and {}, whose arguments are positional."""
    matches = [
        match
        for match in SENTINEL_PATTERN.finditer(text)
        if UNNUMBERED_FORMAT_SPECIFIER.search(get_placeholder_span(match, segment).target_text)
    ]
    sorted_sentinels = sorted(match[0] for match in matches)
    for match, sentinel in zip(matches, sorted_sentinels, strict=True):
        if sentinel != match[0]:
            yield TextEdit(*match.span(), sentinel)


def _get_sentinel(span_index: int) -> str:
    return chr(FIRST_SENTINEL_CODE_POINT + span_index)
