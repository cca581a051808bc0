"""The output of the plain text and HTML parsers: blocks of running text, and their markup."""

from enum import Enum, auto
from typing import NamedTuple

from dragoman.config.limits import MAX_MARKUP_DEPTH, MAX_MARKUP_TOKENS
from dragoman.errors import InvalidArgument
from dragoman.text.edit_buffer import EditBuffer, TextEdit

OBJECT_REPLACEMENT_CHARACTER = "\N{OBJECT REPLACEMENT CHARACTER}"
# A start or end tag of one of these HTML elements ends a block.
BLOCK_ELEMENTS = frozenset(
    """address area article aside base blockquote body br button caption center col colgroup
    datalist dd details dialog dir div dl dt fieldset figcaption figure footer form frame frameset
    h1 h2 h3 h4 h5 h6 head header hgroup hr html iframe label legend li link listing main menu meta
    nav noembed noframes noscript ol optgroup option p plaintext pre script search section select
    style summary table tbody td template textarea tfoot th thead title tr ul xmp""".split()  # noqa: SIM905
)


class MarkupType(Enum):
    """The role of a markup token in its sentence."""

    OPEN = auto()  # Starts an inline element: <b>, or Markdown's **.
    CLOSE = auto()
    ZERO_WIDTH = auto()  # Is not a word of the sentence: an image, a comment.
    TRAILING_ZERO_WIDTH = auto()  # The same, but anchored to the preceding word: an emoji.
    INLINE_OBJECT = auto()  # Acts as one untranslated word: a whole <code> element.
    ENTITY = auto()  # An HTML character reference, or a bare "<".
    SOFT_LINE_BREAK = auto()  # A line break that only wraps a paragraph.


class MarkupToken(NamedTuple):
    """A span of the source text that is markup."""

    start: int
    end: int
    type: MarkupType
    rendered_text: str = ""  # What replaces it in the normalized text: "&" for "&amp;".
    opening_tag_start: int = -1  # For a CLOSE token: the `start` of its OPEN token.


class TextBlock(NamedTuple):
    """A span of the source text, such as a paragraph or a table cell, that no sentence crosses."""

    start: int
    end: int
    markup_tokens: list[MarkupToken]  # Sorted and disjoint.
    escaped_quotes: frozenset[str] = frozenset()  # Always written with a backslash in the text.


def create_inline_object(start: int, end: int) -> MarkupToken:
    return MarkupToken(start, end, MarkupType.INLINE_OBJECT, OBJECT_REPLACEMENT_CHARACTER)


def render_block(text: str, block: TextBlock) -> EditBuffer:
    """Return `block` of `text` with each markup token replaced by its `rendered_text`."""
    buffer = EditBuffer(text[block.start : block.end])
    buffer.apply_edits(
        TextEdit(token.start - block.start, token.end - block.start, token.rendered_text)
        for token in block.markup_tokens
    )
    return buffer


def check_markup_count(text: str) -> None:
    """Raise InvalidArgument, without a field, if `text` may exceed MAX_MARKUP_TOKENS."""
    if text.count("<") + text.count("&") > MAX_MARKUP_TOKENS:
        raise InvalidArgument(
            f"the text has over {MAX_MARKUP_TOKENS} tags and entities (< and &), which is the limit"
        )


def check_nesting_depth(depth: int) -> None:
    """Raise InvalidArgument, without a field, if `depth` exceeds MAX_MARKUP_DEPTH."""
    if depth > MAX_MARKUP_DEPTH:
        raise InvalidArgument(
            f"the text has tags nested over {MAX_MARKUP_DEPTH} deep, which is the limit"
        )
