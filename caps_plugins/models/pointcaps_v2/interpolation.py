"""Interpolation of values from sampled points to query points."""

from typing import Protocol

from torch import Tensor

from caps_plugins.ops import k_nearest
from caps_plugins.ops.packing import get_cloud_index, unpack_rows


class SampledClouds(Protocol):
    """Packed clouds with a farthest point sample, `[B, S, 3]`, as in `backbone.Levels`."""

    @property
    def sample(self) -> Tensor: ...
    @property
    def pos(self) -> Tensor: ...
    @property
    def ptr(self) -> Tensor: ...
    @property
    def order(self) -> Tensor | None: ...


def interpolate_to_input(clouds: SampledClouds, values: Tensor) -> Tensor:
    """Interpolate `values`, `[B, Q, C]`, at a prefix of the sample to `[T, C]` in input order."""
    rows = interpolate(values, clouds.sample[:, : values.shape[1]], clouds.pos, clouds.ptr)
    return unpack_rows(rows, clouds.order)


def interpolate(values: Tensor, points: Tensor, queries: Tensor, ptr: Tensor) -> Tensor:
    """Average the values of each query's 3 nearest points, weighted by inverse squared distance.

    Args:
        values: `[B, S, C]` values at `points`.
        points: `[B, S, 3]` positions.
        queries: `[T, 3]` packed positions.
        ptr: `[B + 1]` row offsets of the clouds in `queries`.

    Returns:
        `[T, C]` values.
    """
    cloud_offsets = get_cloud_index(ptr, 0, queries.shape[0]) * points.shape[1]
    rows = (
        k_nearest(queries, ptr, points, min(3, points.shape[1])) + cloud_offsets[:, None]
    ).T.contiguous()
    neighbors = points.flatten(0, 1).index_select(0, rows.flatten()).view(*rows.shape, 3)
    weights = 1 / ((neighbors - queries).float().square().sum(dim=2, keepdim=True) + 1e-8)
    weights = (weights / weights.sum(dim=0)).to(values.dtype)
    table = values.flatten(0, 1)
    interpolated = table.index_select(0, rows[0]) * weights[0]
    for row, weight in zip(rows[1:], weights[1:], strict=True):
        interpolated = interpolated.addcmul(table.index_select(0, row), weight)
    return interpolated
