import math
import threading
import tracemalloc
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.helpers import assert_matches_float64, fused_backends, make_point_inputs
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from caps_plugins.ops import point_coupling, route, route_coupling, route_linear, route_points
from caps_plugins.ops.cpu import memory
from caps_plugins.ops.routing import chunked, numba_backend, numba_votes, reference

agreements = pytest.mark.parametrize("agreement", ["euclidean", "dot"])


def check_points(backend, inputs, **options):
    *tensors, ptr = inputs

    def run_backend(backend, x, weight, bias, scale):
        return route_points(x, weight, bias, ptr, backend=backend, scale=scale, **options)

    scale = 0.2 + torch.rand(
        len(ptr) - 1, dtype=torch.promote_types(tensors[0].dtype, torch.float32)
    )
    assert_matches_float64(
        partial(run_backend, backend), partial(run_backend, "torch"), *tensors, scale
    )


def check_votes(backend, votes, **options):
    run_backend = partial(route, **options)
    assert_matches_float64(
        partial(run_backend, backend=backend), partial(run_backend, backend="torch"), votes
    )


def check_linear(backend, batch_size, weight_shape, **options):
    child_count, _, dim, channels = weight_shape
    x = torch.randn(batch_size, child_count, channels)
    weight = torch.randn(weight_shape) / math.sqrt(dim * channels)
    run_backend = partial(route_linear, **options)
    assert_matches_float64(
        partial(run_backend, backend=backend), partial(run_backend, backend="torch"), x, weight
    )


def route_with_scalar_loops(votes, agreement, iterations):
    """Algorithm 1 for one sample, one scalar at a time."""
    logits = [[0.0] * len(votes[0]) for _ in votes]
    for _ in range(iterations):
        coupling = [[math.exp(b) / sum(map(math.exp, row)) for b in row] for row in logits]
        poses = []
        for j in range(len(votes[0])):
            total = sum(coupling[i][j] * votes[i, j] for i in range(len(votes)))
            square = float(total @ total)
            poses.append(square / (1 + square) * total / math.sqrt(square))
            for i, vote in enumerate(votes[:, j]):
                difference = vote - poses[j]
                logits[i][j] += float(
                    -difference @ difference if agreement == "euclidean" else vote @ poses[j]
                )
    return torch.stack(poses), torch.tensor(coupling)


@agreements
def test_equals_the_papers_algorithm(backend, agreement):
    votes = torch.randn(1, 6, 3, 4)
    poses, coupling = route_with_scalar_loops(votes[0], agreement, 3)
    assert_close(route(votes, agreement, 3, backend)[0], poses)
    assert_close(route_coupling(votes, agreement, 3)[0], coupling)


def test_softmax_runs_over_parents(backend):
    votes = torch.tensor([1.0, 0.0]).expand(1, 3, 2, 2)
    assert_close(
        route(votes, iterations=1, backend=backend).norm(dim=-1), torch.full((1, 2), 0.692308)
    )


@fused_backends
@agreements
@pytest.mark.parametrize("iterations", [1, 2, 3, 4, 5])
def test_values_and_gradients_equal_float64(backend, agreement, iterations):
    check_points(
        backend, make_point_inputs([37, 0, 1, 70]), agreement=agreement, iterations=iterations
    )
    check_votes(backend, 0.5 * torch.randn(2, 21, 7, 6), agreement=agreement, iterations=iterations)
    if backend != "triton":  # Its interpreter is slow, and a test below covers it.
        check_linear(backend, 19, (21, 3, 19, 18), agreement=agreement, iterations=iterations)


@pytest.mark.parametrize("backend", ["chunked", "numba"], indirect=True)
@given(
    sizes=st.lists(st.integers(0, 150), min_size=1, max_size=4).filter(any),
    caps=st.integers(1, 70),
    dim=st.integers(1, 35),
    channels=st.integers(1, 130),
)
@pytest.mark.slow
def test_random_shapes_match_float64(backend, sizes, caps, dim, channels):
    torch.manual_seed(0)
    check_points(backend, make_point_inputs(sizes, caps, dim, channels, torch.float64))
    check_votes(backend, 0.3 * torch.randn(2, max(sizes), caps, dim))


@fused_backends
@pytest.mark.parametrize(("caps", "dim"), [(1, 1), (3, 5), (150, 17)])
def test_single_and_multiple_parent_tiles_match_float64(backend, caps, dim):
    check_points(backend, make_point_inputs([9, 3], min(caps, 9), dim, 3), agreement="dot")
    check_votes(backend, 0.3 * torch.randn(2, 5, caps, dim))


