"""Parses an HTML page or fragment into blocks of translatable text.

It tokenizes the page and builds no DOM, so all that is outside the blocks is copied unchanged.
"""

import re
from collections.abc import Iterator
from itertools import pairwise
from operator import attrgetter

from turbohtml import Token, TokenType, tokenize

from dragoman.cancellation import raise_if_cancelled
from dragoman.text.markup.element_stack import ElementStack, HtmlElement
from dragoman.text.markup.template_tags import (
    TemplateTag,
    TemplateTagType,
    find_template_tags,
    mask_template_tags,
    select_template_tags,
)
from dragoman.text.markup.tokens import (
    BLOCK_ELEMENTS,
    MarkupToken,
    MarkupType,
    TextBlock,
    create_inline_object,
)

# These have no content and no end tag.
VOID_ELEMENTS = frozenset(
    "area base br col embed frame hr img input link meta param source track wbr".split()  # noqa: SIM905
)
# The content of these is not parsed as HTML.
RAW_TEXT_ELEMENTS = frozenset(
    ["script", "style", "textarea", "iframe", "noembed", "noframes", "plaintext", "xmp"]
)
UNTRANSLATABLE_ELEMENTS = RAW_TEXT_ELEMENTS.union(
    ["code", "kbd", "listing", "math", "pre", "samp", "sub", "sup", "svg", "var"]
)
# Their `lang` is often a template's default, whatever the language of the content.
ROOT_ELEMENTS = {"html", "body"}
NEWLINE = re.compile(r"\r\n?|\n")
# The beginning of a link's start tag or end tag: "<a " or "</a>".
ANCHOR_TAG = re.compile(r"</?a[\s>]", re.IGNORECASE)
# In a text node: a line break with the whitespace around it, or a bare "<", as in "a < b".
TEXT_NODE_MARKUP = re.compile(r"(?<![ \t])[ \t]*+[\r\n\f][ \t\r\n\f]*+|<")


def parse_html_blocks(text: str, target_language: str | None) -> Iterator[TextBlock]:
    """Yield the blocks of `text` in order.

    An element is not translated if it is code, has translate="no", or has `target_language` as its
    `lang`. Such an element becomes a single inline object, or is in no block if it is block-level.

    Raises:
        InvalidArgument: If elements are nested too deeply.
    """
    template_tags = find_template_tags(text)
    text = mask_template_tags(text, template_tags)
    stack = ElementStack()
    block_start = 0
    markup_tokens: list[MarkupToken] = []  # Those of the current block.
    is_skipping = False  # Whether in the remainder of an untranslated element that was split.
    for html_token, start, end in _tokenize_html(text):
        raise_if_cancelled()
        was_translating = stack.needs_translation
        previous_element = stack.innermost
        token = html_token and _process_token(html_token, start, end, stack, target_language)
        continues_object = (
            not was_translating
            and markup_tokens
            and markup_tokens[-1].type is MarkupType.INLINE_OBJECT
        )
        if html_token and html_token.tag in BLOCK_ELEMENTS:
            yield from _split_inline_items(text, TextBlock(block_start, start, markup_tokens))
            block_start = end
            markup_tokens = []
            is_skipping = False
        elif is_skipping and not was_translating:
            block_start = end
            is_skipping = not stack.needs_translation
        elif token and _is_language_override(token, previous_element, stack.innermost):
            # The untranslated text around the element has unbalanced tags, so it must not move.
            block_end = markup_tokens.pop().start if continues_object else start
            yield from _split_inline_items(text, TextBlock(block_start, block_end, markup_tokens))
            block_start = end
            markup_tokens = []
            is_skipping = not stack.needs_translation
        elif continues_object:
            markup_tokens[-1] = markup_tokens[-1]._replace(end=end)
        elif not was_translating or not stack.needs_translation:
            markup_tokens.append(create_inline_object(start, end))
        elif token:
            markup_tokens.append(token)
        else:
            for markup in _find_text_node_markup(text, start, end, template_tags):
                if isinstance(markup, MarkupToken):
                    markup_tokens.append(markup)
                    continue
                block = TextBlock(block_start, markup.start, markup_tokens)
                yield from _split_inline_items(text, block)
                block_start = markup.end
                markup_tokens = []
    yield from _split_inline_items(text, TextBlock(block_start, len(text), markup_tokens))


def _tokenize_html(text: str) -> Iterator[tuple[Token | None, int, int]]:
    """Yield each token of `text` with its start and end offsets. A run of text is None."""
    line_starts = [0, *(newline.end() for newline in NEWLINE.finditer(text))]
    cursor = 0
    for token in tokenize(text, resolve_references=False, capture_source=True):
        if token.type == TokenType.TEXT:
            continue
        line_index = token.line - 1
        start = line_starts[line_index] + token.col
        if cursor < start:
            yield None, cursor, start
        # `token.source` has LF for CRLF, so its length is right only within one line.
        lines = NEWLINE.split(token.source or "")
        last_line_start = line_starts[line_index + len(lines) - 1] if len(lines) > 1 else start
        cursor = last_line_start + len(lines[-1])
        yield token, start, cursor
    if cursor < len(text):
        yield None, cursor, len(text)


