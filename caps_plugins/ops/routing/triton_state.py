"""The step between two routing passes, as one Triton kernel each way.

They compute what `loop.py` computes with about 30 PyTorch calls an iteration. Each first adds up a
pass's partial sums in a fixed order, so results are repeatable. Buffers have a leading axis of
iterations: `sums`, `queries` and `sum_grads` are `[I, B, M, D]`, and `offsets` is `[I, B, M]`.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

_RUN_TIME = ["split_count", "iteration"]


@triton.jit
def _locate_block(M: constexpr, D: constexpr, CAPS: constexpr, DIM: constexpr) -> tl.tuple:
    """Return the parents `[CAPS, 1]`, their index in `[B, M]`, the axes `[1, DIM]` and a mask."""
    parents = tl.program_id(1) * CAPS + tl.arange(0, CAPS)[:, None]
    axes = tl.arange(0, DIM)[None, :]
    return parents, tl.program_id(0).to(tl.int64) * M + parents, axes, (parents < M) & (axes < D)


@triton.jit
def _sum_partials(
    partial_ptrs: tensor, mask: tensor, split_count: tensor, STRIDE: constexpr
) -> tensor:
    """Sum a cloud's `split_count` partial results."""
    first_split = tl.program_id(0).to(tl.int64) * split_count
    total = tl.zeros((16, mask.shape[0], mask.shape[1]), tl.float32)
    for start in range(0, split_count, 16):
        splits = start + tl.arange(0, 16)[:, None, None]
        addresses = partial_ptrs[None, :, :] + (first_split + splits) * STRIDE
        total += tl.load(addresses, mask=(splits < split_count) & mask[None, :, :], other=0)
    return tl.sum(total, axis=0)


@triton.jit
def _squash(vectors: tensor) -> tl.tuple:
    """Return the poses, the lengths `n` of `vectors`, and `1 / (1 + n²)`."""
    square_length = tl.sum(vectors * vectors, axis=1, keep_dims=True)
    length, damping = tl.sqrt(square_length), 1 / (1 + square_length)
    return vectors * (length * damping), length, damping


@triton.jit
def _advance_state(query: tensor, offset: tensor, pose: tensor, EUCLIDEAN: constexpr) -> tl.tuple:
    if EUCLIDEAN:
        return query + 2 * pose, offset - tl.sum(pose * pose, axis=1, keep_dims=True)
    else:
        return query + pose, offset


@triton.jit(do_not_specialize=[*_RUN_TIME, "row_count"], debug=True)  # `debug` keeps the assertion.
def update_state(
    partials_ptr: tensor,
    ptr: tensor,
    scale_ptr: tensor,
    sums_ptr: tensor,
    queries_ptr: tensor,
    offsets_ptr: tensor,
    pose_ptr: tensor,
    row_count: tensor,
    split_count: tensor,
    iteration: tensor,
    M: constexpr,
    D: constexpr,
    EUCLIDEAN: constexpr,
    RAGGED: constexpr,
    CAPS: constexpr,
    DIM: constexpr,
) -> None:
    """Write an iteration's sums, its poses `[B, M, D]` and the state that follows from them."""
    cloud, cloud_count = tl.program_id(0), tl.num_programs(0)
    if RAGGED:
        start, stop = tl.load(ptr + cloud), tl.load(ptr + cloud + 1)
        is_valid = ((cloud > 0) | (start == 0)) & ((cloud + 1 < cloud_count) | (stop == row_count))
        tl.device_assert(is_valid & (start <= stop), "ptr must rise from 0 to len(x)")
    parents, index, axes, mask = _locate_block(M, D, CAPS, DIM)
    sums = _sum_partials(partials_ptr + parents * D + axes, mask, split_count, M * D)
    pose, _, _ = _squash(tl.load(scale_ptr + cloud) * sums)
    tl.store(pose_ptr + index * D + axes, pose, mask=mask)

    stride = cloud_count.to(tl.int64) * M
    index += iteration * stride
    query, offset = tl.zeros((CAPS, DIM), tl.float32), tl.zeros((CAPS, 1), tl.float32)
    if iteration > 0:
        query = tl.load(queries_ptr + (index - stride) * D + axes, mask=mask, other=0)
        offset = tl.load(offsets_ptr + index - stride, mask=parents < M, other=0)
    query, offset = _advance_state(query, offset, pose, EUCLIDEAN)
    tl.store(sums_ptr + index * D + axes, sums, mask=mask)
    tl.store(queries_ptr + index * D + axes, query, mask=mask)
    tl.store(offsets_ptr + index, offset, mask=parents < M)


