"""Tag projection for two elements whose words become one compound in the translation.

For example, "<a>kitchen</a> <b>door</b>" becomes "<a>Küchen</a><b>tür</b>". Throughout,
`target_spans` maps the siblings that are already projected to their spans in the translation.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise

import regex

from dragoman.bundle.tokenizer import Span
from dragoman.text.linguistics.word_lists import FUNCTION_WORDS
from dragoman.text.markup.tag_tree import TagNode
from dragoman.text.postprocess.word_alignment import WordAligner

MIN_PART_LENGTH = 3  # Letters on each side of the boundary.
MAX_INFLECTION_LENGTH = 2  # Letters by which a part may differ from the word in isolation.
MAX_SUFFIX_LENGTH = 3  # Letters after a stem that are a suffix, and not a second word.
# An n or s that joins the parts of a German compound, and cannot start the second part because of
# the consonant after it: the n of "Küchentür", the s of "Weihnachtsbaum".
LINKING_LETTER = regex.compile(r"n(?=[b-df-hj-np-tv-xz])|s(?=[bdfgjlmnrsvwz])")
MIN_EVIDENCE = 0.1  # Below this, attention and spelling do not link a word to an element.
MIN_COMPOUND_LENGTH = 7  # Letters of a word that may be a compound.
MIN_ASSUMED_COMPOUND_LENGTH = 11  # Letters of a word that is assumed to be one without evidence.


def find_compounds(
    siblings: Sequence[TagNode], word_indices: range, aligner: WordAligner
) -> Iterator[tuple[TagNode, TagNode, int]]:
    """Yield each two consecutive `siblings` that translate to one word, and that word's index.

    Only the target words in `word_indices` are considered. No node or word is yielded twice.
    """
    used_nodes: set[TagNode] = set()
    used_word_indices: set[int] = set()
    for first, second in pairwise(siblings):
        source_span = first.start, second.end
        candidates = [
            index
            for index in aligner.find_compound_candidates(source_span)
            if index in word_indices
            and index not in used_word_indices
            and _may_be_compound(index, aligner)
        ]
        if first in used_nodes or not candidates:
            continue
        scores = aligner.compute_alignment_scores(source_span)
        word_index = candidates[int(scores[candidates].argmax())]
        if not any(_has_separate_word(node, word_index, aligner) for node in (first, second)):
            used_nodes.add(second)
            used_word_indices.add(word_index)
            yield first, second, word_index


def select_content_word(
    node: TagNode,
    best_word_index: int,
    unassigned_word_indices: Sequence[int],
    target_spans: dict[TagNode, Span],
    aligner: WordAligner,
) -> int | None:
    """Return `best_word_index`, unless it is a function word left over by an adjacent sibling.

    In that case, return the first content word in `unassigned_word_indices` that has evidence for
    `node`, or None if there is none.
    """
    source_span = node.start, node.end
    if not _is_category_mismatch(source_span, best_word_index, aligner):
        return best_word_index
    if aligner.compute_spelling_similarity(source_span)[best_word_index]:
        return best_word_index
    if not any(_are_adjacent(node, sibling, aligner) for sibling in target_spans):
        return best_word_index
    evidence = aligner.compute_evidence(source_span)
    target_forms = aligner.target_words.normalized_forms
    for index in unassigned_word_indices:
        if evidence[index] > MIN_EVIDENCE and target_forms[index] not in FUNCTION_WORDS:
            return index
    return None


def find_compound_owner(
    node: TagNode,
    unassigned_word_index: int | None,
    target_spans: dict[TagNode, Span],
    aligner: WordAligner,
) -> TagNode | None:
    """Return the sibling in `target_spans` whose span also contains the translation of `node`.

    Return None if there is none, or if `unassigned_word_index`, the best word that is in no
    sibling's span, is the better match.
    """
    if not target_spans:
        return None
    source_span = node.start, node.end
    evidence = aligner.compute_evidence(source_span)
    unassigned_evidence = 0.0
    if unassigned_word_index is not None:
        if aligner.compute_spelling_similarity(source_span)[unassigned_word_index]:
            return None
        unassigned_evidence = evidence[unassigned_word_index]

    owner = None
    best_evidence = max(MIN_EVIDENCE, unassigned_evidence)
    for sibling, target_span in target_spans.items():
        for index in aligner.target_words.get_overlapping_indices(*target_span):
            if evidence[index] > best_evidence and _may_be_compound(index, aligner):
                owner = sibling
                best_evidence = evidence[index]
    if owner or unassigned_evidence > MIN_EVIDENCE:
        return owner

    # No word has evidence. Use an adjacent sibling if it is one long word, or if no word is left.
    for sibling, (start, end) in target_spans.items():
        indices = aligner.target_words.get_overlapping_indices(start, end)
        is_long = end - start >= MIN_ASSUMED_COMPOUND_LENGTH
        is_compound = is_long and len(indices) == 1 and _may_be_compound(indices[0], aligner)
        if (is_compound or unassigned_word_index is None) and _are_adjacent(node, sibling, aligner):
            return sibling
    return None


def split_compound_span(
    node: TagNode, owner: TagNode, target_spans: dict[TagNode, Span], aligner: WordAligner
) -> None:
    """Divide `target_spans[owner]` between `owner` and `node`, in place.

    If the boundary within the compound is unknown, `node` gets an empty span beside it.
    """
    first, second = (node, owner) if node.start < owner.start else (owner, node)
    owner_start, owner_end = target_spans[owner]
    part_spans = _split_compound(
        aligner.target_words.text,
        (owner_start, owner_end),
        first_forms=aligner.get_candidate_forms((first.start, first.end)),
        second_forms=aligner.get_candidate_forms((second.start, second.end)),
    )
    if part_spans:
        target_spans[first], target_spans[second] = part_spans
    else:
        offset = owner_start if node is first else owner_end
        target_spans[node] = offset, offset


def _is_category_mismatch(source_span: Span, word_index: int, aligner: WordAligner) -> bool:
    """Return whether the target word is a function word and `source_span` contains none."""
    if aligner.target_words.normalized_forms[word_index] not in FUNCTION_WORDS:
        return False
    return FUNCTION_WORDS.isdisjoint(aligner.source_words.get_overlapping_forms(*source_span))


def _are_adjacent(first: TagNode, second: TagNode, aligner: WordAligner) -> bool:
    """Return whether no source token is between the two nodes, in either order."""
    gap_start = min(first.end, second.end)
    gap_end = max(first.start, second.start)
    return not aligner.source_words.get_overlapping_indices(gap_start, gap_end)


def _may_be_compound(word_index: int, aligner: WordAligner) -> bool:
    """Return whether the target word is long, and is not an adjective before a capitalized noun."""
    text = aligner.target_words.text
    start, end = aligner.target_words.get_span(word_index)
    is_adjective = text[start:end].islower() and text[end : end + 2].istitle()
    return end - start >= MIN_COMPOUND_LENGTH and not is_adjective


def _has_separate_word(node: TagNode, compound_index: int, aligner: WordAligner) -> bool:
    """Return whether `node` is spelled like a neighbor of the compound, and not like it."""
    similarity = aligner.compute_spelling_similarity((node.start, node.end))
    neighbor_indices = [
        index for index in (compound_index - 1, compound_index + 1) if 0 <= index < len(similarity)
    ]
    return bool(similarity[neighbor_indices].any()) and not similarity[compound_index]


def _split_compound(
    text: str, span: Span, first_forms: Collection[str], second_forms: Collection[str]
) -> tuple[Span, Span] | None:
    """Return the parts of `span` for the first and the second element, or None if unknown.

    `first_forms` and `second_forms` are the case-folded words that each element may appear as.
    """
    start, end = span
    word = text[start:end]
    first_stem = _find_stem(word, first_forms)
    second_stem = _find_stem(word, second_forms)
    if first_stem and second_stem:
        is_reversed = second_stem[0] < first_stem[0]
        boundary = max(first_stem[0], second_stem[0])
    elif stem := first_stem or second_stem:
        stem_start, stem_end = stem
        if stem_start == 0:
            is_reversed = first_stem is None
            boundary = _skip_linking_letter(word, stem_end)
            if len(word) - boundary <= MAX_SUFFIX_LENGTH:
                return None
        else:
            is_reversed = second_stem is None
            boundary = stem_start
    else:
        return None
    if not MIN_PART_LENGTH <= boundary <= len(word) - MIN_PART_LENGTH:
        return None
    left_span = start, start + len(word[:boundary].rstrip())
    right_span = end - len(word[boundary:].lstrip()), end
    return (right_span, left_span) if is_reversed else (left_span, right_span)


def _skip_linking_letter(word: str, offset: int) -> int:
    return offset + 1 if LINKING_LETTER.match(word, offset) else offset


def _find_stem(word: str, forms: Collection[str]) -> Span | None:
    """Return the span in `word` of the longest of `forms`, which may lack its inflection."""
    stems = {
        form[: len(form) - removed_count]
        for form in forms
        for removed_count in range(MAX_INFLECTION_LENGTH + 1)
        # A shortened form must be one letter longer than a complete one.
        if len(form) - removed_count >= (MIN_PART_LENGTH + 1 if removed_count else MIN_PART_LENGTH)
    }
    for stem in sorted(stems, key=lambda stem: (-len(stem), stem)):
        # Full case folding matches "ss" with "ß".
        if match := regex.search(regex.escape(stem), word, regex.IGNORECASE | regex.FULLCASE):
            return match.span()
    return None
