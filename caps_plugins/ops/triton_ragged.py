"""Triton functions that map programs to the rows of packed clouds without a host-side table."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def load_boundary(ptr: tensor, cloud: tensor, row_offset: tensor, row_count: tensor) -> tensor:
    """Return `ptr[cloud] - row_offset`, clamped so that no `ptr` leads out of bounds."""
    return tl.minimum(tl.maximum(tl.load(ptr + cloud) - row_offset, 0), row_count)


@triton.jit
def locate_tile(
    ptr: tensor, cloud_count: tensor, row_offset: tensor, row_count: tensor, BLOCK_ROWS: constexpr
) -> tl.tuple:
    """Return this program's cloud, its first row, and the row at which the cloud ends.

    Cloud `b` owns the programs from `ptr[b] // BLOCK_ROWS + b`, so a grid of
    `row_count // BLOCK_ROWS + cloud_count` covers every row. A spare program gets no rows.
    """
    tile = tl.program_id(0)
    low = tile * 0
    high = low + cloud_count
    while high - low > 1:
        middle = (low + high) // 2
        first_tile = load_boundary(ptr, middle, row_offset, row_count) // BLOCK_ROWS + middle
        low = tl.where(first_tile <= tile, middle, low)
        high = tl.where(first_tile <= tile, high, middle)
    first_row = load_boundary(ptr, low, row_offset, row_count)
    row_start = first_row + tl.maximum(tile - first_row // BLOCK_ROWS - low, 0) * BLOCK_ROWS
    return low.to(tl.int64), row_start, load_boundary(ptr, low + 1, row_offset, row_count)
