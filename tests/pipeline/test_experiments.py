"""Live A/B experiments: assignment to arms, metrics, shadow arms and the verdict."""

import asyncio
import time
import tomllib
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dragoman.analysis.experiments.cohort_counts import (
    ArmCounts,
    ExperimentCounts,
    create_zero_counts,
)
from dragoman.analysis.experiments.significance import analyze_experiment
from dragoman.bundle.registry import BundleRegistry
from dragoman.client import AsyncClient, Beam, Client, translate_request
from dragoman.config.settings import ExperimentSettings, ServerSettings
from dragoman.errors import InvalidArgument, UnknownModel
from dragoman.pipeline.dispatch import handle_request_blocking
from dragoman.pipeline.experiments import shadow_runner
from dragoman.pipeline.experiments.experiment import Experiment
from dragoman.pipeline.pipeline import Pipeline
from dragoman.pipeline.translate.handler import preprocess_request
from load.support.harness import run_server
from load.support.monitoring import get_metric_total, scrape_metrics, scrape_samples, wait_until
from support.helpers import (
    EXPERIMENT_TOML,
    LONG_RUNNING_REQUEST,
    SENTENCES,
)

REGISTRY = BundleRegistry()
OLD_ARM = {"name": "old", "model": "attention"}
NEW_ARM = {"name": "new", "model": "transformer"}
CALLER_KEYS = list("abcdefgh")  # Enough to reach both live arms of EXPERIMENT_TOML.
COHORTS_PER_ARM = 100
RATINGS_PER_COHORT = 20


def create_experiment(*arms, name="eras"):
    return Experiment(name, ExperimentSettings(arms=arms), REGISTRY)


@pytest.fixture(scope="module")
def experiment_server(tmp_path_factory):
    config_path = tmp_path_factory.mktemp("config") / "server.toml"
    config_path.write_text(EXPERIMENT_TOML)
    with run_server("--workers=2", f"--config={config_path}") as server:
        yield server


@pytest.fixture(scope="module")
def experiment_client(experiment_server):
    with Client(experiment_server.address) as client:
        yield client


@given(st.lists(st.integers(1, 10), min_size=2, max_size=8))
def test_cohorts_are_partitioned_between_arms_by_weight(weights):
    arms = [OLD_ARM | {"name": f"a{i}", "weight": weight} for i, weight in enumerate(weights)]

    experiment = create_experiment(*arms)

    allocated_cohorts = [cohort for arm in experiment.arms for cohort in arm.cohorts]
    assert allocated_cohorts == list(range(experiment.cohort_count))
    for arm, weight in zip(experiment.arms, weights, strict=True):
        assert len(arm.cohorts) >= 10
        assert abs(len(arm.cohorts) - experiment.cohort_count * weight / sum(weights)) <= 1


def test_assignment_follows_the_weights_and_is_stable_as_an_arm_grows():
    def find_new_arm_keys(old_weight, name="eras"):
        experiment = create_experiment(OLD_ARM | {"weight": old_weight}, NEW_ARM, name=name)
        keys = map(str, range(20_000))
        return {key for key in keys if experiment.assign_caller(key).arm.name == "new"}

    small_arm_keys = find_new_arm_keys(old_weight=99)
    large_arm_keys = find_new_arm_keys(old_weight=3)
    other_experiment_keys = find_new_arm_keys(old_weight=3, name="other")

    assert len(small_arm_keys) == pytest.approx(200, rel=0.15)
    assert len(large_arm_keys) == pytest.approx(5000, rel=0.15)
    assert small_arm_keys <= large_arm_keys
    assert len(large_arm_keys & other_experiment_keys) == pytest.approx(1250, rel=0.15)


def test_version_changes_exactly_when_an_arm_changes():
    def compute_version(**changes):
        return create_experiment(OLD_ARM, NEW_ARM | changes).version

    variants = [
        {},
        {"name": "newer"},
        {"model": "fixed-vector"},
        {"weight": 2},
        {"shadow": True},
        {"decoding": {"sample": {}}},
        {"decoding": {"sample": {"seed": 0}}},
        {"decoding": {"beam": {"size": 5}}},
        {"decoding": {"beam": {"length_penalty": 1.0000001}}},
    ]
    assert len({compute_version(**changes) for changes in variants}) == len(variants)
    assert compute_version(decoding={"beam": {"size": 4}}) == compute_version()
    assert compute_version(decoding={"sample": {}}) == compute_version(decoding={"sample": {}})


