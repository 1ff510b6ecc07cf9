"""Vote sources of the CPU routing backend, with their backward passes."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from caps_plugins.ops.cpu.bfloat16 import pack_pairs
from caps_plugins.ops.cpu.memory import allocate_aligned, allocate_aligned_zeros, get_workspace
from caps_plugins.ops.cpu.simd import HAS_BFLOAT16_DOT_PRODUCT, LANES, round_up_to_lanes
from caps_plugins.ops.cpu.threads import get_thread_count
from caps_plugins.ops.precision import get_accumulation_dtype, upcast
from caps_plugins.ops.routing import numba_linear, numba_projection
from caps_plugins.ops.routing.loop import Inputs

GROUP_BYTES_PER_THREAD = 6 * 2**20  # Votes that stay in the L3 cache from one pass to the next.
MAX_VOTE_BUFFER_BYTES = 64 * 2**20  # A larger group's votes are recomputed by tile in each pass.
TILE_BYTES = 800 * 2**10  # Of one cloud. Amortizes acquiring the GIL.


class Group(NamedTuple):
    """Consecutive clouds that are routed together, and the memory of their votes.

    Attributes:
        clouds: The clouds' indices in the batch.
        regions: `[clouds, 3]`, the region of each cloud, as `numba_kernels.py` defines it.
        tile_rows: The number of rows that a thread computes and uses at a time.
        votes: All rows if `is_resident`, and otherwise `tile_rows` rows for each thread.
        grads: Receives the gradient of `votes`. It may be `votes`.
        activation_grads: Saved by the source for its backward pass, with the shape of `votes`, or
            empty.
    """

    clouds: slice
    regions: np.ndarray
    tile_rows: int
    votes: np.ndarray
    grads: np.ndarray
    activation_grads: np.ndarray

    @property
    def row_count(self) -> int:
        """The number of rows of all clouds."""
        return int(self.regions[-1, 1])

    @property
    def is_resident(self) -> bool:
        """Whether `votes` holds every row."""
        return len(self.votes) == self.row_count


class VoteSource(Protocol):
    """Computes votes one tile of rows at a time. Methods are called from several threads."""

    operations_per_vote: int
    is_precomputed: bool  # If so, `fill` and `backward` do nothing.

    def iterate_groups(self) -> Iterator[Group]:
        """Yield the batch's groups, whose memory is valid until the next group."""

    def fill(
        self, clouds: slice, rows: slice, votes: np.ndarray, activation_grads: np.ndarray
    ) -> None:
        """Write the `votes` and `activation_grads` of `rows` of the group of `clouds`."""

    def backward(
        self, part: int, clouds: slice, rows: slice, grad: np.ndarray, activation_grads: np.ndarray
    ) -> None:
        """Backpropagate `grad`, the gradient of the votes of `rows`. `part` is the thread index."""

    def get_input_grads(self) -> list[Tensor]:
        """Return the gradient of `x`, then those of `weight` and `bias` if there are any."""


def create_vote_source(inputs: Inputs, with_grads: bool) -> VoteSource:
    """Return the source for the mode of `inputs`, with memory for gradients if `with_grads`."""
    x, weight, bias, ptr = inputs
    if weight is None:
        return PrecomputedVotes(x, ptr, with_grads)
    if bias is None:
        return LinearVotes(x, weight, with_grads)
    return ProjectedVotes(x, weight, bias, ptr, with_grads)


def _make_regions(
    count: int, starts: np.ndarray | int, stops: np.ndarray | int, columns: np.ndarray | int
) -> np.ndarray:
    regions = np.empty((count, 3), np.int64)
    regions[:, 0], regions[:, 1], regions[:, 2] = starts, stops, columns
    return regions


