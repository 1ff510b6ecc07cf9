"""Routing as `torch.library` ops, so that autograd and `torch.compile` see one node."""

from typing import Any

import torch
from torch import Tensor

from caps_plugins.ops.packing import check_ptr
from caps_plugins.ops.precision import disable_autocast
from caps_plugins.ops.routing import loop, reference
from caps_plugins.ops.routing.chunked import ChunkedBackend
from caps_plugins.ops.routing.loop import Inputs, VoteMode
from caps_plugins.ops.squash import squash

_FORWARD, _BACKWARD = "caps_plugins::route", "caps_plugins::route_backward"
_INPUTS = (
    "Tensor x, Tensor? weight, Tensor? bias, Tensor ptr, Tensor scale, bool euclidean, str backend"
)
torch.library.define(_FORWARD, f"({_INPUTS}, int iterations) -> (Tensor, Tensor)")
torch.library.define(_BACKWARD, f"({_INPUTS}, Tensor sums, Tensor grad) -> Tensor[]")


def route(
    inputs: Inputs, scale: Tensor, agreement: str, iterations: int, backend: str
) -> tuple[Tensor, Tensor]:
    """Return the poses, `[B, M, D]`, and the unscaled sums, `[iterations, B, M, D]`."""
    euclidean = agreement == "euclidean"
    return torch.ops.caps_plugins.route.default(*inputs, scale, euclidean, backend, iterations)


# The compilers are imported on use: each takes a while to load, and a run needs only one.
@torch.library.impl(_FORWARD, "default")
def _forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    ptr: Tensor,
    scale: Tensor,
    euclidean: bool,
    backend: str,
    iterations: int,
) -> tuple[Tensor, Tensor]:
    inputs = Inputs(x, weight, bias, ptr)
    # Only this mode takes `ptr` from the caller. On a GPU, a Triton kernel asserts it.
    if inputs.mode is VoteMode.SHARED and not (backend == "triton" and ptr.is_cuda):
        check_ptr(ptr, len(x))
    if backend == "triton":
        from caps_plugins.ops.routing.triton_backend import create_router

        return create_router(inputs, scale, euclidean, iterations).forward()
    sums = scale.new_empty(iterations, scale.shape[0], *inputs.parent_shape)
    if backend == "numba":
        from caps_plugins.ops.routing import numba_backend

        return numba_backend.forward(inputs, scale, euclidean, sums), sums
    with disable_autocast(scale):
        loop.forward(ChunkedBackend(inputs, with_grads=False), scale, euclidean, sums)
        return squash(scale[:, None, None] * sums[-1]), sums


@torch.library.register_fake(_FORWARD)
def _allocate_results(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    ptr: Tensor,
    scale: Tensor,
    euclidean: bool,
    backend: str,
    iterations: int,
) -> tuple[Tensor, Tensor]:
    shape = scale.shape[0], *Inputs(x, weight, bias, ptr).parent_shape
    return scale.new_empty(shape), scale.new_empty(iterations, *shape)


@torch.library.impl(_BACKWARD, "default")
def _backward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    ptr: Tensor,
    scale: Tensor,
    euclidean: bool,
    backend: str,
    sums: Tensor,
    grad: Tensor,
) -> list[Tensor]:
    inputs = Inputs(x, weight, bias, ptr)
    if backend == "numba":
        from caps_plugins.ops.routing import numba_backend

        grads = numba_backend.backward(inputs, scale, euclidean, sums, grad)
    elif backend == "triton":
        from caps_plugins.ops.routing.triton_backend import create_router

        with disable_autocast(scale):
            grads = create_router(inputs, scale, euclidean, len(sums)).backward(sums, grad)
    else:
        passes = ChunkedBackend(inputs, with_grads=True)
        with disable_autocast(scale):
            grads = [loop.backward(passes, scale, euclidean, sums, grad), *passes.grads]
    tensors = (tensor for tensor in (scale, x, weight, bias) if tensor is not None)
    return [
        grad.to(tensor.dtype, memory_format=torch.contiguous_format).contiguous()
        for grad, tensor in zip(grads, tensors, strict=True)
    ]


@torch.library.register_fake(_BACKWARD)
def _allocate_grads(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, ptr: Tensor, scale: Tensor, *_: Any
) -> list[Tensor]:
    tensors = (tensor for tensor in (scale, x, weight, bias) if tensor is not None)
    return [tensor.new_empty(tensor.shape) for tensor in tensors]


def _save_context(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.euclidean, ctx.backend, _ = inputs
    ctx.save_for_backward(*tensors, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    *tensors, sums = ctx.saved_tensors
    op = torch.ops.caps_plugins.route_backward.default
    grads = [] if grad is None else op(*tensors, ctx.euclidean, ctx.backend, sums, grad)
    grad_scale, grad_x, grad_weight, grad_bias = [*grads, None, None, None, None][:4]
    return grad_x, grad_weight, grad_bias, None, grad_scale, None, None, None


def _save_backward_context(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    *tensors, ctx.euclidean, _, sums, grad = inputs
    ctx.iterations = len(sums)
    ctx.save_for_backward(*tensors, grad)


def _differentiate_backward(ctx: Any, grad_grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    """Return the second derivatives from the reference, which materializes the votes."""
    x, weight, bias, ptr, scale, grad = ctx.saved_tensors
    agreement = "euclidean" if ctx.euclidean else "dot"

    def route_by_reference(scale: Tensor, *tensors: Tensor) -> Tensor:
        votes = reference.compute_packed_votes(*(tensor.to(scale.dtype) for tensor in tensors))
        return reference.route_packed(votes, ptr, scale, agreement, ctx.iterations)

    def compute_grads(grad: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        return torch.func.vjp(route_by_reference, *tensors)[1](grad)

    tensors = (tensor for tensor in (scale, x, weight, bias) if tensor is not None)
    with disable_autocast(scale):
        grads = torch.func.vjp(compute_grads, grad, *tensors)[1](tuple(grad_grads))
    grad_grad, grad_scale, grad_x, grad_weight, grad_bias = [*grads, None, None][:5]
    return grad_x, grad_weight, grad_bias, None, grad_scale, None, None, None, grad_grad


torch.library.register_autograd(_FORWARD, _differentiate, setup_context=_save_context)
torch.library.register_autograd(
    _BACKWARD, _differentiate_backward, setup_context=_save_backward_context
)
