"""Loads a recipe by merging the recipe that it extends, its own file, and `--set` overrides."""

import tomllib
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import webencodings
from pydantic import ValidationError

from dragoman.errors import InvalidArgument, format_validation_error
from dragoman.zoo.training.config.recipe import Recipe

BUILT_IN_RECIPE_DIRECTORY = Path(str(files("dragoman.zoo"))) / "recipes"

TomlTable = dict[str, Any]

_PARALLEL_KEYS = ("validation.source", "validation.target")
_TSV_KEYS = ("validation.tsv", "validation.columns")
_MODEL_KEYS = ("model.hyperparameters", "card.summary", "card.papers")
# Changing a key discards the inherited values of these keys, which would contradict it.
INVALIDATED_KEYS = {
    "corpora": ("card.data", "card.terms", "card.limits"),
    "languages.source": ("card.summary",),
    "languages.target": ("card.summary",),
    "model.architecture": ("model.start_from", *_MODEL_KEYS),
    "model.hyperparameters": ("card.summary",),
    "model.start_from": ("model.architecture", "tokenizer", "schedule.rate", *_MODEL_KEYS),
    "tokenizer.pieces": ("tokenizer.reuse",),
    "tokenizer.reuse": ("tokenizer.pieces",),
    "validation.source": (*_TSV_KEYS, "validation.quoted", "validation.reversal"),
    "validation.tsv": (*_PARALLEL_KEYS, "validation.reversal"),
    "validation.reversal": (*_PARALLEL_KEYS, *_TSV_KEYS, "validation.quoted"),
}


def find_recipe(name: str, directory: Path = Path()) -> Path:
    """Return the file `name` in `directory`, or else the built-in recipe `name`.

    Raises:
        InvalidArgument: If neither exists.
    """
    path = directory / name
    if path.is_file():
        return path
    built_in_paths = {file.stem: file for file in sorted(BUILT_IN_RECIPE_DIRECTORY.glob("*.toml"))}
    if name in built_in_paths:
        return built_in_paths[name]
    raise InvalidArgument(
        f"{path} is neither a file nor a built-in recipe: {', '.join(built_in_paths)}"
    )


def read_recipe(path: Path, overrides: Sequence[str] = ()) -> Recipe:
    """Read the recipe at `path`, and apply `overrides`: TOML lines such as `schedule.steps=100`.

    Raises:
        InvalidArgument: If a file or an override is not TOML, or the result is not a valid recipe.
    """
    table = _read_table(path.resolve(), child_paths=())
    override_table: TomlTable = {}
    for override in overrides:
        try:
            override_table = _merge_tables(override_table, tomllib.loads(override))
        except tomllib.TOMLDecodeError:
            raise InvalidArgument(
                f"{override!r} is not TOML, like seed=1 or 'model.architecture=\"attention\"'",
                "--set",
            ) from None
    try:
        return Recipe.model_validate(_extend_table(table, override_table))
    except ValidationError as error:
        raise InvalidArgument(f"{path}: {format_validation_error(error)}") from None


def _read_table(path: Path, child_paths: tuple[Path, ...]) -> TomlTable:
    """Read `path`, and resolve its `extends`. `child_paths` are the recipes that extend it."""
    if path in child_paths:
        raise InvalidArgument(f"{path} extends itself")
    try:
        # A byte order mark overrides the encoding.
        text, _ = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")
        table = tomllib.loads(text)
    except ValueError as error:
        raise InvalidArgument(f"{path} is not TOML in UTF-8: {error}") from None
    if "extends" not in table:
        return table
    base_path = find_recipe(str(table.pop("extends")), path.parent).resolve()
    return _extend_table(_read_table(base_path, (*child_paths, path)), table)


def _extend_table(base: TomlTable, overrides: TomlTable) -> TomlTable:
    """Delete the keys that `overrides` invalidates from `base`, and return the two merged."""
    invalidated_keys = [
        invalidated_key
        for key, dependent_keys in INVALIDATED_KEYS.items()
        if _get_value(overrides, key) not in (None, _get_value(base, key))
        for invalidated_key in dependent_keys
    ]
    for dotted_key in invalidated_keys:
        section_name, _, key = dotted_key.rpartition(".")
        section = base.get(section_name) if section_name else base
        if isinstance(section, dict):
            section.pop(key, None)
    return _merge_tables(base, overrides)


def _get_value(table: TomlTable, dotted_key: str) -> object:
    value: object = table
    for key in dotted_key.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _merge_tables(base: TomlTable, overrides: TomlTable) -> TomlTable:
    """Merge tables recursively. Any other value in `overrides` replaces the one in `base`."""
    merged = base | overrides
    for key, value in overrides.items():
        if isinstance(base.get(key), dict) and isinstance(value, dict):
            merged[key] = _merge_tables(base[key], value)
    return merged
