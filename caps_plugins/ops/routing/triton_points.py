"""Triton passes for `route_points`: votes = swish(weight @ x + bias), recomputed by tile.

Neither the votes nor their gradient is stored. As in flash attention, the softmax over all tiles of
parents keeps three statistics per iteration and row, `[I - 1, T, 3]`: the largest logit, the
reciprocal of the sum of exponentials, and the mean, under the couplings, of each vote's product
with the gradient of the sums.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from caps_plugins.ops.routing.triton_point_tiles import (
    compute_couplings,
    compute_logits,
    compute_projection_grad,
    compute_votes,
    load_matrix,
    load_vectors,
    locate_columns,
    locate_matrix,
    locate_split,
    multiply_matrices,
)
from caps_plugins.ops.routing.triton_softmax import LOGIT_GRAD, UNIFORM

_RUN_TIME = ["cloud_count", "row_count", "split_count"]


@triton.jit(do_not_specialize=[*_RUN_TIME, "iteration"])
def write_point_statistics(
    x_ptr: tensor,
    weight_ptr: tensor,
    bias_ptr: tensor,
    ptr: tensor,
    queries_ptr: tensor,
    offsets_ptr: tensor,
    sum_grads_ptr: tensor,
    statistics_ptr: tensor,
    cloud_count: tensor,
    row_count: tensor,
    split_count: tensor,
    iteration: tensor,
    penalty: tensor,
    WEIGHTING: constexpr,
    SIZES: constexpr,
    PRECISION: constexpr,
    ROWS: constexpr,
) -> None:
    """Write an iteration's statistics. `program_id(0)` is the split."""
    operands, state = (x_ptr, weight_ptr, bias_ptr), (queries_ptr, offsets_ptr)
    cloud, row_start, row_stop = locate_split(ptr, tl.program_id(0), split_count, row_count, ROWS)
    index = cloud + (iteration - 1) * cloud_count
    statistics_ptr += 3 * (iteration - 1).to(tl.int64) * row_count
    for start in range(row_start, row_stop, ROWS):
        rows = start + tl.arange(0, ROWS).to(tl.int64)
        row_mask = rows < row_stop
        # Each element of the tile has its own running softmax, so threads reduce only at the end.
        maxima = tl.full((ROWS, SIZES.CAPS), -3e38, tl.float32)
        denominators, numerators = tl.zeros_like(maxima), tl.zeros_like(maxima)
        for first_parent in range(0, SIZES.M, SIZES.CAPS):
            votes, _ = compute_votes(operands, rows, row_mask, first_parent, SIZES, PRECISION)
            logits = compute_logits(votes, state, index, penalty, first_parent, SIZES)
            new_maxima = tl.maximum(maxima, logits)
            decay, exponentials = tl.exp(maxima - new_maxima), tl.exp(logits - new_maxima)
            maxima, denominators = new_maxima, denominators * decay + exponentials
            if WEIGHTING == LOGIT_GRAD:
                sum_grad = load_vectors(sum_grads_ptr, index + cloud_count, first_parent, SIZES)
                numerators = numerators * decay + exponentials * tl.sum(votes * sum_grad, axis=2)
        max_logit = tl.max(maxima, axis=1)
        decays = tl.exp(maxima - max_logit[:, None])
        reciprocal = 1 / tl.sum(denominators * decays, axis=1)
        mean_product = tl.sum(numerators * decays, axis=1) * reciprocal
        tl.store(statistics_ptr + 3 * rows, max_logit, mask=row_mask)
        tl.store(statistics_ptr + 3 * rows + 1, reciprocal, mask=row_mask)
        tl.store(statistics_ptr + 3 * rows + 2, mean_product, mask=row_mask)


@triton.jit(do_not_specialize=[*_RUN_TIME, "iteration"])
def sum_point_votes(
    x_ptr: tensor,
    weight_ptr: tensor,
    bias_ptr: tensor,
    ptr: tensor,
    queries_ptr: tensor,
    offsets_ptr: tensor,
    sum_grads_ptr: tensor,
    statistics_ptr: tensor,
    cloud_count: tensor,
    row_count: tensor,
    split_count: tensor,
    iteration: tensor,
    penalty: tensor,
    partials_ptr: tensor,
    offset_partials_ptr: tensor,
    WEIGHTING: constexpr,
    SIZES: constexpr,
    PRECISION: constexpr,
    ROWS: constexpr,
) -> None:
    """Write the weighted votes' sum for split `program_id(0)` and parent tile `program_id(1)`."""
    operands, state = (x_ptr, weight_ptr, bias_ptr), (queries_ptr, offsets_ptr)
    split, first_parent = tl.program_id(0).to(tl.int64), tl.program_id(1) * SIZES.CAPS
    cloud, row_start, row_stop = locate_split(ptr, split, split_count, row_count, ROWS)
    index = cloud + (iteration - 1) * cloud_count
    statistics_ptr += 3 * (iteration - 1).to(tl.int64) * row_count
    total = tl.zeros((ROWS, SIZES.CAPS, SIZES.DIM), tl.float32)
    weight_total = tl.zeros((ROWS, SIZES.CAPS), tl.float32)
    for start in range(row_start, row_stop, ROWS):
        rows = start + tl.arange(0, ROWS).to(tl.int64)
        row_mask = rows < row_stop
        votes, _ = compute_votes(operands, rows, row_mask, first_parent, SIZES, PRECISION)
        if WEIGHTING == UNIFORM:
            total += votes * (1.0 / SIZES.M)
        else:
            logits = compute_logits(votes, state, index, penalty, first_parent, SIZES)
            weights, mean_product = compute_couplings(logits, statistics_ptr + 3 * rows, row_mask)
            if WEIGHTING == LOGIT_GRAD:
                sum_grad = load_vectors(sum_grads_ptr, index + cloud_count, first_parent, SIZES)
                weights *= tl.sum(votes * sum_grad, axis=2) - mean_product
                weight_total += weights
            total += weights[:, :, None] * votes
    columns, column_mask = locate_columns(first_parent, SIZES)
    sums = tl.reshape(tl.sum(total, axis=0), columns.shape)
    tl.store(partials_ptr + split * (SIZES.M * SIZES.D) + columns, sums, mask=column_mask)
    if WEIGHTING == LOGIT_GRAD:
        parents = first_parent + tl.arange(0, SIZES.CAPS)
        offset_ptrs = offset_partials_ptr + split * SIZES.M + parents
        tl.store(offset_ptrs, tl.sum(weight_total, axis=0), mask=parents < SIZES.M)


