"""Routing as the papers' equations state it. It materializes every vote and uses autograd."""

import torch
from torch import Tensor
from torch.nn import functional

from caps_plugins.ops.packing import get_cloud_index
from caps_plugins.ops.precision import upcast
from caps_plugins.ops.squash import squash


def compute_point_votes(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Map `[..., C]` to `[..., M, D]` by a pointwise convolution and swish (PointCaps, 3.1.1)."""
    projected = functional.linear(x, weight.flatten(0, 1), bias.flatten())
    return functional.silu(projected).unflatten(-1, bias.shape)


def compute_linear_votes(x: Tensor, weight: Tensor) -> Tensor:
    """Map `[B, N, C]` to `[B, N, M, D]` with one set of matrices per child (Sabour et al. 2017)."""
    return torch.einsum("bnc,nmdc->bnmd", x, weight)


def compute_packed_votes(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """Return the `[T, M, D]` votes of the tensors of `loop.Inputs`, in any vote mode."""
    if weight is None:
        return x
    if bias is None:
        return compute_linear_votes(x, weight).flatten(0, 1)
    return compute_point_votes(x, weight, bias)


def route(votes: Tensor, scale: Tensor, agreement: str, iterations: int) -> Tensor:
    """Run PointCaps' Algorithm 1, from `[B, N, M, D]` to `[B, M, D]`."""
    votes = upcast(votes)
    logits = votes.new_zeros(votes.shape[:-1])  # [B, N, M]
    for _ in range(iterations):
        coupling = logits.softmax(dim=-1)  # Eq. 1
        sums = (coupling[..., None] * votes).sum(dim=1)  # Eq. 2
        pose = squash(scale[:, None, None] * sums)  # Eq. 3
        logits = logits + _compute_agreement(votes, pose[:, None], agreement)
    return pose


def route_packed(
    votes: Tensor, ptr: Tensor, scale: Tensor, agreement: str, iterations: int
) -> Tensor:
    """Run `route` on `[T, M, D]`, the packed votes of clouds of any sizes."""
    return iterate_packed(votes, ptr, scale, agreement, iterations)[0]


def iterate_packed(
    votes: Tensor, ptr: Tensor, scale: Tensor, agreement: str, iterations: int
) -> tuple[Tensor, Tensor]:
    """Return `route_packed`'s poses, and the logits, `[T, M]`, of the next iteration."""
    votes = upcast(votes)
    cloud = get_cloud_index(ptr, 0, votes.shape[0])
    zeros = votes.new_zeros(scale.shape[0], *votes.shape[1:])
    logits = votes.new_zeros(votes.shape[:-1])  # [T, M]
    for _ in range(iterations):
        sums = zeros.index_add(0, cloud, logits.softmax(dim=-1)[..., None] * votes)
        pose = squash(scale[:, None, None] * sums)
        logits = logits + _compute_agreement(votes, pose.index_select(0, cloud), agreement)
    return pose, logits


def _compute_agreement(votes: Tensor, pose: Tensor, agreement: str) -> Tensor:
    if agreement == "euclidean":
        return -(votes - pose).square().sum(dim=-1)  # Eq. 4
    return (votes * pose).sum(dim=-1)  # Sabour et al. 2017, Procedure 1
