"""Preprocessors, which move a batch to the model's device and normalize it there."""

from collections.abc import Sequence

import torch
from mmengine.model import BaseDataPreprocessor
from torch import Tensor

from caps_plugins.checks import check_shape
from caps_plugins.registry import MODELS


@MODELS.register_module()
class CloudPreprocessor(BaseDataPreprocessor):
    """Moves a PyG `Batch` to the model's device. mmengine's default leaves it on the CPU."""

    def forward(self, data: dict, training: bool = False) -> dict:
        """Return `{"data": batch}` with the `Batch` in `data["data"]` on the model's device."""
        return {"data": data["data"].to(self.device, non_blocking=self.device.type == "cuda")}


@MODELS.register_module()
class ImagePreprocessor(BaseDataPreprocessor):
    """Moves uint8 images to the model's device and normalizes them in channels-last format.

    Args:
        mean: The mean of each channel, or one value for all, on a scale of 0 to 1.
        std: The standard deviation of each channel, or one value for all, on the same scale.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float] = (0.5,), std: Sequence[float] = (0.5,)) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(std).view(-1, 1, 1), persistent=False)

    def forward(self, data: dict, training: bool = False) -> dict:
        """Move every tensor in `data`, and normalize the uint8 `images`, `[B, C, H, W]`."""
        non_blocking = self.device.type == "cuda"
        data = {key: item.to(self.device, non_blocking=non_blocking) for key, item in data.items()}
        images = data["images"]
        check_shape("images", images, "B C H W", C=len(self.mean) if len(self.mean) > 1 else None)
        if images.dtype != torch.uint8:
            raise ValueError(f"images must be uint8, not yet normalized, got {images.dtype}.")
        images = images.contiguous(memory_format=torch.channels_last)
        return {**data, "images": (images - self.mean) / self.std}
