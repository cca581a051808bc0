"""Start a server and run Locust scenarios against it. All options are passed to Locust."""

import argparse
import subprocess
import sys
from itertools import takewhile
from pathlib import Path
from tempfile import TemporaryDirectory

from load.support.harness import run_server
from load.support.scenario_config import EXPERIMENT_NAME, SCENARIOS

SERVER_CONFIG = f"""
[experiments.{EXPERIMENT_NAME}]
arms = [
    {{ name = "control", model = "transformer" }},
    {{ name = "older", model = "attention" }},
    {{ name = "next", model = "ensemble", shadow = true }},
]
"""
DEFAULT_SCENARIO_NAMES = [name for name in SCENARIOS if name != "soak"]
LOCUSTFILE_PATH = Path(__file__).with_name("locustfile.py")


def main() -> int:
    choices = ", ".join(SCENARIOS)
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("scenario", nargs="*", help=f"any of {choices}; default: all but soak")
    # Scenario names must precede the options, so that the value in `-t 10s` is not read as a name.
    arguments = sys.argv[1:]
    positionals = list(takewhile(lambda argument: not argument.startswith("-"), arguments))
    locust_options = arguments[len(positionals) :]
    if "-h" in locust_options or "--help" in locust_options:
        parser.print_help()
        return 0
    names = positionals or DEFAULT_SCENARIO_NAMES
    if unknown_names := set(names) - SCENARIOS.keys():
        parser.error(f"unknown scenario {min(unknown_names)!r}; choose from {choices}")

    failed_names = []
    with TemporaryDirectory() as directory:
        config_path = Path(directory, "dragoman.toml")
        config_path.write_text(SERVER_CONFIG)
        with run_server(f"--config={config_path}") as server:
            for name in names:
                if run_scenario(name, server.address, locust_options) != 0:
                    failed_names.append(name)
    if failed_names:
        print(f"Failed: {', '.join(failed_names)}")
        return 1
    print(f"Passed: {', '.join(names)}")
    return 0


def run_scenario(name: str, address: str, locust_options: list[str]) -> int:
    """Run Locust in a subprocess, and return its exit status."""
    print(f"\nScenario {name}", flush=True)
    command = [sys.executable, "-m", "locust", "-f", str(LOCUSTFILE_PATH)]
    command += ["--headless", "--only-summary", "--loglevel=WARNING"]
    command += [*locust_options, f"--host={address}", f"--scenario={name}"]
    return subprocess.run(command).returncode


if __name__ == "__main__":
    sys.exit(main())
