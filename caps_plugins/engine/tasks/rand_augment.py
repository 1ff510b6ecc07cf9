"""RandAugment (Cubuk et al. 2020) on whole batches, without host reads.

Every operation runs on every image, with a strength of 0 where it is not selected, so the kernels
do not depend on the random choices. Operations therefore have a fixed order. Histogram
equalization is omitted.
"""

import torch
from torch import Tensor
from torch.nn import functional

from caps_plugins.ops.precision import disable_autocast

OPERATIONS = (
    *("rotate", "shear_x", "shear_y", "translate_x", "translate_y"),
    *("brightness", "saturation", "contrast", "sharpness"),
    *("autocontrast", "posterize", "solarize"),
)


def warp_images(images: Tensor, *coefficients: Tensor) -> Tensor:
    """Resample images bilinearly, with black padding, and return them as float32.

    Args:
        images: `[B, C, H, W]`.
        *coefficients: Six `[B]` tensors, the rows of each image's 2 x 3 matrix from output to input
            coordinates, which span -1 to 1 on both axes.
    """
    with disable_autocast(images):
        theta = torch.stack(coefficients, dim=1).unflatten(1, (2, 3))
        grid = functional.affine_grid(theta, list(images.shape), align_corners=False)
        return functional.grid_sample(images.float(), grid, align_corners=False)


def apply_rand_augment(images: Tensor, operation_count: int, magnitude: float) -> Tensor:
    """Apply `operation_count` distinct random operations to each image.

    Args:
        images: uint8 `[B, C, H, W]`.
        operation_count: The number of `OPERATIONS` per image.
        magnitude: Each strength is uniform from `-magnitude` to `magnitude`, at most 1.
    """
    keys, noise = torch.rand(2, len(OPERATIONS), len(images), device=images.device)
    selected_mask = keys.argsort(dim=0) < operation_count
    return apply_operations(images, selected_mask * magnitude * (2 * noise - 1))


def apply_operations(images: Tensor, strengths: Tensor) -> Tensor:
    """Apply `OPERATIONS` in order, and return uint8 `[B, C, H, W]`.

    A strength of 1 is the maximum of torchvision's RandAugment: a rotation of 30 degrees, a shear
    of 0.3, a translation of 45% of the side, a factor of 1.9 for the four enhancements, 4 discarded
    bits, or inversion of all values. Autocontrast is fully applied at any strength other than 0.

    Args:
        images: uint8 `[B, C, H, W]`. Saturation changes only images with 3 channels.
        strengths: `[12, B]`, from -1 to 1. The last three operations ignore the sign.
    """
    x = _apply_geometry(images, *strengths[:5])
    brightness, saturation, contrast, sharpness = 1 + 0.9 * strengths[5:9, :, None, None, None]
    autocontrast, posterize, solarize = strengths[9:, :, None, None, None].abs()

    x = (x * brightness).clamp(0, 255)
    gray = 0.299 * x[:, :1] + 0.587 * x[:, 1:2] + 0.114 * x[:, 2:] if x.shape[1] == 3 else x
    x = gray.lerp(x, saturation)
    x = gray.mean(dim=(1, 2, 3), keepdim=True).lerp(x, contrast)
    blurred = functional.avg_pool2d(x, 3, stride=1, padding=1, count_include_pad=False)
    # torchvision's smoothing kernel is 9/13 of this box filter plus 4/13 of the identity.
    x = x.lerp(blurred, (1 - sharpness) * 9 / 13).clamp(0, 255).round()

    low, high = x.amin(dim=(2, 3), keepdim=True), x.amax(dim=(2, 3), keepdim=True)
    stretched_mask = (autocontrast > 0) & (high > low)
    low, high = low.where(stretched_mask, 0), high.where(stretched_mask, 255)
    pixels = ((x - low) * (255 / (high - low))).round().byte()

    bit_count = (4 * posterize).round().byte()
    pixels = pixels >> bit_count << bit_count
    return torch.where(pixels >= 256 * (1 - solarize), 255 - pixels, pixels)


def _apply_geometry(images: Tensor, rotation: Tensor, *shears_and_shifts: Tensor) -> Tensor:
    """Rotate, shear and translate with one interpolation."""
    shear_x, shear_y = (0.3 * strength for strength in shears_and_shifts[:2])
    shift_x, shift_y = (2 * 0.45 * strength for strength in shears_and_shifts[2:])
    angle = (30 * rotation).deg2rad()
    cos, sin, aspect = angle.cos(), angle.sin(), images.shape[2] / images.shape[3]
    first_row = cos - sin * shear_y, (cos * shear_x - sin) * aspect, shift_x
    second_row = (sin + cos * shear_y) / aspect, cos + sin * shear_x, shift_y
    return warp_images(images, *first_row, *second_row)
