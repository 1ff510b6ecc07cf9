"""Generation of new latents from encoded ones (PointCaps, Fig. 2), for a network's `decode`.

Offsets are fractions of a latent's length, so they have the same meaning for every network.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from caps_plugins.checks import check_positive, check_shape

_DIMS_PER_BATCH = 16


def sweep(latent: Tensor, dim: int, offsets: Sequence[float]) -> Tensor:
    """Vary one element of a latent.

    Args:
        latent: `[D]`.
        dim: Index of the element.
        offsets: Values to add to the element, as fractions of the latent's length.

    Returns:
        `[len(offsets), D]` latents.
    """
    check_shape("latent", latent, "D")
    if not 0 <= dim < len(latent):
        raise ValueError(f"dim must be from 0 to {len(latent) - 1}, got {dim}.")
    latents = latent.repeat(len(offsets), 1)
    latents[:, dim] += latent.new_tensor(offsets) * latent.norm()
    return latents


def find_strongest_dims(
    decode: Callable[[Tensor], Tensor], latent: Tensor, offset: float = 0.5
) -> list[int]:
    """Rank the elements of a latent by how far they displace the decoded points.

    Args:
        decode: Maps `[B, D]` latents to `[B, P, 3]` clouds.
        latent: `[D]`.
        offset: Change in each direction, as a fraction of the latent's length.

    Returns:
        All `D` element indices, in descending order of mean displacement.
    """
    latents = torch.cat([sweep(latent, dim, (-offset, offset)) for dim in range(len(latent))])
    batches = map(decode, latents.split(2 * _DIMS_PER_BATCH))
    displacements = [(clouds[1::2] - clouds[::2]).norm(dim=2).mean(dim=1) for clouds in batches]
    return torch.cat(displacements).argsort(descending=True, stable=True).tolist()


def interpolate(start: Tensor, end: Tensor, steps: int) -> Tensor:
    """Interpolate between two latents, both included.

    Direction and length are interpolated separately, because a straight line passes through short
    capsules, which do not occur in a decoder's training.

    Args:
        start: `[D]` first latent.
        end: `[D]` last latent.
        steps: Number of latents to return.

    Returns:
        `[steps, D]` latents.
    """
    check_shape("start", start, "D")
    check_shape("end", end, "D", D=len(start))
    fractions = torch.linspace(0, 1, check_positive("steps", steps)).to(start)[:, None]
    direction = functional.normalize(start.lerp(end, fractions), dim=1)
    return direction * start.norm().lerp(end.norm(), fractions)


def perturb(latent: Tensor, limit: float = 0.3) -> Tensor:
    """Add uniform noise to one random element of each latent.

    Args:
        latent: `[B, D]`.
        limit: Maximum absolute change, as a fraction of the latent's length.

    Returns:
        `[B, D]` latents.
    """
    check_shape("latent", latent, "B D")
    lengths = latent.norm(dim=1, keepdim=True)
    dims = torch.randint(latent.shape[1], lengths.shape, device=latent.device)
    return latent.scatter_add(1, dims, limit * lengths * (2 * torch.rand_like(lengths) - 1))
