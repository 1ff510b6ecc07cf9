"""CPU kernels of the neighborhood ops. Each processes the clouds or queries `start:stop`."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from caps_plugins.ops.cpu.jit import inlined, kernel
from caps_plugins.ops.cpu.masked_memory import as_array, load_masked, store_masked
from caps_plugins.ops.cpu.memory import allocate_scratch
from caps_plugins.ops.cpu.simd import (
    LANES,
    absolute,
    full,
    get_first_lane,
    lane_max,
    load,
    maximum,
    minimum,
    store,
    where_less,
)
from caps_plugins.ops.cpu.threads import run_parallel, split_evenly
from caps_plugins.ops.neighborhood.reference import START_DIRECTION


def run_kernel(function: Callable, item_count: int, operation_count: int, *tensors: Tensor) -> list:
    """Run the kernel `function` on `item_count` items in parallel and return each part's result."""
    arrays = [as_array(tensor.contiguous()) for tensor in tensors]
    parts = split_evenly(item_count, operation_count // max(1, item_count))
    return run_parallel(function, [(start, stop, *arrays) for _, start, stop in parts])


@inlined
def _compute_squared_distances(by_axis: np.ndarray, column: int, point: np.ndarray) -> np.ndarray:
    x = load(by_axis, (0, column)) - point[0]
    y = load(by_axis, (1, column)) - point[1]
    z = load(by_axis, (2, column)) - point[2]
    return x * x + y * y + z * z


@inlined
def _initialize_sampling(points: np.ndarray, from_farthest: bool, by_axis: np.ndarray) -> int:
    """Fill `by_axis` and return the index of the first sample, or 0 if no point is finite.

    `by_axis` is `[4, width]`: x, y, z and the squared distance to the nearest sample. That
    distance stays 0 for padding and non-finite points, so they are never selected.
    """
    by_axis[:] = 0
    start_index, max_score = -1, -np.inf
    for row in range(len(points)):
        x, y, z = points[row, 0], points[row, 1], points[row, 2]
        if not (np.isfinite(x) and np.isfinite(y) and np.isfinite(z)):
            continue
        by_axis[0, row], by_axis[1, row], by_axis[2, row], by_axis[3, row] = x, y, z, np.inf
        if from_farthest:
            score = x * x + y * y + z * z
        else:
            score = x * START_DIRECTION[0] + y * START_DIRECTION[1] + z * START_DIRECTION[2]
        if start_index < 0 or score > max_score:
            start_index, max_score = row, score
    return max(start_index, 0)


@inlined
def _sample_farthest_points(
    start: int,
    stop: int,
    pos: np.ndarray,
    ptr: np.ndarray,
    indices: np.ndarray,
    distinct_counts: np.ndarray,
    from_farthest: bool,
) -> None:
    """`indices[b, s] = argmax_i min_{t < s} |pos[i] - pos[indices[b, t]]|²`, over finite `i`."""
    lane_distances, lane_columns = np.empty(LANES, pos.dtype), np.empty(LANES, np.int32)
    for cloud in range(start, stop):
        points = pos[ptr[cloud] : ptr[cloud + 1]]
        width = -(-len(points) // LANES) * LANES
        by_axis = allocate_scratch(4 * width, pos).reshape(4, width)
        selected = _initialize_sampling(points, from_farthest, by_axis)
        indices[cloud], distinct_counts[cloud] = 0, 1
        for step in range(indices.shape[1] if width else 0):
            indices[cloud, step], distinct_counts[cloud] = ptr[cloud] + selected, step + 1
            point, lane_maxima, argmax = points[selected], full(pos, 0), full(lane_columns, 0)
            for column in range(0, width, LANES):
                distance = minimum(
                    load(by_axis, (3, column)), _compute_squared_distances(by_axis, column, point)
                )
                store(by_axis, (3, column), distance)
                argmax = where_less(lane_maxima, distance, full(argmax, column), argmax)
                lane_maxima = maximum(lane_maxima, distance)
            max_distance = get_first_lane(lane_max(lane_maxima))
            if max_distance == 0:
                break
            store(lane_distances, (0,), lane_maxima)
            store(lane_columns, (0,), argmax)
            selected = len(points) - 1
            for lane in range(LANES):
                is_max = lane_distances[lane] == max_distance
                selected = min(selected, lane_columns[lane] + lane if is_max else width)


@kernel
def sample_from_direction(
    start: int,
    stop: int,
    pos: np.ndarray,
    ptr: np.ndarray,
    indices: np.ndarray,
    distinct_counts: np.ndarray,
) -> None:
    """Run farthest point sampling from the extreme point along `START_DIRECTION`.

    `pos` is `[T, 3]` and `ptr` is `[B + 1]`. Fills `indices`, `[B, count]`, and `distinct_counts`,
    `[B]`. Non-finite points are skipped; a cloud with no finite point yields its first row.
    """
    _sample_farthest_points(start, stop, pos, ptr, indices, distinct_counts, False)


@kernel
def sample_from_farthest(
    start: int,
    stop: int,
    pos: np.ndarray,
    ptr: np.ndarray,
    indices: np.ndarray,
    distinct_counts: np.ndarray,
) -> None:
    """Run farthest point sampling from the finite point with the largest `|pos|²`."""
    _sample_farthest_points(start, stop, pos, ptr, indices, distinct_counts, True)


@inlined
def _compare_and_swap(
    current: np.ndarray, current_index: np.ndarray, new: np.ndarray, new_index: np.ndarray
) -> tuple:
    return (
        minimum(current, new),
        where_less(new, current, new_index, current_index),
        maximum(new, current),
        where_less(new, current, current_index, new_index),
    )


@kernel
def search_k_nearest(
    start: int,
    stop: int,
    queries: np.ndarray,
    ptr: np.ndarray,
    points: np.ndarray,
    neighbors: np.ndarray,
) -> None:
    """Write the indices of the `k` nearest of `points`, `[B, S, 3]`, to `neighbors`, `[T, k]`.

    Each lane is one query, with a sorted list that is updated by branch-free insertion.
    """
    k, point_count = neighbors.shape[1], points.shape[1]
    by_axis = allocate_scratch(3 * LANES, queries).reshape(3, LANES)
    min_distances = allocate_scratch(k * LANES, queries).reshape(k, LANES)
    index = allocate_scratch(k * LANES, np.empty(0, np.int32)).reshape(k, LANES)
    infinite = full(min_distances, np.inf)
    for cloud in range(len(points)):
        row_stop = min(stop, ptr[cloud + 1])
        for row_start in range(max(start, ptr[cloud]), row_stop, LANES):
            for lane in range(LANES):
                for axis in range(3):
                    by_axis[axis, lane] = queries[min(row_start + lane, row_stop - 1), axis]
            min_distances[:], index[:] = np.inf, 0
            for point in range(0, point_count, 2):  # Unrolling by 2 halves the loads and stores.
                a, a_index = (
                    _compute_squared_distances(by_axis, 0, points[cloud, point]),
                    full(index, point),
                )
                b, b_index = infinite, full(index, point + 1)
                if point + 1 < point_count:
                    b = _compute_squared_distances(by_axis, 0, points[cloud, point + 1])
                for slot in range(k):
                    current, current_index = load(min_distances, (slot, 0)), load(index, (slot, 0))
                    current, current_index, a, a_index = _compare_and_swap(
                        current, current_index, a, a_index
                    )
                    current, current_index, b, b_index = _compare_and_swap(
                        current, current_index, b, b_index
                    )
                    store(min_distances, (slot, 0), current)
                    store(index, (slot, 0), current_index)
            for lane in range(min(LANES, row_stop - row_start)):
                for slot in range(k):
                    neighbors[row_start + lane, slot] = index[slot, lane]


@kernel
def pool_edge_max(
    start: int,
    stop: int,
    x: np.ndarray,
    neighbors: np.ndarray,
    out: np.ndarray,
    argmax: np.ndarray,
) -> bool:
    """Write `out[b, q] = max_j x[b, neighbors[b, q, j]] - x[b, q]`, and each `j` to `argmax`.

    Returns False, before reading a cloud, if one of its `neighbors` is out of range.
    """
    (_, point_count, channel_count), k = x.shape, neighbors.shape[2]
    for cloud in range(start, stop):
        is_out_of_range = False
        for row in neighbors[cloud].ravel():
            is_out_of_range |= (row < 0) | (row >= point_count)
        if is_out_of_range:
            return False
        for query in range(neighbors.shape[1]):
            rows = neighbors[cloud, query]
            for channel in range(0, channel_count, LANES):
                remaining, offset = channel_count - channel, (cloud, query, channel)
                max_value = load_masked(x, (cloud, rows[0], channel), remaining)
                max_slot = slot = full(max_value, 0)
                for neighbor in range(1, k):
                    value, slot = (
                        load_masked(x, (cloud, rows[neighbor], channel), remaining),
                        slot + 1,
                    )
                    max_slot = where_less(max_value, value, slot, max_slot)
                    max_value = maximum(max_value, value)
                store_masked(out, offset, remaining, max_value - load_masked(x, offset, remaining))
                store_masked(argmax, offset, remaining, max_slot)
    return True


@kernel
def compute_edge_max_grad(
    start: int,
    stop: int,
    grad: np.ndarray,
    neighbors: np.ndarray,
    argmax: np.ndarray,
    like: np.ndarray,
    grad_x: np.ndarray,
) -> None:
    """Write the gradient of `pool_edge_max` to `grad_x`, accumulating in the dtype of `like`."""
    _, point_count, channel_count = grad_x.shape
    width = -(-channel_count // LANES) * LANES
    sums = allocate_scratch(point_count * width, like).reshape(point_count, width)
    half = full(like, 0.5)
    for cloud in range(start, stop):
        sums[:] = 0
        for query in range(neighbors.shape[1]):
            for channel in range(0, channel_count, LANES):
                remaining, offset = channel_count - channel, (cloud, query, channel)
                grad_output, max_slot = (
                    load_masked(grad, offset, remaining),
                    load_masked(argmax, offset, remaining),
                )
                store(sums, (query, channel), load(sums, (query, channel)) - grad_output)
                for row in neighbors[cloud, query]:
                    total = load(sums, (row, channel))
                    total = where_less(absolute(max_slot), half, total + grad_output, total)
                    store(sums, (row, channel), total)
                    max_slot -= 1
        for row in range(point_count):
            for channel in range(0, channel_count, LANES):
                total = load(sums, (row, channel))
                store_masked(grad_x, (cloud, row, channel), channel_count - channel, total)
