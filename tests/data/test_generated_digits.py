import numpy as np
import pytest
import torch
from support.datasets import write_idx

from caps_plugins.data import AffineMNIST, OverlappingMNIST, RotatedMNIST
from caps_plugins.data.image_warps import IMAGE_WARPS, warp_images

COUNT = 400


def write_digits(root, images):
    """Write MNIST files in which a sample of class `k` is `images[k]`, `[28, 28]`."""
    write_idx(root, "MNIST", COUNT)
    for path in root.glob("MNIST/raw/*images*"):
        path.write_bytes(path.read_bytes()[:16] + np.tile(images, (COUNT // 10, 1, 1)).tobytes())
    return root


@pytest.fixture(scope="module")
def bar_root(tmp_path_factory):
    """Every digit is a centered horizontal bar of 20 x 4 pixels."""
    images = np.zeros((10, 28, 28), "u1")
    images[:, 12:16, 4:24] = 255
    return write_digits(tmp_path_factory.mktemp("bars"), images)


def stack_images(dataset):
    return torch.stack([image[0] for image, _ in dataset])


def measure_bars(dataset):
    """Return each bar's area relative to the original, its centroid and its angle in degrees."""
    mass = stack_images(dataset).flatten(1) / 255
    y, x = (torch.cartesian_prod(torch.arange(40), torch.arange(40)) - 19.5).T
    points, weights = torch.complex(x, -y), mass / mass.sum(dim=1, keepdim=True)
    centroids = (weights * points).sum(dim=1)
    angles = (weights * (points - centroids[:, None]) ** 2).sum(dim=1).angle().rad2deg() / 2
    return mass.sum(dim=1) / 80, centroids, angles


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("rotation", 90, (2, 3)),
        ("shear", 1, (3, 5)),
        ("scale", 2, (2, 8)),
        ("shift", -2, (1, 4)),
    ],
)
def test_warp_moves_a_pixel_to_the_expected_row_and_column(name, value, expected):
    image = torch.zeros(1, 1, 9, 9, dtype=torch.uint8)
    image[0, 0, 3, 6] = 200  # x = 2, y = -1
    warp = IMAGE_WARPS[name]
    assert warp_images(image, *warp.make_map(value))[0, 0][expected] == 200
    wide_image = image[:, :, :6]
    assert torch.equal(warp_images(wide_image, *warp.make_map(warp.identity)), wide_image)


@pytest.mark.parametrize("dataset", [AffineMNIST, RotatedMNIST])
def test_training_digits_are_unchanged_by_default(bar_root, dataset):
    expected = torch.zeros(40, 40, dtype=torch.uint8)
    expected[18:22, 10:30] = 255
    assert (stack_images(dataset(bar_root, "train")) == expected).all()
    assert (stack_images(dataset(bar_root, "test", warp=False)) == expected).all()
    for transformed in (dataset(bar_root, "val"), dataset(bar_root, "train", warp=True)):
        assert (stack_images(transformed) != expected).flatten(1).any(dim=1).all()


def test_affine_digits_cover_the_stated_ranges(bar_root):
    areas, centroids, angles = measure_bars(AffineMNIST(bar_root, "test"))
    assert 0.8**2 * 0.98 < areas.min() < 0.7  # No bar is cropped.
    assert 1.35 < areas.max() < 1.2**2 * 1.02
    assert 20 < angles.abs().max() < 31  # Unequal scales and shear turn 20 degrees into up to 30.5.
    assert min(centroids.imag.max(), -centroids.imag.min()) > 14


def test_rotated_digits_have_uniform_angles(bar_root):
    areas, centroids, angles = measure_bars(RotatedMNIST(bar_root, "test"))
    assert max((areas - 1).abs().max(), centroids.abs().max()) < 0.03
    assert angles.histc(4, -90, 90).min() > 0.75 * COUNT / 4


@pytest.mark.parametrize("dataset", [AffineMNIST, RotatedMNIST, OverlappingMNIST])
def test_digits_are_independent_of_the_global_seed(bar_root, dataset):
    first = stack_images(dataset(bar_root, "test"))
    torch.manual_seed(123)
    assert torch.equal(stack_images(dataset(bar_root, "test")), first)


@pytest.mark.parametrize("split", ["train", "val", "test"])
def test_overlapping_digits_are_the_clipped_sum_of_the_labeled_pair(tmp_path, split):
    images = np.zeros((10, 28, 28), "u1")
    images[:, 4:24, 4:24] = 120 + 3 * np.arange(10)[:, None, None]
    dataset = OverlappingMNIST(write_digits(tmp_path, images), split)
    assert len(dataset.classes) == 45
    for image, label in dataset:
        first, second = (120 + 3 * int(digit) for digit in dataset.classes[label].split("+"))
        total = min(255, first + second)
        assert set(image.unique().tolist()) in ({0, first, second, total}, {0, total})
        assert (image == total).sum() >= 12 * 12
