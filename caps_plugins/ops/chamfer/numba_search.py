"""Nearest neighbors on a CPU, by brute force in both directions at once, or by k-d trees."""

import numpy as np
import torch
from torch import Tensor

from caps_plugins.ops.chamfer import numba_shell, numba_tree
from caps_plugins.ops.chamfer.numba_nodes import LEAF_SIZE, add_distance_term
from caps_plugins.ops.cpu.jit import inlined, kernel
from caps_plugins.ops.cpu.memory import allocate_aligned
from caps_plugins.ops.cpu.simd import (
    LANES,
    full,
    load,
    minimum,
    round_up_to_lanes,
    store,
    where_less,
)
from caps_plugins.ops.cpu.threads import get_thread_count, run_parallel, split_evenly

# Brute force costs P * Q / LANES and trees about P + Q. They break even at this cost ratio.
TREE_RATIO = 60
_TREE_MAX_DIM = 8  # Above this, a tree visits most of its points anyway.


def find_nearest(
    x: Tensor, y: Tensor, x_lengths: Tensor, y_lengths: Tensor, norm: int
) -> tuple[Tensor, Tensor]:
    """Return the index of the nearest point in the other cloud: `[B, P]` and `[B, Q]`.

    `x` is `[B, P, D]`, `y` is `[B, Q, D]`, the lengths are `[B]`, and `norm` is 1 or 2. Ties
    resolve to the lowest index.
    """
    x_nearest, y_nearest = np.zeros(x.shape[:2], np.int64), np.zeros(y.shape[:2], np.int64)
    x_array, y_array = x.contiguous().numpy(), y.contiguous().numpy()
    x_counts, y_counts = x_lengths.contiguous().numpy(), y_lengths.contiguous().numpy()
    ratio = TREE_RATIO * 3 ** max(0, x.shape[2] - 3)  # Each further axis prunes less.
    uses_tree = (x_counts * y_counts > ratio * LANES * (x_counts + y_counts)) & (
        x.shape[2] <= _TREE_MAX_DIM
    )
    if not uses_tree.all():
        _search_exhaustively(
            x_array,
            y_array,
            np.where(uses_tree, 0, x_counts),
            np.where(uses_tree, 0, y_counts),
            norm,
            x_nearest,
            y_nearest,
        )
    pairs = [
        (
            (x_array[cloud, : x_counts[cloud]], x_nearest[cloud]),
            (y_array[cloud, : y_counts[cloud]], y_nearest[cloud]),
        )
        for cloud in np.flatnonzero(uses_tree)
    ]
    # With many pairs each thread processes complete pairs, which stay in its cache.
    if len(pairs) >= 4 * get_thread_count():
        run_parallel(_search_trees, [(*pair, norm) for pair in pairs])
    else:
        for pair in pairs:
            _search_trees(*pair, norm)
    return torch.from_numpy(x_nearest), torch.from_numpy(y_nearest)


