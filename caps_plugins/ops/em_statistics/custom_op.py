"""Both passes and their gradients, as one `torch.library` op on a CPU kernel.

The op returns the moments if `weights` is passed, the quadratic form if `factors` is passed, and
also the gradient of the votes if both are. The other outputs are empty.
"""

from typing import Any

import torch
from torch import Tensor

_OP = "caps_plugins::em_statistics"
torch.library.define(
    _OP,
    "(Tensor votes, Tensor center, Tensor? weights, Tensor? factors) -> (Tensor, Tensor, Tensor)",
)


def compute_moments(votes: Tensor, center: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Run `api.compute_moments` on the CPU kernel."""
    return torch.ops.caps_plugins.em_statistics(votes, center, weights, None)[0].unbind(dim=1)


def evaluate_quadratic(votes: Tensor, center: Tensor, linear: Tensor, square: Tensor) -> Tensor:
    """Run `api.evaluate_quadratic` on the CPU kernel."""
    return torch.ops.caps_plugins.em_statistics(
        votes, center, None, torch.stack([linear, square], 1)
    )[1]


@torch.library.register_fake(_OP)
def _allocate_outputs(
    votes: Tensor, center: Tensor, weights: Tensor | None, factors: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    batch_size, child_count, caps, dim = votes.shape
    # Child-major, the layout that the backward pass of the votes' matrix product reads.
    grad = votes.new_empty(
        0 if weights is None or factors is None else child_count, batch_size, caps, dim
    )
    return (
        votes.new_zeros(batch_size, 0 if weights is None else 2, caps, dim),
        votes.new_empty(batch_size, 0 if factors is None else child_count, caps),
        grad.transpose(0, 1),
    )


@torch.library.impl(_OP, "cpu")
def _run_on_cpu(
    votes: Tensor, center: Tensor, weights: Tensor | None, factors: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    from caps_plugins.ops.em_statistics import numba_kernels

    results = _allocate_outputs(votes, center, weights, factors)
    numba_kernels.compute_statistics(votes, center, weights, factors, *results)
    return results


def _save_inputs(ctx: Any, inputs: tuple, output: tuple) -> None:
    ctx.save_for_backward(*inputs)


def _compute_grads(ctx: Any, grad_moments: Tensor, grad_quadratic: Tensor, _: Tensor) -> tuple:
    votes, center, weights, factors = ctx.saved_tensors
    if weights is not None and factors is not None:
        raise RuntimeError("EM routing's CPU kernel does not support second derivatives.")
    if weights is None:
        grad_factors, _, grad_votes = torch.ops.caps_plugins.em_statistics(
            votes, center, grad_quadratic, factors
        )
        return grad_votes, None, None, grad_factors
    _, grad_weights, grad_votes = torch.ops.caps_plugins.em_statistics(
        votes, center, weights, grad_moments
    )
    return grad_votes, None, grad_weights, None


torch.library.register_autograd(_OP, _compute_grads, setup_context=_save_inputs)
