"""Operations on packed sets: rows of many sets in one tensor, delimited by `ptr`."""

from collections.abc import Iterator

import torch
from torch import Tensor

from caps_plugins.ops.backends import is_readable
from caps_plugins.ops.packing import get_cloud_index


class PackedSets:
    """Sums and broadcasts over packed sets, with static shapes and no host reads.

    Args:
        ptr: `[B + 1]` row offsets of the sets.
        row_count: Total number of rows `T`.
    """

    def __init__(self, ptr: Tensor, row_count: int) -> None:
        self.sizes = ptr[1:] - ptr[:-1]
        self.set_index = get_cloud_index(ptr, 0, row_count)

    def sum_rows(self, rows: Tensor) -> Tensor:
        """Sum `rows`, `[T, ...]`, within each set, to `[B, ...]`."""
        totals = rows.new_zeros(self.sizes.shape[0], *rows.shape[1:])
        return totals.index_add(0, self.set_index, rows)

    def broadcast_to_rows(self, values: Tensor) -> Tensor:
        """Repeat `values`, `[B, ...]`, for each row of its set, to `[T, ...]`."""
        return values.index_select(0, self.set_index)


def can_group_by_size(ptr: Tensor) -> bool:
    """Return whether reading `ptr` neither synchronizes a device nor breaks a traced graph."""
    return ptr.is_cpu and is_readable(ptr)


def group_by_size(ptr: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the set indices, `[B]`, and row indices, `[B, size]`, of each nonzero set size."""
    sizes = ptr[1:] - ptr[:-1]
    for size in sizes[sizes > 0].unique().tolist():
        set_indices = (sizes == size).nonzero()[:, 0]
        yield set_indices, ptr[set_indices, None] + torch.arange(size, device=ptr.device)
