"""Tag projection: inserts a sentence's inline tags and special whitespace into its translation.

The model translates plain text. Word alignment then decides which target words each element wraps.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter

import numpy as np
import regex

from dragoman.arrays import Float32Array
from dragoman.bundle.tokenizer import Span
from dragoman.text.edit_buffer import TextEdit
from dragoman.text.markup.tag_tree import TagNode
from dragoman.text.postprocess.compounds import (
    find_compound_owner,
    find_compounds,
    select_content_word,
    split_compound_span,
)
from dragoman.text.postprocess.word_alignment import WordAligner

# Replaces the scores of a word once it is in an element's span, so that no sibling selects it.
ASSIGNED_WORD_SCORE = -1e6
MIN_UNASSIGNED_WORD_SCORE = ASSIGNED_WORD_SCORE / 2
# Subtracted from an element's score for a word if a sibling's score for that word is higher.
SIBLING_CONFLICT_PENALTY = 0.5
MAX_ELEMENTS_PER_WORD = 2  # Two can share a compound. Any further element gets an empty span.
# The rest of a hyphenated word, which may be empty: "-Text" in "Mail-Text".
HYPHENATED_SUFFIX = regex.compile(r"(?:-\w++)*+")


def project_tags(root: TagNode, target_length: int, aligner: WordAligner) -> Iterator[TextEdit]:
    """Yield insertions, in document order, of all the tags under `root` into the translation.

    Each element wraps one contiguous span, which is inside its parent's and disjoint from its
    siblings', so the result is always well nested. `target_length` is in characters.
    """
    # Holds the nodes that are yet to be opened, and the closing tags of those that are open.
    stack: list[TextEdit | tuple[TagNode, Span]] = [(root, (0, target_length))]
    while stack:
        item = stack.pop()
        if isinstance(item, TextEdit):
            yield item
            continue
        node, (start, end) = item
        yield TextEdit(start, start, node.opening_tag)
        stack.append(TextEdit(end, end, node.closing_tag))
        stack.extend(reversed(_project_children(node, (start, end), aligner)))


def project_whitespace(
    special_whitespace: Sequence[tuple[int, str]], source_text: str, target_text: str
) -> Iterator[TextEdit]:
    """Yield edits that replace spaces of `target_text` with the source's line breaks and entities.

    Each replaces the space nearest to its relative position in the source. An entity such as
    "&nbsp;" prefers a space after the word that it followed, if the translation has that word.
    When no space is left, the whitespace is appended.

    Args:
        special_whitespace: Pairs of an offset in `source_text` and the original whitespace there.
        source_text: The model's input.
        target_text: Its translation.
    """
    space_offsets = [offset for offset, character in enumerate(target_text) if character == " "]
    for source_offset, group in groupby(special_whitespace, key=itemgetter(0)):
        whitespace = "".join(text for _, text in group)
        if not space_offsets:
            yield TextEdit(len(target_text), len(target_text), whitespace)
            continue
        previous_word = source_text[:source_offset].rpartition(" ")[2]
        anchored_offsets = []
        if previous_word and whitespace.startswith("&"):
            anchored_offsets = [
                offset for offset in space_offsets if target_text.endswith(previous_word, 0, offset)
            ]
        scaled_offset = source_offset * len(target_text) / len(source_text)
        nearest_offset = min(
            anchored_offsets or space_offsets, key=lambda offset: abs(offset - scaled_offset)
        )
        space_offsets.remove(nearest_offset)
        yield TextEdit(nearest_offset, nearest_offset + 1, whitespace)


def _project_children(
    parent: TagNode, parent_span: Span, aligner: WordAligner
) -> list[tuple[TagNode, Span]]:
    """Return the children of `parent` with their spans within `parent_span`, in target order."""
    children = parent.children
    if not children:
        return []
    target_spans = _assign_word_spans(parent, parent_span, aligner)

    # An element that opened in an earlier sentence must start at the start of the parent, and one
    # that closes in a later sentence must end at its end. The others are clamped to what remains.
    start, end = parent_span
    leading = []
    if not children[0].opening_tag:
        _, start = target_spans.pop(children[0], (start, start))
        leading.append((children[0], (parent_span[0], start)))
        children = children[1:]
    trailing = []
    if children and not children[-1].closing_tag and not children[-1].is_zero_width:
        child_start, _ = target_spans.pop(children[-1], (end, end))
        end = max(start, child_start)
        trailing.append((children[-1], (end, parent_span[1])))
        children = children[:-1]

    middle = []
    for child in children:
        if child in target_spans and not child.is_anchored_to_previous_word:
            child_start, child_end = target_spans[child]
        else:
            child_start = _project_point(child, parent, parent_span, target_spans, aligner)
            child_end = child_start
        clamped_span = min(max(start, child_start), end), min(max(start, child_end), end)
        middle.append((child, clamped_span))
    return leading + sorted(middle, key=itemgetter(1)) + trailing


def _assign_word_spans(
    parent: TagNode, parent_span: Span, aligner: WordAligner
) -> dict[TagNode, Span]:
    """Assign disjoint spans of target words within `parent_span` to the children of `parent`.

    The assignment is greedy: compounds first, and then the children in order of their best score.
    The result omits a child that contains no source token, or for which no target word is left.
    """
    source = aligner.source_words
    target = aligner.target_words
    word_indices = target.get_overlapping_indices(*parent_span)
    nodes = [
        node for node in parent.children if source.get_overlapping_indices(node.start, node.end)
    ]
    if not word_indices or not nodes:
        return {}
    if len(nodes) == 1:
        child_indices = source.get_overlapping_indices(nodes[0].start, nodes[0].end)
        if child_indices == source.get_overlapping_indices(parent.start, parent.end):
            return {nodes[0]: parent_span}

    nodes = nodes[: MAX_ELEMENTS_PER_WORD * len(word_indices)]
    window = slice(word_indices.start, word_indices.stop)
    # [node, column], where a column is an index into `word_indices`.
    scores = np.array(
        [aligner.compute_alignment_scores((node.start, node.end))[window] for node in nodes]
    )
    scores -= SIBLING_CONFLICT_PENALTY * (scores < scores.max(0))

    target_spans: dict[TagNode, Span] = {}
    for first, second, compound_index in find_compounds(nodes, word_indices, aligner):
        target_spans[first] = target.get_span(compound_index)
        split_compound_span(second, first, target_spans, aligner)
        scores[:, compound_index - word_indices.start] = ASSIGNED_WORD_SCORE

    for row in np.argsort(-scores.max(1), kind="stable"):
        node = nodes[row]
        if node in target_spans:
            continue
        word_index = _select_unassigned_word(node, scores[row], word_indices, target_spans, aligner)
        if owner := find_compound_owner(node, word_index, target_spans, aligner):
            split_compound_span(node, owner, target_spans, aligner)
        elif word_index is not None:
            # Extend the span in both directions, as far as maximizes its total score.
            column = word_index - word_indices.start
            first_column = column - _find_max_sum_prefix_length(scores[row, :column][::-1])
            last_column = column + _find_max_sum_prefix_length(scores[row, column + 1 :])
            scores[:, first_column : last_column + 1] = ASSIGNED_WORD_SCORE
            start = target.starts[word_indices[first_column]]
            end = target.ends[word_indices[last_column]]
            target_spans[node] = start, end
    return target_spans


def _select_unassigned_word(
    node: TagNode,
    scores: Float32Array,
    word_indices: range,
    target_spans: dict[TagNode, Span],
    aligner: WordAligner,
) -> int | None:
    """Return the best of `word_indices` for `node` that no sibling has, or None.

    `scores` has one entry for each of `word_indices`.
    """
    eligible_scores = scores
    if aligner.source_words.has_word(node.start, node.end):  # Then punctuation is not eligible.
        is_word = aligner.target_words.is_word[word_indices.start : word_indices.stop]
        eligible_scores = np.where(is_word, scores, ASSIGNED_WORD_SCORE)
    best_column = int(eligible_scores.argmax())
    if scores[best_column] <= MIN_UNASSIGNED_WORD_SCORE:
        return None
    best_index = word_indices[best_column]
    if not target_spans:
        return best_index
    unassigned_indices = [
        word_indices[column]
        for column in np.argsort(-scores, kind="stable")
        if scores[column] > MIN_UNASSIGNED_WORD_SCORE
    ]
    return select_content_word(node, best_index, unassigned_indices, target_spans, aligner)


def _find_max_sum_prefix_length(scores: Float32Array) -> int:
    """Return the length, possibly 0, of the prefix of `scores` with the greatest sum."""
    return int(np.append(0, scores.cumsum()).argmax())


def _project_point(
    node: TagNode,
    parent: TagNode,
    parent_span: Span,
    target_spans: dict[TagNode, Span],
    aligner: WordAligner,
) -> int:
    """Return the target offset of a node that wraps no words. It is inside no sibling's span."""
    if node.is_anchored_to_previous_word:
        offset = _find_trailing_offset(node.start, parent, parent_span, aligner)
    else:
        offset = _find_leading_offset(node.start, parent, parent_span, aligner)
    for sibling_start, sibling_end in target_spans.values():
        if sibling_start < offset < sibling_end:
            return sibling_end if node.is_anchored_to_previous_word else sibling_start
    return offset


