"""The neighborhood ops as `torch.library` ops. They check the indices that a CPU kernel trusts."""

from typing import Any

import torch
from torch import Tensor

from caps_plugins.ops.neighborhood import reference
from caps_plugins.ops.packing import check_ptr
from caps_plugins.ops.precision import get_accumulation_dtype

_SAMPLE, _SEARCH = "caps_plugins::farthest_points", "caps_plugins::k_nearest"
_POOL, _UNPOOL = "caps_plugins::edge_max", "caps_plugins::edge_max_backward"
torch.library.define(
    _SAMPLE,
    "(Tensor pos, Tensor ptr, int count, bool start_at_farthest, str backend) -> (Tensor, Tensor)",
)
torch.library.define(
    _SEARCH, "(Tensor queries, Tensor ptr, Tensor points, int k, str backend) -> Tensor"
)
torch.library.define(_POOL, "(Tensor x, Tensor neighbors, str backend) -> (Tensor, Tensor)")
torch.library.define(
    _UNPOOL,
    "(Tensor grad, Tensor neighbors, Tensor argmax_ranks, SymInt point_count, str backend)"
    " -> Tensor",
)
farthest_points = torch.ops.caps_plugins.farthest_points.default
k_nearest = torch.ops.caps_plugins.k_nearest.default
edge_max = torch.ops.caps_plugins.edge_max.default


@torch.library.register_fake(_SAMPLE)
def _allocate_sample(pos: Tensor, ptr: Tensor, count: int, *_: Any) -> tuple[Tensor, Tensor]:
    rows = pos.new_empty(ptr.shape[0] - 1, count, dtype=torch.int64)
    return rows, rows.new_empty(rows.shape[0])


@torch.library.register_fake(_SEARCH)
def _allocate_neighbors(queries: Tensor, ptr: Tensor, points: Tensor, k: int, *_: Any) -> Tensor:
    return queries.new_empty(queries.shape[0], k, dtype=torch.int64)


@torch.library.register_fake(_POOL)
def _allocate_pooled(x: Tensor, neighbors: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """The result, and for each of its elements the argmax among the `k` neighbors."""
    shape = *neighbors.shape[:2], x.shape[2]
    return x.new_empty(shape), x.new_empty(shape)


@torch.library.register_fake(_UNPOOL)
def _allocate_grad(
    grad: Tensor, neighbors: Tensor, argmax_ranks: Tensor, point_count: int, *_: Any
) -> Tensor:
    return grad.new_empty(grad.shape[0], point_count, grad.shape[2])


@torch.library.impl(_SAMPLE, "default")
def _sample(
    pos: Tensor, ptr: Tensor, count: int, start_at_farthest: bool, backend: str
) -> tuple[Tensor, Tensor]:
    results = _allocate_sample(pos, ptr, count)
    if backend == "triton":
        from caps_plugins.ops.neighborhood import triton_kernels

        triton_kernels.sample_farthest_points(pos, ptr, start_at_farthest, *results)
    elif pos.is_cpu:
        from caps_plugins.ops.neighborhood import numba_kernels as kernels

        check_ptr(ptr, len(pos))
        kernel = (
            kernels.sample_from_farthest if start_at_farthest else kernels.sample_from_direction
        )
        kernels.run_kernel(kernel, len(ptr) - 1, 4 * len(pos) * count, pos, ptr, *results)
    else:
        results = reference.farthest_points(pos, ptr, count, start_at_farthest)
    return results


@torch.library.impl(_SEARCH, "default")
def _search(queries: Tensor, ptr: Tensor, points: Tensor, k: int, backend: str) -> Tensor:
    neighbors = _allocate_neighbors(queries, ptr, points, k)
    if backend == "triton":
        from caps_plugins.ops.neighborhood import triton_kernels

        triton_kernels.find_k_nearest(queries, ptr, points, neighbors)
    elif backend == "numba":
        from caps_plugins.ops.neighborhood import numba_kernels as kernels

        check_ptr(ptr, len(queries))
        operation_count = 4 * neighbors.numel() * points.shape[1]
        kernels.run_kernel(
            kernels.search_k_nearest, len(queries), operation_count, queries, ptr, points, neighbors
        )
    else:
        neighbors = reference.k_nearest_in_chunks(queries, ptr, points, k)
    return neighbors


@torch.library.impl(_POOL, "default")
def _pool(x: Tensor, neighbors: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    results = _allocate_pooled(x, neighbors)
    if backend == "triton":
        from caps_plugins.ops.neighborhood import triton_kernels

        triton_kernels.pool_edges(x, neighbors, *results)
        return results
    from caps_plugins.ops.neighborhood import numba_kernels as kernels

    operation_count = 4 * neighbors.numel() * x.shape[2]
    if not all(
        kernels.run_kernel(kernels.pool_edge_max, len(x), operation_count, x, neighbors, *results)
    ):
        raise ValueError(
            f"neighbours must be from 0 to {x.shape[1] - 1},"
            f" got {int(neighbors.min())} to {int(neighbors.max())}."
        )
    return results


@torch.library.impl(_UNPOOL, "default")
def _unpool(
    grad: Tensor, neighbors: Tensor, argmax_ranks: Tensor, point_count: int, backend: str
) -> Tensor:
    if backend == "triton":
        from caps_plugins.ops.neighborhood import triton_kernels

        return triton_kernels.unpool_edges(grad, neighbors, argmax_ranks, point_count)
    from caps_plugins.ops.neighborhood import numba_kernels as kernels

    grad_x = _allocate_grad(grad, neighbors, argmax_ranks, point_count)
    accumulator_like = grad.new_empty(0, dtype=get_accumulation_dtype(grad.dtype))
    operands = grad, neighbors, argmax_ranks, accumulator_like, grad_x
    kernels.run_kernel(
        kernels.compute_edge_max_grad, len(grad), 4 * neighbors.numel() * grad.shape[2], *operands
    )
    return grad_x


def _save_context(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    x, neighbors, ctx.backend = inputs
    ctx.save_for_backward(neighbors, output[1])
    ctx.point_count = x.shape[1]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, None, None]:
    if grad is None:
        return None, None, None
    op = torch.ops.caps_plugins.edge_max_backward
    return op(grad, *ctx.saved_tensors, ctx.point_count, ctx.backend), None, None


torch.library.register_autograd(_POOL, _differentiate, setup_context=_save_context)
