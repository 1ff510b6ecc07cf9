"""The capsule non-linearity."""

import torch
from torch import Tensor

from caps_plugins.checks import check_floating
from caps_plugins.ops.precision import upcast


def squash(vectors: Tensor, dim: int = -1) -> Tensor:
    """Keep each vector's direction and map its length `n` to `n² / (1 + n²)`.

    This is PointCaps' Eq. 3 with one `n` cancelled, so the zero vector needs no epsilon.

    Args:
        vectors: A floating-point tensor of any shape. The result has its shape and dtype.
        dim: The axis along which the vectors lie.
    """
    check_floating("vectors", vectors)
    upcast_vectors = upcast(vectors)  # 300² overflows float16.
    length = torch.linalg.vector_norm(upcast_vectors, dim=dim, keepdim=True)
    return (upcast_vectors * (length / (1 + length.square()))).to(vectors.dtype)


def compute_squash_jacobian(vectors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return `(gain, radial, stretch)`: squash's Jacobian at `v` is `gain * I + radial vᵀ`.

    It maps `v` to `stretch * v`. For a long `v` the two terms cancel, so `stretch` is separate.
    """
    length = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
    damping = 1 / (1 + length.square())
    direction = vectors / length.clamp_min(torch.finfo(vectors.dtype).tiny)
    gain = length * damping
    return gain, direction * (damping * (2 * damping - 1)), 2 * gain * damping
