import itertools
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.helpers import assert_matches_float64, fused_backends
from torch.testing import assert_close

from caps_plugins.ops import chamfer_distance
from caps_plugins.ops.chamfer import numba_search, reference
from caps_plugins.ops.chamfer.custom_op import find_nearest

REDUCTIONS = [*itertools.product(["mean", "sum", "max"], ["mean", "sum", None]), (None, None)]


def make_ragged_arguments():
    return dict(
        x=torch.randn(3, 7, 3),
        y=torch.randn(3, 9, 3),
        x_lengths=torch.tensor([7, 4, 1]),
        y_lengths=torch.tensor([5, 9, 3]),
        x_normals=torch.randn(3, 7, 3),
        y_normals=torch.randn(3, 9, 3),
        weights=torch.tensor([0.5, 2.0, 1.0]),
    )


def compute_one_direction(source, target, source_normals, target_normals, norm):
    """`[2, P]`: each point's distance, and its normal's."""
    pairs = []
    for point, normal in zip(source, source_normals, strict=True):
        distance, index = min(
            (float((point.double() - q).abs().pow(norm).sum()), i) for i, q in enumerate(target)
        )
        pairs.append(
            (distance, 1 - abs(float(torch.cosine_similarity(normal, target_normals[index], 0))))
        )
    return torch.tensor(pairs).T


@pytest.mark.parametrize(("points", "batch"), REDUCTIONS[:-1])
@pytest.mark.parametrize(("norm", "single"), [(1, True), (2, False)])
def test_options_equal_a_loop_over_points(backend, points, batch, norm, single):
    arguments = make_ragged_arguments()
    per_cloud = []
    for x, y, p, q, m, n, weight in zip(*arguments.values(), strict=True):
        directions = [
            compute_one_direction(x[:p], y[:q], m[:p], n[:q], norm),
            compute_one_direction(y[:q], x[:p], n[:q], m[:p], norm),
        ]
        reduce = {"mean": torch.mean, "sum": torch.sum, "max": torch.amax}[points]
        directions = torch.stack(
            [reduce(direction, dim=1) for direction in directions[: 2 - single]]
        )
        per_cloud.append(
            weight * (directions.amax(dim=0) if points == "max" else directions.sum(dim=0))
        )
    expected = torch.stack(per_cloud, dim=1)
    if batch:
        expected = expected.sum(dim=1) / (3.5 if batch == "mean" else 1)

    if points == "max":
        del arguments["x_normals"]
    options = dict(
        point_reduction=points, batch_reduction=batch, norm=norm, single_directional=single
    )
    loss, normals = chamfer_distance(**arguments, **options, backend=backend)
    assert_close(loss, expected[0])
    assert_close(normals, None if points == "max" else expected[1])


@pytest.mark.parametrize(("points", "batch"), REDUCTIONS)
def test_equals_pytorch3d_where_it_is_installed(points, batch):
    pytest.importorskip("pytorch3d")
    arguments = {**make_ragged_arguments(), "point_reduction": points, "batch_reduction": batch}
    if points == "max":
        del arguments["x_normals"], arguments["y_normals"]
    assert_close(chamfer_distance(**arguments), chamfer_distance(**arguments, backend="pytorch3d"))


@pytest.mark.parametrize("norm", [1, 2])
def test_no_reduction_equals_a_loop_over_points(backend, norm):
    x, y, p, q, m, n, weights = make_ragged_arguments().values()
    options = dict(point_reduction=None, batch_reduction=None, norm=norm, backend=backend)
    actual = chamfer_distance(x, y, p, q, m, n, weights, **options)
    for side, (a, b, a_lengths, b_lengths, u, v) in enumerate(
        [(x, y, p, q, m, n), (y, x, q, p, n, m)]
    ):
        expected = torch.zeros(2, *a.shape[:2])
        for cloud, (i, j) in enumerate(zip(a_lengths, b_lengths, strict=True)):
            operands = a[cloud, :i], b[cloud, :j], u[cloud, :i], v[cloud, :j]
            expected[:, cloud, :i] = weights[cloud] * compute_one_direction(*operands, norm)
        assert_close(torch.stack([actual[0][side], actual[1][side]]), expected)


