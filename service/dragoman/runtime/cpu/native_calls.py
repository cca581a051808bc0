"""Calls kernels by address, so that a sequence of them runs without returning to Python.

A thread that leaves a kernel while another holds the GIL goes to sleep. With about 70 kernels per
decoder step, that would cost each of two workers a tenth of its time.

A call record is an int64 array that holds a C struct: the address of a trampoline, the address of
the kernel, and the operands. The trampoline unpacks the record and calls the kernel with Numba's
calling convention. docs/jit.md lists the private Numba interfaces that this uses.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import typeof, types
from numba.core import cgutils

from dragoman.arrays import Int64Array
from dragoman.jit.decorators import gil_kernel, intrinsic, kernel

WORD_BYTES = 8
WORD_TYPE = ir.IntType(8 * WORD_BYTES)
MAX_RECORD_WORDS = 128
TRAMPOLINE_ADDRESS_INDEX = 0
KERNEL_ADDRESS_INDEX = 1

# By kernel and trampoline address. Each tuple of operand types has its own trampoline, so that
# address identifies the kernel's overload.
_KERNEL_ADDRESSES: dict[tuple[object, int], int] = {}


def build_call_record(compiled_kernel: Any, operands: Sequence[Any]) -> Int64Array:
    """Return the record of `compiled_kernel(*operands)`, and compile that overload if necessary.

    The kernel must return None. The record borrows `operands`, so the caller must keep them alive.
    """
    record = _pack_operands(*operands)
    key = (compiled_kernel, record[TRAMPOLINE_ADDRESS_INDEX])
    if key not in _KERNEL_ADDRESSES:
        operand_types = tuple(map(typeof, operands))
        compiled_kernel.compile(operand_types)
        overload = compiled_kernel.overloads[operand_types]
        symbol_name = overload.fndesc.llvm_func_name
        _KERNEL_ADDRESSES[key] = overload.library.get_pointer_to_function(symbol_name)
    record[KERNEL_ADDRESS_INDEX] = _KERNEL_ADDRESSES[key]
    return record


@kernel
def execute_call_records(record_addresses: Int64Array) -> int:
    """Make the calls in order until one raises an exception, and return how many succeeded."""
    for index, record_address in enumerate(record_addresses):
        trampoline_address = _load_word(record_address)
        has_failed = call_function_pointer(trampoline_address, (record_address,))
        if has_failed:
            return index
    return len(record_addresses)


@intrinsic
def call_function_pointer(_: Any, address: Any, arguments: Any) -> Any:
    """Call the C function at `address` with the tuple `arguments` of integers and pointers.

    The result is an int64, which is undefined if the function returns void.
    """

    def generate_code(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        function_type = ir.FunctionType(WORD_TYPE, [WORD_TYPE] * len(arguments))
        argument_values = cgutils.unpack_tuple(builder, operands[1])
        function = builder.inttoptr(operands[0], function_type.as_pointer())
        return builder.call(function, argument_values)

    return types.int64(types.int64, types.UniTuple(types.int64, len(arguments))), generate_code


@gil_kernel
def _pack_operands(*operands: Any) -> Int64Array:
    """Return a call record whose kernel address is still 0."""
    buffer = np.empty(MAX_RECORD_WORDS, np.int64)
    word_count = _store_record(buffer.ctypes.data, operands)
    return buffer[:word_count].copy()


@intrinsic
def _load_word(_: Any, address: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        return builder.load(builder.inttoptr(operands[0], WORD_TYPE.as_pointer()))

    return types.int64(types.int64), generate_code


@intrinsic
def _store_record(_: Any, address: Any, arguments: Any) -> Any:
    """Write the record of the tuple `arguments` at `address`, and return its size in words."""

    def generate_code(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        argument_types = tuple(arguments)
        argument_values = cgutils.unpack_tuple(builder, operands[1])
        fields = [
            _borrow_value(context, builder, value_type, value)
            for value_type, value in zip(argument_types, argument_values, strict=True)
        ]
        record_type = ir.LiteralStructType([WORD_TYPE, WORD_TYPE, *(item.type for item in fields)])
        word_count = math.ceil(context.get_abi_sizeof(record_type) / WORD_BYTES)
        if word_count > MAX_RECORD_WORDS:
            raise ValueError(
                f"the call record needs {word_count} words, and MAX_RECORD_WORDS is "
                f"{MAX_RECORD_WORDS}"
            )
        trampoline = _define_trampoline(context, builder.module, record_type, argument_types)
        header = [builder.ptrtoint(trampoline, WORD_TYPE), WORD_TYPE(0)]
        record = cgutils.make_anonymous_struct(builder, header + fields)
        builder.store(record, builder.inttoptr(operands[0], record_type.as_pointer()))
        return WORD_TYPE(word_count)

    return types.int64(types.intp, arguments), generate_code


def _define_trampoline(
    context: Any, module: Any, record_type: Any, argument_types: tuple[Any, ...]
) -> Any:
    """Define a C function that takes a record's address, makes its call, and returns 1 on error."""
    trampoline_type = ir.FunctionType(WORD_TYPE, [WORD_TYPE])
    trampoline = ir.Function(module, trampoline_type, module.get_unique_name("trampoline"))
    trampoline.linkage = "internal"
    builder = ir.IRBuilder(trampoline.append_basic_block())
    record = builder.load(builder.inttoptr(trampoline.args[0], record_type.as_pointer()))
    _, kernel_address, *arguments = cgutils.unpack_tuple(builder, record)
    convention = context.call_conv
    kernel_type = convention.get_function_type(types.none, argument_types)
    callee = builder.inttoptr(kernel_address, kernel_type.as_pointer())
    status, _ = convention.call_function(builder, callee, types.none, argument_types, arguments)
    builder.ret(builder.zext(status.is_error, WORD_TYPE))
    return trampoline


def _borrow_value(context: Any, builder: Any, value_type: Any, value: Any) -> Any:
    """Clear an array's reference-counting fields, which are valid only during `_pack_operands`."""
    if not isinstance(value_type, types.Array):
        return value
    array = context.make_array(value_type)(context, builder, value)
    array.meminfo = array.meminfo.type(None)
    array.parent = array.parent.type(None)
    return array._getvalue()
