"""An incremental parser for Markdown's fenced code blocks and YAML front matter."""

import re

# A fence after any indentation, quote markers and list markers: "> 1. ```python". The groups are
# the delimiter and the info string. A line with further backticks has inline code, not a fence.
FENCE_PATTERN = re.compile(r"(?:[ \t>]|[-*+] |\d{1,3}[.)] )*+(`{3,}+(?!.*`)|~{3,}+)(.*)")
FRONT_MATTER_DELIMITER = "---"
# The first line inside front matter starts with a key: "title:".
FRONT_MATTER_KEY_PATTERN = re.compile(r"[\w-]+:")
# Bounds the buffer. A longer block is treated as prose.
MAX_FENCED_BLOCK_CHARACTERS = 200_000

# A line, and whether it belongs to a fenced block or to front matter.
ClassifiedLine = tuple[str, bool]


class CodeFenceParser:
    """Classifies lines as fenced or as prose.

    The lines after an opening fence are prose if it is never closed, so they are buffered until
    the closing fence. Call `flush_lines` at the end of the input.
    """

    def __init__(self) -> None:
        self._buffered_lines: list[str] = []
        self._buffered_character_count = 0
        self._open_delimiter = ""  # Empty outside a fence.
        self._previous_line: str | None = None

    def feed_line(self, line: str) -> list[ClassifiedLine]:
        """Add `line`, which has no terminator, and return the lines that can now be classified."""
        match = FENCE_PATTERN.match(line)
        delimiter = match[1] if match else ""
        info_string = match[2].strip() if match else ""
        previous_line = self._previous_line
        self._previous_line = line
        if not self._open_delimiter:
            # Tildes right under a line of text underline a heading, as in reStructuredText.
            follows_text = bool(previous_line and previous_line.strip())
            is_underline = follows_text and delimiter.startswith("~") and not info_string
            if previous_line is None and line == FRONT_MATTER_DELIMITER:
                self._open_delimiter = FRONT_MATTER_DELIMITER
            elif delimiter and not is_underline:
                self._open_delimiter = delimiter
            else:
                return [(line, False)]

        self._buffered_lines.append(line)
        self._buffered_character_count += len(line) + 1
        if len(self._buffered_lines) == 1:
            return []
        if self._buffered_character_count > MAX_FENCED_BLOCK_CHARACTERS:
            return self.flush_lines()
        is_front_matter = self._open_delimiter == FRONT_MATTER_DELIMITER
        if is_front_matter and not FRONT_MATTER_KEY_PATTERN.match(self._buffered_lines[1]):
            return self.flush_lines()
        is_closing_fence = delimiter.startswith(self._open_delimiter) and not info_string
        if is_closing_fence or line == self._open_delimiter:
            return self.flush_lines(is_fenced=True)
        return []

    def flush_lines(self, is_fenced: bool = False) -> list[ClassifiedLine]:
        """Return the buffered lines, classified as `is_fenced`, and leave the open fence."""
        lines = [(line, is_fenced) for line in self._buffered_lines]
        self._buffered_lines = []
        self._buffered_character_count = 0
        self._open_delimiter = ""
        return lines
