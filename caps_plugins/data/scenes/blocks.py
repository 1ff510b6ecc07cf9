"""Division of a scan into square blocks of voxels, so that memory does not grow with its area."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from caps_plugins.data.scenes.features import compute_features
from caps_plugins.data.scenes.reading import ATTRIBUTE_SCALE, Scan

BLOCK_SIDE, BLOCK_MARGIN = 768, 128  # In voxels.
# The sides relative to the voxel size. Labels change faster with height, as at the terrain.
VOXEL_SHAPE = np.array([1, 1, 0.5])
_MAX_EXTENT = 2**29  # In voxels. The keys of more distant blocks would overflow.


class Block(NamedTuple):
    """The `V` voxels of a square and its margin. The square's `interior_count` voxels are first.

    Attributes:
        pos: `[V, 3]` float32 centroids, in voxels, relative to the square's center.
        features: `[V, C]` float32, the result of `compute_features`.
        interior_count: The number of voxels inside the square.
        point_rows: `[R]` indices of the scan's points inside the square.
        point_voxels: `[R]`, the voxel index of each of these points.
    """

    pos: np.ndarray
    features: np.ndarray
    interior_count: int
    point_rows: np.ndarray
    point_voxels: np.ndarray


def iterate_blocks(scan: Scan, voxel_size: float) -> Iterator[Block]:
    """Yield the nonempty blocks of `scan`, with voxels of width `voxel_size` in the scan's unit.

    Every point is in the `point_rows` of exactly one block.
    """
    from caps_plugins.data.scenes import numba_kernels as kernels

    pos, side = scan.pos, BLOCK_SIDE * voxel_size
    if not len(pos):
        return
    if not (extent := max(pos.max(), -pos.min())) < _MAX_EXTENT * voxel_size:
        raise ValueError(
            f"{scan.path}: a point is {extent:.3g} units from the others, and the limit is"
            f" {_MAX_EXTENT * voxel_size:.3g}. Remove the outliers."
        )
    origin = np.array([pos[:, 0].min(), pos[:, 1].min(), 0], float)
    sorted_rows, offsets = kernels.group_rows(
        *kernels.assign_cells(
            pos, np.arange(len(pos), dtype=np.int32), origin, np.array([side, side, np.inf])
        )
    )
    squares = np.floor((pos[sorted_rows[offsets[:-1]]] - origin)[:, :2] / side).astype(int).tolist()
    rows_by_square = dict(
        zip(map(tuple, squares), np.split(sorted_rows, offsets[1:-1]), strict=True)
    )
    half_side = side / 2 + BLOCK_MARGIN * voxel_size
    for (x, y), interior_rows in rows_by_square.items():
        center = origin + side * np.array([x + 0.5, y + 0.5, 0])
        margins = [
            kernels.select_rows_in_square(pos, rows_by_square[square], center, half_side)
            for square in product((x - 1, x, x + 1), (y - 1, y, y + 1))
            if square in rows_by_square and square != (x, y)
        ]
        rows = np.concatenate([interior_rows, *margins])
        voxels, voxel_count = kernels.assign_cells(pos, rows, center, voxel_size * VOXEL_SHAPE)
        means = kernels.average_cells(pos, scan.attributes, rows, voxels, voxel_count)
        centroids = ((means[:, :3] - center) / voxel_size).astype(np.float32)
        attributes = (means[:, 3:] / ATTRIBUTE_SCALE).astype(np.float32)
        del means
        voxels = voxels[: len(interior_rows)]
        yield Block(
            centroids,
            compute_features(centroids, attributes),
            int(voxels.max()) + 1,
            interior_rows,
            voxels,
        )
