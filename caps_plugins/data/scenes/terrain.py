"""Estimation of the terrain, the lowest continuous surface of a block, without labels.

Morphological openings of growing radius reject the raster cells that are covered by objects. The
other cells are interpolated, and the surface is then fitted to the points near it. All lengths are
in voxels.
"""

import numpy as np

_CELL_SIZE = 2
_OPENING_RADII = (1, 2, 4, 8, 16, 32, 48)  # In cells.
# A cell is terrain if no opening lowers it by more than `tolerance + slope * radius`. The first
# surface passes under low, wide objects. The second follows steps and ridges.
_SLOPES_AND_TOLERANCES = ((0.1, 0.3), (0.5, 0.6))
# Each fitting iteration's factor of the tolerance, and Gaussian standard deviation in cells.
_FITTING_ITERATIONS = ((2.0, 1.0), (1.0, 0.7), (0.6, 0.5))
_OUTLIER_RADIUS, _OUTLIER_DEPTH = 7, 4.0  # In cells, and in voxels.
_PRIOR_WEIGHT = 0.02  # Keeps the surface unchanged where it has no points nearby.


def compute_terrain_heights(pos: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Measure each point against a stiff and a flexible estimate of the terrain.

    Args:
        pos: `[V, 3]` float32 positions of one block, in voxels.

    Returns:
        The `[2, V]` signed heights above the two surfaces, and the `[2, V]` number of points per
        cell that support each surface there.
    """
    from scipy.ndimage import gaussian_filter

    from caps_plugins.data.scenes import numba_kernels as kernels

    x, y, z = np.ascontiguousarray(pos.T)
    x, y = (axis / _CELL_SIZE - np.floor(axis.min() / _CELL_SIZE) for axis in (x, y))
    minima = _remove_low_outliers(kernels.rasterize_minima(x, y, z))
    terrain_masks = np.tile(np.isfinite(minima), (len(_SLOPES_AND_TOLERANCES), 1, 1))
    previous = minima
    for radius in _OPENING_RADII:
        eroded = erode_grid(minima, radius)
        opened = -erode_grid(np.where(np.isfinite(eroded), -eroded, np.inf), radius)
        for mask, (slope, tolerance) in zip(terrain_masks, _SLOPES_AND_TOLERANCES, strict=True):
            mask &= previous <= opened + (tolerance + slope * radius * _CELL_SIZE)
        previous = opened
    heights, supports = [], []
    for mask, (_, tolerance) in zip(terrain_masks, _SLOPES_AND_TOLERANCES, strict=True):
        surface = _fill_gaps(np.where(mask, minima, 0), mask.astype(np.float32))
        for factor, deviation in _FITTING_ITERATIONS:
            sums = kernels.sum_residuals(x, y, z, surface, factor * tolerance, _OUTLIER_DEPTH)
            residuals, weights = gaussian_filter(sums, deviation, axes=(1, 2), truncate=3)
            surface += residuals / (weights + _PRIOR_WEIGHT)
        heights.append(z - kernels.sample_grid(surface, x, y))
        supports.append(kernels.sample_grid(weights, x, y))
    return np.stack(heights), np.stack(supports)


def erode_grid(grid: np.ndarray, radius: int) -> np.ndarray:
    """Return the minimum of each square window of `grid`, whose side is `2 * radius + 1`."""
    grid = np.pad(grid, radius, constant_values=np.inf)
    side = 1
    while step := min(side, 2 * radius + 1 - side):
        grid = np.minimum(grid[:-step], grid[step:])
        grid = np.minimum(grid[:, :-step], grid[:, step:])
        side += step
    return grid


def _remove_low_outliers(minima: np.ndarray) -> np.ndarray:
    """Set to infinity each cell that is `_OUTLIER_DEPTH` below all others in its window."""
    is_lowest = minima == erode_grid(minima, _OUTLIER_RADIUS)
    others = erode_grid(np.where(is_lowest, np.inf, minima), _OUTLIER_RADIUS)
    return np.where(np.isfinite(others) & (minima < others - _OUTLIER_DEPTH), np.inf, minima)


def _fill_gaps(sums: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the grid `sums / weights`, interpolated from coarser grids where `weights` is 0."""
    from scipy.ndimage import uniform_filter

    if weights.all():
        return sums / weights
    row_count, column_count = sums.shape
    grids = np.pad(np.stack([sums, weights]), ((0, 0), (0, row_count % 2), (0, column_count % 2)))
    grids = grids[:, ::2] + grids[:, 1::2]
    coarse = _fill_gaps(*(grids[:, :, ::2] + grids[:, :, 1::2]))
    upsampled = uniform_filter(coarse.repeat(2, axis=0).repeat(2, axis=1), 3, mode="nearest")
    return np.divide(
        sums, weights, out=upsampled[:row_count, :column_count].copy(), where=weights > 0
    )
