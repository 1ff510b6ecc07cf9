"""A layer that routes a sliding window of children."""

from torch import Tensor, nn
from torch.nn import functional

from caps_plugins.capsules import Capsules
from caps_plugins.checks import check_positive, check_shape
from caps_plugins.routing import RoutingSpec, create_routing


class CapsuleConv2d(nn.Module):
    """Routes each window of a capsule grid separately, with weights shared by all windows.

    Args:
        in_caps: Number of children at each position.
        in_dim: Pose size of a child.
        out_caps: Number of parents at each position.
        out_dim: Pose size of a parent.
        kernel_size: Height and width of a window.
        stride: Step between windows.
        padding: Border width of children whose pose and activation are 0.
        routing: A routing name, or a config such as `dict(type="dynamic", iterations=2)`.
    """

    def __init__(
        self,
        in_caps: int,
        in_dim: int,
        out_caps: int,
        out_dim: int,
        kernel_size: int = 3,
        stride: int = 1,
        padding: int = 0,
        routing: RoutingSpec = "dynamic",
    ) -> None:
        super().__init__()
        self.in_caps = check_positive("in_caps", in_caps)
        self.kernel_size = check_positive("kernel_size", kernel_size)
        self.stride, self.padding = check_positive("stride", stride), padding
        self.routing = create_routing(routing, kernel_size**2 * in_caps, in_dim, out_caps, out_dim)

    def forward(self, capsules: Capsules) -> Capsules:
        """Map `[B, H, W, in_caps, in_dim]` capsules to `[B, H', W', out_caps, out_dim]`."""
        return self.routing(self._extract_windows(capsules))

    def coupling(self, capsules: Capsules) -> Tensor:
        """Return `[B, H', W', kernel_size² * in_caps, out_caps]` couplings, in row-major order.

        Args:
            capsules: `[B, H, W, in_caps, in_dim]` children.
        """
        return self.routing.coupling(self._extract_windows(capsules))

    def _extract_windows(self, capsules: Capsules) -> Capsules:
        check_shape(
            "capsules.pose", capsules.pose, "B H W N D", N=self.in_caps, D=self.routing.in_dim
        )
        if min(capsules.pose.shape[1:3]) + 2 * self.padding < self.kernel_size:
            raise ValueError(
                f"The padded H and W must be at least kernel_size={self.kernel_size}, got"
                f" {list(capsules.pose.shape[1:3])}. Add padding, or use a smaller kernel."
            )
        return Capsules(
            self._unfold(capsules.pose), self._unfold(capsules.activation[..., None])[..., 0]
        )

    def _unfold(self, grid: Tensor) -> Tensor:
        grid = functional.pad(grid, (0, 0, 0, 0, *[self.padding] * 4))
        grid = grid.unfold(1, self.kernel_size, self.stride).unfold(
            2, self.kernel_size, self.stride
        )
        return grid.permute(0, 1, 2, 5, 6, 3, 4).flatten(3, 5)
