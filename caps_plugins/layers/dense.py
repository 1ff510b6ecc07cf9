"""Layers in which every parent sees every child."""

from torch import Tensor, nn

from caps_plugins.capsules import Capsules
from caps_plugins.layers.replacement import match_module_state
from caps_plugins.routing import RoutingSpec, create_routing


class CapsuleLinear(nn.Module):
    """Routes all children at a position to all parents at that position.

    Args:
        in_caps: Number of children. `None` shares one transform among any number of them.
        in_dim: Pose size of a child.
        out_caps: Number of parents.
        out_dim: Pose size of a parent.
        routing: A routing name, or a config such as `dict(type="dynamic", iterations=2)`.
    """

    def __init__(
        self,
        in_caps: int | None,
        in_dim: int,
        out_caps: int,
        out_dim: int,
        routing: RoutingSpec = "dynamic",
    ) -> None:
        super().__init__()
        self.routing = create_routing(routing, in_caps, in_dim, out_caps, out_dim)
        self.routing_spec = routing

    def reset_parents(self, out_caps: int) -> None:
        """Replace the routing with a newly initialized one that has `out_caps` parents."""
        old = self.routing
        new = create_routing(self.routing_spec, old.in_caps, old.in_dim, out_caps, old.out_dim)
        self.routing = match_module_state(new, old)

    def forward(self, capsules: Capsules) -> Capsules:
        """Map `[B, *S, in_caps, in_dim]` capsules to `[B, *S, out_caps, out_dim]` capsules."""
        return self.routing(capsules)

    def coupling(self, capsules: Capsules) -> Tensor:
        """Return the `[B, *S, N, M]` couplings of the child `capsules`, `[B, *S, N, in_dim]`."""
        return self.routing.coupling(capsules)


class ClassCapsules(nn.Linear):
    """The last layer of NCaps: maps pooled capsules, `[B, C]`, to class logits, `[B, K]`.

    The paper's vote and activation convolution (Eq. 9 and 10) are consecutive linear maps, and the
    pose of a class capsule is never used, so they are one `nn.Linear` with its arguments.
    """
