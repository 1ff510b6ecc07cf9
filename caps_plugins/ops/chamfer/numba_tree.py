"""Nearest neighbors by k-d trees whose leaves fill SIMD vectors.

Both clouds get a tree, so that a packet of `LANES` nearby queries traverses the other cloud's tree
together. Node `n` has the children `2n` and `2n + 1`, each with half of its leaves.
"""

from typing import Any, NamedTuple

import numpy as np

from caps_plugins.ops.chamfer.numba_nodes import LEAF_SIZE, MAX_DEPTH, add_distance_term, push_node
from caps_plugins.ops.chamfer.numba_shell import Shell, compute_shell_bound, project_packet
from caps_plugins.ops.cpu.jit import inlined, kernel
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

_ROW_MASK = 2**32 - 1


class Tree(NamedTuple):
    """A cloud in tree order, padded to full leaves by repeating its last point."""

    rows: np.ndarray  # [padded], each point's row in the cloud
    by_axis: np.ndarray  # [D, padded]
    boxes: np.ndarray  # [nodes, 2, D], the minimum and maximum coordinates
    axes: np.ndarray  # [nodes], the split axis, or -1 if all points coincide
    min_rows: np.ndarray  # [nodes], the lowest row, which resolves ties as in PyTorch3D


def build_tree(points: np.ndarray) -> Tree:
    """Build the tree of `points`, `[P, D]`, which must be finite."""
    leaf_count, dim = -(-len(points) // LEAF_SIZE), points.shape[1]
    node_count = 2 << (leaf_count - 1).bit_length()
    tree = Tree(
        np.empty(leaf_count * LEAF_SIZE, np.int64),
        np.empty((dim, leaf_count * LEAF_SIZE), points.dtype),
        np.empty((node_count, 2, dim), points.dtype),
        np.empty(node_count, np.int8),
        np.empty(node_count, np.int32),
    )
    _build_nodes(points, *tree)
    return tree


def query_tree(
    queries: Tree,
    targets: Tree,
    shell: Shell | None,
    squared: bool,
    out: np.ndarray,
    leaf_start: int,
    leaf_stop: int,
) -> None:
    """Write the row of the nearest target to `out`, for the queries in a range of leaves.

    `shell` tightens the pruning bound. The distance is squared L2 if `squared`, and otherwise L1.
    """
    _search_leaves(
        queries.rows,
        queries.by_axis,
        *targets,
        shell,
        (0,) * len(queries.by_axis),
        squared,
        out,
        leaf_start,
        leaf_stop,
    )


@inlined
def _partition_keys(keys: np.ndarray, rank: int) -> None:
    """Move the `rank` smallest keys to the front, by quickselect with a branch-free partition."""
    low: Any = 0
    high: Any = len(keys)
    seed = len(keys)
    while low < rank < high:
        seed = (seed * 1103515245 + 12345) & 0x7FFFFFFF
        third = (high - low) // 3
        sample_index = low + seed % (high - low - 2 * third)
        a, b, c = keys[sample_index], keys[sample_index + third], keys[sample_index + 2 * third]
        pivot = max(min(a, b), min(max(a, b), c))
        boundary = np.uint64(low)  # Unsigned indices skip the wraparound check.
        for index in range(np.uint64(low), np.uint64(high)):
            key = keys[index]
            keys[index] = keys[boundary]
            keys[boundary] = key
            boundary += np.uint64(key <= pivot)
        if np.int64(boundary) <= rank:
            low = np.int64(boundary)
        elif np.int64(boundary) < high:
            high = np.int64(boundary)
        else:  # The pivot is the maximum, so move only that key to the end.
            high -= 1
            index = low + np.argmax(keys[low : high + 1])
            keys[index], keys[high] = keys[high], keys[index]


@inlined
def _split_node(points: np.ndarray, keys: np.ndarray, rank: int) -> int:
    """Partition `keys` at `rank` along the axis of largest sampled extent, and return the axis.

    A key has the coordinate in its high 32 bits and the row in its low 32 bits.
    """
    split_axis, max_extent, origin = 0, -1.0, 0.0
    for axis in range(points.shape[1]):
        low, high = np.inf, -np.inf
        for index in range(0, len(keys), len(keys) // 16):
            value = points[keys[index] & _ROW_MASK, axis]
            low, high = min(low, value), max(high, value)
        if high - low > max_extent:
            split_axis, max_extent, origin = axis, high - low, low
    for index in range(len(keys)):
        row = keys[index] & _ROW_MASK
        offset = points[row, split_axis] - origin + 0.0  # Adding 0.0 turns -0.0 into 0.0.
        bits = np.int64(np.float32(offset).view(np.int32))
        # Flip the magnitude of negative floats, so that the integers sort in the same order.
        keys[index] = (bits ^ ((bits >> 31) & 0x7FFFFFFF)) << 32 | row
    _partition_keys(keys, rank)
    return split_axis


@kernel
def _build_nodes(
    points: np.ndarray,
    rows: np.ndarray,
    by_axis: np.ndarray,
    boxes: np.ndarray,
    axes: np.ndarray,
    min_rows: np.ndarray,
) -> None:
    for index in range(len(rows)):
        rows[index] = min(index, len(points) - 1)
    stack, depth = np.empty((MAX_DEPTH, 3), np.int64), 1
    stack[0, 0], stack[0, 1], stack[0, 2] = 1, 0, len(rows) // LEAF_SIZE
    while depth:
        depth -= 1
        node, leaf_start, leaf_stop = stack[depth, 0], stack[depth, 1], stack[depth, 2]
        if leaf_stop - leaf_start > 1:
            middle = (leaf_start + leaf_stop) // 2
            axes[node] = _split_node(
                points,
                rows[leaf_start * LEAF_SIZE : leaf_stop * LEAF_SIZE],
                (middle - leaf_start) * LEAF_SIZE,
            )
            depth = push_node(stack, depth, 2 * node + 1, middle, leaf_stop)
            depth = push_node(stack, depth, 2 * node, leaf_start, middle)
            continue
        min_rows[node] = len(points)
        for index in range(leaf_start * LEAF_SIZE, leaf_stop * LEAF_SIZE):
            rows[index] &= _ROW_MASK
            min_rows[node] = min(min_rows[node], rows[index])
        for axis in range(points.shape[1]):
            low, high = np.inf, -np.inf
            for index in range(leaf_start * LEAF_SIZE, leaf_stop * LEAF_SIZE):
                by_axis[axis, index] = value = points[rows[index], axis]
                low, high = min(low, value), max(high, value)
            boxes[node, 0, axis], boxes[node, 1, axis] = low, high
        while node > 1 and node % 2:  # A second child completes its parent.
            min_rows[node // 2] = min(min_rows[node - 1], min_rows[node])
            is_single_point = True
            for axis in range(points.shape[1]):
                boxes[node // 2, 0, axis] = min(boxes[node - 1, 0, axis], boxes[node, 0, axis])
                boxes[node // 2, 1, axis] = max(boxes[node - 1, 1, axis], boxes[node, 1, axis])
                is_single_point &= boxes[node // 2, 0, axis] == boxes[node // 2, 1, axis]
            node //= 2
            if is_single_point:
                axes[node] = -1


@inlined
def _select_nearest_row(
    distance: np.ndarray, row: np.ndarray, min_distance: np.ndarray, nearest: np.ndarray
) -> np.ndarray:
    row_if_not_nearer = where_less(min_distance, distance, nearest, minimum(nearest, row))
    return where_less(distance, min_distance, row, row_if_not_nearer)


@kernel
def _search_leaves(
    query_rows: np.ndarray,
    queries: np.ndarray,
    rows: np.ndarray,
    by_axis: np.ndarray,
    boxes: np.ndarray,
    axes: np.ndarray,
    min_rows: np.ndarray,
    shell: Shell | None,
    dims: tuple,
    squared: bool,
    out: np.ndarray,
    query_leaf_start: int,
    query_leaf_stop: int,
) -> None:
    stack, lane_rows = np.empty((MAX_DEPTH, 3), np.int64), np.empty(LANES, np.int32)
    packet = allocate_scratch(len(dims) * LANES, queries).reshape(len(dims), LANES)
    projected = allocate_scratch((len(dims) + 2) * LANES, queries).reshape(-1, LANES)
    packet[:] = np.nan
    zero, one = full(queries, 0), full(queries, 1)
    for column in range(query_leaf_start * LEAF_SIZE, query_leaf_stop * LEAF_SIZE, LANES):
        change = zero
        for axis in range(len(dims)):  # A tuple's length is known when compiling, so this unrolls.
            change += absolute(load(queries, (axis, column)) - load(packet, (axis, 0)))
            store(packet, (axis, 0), load(queries, (axis, column)))
        if get_first_lane(lane_max(change)) == 0:  # Duplicates of the previous packet.
            for lane in range(LANES):
                out[query_rows[column + lane]] = lane_rows[lane]
            continue
        if shell is not None:
            project_packet(shell, packet, projected)
        min_distance, nearest = full(queries, np.inf), full(lane_rows, 0)
        depth = push_node(stack, 0, 1, 0, len(rows) // LEAF_SIZE)
        while depth:
            depth -= 1
            node, leaf_start, leaf_stop = stack[depth, 0], stack[depth, 1], stack[depth, 2]
            lower_bound = zero
            for axis in range(len(dims)):
                coordinate = load(packet, (axis, 0))
                outside = maximum(
                    boxes[node, 0, axis] - coordinate, coordinate - boxes[node, 1, axis]
                )
                lower_bound = add_distance_term(lower_bound, maximum(zero, outside), squared)
            if shell is not None:
                lower_bound = maximum(
                    lower_bound, compute_shell_bound(shell, projected, boxes, node, dims)
                )
            has_lower_row = where_less(full(lane_rows, min_rows[node]), nearest, one, zero)
            is_candidate = where_less(
                lower_bound,
                min_distance,
                one,
                where_less(min_distance, lower_bound, zero, has_lower_row),
            )
            if not get_first_lane(lane_max(is_candidate)):
                continue
            # Coincident points are sorted by row, so their first leaf suffices.
            if leaf_stop - leaf_start > 1 and axes[node] >= 0:
                middle, axis = (leaf_start + leaf_stop) // 2, axes[node]
                split_value = (boxes[2 * node, 1, axis] + boxes[2 * node + 1, 0, axis]) / 2
                is_degenerate = boxes[2 * node, 1, axis] == boxes[node, 1, axis]
                position = packet[axis, 0]
                if shell is not None:
                    position = shell.center[axis] + projected[axis, 0]
                # Visit the nearer child first, or the one with lower rows if both are as near.
                if position <= split_value or is_degenerate:
                    depth = push_node(stack, depth, 2 * node + 1, middle, leaf_stop)
                    depth = push_node(stack, depth, 2 * node, leaf_start, middle)
                else:
                    depth = push_node(stack, depth, 2 * node, leaf_start, middle)
                    depth = push_node(stack, depth, 2 * node + 1, middle, leaf_stop)
                continue
            for step in range(LEAF_SIZE):
                index, distance = np.uint64(leaf_start * LEAF_SIZE + step), zero
                for axis in range(len(dims)):
                    delta = load(packet, (axis, 0)) - by_axis[axis, index]
                    distance = add_distance_term(distance, delta, squared)
                nearest = _select_nearest_row(
                    distance, full(lane_rows, rows[index]), min_distance, nearest
                )
                min_distance = minimum(min_distance, distance)
        store(lane_rows, (0,), nearest)
        for lane in range(LANES):
            out[query_rows[column + lane]] = lane_rows[lane]
