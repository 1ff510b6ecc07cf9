"""A single-threaded matrix product that kernels call on cache-resident tiles."""

from typing import Any

import numpy as np
from numba.core import cgutils, types

from caps_plugins.ops.cpu.bfloat16 import emit_pair_products
from caps_plugins.ops.cpu.jit import inlined, intrinsic, kernel
from caps_plugins.ops.cpu.memory import borrow
from caps_plugins.ops.cpu.simd import (
    LANES,
    REGISTER_COUNT,
    emit_call,
    emit_load,
    emit_splat,
    emit_store,
    prefetch,
)

TILE_ROWS, _WIDE_VECTORS = 6, REGISTER_COUNT // 8  # Accumulators use 3/4 of the registers.
_NARROW_ROWS = 8  # Enough independent accumulators to hide the latency of an FMA.
_DEPTH_BLOCK_SIZE = 96  # Keeps a panel of `right` in the L1 cache.


def _emit_multiply_add(builder: Any, left: Any, right: Any, accumulator: Any) -> Any:
    if left.type == accumulator.type:
        return emit_call(builder, "fmuladd", left, right, accumulator)
    return emit_pair_products(builder, left, right, accumulator)


def _make_tile_intrinsic(row_count: int, vector_count: int) -> Any:
    """Return an intrinsic that accumulates a `[row_count, vector_count * LANES]` output tile."""

    @intrinsic
    def multiply_tile(
        _: Any, left: Any, right: Any, out: Any, origin: Any, depth_range: Any, accumulate: Any
    ) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            array_types = signature.args[:3]
            arrays = [
                context.make_array(array_type)(context, builder, value)
                for array_type, value in zip(array_types, args, strict=False)
            ]
            element, operand = (context.get_value_type(array.dtype) for array in (out, right))
            row_start, first_column = cgutils.unpack_tuple(builder, args[3])
            start, stop = cgutils.unpack_tuple(builder, args[4])
            index = row_start.type

            def emit_address(array_index: int, row: Any, column: Any) -> Any:
                indices = [row, column]
                return cgutils.get_item_pointer(
                    context, builder, array_types[array_index], arrays[array_index], indices
                )

            # Out-of-range rows are clamped to the last row, which is stored repeatedly.
            last_row = builder.sub(builder.extract_value(arrays[2].shape, 0), index(1))
            tile_rows = [builder.add(row_start, index(row)) for row in range(row_count)]
            tile_rows = [
                builder.select(builder.icmp_signed("<", r, last_row), r, last_row)
                for r in tile_rows
            ]
            columns = [builder.add(first_column, index(v * LANES)) for v in range(vector_count)]
            cells = [(row, column) for row in tile_rows for column in columns]
            zero = emit_splat(builder, element(0))
            sums = [cgutils.alloca_once_value(builder, zero) for _ in cells]

            with cgutils.for_range(builder, stop, start=start) as loop:
                panel = [
                    emit_load(builder, emit_address(1, loop.index, c), operand) for c in columns
                ]
                for row_index, row in enumerate(tile_rows):
                    factor = emit_splat(builder, builder.load(emit_address(0, row, loop.index)))
                    for accumulator, vector in zip(
                        sums[row_index * vector_count :], panel, strict=False
                    ):
                        partial_sum = builder.load(accumulator)
                        builder.store(
                            _emit_multiply_add(builder, factor, vector, partial_sum), accumulator
                        )
            with builder.if_then(args[5]):  # After the loop, which hides these loads' latency.
                for accumulator, cell in zip(sums, cells, strict=True):
                    previous = emit_load(builder, emit_address(2, *cell), element)
                    builder.store(builder.fadd(builder.load(accumulator), previous), accumulator)
            for accumulator, cell in zip(sums, cells, strict=True):
                emit_store(builder, emit_address(2, *cell), builder.load(accumulator))

        return types.void(left, right, out, origin, depth_range, accumulate), emit

    return multiply_tile


_multiply_wide_tile = _make_tile_intrinsic(TILE_ROWS, _WIDE_VECTORS)
_multiply_narrow_tile = _make_tile_intrinsic(_NARROW_ROWS, 1)


@inlined
def _prefetch_rows(matrix: np.ndarray, start: int, stop: int) -> None:
    for row in range(start, min(stop, len(matrix))):
        for column in range(0, matrix.shape[1], 16):
            prefetch(matrix, (row, column))


@kernel
def matmul(
    left: np.ndarray,
    right: np.ndarray,
    out: np.ndarray,
    column_count: int,
    accumulate: bool,
    prefetched: tuple[np.ndarray, np.ndarray],
) -> None:
    """Compute `out[:, :column_count] = left @ right`, or `+=` if `accumulate`.

    `column_count` is a multiple of `LANES`. `left` may have any strides; the rows of `right` and
    `out` are contiguous. int32 operands are bfloat16 pairs along the reduction axis. The two
    `prefetched` matrices are prefetched incrementally, to overlap memory traffic with arithmetic.
    """
    first, second = borrow(prefetched[0]), borrow(prefetched[1])
    row_count, depth = left.shape
    wide_count = column_count // (_WIDE_VECTORS * LANES)
    wide_column_count = wide_count * _WIDE_VECTORS * LANES
    prefetch_row, prefetch_step = 0, 1 + len(first) // (1 + wide_count * row_count // TILE_ROWS)
    for start in range(0, depth, _DEPTH_BLOCK_SIZE):
        depth_range = (start, min(start + _DEPTH_BLOCK_SIZE, depth))
        for column in range(0, wide_column_count, _WIDE_VECTORS * LANES):
            for row in range(0, row_count, TILE_ROWS):
                _prefetch_rows(first, prefetch_row, prefetch_row + prefetch_step)
                _prefetch_rows(second, prefetch_row, prefetch_row + prefetch_step)
                prefetch_row += prefetch_step
                _multiply_wide_tile(
                    left, right, out, (row, column), depth_range, accumulate or start > 0
                )
        for column in range(wide_column_count, column_count, LANES):
            for row in range(0, row_count, _NARROW_ROWS):
                _multiply_narrow_tile(
                    left, right, out, (row, column), depth_range, accumulate or start > 0
                )
