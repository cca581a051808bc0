"""The CUDA plans and executors. They run on a GPU if there is one, and always on the CPU."""

from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache
from itertools import count, islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dragoman.bundle.manifest import ENCODE_GRAPH_FILENAME, NO_SLOT, STEP_GRAPH_FILENAME
from dragoman.bundle.registry import BundleRegistry
from dragoman.decoding.params import BeamParams
from dragoman.decoding.search.base import DecodeRequest
from dragoman.engine.job import Job
from dragoman.errors import Unavailable
from dragoman.export.parity import measure_max_difference
from dragoman.runtime.compiler.plan_compiler import compile_plan
from dragoman.runtime.cuda import io_binding
from dragoman.runtime.cuda.row_grouping import (
    DISTANCES_SUFFIX,
    MASKED_DISTANCE,
    SHARED_SLOTS_SUFFIX,
    RowGrouper,
)
from dragoman.runtime.device import DeviceConfig, select_device
from dragoman.runtime.device_profile import DEVICE_PROFILES
from dragoman.runtime.ensemble import EnsembleExecutor
from dragoman.runtime.model import LoadedModel, create_executor
from dragoman.runtime.state_cache import StateCache
from support.fake_model import decode_hypotheses, start_engine
from support.random_checkpoints import TINY_HYPERPARAMETERS, VOCABULARY_SIZE, create_tiny_model

TOLERANCE_BY_PRECISION = {"float32": 1e-4, "float16": 0.05}
get_registry = cache(BundleRegistry)


@pytest.fixture(params=TINY_HYPERPARAMETERS)
def bundle(request, tiny_zoo):
    return get_registry(tiny_zoo).get_bundle(f"tiny-{request.param}")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    try:
        return select_device(request.param, "auto").device
    except Unavailable as error:
        pytest.skip(str(error))


def load_cuda_model(bundle, precision, device):
    """Compile `bundle` for CUDA, and load the plans on `device`."""
    device_config = DeviceConfig("cuda", precision)
    encoder, decoder = (
        create_executor(compile_plan(bundle, graph_file, device_config), device_config, device)
        for graph_file in (ENCODE_GRAPH_FILENAME, STEP_GRAPH_FILENAME)
    )
    return LoadedModel(bundle, device_config, encoder, decoder, has_shortlist_variant=True)


def load_cpu_model(bundle):
    return LoadedModel.load(bundle, DeviceConfig("cpu", "float32"))


def decode_random_sources(engine, model, beam_sizes, max_length=12, with_alignment=False):
    """Decode the same 24 sources of various lengths, cycling through `beam_sizes`."""
    rng = np.random.default_rng(0)
    eos_id = model.manifest.vocabulary.end
    requests = []
    for index in range(24):
        source_length = 1 + 5 * index % 37
        source_tokens = [*rng.integers(4, VOCABULARY_SIZE, source_length).tolist(), eos_id]
        request = DecodeRequest(
            source_tokens,
            BeamParams(size=beam_sizes[index % len(beam_sizes)]),
            min_length=max_length // 2,
            max_length=max_length,
            with_alignment=with_alignment,
        )
        requests.append(request)
    return decode_hypotheses(engine, Job(model, requests))


def assert_same_hypotheses(actual, expected):
    for [actual_hypothesis], [expected_hypothesis] in zip(actual, expected, strict=True):
        assert actual_hypothesis.tokens == expected_hypothesis.tokens
        assert actual_hypothesis.log_probability == pytest.approx(
            expected_hypothesis.log_probability, rel=1e-4
        )


@pytest.mark.parametrize("precision", TOLERANCE_BY_PRECISION)
def test_cuda_plan_matches_pytorch(bundle, precision, device):
    torch_model = create_tiny_model(bundle.manifest.architecture)
    cuda_model = load_cuda_model(bundle, precision, device)

    assert measure_max_difference(torch_model, cuda_model) < TOLERANCE_BY_PRECISION[precision]


@pytest.mark.parametrize("beam_sizes", [[1], [4], [1, 3, 5, 16]])
def test_beam_search_matches_the_cpu_with_and_without_shortlist(bundle, device, beam_sizes):
    cuda_model = load_cuda_model(bundle, "float32", device)
    with closing(start_engine(worker_count=2, max_batch_rows=40)) as engine:
        expected = decode_random_sources(engine, load_cpu_model(bundle), beam_sizes)
        engine.warm_up(cuda_model.shortlist_variant)
        for model in cuda_model.shortlist_variant, cuda_model:
            assert_same_hypotheses(decode_random_sources(engine, model, beam_sizes), expected)


