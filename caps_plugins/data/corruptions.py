"""Test corruptions: the defects of real scans, and those of ModelNet-C (Ren, Pan and Liu 2022).

Each function maps a `Data` in the unit sphere with z up to a new one, using torch's global random
number generator. An added point has the features of a random input point, and `IGNORED_PART`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from copy import copy
from typing import TYPE_CHECKING

import torch
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn.functional import normalize

from caps_plugins.data import scan_simulation
from caps_plugins.data.cleaning import select_points
from caps_plugins.data.transforms import AddNoise, NormalizeSphere, get_normals

if TYPE_CHECKING:
    from torch_geometric.data import Data

MODELNET_C_LEVELS = range(1, 6)
_MAX_CLUSTER_COUNT = 7


def apply_matrix(data: Data, matrix: Tensor) -> Data:
    """Multiply the points by `matrix`, `[3, 3]`, and transform any normals in `x` to match."""
    data = copy(data)
    if (normals := get_normals(data, "x")) is not None:
        data.x = normalize(normals @ matrix.inverse(), dim=1)
    data.pos = data.pos @ matrix.T
    return data


def sample_rotation() -> Tensor:
    """Return a uniformly distributed rotation matrix."""
    return torch.from_numpy(Rotation.from_quat(torch.randn(4).numpy()).as_matrix()).float()


def add_stray_point(data: Data) -> Data:
    """Add one point at 3 radii from the center."""
    return _append_points(data, 3 * normalize(torch.randn(1, 3), dim=1))


def add_uniform_outliers(data: Data, fraction: float) -> Data:
    """Replace `fraction` of the points with points that are uniform in `[-1, 1]^3`."""
    return _replace_points(data, 2 * torch.rand_like(data.pos) - 1, fraction)


def add_floor(data: Data, fraction: float) -> Data:
    """Replace `fraction` of the points with a square of side 2 under the object."""
    return _replace_points(data, scan_simulation.sample_floor(data.pos[None])[0], fraction)


def add_adjacent_object(data: Data, other: Data, fraction: float) -> Data:
    """Replace `fraction` of the points with a smaller copy of `other` beside the object."""
    points = scan_simulation.sample_adjacent_object(data.pos[None], other.pos[None])[0]
    return _replace_points(data, points, fraction)


def crop_half(data: Data) -> Data:
    """Keep the half of the points that is on one side of a random plane."""
    return select_points(data, scan_simulation.mask_half_space(data.pos[None], 0.5)[0])


def crop_single_view(data: Data) -> Data:
    """Keep the points that are visible from a random direction."""
    return select_points(data, scan_simulation.mask_single_view(data.pos[None])[0])


def replace_with_noise(data: Data) -> Data:
    """Replace every coordinate with Gaussian noise."""
    data = copy(data)
    data.pos = torch.randn_like(data.pos)
    return data


def _scale_axes(data: Data, level: int) -> Data:
    limit = 1.5 + 0.1 * level
    return NormalizeSphere()(apply_matrix(data, torch.empty(3).uniform_(1 / limit, limit).diag()))


def _jitter_points(data: Data, level: int) -> Data:
    return AddNoise(0.01 * level)(data)


def _rotate_slightly(data: Data, level: int) -> Data:
    angles = math.radians(6 * level) * (2 * torch.rand(3) - 1)
    matrix = Rotation.from_euler("xyz", angles.numpy()).as_matrix()
    return apply_matrix(data, torch.from_numpy(matrix).float())


def _drop_globally(data: Data, level: int) -> Data:
    count = len(data.pos)
    return select_points(data, torch.randperm(count)[count * (level + 1) // 8 :])


def _drop_locally(data: Data, level: int) -> Data:
    rows = torch.arange(len(data.pos))
    for size in _sample_cluster_index(_scale_count(data, 100 * level)).bincount().tolist():
        pos = data.pos[rows]
        distances = (pos - pos[torch.randint(len(pos), ())]).square().sum(dim=1)
        rows = rows[distances.argsort()[size:]]
    return select_points(data, rows.sort().values)


def _add_globally(data: Data, level: int) -> Data:
    count = _scale_count(data, 10 * level)
    radii = torch.rand(count, 1) ** (1 / 3)
    return _append_points(data, radii * normalize(torch.randn(count, 3), dim=1))


def _add_locally(data: Data, level: int) -> Data:
    cluster_index = _sample_cluster_index(_scale_count(data, 100 * level))
    centers = data.pos[torch.randint(len(data.pos), (_MAX_CLUSTER_COUNT,))]
    deviations = torch.empty(_MAX_CLUSTER_COUNT, 1).uniform_(0.075, 0.125)
    offsets = deviations[cluster_index] * torch.randn(len(cluster_index), 3)
    return _append_points(data, centers[cluster_index] + offsets)


# Each corruption of `(data, level)`, and DGCNN's published accuracy on it as a mean over levels.
MODELNET_C: dict[str, tuple[Callable[[Data, int], Data], float]] = {
    "scale": (_scale_axes, 90.6),
    "jitter": (_jitter_points, 68.4),
    "rotate": (_rotate_slightly, 78.5),
    "dropout_global": (_drop_globally, 75.2),
    "dropout_local": (_drop_locally, 79.3),
    "add_global": (_add_globally, 70.5),
    "add_local": (_add_locally, 72.5),
}


def _scale_count(data: Data, count: int) -> int:
    """Convert a `count` that is defined for a cloud of 1024 points to the size of `data`."""
    return count * len(data.pos) // 1024


def _sample_cluster_index(point_count: int) -> Tensor:
    return torch.randint(int(torch.randint(1, _MAX_CLUSTER_COUNT + 1, ())), (point_count,))


def _append_points(data: Data, points: Tensor) -> Data:
    count = len(data.pos)
    rows = torch.cat([torch.arange(count), torch.randint(count, (len(points),))])
    data = select_points(data, rows)
    data.pos[count:] = points
    if "part" in data:
        data.part[count:] = scan_simulation.IGNORED_PART
    return data


def _replace_points(data: Data, points: Tensor, fraction: float) -> Data:
    count = round(fraction * len(data.pos))
    remaining = select_points(data, torch.randperm(len(data.pos))[count:])
    return _append_points(remaining, points[torch.randperm(len(points))[:count]])