def test_reductions_match_worked_values(backend):
    x, y = torch.tensor([[[0.0, 0, 0], [3, 0, 0]]]), torch.tensor([[[0.0, 4, 0]]])
    compute_loss = partial(chamfer_distance, x, y, backend=backend)
    assert compute_loss()[0] == 36.5
    assert compute_loss(point_reduction="sum")[0] == 57
    x_to_y, y_to_x = compute_loss(point_reduction=None, batch_reduction=None)[0]
    assert (x_to_y.tolist(), y_to_x.tolist()) == ([[16, 25]], [[16]])


@pytest.mark.parametrize("padding", [0.0, float("nan")])
def test_padding_is_not_counted(backend, padding):
    x, y = torch.full((2, 1, 3, 3), padding)
    x[0, 0], y[0, 0] = torch.tensor([1.0, 0, 0]), torch.tensor([3.0, 0, 0])
    x, y, one = x.clone().requires_grad_(), y.clone().requires_grad_(), torch.tensor([1])
    loss, _ = chamfer_distance(x, y, one, one, backend=backend)
    loss.backward()
    assert loss == 8
    assert x.grad[0].tolist() == (-y.grad[0]).tolist() == [[-8, 0, 0], [0, 0, 0], [0, 0, 0]]


def test_distance_is_exact_far_from_the_origin(backend):
    x = torch.tensor([10000.0, 0, 0]).expand(1, 32, 3)
    assert chamfer_distance(x, x + torch.tensor([0.5, 0, 0]), backend=backend)[0] == 0.5


@pytest.mark.parametrize("single", [False, True])
@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_non_finite_point_gives_nan(backend, side, single, value):
    clouds = torch.randn(2, 2, 4, 3)
    clouds[side, 0, 2, 1] = value
    loss, _ = chamfer_distance(
        *clouds, batch_reduction=None, single_directional=single, backend=backend
    )
    assert loss.isfinite().tolist() == [False, True]


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ([3, 4], r"x_lengths\[1\] must be from 1 to 3"),
        ([-1, 3], "got -1"),
        ([2, 0], "Cloud 1 of x is empty"),
    ],
)
def test_rejects_lengths_out_of_range(backend, lengths, message):
    x = torch.zeros(2, 3, 3)
    with pytest.raises(ValueError, match=message):
        chamfer_distance(x, x, torch.tensor(lengths), backend=backend)


@pytest.mark.slow
def test_compiled_callers_are_checked_too():
    x = torch.zeros(1, 3, 3)
    with pytest.raises(ValueError, match="got 4"):
        torch.compile(chamfer_distance, fullgraph=True, backend="aot_eager")(
            x, x, torch.tensor([4])
        )


@fused_backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_values_and_gradients_equal_float64(backend, dtype):
    lengths = torch.tensor([150, 37]), torch.tensor([1, 70])

    def compute_loss(backend, x, y):
        return chamfer_distance(x, y, *lengths, batch_reduction=None, backend=backend)[0]

    clouds = torch.randn(2, 150, 3).to(dtype), torch.randn(2, 70, 3).to(dtype)
    assert_matches_float64(partial(compute_loss, backend), partial(compute_loss, "torch"), *clouds)


@fused_backends
@given(
    clouds=st.sampled_from([1, 2, 9]),
    p=st.integers(1, 70),
    q=st.integers(1, 70),
    dim=st.sampled_from([2, 3]),
    norm=st.sampled_from([1, 2]),
)
def test_ties_go_to_the_lowest_index(backend, monkeypatch, clouds, p, q, dim, norm):
    monkeypatch.setattr(reference, "CPU_CHUNK_PAIRS", 200)
    torch.manual_seed(p)
    x, y = (torch.randint(4, (clouds, count, dim)).float() for count in (p, q))
    lengths = torch.randint(1, p + 1, (clouds,)), torch.randint(1, q + 1, (clouds,))
    results, expected = (
        find_nearest(x, y, *lengths, norm, backend),
        find_nearest(x, y, *lengths, norm, "torch"),
    )
    for points, length, actual, expected_indices in zip(
        (x, y), lengths, results, expected, strict=True
    ):
        valid_mask = reference.make_valid_mask(points, length)
        assert_close(actual[valid_mask], expected_indices[valid_mask])


