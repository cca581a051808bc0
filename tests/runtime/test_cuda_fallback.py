"""The command line on a host that has an NVIDIA driver but not the CUDA libraries."""

import os
import subprocess
import sys

import onnxruntime as ort
import pytest

from dragoman.runtime.ort_session import CUDA_PROVIDER
from support.helpers import write_lines

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or CUDA_PROVIDER not in ort.get_available_providers(),
    reason="needs the CUDA build of ONNX Runtime for Linux",
)

# Runs the command line with a fake driver, and with every other CUDA library missing.
FAKE_DRIVER_SCRIPT = """
import ctypes, os, sys, types

load_real_library = ctypes.CDLL

def load_library(path, *arguments, **options):
    name = os.path.basename(path or "")
    if name == "libcuda.so.1":
        return types.SimpleNamespace(cuInit=lambda flags: 0)
    if name.startswith(("libcu", "libnv")):
        raise OSError(f"{name}: cannot open shared object file")
    return load_real_library(path, *arguments, **options)

from dragoman.cli.main import main
import dragoman.runtime.model

ctypes.CDLL = load_library
sys.exit(main())
"""


def translate_with_fake_driver(directory, device):
    input_path = write_lines(directory / "input.txt", ["A dog runs.", "Good morning!"])
    arguments = ["translate", f"--input={input_path}", f"--device={device}"]
    return subprocess.run(
        [sys.executable, "-c", FAKE_DRIVER_SCRIPT, *arguments],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},  # Hides a real GPU.
        capture_output=True,
        text=True,
    )


def test_auto_device_writes_only_translations_to_stdout(tmp_path):
    process = translate_with_fake_driver(tmp_path, "auto")

    assert process.returncode == 0, process.stderr
    output_lines = process.stdout.splitlines()
    assert len(output_lines) == 2
    assert "Hund" in output_lines[0]


def test_cuda_error_names_the_missing_library(tmp_path):
    process = translate_with_fake_driver(tmp_path, "cuda")

    assert process.returncode != 0
    assert process.stdout == ""
    assert "is the `cuda` extra installed? Failed to load" in process.stderr
