"""Iterative routing by agreement, on the fused ops."""

from typing import ClassVar

import torch
from torch import Tensor

from caps_plugins import ops
from caps_plugins.capsules import Capsules
from caps_plugins.checks import check_choice, check_positive
from caps_plugins.ops.backends import BACKENDS
from caps_plugins.ops.packing import make_uniform_ptr
from caps_plugins.routing.base import check_children
from caps_plugins.routing.factory import register_routing
from caps_plugins.routing.votes import VoteRouting


class AgreementRouting(VoteRouting):
    """Iteratively couples each child to the parents that its votes agree with.

    Args:
        in_caps: Number of children. `None` shares one transform among any number of them.
        in_dim: Pose size of a child.
        out_caps: Number of parents.
        out_dim: Pose size of a parent.
        iterations: Number of routing iterations. With 1, every coupling is uniform.
        backend: `"auto"`, `"torch"`, `"chunked"`, `"numba"` or `"triton"`.
    """

    agreement: ClassVar[str]
    uses_random_numbers = False

    def __init__(
        self,
        in_caps: int | None,
        in_dim: int,
        out_caps: int,
        out_dim: int,
        *,
        iterations: int = 3,
        backend: str = "auto",
    ) -> None:
        super().__init__(in_caps, in_dim, out_caps, out_dim)
        check_choice("backend", backend, BACKENDS)
        self.iterations = check_positive("iterations", iterations)
        self.backend = backend

    def route(self, votes: Tensor, activation: Tensor, scale: float) -> Capsules:
        """Combine votes into `[B, M, D]` parent capsules.

        Args:
            votes: `[B, N, M, D]` prediction of each parent by each child.
            activation: `[B, N]` activations of the children.
            scale: Factor for each sum over the children.
        """
        del activation  # The activation of a vector capsule is its length.
        pose = ops.route(votes, self.agreement, self.iterations, self.backend, scale=scale)
        return Capsules.from_vectors(pose)

    def forward(self, capsules: Capsules) -> Capsules:
        """Route `capsules`, `[B, *S, N, in_dim]`, to `[B, *S, out_caps, out_dim]` parents."""
        if self.in_caps is not None and self.backend == "torch":
            return super().forward(capsules)  # The reference needs votes, built in slices.
        check_children(*capsules, self.in_caps, self.in_dim)
        x = capsules.pose.flatten(0, -3)
        options = self.agreement, self.iterations, self.backend
        scale = self.get_sum_scale(x.shape[1])
        if self.in_caps is None:
            pose = ops.route_points(
                x.flatten(0, 1), self.weight, self.bias, make_uniform_ptr(x), *options, scale=scale
            )
        else:
            pose = ops.route_linear(x, self.weight, *options, scale=scale)
        return Capsules.from_vectors(pose.unflatten(0, capsules.pose.shape[:-2]))

    def forward_packed(self, capsules: Capsules, ptr: Tensor, reference_caps: int) -> Capsules:
        """Route packed sets to `[B, out_caps, out_dim]` parents, 0 for an empty set.

        Args:
            capsules: `[T, in_dim]` children of all sets.
            ptr: `[B + 1]` row offsets of the sets.
            reference_caps: Sums over a set are scaled to this number of children.
        """
        operands, scale = self._make_packed_operands(capsules, ptr, reference_caps)
        return Capsules.from_vectors(ops.route_points(*operands, self.backend, scale=scale))

    def coupling(self, capsules: Capsules) -> Tensor:
        """Return the `[B, *S, N, M]` fraction of each child that is routed to each parent."""
        check_children(*capsules, self.in_caps, self.in_dim)
        votes = self.votes(capsules.pose.flatten(0, -3))
        scale = self.get_sum_scale(votes.shape[1])
        coupling = ops.route_coupling(votes, self.agreement, self.iterations, scale=scale)
        return coupling.unflatten(0, capsules.pose.shape[:-2])

    def compute_packed_coupling(
        self, capsules: Capsules, ptr: Tensor, reference_caps: int
    ) -> Tensor:
        """Return the `[T, M]` couplings of `forward_packed`.

        Args:
            capsules: `[T, in_dim]` children of all sets.
            ptr: `[B + 1]` row offsets of the sets.
            reference_caps: Sums over a set are scaled to this number of children.
        """
        operands, scale = self._make_packed_operands(capsules, ptr, reference_caps)
        return ops.point_coupling(*operands, scale=scale)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, iterations={self.iterations}"

    def _make_packed_operands(
        self, capsules: Capsules, ptr: Tensor, reference_caps: int
    ) -> tuple[tuple[Tensor, Tensor, Tensor, Tensor, str, int], Tensor]:
        if self.in_caps is not None:
            raise ValueError(f"Packed sets require in_caps=None, got in_caps={self.in_caps}.")
        sizes = (ptr[1:] - ptr[:-1]).clamp_min(1)
        scale = reference_caps / sizes.to(torch.promote_types(self.weight.dtype, torch.float32))
        return (capsules.pose, self.weight, self.bias, ptr, self.agreement, self.iterations), scale


@register_routing("dynamic")
class DynamicRouting(AgreementRouting):
    """Routing by the dot product of vote and parent (Sabour et al. 2017).

    Its keyword arguments are `iterations` and `backend`.

    Args:
        in_caps: Number of children. `None` shares one transform among any number of them.
        in_dim: Pose size of a child.
        out_caps: Number of parents.
        out_dim: Pose size of a parent.
    """

    agreement = "dot"


@register_routing("euclidean")
class EuclideanRouting(AgreementRouting):
    """Routing by the squared distance between vote and parent (PointCaps, Algorithm 1).

    Its keyword arguments are `iterations` and `backend`.

    Args:
        in_caps: Number of children. `None` shares one transform among any number of them.
        in_dim: Pose size of a child.
        out_caps: Number of parents.
        out_dim: Pose size of a parent.
    """

    agreement = "euclidean"
