"""Continuous batching, fairness, cancellation and failure, on a model whose steps can block."""

import gc
import weakref
from contextlib import ExitStack, closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dragoman.engine.engine import LIGHT_MEMORY_FRACTION
from dragoman.engine.job import SchedulingContext
from dragoman.errors import InvalidArgument, Overloaded, Unavailable
from load.support.monitoring import wait_until
from support.fake_model import TIMEOUT_SECONDS, FakeModel, decode_hypotheses, run_job, start_engine

LONG_OUTPUT = {"min_length": 100, "max_length": 100}
FORCED_DECODING = "forced"
# Keyword arguments of `FakeModel.create_job`, or FORCED_DECODING.
SEARCHES = [
    {"greedy": {}},
    {"beam": {"size": 3, "n_best": 3}},
    {"beam": {"size": 30, "n_best": 30}},
    {"beam": {"size": 4, "groups": 2, "n_best": 4, "coverage_penalty": 0.5}},
    {"beam": {"size": 3}, "constraints": {"required": ["ab"], "banned": ["b"]}},
    {"sample": {"seed": 7, "n": 4, "top_p": 0.9}, "request_options": {"with_alignment": True}},
    {"sample": {"seed": 7}, "constraints": {"prefix": "b", "repetition_penalty": 2}},
    {"exact": {"beam_size": 2, "max_expansions": 90}, "min_length": 3},
    {"mbr": {"sample": {"seed": 3, "n": 6}}},
    FORCED_DECODING,
]
TOKEN_LISTS = st.lists(st.integers(4, 6), min_size=1, max_size=16)
# A job's token lists, its search, and whether to cancel it.
JOB_SPECS = st.tuples(
    st.lists(TOKEN_LISTS, min_size=1, max_size=5), st.sampled_from(SEARCHES), st.booleans()
)


@pytest.fixture
def fake_model():
    return FakeModel()


@pytest.fixture
def create_engine(fake_model):
    """A `start_engine` whose engines are unblocked and closed after the test."""
    with ExitStack() as engines:
        yield lambda **limits: engines.enter_context(closing(start_engine(**limits)))
        fake_model.step_allowed.set()


def submit_and_block(engine, fake_model, job):
    """Submit `job`, and return once its worker is blocked inside the first step."""
    fake_model.step_allowed.clear()
    engine.submit(job)
    assert fake_model.step_started.wait(TIMEOUT_SECONDS)


def count_queued_sequences(engine):
    return sum(scheduler.queued_sequence_count for scheduler in engine.schedulers)


def assert_engine_drains(engine):
    """Wait until no sequence runs, and assert that all queues, memory and tree nodes are free."""
    wait_until(lambda: not any(scheduler.reserved_row_count for scheduler in engine.schedulers))
    assert count_queued_sequences(engine) == 0
    assert not any(scheduler.reserved_bytes for scheduler in engine.schedulers)
    batches = [batch for worker in engine.workers for batch in worker.batches.values()]
    for batch in batches:
        assert batch.batch_search.tree.used_node_count == 0
        assert len(batch.batch_search.get_frontier()) == 0


@given(st.lists(JOB_SPECS, max_size=12), st.integers(1, 3), st.sampled_from([1, 16, 1024]))
def test_results_are_batch_invariant(job_specs, worker_count, max_batch_rows):
    fake_model = FakeModel(is_recurrent=worker_count > 1)

    def create_job(token_lists, search):
        if search == FORCED_DECODING:
            return fake_model.create_scoring_job([4], token_lists)
        return fake_model.create_job(token_lists, **search, max_length=6)

    def run_sequences_alone(token_lists, search):
        if search == FORCED_DECODING:
            return run_job(engine, create_job(token_lists, search))
        return [run_job(engine, create_job([source], search))[0] for source in token_lists]

    with closing(start_engine(worker_count, max_batch_rows)) as engine:
        jobs = [create_job(token_lists, search) for token_lists, search, _ in job_specs]
        for job in jobs:
            engine.submit(job)
        for job, (_, _, should_cancel) in zip(jobs, job_specs, strict=True):
            if should_cancel:
                job.future.cancel()
        batched_results = [
            None if job.future.cancelled() else job.future.result(TIMEOUT_SECONDS) for job in jobs
        ]

        for actual, (token_lists, search, _) in zip(batched_results, job_specs, strict=True):
            if actual is not None:
                assert actual == run_sequences_alone(token_lists, search)
        assert_engine_drains(engine)


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("max_step_count", [1, 9])
def test_every_search_can_be_aborted_midway(create_engine, fake_model, search, max_step_count):
    def create_job():
        if search == FORCED_DECODING:
            return fake_model.create_scoring_job([4], [[4] * 12, [5] * 12])
        return fake_model.create_job([[4, 5]], **search | {"min_length": 6, "max_length": 6})

    engine = create_engine(max_batch_rows=1024)
    expected = run_job(engine, create_job())
    steps_before_abort = min(max_step_count, len(fake_model.step_row_counts) - 2)
    fake_model.step_row_counts.clear()
    aborted_job = create_job()
    compute_log_probabilities = fake_model.compute_next_log_probabilities

    def cancel_and_compute(source, prefix):
        if len(fake_model.step_row_counts) > steps_before_abort:
            aborted_job.future.cancel()
        return compute_log_probabilities(source, prefix)

    fake_model.compute_next_log_probabilities = cancel_and_compute

    engine.submit(aborted_job)

    wait_until(aborted_job.future.cancelled)
    assert_engine_drains(engine)
    assert run_job(engine, create_job()) == expected


