"""Triton kernels for farthest point sampling, k nearest neighbors and `edge_max`."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from caps_plugins.ops import triton_launch
from caps_plugins.ops.neighborhood.reference import START_DIRECTION
from caps_plugins.ops.triton_launch import Tile, ceil_div, round_up_to_power_of_2
from caps_plugins.ops.triton_ragged import load_boundary, locate_tile

MAX_SAMPLING_BLOCK = 8192  # Points that one program keeps in registers.
_START_X, _START_Y, _START_Z = map(constexpr, START_DIRECTION)
_INFINITY = constexpr(float("inf"))


def sample_farthest_points(
    pos: Tensor, ptr: Tensor, start_at_farthest: bool, rows: Tensor, distinct_counts: Tensor
) -> None:
    """Fill `rows`, `[B, count]`, and `distinct_counts`, `[B]`. One program samples one cloud."""
    (cloud_count, count), point_count = rows.shape, pos.shape[0]
    mean_size = ceil_div(point_count, max(1, cloud_count))
    block = min(round_up_to_power_of_2(mean_size, 256), MAX_SAMPLING_BLOCK)
    warp_counts = dict.fromkeys(max(1, block // per_warp) for per_warp in (256, 512, 1024))
    triton_launch.launch(
        _sample_farthest_points,
        lambda _: (cloud_count,),
        [{"num_warps": warp_count} for warp_count in warp_counts],
        point_count * count,
        *(pos.contiguous(), ptr.contiguous(), pos.new_empty(point_count), rows, distinct_counts),
        *(point_count, count, int(start_at_farthest)),
        BLOCK=block,
    )


@triton.jit
def _load_point(pos_ptr: tensor, index: tensor, size: tensor) -> tl.tuple:
    """Return the coordinates at `index`, and whether the point exists and is finite."""
    pos_ptr += index.to(tl.int64) * 3
    x = tl.load(pos_ptr, mask=index < size, other=_INFINITY)
    y = tl.load(pos_ptr + 1, mask=index < size, other=0)
    z = tl.load(pos_ptr + 2, mask=index < size, other=0)
    return x, y, z, (tl.abs(x) < _INFINITY) & (tl.abs(y) < _INFINITY) & (tl.abs(z) < _INFINITY)


@triton.jit
def _update_distances(
    nearest: tensor, dx: tensor, dy: tensor, dz: tensor, index: tensor
) -> tl.tuple:
    """Return the lowered distances, the largest one's bits, and the first index that has it."""
    distance = dx * dx + dy * dy + dz * dz
    nearest = tl.where(distance < nearest, distance, nearest)
    bits = nearest.to(tl.int32, bitcast=True)  # They order as the floats do, and reduce faster.
    max_bits = tl.max(bits, axis=0)
    return nearest, max_bits, tl.min(tl.where(bits == max_bits, index, 0x7FFFFFFF), axis=0)


@triton.jit(do_not_specialize=["point_count", "count", "start_at_farthest"])
def _sample_farthest_points(
    pos_ptr: tensor,
    ptr: tensor,
    nearest_ptr: tensor,
    rows_ptr: tensor,
    distinct_counts_ptr: tensor,
    point_count: tensor,
    count: tensor,
    start_at_farthest: tensor,
    BLOCK: constexpr,
) -> None:
    """A cloud's first `BLOCK` points stay in registers. The rest stream through `nearest_ptr`.

    A point's distance to the sample is -1 if it is not finite, so that it is never selected.
    """
    cloud = tl.program_id(0).to(tl.int64)
    first_row = load_boundary(ptr, cloud, 0, point_count)
    size = (load_boundary(ptr, cloud + 1, 0, point_count) - first_row).to(tl.int32)
    pos_ptr += first_row * 3
    nearest_ptr += first_row
    rows_ptr += cloud * count
    first_row = tl.where(size > 0, first_row, 0)
    index = tl.arange(0, BLOCK)

    selected, max_extent = size * 0, tl.full((), -_INFINITY, tl.float32)
    for start in range(0, size, BLOCK):
        u, v, w, is_valid = _load_point(pos_ptr, start + index, size)
        extent = _START_X * u + _START_Y * v + _START_Z * w
        extent = tl.where(start_at_farthest != 0, u * u + v * v + w * w, extent)
        block_max, argmax = tl.max(tl.where(is_valid, extent, -_INFINITY), 0, return_indices=True)
        selected = tl.where(block_max > max_extent, start + argmax, selected)
        max_extent = tl.maximum(block_max, max_extent)
        tl.store(
            nearest_ptr + start + index, tl.where(is_valid, _INFINITY, -1.0), start + index < size
        )
    tl.store(rows_ptr, first_row + selected)

    x, y, z, is_finite = _load_point(pos_ptr, index, size)
    nearest, distinct_count = tl.where(is_finite, _INFINITY, -1.0), size * 0 + 1
    for step in range(1, count):
        if size > BLOCK:
            tl.debug_barrier()  # Another thread may have written what this one loads.
        last_x, last_y, last_z, _ = _load_point(pos_ptr, selected, size)
        nearest, max_bits, selected = _update_distances(
            nearest, x - last_x, y - last_y, z - last_z, index
        )
        for start in range(BLOCK, size, BLOCK):
            u, v, w, _is_valid = _load_point(pos_ptr, start + index, size)
            streamed = tl.load(nearest_ptr + start + index, mask=start + index < size, other=-1.0)
            streamed, block_bits, argmax = _update_distances(
                streamed, u - last_x, v - last_y, w - last_z, start + index
            )
            tl.store(nearest_ptr + start + index, streamed, mask=start + index < size)
            selected = tl.where(block_bits > max_bits, argmax, selected)
            max_bits = tl.maximum(block_bits, max_bits)
        distinct_count += (max_bits > 0).to(tl.int32)
        tl.store(rows_ptr + step, first_row + selected)
    tl.store(distinct_counts_ptr + cloud, distinct_count)


