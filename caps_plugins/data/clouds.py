"""Converts a point file to a model input: float32, centered, with z up.

The intermediate form is a table with one row per point: position, optional normal, optional part.
"""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from caps_plugins.checks import check_choice, check_positive
from caps_plugins.data.cloud_record import CloudRecord
from caps_plugins.data.fingerprints import compute_cloud_fingerprint
from caps_plugins.data.sampling import sample_surface, select_scattered_rows
from caps_plugins.io import PointCloud, read_points

if TYPE_CHECKING:
    from torch_geometric.data import Data

_DEFAULT_MESH_POINTS = 2048
# For each up axis, the source axes and signs of a rotation that maps it to z.
_ROTATIONS = {
    "x": ([2, 1, 0], [-1, 1, 1]),
    "y": ([0, 2, 1], [1, -1, 1]),
    "z": ([0, 1, 2], [1, 1, 1]),
}


class TracedCloud(NamedTuple):
    """A loaded cloud, with its `[P, 3]` points and all the file's points in file coordinates."""

    cloud: CloudRecord
    selected_pos: np.ndarray
    file_pos: np.ndarray


class ReadOptions(NamedTuple):
    """The keyword arguments of `load_cloud`, which `metainfo["reading"]` stores."""

    points: int = _DEFAULT_MESH_POINTS
    normals: bool = False
    up: str = "z"
    mirror: bool = False
    limit: int | None = None
    columns: str | None = None

    def read_traced_cloud(self, path: str | Path) -> TracedCloud:
        """Load the file at `path`, and also return its points in file coordinates."""
        check_read_options(self.points, self.up, self.limit)
        file = read_points(path, columns=self.columns)
        warn_dropped_points(path, file.dropped)
        arrays = _select_points(path, file, self.points, self.normals, self.limit, self.columns)
        cloud = _convert_table(rotate_to_z_up(build_table(*arrays), self.up, self.mirror))
        return TracedCloud(cloud, arrays[0], file.pos)


def load_cloud(
    path: str | Path,
    *,
    points: int = _DEFAULT_MESH_POINTS,
    normals: bool = False,
    up: str = "z",
    mirror: bool = False,
    limit: int | None = None,
    columns: str | None = None,
) -> Data:
    """Read a point file or a mesh deterministically, as a centered float32 cloud with z up.

    Args:
        path: The file, in any supported format.
        points: The number of points to sample from a mesh's surface, uniformly by area.
        normals: Return unit normals as `x`. For a mesh they are the face normals.
        up: The file's up axis: `"x"`, `"y"` or `"z"`.
        mirror: Swap the up axis with z instead of rotating it. ModelNet's y-up copies were made
            from its meshes in this way.
        limit: The maximum number of points of a file without faces. Their order is preserved.
        columns: The column names of a headerless table, such as `"x y z nx ny nz"`.

    Returns:
        A PyG `Data` with `pos`, `[P, 3]`, and if `normals` is set `x`, `[P, 3]`.
    """
    options = ReadOptions(points, normals, up, mirror, limit, columns)
    return options.read_traced_cloud(path).cloud.to_pyg()


def check_read_options(points: int, up: str | None, limit: int | None) -> None:
    """Raise ValueError unless `points` >= 1, `up` is None or an axis, and `limit` None or >= 1."""
    check_positive("points", points)
    if up is not None:
        check_choice("up axis", up, _ROTATIONS)
    if limit is not None:
        check_positive("limit", limit)


def read_cloud(
    path: str | Path, *, points: int, normals: bool, columns: str | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a file's table of at most `points` rows, fingerprint and dropped point count."""
    cloud = read_points(path, columns=columns)
    table = build_table(*_select_points(path, cloud, points, normals, points, columns))
    return table, compute_cloud_fingerprint(cloud), np.array(cloud.dropped)


def _select_points(
    path: str | Path,
    cloud: PointCloud,
    points: int,
    normals: bool,
    limit: int | None,
    columns: str | None,
) -> tuple[np.ndarray, ...]:
    """Return the sampled positions in file coordinates, followed by the normals if requested."""
    if cloud.faces is not None:
        try:
            pos, directions = sample_surface(cloud.pos, cloud.faces, points)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error
        return (pos, directions) if normals else (pos,)
    if not len(cloud.pos):
        raise ValueError(f"{path} is empty: it has no valid point.")
    rows = select_scattered_rows(len(cloud.pos), limit) if limit else slice(None)
    if not normals:
        return (cloud.pos[rows],)
    if cloud.normals is None:
        raise ValueError(
            f"{path} has neither normals nor faces, but normals=True. In a table, name the normal"
            " columns nx, ny and nz."
        )
    directions = cloud.normals[rows]
    lengths = np.linalg.norm(directions, axis=1, keepdims=True)
    # A checkpoint stores `columns`, and may be applied to a table with colors in those columns.
    if columns and not 0.99 < (length := np.median(lengths)) < 1.01:
        raise ValueError(
            f"{path} must contain unit normals if its columns are {columns!r}, got a median length"
            f" of {length:.3g}. They may be colors."
        )
    return cloud.pos[rows], directions / np.where(lengths, lengths, 1)  # A missing normal is 0.


def warn_dropped_points(path: str | Path, count: int) -> None:
    """Warn that `count` invalid points of the file at `path` were dropped, unless it is 0."""
    if count:
        warnings.warn(
            f"{path}: dropped {count} points that are not finite, withheld or at zero depth.",
            stacklevel=3,
        )


def build_table(pos: np.ndarray, *attributes: np.ndarray) -> np.ndarray:
    """Return a float32 table of centered `pos`, `[P, 3]`, followed by `[P, C]` `attributes`."""
    # Center in float64: float32 resolves map coordinates only to half a meter.
    center = np.array([axis.mean(dtype=np.float64) for axis in pos.T])
    centered = np.subtract(pos, center, out=np.empty(pos.shape, np.float32), casting="same_kind")
    return np.hstack([centered, *attributes], dtype=np.float32) if attributes else centered


def rotate_to_z_up(table: np.ndarray, up: str, mirror: bool) -> np.ndarray:
    """Map the axis `up` of a table's positions and normals to z in place, by a swap if `mirror`."""
    if up != "z":
        axes, signs = _ROTATIONS[up]
        for start in range(0, table.shape[1] - 2, 3):
            vectors = table[:, start : start + 3]
            vectors[:] = vectors[:, axes] * np.array(1 if mirror else signs, np.float32)
    return table


def convert_table_to_data(table: np.ndarray) -> Data:
    """Copy a table into a `Data` with `pos`, and with `x` and `part` if it has those columns."""
    return _convert_table(table).to_pyg()


def _convert_table(table: np.ndarray) -> CloudRecord:
    data = CloudRecord(pos=torch.from_numpy(table[:, :3].copy()))
    if table.shape[1] >= 6:
        data.x = torch.from_numpy(table[:, 3:6].copy())
    if table.shape[1] % 3:
        data["part"] = torch.from_numpy(table[:, -1].astype(np.int64))
    return data
