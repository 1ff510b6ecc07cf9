"""PointCaps' three capsule layers (Sections 3.1.1, 3.2.1 and 3.2.2)."""

import torch
from torch import Tensor, nn

from caps_plugins.capsules import Capsules
from caps_plugins.checks import check_positive, check_shape
from caps_plugins.ops import squash
from caps_plugins.routing import RoutingSpec, VoteRouting, create_routing


class PointCapA(nn.Module):
    """Routes the points of each cloud to part capsules.

    Args:
        in_dim: Channels of a point.
        out_caps: Number of parts.
        out_dim: Pose size of a part.
        routing: A routing name, or a config such as `dict(type="dynamic", iterations=2)`.
        reference_points: Sums over a cloud are scaled to this point count, so that results do not
            depend on density. At this count the layer equals the paper's. `None` uses `out_caps`,
            which makes a part the mean of its points' votes.
    """

    def __init__(
        self,
        in_dim: int,
        out_caps: int,
        out_dim: int,
        routing: RoutingSpec = "euclidean",
        *,
        reference_points: int | None = None,
    ) -> None:
        super().__init__()
        self.routing = create_routing(routing, None, in_dim, out_caps, out_dim)
        count = out_caps if reference_points is None else reference_points
        self.reference_points = check_positive("reference_points", count)

    def forward(self, x: Tensor, ptr: Tensor) -> Capsules:
        """Compute the `[B, out_caps, out_dim]` part capsules.

        Args:
            x: `[T, in_dim]` packed point features.
            ptr: `[B + 1]` row offsets. Cloud `b` is `x[ptr[b]:ptr[b + 1]]`.
        """
        return self.routing.forward_packed(self._make_children(x), ptr, self.reference_points)

    def coupling(self, x: Tensor, ptr: Tensor) -> Tensor:
        """Return the `[T, out_caps]` couplings of `x`, `[T, in_dim]`, with row offsets `ptr`."""
        return self.routing.compute_packed_coupling(
            self._make_children(x), ptr, self.reference_points
        )

    def _make_children(self, x: Tensor) -> Capsules:
        check_shape("x", x, "T C", C=self.routing.in_dim)
        return Capsules(x, x.new_ones(x.shape[0]))  # Every point is present.


class PointCapB(nn.Module):
    """Routes the property capsules of `E` entities jointly.

    As in DeepCaps, the capsules of one type form one child, whose softmax covers the parents of all
    entities. Sums are scaled to be means under uniform couplings. The paper's sums are `E` times
    shorter, and vanish in the squash.

    Args:
        in_dim: Pose size of a child.
        out_caps: Number of parents per entity.
        out_dim: Pose size of a parent.
        routing: Name or config of a `VoteRouting` without per-parent parameters.
    """

    def __init__(
        self, in_dim: int, out_caps: int, out_dim: int, routing: RoutingSpec = "dynamic"
    ) -> None:
        super().__init__()
        module = create_routing(routing, None, in_dim, out_caps, out_dim)
        if not isinstance(module, VoteRouting) or module.learns_per_parent:
            raise ValueError(
                "PointCapB routes to the parents of any number of entities, which"
                f" {type(module).__name__} cannot do. Use 'dynamic' or 'euclidean'."
            )
        self.routing = module

    def forward(self, capsules: Capsules) -> Capsules:
        """Map `[B, E, N, in_dim]` capsules to `[B, E, out_caps, out_dim]` capsules."""
        check_shape("capsules.pose", capsules.pose, "B E N D", D=self.routing.in_dim)
        entity_count, child_count = capsules.pose.shape[1:3]
        votes = self.routing.votes(capsules.pose.transpose(1, 2)).flatten(2, 3)  # [B, N, E * M, D]
        scale = votes.shape[2] / child_count
        parents = self.routing.route(votes, capsules.activation.mean(dim=1), scale)
        return Capsules(*(tensor.unflatten(1, (entity_count, -1)) for tensor in parents))


class PointCapC(nn.Module):
    """Applies one linear map and a squash to the capsules of each entity.

    Args:
        in_caps: Number of children.
        in_dim: Pose size of a child.
        out_caps: Number of parents.
        out_dim: Pose size of a parent.
    """

    def __init__(self, in_caps: int, in_dim: int, out_caps: int, out_dim: int) -> None:
        super().__init__()
        self.in_caps, self.in_dim, self.out_caps = in_caps, in_dim, out_caps
        self.weight = nn.Parameter(torch.empty(out_caps * out_dim, in_caps * in_dim))
        self.bias = nn.Parameter(torch.empty(out_caps * out_dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialize the weights so that children of length 1 give vectors of length 1."""
        out_dim = self.weight.shape[0] // self.out_caps
        nn.init.normal_(self.weight, std=(self.in_caps * out_dim) ** -0.5)
        nn.init.zeros_(self.bias)

    def forward(self, capsules: Capsules) -> Capsules:
        """Map `[B, E, in_caps, in_dim]` capsules to `[B, E, out_caps, out_dim]` capsules."""
        check_shape("capsules.pose", capsules.pose, "B E N D", N=self.in_caps, D=self.in_dim)
        vectors = nn.functional.linear(capsules.pose.flatten(2), self.weight, self.bias)
        return Capsules.from_vectors(squash(vectors.unflatten(2, (self.out_caps, -1))))
