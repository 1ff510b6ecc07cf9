"""Triton passes for `route` and `route_linear`, where every sample has `N` children.

A tile is `[SAMPLES, CAPS, DIM]`: one child's votes in several samples, loaded or, with `C > 0`,
computed from `x`, `[B, N, C]`, and a weight that is transposed to `[N, C, M, D]`. A program loops
over `span` children with the state in registers. `program_id(0)` is the span and the tile of
samples, and `program_id(1)` the tile of parents. Partial sums are `[B, spans, M, D]`.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from caps_plugins.ops.routing.triton_softmax import (
    LOGIT_GRAD,
    UNIFORM,
    compute_softmax,
    store_statistics,
)

_RUN_TIME = ["sample_count", "child_count", "span"]


@triton.jit
def _locate_tile(
    sample_count: tensor,
    M: constexpr,
    D: constexpr,
    SAMPLES: constexpr,
    CAPS: constexpr,
    DIM: constexpr,
) -> tl.tuple:
    """Return the span's index, the samples, the parents, and columns of `[M * D]` with a mask."""
    sample_tiles = tl.cdiv(sample_count, SAMPLES)
    samples = (tl.program_id(0) % sample_tiles * SAMPLES + tl.arange(0, SAMPLES)).to(tl.int64)
    parents, axes = tl.program_id(1) * CAPS + tl.arange(0, CAPS), tl.arange(0, DIM)[None, None, :]
    columns = parents[None, :, None] * D + axes
    column_mask = (parents[None, :, None] < M) & (axes < D)
    return tl.program_id(0) // sample_tiles, samples, parents, columns, column_mask


@triton.jit
def _load_votes(
    x_ptr: tensor,
    weight_ptr: tensor,
    child: tensor,
    rows: tensor,
    sample_mask: tensor,
    columns: tensor,
    column_mask: tensor,
    WIDTH: constexpr,
    C: constexpr,
) -> tensor:
    rows, sample_mask = rows[:, None, None], sample_mask[:, None, None]
    if C == 0:
        return tl.load(x_ptr + rows * WIDTH + columns, sample_mask & column_mask, 0).to(tl.float32)
    else:
        votes = tl.zeros((rows.shape[0], columns.shape[1], columns.shape[2]), tl.float32)
        weight_ptrs = weight_ptr + tl.cast(child, tl.int64) * C * WIDTH + columns
        for channel in tl.range(C, loop_unroll_factor=4 if C % 4 == 0 else 1):
            weight = tl.load(weight_ptrs + channel * WIDTH, mask=column_mask, other=0)
            votes += tl.load(x_ptr + rows * C + channel, mask=sample_mask, other=0) * weight
        return votes


@triton.jit
def _load_state(
    queries_ptr: tensor,
    offsets_ptr: tensor,
    index: tensor,
    sample_mask: tensor,
    parents: tensor,
    columns: tensor,
    mask: tensor,
    M: constexpr,
    D: constexpr,
) -> tl.tuple:
    """Return the query and the offset at `index` of `[I * B]`. Padding has an offset of -inf."""
    query = tl.load(queries_ptr + index[:, None, None] * (M * D) + columns, mask=mask, other=0)
    is_parent = parents[None, :] < M
    offset = tl.load(
        offsets_ptr + index[:, None] * M + parents, sample_mask[:, None] & is_parent, 0
    )
    return query, tl.where(is_parent, offset, -float("inf"))


