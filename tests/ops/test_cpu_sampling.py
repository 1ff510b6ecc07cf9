"""The CPU kernel of farthest point sampling."""

import pytest
import torch

from caps_plugins.ops.neighborhood import numba_kernels

START_MODES = pytest.mark.parametrize(
    "kernel_name", ["sample_from_direction", "sample_from_farthest"]
)


def sample_points(kernel_name, pos, ptr, count):
    cloud_count = len(ptr) - 1
    outputs = torch.empty(cloud_count, count).long(), torch.empty(cloud_count).long()
    kernel = getattr(numba_kernels, kernel_name)
    numba_kernels.run_kernel(kernel, cloud_count, 1, pos, torch.tensor(ptr), *outputs)
    return outputs


@START_MODES
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_non_finite_points_are_skipped(kernel_name, value):
    pos = torch.randn(40, 3)
    pos[0, 0] = pos[17, 1] = pos[39, 2] = value
    finite_rows = pos.isfinite().all(dim=1).nonzero()[:, 0]
    actual, distinct_counts = sample_points(kernel_name, pos, [0, 40], 40)
    expected, _ = sample_points(kernel_name, pos[finite_rows], [0, 37], 37)
    assert distinct_counts.tolist() == [37]
    assert actual[:, :37].tolist() == finite_rows[expected].tolist()


@START_MODES
def test_cloud_without_finite_point_yields_its_first_row(kernel_name):
    pos = torch.cat([torch.randn(5, 3), torch.full((4, 3), torch.nan)])
    indices, distinct_counts = sample_points(kernel_name, pos, [0, 5, 9], 3)
    assert indices[1, 0] == 5
    assert distinct_counts.tolist() == [3, 1]


def test_sample_from_farthest_starts_at_the_largest_norm():
    pos = torch.tensor([[1.0, 1, 1], [-3, 0, 0], [0, 0, 0], [2, 0, 0]])
    assert sample_points("sample_from_farthest", pos, [0, 4], 4)[0].tolist() == [[1, 3, 2, 0]]
