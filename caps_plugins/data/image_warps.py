"""Affine warps of uint8 images. Coordinates are pixels from the center, x right and y down."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from caps_plugins.ops.frames import make_grid_points


def make_affine_matrices(
    rotation: Tensor | float = 0.0,
    shear: Tensor | float = 0.0,
    scale_x: Tensor | float = 1.0,
    scale_y: Tensor | float = 1.0,
) -> Tensor:
    """Return `[..., 2, 2]` matrices that rotate, then shear, then scale. Arguments broadcast.

    Args:
        rotation: The counterclockwise angle in degrees.
        shear: The multiple of y that is added to x.
        scale_x: The horizontal scale factor.
        scale_y: The vertical scale factor.
    """
    values = (torch.as_tensor(value).float() for value in (rotation, shear, scale_x, scale_y))
    degrees, shear, scale_x, scale_y = torch.broadcast_tensors(*values)
    cos, sin = degrees.deg2rad().cos(), degrees.deg2rad().sin()
    first_row = scale_x * (cos - shear * sin), scale_x * (sin + shear * cos)
    return torch.stack([*first_row, -scale_y * sin, scale_y * cos], dim=-1).unflatten(-1, (2, 2))


def warp_images(images: Tensor, matrices: Tensor, shifts: Tensor) -> Tensor:
    """Move each pixel from `p` to `matrix @ p + shift`, with bilinear interpolation on black.

    Args:
        images: uint8 `[B, C, H, W]`.
        matrices: `[B, 2, 2]`, or `[2, 2]` for all images.
        shifts: `[B, 2]`, or `[2]` for all images, in pixels.

    Returns:
        uint8 `[B, C, H, W]`.
    """
    batch_size, _, height, width = images.shape
    points = make_grid_points(height, width, matrices)
    sources = (points - shifts[..., None, :]) @ matrices.inverse().mT
    grid = (2 * sources / torch.tensor([width, height])).unflatten(-2, (height, width))
    warped = functional.grid_sample(
        images.float(), grid.expand(batch_size, -1, -1, -1), align_corners=False
    )
    return warped.round().to(images.dtype)


class ImageWarp(NamedTuple):
    """A family of affine maps with one parameter.

    Attributes:
        parameter: The parameter's name.
        identity: The value that leaves an image unchanged.
        make_map: Returns the matrix and the shift of `warp_images` for a value.
    """

    parameter: str
    identity: float
    make_map: Callable[[float], tuple[Tensor, Tensor]]


def _make_linear_map(**parameters: float) -> tuple[Tensor, Tensor]:
    return make_affine_matrices(**parameters), torch.zeros(2)


IMAGE_WARPS = {
    "rotation": ImageWarp("degrees", 0, lambda value: _make_linear_map(rotation=value)),
    "shear": ImageWarp("slope", 0, lambda value: _make_linear_map(shear=value)),
    "scale": ImageWarp("factor", 1, lambda value: _make_linear_map(scale_x=value, scale_y=value)),
    "shift": ImageWarp("pixels", 0, lambda value: (torch.eye(2), value * torch.ones(2))),
}
