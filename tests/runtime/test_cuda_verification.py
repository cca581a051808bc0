"""The load-time check of CUDA outputs. The CUDA plans run on the CPU here, with planted faults."""

import numpy as np
import pytest

from dragoman.bundle.manifest import SHORTLIST_LOG_PROBABILITIES_OUTPUT, SHORTLIST_TOKENS_OUTPUT
from dragoman.client import LocalClient
from dragoman.errors import Unavailable
from dragoman.runtime import device, model
from dragoman.runtime.cuda import row_grouping, step_executor
from support.helpers import BUILT_IN_MODEL_NAMES


@pytest.fixture(autouse=True)
def simulate_gpu(monkeypatch):
    create_executor = model.create_executor
    monkeypatch.setattr(device, "find_cuda_unavailable_reason", lambda: "")
    monkeypatch.setattr(
        model, "create_executor", lambda plan, config, _: create_executor(plan, config, "cpu")
    )


def translate_on_cuda(model_name="transformer", precision="auto"):
    with LocalClient(device="cuda", precision=precision, workers=1) as client:
        return client.translate("A dog runs.", model=model_name)


def plant_wrong_mask(monkeypatch, rows_per_group):
    """Unmask every slot, but only in steps with groups of this size."""
    merge_slot_lists = row_grouping._merge_slot_lists

    def merge_without_mask(slot_lists, groups, merged_length):
        slots, distances = merge_slot_lists(slot_lists, groups, merged_length)
        return slots, abs(distances) if groups.shape[1] == rows_per_group else distances

    monkeypatch.setattr(row_grouping, "_merge_slot_lists", merge_without_mask)


def plant_wrong_shortlist(monkeypatch, output_name, value):
    run_shortlist_graph = step_executor._CudaStepContext._run_shortlist_graph

    def run_and_overwrite(*arguments, **options):
        outputs = run_shortlist_graph(*arguments, **options)
        outputs[output_name][:] = value
        return outputs

    monkeypatch.setattr(step_executor._CudaStepContext, "_run_shortlist_graph", run_and_overwrite)


@pytest.mark.parametrize("model_name", BUILT_IN_MODEL_NAMES)
def test_correct_model_is_served(model_name):
    response = translate_on_cuda(model_name)

    assert (response.device, response.precision) == ("cuda", "float16")
    assert "Hund" in response.translations[0].text


@pytest.mark.parametrize("rows_per_group", [1, row_grouping.ROWS_PER_GROUP])
def test_wrong_attention_is_rejected(monkeypatch, rows_per_group):
    plant_wrong_mask(monkeypatch, rows_per_group)

    with pytest.raises(Unavailable, match="transformer does not work in float16 on cuda: a log-"):
        translate_on_cuda()


@pytest.mark.parametrize(
    ("output_name", "value", "message"),
    [
        (SHORTLIST_LOG_PROBABILITIES_OUTPUT, np.nan, "differs from the CPU's by nan"),
        (SHORTLIST_TOKENS_OUTPUT, 100, "differs from the CPU's"),
        (SHORTLIST_TOKENS_OUTPUT, 1 << 40, "out of bounds"),
    ],
)
def test_wrong_shortlist_is_rejected(monkeypatch, output_name, value, message):
    plant_wrong_shortlist(monkeypatch, output_name, value)

    with pytest.raises(Unavailable, match=message):
        translate_on_cuda(precision="float32")
