"""Undoes preprocessing in a translation: masking, truecasing, normalization and unescaping.

Each function takes the translation so far and its source segment, and yields edits of that text.
"""

import re
from collections.abc import Iterator
from itertools import islice

from dragoman.text.edit_buffer import TextEdit
from dragoman.text.postprocess.placeholders import SENTINEL_PATTERN, get_placeholder_span
from dragoman.text.preprocess.segment import PreprocessedSegment, capitalize_term

HTML_ESCAPES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
# Maps a normalized form to the typographic characters that it may have replaced, preferred first.
TYPOGRAPHIC_REPLACEMENTS = {
    re.compile(r"\.\.\."): "…",
    # A hyphen or an en dash between spaces, as in "go - now", for an em dash or an en dash.
    re.compile(r"(?<= )[-\u2013](?= )"): "—\u2013",
}
# "And" between spaces, in English, German, French or Romanian: "Salz und Öl".
AND_CONJUNCTION = re.compile(r"(?<= )(?:and|und|et|și)(?= )")


def restore_facts(text: str, segment: PreprocessedSegment) -> Iterator[TextEdit]:
    """Replace the sentinels of masked facts, so that the facts can be verified in context."""
    for match in SENTINEL_PATTERN.finditer(text):
        placeholder_span = get_placeholder_span(match, segment)
        if placeholder_span.is_fact:
            yield TextEdit(*match.span(), placeholder_span.target_text)


def restore_placeholder_spans(text: str, segment: PreprocessedSegment) -> Iterator[TextEdit]:
    """Replace each sentinel with its span. A sentence-initial glossary term is capitalized."""
    for match in SENTINEL_PATTERN.finditer(text):
        placeholder_span = get_placeholder_span(match, segment)
        replacement = placeholder_span.target_text
        starts_sentence = match.start() == 0 and segment.normalized_text[0].isupper()
        if placeholder_span.is_translated and starts_sentence:
            replacement = capitalize_term(replacement)
        yield TextEdit(*match.span(), replacement)


def restore_case_and_spacing(text: str, segment: PreprocessedSegment) -> Iterator[TextEdit]:
    """Undo the side effects of truecasing and masking.

    This restores the upper case of a copied name or acronym ("Nasa" for "NASA"), removes a period
    that duplicates the last character of a placeholder span, and removes the spaces that masking
    put between a span and an adjacent word ("file%s").
    """
    source_text = segment.normalized_text
    if text != source_text and source_text.isupper() and text.upper() == source_text:
        yield TextEdit(0, len(text), source_text)
        return

    is_final_period_masked = source_text.endswith(".") and not segment.text.endswith(".")
    if is_final_period_masked and SENTINEL_PATTERN.match(text[-2:-1]) and text.endswith("."):
        yield TextEdit(len(text) - 1, len(text), "")

    if not segment.placeholder_spans:
        return
    space_offsets = set()  # Two sentinels may share one space.
    for match in SENTINEL_PATTERN.finditer(text):
        joins_previous_word, joins_next_word = get_placeholder_span(match, segment).word_adjacency
        if joins_previous_word and text.endswith(" ", 0, match.start()):
            space_offsets.add(match.start() - 1)
        if joins_next_word and text.startswith(" ", match.end()):
            space_offsets.add(match.end())
    for offset in space_offsets:
        yield TextEdit(offset, offset + 1, "")


def restore_typography(text: str, segment: PreprocessedSegment) -> Iterator[TextEdit]:
    """Restore normalized ellipses and dashes, and in HTML each "&" that the model spelled out."""
    start, end = segment.source_span
    entity_characters = "".join(entity.rendered_text for entity in segment.entities)
    source_characters = segment.block.source_text[start:end] + entity_characters
    for pattern, characters in TYPOGRAPHIC_REPLACEMENTS.items():
        for character in characters:
            if character in source_characters and character not in segment.text:
                for match in pattern.finditer(text):
                    yield TextEdit(*match.span(), character)
                break

    if segment.is_html:
        missing_ampersand_count = max(0, segment.text.count(" & ") - text.count("&"))
        for match in islice(AND_CONJUNCTION.finditer(text), missing_ampersand_count):
            yield TextEdit(*match.span(), "&")


def escape_html(text: str, segment: PreprocessedSegment) -> Iterator[TextEdit]:
    """Escape &, < and >. A character that is an entity in the source becomes that same entity."""
    source_entities = {
        entity.rendered_text: segment.block.source_text[entity.start : entity.end]
        for entity in segment.entities
    }
    escapes = HTML_ESCAPES | {
        character: entity
        for character, entity in source_entities.items()
        if entity.endswith(";") and character.strip()
    }
    for offset, character in enumerate(text):
        if character not in escapes:
            continue
        # `restore_placeholder_spans` and `escape_quotes` edit these, and edits must not overlap.
        if SENTINEL_PATTERN.match(character) or character in segment.block.escaped_quotes:
            continue
        yield TextEdit(offset, offset + 1, escapes[character])


def escape_quotes(text: str, segment: PreprocessedSegment) -> Iterator[TextEdit]:
    """Put a backslash before each quotation mark that the source escapes with one."""
    for offset, character in enumerate(text):
        if character in segment.block.escaped_quotes:
            yield TextEdit(offset, offset + 1, f"\\{character}")
