"""The routing ops' integration with torch.compile, export and autocast, and their errors."""

from functools import partial

import pytest
import torch
from support.helpers import (
    TOLERANCE,
    assert_matches_float64,
    assert_near,
    fused_backends,
    make_point_inputs,
)
from torch.testing import assert_close

from caps_plugins.ops import route, route_linear, route_points
from caps_plugins.ops.routing import chunked, loop


@fused_backends
@pytest.mark.parametrize("precomputed", [False, True])
@pytest.mark.slow
def test_custom_op_passes_opcheck(backend, precomputed):
    *tensors, ptr = make_point_inputs([5, 2], caps=3)
    tensors = [torch.randn(8, 3, 5)] if precomputed else tensors
    ptr = torch.tensor([0, 4, 8]) if precomputed else ptr
    tensors = [*(tensor.requires_grad_() for tensor in tensors), None, None][:3]
    shared = (*tensors, ptr, torch.rand(2, requires_grad=True), True, backend)
    assert set(torch.library.opcheck(torch.ops.caps_plugins.route, (*shared, 2)).values()) == {
        "SUCCESS"
    }
    shared = [arg.detach() if isinstance(arg, torch.Tensor) else arg for arg in shared]
    results = torch.randn(2, 2, 3, 5), torch.randn(2, 3, 5)
    torch.library.opcheck(torch.ops.caps_plugins.route_backward, (*shared, *results))


@pytest.mark.parametrize("name", ["chunked", "numba"])
@pytest.mark.slow
def test_custom_op_with_per_child_weights_passes_opcheck(name):
    x, weight = (
        torch.randn(5, 7, 2, requires_grad=True),
        torch.randn(7, 3, 4, 2, requires_grad=True),
    )
    operands = x, weight, None, 7 * torch.arange(6), torch.rand(5), False, name, 3
    assert set(torch.library.opcheck(torch.ops.caps_plugins.route, operands).values()) == {
        "SUCCESS"
    }


@pytest.mark.slow
def test_compiles_to_one_graph(backend):
    *tensors, ptr = make_point_inputs([5, 9], caps=3)
    call = partial(route_points, ptr=ptr, backend=backend)
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    assert_matches_float64(compiled, partial(call, backend="torch"), *tensors)


@pytest.mark.slow
def test_export_contains_only_builtin_ops():
    class Router(torch.nn.Module):
        def forward(self, *inputs):
            return route_points(*inputs)

    exported = torch.export.export(Router(), make_point_inputs([5, 9]))
    assert "ops.caps_plugins" not in exported.graph_module.code
    other = make_point_inputs([11, 3])
    assert_near(exported.module()(*other), route_points(*other))


@fused_backends
def test_autocast_does_not_reduce_accumulation_precision(backend):
    x, weight, bias, ptr = make_point_inputs([50])
    inputs = x.bfloat16().float(), weight.bfloat16().float(), bias, ptr  # Products are then exact.
    with torch.autocast(inputs[0].device.type, torch.bfloat16):
        mixed = route_points(*inputs, backend=backend)
    assert_close(mixed, route_points(*inputs, backend=backend))


@pytest.mark.parametrize(("channels", "caps", "dim"), [(7, 5, 3), (34, 40, 4), (200, 9, 1)])
def test_autocast_products_keep_values_and_gradients(channels, caps, dim):
    x, weight = torch.randn(153, channels), torch.randn(caps, dim, channels) / channels
    route_sets = partial(route_points, ptr=torch.tensor([0, 33, 33, 153]))
    assert_matches_float64(
        torch.autocast("cpu")(partial(route_sets, backend="numba")),
        partial(route_sets, backend="torch"),
        *(x, weight, 0.1 * torch.randn(caps, dim)),
        tolerance=TOLERANCE[torch.bfloat16],
    )


def test_chunked_passes_read_no_values():
    """Meta tensors have none, so a host synchronization would raise."""
    x, weight, bias, ptr = (tensor.to("meta") for tensor in make_point_inputs([5, 9]))
    passes = chunked.ChunkedBackend(chunked.Inputs(x, weight, bias, ptr), True)
    sums, scale = x.new_empty(3, 2, 19, 5), x.new_empty(2)
    loop.forward(passes, scale, True, sums)
    grads = [loop.backward(passes, scale, True, sums, sums[0]), *passes.grads]
    assert [grad.shape for grad in grads] == [scale.shape, x.shape, weight.shape, bias.shape]


@pytest.mark.parametrize("ptr", [[0, 4, 99], [0, 9, 5, 14], [1, 14], [0, -1, 14], [0, 13]])
@pytest.mark.parametrize("name", ["torch", "chunked", "numba"])
def test_rejects_invalid_ptr(ptr, name):
    with pytest.raises(ValueError, match="ptr must be non-decreasing, from 0 to 14"):
        route_points(*make_point_inputs([14])[:3], torch.tensor(ptr), backend=name)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda v: route(v[0]), r"votes must have shape \[B, N, M, D\], got \[3, 4, 5\]"),
        (lambda v: route(v, "euclidian"), "Did you mean 'euclidean'"),
        (
            lambda v: route(v, iterations=0),
            "iterations must be an integer >= 1, got 0",
        ),
        (lambda v: route(v, backend="cuda"), "Unknown backend 'cuda'"),
        (lambda v: route(v.long()), "must be floating point, got torch.int64"),
        (lambda v: route(v, scale=torch.ones(3)), r"scale must have shape \[B=2\]"),
        (
            lambda v: route_points(v[0, 0].T, v[0], v[0, :, :, 0], torch.tensor([0, 5])),
            r"\[T, C=5\]",
        ),
    ],
)
def test_rejects_invalid_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.zeros(2, 3, 4, 5))


def test_named_backend_runs_or_raises(monkeypatch):
    with pytest.raises(RuntimeError, match="needs CPU tensors, but votes is on meta"):
        route(torch.zeros(1, 1, 1, 1, device="meta"), backend="numba")
    monkeypatch.setattr("caps_plugins.ops.backends.TRITON_INTERPRETS", True)
    with pytest.raises(RuntimeError, match="takes pose_size up to 64, got 65"):
        route(torch.zeros(1, 1, 1, 65), backend="triton")
    monkeypatch.setattr("caps_plugins.ops.backends.TRITON_INTERPRETS", False)
    with pytest.raises(RuntimeError, match="needs CUDA tensors, but votes is on cpu"):
        route(torch.zeros(1, 1, 1, 1), backend="triton")


@pytest.mark.parametrize("name", ["chunked", "numba"])
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (route, [(2, 4, 3, 2)]),
        (route_linear, [(2, 4, 5), (4, 3, 2, 5)]),
        (partial(route_points, ptr=torch.tensor([0, 3, 7])), [(7, 5), (3, 2, 5), (3, 2)]),
    ],
)
def test_second_derivatives_match_float64(name, function, shapes):
    def compute_grads(backend, scale, *tensors):
        loss = function(*tensors, backend=backend, scale=scale).sin().sum()
        grads = torch.autograd.grad(loss, [scale, *tensors], create_graph=True)
        return torch.cat([grad.flatten() for grad in grads])

    inputs = 0.5 + torch.rand(2), *(0.5 * torch.randn(shape) for shape in shapes)
    assert_matches_float64(partial(compute_grads, name), partial(compute_grads, "torch"), *inputs)
