"""Part segmentation on the PointCaps encoder, from few labels or from all labels."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from caps_plugins.capsules import Capsules
from caps_plugins.layers.replacement import match_module_state
from caps_plugins.models.point_decoder import make_pointwise_layer
from caps_plugins.models.pointcaps import PointCapsEncoder, PointFeatures, select_latent
from caps_plugins.models.segmentation import PartMask, SegmentationOutput


class _Segmenter(PointCapsEncoder, ABC):
    def __init__(self, parts_per_class: Sequence[int], in_channels: int, **encoder: Any) -> None:
        super().__init__(len(parts_per_class), in_channels, **encoder)
        self.mask = PartMask(parts_per_class)

    def reset_classifier(self, parts_per_class: Sequence[int]) -> None:  # type: ignore[override]
        """Replace the category and part output layers for the part counts `parts_per_class`."""
        self.mask = match_module_state(PartMask(parts_per_class), self)
        super().reset_classifier(len(parts_per_class))
        self._reset_head()

    @abstractmethod
    def _reset_head(self) -> None:
        """Replace the subclass's layers whose shapes depend on `mask`."""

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
        features = self.backbone.embed(x, pos, batch, dim_size)
        parts, classes = self.capsules(features)
        category = self.mask.select_category(classes.activation, category)
        logits = features.unpack(self.compute_part_logits(features, parts, category))
        return SegmentationOutput(
            self.mask(logits, category, batch), classes.activation, select_latent(classes)
        )

    @abstractmethod
    def compute_part_logits(
        self, features: PointFeatures, parts: Capsules, category: Tensor
    ) -> Tensor:
        """Compute the unmasked `[T, num_parts]` logits of the packed points.

        Args:
            features: The stem's output.
            parts: `[B, 2 * parts, part_dim]` normalized part capsules.
            category: `[B]` category of each cloud.
        """


class _LinearLabels(nn.Module):
    """Weights of a linear layer per capsule, since each capsule has a separate pose space."""

    def __init__(self, caps: int, dim: int, stem_dim: int, label_count: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(caps, dim, label_count))
        self.bias = nn.Parameter(torch.zeros(caps, label_count))
        self.stem_weight = nn.Parameter(torch.zeros(stem_dim, label_count)) if stem_dim else None

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.zeros_(parameter)


class PointCapsProbe(_Segmenter):
    """The few-label protocol: one linear layer on a trained, frozen encoder.

    The layer classifies the capsules of path A, and each point averages their logits by its
    couplings.

    Args:
        parts_per_class: Number of parts of each category. Part indices are consecutive.
        in_channels: Number of point features besides the position, such as 3 for normals.
        stem: Also use each point's stem features, so that a capsule's points can differ in label.
        **encoder: Arguments of the trained `PointCaps`, except `skip` and `decoder_width`.
    """

    def __init__(
        self,
        parts_per_class: Sequence[int],
        in_channels: int = 0,
        *,
        stem: bool = True,
        **encoder: Any,
    ) -> None:
        super().__init__(parts_per_class, in_channels, **encoder)
        self.uses_stem = stem
        self._reset_head()
        self.train()

    def _reset_head(self) -> None:
        self.requires_grad_(False)
        routing = self.backbone.path_a.routing
        stem_dim = self.backbone.stem_dim if self.uses_stem else 0
        head = _LinearLabels(routing.out_caps, routing.out_dim, stem_dim, self.mask.num_parts)
        self.head = match_module_state(head, self)

    def train(self, mode: bool = True) -> "PointCapsProbe":
        """Set the training mode. The encoder stays in eval mode to freeze its statistics."""
        super().train(False)
        self.training = mode
        return self

    def compute_part_logits(
        self, features: PointFeatures, parts: Capsules, category: Tensor
    ) -> Tensor:
        # The category is not an input: each part's bias already belongs to one category.
        pose = parts.pose[:, : len(self.head.weight)]
        capsule_logits = torch.einsum("bmd,mdk->bmk", pose, self.head.weight) + self.head.bias
        logits = self.backbone.scatter_to_points(features, capsule_logits)
        if self.head.stem_weight is None:
            return logits
        return logits + features.late @ self.head.stem_weight


class PointCapsSegmenter(_Segmenter):
    """Labels each point from its stem features, its parts, its cloud and its category.

    Args:
        parts_per_class: Number of parts of each category. Part indices are consecutive.
        in_channels: Number of point features besides the position, such as 3 for normals.
        width: Channels of the two hidden layers.
        **encoder: Arguments of `PointCapsEncoder` and `PointCapsBackbone`.
    """

    def __init__(
        self,
        parts_per_class: Sequence[int],
        in_channels: int = 0,
        *,
        width: int = 128,
        **encoder: Any,
    ) -> None:
        super().__init__(parts_per_class, in_channels, **encoder)
        backbone = self.backbone
        self.of_point = nn.Linear(backbone.point_dim, width, bias=False)
        self.of_cloud = nn.Linear(backbone.out_caps * backbone.out_dim, width, bias=False)
        self.of_category = nn.Embedding(self.num_classes, width)
        self.head = nn.Sequential(
            nn.BatchNorm1d(width),
            nn.SiLU(),
            make_pointwise_layer(width, width),
            nn.Linear(width, self.mask.num_parts),
        )

    def _reset_head(self) -> None:
        width = self.of_category.embedding_dim
        self.of_category = match_module_state(nn.Embedding(self.num_classes, width), self)
        self.head[-1] = match_module_state(nn.Linear(width, self.mask.num_parts), self)

    def compute_part_logits(
        self, features: PointFeatures, parts: Capsules, category: Tensor
    ) -> Tensor:
        part_poses = self.backbone.scatter_to_points(
            features, parts.pose[:, : parts.pose.shape[1] // 2]
        )
        point_term = self.of_point(torch.cat([features.late, part_poses], dim=1))
        context = self.of_cloud(parts.pose.flatten(1)) + self.of_category(category)
        return self.head(point_term + context.index_select(0, features.get_cloud_index()))
