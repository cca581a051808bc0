"""A real Prometheus server on a free loopback port."""

import json
from contextlib import contextmanager

from load.support.monitoring import wait_until
from support.processes import find_free_ports, run_in_background


@contextmanager
def run_prometheus(config, directory):
    """Run Prometheus in `directory` with the dict `config`, and yield its `host:port`."""
    (directory / "prometheus.yml").write_text(json.dumps(config))
    [port] = find_free_ports(1)
    address = f"127.0.0.1:{port}"
    command = ["prometheus", f"--web.listen-address={address}"]
    log_path = directory / "log"
    with run_in_background(command, log_path, cwd=directory):
        wait_until(lambda: "ready to receive" in log_path.read_text())
        yield address
