"""Kernels for voxel grids. A cell's key packs its three signed 21-bit coordinates, z lowest."""

import math

import numpy as np
from numba import int32, int64
from numba.typed import Dict

from caps_plugins.ops.cpu.jit import inlined, kernel

_Y_STRIDE, _X_STRIDE = 1 << 21, 1 << 42
_MAX_COORDINATE = (1 << 20) - 2
_MOMENT_COUNT = 10  # The count, 3 sums and 6 sums of products. Attribute sums follow.


@inlined
def _pack_key(x: float, y: float, z: float) -> int:
    key = 0
    for coordinate in (x, y, z):
        key = key * _Y_STRIDE + math.floor(min(max(coordinate, -_MAX_COORDINATE), _MAX_COORDINATE))
    return key


@kernel
def compute_keys(pos: np.ndarray, cell_size: float) -> np.ndarray:
    """Return the `[P]` keys of the cubic cells that contain `pos`, `[P, 3]`."""
    keys = np.empty(len(pos), np.int64)
    for i in range(len(pos)):
        keys[i] = _pack_key(pos[i, 0] / cell_size, pos[i, 1] / cell_size, pos[i, 2] / cell_size)
    return keys


@kernel
def assign_cells(
    pos: np.ndarray, rows: np.ndarray, origin: np.ndarray, cell_size: np.ndarray
) -> tuple[np.ndarray, int]:
    """Return the cell index of each of `pos[rows]`, in order of first occurrence, and the count.

    `origin` and `cell_size` are `[3]`. An infinite size merges the cells along its axis.
    """
    indices = Dict.empty(int64, int32)
    cells = np.empty(len(rows), np.int32)
    previous_key, index = 0, int32(0)
    for i, row in enumerate(rows):
        key = _pack_key(
            (pos[row, 0] - origin[0]) / cell_size[0],
            (pos[row, 1] - origin[1]) / cell_size[1],
            (pos[row, 2] - origin[2]) / cell_size[2],
        )
        if i == 0 or key != previous_key:
            previous_key, index = key, indices.setdefault(key, int32(len(indices)))
        cells[i] = index
    return cells, len(indices)


