"""Locust user and event listeners that run one scenario against a server on a loopback address.

The scenarios are defined in load/support/scenario_config.py. For example:

locust -f load/locustfile.py --host 127.0.0.1:50051 --headless --scenario mixed -u 32 -t 60s
"""

import time
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from itertools import count
from random import Random
from typing import Any, NamedTuple

import gevent  # type: ignore[import-untyped]
from gevent.pool import Group  # type: ignore[import-untyped]
from grpc.experimental import gevent as grpc_gevent
from locust import User, events, task
from locust.env import Environment
from locust.exception import StopUser
from locust.runners import WorkerRunner
from locust.stats import StatsEntry

from dragoman.client import Client, translate_request
from dragoman.errors import DragomanError, Overloaded
from dragoman.v1 import translation_pb2 as pb
from load.support.request_generator import (
    TEXTS_OPTION_HELP,
    build_mixed_request,
    is_loopback,
    read_texts,
)
from load.support.scenario_config import EXPERIMENT_NAME, SCENARIOS, Scenario
from load.support.thresholds import CheckResult, report_checks

# Without this, a gRPC call blocks the whole process and the users run one at a time.
grpc_gevent.init_gevent()
# Each in-flight call occupies one of these threads. gevent's default of 10 would delay responses.
gevent.get_hub().threadpool.maxsize = 2048

REQUEST_TIMEOUT_SECONDS = 30
IDLE_POLL_SECONDS = 0.05
CALLER_KEY_COUNT = 2000
RATING_PROBABILITY = 0.3
GOOD_RATING_PROBABILITY = 0.7


class ScenarioOverride(NamedTuple):
    """A command-line option that overrides a field of the selected Scenario."""

    option_name: str
    field_name: str
    help: str


SCENARIO_OVERRIDES = (
    ScenarioOverride("rate", "rate", "open-loop requests per second; 0 selects a closed loop"),
    ScenarioOverride("most_failed", "max_failure_fraction", "maximum fraction of failed calls"),
    ScenarioOverride("quantile", "latency_quantile", "latency quantile that --most-seconds bounds"),
    ScenarioOverride("most_seconds", "max_latency_seconds", "maximum latency at --quantile"),
    ScenarioOverride("least_rate", "min_throughput", "minimum translations per second"),
)


def add_arguments(parser: ArgumentParser, **_: Any) -> None:
    parser.add_argument("--scenario", choices=[*SCENARIOS], default="mixed")
    parser.add_argument("--texts", default="", help=TEXTS_OPTION_HELP)
    parser.add_argument("--experiment", default=EXPERIMENT_NAME, help="used by the ab scenario")
    for override in SCENARIO_OVERRIDES:
        flag = "--" + override.option_name.replace("_", "-")
        parser.add_argument(flag, type=float, help=override.help)


def resolve_scenario(options: Namespace) -> Scenario:
    """Return the selected scenario, with the command line's overrides applied."""
    values = {
        override.field_name: getattr(options, override.option_name)
        for override in SCENARIO_OVERRIDES
    }
    values["duration_seconds"] = options.run_time or None
    values["user_count"] = options.num_users
    changes = {name: value for name, value in values.items() if value is not None}
    return replace(SCENARIOS[options.scenario], **changes)


def require_loopback(host: str) -> None:
    if not is_loopback(host):
        raise SystemExit(f"--host: {host} is not allowed; load goes only to a loopback HOST:PORT")


def configure_locust(environment: Environment, **_: Any) -> None:
    """Validate the options, and set Locust's duration and user count from the scenario."""
    options = environment.parsed_options
    assert options
    require_loopback(options.host or TranslationUser.host)
    scenario = resolve_scenario(options)
    if not (scenario.rate >= 0 and 0 < scenario.latency_quantile <= 1):
        raise SystemExit("--rate must be 0 or more, and --quantile above 0 and at most 1")
    options.run_time = scenario.duration_seconds
    options.num_users = scenario.user_count
    options.spawn_rate = options.spawn_rate or scenario.user_count
    # The calls still in flight at the end are the slowest, so they must be counted.
    options.stop_timeout = REQUEST_TIMEOUT_SECONDS
    environment.stop_timeout = REQUEST_TIMEOUT_SECONDS


class RunState:
    """The state that all users in one process share."""

    def __init__(self, options: Namespace) -> None:
        self.scenario = resolve_scenario(options)
        self.texts = read_texts(options.texts)
        self.send_times = self.scenario.generate_send_times()
        self.user_indices = count()
        self._start_time = time.monotonic()

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time


def start_run(environment: Environment, **_: Any) -> None:
    assert environment.parsed_options
    TranslationUser.run_state = RunState(environment.parsed_options)


