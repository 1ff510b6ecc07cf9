"""A classification head for any backbone."""

from torch import Tensor, nn
from torch.nn import functional

from caps_plugins.capsules import Capsules
from caps_plugins.checks import check_positive, check_shape
from caps_plugins.layers.dense import CapsuleLinear
from caps_plugins.layers.primary import PrimaryCapsules
from caps_plugins.routing import RoutingSpec


class CapsuleHead(nn.Module):
    """Maps backbone features to class capsules, whose activations are the class scores.

    Args:
        in_channels: Channels of the features.
        num_classes: Number of classes.
        routing: A routing name, or a config such as `dict(type="dynamic", iterations=2)`.
        grid: Features are pooled to `grid x grid` positions, so that any image size works.
        caps: Number of primary capsules at each position.
        dim: Pose size of a primary capsule.
        class_dim: Pose size of a class capsule.
    """

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        routing: RoutingSpec = "dynamic",
        *,
        grid: int = 2,
        caps: int = 32,
        dim: int = 8,
        class_dim: int = 16,
    ) -> None:
        super().__init__()
        self.in_channels, self.grid = in_channels, check_positive("grid", grid)
        self.primary = PrimaryCapsules(in_channels, caps, dim, activation="squash")
        self.classes = CapsuleLinear(grid * grid * caps, dim, num_classes, class_dim, routing)

    def forward(self, features: Tensor) -> Capsules:
        """Map `[B, C, H, W]` features or `[B, L, C]` tokens to `[B, K, class_dim]` capsules."""
        if features.dim() == 3:
            check_shape("features", features, "B L C", C=self.in_channels)
            pooled = functional.adaptive_avg_pool1d(features.mT, self.grid**2)[..., None]
        else:
            check_shape("features", features, "B C H W", C=self.in_channels)
            pooled = functional.adaptive_avg_pool2d(features, self.grid)
        # Feature scales vary between backbones. GroupNorm crashes torch 2.11 on frozen features.
        pose, activation = self.primary(functional.layer_norm(pooled, pooled.shape[1:]))
        return self.classes(Capsules(pose.flatten(1, 3), activation.flatten(1)))
