"""Selection of an op's backend."""

import operator
import os
from importlib.util import find_spec

import torch
from torch import Tensor
from wrapt import when_imported

from caps_plugins.checks import check_choice

BACKENDS = ("auto", "torch", "chunked", "numba", "triton")
TRITON_LIMITS = {"pose_size": 64, "channels": 256, "coordinates": 32, "k": 64}  # Per tile.
TRITON_INTERPRETS = os.environ.get("TRITON_INTERPRET") == "1"

_HAS_TRITON = find_spec("triton") is not None
# With its gradient the reference stores about 12 float32 copies. They may take a quarter of a GPU.
_GPU_BYTES_PER_REFERENCE_ELEMENT = 4 * 12 * 4


def choose_backend(
    backend: str,
    name: str,
    tensor: Tensor,
    *,
    op: str | None = None,
    is_small_input: bool = False,
    element_count: int = 0,
    **sizes: int,
) -> str:
    """Resolve `"auto"`, or raise RuntimeError if a named backend cannot take `tensor`.

    Args:
        backend: One of `BACKENDS`.
        name: The name of the argument that `tensor` is, for error messages.
        tensor: The input whose device and dtype decide.
        op: The op's name in `verification.CASES`, if it has a Triton kernel.
        is_small_input: Whether the reference is faster than the CPU kernels at this shape.
        element_count: The size of the reference's largest intermediate tensor.
        **sizes: What the op's Triton kernels are compiled for. Some have `TRITON_LIMITS`.
    """
    check_choice("backend", backend, BACKENDS)
    if backend == "auto":
        if tensor.is_meta or is_exporting():
            return "torch"
        if not is_gpu_tensor(tensor):
            return "chunked" if not tensor.is_cpu else "torch" if is_small_input else "numba"
        if op is not None and _get_triton_unsupported_reason(name, tensor, sizes) is None:
            static_sizes = {key: operator.index(size) for key, size in sizes.items()}
            if _is_kernel_verified(op, tensor.device, tensor.dtype, **static_sizes):
                return "triton"
        required_bytes = element_count * _GPU_BYTES_PER_REFERENCE_ELEMENT
        return "torch" if required_bytes <= get_gpu_memory(tensor.device) else "chunked"
    unsupported_reason = None
    if backend == "numba" and not tensor.is_cpu:
        unsupported_reason = f"needs CPU tensors, but {name} is on {tensor.device}. Move it"
    elif backend == "triton":
        unsupported_reason = _get_triton_unsupported_reason(name, tensor, sizes)
    if unsupported_reason is not None:
        raise RuntimeError(f"backend={backend!r} {unsupported_reason}, or pass backend='auto'.")
    return backend


def _get_triton_unsupported_reason(name: str, tensor: Tensor, sizes: dict[str, int]) -> str | None:
    if not (tensor.is_cuda or TRITON_INTERPRETS):
        return f"needs CUDA tensors, but {name} is on {tensor.device}. Move it"
    if not _HAS_TRITON:
        return "needs the triton package. Install it"
    if tensor.dtype == torch.float64:
        return f"takes at most float32, but {name} is float64. Convert it"
    for key, size in sizes.items():
        if key in TRITON_LIMITS and size > TRITON_LIMITS[key]:
            return f"takes {key} up to {TRITON_LIMITS[key]}, got {size}. Reduce it"
    return None


def is_gpu_tensor(tensor: Tensor) -> bool:
    """Return whether `"auto"` considers the Triton kernels for `tensor`."""
    return tensor.is_cuda


def get_gpu_memory(device: torch.device) -> int:
    """Return the total bytes of a GPU. The free bytes would make results depend on other jobs."""
    return torch.cuda.get_device_properties(device).total_memory


def _is_kernel_verified(op: str, device: torch.device, dtype: torch.dtype, **sizes: int) -> bool:
    from caps_plugins.ops.verification import verify_kernel

    return verify_kernel(op, device, dtype, **sizes)


def is_exporting() -> bool:
    """Return whether `torch.export` is tracing.

    It runs outside Dynamo, which in torch 2.11 folds `is_exporting()` to True when compiling.
    """
    return torch.compiler.is_exporting()


def is_readable(tensor: Tensor) -> bool:
    """Return whether Python can branch on `tensor`'s values: it has some, and nothing traces."""
    if torch.compiler.is_compiling() or tensor.is_meta:
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


@when_imported("torch._dynamo")  # `assume_constant_result` would import it, which takes a second.
def _mark_constant_functions(_: object) -> None:
    for function in (get_gpu_memory, _is_kernel_verified, is_exporting):
        torch.compiler.assume_constant_result(function)
