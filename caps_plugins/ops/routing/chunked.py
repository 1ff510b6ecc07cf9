"""Routing passes in pure PyTorch, on any device, materializing one block of votes at a time.

Nothing here reads a tensor's values in Python, so a GPU never waits for the host.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from caps_plugins.ops.packing import get_cloud_index
from caps_plugins.ops.precision import get_accumulation_dtype, upcast
from caps_plugins.ops.routing.loop import Inputs, State, VoteMode

# Votes in a block. A CPU needs them in cache, and an accelerator needs few, large launches.
CPU_BLOCK_VOTES = 2**20
DEVICE_BLOCK_VOTES = 2**24


class Block:
    """A block of precomputed votes, `[rows, M, D]`, and the cloud of each row."""

    _square_lengths: Tensor | None = None

    def __init__(self, inputs: Inputs, rows: slice) -> None:
        self.rows = rows
        self.cloud = get_cloud_index(inputs.ptr, rows.start, rows.stop)
        self.votes = upcast(inputs.x[rows])

    def backward(self, grad: Tensor, grads: list[Tensor]) -> None:
        """Propagate the votes' gradient to `grads`, those of the inputs."""
        grads[0][self.rows] = grad

    @property
    def square_lengths(self) -> Tensor:
        if self._square_lengths is None:  # `cached_property` takes a lock, which breaks a graph.
            self._square_lengths = self.votes.square().sum(dim=-1)
        return self._square_lengths

    def expand_to_rows(self, per_cloud: Tensor) -> Tensor:
        """Map `[B, ...]` to `[rows, ...]`."""
        return per_cloud.index_select(0, self.cloud)

    def dot(self, vectors: Tensor) -> Tensor:
        """Return `[rows, M]`, each vote's product with its entry of `vectors`, `[B, M, D]`."""
        return self.expand_to_rows(vectors).mul_(self.votes).sum(dim=-1)

    def compute_coupling(self, state: State) -> Tensor:
        """Return the couplings, `[rows, M]`."""
        logits = self.dot(state.query) + self.expand_to_rows(state.offset)
        if state.penalty:
            logits.sub_(self.square_lengths, alpha=state.penalty)
        return logits.softmax(dim=-1)

    def compute_logit_grad(self, coupling: Tensor, sum_grad: Tensor) -> Tensor:
        """Return the logits' gradient, `[rows, M]`, through the weighted sum and the softmax."""
        grad = self.dot(sum_grad)
        return coupling * (grad - (coupling * grad).sum(dim=-1, keepdim=True))


class ProjectedBlock(Block):
    """The votes of some points, by shared weights."""

    def __init__(self, inputs: Inputs, rows: slice) -> None:
        super().__init__(inputs, rows)
        assert inputs.weight is not None
        assert inputs.bias is not None
        self.x, self.weight = self.votes, inputs.weight.flatten(0, 1).to(self.votes.dtype)
        self.projected = functional.linear(self.x, self.weight, inputs.bias.flatten().to(self.x))
        self.votes = functional.silu(self.projected).unflatten(1, inputs.parent_shape)

    def backward(self, grad: Tensor, grads: list[Tensor]) -> None:
        grad = torch.ops.aten.silu_backward(grad.flatten(1), self.projected)
        grads[0][self.rows] = grad @ self.weight
        grads[1].flatten(0, 1).addmm_(grad.T, self.x)
        grads[2].flatten().add_(grad.sum(dim=0))


class LinearBlock(Block):
    """The votes of some children, by per-child weights, in every sample."""

    def __init__(self, inputs: Inputs, rows: slice) -> None:
        assert inputs.weight is not None
        self.rows, self.x = rows, upcast(inputs.x[:, rows]).transpose(0, 1)  # [children, B, C]
        self.weight = inputs.weight[rows].flatten(1, 2).to(self.x.dtype)
        self.cloud = torch.arange(len(inputs.x), device=self.x.device).repeat(len(self.x))
        self.votes = (self.x @ self.weight.mT).flatten(0, 1).unflatten(1, inputs.parent_shape)

    def backward(self, grad: Tensor, grads: list[Tensor]) -> None:
        grad = grad.flatten(1).unflatten(0, self.x.shape[:2])
        grads[0][:, self.rows] = (grad @ self.weight).transpose(0, 1)
        grads[1].flatten(1, 2)[self.rows] = grad.mT @ self.x


class ChunkedBackend:
    """Implements `loop.Passes`, and recomputes each block's votes in each pass."""

    def __init__(self, inputs: Inputs, with_grads: bool) -> None:
        self.inputs = inputs
        self.dtype = get_accumulation_dtype(inputs.x.dtype)
        self.grads: list[Tensor] = []
        if with_grads:
            self.grads.append(inputs.x.new_empty(inputs.x.shape))
            self.grads += [self._zeros(*p.shape) for p in inputs[1:3] if p is not None]

    def iterate_blocks(self) -> Iterator[Block]:
        x, (caps, dim) = self.inputs.x, self.inputs.parent_shape
        votes = CPU_BLOCK_VOTES if x.device.type == "cpu" else DEVICE_BLOCK_VOTES
        block_type: type[Block] = Block if self.inputs.weight is None else ProjectedBlock
        count, step = len(x), votes // (caps * dim)
        if self.inputs.mode is VoteMode.PER_CHILD:
            block_type, count, step = LinearBlock, x.shape[1], step // max(1, len(x))
        for start in range(0, count, step := max(1, step)):
            yield block_type(self.inputs, slice(start, min(start + step, count)))

    def compute_sums(self, state: State | None) -> Tensor:
        caps, dim = self.inputs.parent_shape
        sums = self._zeros(len(self.inputs.ptr) - 1, caps, dim)
        for block in self.iterate_blocks():
            coupling = 1 / caps if state is None else block.compute_coupling(state)[..., None]
            sums += torch.zeros_like(sums).index_add_(0, block.cloud, coupling * block.votes)
        return sums

    def compute_state_grad(self, state: State, sum_grad: Tensor) -> tuple[Tensor, Tensor]:
        query_grad, offset_grad = torch.zeros_like(state.query), torch.zeros_like(state.offset)
        for block in self.iterate_blocks():
            grad = block.compute_logit_grad(block.compute_coupling(state), sum_grad)
            query_grad.index_add_(0, block.cloud, grad[..., None] * block.votes)
            offset_grad.index_add_(0, block.cloud, grad)
        return query_grad, offset_grad

    def accumulate_input_grads(self, states: list[State], sum_grads: list[Tensor]) -> None:
        uniform_grad = sum_grads[0] / self.inputs.parent_shape[0]
        for block in self.iterate_blocks():
            grad = block.expand_to_rows(uniform_grad)
            for state, sum_grad in zip(states, sum_grads[1:], strict=True):
                coupling = block.compute_coupling(state)
                logit_grad = block.compute_logit_grad(coupling, sum_grad)
                logit_by_vote = block.expand_to_rows(state.query).sub_(
                    block.votes, alpha=2 * state.penalty
                )
                grad.addcmul_(logit_grad[..., None], logit_by_vote)
                grad.addcmul_(coupling[..., None], block.expand_to_rows(sum_grad))
            block.backward(grad, self.grads)

    def _zeros(self, *shape: int) -> Tensor:
        return self.inputs.x.new_zeros(shape, dtype=self.dtype)