@triton.jit(do_not_specialize=[*_RUN_TIME, "iteration_count"])
def update_state_grad(
    partials_ptr: tensor,
    offset_partials_ptr: tensor,
    scale_ptr: tensor,
    sums_ptr: tensor,
    queries_ptr: tensor,
    offsets_ptr: tensor,
    grad_pose_ptr: tensor,
    pose_grads_ptr: tensor,
    sum_grads_ptr: tensor,
    scale_grads_ptr: tensor,
    split_count: tensor,
    iteration: tensor,
    iteration_count: tensor,
    M: constexpr,
    D: constexpr,
    EUCLIDEAN: constexpr,
    CAPS: constexpr,
    DIM: constexpr,
) -> None:
    """Write the gradient of an iteration's sums, and its share `[I, B, M]` of that of `scale`.

    For the last iteration it starts from `grad_pose` and also restores every state from `sums`.
    For the others it adds a pass's gradient of the state to the running totals, which it keeps in
    `pose_grads`, `[I, B, M, D + 1]`: a pose is part of every later state.
    """
    parents, index, axes, mask = _locate_block(M, D, CAPS, DIM)
    stride = tl.num_programs(0).to(tl.int64) * M
    scale = tl.load(scale_ptr + tl.program_id(0))
    current = index + iteration * stride
    sums = tl.load(sums_ptr + current * D + axes, mask=mask, other=0)
    pose, length, damping = _squash(scale * sums)
    grad_query, grad_offset = tl.zeros((CAPS, DIM), tl.float32), tl.zeros((CAPS, 1), tl.float32)
    if iteration == iteration_count - 1:
        grad = tl.load(grad_pose_ptr + index * D + axes, mask=mask, other=0).to(tl.float32)
        query, offset = grad_query, grad_offset
        for step in range(iteration):
            earlier = index + step * stride
            earlier_pose, _, _ = _squash(scale * tl.load(sums_ptr + earlier * D + axes, mask, 0))
            query, offset = _advance_state(query, offset, earlier_pose, EUCLIDEAN)
            tl.store(queries_ptr + earlier * D + axes, query, mask=mask)
            tl.store(offsets_ptr + earlier, offset, mask=parents < M)
    else:
        later_ptrs = pose_grads_ptr + (current + stride) * (D + 1)
        grad_query = tl.load(later_ptrs + axes, mask=mask, other=0) + _sum_partials(
            partials_ptr + parents * D + axes, mask, split_count, M * D
        )
        grad = grad_query
        if EUCLIDEAN:
            grad_offset = tl.load(later_ptrs + D, mask=parents < M, other=0) + _sum_partials(
                offset_partials_ptr + parents, parents < M, split_count, M
            )
            grad = 2 * (grad_query - grad_offset * pose)
    tl.store(pose_grads_ptr + current * (D + 1) + axes, grad_query, mask=mask)
    tl.store(pose_grads_ptr + current * (D + 1) + D, grad_offset, mask=parents < M)

    # The Jacobian of squash, as in `compute_squash_jacobian`.
    projection = tl.sum(sums * grad, axis=1, keep_dims=True)
    gain = length * damping
    radial = scale * sums / tl.maximum(length, 1e-30) * (damping * (2 * damping - 1))
    sum_grad = scale * (gain * grad + scale * radial * projection)
    tl.store(sum_grads_ptr + current * D + axes, sum_grad, mask=mask)
    tl.store(scale_grads_ptr + current, 2 * gain * damping * projection, mask=parents < M)