def _search_trees(x: tuple, y: tuple, norm: int) -> None:
    """Search in both directions. `x` and `y` are each `(points, output_indices)`."""
    if not (np.isfinite(x[0]).all() and np.isfinite(y[0]).all()):
        return  # The loss is NaN.
    x_tree, y_tree = run_parallel(numba_tree.build_tree, [x[:1], y[:1]])
    jobs = []
    for queries, targets, out in (x_tree, y_tree, x[1]), (y_tree, x_tree, y[1]):
        shell = numba_shell.fit_shell(queries.by_axis, targets.by_axis) if norm == 2 else None
        for _, start, stop in split_evenly(len(queries.rows) // LEAF_SIZE, 5000):
            jobs.append((queries, targets, shell, norm == 2, out, start, stop))
    run_parallel(numba_tree.query_tree, jobs)


def _search_exhaustively(
    x: np.ndarray,
    y: np.ndarray,
    x_counts: np.ndarray,
    y_counts: np.ndarray,
    norm: int,
    x_nearest: np.ndarray,
    y_nearest: np.ndarray,
) -> None:
    cloud_count, dim, width = len(x), x.shape[2], round_up_to_lanes(int(y_counts.max()))
    by_axis = allocate_aligned((cloud_count, dim, width), x.dtype)
    by_axis.fill(np.inf)
    valid_mask = np.arange(y_counts.max()) < y_counts[:, None]
    np.copyto(
        by_axis[..., : y_counts.max()],
        y[:, : y_counts.max()].swapaxes(1, 2),
        where=valid_mask[:, None],
    )

    # With few clouds, the rows of `x` are split among threads, and the results for `y` merged.
    part_count = get_thread_count() if cloud_count < 4 * get_thread_count() else 1
    min_distance = allocate_aligned((cloud_count, part_count, width), x.dtype)
    index = allocate_aligned(min_distance.shape, np.dtype(np.int32))
    operands = x, by_axis, x_counts, y_counts, (0,) * dim, norm == 2, x_nearest, min_distance, index
    parts = split_evenly(
        cloud_count * part_count, int((x_counts * y_counts).mean()) * 4 * dim // part_count
    )
    run_parallel(_search_parts, [(*operands, start, stop) for _, start, stop in parts])
    if part_count > 1:
        index = np.take_along_axis(index, min_distance.argmin(axis=1)[:, None], axis=1)
    y_nearest[:, : y_counts.max()] = index[:, 0, : y_counts.max()]


@inlined
def _compute_distances(
    x: np.ndarray, row: int, by_axis: np.ndarray, column: int, axes: tuple, squared: bool
) -> np.ndarray:
    total = full(x, -0.0)  # Unlike 0, adding it changes nothing, so the compiler drops it.
    for axis in range(len(axes)):  # A tuple's length is known when compiling, so this unrolls.
        total = add_distance_term(total, load(by_axis, (axis, column)) - x[row, axis], squared)
    return total


@inlined
def _update_nearest(
    min_distance: np.ndarray, index: np.ndarray, distance: np.ndarray, candidate: int
) -> tuple[np.ndarray, np.ndarray]:
    return minimum(min_distance, distance), where_less(
        distance, min_distance, full(index, candidate), index
    )


@inlined
def _search_row_block(
    rows: np.ndarray,
    row_start: int,
    by_axis: np.ndarray,
    count: int,
    axes: tuple,
    squared: bool,
    y_min_distance: np.ndarray,
    y_index: np.ndarray,
) -> tuple:
    """Compare 4 `rows` with a cloud. Return each row's lane-wise `(min_distance, index)`."""
    a = b = c = d = full(y_min_distance, np.inf), full(y_index, 0)
    for column in range(0, count, LANES):
        to_a = _compute_distances(rows, 0, by_axis, column, axes, squared)
        to_b = _compute_distances(rows, 1, by_axis, column, axes, squared)
        to_c = _compute_distances(rows, 2, by_axis, column, axes, squared)
        to_d = _compute_distances(rows, 3, by_axis, column, axes, squared)
        a, b = _update_nearest(*a, to_a, column), _update_nearest(*b, to_b, column)
        c, d = _update_nearest(*c, to_c, column), _update_nearest(*d, to_d, column)
        y_state = _update_nearest(
            load(y_min_distance, (column,)), load(y_index, (column,)), to_a, row_start
        )
        y_state = _update_nearest(*y_state, to_b, row_start + 1)
        y_state = _update_nearest(*y_state, to_c, row_start + 2)
        y_state = _update_nearest(*y_state, to_d, row_start + 3)
        store(y_min_distance, (column,), y_state[0])
        store(y_index, (column,), y_state[1])
    return a, b, c, d


@kernel
def _search_parts(
    x: np.ndarray,
    by_axis: np.ndarray,
    x_counts: np.ndarray,
    y_counts: np.ndarray,
    axes: tuple,
    squared: bool,
    x_nearest: np.ndarray,
    min_distance: np.ndarray,
    index: np.ndarray,
    job_start: int,
    job_stop: int,
) -> None:
    """Compute the row-wise and column-wise argmin of `|x[i] - y[j]|` for (cloud, part) jobs."""
    cloud_count, part_count = min_distance.shape[:2]
    rows = np.empty((4, len(axes)), x.dtype)
    lane_distances, lane_column = np.empty(LANES, x.dtype), np.empty(LANES, np.int32)
    for job in range(job_start, job_stop):
        part, cloud = divmod(job, cloud_count)
        y, y_min_distance, y_index = by_axis[cloud], min_distance[cloud, part], index[cloud, part]
        y_min_distance[:], y_index[:] = np.inf, 0
        stop = x_counts[cloud] * (part + 1) // part_count
        for row_start in range(x_counts[cloud] * part // part_count, stop, 4):
            for row in range(4):  # Repeats of the last row tie, so they are never selected.
                for axis in range(len(axes)):
                    rows[row, axis] = x[cloud, min(row_start + row, stop - 1), axis]
            if squared:
                lane_results = _search_row_block(
                    rows, row_start, y, y_counts[cloud], axes, True, y_min_distance, y_index
                )
            else:
                lane_results = _search_row_block(
                    rows, row_start, y, y_counts[cloud], axes, False, y_min_distance, y_index
                )
            for row in range(min(4, stop - row_start)):
                store(lane_distances, (0,), lane_results[row][0])
                store(lane_column, (0,), lane_results[row][1])
                row_distance = lane_distances[0]
                for lane in range(1, LANES):
                    row_distance = min(row_distance, lane_distances[lane])
                argmin = y_counts[cloud] - 1
                for lane in range(LANES):  # Ties go to the lowest index, as in PyTorch3D.
                    candidate = (
                        lane_column[lane] + lane if lane_distances[lane] == row_distance else argmin
                    )
                    argmin = min(argmin, candidate)
                x_nearest[cloud, row_start + row] = argmin
