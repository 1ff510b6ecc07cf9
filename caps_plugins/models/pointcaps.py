"""PointCaps (Denipitiyage et al., arXiv 2112.11258). See docs/models/papers.md for departures."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from caps_plugins.capsules import Capsules
from caps_plugins.checks import check_positive, check_shape
from caps_plugins.layers import CapsuleBatchNorm, CapsuleLinear, PointCapA, PointCapB, PointCapC
from caps_plugins.models.cloud_network import CloudNetwork, check_points
from caps_plugins.models.point_decoder import SKIP_CHANNELS, PointDecoder, make_pointwise_layer
from caps_plugins.ops.backends import is_readable
from caps_plugins.ops.packing import (
    get_cloud_index,
    has_points,
    make_uniform_ptr,
    pack_rows,
    select_evenly_spaced_rows,
    unpack_rows,
)
from caps_plugins.ops.targets import select_decoded_class
from caps_plugins.routing import RoutingSpec

_STEM_BLOCK_SIZE = 2**12


class PointFeatures(NamedTuple):
    """The stem's output, with the rows of each cloud contiguous.

    Attributes:
        early: `[T, 16]` features for the decoder's skip connection.
        late: `[T, stem_dim]` features for routing.
        ptr: `[B + 1]` row offsets of the clouds.
        order: `[T]` input index of each packed row, or `None` if the input was already packed.
    """

    early: Tensor
    late: Tensor
    ptr: Tensor
    order: Tensor | None

    def get_cloud_index(self) -> Tensor:
        """Return the `[T]` cloud index of each packed row."""
        return get_cloud_index(self.ptr, 0, self.late.shape[0])

    def unpack(self, rows: Tensor) -> Tensor:
        """Reorder `rows`, `[T, ...]`, from packed order to input order."""
        return unpack_rows(rows, self.order)


class PointCapsOutput(NamedTuple):
    """The result of `PointCaps` and `PointCapsV2`.

    Attributes:
        scores: `[B, K]` class capsule lengths, or probabilities in V2. 0 for an empty cloud.
        pose: `[B, K, D]` class capsules, or `[B, parts, part_dim]` part capsules in V2.
        latent: `[B, latent size]` input of the decoder.
        reconstruction: `[B, num_points, 3]` decoded clouds.
    """

    scores: Tensor
    pose: Tensor
    latent: Tensor
    reconstruction: Tensor


class PointCapsBackbone(CloudNetwork):
    """Encodes clouds of any sizes as part capsules, along two paths.

    Args:
        in_channels: Number of point features besides the position, such as 3 for normals.
        reference_points: Sums over a cloud are scaled to this point count.
        stem_dim: Channels of the stem's output.
        parts: Number of part capsules of each path.
        part_dim: Pose size of a part capsule.
        entity_dim: Pose size of path B's intermediate capsules.
        routing: Name or config of the routing in the three `PointCapA` layers.
        entity_routing: Name or config of the routing in `PointCapB`.
    """

    def __init__(
        self,
        in_channels: int = 0,
        *,
        reference_points: int = 1024,
        stem_dim: int = 64,
        parts: int = 64,
        part_dim: int = 16,
        entity_dim: int = 32,
        routing: RoutingSpec = "euclidean",
        entity_routing: RoutingSpec = "dynamic",
    ) -> None:
        super().__init__()
        self.in_channels, self.stem_dim = in_channels, stem_dim
        self.out_caps, self.out_dim, self.point_dim = 2 * parts, part_dim, stem_dim + part_dim
        self.stem_early = make_pointwise_layer(3 + in_channels, SKIP_CHANNELS)
        self.stem_late = make_pointwise_layer(SKIP_CHANNELS, stem_dim)
        self.path_a = PointCapA(
            stem_dim, parts, part_dim, routing, reference_points=reference_points
        )
        self.entities = PointCapA(
            stem_dim, parts, entity_dim, routing, reference_points=reference_points
        )
        self.entity_norm = CapsuleBatchNorm(parts, entity_dim)
        self.properties = nn.Sequential(
            PointCapC(1, entity_dim, 4, part_dim),
            PointCapB(part_dim, 8, entity_dim, entity_routing),
            CapsuleBatchNorm(8, entity_dim),
        )
        self.path_b = PointCapA(entity_dim, parts, part_dim, routing, reference_points=8 * parts)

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
            `[B, 2 * parts, part_dim]` capsules: those of path A, then those of path B.
        """
        return self.route(self.embed(x, pos, batch, dim_size))

    def coupling(
        self,
        x: Tensor | None,
        pos: Tensor,
        batch: Tensor | None = None,
        dim_size: int | None = None,
    ) -> Tensor:
        """Compute the assignment of points to the parts of path A (Fig. 3).

        Args:
            x: `[T, in_channels]` point features, or `None` if `in_channels` is 0.
            pos: `[T, 3]` point positions.
            batch: `[T]` cloud index of each point, in any order. `None` means one cloud.
            dim_size: Number of clouds `B`. `None` reads it from `batch`, which synchronizes a GPU.

        Returns:
            `[T, parts]` fractions in input order. Each row sums to 1.
        """
        features = self.embed(x, pos, batch, dim_size)
        return features.unpack(self.path_a.coupling(features.late, features.ptr))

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
            `[T, point_dim]`: the stem's features, then the coupling-weighted mean of part poses.
        """
        features = self.embed(x, pos, batch, dim_size)
        parts = self.path_a(features.late, features.ptr).pose
        return features.unpack(
            torch.cat([features.late, self.scatter_to_points(features, parts)], dim=1)
        )

    def scatter_to_points(self, features: PointFeatures, values: Tensor) -> Tensor:
        """Average `values`, `[B, parts, C]`, by the couplings of `features` to packed `[T, C]`."""
        coupling = self.path_a.coupling(features.late, features.ptr)
        parts = torch.arange(values.shape[1], dtype=torch.int32, device=values.device)
        rows = features.get_cloud_index().int()[:, None] * values.shape[1] + parts
        # Indexing `values` by cloud would materialize a [T, parts, C] tensor.
        return nn.functional.embedding_bag(
            rows, values.flatten(0, 1).to(coupling.dtype), mode="sum", per_sample_weights=coupling
        )

    def embed(
        self,
        x: Tensor | None,
        pos: Tensor,
        batch: Tensor | None = None,
        dim_size: int | None = None,
    ) -> PointFeatures:
        """Pack the clouds and run the stem.

        Args:
            x: `[T, in_channels]` point features, or `None` if `in_channels` is 0.
            pos: `[T, 3]` point positions.
            batch: `[T]` cloud index of each point, in any order. `None` means one cloud.
            dim_size: Number of clouds `B`. `None` reads it from `batch`, which synchronizes a GPU.
        """
        check_points(x, pos, self.in_channels, next(self.parameters()).dtype)
        points = pos if x is None else torch.cat([pos, x], dim=1)
        order, ptr = pack_rows(points, batch, dim_size)
        early = self.stem_early(points if order is None else points[order])
        return PointFeatures(early, self._run_late_stem(early), ptr, order)

    def route(self, features: PointFeatures) -> Capsules:
        """Route the output of `embed` to `[B, 2 * parts, part_dim]` part capsules."""
        direct = self.path_a(features.late, features.ptr)
        entities = self.entity_norm(self.entities(features.late, features.ptr))
        properties = self.properties(Capsules(*(t.unsqueeze(2) for t in entities))).pose
        children = properties.flatten(1, 2)
        indirect = self.path_b(children.flatten(0, 1), make_uniform_ptr(children))
        return Capsules(*(torch.cat(pair, dim=1) for pair in zip(direct, indirect, strict=True)))

    def _run_late_stem(self, early: Tensor) -> Tensor:
        """Run `stem_late`, in blocks during inference, which halves its peak memory."""
        needs_all_rows = (
            self.stem_late.training or torch.is_grad_enabled() or not is_readable(early)
        )
        if needs_all_rows or len(early) <= _STEM_BLOCK_SIZE:
            return self.stem_late(early)
        late = early.new_empty(len(early), self.stem_dim)
        for block, result in zip(
            early.split(_STEM_BLOCK_SIZE), late.split(_STEM_BLOCK_SIZE), strict=True
        ):
            result.copy_(self.stem_late(block))
        return late


class PointCapsEncoder(CloudNetwork):
    """Encodes clouds as class capsules. It is the base of the autoencoder and the segmenters.

    Args:
        num_classes: Number of classes.
        in_channels: Number of point features besides the position, such as 3 for normals.
        num_points: Point count at which sums over a cloud equal the paper's.
        class_dim: Pose size of a class capsule, which is the latent size.
        class_routing: Name or config of the class capsules' routing.
        **backbone: Arguments of `PointCapsBackbone`.
    """

    def __init__(
        self,
        num_classes: int,
        in_channels: int = 0,
        *,
        num_points: int = 1024,
        class_dim: int = 32,
        class_routing: RoutingSpec = "dynamic",
        **backbone: Any,
    ) -> None:
        super().__init__()
        self.num_classes, self.num_points, self.class_dim = num_classes, num_points, class_dim
        self.backbone = PointCapsBackbone(
            in_channels, **{"reference_points": num_points, **backbone}
        )
        parts = self.backbone.out_caps, self.backbone.out_dim
        self.part_norm = CapsuleBatchNorm(*parts)
        self.classes = CapsuleLinear(*parts, num_classes, class_dim, class_routing)

    def get_classifier(self) -> nn.Module:
        """Return the class capsule layer."""
        return self.classes

    def reset_classifier(self, num_classes: int) -> None:
        """Replace the class capsule layer with a new one for `num_classes` classes.

        The latent is a class capsule, so `num_classes` must be at least 1. `backbone` gives
        class-independent features.
        """
        self.classes.reset_parents(check_positive("num_classes", num_classes))
        self.num_classes = num_classes

    def capsules(self, features: PointFeatures) -> tuple[Capsules, Capsules]:
        """Route the output of `backbone.embed` to part and class capsules.

        Returns:
            The normalized part capsules, `[B, 2 * parts, part_dim]`, and the class capsules,
            `[B, K, class_dim]`, which are 0 for an empty cloud.
        """
        parts = self.part_norm(self.backbone.route(features))
        pose, scores = self.classes(parts)
        is_nonempty = has_points(features.ptr)
        return parts, Capsules(pose * is_nonempty[..., None], scores * is_nonempty)

    def encode(
        self,
        x: Tensor | None,
        pos: Tensor,
        batch: Tensor | None = None,
        dim_size: int | None = None,
    ) -> Tensor:
        """Compute the latent of each cloud.

        Args:
            x: `[T, in_channels]` point features, or `None` if `in_channels` is 0.
            pos: `[T, 3]` point positions.
            batch: `[T]` cloud index of each point, in any order. `None` means one cloud.
            dim_size: Number of clouds `B`. `None` reads it from `batch`, which synchronizes a GPU.

        Returns:
            `[B, class_dim]` capsules of the predicted classes.
        """
        return select_latent(self.capsules(self.backbone.embed(x, pos, batch, dim_size))[1])


def select_latent(classes: Capsules, target: Tensor | None = None) -> Tensor:
    """Select one class capsule per cloud, as `[B, D]`.

    Args:
        classes: `[B, K, D]` class capsules.
        target: `[B]` classes to select. By default, those with the highest activation.
    """
    class_index = select_decoded_class(classes.activation, target)[:, None, None]
    return classes.pose.gather(1, class_index.expand(-1, 1, classes.pose.shape[2])).squeeze(1)


class PointCaps(PointCapsEncoder):
    """Classifies clouds, and reconstructs each from one class capsule.

    Args:
        num_classes: Number of classes.
        in_channels: Number of point features besides the position, such as 3 for normals.
        skip: Pass the stem's features to the decoder, which then learns to copy its input.
        decoder_width: Channels of the decoder's seed points.
        **encoder: Arguments of `PointCapsEncoder` and `PointCapsBackbone`. `num_points` is also
            the point count of a reconstruction.
    """

    def __init__(
        self,
        num_classes: int,
        in_channels: int = 0,
        *,
        skip: bool = True,
        decoder_width: int = 128,
        **encoder: Any,
    ) -> None:
        super().__init__(num_classes, in_channels, **encoder)
        self.skip = skip
        self.decoder = PointDecoder(self.class_dim, self.num_points, width=decoder_width)

    def forward(
        self,
        x: Tensor | None,
        pos: Tensor,
        batch: Tensor | None = None,
        dim_size: int | None = None,
        *,
        target: Tensor | None = None,
    ) -> PointCapsOutput:
        """Classify and reconstruct a PyG batch.

        Args:
            x: `[T, in_channels]` point features, or `None` if `in_channels` is 0.
            pos: `[T, 3]` point positions.
            batch: `[T]` cloud index of each point, in any order. `None` means one cloud.
            dim_size: Number of clouds `B`. `None` reads it from `batch`, which synchronizes a GPU.
            target: `[B]` classes to decode in training mode. By default, the predicted classes.
        """
        features = self.backbone.embed(x, pos, batch, dim_size)
        _, classes = self.capsules(features)
        latent = select_latent(classes, target if self.training else None)
        reconstruction = self.decode(latent, features if self.skip else None)
        return PointCapsOutput(classes.activation, classes.pose, latent, reconstruction)

    def decode(self, latent: Tensor, features: PointFeatures | None = None) -> Tensor:
        """Decode latents to `[B, num_points, 3]` clouds.

        Args:
            latent: `[B, class_dim]`.
            features: For a model with `skip=True`, the output of `backbone.embed` for `B` clouds.
        """
        if features is None:
            if self.skip:
                warnings.warn(
                    "This model has skip=True, so decoding without features gives a degenerate"
                    " cloud. Train with skip=False, or pass features=backbone.embed(...).",
                    stacklevel=2,
                )
            return self.decoder(latent)
        if not self.skip:
            raise ValueError("This model has skip=False, so features must be None.")
        check_shape("latent", latent, "B D", B=features.ptr.shape[0] - 1)
        rows = select_evenly_spaced_rows(features.ptr, self.num_points)
        skip = features.early.index_select(0, rows.flatten()).unflatten(0, rows.shape)
        return self.decoder(latent, skip)
