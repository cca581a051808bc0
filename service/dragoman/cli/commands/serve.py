"""`dragoman serve`: runs the gRPC and HTTP server."""

import asyncio
from argparse import ArgumentParser, Namespace
from functools import partial

from dragoman.cli.options.common import add_settings_arguments, get_settings_overrides
from dragoman.config.settings import ServerSettings

# `add_settings_arguments` always adds --config, and experiments are too nested for a flag.
EXCLUDED_SETTING_NAMES = ("config", "experiments")


def add_arguments(parser: ArgumentParser) -> None:
    names = [name for name in ServerSettings.model_fields if name not in EXCLUDED_SETTING_NAMES]
    add_settings_arguments(parser, names)


def run(options: Namespace) -> None:
    # The server calls this again when it reloads.
    load_settings = partial(ServerSettings.load, **get_settings_overrides(options))
    settings = load_settings()

    # Imported late, so that --help and invalid settings do not load the runtime.
    from dragoman.server.lifecycle import serve

    asyncio.run(serve(settings, load_settings))
