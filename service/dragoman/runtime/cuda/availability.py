"""Detects whether this host can run models on CUDA."""

import ctypes
import io
import sys
from contextlib import redirect_stdout

import onnxruntime as ort

from dragoman.runtime.ort_session import CUDA_PROVIDER, LOG_SEVERITY_ERROR, create_session

# ONNX Runtime loads cuDNN only when a graph needs it, as the recurrent encoders do.
CUDNN_PROBE_MODEL = """<ir_version: 10, opset_import: ["": 23]>
    g (float[1, 1, 1] x, float[1, 4, 1] w) => (float[] y)
    { y = LSTM <hidden_size = 1> (x, w, w) }"""


def find_cuda_unavailable_reason() -> str:
    """Load the CUDA libraries, and return why CUDA is unusable, or "" if it is usable."""
    if CUDA_PROVIDER not in ort.get_available_providers():
        return "this build of ONNX Runtime has no CUDA support"
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return "no NVIDIA driver is installed"
    if status := driver.cuInit(0):
        return f"the NVIDIA driver finds no usable GPU (cuInit returned {status})"

    from onnx.parser import parse_model  # Slow to import, and needed only on a host with a GPU.

    preload_messages = _preload_cuda_libraries()
    # Silences each ScatterND's warning about duplicate indices. In these graphs, duplicates write
    # identical rows, or write to NO_SLOT.
    ort.set_default_logger_severity(LOG_SEVERITY_ERROR)
    try:
        create_session(parse_model(CUDNN_PROBE_MODEL).SerializeToString(), "cuda")
    except Exception as error:  # ONNX Runtime's exceptions have no narrower base class.
        if not preload_messages:
            return str(error)
        # Libraries load in dependency order, so the first failure is the cause of the others.
        return f"{error}; is the `cuda` extra installed? {preload_messages[0]}"
    return ""


def _preload_cuda_libraries() -> list[str]:
    """Load the CUDA libraries, and return the lines that ONNX Runtime printed about failures.

    `preload_dlls` prints them to standard output, which is reserved for results.
    """
    with redirect_stdout(io.StringIO()) as captured_output:
        ort.preload_dlls()
    return captured_output.getvalue().splitlines()
