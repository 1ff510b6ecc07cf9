"""The defects of real scans, simulated on batches of clouds.

Every function takes `pos`, `[B, P, 3]`, in the unit sphere with z up. Shapes are fixed and nothing
is read on the host, so a CUDA graph can capture the calls.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from caps_plugins.ops import k_nearest
from caps_plugins.ops.packing import make_uniform_ptr

IGNORED_PART = -100  # The label of an added point: the default `ignore_index` of torch's losses.
_VIEW_NEIGHBOR_COUNT, _VIEW_DEPTH_TOLERANCE = 8, 0.1
_CLUSTER_COUNT, _SCENE_OBJECT_COUNT = 6, 12


def sample_uniform(pos: Tensor, *shape: int, low: float = 0.0, high: float = 1.0) -> Tensor:
    """Return `[B, *shape]` values that are uniform from `low` to `high`, on `pos`'s device."""
    return pos.new_empty(len(pos), *shape).uniform_(low, high)


def gather_points(values: Tensor, indices: Tensor) -> Tensor:
    """Select `indices`, `[B, Q]`, from each cloud's `values`, `[B, P, ...]`."""
    return values[torch.arange(len(values), device=values.device)[:, None], indices]


def find_neighbors(pos: Tensor, count: int) -> Tensor:
    """Return `[B, P, count]`, the indices of each point's nearest points, itself included."""
    neighbors = k_nearest(pos.flatten(0, 1), make_uniform_ptr(pos), pos, count)
    return neighbors.unflatten(0, pos.shape[:2])


def mask_half_space(pos: Tensor, fraction: Tensor | float) -> Tensor:
    """Return a `[B, P]` mask that excludes `fraction` of the points, beyond a random plane."""
    return _mask_lowest((pos * _sample_direction(pos)).sum(dim=2), fraction)


def mask_holes(pos: Tensor, fraction: Tensor | float) -> Tensor:
    """Return a `[B, P]` mask that excludes `fraction` of the points, in balls of random sizes."""
    centers = _sample_points(pos, _CLUSTER_COUNT)
    distances = torch.linalg.vector_norm(pos[:, None] - centers[:, :, None], dim=3)
    radii = sample_uniform(pos, _CLUSTER_COUNT, 1, low=0.01)
    return _mask_lowest((distances / radii).amin(dim=1), fraction)


def mask_single_view(pos: Tensor) -> Tensor:
    """Return a `[B, P]` mask of the points that are visible from a random direction.

    A point is hidden if one of its nearest neighbors in the projection is clearly in front of it.
    """
    direction = _sample_direction(pos)
    depth = (pos * direction).sum(dim=2)
    count = min(_VIEW_NEIGHBOR_COUNT, pos.shape[1])
    neighbors = find_neighbors(pos - depth[..., None] * direction, count)
    neighbor_depths = depth.gather(1, neighbors.flatten(1)).view(neighbors.shape)
    return depth <= neighbor_depths.amin(dim=2) + _VIEW_DEPTH_TOLERANCE


def sample_floor(pos: Tensor, half_width: Tensor | float = 1.0) -> Tensor:
    """Return `[B, P, 3]` points on a horizontal square at the height of each cloud's lowest."""
    horizontal = half_width * sample_uniform(pos, pos.shape[1], 2, low=-1)
    height = pos[..., 2:].amin(dim=1, keepdim=True).expand(-1, pos.shape[1], -1)
    return torch.cat([horizontal, height], dim=2)


def sample_clusters(pos: Tensor) -> Tensor:
    """Return `[B, P, 3]` points in Gaussian clusters of random sizes around points of `pos`."""
    cluster_index = _CLUSTER_COUNT * sample_uniform(pos, 1) * sample_uniform(pos, pos.shape[1])
    centers = gather_points(_sample_points(pos, _CLUSTER_COUNT), cluster_index.long())
    return centers + sample_uniform(pos, 1, 1, low=0.04, high=0.14) * torch.randn_like(pos)


def sample_adjacent_object(pos: Tensor, other: Tensor) -> Tensor:
    """Return the clouds `other`, `[B, Q, 3]`, at 40 to 70% of their size, beside those in `pos`."""
    angle = sample_uniform(pos, 1, high=2 * math.pi)
    x, y, z = (other * sample_uniform(pos, 1, 1, low=0.4, high=0.7)).unbind(dim=2)
    x = x + sample_uniform(pos, 1, low=0.8, high=1.2)
    z = z + pos[..., 2].amin(dim=1, keepdim=True) - z.amin(dim=1, keepdim=True)
    cos, sin = angle.cos(), angle.sin()
    return torch.stack([cos * x - sin * y, sin * x + cos * y, z], dim=2)


def sample_non_objects(pos: Tensor) -> Tensor:
    """Return `[B, P, 3]` clouds of no class: noise, or the batch's objects on one floor."""
    cloud_count, point_count = pos.shape[:2]
    is_gaussian, is_scene, floor_fraction = sample_uniform(pos, 3, 1, 1).unbind(dim=1)
    noise = torch.where(
        is_gaussian < 0.5, 0.5 * torch.randn_like(pos), 2 * torch.rand_like(pos) - 1
    )
    rows = torch.arange(point_count, device=pos.device)
    slots = rows % _SCENE_OBJECT_COUNT
    sources = (torch.arange(cloud_count, device=pos.device)[:, None] + slots) % cloud_count
    floor = sample_floor(pos * 0)
    sizes = sample_uniform(pos, _SCENE_OBJECT_COUNT, 1, low=0.05, high=0.4)[:, slots]
    grounded = pos - torch.nn.functional.pad(pos[..., 2:].amin(dim=1, keepdim=True), (2, 0))
    objects = sizes * grounded[sources, rows] + floor[:, slots]
    scene = floor.where(sample_uniform(pos, point_count, 1) < 0.8 * floor_fraction, objects)
    return scene.where(is_scene < 0.6, noise) * sample_uniform(pos, 1, 3, low=0.4)


def _sample_direction(pos: Tensor) -> Tensor:
    return normalize(torch.randn_like(pos[:, :1]), dim=2)


def _sample_points(pos: Tensor, count: int) -> Tensor:
    return gather_points(pos, torch.randint(pos.shape[1], (len(pos), count), device=pos.device))


def _mask_lowest(keys: Tensor, fraction: Tensor | float) -> Tensor:
    """Return a mask that excludes the lowest `fraction` of each row of `keys`."""
    ranks = torch.arange(keys.shape[1], device=keys.device).expand_as(keys)
    is_kept = ranks >= fraction * keys.shape[1]
    return torch.empty_like(is_kept).scatter_(1, keys.argsort(dim=1), is_kept)
