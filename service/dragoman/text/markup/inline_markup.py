"""Parses inline markup in plain text: tags, Markdown emphasis and links, and LaTeX commands."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from operator import attrgetter

import regex

from dragoman.cancellation import raise_if_cancelled
from dragoman.text.markup.tokens import (
    BLOCK_ELEMENTS,
    MarkupToken,
    MarkupType,
    TextBlock,
    create_inline_object,
)
from dragoman.text.patterns.backslash_syntax import (
    BRACE_CONTENT,
    LATEX_TEXT_COMMAND,
    WHITESPACE_ESCAPE,
)
from dragoman.text.patterns.protected_spans import MARKUP_TAG, PROTECTED_SPAN_PATTERN

# Text without a match has no inline markup.
MARKUP_PREFILTER = regex.compile(r"[<*_~\\]|\]\(")
# The alternatives, in order:
# - code: a whole element whose content is not translated, such as "<code>x = 1</code>"
# - tag: any other tag, or a run of whitespace escapes, such as a literal "\r\n"
# - open and close: the "\emph{" and the "}" of a LaTeX text command
# - open and close: the delimiters of Markdown emphasis, such as "**bold**" or "~~old~~"
# - open and close: the "[" and the "](url)" of a Markdown link or image
# - a protected span is skipped, so that the underscores of "max_row_count" are not emphasis
# - stray: a delimiter that starts nothing. Ruling that out is slow, so it ends a search, which
#   lets the caller be cancelled
# The group `close` is captured in a lookahead, so the search continues inside the pair.
INLINE_MARKUP = regex.compile(
    rf"""(?P<code> <(?P<element> code | kbd | pre | script | style | sub | sup ) \b [^<>]*+ >
        [^<]*+ </(?P=element)> )
    | (?P<tag> {MARKUP_TAG} | (?: {WHITESPACE_ESCAPE} )++ )
    | (?P<open> {LATEX_TEXT_COMMAND} ) (?= {BRACE_CONTENT} (?P<close> \}} ) )
    | (?<![\w*~]) (?P<open> \*{{1,3}}+ | __(?=[^\W_]++\ ) | _(?!_) | ~~ ) (?=[\w"“{{%`[])
        (?= (?: [^*~_]++ | (?<=\w)_(?=[^\W_]) | (?!(?P=open))[*_] ){{1,20}}+
            (?<=\S) (?P<close> (?P=open) ) (?![\w*~]) )
    | (?P<open> !?\[ ) (?= [^][]++ (?P<close> \]\( (?: [^()]++ | \([^()]*+\) )*+ \) ) )
    | (?: {PROTECTED_SPAN_PATTERN.pattern} ) (*SKIP) (*FAIL)
    | (?P<stray> [*_~<{{\[] )""",
    regex.VERBOSE,
)
# Captures the "xliff:g" of "</xliff:g>".
TAG_NAME = regex.compile(r"</?([\w:.-]+)")


def parse_inline_markup(text: str, blocks: Iterable[TextBlock]) -> Iterable[TextBlock]:
    """Add their inline markup to `blocks`, and split them at block tags and whitespace escapes."""
    if not MARKUP_PREFILTER.search(text):
        return blocks
    blocks = [block._replace(markup_tokens=list(_find_tokens(text, block))) for block in blocks]
    # Tags are paired across blocks, as an element may span several lines.
    tags = [
        token
        for block in blocks
        for token in block.markup_tokens
        if token.type is MarkupType.ZERO_WIDTH
    ]
    opening_tag_starts = _pair_tags(text, tags)
    return (part for block in blocks for part in _resolve_tags(text, block, opening_tag_starts))


def _find_tokens(text: str, block: TextBlock) -> Iterator[MarkupToken]:
    """Yield the markup tokens of `block` in order. Tags are ZERO_WIDTH until `_resolve_tags`.

    A token that starts inside another is dropped, such as a line break inside a tag.
    """
    tokens: list[MarkupToken] = []
    for match in INLINE_MARKUP.finditer(text, block.start, block.end):
        raise_if_cancelled()
        start, end = match.span()
        if match["open"]:
            close_span = match.span("close")
            tokens.append(MarkupToken(start, end, MarkupType.OPEN))
            tokens.append(MarkupToken(*close_span, MarkupType.CLOSE, opening_tag_start=start))
        elif match["tag"]:
            tokens.append(MarkupToken(start, end, MarkupType.ZERO_WIDTH))
        elif not match["stray"]:
            tokens.append(create_inline_object(start, end))
    cursor = block.start
    for token in sorted(tokens + block.markup_tokens, key=attrgetter("start")):
        if token.start >= cursor:
            yield token
            cursor = token.end


def _pair_tags(text: str, tags: list[MarkupToken]) -> dict[int, int]:
    """Map the start of each paired tag, opening or closing, to the start of the opening tag."""
    unclosed_starts_by_name: dict[str, list[int]] = defaultdict(list)
    opening_tag_starts = {}
    for tag in tags:
        unclosed_starts = unclosed_starts_by_name[_get_tag_name(text, tag)]
        is_closing = text[tag.start + 1] == "/"
        is_self_closing = text[tag.end - 2] == "/"
        if is_closing and unclosed_starts:
            opening_start = unclosed_starts.pop()
            opening_tag_starts[opening_start] = opening_start
            opening_tag_starts[tag.start] = opening_start
        elif not is_closing and not is_self_closing:
            unclosed_starts.append(tag.start)
    return opening_tag_starts


def _resolve_tags(
    text: str, block: TextBlock, opening_tag_starts: dict[int, int]
) -> Iterator[TextBlock]:
    """Turn each tag into a block boundary, an OPEN or CLOSE token, or if unpaired, an object."""
    start = block.start
    tokens = []
    for token in block.markup_tokens:
        if token.type is not MarkupType.ZERO_WIDTH:
            tokens.append(token)
        elif _is_block_boundary(text, token, is_paired=token.start in opening_tag_starts):
            yield TextBlock(start, token.start, tokens)
            start = token.end
            tokens = []
        elif token.start in opening_tag_starts:
            opening_start = opening_tag_starts[token.start]
            token_type = MarkupType.OPEN if opening_start == token.start else MarkupType.CLOSE
            tokens.append(token._replace(type=token_type, opening_tag_start=opening_start))
        else:
            tokens.append(create_inline_object(token.start, token.end))
    yield TextBlock(start, block.end, tokens)


def _is_block_boundary(text: str, tag: MarkupToken, is_paired: bool) -> bool:
    if text[tag.start] == "\\":  # A line break or a tab, as a string literal spells it.
        return True
    name = _get_tag_name(text, tag)
    if name not in BLOCK_ELEMENTS:
        return False
    # An unpaired tag between spaces is a word of the sentence: "Add a <div> here."
    is_spaced = text[tag.start - 1 : tag.start] == " " and text[tag.end : tag.end + 1] in " .,"
    return is_paired or name == "br" or not is_spaced


def _get_tag_name(text: str, tag: MarkupToken) -> str:
    match = TAG_NAME.match(text, tag.start)
    return match[1].lower() if match else ""
