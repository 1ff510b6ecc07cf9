import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close
from torch_geometric.data import Data

from caps_plugins.data import corruptions
from caps_plugins.data.scan_simulation import IGNORED_PART


@pytest.fixture
def sphere():
    torch.manual_seed(0)
    pos = normalize(torch.randn(1024, 3), dim=1)
    return Data(pos=pos, x=pos.clone(), part=torch.arange(1024))


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("dropout_global", [768, 640, 512, 384, 256]),
        ("dropout_local", [924, 824, 724, 624, 524]),
        ("add_global", [1034, 1044, 1054, 1064, 1074]),
        ("add_local", [1124, 1224, 1324, 1424, 1524]),
    ],
)
def test_modelnet_c_point_counts_and_labels(sphere, name, counts):
    for level, count in zip(corruptions.MODELNET_C_LEVELS, counts, strict=True):
        corrupted = corruptions.MODELNET_C[name][0](sphere, level)
        is_original = corrupted.part != IGNORED_PART

        assert len(corrupted.pos) == len(corrupted.x) == count
        assert is_original.sum() == min(count, 1024)
        assert torch.equal(corrupted.pos[is_original], sphere.pos[corrupted.part[is_original]])


def test_modelnet_c_magnitudes(sphere):
    scaled, jittered, rotated = (
        corruptions.MODELNET_C[name][0](sphere, 5) for name in ("scale", "jitter", "rotate")
    )

    assert scaled.pos.norm(dim=1).max() == pytest.approx(1)
    assert 1 < scaled.pos.std(dim=0).max() / scaled.pos.std(dim=0).min() < 4
    assert (jittered.pos - sphere.pos).std() == pytest.approx(0.05, rel=0.05)
    assert 0.5 < (rotated.pos * sphere.pos).sum(dim=1).min() < 1
    assert_close(rotated.x, rotated.pos)


def test_floor_is_flat_and_under_the_object(sphere):
    corrupted = corruptions.add_floor(sphere, 0.25)
    floor = corrupted.pos[corrupted.part == IGNORED_PART]

    assert (len(corrupted.pos), len(floor)) == (1024, 256)
    assert (floor[:, 2] == sphere.pos[:, 2].min()).all()


def test_half_is_one_hemisphere(sphere):
    pos = corruptions.crop_half(sphere).pos

    assert len(pos) == 512
    assert pos.mean(dim=0).norm() == pytest.approx(0.5, abs=0.05)


def test_single_view_keeps_the_front_and_hides_the_back(sphere):
    visible = corruptions.crop_single_view(sphere)
    heights = sphere.pos @ normalize(visible.pos.mean(dim=0), dim=0)
    is_visible = torch.isin(sphere.part, visible.part)

    assert is_visible[heights > 0.8].all()
    assert is_visible[heights < -0.3].float().mean() < 0.03  # All 7 neighbors are behind too.
