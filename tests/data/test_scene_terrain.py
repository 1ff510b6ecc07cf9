import numpy as np
import pytest
from scipy.ndimage import minimum_filter

from caps_plugins.data.scenes.terrain import compute_terrain_heights, erode_grid

compiles = pytest.mark.slow


def generate_points(compute_elevation):
    """Return points on a terrain with a roof and a shrub, and their heights above the terrain."""
    random = np.random.default_rng(0)
    x, y = random.uniform(-150, 150, (2, 90_000))
    heights = np.where(np.maximum(abs(x - 40), abs(y - 40)) < 25, 20.0, 0)
    shrub_rows = np.flatnonzero(np.hypot(x + 40, y + 40) < 15)[::2]
    heights[shrub_rows] = random.uniform(1, 8, len(shrub_rows))
    z = compute_elevation(x, y) + heights + random.normal(0, 0.05, len(x))
    return np.column_stack([x, y, z]).astype("f4"), heights


@pytest.mark.parametrize("radius", [1, 2, 7, 48])
def test_erosion_matches_scipy(radius):
    grid = np.random.default_rng(0).normal(size=(70, 9))
    expected = minimum_filter(grid, 2 * radius + 1, mode="nearest")
    np.testing.assert_array_equal(erode_grid(grid, radius), expected)


@compiles
def test_stiff_surface_passes_under_objects_on_rolling_terrain():
    pos, expected = generate_points(lambda x, y: 300 + 0.05 * x + np.sin(y / 30))
    errors = np.abs(compute_terrain_heights(pos)[0][0] - expected)
    assert errors[expected < 20].mean() < 0.06
    assert errors.max() < 1.5


@compiles
def test_flexible_surface_follows_a_steep_ridge():
    pos, expected = generate_points(lambda x, y: -0.7 * np.hypot(x + 100, 10))
    errors = np.abs(compute_terrain_heights(pos)[0][1] - expected)
    assert np.quantile(errors[expected == 0], 0.95) < 0.3


@compiles
def test_isolated_low_points_do_not_lower_the_terrain():
    pos, expected = generate_points(lambda x, y: 0)
    outliers = np.column_stack([*np.mgrid[-140:150:40, -140:150:40].reshape(2, -1), [-50] * 64])
    heights = compute_terrain_heights(np.concatenate([pos, outliers], dtype="f4"))[0][0]
    np.testing.assert_allclose(heights, np.append(expected, [-50] * 64), atol=0.5)
