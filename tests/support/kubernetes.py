"""A real kube-apiserver and etcd on loopback, and a bubblewrap sandbox that simulates a node."""

import base64
import json
import os
import secrets
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import trustme

from load.support.monitoring import wait_until
from support.processes import (
    REPOSITORY_ROOT,
    find_free_ports,
    run_command,
    run_command_checked,
    run_in_background,
)

NAMESPACE = "shop"
API_SERVER_TIMEOUT_SECONDS = 120
# Mounted read-only in a sandbox, in place of the container image.
IMAGE_PATHS = (
    "/usr",
    "/lib",
    "/lib64",
    "/etc/ld.so.cache",
    sys.base_prefix,
    sys.prefix,
    REPOSITORY_ROOT,
)
IMAGE_CACHE_DIRECTORY = "/tmp/dragoman"


class Cluster:
    """Runs kubectl and helm in NAMESPACE, with the kubeconfig in `directory`."""

    def __init__(self, directory):
        self.flags = [f"--kubeconfig={directory}/kubeconfig", f"--namespace={NAMESPACE}"]
        self.environment = {"PATH": os.environ["PATH"], "HOME": str(directory)}

    def run_tool(self, tool, *arguments, **options):
        return run_command(tool, *self.flags, *arguments, env=self.environment, **options)

    def run_tool_checked(self, tool, *arguments, **options):
        return run_command_checked(tool, *self.flags, *arguments, env=self.environment, **options)

    def create_resource(self, manifest, *flags):
        """Create the resource in the dict `manifest`, and return it as the API server admits it."""
        arguments = ["create", *flags, "--filename=-", "--output=json"]
        return json.loads(self.run_tool_checked("kubectl", *arguments, input=json.dumps(manifest)))

    def get_resource(self, *arguments):
        return json.loads(self.run_tool_checked("kubectl", "get", *arguments, "--output=json"))

    def read_secret(self, name):
        data = self.get_resource("secret", name)["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}


@contextmanager
def run_cluster(directory):
    """Run etcd and kube-apiserver with their files in `directory`, and yield a Cluster."""
    client_port, peer_port, api_port = find_free_ports(3)
    etcd_url = f"http://127.0.0.1:{client_port}"
    peer_url = f"http://127.0.0.1:{peer_port}"
    _write_credentials(directory, f"https://127.0.0.1:{api_port}")
    etcd_command = [
        "etcd",
        f"--data-dir={directory}/etcd",
        f"--listen-client-urls={etcd_url}",
        f"--advertise-client-urls={etcd_url}",
        f"--listen-peer-urls={peer_url}",
        f"--initial-advertise-peer-urls={peer_url}",
        f"--initial-cluster=default={peer_url}",
    ]
    api_server_command = [
        "kube-apiserver",
        f"--etcd-servers={etcd_url}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",  # The reconciler rejects a loopback address.
        f"--secure-port={api_port}",
        f"--tls-cert-file={directory}/tls.crt",
        f"--tls-private-key-file={directory}/tls.key",
        f"--token-auth-file={directory}/tokens",
        "--authorization-mode=RBAC",
        "--service-account-issuer=test",
        f"--service-account-key-file={directory}/tls.key",
        f"--service-account-signing-key-file={directory}/tls.key",
        "--service-cluster-ip-range=10.96.0.0/24",
    ]
    cluster = Cluster(directory)
    log_path = directory / "api-server.log"

    def is_ready():
        assert api_server.poll() is None, log_path.read_text()
        return cluster.run_tool("kubectl", "get", "--raw=/readyz").returncode == 0

    with (
        run_in_background(etcd_command, directory / "etcd.log"),
        run_in_background(api_server_command, log_path) as api_server,
    ):
        wait_until(is_ready, API_SERVER_TIMEOUT_SECONDS)
        yield cluster


def _write_credentials(directory, server_url):
    """Write the API server's certificate and token file, and an administrator's kubeconfig."""
    authority = trustme.CA(key_type=trustme.KeyType.RSA)
    certificate = authority.issue_cert("127.0.0.1", key_type=trustme.KeyType.RSA)
    authority.cert_pem.write_to_path(directory / "ca.crt")
    certificate.cert_chain_pems[0].write_to_path(directory / "tls.crt")
    certificate.private_key_pem.write_to_path(directory / "tls.key")
    token = secrets.token_hex()
    (directory / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    endpoint = {"server": server_url, "certificate-authority": f"{directory}/ca.crt"}
    kubeconfig = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": endpoint}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    kubeconfig_path = directory / "kubeconfig"
    kubeconfig_path.touch(0o600)
    kubeconfig_path.write_text(json.dumps(kubeconfig))


class PodSandbox:
    """Simulates a Pod's container: its mounts, network and environment, on this checkout."""

    def __init__(self, cluster, pod, directory, network_namespace):
        self.cluster = cluster
        self.directory = directory
        self.network_namespace = network_namespace
        self.volumes = pod["spec"]["volumes"]
        [self.container] = pod["spec"]["containers"]
        self.update_volumes()

    def update_volumes(self):
        """Write the current contents of the Pod's Secrets and ConfigMaps to its volumes."""
        for volume in self.volumes:
            volume_directory = self.directory / volume["name"]
            volume_directory.mkdir(parents=True, exist_ok=True)
            if source := volume.get("secret"):
                files = self.cluster.read_secret(source["secretName"])
            elif source := volume.get("configMap"):
                files = self.cluster.get_resource("configmap", source["name"])["data"]
            else:
                continue
            if "items" in source:
                files = {item["path"]: files[item["key"]] for item in source["items"]}
            _publish_files(volume_directory, files)

    def build_command(self, *arguments):
        """Return a sandboxed `dragoman` command. `arguments` default to the container's."""
        flags = ["--die-with-parent", "--dev", "/dev", "--proc", "/proc", "--clearenv"]
        flags += ["--ro-bind", self.network_namespace.hosts_path, "/etc/hosts"]
        for mount in self.container["volumeMounts"]:
            assert "subPath" not in mount
            bind_flag = "--ro-bind" if mount.get("readOnly") else "--bind"
            flags += [bind_flag, self.directory / mount["name"], mount["mountPath"]]
        for path in IMAGE_PATHS:
            flags += ["--ro-bind-try", path, path]
        # Reuses the kernels that other tests have compiled.
        flags += ["--bind", os.environ["DRAGOMAN_CACHE"], IMAGE_CACHE_DIRECTORY]
        environment = {
            "DRAGOMAN_CACHE": IMAGE_CACHE_DIRECTORY,
            "HOME": "/tmp",
            "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
        }
        for variable in self.container.get("env", []):
            environment[variable["name"]] = variable["value"]
        for name, value in environment.items():
            flags += ["--setenv", name, value]
        flags += ["--remount-ro", "/", "--chdir", "/"]
        command = [sys.executable, "-m", "dragoman.cli", *(arguments or self.container["args"])]
        return [*self.network_namespace.nsenter_command, "bwrap", *flags, *command]


def _publish_files(volume_directory, files):
    """Like the kubelet, link each file into ..data, and swap that link atomically."""
    version_directory = Path(tempfile.mkdtemp(prefix="..", dir=volume_directory))
    for name, text in files.items():
        (version_directory / name).write_text(text)
        link = volume_directory / name
        if not link.is_symlink():
            link.symlink_to(f"..data/{name}")
    temporary_link = volume_directory / "..next"
    temporary_link.symlink_to(version_directory.name)
    temporary_link.replace(volume_directory / "..data")


class NetworkNamespace:
    """The network namespace of process `pid`, and the /etc/hosts to use in it."""

    def __init__(self, pid, hosts_path):
        self.nsenter_command = ["nsenter", f"--net=/proc/{pid}/ns/net"]
        self.hosts_path = hosts_path


@contextmanager
def create_network_namespace(directory, hostname):
    """Yield a NetworkNamespace with only a loopback interface, to which `hostname` resolves."""
    hosts_path = directory / "hosts"
    hosts_path.write_text(f"127.0.0.1 localhost {hostname}\n")
    # The namespace exists as long as this process does.
    command = ["bwrap", "--die-with-parent", "--unshare-net", "--dev-bind", "/", "/", "sleep", "1h"]
    with run_in_background(command, directory / "network.log") as process:
        get_children = psutil.Process(process.pid).children
        wait_until(lambda: [child.name() for child in get_children()] == ["sleep"])
        yield NetworkNamespace(get_children()[0].pid, hosts_path)
