from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import KDTree
from support.helpers import assert_matches_float64
from torch.testing import assert_close

from caps_plugins.ops import edge_max, farthest_points, k_nearest
from caps_plugins.ops.neighborhood import reference

backends = pytest.mark.parametrize("backend", ["torch", "numba", "triton"], indirect=True)
kernels = pytest.mark.parametrize("backend", ["numba", "triton"], indirect=True)
cloud_sizes = st.lists(st.integers(0, 70), min_size=1, max_size=4).filter(any)


def make_clouds(sizes):
    generator = torch.Generator().manual_seed(sum(sizes))
    pos = torch.randn(sum(sizes), 3, generator=generator, device="cpu")
    return pos.to(torch.get_default_device()), torch.tensor([0, *sizes]).cumsum(0)


@backends
def test_farthest_points_match_worked_example(backend):
    pos = torch.tensor([0.0, 10, 4, 1, 9, 10])[:, None] * torch.tensor([1.0, 0, 0])
    rows = farthest_points(pos, torch.tensor([0, 6]), 7, backend)
    assert rows.tolist() == [[1, 0, 2, 3, 4, 1, 0]]  # Skips the duplicate, then repeats.


@kernels
@given(cloud_sizes, st.integers(1, 40), st.sampled_from(["direction", "farthest"]))
def test_sampling_kernel_equals_reference(backend, sizes, count, start):
    pos, ptr = make_clouds(sizes)
    sample = partial(farthest_points, pos, ptr, count, start=start)
    assert torch.equal(sample(backend), sample("torch"))


@kernels
def test_sampling_supports_a_cloud_far_above_the_mean_size(backend):
    pos, ptr = make_clouds([3, 900, 0, 2, 5])
    assert torch.equal(
        farthest_points(pos, ptr, 20, backend), farthest_points(pos, ptr, 20, "torch")
    )


@backends
def test_sampling_from_the_farthest_point_ignores_rotation(backend):
    (pos, ptr), rotation = make_clouds([50]), torch.linalg.qr(torch.randn(3, 3))[0]
    sample = partial(farthest_points, ptr=ptr, count=16, backend=backend, start="farthest")
    assert sample(pos)[0, 0] == pos.norm(dim=1).argmax()
    assert torch.equal(sample(pos), sample(pos @ rotation))


@backends
def test_sampling_ignores_order_and_repeats(backend):
    pos, ptr = make_clouds([50])
    mixed = pos.repeat(3, 1)[torch.randperm(150)]
    sample = mixed[farthest_points(mixed, 3 * ptr, 64, backend)]
    assert torch.equal(sample, pos[farthest_points(pos, ptr, 64, backend)])


@backends
@given(cloud_sizes, st.integers(1, 33), st.integers(1, 9))
def test_k_nearest_equals_a_tree(backend, sizes, size, k):
    (queries, ptr), k = make_clouds(sizes), min(k, size)
    points = make_clouds([1000])[0][: len(sizes) * size].view(-1, size, 3)
    actual_indices = k_nearest(queries, ptr, points, k, backend).split(sizes)
    for cloud_queries, cloud, actual in zip(
        queries.split(sizes), points, actual_indices, strict=True
    ):
        assert np.array_equal(
            actual.cpu(), KDTree(cloud.cpu()).query(cloud_queries.cpu(), [*range(1, k + 1)])[1]
        )


def test_the_search_for_other_devices_works_in_chunks(monkeypatch):
    (queries, ptr), points = make_clouds([9, 0, 14]), torch.randn(3, 10, 3)
    monkeypatch.setattr(reference, "CHUNK_PAIRS", 40)
    actual_indices = reference.k_nearest_in_chunks(queries, ptr, points, 3)
    assert torch.equal(actual_indices, k_nearest(queries, ptr, points, 3))


@backends
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_points_that_are_not_finite_are_skipped(backend, value):
    pos, ptr = make_clouds([20, 21, 2])
    pos[3:25, 1] = pos[41:, 0] = value
    rows = farthest_points(pos, ptr, 30, backend)
    assert [set(cloud) for cloud in rows.tolist()] == [{0, 1, 2}, set(range(25, 41)), {41}]
    actual_indices = k_nearest(pos, ptr, pos[rows][:, :29], 5, backend)
    assert 0 <= actual_indices.min() <= actual_indices.max() < 29


@backends
def test_edge_max_matches_worked_example(backend):
    x, neighbours = torch.tensor([[[1.0, 5], [4, 2], [3, 9]]]), torch.tensor([[[1, 2], [0, 1]]])
    assert edge_max(x, neighbours, backend).tolist() == [[[3, 4], [0, 3]]]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("channels", [5, 37])
@kernels
def test_edge_max_kernel_equals_reference(backend, dtype, channels):
    if backend == "triton" and dtype == torch.float64:
        pytest.skip("Triton takes at most float32.")
    x, neighbours = torch.randn(3, 21, channels).to(dtype), torch.randint(21, (3, 13, 6))
    assert_matches_float64(
        lambda x: edge_max(x, neighbours, backend), lambda x: edge_max(x, neighbours, "torch"), x
    )


@kernels
def test_edge_max_gradient_is_repeatable_in_deterministic_mode(backend, enable_deterministic_mode):
    x, neighbours = torch.randn(2, 200, 5, requires_grad=True), torch.randint(4, (2, 150, 3))
    call, grad = partial(edge_max, neighbours=neighbours, backend=backend), torch.randn(2, 150, 5)
    assert torch.equal(*(torch.autograd.grad(call(x), x, grad)[0] for _ in range(2)))
    assert_matches_float64(call, partial(call, backend="torch"), x)


@kernels
@pytest.mark.slow
def test_custom_ops_pass_opcheck(backend):
    (pos, ptr), ops = make_clouds([9, 14]), torch.ops.caps_plugins
    x = torch.randn(2, 7, 5, requires_grad=True)
    torch.library.opcheck(ops.farthest_points.default, (pos, ptr, 5, False, backend))
    torch.library.opcheck(ops.k_nearest.default, (pos, ptr, torch.randn(2, 7, 3), 3, backend))
    torch.library.opcheck(ops.edge_max.default, (x, torch.randint(7, (2, 4, 3)), backend))


def test_indices_are_exact_far_from_the_origin():
    pos, ptr = make_clouds([40])
    pos = (pos * 8).round() / 8  # Exact in float32 after the shift.
    near, far = (k_nearest(p, ptr, p[None], 4) for p in (pos, pos + 10_000))
    assert_close(near, far)


def test_invalid_indices_raise_before_a_kernel_reads_them():
    pos, ptr = make_clouds([5])
    with pytest.raises(ValueError, match="ptr must be non-decreasing, from 0 to 5"):
        farthest_points(pos, torch.tensor([0, 9]), 3)
    with pytest.raises(ValueError, match="at most the 5 points"):
        k_nearest(pos, ptr, pos[None], 6)
    for wrong in (-1, 5):
        with pytest.raises(ValueError, match="neighbours must be from 0 to 4"):
            edge_max(pos[None], torch.tensor([[[0, wrong]]]))
