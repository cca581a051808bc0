"""An A/B experiment end to end: two replicas, ratings, a real Prometheus, and the CLI's verdict."""

import json
from collections import Counter
from contextlib import ExitStack

import numpy as np
import pytest

from dragoman.cli.main import main
from dragoman.client import Client
from load.support.harness import run_server
from load.support.monitoring import wait_until
from support.helpers import EXPERIMENT_TOML, SENTENCES
from support.prometheus import run_prometheus

pytestmark = pytest.mark.system

GOOD_RATES = {"old": 0.4, "new": 0.8}  # By arm.


def build_prometheus_config(servers):
    """Scrape each server in two jobs, a common misconfiguration that must not double the counts."""
    targets = [{"targets": [server.url.removeprefix("http://") for server in servers]}]
    jobs = [{"job_name": name, "static_configs": targets} for name in ("first", "duplicate")]
    return {"global": {"scrape_interval": "1s"}, "scrape_configs": jobs}


def run_replica(config_path, *flags):
    return run_server("--workers=1", f"--config={config_path}", *flags)


def test_experiment_command_aggregates_replicas_across_restarts(tmp_path, capsys, run_cli):
    config_path = tmp_path / "server.toml"
    config_path.write_text(EXPERIMENT_TOML)
    rng = np.random.default_rng(0)
    expected_ratings = Counter()

    def translate_and_rate(caller_keys, translate_client, rating_client, good_rates=GOOD_RATES):
        for key in caller_keys:
            assignment = translate_client.translate(SENTENCES[1], caller_key=key).assignment
            is_good = rng.random() < good_rates[assignment.arm]
            assert rating_client.rate(assignment.feedback_token, good=is_good)
            expected_ratings[assignment.arm, "good" if is_good else "bad"] += 1

    def wait_for_result(condition, *flags):
        """Return the first result of `dragoman experiment` that satisfies `condition`."""
        result = None

        def fetch_and_check_result():
            nonlocal result
            exit_status = main(["experiment", "--prometheus", prometheus, "--json", *flags])
            output = capsys.readouterr().out
            if exit_status != 0:
                return False
            result = json.loads(output)
            return condition(result)

        wait_until(fetch_and_check_result)
        return result

    def has_all_counts(result):
        """Responses and ratings are counted by different replicas, scraped at different times."""
        live_arms = [arm for arm in result["arms"] if arm["weight"]]
        actual_ratings = Counter(
            {(arm["name"], rating): arm[rating] for arm in live_arms for rating in ("good", "bad")}
        )
        response_count = sum(arm["answers"] for arm in live_arms)
        return actual_ratings == expected_ratings and response_count == expected_ratings.total()

    with ExitStack() as stack, ExitStack() as second_stack:
        first_server = stack.enter_context(run_replica(config_path))
        second_server = second_stack.enter_context(run_replica(config_path))
        prometheus_config = build_prometheus_config([first_server, second_server])
        prometheus = stack.enter_context(run_prometheus(prometheus_config, tmp_path))
        first_client = stack.enter_context(Client(first_server.address))
        second_client = stack.enter_context(Client(second_server.address))
        second_port_flags = [
            f"--port={second_server.address.rpartition(':')[2]}",
            f"--http-port={second_server.url.rpartition(':')[2]}",
        ]

        # One caller with many biased ratings does not produce a verdict.
        translate_and_rate("abcdef", first_client, second_client)
        biased_rates = {"old": 1, "new": 0}
        translate_and_rate(["a"] * 300, second_client, first_client, good_rates=biased_rates)
        early_result = wait_for_result(has_all_counts)
        assert early_result["verdict"].startswith("Not enough data")
        assert "one cohort" in early_result["warnings"][0]

        # The counts survive a restart, and many callers produce a verdict.
        second_stack.close()
        second_stack.enter_context(run_replica(config_path, *second_port_flags))
        second_client = stack.enter_context(Client(second_server.address))
        translate_and_rate(map(str, range(300)), first_client, second_client)
        translate_and_rate(map(str, range(300, 600)), second_client, first_client)
        final_result = wait_for_result(has_all_counts)
        version = final_result["version"]
        old_arm, new_arm, shadow_arm = final_result["arms"]
        assert final_result["winner"] == "new"
        assert version == early_result["version"]
        true_delta = GOOD_RATES["new"] - GOOD_RATES["old"]
        assert new_arm["good_gain"]["low"] < true_delta < new_arm["good_gain"]["high"]
        assert (old_arm["model"], old_arm["search"]) == ("fixed-vector", "greedy")
        assert shadow_arm["answers"] > 0
        assert new_arm["unanswered_share"] == 0
        report_path = tmp_path / "report.html"
        output = run_cli("experiment", "eras", "--prometheus", prometheus, "--report", report_path)
        assert "new wins" in output.out
        assert "new wins" in report_path.read_text()

        # A changed arm starts a new version. The file is new, or the first replica would reload it.
        second_stack.close()
        changed_config_path = tmp_path / "changed.toml"
        changed_config_path.write_text(EXPERIMENT_TOML.replace("greedy", "beam"))
        second_stack.enter_context(run_replica(changed_config_path, *second_port_flags))
        changed_result = wait_for_result(
            lambda result: result["version"] != version and result["warnings"]
        )
        assert [arm["good"] for arm in changed_result["arms"]] == [0, 0, 0]
        assert version in changed_result["warnings"][0]
        assert wait_for_result(has_all_counts, "--version", version)["winner"] == "new"

        assert "eras" in run_cli("experiment", '"}', "--prometheus", prometheus, status=1).err
        output = run_cli("experiment", "--prometheus", first_server.url, status=1)
        assert "not as Prometheus" in output.err
    assert "cannot reach" in run_cli("experiment", "--prometheus", prometheus, status=1).err
