"""Kernels of `votes[i, b] = weight[i] @ x[b, i]` and its gradient, for children `i`, samples `b`.

`x` is `[B, N, C]` and `weight` is `[N, M * D, C]`. Row `r` of `votes` belongs to child
`first_child + r`, and has `M * D` columns, rounded up to a multiple of `LANES`, for each sample.
A tile of `weight` is read in its stored layout, and stays in registers for a block of samples.
"""

import numpy as np

from caps_plugins.ops.cpu.jit import inlined, kernel
from caps_plugins.ops.cpu.masked_memory import keep_first_lanes, load_masked, store_masked
from caps_plugins.ops.cpu.memory import allocate_scratch, borrow
from caps_plugins.ops.cpu.simd import LANES, full, load, prefetch, store
from caps_plugins.ops.cpu.tiles import (
    load_column,
    load_tile,
    repeat_rows,
    store_tile,
    sum_over_rows,
    transpose_tile,
)

SAMPLE_BLOCK_SIZE = 16


@inlined
def _copy_channels(x: np.ndarray, child: int, channel: int, out: np.ndarray) -> None:
    """Copy one vector of each sample's channels, since the samples' stride causes cache misses."""
    for sample in range(len(x)):
        store(out, (sample, 0), load_masked(x, (sample, child, channel), x.shape[2] - channel))


@inlined
def _prefetch_next_child(weight: np.ndarray, child: int, column: int, channel: int) -> None:
    for row in range(0, LANES, 16 // LANES):
        prefetch(weight, (child + 1, column + row, channel))


@kernel
def compute_votes(x: np.ndarray, weight: np.ndarray, first_child: int, votes: np.ndarray) -> None:
    """Write `votes`."""
    x, weight, votes = borrow(x), borrow(weight), borrow(votes)
    _, vote_size, channel_count = weight.shape
    width = -(-vote_size // LANES) * LANES
    inputs = allocate_scratch(SAMPLE_BLOCK_SIZE * LANES, x).reshape(SAMPLE_BLOCK_SIZE, LANES)
    for row in range(len(votes)):
        child = first_child + row
        for first_sample in range(0, len(x), SAMPLE_BLOCK_SIZE):
            block = x[first_sample : first_sample + SAMPLE_BLOCK_SIZE]
            for channel in range(0, channel_count, LANES):
                _copy_channels(block, child, channel, inputs)
                for column in range(0, vote_size, LANES):
                    shape = vote_size - column, channel_count - channel
                    _prefetch_next_child(weight, child, column, channel)
                    tile = transpose_tile(load_tile(weight, (child, column, channel), shape))
                    for sample in range(len(block)):
                        index = row, (first_sample + sample) * width + column
                        total = sum_over_rows(load_column(inputs, (sample, 0)) * tile)
                        store(votes, index, total + load(votes, index) if channel else total)
                        prefetch(votes, (row + 1, index[1]))


@kernel
def backpropagate_votes(
    x: np.ndarray,
    weight: np.ndarray,
    first_child: int,
    grad: np.ndarray,
    grad_x: np.ndarray,
    grad_weight: np.ndarray,
    accumulate: bool,
) -> None:
    """Write `grad_x` and `grad_weight`, or add to the latter if `accumulate`.

    `grad` is the gradient of the votes. Its padding is overwritten.
    """
    x, weight, grad, grad_weight = borrow(x), borrow(weight), borrow(grad), borrow(grad_weight)
    _, vote_size, channel_count = weight.shape
    width, zero = -(-vote_size // LANES) * LANES, full(x, 0)
    scratch = allocate_scratch(2 * SAMPLE_BLOCK_SIZE * LANES, x).reshape(2, -1, LANES)
    inputs, input_grads = scratch[0], scratch[1]
    for row in range(len(grad)):
        child = first_child + row
        for sample in range(len(x) if vote_size < width else 0):
            last = row, (sample + 1) * width - LANES
            store(grad, last, keep_first_lanes(load(grad, last), vote_size % LANES))
        for first_sample in range(0, len(x), SAMPLE_BLOCK_SIZE):
            block = x[first_sample : first_sample + SAMPLE_BLOCK_SIZE]
            for channel in range(0, channel_count, LANES):
                _copy_channels(block, child, channel, inputs)
                for sample in range(len(block)):
                    store(input_grads, (sample, 0), zero)
                for column in range(0, vote_size, LANES):
                    index = child, column, channel
                    shape = vote_size - column, channel_count - channel
                    _prefetch_next_child(grad_weight, child, column, channel)
                    tile = load_tile(weight, index, shape)
                    for sample in range(len(block)):
                        offset = (first_sample + sample) * width + column
                        prefetch(grad, (row + 1, offset))
                        factors = load_column(grad, (row, offset))
                        total = load(input_grads, (sample, 0)) + sum_over_rows(factors * tile)
                        store(input_grads, (sample, 0), total)
                    tile = repeat_rows(zero)
                    if accumulate or first_sample:
                        tile = load_tile(grad_weight, index, shape)
                    for sample in range(len(block)):
                        factors = load_column(grad, (row, (first_sample + sample) * width + column))
                        tile += factors * load(inputs, (sample, 0))
                    store_tile(grad_weight, index, shape, tile)
                for sample in range(len(block)):
                    total, count = load(input_grads, (sample, 0)), channel_count - channel
                    store_masked(grad_x, (first_sample + sample, child, channel), count, total)
