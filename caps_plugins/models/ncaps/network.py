"""The paper's NCaps."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import nn

from caps_plugins.models.ncaps.blocks import (
    CapsuleBlock,
    LayerFactory,
    LayerSpec,
    PrimaryMap,
    make_stem,
    plan_stages,
)
from caps_plugins.models.ncaps.interface import StagedNetwork
from caps_plugins.routing import RoutingSpec

# Capsule types of each block's primary layer and two CTN layers, from Table I.
COLUMN_A = ((64, 64, 64), (48, 48, 48), (48, 48, 48), (48, 48, 48))
COLUMN_B = ((8, 8, 16), (16, 8, 16), (16, 16, 32), (32, 32, 32))


class NCaps(StagedNetwork):
    """A stem, blocks of capsule-type normalization routing, and class capsules.

    `forward` returns logits, whose sigmoids are the class activations. A feature map contains all
    poses, then all activations. The defaults are column B of Table I.

    Args:
        in_chans: Number of image channels.
        num_classes: Number of classes. With 0, `forward` returns pooled features.
        global_pool: `"avg"`, `"max"`, `"avgmax"`, or `""` for no pooling.
        blocks: For each block, the capsule types of its primary layer and its two routed layers.
        pose_dim: Pose size.
        stem_channels: Output channels of the stem.
        stem_stride: Stride of the stem.
        final_caps: Capsule types of a last primary layer (column A), or `None`.
        head_hidden_size: Width of a hidden dense layer (column B), or `None`.
        routing: Name or config of the routing.
        drop_rate: Dropout probability before the classifier.
        drop_path_rate: Probability that a sample skips a routed layer with equally many input and
            output types. It rises linearly from 0 in the first block to this value in the last.
        output_stride: Maximum total stride. Later stages use dilation instead of stride.
        norm_layer: timm name or class of the normalization. By default, `BatchNorm2d`.
        act_layer: timm name or class of the activation. By default, ReLU in the stem, then GELU.
        img_size: Ignored, since the network accepts any image size.
        device: Device of the parameters.
        dtype: Data type of the parameters.
    """

    timm_architecture = "ncaps"

    def __init__(
        self,
        in_chans: int = 3,
        num_classes: int = 1000,
        global_pool: str = "avg",
        *,
        blocks: Sequence[Sequence[int]] = COLUMN_B,
        pose_dim: int = 16,
        stem_channels: int = 32,
        stem_stride: int = 2,
        final_caps: int | None = None,
        head_hidden_size: int | None = 1280,
        routing: RoutingSpec = "ctn",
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
        if not blocks or any(not isinstance(caps, Sequence) or len(caps) != 3 for caps in blocks):
            raise ValueError(
                "blocks must contain three capsule counts for each block, such as"
                f" [(8, 8, 16), (16, 16, 16)], got {blocks!r}."
            )
        layers = LayerFactory(norm_layer, act_layer)
        geometries = plan_stages(len(blocks), stem_stride, output_stride)
        with nullcontext() if device is None else torch.device(device):
            stem, channels = make_stem(in_chans, stem_channels, stem_stride, layers), stem_channels
            body: list[nn.Module] = []
            for index, caps in enumerate(blocks):
                drop_path = drop_path_rate * index / max(1, len(blocks) - 1)
                block = CapsuleBlock(
                    channels, tuple(caps), pose_dim, routing, drop_path, geometries[index], layers
                )
                body.append(block)
                channels = block.out_channels
            self.set_body(stem, body)
            final = PrimaryMap(channels, final_caps, pose_dim) if final_caps else nn.Identity()
            features = final_caps * (pose_dim + 1) if final_caps else channels
            self.set_head(
                final, features, head_hidden_size, num_classes, global_pool, drop_rate, layers
            )
        self.to(dtype=dtype)
