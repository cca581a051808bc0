"""Parses plain text and Markdown into blocks: lines, paragraphs or table cells, without markers."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import regex

from dragoman.text.linguistics.word_lists import GERMAN_MONTHS
from dragoman.text.markup.code_fences import FRONT_MATTER_DELIMITER, CodeFenceParser
from dragoman.text.markup.inline_markup import parse_inline_markup
from dragoman.text.markup.tokens import MarkupToken, MarkupType, TextBlock

LINE_TERMINATORS = r"\r\n\v\f\x1c-\x1e\x85\u2028\u2029"
# One line with its terminator. In "> - [x] Done" the groups are:
# - quote, "> ": indentation and quote markers, but not a language token such as ">>fr<<"
# - marker, "- [x] ": up to four bullets, heading markers, checkboxes or numbers ("(a)", "2.1.")
# - text, "Done"
LINE = regex.compile(
    rf"""(?P<quote> (?: [\h\ufeff]++ | >(?!>\w++<<) )*+ )
    (?P<marker> (?:
        (?: [-*+•‣◦▪\u2013—] | \#{{1,6}} | \[[\ xX]\] | \(?(?:\d{{1,3}}|\pL|[ivx]{{2,4}})\)
          | (?:\d{{1,3}}\.){{1,6}} | (?:[a-z]|[ivx]{{2,4}})\. ) \h++
    ){{0,4}}+ )
    (?P<text> [^{LINE_TERMINATORS}]*+ ) (?: \r\n | [{LINE_TERMINATORS}] )?""",
    regex.VERBOSE,
)
# Like LINE, but the day of a date such as "3. Oktober" is not a list marker.
GERMAN_LINE = regex.compile(
    rf"""(?P<quote> \h*+ ) (?P<marker>) (?= \d\d?\.\ (?:{"|".join(sorted(GERMAN_MONTHS))})\b )
    (?P<text> [^{LINE_TERMINATORS}]*+ ) (?: \r\n | [{LINE_TERMINATORS}] )? | {LINE.pattern}""",
    regex.VERBOSE,
)
# A line that can be part of a wrapped paragraph: it has a letter or a digit, unlike "=====", and
# is not a table row or a fence.
PROSE_LINE = regex.compile(r"(?![|]|```)(?=.*[\pL\d])[^\t]*+")
TAB_SEPARATED_CELL = regex.compile(r"[^\t]+")
TABLE_CELL = regex.compile(r"[^\t|]+")

# A match of LINE or GERMAN_LINE.
type LineMatch = regex.Match[str]


def parse_plain_text_blocks(
    text: str, language: str, joins_lines: bool, is_single_block: bool = False
) -> Iterable[TextBlock]:
    """Return the blocks of `text` in order. Fenced code and front matter are in no block.

    Args:
        text: Plain text, which may have Markdown, LaTeX or tags.
        language: Its language code, or "" if that is unknown.
        joins_lines: Whether the lines of a paragraph form one block. Otherwise each line does.
        is_single_block: With `joins_lines`, whether to join all lines, across paragraphs too.
    """
    lines = _find_text_lines(text, GERMAN_LINE if language == "de" else LINE)
    blocks = _join_lines(lines, is_single_block) if joins_lines else _split_into_cells(lines)
    return parse_inline_markup(text, blocks)


def _find_text_lines(text: str, line_pattern: regex.Pattern[str]) -> list[LineMatch]:
    """Return the lines that are outside fences and have text after their markers."""
    lines = list(line_pattern.finditer(text))
    if "```" in text or "~~~" in text or text.startswith(FRONT_MATTER_DELIMITER):
        parser = CodeFenceParser()
        classified_lines = []
        for line in lines:
            classified_lines += parser.feed_line(line[0].rstrip())
        classified_lines += parser.flush_lines()
        lines = [
            line
            for line, (_, is_fenced) in zip(lines, classified_lines, strict=True)
            if not is_fenced
        ]
    return [line for line in lines if line["text"]]


def _split_into_cells(lines: list[LineMatch]) -> Iterator[TextBlock]:
    """Yield a block for each line, or for each cell if the line is a table row."""
    for line in lines:
        cell_pattern = TABLE_CELL if line["text"][0] == "|" else TAB_SEPARATED_CELL
        for cell in cell_pattern.finditer(line.string, *line.span("text")):
            yield TextBlock(*cell.span(), markup_tokens=[])


def _join_lines(lines: list[LineMatch], is_single_block: bool) -> Iterator[TextBlock]:
    """Yield a block for each paragraph. All that lies between its lines is a soft line break."""
    paragraphs: list[list[LineMatch]] = []
    for line in lines:
        if paragraphs and (is_single_block or _continues_paragraph(paragraphs[-1][-1], line)):
            paragraphs[-1].append(line)
        else:
            paragraphs.append([line])
    for paragraph in paragraphs:
        if len(paragraph) == 1 and not is_single_block:
            yield from _split_into_cells(paragraph)
            continue
        spans = [
            (line.start("text"), line.start("text") + len(line["text"].rstrip()))
            for line in paragraph
        ]
        line_breaks = [
            MarkupToken(previous_end, next_start, MarkupType.SOFT_LINE_BREAK, rendered_text=" ")
            for (_, previous_end), (next_start, _) in pairwise(spans)
        ]
        yield TextBlock(spans[0][0], spans[-1][1], line_breaks)


def _continues_paragraph(previous_line: LineMatch, line: LineMatch) -> bool:
    return (
        previous_line.end() == line.start()
        and not line["marker"]
        and "#" not in previous_line["marker"]
        and previous_line["quote"].count(">") == line["quote"].count(">")
        and bool(PROSE_LINE.fullmatch(previous_line["text"]))
        and bool(PROSE_LINE.fullmatch(line["text"]))
    )
