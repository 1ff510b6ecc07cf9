"""The base class of routings."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from caps_plugins.capsules import Capsules
from caps_plugins.checks import check_positive, check_shape
from caps_plugins.routing.packed import group_by_size

# A batch with more vote elements is routed in slices, which the backward pass recomputes.
MAX_MATERIALIZED_VOTES = 2**25


class Routing(nn.Module, ABC):
    """Maps child capsules to parent capsules, and owns the weights. Subclasses write `forward`.

    Args:
        in_caps: Number of children. `None` shares one transform among any number of them.
        in_dim: Pose size of a child.
        out_caps: Number of parents.
        out_dim: Pose size of a parent.

    Attributes:
        uses_random_numbers: Whether recomputing a slice must restore the generator state. CUDA
            graph capture does not allow that, so deterministic routings set it to `False`.
    """

    uses_random_numbers: ClassVar[bool] = True

    def __init__(self, in_caps: int | None, in_dim: int, out_caps: int, out_dim: int) -> None:
        super().__init__()
        self.in_caps = None if in_caps is None else check_positive("in_caps", in_caps)
        self.in_dim = check_positive("in_dim", in_dim)
        self.out_caps = check_positive("out_caps", out_caps)
        self.out_dim = check_positive("out_dim", out_dim)

    @abstractmethod
    def forward(self, capsules: Capsules) -> Capsules:
        """Route `capsules`, `[B, *S, N, in_dim]`, to `[B, *S, out_caps, out_dim]` parents."""

    def coupling(self, capsules: Capsules) -> Tensor:
        """Return the `[B, *S, N, M]` fraction of each child that is routed to each parent."""
        raise NotImplementedError(f"{type(self).__name__} does not report its couplings.")

    def forward_packed(self, capsules: Capsules, ptr: Tensor, reference_caps: int) -> Capsules:
        """Route packed sets to `[B, out_caps, out_dim]` parents, 0 for an empty set.

        This default groups the sets by size, which reads `ptr` on the host.

        Args:
            capsules: `[T, in_dim]` children of all sets.
            ptr: `[B + 1]` row offsets of the sets.
            reference_caps: Sums over a set are scaled to this number of children.
        """
        set_count, buckets = ptr.shape[0] - 1, list(group_by_size(ptr))
        if not buckets:
            return Capsules.from_vectors(
                capsules.pose.new_zeros(set_count, self.out_caps, self.out_dim)
            )
        parents = [
            self.route_sets(_select_rows(capsules, rows), reference_caps) for _, rows in buckets
        ]
        sets = torch.cat([sets for sets, _ in buckets])
        columns = (torch.cat(column) for column in zip(*parents, strict=True))
        return Capsules(
            *(t.new_zeros(set_count, *t.shape[1:]).index_copy(0, sets, t) for t in columns)
        )

    def compute_packed_coupling(
        self, capsules: Capsules, ptr: Tensor, reference_caps: int
    ) -> Tensor:
        """Return the `[T, M]` couplings of `forward_packed`.

        Args:
            capsules: `[T, in_dim]` children of all sets.
            ptr: `[B + 1]` row offsets of the sets.
            reference_caps: Sums over a set are scaled to this number of children.
        """
        coupling = capsules.pose.new_zeros(capsules.pose.shape[0], self.out_caps)
        for _, rows in group_by_size(ptr):
            coupling[rows] = self.coupling(_select_rows(capsules, rows)).to(coupling.dtype)
        return coupling

    def route_sets(self, capsules: Capsules, reference_caps: int) -> Capsules:
        """Route sets of one size, `[B, N, in_dim]`, with sums scaled to `reference_caps`."""
        return self(capsules)

    def route_in_slices(
        self, route: Callable[[Tensor, Tensor], Capsules], capsules: Capsules
    ) -> Capsules:
        """Apply `route` to slices of the batch, so that the votes use bounded memory.

        Args:
            route: Maps poses, `[B, N, in_dim]`, and activations, `[B, N]`, to parents.
            capsules: `[B, *S, N, in_dim]` children.
        """
        leading = capsules.pose.shape[:-2]
        pose, activation = (tensor.flatten(0, len(leading) - 1) for tensor in capsules)
        votes_per_row = pose.shape[1] * self.out_caps * max(self.in_dim, self.out_dim)
        rows = max(1, MAX_MATERIALIZED_VOTES // max(1, votes_per_row))
        if pose.shape[0] <= rows:
            pose, activation = route(pose, activation)
        else:
            slices = zip(pose.split(rows), activation.split(rows), strict=True)
            run = partial(
                checkpoint, use_reentrant=False, preserve_rng_state=self.uses_random_numbers
            )
            parents = [run(route, *children) for children in slices]
            pose, activation = (torch.cat(column) for column in zip(*parents, strict=True))
        return Capsules(pose.unflatten(0, leading), activation.unflatten(0, leading))

    def extra_repr(self) -> str:
        return f"{self.in_caps} x {self.in_dim} -> {self.out_caps} x {self.out_dim}"


def _select_rows(capsules: Capsules, rows: Tensor) -> Capsules:
    return Capsules(capsules.pose[rows], capsules.activation[rows])


def check_children(pose: Tensor, activation: Tensor, in_caps: int | None, in_dim: int) -> None:
    """Raise ValueError unless `pose` and `activation` are valid children of a routing.

    Args:
        pose: Expected as `[B, *S, in_caps, in_dim]`.
        activation: Expected as `[B, *S, in_caps]`.
        in_caps: Expected number of children, or `None` for any.
        in_dim: Expected pose size.
    """
    check_shape("capsules.pose", pose, "... B N D", N=in_caps, D=in_dim)
    if activation.shape != pose.shape[:-1]:
        raise ValueError(
            f"capsules.activation must have shape {list(pose.shape[:-1])}, one value per capsule,"
            f" got {list(activation.shape)}."
        )
