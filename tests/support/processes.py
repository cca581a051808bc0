"""Repository paths and subprocess helpers."""

import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
DEPLOY_DIRECTORY = REPOSITORY_ROOT / "deploy"
CHART_DIRECTORY = DEPLOY_DIRECTORY / "helm" / "dragoman"
MAX_REPORTED_CHARACTERS = 3000


def run_command(*command, **options):
    """Run `command` and capture its output as text. `options` go to `subprocess.run`."""
    return subprocess.run([*map(str, command)], capture_output=True, text=True, **options)


def run_command_checked(*command, **options):
    """Run `command`, assert that it succeeds, and return its standard output."""
    result = run_command(*command, **options)
    output_tail = result.stdout[-MAX_REPORTED_CHARACTERS:]
    error_tail = result.stderr[-MAX_REPORTED_CHARACTERS:]
    assert result.returncode == 0, output_tail + error_tail
    return result.stdout


def find_free_ports(count):
    """Return `count` distinct loopback ports that are currently unused."""
    with ExitStack() as stack:
        listeners = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in listeners]


@contextmanager
def run_in_background(command, log_path, **options):
    """Yield a process that writes both output streams to `log_path`, and kill it on exit."""
    arguments = [*map(str, command)]
    with (
        log_path.open("w") as log_file,
        subprocess.Popen(arguments, stdout=log_file, stderr=log_file, **options) as process,
    ):
        try:
            yield process
        finally:
            process.kill()
