"""CPU kernels of the gate: `out = activation * (pose - mean) / std`.

Poses are `[B, S, N, D]`, and the moments are per sample and capsule type. Each kernel processes the
flattened (sample, capsule) indices in `range(start, stop)`.
"""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from caps_plugins.ops.cpu.jit import inlined, kernel
from caps_plugins.ops.cpu.masked_memory import as_array, load_masked, store_masked
from caps_plugins.ops.cpu.memory import allocate_scratch
from caps_plugins.ops.cpu.simd import LANES, full, get_first_lane, lane_sum, load, store
from caps_plugins.ops.cpu.threads import run_parallel, split_evenly

_POSITION_BLOCK_SIZE = 128  # Positions summed in the input precision per float64 update.


def run_kernel(function: Callable, eps: float | None, pose: Tensor, *operands: Tensor) -> None:
    """Run the kernel `function` in parallel. `eps=None` disables normalization."""
    batch_size, position_count, capsule_count, dim = pose.shape
    # `pose` may be strided, except in its last dimension.
    arrays = (
        as_array(pose if pose.stride(3) == 1 else pose.contiguous()),
        *(as_array(t.contiguous()) for t in operands),
    )
    parts = split_evenly(batch_size * capsule_count, 16 * position_count * dim)
    jobs = [(start, stop, eps is not None, eps or 0.0, *arrays) for _, start, stop in parts]
    run_parallel(function, jobs)


@inlined
def _flush_sums(sums: np.ndarray, totals: np.ndarray) -> None:
    """Add `sums`, `[2, N, LANES]`, to `totals`, `[2, N]`, and reset `sums` to zero."""
    for moment in range(2):
        for capsule in range(totals.shape[1]):
            totals[moment, capsule] += get_first_lane(lane_sum(load(sums, (moment, capsule, 0))))
            store(sums, (moment, capsule, 0), full(sums, 0))


@inlined
def _compute_moments(
    pose: np.ndarray,
    sample: int,
    capsule_start: int,
    capsule_stop: int,
    eps: float,
    sums: np.ndarray,
    moments: np.ndarray,
) -> None:
    """Write the mean and `1 / sqrt(variance + eps)` to `moments[sample]`, `[2, N]`.

    Values are shifted by the first position's mean, to avoid catastrophic cancellation.
    """
    _, position_count, capsule_count, dim = pose.shape
    ones = allocate_scratch(LANES, sums)
    ones[:] = 1
    for capsule in range(capsule_start, capsule_stop):
        total = full(sums, 0)
        for axis in range(0, dim, LANES):
            total += load_masked(pose, (sample, 0, capsule, axis), dim - axis)
        moments[sample, 0, capsule] = get_first_lane(lane_sum(total)) / dim
    totals = np.zeros((2, capsule_count))
    for start in range(0, position_count, _POSITION_BLOCK_SIZE):
        for position in range(start, min(start + _POSITION_BLOCK_SIZE, position_count)):
            for capsule in range(capsule_start, capsule_stop):
                for axis in range(0, dim, LANES):
                    values = load_masked(pose, (sample, position, capsule, axis), dim - axis)
                    delta = values - moments[sample, 0, capsule] * load_masked(
                        ones, (0,), dim - axis
                    )
                    store(sums, (0, capsule, 0), load(sums, (0, capsule, 0)) + delta)
                    store(sums, (1, capsule, 0), load(sums, (1, capsule, 0)) + delta * delta)
        _flush_sums(sums, totals)
    for capsule in range(capsule_start, capsule_stop):
        mean, mean_square = (
            totals[0, capsule] / (position_count * dim),
            totals[1, capsule] / (position_count * dim),
        )
        moments[sample, 0, capsule] += mean
        moments[sample, 1, capsule] = 1 / np.sqrt(abs(mean_square - mean * mean) + eps)


@inlined
def _allocate_sums(capsule_count: int, like: np.ndarray) -> np.ndarray:
    sums = allocate_scratch(2 * capsule_count * LANES, like)
    sums[:] = 0
    return sums.reshape(2, capsule_count, LANES)


