"""Triton functions on one tile of `route_points`' votes, `[ROWS, CAPS, DIM]`, in registers.

`DIM` is `D` rounded up to a power of 2. Votes of padded rows, parents and axes are 0. `operands`
is `(x_ptr, weight_ptr, bias_ptr)`.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from caps_plugins.ops.triton_ragged import load_boundary


class PointSizes(NamedTuple):
    """The kernels' compile-time `SIZES`: parents, pose size and channels, then those of a tile."""

    M: constexpr
    D: constexpr
    C: constexpr
    CAPS: constexpr
    DIM: constexpr
    CHANNELS: constexpr


@triton.jit
def locate_split(
    ptr: tensor, split: tensor, split_count: tensor, row_count: tensor, ROWS: constexpr
) -> tl.tuple:
    """Return the cloud and the row range of `split`. Each cloud has `split_count` splits."""
    cloud = tl.cast(split, tl.int64) // split_count
    first_row = load_boundary(ptr, cloud, 0, row_count)
    last_row = load_boundary(ptr, cloud + 1, 0, row_count)
    span = tl.cdiv(tl.maximum(last_row - first_row, 0), split_count * ROWS) * ROWS
    row_start = first_row + split % split_count * span
    return cloud, row_start, tl.minimum(row_start + span, last_row)


@triton.jit
def locate_columns(first_parent: tensor, SIZES: constexpr) -> tl.tuple:
    """Return the columns in `[M * D]` of the tile that starts at `first_parent`, and their mask."""
    index = tl.arange(0, SIZES.CAPS * SIZES.DIM)
    parents, axes = first_parent + index // SIZES.DIM, index % SIZES.DIM
    return parents * SIZES.D + axes, (parents < SIZES.M) & (axes < SIZES.D)


@triton.jit
def locate_matrix(rows: tensor, row_mask: tensor, SIZES: constexpr) -> tl.tuple:
    """Return the offsets and the mask, `[len(rows), CHANNELS]`, of `rows` in a `[*, C]` matrix."""
    channels = tl.arange(0, SIZES.CHANNELS)[None, :]
    return rows[:, None] * SIZES.C + channels, row_mask[:, None] & (channels < SIZES.C)


@triton.jit
def load_matrix(matrix_ptr: tensor, rows: tensor, row_mask: tensor, SIZES: constexpr) -> tensor:
    """Return `rows` of `x` or of the weight."""
    offsets, mask = locate_matrix(rows, row_mask, SIZES)
    return tl.load(matrix_ptr + offsets, mask=mask, other=0)


@triton.jit
def multiply_matrices(left: tensor, right: tensor, PRECISION: constexpr) -> tensor:
    """Return a product on tensor cores, in the dtype of `right`, summed in float32."""
    if PRECISION == "ieee":
        return tl.dot(left.to(tl.float32), right.to(tl.float32), input_precision=PRECISION)
    else:
        return tl.dot(left.to(right.dtype), right, input_precision=PRECISION)


@triton.jit
def compute_votes(
    operands: tl.tuple,
    rows: tensor,
    row_mask: tensor,
    first_parent: tensor,
    SIZES: constexpr,
    PRECISION: constexpr,
) -> tl.tuple:
    """Return a tile's votes, and the derivative of the swish as `[ROWS, CAPS * DIM]`."""
    x_ptr, weight_ptr, bias_ptr = operands
    columns, column_mask = locate_columns(first_parent, SIZES)
    weight = load_matrix(weight_ptr, columns, column_mask, SIZES)
    points = load_matrix(x_ptr, rows, row_mask, SIZES)
    projected = multiply_matrices(points, tl.trans(weight), PRECISION)
    projected += tl.load(bias_ptr + columns, mask=column_mask, other=0).to(tl.float32)[None, :]
    sigmoid = tl.where(row_mask[:, None] & column_mask[None, :], tl.sigmoid(projected), 0)
    votes = projected * sigmoid
    return tl.reshape(votes, (rows.shape[0], SIZES.CAPS, SIZES.DIM)), sigmoid + votes * (
        1 - sigmoid
    )


@triton.jit
def load_vectors(
    vectors_ptr: tensor, index: tensor, first_parent: tensor, SIZES: constexpr
) -> tensor:
    """Return a tile's parents in entry `index` of `[*, M, D]`, as `[1, CAPS, DIM]`."""
    columns, mask = locate_columns(first_parent, SIZES)
    vectors = tl.load(vectors_ptr + index * (SIZES.M * SIZES.D) + columns, mask=mask, other=0)
    return tl.reshape(vectors, (1, SIZES.CAPS, SIZES.DIM))


@triton.jit
def compute_logits(
    votes: tensor,
    state: tl.tuple,
    index: tensor,
    penalty: tensor,
    first_parent: tensor,
    SIZES: constexpr,
) -> tensor:
    """Return `[ROWS, CAPS]` under entry `index` of the queries and offsets. Padding is -inf."""
    parents = first_parent + tl.arange(0, SIZES.CAPS)
    offset = tl.load(state[1] + index * SIZES.M + parents, parents < SIZES.M, -float("inf"))
    query = load_vectors(state[0], index, first_parent, SIZES)
    return tl.sum(votes * (query - penalty * votes), axis=2) + offset[None, :]


@triton.jit
def compute_couplings(logits: tensor, statistics_ptrs: tensor, row_mask: tensor) -> tl.tuple:
    """Return the softmax of `logits`, and each row's third statistic as `[ROWS, 1]`."""
    max_logit = tl.load(statistics_ptrs, mask=row_mask, other=float("inf"))[:, None]
    reciprocal = tl.load(statistics_ptrs + 1, mask=row_mask, other=0)[:, None]
    mean_product = tl.load(statistics_ptrs + 2, mask=row_mask, other=0)[:, None]
    return tl.exp(logits - max_logit) * reciprocal, mean_product


@triton.jit
def compute_projection_grad(
    operands: tl.tuple,
    state: tl.tuple,
    counts: tl.tuple,
    cloud: tensor,
    rows: tensor,
    row_mask: tensor,
    first_parent: tensor,
    penalty_step: tensor,
    SIZES: constexpr,
    PRECISION: constexpr,
    ITERATIONS: constexpr,
) -> tensor:
    """Return the gradient before the swish, `[ROWS, CAPS * DIM]`, summed over the iterations.

    `state` points to the queries, offsets, gradients of the sums and statistics, and `counts`
    holds the numbers of clouds and rows.
    """
    votes, derivative = compute_votes(operands, rows, row_mask, first_parent, SIZES, PRECISION)
    grad = tl.broadcast_to(
        load_vectors(state[2], cloud, first_parent, SIZES) / SIZES.M, votes.shape
    )
    for step in tl.static_range(ITERATIONS - 1):
        index, penalty = cloud + step * counts[0], penalty_step * (step + 1)
        coupling, mean_product = compute_couplings(
            compute_logits(votes, state, index, penalty, first_parent, SIZES),
            state[3] + 3 * (rows + step * counts[1].to(tl.int64)),
            row_mask,
        )
        query = load_vectors(state[0], index, first_parent, SIZES)
        sum_grad = load_vectors(state[2], index + counts[0], first_parent, SIZES)
        logit_grad = coupling * (tl.sum(votes * sum_grad, axis=2) - mean_product)
        grad += coupling[:, :, None] * sum_grad
        grad += logit_grad[:, :, None] * (query - 2 * penalty * votes)
    return tl.reshape(grad, derivative.shape) * derivative
