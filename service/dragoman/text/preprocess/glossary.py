"""Finds the terms of a request's glossary in a text, by longest match in a trie of words."""

import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import regex

from dragoman.config.limits import MAX_GLOSSARY_TERMS, MAX_TERM_CHARACTERS
from dragoman.errors import InvalidArgument
from dragoman.text.edit_buffer import EditBuffer, TextEdit
from dragoman.text.linguistics.unspaced_scripts import UNSPACED_SCRIPTS
from dragoman.text.preprocess.normalization import SourceNormalizer

# A word, or any other character but a space. In a script without spaces each character is a token:
# "C++ 东京" has the tokens "C", "+", "+", "东" and "京".
WORD_TOKEN = regex.compile(rf"(?V1)[\w--[{UNSPACED_SCRIPTS}]]++|\S")
# A trie node maps each lowercase token to a child. If terms end at the node, it also maps this key
# to their targets, by the concatenation of their tokens in the original letter case.
TERMINAL_KEY = ""


class GlossaryTerm(NamedTuple):
    """A glossary entry. With an empty `target`, the term stays untranslated."""

    source: str
    target: str = ""


class Glossary:
    """The terms of one request, normalized in the same way as the text that is searched."""

    def __init__(self, terms: Sequence[GlossaryTerm], normalizer: SourceNormalizer) -> None:
        """Raise InvalidArgument if `terms` exceed a limit, or one is blank or has two targets."""
        if len(terms) > MAX_GLOSSARY_TERMS:
            description = f"may have {MAX_GLOSSARY_TERMS} terms, not {len(terms)}"
            raise InvalidArgument(description, "glossary")
        self._trie: dict[str, Any] = {}
        for index, term in enumerate(terms):
            self._add_term(term, normalizer, f"glossary[{index}]")

    def find_terms(self, text: str) -> Iterator[TextEdit]:
        """Yield the leftmost longest matches in `text`, each with its target as the replacement."""
        tokens = list(WORD_TOKEN.finditer(text))
        start_index = 0
        while start_index < len(tokens):
            node = self._trie
            end_index = start_index
            longest_match = None
            while end_index < len(tokens):
                node = node.get(tokens[end_index][0].lower(), {})
                if not node:
                    break
                end_index += 1
                if TERMINAL_KEY in node:
                    spelling = "".join(token[0] for token in tokens[start_index:end_index])
                    target = _select_target(node[TERMINAL_KEY], spelling)
                    if target is not None:
                        longest_match = (end_index, target)
            if longest_match:
                end_index, target = longest_match
                yield TextEdit(tokens[start_index].start(), tokens[end_index - 1].end(), target)
                start_index = end_index
            else:
                start_index += 1

    def _add_term(self, term: GlossaryTerm, normalizer: SourceNormalizer, field: str) -> None:
        if max(map(len, term)) > MAX_TERM_CHARACTERS:
            raise InvalidArgument(f"has over {MAX_TERM_CHARACTERS} characters", field)
        source = EditBuffer(term.source)
        source.apply_edits(normalizer.normalize_characters(term.source))
        tokens = WORD_TOKEN.findall(source.text)
        if not tokens:
            raise InvalidArgument("is blank", f"{field}.source")
        node = self._trie
        for token in tokens:
            node = node.setdefault(token.lower(), {})
        targets_by_spelling = node.setdefault(TERMINAL_KEY, {})
        target = unicodedata.normalize("NFC", " ".join(term.target.split()))
        if targets_by_spelling.setdefault("".join(tokens), target) != target:
            raise InvalidArgument("an earlier term has the same source and another target", field)


def _select_target(targets_by_spelling: dict[str, str], spelling: str) -> str | None:
    """Return the target of the term whose letter case matches `spelling`, or None.

    An uppercase letter of a term matches only itself, and a lowercase letter matches either case.
    """
    if spelling in targets_by_spelling:
        return targets_by_spelling[spelling]
    for term_spelling, target in targets_by_spelling.items():
        character_pairs = zip(term_spelling, spelling, strict=False)
        if all(expected in (actual, actual.lower()) for expected, actual in character_pairs):
            return target
    return None