@pytest.mark.parametrize(
    ("arms", "message"),
    [
        ([OLD_ARM], "at least 2"),
        ([OLD_ARM, OLD_ARM], "arm names must be unique"),
        ([OLD_ARM | {"shadow": True}, NEW_ARM], "control"),
        ([OLD_ARM | {"weight": 1000}, NEW_ARM], "1% of the weight"),
        ([OLD_ARM, NEW_ARM | {"wieght": 1}], "wieght"),
        ([OLD_ARM, NEW_ARM | {"model": "none"}], "arms.1: .*none"),
        ([OLD_ARM, NEW_ARM | {"decoding": {"beam": {"size": 0}}}], "arms.1: decoding.beam.size"),
        ([OLD_ARM, NEW_ARM | {"decoding": {"bean": {}}}], "arms.1: .*bean"),
        (
            [
                OLD_ARM,
                NEW_ARM | {"model": "fixed-vector", "decoding": {"beam": {"coverage_penalty": 1}}},
            ],
            "attention",
        ),
    ],
)
def test_invalid_experiment_is_rejected(arms, message):
    def load_experiment():
        settings = ServerSettings.load(experiments={"x": {"arms": arms}})
        return Experiment("x", settings.experiments["x"], REGISTRY)

    with pytest.raises(InvalidArgument, match=message):
        load_experiment()


def test_assignment_is_the_same_in_every_process_and_rpc(experiment_client, local_client):
    settings = ExperimentSettings(**tomllib.loads(EXPERIMENT_TOML)["experiments"]["eras"])
    experiment = Experiment("eras", settings, REGISTRY)
    text = SENTENCES[-1]
    served_arms = set()
    for caller_key in CALLER_KEYS:
        assignment = experiment.assign_caller(caller_key)
        expected = local_client.send(assignment.build_arm_request(translate_request(text)))
        stream_request = translate_request(text, caller_key=caller_key, experiment="eras")

        actual = experiment_client.translate(text, caller_key=caller_key)
        [stream_item] = experiment_client.stream([stream_request])

        for message in actual.assignment, stream_item.response.assignment:
            assert (message.experiment, message.version, message.arm) == assignment.labels
            assert message.feedback_token.split("/")[2] == assignment.cohort_label
        assert actual.translations == expected.translations
        assert actual.decoding == expected.decoding
        strategy_name = actual.decoding.WhichOneof("strategy")
        served_arms.add((actual.assignment.arm, actual.model, strategy_name))
    assert served_arms == {("old", "fixed-vector", "greedy"), ("new", "transformer", "beam")}


@pytest.mark.parametrize(
    "options", [{"model": "attention"}, {"strategy": Beam()}, {"study": True}, {"alignment": True}]
)
def test_default_experiment_skips_a_request_that_restricts_the_arm(experiment_client, options):
    response = experiment_client.translate("Yes.", caller_key="a", **options)
    assert not response.HasField("assignment")


def test_request_without_a_caller_key_gets_the_control_arm(experiment_client):
    assert experiment_client.translate("Yes.").assignment.arm == "old"


def test_invalid_experiment_request_is_rejected(experiment_client):
    with pytest.raises(InvalidArgument, match="leave out model"):
        experiment_client.translate("Yes.", experiment="eras", model="attention")
    with pytest.raises(UnknownModel, match="there are eras"):
        experiment_client.translate("Yes.", experiment="x" * 100_000)
    with pytest.raises(InvalidArgument, match="caller_key"):
        experiment_client.translate("Yes.", caller_key="x" * 257)
    for key in CALLER_KEYS:
        with pytest.raises(InvalidArgument, match="no attention"):
            experiment_client.translate("Yes.", experiment="eras", caller_key=key, alignment=True)