@kernel
def group_rows(cells: np.ndarray, cell_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Counting sort: return the int32 rows ordered by `cells`, and each cell's offset in them."""
    offsets = np.zeros(cell_count + 1, np.int64)
    for cell in cells:
        offsets[cell + 1] += 1
    offsets = np.cumsum(offsets)
    cursors, rows = offsets.copy(), np.empty(len(cells), np.int32)
    for row, cell in enumerate(cells):
        rows[cursors[cell]] = row
        cursors[cell] += 1
    return rows, offsets


@kernel
def select_rows_in_square(
    pos: np.ndarray, rows: np.ndarray, center: np.ndarray, half_side: float
) -> np.ndarray:
    """Return those of `rows` whose x and y are within `half_side` of `center`."""
    mask = np.empty(len(rows), np.bool_)
    for i, row in enumerate(rows):
        mask[i] = max(abs(pos[row, 0] - center[0]), abs(pos[row, 1] - center[1])) < half_side
    return rows[mask]


@kernel
def average_cells(
    pos: np.ndarray, attributes: np.ndarray, rows: np.ndarray, cells: np.ndarray, cell_count: int
) -> np.ndarray:
    """Return each cell's mean position and attributes, `[cell_count, 3 + A]` float64."""
    means, counts = np.zeros((cell_count, 3 + attributes.shape[1])), np.zeros((cell_count, 1))
    for i, row in enumerate(rows):
        counts[cells[i], 0] += 1
        for axis in range(3):
            means[cells[i], axis] += pos[row, axis]
        for column in range(attributes.shape[1]):
            means[cells[i], 3 + column] += attributes[row, column]
    means /= counts
    return means


@inlined
def _decompose_covariance(
    xx: float, yy: float, zz: float, xy: float, xz: float, yz: float
) -> tuple[float, float, float, float, float, float]:
    """Return the ascending eigenvalues, and the upward unit eigenvector of the smallest.

    The eigenvalues are the trigonometric roots of the characteristic cubic. The eigenvector is
    the longest cross product of two rows of `covariance - smallest * I`, or 0 if it is ambiguous.
    """
    mean = (xx + yy + zz) / 3
    a, b, c = xx - mean, yy - mean, zz - mean
    spread = math.sqrt((a * a + b * b + c * c + 2 * (xy * xy + xz * xz + yz * yz)) / 6) + 1e-30
    determinant = a * (b * c - yz * yz) - xy * (xy * c - yz * xz) + xz * (xy * yz - b * xz)
    angle = math.acos(min(1.0, max(-1.0, determinant / (2 * spread**3)))) / 3
    largest = mean + 2 * spread * math.cos(angle)
    smallest = mean + 2 * spread * math.cos(angle + 2 * math.pi / 3)
    a, b, c = xx - smallest, yy - smallest, zz - smallest
    nx = ny = nz = 0.0
    max_norm = 1e-12 + 1e-10 * largest**4
    for x, y, z in (
        (xy * yz - xz * b, xz * xy - a * yz, a * b - xy * xy),
        (xy * c - xz * yz, xz * xz - a * c, a * yz - xy * xz),
        (b * c - yz * yz, yz * xz - xy * c, xy * yz - b * xz),
    ):
        if x * x + y * y + z * z > max_norm:
            nx, ny, nz, max_norm = x, y, z, x * x + y * y + z * z
    scale = math.copysign(1 / math.sqrt(max_norm), nz)
    return smallest, 3 * mean - smallest - largest, largest, nx * scale, ny * scale, nz * scale


@kernel
def describe_neighborhoods(
    pos: np.ndarray,
    attributes: np.ndarray,
    keys: np.ndarray,
    order: np.ndarray,
    cell_size: float,
    out: np.ndarray,
) -> None:
    """Describe the points in the 3 x 3 x 3 cells around each point.

    Args:
        pos: `[P, 3]` positions.
        attributes: `[P, A]` values to average.
        keys: `[P]`, the result of `compute_keys`.
        order: `[P]` indices that sort `keys`.
        cell_size: The side of a cell, and the unit of the lengths in `out`.
        out: `[P, 8 + A]`. It receives the standard deviations along the three principal axes
            (the smallest as a logarithm) and along z, the normal's z, the logarithm of the point
            count, the point's offset from the centroid along z and along the normal, and the mean
            attributes.
    """
    starts = np.empty(len(pos) + 1, np.int64)
    cell_count = 0
    for i in range(len(pos)):
        if i == 0 or keys[order[i]] != keys[order[i - 1]]:
            starts[cell_count] = i
            cell_count += 1
    starts[cell_count] = len(pos)
    cell_keys = keys[order[starts[:cell_count]]]

    width = _MOMENT_COUNT + attributes.shape[1]
    moments = np.zeros((cell_count, width))
    for cell in range(cell_count):
        for i in range(starts[cell], starts[cell + 1]):
            row = order[i]
            x, y, z = pos[row, 0] / cell_size, pos[row, 1] / cell_size, pos[row, 2] / cell_size
            terms = (1.0, x, y, z, x * x, y * y, z * z, x * y, x * z, y * z)
            for column in range(_MOMENT_COUNT):
                moments[cell, column] += terms[column]
            for column in range(attributes.shape[1]):
                moments[cell, _MOMENT_COUNT + column] += attributes[row, column]

    cursors, means = np.zeros(9, np.int64), np.empty(width)  # One cursor per vertical column.
    for cell in range(cell_count):
        means[:] = 0
        for index in range(9):
            key = cell_keys[cell] + (index // 3 - 1) * _X_STRIDE + (index % 3 - 1) * _Y_STRIDE
            neighbor = cursors[index]
            while neighbor < cell_count and cell_keys[neighbor] < key - 1:
                neighbor += 1
            cursors[index] = neighbor
            while neighbor < cell_count and cell_keys[neighbor] <= key + 1:
                for column in range(width):
                    means[column] += moments[neighbor, column]
                neighbor += 1
        count = means[0]
        for column in range(width):
            means[column] /= count
        x, y, z = means[1], means[2], means[3]
        z_variance = means[6] - z * z
        smallest, middle, largest, nx, ny, nz = _decompose_covariance(
            means[4] - x * x,
            means[5] - y * y,
            z_variance,
            means[7] - x * y,
            means[8] - x * z,
            means[9] - y * z,
        )
        shape = (
            math.log(math.sqrt(max(smallest, 0.0)) + 0.02),
            math.sqrt(max(middle, 0.0)),
            math.sqrt(max(largest, 0.0)),
            math.sqrt(max(z_variance, 0.0)),
            nz,
            math.log(count),
        )
        for i in range(starts[cell], starts[cell + 1]):
            row = order[i]
            dx, dy = pos[row, 0] / cell_size - x, pos[row, 1] / cell_size - y
            dz = pos[row, 2] / cell_size - z
            for column in range(6):
                out[row, column] = shape[column]
            out[row, 6], out[row, 7] = dz, dx * nx + dy * ny + dz * nz
            for column in range(attributes.shape[1]):
                out[row, 8 + column] = means[_MOMENT_COUNT + column]


@kernel
def rasterize_minima(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Return the grid of the lowest `z` in each unit cell, or infinity. `x` and `y` are >= 0."""
    minima = np.full((int(x.max()) + 1, int(y.max()) + 1), np.inf, np.float32)
    for i in range(len(z)):
        minima[int(x[i]), int(y[i])] = min(minima[int(x[i]), int(y[i])], z[i])
    return minima


@inlined
def _interpolate_bilinearly(grid: np.ndarray, x: float, y: float) -> float:
    """Return the value at `(x, y)` of `grid`, whose values are at the centers of unit cells."""
    x, y = max(x - 0.5, 0.0), max(y - 0.5, 0.0)
    row, column = int(x), int(y)
    next_row, next_column = min(row + 1, grid.shape[0] - 1), min(column + 1, grid.shape[1] - 1)
    lower = grid[row, column] + (y - column) * (grid[row, next_column] - grid[row, column])
    upper = grid[next_row, column]
    upper += (y - column) * (grid[next_row, next_column] - upper)
    return lower + (x - row) * (upper - lower)


@kernel
def sample_grid(grid: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the `[P]` bilinear interpolation of `grid` at `x` and `y`, which are inside it."""
    values = np.empty(len(x), np.float32)
    for i in range(len(x)):
        values[i] = _interpolate_bilinearly(grid, x[i], y[i])
    return values


@kernel
def sum_residuals(
    x: np.ndarray,
    y: np.ndarray,
    z: np.ndarray,
    surface: np.ndarray,
    upper_tolerance: float,
    lower_tolerance: float,
) -> np.ndarray:
    """Return each cell's sums of `w * h` and of `w`, `[2, *surface.shape]`.

    `h` is a point's height above `surface`, and `w = (1 + (h / t) ** 4) ** -2`, where `t` is
    `upper_tolerance` above the surface and `lower_tolerance` below it.
    """
    sums = np.zeros((2, *surface.shape), np.float32)
    for i in range(len(z)):
        height = z[i] - _interpolate_bilinearly(surface, x[i], y[i])
        weight = 1 / (1 + max(height / upper_tolerance, -height / lower_tolerance) ** 4) ** 2
        sums[0, int(x[i]), int(y[i])] += weight * height
        sums[1, int(x[i]), int(y[i])] += weight
    return sums


@kernel
def encode_ramps(values: np.ndarray, out: np.ndarray) -> None:
    """Set `out[i, j]`, `[P, C]`, to `values[i] - j`, clipped to the range from 0 to 1."""
    for i in range(len(values)):
        for column in range(out.shape[1]):
            out[i, column] = min(max(values[i] - column, 0), 1)
