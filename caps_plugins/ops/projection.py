"""Parent activations from a row of features, and parent poses from both (NCaps, Eq. 10)."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from caps_plugins.ops.blas import should_use_blas


def project_capsules(
    rows: Tensor, weight: Tensor, bias: Tensor, feedback: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute `[p, l] = weight @ row + bias`, `a = sigmoid(l)` and `pose = p + feedback @ a`.

    Args:
        rows: `[R, K]` features.
        weight: `[O + M, K]`: the rows for the `O` pose elements, then those for the `M` parents.
        bias: `[O + M]`.
        feedback: `[O, M]`, the weights of the activations in the poses.

    Returns:
        The poses, `[R, O]`, and the activations, `[R, M]`.
    """
    if should_use_blas(rows):
        return InPlaceProjection.apply(rows, weight, bias, feedback)
    # As a channels-last image with one row, so that a CPU uses oneDNN.
    image = rows.reshape(1, 1, -1, rows.shape[1]).permute(0, 3, 1, 2)
    output = functional.conv2d(image, weight[:, :, None, None], bias)
    poses, logits = output.permute(0, 2, 3, 1).flatten(0, 2).split(list(feedback.shape), dim=1)
    activation = logits.sigmoid()
    return torch.addmm(poses, activation, feedback.T), activation


class InPlaceProjection(torch.autograd.Function):
    """Adds the activations' terms in place, where autograd would copy each `[R, O]` tensor."""

    generate_vmap_rule = True

    @staticmethod
    def forward(rows: Tensor, weight: Tensor, bias: Tensor, feedback: Tensor) -> tuple[Tensor, ...]:
        width = len(feedback)
        activation = functional.linear(rows, weight[width:], bias[width:]).sigmoid_()
        poses = torch.addmm(bias[:width], activation, feedback.T)
        return poses.addmm_(rows, weight[:width].T), activation

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
        rows, weight, _, feedback = inputs
        ctx.save_for_backward(rows, weight, feedback, output[1])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        rows, weight, feedback, activation = ctx.saved_tensors
        grad_poses, width = grads[0].contiguous(), len(feedback)
        grad_logits = torch.addmm(grads[1], grad_poses, feedback) * activation * (1 - activation)
        return (
            (grad_poses @ weight[:width]).addmm_(grad_logits, weight[width:]),
            torch.cat([grad_poses.T @ rows, grad_logits.T @ rows]),
            torch.cat([grad_poses.sum(dim=0), grad_logits.sum(dim=0)]),
            (activation.T @ grad_poses).T,
        )
