"""Part segmentation on the PointCapsV2 encoder."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from caps_plugins.layers.norm import RowNorm
from caps_plugins.layers.replacement import match_module_state
from caps_plugins.models.pointcaps_v2.autoencoder import PointCapsV2Encoder
from caps_plugins.models.pointcaps_v2.backbone import Levels
from caps_plugins.models.pointcaps_v2.interpolation import interpolate, interpolate_to_input
from caps_plugins.models.segmentation import PartMask, SegmentationOutput
from caps_plugins.ops.packing import make_uniform_ptr


class LevelMerge(nn.Module):
    """Adds the coarser level's output to a level's projected features, and projects the sum."""

    def __init__(self, in_channels: int, width: int, out_channels: int) -> None:
        super().__init__()
        self.own = nn.Linear(in_channels, width, bias=False)
        self.mix = nn.Sequential(
            RowNorm(width), nn.ReLU(), nn.Linear(width, out_channels, bias=False)
        )

    def forward(self, features: Tensor, coarser: Tensor) -> Tensor:
        return self.mix(self.own(features) + coarser)


def decode_levels(merges: nn.ModuleList, levels: Levels, context: Tensor) -> Tensor:
    """Propagate `context` from the coarsest level to the finest, `[B, samples[0], C]`.

    Args:
        merges: One `LevelMerge` per level, the coarsest first.
        levels: The backbone's features.
        context: `[B, samples[-1], C]` or `[B, 1, C]`, added at the coarsest level.
    """
    decoded = context
    for index, (merge, skip) in enumerate(zip(merges, levels.features[::-1], strict=True)):
        if index:
            sources, queries = (levels.sample[:, : level.shape[1]] for level in (decoded, skip))
            decoded = interpolate(
                decoded, sources, queries.flatten(0, 1), make_uniform_ptr(queries)
            )
            decoded = decoded.unflatten(0, queries.shape[:2])
        decoded = merge(skip, decoded)
    return decoded


class PointCapsV2Segmenter(PointCapsV2Encoder):
    """Labels each point by propagating the part capsules and the category through the levels.

    Args:
        parts_per_class: Number of parts of each category. Part indices are consecutive.
        in_channels: Number of point features besides the position, such as 3 for normals.
        width: Decoder channels at the finest level. Coarser levels have twice as many.
        **encoder: Arguments of `PointCapsV2Encoder` and `PointCapsV2Backbone`.
    """

    def __init__(
        self,
        parts_per_class: Sequence[int],
        in_channels: int = 0,
        *,
        width: int = 64,
        **encoder: Any,
    ) -> None:
        super().__init__(len(parts_per_class), in_channels, **encoder)
        self.mask = PartMask(parts_per_class)
        level_widths = self.backbone.widths[::-1]
        widths = [2 * width] * (len(level_widths) - 1) + [width, width]
        self.from_parts = nn.Linear(self.latent_dim, widths[0], bias=False)
        self.from_category = nn.Embedding(self.num_classes, widths[0])
        self.merges = nn.ModuleList(
            LevelMerge(channels, *pair)
            for channels, pair in zip(level_widths, pairwise(widths), strict=True)
        )
        self.at_points = LevelMerge(3 + in_channels, width, self.mask.num_parts)

    def reset_classifier(self, parts_per_class: Sequence[int]) -> None:  # type: ignore[override]
        """Replace the category and part output layers for the part counts `parts_per_class`."""
        self.mask = match_module_state(PartMask(parts_per_class), self)
        super().reset_classifier(len(parts_per_class))
        embedding = nn.Embedding(self.num_classes, self.from_category.embedding_dim)
        output_layer = nn.Linear(self.at_points.own.out_features, self.mask.num_parts, bias=False)
        self.from_category = match_module_state(embedding, self)
        self.at_points.mix[-1] = match_module_state(output_layer, self)

    def forward(
        self,
        x: Tensor | None,
        pos: Tensor,
        batch: Tensor | None = None,
        dim_size: int | None = None,
        *,
        category: Tensor | None = None,
    ) -> SegmentationOutput:
        """Compute the part logits of each point of a PyG batch.

        Args:
            x: `[T, in_channels]` point features, or `None` if `in_channels` is 0.
            pos: `[T, 3]` point positions.
            batch: `[T]` cloud index of each point, in any order. `None` means one cloud.
            dim_size: Number of clouds `B`. `None` reads it from `batch`, which synchronizes a GPU.
            category: `[B]` category of each cloud. By default, the predicted category.
        """
        levels = self.backbone.embed(x, pos, batch, dim_size)
        _, latent, scores = self.classify(levels)
        category = self.mask.select_category(scores, category)
        context = self.from_parts(latent)
        context = (context + self.from_category(category).to(context.dtype))[:, None]
        decoded = decode_levels(self.merges, levels, context)
        logits = self.at_points(
            pos if x is None else torch.cat([pos, x], dim=1), interpolate_to_input(levels, decoded)
        )
        return SegmentationOutput(self.mask(logits, category, batch), scores, latent)
