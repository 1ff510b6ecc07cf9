"""The routing iterations on a CPU: the steps between passes, and all iterations of whole clouds.

`numba_kernels.py` defines regions, states and weights, and `loop.py` has the same steps in PyTorch.
`sums` is `[iterations, B, M * D]`. A cloud's `states` and `sum_grads` are
`[iterations, M * D + M]`, and the state of iteration 0 is zero.
"""

import math

import numpy as np

from caps_plugins.ops.cpu.jit import inlined, kernel
from caps_plugins.ops.cpu.masked_memory import load_masked, store_masked
from caps_plugins.ops.cpu.memory import allocate_scratch, borrow
from caps_plugins.ops.cpu.simd import LANES, full, get_first_lane, lane_sum
from caps_plugins.ops.routing.numba_kernels import (
    COUPLING,
    LOGIT_GRAD,
    UNIFORM,
    accumulate_weighted_sums,
    write_vote_grads,
)


@inlined
def _compute_dot(left: np.ndarray, right: np.ndarray, start: int, stop: int) -> float:
    total = full(left, 0)
    for column in range(start, stop, LANES):
        count = stop - column
        total += load_masked(left, (column,), count) * load_masked(right, (column,), count)
    return get_first_lane(lane_sum(total))


@inlined
def _write_combination(
    left_factor: float,
    left: np.ndarray,
    right_factor: float,
    right: np.ndarray,
    out: np.ndarray,
    start: int,
    stop: int,
) -> None:
    for column in range(start, stop, LANES):
        index, count = (column,), stop - column
        total = left_factor * load_masked(left, index, count)
        store_masked(out, index, count, total + right_factor * load_masked(right, index, count))


@kernel
def advance_state(
    sums: np.ndarray, dim: int, scale: float, euclidean: bool, state: np.ndarray, out: np.ndarray
) -> None:
    """Write the state that follows `state`, given that iteration's `sums`, `[M * D]`.

    `out` may be `state`. If `state` is zero and `euclidean` is false, `out` receives the poses.
    """
    sums, state, out = borrow(sums), borrow(state), borrow(out)
    for parent in range(len(sums) // dim):
        start, stop = parent * dim, (parent + 1) * dim
        length = abs(scale) * math.sqrt(_compute_dot(sums, sums, start, stop))
        gain = length / (1 + length * length)
        _write_combination((1 + euclidean) * scale * gain, sums, 1.0, state, out, start, stop)
        if euclidean:
            out[len(sums) + parent] = state[len(sums) + parent] - (gain * length) ** 2


@kernel
def compute_sum_grad(
    sums: np.ndarray, dim: int, scale: float, euclidean: bool, grad: np.ndarray, out: np.ndarray
) -> float:
    """Write the gradient of one iteration's `sums` to `out`, and return that of `scale`.

    `grad` is the gradient of the states after that iteration, or, if `euclidean` is false, of the
    poses. `squash.compute_squash_jacobian` has the Jacobian.
    """
    sums, grad, out = borrow(sums), borrow(grad), borrow(out)
    scale_grad = 0.0
    for parent in range(len(sums) // dim):
        start, stop = parent * dim, (parent + 1) * dim
        square_norm = _compute_dot(sums, sums, start, stop)
        length = abs(scale) * math.sqrt(square_norm)
        damping = 1 / (1 + length * length)
        gain = scale * length * damping
        # The pose's gradient is `grad_factor * grad + sum_factor * sums`.
        grad_factor = 1.0 + euclidean
        sum_factor = -2 * gain * grad[len(sums) + parent] if euclidean else 0.0
        projection = grad_factor * _compute_dot(sums, grad, start, stop) + sum_factor * square_norm
        radial = scale**3 * damping * (2 * damping - 1) * (projection / length) if length else 0.0
        _write_combination(
            gain * grad_factor, grad, gain * sum_factor + radial, sums, out, start, stop
        )
        scale_grad += 2 * length * damping * damping * projection
    return scale_grad


@inlined
def _allocate_weights(
    iteration_count: int, block_count: int, caps: int, like: np.ndarray
) -> np.ndarray:
    weights = allocate_scratch(iteration_count * block_count * 2 * caps * LANES, like)
    return weights.reshape(iteration_count, block_count, 2, caps, LANES)


@kernel
def route_clouds(
    votes: np.ndarray,
    regions: np.ndarray,
    first_cloud: int,
    dim: int,
    euclidean: bool,
    scales: np.ndarray,
    sums: np.ndarray,
    poses: np.ndarray,
) -> None:
    """Write the `sums` and `poses` of the clouds from `first_cloud` on, one per row of `regions`.

    A cloud's iterations run consecutively, so its votes stay in cache.
    """
    caps = sums.shape[2] // dim
    state, weights = allocate_scratch(caps * (dim + 1), votes), _allocate_weights(1, 1, caps, votes)
    for index in range(len(regions)):
        cloud, region = (
            first_cloud + index,
            (regions[index, 0], regions[index, 1], regions[index, 2]),
        )
        state.fill(0)
        for iteration in range(len(sums)):
            out, penalty = sums[iteration, cloud], float(iteration * euclidean)
            out.fill(0)
            weighting = COUPLING if iteration else UNIFORM
            accumulate_weighted_sums(
                votes, region, dim, weighting, state, penalty, state, weights[0], out
            )
            is_last = iteration == len(sums) - 1
            if is_last:
                state.fill(0)
            next_state = poses[cloud] if is_last else state
            advance_state(out, dim, scales[cloud], euclidean and not is_last, state, next_state)


@kernel
def backpropagate_clouds(
    votes: np.ndarray,
    regions: np.ndarray,
    first_cloud: int,
    dim: int,
    euclidean: bool,
    scales: np.ndarray,
    sums: np.ndarray,
    pose_grads: np.ndarray,
    scale_grads: np.ndarray,
    vote_grads: np.ndarray,
) -> None:
    """Write the `vote_grads` of the clouds of `route_clouds`, and add to their `scale_grads`."""
    iterations, caps = len(sums), sums.shape[2] // dim
    row_count = 0
    for index in range(len(regions)):
        row_count = max(row_count, regions[index, 1] - regions[index, 0])
    weights = _allocate_weights(iterations - 1, -(-row_count // LANES), caps, votes)
    state_size = -(-caps * (dim + 1) // LANES) * LANES
    scratch = allocate_scratch((2 * iterations + 1) * state_size, votes).reshape(-1, state_size)
    states, sum_grads, state_grad = scratch[:iterations], scratch[iterations:-1], scratch[-1]
    states.fill(0)
    for index in range(len(regions)):
        cloud, region = (
            first_cloud + index,
            (regions[index, 0], regions[index, 1], regions[index, 2]),
        )
        for t in range(iterations - 1):
            advance_state(sums[t, cloud], dim, scales[cloud], euclidean, states[t], states[t + 1])
        state_grad.fill(0)  # A pose is part of every later state, so their gradients add up.
        for t in range(iterations - 1, -1, -1):
            is_last = t == iterations - 1
            grad = pose_grads[cloud] if is_last else state_grad
            scale_grads[cloud] += compute_sum_grad(
                sums[t, cloud], dim, scales[cloud], euclidean and not is_last, grad, sum_grads[t]
            )
            if t:
                operands = states[t], float(t * euclidean), sum_grads[t], weights[t - 1]
                accumulate_weighted_sums(
                    votes, region, dim, np.intp(LOGIT_GRAD), *operands, state_grad
                )
        write_vote_grads(votes, region, dim, euclidean, states, sum_grads, weights, vote_grads)
