"""A capsule head on any timm backbone."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from caps_plugins.layers import CapsuleHead
from caps_plugins.ops.precision import upcast


class CapsuleClassifier(nn.Module):
    """An image classifier made of a timm backbone and a `CapsuleHead`.

    Args:
        backbone: Name of a timm model, such as `"resnet18.a1_in1k"`.
        num_classes: Number of classes.
        pretrained: Load the backbone's pretrained weights through timm.
        frozen: Train only the head. The backbone's batch statistics are frozen too.
        in_chans: Number of image channels.
        backbone_options: Further arguments of `timm.create_model`, such as `drop_path_rate`.
        **head: Arguments of `CapsuleHead`: `routing`, `grid`, `caps`, `dim` and `class_dim`.

    Attributes:
        data_config: The preprocessing that the backbone expects, in timm's format: `input_size`,
            `mean` and `std` for values from 0 to 1, `interpolation`, `crop_pct` and `crop_mode`.
    """

    def __init__(
        self,
        backbone: str,
        num_classes: int,
        *,
        pretrained: bool = False,
        frozen: bool = False,
        in_chans: int = 3,
        backbone_options: Mapping[str, Any] | None = None,
        **head: Any,
    ) -> None:
        import timm

        super().__init__()
        self.num_classes, self.frozen = num_classes, frozen
        options = dict(backbone_options or {})
        network: Any = timm.create_model(
            backbone, pretrained=pretrained, in_chans=in_chans, num_classes=0, **options
        )
        self.backbone = network
        self.data_config = _resolve_data_config(network, in_chans, options.get("img_size"))
        self.head = CapsuleHead(network.num_features, num_classes, **head)
        self._freeze_unused_parameters()
        self.train()

    def get_classifier(self) -> nn.Module:
        """Return the class capsule layer."""
        return self.head.classes

    def reset_classifier(self, num_classes: int) -> None:
        """Replace the class capsule layer with a new one for `num_classes` classes."""
        self.head.classes.reset_parents(num_classes)
        self.num_classes = num_classes

    def train(self, mode: bool = True) -> "CapsuleClassifier":
        """Set the training mode. A frozen backbone stays in eval mode."""
        super().train(mode)
        self.backbone.train(mode and not self.frozen)
        return self

    def forward(self, images: Tensor) -> Tensor:
        """Map `[B, in_chans, H, W]` images to `[B, K]` logits of the class activations."""
        features = self.backbone.forward_features(images)
        if features.dim() == 3:  # Class and register tokens have no position.
            features = features[:, getattr(self.backbone, "num_prefix_tokens", 0) :]
        elif getattr(self.backbone, "output_fmt", "NCHW") == "NHWC":
            features = features.permute(0, 3, 1, 2)
        return torch.logit(upcast(self.head(features).activation), eps=1e-7)

    def _freeze_unused_parameters(self) -> None:
        """Freeze the parameters that `forward_features` skips, since DDP rejects unused ones."""
        self.backbone.requires_grad_(not self.frozen)
        if self.frozen:
            return
        parameters = list(self.backbone.parameters())
        with torch.enable_grad():
            image = parameters[0].new_zeros(1, *self.data_config["input_size"])
            total = self.backbone.eval().forward_features(image).sum()
            gradients = torch.autograd.grad(total, parameters, allow_unused=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.requires_grad_(gradient is not None)


def _resolve_data_config(backbone: nn.Module, in_chans: int, img_size: Any) -> dict[str, Any]:
    """Return timm's data config of `backbone`, adjusted to `in_chans` and `img_size`."""
    from timm.data import resolve_model_data_config
    from timm.layers import to_2tuple

    config = resolve_model_data_config(backbone)
    config["input_size"] = (in_chans, *to_2tuple(img_size or config["input_size"][1:]))
    for key in ("mean", "std"):
        if len(config[key]) != in_chans:
            config[key] = (sum(config[key]) / len(config[key]),) * in_chans
    return config
