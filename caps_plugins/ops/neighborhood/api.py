"""The public functions for sampling, neighbor search and pooling."""

import torch
from torch import Tensor

from caps_plugins.checks import (
    check_choice,
    check_floating,
    check_integral,
    check_positive,
    check_shape,
)
from caps_plugins.ops.backends import choose_backend, is_exporting, is_readable
from caps_plugins.ops.neighborhood import custom_op, reference
from caps_plugins.ops.packing import check_ptr
from caps_plugins.ops.precision import get_accumulation_dtype, upcast


def farthest_points(
    pos: Tensor, ptr: Tensor, count: int, backend: str = "auto", *, start: str = "direction"
) -> Tensor:
    """Sample points of each cloud, each the farthest from those before it.

    Apart from exact ties, the order and repetition of the input have no effect. Every prefix of
    the result is such a sample too. Points that are not finite are skipped.

    Args:
        pos: `[T, 3]`, the points, cloud after cloud.
        ptr: `[B + 1]`. Cloud `b` is `pos[ptr[b]:ptr[b + 1]]`.
        count: Points to sample per cloud.
        backend: `"auto"`, `"torch"`, `"numba"` or `"triton"`.
        start: The first point: `"direction"` is the extreme in a fixed direction, and
            `"farthest"` the farthest from the origin, which a rotation does not change.

    Returns:
        `[B, count]` row indices. A cloud with fewer distinct points repeats its sample, one with
        no finite point gets its first row, and an empty one gets row 0.
    """
    ptr = _check_clouds("pos", pos, ptr)
    check_positive("count", count)
    check_choice("start", start, ("direction", "farthest"))
    pos = upcast(pos.detach())
    resolved = choose_backend(backend, "pos", pos, op="farthest_points")
    if backend == "torch":
        rows, distinct_counts = reference.farthest_points(pos, ptr, count, start == "farthest")
    else:  # Also on export, so that the graph has one node and not one loop body per point.
        rows, distinct_counts = custom_op.farthest_points(
            pos, ptr, count, start == "farthest", resolved
        )
    return rows.gather(1, torch.arange(count, device=pos.device) % distinct_counts[:, None])


def k_nearest(
    queries: Tensor, ptr: Tensor, points: Tensor, k: int, backend: str = "auto"
) -> Tensor:
    """Find each query's nearest points. It compares all pairs, so `S` should be a few thousand.

    Args:
        queries: `[T, 3]`, cloud after cloud.
        ptr: `[B + 1]`. Cloud `b`'s queries are `queries[ptr[b]:ptr[b + 1]]`.
        points: `[B, S, 3]`, the points that each cloud's queries search.
        k: Neighbors per query, at most `S`.
        backend: `"auto"`, `"torch"`, `"chunked"`, `"numba"` or `"triton"`.

    Returns:
        `[T, k]` indices from 0 to `S - 1`, nearest first.
    """
    ptr = _check_clouds("queries", queries, ptr)
    check_shape("points", points, "B S C", B=ptr.shape[0] - 1, C=3)
    if check_positive("k", k) > points.shape[1]:
        raise ValueError(f"k must be at most the {points.shape[1]} points of a cloud, got {k}.")
    queries = upcast(queries.detach())
    points = points.detach().to(queries.dtype)
    pair_count = queries.shape[0] * points.shape[1]
    resolved = choose_backend(
        backend, "queries", queries, op="k_nearest", element_count=pair_count, k=k
    )
    # An export keeps the op, whose ONNX translation is much faster than the reference's.
    if resolved == "torch" and not (backend == "auto" and is_exporting()):
        return reference.k_nearest(queries, ptr, points, k)
    return custom_op.k_nearest(queries, ptr, points, k, resolved)


def edge_max(x: Tensor, neighbours: Tensor, backend: str = "auto") -> Tensor:
    """Return `max(x[j] - x[i])` over the neighbors `j` of each cloud's first `Q` points `i`.

    Args:
        x: `[B, S, C]`, the points' features.
        neighbours: `[B, Q, k]`, indices from 0 to `S - 1`, with `k` at most 256.
        backend: `"auto"`, `"torch"`, `"numba"` or `"triton"`.

    Returns:
        `[B, Q, C]`.
    """
    check_shape("x", x, "B S C")
    check_floating("x", x)
    check_shape("neighbours", neighbours, "B Q K", B=x.shape[0])
    check_integral("neighbours", neighbours)
    if neighbours.shape[1] > x.shape[1] or not 0 < neighbours.shape[2] <= 256:
        raise ValueError(
            f"neighbours must be for at most {x.shape[1]} points, with 1 to 256 each, got"
            f" {list(neighbours.shape)}."
        )

    backend = choose_backend(
        backend, "x", x, op="edge_max", width=x.shape[2], neighbor_count=neighbours.shape[2]
    )
    if backend not in ("numba", "triton"):
        return reference.edge_max(x, neighbours.long())
    keeps_dtype = backend == "triton" or x.dtype == torch.bfloat16
    features = x if keeps_dtype else x.to(get_accumulation_dtype(x.dtype))
    return custom_op.edge_max(features, neighbours.to(x.device, torch.int64), backend)[0].to(
        x.dtype
    )


def _check_clouds(name: str, pos: Tensor, ptr: Tensor) -> Tensor:
    """Check packed clouds, and return `ptr` as int64 on their device."""
    check_shape(name, pos, "T C", C=3)
    check_floating(name, pos)
    check_shape("ptr", ptr, "B+1")
    check_integral("ptr", ptr)
    if pos.shape[0] == 0:
        raise ValueError(f"{name} must contain at least 1 point, got none.")
    if ptr.is_cpu and is_readable(ptr):
        check_ptr(ptr, pos.shape[0])
    return ptr.to(pos.device, torch.int64, non_blocking=pos.is_cuda)
