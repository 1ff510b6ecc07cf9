"""A strided convolution whose weight gradient is one matrix product.

With AVX2, oneDNN computes that gradient at a third of the speed of its other passes.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.grad import conv2d_input

from caps_plugins.ops.blas import should_use_blas


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    stride: tuple[int, ...],
    padding: tuple[int, ...],
    dilation: tuple[int, ...],
) -> Tensor:
    """Return `functional.conv2d` of these arguments, for `x`, `[B, C, H, W]`."""
    if (
        should_use_blas(x)
        and torch.is_grad_enabled()
        and x.is_contiguous(memory_format=torch.channels_last)
        and min(stride) > 1  # The patches then take little more memory than `x`.
        and max(weight.shape[2:]) <= 3
        and weight.shape[1] >= 32
        and dilation == (1, 1)
    ):
        return StridedConvolution.apply(x, weight, bias, stride, padding)
    return functional.conv2d(x, weight, bias, stride, padding, dilation)


class StridedConvolution(torch.autograd.Function):
    """`functional.conv2d(x, weight, bias, stride, padding)`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor, stride: Any, padding: Any) -> Tensor:
        return functional.conv2d(x, weight, bias, stride, padding)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        x, weight, _, ctx.stride, ctx.padding = inputs
        ctx.save_for_backward(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Tensor | None, ...]:
        (x, weight), (top, left) = ctx.saved_tensors, ctx.padding
        grad_x = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_x = conv2d_input(x.shape, weight, grad, ctx.stride, ctx.padding)
        grad_rows = grad.permute(0, 2, 3, 1).flatten(0, 2)
        if ctx.needs_input_grad[1]:
            patches = functional.pad(x.permute(0, 2, 3, 1), (0, 0, left, left, top, top))
            for axis in (1, 2):
                patches = patches.unfold(axis, weight.shape[axis + 1], ctx.stride[axis - 1])
            product = grad_rows.T @ patches.movedim(3, 5).reshape(len(grad_rows), -1)
            grad_weight = product.unflatten(1, (*weight.shape[2:], -1)).movedim(3, 1)
        return grad_x, grad_weight, grad_rows.sum(dim=0), None, None
