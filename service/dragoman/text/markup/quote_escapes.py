"""Quotation marks escaped with a backslash, as in Android resources and string literals."""

from collections.abc import Iterable, Iterator

import regex

from dragoman.text.edit_buffer import EditBuffer, TextEdit
from dragoman.text.markup.tokens import TextBlock

# A quotation mark, with its backslash if it is escaped. Skips text in which a backslash is not an
# escape: a double backslash, inline code, and a quoted Windows path such as "C:\temp\".
QUOTATION_MARK = regex.compile(
    r"""(?: \\\\ | `[^`]{1,200}+`
      | (?P<delimiter>["']) (?: [A-Za-z]: | \.\.? | \\ ) \\ [^"']{0,260}+ (?P=delimiter)
    ) (*SKIP) (*FAIL)
    | \\?["']""",
    regex.VERBOSE,
)


def may_have_quote_escapes(text: str) -> bool:
    """Return whether `text` has a backslash before a quotation mark. It is a fast prefilter."""
    return "\\'" in text or '\\"' in text


def find_quote_escapes(text: str) -> Iterator[TextEdit]:
    """Yield an edit that replaces each escaped quotation mark with the bare character."""
    if may_have_quote_escapes(text):
        for quote in QUOTATION_MARK.finditer(text):
            if quote[0].startswith("\\"):
                yield TextEdit(*quote.span(), quote[0][1])


def find_always_escaped_quotes(text: str, blocks: Iterable[TextBlock]) -> frozenset[str]:
    """Return the quotation marks to escape in every sentence of `text`.

    These are the marks that its running text escapes and never has bare. An escaped apostrophe
    implies Android's syntax, in which a double quote must be escaped too.
    """
    spellings: set[str] = set()
    for block in blocks:
        buffer = EditBuffer(text[block.start : block.end])
        buffer.apply_edits(
            TextEdit(token.start - block.start, token.end - block.start, "")
            for token in block.markup_tokens
        )
        spellings.update(quote[0] for quote in QUOTATION_MARK.finditer(buffer.text))
    escaped = {spelling[1] for spelling in spellings if spelling.startswith("\\")}
    if "'" in escaped:
        escaped.add('"')
    return frozenset(escaped - spellings)


def escape_quotes(text: str, quotes: Iterable[str]) -> str:
    """Put a backslash before each of `quotes` in `text`."""
    for quote in quotes:
        text = text.replace(quote, f"\\{quote}")
    return text
