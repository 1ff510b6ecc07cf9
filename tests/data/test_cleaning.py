import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close
from torch_geometric.data import Data

from caps_plugins.data import NormalizeSphere, RemoveOutliers
from caps_plugins.data.cleaning import mask_inliers
from caps_plugins.data.degenerate import check_distinct_points, check_float32_resolution


def make_sphere(count=300):
    torch.manual_seed(0)
    return normalize(torch.randn(count, 3), dim=1)


@pytest.mark.parametrize("repeats", [1, 8])
def test_stray_points_do_not_change_the_normalized_cloud(repeats):
    clean = make_sphere().repeat(repeats, 1)
    pos = torch.cat([torch.tensor([[3.0, 0, 0], [0, -1e6, 0]]).repeat(repeats, 1), clean])

    cleaned = RemoveOutliers()(Data(pos=pos, part=torch.arange(len(pos))))

    assert_close(NormalizeSphere()(cleaned).pos, NormalizeSphere()(Data(pos=clean)).pos)
    assert torch.equal(cleaned.part, torch.arange(2 * repeats, len(pos)))


def test_local_ratio_removes_a_point_near_a_surface():
    grid = torch.cartesian_prod(torch.arange(12.0), torch.arange(12.0), torch.zeros(1))
    pos = torch.cat([grid, torch.tensor([[5.0, 5.0, 3.0]])])  # 2.3 times the median radius.

    assert torch.equal(RemoveOutliers()(Data(pos=pos)).pos, grid)
    assert torch.equal(RemoveOutliers(local_ratio=10)(Data(pos=pos)).pos, pos)


def test_snap_moves_an_outlier_to_the_nearest_inlier():
    clean = make_sphere()
    pos = torch.cat([clean, torch.tensor([[5.0, 0, 0]])])

    snapped = RemoveOutliers(snap=True)(Data(pos=pos)).pos

    assert torch.equal(snapped, torch.cat([clean, clean[clean[:, 0].argmax()][None]]))
    assert pos[-1, 0] == 5


def test_batched_filter_agrees_with_the_transform():
    pos = make_sphere() * torch.tensor([1, 0.2, 0.1])
    pos[:30] = 2 * torch.rand(30, 3) - 1
    valid_mask = torch.arange(300) % 5 != 0
    valid_mask[1] = False  # An odd count has one median.

    expected = RemoveOutliers()(Data(pos=pos[valid_mask])).pos

    assert len(expected) < valid_mask.sum()
    assert torch.equal(pos[mask_inliers(pos[None], valid_mask[None])[0]], expected)


@pytest.mark.parametrize("distinct_count", [1, 15])
def test_few_distinct_points_are_rejected(distinct_count):
    with pytest.raises(ValueError, match=f"at least 16 distinct points, got {distinct_count}"):
        check_distinct_points(make_sphere(distinct_count).repeat(400, 1).numpy())


def test_only_rounded_map_coordinates_are_rejected():
    points = make_sphere().double() + torch.tensor([6e5, 5e6, 0])

    check_float32_resolution(points.numpy(), "")
    check_float32_resolution((1000 + make_sphere()).numpy(), "")
    with pytest.raises(ValueError, match=r"steps of 0\.5"):
        check_float32_resolution(points.float().numpy(), "")
