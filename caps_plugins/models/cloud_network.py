"""The base class and input check of point cloud networks."""

import torch
from torch import Tensor, nn

from caps_plugins.checks import check_floating, check_shape


class CloudNetwork(nn.Module):
    """A point cloud network with PyG's `reset_parameters` method."""

    def reset_parameters(self) -> None:
        """Reinitialize all parameters and running statistics."""
        _reset_children(self)


def _reset_children(module: nn.Module) -> None:
    for child in module.children():
        if hasattr(child, "reset_parameters"):
            child.reset_parameters()  # type: ignore[operator]
        else:
            _reset_children(child)


def check_points(x: Tensor | None, pos: Tensor, in_channels: int, dtype: torch.dtype) -> None:
    """Raise ValueError unless `x` and `pos` are valid inputs of a point cloud network.

    Args:
        x: `[T, in_channels]` point features, or `None` if `in_channels` is 0.
        pos: `[T, 3]` point positions, with `T >= 1`.
        in_channels: Number of features that the network expects.
        dtype: The dtype of the network's weights.
    """
    check_shape("pos", pos, "T C", C=3)
    for name, tensor in (("pos", pos), ("x", x)):
        if tensor is not None and torch.float64 in (tensor.dtype, dtype) and tensor.dtype != dtype:
            raise ValueError(
                f"{name} must have the weights' dtype {dtype}, got {tensor.dtype}. Center the"
                f" cloud, then call .to({dtype})."
            )
    check_floating("pos", pos)
    if pos.shape[0] == 0:
        raise ValueError("pos must contain at least 1 point, got an empty cloud.")
    if x is not None:
        check_shape("x", x, "T C", T=pos.shape[0])
    channels = 0 if x is None else x.shape[1]
    if channels != in_channels:
        raise ValueError(
            f"x must have in_channels={in_channels} features per point, got {channels}."
            f" Build the model with in_channels={channels}."
        )
