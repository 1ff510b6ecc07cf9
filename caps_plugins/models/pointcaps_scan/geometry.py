"""Part frames, geometric votes, and routing by their agreement."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from caps_plugins.checks import check_positive
from caps_plugins.models.pointcaps_scan.backbone import ScanLevels
from caps_plugins.ops.precision import disable_autocast

POSE_FEATURE_COUNT = 4
_VECTOR_COUNT = 5  # The center vote, the up vote, and three vectors for the part's frame.
_KEY_SIZE = 16
_UP_GAIN = 4.0  # The length of an up vote is a concentration, which must reach tens.


class ScanGeometry(NamedTuple):
    """The poses of `B` objects with `N` parts each. All move, rotate and scale with the input.

    Attributes:
        center: `[B, 3]`, the estimated mean of the complete object's surface.
        up: `[B, 3]`, the object's up axis as a unit vector.
        part_centers: `[B, N, 3]`. They are input points.
        part_frames: `[B, N, 3, 3]`, rotation matrices whose rows are a part's axes.
        coupling: `[B, N]`, each part's weight in the object. It is invariant and sums to 1.
        center_votes: `[B, N, 3]`, each part's prediction of `center`.
        up_votes: `[B, N, 3]`, each part's prediction of `up`. Its length is its confidence.
        part_rows: `[B, N]`, the input rows of `part_centers`.
        scale: `[B]`, the root mean square distance of the sampled points from their mean.
    """

    center: Tensor
    up: Tensor
    part_centers: Tensor
    part_frames: Tensor
    coupling: Tensor
    center_votes: Tensor
    up_votes: Tensor
    part_rows: Tensor
    scale: Tensor


class RoutedPoses(NamedTuple):
    """The output of `GeometricRouting`, in the coordinates of `ScanLevels.sample`.

    Attributes:
        center: `[B, 1, 3]`.
        up: `[B, 1, 3]`, the weighted mean of `up_votes`.
        coupling: `[B, N, 1]`.
        center_votes: `[B, N, 3]`.
        up_votes: `[B, N, 3]`.
        frames: `[B, N, 3, 3]`, with the axes as rows.
        handedness: `[B, N, 1]`, from -1 to 1. A reflection of the input negates it.
    """

    center: Tensor
    up: Tensor
    coupling: Tensor
    center_votes: Tensor
    up_votes: Tensor
    frames: Tensor
    handedness: Tensor

    def describe_points(self, points: Tensor) -> Tensor:
        """Return invariant coordinates `[B, S, 4]` of `[B, S, 3]` relative to the object's pose."""
        offsets, up = points - self.center, _limit_length(self.up)
        height = _dot(offsets, up)
        lengths = _compute_length(offsets), _compute_length(offsets - height * up)
        return torch.cat([height, *lengths, _dot(up, up).expand_as(height)], dim=2)

    def to_input_frame(self, levels: ScanLevels) -> ScanGeometry:
        """Return the poses in the coordinates of the input that gave `levels`."""
        part_count, origin, scale = self.coupling.shape[1], levels.origin, levels.scale
        return ScanGeometry(
            center=(origin + scale * self.center)[:, 0],
            up=normalize(self.up[:, 0], dim=1),
            part_centers=origin + scale * levels.sample[:, :part_count],
            part_frames=self.frames,
            coupling=self.coupling[..., 0],
            center_votes=origin + scale * self.center_votes,
            up_votes=self.up_votes,
            part_rows=levels.rows[:, :part_count],
            scale=scale[:, 0, 0],
        )


class GeometricRouting(nn.Module):
    """Gives each part a frame and votes for the object's center and up axis, then routes them.

    A vector is a sum of the offsets to the other parts, with invariant weights, so it rotates with
    the input. A part's coupling falls with the distance of its votes from the weighted means.

    Args:
        width: The number of channels of a part.
        iterations: The number of weighted means. With 1, agreement has no effect.
    """

    def __init__(self, width: int, iterations: int) -> None:
        super().__init__()
        self.iterations = check_positive("iterations", iterations)
        self.sizes = [_VECTOR_COUNT * _KEY_SIZE] * 2 + [_VECTOR_COUNT * 3, 1]
        self.projection = nn.Linear(width, sum(self.sizes))
        if iterations > 1:
            self.log_sharpness = nn.Parameter(torch.zeros(2))

    def reset_parameters(self) -> None:
        """Reinitialize all parameters."""
        self.projection.reset_parameters()
        if self.iterations > 1:
            nn.init.zeros_(self.log_sharpness)

    def forward(self, x: Tensor, levels: ScanLevels) -> RoutedPoses:
        """Route the last level of `levels`, whose normalized features are `x`, `[B, N, width]`."""
        sample, points = levels.sample, levels.sample[:, : x.shape[1]]
        *keys, gates, prior_logits = self.projection(x).to(sample.dtype).split(self.sizes, dim=2)
        with disable_autocast(x):
            query, key = (k.unflatten(2, (_VECTOR_COUNT, -1)).transpose(1, 2) for k in keys)
            weights = query @ key.mT / x.shape[1]  # [B, vectors, N, N]
            vectors = weights @ points[:, None] - weights.sum(dim=3, keepdim=True) * points[:, None]
            vectors = vectors.transpose(1, 2)  # [B, N, vectors, 3]
            # Products with the covariances can align a vector with a normal or a principal axis.
            covariance = (sample.mT @ sample * (3 / sample.shape[1]))[:, None]
            once = _apply(covariance, vectors)
            products = [_apply(levels.covariance, vectors), once, _apply(covariance, once) / 2]
            gates = 0.25 * gates.unflatten(2, (_VECTOR_COUNT, 3, 1))
            vectors = vectors + (gates * torch.stack(products, dim=3)).sum(dim=3)
            center_offsets, up_votes, first, second, third = vectors.unbind(dim=2)
            center_votes, up_votes = points + center_offsets, _UP_GAIN * up_votes

            logits = prior_logits
            for iteration in range(1, self.iterations + 1):
                coupling = logits.softmax(dim=1)
                center = (coupling * center_votes).sum(dim=1, keepdim=True)
                up = (coupling * up_votes).sum(dim=1, keepdim=True)
                if iteration < self.iterations:
                    center_sharpness, up_sharpness = self.log_sharpness.exp()
                    distance = _compute_length(center_votes - center)
                    alignment = _dot(_limit_length(up_votes), _limit_length(up))
                    logits = (
                        prior_logits + up_sharpness * alignment - 3 * center_sharpness * distance
                    )

            first = normalize(first, dim=2, eps=1e-6)
            second = normalize(second - _dot(first, second) * first, dim=2, eps=1e-6)
            normal = torch.linalg.cross(first, second)
            frames = torch.stack([first, second, normal], dim=2)
            handedness = (4 * _dot(normal, third)).tanh()
        return RoutedPoses(center, up, coupling, center_votes, up_votes, frames, handedness)


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(dim=-1, keepdim=True)


def _apply(matrices: Tensor, vectors: Tensor) -> Tensor:
    """Multiply `[B, N, V, 3]` by `[B, N, 3, 3]`. Batched products of this size are slower."""
    return (matrices[:, :, None] * vectors[..., None, :]).sum(dim=-1)


def _compute_length(vectors: Tensor) -> Tensor:
    """Return the norm, smoothed so that its gradient is finite at 0."""
    return (_dot(vectors, vectors) + 1e-2).sqrt()


def _limit_length(vectors: Tensor) -> Tensor:
    """Scale long vectors to a length near 1, and leave short ones nearly unchanged."""
    return vectors * (_dot(vectors, vectors) + 1).rsqrt()
