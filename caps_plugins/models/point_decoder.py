"""PointCaps' class-independent decoder (Section 3.3)."""

from torch import Tensor, nn

from caps_plugins.checks import check_positive, check_shape
from caps_plugins.ops.precision import disable_autocast

SKIP_CHANNELS = 16


def make_pointwise_layer(in_channels: int, out_channels: int, *, stride: int = 1) -> nn.Sequential:
    """Create a linear layer with batch normalization and swish.

    Args:
        in_channels: Channels of the `[T, in_channels]` input.
        out_channels: Channels of the `[stride * T, out_channels]` output.
        stride: Output rows per input row, as in a deconvolution whose kernel size is its stride.
    """
    return nn.Sequential(
        nn.Linear(in_channels, stride * out_channels, bias=False),
        nn.Unflatten(1, (stride, out_channels)),
        nn.Flatten(0, 1),
        nn.BatchNorm1d(out_channels),
        nn.SiLU(),
    )


class PointDecoder(nn.Module):
    """Decodes one class capsule to a cloud with a dense layer and five deconvolutions.

    Args:
        latent_dim: Size of the capsule.
        num_points: Number of points in a reconstruction, a multiple of 8.
        width: Channels of each of the dense layer's `num_points / 8` seed points.
    """

    def __init__(self, latent_dim: int, num_points: int, *, width: int = 128) -> None:
        super().__init__()
        if check_positive("num_points", num_points) % 8:
            raise ValueError(
                f"num_points must be a multiple of 8, got {num_points}: the decoder doubles its"
                " points three times. The input may have any number of points."
            )
        self.num_points, self.width = num_points, width
        self.dense = nn.Linear(latent_dim, num_points // 8 * width)
        self.upsample = nn.Sequential(
            nn.SiLU(),
            make_pointwise_layer(width, 64, stride=2),
            make_pointwise_layer(64, 32, stride=2),
            make_pointwise_layer(32, SKIP_CHANNELS, stride=2),
        )
        self.to_points = nn.Sequential(make_pointwise_layer(SKIP_CHANNELS, 8), nn.Linear(8, 3))

    def forward(self, latent: Tensor, skip: Tensor | None = None) -> Tensor:
        """Decode latents to `[B, num_points, 3]` clouds.

        Args:
            latent: `[B, latent_dim]`.
            skip: Optional `[B, num_points, 16]` stem features, added before the last two layers.
        """
        check_shape("latent", latent, "B D", D=self.dense.in_features)
        features = self.upsample(self.dense(latent).reshape(-1, self.width))
        if skip is not None:
            features = features + skip.flatten(0, 1)
        features = self.to_points[0](features)
        with disable_autocast(latent):
            # Autocast would round coordinates to three digits.
            last = self.to_points[1]
            return last(features.to(last.weight.dtype)).unflatten(0, (-1, self.num_points))