def _process_token(
    token: Token, start: int, end: int, stack: ElementStack, target_language: str | None
) -> MarkupToken:
    """Open or close the element of `token` on `stack`, and return `token` as a markup token."""
    name = token.tag or ""
    if token.type == TokenType.CHARACTER_REFERENCE:
        return MarkupToken(start, end, MarkupType.ENTITY, rendered_text=token.data or "")
    if token.type == TokenType.END_TAG:
        element = stack.close_element(name)
        if element:
            return MarkupToken(start, end, MarkupType.CLOSE, opening_tag_start=element.start)
    if token.type == TokenType.START_TAG:
        stack.close_implied_elements(name)
        if name not in VOID_ELEMENTS and (name in RAW_TEXT_ELEMENTS or not token.self_closing):
            is_translatable = _is_translatable(token, stack.innermost)
            is_in_target_language = _is_in_language(token, stack.innermost, target_language)
            stack.open_element(HtmlElement(name, start, is_translatable, is_in_target_language))
            return MarkupToken(start, end, MarkupType.OPEN)
    if name == "input":
        return create_inline_object(start, end)
    return MarkupToken(start, end, MarkupType.ZERO_WIDTH)


def _is_translatable(tag: Token, parent: HtmlElement) -> bool:
    translate_attribute = (tag.attr("translate") or "").strip().lower()
    if (
        tag.tag in UNTRANSLATABLE_ELEMENTS
        or translate_attribute == "no"
        or "notranslate" in (tag.attr("class") or "").split()
    ):
        return False
    return (translate_attribute == "yes" and tag.tag in BLOCK_ELEMENTS) or parent.is_translatable


def _is_in_language(tag: Token, parent: HtmlElement, target_language: str | None) -> bool:
    language_tag = tag.attr("xml:lang")
    if language_tag is None:
        language_tag = tag.attr("lang")
    if language_tag is None or tag.tag in ROOT_ELEMENTS:
        return parent.is_in_target_language
    primary_subtag = language_tag.strip().lower().replace("_", "-").partition("-")[0]
    return primary_subtag == target_language


def _is_language_override(token: MarkupToken, before: HtmlElement, after: HtmlElement) -> bool:
    """Return whether `token` opens or closes a translated element inside target-language text.

    `before` and `after` are the innermost open elements on either side of `token`.
    """
    if token.type not in (MarkupType.OPEN, MarkupType.CLOSE):
        return False
    outer = before if token.type is MarkupType.OPEN else after
    inner = after if token.type is MarkupType.OPEN else before
    return outer.is_in_target_language and inner.is_translatable and not inner.is_in_target_language


def _find_text_node_markup(
    text: str, start: int, end: int, template_tags: list[TemplateTag]
) -> list[MarkupToken | TemplateTag]:
    """Return the markup tokens of a text node, and its template statements, which end a block."""
    markup: list[MarkupToken | TemplateTag] = []
    for match in TEXT_NODE_MARKUP.finditer(text, start, end):
        raise_if_cancelled()
        if match[0] == "<":
            markup.append(MarkupToken(*match.span(), MarkupType.ENTITY, rendered_text="<"))
        else:
            markup.append(MarkupToken(*match.span(), MarkupType.SOFT_LINE_BREAK, rendered_text=" "))
    for tag in select_template_tags(template_tags, start, end):
        match tag.type:
            case TemplateTagType.EXPRESSION:
                markup.append(create_inline_object(tag.start, tag.end))
            case TemplateTagType.COMMENT:
                markup.append(MarkupToken(tag.start, tag.end, MarkupType.ZERO_WIDTH))
            case TemplateTagType.STATEMENT:
                markup.append(tag)
    return sorted(markup, key=attrgetter("start"))


def _split_inline_items(text: str, block: TextBlock) -> Iterator[TextBlock]:
    """Split `block` between inline elements that are separate items, and drop empty blocks."""
    tokens = block.markup_tokens
    start = block.start
    for start_index, end_index in pairwise([0, *_find_item_starts(text, block), len(tokens)]):
        end = tokens[end_index].start if end_index < len(tokens) else block.end
        if start < end:
            yield TextBlock(start, end, tokens[start_index:end_index])
        start = end


def _find_item_starts(text: str, block: TextBlock) -> Iterator[int]:
    """Yield the index of each tag that starts an item that a style sheet would display separately.

    Examples are the links of a menu, and the second element of "<b>Home</b><b>About</b>".
    """
    is_menu = _has_only_links(text, block)
    for index, (previous, token) in enumerate(pairwise(block.markup_tokens), start=1):
        if previous.type is not MarkupType.CLOSE or token.type is not MarkupType.OPEN:
            continue
        are_links = ANCHOR_TAG.match(text, previous.start) and ANCHOR_TAG.match(text, token.start)
        are_adjacent = previous.end == token.start
        follows_lowercase = text[previous.start - 1].islower()
        changes_case = follows_lowercase and text[token.end : token.end + 1].isupper()
        if (are_links and is_menu) or (are_adjacent and (are_links or changes_case)):
            yield index


def _has_only_links(text: str, block: TextBlock) -> bool:
    """Return whether every letter and digit in the text of `block` is inside a link."""
    is_in_link = False
    cursor = block.start
    sentinel = MarkupToken(block.end, block.end, MarkupType.ZERO_WIDTH)
    for token in [*block.markup_tokens, sentinel]:
        if not is_in_link and any(map(str.isalnum, text[cursor : token.start])):
            return False
        if ANCHOR_TAG.match(text, token.start):
            is_in_link = token.type is MarkupType.OPEN
        cursor = token.end
    return True
