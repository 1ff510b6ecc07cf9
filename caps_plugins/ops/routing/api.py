"""The public routing functions."""

import torch
from torch import Tensor

from caps_plugins.checks import (
    check_choice,
    check_floating,
    check_integral,
    check_positive,
    check_shape,
)
from caps_plugins.ops.backends import choose_backend, is_readable
from caps_plugins.ops.packing import check_ptr, make_uniform_ptr
from caps_plugins.ops.precision import (
    disable_autocast,
    get_accumulation_dtype,
    is_autocast_to_bfloat16,
)
from caps_plugins.ops.routing import custom_op, loop, reference
from caps_plugins.ops.routing.chunked import ChunkedBackend
from caps_plugins.ops.routing.loop import Inputs, VoteMode
from caps_plugins.ops.squash import squash

AGREEMENTS = ("euclidean", "dot")
# With fewer votes, the CPU kernels save too little time to justify importing and compiling them.
_MIN_CPU_KERNEL_VOTES = 2**13


def route(
    votes: Tensor,
    agreement: str = "euclidean",
    iterations: int = 3,
    backend: str = "auto",
    *,
    scale: Tensor | float = 1.0,
) -> Tensor:
    """Combine votes into parent poses by agreement (PointCaps, Algorithm 1).

    Args:
        votes: `[B, N, M, D]`, each child's prediction of each parent.
        agreement: `"euclidean"` (PointCaps, Eq. 4) or `"dot"` (Sabour et al. 2017).
        iterations: Routing iterations. With 1, every coupling is uniform. Gradients flow through
            all of them.
        backend: `"auto"`, `"torch"` (the reference), `"chunked"`, `"numba"` or `"triton"`.
        scale: A number or `[B]`. It multiplies each sum over children before the squash.

    Returns:
        `[B, M, D]` poses, none longer than 1.
    """
    inputs = _make_vote_inputs(votes)
    scale = _check_options(inputs, agreement, iterations, scale)
    backend = _choose_backend(backend, inputs, agreement, iterations)
    if backend == "torch":
        return reference.route(votes, scale, agreement, iterations).to(votes.dtype)
    return custom_op.route(inputs, scale, agreement, iterations, backend)[0].to(votes.dtype)


def route_points(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    ptr: Tensor,
    agreement: str = "euclidean",
    iterations: int = 3,
    backend: str = "auto",
    *,
    scale: Tensor | float = 1.0,
) -> Tensor:
    """Route clouds of any sizes, whose votes are `swish(weight @ x + bias)`.

    Only the reference, `backend="torch"`, materializes the batch's votes.

    Args:
        x: `[T, C]`, the points' features, cloud after cloud.
        weight: `[M, D, C]`, shared by all points.
        bias: `[M, D]`.
        ptr: `[B + 1]`. Cloud `b` is `x[ptr[b]:ptr[b + 1]]`. An empty cloud gives zeros.
        agreement: `"euclidean"` or `"dot"`.
        iterations: Routing iterations. Gradients flow through all of them.
        backend: `"auto"`, `"torch"`, `"chunked"`, `"numba"` or `"triton"`.
        scale: A number or `[B]`. It multiplies each sum over points before the squash.

    Returns:
        `[B, M, D]` poses, none longer than 1.
    """
    inputs = _make_point_inputs(x, weight, bias, ptr)
    scale = _check_options(inputs, agreement, iterations, scale)
    is_autocast = not x.is_meta and is_autocast_to_bfloat16(inputs.x)
    kernel_inputs = inputs._replace(x=x.bfloat16()) if is_autocast else inputs
    backend = _choose_backend(backend, kernel_inputs, agreement, iterations)
    if is_autocast and backend in ("numba", "triton"):
        inputs = kernel_inputs._replace(weight=weight.bfloat16()) if x.is_cpu else kernel_inputs
    dtype = torch.promote_types(x.dtype, weight.dtype)
    if backend != "torch":
        return custom_op.route(inputs, scale, agreement, iterations, backend)[0].to(dtype)
    if is_readable(ptr):
        check_ptr(ptr, len(x))
    votes = reference.compute_point_votes(*(tensor.to(scale.dtype) for tensor in (x, weight, bias)))
    return reference.route_packed(votes, inputs.ptr, scale, agreement, iterations).to(dtype)


