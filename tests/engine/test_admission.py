"""Admission control and load shedding: which work a busy engine accepts, and from whom."""

import time
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dragoman.decoding.search.base import DecodeCost
from dragoman.engine.admission import (
    BURST_FACTOR,
    MAX_INTERACTIVE_CALLER_FLOWS,
    MAX_LIGHT_MEAN_STEPS,
    MAX_UNCOUNTED_REQUEST_BYTES,
    AdmissionController,
)
from dragoman.engine.config import MIB, EngineConfig
from dragoman.engine.job import SchedulingContext
from dragoman.engine.scheduler import Scheduler
from dragoman.errors import DeadlineExceeded, Overloaded
from load.support.monitoring import wait_until
from support.fake_model import TIMEOUT_SECONDS, FakeModel, start_engine

SOURCE = [4, 5, 6, 4]
MAX_QUEUE_SECONDS = 0.1
MAX_FLOOD_JOBS = 10_000


class BlockedEngine:
    """An engine with max_batch_rows=1, whose light worker blocks in a step until `unblock`."""

    def __init__(self, **config_fields):
        self.fake_model = FakeModel()
        self.fake_model.step_allowed.clear()
        self.engine = start_engine(
            max_batch_rows=1,
            max_queued_sequences=100_000,
            max_queue_seconds=MAX_QUEUE_SECONDS,
            **config_fields,
        )
        self.engine.submit(self.fake_model.create_job([SOURCE], greedy={}))
        assert self.fake_model.step_started.wait(TIMEOUT_SECONDS)

    def submit_job(self, caller, sequence_count=1, fake_model=None, deadline=None):
        """Submit a light job as a new flow of `caller`, and return it."""
        job = (fake_model or self.fake_model).create_job([SOURCE] * sequence_count, greedy={})
        self.engine.submit(job, SchedulingContext(object(), caller=caller, deadline=deadline))
        return job

    def flood_queue(self, caller):
        """Submit jobs until one is rejected, and return those that were accepted."""
        jobs = []
        with suppress(Overloaded):
            while len(jobs) < MAX_FLOOD_JOBS:
                jobs.append(self.submit_job(caller))
        return jobs

    def unblock(self):
        self.fake_model.step_allowed.set()

    def close(self):
        self.unblock()
        self.engine.close()


@pytest.fixture
def blocked_engine():
    with closing(BlockedEngine()) as engine:
        yield engine


def create_controller(**limits):
    """Return a controller whose schedulers have no workers."""
    config = EngineConfig(
        worker_count=1,
        max_batch_rows=16,
        max_queued_sequences=1000,
        max_state_bytes=MIB,
        max_request_expansions=100_000,
        **limits,
    )
    interactive = Scheduler(replace(config, max_batch_rows=0))
    return AdmissionController(config, Scheduler(config), Scheduler(config), interactive)


def create_cost(row_count=1, step_count=1):
    return DecodeCost(
        max_rows=row_count, max_nodes=1, max_expansions=1, weighted_step_count=step_count
    )


def test_flooding_caller_is_rejected_for_all_models_while_others_are_served_first(blocked_engine):
    flood_jobs = blocked_engine.flood_queue("flooder")
    with pytest.raises(Overloaded, match="max_queue_seconds") as rejection:
        blocked_engine.submit_job("flooder", fake_model=FakeModel(name="other"))
    other_job = blocked_engine.submit_job("other")
    heavy_job = FakeModel(name="heavy").create_job([SOURCE], beam={"size": 9})
    blocked_engine.engine.submit(heavy_job, SchedulingContext(object(), caller="flooder"))

    blocked_engine.unblock()

    assert 100 < len(flood_jobs) < MAX_FLOOD_JOBS
    assert rejection.value.retry_seconds > 0
    assert all(job.future.result(TIMEOUT_SECONDS) for job in (*flood_jobs, other_job, heavy_job))
    assert other_job.start_time < flood_jobs[2].start_time


def test_distinct_callers_are_bounded_by_the_burst_factor(blocked_engine):
    with pytest.raises(Overloaded):
        [blocked_engine.submit_job(caller=str(index)) for index in range(MAX_FLOOD_JOBS)]

    light_scheduler, *_ = blocked_engine.engine.schedulers
    expected = BURST_FACTOR * MAX_QUEUE_SECONDS
    assert light_scheduler.capped_queued_seconds == pytest.approx(expected, rel=0.05)


def test_bulk_job_does_not_block_a_short_job_of_the_same_caller(blocked_engine):
    bulk_job = blocked_engine.submit_job("caller", sequence_count=5000)
    short_job = blocked_engine.submit_job("caller")

    blocked_engine.unblock()

    assert short_job.future.result(TIMEOUT_SECONDS)
    assert bulk_job.future.cancel()


def test_short_job_finishes_during_a_step_of_bulk_work():
    with closing(BlockedEngine(max_interactive_rows=2)) as blocked_engine:
        other_model = FakeModel(name="other")
        bulk_job = blocked_engine.submit_job("caller", sequence_count=5000)

        for _ in range(3):
            short_job = blocked_engine.submit_job("caller", fake_model=other_model)
            assert short_job.future.result(TIMEOUT_SECONDS)

        assert not bulk_job.results


def test_interactive_worker_takes_no_large_job_no_flood_and_nothing_beyond_its_rows():
    with closing(BlockedEngine(max_interactive_rows=2)) as blocked_engine:
        *_, interactive = blocked_engine.engine.schedulers
        for _ in range(MAX_INTERACTIVE_CALLER_FLOWS + 1):
            blocked_engine.submit_job("flooder", sequence_count=3)
        blocked_engine.submit_job("flooder")
        assert interactive.total_row_count == 0

        for caller in "abc":
            blocked_engine.submit_job(caller)
        assert interactive.total_row_count == 2


