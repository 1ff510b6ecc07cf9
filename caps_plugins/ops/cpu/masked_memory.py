"""Loads and stores of up to `LANES` elements, with conversion from and to bfloat16."""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils, types
from torch import Tensor

from caps_plugins.ops.cpu.jit import intrinsic
from caps_plugins.ops.cpu.simd import LANES, Vector, emit_load, emit_pointer, emit_splat, emit_store

_INT32 = ir.IntType(32)
_INT32_VECTOR = ir.VectorType(_INT32, LANES)


def as_array(tensor: Tensor) -> np.ndarray:
    """Return a NumPy view of `tensor`. NumPy has no bfloat16, so that is viewed as int16."""
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).detach().numpy()


def emit_partial_loads(builder: Any, pointers: list[Any], element: Any, count: Any) -> list[Any]:
    """Emit a load of up to `count` lanes from each pointer. Other lanes are zero."""
    vector_type = ir.VectorType(element, LANES)
    slots = [cgutils.alloca_once(builder, vector_type) for _ in pointers]
    # Masks are slow without AVX-512, so full vectors use an unmasked load.
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES))) as (unmasked, masked):
        with unmasked:
            for pointer, slot in zip(pointers, slots, strict=True):
                builder.store(emit_load(builder, pointer, element), slot)
        with masked:
            operands = _INT32(1), _emit_lane_mask(builder, count), vector_type(None)
            for pointer, slot in zip(pointers, slots, strict=True):
                vector = _emit_masked(builder, "load", vector_type, vector_type, pointer, *operands)
                builder.store(vector, slot)
    return [builder.load(slot) for slot in slots]


def emit_partial_stores(builder: Any, pointers: list[Any], vectors: list[Any], count: Any) -> None:
    """Emit a store of up to `count` lanes of each vector to its pointer, in order."""
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES))) as (unmasked, masked):
        with unmasked:
            for pointer, vector in zip(pointers, vectors, strict=True):
                emit_store(builder, pointer, vector)
        with masked:
            mask = _emit_lane_mask(builder, count)
            for pointer, vector in zip(pointers, vectors, strict=True):
                operands = vector, pointer, _INT32(1), mask
                _emit_masked(builder, "store", vector.type, ir.VoidType(), *operands)


def _emit_lane_mask(builder: Any, count: Any) -> Any:
    limit = emit_splat(builder, builder.trunc(count, _INT32))
    return builder.icmp_signed("<", ir.Constant(_INT32_VECTOR, list(range(LANES))), limit)


def _emit_masked(
    builder: Any, operation: str, vector_type: Any, return_type: Any, *operands: Any
) -> Any:
    signature = ir.FunctionType(return_type, [operand.type for operand in operands])
    name = f"llvm.masked.{operation}.v{LANES}{vector_type.element.intrinsic_name}.p0"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), operands)


def _make_int32_constant(value: int) -> Any:
    return ir.Constant(_INT32_VECTOR, [value] * LANES)


@intrinsic
def load_masked(_: Any, array: Any, index: Any, count: Any) -> Any:
    """Load up to `count` elements from `array[index]` on. The remaining lanes are zero."""
    is_bfloat16 = array.dtype == types.int16

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = emit_pointer(context, builder, signature.args, args)
        element = context.get_value_type(array.dtype)
        (vector,) = emit_partial_loads(builder, [pointer], element, args[2])
        if not is_bfloat16:
            return vector
        bits = builder.shl(builder.zext(vector, _INT32_VECTOR), _make_int32_constant(16))
        return builder.bitcast(bits, ir.VectorType(ir.FloatType(), LANES))

    return Vector(types.float32 if is_bfloat16 else array.dtype)(array, index, types.intp), emit


@intrinsic
def store_masked(_: Any, array: Any, index: Any, count: Any, vector: Any) -> Any:
    """Store the first `count` lanes of `vector` from `array[index]` on."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer, value = emit_pointer(context, builder, signature.args, args), args[3]
        if array.dtype == types.int16:  # Round to nearest, ties to even.
            bits = builder.bitcast(value, _INT32_VECTOR)
            odd = builder.and_(
                builder.lshr(bits, _make_int32_constant(16)), _make_int32_constant(1)
            )
            rounded = builder.lshr(
                builder.add(bits, builder.add(odd, _make_int32_constant(0x7FFF))),
                _make_int32_constant(16),
            )
            value = builder.trunc(rounded, ir.VectorType(ir.IntType(16), LANES))
        emit_partial_stores(builder, [pointer], [value], args[2])

    return types.void(array, index, types.intp, vector), emit


@intrinsic
def keep_first_lanes(_: Any, vector: Any, count: Any) -> Any:
    """Return `vector` with zeros from lane `count` on."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(_emit_lane_mask(builder, args[1]), args[0], args[0].type(None))

    return vector(vector, types.intp), emit
