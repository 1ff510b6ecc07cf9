"""Self-routing (Hahn, Pyeon and Kim 2019)."""

import math

import torch
from torch import Tensor, nn

from caps_plugins.capsules import Capsules
from caps_plugins.ops.precision import upcast
from caps_plugins.routing.base import Routing, check_children
from caps_plugins.routing.factory import register_routing
from caps_plugins.routing.packed import PackedSets, can_group_by_size


@register_routing("self")
class SelfRouting(Routing):
    """A routing without iterations, in which each child predicts its couplings.

    A parent's pose is the mean of its votes, weighted by coupling and activation. Its activation is
    its fraction of the children's total. Votes are linear, so poses are averaged first and no votes
    are materialized.

    Args:
        in_caps: Number of children. `None` shares one transform among any number of them.
        in_dim: Pose size of a child.
        out_caps: Number of parents.
        out_dim: Pose size of a parent.
    """

    uses_random_numbers = False

    def __init__(self, in_caps: int | None, in_dim: int, out_caps: int, out_dim: int) -> None:
        super().__init__(in_caps, in_dim, out_caps, out_dim)
        self.route_weight = nn.Parameter(torch.empty(in_caps or 1, out_caps, in_dim))
        self.route_bias = nn.Parameter(torch.empty(in_caps or 1, out_caps))
        self.weight = nn.Parameter(torch.empty(out_caps, in_caps or 1, in_dim, out_dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialize the weights so that a vote has about its child's length."""
        nn.init.normal_(self.route_weight, std=1 / math.sqrt(self.in_dim))
        nn.init.zeros_(self.route_bias)
        nn.init.normal_(self.weight, std=1 / math.sqrt(self.out_dim))

    def forward(self, capsules: Capsules) -> Capsules:
        """Route `capsules`, `[B, *S, N, in_dim]`, to `[B, *S, out_caps, out_dim]` parents."""
        check_children(*capsules, self.in_caps, self.in_dim)
        return self.route_in_slices(self._route_slice, capsules)

    def coupling(self, capsules: Capsules) -> Tensor:
        """Return the `[B, *S, N, M]` couplings of the child `capsules`, `[B, *S, N, in_dim]`."""
        check_children(*capsules, self.in_caps, self.in_dim)
        coupling = self._compute_coupling(capsules.pose.flatten(0, -3)).permute(1, 2, 0)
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
        pose, activation = capsules
        sets = PackedSets(ptr, pose.shape[0])
        assigned = self._compute_coupling(pose[None])[:, 0].T * activation[:, None]  # [T, M]
        mass = sets.sum_rows(assigned)
        weighted = sets.sum_rows(assigned[..., None] * pose[:, None])  # [B, M, C]
        mean = (weighted / mass.clamp_min(1e-12)[..., None]).to(pose.dtype)
        new_pose = torch.einsum("bmc,mcd->bmd", mean, self.weight[:, 0])
        new_activation = mass / mass.sum(dim=1, keepdim=True).clamp_min(1e-12)
        return Capsules(new_pose, new_activation.to(new_pose.dtype))

    def compute_packed_coupling(
        self, capsules: Capsules, ptr: Tensor, reference_caps: int
    ) -> Tensor:
        """Return the `[T, M]` couplings of `forward_packed`.

        Args:
            capsules: `[T, in_dim]` children of all sets.
            ptr: `[B + 1]` row offsets of the sets.
            reference_caps: Sums over a set are scaled to this number of children.
        """
        if self.in_caps is not None:
            return super().compute_packed_coupling(capsules, ptr, reference_caps)
        return self._compute_coupling(capsules.pose[None])[:, 0].T.to(capsules.pose.dtype)

    def _compute_coupling(self, pose: Tensor) -> Tensor:
        """Return `[M, B, N]` couplings. This layout vectorizes the softmax over `B * N`."""
        logits = torch.einsum("bnc,nmc->mbn", pose, self.route_weight)
        return upcast(logits + self.route_bias.T[:, None]).contiguous().softmax(dim=0)

    def _route_slice(self, pose: Tensor, activation: Tensor) -> Capsules:
        assigned = self._compute_coupling(pose) * activation
        mass = assigned.sum(dim=2, keepdim=True)
        weights = (assigned / mass.clamp_min(1e-12)).to(pose.dtype)
        if self.in_caps is None:
            weighted = (weights.transpose(0, 1) @ pose).transpose(0, 1)
        else:
            weighted = (weights[..., None] * pose).flatten(2)  # [M, B, N * C]
        new_pose = (weighted @ self.weight.flatten(1, 2)).transpose(0, 1)
        new_activation = mass[..., 0] / mass.sum(dim=(0, 2)).clamp_min(1e-12)
        return Capsules(new_pose, new_activation.T.to(new_pose.dtype))
