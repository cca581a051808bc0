"""NumPy array type aliases, and allocation of large arrays outside malloc."""

import math
import mmap
import sys
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Float32Array = NDArray[np.float32]
Int64Array = NDArray[np.int64]
StructuredArray = NDArray[np.void]


def allocate_mmap_array(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Return a zero-filled array backed by an anonymous mmap.

    Pages are committed on first write and returned to the OS when the array is freed, which malloc
    does not guarantee.
    """
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = mmap.mmap(-1, max(1, byte_count), access=mmap.ACCESS_COPY)
    if sys.platform == "linux":
        with suppress(OSError):  # Linux may be built without transparent huge pages.
            buffer.madvise(mmap.MADV_HUGEPAGE)
    return np.ndarray(shape, dtype, buffer)


def grow_array[Element: np.generic](array: NDArray[Element], row_count: int) -> NDArray[Element]:
    """Return a copy of `array` that is zero-padded to `row_count` rows."""
    grown_array = allocate_mmap_array((row_count, *array.shape[1:]), array.dtype)
    grown_array[: len(array)] = array
    return grown_array
