"""A pruning bound for queries deep inside a spherical shell of targets.

All targets are then nearly equidistant from a query, and bounding boxes prune nothing. With the
query `q` and the target `p` relative to the shell's center, and any `0 < w <= 1`:

    |q - p|² = (1 - w) |p|² + w |q / w - p|² - (1 / w - 1) |q|²

A node's minimum of `|p|²` bounds the first term, and its box bounds the second. `w = |q| / radius`
projects the query onto the shell, where the box bound is tight.
"""

from typing import NamedTuple

import numpy as np

from caps_plugins.ops.chamfer.numba_nodes import LEAF_SIZE, MAX_DEPTH, push_node
from caps_plugins.ops.cpu.jit import inlined, kernel
from caps_plugins.ops.cpu.simd import LANES, full, load, maximum

_SAMPLE_COUNT = 32
_MIN_WEIGHT = 1e-7  # Keeps `q / w` finite for a query at the center.
_SQUARED_RADIUS_RANGE = 1e-20, 1e30  # No term of the bound underflows or overflows in float32.


class Shell(NamedTuple):
    """A sphere fitted to the points of a tree."""

    center: np.ndarray  # [D]
    min_squared_radii: np.ndarray  # [nodes], each node's minimum of `|p|²`; node 1 is the root
    margin: float  # The relative rounding error of the bound and of a distance together


def fit_shell(queries: np.ndarray, targets: np.ndarray) -> Shell | None:
    """Return the shell of `targets` if it encloses some `queries` deeply, and otherwise None.

    Both are `[D, padded]`, in tree order. The choice affects only the speed of the search.
    """
    if not _has_equidistant_query(queries, targets):
        return None
    points = targets.T.astype(np.float64)
    sample = points[:: max(1, len(points) // 256)]
    mean = sample.mean(axis=0)
    squared_norms = np.square(sample - mean).sum(axis=1)
    if not squared_norms.max() < _SQUARED_RADIUS_RANGE[1]:
        return None
    # On a sphere with center c, |p|² = 2 c . p + constant.
    offset = np.linalg.lstsq(2 * (sample - mean), squared_norms - squared_norms.mean())[0]
    center = (mean + offset).astype(targets.dtype)
    squared_radii = np.square(points - center).sum(axis=1)
    min_radius, max_radius = squared_radii.min(), squared_radii.max()
    if not _SQUARED_RADIUS_RANGE[0] < min_radius <= max_radius < _SQUARED_RADIUS_RANGE[1]:
        return None
    if 4 * np.square(queries.T - center.astype(np.float64)).sum(axis=1).min() > min_radius:
        return None
    leaf_minima = squared_radii.reshape(-1, LEAF_SIZE).min(axis=1)
    node_minima = np.empty(2 << (len(leaf_minima) - 1).bit_length(), targets.dtype)
    _compute_node_minima(leaf_minima, node_minima)
    return Shell(center, node_minima, (len(center) + 9) * float(np.finfo(targets.dtype).eps))


@kernel
def _has_equidistant_query(queries: np.ndarray, targets: np.ndarray) -> bool:
    """Return whether a sampled query's distances to sampled targets are within a factor of 2."""
    for query in range(0, queries.shape[1], queries.shape[1] // _SAMPLE_COUNT):
        min_distance, max_distance = np.inf, 0.0
        for target in range(0, targets.shape[1], targets.shape[1] // _SAMPLE_COUNT):
            distance = 0.0
            for axis in range(len(queries)):
                distance += (queries[axis, query] - targets[axis, target]) ** 2
            min_distance, max_distance = min(min_distance, distance), max(max_distance, distance)
        if max_distance < 4 * min_distance:
            return True
    return False


@kernel
def _compute_node_minima(leaf_minima: np.ndarray, out: np.ndarray) -> None:
    stack = np.empty((MAX_DEPTH, 3), np.int64)
    depth = push_node(stack, 0, 1, 0, len(leaf_minima))
    while depth:
        depth -= 1
        node, leaf_start, leaf_stop = stack[depth, 0], stack[depth, 1], stack[depth, 2]
        out[node] = leaf_minima[leaf_start:leaf_stop].min()
        if leaf_stop - leaf_start > 1:
            middle = (leaf_start + leaf_stop) // 2
            depth = push_node(stack, depth, 2 * node, leaf_start, middle)
            depth = push_node(stack, depth, 2 * node + 1, middle, leaf_stop)


@inlined
def project_packet(shell: Shell, packet: np.ndarray, out: np.ndarray) -> None:
    """Write `q / w`, `w` and `(1 / w - 1) |q|²` to `out`, `[D + 2, LANES]`, for each query."""
    dim = len(packet)
    for lane in range(LANES):
        squared_norm = 0.0
        for axis in range(dim):
            squared_norm += (np.float64(packet[axis, lane]) - shell.center[axis]) ** 2
        out[dim, lane] = min(
            1, max(_MIN_WEIGHT, np.sqrt(squared_norm / shell.min_squared_radii[1]))
        )
        weight = np.float64(out[dim, lane])
        out[dim + 1, lane] = (1 / weight - 1) * squared_norm
        for axis in range(dim):
            out[axis, lane] = (np.float64(packet[axis, lane]) - shell.center[axis]) / weight


@inlined
def compute_shell_bound(
    shell: Shell, projected: np.ndarray, boxes: np.ndarray, node: int, dims: tuple
) -> np.ndarray:
    """Return a lower bound on the squared distance from each projected query to `node`."""
    zero = box_distance = full(projected, 0)
    for axis in range(len(dims)):
        coordinate = load(projected, (axis, 0))
        low = boxes[node, 0, axis] - shell.center[axis]
        high = boxes[node, 1, axis] - shell.center[axis]
        delta = maximum(zero, maximum(low - coordinate, coordinate - high))
        box_distance += delta * delta
    weight, constant = load(projected, (len(dims), 0)), load(projected, (len(dims) + 1, 0))
    scale = 1 - shell.margin
    return (
        (scale - weight) * shell.min_squared_radii[node] + scale * weight * box_distance - constant
    )
