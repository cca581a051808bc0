"""The Helm chart, in a real API server under the restricted Pod Security level."""

import json
import os
import shutil

import psutil
import pytest
import trustme
import yaml
from cryptography.x509 import DNSName, load_pem_x509_certificates
from cryptography.x509.verification import PolicyBuilder, Store

from dragoman.bundle.registry import BUILT_IN_MODELS_DIRECTORY
from dragoman.config.settings import ServerSettings
from load.support.monitoring import wait_until
from support.kubernetes import NAMESPACE, PodSandbox, create_network_namespace, run_cluster
from support.processes import CHART_DIRECTORY, run_command, run_command_checked, run_in_background

pytestmark = pytest.mark.system

SERVICE_HOSTNAME = f"dragoman.{NAMESPACE}.svc"
STARTUP_TIMEOUT_SECONDS = 300
CURL_COMMAND = ("curl", "--fail", "--silent", "--show-error", "--noproxy", "*")
HEALTH_FLAGS_BY_SERVICE = {"": [], "liveness": ["--liveness"]}
API_KEYS = {
    "monitoring": {"key": "m" * 20},
    "web": {"key": "w" * 20, "requestsPerSecond": 2_000_000},
}
MINIMAL_VALUES = {"auth": {"allowUnauthenticated": True}}
FULL_VALUES = {
    "auth": {"keys": API_KEYS},
    "tls": {
        "secretName": "server-tls",
        "clientCaSecretName": "server-tls",
        "monitoringSecretName": "monitoring-tls",
    },
    "defaultModel": "news",
    "routes": {"en-de": "news", "*-de": "news"},
    "zoo": {"volume": {"persistentVolumeClaim": {"claimName": "models"}}},
    "settings": {"max_request_expansions": 60_000_000, "reload_seconds": 0.2, "workers": 1},
    "shutdown": {"lingerSeconds": 1},
    "autoscaling": {"enabled": True, "queuedSeconds": 0.25},
    "networkPolicy": {"egress": [{"ports": [{"port": 4317}]}]},
    "serviceMonitor": {"enabled": True},
    "prometheusRule": {"enabled": True},
    "dashboard": {"enabled": True},
}
EXPERIMENT_ARMS = [
    {"name": "narrow", "model": "news", "weight": 9},
    {"name": "wide", "model": "attention", "decoding": {"beam": {"size": 12}}},
]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A cluster with a restricted namespace, the Prometheus Operator's CRDs and two TLS Secrets."""
    with run_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        labels = {
            "pod-security.kubernetes.io/enforce": "restricted",
            "pod-security.kubernetes.io/warn": "restricted",
        }
        metadata = {"name": NAMESPACE, "labels": labels}
        cluster.create_resource({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        for resource_kind in "ServiceMonitor", "PrometheusRule":
            cluster.create_resource(build_operator_crd(resource_kind))
        cluster.run_tool_checked("kubectl", "wait", "--for=condition=Established", "crd", "--all")
        authority = trustme.CA()
        cluster.create_resource(build_tls_secret("server-tls", authority, SERVICE_HOSTNAME))
        cluster.create_resource(build_tls_secret("monitoring-tls", authority, "monitoring"))
        yield cluster


def build_operator_crd(resource_kind):
    """Return a Prometheus Operator CustomResourceDefinition that accepts any fields."""
    group = "monitoring.coreos.com"
    plural = f"{resource_kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": resource_kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


def build_tls_secret(name, authority, subject):
    certificate = authority.issue_cert(subject)
    files = {
        "ca.crt": authority.cert_pem.bytes().decode(),
        "tls.crt": certificate.cert_chain_pems[0].bytes().decode(),
        "tls.key": certificate.private_key_pem.bytes().decode(),
    }
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": files}


def run_helm(cluster, subcommand, release, values):
    arguments = [subcommand, release, CHART_DIRECTORY, "--values=-"]
    return cluster.run_tool("helm", *arguments, input=json.dumps(values))


def deploy_release(cluster, subcommand, release, values):
    """Install or upgrade `release`, and return the Deployment's Pod as the API server admits it.

    The Pod is submitted directly, because Pod Security admission only warns about a Deployment.
    """
    result = run_helm(cluster, subcommand, release, values)
    assert result.returncode == 0, result.stderr
    selector = f"--selector=app.kubernetes.io/instance={release}"
    [deployment] = cluster.get_resource("deployments", selector)["items"]
    pod = {"apiVersion": "v1", "kind": "Pod", **deployment["spec"]["template"]}
    pod["metadata"]["name"] = release
    return cluster.create_resource(pod, "--dry-run=server")


def get_test_pod(cluster, release):
    """Return the Pod that `helm test` would run, as the API server admits it."""
    hooks = yaml.safe_load_all(cluster.run_tool_checked("helm", "get", "hooks", release))
    [pod] = filter(None, hooks)
    return cluster.create_resource(pod, "--dry-run=server")


def get_environment(pod):
    return {variable["name"]: variable["value"] for variable in pod["spec"]["containers"][0]["env"]}


def matches_selector(pod, selector):
    return selector.items() <= pod["metadata"]["labels"].items()


def build_scrape_arguments(cluster, directory):
    """Return curl's arguments for the ServiceMonitor's scrape. TLS files go in `directory`."""
    monitor = cluster.get_resource("servicemonitor", "dragoman")["spec"]
    selector = ",".join(map("=".join, monitor["selector"]["matchLabels"].items()))
    [service] = cluster.get_resource("services", "-l", selector)["items"]
    [endpoint] = monitor["endpoints"]
    port_numbers = {port["name"]: port["port"] for port in service["spec"]["ports"]}
    port_number = port_numbers[endpoint["port"]]

    def read_secret_key(reference):
        return cluster.read_secret(reference["name"])[reference["key"]]

    tls = endpoint["tlsConfig"]
    references_by_flag = {
        "cacert": tls["ca"]["secret"],
        "cert": tls["cert"]["secret"],
        "key": tls["keySecret"],
    }
    arguments = ["--connect-to", "::127.0.0.1:"]
    for flag, reference in references_by_flag.items():
        (directory / flag).write_text(read_secret_key(reference))
        arguments += [f"--{flag}", directory / flag]
    authorization = endpoint["authorization"]
    api_key = read_secret_key(authorization["credentials"])
    arguments += ["--header", f"Authorization: {authorization['type']} {api_key}"]
    url = f"{endpoint['scheme']}://{tls['serverName']}:{port_number}{endpoint['path']}"
    return [*arguments, url]


def test_chart_passes_lint_and_its_settings_exist_in_the_server(cluster):
    arguments = ["lint", "--strict", CHART_DIRECTORY, "--values=-"]
    cluster.run_tool_checked("helm", *arguments, input=json.dumps(FULL_VALUES))

    schema = json.loads((CHART_DIRECTORY / "values.schema.json").read_text())
    assert schema["properties"]["settings"]["properties"].keys() < set(ServerSettings.model_fields)


@pytest.mark.parametrize(
    ("values", "expected_message"),
    [
        ({}, "waive authentication"),
        ({"tls": {"secretName": "server-tls"}}, "waive authentication"),
        ({"auth": {"keys": {"web": API_KEYS["web"]}}}, "auth.keys.monitoring"),
        ({"auth": {"keys": {"monitoring": {"key": "short"}}}}, "monitoring.key"),
        ({"auth": {"keys": API_KEYS, "existingSecret": "api-keys"}}, "not both"),
        ({"tls": {"clientCaSecretName": "server-tls"}}, "also needs"),
        (MINIMAL_VALUES | {"replica": 3}, "replica"),
        (MINIMAL_VALUES | {"settings": {"worker": 3}}, "worker"),
        (MINIMAL_VALUES | {"settings": {"rate_limit": 3}}, "per API key"),
        (
            MINIMAL_VALUES | {"settings": {"otlp_endpoint": "http://collector:4317"}},
            "networkPolicy.egress",
        ),
        (
            MINIMAL_VALUES | {"autoscaling": {"enabled": True, "cpuUtilization": 0}},
            "Autoscaling needs",
        ),
    ],
)
def test_chart_rejects_invalid_values(cluster, values, expected_message):
    result = run_helm(cluster, "install", "invalid", values)

    assert result.returncode != 0
    assert expected_message in result.stderr.replace("/", ".")


def test_cluster_enforces_restricted_pod_security(cluster):
    values = MINIMAL_VALUES | {"securityContext": {"allowPrivilegeEscalation": True}}

    with pytest.raises(AssertionError, match='forbidden: violates PodSecurity "restricted'):
        deploy_release(cluster, "install", "privileged", values)


def test_chart_installs_and_upgrades(cluster):
    pod = deploy_release(cluster, "install", "plain", MINIMAL_VALUES)
    test_pod = get_test_pod(cluster, "plain")
    environment = get_environment(pod)
    linger_seconds = int(environment["DRAGOMAN_LINGER_SECONDS"])
    shutdown_seconds = int(environment["DRAGOMAN_SHUTDOWN_SECONDS"])
    assert pod["spec"]["terminationGracePeriodSeconds"] > linger_seconds + shutdown_seconds
    assert not pod["spec"]["enableServiceLinks"]
    network_policy = cluster.get_resource("networkpolicy", "plain-dragoman")["spec"]
    for selector in (
        cluster.get_resource("service", "plain-dragoman")["spec"]["selector"],
        cluster.get_resource("service", "plain-dragoman-headless")["spec"]["selector"],
        cluster.get_resource("pdb", "plain-dragoman")["spec"]["selector"]["matchLabels"],
        network_policy["podSelector"]["matchLabels"],
    ):
        assert matches_selector(pod, selector)
        assert not matches_selector(test_pod, selector)

    gpu_values = {
        "auth": {"existingSecret": "api-keys"},
        "networkPolicy": {"clients": [], "monitoring": []},
        "gpu": {"enabled": True},
    }
    pod = deploy_release(cluster, "upgrade", "plain", gpu_values)
    [container] = pod["spec"]["containers"]
    assert container["image"].endswith("-gpu")
    assert container["resources"]["limits"]["nvidia.com/gpu"] == "1"
    assert get_environment(pod)["DRAGOMAN_DEVICE"] == "cuda"
    assert "DRAGOMAN_ALLOW_UNAUTHENTICATED" not in get_environment(pod)
    [ingress_rule] = cluster.get_resource("networkpolicy", "plain-dragoman")["spec"]["ingress"]
    [allowed_peer] = ingress_rule["from"]
    assert matches_selector(test_pod, allowed_peer["podSelector"]["matchLabels"])

    deploy_release(cluster, "upgrade", "plain", FULL_VALUES)
    cpu_metric, queue_metric = cluster.get_resource("hpa", "plain-dragoman")["spec"]["metrics"]
    assert cpu_metric["resource"]["name"] == "cpu"
    assert queue_metric["pods"]["target"]["averageValue"] == "250m"
    expected_rules = yaml.safe_load((CHART_DIRECTORY / "files/rules.yml").read_text())
    assert cluster.get_resource("prometheusrule", "plain-dragoman")["spec"] == expected_rules
    expected_dashboard = json.loads((CHART_DIRECTORY / "files/dashboard.json").read_text())
    [dashboard] = cluster.get_resource("configmap", "plain-dragoman-dashboard")["data"].values()
    assert json.loads(dashboard) == expected_dashboard


def test_chart_encrypts_api_keys_with_a_certificate_that_upgrades_keep(cluster):
    values = {"auth": {"keys": API_KEYS}}
    pod = deploy_release(cluster, "install", "keyed", values)
    files = cluster.read_secret("keyed-dragoman-tls")
    assert "DRAGOMAN_TLS_CERT" in get_environment(pod)
    assert "--tls-ca=/etc/dragoman/tls/ca.crt" in str(get_test_pod(cluster, "keyed"))
    verifier_policy = PolicyBuilder().store(
        Store(load_pem_x509_certificates(files["ca.crt"].encode()))
    )
    [certificate] = load_pem_x509_certificates(files["tls.crt"].encode())
    for service in "keyed-dragoman", "keyed-dragoman-headless":
        verifier = verifier_policy.build_server_verifier(DNSName(f"{service}.{NAMESPACE}.svc"))
        assert verifier.verify(certificate, intermediates=[])

    deploy_release(cluster, "upgrade", "keyed", values | {"replicas": 3})
    assert cluster.read_secret("keyed-dragoman-tls") == files

    values["auth"]["allowPlaintextKeys"] = True
    environment = get_environment(deploy_release(cluster, "upgrade", "keyed", values))
    assert "DRAGOMAN_TLS_CERT" not in environment
    assert environment["DRAGOMAN_ALLOW_PLAINTEXT_KEYS"] == "true"
    assert environment["DRAGOMAN_MAX_CACHE_MIB"] == "1000"


@pytest.mark.skipif(os.geteuid() != 0, reason="entering a network namespace needs root")
def test_rendered_pod_serves_and_reloads_after_an_upgrade(cluster, tmp_path):
    pod = deploy_release(cluster, "install", "dragoman", FULL_VALUES)
    test_pod = get_test_pod(cluster, "dragoman")
    shutil.copytree(BUILT_IN_MODELS_DIRECTORY / "transformer", tmp_path / "server/zoo/news")
    log_path = tmp_path / "log"

    def is_probe_successful(probe_name):
        assert process.poll() is None, log_path.read_text()
        probe = server_sandbox.container[probe_name]["grpc"]
        flags = [f"--server=127.0.0.1:{probe['port']}", *HEALTH_FLAGS_BY_SERVICE[probe["service"]]]
        return run_command(*test_sandbox.build_command("health", *flags)).returncode == 0

    def scrape_like_prometheus():
        arguments = build_scrape_arguments(cluster, tmp_path)
        return run_command_checked(*namespace.nsenter_command, *CURL_COMMAND, *arguments)

    with create_network_namespace(tmp_path, SERVICE_HOSTNAME) as namespace:
        server_sandbox = PodSandbox(cluster, pod, tmp_path / "server", namespace)
        test_sandbox = PodSandbox(cluster, test_pod, tmp_path / "test", namespace)
        test_command = test_sandbox.build_command()
        with run_in_background(server_sandbox.build_command(), log_path) as process:
            wait_until(
                lambda: process.poll() is not None or "serving" in log_path.read_text(),
                STARTUP_TIMEOUT_SECONDS,
            )
            for probe_name in "startupProbe", "readinessProbe", "livenessProbe":
                assert is_probe_successful(probe_name), probe_name
            assert "Hund" in run_command_checked(*test_command)
            assert "route en-de: news (set in routes)" in log_path.read_text()
            assert 'method="Translate",model="news",status="OK"' in scrape_like_prometheus()

            # New keys and experiments must apply without replacing the Pod.
            changes = {
                "auth": {"keys": {"monitoring": {"key": "n" * 20}}},
                "experiments": {"beams": {"default": True, "arms": EXPERIMENT_ARMS}},
            }
            upgraded_pod = deploy_release(cluster, "upgrade", "dragoman", FULL_VALUES | changes)
            assert get_environment(upgraded_pod) == get_environment(pod)
            assert cluster.get_resource("deployment", "dragoman")["metadata"]["generation"] == 1
            server_sandbox.update_volumes()
            wait_until(lambda: "key is not valid" in run_command(*test_command).stderr)
            test_sandbox.update_volumes()
            wait_until(lambda: "reloaded the models" in log_path.read_text())
            assert "Hund" in run_command_checked(*test_command)
            assert 'experiment="beams"' in scrape_like_prometheus()

            psutil.Process(process.pid).children()[0].terminate()
            assert process.wait(pod["spec"]["terminationGracePeriodSeconds"]) == 0