def route_linear(
    x: Tensor,
    weight: Tensor,
    agreement: str = "dot",
    iterations: int = 3,
    backend: str = "auto",
    *,
    scale: Tensor | float = 1.0,
) -> Tensor:
    """Route children whose votes are `weight[i] @ x[:, i]`, as in Sabour et al. 2017.

    Only the reference, `backend="torch"`, materializes the batch's votes.

    Args:
        x: `[B, N, C]`, the children's poses.
        weight: `[N, M, D, C]`, one matrix per child and parent.
        agreement: `"dot"` or `"euclidean"`.
        iterations: Routing iterations. Gradients flow through all of them.
        backend: `"auto"`, `"torch"`, `"chunked"`, `"numba"` or `"triton"`.
        scale: A number or `[B]`. It multiplies each sum over children before the squash.

    Returns:
        `[B, M, D]` poses, none longer than 1.
    """
    check_shape("weight", weight, "N M D C")
    check_shape("x", x, "B N C", N=weight.shape[0], C=weight.shape[3])
    dtype = torch.promote_types(x.dtype, weight.dtype)
    x = _check_parameters(x, weight=weight)
    inputs = Inputs(x, weight, None, make_uniform_ptr(x))
    scale = _check_options(inputs, agreement, iterations, scale)
    backend = _choose_backend(backend, inputs, agreement, iterations)
    if backend == "torch":
        votes = reference.compute_linear_votes(x.to(scale.dtype), weight.to(scale.dtype))
        return reference.route(votes, scale, agreement, iterations).to(dtype)
    return custom_op.route(inputs, scale, agreement, iterations, backend)[0].to(dtype)


def route_coupling(
    votes: Tensor, agreement: str = "euclidean", iterations: int = 3, *, scale: Tensor | float = 1.0
) -> Tensor:
    """Return the couplings of `route`'s last iteration, `[B, N, M]`, without gradient.

    Args:
        votes: `[B, N, M, D]`, each child's prediction of each parent.
        agreement: `"euclidean"` or `"dot"`.
        iterations: Routing iterations. With 1, every coupling is uniform.
        scale: A number or `[B]`. It multiplies each sum over children before the squash.
    """
    coupling = _compute_coupling(_make_vote_inputs(votes), agreement, iterations, scale)
    return coupling.view(votes.shape[:-1])


def point_coupling(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    ptr: Tensor,
    agreement: str = "euclidean",
    iterations: int = 3,
    *,
    scale: Tensor | float = 1.0,
) -> Tensor:
    """Return the couplings of `route_points`' last iteration, `[T, M]`, without gradient.

    Args:
        x: `[T, C]`, the points' features, cloud after cloud.
        weight: `[M, D, C]`, shared by all points.
        bias: `[M, D]`.
        ptr: `[B + 1]`. Cloud `b` is `x[ptr[b]:ptr[b + 1]]`.
        agreement: `"euclidean"` or `"dot"`.
        iterations: Routing iterations. With 1, every coupling is uniform.
        scale: A number or `[B]`. It multiplies each sum over points before the squash.
    """
    return _compute_coupling(_make_point_inputs(x, weight, bias, ptr), agreement, iterations, scale)