def test_shortlist_steps_return_the_same_alignment_as_the_cpu(tiny_zoo, device):
    bundle = get_registry(tiny_zoo).get_bundle("tiny-transformer")
    cuda_model = load_cuda_model(bundle, "float32", device).shortlist_variant
    options = {"beam_sizes": [1, 3, 4], "with_alignment": True}
    with closing(start_engine(worker_count=2, max_batch_rows=40)) as engine:
        expected = decode_random_sources(engine, load_cpu_model(bundle), **options)
        actual = decode_random_sources(engine, cuda_model, **options)

    assert_same_hypotheses(actual, expected)
    for [actual_hypothesis], [expected_hypothesis] in zip(actual, expected, strict=True):
        assert expected_hypothesis.alignment
        np.testing.assert_allclose(
            actual_hypothesis.alignment, expected_hypothesis.alignment, atol=1e-4
        )


def test_decoding_survives_cache_growth_and_lengths_beyond_all_buckets(
    tiny_zoo, device, monkeypatch
):
    small_profile = replace(DEVICE_PROFILES["cuda"], initial_slot_count=64)
    monkeypatch.setitem(DEVICE_PROFILES, "cuda", small_profile)
    bundle = get_registry(tiny_zoo).get_bundle("tiny-t5")
    cuda_model = load_cuda_model(bundle, "float32", device).shortlist_variant
    options = {"beam_sizes": [1], "max_length": 270}
    with closing(start_engine(worker_count=2)) as engine:
        expected = decode_random_sources(engine, load_cpu_model(bundle), **options)
        actual = decode_random_sources(engine, cuda_model, **options)

    assert_same_hypotheses(actual, expected)


@pytest.mark.parametrize("is_ensemble", [False, True])
def test_state_cache_allocates_and_frees_under_the_capture_lock(tiny_zoo, monkeypatch, is_ensemble):
    bundle = get_registry(tiny_zoo).get_bundle("tiny-transformer")
    model = load_cuda_model(bundle, "float32", "cpu")
    if is_ensemble:
        ensemble = replace(bundle, members=((bundle, 1.0),))
        model = replace(model, decoder=EnsembleExecutor(ensemble, [model.decoder]))
    state_cache = StateCache(model)
    events = []

    @contextmanager
    def record_lock():
        events.append("lock")
        yield
        events.append("unlock")

    class FakeTensor:
        def __init__(self, *arguments):
            events.append("allocate")

        def __del__(self):
            events.append("free")

    monkeypatch.setattr(io_binding, "shared_lock", record_lock)
    monkeypatch.setattr(io_binding.IoBindingExecutor, "allocate_cache", FakeTensor)
    tensor_count = sum(spec.kind == "prefix" for spec in bundle.manifest.pools)

    state_cache.ensure_capacity("prefix", 8)
    state_cache.ensure_capacity("prefix", 16)
    state_cache.close()

    assert events == [
        *("lock", *["allocate"] * tensor_count, "unlock"),
        *("lock", *["allocate", "free"] * tensor_count, "unlock"),
        *("lock", *["free"] * tensor_count, "unlock"),
    ]


@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(1, 30)), min_size=1, max_size=40),
    st.randoms(),
)
def test_row_grouper_gives_each_row_its_own_slots_and_distances(row_counts_and_lengths, rng):
    free_slots = count(1)
    prefixes = []
    sources = []
    for row_count, length in row_counts_and_lengths:
        prefix = list(islice(free_slots, length))
        source = list(islice(free_slots, 2))
        for _ in range(row_count):
            shared_length = rng.randint(0, len(prefix))
            prefix = prefix[:shared_length] + list(islice(free_slots, 2))
            prefixes.append(prefix)
            sources.append(source)
    max_length = max(map(len, prefixes))
    padded_prefixes = [prefix + [NO_SLOT] * (max_length - len(prefix)) for prefix in prefixes]
    inputs = {
        "tokens": np.arange(len(prefixes)),
        "prefix_slots": np.array(padded_prefixes),
        "source_slots": np.array(sources),
    }
    shared_list_names = [name + SHARED_SLOTS_SUFFIX for name in ("prefix_slots", "source_slots")]
    grouper = RowGrouper(frozenset(["tokens", *shared_list_names]))

    min_shape, row_indices = grouper.group_rows_by_sequence(inputs)
    bucket = grouper.find_bucket(min_shape)
    padded_inputs = grouper.build_padded_inputs(inputs, bucket, row_indices)

    assert bucket in set(grouper.iter_buckets(len(prefixes)))
    assert padded_inputs["tokens"][row_indices].tolist() == inputs["tokens"].tolist()
    for row_index, prefix in zip(row_indices, prefixes, strict=True):
        group, member = divmod(row_index, bucket.rows_per_group)
        shared_slots = padded_inputs["prefix_slots" + SHARED_SLOTS_SUFFIX][group].tolist()
        distances = padded_inputs["prefix_slots" + DISTANCES_SUFFIX][group, member].tolist()
        unmasked_pairs = [
            (distance, slot)
            for distance, slot in zip(distances, shared_slots, strict=True)
            if distance != MASKED_DISTANCE
        ]
        assert sorted(unmasked_pairs) == list(enumerate(reversed(prefix)))
