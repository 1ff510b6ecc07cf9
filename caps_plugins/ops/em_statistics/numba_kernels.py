"""The CPU kernel of the EM statistics, vectorized over the pose dimension.

delta = votes - center
moments = sum_N(weights * delta), sum_N(weights * delta²)
quadratic = sum_D(linear * delta + square * delta²)
grad = weights * (linear + 2 * square * delta)
"""

import numpy as np
from torch import Tensor

from caps_plugins.ops.cpu.jit import kernel
from caps_plugins.ops.cpu.masked_memory import as_array, load_masked, store_masked
from caps_plugins.ops.cpu.simd import LANES, full, get_first_lane, lane_sum, prefetch
from caps_plugins.ops.cpu.threads import run_parallel, split_evenly

_ROW_BLOCK_SIZE = 8  # Children whose sums stay in registers.


def compute_statistics(
    votes: Tensor, center: Tensor, weights: Tensor | None, factors: Tensor | None, *results: Tensor
) -> None:
    """Write `results`, which are `(moments, quadratic, grad)`, in parallel over the samples."""
    votes = votes if votes.stride(3) == 1 else votes.contiguous()
    weights = votes.new_empty(0, 0, 0) if weights is None else weights
    factors = votes.new_empty(0, 0, 0, 0) if factors is None else factors
    parameters = (tensor.to(votes.dtype).contiguous() for tensor in (center, weights, factors))
    arrays = [as_array(tensor) for tensor in (votes, *parameters, *results)]
    parts = split_evenly(len(votes), 16 * votes.shape[1:].numel())
    run_parallel(_accumulate_statistics, [(start, stop, *arrays) for _, start, stop in parts])


@kernel
def _accumulate_statistics(
    start: int,
    stop: int,
    votes: np.ndarray,
    center: np.ndarray,
    weights: np.ndarray,
    factors: np.ndarray,
    moments: np.ndarray,
    quadratic: np.ndarray,
    grad: np.ndarray,
) -> None:
    _, child_count, caps, dim = votes.shape
    has_weights, has_factors = len(weights) > 0, len(factors) > 0
    for row_start in range(0, child_count, _ROW_BLOCK_SIZE):
        for sample in range(start, stop):
            for parent in range(caps):
                for axis in range(0, dim, LANES):
                    count = dim - axis
                    center_vector = load_masked(center, (sample, parent, axis), count)
                    linear = square = first = second = full(center, 0)
                    first_index, second_index = (sample, 0, parent, axis), (sample, 1, parent, axis)
                    if has_factors:
                        linear, square = (
                            load_masked(factors, first_index, count),
                            load_masked(factors, second_index, count),
                        )
                    for child in range(row_start, min(row_start + _ROW_BLOCK_SIZE, child_count)):
                        index = sample, child, parent, axis
                        prefetch(votes, (sample + 2, child, parent, axis))
                        delta = load_masked(votes, index, count) - center_vector
                        if has_factors:
                            value = get_first_lane(lane_sum(delta * (linear + square * delta)))
                            quadratic[index[:3]] = quadratic[index[:3]] + value if axis else value
                        if has_weights:
                            first += weights[index[:3]] * delta
                            second += weights[index[:3]] * delta * delta
                        if has_weights and has_factors:
                            store_masked(
                                grad,
                                index,
                                count,
                                weights[index[:3]] * (linear + 2 * square * delta),
                            )
                    if has_weights:
                        store_masked(
                            moments,
                            first_index,
                            count,
                            load_masked(moments, first_index, count) + first,
                        )
                        store_masked(
                            moments,
                            second_index,
                            count,
                            load_masked(moments, second_index, count) + second,
                        )
