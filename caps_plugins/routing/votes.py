"""Routings in which each child votes for each parent."""

import math
from abc import abstractmethod
from typing import ClassVar

import torch
from torch import Tensor, nn

from caps_plugins.capsules import Capsules
from caps_plugins.ops.routing.reference import compute_linear_votes, compute_point_votes
from caps_plugins.routing.base import Routing, check_children

# With more children per parent than this, one Adam step at 1e-3 saturates every length.
MAX_CHILDREN_SUMMED = 128


class VoteRouting(Routing):
    """A routing that owns the vote weights. Subclasses write `route`.

    With `in_caps`, each child has separate matrices (Sabour et al. 2017). With `None`, all children
    share them, followed by a bias and a swish (PointCaps, 3.1.1).

    Args:
        in_caps: Number of children. `None` shares one transform among any number of them.
        in_dim: Pose size of a child.
        out_caps: Number of parents.
        out_dim: Pose size of a parent.

    Attributes:
        learns_per_parent: Whether `route` has parameters that fix the number of parents.
    """

    learns_per_parent: ClassVar[bool] = False

    def __init__(self, in_caps: int | None, in_dim: int, out_caps: int, out_dim: int) -> None:
        super().__init__(in_caps, in_dim, out_caps, out_dim)
        child_axis = () if in_caps is None else (in_caps,)
        self.weight = nn.Parameter(torch.empty(*child_axis, out_caps, out_dim, in_dim))
        if in_caps is None:
            self.bias = nn.Parameter(torch.empty(out_caps, out_dim))
        VoteRouting.reset_parameters(self)  # A subclass's parameters do not exist yet.

    def reset_parameters(self) -> None:
        """Initialize the weights so that children of length 1 give unsaturated parents."""
        vote_length = 1.0
        if self.in_caps is None:
            nn.init.zeros_(self.bias)
        else:
            # N independent votes, each coupled by 1 / M, sum to sqrt(N) / M vote lengths. Each
            # also agrees with its term of that sum, a feedback of N / (M D) squared vote lengths.
            per_parent = self.get_sum_scale(self.in_caps) * self.in_caps / self.out_caps
            growth, feedback = per_parent / math.sqrt(self.in_caps), per_parent / self.out_dim
            vote_length = 0.7 / max(1.0, growth, math.sqrt(feedback))
        nn.init.normal_(self.weight, std=vote_length / math.sqrt(self.out_dim))

    @abstractmethod
    def route(self, votes: Tensor, activation: Tensor, scale: float) -> Capsules:
        """Combine votes into `[B, M, D]` parent capsules.

        Args:
            votes: `[B, N, M, D]` prediction of each parent by each child.
            activation: `[B, N]` activations of the children.
            scale: Factor for each sum over the children.
        """

    def votes(self, pose: Tensor) -> Tensor:
        """Compute the `[B, N, M, D]` votes of `pose`, `[B, N, in_dim]`."""
        if self.in_caps is None:
            return compute_point_votes(pose, self.weight, self.bias)
        return compute_linear_votes(pose, self.weight)

    def get_sum_scale(self, child_count: int) -> float:
        """Return the factor for a sum over `child_count` children.

        Shared votes are averaged. Other votes are summed, scaled to at most 128 per parent.
        """
        per_parent = max(1, child_count) / self.out_caps
        return (
            1 / per_parent if self.in_caps is None else min(1.0, MAX_CHILDREN_SUMMED / per_parent)
        )

    def forward(self, capsules: Capsules) -> Capsules:
        """Route `capsules`, `[B, *S, N, in_dim]`, to `[B, *S, out_caps, out_dim]` parents."""
        check_children(*capsules, self.in_caps, self.in_dim)
        return self._route_scaled(capsules, self.get_sum_scale(capsules.pose.shape[-2]))

    def route_sets(self, capsules: Capsules, reference_caps: int) -> Capsules:
        """Route `capsules`, `[B, N, in_dim]`, with sums scaled to `reference_caps` children."""
        return self._route_scaled(capsules, reference_caps / capsules.pose.shape[-2])

    def _route_scaled(self, capsules: Capsules, scale: float) -> Capsules:
        def route(pose: Tensor, activation: Tensor) -> Capsules:
            return self.route(self.votes(pose), activation, scale)

        return self.route_in_slices(route, capsules)
