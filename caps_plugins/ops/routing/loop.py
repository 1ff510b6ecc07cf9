"""The routing iterations and their gradient, in PyTorch, for the chunked backend.

After `t` iterations with outputs `o_1..o_t`, the logits are a function of a small state:

    logit[i, j] = v[i, j] . query[j] - penalty * |v[i, j]|² + offset[j]
    Euclidean:    query = 2 * sum(o),  penalty = t,  offset = -sum(|o|²)
    dot:          query = sum(o),      penalty = 0,  offset = 0

So an iteration is one pass over the votes, and nothing of their size is stored between iterations.
"""

from enum import Enum, auto
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from caps_plugins.ops.squash import compute_squash_jacobian, squash


class VoteMode(Enum):
    """Where the votes come from."""

    PRECOMPUTED = auto()  # `x` is the votes, `[B * N, M, D]`.
    SHARED = auto()  # `x` is `[T, C]`, `weight` is `[M, D, C]` and `bias` is `[M, D]`.
    PER_CHILD = auto()  # `x` is `[B, N, C]` and `weight` is `[N, M, D, C]`.


class Inputs(NamedTuple):
    """The children, with the shapes that `VoteMode` lists. `ptr`, `[B + 1]`, delimits clouds."""

    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    ptr: Tensor

    @property
    def parent_shape(self) -> tuple[int, int]:
        """`(M, D)`."""
        caps, dim = self.x.shape[1:] if self.weight is None else self.weight.shape[-3:-1]
        return caps, dim

    @property
    def mode(self) -> VoteMode:
        """Where the votes come from."""
        if self.weight is None:
            return VoteMode.PRECOMPUTED
        return VoteMode.PER_CHILD if self.bias is None else VoteMode.SHARED


class State(NamedTuple):
    """Determines an iteration's couplings: `query` is `[B, M, D]`, and `offset` is `[B, M]`."""

    query: Tensor
    offset: Tensor
    penalty: float


class Passes(Protocol):
    """The passes over the votes of a batch."""

    def compute_sums(self, state: State | None) -> Tensor:
        """Return `[B, M, D]`, the votes weighted by their couplings (uniform for `None`)."""

    def compute_state_grad(self, state: State, sum_grad: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradients of `query` and `offset`, given that of `compute_sums(state)`."""

    def accumulate_input_grads(self, states: list[State], sum_grads: list[Tensor]) -> None:
        """Add to the inputs' gradients, given those of all sums. Iteration 0 has no state."""


def advance_state(state: State | None, pose: Tensor, euclidean: bool) -> State:
    """Return the state after one more iteration has produced `pose`."""
    if euclidean:
        step = State(2 * pose, -pose.square().sum(dim=-1), 1.0)
    else:
        step = State(pose, pose.new_zeros(pose.shape[:-1]), 0.0)
    if state is None:
        return step
    return State(state.query + step.query, state.offset + step.offset, state.penalty + step.penalty)


def compute_states(poses: Tensor, euclidean: bool) -> list[State]:
    """Return the state after each of `poses`, which are `[iterations, B, M, D]`."""
    states: list[State] = []
    for pose in poses:
        states.append(advance_state(states[-1] if states else None, pose, euclidean))
    return states


def forward(passes: Passes, scale: Tensor, euclidean: bool, sums: Tensor) -> None:
    """Fill `sums`, `[iterations, B, M, D]`, with the sums before scaling and squashing."""
    state = None
    for iteration, out in enumerate(sums, start=1):
        out.copy_(passes.compute_sums(state))
        if iteration < len(sums):
            state = advance_state(state, squash(scale[:, None, None] * out), euclidean)


def backward(
    passes: Passes, scale: Tensor, euclidean: bool, sums: Tensor, grad_pose: Tensor
) -> Tensor:
    """Return the gradient of `scale`, and accumulate those of the inputs in `passes`."""
    scale = scale[:, None, None]
    scaled = scale * sums
    poses = squash(scaled[:-1])
    gain, radial, stretch = compute_squash_jacobian(scaled)
    gain, radial = scale * gain, scale.square() * radial  # With respect to the unscaled sums.
    states = compute_states(poses, euclidean)
    projection = torch.empty_like(gain)

    sum_grads: list[Tensor] = []
    grad = grad_pose
    total_query_grad: Tensor | float = 0.0
    total_offset_grad: Tensor | float = 0.0
    for index in reversed(range(len(sums))):
        torch.sum(sums[index] * grad, dim=-1, keepdim=True, out=projection[index])
        sum_grads.insert(0, torch.addcmul(gain[index] * grad, radial[index], projection[index]))
        if index:
            # A pose is part of every later state, so their gradients add up.
            query_grad, offset_grad = passes.compute_state_grad(states[index - 1], sum_grads[0])
            grad = total_query_grad = total_query_grad + query_grad
            if euclidean:
                total_offset_grad = total_offset_grad + offset_grad[..., None]
                grad = 2 * (total_query_grad - total_offset_grad * poses[index - 1])
    passes.accumulate_input_grads(states, sum_grads)
    return (stretch * projection).sum(dim=(0, 2, 3))
