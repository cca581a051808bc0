"""The unary request path: its early admission checks, and its two runners."""

import asyncio
from contextlib import closing, suppress
from unittest.mock import Mock

import pytest

from dragoman.client import Beam, Exact, Greedy, Mbr, Sample, translate_request
from dragoman.client.requests import build_compare_request, score_request
from dragoman.config.settings import ServerSettings
from dragoman.engine.config import MIB
from dragoman.engine.job import SchedulingContext
from dragoman.errors import Overloaded
from dragoman.pipeline.dispatch import handle_request, handle_request_blocking
from dragoman.pipeline.execution import (
    MAX_MEDIUM_REQUEST_BYTES,
    MAX_SMALL_REQUEST_BYTES,
    BlockingRunner,
)
from dragoman.pipeline.pipeline import Pipeline
from dragoman.pipeline.translate import handler
from dragoman.v1 import translation_pb2 as pb
from support.fake_model import TIMEOUT_SECONDS, FakeModel
from support.helpers import SENTENCES

CALLER = "flooder"
# `fixed-vector` gets these numbers wrong, which causes a retry pass.
RETRIED_TEXTS = [f"In 1907, the farm sold {count:,} sheep for $86,413." for count in (3718, 4355)]


@pytest.fixture(scope="module")
def pipeline():
    settings = ServerSettings.load(
        workers=1, batch_rows=128, max_queue_seconds=0.1, max_requests_mib=1
    )
    with closing(Pipeline(settings, is_server=True)) as pipeline:
        yield pipeline


@pytest.fixture
def full_light_queue(pipeline):
    """Block the light worker, and fill its queue with jobs of CALLER."""
    fake_model = FakeModel()
    fake_model.step_allowed.clear()
    jobs = [fake_model.create_job([[4]])]
    try:
        pipeline.engine.submit(jobs[0])
        assert fake_model.step_started.wait(TIMEOUT_SECONDS)
        with suppress(Overloaded):
            while True:
                jobs.append(fake_model.create_job([[4] * 16]))
                pipeline.engine.submit(jobs[-1], create_context())
        yield
    finally:
        for job in jobs:
            job.future.cancel()
        fake_model.step_allowed.set()


@pytest.fixture
def preprocess_spy(monkeypatch):
    spy = Mock(wraps=handler.preprocess_request)
    monkeypatch.setattr(handler, "preprocess_request", spy)
    return spy


def create_context():
    return SchedulingContext(flow_id=object(), caller=CALLER)


def send_as_caller(pipeline, request):
    runner = BlockingRunner(TIMEOUT_SECONDS)
    return runner.run(handle_request(pipeline, request, runner, create_context()))


def clear_timing(response):
    if isinstance(response, pb.CompareResponse):
        for arm in response.arms:
            arm.response.ClearField("timing")
    else:
        response.ClearField("timing")
    return response


@pytest.mark.usefixtures("full_light_queue")
@pytest.mark.parametrize(
    "options",
    [
        {"strategy": Greedy()},
        {"strategy": Beam(size=32)},
        {"strategy": Beam(size=64)},
        {"strategy": Mbr()},
        {"min_length": 10},
    ],
)
def test_full_queue_rejects_a_light_search_before_tokenization(pipeline, preprocess_spy, options):
    request = translate_request("Yes.", **options)

    with pytest.raises(Overloaded, match="max_queue_seconds"):
        send_as_caller(pipeline, request)

    preprocess_spy.assert_not_called()
    # Submission classifies the request in the same way.
    job = handler.preprocess_request(pipeline, request).job
    with pytest.raises(Overloaded, match="max_queue_seconds"):
        pipeline.engine.submit(job, create_context())


@pytest.mark.usefixtures("full_light_queue")
@pytest.mark.parametrize(
    "options",
    [
        {"strategy": Exact()},
        {"strategy": Beam(size=65)},
        {"strategy": Sample(n=200)},
        {"strategy": Greedy(), "min_length": 129},
    ],
)
def test_full_light_queue_does_not_reject_a_heavy_search(pipeline, preprocess_spy, options):
    response = send_as_caller(pipeline, translate_request("Yes.", raw=True, **options))

    preprocess_spy.assert_called_once()
    assert response.translations[0].segments


def test_request_bytes_limit_rejects_a_large_request_before_tokenization(pipeline, preprocess_spy):
    large_request = translate_request("Yes." + " " * MAX_SMALL_REQUEST_BYTES)

    with pipeline.engine.admission.reserve_request_bytes(MIB):
        with pytest.raises(Overloaded, match="max_requests_mib is 1"):
            handle_request_blocking(pipeline, large_request)
        preprocess_spy.assert_not_called()
        assert handle_request_blocking(pipeline, translate_request("Yes.")).translations

    assert handle_request_blocking(pipeline, large_request).translations


@pytest.mark.parametrize(
    "request_message",
    [
        pytest.param(translate_request(SENTENCES[:3], token_scores=True), id="translate-small"),
        pytest.param(translate_request(SENTENCES[:6] * 30), id="translate-medium"),
        pytest.param(
            translate_request("Yes." + " " * MAX_MEDIUM_REQUEST_BYTES), id="translate-large"
        ),
        pytest.param(translate_request(RETRIED_TEXTS, model="fixed-vector"), id="translate-retry"),
        pytest.param(score_request([("Yes.", ["Ja.", "Nein."])], trace=True), id="score"),
        pytest.param(
            build_compare_request(
                SENTENCES[:2],
                arms=["transformer", "fixed-vector"],
                references=["Ja.", "Ein Hund rennt."],
            ),
            id="compare",
        ),
    ],
)
def test_blocking_and_async_runners_give_equal_responses(pipeline, request_message):
    expected = handle_request_blocking(pipeline, request_message)

    actual = asyncio.run(handle_request(pipeline, request_message, pipeline.async_runner))

    assert clear_timing(actual) == clear_timing(expected)


def test_blocking_runner_rejects_a_coroutine_that_suspends():
    with pytest.raises(RuntimeError, match="BlockingRunner"):
        BlockingRunner().run(asyncio.sleep(0))
