"""The k-d tree search for queries inside a spherical shell, and for duplicate queries."""

import numpy as np
import pytest

from caps_plugins.ops.chamfer import numba_shell, numba_tree
from caps_plugins.ops.chamfer.numba_nodes import LEAF_SIZE


def make_sphere(point_count, dim=3, seed=0):
    points = np.random.default_rng(seed).normal(size=(point_count, dim))
    return points / np.linalg.norm(points, axis=1, keepdims=True)


def search_tree(queries, targets, shell):
    indices = np.empty(len(queries.rows), np.int64)
    leaf_count = len(queries.rows) // LEAF_SIZE
    numba_tree.query_tree(queries, targets, shell, True, indices, 0, leaf_count)
    return indices


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("cluster_std", [0, 1e-7, 1e-5, 1e-3, 0.3])
@pytest.mark.parametrize(("radius", "offset"), [(1, 0), (1, 1000), (1e-6, 0), (1e8, -3e8)])
def test_shell_bound_does_not_change_the_result(dtype, cluster_std, radius, offset):
    cluster = cluster_std * np.random.default_rng(1).normal(size=(1024, 3))
    cluster[::100] *= 20
    queries, targets = (
        numba_tree.build_tree((radius * points + offset).astype(dtype))
        for points in (cluster, make_sphere(3000))
    )
    shell = numba_shell.fit_shell(queries.by_axis, targets.by_axis)
    assert shell is not None
    actual, expected = (search_tree(queries, targets, bound) for bound in (shell, None))
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.slow
def test_shell_is_fitted_to_a_hemisphere():
    hemisphere = make_sphere(2000)
    hemisphere[:, 2] = abs(hemisphere[:, 2])
    center = np.array([5.0, -2.0, 1.0])
    queries = numba_tree.build_tree(1e-3 * make_sphere(100) + center)
    targets = numba_tree.build_tree(3 * hemisphere + center)
    shell = numba_shell.fit_shell(queries.by_axis, targets.by_axis)
    np.testing.assert_allclose(shell.center, center)
    assert shell.min_squared_radii[1] == pytest.approx(9)


@pytest.mark.slow
@pytest.mark.parametrize("offset", [0, 10])
def test_no_shell_for_overlapping_or_distant_clouds(offset):
    queries, targets = (numba_tree.build_tree(make_sphere(500) + x) for x in (offset, 0))
    assert numba_shell.fit_shell(queries.by_axis, targets.by_axis) is None


@pytest.mark.slow
@pytest.mark.parametrize("duplicate_targets", [False, True])
def test_duplicates_resolve_to_the_lowest_row(duplicate_targets):
    duplicates = np.tile(make_sphere(4, seed=1), (256, 1))
    duplicates[::2] *= 0 * np.random.default_rng(0).normal(size=(512, 3))  # Signed zeros.
    clouds = duplicates, 0.5 * make_sphere(512)
    queries, targets = clouds[::-1] if duplicate_targets else clouds
    queries = queries + 0.01
    actual = search_tree(numba_tree.build_tree(queries), numba_tree.build_tree(targets), None)
    expected = np.square(queries[:, None] - targets).sum(axis=2).argmin(axis=1)
    assert actual.tolist() == expected.tolist()