def _get_tile_rows(cloud_row_bytes: int, multiple: int) -> int:
    return max(1, TILE_BYTES // cloud_row_bytes // multiple) * multiple


def _get_group_bytes() -> int:
    return min(MAX_VOTE_BUFFER_BYTES, GROUP_BYTES_PER_THREAD * get_thread_count())


def _allocate_group(
    clouds: slice,
    regions: np.ndarray,
    tile_rows: int,
    row_length: int,
    dtype: np.dtype,
    max_bytes: int,
    with_activation_grads: bool,
) -> Group:
    row_count = int(regions[-1, 1])
    if row_count * row_length * dtype.itemsize > min(max_bytes, MAX_VOTE_BUFFER_BYTES):
        row_count = min(row_count, tile_rows * get_thread_count())
    buffer = get_workspace((row_count * (1 + with_activation_grads), row_length), dtype)
    votes = buffer[:row_count]
    return Group(clouds, regions, tile_rows, votes, votes, buffer[row_count:])


class PrecomputedVotes:
    """Votes that the caller passes as `[T, M, D]`. The kernels read them in place."""

    operations_per_vote = 16
    is_precomputed = True

    def __init__(self, votes: Tensor, ptr: Tensor, with_grads: bool) -> None:
        self.votes, self.ptr = upcast(votes.detach()).contiguous().numpy(), ptr.numpy()
        self.grad = (
            allocate_aligned(self.votes.shape, self.votes.dtype) if with_grads else self.votes
        )

    def iterate_groups(self) -> Iterator[Group]:
        (row_count, caps, dim), cloud_count = self.votes.shape, len(self.ptr) - 1
        if cloud_count:
            votes, grad = (
                array.reshape(row_count, caps * dim) for array in (self.votes, self.grad)
            )
            regions = _make_regions(cloud_count, self.ptr[:-1], self.ptr[1:], 0)
            tile_rows = _get_tile_rows(caps * dim * votes.itemsize, LANES)
            yield Group(slice(0, cloud_count), regions, tile_rows, votes, grad, votes[:0])

    def fill(
        self, clouds: slice, rows: slice, votes: np.ndarray, activation_grads: np.ndarray
    ) -> None:
        pass

    def backward(
        self, part: int, clouds: slice, rows: slice, grad: np.ndarray, activation_grads: np.ndarray
    ) -> None:
        pass

    def get_input_grads(self) -> list[Tensor]:
        return [torch.from_numpy(self.grad)]


class LinearVotes:
    """Votes computed as `weight[i] @ x[:, i]`. A row has child `i` of every sample in a group."""

    is_precomputed = False

    def __init__(self, x: Tensor, weight: Tensor, with_grads: bool) -> None:
        x = upcast(x.detach())
        self.x, self.weight_shape = x.contiguous().numpy(), weight.shape
        self.weight = weight.detach().to(x.dtype).contiguous().flatten(1, 2).numpy()
        self.operations_per_vote = 16 + x.shape[2]
        if with_grads:
            self.grad_x = np.empty_like(self.x)
            allocate = allocate_aligned if len(x) else allocate_aligned_zeros
            self.grad_weight = allocate(self.weight.shape, self.weight.dtype)

    def iterate_groups(self) -> Iterator[Group]:
        (sample_count, child_count, _), dtype = self.x.shape, self.x.dtype
        width, block_size = round_up_to_lanes(self.weight.shape[1]), numba_linear.SAMPLE_BLOCK_SIZE
        # Each group reads the whole weight, so it has at least one block of samples.
        block_bytes = block_size * max(1, child_count) * width * dtype.itemsize
        group_size = max(1, _get_group_bytes() // block_bytes) * block_size
        tile_rows = _get_tile_rows(2 * width * dtype.itemsize, LANES)
        # Recomputing the votes is as fast as reading them from memory, unless the weight is larger.
        max_bytes = max(3 * _get_group_bytes(), self.weight.nbytes)
        for start in range(0, sample_count, group_size):
            size = min(group_size, sample_count - start)
            regions = _make_regions(size, 0, child_count, np.arange(0, size * width, width))
            row_length = size * width + 16  # The padding avoids cache set conflicts.
            yield _allocate_group(
                slice(start, start + size), regions, tile_rows, row_length, dtype, max_bytes, False
            )

    def fill(
        self, clouds: slice, rows: slice, votes: np.ndarray, activation_grads: np.ndarray
    ) -> None:
        numba_linear.compute_votes(self.x[clouds], self.weight, rows.start, votes)

    def backward(
        self, part: int, clouds: slice, rows: slice, grad: np.ndarray, activation_grads: np.ndarray
    ) -> None:
        grads = self.grad_x[clouds], self.grad_weight
        numba_linear.backpropagate_votes(
            self.x[clouds], self.weight, rows.start, grad, *grads, clouds.start > 0
        )

    def get_input_grads(self) -> list[Tensor]:
        grads = self.grad_x, self.grad_weight.reshape(self.weight_shape)
        return [torch.from_numpy(grad) for grad in grads]


class ProjectedVotes:
    """Votes computed as `swish(weight @ x + bias)`. A row has the votes of one point.

    bfloat16 inputs use the processor's bfloat16 dot product if it has one.
    """

    is_precomputed = False

    def __init__(
        self, x: Tensor, weight: Tensor, bias: Tensor, ptr: Tensor, with_grads: bool
    ) -> None:
        self.uses_bfloat16 = HAS_BFLOAT16_DOT_PRODUCT and x.dtype == weight.dtype == torch.bfloat16
        self.caps, self.dim, self.channel_count = weight.shape
        self.ptr, self.with_grads = ptr.numpy(), with_grads
        self.operations_per_vote = self.channel_count + 16
        x, accumulation_dtype = x.detach(), get_accumulation_dtype(x.dtype)
        x = x if self.uses_bfloat16 else x.to(accumulation_dtype).contiguous()
        # One vector of padding avoids cache set conflicts.
        padding = -bias.numel() % LANES + LANES

        by_column = functional.pad(weight.detach().to(x.dtype).flatten(0, 1), (0, 0, 0, padding))
        self.bias = functional.pad(
            bias.detach().to(accumulation_dtype).flatten(), (0, padding)
        ).numpy()
        self.packed_x = pack_pairs(x, 1) if self.uses_bfloat16 else x.numpy()
        packed_weight = (
            torch.from_numpy(pack_pairs(by_column, 1)) if self.uses_bfloat16 else by_column
        )
        self.packed_weight = packed_weight.T.contiguous().numpy()
        if with_grads:
            padded = functional.pad(by_column[:-LANES], (0, -self.channel_count % LANES))
            if self.uses_bfloat16:  # Column c is paired with column c + LANES.
                self.transposed_weight = pack_pairs(padded.unflatten(0, (-1, LANES)), 0)
                self.transposed_weight = self.transposed_weight.reshape(-1, padded.shape[1])
            else:
                self.transposed_weight = padded.contiguous().numpy()
            self.grad_x = allocate_aligned((len(x), padded.shape[1]), self.bias.dtype)
            shape = get_thread_count(), self.channel_count + 1, len(self.bias)
            self.grad_weight = allocate_aligned_zeros(shape, self.bias.dtype)

    def iterate_groups(self) -> Iterator[Group]:
        ptr, row_length, dtype = self.ptr, len(self.bias), self.bias.dtype
        tile_rows = _get_tile_rows(self.bias.nbytes, numba_projection.STRIP_ROWS)
        # A cloud's state counts as rows, which bounds the clouds in a group.
        ends = (ptr + LANES * np.arange(len(ptr))) * self.bias.nbytes
        start = 0
        while start < len(ptr) - 1:
            count = max(1, int(ends.searchsorted(ends[start] + _get_group_bytes())) - 1 - start)
            # Clouds of equal sizes then balance the threads.
            stop = start + (count - count % get_thread_count() or count)
            offsets = ptr[start : stop + 1] - ptr[start]
            regions = _make_regions(stop - start, offsets[:-1], offsets[1:], 0)
            yield _allocate_group(
                slice(start, stop),
                regions,
                tile_rows,
                row_length,
                dtype,
                MAX_VOTE_BUFFER_BYTES,
                self.with_grads,
            )
            start = stop

    def fill(
        self, clouds: slice, rows: slice, votes: np.ndarray, activation_grads: np.ndarray
    ) -> None:
        x = self.packed_x[self.ptr[clouds.start] :][rows]
        numba_projection.project_votes(x, self.packed_weight, self.bias, votes, activation_grads)

    def backward(
        self, part: int, clouds: slice, rows: slice, grad: np.ndarray, activation_grads: np.ndarray
    ) -> None:
        x, grad_x = (
            array[self.ptr[clouds.start] :][rows] for array in (self.packed_x, self.grad_x)
        )
        x = numba_projection.repack_row_pairs(x) if self.uses_bfloat16 else x
        grads = self.grad_weight[part], grad_x
        numba_projection.project_votes_backward(
            grad, activation_grads, x, self.transposed_weight, *grads, 1 + self.uses_bfloat16
        )

    def get_input_grads(self) -> list[Tensor]:
        by_column = self.grad_weight.sum(axis=0).T[: self.caps * self.dim]
        grad = by_column.reshape(self.caps, self.dim, -1)
        grads = self.grad_x[:, : self.channel_count], grad[..., :-1], grad[..., -1]
        return [torch.from_numpy(grad) for grad in grads]
