"""The classifier, with its decoder."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from caps_plugins.checks import check_choice, check_positive
from caps_plugins.layers.norm import RowNorm
from caps_plugins.layers.replacement import match_module_state
from caps_plugins.models.cloud_network import CloudNetwork
from caps_plugins.models.pointcaps_scan.backbone import PointCapsScanBackbone, ScanLevels
from caps_plugins.models.pointcaps_scan.geometry import (
    POSE_FEATURE_COUNT,
    GeometricRouting,
    RoutedPoses,
    ScanGeometry,
)
from caps_plugins.ops.packing import has_points
from caps_plugins.ops.precision import upcast


class ScanOutput(NamedTuple):
    """The output of `PointCapsScan` for `B` clouds with `N` parts each.

    Attributes:
        scores: `[B, K]` class probabilities, which are 0 for an empty cloud.
        latent: `[B, head_width]`, the invariant embedding from which `scores` are computed.
        geometry: The poses of the object and its parts.
        reconstruction: `[B, N * patch_size, 3]`, part after part, in the input's coordinates.
        part_logits: `[B, N, K]`, the class logits of each part alone, for an auxiliary loss.
    """

    scores: Tensor
    latent: Tensor
    geometry: ScanGeometry
    reconstruction: Tensor
    part_logits: Tensor


class PointCapsScanEncoder(CloudNetwork):
    """Routes the backbone's last level to one object capsule, and classifies that.

    Args:
        num_classes: The number of classes.
        in_channels: Invariant features per point in `x`, such as 3 for colors.
        iterations: Routing iterations. With 1, the parts' agreement has no effect.
        pooling: `"coupling"` weights the parts' features by their couplings. `"max"` is a control.
        head_width: The size of the latent. The pooled features have twice as many channels.
        drop_rate: The dropout rate of the latent.
        **backbone: The options of `PointCapsScanBackbone`.
    """

    def __init__(
        self,
        num_classes: int,
        in_channels: int = 0,
        *,
        iterations: int = 3,
        pooling: str = "coupling",
        head_width: int = 256,
        drop_rate: float = 0.3,
        **backbone: Any,
    ) -> None:
        super().__init__()
        check_choice("pooling", pooling, ("coupling", "max"))
        self.num_classes, self.pooling, self.latent_dim = num_classes, pooling, head_width
        self.backbone = PointCapsScanBackbone(in_channels, **backbone)
        width = self.backbone.widths[-1]
        self.part_norm = RowNorm(width)
        self.routing = GeometricRouting(width, iterations)
        self.pose_mlp = nn.Sequential(
            nn.Linear(POSE_FEATURE_COUNT + 1, width // 4), nn.ReLU(), nn.Linear(width // 4, width)
        )
        self.part_mlp = nn.Sequential(
            nn.Linear(width, 2 * head_width, bias=False), RowNorm(2 * head_width), nn.ReLU()
        )
        self.neck = nn.Sequential(
            RowNorm(2 * head_width),
            nn.Linear(2 * head_width, head_width, bias=False),
            RowNorm(head_width),
            nn.ReLU(),
        )
        self.classifier = nn.Sequential(
            nn.Dropout(drop_rate), self._build_class_layer(head_width, num_classes)
        )

    def get_classifier(self) -> nn.Module:
        """Return the linear layer that maps the latent to class logits."""
        return self.classifier[-1]

    def reset_classifier(self, num_classes: int) -> None:
        """Replace the layers that depend on the classes with new ones for `num_classes`.

        As in timm, 0 removes them, and `scores` is then the latent.
        """
        self.classifier[-1] = self._build_class_layer(self.latent_dim, num_classes)
        self.num_classes = num_classes

    def _build_class_layer(self, width: int, num_classes: int) -> nn.Module:
        layer = nn.Linear(width, num_classes) if num_classes else nn.Identity()
        return match_module_state(layer, self)

    def classify(self, levels: ScanLevels) -> tuple[Tensor, RoutedPoses, Tensor, Tensor]:
        """Return the parts' features `[B, N, width]`, the poses, the latent and the scores."""
        parts = self.part_norm(levels.features[-1])
        poses = self.routing(parts, levels)
        up = nn.functional.normalize(poses.up, dim=2, eps=1.0)
        vertical_extent = (levels.covariance * up[..., None] * up[:, :, None]).sum(dim=(2, 3))
        coordinates = poses.describe_points(levels.sample[:, : parts.shape[1]])
        coordinates = torch.cat([coordinates, vertical_extent[..., None]], dim=2)
        features = self.part_mlp(parts + self.pose_mlp(coordinates.to(parts.dtype)))
        if self.pooling == "max":
            pooled = features.amax(dim=1)
        else:
            pooled = ((poses.coupling * upcast(features).square()).sum(dim=1) + 1e-4).sqrt()
        latent = self.neck(pooled.to(features.dtype))
        logits = upcast(self.classifier(latent))
        scores = logits.softmax(dim=1) if self.num_classes else logits
        return parts, poses, latent, scores * has_points(levels.ptr)


class PointCapsScan(PointCapsScanEncoder):
    """Classifies clouds in any position, rotation and unit, and estimates their poses.

    Args:
        num_classes: The number of classes.
        in_channels: Invariant features per point in `x`, such as 3 for colors.
        patch_size: The number of points that each part reconstructs in its frame.
        **encoder: The options of `PointCapsScanEncoder` and `PointCapsScanBackbone`.
    """

    def __init__(
        self, num_classes: int, in_channels: int = 0, *, patch_size: int = 16, **encoder: Any
    ) -> None:
        super().__init__(num_classes, in_channels, **encoder)
        width = self.backbone.widths[-1]
        self.part_classifier = self._build_class_layer(width, num_classes)
        self.decoder = nn.Sequential(
            nn.Linear(width, width // 2),
            nn.ReLU(),
            nn.Linear(width // 2, 3 * check_positive("patch_size", patch_size)),
        )

    def reset_classifier(self, num_classes: int) -> None:
        super().reset_classifier(num_classes)
        self.part_classifier = self._build_class_layer(self.backbone.widths[-1], num_classes)

    def forward(
        self,
        x: Tensor | None,
        pos: Tensor,
        batch: Tensor | None = None,
        dim_size: int | None = None,
    ) -> ScanOutput:
        """Classify the clouds of a PyG batch.

        Args:
            x: `[T, in_channels]` invariant point features, or `None` if `in_channels` is 0.
            pos: `[T, 3]` point positions.
            batch: `[T]` cloud index of each point, in any order. `None` means one cloud.
            dim_size: Number of clouds `B`. `None` reads it from `batch`, which synchronizes a GPU.
        """
        levels = self.backbone(x, pos, batch, dim_size)
        parts, poses, latent, scores = self.classify(levels)
        geometry = poses.to_input_frame(levels)
        local = 0.3 * upcast(self.decoder(parts)).unflatten(2, (-1, 3))
        # The third axis is a cross product, so its coordinate must change sign in a mirror image.
        local = torch.cat([local[..., :2], local[..., 2:] * poses.handedness[..., None]], dim=3)
        offsets = (local[..., None] * poses.frames[:, :, None]).sum(dim=3)
        patches = geometry.part_centers[:, :, None] + levels.scale[..., None] * offsets
        part_logits = self.part_classifier(parts)
        return ScanOutput(scores, latent, geometry, patches.flatten(1, 2), part_logits)
