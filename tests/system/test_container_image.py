"""The Dockerfile, built by buildah on a locally bootstrapped base image, and the Compose file."""

import json
import os
import re
import shutil
import ssl
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from dragoman.bundle.registry import BUILT_IN_MODELS_DIRECTORY
from dragoman.client import Client
from load.support.monitoring import wait_until
from support.processes import (
    DEPLOY_DIRECTORY,
    REPOSITORY_ROOT,
    find_free_ports,
    run_command,
    run_command_checked,
    run_in_background,
)

pytestmark = pytest.mark.system
requires_root = pytest.mark.skipif(os.geteuid() != 0, reason="debootstrap and chroot need root")

BASE_IMAGE = "localhost/test-base"
STARTUP_TIMEOUT_SECONDS = 300
SHUTDOWN_TIMEOUT_SECONDS = 60


class Buildah:
    """Runs buildah with its storage in `directory`, and without a container runtime."""

    def __init__(self, directory):
        # vfs works everywhere, but copies the whole image for each layer.
        for driver in "overlay", "vfs":
            self.command = [
                "buildah",
                f"--storage-driver={driver}",
                f"--root={directory}/{driver}",
                f"--runroot={directory}/{driver}-run",
            ]
            if run_command(*self.command, "info").returncode == 0:
                break
        self.caches_layers = driver == "overlay"

    def run_subcommand(self, *arguments):
        return run_command_checked(*self.command, *arguments).strip()

    def build_image(self, tag, *extra_flags):
        """Build the Dockerfile, and return the mounted Image."""
        flags = ["--isolation=chroot", "--format=docker", f"--layers={self.caches_layers}"]
        flags += [f"--build-arg=BASE={BASE_IMAGE}", f"--file={DEPLOY_DIRECTORY}/Dockerfile"]
        self.run_subcommand("build", f"--tag={tag}", *extra_flags, *flags, REPOSITORY_ROOT)
        config = json.loads(self.run_subcommand("inspect", "--type=image", tag))["Docker"]["config"]
        container = self.run_subcommand("from", "--pull-never", tag)
        return Image(Path(self.run_subcommand("mount", container)), config)


class Image:
    """A mounted image, which runs under bubblewrap because buildah has no read-only root."""

    def __init__(self, root, config):
        self.root = root
        self.config = config
        self.default_arguments = [*config["Entrypoint"], *config["Cmd"]]

    def build_command(self, *arguments, bwrap_flags=(), **settings):
        """Return a command that runs `arguments` as the image's user, with its environment.

        Each of `settings` becomes a DRAGOMAN_ variable.
        """
        environment = dict(entry.split("=", 1) for entry in self.config["Env"])
        environment |= {f"DRAGOMAN_{name.upper()}": value for name, value in settings.items()}
        command = ["bwrap", "--die-with-parent", "--ro-bind", self.root, "/", "--clearenv"]
        command += [*bwrap_flags, "--dev", "/dev", "--proc", "/proc", "--chdir", "/"]
        for name, value in environment.items():
            command += ["--setenv", name, value]
        user, group = self.config["User"].split(":")
        command += ["setpriv", f"--reuid={user}", f"--regid={group}", "--clear-groups"]
        # Changing the user clears the signal that --die-with-parent set.
        return [*command, "--pdeathsig=KILL", *arguments]

    @contextmanager
    def run_server(self, directory):
        """Run the default command with `directory`/tmp as /tmp, and yield the gRPC address.

        It also verifies the image's health check, and a clean exit on SIGTERM.
        """
        tmp_directory = directory / "tmp"
        tmp_directory.mkdir()
        tmp_directory.chmod(0o1777)
        port, http_port, health_port = find_free_ports(3)
        settings = {
            "host": "127.0.0.1",
            "port": port,
            "http_port": http_port,
            "health_port": health_port,
            "linger_seconds": 0,
        }
        check_type, check_script = self.config["Healthcheck"]["Test"]
        assert check_type == "CMD-SHELL"
        health_command = self.build_command("sh", "-c", check_script, **settings)
        assert run_command(*health_command).returncode != 0

        serve_command = self.build_command(
            *self.default_arguments, bwrap_flags=["--bind", tmp_directory, "/tmp"], **settings
        )
        log_path = directory / "log"
        with run_in_background(serve_command, log_path) as process:
            wait_until(
                lambda: process.poll() is not None or "serving" in log_path.read_text(),
                STARTUP_TIMEOUT_SECONDS,
            )
            assert process.poll() is None, log_path.read_text()
            run_command_checked(*health_command)
            yield f"127.0.0.1:{port}"
            psutil.Process(process.pid).children()[0].terminate()
            assert process.wait(SHUTDOWN_TIMEOUT_SECONDS) == 0


