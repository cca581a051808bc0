"""Matrix multiplication through ONNX Runtime's C API, which a kernel can call without the GIL."""

import ctypes
import weakref
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from dragoman.arrays import Int64Array
from dragoman.jit.decorators import kernel
from dragoman.runtime.cpu.native_calls import WORD_BYTES, call_function_pointer
from dragoman.runtime.ort_session import LOG_SEVERITY_ERROR

# For Linux, macOS and Windows.
LIBRARY_PATTERNS = ("libonnxruntime.so*", "libonnxruntime.*dylib", "onnxruntime.dll")
API_VERSION = 1
API_FUNCTION_COUNT = 102
# Values of ONNXTensorElementDataType, OrtAllocatorType and OrtMemType.
ONNX_FLOAT = 1
ONNX_UINT8 = 2
ONNX_INT32 = 6
ORT_DEVICE_ALLOCATOR = 0
ORT_MEM_TYPE_DEFAULT = 0
NULL = 0
MATRIX_RANK = 2
# The names of the graph's input and output.
TENSOR_NAMES = (ctypes.c_char_p * 2)(b"x", b"y")


class OrtApiIndex(IntEnum):
    """Indices into the function table `OrtApi` of onnxruntime_c_api.h, which is append-only."""

    GetErrorMessage = 2
    CreateEnv = 3
    CreateSessionFromArray = 8
    Run = 9
    CreateSessionOptions = 10
    DisableMemPattern = 17
    DisableCpuMemArena = 19
    SetIntraOpNumThreads = 24
    CreateTensorWithDataAsOrtValue = 49
    CreateCpuMemoryInfo = 69
    ReleaseStatus = 93
    ReleaseSession = 95
    ReleaseValue = 96


class _SharedHandles(NamedTuple):
    environment: int
    session_options: int
    cpu_memory_info: int


class MatMulSession:
    """A session of a graph from x [rows, K] to y [rows, N]: float32, or uint8 to int32.

    Attributes:
        kernel_operands: The first two arguments of `run_matmul`. They are valid only while this
            object is alive.

    Raises:
        RuntimeError: If ONNX Runtime rejects `graph`.
    """

    def __init__(self, graph: bytes) -> None:
        environment, options, memory_info = _create_shared_handles()
        session = _create_handle(
            OrtApiIndex.CreateSessionFromArray, environment, graph, len(graph), options
        )
        session_handles = np.array([session, memory_info, ctypes.addressof(TENSOR_NAMES)])
        self.kernel_operands = (_load_api_table(), session_handles)
        finalizer = weakref.finalize(self, _call_api, OrtApiIndex.ReleaseSession, session)
        finalizer.atexit = False  # A worker may still be running the session at interpreter exit.


@kernel
def run_matmul(
    api_table: Int64Array, session_handles: Int64Array, x: NDArray[Any], y: NDArray[Any]
) -> None:
    """Multiply `x` [rows, K] by a session's weights into `y` [rows, N]. Both are C-contiguous.

    `api_table` and `session_handles` are the `kernel_operands` of a `MatMulSession`.

    Raises:
        RuntimeError: If a shape or a dtype does not match the session's graph.
    """
    session, memory_info, input_names = session_handles
    output_names = input_names + WORD_BYTES
    is_quantized = x.itemsize == 1
    x_type = ONNX_UINT8 if is_quantized else ONNX_FLOAT
    y_type = ONNX_INT32 if is_quantized else ONNX_FLOAT
    x_data = np.int64(x.ctypes.data)
    y_data = np.int64(y.ctypes.data)

    # Addressable memory for the two OrtValue pointers and the two shapes.
    words = np.array((NULL, NULL, *x.shape, *y.shape))
    x_value_out = np.int64(words.ctypes.data)
    y_value_out = x_value_out + WORD_BYTES
    x_shape = y_value_out + WORD_BYTES
    y_shape = x_shape + MATRIX_RANK * WORD_BYTES

    create_tensor = api_table[OrtApiIndex.CreateTensorWithDataAsOrtValue.value]
    x_arguments = (memory_info, x_data, x.nbytes, x_shape, MATRIX_RANK, x_type, x_value_out)
    y_arguments = (memory_info, y_data, y.nbytes, y_shape, MATRIX_RANK, y_type, y_value_out)
    # No run options, one input and one output.
    run_arguments = (session, NULL, input_names, x_value_out, 1, output_names, 1, y_value_out)
    error_status = (
        call_function_pointer(create_tensor, x_arguments)
        or call_function_pointer(create_tensor, y_arguments)
        or call_function_pointer(api_table[OrtApiIndex.Run.value], run_arguments)
    )
    # This last use of `words` is also what keeps Numba from freeing it before the calls above.
    for ort_value in words[:2]:
        call_function_pointer(api_table[OrtApiIndex.ReleaseValue.value], (ort_value,))
    if error_status:
        call_function_pointer(api_table[OrtApiIndex.ReleaseStatus.value], (error_status,))
        raise RuntimeError("ONNX Runtime could not multiply two matrices")


@cache
def _load_api_table() -> Int64Array:
    """Return the function addresses of `OrtApi`, from the shared library in the Python package."""
    directory = Path(ort.__file__).parent / "capi"
    library_path = next(path for pattern in LIBRARY_PATTERNS for path in directory.glob(pattern))
    library = ctypes.CDLL(str(library_path))
    table_type = ctypes.POINTER(ctypes.c_int64)
    library.OrtGetApiBase.restype = table_type
    get_api_address = library.OrtGetApiBase()[0]
    get_api = ctypes.CFUNCTYPE(table_type, ctypes.c_uint32)(get_api_address)
    return np.array(get_api(API_VERSION)[:API_FUNCTION_COUNT])


@cache
def _create_shared_handles() -> _SharedHandles:
    """Create the handles that all sessions use. The options compute on the calling thread."""
    environment = _create_handle(OrtApiIndex.CreateEnv, LOG_SEVERITY_ERROR, b"dragoman")
    options = _create_handle(OrtApiIndex.CreateSessionOptions)
    _check_status(_call_api(OrtApiIndex.SetIntraOpNumThreads, options, 1))
    _check_status(_call_api(OrtApiIndex.DisableMemPattern, options))
    _check_status(_call_api(OrtApiIndex.DisableCpuMemArena, options))
    memory_info = _create_handle(
        OrtApiIndex.CreateCpuMemoryInfo, ORT_DEVICE_ALLOCATOR, ORT_MEM_TYPE_DEFAULT
    )
    return _SharedHandles(environment, options, memory_info)


def _create_handle(function: OrtApiIndex, *arguments: int | bytes) -> int:
    """Call a `function` whose last parameter receives a new handle, and return that handle."""
    handle = ctypes.c_int64()
    _check_status(_call_api(function, *arguments, ctypes.addressof(handle)))
    return handle.value


def _call_api(function: OrtApiIndex, *arguments: int | bytes) -> int:
    prototype = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * len(arguments))
    address = int(_load_api_table()[function])
    return int(prototype(address)(*arguments))


def _check_status(status: int) -> None:
    """Raise RuntimeError with the message of `status`, an `OrtStatus` pointer, if not null."""
    if status:
        message = ctypes.string_at(_call_api(OrtApiIndex.GetErrorMessage, status)).decode()
        _call_api(OrtApiIndex.ReleaseStatus, status)
        raise RuntimeError(f"ONNX Runtime: {message}")
