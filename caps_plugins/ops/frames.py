"""Affine frames in images.

A frame is a `[..., 2, 3]` matrix `[A | t]` that maps a point `p` of an object or part to the image
point `A p + t`. Image points are pixels from the image's center, with x right and y down. A
direction is a unit vector, `[..., 2]`, which also stands for the rotation of the x axis onto it.
"""

import torch
from torch import Tensor
from torch.nn import functional


def make_grid_points(height: int, width: int, like: Tensor) -> Tensor:
    """Return `[height * width, 2]` pixel centers, x then y, with `like`'s dtype and device."""
    y, x = (
        torch.arange(size, dtype=like.dtype, device=like.device) - (size - 1) / 2
        for size in (height, width)
    )
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=2).flatten(0, 1)


def make_square_grid(size: int, radius: float, like: Tensor) -> Tensor:
    """Return `make_grid_points(size, size, like)`, scaled to cover `-radius` to `radius`."""
    return make_grid_points(size, size, like) * (2 * radius / size)


def rotate_vectors(vectors: Tensor, direction: Tensor) -> Tensor:
    """Return the complex product of `vectors` and `direction`, both `[..., 2]`."""
    (x, y), (cos, sin) = vectors.unbind(-1), direction.unbind(-1)
    return torch.stack([cos * x - sin * y, sin * x + cos * y], dim=-1)


def make_similarity_frames(x_axis: Tensor, origin: Tensor) -> Tensor:
    """Return `[..., 2, 3]` frames without shear from their `x_axis` and `origin`, `[..., 2]`."""
    x, y = x_axis.unbind(-1)
    return torch.stack([x_axis, torch.stack([-y, x], dim=-1), origin], dim=-1)


def compose_frames(outer: Tensor, inner: Tensor) -> Tensor:
    """Return the frames that apply `inner`, then `outer`. Both are `[..., 2, 3]`."""
    return outer[..., :2] @ inner + functional.pad(outer[..., 2:], (2, 0))


def invert_frames(frames: Tensor) -> Tensor:
    """Return the inverses of `frames`, `[..., 2, 3]`."""
    a, b, x, c, d, y = frames.flatten(-2).unbind(-1)
    adjugate = torch.stack([d, -b, b * y - d * x, -c, a, c * x - a * y], dim=-1)
    return (adjugate / (a * d - b * c)[..., None]).unflatten(-1, (2, 3))


def sample_in_frames(images: Tensor, frames: Tensor, points: Tensor) -> Tensor:
    """Interpolate images bilinearly at points of frames. Values outside an image are 0.

    Args:
        images: `[B, C, H, W]`.
        frames: `[B, N, 2, 3]`.
        points: `[P, 2]`, in the coordinates of each frame.

    Returns:
        `[B, C, N, P]`.
    """
    height, width = images.shape[2:]
    normalized = torch.stack([frames[:, :, 0] * (2 / width), frames[:, :, 1] * (2 / height)], dim=2)
    grid = normalized @ functional.pad(points, (0, 1), value=1.0).T  # [B, N, 2, P]
    return functional.grid_sample(images, grid.transpose(2, 3), align_corners=False)


def compute_moment_frames(mass: Tensor, isotropy: float) -> Tensor:
    """Return the frames in which images have their centroid at 0 and about unit covariance.

    `A` is the symmetric square root of `covariance + isotropy * trace(covariance) * I`. If an image
    is shifted, rotated or scaled, the frame follows it except for a rotation. With `isotropy=0`
    this holds for every affine map.

    Args:
        mass: Non-negative `[B, H, W]`. An image without mass gets a small frame at its center.
        isotropy: Limits how much a thin shape is stretched.

    Returns:
        `[B, 2, 3]`.
    """
    x, y = make_grid_points(mass.shape[1], mass.shape[2], mass).unbind(1)
    weights = functional.normalize(mass.flatten(1), p=1, dim=1)
    mean_x, mean_y = (weights @ torch.stack([x, y], dim=1)).unbind(1)
    x, y = x - mean_x[:, None], y - mean_y[:, None]
    xx, xy, yy = ((weights * product).sum(dim=1) for product in (x * x, x * y, y * y))
    ridge = isotropy * (xx + yy) + 1 / 12  # 1 / 12 is the variance of one pixel.
    xx, yy = xx + ridge, yy + ridge
    root_determinant = (xx * yy - xy * xy).sqrt()
    norm = (xx + yy + 2 * root_determinant).sqrt()
    a, b, d = (xx + root_determinant) / norm, xy / norm, (yy + root_determinant) / norm
    return torch.stack([a, b, mean_x, b, d, mean_y], dim=1).unflatten(1, (2, 3))