@kernel
def compute_gate(
    start: int,
    stop: int,
    normalize: bool,
    eps: float,
    pose: np.ndarray,
    activation: np.ndarray,
    moments: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write `moments`, `[B, 2, N]`, and `out = activation * (pose - mean) / std`."""
    _, position_count, capsule_count, dim = pose.shape
    sums = _allocate_sums(capsule_count, moments)
    for sample in range(start // capsule_count, -(-stop // capsule_count)):
        capsule_start, capsule_stop = (
            max(0, start - sample * capsule_count),
            min(capsule_count, stop - sample * capsule_count),
        )
        if normalize:
            _compute_moments(pose, sample, capsule_start, capsule_stop, eps, sums, moments)
        else:
            (
                moments[sample, 0, capsule_start:capsule_stop],
                moments[sample, 1, capsule_start:capsule_stop],
            ) = 0, 1
        for position in range(position_count):
            for capsule in range(capsule_start, capsule_stop):
                factor = activation[sample, position, capsule] * moments[sample, 1, capsule]
                for axis in range(0, dim, LANES):
                    index = (sample, position, capsule, axis)
                    centered = load_masked(pose, index, dim - axis) - moments[sample, 0, capsule]
                    store_masked(out, index, dim - axis, centered * factor)


@kernel
def compute_gate_grads(
    start: int,
    stop: int,
    normalize: bool,
    eps: float,
    pose: np.ndarray,
    activation: np.ndarray,
    moments: np.ndarray,
    grad: np.ndarray,
    grad_pose: np.ndarray,
    grad_activation: np.ndarray,
) -> None:
    """Write `grad_activation = sum(grad * n)` and `grad_pose = (h - mean(h) - n mean(h n)) / std`.

    `n` is the normalized pose, and `h = activation * grad` is its gradient.
    """
    _, position_count, capsule_count, dim = pose.shape
    sums = _allocate_sums(capsule_count, moments)
    for sample in range(start // capsule_count, -(-stop // capsule_count)):
        capsule_start, capsule_stop = (
            max(0, start - sample * capsule_count),
            min(capsule_count, stop - sample * capsule_count),
        )
        mean, inverse_std = moments[sample, 0], moments[sample, 1]
        totals = np.zeros((2, capsule_count))
        for block_start in range(0, position_count, _POSITION_BLOCK_SIZE):
            for position in range(
                block_start, min(block_start + _POSITION_BLOCK_SIZE, position_count)
            ):
                for capsule in range(capsule_start, capsule_stop):
                    grad_sum = grad_dot_pose = full(sums, 0)
                    gain = activation[sample, position, capsule]
                    for axis in range(0, dim, LANES):
                        index = (sample, position, capsule, axis)
                        grad_output = load_masked(grad, index, dim - axis)
                        grad_sum += grad_output
                        grad_dot_pose += grad_output * (
                            load_masked(pose, index, dim - axis) - mean[capsule]
                        )
                        if not normalize:
                            store_masked(grad_pose, index, dim - axis, grad_output * gain)
                    grad_dot_pose *= inverse_std[capsule]
                    store(sums, (0, capsule, 0), load(sums, (0, capsule, 0)) + grad_sum * gain)
                    store(sums, (1, capsule, 0), load(sums, (1, capsule, 0)) + grad_dot_pose * gain)
                    grad_activation[sample, position, capsule] = get_first_lane(
                        lane_sum(grad_dot_pose)
                    )
            _flush_sums(sums, totals)
        if not normalize:
            continue
        means = np.empty((2, capsule_count), moments.dtype)
        for capsule in range(capsule_start, capsule_stop):
            means[0, capsule] = totals[0, capsule] / (position_count * dim)
            means[1, capsule] = totals[1, capsule] / (position_count * dim) * inverse_std[capsule]
        for position in range(position_count):
            for capsule in range(capsule_start, capsule_stop):
                gain = activation[sample, position, capsule]
                for axis in range(0, dim, LANES):
                    index = (sample, position, capsule, axis)
                    centered = load_masked(pose, index, dim - axis) - mean[capsule]
                    projected_grad = (
                        load_masked(grad, index, dim - axis) * gain
                        - means[0, capsule]
                        - centered * means[1, capsule]
                    )
                    store_masked(
                        grad_pose, index, dim - axis, projected_grad * inverse_std[capsule]
                    )