@fused_backends
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_low_precision_inputs_match_float64(backend, dtype):
    inputs = make_point_inputs([40, 9], dtype=dtype)
    check_points(backend, inputs)
    check_votes(backend, (0.5 * torch.randn(2, 21, 7, 6)).to(dtype))
    assert route_points(*inputs, backend=backend).dtype == dtype


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize(("caps", "dim", "channels"), [(5, 3, 8), (70, 17, 3)])
def test_result_is_independent_of_gradient_chunks_and_parent_tiles(
    backend, monkeypatch, caps, dim, channels
):
    check_points(backend, make_point_inputs([237, 0, 5], caps, 3, channels))
    monkeypatch.setattr("caps_plugins.ops.routing.triton_backend.MAX_CHUNK_VOTES", 6 * caps * dim)
    check_linear(backend, 3, (5, caps, dim, channels), agreement="euclidean")


def test_result_is_independent_of_chunks(monkeypatch):
    monkeypatch.setattr(chunked, "CPU_BLOCK_VOTES", 3000)
    check_points("chunked", make_point_inputs([0, 5, 0, 11, 700, 3, 3, 100, 0]))
    check_votes("chunked", 0.3 * torch.randn(3, 400, 19, 5))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_ragged_vote_panels_match_float64(dtype):
    check_points("numba", make_point_inputs([199, 2], channels=130, caps=40, dim=3, dtype=dtype))


