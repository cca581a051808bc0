"""The load tests run at small sizes, and report the right checks. No assertion depends on speed."""

import asyncio
import json
import re
import sys
from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest
from grpc import StatusCode

from dragoman.client import translate_request
from load.overload import TRANSLATE_METHOD_PATH, LoadPhase, ResponseRecord, check_overload_phase
from load.support.harness import run_server
from load.support.http2_client import INITIAL_WINDOW_BYTES, CallStatus, Http2Channel
from load.support.monitoring import scrape_metrics, wait_until
from load.support.request_generator import is_loopback
from load.support.scenario_config import SCENARIOS
from support.processes import REPOSITORY_ROOT, run_command

pytestmark = pytest.mark.system

NO_SPEED_THRESHOLDS = ["--most-seconds=inf", "--least-rate=0"]
API_KEY = "a-key-for-the-load-tests"
RATE_LIMITED_API_KEY = f"{API_KEY}-2"


def run_module(*arguments):
    return run_command(sys.executable, "-m", *arguments, cwd=REPOSITORY_ROOT)


def run_locust(address, *options):
    flags = ["-f", "load/locustfile.py", "--headless", "--only-summary", f"--host={address}"]
    return run_module("locust", *flags, *options)


def parse_checks(result):
    """Return the names of the passed and the failed checks, and verify the exit status."""
    output = result.stdout + result.stderr
    passed = set(re.findall(r"^met +(.+?):", output, re.MULTILINE))
    failed = set(re.findall(r"^MISSED +(.+?):", output, re.MULTILINE))
    assert passed | failed, output
    assert result.returncode == (1 if failed else 0), output
    return passed, failed


def test_locust_default_scenario_has_no_failures(server):
    options = ["--users=4", "--spawn-rate=4", "--run-time=3s", "--json"]

    result = run_locust(server.address, *options, *NO_SPEED_THRESHOLDS)

    assert result.returncode == 0, result.stderr
    rows = json.loads(result.stdout)
    assert sum(row["num_requests"] for row in rows) > 0
    assert sum(row["num_failures"] for row in rows) == 0


def test_locust_open_loop_follows_its_schedule_and_fails_a_missed_threshold(server):
    options = ["--scenario=spike", "--rate=100", "-u", "2", "-t", "2s", "--json"]

    result = run_locust(server.address, *options, "--most-seconds=0", "--least-rate=0")

    assert parse_checks(result) == ({"failures", "throughput"}, {"latency"})
    scenario = replace(SCENARIOS["spike"], rate=100, duration_seconds=2)
    scheduled_count = len(list(scenario.generate_send_times()))
    assert 0 < sum(row["num_requests"] for row in json.loads(result.stdout)) <= scheduled_count


def test_locust_fails_when_calls_fail(server):
    options = ["--scenario=ab", "--experiment=absent", "-u", "1", "-t", "1s", "--most-seconds=inf"]

    _, failed = parse_checks(run_locust(server.address, *options))

    assert failed == {"failures", "throughput"}


def test_spike_scenario_peaks_in_its_middle_fifth():
    scenario = replace(SCENARIOS["spike"], rate=200, duration_seconds=10)

    counts_by_second = Counter(int(send_time) for send_time in scenario.generate_send_times())

    expected = [10] * 4 + [200] * 2 + [10] * 4
    assert [counts_by_second[second] for second in range(10)] == pytest.approx(expected, rel=0.11)


def test_scenarios_command_starts_a_server_with_an_experiment():
    result = run_module("load.scenarios", "ab", "-u", "4", "-t", "2s", *NO_SPEED_THRESHOLDS)

    _, failed = parse_checks(result)
    assert failed == set()
    assert re.search(r"^Feedback +(control|older) ", result.stdout + result.stderr, re.MULTILINE)


@pytest.mark.parametrize("addresses", ["localhost:1", "[::1]:1", "127.0.0.1:1,127.0.0.2:1"])
def test_is_loopback_accepts_loopback_addresses(addresses):
    assert is_loopback(addresses)


@pytest.mark.parametrize(
    "addresses",
    ["192.0.2.1:1", "127.0.0.1:1,192.0.2.1:1", "localhost.invalid:1", "unix:1", "0:1", ""],
)
def test_is_loopback_rejects_other_addresses(addresses):
    assert not is_loopback(addresses)


def test_locust_rejects_a_host_that_is_not_a_loopback_address(tmp_path):
    result = run_locust(f"unix:{tmp_path / 'absent.sock'}")

    assert result.returncode == 1
    assert "load goes only to a loopback" in result.stderr


def test_wait_until_polls_until_the_condition_is_true():
    values = iter([False, False, True])

    wait_until(lambda: next(values))

    assert list(values) == []


