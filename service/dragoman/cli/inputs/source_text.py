"""Reads the input of `dragoman translate`: arguments, lines, paragraphs or an HTML document."""

import re
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

from dragoman.config.limits import MAX_TEXT_CHARACTERS
from dragoman.errors import InvalidArgument
from dragoman.files.line_reader import OversizedLine, count_lines, iter_line_batches, open_input
from dragoman.text.markup.code_fences import CodeFenceParser

HTML_SUFFIXES = {".html", ".htm", ".xhtml"}
UNSUPPORTED_FORMAT_SUFFIXES = {
    "a PO catalog": ".po .pot .mo",
    "XLIFF": ".xlf .xliff .sdlxliff .mxliff .mqxliff",
    "JSON": ".json .jsonl .ndjson .json5 .jsonc .arb",
    "a PDF": ".pdf",
    "an office document": ".doc .docx .docm .dot .dotx .rtf .odt .ott .fodt .pages .xls .xlsx "
    ".xlsm .xlsb .ods .fods .numbers .ppt .pptx .pptm .pps .ppsx .odp .fodp .key",
}
# A buffered paragraph is flushed past this size, or past half of it at the end of a sentence.
MAX_PARAGRAPH_CHARACTERS = 200_000
SENTENCE_TERMINATORS = (".", "!", "?")
CHARSET_DECLARATION_PATTERN = re.compile(
    r"""(<(?:meta|\?xml)\b[^<>]{0,200}?(?:charset|encoding)\s*=\s*["']?)(?!utf-?8\b)[\w:.-]+""",
    re.IGNORECASE,
)

# Each batch has the texts that could be read without blocking.
TextBatches = Iterable[list[str]]


class VerbatimLine(str):
    """A line that is copied to the output untranslated, such as one in a fenced code block."""


def resolve_input_format(options: Namespace) -> str:
    """Return "text" or "html". Raises InvalidArgument for an unsupported file extension."""
    suffix = (options.input or Path()).suffix.lower()
    for format_name, suffixes in UNSUPPORTED_FORMAT_SUFFIXES.items():
        if suffix in suffixes.split():
            raise InvalidArgument(
                f"{options.input} has the extension of {format_name} ({suffix}), and only plain "
                "text and HTML are supported; export its text first"
            )
    return options.format or ("html" if suffix in HTML_SUFFIXES else "text")


def open_text_batches(
    options: Namespace, is_html: bool, exit_stack: ExitStack
) -> tuple[TextBatches, int | None]:
    """Open the input that `options` names. `exit_stack` closes it.

    Returns:
        The lazily read batches, and the input's line count if it is known.
    """
    if options.texts and options.input:
        raise InvalidArgument("give TEXT or --input, not both")
    if options.texts and options.raw:
        return [[line for text in options.texts for line in re.split("\r\n?|\n", text)]], None
    if options.texts:
        return [options.texts], None
    file = exit_stack.enter_context(open_input(options.input))
    line_count = count_lines(file, options.encoding)
    batches: TextBatches = iter_line_batches(file, options.encoding, allow_oversized=True)
    if is_html:
        return _join_html_document(batches), line_count
    if not options.raw and not file.isatty():
        batches = _mark_fenced_lines(batches)
    if options.splitting == "wrapped":
        batches = _join_paragraphs(batches)
    return batches, line_count


def _join_html_document(batches: TextBatches) -> Iterator[list[str]]:
    """Yield the whole input as one text that declares UTF-8, the encoding of the output."""
    lines = []
    character_count = -1  # The last line has no line break.
    for line in chain.from_iterable(batches):
        lines.append(line)
        character_count += len(line) + 1
        if character_count > MAX_TEXT_CHARACTERS or isinstance(line, OversizedLine):
            raise InvalidArgument(
                f"the HTML document exceeds the limit of {MAX_TEXT_CHARACTERS} characters"
            )
    if lines:
        head, *remainder = re.split("(?i)(<script|<body)", "\n".join(lines), maxsplit=1)
        yield ["".join([CHARSET_DECLARATION_PATTERN.sub(r"\1utf-8", head), *remainder])]


def _mark_fenced_lines(batches: TextBatches) -> Iterator[list[str]]:
    """Convert the lines of fenced code blocks to `VerbatimLine`. An unclosed fence is text."""
    fence_parser = CodeFenceParser()
    for batch in batches:
        lines = chain.from_iterable(map(fence_parser.feed_line, batch))
        yield [
            VerbatimLine(line) if is_fenced and not isinstance(line, OversizedLine) else line
            for line, is_fenced in lines
        ]
    yield [line for line, _ in fence_parser.flush_lines()]


def _join_paragraphs(batches: TextBatches) -> Iterator[list[str]]:
    """Join consecutive lines into one text. Blank and verbatim lines stay separate texts."""
    paragraph_lines: list[str] = []
    character_count = 0
    for batch in batches:
        texts = []
        for line in batch:
            is_separator = isinstance(line, VerbatimLine) or not line.strip()
            if paragraph_lines and (is_separator or _is_full(character_count, paragraph_lines[-1])):
                texts.append("\n".join(paragraph_lines))
                paragraph_lines = []
                character_count = 0
            if is_separator:
                texts.append(line)
            else:
                paragraph_lines.append(line)
                character_count += len(line) + 1
        yield texts
    if paragraph_lines:
        yield ["\n".join(paragraph_lines)]


def _is_full(character_count: int, last_line: str) -> bool:
    if last_line.endswith(SENTENCE_TERMINATORS):
        return character_count > MAX_PARAGRAPH_CHARACTERS // 2
    return character_count > MAX_PARAGRAPH_CHARACTERS
