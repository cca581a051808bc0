"""Row lookup in an embedding table or a state cache tensor."""

from dragoman.arrays import Float32Array, Int64Array
from dragoman.jit.decorators import kernel
from dragoman.jit.simd import widen_to_float32
from dragoman.runtime.cpu.graph_capture import EagerDispatcher
from dragoman.runtime.cpu.kernels.cached_attention import CpuCacheTensor, view_float16_as_uint16


def gather_rows(
    dispatcher: EagerDispatcher, table: CpuCacheTensor, indices: Int64Array
) -> tuple[Float32Array]:
    """Return `table[indices]` as float32. The kernel raises IndexError for an invalid index."""
    width = table.shape[1]
    rows = dispatcher.allocate_array((*indices.shape, width))
    table_view = view_float16_as_uint16(table)
    dispatcher.call_kernel(_gather_rows, table_view, indices.reshape(-1), rows.reshape(-1, width))
    return (rows,)


@kernel
def _gather_rows(table: CpuCacheTensor, indices: Int64Array, rows: Float32Array) -> None:
    for row, index in enumerate(indices):
        if not 0 <= index < len(table):
            raise IndexError("a Gather index is out of range for its table")
        for i in range(table.shape[1]):
            rows[row, i] = widen_to_float32(table[index, i])