@triton.jit(do_not_specialize=[*_RUN_TIME, "iteration"])
def sum_dense_votes(
    x_ptr: tensor,
    weight_ptr: tensor,
    queries_ptr: tensor,
    offsets_ptr: tensor,
    sum_grads_ptr: tensor,
    statistics_ptr: tensor,
    partials_ptr: tensor,
    offset_partials_ptr: tensor,
    sample_count: tensor,
    child_count: tensor,
    span: tensor,
    iteration: tensor,
    penalty: tensor,
    M: constexpr,
    D: constexpr,
    C: constexpr,
    CAPS: constexpr,
    DIM: constexpr,
    WEIGHTING: constexpr,
    STATISTICS_ONLY: constexpr,
    SAMPLES: constexpr,
) -> None:
    """Write each span's sum of weighted votes. `statistics` has a leading axis of iterations."""
    TILE_COUNT: constexpr = (M + CAPS - 1) // CAPS
    split, samples, parents, columns, column_mask = _locate_tile(
        sample_count, M, D, SAMPLES, CAPS, DIM
    )
    sample_mask, row_count = samples < sample_count, sample_count.to(tl.int64) * child_count
    mask = sample_mask[:, None, None] & column_mask
    total, weight_total = (
        tl.zeros((SAMPLES, CAPS, DIM), tl.float32),
        tl.zeros((SAMPLES, CAPS), tl.float32),
    )
    if WEIGHTING != UNIFORM:
        index = (iteration - 1) * sample_count + samples
        query, offset = _load_state(
            queries_ptr, offsets_ptr, index, sample_mask, parents, columns, mask, M, D
        )
        statistics_ptr += (iteration - 1) * row_count * (3 * TILE_COUNT)
        if WEIGHTING == LOGIT_GRAD:
            index += sample_count
            sum_grad = tl.load(sum_grads_ptr + index[:, None, None] * (M * D) + columns, mask, 0)
    for child in range(split * span, tl.minimum((split + 1) * span, child_count)):
        rows = samples * child_count + child
        votes = _load_votes(
            x_ptr, weight_ptr, child, rows, sample_mask, columns, column_mask, M * D, C
        )
        if WEIGHTING == UNIFORM:
            total += votes * (1.0 / M)
        else:
            logits = tl.sum(votes * (query - penalty * votes), axis=2) + offset
            if WEIGHTING == LOGIT_GRAD:
                products = tl.sum(votes * sum_grad, axis=2)
            else:
                products = tl.zeros_like(logits)
            if STATISTICS_ONLY:
                store_statistics(logits, products, statistics_ptr + rows, sample_mask, row_count, 1)
            else:
                weights, logit_grad = compute_softmax(
                    logits, products, statistics_ptr + rows, sample_mask, row_count, 1, TILE_COUNT
                )
                if WEIGHTING == LOGIT_GRAD:
                    weights = logit_grad
                    weight_total += logit_grad
                total += weights[:, :, None] * votes
    if not STATISTICS_ONLY:
        partial = samples * tl.cdiv(child_count, span) + split
        tl.store(partials_ptr + partial[:, None, None] * (M * D) + columns, total, mask=mask)
        if WEIGHTING == LOGIT_GRAD:
            offset_mask = sample_mask[:, None] & (parents[None, :] < M)
            tl.store(
                offset_partials_ptr + partial[:, None] * M + parents, weight_total, offset_mask
            )


@triton.jit(do_not_specialize=[*_RUN_TIME, "child_start", "child_stop"])
def write_dense_grads(
    x_ptr: tensor,
    weight_ptr: tensor,
    queries_ptr: tensor,
    offsets_ptr: tensor,
    sum_grads_ptr: tensor,
    statistics_ptr: tensor,
    grad_ptr: tensor,
    sample_count: tensor,
    child_count: tensor,
    span: tensor,
    child_start: tensor,
    child_stop: tensor,
    penalty_step: tensor,
    M: constexpr,
    D: constexpr,
    C: constexpr,
    CAPS: constexpr,
    DIM: constexpr,
    ITERATIONS: constexpr,
    SAMPLES: constexpr,
) -> None:
    """Write the votes' gradient: `[B, N, M, D]`, or with `C > 0` `[children, B, M, D]`."""
    TILE_COUNT: constexpr = (M + CAPS - 1) // CAPS
    split, samples, parents, columns, column_mask = _locate_tile(
        sample_count, M, D, SAMPLES, CAPS, DIM
    )
    sample_mask, row_count = samples < sample_count, sample_count.to(tl.int64) * child_count
    mask = sample_mask[:, None, None] & column_mask
    sum_grad_ptrs = sum_grads_ptr + samples[:, None, None] * (M * D) + columns
    uniform = tl.load(sum_grad_ptrs, mask=mask, other=0) * (1.0 / M)
    queries, offsets, sum_grads = (), (), ()  # type: tuple, tuple, tuple
    for step in tl.static_range(ITERATIONS - 1):
        query, offset = _load_state(
            queries_ptr,
            offsets_ptr,
            step * sample_count + samples,
            sample_mask,
            parents,
            columns,
            mask,
            M,
            D,
        )
        sum_grad_ptrs += sample_count.to(tl.int64) * (M * D)
        queries += (query,)
        offsets += (offset,)
        sum_grads += (tl.load(sum_grad_ptrs, mask=mask, other=0),)
    first_child = child_start + split * span
    for child in range(first_child, tl.minimum(first_child + span, child_stop)):
        rows = samples * child_count + child
        votes = _load_votes(
            x_ptr, weight_ptr, child, rows, sample_mask, columns, column_mask, M * D, C
        )
        grad = uniform
        for step in tl.static_range(ITERATIONS - 1):
            penalized = (step + 1) * penalty_step * votes
            logits = tl.sum(votes * (queries[step] - penalized), axis=2) + offsets[step]
            products = tl.sum(votes * sum_grads[step], axis=2)
            statistics_ptrs = statistics_ptr + step * row_count * (3 * TILE_COUNT) + rows
            coupling, logit_grad = compute_softmax(
                logits, products, statistics_ptrs, sample_mask, row_count, 1, TILE_COUNT
            )
            grad += coupling[:, :, None] * sum_grads[step]
            grad += logit_grad[:, :, None] * (queries[step] - 2 * penalized)
        if C > 0:
            rows = (child - child_start) * sample_count.to(tl.int64) + samples
        tl.store(grad_ptr + rows[:, None, None] * (M * D) + columns, grad, mask=mask)
