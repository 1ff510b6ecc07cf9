"""The PointCapsV2 backbone, which encodes clouds as part capsules."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from caps_plugins.capsules import Capsules
from caps_plugins.layers import PointCapA
from caps_plugins.layers.norm import RowNorm
from caps_plugins.models.cloud_network import CloudNetwork, check_points
from caps_plugins.models.pointcaps_v2.interpolation import interpolate_to_input
from caps_plugins.models.pointcaps_v2.stem import (
    SURFACE_CHANNELS,
    LocalStage,
    compute_surface_features,
)
from caps_plugins.ops import farthest_points, k_nearest
from caps_plugins.ops.packing import has_points, make_uniform_ptr, pack_rows
from caps_plugins.routing import RoutingSpec

_SURFACE_NEIGHBOR_COUNT = 8


class Levels(NamedTuple):
    """The stem's output.

    Attributes:
        sample: `[B, samples[0], 3]` farthest point sample. Each level is a prefix of it.
        features: `[B, samples[level], widths[level]]` features of each level.
        pos: `[T, 3]` positions of all points, with the rows of each cloud contiguous.
        ptr: `[B + 1]` row offsets of the clouds.
        order: `[T]` input index of each packed row, or `None` if the input was already packed.
    """

    sample: Tensor
    features: list[Tensor]
    pos: Tensor
    ptr: Tensor
    order: Tensor | None


class _PooledParts(nn.Module):
    """The control for `PointCapA`: equally many weights, with max pooling instead of routing."""

    def __init__(self, in_dim: int, parts: int, part_dim: int, points: int) -> None:
        super().__init__()
        self.votes, self.parts, self.points = nn.Linear(in_dim, parts * part_dim), parts, points

    def forward(self, x: Tensor, ptr: Tensor) -> Capsules:
        pooled = self.votes(x).unflatten(0, (-1, self.points)).amax(dim=1)
        return Capsules.from_vectors(nn.functional.silu(pooled).unflatten(1, (self.parts, -1)))

    def coupling(self, x: Tensor, ptr: Tensor) -> Tensor:
        raise ValueError("This model has routing=None, so it does not assign points to parts.")


class PointCapsV2Backbone(CloudNetwork):
    """Encodes clouds of any sizes as part capsules.

    Each cloud is first subsampled to `samples[0]` evenly spaced points, so the extent of a
    neighborhood does not depend on the input's density above that count.

    Args:
        in_channels: Number of point features besides the position, such as 3 for normals.
        samples: Number of points at each level.
        widths: Channels of each level.
        depths: Number of blocks at each level.
        neighbours: Number of points in a neighborhood.
        parts: Number of part capsules.
        part_dim: Pose size of a part capsule.
        routing: Name or config of the routing from the last level to the parts. `None` is the
            control, which takes the maximum of each vote over the points.
        drop_path_rate: Stochastic depth of the last level. It rises linearly from 0 at the first.
    """

    def __init__(
        self,
        in_channels: int = 0,
        *,
        samples: Sequence[int] = (512, 128, 32),
        widths: Sequence[int] = (48, 96, 192),
        depths: Sequence[int] = (1, 2, 2),
        neighbours: int = 16,
        parts: int = 32,
        part_dim: int = 16,
        routing: RoutingSpec | None = "euclidean",
        drop_path_rate: float = 0.0,
    ) -> None:
        super().__init__()
        if not len(samples) == len(widths) == len(depths) > 0:
            raise ValueError(
                "samples, widths and depths must have one entry for each level, got"
                f" {len(samples)}, {len(widths)} and {len(depths)}."
            )
        if any(later > earlier for earlier, later in pairwise([*samples, neighbours])):
            raise ValueError(
                f"samples must be non-increasing and >= neighbours={neighbours}, got {samples}."
            )
        self.in_channels, self.neighbor_count = in_channels, neighbours
        self.samples, self.widths = tuple(samples), tuple(widths)
        self.out_caps, self.out_dim = parts, part_dim
        self.point_dim = sum(widths) + part_dim
        self.input_norm = RowNorm(SURFACE_CHANNELS + in_channels)
        channels = pairwise([SURFACE_CHANNELS + in_channels, *widths])
        self.stages = nn.ModuleList(
            LocalStage(*pair, depth, drop_path_rate * level / max(1, len(depths) - 1))
            for level, (pair, depth) in enumerate(zip(channels, depths, strict=True))
        )
        self.child_norm = RowNorm(widths[-1], gain=widths[-1] ** -0.5)  # Children of length 1.
        sizes = widths[-1], parts, part_dim
        self.parts = (
            _PooledParts(*sizes, samples[-1]) if routing is None else PointCapA(*sizes, routing)
        )

    def forward(
        self,
        x: Tensor | None,
        pos: Tensor,
        batch: Tensor | None = None,
        dim_size: int | None = None,
    ) -> Capsules:
        """Compute the part capsules of a PyG batch.

        Args:
            x: `[T, in_channels]` point features, or `None` if `in_channels` is 0.
            pos: `[T, 3]` point positions.
            batch: `[T]` cloud index of each point, in any order. `None` means one cloud.
            dim_size: Number of clouds `B`. `None` reads it from `batch`, which synchronizes a GPU.

        Returns:
            `[B, parts, part_dim]` capsules.
        """
        return self.route(self.embed(x, pos, batch, dim_size))

    def coupling(
        self,
        x: Tensor | None,
        pos: Tensor,
        batch: Tensor | None = None,
        dim_size: int | None = None,
    ) -> Tensor:
        """Interpolate the last level's part assignments to every point.

        Args:
            x: `[T, in_channels]` point features, or `None` if `in_channels` is 0.
            pos: `[T, 3]` point positions.
            batch: `[T]` cloud index of each point, in any order. `None` means one cloud.
            dim_size: Number of clouds `B`. `None` reads it from `batch`, which synchronizes a GPU.

        Returns:
            `[T, parts]` fractions in input order. Each row sums to 1.
        """
        levels = self.embed(x, pos, batch, dim_size)
        coupling = self.parts.coupling(*self._pack_children(levels))
        return interpolate_to_input(levels, coupling.unflatten(0, (-1, self.samples[-1])))

    def point_features(
        self,
        x: Tensor | None,
        pos: Tensor,
        batch: Tensor | None = None,
        dim_size: int | None = None,
    ) -> Tensor:
        """Compute a feature vector for each point.

        Args:
            x: `[T, in_channels]` point features, or `None` if `in_channels` is 0.
            pos: `[T, 3]` point positions.
            batch: `[T]` cloud index of each point, in any order. `None` means one cloud.
            dim_size: Number of clouds `B`. `None` reads it from `batch`, which synchronizes a GPU.

        Returns:
            `[T, point_dim]`: the interpolated features of each level, then the mean of the part
            poses weighted by the point's couplings, or unweighted if `routing` is `None`.
        """
        levels = self.embed(x, pos, batch, dim_size)
        coarsest = torch.cat([levels.features[-1], self.compute_part_context(levels)], dim=2)
        values = [*levels.features[:-1], coarsest]
        return torch.cat([interpolate_to_input(levels, level) for level in values], dim=1)

    def compute_part_context(self, levels: Levels) -> Tensor:
        """Return the `[B, samples[-1], part_dim]` mean part pose at the last of the `levels`.

        The mean is weighted by the point's couplings, or unweighted if `routing` is `None`.
        """
        children = self._pack_children(levels)
        pose = self.parts(*children).pose
        if isinstance(self.parts, _PooledParts):
            return pose.mean(dim=1, keepdim=True).expand(-1, self.samples[-1], -1)
        coupling = self.parts.coupling(*children).unflatten(0, (-1, self.samples[-1]))
        return coupling.to(pose.dtype) @ pose

    def embed(
        self,
        x: Tensor | None,
        pos: Tensor,
        batch: Tensor | None = None,
        dim_size: int | None = None,
    ) -> Levels:
        """Pack and sample the clouds, and run the stem.

        Args:
            x: `[T, in_channels]` point features, or `None` if `in_channels` is 0.
            pos: `[T, 3]` point positions.
            batch: `[T]` cloud index of each point, in any order. `None` means one cloud.
            dim_size: Number of clouds `B`. `None` reads it from `batch`, which synchronizes a GPU.
        """
        check_points(x, pos, self.in_channels, next(self.parameters()).dtype)
        order, ptr = pack_rows(pos, batch, dim_size)
        pos = pos if order is None else pos[order]
        rows = farthest_points(pos, ptr, self.samples[0])
        sample = pos[rows]
        graphs = [self._find_neighbors(sample[:, :count]) for count in self.samples]
        features = compute_surface_features(sample, graphs[0][:, :, :_SURFACE_NEIGHBOR_COUNT])
        if x is not None:
            features = torch.cat([features, x[rows if order is None else order[rows]]], dim=2)
        levels = [self.input_norm(features)]
        for stage, finer, graph in zip(self.stages, graphs[:1] + graphs, graphs, strict=False):
            points = sample[:, : finer.shape[1]]
            levels.append(stage(levels[-1], points, finer[:, : graph.shape[1]], graph))
        return Levels(sample, levels[1:], pos, ptr, order)

    def route(self, levels: Levels) -> Capsules:
        """Route `embed`'s `levels` to `[B, parts, part_dim]` capsules, 0 for an empty cloud."""
        pose, activation = self.parts(*self._pack_children(levels))
        is_nonempty = has_points(levels.ptr)
        return Capsules(pose * is_nonempty[..., None], activation * is_nonempty)

    def _find_neighbors(self, points: Tensor) -> Tensor:
        indices = k_nearest(
            points.flatten(0, 1), make_uniform_ptr(points), points, self.neighbor_count
        )
        return indices.unflatten(0, points.shape[:2])

    def _pack_children(self, levels: Levels) -> tuple[Tensor, Tensor]:
        children = self.child_norm(levels.features[-1])
        return children.flatten(0, 1), make_uniform_ptr(children)