def test_unreachable_deadline_fails_at_submission_or_before_decoding(blocked_engine):
    with pytest.raises(DeadlineExceeded, match="would take about"):
        blocked_engine.submit_job("a", sequence_count=10_000, deadline=time.monotonic() + 0.1)
    expiring_job = blocked_engine.submit_job("b", deadline=time.monotonic() + 0.1)
    blocked_engine.flood_queue("a")[-1].future.cancel()
    with pytest.raises(Overloaded, match="deadline"):
        blocked_engine.submit_job("a", deadline=time.monotonic() + 0.05)

    time.sleep(0.1)
    blocked_engine.unblock()

    assert isinstance(expiring_job.future.exception(TIMEOUT_SECONDS), Overloaded)
    assert not expiring_job.results


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 9), st.booleans()), max_size=12))
def test_backlog_is_empty_after_all_jobs_finish_or_are_cancelled(engine, job_specs):
    fake_model = FakeModel()
    remaining_jobs = []
    for caller, sequence_count, should_cancel in job_specs:
        job = fake_model.create_job([SOURCE] * sequence_count)
        flow_id = caller if sequence_count % 2 else object()  # Some jobs share a flow.
        engine.submit(job, SchedulingContext(flow_id, caller=caller))
        is_cancelled = should_cancel and job.future.cancel()
        if not is_cancelled:
            remaining_jobs.append(job)

    assert all(job.future.result(TIMEOUT_SECONDS) for job in remaining_jobs)
    light_scheduler, *_ = engine.schedulers
    wait_until(lambda: not light_scheduler._workloads)
    assert light_scheduler.backlog.capped_total_seconds == 0
    assert not light_scheduler.backlog._flows
    assert not light_scheduler.backlog.seconds_by_caller
    assert light_scheduler.reserved_row_count == 0


@pytest.mark.parametrize(
    ("costs", "max_memory_bytes", "expected"),
    [
        ([create_cost(row_count=8)], MIB, True),
        ([create_cost(), create_cost(row_count=9)], 0, False),
        ([create_cost(), create_cost(step_count=2 * MAX_LIGHT_MEAN_STEPS - 1)], 0, True),
        ([create_cost(), create_cost(step_count=2 * MAX_LIGHT_MEAN_STEPS)], 0, False),
        ([create_cost()], MIB + 1, False),
    ],
)
def test_is_light_limits_rows_mean_steps_and_memory(costs, max_memory_bytes, expected):
    assert create_controller().is_light(costs, max_memory_bytes) == expected


def test_check_light_queue_capacity_estimates_no_cost_while_the_queue_has_capacity():
    controller = create_controller(max_queue_seconds=1)
    controller.check_light_queue_capacity(
        SchedulingContext(object()), estimate_min_cost=pytest.fail
    )


def test_reserve_stream_exceeds_max_streams_only_for_callers_with_no_open_stream():
    controller = create_controller(max_streams=2)
    with ExitStack() as open_streams:
        for caller in "a", "a":
            open_streams.enter_context(controller.reserve_stream(caller))
        with pytest.raises(Overloaded, match="2 are open, and max_streams is 2") as rejection:
            open_streams.enter_context(controller.reserve_stream("a"))
        for caller in "b", "c":
            open_streams.enter_context(controller.reserve_stream(caller))
        with pytest.raises(Overloaded, match="4 are open"):
            open_streams.enter_context(controller.reserve_stream("d"))

    assert rejection.value.retry_seconds > 0


def test_reserve_stream_releases_a_stream_that_fails():
    controller = create_controller(max_streams=1)
    with pytest.raises(KeyError), controller.reserve_stream("a"):
        raise KeyError

    # With "b" at the limit, "a" is admitted only if this counts as its first stream.
    with controller.reserve_stream("b"), controller.reserve_stream("a"):
        assert controller._stream_counts_by_caller == {"a": 1, "b": 1}
    assert not controller._stream_counts_by_caller.keys()


def test_queue_that_one_job_overfills_accepts_a_small_job_of_another_caller():
    controller = create_controller()
    fake_model = FakeModel()

    def admit_job(caller, sequence_count):
        job = fake_model.create_job([SOURCE] * sequence_count, greedy={})
        job.context = SchedulingContext(object(), caller=caller)
        controller.admit_job(job)

    admit_job("bulk", 1001)
    admit_job("other", 1)
    for caller, sequence_count in ("bulk", 1), ("third", 100):
        with pytest.raises(Overloaded, match="max_queued_sentences"):
            admit_job(caller, sequence_count)


def test_reserve_request_bytes_limits_only_large_requests():
    reserve = create_controller(max_in_flight_request_bytes=MIB).reserve_request_bytes
    with ExitStack() as requests:
        for byte_count in MIB // 2, MAX_UNCOUNTED_REQUEST_BYTES, MIB // 2:
            requests.enter_context(reserve(byte_count))
        requests.enter_context(reserve(MAX_UNCOUNTED_REQUEST_BYTES))
        with pytest.raises(Overloaded, match="max_requests_mib is 1") as rejection:
            requests.enter_context(reserve(MAX_UNCOUNTED_REQUEST_BYTES + 1))

    assert rejection.value.retry_seconds > 0


def test_reserve_request_bytes_admits_an_oversized_request_alone_and_releases_on_error():
    reserve = create_controller(max_in_flight_request_bytes=MIB).reserve_request_bytes
    with pytest.raises(Overloaded, match=f"this one has {MIB},"), reserve(2 * MIB), reserve(MIB):
        pass

    with reserve(2 * MIB):
        pass
