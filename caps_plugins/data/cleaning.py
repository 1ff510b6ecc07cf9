"""Outlier removal."""

from __future__ import annotations

from copy import copy
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from caps_plugins.checks import check_positive
from caps_plugins.data.scan_simulation import find_neighbors, gather_points
from caps_plugins.data.transforms import CloudTransform

if TYPE_CHECKING:
    from torch_geometric.data import Data

_NEIGHBOR_RANK, _MAX_RATIO, _MAX_LOCAL_RATIO = 6, 3.0, 1.7


class RemoveOutliers(CloudTransform):
    """Remove isolated points. The result does not depend on position, rotation or unit.

    A point is an outlier if the distance to its `rank`-th neighbor is over `ratio` times the
    cloud's median of that distance, or over `local_ratio` times its mean among those neighbors.
    Repeated points count once. Apply it before `NormalizeSphere`, whose radius one stray point
    would otherwise set.

    Args:
        rank: Groups of up to this many stray points are removed too.
        ratio: The largest accepted multiple of the median distance, at least 1.
        local_ratio: The largest accepted multiple of the neighbors' mean distance, at least 1.
            It removes the outliers that are near a surface.
        snap: Move each outlier onto the nearest inlier instead, so that it still gets a label.
    """

    def __init__(
        self,
        rank: int = _NEIGHBOR_RANK,
        ratio: float = _MAX_RATIO,
        *,
        local_ratio: float = _MAX_LOCAL_RATIO,
        snap: bool = False,
    ) -> None:
        for name, value in (("ratio", ratio), ("local_ratio", local_ratio)):
            if not value >= 1:
                raise ValueError(f"{name} must be at least 1, got {value}.")
        self.rank, self.ratio, self.snap = check_positive("rank", rank), ratio, snap
        self.local_ratio = local_ratio

    def forward(self, data: Data) -> Data:
        from scipy.spatial import KDTree

        pos = data.pos.detach().cpu().double().contiguous().numpy() + 0.0  # -0.0 becomes 0.0.
        _, first_rows, inverse = np.unique(pos.view("V24")[:, 0], True, True)
        if len(first_rows) <= self.rank:
            return data
        distinct = pos[first_rows]
        distances, neighbors = KDTree(distinct).query(distinct, k=range(2, self.rank + 2))
        radii = distances[:, -1]
        local_limits = self.local_ratio * radii[neighbors].mean(axis=1)
        inlier_mask = (radii <= np.minimum(self.ratio * np.median(radii), local_limits))[inverse]
        if inlier_mask.all():
            return data
        rows = np.flatnonzero(inlier_mask)
        if self.snap:
            sources = np.arange(len(pos))
            sources[~inlier_mask] = rows[KDTree(pos[rows]).query(pos[~inlier_mask])[1]]
            data.pos = data.pos[sources]
            return data
        return select_points(data, torch.from_numpy(rows))


def select_points(data: Data, rows: Tensor) -> Data:
    """Return a copy of `data` with `rows`, indices or a mask, of each per-point attribute."""
    selected, attributes = copy(data), data.to_dict()
    for key, value in attributes.items():
        if isinstance(value, Tensor) and value.shape[:1] == data.pos.shape[:1]:
            selected[key] = value[rows]
    if "num_nodes" in attributes:
        selected.num_nodes = len(selected.pos)
    return selected


def mask_inliers(pos: Tensor, valid_mask: Tensor) -> Tensor:
    """Apply the default criterion of `RemoveOutliers` to a batch, without reading it on the host.

    Args:
        pos: `[B, P, 3]`, distinct points within 100 units of the origin.
        valid_mask: `[B, P]`, the points that exist.

    Returns:
        `valid_mask` without the outliers.
    """
    far_away = 1e3 + 10 * torch.arange(pos.shape[1], device=pos.device)[:, None]
    pos = pos.where(valid_mask[..., None], far_away)
    neighbors = find_neighbors(pos, _NEIGHBOR_RANK + 1)[..., 1:]
    offsets = gather_points(pos, neighbors[..., -1]) - pos
    radii = torch.linalg.vector_norm(offsets, dim=2).where(valid_mask, torch.inf)
    median = radii.sort(dim=1).values.gather(1, valid_mask.sum(dim=1, keepdim=True) // 2)
    local_mean = radii.gather(1, neighbors.flatten(1)).view(neighbors.shape).mean(dim=2)
    return valid_mask & (radii <= torch.minimum(_MAX_RATIO * median, _MAX_LOCAL_RATIO * local_mean))