def test_sequence_joins_and_leaves_a_running_batch(create_engine, fake_model):
    engine = create_engine()
    long_job = fake_model.create_job([[4]], greedy={}, **LONG_OUTPUT)
    submit_and_block(engine, fake_model, long_job)
    engine.submit(fake_model.create_job([[5]], greedy={}, min_length=2, max_length=2))

    fake_model.step_allowed.set()

    long_job.future.result(TIMEOUT_SECONDS)
    assert fake_model.step_row_counts[:6] == [1, 2, 2, 2, 1, 1]


def test_short_job_does_not_wait_for_a_bulk_job(create_engine, fake_model):
    engine = create_engine(max_batch_rows=4)
    bulk_job = fake_model.create_job([[4]] * 200, greedy={}, min_length=3, max_length=3)
    submit_and_block(engine, fake_model, bulk_job)
    short_job = fake_model.create_job([[5]], greedy={}, max_length=3)
    queue_lengths = []
    short_job.future.add_done_callback(
        lambda _: queue_lengths.append(count_queued_sequences(engine))
    )
    engine.submit(short_job)

    fake_model.step_allowed.set()

    bulk_job.future.result(TIMEOUT_SECONDS)
    assert queue_lengths[0] > 180


def test_scheduler_round_robins_between_flows(create_engine, fake_model):
    engine = create_engine(max_batch_rows=1)
    submit_and_block(engine, fake_model, fake_model.create_job([[4]], greedy={}))
    completion_order = []
    for flow_id in ["stream"] * 20 + ["other"]:
        job = fake_model.create_job([[4]], greedy={})
        job.future.add_done_callback(lambda _, flow_id=flow_id: completion_order.append(flow_id))
        engine.submit(job, SchedulingContext(flow_id))

    fake_model.step_allowed.set()

    wait_until(lambda: len(completion_order) == 21)
    assert completion_order.index("other") == 1


@pytest.mark.parametrize(
    "heavy_search", [{"beam": {"size": 9}}, {"exact": {}}, {"greedy": {}, "min_length": 400}]
)
def test_light_job_does_not_wait_for_a_heavy_job(create_engine, fake_model, heavy_search):
    engine = create_engine(max_queued_sequences=5)
    submit_and_block(engine, fake_model, fake_model.create_job([[4]] * 100, **heavy_search))

    assert decode_hypotheses(engine, FakeModel(name="other").create_job([[5]], greedy={}))


def test_scheduler_spreads_a_job_over_all_workers(create_engine, fake_model):
    engine = create_engine(worker_count=3)
    job = fake_model.create_job([[4]] * 6, greedy={})
    submit_and_block(engine, fake_model, job)

    wait_until(lambda: sum(bool(worker.batches) for worker in engine.workers) == 3)
    fake_model.step_allowed.set()
    assert len(job.future.result(TIMEOUT_SECONDS)) == 6


def test_cancellation_frees_running_and_queued_sequences(create_engine, fake_model):
    engine = create_engine(max_batch_rows=4)
    job = fake_model.create_job([[4]] * 50, greedy={}, **LONG_OUTPUT)
    submit_and_block(engine, fake_model, job)

    job.future.cancel()
    assert count_queued_sequences(engine) == 0
    fake_model.step_allowed.set()

    assert_engine_drains(engine)
    assert len(fake_model.step_row_counts) == 1


def test_full_queue_rejects_jobs_until_it_drains(create_engine, fake_model):
    engine = create_engine(max_batch_rows=1, max_queued_sequences=5)
    first_job = fake_model.create_job([[4]] * 5, greedy={})
    submit_and_block(engine, fake_model, first_job)

    engine.submit(fake_model.create_job([[4]], greedy={}))
    with pytest.raises(Overloaded, match="max_queued_sentences is 5"):
        engine.submit(fake_model.create_job([[4]], greedy={}))

    fake_model.step_allowed.set()
    first_job.future.result(TIMEOUT_SECONDS)
    wait_until(lambda: count_queued_sequences(engine) == 0)
    assert_engine_drains(engine)
    assert len(decode_hypotheses(engine, fake_model.create_job([[4]] * 9, greedy={}))) == 9


