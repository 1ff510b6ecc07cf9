"""The layers of NCaps, and those that both generations share. The defaults do not import timm."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from caps_plugins.capsules import Capsules
from caps_plugins.checks import check_positive
from caps_plugins.layers import CapsuleLinear, ClassCapsules, PrimaryCapsules
from caps_plugins.layers.primary import to_feature_map
from caps_plugins.routing import RoutingSpec

LayerSpec = str | Callable[..., nn.Module] | None


class ChannelsLast(nn.Module):
    """Converts to channels-last memory, in which capsule layers need no transposed copies."""

    def forward(self, x: Tensor) -> Tensor:
        """Return `x`, `[B, C, H, W]`, with channels-last strides."""
        # `contiguous(memory_format=...)` does not change the strides of a 1-channel image.
        pixels = x.permute(0, 2, 3, 1).contiguous()
        return pixels.flatten(1).view(pixels.shape).permute(0, 3, 1, 2)


class LayerFactory(NamedTuple):
    """Creates the normalization and activation layers that timm's arguments select.

    Attributes:
        norm_layer: Name or class of a normalization of `[B, C, H, W]`. `None` is `BatchNorm2d`.
        act_layer: Name or class of an activation. `None` keeps each layer's default.
    """

    norm_layer: LayerSpec = None
    act_layer: LayerSpec = None

    def create_norm(self, channels: int) -> nn.Module:
        """Create a normalization of `channels` channels."""
        if self.norm_layer is None:
            return nn.BatchNorm2d(channels)
        from timm.layers import get_norm_layer

        return get_norm_layer(self.norm_layer)(channels)

    def create_activation(self, default: str) -> nn.Module:
        """Create `act_layer`, or if it is `None` the `default` activation: `"relu"` or `"gelu"`."""
        if self.act_layer is None:
            return nn.ReLU(inplace=True) if default == "relu" else nn.GELU()
        from timm.layers import get_act_layer

        layer: Any = self.act_layer
        return get_act_layer(layer)()


class StageGeometry(NamedTuple):
    """The stride and dilations of a stage.

    Attributes:
        stride: Stride of the stage's first convolution.
        first_dilation: Dilation of that convolution.
        dilation: Dilation of the stage's later convolutions.
    """

    stride: int = 2
    first_dilation: int = 1
    dilation: int = 1


def plan_stages(
    stage_count: int, stem_stride: int, output_stride: int | None
) -> list[StageGeometry]:
    """Return the geometry of each stage, with dilation instead of stride past `output_stride`.

    Args:
        stage_count: Number of stages, each of nominal stride 2.
        stem_stride: Stride before the first stage.
        output_stride: Maximum total stride, or `None` for no limit.
    """
    if output_stride is not None:
        ratio, remainder = divmod(check_positive("output_stride", output_stride), stem_stride)
        if remainder or ratio.bit_count() != 1:
            raise ValueError(
                f"output_stride must be stem_stride={stem_stride} times a power of 2,"
                f" got {output_stride}."
            )
    stages, total_stride, dilation = [], stem_stride, 1
    for _ in range(stage_count):
        if output_stride is None or total_stride < output_stride:
            stages.append(StageGeometry())
            total_stride *= 2
        else:
            stages.append(StageGeometry(1, dilation, 2 * dilation))
            dilation *= 2
    return stages


def make_stem(in_chans: int, channels: int, stride: int, layers: LayerFactory) -> nn.Sequential:
    """Create the first three rows of Table I: convolution, normalization and activation.

    Args:
        in_chans: Number of image channels.
        channels: Output channels.
        stride: Stride of the 3 x 3 convolution.
        layers: Selects the normalization and the activation.
    """
    modules: dict[str, nn.Module] = {
        "layout": ChannelsLast(),
        "conv": nn.Conv2d(in_chans, channels, 3, stride, padding=1, bias=False),
        "norm": layers.create_norm(channels),
        "act": layers.create_activation("relu"),
    }
    return nn.Sequential(OrderedDict(modules))


class SkippableLayer(CapsuleLinear):
    """A routed layer with stochastic depth but no residual: a dropped sample passes unchanged.

    Args:
        in_caps: Number of input capsule types.
        out_caps: Number of output capsule types.
        dim: Pose size.
        routing: Name or config of the routing.
        drop_path: Probability of dropping the layer. It applies only if `in_caps == out_caps`.
    """

    def __init__(
        self, in_caps: int, out_caps: int, dim: int, routing: RoutingSpec, drop_path: float
    ) -> None:
        super().__init__(in_caps, dim, out_caps, dim, routing)
        self.drop_path = drop_path if in_caps == out_caps else 0.0

    def forward(self, capsules: Capsules) -> Capsules:
        """Map `[B, H, W, in_caps, dim]` capsules to `[B, H, W, out_caps, dim]` capsules."""
        routed = self.routing(capsules)
        if self.drop_path == 0.0 or not self.training:
            return routed
        skipped = torch.rand_like(routed.activation[:, :1, :1, :1]) < self.drop_path
        return Capsules(
            torch.where(skipped.unsqueeze(4), capsules.pose, routed.pose),
            torch.where(skipped, capsules.activation, routed.activation),
        )


class CapsuleBlock(nn.Module):
    """One block of Table I: a strided primary layer, then two routed layers.

    Args:
        in_channels: Channels of the input.
        caps: Capsule types of the three layers.
        dim: Pose size.
        routing: Name or config of the routing.
        drop_path: Probability of dropping a routed layer for a sample.
        geometry: Stride and dilation of the primary layer.
        layers: Selects the normalization and the activation.
    """

    def __init__(
        self,
        in_channels: int,
        caps: tuple[int, ...],
        dim: int,
        routing: RoutingSpec,
        drop_path: float,
        geometry: StageGeometry,
        layers: LayerFactory,
    ) -> None:
        super().__init__()
        primary, middle, last = caps
        self.out_channels, self.stride = last * (dim + 1), geometry.stride
        self.primary = PrimaryCapsules(
            in_channels,
            primary,
            dim,
            kernel_size=3,
            stride=geometry.stride,
            dilation=geometry.first_dilation,
        )
        self.first = SkippableLayer(primary, middle, dim, routing, drop_path)
        self.second = SkippableLayer(middle, last, dim, routing, drop_path)
        self.norm = layers.create_norm(self.out_channels)
        self.act = layers.create_activation("gelu")

    def forward(self, x: Tensor) -> Tensor:
        """Map `[B, in_channels, H, W]` to `[B, caps[2] * (dim + 1), H', W']`."""
        return self.act(self.norm(to_feature_map(self.second(self.first(self.primary(x))))))


class PrimaryMap(nn.Module):
    """The last primary layer of column A, with its capsules returned as a feature map.

    Args:
        in_channels: Channels of the input.
        caps: Number of capsule types.
        dim: Pose size.
    """

    def __init__(self, in_channels: int, caps: int, dim: int) -> None:
        super().__init__()
        self.primary = PrimaryCapsules(in_channels, caps, dim)

    def forward(self, x: Tensor) -> Tensor:
        """Map `[B, in_channels, H, W]` to `[B, caps * (dim + 1), H, W]`."""
        return to_feature_map(self.primary(x))


def _create_pool(pool: str) -> nn.Module:
    if pool == "avg":
        return nn.AdaptiveAvgPool2d(1)
    from timm.layers import SelectAdaptivePool2d

    module = SelectAdaptivePool2d(pool_type=pool)
    if module.feat_mult() != 1:
        raise ValueError(f"global_pool must be 'avg', 'max', 'avgmax' or '', got {pool!r}.")
    return module


class Head(nn.Module):
    """Global pooling, an optional hidden layer, and the logits of the class capsules.

    Args:
        in_features: Channels of the input.
        hidden: Channels of the hidden layer, or `None` for no such layer.
        num_classes: Number of classes. With 0, the head returns features.
        pool: `"avg"`, `"max"`, `"avgmax"`, or `""` for no pooling.
        drop_rate: Dropout probability before the classifier.
        layers: Selects the hidden layer's activation.
    """

    def __init__(
        self,
        in_features: int,
        hidden: int | None,
        num_classes: int,
        pool: str,
        drop_rate: float,
        layers: LayerFactory,
    ) -> None:
        super().__init__()
        self.num_features = hidden or in_features
        self.pre_logits: nn.Module = nn.Identity()
        if hidden:
            self.pre_logits = nn.Sequential(
                nn.Conv2d(in_features, hidden, 1), layers.create_activation("gelu")
            )
        self.drop = nn.Dropout(drop_rate)
        self.reset_classifier(num_classes, pool)

    def reset_classifier(self, num_classes: int, pool: str | None) -> None:
        """Replace the classifier for `num_classes`, and the pooling unless `pool` is `None`."""
        if pool is not None:
            self.global_pool, self.pooled = _create_pool(pool), bool(pool)
        self.fc = ClassCapsules(self.num_features, num_classes) if num_classes else nn.Identity()
        self.has_classes = num_classes > 0

    def forward(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        """Map `x`, `[B, C, H, W]`, to logits, or with `pre_logits` to the classifier's input."""
        x = self.pre_logits(self.global_pool(x))
        x = self.drop(x.flatten(1) if self.pooled else x)
        if pre_logits or not self.has_classes:
            return x
        return self.fc(x) if self.pooled else self.fc(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
