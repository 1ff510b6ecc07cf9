"""Nearest neighbors between two padded batches of clouds, as indices."""

from typing import Any

import torch
from torch import Tensor

from caps_plugins.ops.chamfer import reference
from caps_plugins.ops.precision import upcast

_OP = "caps_plugins::nearest"
torch.library.define(
    _OP,
    "(Tensor x, Tensor y, Tensor x_lengths, Tensor y_lengths, int norm, str backend)"
    " -> (Tensor, Tensor)",
)


def find_nearest(
    x: Tensor, y: Tensor, x_lengths: Tensor, y_lengths: Tensor, norm: int, backend: str
) -> tuple[Tensor, Tensor]:
    """Return the index of each point's nearest in the other cloud: `[B, P]` and `[B, Q]`.

    Indices are always in range, also for padding and for points that are not finite.
    """
    x, y = upcast(x.detach()), upcast(y.detach())
    if backend == "torch":
        return reference.find_nearest(x, y, x_lengths, y_lengths, norm)
    return torch.ops.caps_plugins.nearest(x, y, x_lengths, y_lengths, norm, backend)


def check_lengths(name: str, lengths: Tensor, padded_size: int) -> None:
    """Raise ValueError unless every cloud has from 1 to `padded_size` points."""
    for cloud, length in enumerate(lengths.tolist()):
        if length == 0:
            raise ValueError(
                f"Cloud {cloud} of {name} is empty, but a Chamfer distance needs at least 1 point."
                " Leave that cloud out of the batch."
            )
        if not 0 < length <= padded_size:
            raise ValueError(
                f"{name}_lengths[{cloud}] must be from 1 to {padded_size}, the padded size of"
                f" {name}, got {length}."
            )


@torch.library.impl(_OP, "default")
def _search(
    x: Tensor, y: Tensor, x_lengths: Tensor, y_lengths: Tensor, norm: int, backend: str
) -> tuple[Tensor, Tensor]:
    if x.device.type == "cpu":  # Compiled callers could not check.
        check_lengths("x", x_lengths, x.shape[1])
        check_lengths("y", y_lengths, y.shape[1])
    if backend == "numba":
        from caps_plugins.ops.chamfer import numba_search

        return numba_search.find_nearest(x, y, x_lengths, y_lengths, norm)
    if backend == "triton":
        from caps_plugins.ops.chamfer import triton_search

        return triton_search.find_nearest(x, y, x_lengths, y_lengths, norm)
    return reference.find_nearest_in_chunks(x, y, x_lengths, y_lengths, norm)


@torch.library.register_fake(_OP)
def _allocate_indices(x: Tensor, y: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape[:2], dtype=torch.int64), y.new_empty(y.shape[:2], dtype=torch.int64)
