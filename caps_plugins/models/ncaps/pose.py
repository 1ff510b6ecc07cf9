"""An object's pose in an image, from its moments and from the votes of its parts."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from caps_plugins.checks import check_positive
from caps_plugins.ops.frames import (
    compose_frames,
    compute_moment_frames,
    invert_frames,
    make_similarity_frames,
    make_square_grid,
    rotate_vectors,
    sample_in_frames,
)
from caps_plugins.ops.precision import disable_autocast, upcast

# Lengths are in units of the moment frame, which are standard deviations of the object's mass.
OBJECT_RADIUS = 2.2
_ISOTROPY = 0.1
_MASS_THRESHOLD = 0.2  # Of the highest contrast. Fainter pixels, like JPEG noise, have no mass.
_MASS_GRID_SIZE = 16
_WINDOW_DISTANCE, _WINDOW_STD = 1.2, 0.6
_PATCH_SIZE, _PATCH_RADIUS = 12, 3.4  # The radius is in units of the part's frame.
_PRIOR_VOTE_WEIGHT = 0.25  # Relative to the mean vote, per unit of the prior's length.
_MAX_VOTE_LENGTH = 0.98


class ObjectPose(NamedTuple):
    """The poses of an object and its `N` parts, each of which casts `V` alternative votes.

    A frame `[A | t]` maps a point `p` to `A p + t`, in pixels from the image's center with x right
    and y down. Directions and votes are in the coordinates of the moment frame.

    Attributes:
        frame: `[B, 2, 3]`, the object's frame.
        part_frames: `[B, N, 2, 3]`.
        votes: `[B, N, V, 2]` predictions of the object's x axis. A length is a confidence below 1.
        vote_logits: `[B, N, V]` log probabilities of each part's votes before routing.
        coupling: `[B, N, V]` probabilities of each part's votes after routing.
        upright: `[B, 2]`, the direction of the image's x axis.
        crop: `[B, C, S, S]`, the image's contrast with its background, sampled in `frame`.
    """

    frame: Tensor
    part_frames: Tensor
    votes: Tensor
    vote_logits: Tensor
    coupling: Tensor
    upright: Tensor
    crop: Tensor


def _compute_squared_distances(votes: Tensor, direction: Tensor) -> Tensor:
    return (votes - direction[:, None, None]).square().sum(dim=3)


def compute_vote_log_likelihoods(votes: Tensor, direction: Tensor) -> Tensor:
    """Return `log((1 - |vote|^2) / |direction - vote|^2)`, the wrapped Cauchy log density.

    Args:
        votes: `[B, N, V, 2]`, shorter than 1.
        direction: `[B, 2]` unit vectors.

    Returns:
        `[B, N, V]`, relative to the uniform density.
    """
    return ((1 - votes.square().sum(dim=3)) / _compute_squared_distances(votes, direction)).log()


def route_votes(
    votes: Tensor, logits: Tensor, prior: Tensor, iterations: int
) -> tuple[Tensor, Tensor]:
    """Find the direction on which parts agree, by expectation maximization.

    Each iteration after the first couples every part to those of its votes that are near the
    current direction, and takes the mean of the votes weighted by coupling / squared distance.

    Args:
        votes: `[B, N, V, 2]`, shorter than 1.
        logits: `[B, N, V]`, the initial coupling logits.
        prior: `[B, 2]`, the expected direction times its strength. It adds to the logits of the
            votes near it, and to the mean.
        iterations: With 1, the result is a weighted mean that does not depend on agreement.

    Returns:
        `[B, 2]` unit vectors and the last coupling, `[B, N, V]`.
    """

    def compute_direction(weights: Tensor) -> Tensor:
        mean_vote = (weights[..., None] * votes).sum(dim=2).mean(dim=1)
        return normalize(mean_vote + _PRIOR_VOTE_WEIGHT * prior, dim=1)

    logits = logits + (votes * prior[:, None, None]).sum(dim=3)
    coupling = logits.softmax(dim=2)
    direction = compute_direction(coupling)
    for _ in range(iterations - 1):
        coupling = (logits + compute_vote_log_likelihoods(votes, direction)).softmax(dim=2)
        direction = compute_direction(coupling / _compute_squared_distances(votes, direction))
    return direction, coupling


def compute_vote_loss(pose: ObjectPose) -> Tensor:
    """Return the parts' mean negative log likelihood that the objects of `pose` are upright."""
    log_likelihoods = compute_vote_log_likelihoods(pose.votes, pose.upright)
    return -(pose.vote_logits + log_likelihoods).logsumexp(dim=2).mean()


def compute_contrast(images: Tensor) -> Tensor:
    """Return the absolute difference of `images`, `[B, C, H, W]`, from their border's mean color.

    Each image is scaled so that the maximum of its channel mean is 1, unless it is uniform.
    """
    images = images - images[:, :, :1, :1]  # Makes a uniform image exactly 0.
    edges = images[:, :, 0], images[:, :, -1], images[..., 0], images[..., -1]
    contrast = (images - torch.cat(edges, dim=2).mean(dim=2)[..., None, None]).abs()
    return contrast / contrast.mean(dim=1, keepdim=True).amax((2, 3), keepdim=True).clamp_min(1e-12)


