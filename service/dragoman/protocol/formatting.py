"""Formats the API's messages as text or JSON, for the server, the commands and the reports."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from dragoman.mt_metrics import COPY_BASELINE_NAME
from dragoman.v1 import translation_pb2 as pb

# A decoding parameter with this value has no effect, so descriptions omit it.
NEUTRAL_PARAMETER_VALUES = {
    "n_best": 1,
    "groups": 1,
    "n": 1,
    "top_p": 1,
    "repetition_penalty": 1,
    "min_length": 1,
    "gnmt_length": 0,
    "coverage_penalty": 0,
    "top_k": 0,
    "epsilon": 0,
    "no_repeat_ngram_size": 0,
}
# An arm's short name also omits these default values, and the seed.
OMITTED_PARAMETER_PATTERN = re.compile(
    r"(length penalty|diversity penalty|temperature) 1|min length 0|seed \d+"
    r"|beam size 10|max expansions 50000"
)


def convert_to_dict(message: Message) -> dict[str, Any]:
    """Return the JSON form of `message`, with snake_case keys and with empty fields included."""
    return MessageToDict(
        message, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )


def format_as_json(message: Message) -> str:
    """Return `convert_to_dict(message)` as one line of JSON, without escaping non-ASCII text."""
    return json.dumps(convert_to_dict(message), ensure_ascii=False)


def format_count(count: int, noun: str) -> str:
    """Return a phrase such as "1 line" or "2,000 lines"."""
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"


def format_flag(flag: pb.Flag.ValueType) -> str:
    """Return a name such as "too short" for FLAG_TOO_SHORT."""
    return pb.Flag.Name(flag).removeprefix("FLAG_").replace("_", " ").lower()


def is_auto_language(language: str | None) -> bool:
    """Return whether a `source_language` asks for language detection."""
    return (language or "").strip().lower() == "auto"


def format_route_key(source_language: str, target_language: str, task: str) -> str:
    """Return a key of the `routes` setting, such as "en-fr" or "summarize". "*" is any language."""
    return task or f"{source_language or '*'}-{target_language or '*'}"


def format_decoding(decoding: pb.Decoding) -> str:
    """Return a description such as "beam, size 4, length penalty 1"."""
    return ", ".join(_describe_fields(decoding))


def format_search_method(response: pb.TranslateResponse) -> str:
    """Describe the search of `response`, and whether it was approximate ("screened") or raw."""
    parts = [format_decoding(response.decoding)]
    if response.approximate_scores:
        parts.append("screened")
    if response.raw:
        parts.append("raw")
    return ", ".join(parts)


def format_provenance(response: pb.TranslateResponse | pb.ScoreResponse, method: str) -> str:
    """Return what produced `response`, as in "transformer (en-de, int8 on cpu): `method`"."""
    task = response.task
    if response.source_language:
        task = f"{response.source_language}-{response.target_language}"
    return f"{response.model} ({task}, {response.precision} on {response.device}): {method}"


def build_arm_names(arms: Sequence[pb.Arm]) -> list[str]:
    """Return a unique display name for each of `arms`.

    Each arm must have a `name`, or a `model` and a `decoding` with its defaults filled in. A
    generated name omits default parameters unless that makes it ambiguous. A name that is still
    a duplicate gets a suffix such as " #2".
    """
    short_names = [arm.name or _format_short_arm_name(arm) for arm in arms]
    names: list[str] = []
    for arm, short_name in zip(arms, short_names, strict=True):
        base_name = short_name
        if not arm.name and short_names.count(short_name) > 1:
            base_name = f"{arm.model} ({format_decoding(arm.decoding)})"
        name = base_name
        suffix_number = 1
        while name in names or name == COPY_BASELINE_NAME:
            suffix_number += 1
            name = f"{base_name} #{suffix_number}"
        names.append(name)
    return names


def _format_short_arm_name(arm: pb.Arm) -> str:
    phrases = _describe_fields(arm.decoding)
    kept_phrases = [phrase for phrase in phrases if not OMITTED_PARAMETER_PATTERN.fullmatch(phrase)]
    search = ", ".join(kept_phrases).replace("beam, size", "beam")
    return f"{arm.model} ({search})"


def _describe_fields(message: Message) -> Iterator[str]:
    """Yield a phrase such as "size 4" for each field that is set and not neutral, recursively."""
    for field, value in message.ListFields():
        name = field.name.replace("_", " ")
        if isinstance(value, Message):
            if name != "constraints":
                yield name
            yield from _describe_fields(value)
        elif value == NEUTRAL_PARAMETER_VALUES.get(field.name):
            continue
        elif value is True:
            yield name
        elif isinstance(value, float):
            yield f"{name} {value:g}"
        else:
            yield f"{name} {value!r}"
