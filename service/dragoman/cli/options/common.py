"""The flags that select a model, override settings, and choose a local or a remote client."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from dragoman.cli.options.server_connection import add_connection_arguments, read_connection_options
from dragoman.cli.options.value_parsers import parse_utf8_text
from dragoman.client import Client, LocalClient, Translator
from dragoman.client.requests import ModelOptions
from dragoman.config.settings import ServerSettings
from dragoman.errors import InvalidArgument

# The settings of the in-process engine that have a flag in commands other than `serve`.
ENGINE_SETTING_NAMES = (
    "zoo",
    "routes",
    "device",
    "precision",
    "workers",
    "batch_rows",
    "max_state_mib",
)


def add_encoding_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--encoding",
        default="utf-8",
        help="the encoding of input files that have no byte order mark (default: %(default)s)",
    )


def add_model_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        type=parse_utf8_text,
        help="a model that `dragoman models` lists (default: chosen by language pair or task)",
    )


def add_language_arguments(parser: ArgumentParser, can_detect: bool = False) -> None:
    """Add --from and --to. `can_detect` says whether the command supports `--from auto`."""
    source_help = "the source language, such as en"
    if can_detect:
        source_help += ", or auto to detect it"
    parser.add_argument(
        "--source-language", "--from", type=parse_utf8_text, metavar="CODE", help=source_help
    )
    parser.add_argument(
        "--target-language",
        "--to",
        type=parse_utf8_text,
        metavar="CODE",
        help="the target language, such as fr",
    )


def add_model_selection_arguments(parser: ArgumentParser) -> None:
    """Add the flags that `get_model_selection` reads."""
    add_model_argument(parser)
    add_language_arguments(parser, can_detect=True)
    parser.add_argument(
        "--task", type=parse_utf8_text, help="a task other than translation, such as summarize"
    )


def get_model_selection(options: Namespace) -> ModelOptions:
    return ModelOptions(
        model=options.model,
        source_language=options.source_language,
        target_language=options.target_language,
        task=options.task,
    )


def add_settings_arguments(parser: ArgumentParser, setting_names: Iterable[str]) -> None:
    """Add --config, and a flag for each of `setting_names`, generated from `ServerSettings`."""
    group = parser.add_argument_group(
        "settings",
        "Each setting can also be given as a DRAGOMAN_<NAME> environment variable, or as a key in "
        "the --config file.",
    )
    group.add_argument(
        "--config", type=Path, metavar="FILE", help="read settings from this TOML file"
    )
    for name in setting_names:
        field = ServerSettings.model_fields[name]
        flag = _format_flag_name(name)
        if field.annotation is bool:
            group.add_argument(flag, action="store_const", const=True, help=field.description)
            continue
        default_note = "" if field.default in (None, "", {}) else f" (default: {field.default})"
        metavar = name.split("_")[-1].upper()
        group.add_argument(flag, metavar=metavar, help=f"{field.description}{default_note}")


def get_settings_overrides(options: Namespace) -> dict[str, Any]:
    """Return the settings that were given as flags, by name."""
    setting_names = ("config", *ServerSettings.model_fields)
    values = {name: getattr(options, name, None) for name in setting_names}
    return {name: value for name, value in values.items() if value is not None}


def add_client_arguments(
    parser: ArgumentParser, setting_names: Iterable[str] = ENGINE_SETTING_NAMES
) -> None:
    """Add the flags that `open_client` reads."""
    add_connection_arguments(parser)
    add_settings_arguments(parser, setting_names)


def open_client(options: Namespace, **fixed_settings: Any) -> Translator:
    """Return a client of --server, or else an in-process client.

    `fixed_settings` apply only in process, where they take precedence over the flags.

    Raises:
        InvalidArgument: If a flag applies only to the other type of client.
    """
    overrides = get_settings_overrides(options)
    if not options.server:
        if any(read_connection_options(options).values()):
            raise InvalidArgument("--api-key-file and the --tls flags need --server")
        return LocalClient(**overrides | fixed_settings)
    if overrides:
        flags = ", ".join(map(_format_flag_name, overrides))
        raise InvalidArgument("a server has its own settings; pass them to `dragoman serve`", flags)
    return Client(options.server, **read_connection_options(options))


def _format_flag_name(setting_name: str) -> str:
    return "--" + setting_name.replace("_", "-")
