"""Batch normalization over the last axis of features and poses."""

import math
from typing import Any

from torch import Tensor, distributed, nn
from torch.nn import functional

from caps_plugins.capsules import Capsules


class RowNorm(nn.Module):
    """Batch normalization of `[..., C]` over all leading axes.

    It wraps an unmodified `BatchNorm1d`, because `convert_sync_batchnorm` replaces subclasses and
    would discard their reshaping. Its `state_dict` keys are those of a `BatchNorm1d`.

    Args:
        channels: Size `C` of the last axis.
        gain: Initial value of the learned scale.
    """

    def __init__(self, channels: int, gain: float = 1.0) -> None:
        super().__init__()
        self.gain = gain
        self.norm = nn.BatchNorm1d(channels)
        self.register_state_dict_post_hook(_remove_child_prefix)
        self.register_load_state_dict_pre_hook(_add_child_prefix)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Reset the running statistics and the bias, and set the scale to `gain`."""
        self.norm.reset_parameters()
        nn.init.constant_(self.norm.weight, self.gain)

    def forward(self, x: Tensor) -> Tensor:
        """Normalize `x`, `[..., C]`. A single row is normalized with the running statistics."""
        rows, norm = x.flatten(0, -2), self.norm
        if not norm.training or rows.shape[0] > 1 or self._is_synchronized():
            return norm(rows).view(x.shape)
        # The last batch of an epoch can contain one sample, which has no variance.
        statistics = norm.running_mean, norm.running_var
        rows = functional.batch_norm(rows, *statistics, norm.weight, norm.bias, eps=norm.eps)
        return rows.view(x.shape)

    def _is_synchronized(self) -> bool:
        """Return whether other ranks wait for this rank's batch statistics."""
        return (
            isinstance(self.norm, nn.SyncBatchNorm)
            and distributed.is_initialized()
            and distributed.get_world_size(self.norm.process_group) > 1
        )


class CapsuleBatchNorm(RowNorm):
    """Standardizes each element of `[B, *S, caps, dim]` poses, initially to a length near 1.

    Sums over a whole cloud differ little between clouds. This layer removes their common part.

    Args:
        caps: Number of capsule types.
        dim: Pose size.
    """

    def __init__(self, caps: int, dim: int) -> None:
        super().__init__(caps * dim, 1 / math.sqrt(dim))

    def forward(self, capsules: Capsules) -> Capsules:  # type: ignore[override]
        """Normalize the poses of `capsules`, `[B, *S, caps, dim]`, and keep the activations."""
        pose = super().forward(capsules.pose.flatten(-2)).view(capsules.pose.shape)
        return Capsules(pose, capsules.activation)


def _remove_child_prefix(module: nn.Module, state_dict: dict, prefix: str, *_: Any) -> None:
    _rename_keys(state_dict, f"{prefix}norm.", prefix)


def _add_child_prefix(module: nn.Module, state_dict: dict, prefix: str, *_: Any) -> None:
    _rename_keys(state_dict, prefix, f"{prefix}norm.")


def _rename_keys(state_dict: dict, old_prefix: str, new_prefix: str) -> None:
    for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
        if old_prefix + name in state_dict:
            state_dict[new_prefix + name] = state_dict.pop(old_prefix + name)