@pytest.mark.parametrize(
    ("agreement", "iterations"), [("euclidean", 1), ("euclidean", 4), ("dot", 3)]
)
@pytest.mark.parametrize(
    ("module", "name", "value"),
    [
        pytest.param(numba_votes, "GROUP_BYTES_PER_THREAD", 10_000, id="small groups"),
        pytest.param(numba_votes, "MAX_VOTE_BUFFER_BYTES", 30_000, id="recomputed votes"),
        pytest.param(numba_backend, "MIN_IDLE_VOTES", 0, id="shared clouds"),
        pytest.param(numba_backend, "MAX_SUMMED_ROWS", 50, id="partial sums"),
    ],
)
def test_result_is_independent_of_groups_tiles_and_threads(
    monkeypatch, module, name, value, agreement, iterations
):
    monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(numba_votes, "TILE_BYTES", 1)
    monkeypatch.setattr("caps_plugins.ops.cpu.threads._MIN_OPERATIONS_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    options = dict(agreement=agreement, iterations=iterations)
    check_points("numba", make_point_inputs([0, 5, 0, 11, 500, 3, 3, 100, 0], dim=9), **options)
    check_votes("numba", 0.3 * torch.randn(2, 130, 7, 5), **options)
    check_linear("numba", 17, (70, 3, 5, 3), **options)


@pytest.mark.parametrize("backend", ["chunked", "numba"], indirect=True)
@given(
    batch=st.sampled_from([1, 5, 17, 200]),
    shape=st.tuples(st.integers(1, 40), st.integers(1, 20), st.integers(1, 20), st.integers(1, 20)),
    agreement=st.sampled_from(["dot", "euclidean"]),
    iterations=st.integers(1, 5),
)
@pytest.mark.slow
def test_per_child_weights_match_float64(backend, monkeypatch, batch, shape, agreement, iterations):
    monkeypatch.setattr(chunked, "CPU_BLOCK_VOTES", 30_000)
    monkeypatch.setattr("caps_plugins.ops.cpu.threads._MIN_OPERATIONS_PER_THREAD", 1)
    torch.manual_seed(0)
    check_linear(backend, batch, shape, agreement=agreement, iterations=iterations)


@pytest.mark.slow
def test_many_classes_do_not_materialize_votes(monkeypatch):
    monkeypatch.setattr(memory, "_thread_state", threading.local())
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    x, weight = torch.randn(64, 1152, 4), torch.randn(1152, 200, 4, 4, requires_grad=True)
    tracemalloc.start()
    route_linear(x, weight).sum().backward()
    peak = tracemalloc.get_traced_memory()[1] + len(memory._thread_state.memory)
    tracemalloc.stop()
    assert weight.nbytes < peak < weight.nbytes + 64 * 1152 * 200 * 4 * 4 / 10


@pytest.mark.slow
def test_large_cloud_preserves_precision():
    check_points("numba", make_point_inputs([300_000], caps=4, dim=3, channels=3))


def test_large_votes_preserve_precision(backend):
    check_votes(backend, 3 * torch.randn(2, 30, 5, 8))


def test_strided_inputs_match_float64(backend):
    x, weight, bias, ptr = make_point_inputs([20, 9])
    check_points(backend, (x.T.contiguous().T, weight.mT.contiguous().mT, bias, ptr.int()))
    check_votes(backend, torch.randn(9, 2, 4, 3).permute(1, 0, 3, 2))


@agreements
def test_gradients_pass_gradcheck(agreement):
    *tensors, ptr = make_point_inputs([4, 3], caps=3, dim=2, channels=2, dtype=torch.float64)
    run_backend = partial(route_points, ptr=ptr, agreement=agreement, backend="numba")
    assert torch.autograd.gradcheck(run_backend, [tensor.requires_grad_() for tensor in tensors])


def test_ragged_batch_equals_its_clouds_alone(backend):
    x, weight, bias, ptr = make_point_inputs([2, 1, 0])
    x[2] *= 100
    together = route_points(x, weight, bias, ptr, backend=backend)
    alone = route(reference.compute_point_votes(x[None, :2], weight, bias), backend="torch")
    assert_close(together[:1], alone)
    assert together.shape[0] == 3
    assert not together[2].any()


def test_nan_does_not_propagate_to_other_clouds(backend):
    x, weight, bias, ptr = make_point_inputs([5, 5])
    x[0, 0] = torch.nan
    poses = route_points(x, weight, bias, ptr, backend=backend)
    assert poses[0].isnan().all()
    assert poses[1].isfinite().all()


def test_nan_does_not_propagate_to_other_samples():
    votes, weight = torch.randn(3, 5, 3, 3), torch.randn(5, 3, 3, 3)
    votes[1] = torch.nan
    for call in (route, lambda v, **options: route_linear(v[..., 0], weight, **options)):
        poses = call(votes.requires_grad_(), backend="numba")
        (grad,) = torch.autograd.grad(poses.sum(), votes)
        assert poses[1].isnan().all()
        assert poses[::2].isfinite().all()
        assert grad[::2].isfinite().all()


@pytest.mark.parametrize("scale", [0.0, -0.7])
def test_zero_and_negative_scales_match_the_reference(scale):
    votes = torch.randn(2, 9, 3, 4, requires_grad=True)
    poses = [route(votes, backend=name, scale=scale) for name in ("numba", "torch")]
    assert_close(*((pose, torch.autograd.grad(pose.sum(), votes)) for pose in poses))


@pytest.mark.parametrize("shape", [(0, 4, 3, 2), (2, 0, 3, 2)])
def test_empty_input_gives_zeros(backend, shape):
    votes = torch.zeros(shape, requires_grad=True)
    poses = route(votes, backend=backend)
    poses.sum().backward()
    assert_close(poses, torch.zeros(shape[0], 3, 2))
    weight = torch.ones(shape[1], 3, 2, 3, requires_grad=True)
    poses = route_linear(votes[..., 0], weight, backend=backend)
    poses.sum().backward()
    assert_close((poses, weight.grad), (torch.zeros(shape[0], 3, 2), torch.zeros_like(weight)))


def test_point_couplings_reproduce_the_poses():
    x, weight, bias, ptr = make_point_inputs([30])
    weighted = point_coupling(x, weight, bias, ptr)[..., None] * reference.compute_point_votes(
        x, weight, bias
    )
    assert_close(reference.squash(weighted.sum(dim=0)), route_points(x, weight, bias, ptr)[0])


class LargestTensor(TorchDispatchMode):
    numel = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        self.numel = max(self.numel, out.numel() if isinstance(out, torch.Tensor) else 0)
        return out


@pytest.mark.slow
def test_votes_are_never_materialized(monkeypatch):
    monkeypatch.setattr(memory, "_thread_state", threading.local())
    x, weight, bias, ptr = make_point_inputs([2000] * 40, caps=200, dim=16, channels=4)
    vote_bytes = len(x) * 200 * 16 * 4
    tracemalloc.start()  # It sees NumPy's arrays, but not the workspace.
    route_points(x, weight.requires_grad_(), bias, ptr).sum().backward()
    peak = tracemalloc.get_traced_memory()[1] + len(memory._thread_state.memory)
    tracemalloc.stop()
    assert 2**20 < peak < vote_bytes / 5

    passes = chunked.ChunkedBackend(chunked.Inputs(x[:4000], weight, bias, ptr[:3]), False)
    with LargestTensor() as largest:
        passes.compute_sums(None)
    assert 0 < largest.numel <= chunked.CPU_BLOCK_VOTES