def find_k_nearest(queries: Tensor, ptr: Tensor, points: Tensor, neighbors: Tensor) -> None:
    """Fill `neighbors`, `[T, k]`. One thread searches for one query."""
    (query_count, k), (cloud_count, point_count, _) = neighbors.shape, points.shape
    triton_launch.launch(
        _find_k_nearest,
        lambda tile: (query_count // tile["QUERIES"] + cloud_count,),
        [{"QUERIES": 32 * warp_count, "num_warps": warp_count} for warp_count in (1, 4)],
        query_count * point_count,
        *(queries.contiguous(), ptr.contiguous(), points.contiguous(), neighbors),
        *(cloud_count, query_count, point_count),
        K=k,
    )


@triton.jit(do_not_specialize=["cloud_count", "query_count", "point_count"])
def _find_k_nearest(
    queries_ptr: tensor,
    ptr: tensor,
    points_ptr: tensor,
    neighbors_ptr: tensor,
    cloud_count: tensor,
    query_count: tensor,
    point_count: tensor,
    K: constexpr,
    QUERIES: constexpr,
) -> None:
    """An insertion sort into `K` registers per query. Ties go to the lowest index."""
    cloud, row_start, row_stop = locate_tile(ptr, cloud_count, 0, query_count, QUERIES)
    if row_start < row_stop:
        rows = row_start + tl.arange(0, QUERIES)
        x, y, z, _ = _load_point(queries_ptr, rows, row_stop)
        distances, indices = (), ()  # type: tuple, tuple
        for rank in tl.static_range(K):
            distances += (tl.full((QUERIES,), _INFINITY, tl.float32),)
            indices += (tl.full((QUERIES,), rank, tl.int32),)
        points_ptr += cloud * point_count * 3
        for point in tl.range(point_count, loop_unroll_factor=4):
            dx, dy = x - tl.load(points_ptr + point * 3), y - tl.load(points_ptr + point * 3 + 1)
            dz = z - tl.load(points_ptr + point * 3 + 2)
            distances, indices = _insert(distances, indices, dx * dx + dy * dy + dz * dz, point, K)
        for rank in tl.static_range(K):
            tl.store(neighbors_ptr + rows * K + rank, indices[rank], mask=rows < row_stop)


@triton.jit
def _insert(
    distances: tl.tuple, indices: tl.tuple, distance: tensor, point: tensor, K: constexpr
) -> tl.tuple:
    new_distances = (tl.where(distance < distances[0], distance, distances[0]),)  # type: tuple
    new_indices = (tl.where(distance < distances[0], point, indices[0]),)  # type: tuple
    for rank in tl.static_range(1, K):
        shifts, inserts = distance < distances[rank - 1], distance < distances[rank]
        new_distances += (
            tl.where(shifts, distances[rank - 1], tl.where(inserts, distance, distances[rank])),
        )
        new_indices += (
            tl.where(shifts, indices[rank - 1], tl.where(inserts, point, indices[rank])),
        )
    return new_distances, new_indices


def pool_edges(x: Tensor, neighbors: Tensor, pooled: Tensor, argmax_ranks: Tensor) -> None:
    """Fill `pooled` and `argmax_ranks`, both `[B, Q, C]`."""
    _launch_on_edges(_pool_edges, x, neighbors, argmax_ranks, pooled, x.shape[1])


def unpool_edges(grad: Tensor, neighbors: Tensor, argmax_ranks: Tensor, point_count: int) -> Tensor:
    """Return the gradient of `x`, `[B, S, C]`, given that of `pool_edges`' result."""
    grad_x = grad.new_zeros(grad.shape[0], point_count, grad.shape[2], dtype=torch.float32)
    if torch.are_deterministic_algorithms_enabled():  # Then `scatter_add_` sorts its indices.
        grad_x.scatter_add_(1, neighbors.gather(2, argmax_ranks.long()), grad.float())
        grad_x[:, : grad.shape[1]] -= grad
    else:
        _launch_on_edges(_unpool_edges, grad, neighbors, argmax_ranks, grad_x, point_count)
    return grad_x.to(grad.dtype)


def _launch_on_edges(
    kernel: triton.JITFunction,
    source: Tensor,
    neighbors: Tensor,
    argmax_ranks: Tensor,
    target: Tensor,
    point_count: int,
) -> None:
    (cloud_count, query_count, k), channels = neighbors.shape, source.shape[2]
    block, row_count = min(round_up_to_power_of_2(channels), 64), cloud_count * query_count
    tile: Tile = {"ROWS": 1024 // block, "BLOCK": block}
    triton_launch.launch(
        kernel,
        lambda _: (ceil_div(row_count, tile["ROWS"]), ceil_div(channels, block)),
        [tile],
        0,
        *(source.contiguous(), neighbors.contiguous(), argmax_ranks, target),
        *(row_count, query_count, point_count),
        C=channels,
        K=k,
    )


@triton.jit
def _locate_edges(
    row_count: tensor,
    query_count: tensor,
    point_count: tensor,
    C: constexpr,
    ROWS: constexpr,
    BLOCK: constexpr,
) -> tl.tuple:
    """Return rows of `[B * Q]`, channels, a mask, and each row's cloud start and center in `x`."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    first_row = (rows // query_count).to(tl.int64) * point_count
    mask = (rows < row_count) & (channels < C)
    return rows.to(tl.int64), channels, mask, first_row, first_row + rows % query_count


@triton.jit(do_not_specialize=["row_count", "query_count", "point_count"], debug=True)
def _pool_edges(
    x_ptr: tensor,
    neighbors_ptr: tensor,
    argmax_ranks_ptr: tensor,
    pooled_ptr: tensor,
    row_count: tensor,
    query_count: tensor,
    point_count: tensor,
    C: constexpr,
    K: constexpr,
    ROWS: constexpr,
    BLOCK: constexpr,
) -> None:
    rows, channels, mask, first_row, center = _locate_edges(
        row_count, query_count, point_count, C, ROWS, BLOCK
    )
    maximum, argmax = (
        tl.full((ROWS, BLOCK), -_INFINITY, tl.float32),
        tl.zeros((ROWS, BLOCK), tl.int32),
    )
    all_in_range = tl.full((ROWS, 1), True, tl.int1)
    for rank in tl.range(K, loop_unroll_factor=4):
        neighbor = tl.load(neighbors_ptr + rows * K + rank, mask=rows < row_count, other=0)
        in_range = (neighbor >= 0) & (neighbor < point_count)
        all_in_range &= in_range
        value = tl.load(x_ptr + (first_row + neighbor) * C + channels, mask & in_range, 0).to(
            tl.float32
        )
        is_larger = (value > maximum) | (value != value)  # NaN propagates, as in `torch.max`.
        maximum, argmax = tl.where(is_larger, value, maximum), tl.where(is_larger, rank, argmax)
    tl.device_assert(all_in_range, "neighbours must be from 0 to S - 1")
    center_value = tl.load(x_ptr + center * C + channels, mask=mask, other=0).to(tl.float32)
    tl.store(pooled_ptr + rows * C + channels, maximum - center_value, mask=mask)
    tl.store(argmax_ranks_ptr + rows * C + channels, argmax.to(tl.float32), mask=mask)


@triton.jit(do_not_specialize=["row_count", "query_count", "point_count"])
def _unpool_edges(
    grad_ptr: tensor,
    neighbors_ptr: tensor,
    argmax_ranks_ptr: tensor,
    grad_x_ptr: tensor,
    row_count: tensor,
    query_count: tensor,
    point_count: tensor,
    C: constexpr,
    K: constexpr,
    ROWS: constexpr,
    BLOCK: constexpr,
) -> None:
    rows, channels, mask, first_row, center = _locate_edges(
        row_count, query_count, point_count, C, ROWS, BLOCK
    )
    grad = tl.load(grad_ptr + rows * C + channels, mask=mask, other=0).to(tl.float32)
    rank = tl.load(argmax_ranks_ptr + rows * C + channels, mask=mask, other=0).to(tl.float32)
    source = first_row + tl.load(neighbors_ptr + rows * K + rank.to(tl.int32), mask=mask, other=0)
    tl.atomic_add(grad_x_ptr + source * C + channels, grad, mask=mask, sem="relaxed")
    tl.atomic_add(grad_x_ptr + center * C + channels, -grad, mask=mask, sem="relaxed")