@given(
    clouds=st.sampled_from([1, 9]),
    p=st.integers(1, 700),
    q=st.integers(1, 700),
    values=st.sampled_from([1, 3, 200]),  # Only ties, many ties, and few.
    dim=st.sampled_from([2, 3]),
    norm=st.sampled_from([1, 2]),
)
@pytest.mark.slow
def test_trees_find_the_references_neighbors(monkeypatch, clouds, p, q, values, dim, norm):
    monkeypatch.setattr(numba_search, "TREE_RATIO", 0)
    torch.manual_seed(p)
    x, y = (torch.randint(values, (clouds, count, dim)) - 2.0 for count in (p, q))
    lengths = torch.full((clouds,), p), torch.full((clouds,), q)
    assert_close(
        find_nearest(x, y, *lengths, norm, "numba"), find_nearest(x, y, *lengths, norm, "torch")
    )


@pytest.mark.parametrize("norm", [1, 2])
@pytest.mark.slow
def test_tree_and_brute_force_search_agree_in_one_batch(monkeypatch, norm):
    monkeypatch.setattr(numba_search, "TREE_RATIO", 50 // numba_search.LANES)
    x, y, lengths = torch.randn(3, 3000, 3), torch.randn(3, 500, 3), torch.tensor([3000, 10, 3000])
    x[2, 5] = torch.nan
    compute_loss = partial(chamfer_distance, x, y, lengths, norm=norm, batch_reduction=None)
    assert_close(compute_loss(backend="numba"), compute_loss(backend="torch"), equal_nan=True)


@fused_backends
@pytest.mark.slow
def test_custom_op_passes_opcheck_and_compiles(backend):
    x, y, p, q, *_ = make_ragged_arguments().values()
    torch.library.opcheck(torch.ops.caps_plugins.nearest, (x, y, p, q, 2, backend))
    compiled = torch.compile(chamfer_distance, fullgraph=True, backend="aot_eager")
    assert_close(
        compiled(x, y, p, q, backend=backend), chamfer_distance(x, y, p, q, backend="torch")
    )


def test_zero_weights_give_zero():
    x = torch.randn(2, 4, 3)
    for normals in ({}, dict(x_normals=x, y_normals=x.flip(2))):
        losses = chamfer_distance(x, x + 1, weights=torch.zeros(2), **normals)
        assert_close(losses, (torch.tensor(0.0), torch.tensor(0.0)))


def test_accepts_pytorch3d_pointclouds():
    x, y, p, q, m, n, _ = make_ragged_arguments().values()

    def make_pointclouds(points, lengths, normals):
        return SimpleNamespace(
            points_padded=lambda: points,
            num_points_per_cloud=lambda: lengths,
            normals_padded=lambda: normals,
        )

    assert_close(
        chamfer_distance(make_pointclouds(x, p, m), make_pointclouds(y, q, n)),
        chamfer_distance(x, y, p, q, m, n),
    )


def test_missing_pytorch3d_raises_with_install_instructions(monkeypatch):
    monkeypatch.setitem(sys.modules, "pytorch3d.loss", None)
    with pytest.raises(ImportError, match=r"INSTALL\.md.*same values"):
        chamfer_distance(torch.zeros(1, 1, 3), torch.zeros(1, 1, 3), backend="pytorch3d")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(x=torch.zeros(3, 0, 3)), "x is empty"),
        (dict(x=torch.zeros(7, 3)), r"x must have shape \[B, P, D\], got \[7, 3\]"),
        (dict(y=torch.zeros(3, 9, 2)), r"y must have shape \[B=3, Q, D=3\]"),
        (dict(weights=-torch.ones(3)), "weights must be 0 or more"),
        (dict(x=[torch.zeros(7, 3)] * 3), "x must be a tensor or a Pointclouds, got list"),
        (dict(norm=3), "Unknown norm 3"),
        (dict(point_reduction=None), "needs batch_reduction=None"),
        (dict(point_reduction="max"), "takes no normals"),
    ],
)
def test_rejects_invalid_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        chamfer_distance(**{**make_ragged_arguments(), **change})


@pytest.mark.parametrize("name", ["weights", "x_lengths", "y_normals"])
def test_rejects_a_list_in_place_of_a_tensor(name):
    with pytest.raises(TypeError, match=f"{name} must be a torch.Tensor, got list"):
        chamfer_distance(torch.zeros(2, 4, 3), torch.zeros(2, 4, 3), **{name: [1, 1]})
