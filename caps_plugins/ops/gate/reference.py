"""The gate in pure PyTorch."""

from torch import Tensor

from caps_plugins.ops.precision import upcast


def apply_gate(pose: Tensor, activation: Tensor, eps: float | None) -> Tensor:
    """See `api.apply_gate`."""
    if eps is None:
        return pose * activation.unsqueeze(-1).to(pose.dtype)
    rows = upcast(pose.unsqueeze(1).flatten(1, -3))  # [B, S, N, D]
    centered = rows - rows.mean(dim=(1, 3), keepdim=True)
    normalized = centered * (centered.square().mean(dim=(1, 3), keepdim=True) + eps).rsqrt()
    return (normalized.reshape(pose.shape) * activation.unsqueeze(-1)).to(pose.dtype)