def test_wait_until_raises_on_timeout():
    with pytest.raises(TimeoutError, match=r"after 0\.01 s"):
        wait_until(lambda: False, timeout_seconds=0.01)


def test_http2_channel_reads_statuses_and_reconnects(tmp_path):
    keys_path = tmp_path / "keys"
    keys_path.write_text(f"free {API_KEY}\nlimited {RATE_LIMITED_API_KEY} 0.01\n")
    flags = ["--workers=1", "--max-queue-seconds=60", "--max-connection-age-seconds=1"]
    text = "Yes." + " " * 1000
    assert 100 * len(text) > INITIAL_WINDOW_BYTES  # So 100 calls exercise flow control.

    async def send_calls(api_key, concurrent_count, pause_seconds=0, **options):
        """Return the statuses of `concurrent_count` calls, and of one more after a pause."""
        message = translate_request(text, **options).SerializeToString()
        channel = Http2Channel(server.address, TRANSLATE_METHOD_PATH, api_key, timeout_seconds=60)
        with closing(channel):
            calls = [channel.call_unary(message) for _ in range(concurrent_count)]
            statuses = await asyncio.gather(*calls)
            await asyncio.sleep(pause_seconds)
            return [*statuses, await channel.call_unary(message)]

    with run_server(*flags, f"--api-keys-file={keys_path}") as server:
        # The pause exceeds the maximum connection age.
        statuses = asyncio.run(send_calls(API_KEY, concurrent_count=100, pause_seconds=1.3))
        assert statuses == [CallStatus(StatusCode.OK)] * 101
        statuses = asyncio.run(send_calls(API_KEY, concurrent_count=1, model="absent"))
        assert statuses == [CallStatus(StatusCode.NOT_FOUND)] * 2
        statuses = asyncio.run(send_calls("wrong", concurrent_count=0))
        assert statuses == [CallStatus(StatusCode.UNAUTHENTICATED)]
        statuses = asyncio.run(send_calls(RATE_LIMITED_API_KEY, concurrent_count=5))
        assert statuses[-1] == CallStatus(StatusCode.RESOURCE_EXHAUSTED, has_retry_hint=True)
        metrics = scrape_metrics(server, API_KEY)

    pattern = r'requests_total\{method="Translate",model="transformer",status="OK"\} 10\d'
    assert re.search(pattern, metrics)


def create_responses(character_count):
    """Return one response per second, for 10 seconds."""
    return [
        ResponseRecord(end_seconds=second + 0.5, latency_seconds=1, character_count=character_count)
        for second in range(10)
    ]


@pytest.mark.parametrize(
    ("changes", "expected_failures"),
    [
        ({}, set()),
        ({"responses": create_responses(character_count=80)}, {"completed work"}),
        ({"rejection_latencies": [0.001] * 39}, {"outcomes"}),
        ({"rejection_latencies": [0.001] * 39 + [0.06]}, {"refusals"}),
        ({"sent_count": 40, "rejection_latencies": [0.001] * 30}, {"offered"}),
    ],
    ids=["healthy", "low goodput", "lost request", "slow rejection", "low offered rate"],
)
def test_check_overload_phase_fails_the_violated_threshold(changes, expected_failures):
    healthy_phase = LoadPhase(
        duration_seconds=10,
        start_time=0,
        sent_count=50,
        responses=create_responses(character_count=100),
        rejection_latencies=[0.001] * 40,
    )
    low_rate_phase = replace(healthy_phase, responses=create_responses(character_count=50))

    results = check_overload_phase(
        replace(healthy_phase, **changes), low_rate_phase, target_rate=5, capacity=150
    )

    assert {result.name for result in results if not result.passed} == expected_failures


def test_overload_requests_complete_or_are_rejected_with_a_retry_hint():
    options = ["--seconds=2", "--capacity-seconds=1", "--at-once=8", "--most-megabytes=1"]

    result = run_module("load.overload", *options, "--", "--workers=1", "--max-queue-seconds=0.2")

    passed, failed = parse_checks(result)
    assert passed >= {"outcomes", "health", "metrics"}
    assert "memory" in failed
    pattern = r"[1-9]\d* completed, [1-9]\d* rejected with a retry hint, 0 other"
    assert re.search(pattern, result.stdout)


def test_rollout_loses_no_requests():
    options = ["--callers=2", "--settle-seconds=0.1", "--lines=60"]
    server_flags = ["--linger-seconds=0.5", "--reload-seconds=0.2"]

    result = run_module("load.rollout", *options, "--", *server_flags)

    assert parse_checks(result) == ({"restarts", "reload", "bulk job"}, set())


def test_leaks_finds_none_after_cancellations_and_unknown_models():
    passed, _ = parse_checks(run_module("load.leaks", "--requests=100", "--names=50"))

    # The memory check needs a longer warmup than this.
    assert passed >= {"outcomes", "idle gauges", "unknown models"}