@triton.jit(do_not_specialize=_RUN_TIME)
def write_point_grads(
    x_ptr: tensor,
    weight_ptr: tensor,
    bias_ptr: tensor,
    ptr: tensor,
    queries_ptr: tensor,
    offsets_ptr: tensor,
    sum_grads_ptr: tensor,
    statistics_ptr: tensor,
    cloud_count: tensor,
    row_count: tensor,
    split_count: tensor,
    penalty_step: tensor,
    grad_x_ptr: tensor,
    ITERATIONS: constexpr,
    SIZES: constexpr,
    PRECISION: constexpr,
    ROWS: constexpr,
) -> None:
    """Write the gradient of `x`. `program_id(0)` is the split."""
    operands, counts = (x_ptr, weight_ptr, bias_ptr), (cloud_count, row_count)
    state = queries_ptr, offsets_ptr, sum_grads_ptr, statistics_ptr
    cloud, row_start, row_stop = locate_split(ptr, tl.program_id(0), split_count, row_count, ROWS)
    for start in range(row_start, row_stop, ROWS):
        rows = start + tl.arange(0, ROWS).to(tl.int64)
        row_mask = rows < row_stop
        grad_x = tl.zeros((ROWS, SIZES.CHANNELS), tl.float32)
        for first_parent in range(0, SIZES.M, SIZES.CAPS):
            grad = compute_projection_grad(
                operands,
                state,
                counts,
                cloud,
                rows,
                row_mask,
                first_parent,
                penalty_step,
                SIZES,
                PRECISION,
                ITERATIONS,
            )
            columns, column_mask = locate_columns(first_parent, SIZES)
            weight = load_matrix(weight_ptr, columns, column_mask, SIZES)
            grad_x += multiply_matrices(grad, weight, PRECISION)
        offsets, mask = locate_matrix(rows, row_mask, SIZES)
        tl.store(grad_x_ptr + offsets, grad_x, mask=mask)


@triton.jit(do_not_specialize=_RUN_TIME)
def write_parameter_grads(
    x_ptr: tensor,
    weight_ptr: tensor,
    bias_ptr: tensor,
    ptr: tensor,
    queries_ptr: tensor,
    offsets_ptr: tensor,
    sum_grads_ptr: tensor,
    statistics_ptr: tensor,
    cloud_count: tensor,
    row_count: tensor,
    split_count: tensor,
    penalty_step: tensor,
    grad_weight_ptr: tensor,
    grad_bias_ptr: tensor,
    ITERATIONS: constexpr,
    SIZES: constexpr,
    PRECISION: constexpr,
    ROWS: constexpr,
) -> None:
    """Write partial gradients of the weight and the bias, `[num_programs(0), M, D, ...]`.

    `program_id(0)` takes every `num_programs(0)`-th split, and `program_id(1)` is the parent tile.
    """
    operands, counts = (x_ptr, weight_ptr, bias_ptr), (cloud_count, row_count)
    state = queries_ptr, offsets_ptr, sum_grads_ptr, statistics_ptr
    first_parent = tl.program_id(1) * SIZES.CAPS
    columns, column_mask = locate_columns(first_parent, SIZES)
    grad_weight = tl.zeros((columns.shape[0], SIZES.CHANNELS), tl.float32)
    grad_bias = tl.zeros(columns.shape, tl.float32)
    for split in range(tl.program_id(0), cloud_count * split_count, tl.num_programs(0)):
        cloud, row_start, row_stop = locate_split(ptr, split, split_count, row_count, ROWS)
        # Hoisting the state's loads out of this loop would spill registers.
        for start in tl.range(row_start, row_stop, ROWS, disable_licm=True):
            rows = start + tl.arange(0, ROWS).to(tl.int64)
            row_mask = rows < row_stop
            grad = compute_projection_grad(
                operands,
                state,
                counts,
                cloud,
                rows,
                row_mask,
                first_parent,
                penalty_step,
                SIZES,
                PRECISION,
                ITERATIONS,
            )
            points = load_matrix(x_ptr, rows, row_mask, SIZES)
            grad_weight += multiply_matrices(tl.trans(grad), points, PRECISION)
            grad_bias += tl.sum(grad, axis=0)
    columns += tl.program_id(0).to(tl.int64) * (SIZES.M * SIZES.D)
    offsets, mask = locate_matrix(columns, column_mask, SIZES)
    tl.store(grad_weight_ptr + offsets, grad_weight, mask=mask)
    tl.store(grad_bias_ptr + columns, grad_bias, mask=column_mask)
