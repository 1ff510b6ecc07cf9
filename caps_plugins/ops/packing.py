"""Conversions between PyG's `batch` vector and packed clouds with a `ptr`."""

import torch
from torch import Tensor

from caps_plugins.checks import check_integral, check_shape
from caps_plugins.ops.backends import is_readable


def pack_rows(
    rows: Tensor, batch: Tensor | None, dim_size: int | None
) -> tuple[Tensor | None, Tensor]:
    """Return the permutation that sorts `rows` by cloud (`None` if sorted), and `ptr`.

    Args:
        rows: `[T, ...]`, one row per point.
        batch: `[T]`, each row's cloud, in any order. `None` means one cloud.
        dim_size: The number of clouds. Without it, a GPU has to wait while `batch` is read.
    """
    count = rows.shape[0]
    if batch is None:
        return None, torch.arange(2, device=rows.device) * count
    check_shape("batch", batch, "T", T=count)
    check_integral("batch", batch)
    if dim_size is None:
        dim_size = int(batch.max()) + 1 if count else 0
    order = None
    can_read = batch.is_cpu and is_readable(batch)
    if not can_read or (batch[1:] < batch[:-1]).any():
        batch, order = batch.sort(stable=True)
    if can_read and count and not 0 <= batch[0] <= batch[-1] < dim_size:
        raise ValueError(
            f"batch must contain cloud indices from 0 to {dim_size - 1},"
            f" got {int(batch[0])} to {int(batch[-1])}."
        )
    clouds = torch.arange(dim_size + 1, device=batch.device)
    return order, torch.searchsorted(batch.contiguous(), clouds)


def unpack_rows(rows: Tensor, order: Tensor | None) -> Tensor:
    """Undo the permutation `order` of `pack_rows` on a result for each packed row."""
    return rows if order is None else rows[order.argsort()]


def make_uniform_ptr(sets: Tensor) -> Tensor:
    """Return the `ptr` of `[B, N, ...]` once its first two axes are flattened."""
    return torch.arange(sets.shape[0] + 1, device=sets.device) * sets.shape[1]


def has_points(ptr: Tensor) -> Tensor:
    """Return `[B, 1]`, whether each cloud has at least one point."""
    return (ptr[1:] > ptr[:-1])[:, None]


def select_evenly_spaced_rows(ptr: Tensor, count: int) -> Tensor:
    """Return `[B, count]` row indices. A smaller cloud repeats rows; an empty one gets any row."""
    steps = torch.arange(count, device=ptr.device)
    rows = ptr[:-1, None] + steps * (ptr[1:] - ptr[:-1])[:, None] // count
    return torch.minimum(rows, ptr[-1:] - 1)


def get_cloud_index(ptr: Tensor, start: int, stop: int) -> Tensor:
    """Return the cloud index of each packed row from `start` to `stop`."""
    rows = torch.arange(start, stop, device=ptr.device)
    return torch.searchsorted(ptr[1:-1].contiguous(), rows, right=True)


def check_ptr(ptr: Tensor, row_count: int) -> None:
    """Raise ValueError unless `ptr` partitions `row_count` rows. A GPU asserts it on the device."""
    if ptr.is_cuda:
        is_valid = (ptr[0] == 0) & (ptr[-1] == row_count) & (ptr[1:] >= ptr[:-1]).all()
        torch._assert_async(  # torch has no public form.
            is_valid, "ptr must be non-decreasing, from 0 to the number of rows in x."
        )
    if ptr.device.type != "cpu":
        return
    offsets = ptr.tolist()
    if offsets[0] != 0 or offsets[-1] != row_count or offsets != sorted(offsets):
        description = (
            offsets
            if len(offsets) <= 8
            else f"{len(offsets)} entries from {offsets[0]} to {offsets[-1]}"
        )
        raise ValueError(
            f"ptr must be non-decreasing, from 0 to {row_count}, the number of rows in x,"
            f" got {description}."
            " Cloud b is x[ptr[b]:ptr[b + 1]]."
        )
