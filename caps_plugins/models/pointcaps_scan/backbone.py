"""The invariant stem: sampling, normalization and local stages."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import max_pool2d

from caps_plugins.layers.norm import RowNorm
from caps_plugins.models.cloud_network import CloudNetwork, check_points
from caps_plugins.models.pointcaps_v2.stem import LocalBlock
from caps_plugins.ops import edge_max, farthest_points, k_nearest
from caps_plugins.ops.invariants.api import compute_invariants
from caps_plugins.ops.invariants.reference import FEATURE_COUNT
from caps_plugins.ops.packing import get_cloud_index, make_uniform_ptr, pack_rows
from caps_plugins.ops.precision import upcast

_EDGE_HIDDEN_WIDTH = 32
_CPU_CHUNK_POINT_COUNT = 512


class ScanLevels(NamedTuple):
    """The output of `PointCapsScanBackbone`.

    Attributes:
        features: Invariant `[B, points, width]` features for each level.
        sample: `[B, S, 3]`, centered and with a mean squared norm of 1. Each level is a prefix.
        covariance: `[B, N, 3, 3]`, the local covariances of the last level's `N` points.
        origin: `[B, 1, 3]`. In the input's coordinates, the sample is `origin + scale * sample`.
        scale: `[B, 1, 1]`.
        rows: `[B, S]`, the sample's row indices in the input.
        pos: `[T, 3]`, all points in the sample's coordinates, cloud after cloud.
        ptr: `[B + 1]`, the clouds' boundaries in `pos`.
        order: `[T]`, the input row of each row of `pos`, or `None` if they are equal.
    """

    features: list[Tensor]
    sample: Tensor
    covariance: Tensor
    origin: Tensor
    scale: Tensor
    rows: Tensor
    pos: Tensor
    ptr: Tensor
    order: Tensor | None


class _EdgeEncoder(nn.Module):
    """Maps edge invariants `[B, Q, k, 16]` to `[B, Q, width]`, by a maximum over the `k` edges.

    There are `k` times more edges than points, so the MLP before the maximum is narrow.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        pooled_width = min(width, 2 * _EDGE_HIDDEN_WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(FEATURE_COUNT, _EDGE_HIDDEN_WIDTH),
            nn.ReLU(inplace=True),
            nn.Linear(_EDGE_HIDDEN_WIDTH, pooled_width, bias=False),
        )
        self.projection: nn.Module = nn.Identity()
        if pooled_width < width:
            self.projection = nn.Linear(pooled_width, width, bias=False)

    def forward(self, edges: Tensor) -> Tensor:
        if not self.training:
            return self.projection(self.mlp(edges).amax(dim=2))
        if not edges.is_cpu:  # `max` has a cheaper backward pass than `amax`.
            return self.projection(self.mlp(edges).max(dim=2).values)
        # On a CPU, pooling is vectorized, unlike `max`, and each chunk stays in the cache.
        chunks = edges.flatten(0, 1).split(_CPU_CHUNK_POINT_COUNT)
        images = (self.mlp(chunk.flatten(0, 1))[None, None].permute(0, 3, 1, 2) for chunk in chunks)
        pooled = [max_pool2d(image, (1, edges.shape[2])).permute(0, 2, 3, 1) for image in images]
        return self.projection(torch.cat(pooled, dim=2).view(*edges.shape[:2], -1))


class _InvariantStage(nn.Module):
    """Embeds one level's invariants, adds the pooled finer level, and applies local blocks."""

    def __init__(
        self, finer_width: int, point_channels: int, width: int, depth: int, drop_path: float
    ) -> None:
        super().__init__()
        self.point_mlp = nn.Sequential(
            RowNorm(point_channels),
            nn.Linear(point_channels, width),
            nn.ReLU(),
            nn.Linear(width, width, bias=False),
            RowNorm(width, gain=0.5),
        )
        self.edge_encoder = _EdgeEncoder(width)
        self.edge_norm = RowNorm(width, gain=0.7)
        if finer_width:
            self.pool, self.skip = (nn.Linear(finer_width, width, bias=False) for _ in range(2))
            self.pool_norm, self.skip_norm = RowNorm(width), RowNorm(width, gain=0.5)
        self.blocks = nn.ModuleList(LocalBlock(width, drop_path) for _ in range(depth))

    def forward(
        self, finer: Tensor | None, points: Tensor, edges: Tensor, support: Tensor, graph: Tensor
    ) -> Tensor:
        x = self.point_mlp(points) + self.edge_norm(self.edge_encoder(edges))
        if finer is not None:
            x = x + self.pool_norm(edge_max(self.pool(finer), support))
            x = x + self.skip_norm(self.skip(finer[:, : graph.shape[1]]))
        for block in self.blocks:
            x = block(x, graph)
        return x


