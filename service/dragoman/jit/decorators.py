"""Decorators that compile inner loops with Numba and cache the machine code on disk."""

from collections.abc import Callable
from typing import Any, cast

import numba

from dragoman.files.disk_cache import compute_cache_key
from dragoman.jit.kernel_cache import KernelCache

FASTMATH_FLAGS = ("reassoc", "contract", "nsz", "nnan")


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` to run without the GIL, so that worker threads run in parallel."""
    return _create_dispatcher(function, fastmath=set(), nogil=True)


def gil_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` to hold the GIL, for work that is shorter than reacquiring it."""
    return _create_dispatcher(function, fastmath=set(), nogil=False)


def vector_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` like `kernel`, and let LLVM reassociate its sums into SIMD lanes.

    The summation order depends only on a loop's length, so batch invariance holds.
    """
    return _create_dispatcher(function, fastmath=set(FASTMATH_FLAGS), nogil=True)


def intrinsic(typing_function: Callable[..., Any]) -> Any:
    """Define an operation in LLVM IR, which only kernels can call.

    Args:
        typing_function: Takes Numba's typing context and the operands' types, and returns a
            signature and a code generator. A constant operand has a literal type.
    """
    return numba.extending.intrinsic(prefer_literal=True)(typing_function)


def _create_dispatcher[Function: Callable[..., Any]](
    function: Function, fastmath: set[str], nogil: bool
) -> Function:
    python_function: Any = function
    if python_function.__closure__:
        # Numba compiles the captured values in, but makes a symbol unique only with a per-process
        # counter. Specializations that two processes had cached could then share a symbol.
        captured_values = [cell.cell_contents for cell in python_function.__closure__]
        python_function.__qualname__ += f"_{compute_cache_key(captured_values)}"
    options: dict[str, Any] = {
        "nogil": nogil,
        "fastmath": fastmath,
        "error_model": "numpy",
        "no_cfunc_wrapper": True,  # No kernel is passed as a value, and the wrapper takes time.
    }
    dispatcher: Any = numba.njit(**options)(function)
    dispatcher._cache = KernelCache(python_function)
    return cast(Function, dispatcher)
