"""The CPU routing backend, which distributes each group of clouds among the threads.

If whole clouds balance the threads, one kernel call per thread runs all iterations. Otherwise the
threads share the rows of each pass, and their partial sums are added between passes.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

import numpy as np
from torch import Tensor

from caps_plugins.ops.cpu.memory import allocate_aligned, allocate_aligned_zeros
from caps_plugins.ops.cpu.simd import LANES
from caps_plugins.ops.cpu.threads import run_parallel, split_evenly
from caps_plugins.ops.routing import numba_iterations as steps
from caps_plugins.ops.routing import numba_kernels as passes
from caps_plugins.ops.routing.loop import Inputs
from caps_plugins.ops.routing.numba_kernels import COUPLING, LOGIT_GRAD, UNIFORM, Region
from caps_plugins.ops.routing.numba_votes import Group, VoteSource, create_vote_source

MAX_SUMMED_ROWS = 2**15  # Bounds the rounding error of one thread's running sum.
MIN_IDLE_VOTES = 2**18  # A smaller imbalance costs less than synchronizing after each pass.
_OPERATIONS_PER_VOTE = 32


def forward(inputs: Inputs, scale: Tensor, euclidean: bool, sums: Tensor) -> Tensor:
    """Fill `sums`, `[iterations, B, M, D]`, and return the poses, `[B, M, D]`."""
    source, poses = create_vote_source(inputs, with_grads=False), sums.new_empty(sums.shape[1:])
    operands = _as_array(scale), euclidean, sums.numpy()
    for group in source.iterate_groups():
        _GroupRouter(source, group, *operands).forward(_flatten_poses(poses.numpy()))
    return poses


def backward(
    inputs: Inputs, scale: Tensor, euclidean: bool, sums: Tensor, pose_grads: Tensor
) -> list[Tensor]:
    """Return the gradients of `scale` and of `inputs`, given `forward`'s sums and `pose_grads`."""
    source, scale_grads = create_vote_source(inputs, with_grads=True), scale.new_zeros(scale.shape)
    operands = _as_array(scale), euclidean, _as_array(sums)
    grads = _flatten_poses(_as_array(pose_grads)), scale_grads.numpy()
    for group in source.iterate_groups():
        _GroupRouter(source, group, *operands).backward(*grads)
    return [scale_grads, *source.get_input_grads()]


def _as_array(tensor: Tensor) -> np.ndarray:
    return np.ascontiguousarray(tensor.numpy(force=True))


def _flatten_poses(poses: np.ndarray) -> np.ndarray:
    return poses.reshape(*poses.shape[:-2], poses.shape[-2] * poses.shape[-1])