def test_metrics_have_arm_labels_but_no_text_or_caller_key(experiment_server, experiment_client):
    def count_segments(**labels):
        return get_metric_total(experiment_server, "output_length_ratio_count", **labels)

    expected_counts = Counter({arm: count_segments(arm=arm) for arm in ("old", "new")})

    assignments = [
        experiment_client.translate("The secret is out.", caller_key=f"secret{index}").assignment
        for index in range(20)
    ]

    expected_counts += Counter(assignment.arm for assignment in assignments)
    for arm, expected in expected_counts.items():
        labels = {"arm": arm, "traffic": "live", "version": assignments[0].version}
        assert count_segments(**labels) == expected
        assert get_metric_total(experiment_server, "request_seconds_count", **labels) == expected
    wait_until(lambda: count_segments(arm="next", traffic="shadow") >= len(assignments))
    assert "secret" not in scrape_metrics(experiment_server)


def test_rejected_request_counts_against_its_arm(experiment_server, experiment_client):
    def count_failed_requests():
        request_count = get_metric_total(experiment_server, "experiment_requests_total", arm="old")
        response_count = get_metric_total(experiment_server, "experiment_answers_total", arm="old")
        return request_count - response_count

    previous_count = count_failed_requests()
    with pytest.raises(InvalidArgument):
        experiment_client.translate("word " * 600, raw=True)
    assert count_failed_requests() == previous_count + 1


def test_study_request_gets_its_arm_but_is_not_counted(experiment_server, experiment_client):
    def get_totals():
        names = "experiment_requests_total", "experiment_answers_total", "experiment_ratings_total"
        return [get_metric_total(experiment_server, name, arm=expected_arm) for name in names]

    options = {"experiment": "eras", "caller_key": "a"}
    expected_arm = experiment_client.translate("Yes.", **options).assignment.arm
    expected_totals = get_totals()

    assignment = experiment_client.translate("Yes.", study=True, **options).assignment

    assert assignment.arm == expected_arm
    assert not experiment_client.rate(assignment.feedback_token, good=True)
    assert get_totals() == expected_totals


def test_feedback_counts_each_token_of_a_running_version_once(experiment_server, experiment_client):
    assignment = experiment_client.translate("Yes.", caller_key="a").assignment

    async def rate_as_bad():
        async with AsyncClient(experiment_server.address) as async_client:
            response = await async_client.translate("Yes.", caller_key="a")
            return await async_client.rate(response.assignment.feedback_token, good=False)

    assert experiment_client.rate(assignment.feedback_token, good=True) is True
    assert experiment_client.rate(assignment.feedback_token, good=True) is False
    assert asyncio.run(rate_as_bad()) is True
    for token in "eras/abc/1/0a", f"other/{assignment.version}/1/0a":
        assert not experiment_client.rate(token, good=True)
    for token in "", *(f"eras/{assignment.version}/{end}" for end in ["200/0a", "-1/0a", "1"]):
        with pytest.raises(InvalidArgument, match="feedback_token"):
            experiment_client.rate(token, good=True)
    actual = [
        (sample.labels["arm"], sample.labels["rating"], sample.value)
        for sample in scrape_samples(experiment_server)
        if sample.name == "dragoman_experiment_ratings_total"
    ]
    assert actual == [(assignment.arm, "good", 1), (assignment.arm, "bad", 1)]


def start_shadowed_pipeline(**shadow_fields):
    """Return a one-worker pipeline whose default experiment has "old" as a shadow arm."""
    arms = [NEW_ARM, OLD_ARM | {"shadow": True} | shadow_fields]
    settings = ServerSettings.load(workers=1, experiments={"x": {"default": True, "arms": arms}})
    return Pipeline(settings, is_server=True)


def get_experiment_total(pipeline, counter_name, **labels):
    """Return the sum of the series of an experiment counter that have these labels."""
    sample_name = f"dragoman_experiment_{counter_name}_total"
    return sum(
        sample.value
        for family in pipeline.metrics.registry.collect()
        for sample in family.samples
        if sample.name == sample_name and labels.items() <= sample.labels.items()
    )


def submit_translation(pipeline, **options):
    """Submit a request's job without waiting for it, and return the job."""
    job = preprocess_request(pipeline, translate_request(**options)).job
    pipeline.engine.submit(job)
    return job


