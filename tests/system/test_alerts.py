"""The alert rules and the dashboard, under promtool and against a real Prometheus."""

import json
import re
import shutil
from functools import partial
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
import yaml
from safetensors.numpy import load_file

from dragoman.bundle.loader import compute_file_sha256
from dragoman.bundle.manifest import MANIFEST_FILENAME, WEIGHTS_FILENAME
from dragoman.bundle.registry import BUILT_IN_MODELS_DIRECTORY
from dragoman.client import Client, Greedy
from load.support.harness import run_server
from load.support.monitoring import wait_until
from support.helpers import SENTENCES
from support.processes import (
    CHART_DIRECTORY,
    DEPLOY_DIRECTORY,
    REPOSITORY_ROOT,
    run_command_checked,
)
from support.prometheus import run_prometheus

pytestmark = pytest.mark.system

RULES_PATH = CHART_DIRECTORY / "files" / "rules.yml"
RULE_TESTS_PATH = DEPLOY_DIRECTORY / "rules_test.yml"
DASHBOARD_PATH = CHART_DIRECTORY / "files" / "dashboard.json"
SCALED_MILLISECONDS_BY_UNIT = {"m": 600, "h": 36_000, "d": 864_000}  # 100 times shorter.
MIN_LATENCY_REQUESTS = 20  # With fewer, the rules do not evaluate latency.


def scale_durations(rules):
    """Shorten every duration in the text of `rules`."""

    def scale_duration(match):
        return f"{int(match['count']) * SCALED_MILLISECONDS_BY_UNIT[match['unit']]}ms"

    return re.sub(r"\b(?P<count>\d+)(?P<unit>[mhd])\b", scale_duration, rules)


def write_broken_bundle(directory):
    """Write a valid bundle with zeroed cross-attention, so that it ignores the source."""
    shutil.copytree(BUILT_IN_MODELS_DIRECTORY / "transformer", directory)
    weights_path = directory / WEIGHTS_FILENAME
    # The bytes are replaced in place, because the graphs locate each tensor by its file offset.
    data = weights_path.read_bytes()
    for name, tensor in load_file(weights_path).items():
        if "cross_attention" in name and tensor.ndim == 2:
            data = data.replace(tensor.tobytes(), bytes(tensor.nbytes))
    weights_path.write_bytes(data)
    manifest_path = directory / MANIFEST_FILENAME
    manifest = json.loads(manifest_path.read_text())
    manifest["sha256"][WEIGHTS_FILENAME] = compute_file_sha256(weights_path)
    manifest_path.write_text(json.dumps(manifest))


def query_prometheus(address, query):
    """Return the series that the instant `query` selects."""
    url = f"http://{address}/api/v1/query?{urlencode({'query': query})}"
    with build_opener(ProxyHandler({})).open(url) as response:
        return json.load(response)["data"]["result"]


def list_dashboard_queries(run_query):
    """Return the panels' queries as Grafana would send them, with every variable set to All."""
    dashboard = json.loads(DASHBOARD_PATH.read_text())
    variable_values = {"__rate_interval": "5s"}
    for variable in dashboard["templating"]["list"]:
        if variable["type"] == "query":
            match = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"])
            metric, label = match.groups()
            alternatives = "|".join({series["metric"][label] for series in run_query(metric)})
            variable_values[variable["name"]] = variable.get("allValue", f"({alternatives})")
    return [
        re.sub(r"\$([a-z_]+)", lambda match: variable_values[match[1]], target["expr"])
        for panel in dashboard["panels"]
        if panel["type"] != "row"
        for target in panel["targets"]
    ]


def send_traffic(client):
    for model in "news", "transformer":
        # max_length disables retries, which would keep the sentence rate below the rules' minimum.
        client.translate(SENTENCES[:9] * 3, model=model, strategy=Greedy(), max_length=40)
    client.translate(SENTENCES[:9], max_length=1, study=True)
    for _ in range(MIN_LATENCY_REQUESTS):
        client.translate(SENTENCES[1], strategy=Greedy())


def test_rules_pass_their_promtool_tests():
    run_command_checked("promtool", "check", "rules", RULES_PATH)
    run_command_checked("promtool", "test", "rules", RULE_TESTS_PATH)


def test_every_alert_has_a_promtool_test_and_a_runbook_section():
    [group] = yaml.safe_load(RULES_PATH.read_text())["groups"]
    alert_names = {rule["alert"] for rule in group["rules"] if "alert" in rule}
    runbook = (REPOSITORY_ROOT / "docs/runbook.md").read_text()

    assert set(re.findall(r"alertname: (\w+)", RULE_TESTS_PATH.read_text())) == alert_names
    assert set(re.findall(r"## (Dragoman\w+)", runbook)) == alert_names


def test_broken_bundle_fires_alerts_and_dashboard_has_data(tmp_path):
    zoo = tmp_path / "zoo"
    shutil.copytree(BUILT_IN_MODELS_DIRECTORY / "transformer", zoo / "news")
    write_broken_bundle(tmp_path / "broken")
    (tmp_path / "rules.yml").write_text(scale_durations(RULES_PATH.read_text()))

    def send_traffic_until(query):
        def send_and_query():
            send_traffic(client)
            return run_query(query)

        wait_until(send_and_query, timeout_seconds=120)

    def get_model_labels(query):
        return {series["metric"]["model"] for series in run_query(query)}

    def has_data(query):
        return any(series["value"][1] != "NaN" for series in run_query(query))

    with run_server(f"--zoo={zoo}", "--reload-seconds=0.2", "--log-requests=none") as server:
        target = {"targets": [server.url.removeprefix("http://")], "labels": {"namespace": "shop"}}
        config = {
            "global": {"scrape_interval": "500ms"},
            "rule_files": ["rules.yml"],
            "scrape_configs": [{"job_name": "dragoman", "static_configs": [target]}],
        }
        with run_prometheus(config, tmp_path) as prometheus, Client(server.address) as client:
            run_query = partial(query_prometheus, prometheus)
            send_traffic_until("count(dragoman:live_length_ratio:baseline) == 2")
            send_traffic_until("dragoman:live_request_seconds:baseline")
            drift_query = 'ALERTS{alertname="DragomanLengthRatioDrift"}'
            assert run_query(f"count_over_time({drift_query}[1h])") == []

            (zoo / "news").rename(tmp_path / "good")
            (tmp_path / "broken").rename(zoo / "news")
            send_traffic_until('ALERTS{alertname="DragomanLengthRatioDrift", alertstate="firing"}')
            assert get_model_labels(drift_query) == {"news"}
            low_coverage_query = 'ALERTS{alertname="DragomanLowCoverage", alertstate="firing"}'
            send_traffic_until(low_coverage_query)
            assert get_model_labels(low_coverage_query) == {"news"}

            queries = list_dashboard_queries(run_query)
            assert queries
            assert [query for query in queries if not has_data(query)] == []
            # A rule with a misspelled metric would pass a promtool test that misspells it too.
            metric_names = set(re.findall(r"dragoman[_:][\w:]+", RULES_PATH.read_text()))
            missing_names = [
                name for name in metric_names if not run_query(f"count_over_time({name}[1h])")
            ]
            assert missing_names == []