class _GroupRouter:
    """Routes one group. `numba_iterations.py` defines its arrays."""

    def __init__(
        self,
        source: VoteSource,
        group: Group,
        scales: np.ndarray,
        euclidean: bool,
        sums: np.ndarray,
    ) -> None:
        self.source, self.group, self.scales, self.euclidean = source, group, scales, euclidean
        self.caps, self.dim = sums.shape[2:]
        self.sums = _flatten_poses(sums)
        self.clouds = range(group.clouds.start, group.clouds.stop)
        self.has_votes = source.is_precomputed
        self.saved_weights: dict[tuple[int, int], np.ndarray] = {}

    def forward(self, poses: np.ndarray) -> None:
        if parts := self._split_clouds():
            self._run_on_clouds(steps.route_clouds, parts, poses)
            return
        states, zeros = self._allocate_states(), self._allocate_states()
        for iteration, sums in enumerate(self.sums):
            weighting = COUPLING if iteration else UNIFORM
            total = self._compute_weighted_sums(weighting, iteration, states, zeros)
            sums[self.group.clouds] = total[:, : sums.shape[1]]
            for cloud, state in zip(self.clouds, states, strict=True):
                operands = sums[cloud], self.dim, self.scales[cloud]
                if iteration < len(self.sums) - 1:
                    steps.advance_state(*operands, self.euclidean, state, state)
                else:
                    steps.advance_state(*operands, False, zeros[0], poses[cloud])

    def backward(self, pose_grads: np.ndarray, scale_grads: np.ndarray) -> None:
        if parts := self._split_clouds():
            outputs = scale_grads, self.group.grads
            self._run_on_clouds(steps.backpropagate_clouds, parts, pose_grads, *outputs)
            if not self.source.is_precomputed:
                self._run_on_rows(self._backpropagate_rows)
            return
        last = len(self.sums) - 1
        states, sum_grads = self._allocate_states(last + 1), self._allocate_states(last + 1)
        for cloud, cloud_states in zip(self.clouds, states, strict=True):
            for sums, pair in zip(self.sums[:last, cloud], pairwise(cloud_states), strict=True):
                steps.advance_state(sums, self.dim, self.scales[cloud], self.euclidean, *pair)
        grads = pose_grads[self.group.clouds]
        for t in range(last, -1, -1):
            for cloud, grad, out in zip(self.clouds, grads, sum_grads[:, t], strict=True):
                operands = self.sums[t, cloud], self.dim, self.scales[cloud]
                euclidean = self.euclidean and t < last
                scale_grads[cloud] += steps.compute_sum_grad(*operands, euclidean, grad, out)
            if t:
                total = self._compute_weighted_sums(LOGIT_GRAD, t, states[:, t], sum_grads[:, t])
                grads = total if t == last else grads + total
        self._run_on_rows(partial(self._write_input_grads, states, sum_grads))

    def _split_clouds(self) -> list[tuple[int, int]]:
        """Return each thread's range of whole clouds, or nothing if threads must share clouds."""
        group, vote_size, cloud_count = self.group, self.sums.shape[2], len(self.clouds)
        sizes = group.regions[:, 1] - group.regions[:, 0]
        if not group.is_resident or (
            group.row_count > MAX_SUMMED_ROWS and sizes.max() > MAX_SUMMED_ROWS
        ):
            return []
        costs = sizes + LANES  # The steps between passes cost about as much as a block of rows.
        ends = costs.cumsum()
        shares = split_evenly(int(ends[-1]), vote_size * _OPERATIONS_PER_VOTE)
        if len(shares) == 1:
            return [(0, cloud_count)]
        bounds = (ends - costs // 2).searchsorted([stop for *_, stop in shares], "right").tolist()
        parts = [(start, stop) for start, stop in pairwise([0, *bounds]) if start < stop]
        idle_rows = max(costs[start:stop].sum() for start, stop in parts) - shares[0][2]
        is_balanced = idle_rows * vote_size < MIN_IDLE_VOTES or idle_rows < 0.4 * shares[0][2]
        return parts if is_balanced else []

    def _run_on_clouds(
        self, function: Callable, parts: list[tuple[int, int]], *arrays: np.ndarray
    ) -> None:
        """Compute all votes, then call a kernel of `numba_iterations.py` on each of `parts`."""
        group, operands = self.group, (self.dim, self.euclidean, self.scales, self.sums, *arrays)
        if not self.has_votes:
            self._run_on_rows(self._fill_rows)
        jobs = [
            (group.votes, group.regions[start:stop], self.clouds[start], *operands)
            for start, stop in parts
        ]
        run_parallel(function, jobs)

    def _run_on_rows(self, function: Callable, collect: Callable | None = None) -> None:
        """Call `function(part, rows)` on each thread's rows, then `collect` on its result."""
        group = self.group
        operations_per_vote = self.source.operations_per_vote
        for offset in range(0, group.row_count, MAX_SUMMED_ROWS):
            row_count = min(MAX_SUMMED_ROWS, group.row_count - offset)
            parts = split_evenly(row_count, group.votes.shape[1] * operations_per_vote)
            jobs = [(part, slice(offset + start, offset + stop)) for part, start, stop in parts]
            for result in run_parallel(function, jobs):
                if collect:
                    collect(result)
        self.has_votes = group.is_resident

    def _fill_rows(self, _: int, rows: slice) -> None:
        group = self.group
        self.source.fill(group.clouds, rows, group.votes[rows], group.activation_grads[rows])

    def _backpropagate_rows(self, part: int, rows: slice) -> None:
        group = self.group
        arrays = group.grads[rows], group.activation_grads[rows]
        self.source.backward(part, group.clouds, rows, *arrays)

    def _compute_weighted_sums(
        self, weighting: int, iteration: int, states: np.ndarray, sum_grads: np.ndarray
    ) -> np.ndarray:
        """Return the result of `numba_kernels.accumulate_weighted_sums` for each cloud."""
        saves_weights = weighting == LOGIT_GRAD and self.group.is_resident
        needs_tiles = saves_weights or not self.has_votes

        def process_part(part: int, rows: slice) -> np.ndarray:
            out, weights = self._allocate_states(), self._allocate_weights(1, 1)[0]
            tiles = self._iterate_tiles(part, rows) if needs_tiles else [(rows, rows)]
            for tile, buffer_rows in tiles:
                for index, region in self._iterate_regions(tile, buffer_rows):
                    if saves_weights:
                        weights = self._get_saved_weights(index, region)[iteration - 1]
                    operands = states[index], float(iteration * self.euclidean), sum_grads[index]
                    passes.accumulate_weighted_sums(
                        self.group.votes,
                        region,
                        self.dim,
                        weighting,
                        *operands,
                        weights,
                        out[index],
                    )
            return out

        total = self._allocate_states()
        self._run_on_rows(process_part, lambda out: np.add(total, out, out=total))
        return total

    def _write_input_grads(
        self, states: np.ndarray, sum_grads: np.ndarray, part: int, rows: slice
    ) -> None:
        group = self.group
        for tile, buffer_rows in self._iterate_tiles(part, rows):
            for index, region in self._iterate_regions(tile, buffer_rows):
                cloud = group.votes, region, self.dim
                if group.is_resident:
                    weights = self._get_saved_weights(index, region)
                else:
                    weights = self._allocate_weights(len(self.sums) - 1, region[1] - region[0])
                    for t, out in enumerate(weights, start=1):
                        operands = states[index, t], float(t * self.euclidean), sum_grads[index, t]
                        no_sums = self.sums[0, 0, :0]
                        passes.accumulate_weighted_sums(*cloud, LOGIT_GRAD, *operands, out, no_sums)
                passes.write_vote_grads(
                    *cloud, self.euclidean, states[index], sum_grads[index], weights, group.grads
                )
            arrays = group.grads[buffer_rows], group.activation_grads[buffer_rows]
            self.source.backward(part, group.clouds, tile, *arrays)

    def _iterate_tiles(self, part: int, rows: slice) -> Iterator[tuple[slice, slice]]:
        """Yield each tile's rows in the group and in the buffer, computing its votes if needed."""
        group = self.group
        for start in range(rows.start, rows.stop, group.tile_rows):
            size = min(group.tile_rows, rows.stop - start)
            offset = start if group.is_resident else part * group.tile_rows
            tile, buffer_rows = slice(start, start + size), slice(offset, offset + size)
            if not self.has_votes:
                arrays = group.votes[buffer_rows], group.activation_grads[buffer_rows]
                self.source.fill(group.clouds, tile, *arrays)
            yield tile, buffer_rows

    def _iterate_regions(self, tile: slice, buffer_rows: slice) -> Iterator[tuple[int, Region]]:
        """Yield the index of each cloud with rows in `tile`, and their region in the buffer."""
        regions, shift = self.group.regions, buffer_rows.start - tile.start
        first = int(regions[:, 1].searchsorted(tile.start, "right"))
        last = int(regions[:, 0].searchsorted(tile.stop))
        for index, (start, stop, column) in enumerate(regions[first:last].tolist(), start=first):
            yield index, (max(start, tile.start) + shift, min(stop, tile.stop) + shift, column)

    def _get_saved_weights(self, index: int, region: Region) -> np.ndarray:
        """Return the memory for the weights of `region` of a resident cloud, in all iterations."""
        key = index, region[0]
        if key not in self.saved_weights:
            row_count = region[1] - region[0]
            self.saved_weights[key] = self._allocate_weights(len(self.sums) - 1, row_count)
        return self.saved_weights[key]

    def _allocate_weights(self, iteration_count: int, row_count: int) -> np.ndarray:
        shape = iteration_count, -(-row_count // LANES), 2, self.caps, LANES
        return allocate_aligned(shape, self.sums.dtype)

    def _allocate_states(self, *cloud_shape: int) -> np.ndarray:
        shape = len(self.clouds), *cloud_shape, self.caps * (self.dim + 1)
        return allocate_aligned_zeros(shape, self.sums.dtype)
