"""Triton kernels for the gate: `activation * (pose - mean) * inverse_std` on `[B, S, N, D]`.

With normalization, each direction takes two launches. The first writes two sums per sample, capsule
type and span of positions. The second adds those up and writes the result.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from caps_plugins.ops import triton_launch
from caps_plugins.ops.triton_launch import ceil_div, round_up_to_power_of_2

_MAX_SPANS = constexpr(32)


def run_gate(
    eps: float | None,
    pose: Tensor,
    activation: Tensor,
    moments: Tensor,
    *outputs: Tensor,
    grad: Tensor | None = None,
) -> None:
    """Fill `moments` and the gated poses or, given `grad`, the two inputs' gradients."""
    sample_count, position_count, caps, dim = pose.shape
    tile_dim = round_up_to_power_of_2(dim)
    tile_caps = min(round_up_to_power_of_2(caps), max(1, 256 // tile_dim))
    row_counts = [max(1, size // (tile_caps * tile_dim)) for size in (2048, 1024)]
    span = max(1, ceil_div(position_count, _MAX_SPANS.value * row_counts[0])) * row_counts[0]
    span_count = ceil_div(position_count, span)
    partials = moments.new_empty(sample_count, span_count, 2, caps)
    pose = pose.contiguous()
    operands = pose, activation.contiguous(), pose if grad is None else grad.contiguous()
    for sums_only in (False,) if eps is None else (True, False):
        triton_launch.launch(
            _run_gate,
            lambda _: (sample_count * span_count, ceil_div(caps, tile_caps)),
            [{"ROWS": rows, "num_warps": 4} for rows in row_counts],
            pose.numel(),
            *(
                *operands,
                partials,
                moments,
                outputs[0],
                outputs[-1],
                position_count,
                span,
                eps or 0.0,
            ),
            N=caps,
            D=dim,
            CAPS=tile_caps,
            DIM=tile_dim,
            NORMALIZE=eps is not None,
            BACKWARD=grad is not None,
            SUMS_ONLY=sums_only,
        )


@triton.jit
def _sum_per_type(values: tensor) -> tensor:
    return tl.sum(tl.sum(values, axis=0, keep_dims=True), axis=2, keep_dims=True)


@triton.jit(do_not_specialize=["position_count", "span"])
def _run_gate(
    pose_ptr: tensor,
    activation_ptr: tensor,
    grad_ptr: tensor,
    partials_ptr: tensor,
    moments_ptr: tensor,
    output_ptr: tensor,
    grad_activation_ptr: tensor,
    position_count: tensor,
    span: tensor,
    eps: tensor,
    N: constexpr,
    D: constexpr,
    CAPS: constexpr,
    DIM: constexpr,
    NORMALIZE: constexpr,
    BACKWARD: constexpr,
    SUMS_ONLY: constexpr,
    ROWS: constexpr,
) -> None:
    """The two sums are of `v` and `v * z`. Forward, `v = z = pose - shift`. Backward, `z` is the
    normalized pose and `v` its gradient.
    """
    span_count = tl.cdiv(position_count, span)
    sample, span_index = (
        (tl.program_id(0) // span_count).to(tl.int64),
        tl.program_id(0) % span_count,
    )
    types = tl.program_id(1) * CAPS + tl.arange(0, CAPS)[None, :, None]
    axes, type_mask = tl.arange(0, DIM)[None, None, :], (types < N) | (N % CAPS == 0)
    first_row = sample * position_count
    moment_ptrs = moments_ptr + sample * 2 * N + types
    shift, inverse_std = 0.0, 1.0
    if NORMALIZE and BACKWARD:
        shift, inverse_std = (
            tl.load(moment_ptrs, type_mask, 0),
            tl.load(moment_ptrs + N, type_mask, 0),
        )
    elif NORMALIZE:  # A shift near the mean keeps the variance's digits.
        first = tl.load(pose_ptr + (first_row * N + types) * D + axes, type_mask & (axes < D), 0)
        shift = tl.sum(first.to(tl.float32), axis=2, keep_dims=True) / D
    if NORMALIZE and not SUMS_ONLY:
        spans = tl.arange(0, _MAX_SPANS)[:, None, None]
        partial_ptrs = partials_ptr + (sample * span_count + spans) * 2 * N + types
        partial_mask, count = (spans < span_count) & type_mask, position_count.to(tl.float32) * D
        mean = _sum_per_type(tl.load(partial_ptrs, partial_mask, 0)) / count
        mean_product = _sum_per_type(tl.load(partial_ptrs + N, partial_mask, 0)) / count
        if not BACKWARD:
            shift += mean
            inverse_std = tl.rsqrt(tl.maximum(mean_product - mean * mean, 0) + eps)
            if span_index == 0:
                tl.store(moment_ptrs, shift, mask=type_mask)
                tl.store(moment_ptrs + N, inverse_std, mask=type_mask)

    total, product_total = (
        tl.zeros((ROWS, CAPS, DIM), tl.float32),
        tl.zeros((ROWS, CAPS, DIM), tl.float32),
    )
    for start in range(
        span_index * span, tl.minimum((span_index + 1) * span, position_count), ROWS
    ):
        positions = start + tl.arange(0, ROWS)[:, None, None]
        capsules, capsule_mask = (
            (first_row + positions) * N + types,
            (positions < position_count) & type_mask,
        )
        index, mask = capsules * D + axes, capsule_mask & (axes < D)
        normalized = (tl.load(pose_ptr + index, mask, 0).to(tl.float32) - shift) * inverse_std
        values = normalized
        if BACKWARD or not SUMS_ONLY:
            activation = tl.load(activation_ptr + capsules, capsule_mask, 0).to(tl.float32)
            values = activation * normalized
        if BACKWARD:
            grad = tl.load(grad_ptr + index, mask, 0).to(tl.float32)
            values = activation * grad
        if SUMS_ONLY:
            total += tl.where(mask, values, 0)
            product_total += tl.where(mask, values * normalized, 0)
        else:
            if BACKWARD:
                grad_activation = tl.sum(grad * normalized, axis=2, keep_dims=True)
                tl.store(grad_activation_ptr + capsules, grad_activation, mask=capsule_mask)
                if NORMALIZE:
                    values = (values - mean - normalized * mean_product) * inverse_std
            tl.store(output_ptr + index, values, mask=mask)
    if SUMS_ONLY:
        sum_ptrs = partials_ptr + tl.program_id(0).to(tl.int64) * 2 * N + types
        tl.store(sum_ptrs, _sum_per_type(total), mask=type_mask)
        tl.store(sum_ptrs + N, _sum_per_type(product_total), mask=type_mask)
