"""Derives a Marian model's language pairs from its configuration and its vocabulary."""

import re
from collections.abc import Iterable
from functools import cache

from langcodes import Language
from langcodes.registry_parser import parse_registry

from dragoman.bundle.manifest import LANGUAGE_TAG_PATTERN, UNDETERMINED_PAIR, LanguagePair

# A multilingual model selects its target language by such a token at the start of the source.
TARGET_LANGUAGE_TOKEN_PATTERN = re.compile(r">>(.+)<<")
# Codes that only OPUS uses, or that CLDR would replace with those of another variety.
TAGS_BY_OPUS_CODE = {
    "pob": "pt_BR",
    "zhs": "zh_Hans",
    "zht": "zh_Hant",
    "mo": "ro_MD",
    "mol": "ro_MD",
    "tl": "tl",
    "tgl": "tl",
}


def infer_language_pairs(
    source_names: str | None, target_names: str | None, pieces: Iterable[str]
) -> tuple[LanguagePair, ...]:
    """Return all language pairs, with the default first.

    Args:
        source_names: The tokenizer's `source_lang`, such as "en+de", or a group such as "roa".
        target_names: Its `target_lang`.
        pieces: The vocabulary. Any target language tokens in it override `target_names`.
    """
    declared_targets = _parse_language_names(target_names)
    tokens_by_target = _map_tags_to_tokens(pieces)
    targets = sorted(tokens_by_target, key=lambda target: target not in declared_targets)
    return tuple(
        LanguagePair(source=source, target=target, prefix=tokens_by_target.get(target, ""))
        for source in _parse_language_names(source_names)
        for target in targets or declared_targets
    )


def _map_tags_to_tokens(pieces: Iterable[str]) -> dict[str, str]:
    """Return the token for each tag that a request may use, in the vocabulary's order."""
    codes = [
        match[1]
        for match in map(TARGET_LANGUAGE_TOKEN_PATTERN.fullmatch, pieces)
        if match and re.fullmatch(LANGUAGE_TAG_PATTERN, match[1])
    ]
    candidates_by_tag: dict[str, list[str]] = {}
    for code in codes:
        for tag in _list_tags(code):
            candidates_by_tag.setdefault(tag, []).append(code)
    return {
        tag: f">>{max(candidates, key=lambda code: _rank_code(code, tag))}<<"
        for tag, candidates in candidates_by_tag.items()
    }


def _list_tags(code: str) -> list[str]:
    """Return the tags for `code`, with the usual ones first, as "zh" for "cmn_Hans"."""
    language, separator, subtags = code.partition("_")
    standard = Language.get(language)
    names = [standard.prefer_macrolanguage().language or language, standard.language or language]
    if language in TAGS_BY_OPUS_CODE:
        names.insert(0, TAGS_BY_OPUS_CODE[language])
    if language != _get_three_letter_code(names[0]):  # CLDR merges it into another language.
        names.append(language)
    if "nb" in names:
        names.append("no")
    tags = []
    for name in names:
        if _is_default_script(name, subtags):
            tags.append(name)
        tags.append(name + separator + subtags)
    return list(dict.fromkeys(tags))


def _rank_code(code: str, tag: str) -> tuple[bool, bool]:
    """Rank the codes that share `tag`: its own language first, and then an explicit script."""
    language, _, subtags = code.partition("_")
    base_language = tag.partition("_")[0]
    is_own_language = (
        language == base_language
        or TAGS_BY_OPUS_CODE.get(language) == tag
        or language == _get_three_letter_code(base_language)
    )
    return is_own_language, bool(subtags)


def _get_three_letter_code(language: str) -> str:
    try:
        return Language.get(language, normalize=False).to_alpha3()
    except LookupError:
        return language


def _is_default_script(language: str, script: str) -> bool:
    return bool(script) and Language.get(language).maximize().script == script


def _parse_language_names(names: str | None) -> list[str]:
    """Parse a list such as "en+de". A group, such as "ROMANCE" or "roa", names no language."""
    tags = [
        tag
        for name in (names or "").split("+")
        if re.fullmatch(LANGUAGE_TAG_PATTERN, name) and name not in _load_group_codes()
        for tag in _list_tags(name)
    ]
    return list(dict.fromkeys(tags)) or [UNDETERMINED_PAIR.source]


@cache
def _load_group_codes() -> frozenset[str]:
    """Return the codes that IANA's registry has for families of languages and for "multiple"."""
    return frozenset(
        entry["Subtag"]
        for entry in parse_registry()
        if entry.get("Scope") in ("collection", "special")
    )
