"""Poses times their activations, with or without NCaps' capsule-type normalization."""

from torch import Tensor

from caps_plugins.ops.backends import choose_backend
from caps_plugins.ops.gate import custom_op, reference

_MIN_FUSED_CPU_ELEMENTS = 2**16  # Below this, starting the kernel takes longer than PyTorch.


def apply_gate(
    pose: Tensor, activation: Tensor, eps: float | None = None, backend: str = "auto"
) -> Tensor:
    """Multiply each pose by its activation (NCaps, Eq. 15).

    Args:
        pose: `[B, *S, N, D]`. The result has its shape and dtype.
        activation: `[B, *S, N]`.
        eps: If given, each capsule type's poses are first standardized over a sample's positions
            and pose axes, with `eps` added to the variance (Eq. 4).
        backend: `"auto"`, `"torch"`, `"numba"` or `"triton"`.
    """
    backend = choose_backend(
        backend,
        "pose",
        pose,
        op="apply_gate",
        is_small_input=pose.numel() < _MIN_FUSED_CPU_ELEMENTS,
        caps=pose.shape[-2],
        dim=pose.shape[-1],
        normalizes=eps is not None,
    )
    if backend in ("numba", "triton"):
        return custom_op.apply_gate(pose, activation, eps, backend)
    return reference.apply_gate(pose, activation, eps)
