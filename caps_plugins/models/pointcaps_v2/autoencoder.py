"""The PointCapsV2 classifier and autoencoder."""

from typing import Any

from torch import Tensor, nn

from caps_plugins.capsules import Capsules
from caps_plugins.layers.norm import RowNorm
from caps_plugins.layers.replacement import match_module_state
from caps_plugins.models.cloud_network import CloudNetwork
from caps_plugins.models.pointcaps import PointCapsOutput
from caps_plugins.models.pointcaps_v2.backbone import Levels, PointCapsV2Backbone
from caps_plugins.models.pointcaps_v2.patches import PatchDecoder
from caps_plugins.ops.packing import has_points
from caps_plugins.ops.precision import upcast


class PointCapsV2Encoder(CloudNetwork):
    """Maps clouds to a latent and to class probabilities.

    Args:
        num_classes: Number of classes. With 0, the scores are the classifier's hidden features.
        in_channels: Number of point features besides the position, such as 3 for normals.
        head_width: Channels of the classifier's hidden layer.
        drop_rate: Dropout probability after the hidden layer.
        **backbone: Arguments of `PointCapsV2Backbone`.
    """

    def __init__(
        self,
        num_classes: int,
        in_channels: int = 0,
        *,
        head_width: int = 256,
        drop_rate: float = 0.3,
        **backbone: Any,
    ) -> None:
        super().__init__()
        self.num_classes, self.head_width = num_classes, head_width
        self.backbone = PointCapsV2Backbone(in_channels, **backbone)
        self.latent_dim = self.backbone.out_caps * self.backbone.out_dim
        self.part_norm = RowNorm(self.latent_dim)
        self.classifier = nn.Sequential(
            nn.Linear(self.latent_dim, head_width, bias=False),
            RowNorm(head_width),
            nn.ReLU(),
            nn.Dropout(drop_rate),
            nn.Linear(head_width, num_classes) if num_classes else nn.Identity(),
        )

    def get_classifier(self) -> nn.Module:
        """Return the last linear layer of the classifier."""
        return self.classifier[-1]

    def reset_classifier(self, num_classes: int) -> None:
        """Replace the classifier's last layer with a new one for `num_classes` classes.

        As in timm, 0 removes the layer, and `scores` is then its `[B, head_width]` input.
        """
        layer = nn.Linear(self.head_width, num_classes) if num_classes else nn.Identity()
        self.classifier[-1] = match_module_state(layer, self)
        self.num_classes = num_classes

    def classify(self, levels: Levels) -> tuple[Capsules, Tensor, Tensor]:
        """Route and classify the output of `backbone.embed`.

        Returns:
            The part capsules, `[B, parts, part_dim]`, the latent, `[B, parts * part_dim]`, and the
            scores, `[B, K]`, which are 0 for an empty cloud.
        """
        parts = self.backbone.route(levels)
        latent = self.part_norm(parts.pose.flatten(1))
        output = upcast(self.classifier(latent))
        scores = output.softmax(dim=1) if self.num_classes else output
        return parts, latent, scores * has_points(levels.ptr)

    def encode(
        self,
        x: Tensor | None,
        pos: Tensor,
        batch: Tensor | None = None,
        dim_size: int | None = None,
    ) -> Tensor:
        """Compute the latent of each cloud.

        Args:
            x: `[T, in_channels]` point features, or `None` if `in_channels` is 0.
            pos: `[T, 3]` point positions.
            batch: `[T]` cloud index of each point, in any order. `None` means one cloud.
            dim_size: Number of clouds `B`. `None` reads it from `batch`, which synchronizes a GPU.

        Returns:
            `[B, parts * part_dim]`: the standardized part capsules, concatenated.
        """
        return self.classify(self.backbone.embed(x, pos, batch, dim_size))[1]


class PointCapsV2(PointCapsV2Encoder):
    """Classifies clouds, and reconstructs each from its part capsules.

    Its `scores` are probabilities, for `LogLoss`, and its `pose` contains the part capsules.

    Args:
        num_classes: Number of classes. With 0, the scores are the classifier's hidden features.
        in_channels: Number of point features besides the position, such as 3 for normals.
        num_points: Number of points in a reconstruction.
        **encoder: Arguments of `PointCapsV2Encoder` and `PointCapsV2Backbone`.
    """

    def __init__(
        self, num_classes: int, in_channels: int = 0, *, num_points: int = 1024, **encoder: Any
    ) -> None:
        super().__init__(num_classes, in_channels, **encoder)
        self.decoder = PatchDecoder(self.backbone.out_caps, self.backbone.out_dim, num_points)

    def forward(
        self,
        x: Tensor | None,
        pos: Tensor,
        batch: Tensor | None = None,
        dim_size: int | None = None,
        *,
        target: Tensor | None = None,
    ) -> PointCapsOutput:
        """Classify and reconstruct a PyG batch.

        Args:
            x: `[T, in_channels]` point features, or `None` if `in_channels` is 0.
            pos: `[T, 3]` point positions.
            batch: `[T]` cloud index of each point, in any order. `None` means one cloud.
            dim_size: Number of clouds `B`. `None` reads it from `batch`, which synchronizes a GPU.
            target: Ignored, since the latent does not depend on the class.
        """
        parts, latent, scores = self.classify(self.backbone.embed(x, pos, batch, dim_size))
        return PointCapsOutput(scores, parts.pose, latent, self.decode(latent))

    def decode(self, latent: Tensor) -> Tensor:
        """Decode `latent`, `[B, parts * part_dim]`, to `[B, num_points, 3]` clouds."""
        return self.decoder(latent)