def test_sequences_wait_for_state_memory(create_engine, fake_model):
    job = fake_model.create_job([[4]] * 10, greedy={}, min_length=5, max_length=5)
    light_state_bytes = 3 * job.sequences[0].max_memory_bytes
    engine = create_engine(max_state_bytes=int(light_state_bytes / LIGHT_MEMORY_FRACTION))

    run_job(engine, job)

    assert max(fake_model.step_row_counts) == 3


def test_sequence_above_the_memory_limit_is_rejected(create_engine, fake_model):
    engine = create_engine(max_state_bytes=1000)
    with pytest.raises(InvalidArgument, match="max_state_mib"):
        engine.submit(fake_model.create_job([[4]], beam={"size": 100}))


def test_job_above_the_expansion_limit_is_rejected(create_engine, fake_model):
    engine = create_engine(max_request_expansions=1000)
    with pytest.raises(InvalidArgument, match="max_request_expansions is 1000"):
        engine.submit(fake_model.create_job([[4]] * 3, exact={"max_expansions": 400}))


def test_failing_model_fails_only_its_own_jobs(create_engine, fake_model):
    engine = create_engine(max_batch_rows=4)
    failing_job = fake_model.create_job([[4]] * 20, greedy={})
    submit_and_block(engine, fake_model, failing_job)
    other_job = FakeModel(name="other").create_job([[4]], greedy={})
    engine.submit(other_job)

    fake_model.injected_error = MemoryError()
    fake_model.step_allowed.set()

    assert failing_job.future.exception(TIMEOUT_SECONDS) is fake_model.injected_error
    [expected] = other_job.future.result(TIMEOUT_SECONDS)
    assert_engine_drains(engine)
    fake_model.injected_error = None
    [actual] = decode_hypotheses(engine, fake_model.create_job([[4]], greedy={}))
    assert actual == expected.hypotheses


def test_failing_sequence_fails_only_its_own_job(engine):
    failing_source = [6, 6]

    class FailingModel(FakeModel):
        def compute_next_log_probabilities(self, source, prefix):
            if source == failing_source and len(prefix) == 2:
                raise ArithmeticError
            return super().compute_next_log_probabilities(source, prefix)

    def create_job(source):
        return fake_model.create_job([source], greedy={}, min_length=5)

    fake_model = FailingModel()
    fake_model.step_allowed.clear()
    sources = [[4, 5], failing_source, [5], [4, 4, 6]]
    jobs = [create_job(source) for source in sources]
    for job in jobs:
        engine.submit(job)

    fake_model.step_allowed.set()

    assert isinstance(jobs[1].future.exception(TIMEOUT_SECONDS), ArithmeticError)
    assert max(fake_model.step_row_counts) == len(jobs)  # They shared a batch.
    for job, source in zip(jobs, sources, strict=True):
        if source != failing_source:
            expected = run_job(engine, create_job(source))
            assert job.future.result(TIMEOUT_SECONDS) == expected


@pytest.mark.parametrize("strategy_name", ["beam", "sample", "exact"])
def test_nan_log_probabilities_fail_the_job(create_engine, fake_model, strategy_name):
    def compute_nan(source, prefix):
        return np.full(fake_model.vocabulary_size, np.nan, np.float32)

    fake_model.compute_next_log_probabilities = compute_nan
    with pytest.raises(ArithmeticError, match="finite"):
        run_job(create_engine(), fake_model.create_job([[4]], **{strategy_name: {}}))


def test_close_fails_running_and_queued_jobs(create_engine, fake_model):
    engine = create_engine(max_batch_rows=1)
    running_job = fake_model.create_job([[4]], greedy={}, **LONG_OUTPUT)
    submit_and_block(engine, fake_model, running_job)
    queued_job = fake_model.create_job([[4]], greedy={})
    queued_job.future.add_done_callback(lambda _: fake_model.step_allowed.set())
    engine.submit(queued_job)

    engine.close()

    assert isinstance(running_job.future.exception(0), Unavailable)
    assert isinstance(queued_job.future.exception(0), Unavailable)
    with pytest.raises(Unavailable):
        engine.submit(fake_model.create_job([[4]]))


def test_closed_engine_rejects_warmup(fake_model):
    engine = start_engine()
    engine.close()
    with pytest.raises(Unavailable):
        engine.warm_up(fake_model.model)


def test_finished_job_is_freed_without_the_cycle_collector(engine, fake_model):
    gc.disable()
    try:
        job = fake_model.create_job([[4, 3], [5, 3]])
        run_job(engine, job)
        job_reference = weakref.ref(job)
        del job
        wait_until(lambda: job_reference() is None, timeout_seconds=10)
    finally:
        gc.enable()
