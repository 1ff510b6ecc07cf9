"""Checks a Triton kernel against its reference before `backend="auto"` first uses it on a GPU.

The check runs on a small input with the caller's dtype and compile-time sizes. Its verdict is
stored in Triton's cache directory, by GPU model and by torch, Triton and package version.
"""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from hashlib import sha256
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from caps_plugins import __version__, ops
from caps_plugins.atomic_write import write_atomically
from caps_plugins.ops.gate.api import apply_gate

type Sampler = Callable[..., Tensor]  # From sizes to a standard normal tensor.
type Case = tuple[Callable[..., Tensor], tuple[Tensor, ...]]  # A function that takes `backend`.

# Relative to the float64 reference. A faulty kernel is off by far more than rounding or TF32.
MAX_ERRORS = {torch.float32: 5e-3, torch.float16: 2e-2, torch.bfloat16: 5e-2}
_CLOUD_SIZES = (70, 0, 1, 37)
_verdicts: dict[tuple, bool] = {}


def verify_kernel(op: str, device: torch.device, dtype: torch.dtype, **sizes: int) -> bool:
    """Return whether `op`'s Triton kernels work on `device`, and warn once if they do not."""
    key = op, device, dtype, *sizes.values()
    if key not in _verdicts:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return False  # The check reads its result on the host.
        problem = _find_problem(op, device, dtype, sizes)
        is_first_problem = all(passed for (name, *_), passed in _verdicts.items() if name == op)
        _verdicts[key] = not problem
        if problem and is_first_problem:
            message = f"The Triton kernel of {op} {problem} on {device}. Using slower PyTorch code."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
    return _verdicts[key]


def _find_problem(op: str, device: torch.device, dtype: torch.dtype, sizes: dict[str, int]) -> str:
    """Return why the kernel is unusable, or "". Errors are not stored: they may be transient."""
    try:
        path = _get_verdict_path(device, op, dtype, sizes)
        if path.is_file():
            return path.read_text(encoding="utf-8")
        # A new thread has none of the caller's autocast, inference or tracing modes.
        with ThreadPoolExecutor(1) as thread:
            error = thread.submit(measure_error, op, device, dtype, "triton", **sizes).result()
    except Exception as failure:
        cause = (str(failure).strip().splitlines() or [""])[-1][:200]
        return f"failed ({type(failure).__name__}: {cause})"
    problem = "" if error <= MAX_ERRORS[dtype] else f"differs from its reference by {error:.1e}"
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path, overwrite=True) as temporary_path:
            temporary_path.write_text(problem, encoding="utf-8")
    return problem


def _get_verdict_path(device: torch.device, *case: Any) -> Path:
    import triton

    model = torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter"
    key = repr((model, torch.__version__, triton.__version__, __version__, *case))
    return Path(triton.knobs.cache.dir, "caps_plugins", sha256(key.encode()).hexdigest())


def measure_error(
    op: str, device: torch.device, dtype: torch.dtype, backend: str, **sizes: int
) -> float:
    """Return the largest relative error of a kernel's result and gradients on a small input.

    Args:
        op: A key of `CASES`.
        device: Where the kernel runs.
        dtype: Of its floating-point inputs.
        backend: `"triton"` or `"numba"`.
        **sizes: The keyword arguments of the op's case.
    """
    generator = torch.Generator().manual_seed(0)

    def sample(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, dtype)

    function, inputs = CASES[op](sample, **sizes)
    return compare_with_reference(function, *inputs, backend=backend)


def compare_with_reference(
    function: Callable[..., Tensor], *inputs: Tensor, backend: str = "triton"
) -> float:
    """Return the relative error of `function` on `backend` against the reference in float64."""
    upcast_inputs = [tensor.double() if tensor.is_floating_point() else tensor for tensor in inputs]
    return compute_relative_error(
        _differentiate(partial(function, backend=backend), inputs),
        _differentiate(partial(function, backend="torch"), upcast_inputs),
    )


