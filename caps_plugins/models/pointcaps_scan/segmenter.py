"""Part segmentation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from caps_plugins.layers.norm import RowNorm
from caps_plugins.layers.replacement import match_module_state
from caps_plugins.models.pointcaps_scan.classifier import PointCapsScanEncoder
from caps_plugins.models.pointcaps_scan.geometry import POSE_FEATURE_COUNT, ScanGeometry
from caps_plugins.models.pointcaps_v2.interpolation import interpolate, interpolate_to_input
from caps_plugins.models.segmentation import PartMask
from caps_plugins.ops.packing import make_uniform_ptr


class ScanSegmentationOutput(NamedTuple):
    """The fields of `SegmentationOutput`, and the `geometry` of the object and its capsules."""

    logits: Tensor
    scores: Tensor
    latent: Tensor
    geometry: ScanGeometry


class _UpsamplingStage(nn.Module):
    """Mixes a level's features and object coordinates with the coarser level's output."""

    def __init__(self, skip_width: int, width: int, out_width: int) -> None:
        super().__init__()
        self.skip = nn.Sequential(nn.Linear(skip_width, width, bias=False), RowNorm(width))
        self.pose_mlp = nn.Sequential(
            nn.Linear(POSE_FEATURE_COUNT, 32), nn.ReLU(), nn.Linear(32, width, bias=False)
        )
        self.mix = nn.Sequential(RowNorm(width), nn.ReLU(), nn.Linear(width, out_width))

    def forward(self, skip: Tensor, coordinates: Tensor, coarser: Tensor) -> Tensor:
        return self.mix(self.skip(skip) + self.pose_mlp(coordinates.to(skip.dtype)) + coarser)


class PointCapsScanSegmenter(PointCapsScanEncoder):
    """Labels each point with a part, in any position, rotation and unit of the cloud.

    Args:
        parts_per_class: The number of parts of each category. See `PartMask`.
        in_channels: Invariant features per point in `x`, such as 3 for colors.
        width: The number of channels of the upsampling stages.
        **encoder: The options of `PointCapsScanEncoder` and `PointCapsScanBackbone`.
    """

    def __init__(
        self,
        parts_per_class: Sequence[int],
        in_channels: int = 0,
        *,
        width: int = 128,
        **encoder: Any,
    ) -> None:
        super().__init__(len(parts_per_class), in_channels, **encoder)
        self.mask = PartMask(parts_per_class)
        self.from_latent = nn.Linear(self.latent_dim, width, bias=False)
        self.from_category = nn.Embedding(self.num_classes, width)
        self.stages = nn.ModuleList(
            _UpsamplingStage(skip_width, width, width if level else self.mask.num_parts)
            for level, skip_width in reversed(list(enumerate(self.backbone.widths)))
        )

    def reset_classifier(self, parts_per_class: Sequence[int]) -> None:  # type: ignore[override]
        """Replace the category and part output layers for the part counts `parts_per_class`."""
        super().reset_classifier(len(parts_per_class))
        self.mask = match_module_state(PartMask(parts_per_class), self)
        width = self.from_category.embedding_dim
        self.from_category = match_module_state(nn.Embedding(self.num_classes, width), self)
        last_stage: Any = self.stages[-1]
        last_stage.mix[-1] = match_module_state(nn.Linear(width, self.mask.num_parts), self)

    def forward(
        self,
        x: Tensor | None,
        pos: Tensor,
        batch: Tensor | None = None,
        dim_size: int | None = None,
        *,
        category: Tensor | None = None,
    ) -> ScanSegmentationOutput:
        """Segment the clouds of a PyG batch.

        Args:
            x: `[T, in_channels]` invariant point features, or `None` if `in_channels` is 0.
            pos: `[T, 3]` point positions.
            batch: `[T]` cloud index of each point, in any order. `None` means one cloud.
            dim_size: Number of clouds `B`. `None` reads it from `batch`, which synchronizes a GPU.
            category: `[B]`, each cloud's class index. By default the predicted one.
        """
        levels = self.backbone(x, pos, batch, dim_size)
        _, poses, latent, scores = self.classify(levels)
        category = self.mask.select_category(scores, category)
        context = self.from_latent(latent)
        output = (context + self.from_category(category).to(context.dtype))[:, None]
        coordinates = poses.describe_points(levels.sample)
        for index, (stage, skip) in enumerate(zip(self.stages, levels.features[::-1], strict=True)):
            if index:
                sources, queries = (levels.sample[:, : level.shape[1]] for level in (output, skip))
                output = interpolate(output, sources, queries.flatten(0, 1), make_uniform_ptr(skip))
                output = output.unflatten(0, skip.shape[:2])
            output = stage(skip, coordinates[:, : skip.shape[1]], output)
        logits = self.mask(interpolate_to_input(levels, output), category, batch)
        return ScanSegmentationOutput(logits, scores, latent, poses.to_input_frame(levels))