def check_thresholds(environment: Environment, **_: Any) -> None:
    """Compare the run's statistics with the scenario's thresholds, and set the exit status."""
    if isinstance(environment.runner, WorkerRunner):
        return
    options = environment.parsed_options
    assert options
    assert environment.runner
    scenario = resolve_scenario(options)
    total_stats = environment.stats.total
    translate_stats = StatsEntry(environment.stats, name="", method="")
    for entry in environment.stats.entries.values():
        if entry.method == "Translate":
            translate_stats.extend(entry)

    latency_seconds = translate_stats.get_response_time_percentile(scenario.latency_quantile) / 1000
    completed_count = translate_stats.num_requests - translate_stats.num_failures
    throughput = completed_count / scenario.duration_seconds
    has_few_failures = total_stats.fail_ratio <= scenario.max_failure_fraction
    results = [
        CheckResult(
            "failures",
            completed_count > 0 and has_few_failures and not environment.runner.exceptions,
            f"{total_stats.num_failures} of {total_stats.num_requests} calls "
            f"(at most {scenario.max_failure_fraction:.1%})",
        ),
        CheckResult(
            "latency",
            latency_seconds <= scenario.max_latency_seconds,
            f"{latency_seconds:.3f} s at p{100 * scenario.latency_quantile:g} "
            f"(at most {scenario.max_latency_seconds:g})",
        ),
        CheckResult(
            "throughput",
            throughput >= scenario.min_throughput,
            f"{throughput:.1f} translations per second (at least {scenario.min_throughput:g})",
        ),
    ]
    environment.process_exit_code = report_checks(results, to_stderr=options.json)


events.init_command_line_parser.add_listener(add_arguments)  # type: ignore[no-untyped-call]
events.init.add_listener(configure_locust)  # type: ignore[no-untyped-call]
events.test_start.add_listener(start_run)  # type: ignore[no-untyped-call]
events.quitting.add_listener(check_thresholds)  # type: ignore[no-untyped-call]


class TranslationUser(User):
    """A simulated caller with its own connection. It never retries.

    A `send_time` is the time at which a request is scheduled, in seconds from the start of the run.
    """

    host: str = "127.0.0.1:50051"
    run_state: RunState

    def on_start(self) -> None:
        require_loopback(self.host)  # Checked again, because Locust's web UI can change the host.
        self.user_index = next(self.run_state.user_indices)
        self.rng = Random(self.user_index)
        self.in_flight_calls = Group()
        self.translator = Client(self.host, retries=False)
        models = self.translator.list_models(REQUEST_TIMEOUT_SECONDS).models
        self.model_names = [model.name for model in models]

    def on_stop(self) -> None:
        self.in_flight_calls.join()
        self.translator.close()

    @task
    def send_next_request(self) -> None:
        """Send at the next scheduled time in an open loop, or immediately in a closed loop."""
        scenario = self.run_state.scenario
        now = self.run_state.elapsed_seconds
        is_open_loop = scenario.rate > 0
        send_time = now
        if is_open_loop:
            send_time = next(self.run_state.send_times, scenario.duration_seconds)
        if send_time >= scenario.duration_seconds:
            raise StopUser
        if is_open_loop:
            gevent.sleep(max(0, send_time - now))
            self.in_flight_calls.spawn(self.send_request, send_time)
        elif self.user_index < scenario.get_load_fraction(now) * scenario.user_count:
            self.send_request(send_time)
        else:
            gevent.sleep(IDLE_POLL_SECONDS)

    def send_request(self, send_time: float) -> None:
        name, request = self.build_request()
        try:
            response = self.translator.send(request, REQUEST_TIMEOUT_SECONDS)
        except Exception as error:
            has_retry_hint = isinstance(error, Overloaded) and error.retry_seconds is not None
            if has_retry_hint and self.run_state.scenario.allows_rejection(send_time):
                self.record_call("Refused", name, send_time)
            else:
                self.record_call("Translate", name, send_time, error)
            return
        self.record_call("Translate", response.assignment.arm or name, send_time)
        if request.experiment and self.rng.random() < RATING_PROBABILITY:
            self.send_rating(response.assignment)

    def build_request(self) -> tuple[str, pb.TranslateRequest]:
        """Return the name for Locust's statistics, and a random request of the scenario's type."""
        request_type = self.run_state.scenario.request_type
        if request_type == "mixed":
            return build_mixed_request(self.rng, self.run_state.texts, self.model_names)
        request = translate_request(self.rng.choice(self.run_state.texts))
        if request_type == "experiment":
            request.experiment = self.environment.parsed_options.experiment
            request.study = True  # Keeps the random ratings out of the experiment's verdict.
            request.caller_key = f"caller-{self.rng.randrange(CALLER_KEY_COUNT)}"
        return request.experiment or "default", request

    def send_rating(self, assignment: pb.Assignment) -> None:
        is_good = self.rng.random() < GOOD_RATING_PROBABILITY
        with self.environment.events.request.measure("Feedback", assignment.arm):
            token = assignment.feedback_token
            if self.translator.rate(token, good=is_good, timeout=REQUEST_TIMEOUT_SECONDS):
                raise DragomanError("the server counted a random rating in the experiment")

    def record_call(
        self, request_type: str, name: str, send_time: float, error: Exception | None = None
    ) -> None:
        """Record the latency from the scheduled `send_time`, to avoid coordinated omission."""
        self.environment.events.request.fire(
            request_type=request_type,
            name=name,
            response_time=1000 * (self.run_state.elapsed_seconds - send_time),
            response_length=0,
            exception=error,
        )
