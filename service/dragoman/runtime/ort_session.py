"""ONNX Runtime sessions, through its Python API."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import onnxruntime as ort
from numpy.typing import NDArray

from dragoman.errors import Unavailable
from dragoman.runtime.device_profile import Device

type OrtSession = ort.InferenceSession
type TensorSpec = tuple[tuple[int, ...], Any]  # A shape and a dtype.

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
CPU_DEVICE_ID = 0
LOG_SEVERITY_ERROR = 3
DTYPE_BY_ORT_TYPE = {"tensor(float)": "float32", "tensor(int32)": "int32", "tensor(int64)": "int64"}


def create_session(
    graph: bytes | Path, device: Device, enable_cuda_graph: bool = False
) -> OrtSession:
    """Create a session that computes on the calling thread.

    Args:
        graph: A serialized ONNX model, or its path.
        device: Selects the execution provider.
        enable_cuda_graph: Whether runs are captured as CUDA graphs. The CPU ignores it.

    Raises:
        Unavailable: If `device` is "cuda" and the CUDA libraries do not load.
    """
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = LOG_SEVERITY_ERROR
    # Shapes change at every step, so per-shape memory patterns and per-session arenas only grow.
    options.enable_mem_pattern = False
    options.enable_cpu_mem_arena = False
    provider: str | tuple[str, dict[str, str]]
    if device == "cpu":
        _register_shared_arena()
        options.add_session_config_entry("session.use_env_allocators", "1")
        provider = CPU_PROVIDER
    else:
        # TF32 would keep only 10 mantissa bits of each float32 operand.
        cuda_options = {"use_tf32": "0", "enable_cuda_graph": "1" if enable_cuda_graph else "0"}
        provider = (CUDA_PROVIDER, cuda_options)
    session = ort.InferenceSession(graph, options, providers=[provider], enable_fallback=False)
    # The session keeps the serialized model, with its weights, only for the disabled fallback.
    session._model_bytes = None
    if device == "cuda" and CUDA_PROVIDER not in session.get_providers():
        # ONNX Runtime only logs a warning, and would run on the CPU.
        raise Unavailable("ONNX Runtime could not load the CUDA libraries")
    return session


@cache
def _register_shared_arena() -> None:
    """Give all CPU sessions one arena. glibc's aligned malloc seldom reuses freed blocks."""
    memory_info = ort.OrtMemoryInfo(
        "Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, CPU_DEVICE_ID, ort.OrtMemType.DEFAULT
    )
    with suppress(RuntimeError):  # The host application has already registered an allocator.
        ort.create_and_register_allocator(memory_info, ort.OrtArenaCfg({}))


class CpuSession:
    """A CPU session with positional inputs and outputs. Workers share it, and so its weights.

    It calls the native session directly. The Python wrapper repeats the native input validation,
    which takes longer than running a small graph.
    """

    def __init__(self, graph: bytes) -> None:
        self._session = create_session(graph, "cpu")
        self._run_options = ort.RunOptions()
        self._input_shapes = {value.name: value.shape for value in self._session.get_inputs()}
        outputs = self._session.get_outputs()
        self._output_names = [output.name for output in outputs]
        self._declared_output_specs = [
            (output.shape, DTYPE_BY_ORT_TYPE.get(output.type)) for output in outputs
        ]

    def run(self, *operands: NDArray[Any]) -> list[NDArray[Any]]:
        """Run the graph, and return its outputs as new arrays."""
        inputs = dict(zip(self._input_shapes, operands, strict=True))
        outputs: list[NDArray[Any]] = self._session._sess.run(
            self._output_names, inputs, self._run_options
        )
        return outputs

    def infer_output_specs(self, *operands: NDArray[Any]) -> list[TensorSpec]:
        """Return each output's shape and dtype. If one is not declared, run the graph to see it."""
        sizes_by_symbol = {
            dimension: size
            for shape, operand in zip(self._input_shapes.values(), operands, strict=True)
            for dimension, size in zip(shape, operand.shape, strict=False)
            if isinstance(dimension, str)
        }
        specs = []
        for declared_shape, dtype in self._declared_output_specs:
            shape = tuple(sizes_by_symbol.get(dimension, dimension) for dimension in declared_shape)
            if not (dtype and shape and all(isinstance(size, int) for size in shape)):
                return [(output.shape, output.dtype) for output in self.run(*operands)]
            specs.append((shape, dtype))
        return specs

    def bind_buffers(
        self, input_buffers: Sequence[NDArray[Any]], output_buffers: Sequence[NDArray[Any]]
    ) -> Callable[[], None]:
        """Return a function that runs the graph from `input_buffers` into `output_buffers`.

        It holds raw addresses, so the caller must keep the buffers alive.
        """
        binding = self._session.io_binding()
        for name, buffer in zip(self._input_shapes, input_buffers, strict=True):
            binding.bind_input(name, **describe_host_buffer(buffer))
        for name, buffer in zip(self._output_names, output_buffers, strict=True):
            binding.bind_output(name, **describe_host_buffer(buffer))
        run_with_binding = self._session._sess.run_with_iobinding
        return partial(run_with_binding, binding._iobinding, self._run_options)


def describe_host_buffer(buffer: NDArray[Any]) -> dict[str, Any]:
    """Return the keyword arguments that bind the contiguous `buffer` to an `IOBinding`."""
    return {
        "device_type": "cpu",
        "device_id": CPU_DEVICE_ID,
        "element_type": buffer.dtype,
        "shape": buffer.shape,
        "buffer_ptr": buffer.ctypes.data,
    }
