"""Matches the languages and the task of a request against those that a model supports."""

import reprlib
from functools import lru_cache
from typing import NamedTuple

from babel.core import get_global

from dragoman.bundle.loader import Bundle
from dragoman.bundle.manifest import UNDETERMINED_PAIR, LanguagePair
from dragoman.errors import InvalidArgument

TRANSLATE_TASK_NAME = "translate"
MAX_LISTED_TASKS = 60
SCRIPT_CODE_LENGTH = 4


class TaskQuery(NamedTuple):
    """The requested languages and task, as the caller spelled them.

    An empty language matches any of the model's, and an empty task means translation.
    """

    source_language: str = ""
    target_language: str = ""
    task: str = ""

    def __str__(self) -> str:
        # reprlib shortens the values: a long error detail would displace the gRPC status.
        parts = [f"the task {reprlib.repr(self.task)}" if self.task else "translation"]
        if self.source_language:
            parts.append(f"from {reprlib.repr(self.source_language)}")
        if self.target_language:
            parts.append(f"to {reprlib.repr(self.target_language)}")
        return " ".join(parts)


class ModelTask(NamedTuple):
    """A task that a particular model supports.

    Attributes:
        name: TRANSLATE_TASK_NAME, or a key of `Manifest.tasks`.
        language_pair: The direction of a translation, or None for any other task.
        prefix_tokens: The tokens to prepend to each source, which select the task.
    """

    name: str
    language_pair: LanguagePair | None
    prefix_tokens: list[int]

    def __str__(self) -> str:
        return str(self.language_pair or self.name)


def require_task(bundle: Bundle, query: TaskQuery) -> ModelTask:
    """Return the task for `query`, of a model that the caller has named explicitly.

    Unlike in `find_task`, an undetermined source language in the manifest matches any requested
    one: the caller may know more about the model than its manifest declares.

    Raises:
        InvalidArgument: If the model has no matching task.
    """
    undetermined_query = query._replace(source_language=UNDETERMINED_PAIR.source)
    if task := find_task(bundle, query) or find_task(bundle, undetermined_query):
        return task
    raise InvalidArgument(
        f"{bundle.name} does not support {query}; it supports {format_supported_tasks([bundle])}"
    )


def resolve_query_languages(bundle: Bundle, query: TaskQuery) -> TaskQuery:
    """Fill in the empty languages of `query` from `bundle`, so that other models use the same.

    Raises:
        InvalidArgument: If the model has no matching task.
    """
    pair = require_task(bundle, query).language_pair
    if not pair:
        return query
    default_source = "" if pair.source == UNDETERMINED_PAIR.source else pair.source
    default_target = "" if pair.target == UNDETERMINED_PAIR.target else pair.target
    return TaskQuery(
        source_language=query.source_language or default_source,
        target_language=query.target_language or default_target,
        task=query.task,
    )


def find_task(bundle: Bundle, query: TaskQuery) -> ModelTask | None:
    """Return the model's first task that matches `query`, or None.

    A language with a region, such as de-AT, falls back to de if the model has no exact match.
    """
    manifest = bundle.manifest
    name = query.task.strip().lower() or TRANSLATE_TASK_NAME
    if name != TRANSLATE_TASK_NAME:
        if name not in manifest.tasks or query.source_language or query.target_language:
            return None
        return ModelTask(name, None, _encode_prefix(bundle, manifest.tasks[name]))
    for source in _list_fallback_tags(query.source_language):
        for target in _list_fallback_tags(query.target_language):
            for pair in manifest.languages:
                if source in ("", pair.source.lower()) and target in ("", pair.target.lower()):
                    return ModelTask(name, pair, _encode_prefix(bundle, pair.prefix))
    return None


def is_matching_pair(language_pair: LanguagePair, query: TaskQuery) -> bool:
    """Return whether `language_pair` has the languages of `query`, with or without regions."""
    return any(
        source in ("", language_pair.source.lower())
        and target in ("", language_pair.target.lower())
        for source, target, _ in list_fallback_queries(query)
    )


def normalize_query(query: TaskQuery) -> TaskQuery:
    """Return `query` in lower case, with "_" before a region, and with no task for translation."""
    return list_fallback_queries(query)[0]


def list_fallback_queries(query: TaskQuery) -> list[TaskQuery]:
    """Return the normalized forms of `query`: first with its regions, and then without them."""
    task = query.task.strip().lower()
    return [
        TaskQuery(source, target, "" if task == TRANSLATE_TASK_NAME else task)
        for source in _list_fallback_tags(query.source_language)
        for target in _list_fallback_tags(query.target_language)
    ]


def format_supported_tasks(bundles: list[Bundle]) -> str:
    """List the distinct language pairs and other tasks of `bundles`, for an error message."""
    pair_names = [str(pair) for bundle in bundles for pair in bundle.manifest.languages]
    task_names = [name for bundle in bundles for name in bundle.manifest.tasks]
    names = list(dict.fromkeys(pair_names + task_names))
    if len(names) > MAX_LISTED_TASKS:
        names = [*names[:MAX_LISTED_TASKS], "and more"]
    return ", ".join(names)


def _list_fallback_tags(tag: str) -> list[str]:
    """Return the normalized `tag`, and then its less specific forms.

    "de-AT" gives ["de_at", "de"]. A region can imply a script: "zh-TW" gives "zh_hant" before "zh".
    """
    tag = tag.strip().lower().replace("-", "_")
    language, *subtags = tag.split("_", maxsplit=2)
    if not language or not subtags:
        return [tag]
    script = subtags[0]
    if len(script) != SCRIPT_CODE_LENGTH:
        script = _find_implied_script(language, region=subtags[0])
    script_tags = [f"{language}_{script}"] if script else []
    return list(dict.fromkeys([tag, *script_tags, language]))


def _find_implied_script(language: str, region: str) -> str:
    """Return the lowercase script of `language` in `region`, or "" if it is the usual one."""
    likely_tag: str = get_global("likely_subtags").get(f"{language}_{region.upper()}", "")
    return likely_tag.split("_")[1].lower() if likely_tag else ""


@lru_cache(maxsize=1024)
def _encode_prefix(bundle: Bundle, text: str) -> list[int]:
    return bundle.source_tokenizer.encode_task_prefix(text)
