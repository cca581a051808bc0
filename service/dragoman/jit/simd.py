"""Operations that Numba lacks: vectorizable scalar math, and explicit SIMD vectors.

An intrinsic's parameters are Numba types. Its docstring describes the call as a kernel makes it,
without the first parameter, which is the typing context. No intrinsic checks bounds.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from dragoman.jit.decorators import FASTMATH_FLAGS, intrinsic, vector_kernel

f32 = np.float32
MASKED_LOGIT = -1e30  # A finite substitute for minus infinity, which arithmetic can turn into NaN.
LOG2_E = f32(np.log2(np.e))
LN_2 = f32(np.log(2))
MIN_EXP_ARGUMENT = f32(-80)  # Keeps the result a normal float32.
FLOAT32_EXPONENT_BIAS = 127
FLOAT32_MANTISSA_BITS = 23
SCHRAUDOLPH_SLOPE = f32(2**FLOAT32_MANTISSA_BITS / np.log(2))
# The exponent bias, less a correction that makes the mean error zero.
SCHRAUDOLPH_INTERCEPT = f32(126.9425 * 2**FLOAT32_MANTISSA_BITS)
LLVM_FLOAT = ir.FloatType()
LLVM_HALF = ir.HalfType()
LLVM_INT32 = ir.IntType(32)
# The operands of llvm.prefetch that follow the address.
PREFETCH_FOR_READ = LLVM_INT32(0)
PREFETCH_L2_LOCALITY = LLVM_INT32(2)
PREFETCH_DATA_CACHE = LLVM_INT32(1)


@vector_kernel
def exp(x: np.float32) -> np.float32:
    """Return e^x for x up to 88, as 2^n e^r with a Taylor series for the small remainder r."""
    x = maximum(x, MIN_EXP_ARGUMENT)
    n = np.floor(x * LOG2_E + f32(0.5))
    r = x - n * LN_2
    series = f32(1 / 24) + r * (f32(1 / 120) + r * f32(1 / 720))
    series = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * series)))
    power_of_two_bits = np.int32((np.int32(n) + FLOAT32_EXPONENT_BIAS) << FLOAT32_MANTISSA_BITS)
    return f32(series * power_of_two_bits.view(f32))


@vector_kernel
def approximate_exp(x: np.float32) -> np.float32:
    """Return e^x within 4%, unbiased, by writing x into a float's exponent (Schraudolph 1999)."""
    bits = np.int32(maximum(x, MIN_EXP_ARGUMENT) * SCHRAUDOLPH_SLOPE + SCHRAUDOLPH_INTERCEPT)
    return bits.view(f32)


@vector_kernel
def sigmoid(x: np.float32) -> np.float32:
    return f32(1) / (f32(1) + exp(-maximum(x, MIN_EXP_ARGUMENT)))


@vector_kernel
def tanh(x: np.float32) -> np.float32:
    return f32(2) * sigmoid(x + x) - f32(1)


class SimdVectorType(types.Type):
    """The Numba type of a float32 vector in registers. LLVM splits it to the CPU's SIMD width."""

    def __init__(self, lane_count: int) -> None:
        self.lane_count = lane_count
        super().__init__(f"SimdVector({lane_count})")


def _create_vector_data_model(manager: Any, vector_type: SimdVectorType) -> Any:
    model_class: Any = models.PrimitiveModel
    return model_class(manager, vector_type, ir.VectorType(LLVM_FLOAT, vector_type.lane_count))


register_model(SimdVectorType)(_create_vector_data_model)


