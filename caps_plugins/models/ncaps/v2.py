"""NCapsV2: CTN routing with residuals, and spatial mixing within each capsule type."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from caps_plugins.capsules import Capsules
from caps_plugins.models.ncaps.blocks import (
    LayerFactory,
    LayerSpec,
    StageGeometry,
    make_stem,
    plan_stages,
)
from caps_plugins.models.ncaps.interface import StagedNetwork
from caps_plugins.ops.gate.api import apply_gate
from caps_plugins.routing import RoutingSpec, create_routing

torch.fx.wrap("apply_gate")

SMALL = ((4, 2), (8, 3), (20, 9), (40, 3))


def _make_conv_block(
    in_channels: int, out_channels: int, layers: LayerFactory, dilation: int, **options: Any
) -> nn.Module:
    conv = nn.Conv2d(
        in_channels, out_channels, 3, padding=dilation, dilation=dilation, bias=False, **options
    )
    return nn.Sequential(conv, layers.create_norm(out_channels), layers.create_activation("relu"))


class _Routed(nn.Module):
    """Routes a map of poses, and gates each parent by its activation."""

    def __init__(self, caps: int, dim: int, routing: RoutingSpec) -> None:
        super().__init__()
        self.routing = create_routing(routing, caps, dim, caps, dim)
        self.caps, self.dim = caps, dim

    def forward(self, x: Tensor, activation: Tensor) -> tuple[Tensor, Tensor]:
        pose = x.permute(0, 2, 3, 1).unflatten(3, (self.caps, self.dim))
        parents = self.routing(Capsules(pose, activation))
        gated = apply_gate(parents.pose, parents.activation)
        return gated.flatten(3).permute(0, 3, 1, 2), parents.activation


class _Unrouted(nn.Module):
    """The control for `_Routed`: a pointwise convolution."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 1, bias=False)

    def forward(self, x: Tensor, activation: Tensor) -> tuple[Tensor, Tensor]:
        return self.conv(x), activation


class ResidualCapsules(nn.Module):
    """Convolves the poses of each type over 3 x 3 positions, routes them, and adds the input.

    Args:
        caps: Number of capsule types.
        dim: Pose size.
        routing: Name or config of the routing, or `None` for a pointwise convolution.
        drop_path: Probability of dropping the residual branch for a sample.
        dilation: Dilation of the convolution.
        layers: Selects the normalization and the activation.
    """

    def __init__(
        self,
        caps: int,
        dim: int,
        routing: RoutingSpec | None,
        drop_path: float,
        dilation: int,
        layers: LayerFactory,
    ) -> None:
        super().__init__()
        self.mix = _make_conv_block(caps * dim, caps * dim, layers, dilation, groups=caps)
        self.route = _Unrouted(caps * dim) if routing is None else _Routed(caps, dim, routing)
        self.norm = layers.create_norm(caps * dim)
        if (gain := getattr(self.norm, "weight", None)) is not None:
            nn.init.constant_(gain, 0.3)  # A deep stack starts near the identity.
        self.act = layers.create_activation("relu")
        self.drop_path: nn.Module = nn.Identity()
        if drop_path:
            from timm.layers import DropPath

            self.drop_path = DropPath(drop_path)

    def forward(self, x: Tensor, activation: Tensor) -> tuple[Tensor, Tensor]:
        """Update the poses `x`, `[B, caps * dim, H, W]`, and `activation`, `[B, H, W, caps]`."""
        update, activation = self.route(self.mix(x), activation)
        return self.act(x + self.drop_path(self.norm(update))), activation