def create_base_image(buildah):
    """Commit BASE_IMAGE: a minimal Debian with Python from conda-forge."""
    container = buildah.run_subcommand("from", "scratch")
    root = Path(buildah.run_subcommand("mount", container))
    run_command_checked("debootstrap", "--variant=minbase", "bookworm", root)
    # Debian's own Python is too old.
    python_version = (REPOSITORY_ROOT / ".python-version").read_text().strip()
    flags = ["--yes", "--channel=conda-forge", "--always-copy"]
    flags += [f"--prefix={root}/opt/python", "--relocate-prefix=/opt/python"]
    run_command_checked("micromamba", "create", *flags, f"python={python_version}")
    shutil.rmtree(root / "var/cache/apt")
    # pip in the image must trust the same certificate authorities as the host.
    shutil.copy(ssl.get_default_verify_paths().cafile, root / "etc/trusted.pem")
    path_flag = f"--env=PATH=/opt/python/bin:/usr/sbin:{os.defpath}"
    buildah.run_subcommand("config", path_flag, "--env=PIP_CERT=/etc/trusted.pem", container)
    buildah.run_subcommand("commit", "--rm", container, BASE_IMAGE)


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    directory = tmp_path_factory.mktemp("buildah")
    buildah = Buildah(directory)
    create_base_image(buildah)
    yield buildah
    buildah.run_subcommand("rm", "--all")
    run_command("umount", directory / "overlay/overlay")  # The overlay driver leaves it mounted.
    shutil.rmtree(directory)


@pytest.fixture(scope="module")
def default_image(buildah):
    return buildah.build_image("default")


def list_kernel_files(directory):
    return {path.relative_to(directory) for path in directory.rglob("*.gz")}


def parse_pins(requirements):
    """Return the normalized name and the version of each `name==version` line."""
    pins = re.findall(r"^(\S+)==(\S+)", requirements, re.MULTILINE)
    return {(re.sub("[_.]", "-", name.lower()), version) for name, version in pins}


def find_model_files_in_layers(buildah, tag, directory):
    """Export the image `tag` to `directory`, and list its weights, tokenizers and wheels."""
    buildah.run_subcommand("push", "--disable-compression", tag, f"dir:{directory}")
    listing = ""
    for layer in json.loads((directory / "manifest.json").read_text())["layers"]:
        layer_path = directory / layer["digest"].removeprefix("sha256:")
        listing += run_command_checked("tar", "tf", layer_path)
    shutil.rmtree(directory)
    return re.findall(r".*(?:\.safetensors|pieces\.model|dragoman.*\.(?:whl|zip))\n", listing)


def render_compose_config(**environment):
    command = ["docker-compose", f"--file={DEPLOY_DIRECTORY}/compose.yaml", "config"]
    return run_command(*command, "--format=json", env={"PATH": os.environ["PATH"], **environment})


@requires_root
def test_image_translates_with_its_precompiled_kernels(default_image, tmp_path):
    with default_image.run_server(tmp_path) as address, Client(address) as client:
        assert "Hund" in client.translate("A dog runs.").translations[0].text

    expected = list_kernel_files(default_image.root / "opt/dragoman/kernels")
    assert expected
    assert list_kernel_files(tmp_path / "tmp/dragoman/kernels") == expected


@requires_root
def test_image_has_locked_versions_cpu_onnxruntime_and_no_torch(default_image):
    installed_pins = parse_pins(run_command_checked(*default_image.build_command("pip", "freeze")))

    installed_names = {name for name, _ in installed_pins}
    assert installed_names & {"onnxruntime", "onnxruntime-gpu", "torch"} == {"onnxruntime"}
    assert installed_pins <= parse_pins((REPOSITORY_ROOT / "requirements.lock").read_text())
    assert default_image.config["User"] == "65532:65532"


@requires_root
def test_image_does_not_start_without_authentication(default_image):
    # The network is unshared in case it does start.
    command = default_image.build_command(
        *default_image.default_arguments, bwrap_flags=["--unshare-net"]
    )

    result = run_command(*command, timeout=120)

    assert result.returncode != 0
    assert re.search("allow.unauthenticated", result.stderr)


@requires_root
@pytest.mark.usefixtures("default_image")  # Its cached layers must not bring the weights back.
def test_image_without_built_in_models_has_them_in_no_layer(buildah, tmp_path):
    image = buildah.build_image("bare", "--build-arg=BUILT_IN_MODELS=false")

    assert find_model_files_in_layers(buildah, "default", tmp_path / "default")
    assert find_model_files_in_layers(buildah, "bare", tmp_path / "bare") == []

    zoo = tmp_path / "zoo"
    shutil.copytree(BUILT_IN_MODELS_DIRECTORY / "transformer", zoo / "custom")
    arguments = [*image.config["Entrypoint"], "models", "--json"]
    command = image.build_command(
        *arguments, bwrap_flags=["--ro-bind", zoo, "/mnt"], zoo="/mnt", default_model="custom"
    )
    output = run_command_checked(*command)
    assert [json.loads(line)["name"] for line in output.splitlines()] == ["custom"]


def test_compose_requires_a_grafana_password():
    result = render_compose_config()

    assert result.returncode != 0
    assert "GRAFANA_PASSWORD" in result.stderr


def test_compose_publishes_on_loopback_and_mounts_existing_files():
    config = json.loads(render_compose_config(GRAFANA_PASSWORD="test-password").stdout)

    services = config["services"].values()
    assert {port["host_ip"] for service in services for port in service["ports"]} == {"127.0.0.1"}
    mounts = [mount for service in services for mount in service.get("volumes", [])]
    bind_sources = [Path(mount["source"]) for mount in mounts if mount["type"] == "bind"]
    assert bind_sources
    assert all(path.is_file() for path in bind_sources)
    prometheus_config_path = DEPLOY_DIRECTORY / "compose/prometheus.yml"
    run_command_checked("promtool", "check", "config", "--syntax-only", prometheus_config_path)
