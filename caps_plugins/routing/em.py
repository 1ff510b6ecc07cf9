"""EM routing (Hinton, Sabour and Frosst 2018)."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from caps_plugins.capsules import Capsules
from caps_plugins.checks import check_positive
from caps_plugins.ops.em_statistics.api import compute_moments, evaluate_quadratic
from caps_plugins.ops.packing import has_points
from caps_plugins.ops.precision import upcast
from caps_plugins.ops.routing.reference import compute_linear_votes
from caps_plugins.routing.base import check_children
from caps_plugins.routing.factory import register_routing
from caps_plugins.routing.packed import PackedSets, can_group_by_size
from caps_plugins.routing.votes import VoteRouting


@register_routing("em")
class EMRouting(VoteRouting):
    """Fits a Gaussian to each parent's votes, and activates the parents whose votes cluster.

    If `in_caps` is set and `in_dim == out_dim` is a square number, poses are matrices and a vote is
    a matrix product, as in the paper. Otherwise votes are those of `VoteRouting`.

    Args:
        in_caps: Number of children. `None` shares one transform among any number of them.
        in_dim: Pose size of a child.
        out_caps: Number of parents.
        out_dim: Pose size of a parent.
        iterations: Number of EM iterations.
        inverse_temperature: Multiplied by `1 - 0.95**t` in iteration `t`. `None` uses `M / N`,
            which keeps activations trainable at any size. The authors used 0.01.
        min_variance: Added to each variance, so that a parent cannot collapse onto one child.
    """

    learns_per_parent = True
    uses_random_numbers = False

    def __init__(
        self,
        in_caps: int | None,
        in_dim: int,
        out_caps: int,
        out_dim: int,
        *,
        iterations: int = 3,
        inverse_temperature: float | None = None,
        min_variance: float = 0.01,
    ) -> None:
        super().__init__(in_caps, in_dim, out_caps, out_dim)
        self.iterations = check_positive("iterations", iterations)
        self.inverse_temperature, self.min_variance = inverse_temperature, min_variance
        side = math.isqrt(in_dim)
        self.side = side if in_caps and in_dim == out_dim == side * side else 0
        if in_caps and self.side:
            self.weight = nn.Parameter(torch.empty(in_caps, out_caps, side, side))
        self.beta_u = nn.Parameter(torch.empty(out_caps))
        self.beta_a = nn.Parameter(torch.empty(out_caps))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialize votes with a variance near `min_variance`, so that couplings start soft."""
        super().reset_parameters()
        variance = max(self.min_variance, 1e-4)
        swish_slope = 1.0 if self.in_caps else 0.5
        nn.init.normal_(self.weight, std=math.sqrt(variance * (self.side or 1)) / swish_slope)
        nn.init.constant_(self.beta_u, -0.5 * math.log(1.5 * variance))  # Costs start near 0.
        nn.init.zeros_(self.beta_a)

    def votes(self, pose: Tensor) -> Tensor:
        """Compute the `[B, N, M, D]` votes of `pose`, `[B, N, in_dim]`."""
        if not self.side:
            return super().votes(pose)
        # One block-diagonal matrix per vote takes more FLOPs, but avoids many small products.
        identity = torch.eye(self.side, dtype=self.weight.dtype, device=self.weight.device)
        blocks = identity[:, None, :, None] * self.weight.mT[:, :, None, :, None]
        return compute_linear_votes(pose, blocks.flatten(4).flatten(2, 3))

    def route(self, votes: Tensor, activation: Tensor, scale: float) -> Capsules:
        """Combine votes into `[B, M, D]` parent capsules.

        Args:
            votes: `[B, N, M, D]` prediction of each parent by each child.
            activation: `[B, N]` activations of the children.
            scale: Factor for each sum over the children.
        """
        del scale  # Poses are means, and the temperature scales the costs.
        pose, new_activation, _ = self._fit_gaussians(votes, activation)
        return Capsules(pose.to(votes.dtype), new_activation.to(votes.dtype))

    def coupling(self, capsules: Capsules) -> Tensor:
        """Return the `[B, *S, N, M]` couplings of the child `capsules`, `[B, *S, N, in_dim]`."""
        check_children(*capsules, self.in_caps, self.in_dim)
        votes = self.votes(capsules.pose.flatten(0, -3))
        coupling = self._fit_gaussians(votes, capsules.activation.flatten(0, -2))[2]
        return coupling.unflatten(0, capsules.pose.shape[:-2])

    def forward_packed(self, capsules: Capsules, ptr: Tensor, reference_caps: int) -> Capsules:
        """Route packed sets to `[B, out_caps, out_dim]` parents, 0 for an empty set.

        Args:
            capsules: `[T, in_dim]` children of all sets.
            ptr: `[B + 1]` row offsets of the sets.
            reference_caps: Sums over a set are scaled to this number of children.
        """
        if self.in_caps is not None or can_group_by_size(ptr):
            return super().forward_packed(capsules, ptr, reference_caps)
        sets = PackedSets(ptr, capsules.pose.shape[0])
        votes = self.votes(capsules.pose[:, None])
        pose, activation, _ = self._fit_gaussians(votes, capsules.activation[:, None], sets)
        return Capsules(pose.to(votes.dtype), (activation * has_points(ptr)).to(votes.dtype))

    def compute_packed_coupling(
        self, capsules: Capsules, ptr: Tensor, reference_caps: int
    ) -> Tensor:
        """Return the `[T, M]` couplings of `forward_packed`.

        Args:
            capsules: `[T, in_dim]` children of all sets.
            ptr: `[B + 1]` row offsets of the sets.
            reference_caps: Sums over a set are scaled to this number of children.
        """
        if self.in_caps is not None or can_group_by_size(ptr):
            return super().compute_packed_coupling(capsules, ptr, reference_caps)
        sets = PackedSets(ptr, capsules.pose.shape[0])
        votes = self.votes(capsules.pose[:, None])
        coupling = self._fit_gaussians(votes, capsules.activation[:, None], sets)[2]
        return coupling[:, 0].to(capsules.pose.dtype)

    def _fit_gaussians(
        self, votes: Tensor, activation: Tensor, sets: PackedSets | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Run Procedure 1, and return the means, the activations and the couplings.

        With `sets`, `votes` is `[T, 1, M, D]`, and statistics are summed over the rows of a set.
        """
        votes, activation = upcast(votes), upcast(activation)
        row_count, child_count, caps, dim = votes.shape
        reduce: Callable[[Tensor], Tensor]
        broadcast: Callable[[Tensor], Tensor]
        if sets is None:
            reduce = broadcast = _return_unchanged
            default_temperature: Any = caps / max(1, child_count)
        else:
            reduce, broadcast = sets.sum_rows, sets.broadcast_to_rows
            default_temperature = caps / sets.sizes.clamp_min(1).to(votes.dtype)[:, None]
        inverse_temperature = self.inverse_temperature or default_temperature
        origin = votes.new_zeros(row_count, caps, dim)
        coupling = votes.new_full((row_count, child_count, caps), 1 / caps)
        for iteration in range(1, self.iterations + 1):
            assigned = coupling * activation[..., None]
            mass = reduce(assigned.sum(dim=1))
            weights = assigned / broadcast(mass.clamp_min(1e-12))[:, None]
            center = reduce(compute_moments(votes.detach(), origin, weights.detach())[0])
            row_center = broadcast(center)
            # The offset from the detached mean is 0, but it propagates the mean's gradient.
            offset, second_moment = map(reduce, compute_moments(votes, row_center, weights))
            variance = second_moment - offset.square() + self.min_variance
            log_std = 0.5 * variance.log().sum(dim=2)
            cost = (dim * self.beta_u + log_std) * mass
            logit = inverse_temperature * (1 - 0.95**iteration) * (self.beta_a - cost)
            if iteration < self.iterations:
                log_prior = broadcast(functional.logsigmoid(logit) - log_std)
                coefficients = broadcast(offset / variance), broadcast(-0.5 / variance)
                log_likelihood = evaluate_quadratic(votes, row_center, *coefficients)
                coupling = (log_prior[:, None] + log_likelihood).softmax(dim=2)
        return center + offset, logit.sigmoid(), coupling


def _return_unchanged(tensor: Tensor, /) -> Tensor:
    return tensor