class ObjectCapsule(nn.Module):
    """Estimates the frame of one object on a uniform background, and samples the image in it.

    Moments give the position, scale and shear. Part capsules vote for the orientation: one network
    sees each part in the part's frame, so the votes rotate with the image.

    Args:
        crop_size: Height and width of the output.
        parts: Number of part capsules.
        votes: Number of alternative votes per part.
        hidden_size: Width of the network that computes the votes.
        iterations: Routing iterations. 1 averages the votes, and 0 ignores them.
        upright_prior: Strength of the preference for an upright object. With 0 there is none.
    """

    def __init__(
        self,
        crop_size: int,
        parts: int,
        votes: int,
        hidden_size: int,
        iterations: int,
        upright_prior: float,
    ) -> None:
        super().__init__()
        if not (isinstance(iterations, int) and iterations >= 0):
            raise ValueError(f"iterations must be an integer >= 0, got {iterations!r}.")
        if not 0 <= upright_prior < math.inf:
            raise ValueError(f"upright_prior must be finite and at least 0, got {upright_prior}.")
        self.crop_size = check_positive("crop_size", crop_size)
        self.parts = check_positive("parts", parts)
        self.iterations, self.upright_prior = iterations, upright_prior
        self.vote = nn.Sequential(
            *(nn.Linear(_PATCH_SIZE**2, hidden_size), nn.LayerNorm(hidden_size), nn.ReLU()),
            *(nn.Linear(hidden_size, hidden_size), nn.ReLU()),
            nn.Linear(hidden_size, 3 * check_positive("votes", votes)),
        )

    def forward(self, images: Tensor) -> Tensor:
        """Map `images`, `[B, C, H, W]`, to crops in their frames, `[B, C, S, S]`."""
        return self.estimate_pose(images).crop

    def estimate_pose(self, images: Tensor) -> ObjectPose:
        """Return the poses in `images`, `[B, C, H, W]`. Only `compute_vote_loss` trains them."""
        with disable_autocast(images):
            contrast = compute_contrast(upcast(images))
            intensity = contrast.mean(dim=1, keepdim=True)
            mass = (intensity - _MASS_THRESHOLD).relu()
            moment_frame = compute_moment_frames(mass[:, 0], _ISOTROPY)
            centers, scales = self._locate_parts(mass, moment_frame)
            directions = normalize(centers, dim=2)
            part_frames = compose_frames(
                moment_frame[:, None], make_similarity_frames(directions * scales, centers)
            )
            relative_votes, logits = self._compute_relative_votes(intensity, part_frames)
            votes = rotate_vectors(relative_votes, directions[:, :, None])

            upright = normalize(invert_frames(moment_frame)[..., 0], dim=1)
            direction, coupling = upright, logits.exp()
            if self.iterations:
                prior = self.upright_prior * upright
                direction, coupling = route_votes(votes, logits, prior, self.iterations)
            rotation = make_similarity_frames(direction.detach(), torch.zeros_like(direction))
            frame = compose_frames(moment_frame, rotation)
            points = make_square_grid(self.crop_size, OBJECT_RADIUS, contrast)
            crop = sample_in_frames(contrast, frame[:, None], points)[:, :, 0]
        crop = crop.unflatten(2, (self.crop_size, self.crop_size)).to(images.dtype)
        return ObjectPose(frame, part_frames, votes, logits, coupling, upright, crop)

    def _locate_parts(self, mass: Tensor, moment_frame: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mass's centroid, `[B, N, 2]`, and RMS radius, `[B, N, 1]`, in each window.

        The windows are Gaussians on a circle in the moment frame.
        """
        points = make_square_grid(_MASS_GRID_SIZE, OBJECT_RADIUS, mass)
        # The offset gives an empty window its own center and radius.
        samples = sample_in_frames(mass, moment_frame[:, None], points)[:, 0, 0] + 1e-3
        angles = torch.arange(self.parts, device=mass.device).to(mass) * (math.tau / self.parts)
        window_centers = _WINDOW_DISTANCE * torch.stack([angles.cos(), angles.sin()], dim=1)
        squared_distances = (points[:, None] - window_centers).square().sum(dim=2, keepdim=True)
        windows = (squared_distances / (-2 * _WINDOW_STD**2)).exp()  # [P, N, 1]
        squared_norms = points.square().sum(dim=1, keepdim=True)
        monomials = torch.cat([torch.ones_like(squared_norms), points, squared_norms], dim=1)
        sums = (samples @ (windows * monomials[:, None]).flatten(1)).unflatten(1, (self.parts, 4))
        centers, mean_squares = (sums[..., 1:] / sums[..., :1]).split([2, 1], dim=2)
        variances = mean_squares - centers.square().sum(dim=2, keepdim=True)
        return centers, variances.clamp_min(1e-4).sqrt()

    def _compute_relative_votes(self, intensity: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Return votes in the parts' `frames`, `[B, N, V, 2]`, and their log probabilities."""
        points = make_square_grid(_PATCH_SIZE, _PATCH_RADIUS, intensity)
        patches = sample_in_frames(intensity, frames, points)[:, 0]
        output = self.vote(patches.to(self.vote.get_parameter("0.weight"))).to(intensity)
        vectors, logits = output.unflatten(2, (-1, 3)).split([2, 1], dim=3)
        votes = _MAX_VOTE_LENGTH * vectors * (1 + vectors.square().sum(3, keepdim=True)).rsqrt()
        return votes, logits[..., 0].log_softmax(dim=2)
