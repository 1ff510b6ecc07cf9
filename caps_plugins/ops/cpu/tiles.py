"""Loads, stores and reductions of a `simd.Tile`, a `[LANES, LANES]` matrix in vector registers."""

from collections.abc import Iterable
from functools import reduce
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from caps_plugins.ops.cpu.jit import intrinsic
from caps_plugins.ops.cpu.masked_memory import emit_partial_loads, emit_partial_stores
from caps_plugins.ops.cpu.simd import LANES, Tile, Vector, emit_pointer, emit_splat

_BLOCK_LANES = 4  # x86 shuffles are cheapest within blocks of 128 bits, or of whole blocks.


def _emit_row_pointers(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    """Emit the address of each row, for the arguments `(array, index, shape)`."""
    array = context.make_array(signature.args[0])(context, builder, args[0])
    row_length = cgutils.unpack_tuple(builder, array.shape)[-1]
    first = emit_pointer(context, builder, signature.args, args)
    row_count = builder.extract_value(args[2], 0)
    last_row = builder.sub(row_count, row_count.type(1))
    rows = [
        builder.select(builder.icmp_signed("<", row, row_count), row, last_row)
        for row in map(row_count.type, range(1, LANES))
    ]
    return [first, *(builder.gep(first, [builder.mul(row, row_length)]) for row in rows)]


def _emit_shuffle(builder: Any, first: Any, second: Any, lanes: Iterable[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), LANES)(list(lanes)))


def _emit_deinterleave(builder: Any, first: Any, second: Any, step: int) -> list[Any]:
    """Emit the even and the odd elements of two vectors, as step `step` of a transpose.

    The first two steps take lanes within each block, and later steps take whole blocks.
    """
    if step < 2:
        even = [
            block + source + lane
            for block in range(0, LANES, _BLOCK_LANES)
            for source in (0, LANES)
            for lane in (0, 2)
        ]
        distance = 1
    else:
        even = [lane for lane in range(2 * LANES) if lane // _BLOCK_LANES % 2 == 0]
        distance = _BLOCK_LANES
    odd = [lane + distance for lane in even]
    return [_emit_shuffle(builder, first, second, lanes) for lanes in (even, odd)]


@intrinsic
def load_tile(_: Any, array: Any, index: Any, shape: Any) -> Any:
    """Load at most `shape`, `(rows, columns)`, from `array[index]` on, along the last two axes.

    `array` is contiguous. Missing columns are zero, and missing rows repeat the last row.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointers = _emit_row_pointers(context, builder, signature, args)
        element, count = context.get_value_type(array.dtype), builder.extract_value(args[2], 1)
        return cgutils.pack_array(builder, emit_partial_loads(builder, pointers, element, count))

    return Tile(array.dtype)(array, index, types.UniTuple(types.intp, 2)), emit


@intrinsic
def store_tile(_: Any, array: Any, index: Any, shape: Any, tile: Any) -> Any:
    """Store at most `shape`, `(rows, columns)`, of `tile` from `array[index]` on."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointers = _emit_row_pointers(context, builder, signature, args)
        rows, count = cgutils.unpack_tuple(builder, args[3]), builder.extract_value(args[2], 1)
        # Rows beyond `shape` have the address of the last row, which must be stored after them.
        emit_partial_stores(builder, pointers[::-1], rows[::-1], count)

    return types.void(array, index, types.UniTuple(types.intp, 2), tile), emit


@intrinsic
def load_column(_: Any, array: Any, index: Any) -> Any:
    """Return the tile whose row `r` repeats element `r` of the vector at `array[index]`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = emit_pointer(context, builder, signature.args, args)
        pointers = (cgutils.gep(builder, first, row) for row in range(LANES))
        return cgutils.pack_array(builder, [emit_splat(builder, builder.load(p)) for p in pointers])

    return Tile(array.dtype)(array, index), emit


@intrinsic
def to_column(_: Any, vector: Any) -> Any:
    """Return the tile whose row `r` repeats lane `r` of `vector`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows = [_emit_shuffle(builder, args[0], args[0], [row] * LANES) for row in range(LANES)]
        return cgutils.pack_array(builder, rows)

    return Tile(vector.dtype)(vector), emit


@intrinsic
def repeat_rows(_: Any, vector: Any) -> Any:
    """Return the tile that has `vector` in every row."""
    return Tile(vector.dtype)(vector), lambda _, builder, __, args: cgutils.pack_array(
        builder, [args[0]] * LANES
    )


@intrinsic
def sum_over_rows(_: Any, tile: Any) -> Any:
    """Return the sum of the rows of `tile`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def emit_add(left: Any, right: Any) -> Any:
            return builder.fadd(left, right, flags=["contract"])

        rows = cgutils.unpack_tuple(builder, args[0])
        # Two chains, each of which fuses with the products that computed the rows.
        return emit_add(reduce(emit_add, rows[::2]), reduce(emit_add, rows[1::2]))

    return Vector(tile.dtype)(tile), emit


@intrinsic
def sum_over_columns(_: Any, tile: Any) -> Any:
    """Return the vector whose lane `r` is the sum of row `r` of `tile`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows = cgutils.unpack_tuple(builder, args[0])
        for step in range(LANES.bit_length() - 1):
            pairs = zip(rows[::2], rows[1::2], strict=True)
            rows = [builder.fadd(*_emit_deinterleave(builder, *pair, step)) for pair in pairs]
        return rows[0]

    return Vector(tile.dtype)(tile), emit


@intrinsic
def transpose_tile(_: Any, tile: Any) -> Any:
    """Return the transpose of `tile`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows = cgutils.unpack_tuple(builder, args[0])
        for step in range(LANES.bit_length() - 1):
            pairs = zip(rows[::2], rows[1::2], strict=True)
            even, odd = zip(*(_emit_deinterleave(builder, *p, step) for p in pairs), strict=True)
            rows = [*even, *odd]
        return cgutils.pack_array(builder, rows)

    return tile(tile), emit
