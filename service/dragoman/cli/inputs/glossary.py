"""Reads a glossary from a CSV or TSV file whose rows have a term and an optional target."""

from pathlib import Path

from dragoman.cli.inputs.delimited import (
    HeaderPattern,
    NumberedRow,
    ParallelTable,
    find_columns,
    open_delimited_file,
    parse_rows,
)
from dragoman.config.limits import MAX_GLOSSARY_TERMS, MAX_TERM_CHARACTERS
from dragoman.errors import InvalidArgument

GLOSSARY_HEADER_PATTERNS = (
    HeaderPattern(fallback="source|src|terms?|original|from"),
    HeaderPattern(fallback="target|tgt|trg|translation|to"),
)


def read_glossary(path: Path, encoding: str, languages: tuple[str, str]) -> dict[str, str]:
    """Return the target of each term. An empty target means that the term stays untranslated.

    `languages` are the source and target language, by which a header may name the columns.

    Raises:
        InvalidArgument: If the file is malformed, contradicts itself, or exceeds a limit.
    """
    with open_delimited_file(path, encoding) as lines:
        rows = [_collapse_whitespace(row) for row in parse_rows(lines)]
        return _collect_terms(find_columns(rows, GLOSSARY_HEADER_PATTERNS, languages))


def _collapse_whitespace(row: NumberedRow) -> NumberedRow:
    return row._replace(cells=[" ".join(cell.split()) for cell in row.cells])


def _collect_terms(table: ParallelTable) -> dict[str, str]:
    targets_by_term: dict[str, str] = {}
    for row in table.rows:
        term = row.get_cell(table.source_index)
        target = row.get_cell(table.target_index)
        location = f"line {row.line_number}"
        if target and not term:
            raise InvalidArgument(f"{location} has a target but no term")
        if max(len(term), len(target)) > MAX_TERM_CHARACTERS:
            raise InvalidArgument(f"{location} has a term of over {MAX_TERM_CHARACTERS} characters")
        if term and targets_by_term.setdefault(term, target) != target:
            raise InvalidArgument(f"{location} repeats the term {term!r} with a different target")
    term_count = len(targets_by_term)
    if not 1 <= term_count <= MAX_GLOSSARY_TERMS:
        raise InvalidArgument(
            f"the glossary has {term_count} terms, and must have 1 to {MAX_GLOSSARY_TERMS}"
        )
    return targets_by_term
