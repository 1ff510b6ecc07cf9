"""Nearest neighbors from the table of all distances, in pure PyTorch."""

import torch
from torch import Tensor

CPU_CHUNK_PAIRS = 2**20
DEVICE_CHUNK_PAIRS = 2**26


def make_valid_mask(points: Tensor, lengths: Tensor) -> Tensor:
    """Return `[B, P]`, false for padding."""
    return torch.arange(points.shape[1], device=points.device) < lengths[:, None]


def find_nearest(
    x: Tensor, y: Tensor, x_lengths: Tensor, y_lengths: Tensor, norm: int
) -> tuple[Tensor, Tensor]:
    """Return both directions' indices from all `[B, P, Q]` distances."""
    distances = _compute_distances(
        x, y, make_valid_mask(x, x_lengths), make_valid_mask(y, y_lengths), norm
    )
    return distances.argmin(dim=2), distances.argmin(dim=1)


def find_nearest_in_chunks(
    x: Tensor, y: Tensor, x_lengths: Tensor, y_lengths: Tensor, norm: int
) -> tuple[Tensor, Tensor]:
    """Return the same indices from a few rows of the table at a time."""
    pairs = CPU_CHUNK_PAIRS if x.device.type == "cpu" else DEVICE_CHUNK_PAIRS
    rows = max(1, pairs // max(1, y.shape[0] * y.shape[1]))
    x_mask, y_mask = make_valid_mask(x, x_lengths), make_valid_mask(y, y_lengths)
    x_to_y = torch.empty_like(x_mask, dtype=torch.int64)
    y_to_x = torch.zeros_like(y_mask, dtype=torch.int64)
    minimum = y.new_full(y.shape[:2], torch.inf)
    for start in range(0, x.shape[1], rows):
        chunk = slice(start, start + rows)
        distances = _compute_distances(x[:, chunk], y, x_mask[:, chunk], y_mask, norm)
        x_to_y[:, chunk] = distances.argmin(dim=2)
        chunk_minimum, index = distances.min(dim=1)
        y_to_x = torch.where(chunk_minimum < minimum, index + start, y_to_x)
        minimum = torch.minimum(chunk_minimum, minimum)
    return x_to_y, y_to_x


def _compute_distances(x: Tensor, y: Tensor, x_mask: Tensor, y_mask: Tensor, norm: int) -> Tensor:
    # From differences: the expanded square loses every digit far from the origin.
    distances = x.new_zeros(x.shape[0], x.shape[1], y.shape[1])
    for axis in range(x.shape[2]):
        difference = x[:, :, None, axis] - y[:, None, :, axis]
        distances += difference.square() if norm == 2 else difference.abs()
    return distances.masked_fill(~(x_mask[:, :, None] & y_mask[:, None, :]), torch.inf)
