"""Batch augmentation on the model's device, without host reads, so a CUDA graph can capture it."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Dirichlet
from torch.nn import functional

from caps_plugins.engine.tasks.preprocessors import ImagePreprocessor
from caps_plugins.engine.tasks.rand_augment import OPERATIONS, apply_rand_augment, warp_images
from caps_plugins.ops.targets import check_classes
from caps_plugins.registry import MODELS


def apply_mixup(
    images: Tensor, target: Tensor, num_classes: int, alpha: float
) -> tuple[Tensor, Tensor]:
    """Blend each sample with its predecessor, by one Beta(`alpha`, `alpha`) weight per batch.

    The Mixup classes of timm and torchvision sample the weight on the host, so a CUDA graph would
    replay one weight.

    Args:
        images: Floating-point `[B, C, H, W]`.
        target: `[B]` class indices, or `[B, num_classes]` class weights.
        num_classes: The number of classes.
        alpha: Both parameters of the Beta distribution.

    Returns:
        The blended images, and `[B, num_classes]` class weights.
    """
    if target.dim() == 1:
        check_classes(target, len(images), num_classes)
        target = target[:, None] == torch.arange(num_classes, device=target.device)
    target = target.float()
    concentration = torch.full((2,), float(alpha), device=images.device)
    weight = Dirichlet(concentration, validate_args=False).sample()[0]
    blended_images = images.lerp(images.roll(1, dims=0), weight.to(images.dtype))
    return blended_images, target.lerp(target.roll(1, dims=0), weight)


@MODELS.register_module()
class AugmentingPreprocessor(ImagePreprocessor):
    """An `ImagePreprocessor` that also augments each image of a training batch independently.

    On small images, torchvision's per-sample transforms cost half as much as a training step.

    Args:
        shift: The maximum translation along each axis, in pixels. Padding is black.
        flip: Mirror each image horizontally with probability 0.5.
        erase: The probability that noise replaces a box of 15% to 60% of each side.
        rotate: The maximum rotation in either direction, in degrees.
        zoom: The maximum factor by which each axis is enlarged or reduced.
        warp: The probability that `rotate` and `zoom`, which blur an image, are applied to it.
        operation_count: The number of RandAugment's operations that are applied to each image.
        magnitude: The upper bound of their random strength, from 0 to 1.
        **options: `mean` and `std`, the normalization of `ImagePreprocessor`.
    """

    def __init__(
        self,
        shift: int = 0,
        flip: bool = False,
        erase: float = 0.0,
        rotate: float = 0.0,
        zoom: float = 1.0,
        warp: float = 1.0,
        operation_count: int = 0,
        magnitude: float = 0.5,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if zoom < 1:
            raise ValueError(f"zoom must be at least 1, got {zoom}.")
        if not 0 <= warp <= 1:
            raise ValueError(f"warp must be from 0 to 1, got {warp}.")
        if operation_count not in range(len(OPERATIONS) + 1):
            raise ValueError(
                f"operation_count must be from 0 to {len(OPERATIONS)}, got {operation_count}."
            )
        if not 0 <= magnitude <= 1:
            raise ValueError(f"magnitude must be from 0 to 1, got {magnitude}.")
        self.operation_count, self.magnitude = operation_count, magnitude
        self.shift, self.flip, self.erase = shift, flip, erase
        self.rotate, self.zoom, self.warp = rotate, zoom, warp

    def forward(self, data: dict, training: bool = False) -> dict:
        """Normalize uint8 `data["images"]`, `[B, C, H, W]`, augmenting them first if `training`."""
        if training:
            images = data["images"].to(self.device, non_blocking=self.device.type == "cuda")
            if self.rotate or self.zoom > 1:
                images = self._warp_images(images)
            images = self._shift_and_flip_images(images)
            if self.operation_count:
                images = apply_rand_augment(images, self.operation_count, self.magnitude)
            data = {**data, "images": self._erase_boxes(images) if self.erase else images}
        return super().forward(data, training)

    def _warp_images(self, images: Tensor) -> Tensor:
        noise = 2 * torch.rand(3, len(images), device=images.device) - 1
        if self.warp < 1:  # Skipped at 1, so that the default consumes no random numbers.
            noise = noise * (torch.rand_like(noise[0]) < self.warp)
        angle = (self.rotate * noise[0]).deg2rad()
        scale_x, scale_y = (math.log(self.zoom) * noise[1:]).exp()
        cos, sin, zero = angle.cos(), angle.sin(), torch.zeros_like(angle)
        aspect = images.shape[2] / images.shape[3]  # The grid spans -1 to 1 on both axes.
        first_row = scale_x * cos, -scale_x * sin * aspect, zero
        second_row = scale_y * sin / aspect, scale_y * cos, zero
        return warp_images(images, *first_row, *second_row).round().to(images.dtype)

    def _shift_and_flip_images(self, images: Tensor) -> Tensor:
        batch_size, _, height, width = images.shape
        padded = functional.pad(images, [self.shift] * 4)
        windows = padded.unfold(2, height, 1).unfold(3, width, 1)
        top, left = torch.randint(2 * self.shift + 1, (2, batch_size), device=images.device)
        images = windows[torch.arange(batch_size, device=images.device), :, top, left]
        if not self.flip:
            return images
        unflipped_mask = torch.rand(batch_size, 1, 1, 1, device=images.device) < 0.5
        return images.where(unflipped_mask, images.flip(3))

    def _erase_boxes(self, images: Tensor) -> Tensor:
        def sample_interval_mask(size: int) -> Tensor:
            length, start = torch.rand(2, len(images), 1, 1, device=images.device)
            length = 0.15 + 0.45 * length
            offset = (torch.arange(size, device=images.device) + 0.5) / size - start * (1 - length)
            return (offset >= 0) & (offset < length)

        image_mask = torch.rand(len(images), 1, 1, 1, device=images.device) < self.erase
        row_mask = sample_interval_mask(images.shape[2])[..., None]
        column_mask = sample_interval_mask(images.shape[3])[..., None, :]
        box_mask = image_mask & row_mask & column_mask
        return torch.where(box_mask, torch.randint_like(images, 256), images)
