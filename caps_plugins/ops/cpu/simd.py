"""SIMD vectors as a Numba type.

Numba's auto-vectorizer needs compile-time sizes and has no `exp`. With explicit vectors, one
compiled kernel handles every capsule size. LLVM lowers them to AVX-512, AVX2, SSE2 or NEON.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, config, types
from numba.core.codegen import get_host_cpu_features
from numba.extending import models, overload, register_model

from caps_plugins.ops.cpu.jit import intrinsic

# Must match Numba's code generator: `None` selects the host's features, and `""` selects none.
_CONFIGURED_FEATURES = getattr(config, "CPU_FEATURES")  # noqa: B009 (defined at run time)
_FEATURES = (
    get_host_cpu_features() if _CONFIGURED_FEATURES is None else _CONFIGURED_FEATURES
).split(",")
LANES = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4
REGISTER_COUNT = 32 if "+avx512f" in _FEATURES or "+neon" in _FEATURES else 16
HAS_BFLOAT16_DOT_PRODUCT = "+avx512bf16" in _FEATURES

_INT32 = ir.IntType(32)


class Vector(types.Type):
    """`LANES` elements of one scalar type."""

    def __init__(self, dtype: types.Type) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, LANES))


class Tile(types.Type):
    """`LANES` vectors, the rows of a square matrix. `tiles.py` has its functions."""

    def __init__(self, dtype: types.Type) -> None:
        self.dtype = dtype
        super().__init__(f"Tile({dtype})")


@register_model(Tile)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, tile: Tile) -> None:
        row = manager.lookup(Vector(tile.dtype)).get_value_type()
        super().__init__(manager, tile, ir.ArrayType(row, LANES))


def round_up_to_lanes(count: int) -> int:
    """Round `count` up to a multiple of `LANES`."""
    return -(-count // LANES) * LANES


def emit_splat(builder: Any, scalar: Any) -> Any:
    """Emit a vector with `scalar` in every lane."""
    empty = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    first = builder.insert_element(empty, scalar, _INT32(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(_INT32, LANES), None))


def emit_call(builder: Any, name: str, *vectors: Any) -> Any:
    """Emit a call to the lane-wise LLVM intrinsic `name`."""
    value_type = vectors[0].type
    suffix = f"v{value_type.count}{value_type.element.intrinsic_name}"
    signature = ir.FunctionType(value_type, [value_type] * len(vectors))
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.{suffix}")
    return builder.call(function, vectors)


def emit_load(builder: Any, pointer: Any, element: Any) -> Any:
    """Emit an unaligned load of `LANES` elements."""
    value_type = ir.VectorType(element, LANES)
    return builder.load(builder.bitcast(pointer, value_type.as_pointer()), align=1, typ=value_type)


def emit_store(builder: Any, pointer: Any, vector: Any) -> None:
    """Emit an unaligned store of `vector`."""
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=1)


def emit_pointer(context: Any, builder: Any, arg_types: Any, args: Any) -> Any:
    """Emit the address of `args[0][args[1]]`, whose Numba types are `arg_types[:2]`."""
    array_type, index_type = arg_types[:2]
    array = context.make_array(array_type)(context, builder, args[0])
    indices = cgutils.unpack_tuple(builder, args[1])
    indices = [
        context.cast(builder, value, value_type, types.intp)
        for value, value_type in zip(indices, index_type, strict=True)
    ]
    return cgutils.get_item_pointer(context, builder, array_type, array, indices)


def _emit_as_vector(context: Any, builder: Any, value: Any, value_type: Any, vector: Vector) -> Any:
    if isinstance(value_type, Vector):
        return value
    return emit_splat(builder, context.cast(builder, value, value_type, vector.dtype))


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """Load `LANES` elements from `array[index]` on, along the last axis, with no bounds check."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = emit_pointer(context, builder, signature.args, args)
        return emit_load(builder, pointer, context.get_value_type(array.dtype))

    return Vector(array.dtype)(array, index), emit


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Store `vector` from `array[index]` on, along the last axis, with no bounds check."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_store(builder, emit_pointer(context, builder, signature.args, args), args[2])

    return (types.void(array, index, vector), emit) if vector == Vector(array.dtype) else None


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Prefetch `array[index]` into the L2 cache. `index` may be out of bounds."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = emit_pointer(context, builder, signature.args, args)
        pointer = builder.bitcast(pointer, cgutils.voidptr_t)
        value_type = ir.FunctionType(ir.VoidType(), [pointer.type, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, value_type, "llvm.prefetch.p0")
        builder.call(function, [pointer, _INT32(0), _INT32(2), _INT32(1)])

    return types.void(array, index), emit


@intrinsic
def full(_: Any, like: Any, value: Any) -> Any:
    """Return `value` in every lane, with the dtype of the array or vector `like`."""
    vector = Vector(like.dtype)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_as_vector(context, builder, args[1], value, vector)

    return vector(like, value), emit


def _make_lanewise_intrinsic(emit: Callable[[Any, Any, Any], Any]) -> Any:
    """Return a binary intrinsic. A scalar is broadcast to all lanes, and a vector to all rows."""

    @intrinsic
    def function(_: Any, left: Any, right: Any) -> Any:
        vector = Vector((left if isinstance(left, Vector | Tile) else right).dtype)
        has_tile = isinstance(left, Tile) or isinstance(right, Tile)

        def emit_pair(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            def emit_rows(value: Any, value_type: Any) -> list[Any]:
                if isinstance(value_type, Tile):
                    return cgutils.unpack_tuple(builder, value)
                row = _emit_as_vector(context, builder, value, value_type, vector)
                return [row] * (LANES if has_tile else 1)

            pairs = zip(*map(emit_rows, args, signature.args), strict=True)
            rows = [emit(builder, *pair) for pair in pairs]
            return cgutils.pack_array(builder, rows) if has_tile else rows[0]

        return (Tile(vector.dtype) if has_tile else vector)(left, right), emit_pair

    return function


def _define_operator(instruction: str, *symbols: Any) -> None:
    # "contract" lets a product and a sum become one FMA. NaN and infinity keep their meaning.
    function = _make_lanewise_intrinsic(
        lambda builder, *pair: getattr(builder, instruction)(*pair, flags=["contract"])
    )

    def implement(left: Any, right: Any) -> Any:
        def apply(left: Any, right: Any) -> Any:
            return function(left, right)

        return apply if any(isinstance(side, Vector | Tile) for side in (left, right)) else None

    for symbol in symbols:
        overload(symbol)(implement)


_define_operator("fadd", operator.add, operator.iadd)
_define_operator("fsub", operator.sub, operator.isub)
_define_operator("fmul", operator.mul, operator.imul)
_define_operator("fdiv", operator.truediv)


def _emit_less(builder: Any, left: Any, right: Any) -> Any:
    is_integer = isinstance(left.type.element, ir.IntType)
    return (builder.icmp_signed if is_integer else builder.fcmp_ordered)("<", left, right)


def emit_maximum(builder: Any, left: Any, right: Any) -> Any:
    """Emit the lane-wise maximum, which is `left` if either operand is NaN."""
    return builder.select(_emit_less(builder, left, right), right, left)


def emit_minimum(builder: Any, left: Any, right: Any) -> Any:
    """Emit the lane-wise minimum, which is `left` if either operand is NaN."""
    return builder.select(_emit_less(builder, right, left), right, left)


maximum = _make_lanewise_intrinsic(emit_maximum)
minimum = _make_lanewise_intrinsic(emit_minimum)


def _make_reduction_intrinsic(combine: Callable[[Any, Any, Any], Any]) -> Any:
    """Return an intrinsic that reduces all lanes with `combine` and broadcasts the result."""

    @intrinsic
    def function(_: Any, vector: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            value = args[0]
            for step in range(LANES.bit_length() - 1):
                partners = [lane ^ (1 << step) for lane in range(LANES)]
                order = ir.Constant(ir.VectorType(_INT32, LANES), partners)
                value = combine(builder, value, builder.shuffle_vector(value, value, order))
            return value

        return vector(vector), emit

    return function


lane_sum = _make_reduction_intrinsic(lambda builder, left, right: builder.fadd(left, right))
lane_max = _make_reduction_intrinsic(emit_maximum)


@intrinsic
def get_first_lane(_: Any, vector: Any) -> Any:
    """Return the scalar in lane 0."""
    return vector.dtype(vector), lambda _, builder, __, args: builder.extract_element(
        args[0], _INT32(0)
    )


@intrinsic
def absolute(_: Any, vector: Any) -> Any:
    """Return the lane-wise absolute value."""
    return vector(vector), lambda _, builder, __, args: emit_call(builder, "fabs", args[0])


@intrinsic
def where_less(_: Any, left: Any, right: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true` in the lanes where `left < right`, and `if_false` elsewhere."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(_emit_less(builder, args[0], args[1]), args[2], args[3])

    return if_false(left, right, if_true, if_false), emit
