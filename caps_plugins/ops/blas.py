"""The choice between BLAS and oneDNN for the dense layers of NCaps."""

import torch
from torch import Tensor

# With AVX-512, oneDNN is up to twice as fast as BLAS. With AVX2 it is no faster.
_IS_AVX2 = torch.backends.cpu.get_cpu_capability() == "AVX2"
_MIN_ELEMENTS = 2**16  # Smaller inputs gain nothing, and keep forward-mode derivatives.


def should_use_blas(tensor: Tensor) -> bool:
    """Return whether `tensor` is a large float32 input in eager mode on an AVX2 CPU."""
    return (
        _IS_AVX2
        and tensor.is_cpu
        and tensor.dtype == torch.float32
        and not torch.compiler.is_compiling()
        and not torch.is_autocast_enabled("cpu")
        and tensor.numel() >= _MIN_ELEMENTS
    )
