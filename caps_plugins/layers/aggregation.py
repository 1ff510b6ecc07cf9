"""Routing as a PyG aggregation."""

from torch import Tensor
from torch_geometric.nn.aggr import Aggregation
from torch_geometric.nn.inits import reset

from caps_plugins.checks import check_shape
from caps_plugins.layers.point import PointCapA
from caps_plugins.ops.packing import pack_rows
from caps_plugins.routing import RoutingSpec


class CapsuleAggregation(Aggregation):
    """A PyG aggregation that routes the rows of each set to capsules instead of pooling them.

    Args:
        in_channels: Channels of a row.
        out_caps: Number of capsules per set.
        out_dim: Pose size of a capsule.
        routing: A routing name, or a config such as `dict(type="dynamic", iterations=2)`.
        reference_points: Sums over a set are scaled to this row count. By default, `out_caps`.
    """

    def __init__(
        self,
        in_channels: int,
        out_caps: int,
        out_dim: int,
        routing: RoutingSpec = "euclidean",
        *,
        reference_points: int | None = None,
    ) -> None:
        super().__init__()
        self.in_channels, self.out_channels = in_channels, out_caps * out_dim
        self.parts = PointCapA(
            in_channels, out_caps, out_dim, routing, reference_points=reference_points
        )

    def reset_parameters(self) -> None:
        """Reinitialize the routing's weights."""
        reset(self.parts)

    def forward(
        self,
        x: Tensor,
        index: Tensor | None = None,
        ptr: Tensor | None = None,
        dim_size: int | None = None,
        dim: int = -2,
    ) -> Tensor:
        """Aggregate rows to `[B, out_caps * out_dim]`. An empty set gives zeros.

        Args:
            x: `[T, in_channels]` rows.
            index: `[T]` set index of each row, in any order.
            ptr: `[B + 1]` row offsets of contiguous sets, as an alternative to `index`.
            dim_size: Number of sets `B`.
            dim: The row axis, which must be 0 or -2.
        """
        check_shape("x", x, "T C", C=self.in_channels)
        self.assert_two_dimensional_input(x, dim)
        if ptr is None:
            order, ptr = pack_rows(x, index, dim_size)
            x = x if order is None else x[order]
        return self.parts(x, ptr).pose.flatten(1)

    def __repr__(self) -> str:
        return f"CapsuleAggregation({self.parts.routing})"