class ResidualStage(nn.Module):
    """A strided convolution to primary poses, then `ResidualCapsules` layers.

    Args:
        in_channels: Channels of the input.
        caps: Number of capsule types.
        dim: Pose size.
        routing: Name or config of the routing, or `None` for a pointwise convolution.
        drop_paths: Stochastic depth probability of each layer.
        geometry: Stride and dilations of the stage.
        layers: Selects the normalization and the activation.
    """

    def __init__(
        self,
        in_channels: int,
        caps: int,
        dim: int,
        routing: RoutingSpec | None,
        drop_paths: Sequence[float],
        geometry: StageGeometry,
        layers: LayerFactory,
    ) -> None:
        super().__init__()
        self.caps, self.out_channels, self.stride = caps, caps * dim, geometry.stride
        self.primary = _make_conv_block(
            in_channels, caps * dim, layers, geometry.first_dilation, stride=geometry.stride
        )
        self.layers = nn.ModuleList(
            ResidualCapsules(caps, dim, routing, rate, geometry.dilation, layers)
            for rate in drop_paths
        )

    def forward(self, x: Tensor) -> Tensor:
        """Map `[B, in_channels, H, W]` to poses, `[B, caps * dim, H', W']`."""
        x = self.primary(x)
        activation = torch.ones_like(x.permute(0, 2, 3, 1)[:, :, :, : self.caps])
        for layer in self.layers:
            x, activation = layer(x, activation)
        return x


class NCapsV2(StagedNetwork):
    """A stem, stages of residual capsule layers, and a linear head.

    A feature map contains the poses, grouped by type. The defaults are those of `ncapsv2_small`.

    Args:
        in_chans: Number of image channels.
        num_classes: Number of classes. With 0, `forward` returns pooled features.
        global_pool: `"avg"`, `"max"`, `"avgmax"`, or `""` for no pooling.
        blocks: For each stage, its number of capsule types and its number of routed layers.
        pose_dim: Pose size.
        stem_channels: Output channels of the stem.
        stem_stride: Stride of the stem.
        routing: Name or config of the routing. `None` is the control: a pointwise convolution.
        drop_rate: Dropout probability before the classifier.
        drop_path_rate: Stochastic depth of the last layer. It rises linearly from 0 in the first.
        output_stride: Maximum total stride. Later stages use dilation instead of stride.
        norm_layer: timm name or class of the normalization. By default, `BatchNorm2d`.
        act_layer: timm name or class of the activation. By default, ReLU.
        img_size: Ignored, since the network accepts any image size.
        device: Device of the parameters.
        dtype: Data type of the parameters.
    """

    timm_architecture = "ncapsv2_small"

    def __init__(
        self,
        in_chans: int = 3,
        num_classes: int = 1000,
        global_pool: str = "avg",
        *,
        blocks: Sequence[Sequence[int]] = SMALL,
        pose_dim: int = 16,
        stem_channels: int = 32,
        stem_stride: int = 2,
        routing: RoutingSpec | None = "ctn",
        drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
        output_stride: int | None = None,
        norm_layer: LayerSpec = None,
        act_layer: LayerSpec = None,
        img_size: int | tuple[int, int] | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_chans, num_classes)
        if not blocks or any(not isinstance(pair, Sequence) or len(pair) != 2 for pair in blocks):
            raise ValueError(
                "blocks must contain the type count and layer count of each stage, such as"
                f" [(4, 2), (8, 2)], got {blocks!r}."
            )
        layer_count = sum(depth for _, depth in blocks)
        rates = (drop_path_rate * index / max(1, layer_count - 1) for index in range(layer_count))
        widths = [stem_channels, *(caps * pose_dim for caps, _ in blocks)]
        layers = LayerFactory(norm_layer, act_layer)
        geometries = plan_stages(len(blocks), stem_stride, output_stride)
        with nullcontext() if device is None else torch.device(device):
            stem = make_stem(in_chans, stem_channels, stem_stride, layers)
            stages: list[nn.Module] = [
                ResidualStage(
                    width,
                    caps,
                    pose_dim,
                    routing,
                    [next(rates) for _ in range(depth)],
                    geometry,
                    layers,
                )
                for width, (caps, depth), geometry in zip(widths, blocks, geometries, strict=False)
            ]
            self.set_body(stem, stages)
            self.set_head(
                nn.Identity(), widths[-1], None, num_classes, global_pool, drop_rate, layers
            )
        self.to(dtype=dtype)