def _find_leading_offset(
    source_offset: int, parent: TagNode, parent_span: Span, aligner: WordAligner
) -> int:
    """Return the start of the target word that translates the source word after `source_offset`.

    A point at either edge of `parent` stays at that edge of `parent_span`.
    """
    following_indices = aligner.source_words.get_overlapping_indices(source_offset, parent.end)
    if not following_indices or not aligner.target_words:
        return parent_span[1]
    if not aligner.source_words.get_overlapping_indices(parent.start, source_offset):
        return parent_span[0]
    return aligner.target_words.starts[aligner.find_best_target_index(following_indices[0])]


def _find_trailing_offset(
    source_offset: int, parent: TagNode, parent_span: Span, aligner: WordAligner
) -> int:
    """Return the end of the target word that translates the source word before `source_offset`.

    A point after the last word of `parent` stays after the last word of `parent_span`.
    """
    source = aligner.source_words
    target = aligner.target_words
    preceding_indices = source.get_overlapping_indices(parent.start, source_offset)
    candidates = [
        index for index in target.get_overlapping_indices(*parent_span) if target.is_word[index]
    ]
    if not preceding_indices or not candidates:
        return parent_span[1]
    if not source.has_word(source_offset, parent.end):
        return target.ends[candidates[-1]]
    scores = aligner.compute_alignment_scores(source.get_span(preceding_indices[-1]))
    end = target.ends[candidates[int(scores[candidates].argmax())]]
    suffix = HYPHENATED_SUFFIX.match(target.text, end)
    return suffix.end() if suffix else end
