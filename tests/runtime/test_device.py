"""Device and precision selection."""

import onnxruntime as ort
import pytest

from dragoman.errors import InvalidArgument, Unavailable
from dragoman.runtime.device import select_device
from dragoman.runtime.ort_session import CPU_PROVIDER


def test_select_device_without_cuda_fails_with_a_reason(monkeypatch):
    monkeypatch.setattr(ort, "get_available_providers", lambda: [CPU_PROVIDER])

    with pytest.raises(Unavailable, match=r"no CUDA support.*`cuda` extra"):
        select_device("cuda", "auto")
    with pytest.raises(Unavailable, match="no CUDA support"):
        select_device("auto", "float16")


def test_cuda_is_used_only_on_request_and_with_a_warning(monkeypatch, caplog):
    monkeypatch.setattr("dragoman.runtime.device.find_cuda_unavailable_reason", lambda: "")

    assert str(select_device("auto", "auto")) == "int8 on cpu"
    assert not caplog.text
    assert str(select_device("cuda", "auto")) == "float16 on cuda"
    assert "wrong translations" in caplog.text


def test_select_device_rejects_an_unsupported_precision():
    with pytest.raises(InvalidArgument, match="cpu runs int8 or float32, not float16") as raised:
        select_device("cpu", "float16")

    assert raised.value.field == "precision"