def compute_relative_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Return the largest `|a - e| / |e|` over pairs of tensors: NaN if any is, inf for indices."""
    errors = [
        (a.double() - e).norm() / e.double().norm().clamp_min(1e-30)
        if e.is_floating_point()
        else torch.where((a == e).all(), 0, torch.inf).double()
        for a, e in zip(actual, expected, strict=True)
    ]
    return torch.stack(errors).max().item()


def _differentiate(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    inputs = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in inputs]
    output = function(*inputs)
    if not output.requires_grad:
        return [output]
    # Uneven, since all ones would hide a transposed gradient, and exact in every dtype.
    grad_output = (torch.arange(output.numel(), device=output.device) % 7 - 2.5).view(output.shape)
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    return [output.detach(), *torch.autograd.grad(output, leaves, grad_output.to(output.dtype))]


def _make_ptr(like: Tensor) -> Tensor:
    return torch.tensor([0, *accumulate(_CLOUD_SIZES)], device=like.device)


def _bind_routing(function: Callable[..., Tensor], euclidean: int, iterations: int) -> Callable:
    return partial(function, agreement="euclidean" if euclidean else "dot", iterations=iterations)


def _make_route_case(sample: Sampler, caps: int, pose_size: int, **options: int) -> Case:
    return _bind_routing(ops.route, **options), (sample(3, 7, caps, pose_size) / pose_size**0.5,)


def _make_points_case(
    sample: Sampler, caps: int, pose_size: int, channels: int, **options: int
) -> Case:
    x, weight = sample(sum(_CLOUD_SIZES), channels), sample(caps, pose_size, channels)
    inputs = x, weight / (pose_size * channels) ** 0.5, 0.1 * sample(caps, pose_size), _make_ptr(x)
    return _bind_routing(ops.route_points, **options), inputs


def _make_linear_case(
    sample: Sampler, caps: int, pose_size: int, in_dim: int, **options: int
) -> Case:
    weight = sample(7, caps, pose_size, in_dim) / (pose_size * in_dim) ** 0.5
    return _bind_routing(ops.route_linear, **options), (sample(3, 7, in_dim), weight)


def _make_chamfer_case(sample: Sampler, coordinates: int, norm: int) -> Case:
    def compute_loss(x: Tensor, y: Tensor, backend: str) -> Tensor:
        lengths = torch.tensor([150, 37], device="cpu")
        options: dict[str, Any] = {"batch_reduction": None, "norm": norm, "backend": backend}
        return ops.chamfer_distance(x, y, lengths, **options)[0]

    return compute_loss, (sample(2, 150, coordinates), sample(2, 70, coordinates))


def _make_sampling_case(sample: Sampler) -> Case:
    pos = sample(sum(_CLOUD_SIZES), 3)
    return partial(ops.farthest_points, count=8), (pos, _make_ptr(pos))


def _make_search_case(sample: Sampler, k: int) -> Case:
    queries = sample(sum(_CLOUD_SIZES), 3)
    return partial(ops.k_nearest, k=k), (queries, _make_ptr(queries), sample(4, k + 5, 3))


def _make_edge_max_case(sample: Sampler, width: int, neighbor_count: int) -> Case:
    x = sample(2, 40, width)
    neighbors = sample(2, 21, neighbor_count, 40).argmax(dim=3)
    return ops.edge_max, (x.argsort(dim=1).to(x.dtype), neighbors)  # Ranks have no ties.


def _make_gate_case(sample: Sampler, caps: int, dim: int, normalizes: int) -> Case:
    inputs = 1 + sample(2, 75, caps, dim), sample(2, 75, caps).sigmoid()
    return partial(apply_gate, eps=1e-5 if normalizes else None), inputs


CASES: dict[str, Callable[..., Case]] = {
    "route": _make_route_case,
    "route_points": _make_points_case,
    "route_linear": _make_linear_case,
    "chamfer_distance": _make_chamfer_case,
    "farthest_points": _make_sampling_case,
    "k_nearest": _make_search_case,
    "edge_max": _make_edge_max_case,
    "apply_gate": _make_gate_case,
}
