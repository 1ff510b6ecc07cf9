"""Conversion between feature maps and capsules."""

from typing import cast

import torch
from torch import Tensor, nn

from caps_plugins.capsules import Capsules
from caps_plugins.checks import check_choice, check_positive
from caps_plugins.ops.convolution import convolve
from caps_plugins.ops.gate.api import apply_gate
from caps_plugins.ops.squash import squash

torch.fx.wrap("apply_gate")
torch.fx.wrap("convolve")


class _PrimaryConv2d(nn.Conv2d):
    """A zero-padded convolution with a bias and one group, whose CPU gradient is faster."""

    def forward(self, x: Tensor) -> Tensor:
        bias, padding = cast(Tensor, self.bias), cast(tuple[int, ...], self.padding)
        return convolve(x, self.weight, bias, self.stride, padding, self.dilation)


class PrimaryCapsules(nn.Module):
    """A convolution that produces capsules at each position of a feature map.

    Args:
        in_channels: Channels of the feature map.
        out_caps: Number of capsules at each position.
        out_dim: Pose size of a capsule.
        kernel_size: Kernel size of the convolution.
        stride: Stride of the convolution.
        padding: Padding of the convolution. `None` pads by half the dilated kernel.
        dilation: Dilation of the convolution.
        activation: `"sigmoid"` also convolves activations, and gates each pose by its activation
            (NCaps, Eq. 14 and 15). `"squash"` gives vector capsules (Sabour et al. 2017).
    """

    def __init__(
        self,
        in_channels: int,
        out_caps: int,
        out_dim: int = 16,
        *,
        kernel_size: int = 1,
        stride: int = 1,
        padding: int | None = None,
        dilation: int = 1,
        activation: str = "sigmoid",
    ) -> None:
        super().__init__()
        self.out_caps = check_positive("out_caps", out_caps)
        self.out_dim = check_positive("out_dim", out_dim)
        padding = dilation * (kernel_size // 2) if padding is None else padding
        check_choice("activation", activation, ("sigmoid", "squash"))
        self.gated = activation == "sigmoid"
        channels = out_caps * (out_dim + self.gated)
        self.conv = _PrimaryConv2d(in_channels, channels, kernel_size, stride, padding, dilation)

    def forward(self, features: Tensor) -> Capsules:
        """Map `[B, in_channels, H, W]` features to `[B, H', W', out_caps, out_dim]` capsules."""
        output = self.conv(features).permute(0, 2, 3, 1)
        if not self.gated:
            return self._squash_poses(output)
        outputs = output.split([self.out_caps * self.out_dim, self.out_caps], dim=3)
        activation = outputs[1].sigmoid()
        pose = outputs[0].unflatten(3, (self.out_caps, self.out_dim))
        return Capsules(apply_gate(pose, activation), activation)

    def _squash_poses(self, output: Tensor) -> Capsules:
        return Capsules.from_vectors(squash(output.unflatten(3, (self.out_caps, self.out_dim))))


def to_feature_map(capsules: Capsules) -> Tensor:
    """Convert `[B, H, W, N, D]` capsules to a `[B, N * (D + 1), H, W]` map (NCaps, Eq. 16)."""
    return torch.cat([capsules.pose.flatten(3), capsules.activation], dim=3).permute(0, 3, 1, 2)
