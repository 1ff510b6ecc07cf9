"""Kernels of `votes = swish(weight @ x + bias)` and its gradient.

Both process one panel at a time: the swish runs while the panel is in the L1 cache, and memory
traffic overlaps with the matrix product.
"""

from typing import Any

import numpy as np
from numba.core import types
from numba.extending import overload

from caps_plugins.ops.cpu.bfloat16 import pack_vector_pair
from caps_plugins.ops.cpu.exponential import exp
from caps_plugins.ops.cpu.jit import inlined, kernel
from caps_plugins.ops.cpu.matmul import matmul
from caps_plugins.ops.cpu.memory import allocate_scratch, borrow
from caps_plugins.ops.cpu.simd import LANES, full, load, maximum, minimum, store

_PANEL_ROWS, _PANEL_COLUMNS = 96, 64
STRIP_ROWS = 48  # Fills the register tiles of the matrix product.
_MAX_EXPONENT = 60.0  # Keeps the sigmoid from overflowing or becoming denormal.


@kernel
def project_votes(
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    votes: np.ndarray,
    activation_grads: np.ndarray,
) -> None:
    """Write `votes`, and the swish's derivative to `activation_grads` unless that is empty."""
    x, weight, bias = borrow(x), borrow(weight), borrow(bias)
    votes, activation_grads = borrow(votes), borrow(activation_grads)
    column_count = votes.shape[1] - LANES
    scratch = allocate_scratch(2 * STRIP_ROWS * _PANEL_COLUMNS, votes).reshape(2, STRIP_ROWS, -1)
    denominators = scratch[1]
    for row_start in range(0, len(votes), STRIP_ROWS):
        rows, strip = slice(row_start, row_start + STRIP_ROWS), scratch[0, : len(votes) - row_start]
        for start in range(0, column_count, _PANEL_COLUMNS):
            width = min(_PANEL_COLUMNS, column_count - start)
            span = slice(start, start + width)
            outputs = votes[rows, span], activation_grads[rows, span]
            matmul(x[rows], weight[:, span], strip, width, False, outputs)
            # Two loops have short dependency chains, which the processor overlaps.
            for column in range(0, width, LANES):
                offset = load(bias, (start + column,))
                for row in range(len(strip)):
                    exponent = 0 - offset - load(strip, (row, column))
                    power = exp(minimum(maximum(exponent, -_MAX_EXPONENT), _MAX_EXPONENT))
                    store(denominators, (row, column), 1 + power)
            for row in range(len(strip)):
                for column in range(0, width, LANES):
                    gate = 1 / load(denominators, (row, column))
                    vote = (load(strip, (row, column)) + load(bias, (start + column,))) * gate
                    index = row_start + row, start + column
                    store(votes, index, vote)
                    if len(activation_grads):
                        store(activation_grads, index, gate + vote * (1 - gate))


def _store_operands(
    row_packed: np.ndarray, column_packed: np.ndarray, row: int, column: int, block: tuple
) -> None:
    """Store a `block` of 2 rows by 2 vectors as operands of the backward matrix products.

    `row_packed` is reduced over rows and `column_packed` over columns, so bfloat16 values are
    paired along those axes.
    """
    raise NotImplementedError("_store_operands can be called only from a Numba kernel.")


