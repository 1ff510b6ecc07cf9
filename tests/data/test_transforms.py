import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.transforms import Center, Compose

from caps_plugins.data import (
    AddNoise,
    AddOutliers,
    GeneratedClouds,
    NormalizeSphere,
    RandomStretch,
    RandomTurn,
    SubsamplePoints,
    collate_clouds,
)


def test_random_stretch_mirrors_half_of_the_clouds_with_their_normals():
    cloud = Data(pos=torch.tensor([[1.0, 2, 2]]), x=torch.tensor([[1.0, 2, 2]]) / 3)
    clouds = [RandomStretch(1.0, mirror=True, normals="x")(cloud) for _ in range(200)]
    pos, normals = (torch.cat([result[key] for result in clouds]) for key in ("pos", "x"))
    assert pos.unique(dim=0).tolist() == [[-1, 2, 2], [1, 2, 2]]
    assert 80 < (pos[:, 0] < 0).sum() < 120
    assert_close(normals, pos / 3)


def test_random_turn_samples_all_symmetries_of_a_square():
    cloud = Data(pos=torch.tensor([[1.0, 2, 3]]), x=torch.tensor([[10.0, 20, 30]]))
    cloud.normal = cloud.x
    rotated = [RandomTurn(0.4, normals="normal")(cloud) for _ in range(400)]
    assert all(torch.equal(result.normal, 10 * result.pos) for result in rotated)
    positions = [tuple(result.pos[0].tolist()) for result in rotated]
    assert set(positions) == {
        (x, y, 3) for x in (-2, -1, 1, 2) for y in (-2, -1, 1, 2) if abs(x) != abs(y)
    }
    assert 230 < positions.count((1, 2, 3)) < 290  # 60%, and an eighth of the rest.
    assert torch.equal(RandomTurn()(cloud).x, torch.tensor([[10.0, 20, 30]]))
    with pytest.raises(ValueError, match="probability must be from 0 to 1, got 40"):
        RandomTurn(40)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])  # The kernel, and PyTorch.
def test_normalize_sphere_centers_and_scales(dtype):
    assert not NormalizeSphere()(Data(pos=torch.full((7, 3), 0.1, dtype=dtype))).pos.any()
    far = (1000 + 5 * torch.randn(50, 6, dtype=dtype))[:, :3]
    centered = far.double() - far.double().mean(dim=0)
    expected = centered / centered.norm(dim=1).max()
    assert_close(NormalizeSphere()(Data(pos=far)).pos, expected.to(dtype))
    twice = NormalizeSphere()(NormalizeSphere()(Data(pos=far)))
    assert_close(twice.radius, centered.norm(dim=1).max().to(dtype)[None])


def test_collate_clouds_batches_labels_and_rejects_empty_clouds():
    samples = [(Data(pos=torch.zeros(size, 3)), size) for size in (2, 1, 0)]
    batch = collate_clouds(samples[:2])["data"]
    assert (batch.ptr.tolist(), batch.y.tolist()) == ([0, 2, 3], [2, 1])
    with pytest.raises(ValueError, match="Cloud 2 of a batch is empty"):
        collate_clouds(samples)


def test_deterministic_subsampling_does_not_alias_with_scan_lines():
    grid = torch.cartesian_prod(*map(torch.arange, (32.0, 32.0, 1.0)))
    first, again = (
        SubsamplePoints(32, random=False)(Data(pos=grid, part=torch.arange(1024))) for _ in "12"
    )
    assert torch.equal(first.pos, again.pos)
    assert torch.equal(first.pos, grid[first.part])
    assert [len(axis.unique()) > 16 for axis in first.pos.T] == [True, True, False]


def test_noise_has_the_given_std_and_does_not_modify_its_input():
    cloud = Data(pos=torch.ones(9000, 3))
    assert_close(AddNoise(0.2)(cloud).pos.std(dim=0), torch.full((3,), 0.2), atol=0.01, rtol=0)
    assert cloud.pos.eq(1).all()


@pytest.mark.parametrize(
    ("options", "count"),
    [({"count": 0}, 0), ({"count": 400}, 400), ({"count": 9999}, 2000), ({"fraction": 0.5}, 1000)],
)
def test_outliers_preserve_order_and_attributes(options, count):
    cloud = Data(pos=torch.arange(9.0, 6009).view(-1, 3), part=torch.arange(2000))
    noisy = AddOutliers(**options)(cloud)
    replaced = (noisy.pos != cloud.pos).any(dim=1)
    assert replaced.sum() == count
    assert torch.equal(noisy.part, cloud.part)
    assert noisy.pos[replaced].square().sum() == pytest.approx(3 * count * 0.2**2, rel=0.1)


@pytest.mark.parametrize("options", [{}, {"count": 0.1}, {"fraction": 5}, {"count": 1, "std": -1}])
def test_outliers_reject_invalid_arguments(options):
    with pytest.raises(ValueError, match=r"count|fraction|std"):
        AddOutliers(**options)


def test_subsampling_to_many_densities():
    transform, cloud = SubsamplePoints(6, fewest=4), Data(pos=torch.randn(9, 3))
    assert {len(transform(cloud).pos.unique(dim=0)) for _ in range(60)} == {4, 5, 6}
    with pytest.raises(ValueError, match="at most count=6, got 7"):
        SubsamplePoints(6, fewest=7)


@pytest.mark.parametrize("transform", [RandomStretch(2.0, normals="x"), RandomTurn(normals="x")])
@pytest.mark.parametrize(
    "make_features",
    [
        lambda: torch.rand(50, 3),
        lambda: torch.randint(256, (50, 3), dtype=torch.uint8),
        lambda: 255 * torch.rand(50, 3),
        lambda: torch.nn.functional.normalize(torch.randn(50, 4)),
        lambda: torch.ones(50, 1),
        lambda: torch.rand(50),
    ],
)
def test_features_that_are_not_normals_are_unchanged(transform, make_features):
    cloud = Data(pos=torch.randn(50, 3), x=make_features())
    assert all(torch.equal(transform(cloud).x, cloud.x) for _ in range(10))


def test_pyg_loader_batches_labels_and_radii_through_compose():
    transform = Compose([Center(), SubsamplePoints(16, random=False), NormalizeSphere()])
    dataset = GeneratedClouds("test", size=8, transform=transform).to_pyg()
    batch = next(iter(DataLoader(dataset[1:], batch_size=7)))
    assert (dataset.num_classes, batch.y.tolist()) == (6, [1, 2, 3, 4, 5, 0, 1])
    assert (batch.pos.shape, batch.radius.shape) == ((7 * 16, 3), (7,))


def test_repr_distinguishes_arguments_for_pre_transform():
    assert repr(SubsamplePoints(8)) == "SubsamplePoints(count=8, random=True, fewest=None)"


@pytest.mark.slow
def test_image_data_and_cloud_transforms_do_not_import_pyg():
    script = (
        "import sys; sys.modules['torch_geometric'] = None; from caps_plugins import data;"
        " data.NormalizeSphere(); data.collate_images([data.GeneratedImages()[0]])"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
