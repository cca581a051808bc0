"""Models loaded on the CPU: parity with PyTorch, batch invariance, and the plan cache."""

import gc
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from numba import typeof

from dragoman.bundle.registry import BundleRegistry
from dragoman.export.parity import compute_stepwise_log_probabilities, measure_max_difference
from dragoman.runtime.compiler import plan_compiler, quantization
from dragoman.runtime.device import DeviceConfig
from dragoman.runtime.device_profile import DEVICE_PROFILES
from dragoman.runtime.model import LoadedModel
from support.random_checkpoints import TINY_HYPERPARAMETERS, VOCABULARY_SIZE, create_tiny_model

INT8_CONFIG = DeviceConfig("cpu", "int8")
TOLERANCE_BY_PRECISION = {"float32": 1e-4, "int8": 0.25}
# The first import fixes the kernel cache's directory, so that the kernels are not compiled again.
# test_kernel_cache.py tests an unwritable kernel cache.
TRANSLATE_WITH_CACHE_DIRECTORY_SCRIPT = """
import os, sys
import dragoman.jit.decorators
from dragoman.cli.main import main

os.environ["DRAGOMAN_CACHE"] = sys.argv[1]
sys.exit(main(["translate", "A dog runs."]))
"""


@pytest.fixture(params=TINY_HYPERPARAMETERS)
def bundle(request, tiny_zoo):
    return BundleRegistry(tiny_zoo).get_bundle(f"tiny-{request.param}")


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("DRAGOMAN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def measure_error_against_pytorch(bundle, device_config):
    torch_model = create_tiny_model(bundle.manifest.architecture)
    return measure_max_difference(torch_model, LoadedModel.load(bundle, device_config))


def create_random_batch(row_count):
    """Return sources, their lengths, and target prefixes."""
    rng = np.random.default_rng(0)
    sources = rng.integers(VOCABULARY_SIZE, size=(row_count, 6))
    prefixes = rng.integers(VOCABULARY_SIZE, size=(row_count, 4))
    return sources, rng.integers(1, 7, row_count), prefixes


@pytest.mark.parametrize("precision", TOLERANCE_BY_PRECISION)
def test_cpu_model_matches_pytorch(bundle, precision):
    error = measure_error_against_pytorch(bundle, DeviceConfig("cpu", precision))

    assert error < TOLERANCE_BY_PRECISION[precision]


def test_int8_model_stays_accurate_with_128_quantization_levels(
    bundle, cache_directory, monkeypatch
):
    baseline_error = measure_error_against_pytorch(bundle, INT8_CONFIG)
    monkeypatch.setenv("DRAGOMAN_CACHE", str(cache_directory / "other"))
    monkeypatch.setattr(quantization, "detect_quantization_levels", lambda: 128)

    assert measure_error_against_pytorch(bundle, INT8_CONFIG) < 3 * baseline_error


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_cpu_model_is_batch_invariant(bundle, precision, monkeypatch):
    model = LoadedModel.load(bundle, DeviceConfig("cpu", precision))
    batch = create_random_batch(19)
    # The batch runs in slices of 9, 9 and 1 rows.
    monkeypatch.setitem(DEVICE_PROFILES, "cpu", replace(DEVICE_PROFILES["cpu"], max_step_rows=9))

    batched = compute_stepwise_log_probabilities(model, *batch)

    for row in 0, 7, 18:
        source, lengths, prefix = (array[row : row + 1] for array in batch)
        unpadded_source = source[:, : lengths[0]]
        unbatched = compute_stepwise_log_probabilities(model, unpadded_source, lengths, prefix)
        np.testing.assert_array_equal(unbatched[0], batched[row])


def test_encoder_accepts_a_batch_in_which_every_source_is_padded(bundle):
    model = LoadedModel.load(bundle, INT8_CONFIG)
    sources, _, prefixes = create_random_batch(2)
    lengths = np.array([4, 3])

    actual = compute_stepwise_log_probabilities(model, sources, lengths, prefixes)

    expected = compute_stepwise_log_probabilities(model, sources[:, :4], lengths, prefixes)
    np.testing.assert_array_equal(actual, expected)


def test_only_encoders_without_recurrence_pack_their_sources(bundle):
    model = LoadedModel.load(bundle, INT8_CONFIG)

    expected = bundle.manifest.architecture in ("transformer", "t5", "marian")
    assert model.encoder.packs_sources == expected
    assert not model.decoder.packs_sources


def test_plan_cache_replaces_corrupt_plans_and_reuses_valid_ones(
    tiny_zoo, cache_directory, monkeypatch
):
    bundle = BundleRegistry(tiny_zoo).get_bundle("tiny-transformer")

    def load_and_run_model():
        model = LoadedModel.load(bundle, INT8_CONFIG)
        return compute_stepwise_log_probabilities(model, *create_random_batch(2))

    expected = load_and_run_model()
    truncated_path, corrupted_path = cache_directory.glob("graphs/*")
    truncated_path.write_bytes(truncated_path.read_bytes()[:-100])
    contents = bytearray(corrupted_path.read_bytes())
    contents[len(contents) // 2] ^= 0xFF
    corrupted_path.write_bytes(contents)

    np.testing.assert_array_equal(load_and_run_model(), expected)
    monkeypatch.delattr(plan_compiler, "compile_plan")
    np.testing.assert_array_equal(load_and_run_model(), expected)


def test_new_and_cached_plans_need_the_same_kernel_specializations(tiny_zoo, cache_directory):
    bundle = BundleRegistry(tiny_zoo).get_bundle("tiny-transformer")

    def load_constant_types():
        gc.collect()  # Otherwise the second load would share the first one's constants.
        constants = LoadedModel.load(bundle, INT8_CONFIG).encoder._constants
        return {name: typeof(constant) for name, constant in constants.items()}

    new_plan_types = load_constant_types()
    cached_plan_types = load_constant_types()

    assert new_plan_types == cached_plan_types


def test_translate_succeeds_with_an_unwritable_plan_cache(tmp_path):
    regular_file = tmp_path / "file"
    regular_file.touch()

    process = subprocess.run(
        [sys.executable, "-c", TRANSLATE_WITH_CACHE_DIRECTORY_SCRIPT, regular_file / "cache"],
        capture_output=True,
        text=True,
    )

    assert process.stdout.startswith("Ein Hund "), process.stderr