@torch.no_grad()
def _compute_coupling(
    inputs: Inputs, agreement: str, iterations: int, scale: Tensor | float
) -> Tensor:
    scale = _check_options(inputs, agreement, iterations, scale)
    caps = inputs.parent_shape[0]
    coupling = scale.new_full((inputs.x.shape[0], caps), 1 / caps)
    if iterations == 1:
        return coupling
    backend = _choose_backend("auto", inputs, agreement, iterations)
    if backend == "torch":
        votes = reference.compute_packed_votes(*inputs[:3])
        _, logits = reference.iterate_packed(votes, inputs.ptr, scale, agreement, iterations - 1)
        return logits.softmax(dim=-1)
    _, sums = custom_op.route(inputs, scale, agreement, iterations - 1, backend)
    state = loop.compute_states(squash(scale[:, None, None] * sums), agreement == "euclidean")[-1]
    with disable_autocast(scale):
        for block in ChunkedBackend(inputs, with_grads=False).iterate_blocks():
            coupling[block.rows] = block.compute_coupling(state)
    return coupling


def _choose_backend(backend: str, inputs: Inputs, agreement: str, iterations: int) -> str:
    x, (caps, dim) = inputs.x, inputs.parent_shape
    op, name, child_count = "route", "votes", x.shape[0]
    sizes = {"caps": caps, "pose_size": dim, "iterations": iterations}
    if inputs.mode is VoteMode.SHARED:
        op, name, sizes["channels"] = "route_points", "x", x.shape[1]
    elif inputs.mode is VoteMode.PER_CHILD:
        op, name, sizes["in_dim"] = "route_linear", "x", x.shape[2]
        child_count = x.shape[0] * x.shape[1]
    vote_count = child_count * caps * dim
    return choose_backend(
        backend,
        name,
        x,
        op=op,
        is_small_input=vote_count < _MIN_CPU_KERNEL_VOTES,
        element_count=vote_count,
        euclidean=agreement == "euclidean",
        **sizes,
    )


def _make_vote_inputs(votes: Tensor) -> Inputs:
    check_shape("votes", votes, "B N M D")
    check_floating("votes", votes)
    return Inputs(votes.flatten(0, 1), None, None, make_uniform_ptr(votes))


def _make_point_inputs(x: Tensor, weight: Tensor, bias: Tensor, ptr: Tensor) -> Inputs:
    check_shape("weight", weight, "M D C")
    check_shape("x", x, "T C", C=weight.shape[2])
    check_shape("bias", bias, "M D", M=weight.shape[0], D=weight.shape[1])
    check_shape("ptr", ptr, "B+1")
    check_integral("ptr", ptr)
    if ptr.shape[0] == 0:
        raise ValueError("ptr must have B + 1 entries, got none. One cloud is [0, len(x)].")
    x = _check_parameters(x, weight=weight, bias=bias)
    return Inputs(x, weight, bias, ptr.to(x.device, torch.int64, non_blocking=x.is_cuda))


def _check_parameters(x: Tensor, **parameters: Tensor) -> Tensor:
    """Check dtypes and devices, and return `x`, in float64 if the weight is."""
    for name, tensor in {"x": x, **parameters}.items():
        check_floating(name, tensor)
        if tensor.device != x.device:
            raise ValueError(
                f"{name} must be on {x.device}, as x is, got {tensor.device}. Move it."
            )
    if x.shape[-1] == 0:
        raise ValueError(f"x must have at least 1 channel, got shape {list(x.shape)}.")
    return x.double() if parameters["weight"].dtype == torch.float64 else x


def _check_options(
    inputs: Inputs, agreement: str, iterations: int, scale: Tensor | float
) -> Tensor:
    """Check the options, and return `scale` as `[B]`."""
    check_choice("agreement", agreement, AGREEMENTS)
    check_positive("iterations", iterations)
    if 0 in inputs.parent_shape:
        raise ValueError(f"Routing needs M >= 1 parents of size D >= 1, got {inputs.parent_shape}.")
    cloud_count, dtype = inputs.ptr.shape[0] - 1, get_accumulation_dtype(inputs.x.dtype)
    if not isinstance(scale, Tensor):
        return inputs.x.new_full((cloud_count,), scale, dtype=dtype)
    if scale.dim():
        check_shape("scale", scale, "B", B=cloud_count)
    return scale.to(inputs.x.device, dtype).expand(cloud_count)