@intrinsic
def widen_to_float32(_: Any, stored_value: Any) -> Any:
    """Convert a state cache element to float32. Numba has no float16, so that comes as uint16."""

    def generate_code(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        if stored_value == types.float32:
            return operands[0]
        return builder.fpext(builder.bitcast(operands[0], LLVM_HALF), LLVM_FLOAT)

    return types.float32(stored_value), generate_code


@intrinsic
def narrow_to_cache_dtype(_: Any, value: Any, cache: Any) -> Any:
    """Convert the float32 `value` to an element of `cache`: float32, or float16 bits in uint16."""

    def generate_code(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        if cache.dtype == types.float32:
            return operands[0]
        return builder.bitcast(builder.fptrunc(operands[0], LLVM_HALF), ir.IntType(16))

    return cache.dtype(types.float32, cache), generate_code


@intrinsic
def maximum(_: Any, first: Any, second: Any) -> Any:
    """Return the larger float32. LLVM vectorizes a reduction over this, but not over `max`."""

    def generate_code(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        return _call_llvm_intrinsic(builder, "llvm.maxnum.f32", *operands)

    return types.float32(types.float32, types.float32), generate_code


@intrinsic
def load_vector(_: Any, array: Any, row: Any, column: Any, lane_count: Any) -> Any:
    """Load `array[row, column : column + lane_count]` as float32. `lane_count` is a constant."""
    literal_lane_count = lane_count.literal_value

    def generate_code(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        is_float32 = array.dtype == types.float32
        stored_type = ir.VectorType(LLVM_FLOAT if is_float32 else LLVM_HALF, literal_lane_count)
        pointer = _get_element_pointer(context, builder, array, operands, stored_type)
        vector = builder.load(pointer, align=1)
        if is_float32:
            return vector
        return builder.fpext(vector, ir.VectorType(LLVM_FLOAT, literal_lane_count))

    return_type = SimdVectorType(literal_lane_count)
    return return_type(array, types.intp, types.intp, lane_count), generate_code


@intrinsic
def make_zero_vector(_: Any, lane_count: Any) -> Any:
    """Return a vector of zeros. `lane_count` is a constant."""

    def generate_code(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        return ir.VectorType(LLVM_FLOAT, lane_count.literal_value)(None)

    return SimdVectorType(lane_count.literal_value)(lane_count), generate_code


@intrinsic
def store_vector(_: Any, array: Any, row: Any, column: Any, vector: Any) -> Any:
    """Store `vector` in the float32 `array`, starting at `array[row, column]`."""

    def generate_code(context: Any, builder: Any, signature: Any, operands: Any) -> None:
        vector_value = operands[3]
        pointer = _get_element_pointer(context, builder, array, operands, vector_value.type)
        builder.store(vector_value, pointer, align=1)

    return types.void(array, types.intp, types.intp, vector), generate_code


@intrinsic
def compute_greater_than_mask(
    _: Any, array: Any, row: Any, column: Any, threshold: Any, lane_count: Any
) -> Any:
    """Return a bit mask whose bit i is set if `array[row, column + i] > threshold`.

    `lane_count` is the number of elements to compare: a constant of at most 64.
    """

    def generate_code(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        vector_type = ir.VectorType(LLVM_FLOAT, lane_count.literal_value)
        pointer = _get_element_pointer(context, builder, array, operands, vector_type)
        values = builder.load(pointer, align=1)
        thresholds = _broadcast_scalar(builder, operands[3], vector_type)
        is_greater = builder.fcmp_ordered(">", values, thresholds)
        mask = builder.bitcast(is_greater, ir.IntType(vector_type.count))
        return builder.zext(mask, ir.IntType(64))

    return types.int64(array, types.intp, types.intp, types.float32, lane_count), generate_code


@intrinsic
def count_trailing_zeros(_: Any, bits: Any) -> Any:
    """Return the index of the lowest set bit of the int64 `bits`."""

    def generate_code(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        is_zero_poison = ir.IntType(1)(0)
        return builder.cttz(operands[0], is_zero_poison)

    return types.int64(types.int64), generate_code


@intrinsic
def prefetch(_: Any, array: Any, row: Any, column: Any) -> Any:
    """Start to load the cache line of `array[row, column]` into the L2 cache."""

    def generate_code(context: Any, builder: Any, signature: Any, operands: Any) -> None:
        pointer = _get_element_pointer(context, builder, array, operands, ir.IntType(8))
        hints = PREFETCH_FOR_READ, PREFETCH_L2_LOCALITY, PREFETCH_DATA_CACHE
        _call_llvm_intrinsic(
            builder, "llvm.prefetch.p0", pointer, *hints, return_type=ir.VoidType()
        )

    return types.void(array, types.intp, types.intp), generate_code


@intrinsic
def dot(_: Any, first: Any, second: Any) -> Any:
    """Return the dot product of two vectors with the same number of lanes."""

    def generate_code(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        products = builder.fmul(*operands, flags=FASTMATH_FLAGS)
        reduction_name = f"llvm.vector.reduce.fadd.v{first.lane_count}f32"
        return _call_llvm_intrinsic(builder, reduction_name, LLVM_FLOAT(0), products)

    return types.float32(first, second), generate_code


@intrinsic
def multiply_add(_: Any, scale: Any, vector: Any, addend: Any) -> Any:
    """Return `scale * vector + addend`, for a scalar `scale` and two vectors."""

    def generate_code(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        scale_value, vector_value, addend_value = operands
        scales = _broadcast_scalar(builder, scale_value, vector_value.type)
        products = builder.fmul(scales, vector_value, flags=FASTMATH_FLAGS)
        return builder.fadd(products, addend_value, flags=FASTMATH_FLAGS)

    return vector(types.float32, vector, addend), generate_code


def _broadcast_scalar(builder: Any, scalar: Any, vector_type: Any) -> Any:
    vector = builder.insert_element(vector_type(None), scalar, LLVM_INT32(0))
    zero_indices = ir.VectorType(LLVM_INT32, vector_type.count)(None)
    return builder.shuffle_vector(vector, vector, zero_indices)


def _get_element_pointer(
    context: Any, builder: Any, array_type: Any, operands: Any, pointee_type: Any
) -> Any:
    """Return a pointer to `array[row, column]`, where those are the first three `operands`."""
    array = context.make_array(array_type)(context, builder, operands[0])
    pointer = cgutils.get_item_pointer(context, builder, array_type, array, operands[1:3])
    return builder.bitcast(pointer, pointee_type.as_pointer())


def _call_llvm_intrinsic(
    builder: Any, name: str, *operands: Any, return_type: Any = LLVM_FLOAT
) -> Any:
    function_type = ir.FunctionType(return_type, [operand.type for operand in operands])
    function = builder.module.declare_intrinsic(name, fnty=function_type)
    fastmath = FASTMATH_FLAGS if return_type is LLVM_FLOAT else ()
    return builder.call(function, operands, fastmath=fastmath)
