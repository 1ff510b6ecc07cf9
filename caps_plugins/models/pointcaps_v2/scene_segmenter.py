"""Semantic segmentation of scene tiles on the PointCapsV2 backbone."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from caps_plugins.checks import check_positive
from caps_plugins.layers.norm import RowNorm
from caps_plugins.models.cloud_network import CloudNetwork, check_points
from caps_plugins.models.pointcaps_v2.backbone import PointCapsV2Backbone
from caps_plugins.models.pointcaps_v2.segmenter import LevelMerge, decode_levels
from caps_plugins.ops import farthest_points, k_nearest
from caps_plugins.ops.packing import get_cloud_index, pack_rows, unpack_rows
from caps_plugins.ops.precision import upcast

_POINT_HEAD_WEIGHT = 1 / 3
_MIN_VARIANCE = 0.1  # Limits the gain of an input channel that is nearly constant in training.


class _RunningNorm(nn.Module):
    """Standardizes `[T, C]` inputs with the statistics of all training batches so far.

    A batch's own statistics would shift a height or an intensity by a random amount in training,
    which blurs the thresholds that the network learns on it.
    """

    mean: Tensor
    variance: Tensor
    batch_count: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("variance", torch.ones(channels))
        self.register_buffer("batch_count", torch.tensor(0))

    def reset_parameters(self) -> None:
        self.mean.zero_()
        self.variance.fill_(1)
        self.batch_count.zero_()

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            weight = 1 / self.batch_count.add_(1).to(self.mean.dtype)
            deviations = x.detach() - self.mean
            shift = weight * deviations.mean(dim=0)
            self.variance.lerp_(deviations.square().mean(dim=0), weight).sub_(shift.square())
            self.mean.add_(shift)
        return (x - self.mean).mul_(self.variance.clamp_min(_MIN_VARIANCE).rsqrt())


class PointCapsSceneSegmenter(CloudNetwork):
    """Labels each point from its own features, its neighborhoods and its part capsules.

    An MLP embeds every point, and the backbone processes the mean embedding of the points nearest
    to each of `samples[0]` evenly spaced points. Its output is interpolated back to all points.
    A second head sees only each point's own features, so it cannot memorize the training scenes.
    The logits are a weighted mean of both heads.

    Positions are used as given, so one scale must apply to all clouds.

    Args:
        num_classes: Number of classes.
        in_channels: Number of point features besides the position.
        width: Channels of the point embedding and the decoder.
        samples: Number of points at each level of the backbone.
        widths: Channels of each level.
        depths: Number of blocks at each level.
        parts: Number of part capsules of a cloud.
        **backbone: Further arguments of `PointCapsV2Backbone`, such as `routing`.
    """

    def __init__(
        self,
        num_classes: int,
        in_channels: int = 0,
        *,
        width: int = 48,
        samples: Sequence[int] = (384, 96, 24),
        widths: Sequence[int] = (48, 64, 96),
        depths: Sequence[int] = (1, 1, 1),
        parts: int = 16,
        **backbone: Any,
    ) -> None:
        super().__init__()
        self.num_classes = check_positive("num_classes", num_classes)
        self.in_channels = in_channels
        self.input_norm = _RunningNorm(in_channels)
        self.stem = nn.Sequential(nn.Linear(3 + in_channels, 64), nn.ReLU(), nn.Linear(64, width))
        self.backbone = PointCapsV2Backbone(
            width, samples=samples, widths=widths, depths=depths, parts=parts, **backbone
        )
        self.from_parts = nn.Sequential(
            nn.Linear(self.backbone.out_dim, width, bias=False), RowNorm(width, gain=0.5)
        )
        self.merges = nn.ModuleList(LevelMerge(size, width, width) for size in reversed(widths))
        self.skip = nn.Linear(3 + in_channels, width)
        self.head = nn.Sequential(
            nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, num_classes)
        )
        self.point_head = nn.Sequential(
            nn.Linear(3 + in_channels, 64),
            nn.ReLU(),
            nn.Linear(64, width),
            nn.ReLU(),
            nn.Linear(width, num_classes),
        )

    def forward(
        self,
        x: Tensor | None,
        pos: Tensor,
        batch: Tensor | None = None,
        dim_size: int | None = None,
    ) -> Tensor:
        """Compute the class logits of each point of a PyG batch.

        Args:
            x: `[T, in_channels]` point features, or `None` if `in_channels` is 0.
            pos: `[T, 3]` point positions.
            batch: `[T]` cloud index of each point, in any order. `None` means one cloud.
            dim_size: Number of clouds `B`. `None` reads it from `batch`, which synchronizes a GPU.

        Returns:
            `[T, num_classes]` logits in input order.
        """
        context_logits, point_logits = self.compute_head_logits(x, pos, batch, dim_size)
        return context_logits.lerp(point_logits, _POINT_HEAD_WEIGHT)

    def compute_head_logits(
        self,
        x: Tensor | None,
        pos: Tensor,
        batch: Tensor | None = None,
        dim_size: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Compute the logits of each head. A separate loss on each makes them an ensemble.

        Args:
            x: `[T, in_channels]` point features, or `None` if `in_channels` is 0.
            pos: `[T, 3]` point positions.
            batch: `[T]` cloud index of each point, in any order. `None` means one cloud.
            dim_size: Number of clouds `B`. `None` reads it from `batch`, which synchronizes a GPU.

        Returns:
            The `[T, num_classes]` logits with context and those without, in input order.
        """
        check_points(x, pos, self.in_channels, self.skip.weight.dtype)
        order, ptr = pack_rows(pos, batch, dim_size)
        x = pos[:, :0] if x is None else self.input_norm(x)
        if order is not None:
            x, pos = x[order], pos[order]
        rows = farthest_points(pos, ptr, self.backbone.samples[0])
        sample = pos[rows]  # [B, S, 3]
        cloud_offsets = get_cloud_index(ptr, 0, len(pos))[:, None] * sample.shape[1]
        nearest = k_nearest(pos, ptr, sample, min(3, sample.shape[1])) + cloud_offsets  # [T, 3]
        offsets = pos[:, None] - sample.flatten(0, 1)[nearest]
        inputs = torch.cat([offsets[:, 0], x], dim=1)
        embedding = self.stem(inputs)
        pooled = _pool_to_sample(upcast(embedding.relu()), rows.flatten(), nearest[:, 0])
        context = upcast(self._compute_context(pooled, sample))
        weights = 1 / (offsets.square().sum(dim=2) + 1e-3)
        weights = (weights / weights.sum(dim=1, keepdim=True)).to(context.dtype)
        context = functional.embedding_bag(nearest, context, per_sample_weights=weights, mode="sum")
        context_logits = self.head(embedding + context + self.skip(inputs))
        return unpack_rows(context_logits, order), unpack_rows(self.point_head(inputs), order)

    def _compute_context(self, features: Tensor, sample: Tensor) -> Tensor:
        """Map the `[B * S, width]` `features` of `sample`, `[B, S, 3]`, to the decoder's output."""
        batch = torch.arange(len(features), device=sample.device) // sample.shape[1]
        # Sampling a farthest point sample again preserves its order.
        levels = self.backbone.embed(features, sample.flatten(0, 1), batch, len(sample))
        context = self.from_parts(self.backbone.compute_part_context(levels))
        return decode_levels(self.merges, levels, context).flatten(0, 1)


def _pool_to_sample(x: Tensor, sample_rows: Tensor, nearest: Tensor) -> Tensor:
    """Return the `[S, C]` mean of `x`, `[T, C]`, over the points nearest to each sampled point.

    Args:
        x: The features of all points.
        sample_rows: `[S]` indices into `x`. A small cloud repeats them, and repeats share a mean.
        nearest: `[T]` indices into `sample_rows`.
    """
    indices = torch.arange(len(sample_rows), device=x.device)
    groups = indices.new_zeros(len(x)).scatter_reduce(0, sample_rows, indices, "amax")[sample_rows]
    point_groups = groups[nearest]
    sums = x.new_zeros(len(groups), x.shape[1]).index_add(0, point_groups, x)
    counts = x.new_zeros(len(groups)).index_add(0, point_groups, x.new_ones(len(x)))
    return (sums / counts.clamp_min(1)[:, None]).index_select(0, groups)
