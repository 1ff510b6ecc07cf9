"""Tiles: the sets of neighboring voxels that the network processes as one cloud."""

from collections.abc import Iterator
from math import ceil

import numpy as np

TILE_UNIT = 32  # The voxels per unit of the network's positions. A tile's radius is about 1.


class TileIndex:
    """Selects tiles among the voxels of one block.

    Args:
        pos: `[V, 3]` voxel positions.
        tile_points: The number of voxels in a tile. A smaller block is one tile.
    """

    def __init__(self, pos: np.ndarray, tile_points: int) -> None:
        from scipy.spatial import KDTree

        self.pos, self.tile_points = pos, min(tile_points, len(pos))
        self.tree = KDTree(pos, leafsize=64, balanced_tree=False, compact_nodes=False)

    def find_nearest(self, center: np.ndarray) -> np.ndarray:
        """Return the indices of the tile around `center`, `[3]`, nearest first."""
        return np.atleast_1d(self.tree.query(center, self.tile_points)[1])

    def cover(self, voxel_count: int, overlap: float) -> Iterator[np.ndarray]:
        """Yield the indices of tiles that together contain the first `voxel_count` voxels.

        The voxels are partitioned into compact cores, and each core is extended to a tile by the
        voxels nearest to its centroid. These are at least the fraction `overlap` of the tile.
        """
        if len(self.pos) == self.tile_points:
            yield np.arange(len(self.pos))
            return
        core_count = ceil(voxel_count / max(1, int(self.tile_points * (1 - overlap))))
        is_in_core = np.zeros(len(self.pos), bool)
        for core in self._partition(np.arange(voxel_count), core_count):
            nearest = self.find_nearest(self.pos[core].mean(axis=0))
            is_in_core[core] = True
            yield np.concatenate([core, nearest[~is_in_core[nearest]]])[: self.tile_points]
            is_in_core[core] = False

    def _partition(self, rows: np.ndarray, part_count: int) -> Iterator[np.ndarray]:
        """Split `rows` into `part_count` parts of equal size, recursively along the widest axis."""
        if part_count == 1:
            yield rows
            return
        axis = self.pos[rows[:: len(rows) // 512 + 1]].var(axis=0).argmax()
        lower_count = part_count // 2
        boundary = len(rows) * lower_count // part_count
        rows = rows[self.pos[rows, axis].argpartition(boundary)]
        yield from self._partition(rows[:boundary], lower_count)
        yield from self._partition(rows[boundary:], part_count - lower_count)


def normalize_tiles(pos: np.ndarray) -> np.ndarray:
    """Convert the voxel positions of tiles, `[..., N, 3]`, to the network's centered positions."""
    return (pos - pos.mean(axis=-2, keepdims=True)) / TILE_UNIT
