"""timm's model interface, for both generations of NCaps."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from caps_plugins.checks import check_shape
from caps_plugins.layers.replacement import match_module_state
from caps_plugins.models.ncaps.blocks import Head


def _check_images(x: Tensor, in_chans: int) -> None:
    check_shape("x", x, "B C H W", C=in_chans)


torch.fx.wrap("_check_images")


def _run_checkpointed(blocks: Any, x: Tensor) -> Tensor:
    from timm.models import checkpoint_seq

    return checkpoint_seq(blocks, x)


def resolve_feature_indices(
    level_count: int, indices: int | Sequence[int] | None
) -> tuple[list[int], int]:
    """Resolve a selection of feature levels in timm's format.

    Args:
        level_count: Number of levels.
        indices: `None` for all levels, `n` for the last `n`, or indices, which may be negative.

    Returns:
        The non-negative indices, and their maximum.
    """
    indices = level_count if indices is None else indices
    selected = range(-indices, 0) if isinstance(indices, int) else indices
    if not selected or not all(-level_count <= index < level_count for index in selected):
        raise ValueError(f"indices must select among {level_count} feature levels, got {indices}.")
    resolved = [index % level_count for index in selected]
    return resolved, max(resolved)


class StagedNetwork(nn.Module):
    """A timm model made of a `stem`, downsampling `blocks`, a `final` layer and a `head`.

    Feature level 0 is the stem's output, and level `i` is that of block `i - 1`.

    Args:
        in_chans: Number of image channels.
        num_classes: Number of classes.
    """

    def __init__(self, in_chans: int, num_classes: int) -> None:
        super().__init__()
        self.in_chans, self.num_classes = in_chans, num_classes
        self.grad_checkpointing = False

    def set_body(self, stem: nn.Sequential, blocks: list[Any]) -> None:
        """Register `stem` and `blocks`, each of which has `out_channels` and `stride`."""
        self.stem, self.blocks = stem, nn.Sequential(*blocks)
        conv: Any = stem.conv
        stride = conv.stride[0]
        self.feature_info = [dict(num_chs=conv.out_channels, reduction=stride, module="stem.act")]
        for index, block in enumerate(blocks):
            stride *= block.stride
            self.feature_info.append(
                dict(num_chs=block.out_channels, reduction=stride, module=f"blocks.{index}")
            )

    def set_head(self, final: nn.Module, num_features: int, *options: Any) -> None:
        """Register `final`, with `num_features` outputs, and `Head(num_features, *options)`."""
        self.final, self.num_features = final, num_features
        self.head = Head(num_features, *options)
        self.head_hidden_size = self.head.num_features

    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        """Return the parameter groups for layer-wise learning rate decay. `coarse` is ignored."""
        return dict(stem=r"^stem", blocks=[(r"^blocks\.(\d+)", None), (r"^final", (99999,))])

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """With `enable`, recompute each block in the backward pass to save memory."""
        self.grad_checkpointing = enable

    def get_classifier(self) -> nn.Module:
        """Return the linear layer that computes the class logits."""
        return self.head.fc

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        """Replace the classifier.

        Args:
            num_classes: Number of classes. With 0, `forward` returns features.
            global_pool: New pooling type, or `None` to keep the current one.
        """
        self.num_classes = num_classes
        self.head.reset_classifier(num_classes, global_pool)
        match_module_state(self.head, self)

    def forward_intermediates(
        self,
        x: Tensor,
        indices: int | list[int] | None = None,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        """Compute feature maps at several levels.

        Args:
            x: `[B, in_chans, H, W]` images.
            indices: `None` for all levels, `n` for the last `n`, or a list of levels.
            norm: Ignored, since there is no final normalization.
            stop_early: Skip the blocks after the last selected level.
            output_fmt: Must be `"NCHW"`.
            intermediates_only: Return only the list of maps.

        Returns:
            The last computed features and the list of `[B, C, H', W']` maps, or only the list.
        """
        if output_fmt != "NCHW":
            raise ValueError(f"output_fmt must be 'NCHW', got {output_fmt!r}.")
        selected_indices, last_index = resolve_feature_indices(len(self.feature_info), indices)
        x = self.stem(x)
        maps = [x]
        for block in self.blocks[:last_index] if stop_early else self.blocks:
            x = _run_checkpointed([block], x) if self.grad_checkpointing else block(x)
            maps.append(x)
        intermediates = [maps[index] for index in sorted(selected_indices)]
        if intermediates_only:
            return intermediates
        return self.final(x) if len(maps) == len(self.feature_info) else x, intermediates

    def prune_intermediate_layers(
        self, indices: int | list[int] = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        """Remove the layers that the selected levels do not need, and return the levels.

        Args:
            indices: `n` for the last `n` levels, or a list of levels.
            prune_norm: Remove the `final` layer.
            prune_head: Remove the `final` layer and the head.
        """
        selected_indices, last_index = resolve_feature_indices(len(self.feature_info), indices)
        if prune_norm or prune_head or last_index < len(self.blocks):
            self.final = nn.Identity()
        self.blocks = self.blocks[:last_index]
        if prune_head:
            self.head.pre_logits = nn.Identity()
            self.reset_classifier(0, "")
        return selected_indices

    def forward_features(self, x: Tensor) -> Tensor:
        """Map `x`, `[B, in_chans, H, W]`, to the last map, `[B, num_features, H', W']`."""
        _check_images(x, self.in_chans)
        x = self.stem(x)
        if self.grad_checkpointing:
            return self.final(_run_checkpointed(self.blocks, x))
        return self.final(self.blocks(x))

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        """Map the last feature map `x` to logits, or with `pre_logits` to the classifier input."""
        return self.head(x, pre_logits=pre_logits)

    def forward(self, x: Tensor) -> Tensor:
        """Map `x`, `[B, in_chans, H, W]`, to `[B, num_classes]` logits."""
        return self.forward_head(self.forward_features(x))
