"""The precision that sums and softmaxes run in."""

import torch
from torch import Tensor


def get_accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return float32, or `dtype` if it has more precision."""
    return torch.promote_types(dtype, torch.float32)


def upcast(tensor: Tensor) -> Tensor:
    """Return `tensor` in its accumulation dtype."""
    return tensor.to(get_accumulation_dtype(tensor.dtype))


def disable_autocast(like: Tensor) -> torch.autocast:
    """Return a context that disables autocast on `like`'s device."""
    return torch.autocast("cpu" if like.is_meta else like.device.type, enabled=False)


def is_autocast_to_bfloat16(tensor: Tensor) -> bool:
    """Return whether autocast would multiply `tensor` in bfloat16."""
    device_type = tensor.device.type
    enabled = (
        torch.is_autocast_enabled(device_type)
        and torch.get_autocast_dtype(device_type) == torch.bfloat16
    )
    return enabled and tensor.dtype != torch.float64
