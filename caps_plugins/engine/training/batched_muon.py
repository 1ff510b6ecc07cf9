"""Muon in few kernels, with a step that a CUDA graph can capture."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from caps_plugins.registry import OPTIMIZERS

_MIN_MATRIX_SIDE = 11  # Narrower matrices are updated by Adam.
_NEWTON_SCHULZ_COEFFICIENTS, _NEWTON_SCHULZ_STEPS = (3.4445, -4.775, 2.0315), 5


@OPTIMIZERS.register_module()
class BatchedMuon(torch.optim.Optimizer):
    """Muon (Jordan et al. 2024) for matrices, and Adam without weight decay for other parameters.

    Matrices of similar sizes are zero-padded and orthogonalized together. Updates are scaled to a
    root mean square of about 0.2, so AdamW's learning rates apply. A 2D convolution's weight is a
    matrix with a row per output channel.

    Args:
        params: The parameters or parameter groups.
        lr: The learning rate.
        weight_decay: The decoupled weight decay of the matrices.
        momentum: The Nesterov momentum of the matrices.
    """

    def __init__(
        self, params: Iterable, lr: float = 4e-3, weight_decay: float = 0.1, momentum: float = 0.9
    ) -> None:
        defaults = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum}
        super().__init__(params, {**defaults, "capturable": True})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have gradients, and return the result of `closure`."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            buckets, others = defaultdict(list), []
            for parameter in (p for p in group["params"] if p.grad is not None):
                if parameter.dim() in (2, 4) and _get_sides(parameter)[0] >= _MIN_MATRIX_SIDE:
                    buckets[_get_bucket(parameter)].append(parameter)
                else:
                    others.append(parameter)
            for matrices in buckets.values():
                self._update_matrices(matrices, group)
            if others:
                self._update_with_adam(others, group["lr"])
        return loss

    def _get_state(self, parameters: list[Tensor], key: str) -> list[Tensor]:
        for parameter in parameters:
            if key not in self.state[parameter]:
                like = parameter.new_empty((), dtype=torch.float32) if key == "step" else parameter
                self.state[parameter][key] = torch.zeros_like(like)
        return [self.state[parameter][key] for parameter in parameters]

    def _update_matrices(self, matrices: list[Any], group: dict[str, Any]) -> None:
        grads, buffers = [m.grad for m in matrices], self._get_state(matrices, "momentum_buffer")
        torch._foreach_lerp_(buffers, grads, 1 - group["momentum"])
        directions = torch._foreach_lerp(grads, buffers, group["momentum"])
        shape = map(max, zip(*map(_get_sides, matrices), strict=True))
        dtype = torch.bfloat16 if matrices[0].is_cuda else torch.float32
        x = matrices[0].new_zeros(len(matrices), *shape, dtype=dtype)
        for padded, direction in zip(x, directions, strict=True):
            _remove_padding(padded, direction).copy_(direction)
        x = x / (torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True) + 1e-7)
        linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
        for _ in range(_NEWTON_SCHULZ_STEPS):
            gram = x @ x.mT
            polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
            x = torch.baddbmm(x, polynomial, x, beta=linear)
        torch._foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"])
        for padded, matrix in zip(x.float() * group["lr"], matrices, strict=True):
            matrix.sub_(_remove_padding(padded, matrix), alpha=0.2 * _get_sides(matrix)[1] ** 0.5)

    def _update_with_adam(self, parameters: list[Any], lr: float | Tensor) -> None:
        adamw(
            parameters,
            [parameter.grad for parameter in parameters],
            self._get_state(parameters, "exp_avg"),
            self._get_state(parameters, "exp_avg_sq"),
            [],
            self._get_state(parameters, "step"),
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.99,
            lr=lr,
            weight_decay=0.0,
            eps=1e-8,
            maximize=False,
        )


def _get_sides(matrix: Tensor) -> list[int]:
    """Return the row count and the column count of `matrix.flatten(1)`, in ascending order."""
    return sorted((len(matrix), matrix.shape[1:].numel()))


def _get_bucket(matrix: Tensor) -> tuple[int, ...]:
    """Return a key that is equal for matrices that are orthogonalized together."""
    if matrix.is_cpu:  # Padding would cost more than it saves in kernel launches.
        return tuple(_get_sides(matrix))
    return ((max(_get_sides(matrix)[0], 64) - 1).bit_length(),)


def _remove_padding(padded: Tensor, like: Tensor) -> Tensor:
    """Return the view of `padded` with the shape of `like`. Tall matrices are stored transposed."""
    row_count, column_count = len(like), like.shape[1:].numel()
    oriented = padded.T if row_count > column_count else padded
    return oriented[:row_count, :column_count].unflatten(1, like.shape[1:])
