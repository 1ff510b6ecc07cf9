"""NCaps and NCapsV2 as OpenMMLab backbones."""

from collections.abc import Sequence
from typing import Any, ClassVar

from mmengine.model import BaseModule
from torch import Tensor

from caps_plugins.checks import check_choice, check_shape
from caps_plugins.models.ncaps.interface import resolve_feature_indices
from caps_plugins.registry import MODELS


class _StagedBackbone(BaseModule):
    """The stem and blocks of a timm entry, under the entry's `state_dict` keys."""

    architectures: ClassVar[tuple[str, ...]]  # The first is the default.

    def __init__(
        self,
        arch: str | None = None,
        *,
        in_channels: int = 3,
        out_indices: int | Sequence[int] = (-1,),
        frozen_stages: int = -1,
        norm_eval: bool = False,
        init_cfg: dict | list[dict] | None = None,
        **options: Any,
    ) -> None:
        from timm.models import model_entrypoint

        super().__init__(init_cfg)
        arch = self.architectures[0] if arch is None else arch
        check_choice("arch", arch, self.architectures)
        self.in_channels = options.pop("in_chans", in_channels)
        # `timm.create_model` would discard `routing=None`.
        create_network = model_entrypoint(arch)
        network: Any = create_network(in_chans=self.in_channels, num_classes=0, **options)
        levels = network.feature_info
        self.out_indices, last_index = resolve_feature_indices(
            len(levels), [out_indices] if isinstance(out_indices, int) else out_indices
        )
        if not -1 <= frozen_stages < len(levels):
            raise ValueError(
                f"frozen_stages must be from -1 to {len(levels) - 1}, got {frozen_stages}."
            )
        self.out_channels = [levels[index]["num_chs"] for index in self.out_indices]
        self.frozen_stages, self.norm_eval = frozen_stages, norm_eval
        # Later blocks would get no gradient, which DDP rejects.
        self.stem, self.blocks = network.stem, network.blocks[:last_index]
        self.train()

    def train(self, mode: bool = True) -> "_StagedBackbone":
        """Set the training mode, except in frozen stages and, with `norm_eval`, in batch norms."""
        super().train(mode)
        for stage in [self.stem, *self.blocks][: self.frozen_stages + 1]:
            stage.eval().requires_grad_(False)
        if self.norm_eval:
            for module in self.modules():
                if getattr(module, "track_running_stats", False):
                    module.eval()
        return self

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Map `[B, in_channels, H, W]` images to one `[B, C, H', W']` map per output index."""
        check_shape("images", images, "B C H W", C=self.in_channels)
        maps = [self.stem(images)]
        for block in self.blocks:
            maps.append(block(maps[-1]))
        return tuple(maps[index] for index in self.out_indices)


@MODELS.register_module()
class NCapsBackbone(_StagedBackbone):
    """NCaps as a backbone. Level 0 is the stem, and level `i` is block `i`, counted from 1.

    Args:
        arch: `"ncaps"` (the default) or `"ncaps_cifar"`.
        in_channels: Number of image channels.
        out_indices: Levels to return. Negative indices count from the last level.
        frozen_stages: Freeze the levels up to and including this one. -1 freezes none.
        norm_eval: Keep the running statistics of all batch norms fixed.
        init_cfg: mmengine's initialization config, such as `dict(type="Pretrained", ...)`.
        **options: Arguments of `NCaps`, such as `blocks` and `output_stride`.

    Attributes:
        out_channels: Channels of each returned map.
    """

    architectures = ("ncaps", "ncaps_cifar")


@MODELS.register_module()
class NCapsV2Backbone(_StagedBackbone):
    """NCapsV2 as a backbone. Level 0 is the stem, and level `i` is stage `i`, counted from 1.

    Args:
        arch: `"ncapsv2_small"` (the default), `"ncapsv2_tiny"` or `"ncapsv2_nano"`.
        in_channels: Number of image channels.
        out_indices: Levels to return. Negative indices count from the last level.
        frozen_stages: Freeze the levels up to and including this one. -1 freezes none.
        norm_eval: Keep the running statistics of all batch norms fixed.
        init_cfg: mmengine's initialization config, such as `dict(type="Pretrained", ...)`.
        **options: Arguments of `NCapsV2`, such as `blocks` and `output_stride`.

    Attributes:
        out_channels: Channels of each returned map.
    """

    architectures = ("ncapsv2_small", "ncapsv2_tiny", "ncapsv2_nano")
