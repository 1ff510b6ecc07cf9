"""Routing on a GPU. Launch sizes come from shapes alone, so the host never waits for a value."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor
from triton.language import constexpr

from caps_plugins.ops import backends, triton_launch
from caps_plugins.ops.routing import triton_dense, triton_points, triton_state
from caps_plugins.ops.routing.loop import Inputs, VoteMode
from caps_plugins.ops.routing.triton_point_tiles import PointSizes
from caps_plugins.ops.routing.triton_softmax import COUPLING, LOGIT_GRAD, UNIFORM
from caps_plugins.ops.triton_launch import ceil_div, round_up_to_power_of_2

MAX_CHUNK_VOTES = 2**25  # `route_linear` holds the gradient of at most this many votes.
MAX_DENSE_TILE = 2048  # Elements of one child's votes in a tile.
_DENSE_WARP_COUNT, _POINT_PROGRAM_COUNT = 2048, 1024  # These fill the largest GPUs.
_MIN_DOT_SIZE = 16  # Tensor cores take no shorter side.


def create_router(inputs: Inputs, scale: Tensor, euclidean: bool, iterations: int) -> "Router":
    """Return the router for `inputs`, which are those of the routing op."""
    router_type = PointRouter if inputs.mode is VoteMode.SHARED else DenseRouter
    return router_type(inputs, scale, euclidean, iterations)


class Router(ABC):
    """Alternates a pass over the votes with a state update, forward or backward."""

    partials: Tensor
    offset_partials: Tensor
    split_count: int

    def __init__(self, inputs: Inputs, scale: Tensor, euclidean: bool, iterations: int) -> None:
        self.scale, self.ptr = scale.contiguous(), inputs.ptr.contiguous()
        self.iterations, self.penalty_step = iterations, float(euclidean)
        self.cloud_count, (self.caps, self.dim) = scale.shape[0], inputs.parent_shape
        self.is_ragged = inputs.mode is VoteMode.SHARED
        self.row_count = inputs.x.shape[0] if self.is_ragged else 0
        self.queries = scale.new_empty(iterations, self.cloud_count, self.caps, self.dim)
        self.offsets = scale.new_empty(iterations, self.cloud_count, self.caps)
        self.sum_grads = self.queries  # Not read by the forward pass.
        self.state_constants = {"M": self.caps, "D": self.dim, "EUCLIDEAN": euclidean}

    def forward(self) -> tuple[Tensor, Tensor]:
        """Return the poses, `[B, M, D]`, and each iteration's unscaled sums, `[I, B, M, D]`."""
        sums, pose = torch.empty_like(self.queries), self.scale.new_empty(self.queries.shape[1:])
        for iteration in range(self.iterations):
            self.sum_votes(iteration, COUPLING if iteration else UNIFORM)
            self._update(
                triton_state.update_state,
                *(self.partials, self.ptr, self.scale, sums, self.queries, self.offsets, pose),
                *(self.row_count, self.split_count, iteration),
                RAGGED=self.is_ragged,
            )
        return pose, sums

    def backward(self, sums: Tensor, grad_pose: Tensor) -> list[Tensor]:
        """Return the gradients of `scale` and of the inputs, given `forward`'s sums."""
        self.sum_grads, scale_grads = torch.empty_like(self.queries), torch.empty_like(self.offsets)
        pose_grads = self.scale.new_empty(*self.offsets.shape, self.dim + 1)
        sums, grad_pose = sums.contiguous(), grad_pose.contiguous()
        for iteration in reversed(range(self.iterations)):
            self._update(
                triton_state.update_state_grad,
                *(self.partials, self.offset_partials, self.scale, sums, self.queries),
                *(self.offsets, grad_pose, pose_grads, self.sum_grads, scale_grads),
                *(self.split_count, iteration, self.iterations),
            )
            if iteration:
                self.sum_votes(iteration, LOGIT_GRAD)
        input_grads = self.compute_input_grads()
        return [scale_grads.sum(dim=(0, 2)), *input_grads]

    @abstractmethod
    def sum_votes(self, iteration: int, weighting: Any) -> None:
        """Fill `partials` with the weighted sums of each cloud's `split_count` splits."""

    @abstractmethod
    def compute_input_grads(self) -> list[Tensor]:
        """Return the gradient of `x`, then those of `weight` and `bias` if there are any."""

    def _allocate_partials(self, split_count: int) -> None:
        self.split_count = split_count
        self.partials = self.scale.new_empty(self.cloud_count, split_count, self.caps, self.dim)
        self.offset_partials = self.scale.new_empty(self.cloud_count, split_count, self.caps)

    def _update(self, kernel: Any, *args: Any, **flags: Any) -> None:
        dim = round_up_to_power_of_2(self.dim)
        caps = min(round_up_to_power_of_2(self.caps), max(1, 256 // dim))
        grid, tile = (self.cloud_count, ceil_div(self.caps, caps)), {"CAPS": caps, "DIM": dim}
        triton_launch.launch(
            kernel, lambda _: grid, [tile], 0, *args, **self.state_constants, **flags
        )


class PointRouter(Router):
    """Routes packed points with shared weights."""

    def __init__(self, inputs: Inputs, scale: Tensor, euclidean: bool, iterations: int) -> None:
        super().__init__(inputs, scale, euclidean, iterations)
        x, weight, bias, _ = inputs
        assert weight is not None and bias is not None
        self.operands = x.contiguous(), weight.to(x.dtype).contiguous(), bias.contiguous(), self.ptr
        dim = round_up_to_power_of_2(self.dim)
        channels = round_up_to_power_of_2(x.shape[1], _MIN_DOT_SIZE)
        # Rows and columns of a tile. Both operands of a product are in shared memory.
        side = 32 if channels * x.element_size() > 128 else 64
        caps = max(
            ceil_div(_MIN_DOT_SIZE, dim), min(round_up_to_power_of_2(self.caps), side // dim)
        )
        self.sizes = PointSizes(
            *map(constexpr, (self.caps, self.dim, x.shape[1], caps, dim, channels))
        )
        self.tiles = [
            {"ROWS": rows, "num_warps": warp_count, "num_stages": 1}
            for rows, warp_count in ((side, 4), (side // 2, 4), (side, 8))
        ]
        self.parent_tiles, cloud_count = ceil_div(self.caps, caps), max(1, self.cloud_count)
        # Kernels with one program for all parents take a split per tile of rows. Others take fewer.
        self.row_tiles = max(1, ceil_div(self.row_count, cloud_count * side))
        split_count = ceil_div(_POINT_PROGRAM_COUNT, cloud_count * self.parent_tiles)
        self._allocate_partials(min(self.row_tiles, split_count))
        self.statistics = scale.new_empty(max(1, iterations - 1), self.row_count, 3)

    def sum_votes(self, iteration: int, weighting: Any) -> None:
        step, flags = (iteration, iteration * self.penalty_step), {"WEIGHTING": weighting.value}
        if weighting is not UNIFORM:
            grid = self.cloud_count * self.row_tiles, 1
            self._launch(triton_points.write_point_statistics, grid, self.row_tiles, *step, **flags)
        self._launch(
            triton_points.sum_point_votes,
            (self.cloud_count * self.split_count, self.parent_tiles),
            *(self.split_count, *step, self.partials, self.offset_partials),
            **flags,
        )

    def compute_input_grads(self) -> list[Tensor]:
        x, weight, bias, _ = self.operands
        grad_x = torch.empty_like(x)
        self._launch(
            triton_points.write_point_grads,
            (self.cloud_count * self.row_tiles, 1),
            *(self.row_tiles, self.penalty_step, grad_x),
            ITERATIONS=self.iterations,
        )
        partial_count = min(
            self.cloud_count * self.split_count,
            ceil_div(_POINT_PROGRAM_COUNT, 2 * self.parent_tiles),
        )
        partials = [self.scale.new_empty(partial_count, *t.shape) for t in (weight, bias)]
        self._launch(
            triton_points.write_parameter_grads,
            (partial_count, self.parent_tiles),
            *(self.split_count, self.penalty_step, *partials),
            ITERATIONS=self.iterations,
        )
        return [grad_x, *(partial.sum(dim=0) for partial in partials)]

    def _launch(self, kernel: Any, grid: tuple[int, int], *args: Any, **flags: Any) -> None:
        has_large_accumulator = kernel is triton_points.write_parameter_grads
        triton_launch.launch(
            kernel,
            lambda _: grid,
            self.tiles[1:] if has_large_accumulator else self.tiles,
            self.row_count * self.caps * self.dim,
            *(*self.operands, self.queries, self.offsets, self.sum_grads, self.statistics),
            *(self.cloud_count, self.row_count, *args),
            SIZES=self.sizes,
            PRECISION=_select_precision(self.operands[0].dtype),
            **flags,
        )


def _select_precision(dtype: torch.dtype) -> str:
    if backends.TRITON_INTERPRETS:  # It has no bfloat16 products.
        return "ieee"
    # Three TF32 products give float32's accuracy. One is used only where PyTorch would use one.
    is_exact = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    return "tf32x3" if is_exact else "tf32"


class DenseRouter(Router):
    """Routes precomputed votes, or children that each have their own weights."""

    def __init__(self, inputs: Inputs, scale: Tensor, euclidean: bool, iterations: int) -> None:
        super().__init__(inputs, scale, euclidean, iterations)
        self.weight = None if inputs.weight is None else inputs.weight.float().flatten(1, 2)
        if self.weight is None:
            self.x = inputs.x.contiguous()
            self.operands = self.x, self.x
            self.child_count, channels = self.x.shape[0] // max(1, self.cloud_count), 0
        else:
            self.x = inputs.x.float().contiguous()
            self.operands = self.x, self.weight.mT.contiguous()
            _, self.child_count, channels = self.x.shape
        dim = round_up_to_power_of_2(self.dim)
        caps = min(round_up_to_power_of_2(self.caps), max(1, MAX_DENSE_TILE // dim))
        self.constants = {"M": self.caps, "D": self.dim, "C": channels, "CAPS": caps, "DIM": dim}
        self.parent_tiles = ceil_div(self.caps, caps)
        self.vote_count = self.cloud_count * self.child_count * self.caps * self.dim

        # A single warp needs no barrier. Each thread starts with 16 elements of a tile.
        self.warp_count = max(1, caps * dim // 512)
        self.sample_block = min(32, 512 * self.warp_count // (caps * dim))
        self.span = self._choose_span(self.child_count)
        self._allocate_partials(ceil_div(self.child_count, self.span))
        self.statistics = self.scale
        if self.parent_tiles > 1:
            row_count = self.cloud_count * self.child_count
            self.statistics = scale.new_empty(iterations - 1, self.parent_tiles, 3, row_count)

    def sum_votes(self, iteration: int, weighting: Any) -> None:
        needs_statistics = self.parent_tiles > 1 and weighting is not UNIFORM
        for statistics_only in (True, False) if needs_statistics else (False,):
            self._launch(
                triton_dense.sum_dense_votes,
                (self.sample_block, 2 * self.sample_block),
                self.split_count,
                *(self.partials, self.offset_partials, self.cloud_count, self.child_count),
                *(self.span, iteration, iteration * self.penalty_step),
                WEIGHTING=weighting.value,
                STATISTICS_ONLY=statistics_only,
            )

    def compute_input_grads(self) -> list[Tensor]:
        grad_x = torch.empty_like(self.x)
        if self.weight is None:
            self._write_vote_grads(grad_x, 0, self.child_count)
            return [grad_x]
        width = self.caps * self.dim
        chunk_size = max(1, MAX_CHUNK_VOTES // max(1, self.cloud_count * width))
        buffer = self.x.new_empty(min(chunk_size, self.child_count), self.cloud_count, width)
        x, grad_weight = self.x.transpose(0, 1), self.x.new_empty(self.weight.shape)
        for start in range(0, self.child_count, chunk_size):
            children = slice(start, min(start + chunk_size, self.child_count))
            grad = buffer[: children.stop - start]
            self._write_vote_grads(grad, start, children.stop)
            torch.bmm(grad, self.weight[children], out=grad_x.transpose(0, 1)[children])
            torch.bmm(grad.mT, x[children], out=grad_weight[children])
        return [grad_x, grad_weight.unflatten(1, (self.caps, self.dim))]

    def _choose_span(self, child_count: int) -> int:
        """Return the children per program that give about `_DENSE_WARP_COUNT` warps."""
        sample_tiles = max(1, ceil_div(self.cloud_count, 2 * self.sample_block))
        split_count = ceil_div(
            _DENSE_WARP_COUNT, sample_tiles * self.parent_tiles * self.warp_count
        )
        return max(1, ceil_div(child_count, split_count))

    def _write_vote_grads(self, grad: Tensor, start: int, stop: int) -> None:
        span = self._choose_span(stop - start)
        self._launch(
            triton_dense.write_dense_grads,
            (max(1, self.sample_block // 2), self.sample_block),
            ceil_div(stop - start, span),
            *(grad, self.cloud_count, self.child_count, span, start, stop, self.penalty_step),
            ITERATIONS=self.iterations,
        )

    def _launch(
        self,
        kernel: Any,
        sample_blocks: tuple[int, ...],
        split_count: int,
        *args: Any,
        **flags: Any,
    ) -> None:
        triton_launch.launch(
            kernel,
            lambda tile: (
                ceil_div(self.cloud_count, tile["SAMPLES"]) * split_count,
                self.parent_tiles,
            ),
            [{"SAMPLES": block, "num_warps": self.warp_count} for block in sample_blocks],
            self.vote_count,
            *(*self.operands, self.queries, self.offsets, self.sum_grads, self.statistics, *args),
            **self.constants,
            **flags,
        )