def test_slow_shadow_arm_times_out_without_affecting_responses(monkeypatch, local_client):
    monkeypatch.setattr(shadow_runner, "TIMEOUT_SECONDS", 0.2)
    slow_decoding = {"beam": {"size": 60}, "min_length": 500}
    with closing(start_shadowed_pipeline(decoding=slow_decoding)) as pipeline:
        actual = [
            handle_request_blocking(pipeline, translate_request(text)).translations[0]
            for text in SENTENCES
        ]

        assert actual == list(local_client.translate(SENTENCES).translations)
        wait_until(
            lambda: get_experiment_total(pipeline, "dropped_shadows", cause="load") == len(actual)
        )
        wait_until(lambda: pipeline.shadow_runner.engine.busy_worker_count == 0)


def test_shadow_arm_pauses_or_is_dropped_under_live_load():
    def count_shadow_responses():
        return get_experiment_total(pipeline, "answers", arm="old")

    short_request = translate_request("Yes.")
    with closing(start_shadowed_pipeline()) as pipeline:
        handle_request_blocking(pipeline, short_request)
        wait_until(lambda: count_shadow_responses() == 1)

        # A running live job pauses the shadow request.
        running_job = submit_translation(
            pipeline, **LONG_RUNNING_REQUEST | {"texts": "Yes.", "strategy": Beam(size=999)}
        )
        wait_until(lambda: not pipeline.engine.has_waiting_sequences)
        handle_request_blocking(pipeline, short_request)
        time.sleep(0.3)
        assert count_shadow_responses() == 1
        running_job.future.cancel()
        wait_until(lambda: count_shadow_responses() == 2)

        # A queued live job drops it.
        queued_job = submit_translation(pipeline, **LONG_RUNNING_REQUEST)
        handle_request_blocking(pipeline, short_request)
        queued_job.future.cancel()
        large_request = translate_request("Yes. " + " " * shadow_runner.MAX_REQUEST_BYTES)
        handle_request_blocking(pipeline, large_request)
        assert get_experiment_total(pipeline, "dropped_shadows", cause="load") == 1
        assert get_experiment_total(pipeline, "dropped_shadows", cause="size") == 1


def analyze_simulation(good_rates, request_means=None, success_rates=None):
    """Simulate the counts of an experiment, and return their analysis.

    Args:
        good_rates: For each arm, the probability that a rating is good, or None for no ratings.
        request_means: For each arm, the mean number of requests per cohort.
        success_rates: For each arm, the probability that a request gets a response.
    """
    generator = np.random.default_rng(0)
    arms = []
    for index, good_rate in enumerate(good_rates):
        cohorts = range(index * COHORTS_PER_ARM, (index + 1) * COHORTS_PER_ARM)
        request_mean = request_means[index] if request_means else 30
        success_rate = success_rates[index] if success_rates else 1
        counts = create_zero_counts(COHORTS_PER_ARM * len(good_rates))
        counts["requests"][cohorts] = generator.poisson(request_mean, COHORTS_PER_ARM)
        counts["answers"] += generator.binomial(counts["requests"].astype(int), success_rate)
        if good_rate is not None:
            good_counts = generator.binomial(RATINGS_PER_COHORT, good_rate, COHORTS_PER_ARM)
            counts["good"][cohorts] = good_counts
            counts["bad"][cohorts] = RATINGS_PER_COHORT - good_counts
        arm = ArmCounts(
            name=f"arm{index}",
            model="model",
            search_method="search",
            weights_sha256="",
            cohort_range=cohorts,
            cohort_counts=counts,
        )
        arms.append(arm)
    experiment_counts = ExperimentCounts(
        experiment="x", version="1", arms=arms, other_versions=[], other_running_versions=[]
    )
    return analyze_experiment(experiment_counts)


def test_verdict_follows_the_ratings():
    result = analyze_simulation([0.6, 0.5, 0.75])

    assert result.winner == "arm2"
    assert result.warnings == []
    assert result.arms[2].good_rate_delta.low < 0.15 < result.arms[2].good_rate_delta.high
    assert analyze_simulation([0.75, 0.5]).winner == "arm0"
    for good_rates in [0.6, 0.6], [0.5, 0.75, 0.75], [0.6, None], [1, 1]:
        assert analyze_simulation(good_rates).verdict.startswith("Not enough data")


@pytest.mark.parametrize("skew", [{"request_means": [30, 24]}, {"success_rates": [0.99, 0.93]}])
def test_skewed_split_has_no_winner(skew):
    result = analyze_simulation([0.5, 0.75], **skew)
    assert result.winner is None
    assert "split is skewed" in result.warnings[0]
