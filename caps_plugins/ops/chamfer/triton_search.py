"""Nearest neighbors on a GPU. No distance is stored."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from caps_plugins.ops import triton_launch
from caps_plugins.ops.triton_launch import ceil_div

_TILES = [
    {"QUERIES": queries, "CANDIDATES": candidates, "num_warps": 4}
    for queries, candidates in ((128, 32), (64, 64), (256, 16))
]


def find_nearest(
    x: Tensor, y: Tensor, x_lengths: Tensor, y_lengths: Tensor, norm: int
) -> tuple[Tensor, Tensor]:
    """See `custom_op.find_nearest`. One pass for both directions would need barriers."""
    x, y = (points.transpose(1, 2).contiguous() for points in (x, y))  # [B, D, P]
    return _search(x, y, y_lengths, norm), _search(y, x, x_lengths, norm)


def _search(queries: Tensor, candidates: Tensor, lengths: Tensor, norm: int) -> Tensor:
    (cloud_count, dim, query_count), candidate_count = queries.shape, candidates.shape[2]
    indices = queries.new_empty(cloud_count, query_count, dtype=torch.int64)
    triton_launch.launch(
        _find_nearest,
        lambda tile: (cloud_count * ceil_div(query_count, tile["QUERIES"]),),
        _TILES,
        indices.numel() * candidate_count,
        *(queries, candidates, lengths.contiguous(), indices, query_count, candidate_count),
        DIM=dim,
        SQUARED=norm == 2,
    )
    return indices


@triton.jit
def _find_nearest(
    queries_ptr: tensor,
    candidates_ptr: tensor,
    lengths_ptr: tensor,
    indices_ptr: tensor,
    query_count: tensor,
    candidate_count: tensor,
    DIM: constexpr,
    SQUARED: constexpr,
    QUERIES: constexpr,
    CANDIDATES: constexpr,
) -> None:
    """Each element of a `[CANDIDATES, QUERIES]` tile keeps its own minimum until the end."""
    tile_count = tl.cdiv(query_count, QUERIES)
    cloud = (tl.program_id(0) // tile_count).to(tl.int64)
    queries = tl.program_id(0) % tile_count * QUERIES + tl.arange(0, QUERIES)
    length = tl.minimum(tl.load(lengths_ptr + cloud), candidate_count).to(tl.int32)
    lanes = tl.arange(0, CANDIDATES)
    coordinates = ()  # type: tuple
    for axis in tl.static_range(DIM):
        query_ptrs = queries_ptr + (cloud * DIM + axis) * query_count + queries
        coordinates += (tl.load(query_ptrs, mask=queries < query_count, other=0)[None, :],)

    minimum = tl.full((CANDIDATES, QUERIES), float("inf"), tl.float32)
    argmin_start = tl.zeros((CANDIDATES, QUERIES), tl.int32)
    for start in range(0, length, CANDIDATES):
        distance = tl.zeros((CANDIDATES, QUERIES), tl.float32)
        for axis in tl.static_range(DIM):
            candidate_ptrs = candidates_ptr + (cloud * DIM + axis) * candidate_count + start + lanes
            candidate = tl.load(candidate_ptrs, mask=start + lanes < length, other=float("inf"))
            difference = coordinates[axis] - candidate[:, None]
            distance += difference * difference if SQUARED else tl.abs(difference)
        argmin_start = tl.where(distance < minimum, start, argmin_start)
        minimum = tl.where(distance < minimum, distance, minimum)

    is_minimum = minimum == tl.min(minimum, axis=0)[None, :]
    argmin = tl.min(
        tl.where(is_minimum, argmin_start + lanes[:, None], candidate_count - 1), axis=0
    )
    tl.store(indices_ptr + cloud * query_count + queries, argmin, mask=queries < query_count)