@overload(_store_operands, jit_options={"forceinline": True}, strict=False)
def _overload_store_operands(
    row_packed: Any, column_packed: Any, row: Any, column: Any, block: Any
) -> Any:
    def store_packed(
        row_packed: Any, column_packed: Any, row: int, column: int, block: Any
    ) -> None:
        a, b, c, d = block
        store(row_packed, (row // 2, column), pack_vector_pair(a, c))
        store(row_packed, (row // 2, column + LANES), pack_vector_pair(b, d))
        store(column_packed, (row, column // 2), pack_vector_pair(a, b))
        store(column_packed, (row + 1, column // 2), pack_vector_pair(c, d))

    def store_unpacked(
        row_packed: Any, column_packed: Any, row: int, column: int, block: Any
    ) -> None:
        a, b, c, d = block
        store(row_packed, (row, column), a)
        store(row_packed, (row, column + LANES), b)
        store(row_packed, (row + 1, column), c)
        store(row_packed, (row + 1, column + LANES), d)

    return store_packed if row_packed.dtype == types.int32 else store_unpacked


@inlined
def _apply_swish_grad(
    grad: np.ndarray,
    activation_grads: np.ndarray,
    grad_bias: np.ndarray,
    row_packed: np.ndarray,
    column_packed: np.ndarray,
) -> None:
    (row_count, width), zero = grad.shape, full(grad, 0)
    for column in range(0, width, 2 * LANES):  # An odd last vector pairs with padding.
        next_column, first_sum, second_sum = column + LANES, zero, zero
        for row in range(0, row_count, 2):
            next_row = min(row + 1, row_count - 1)
            a = load(grad, (row, column)) * load(activation_grads, (row, column))
            b = load(grad, (row, next_column)) * load(activation_grads, (row, next_column))
            c = load(grad, (next_row, column)) * load(activation_grads, (next_row, column))
            d = load(grad, (next_row, next_column)) * load(
                activation_grads, (next_row, next_column)
            )
            if next_column == width:
                b = d = zero
            if next_row == row:
                c = d = zero
            first_sum, second_sum = first_sum + (a + c), second_sum + (b + d)
            _store_operands(row_packed, column_packed, row, column, (a, b, c, d))
        store(grad_bias, (column,), load(grad_bias, (column,)) + first_sum)
        store(grad_bias, (next_column,), load(grad_bias, (next_column,)) + second_sum)


@kernel
def project_votes_backward(
    grad: np.ndarray,
    activation_grads: np.ndarray,
    x: np.ndarray,
    transposed_weight: np.ndarray,
    grad_weight: np.ndarray,
    grad_x: np.ndarray,
    pack_factor: int,
) -> None:
    """Write `grad_x = g @ weight` and add `x.T @ g` to `grad_weight`, with `g = grad * swish'`.

    The last row of `grad_weight` is the gradient of the bias. If `pack_factor` is 2, `x` and
    `transposed_weight`, `[columns, C]`, contain bfloat16 pairs of rows.
    """
    grad, activation_grads, x = borrow(grad), borrow(activation_grads), borrow(x)
    column_count, channel_count = grad.shape[1] - LANES, len(grad_weight) - 1
    scratch = allocate_scratch(_PANEL_ROWS * _PANEL_COLUMNS, x)
    row_packed = scratch[: len(scratch) // pack_factor].reshape(-1, _PANEL_COLUMNS)
    # Aliases `row_packed` if `pack_factor` is 1.
    column_packed = scratch[len(scratch) - row_packed.size :].reshape(_PANEL_ROWS, -1)
    for row_start in range(0, len(grad), _PANEL_ROWS):
        rows, height = (
            slice(row_start, row_start + _PANEL_ROWS),
            min(_PANEL_ROWS, len(grad) - row_start),
        )
        x_block = x[
            row_start // pack_factor : (row_start + _PANEL_ROWS) // pack_factor, :channel_count
        ].T
        for column_start in range(0, column_count, _PANEL_COLUMNS):
            width = min(_PANEL_COLUMNS, column_count - column_start)
            span, next_span = (
                slice(column_start, column_start + width),
                slice(column_start + width, column_start + 2 * width),
            )
            _apply_swish_grad(
                grad[rows, span],
                activation_grads[rows, span],
                grad_weight[-1, column_start:],
                row_packed,
                column_packed,
            )
            weights = transposed_weight[
                column_start // pack_factor : (column_start + _PANEL_COLUMNS) // pack_factor
            ]
            prefetched = activation_grads[rows, next_span], grad[:0, next_span]
            matmul(x_block, row_packed, grad_weight[:-1, span], width, True, prefetched)
            left = column_packed[:height, : len(weights)]
            matmul(
                left,
                weights,
                grad_x[rows],
                grad_x.shape[1],
                column_start > 0,
                (grad[rows, next_span], grad_weight[:, next_span]),
            )


@kernel
def repack_row_pairs(x: np.ndarray) -> np.ndarray:
    """Convert bfloat16 pairs of channels to pairs of rows, padding an odd count with zeros."""
    bits = x.view(np.uint16)
    out = np.zeros((-(-len(x) // 2), 2 * bits.shape[1]), np.uint16)
    for row in range(len(x)):
        for channel in range(bits.shape[1]):
            out[row // 2, 2 * channel + row % 2] = bits[row, channel]
    return out.view(np.int32)