class PointCapsScanBackbone(CloudNetwork):
    """Computes point features that translation, rotation, reflection and scale do not change.

    Sampling is invariant too, apart from exact ties between distances, and repeated points count
    once. It selects isolated points first, so apply `data.RemoveOutliers` beforehand.

    Args:
        in_channels: Features per point in `x`. They must be invariant themselves, as colors and
            intensities are. Normals are not.
        samples: The number of points at each level.
        widths: The number of channels at each level.
        depths: The number of local blocks at each level.
        neighbor_count: The size of a neighborhood.
        drop_path_rate: The stochastic depth rate of the last level. The first has 0.
    """

    def __init__(
        self,
        in_channels: int = 0,
        *,
        samples: Sequence[int] = (512, 128, 48),
        widths: Sequence[int] = (64, 128, 256),
        depths: Sequence[int] = (2, 3, 3),
        neighbor_count: int = 16,
        drop_path_rate: float = 0.0,
    ) -> None:
        super().__init__()
        if not len(samples) == len(widths) == len(depths) > 0:
            raise ValueError(
                "samples, widths and depths must have one entry per level, got"
                f" {len(samples)}, {len(widths)} and {len(depths)} entries."
            )
        if any(later > earlier for earlier, later in pairwise([*samples, neighbor_count])):
            raise ValueError(
                f"samples must be non-increasing and at least neighbor_count={neighbor_count},"
                f" got {samples}."
            )
        self.in_channels, self.neighbor_count = in_channels, neighbor_count
        self.samples, self.widths = tuple(samples), tuple(widths)
        self.stages = nn.ModuleList(
            _InvariantStage(
                widths[level - 1] if level else 0,
                FEATURE_COUNT + (0 if level else in_channels),
                width,
                depth,
                drop_path_rate * level / max(1, len(depths) - 1),
            )
            for level, (width, depth) in enumerate(zip(widths, depths, strict=True))
        )

    def forward(
        self,
        x: Tensor | None,
        pos: Tensor,
        batch: Tensor | None = None,
        dim_size: int | None = None,
    ) -> ScanLevels:
        """Return the features of every level.

        Args:
            x: `[T, in_channels]` point features, or `None`.
            pos: `[T, 3]`, the points of all clouds.
            batch: `[T]`, each point's cloud index, in any order. `None` means one cloud.
            dim_size: The number of clouds. By default it is read from `batch`.
        """
        dtype = next(self.parameters()).dtype
        check_points(x, pos, self.in_channels, dtype)
        order, ptr = pack_rows(pos, batch, dim_size)
        pos = upcast(pos if order is None else pos[order])
        cloud_index = get_cloud_index(ptr, 0, pos.shape[0])
        # Offsets from a cloud's first point keep the sums precise far from the origin.
        anchor = pos[torch.minimum(ptr[:-1], ptr[-1:] - 1)]
        pos = pos - anchor[cloud_index]
        mean = torch.zeros_like(anchor).index_add(0, cloud_index, pos)
        mean = mean / (ptr[1:] - ptr[:-1]).clamp_min(1)[:, None]
        rows = farthest_points(pos - mean[cloud_index], ptr, self.samples[0], start="farthest")

        sample = pos[rows]
        origin = sample.mean(dim=1, keepdim=True)
        variance = 3 * (sample - origin).square().mean(dim=(1, 2), keepdim=True)
        scale = variance.clamp_min(torch.finfo(pos.dtype).tiny).sqrt()
        pos = (pos - origin[cloud_index, 0]) / scale[cloud_index, 0]
        sample, rows = pos[rows], rows if order is None else order[rows]

        graphs = [self._build_graph(sample[:, :count]) for count in self.samples]
        features: list[Tensor] = []
        for stage, finer_graph, graph in zip(
            self.stages, graphs[:1] + graphs, graphs, strict=False
        ):
            support = finer_graph[:, : graph.shape[1]]
            points, edges, covariance = compute_invariants(sample, support, graph)
            if x is not None and not features:
                points = torch.cat([points, x[rows]], dim=2)
            finer = features[-1] if features else None
            features.append(stage(finer, points.to(dtype), edges.to(dtype), support, graph))
        origin = origin + anchor[:, None]
        return ScanLevels(features, sample, covariance, origin, scale, rows, pos, ptr, order)

    def _build_graph(self, points: Tensor) -> Tensor:
        ptr = make_uniform_ptr(points)
        neighbors = k_nearest(points.flatten(0, 1), ptr, points, self.neighbor_count)
        return neighbors.unflatten(0, points.shape[:2])
