"""The gate as `torch.library` ops."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from caps_plugins.ops.gate import reference
from caps_plugins.ops.precision import get_accumulation_dtype

_FORWARD, _BACKWARD = "caps_plugins::gate", "caps_plugins::gate_backward"
_INPUTS = "Tensor pose, Tensor activation, float? eps, str backend"
torch.library.define(_FORWARD, f"({_INPUTS}) -> (Tensor, Tensor)")
torch.library.define(_BACKWARD, f"({_INPUTS}, Tensor moments, Tensor grad) -> (Tensor, Tensor)")


def apply_gate(pose: Tensor, activation: Tensor, eps: float | None, backend: str) -> Tensor:
    """See `api.apply_gate`. `backend` is `"numba"` or `"triton"`."""
    rows = pose.unsqueeze(1).flatten(1, -3)
    if backend == "numba":
        dtype = get_accumulation_dtype(pose.dtype)
        rows, activation = (
            rows if pose.dtype == torch.bfloat16 else rows.to(dtype),
            activation.to(dtype),
        )
    gated, _ = torch.ops.caps_plugins.gate(rows, activation.reshape(rows.shape[:3]), eps, backend)
    return gated.to(pose.dtype).view(pose.shape)


@torch.library.register_fake(_FORWARD)
def _allocate_results(pose: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """The gated poses, `[B, S, N, D]`, and each type's mean and inverse deviation, `[B, 2, N]`."""
    dtype = get_accumulation_dtype(pose.dtype)
    return pose.new_empty(pose.shape), pose.new_empty(pose.shape[0], 2, pose.shape[2], dtype=dtype)


@torch.library.register_fake(_BACKWARD)
def _allocate_grads(pose: Tensor, activation: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return pose.new_empty(pose.shape), activation.new_empty(activation.shape)


@torch.library.impl(_FORWARD, "default")
def _forward(
    pose: Tensor, activation: Tensor, eps: float | None, backend: str
) -> tuple[Tensor, Tensor]:
    gated, moments = _allocate_results(pose)
    if backend == "triton":
        from caps_plugins.ops.gate import triton_kernels

        triton_kernels.run_gate(eps, pose, activation, moments, gated)
    else:
        from caps_plugins.ops.gate import numba_kernels

        numba_kernels.run_kernel(numba_kernels.compute_gate, eps, pose, activation, moments, gated)
    return gated, moments


@torch.library.impl(_BACKWARD, "default")
def _backward(
    pose: Tensor, activation: Tensor, eps: float | None, backend: str, moments: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor]:
    grads = _allocate_grads(pose, activation)
    if backend == "triton":
        from caps_plugins.ops.gate import triton_kernels

        triton_kernels.run_gate(eps, pose, activation, moments, *grads, grad=grad)
    else:
        from caps_plugins.ops.gate import numba_kernels

        numba_kernels.run_kernel(
            numba_kernels.compute_gate_grads, eps, pose, activation, moments, grad, *grads
        )
    return grads


def _save_context(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    pose, activation, ctx.eps, ctx.backend = inputs
    ctx.save_for_backward(pose, activation, output[1])
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    pose, activation, moments = ctx.saved_tensors
    if torch.is_grad_enabled():  # A second derivative will be taken, as timm's AdaHessian does.
        gate = partial(reference.apply_gate, eps=ctx.eps)
        return *torch.func.vjp(gate, pose, activation)[1](grad), None, None
    op = torch.ops.caps_plugins.gate_backward
    return *op(pose, activation, ctx.eps, ctx.backend, moments, grad), None, None


torch.library.register_autograd(_FORWARD, _differentiate, setup_context=_save_context)
