"""Inputs for benchmarks, and the papers' equations as baselines."""

import torch
from torch import Tensor

from caps_plugins.ops.routing import reference


def make_point_inputs(
    sizes: list[int],
    channels: int,
    caps: int,
    dim: int,
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return `route_points`' four tensors for clouds of `sizes`, with votes of a length near 1."""
    weight = torch.randn(caps, dim, channels) * 2 / (channels * dim) ** 0.5
    tensors = torch.randn(sum(sizes), channels), weight, 0.1 * torch.randn(caps, dim)
    x, weight, bias = (tensor.to(device, dtype).requires_grad_() for tensor in tensors)
    return x, weight, bias, torch.tensor([0, *sizes], device=device).cumsum(0)


def make_surface_clouds(
    cloud_count: int, point_count: int, device: str | torch.device = "cpu"
) -> tuple[Tensor, Tensor]:
    """Return a noisy prediction and its target, `[B, P, 3]`. They lie on a surface, as scans do."""
    points = torch.randn(2, cloud_count, point_count, 3, device=device)
    x, y = torch.nn.functional.normalize(points, dim=-1)
    return (x + 0.01 * torch.randn_like(x)).requires_grad_(), y


def route_by_equations(votes: Tensor, agreement: str = "euclidean") -> Tensor:
    """Run three routing iterations on `[B, N, M, D]`."""
    return reference.route(votes, votes.new_ones(votes.shape[0], dtype=torch.float32), agreement, 3)


def route_points_by_equations(x: Tensor, weight: Tensor, bias: Tensor, ptr: Tensor) -> Tensor:
    """Run `route_points` on clouds of one size, which spares the equations any indexing."""
    clouds = x.unflatten(0, (ptr.shape[0] - 1, -1))
    return route_by_equations(reference.compute_point_votes(clouds, weight, bias))


def route_linear_by_equations(x: Tensor, weight: Tensor) -> Tensor:
    """Run `route_linear` on materialized votes."""
    return route_by_equations(reference.compute_linear_votes(x, weight), "dot")


def compute_cdist_chamfer(x: Tensor, y: Tensor) -> Tensor:
    """Return the Chamfer distance as it is usually written in plain PyTorch."""
    distances = torch.cdist(x, y)
    return distances.min(dim=2).values.square().mean() + distances.min(dim=1).values.square().mean()
