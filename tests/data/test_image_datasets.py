import numpy as np
import pytest
from support.datasets import write_cifar, write_idx, write_norb, write_svhn

from caps_plugins.data import CIFAR10, CIFAR100, MNIST, SVHN, FashionMNIST, SmallNORB


@pytest.mark.parametrize(
    ("dataset", "subdirectory"), [(MNIST, "mnist"), (FashionMNIST, "fashion-mnist")]
)
@pytest.mark.parametrize("root_level", ["parent", "root", "inner"])
def test_idx_files_are_found_and_split(tmp_path, dataset, subdirectory, root_level):
    root = write_idx(tmp_path / subdirectory, dataset.__name__)
    root = {"parent": tmp_path, "root": root, "inner": root / dataset.__name__}[root_level]
    splits = [dataset(root, split) for split in ("train", "val", "test")]
    assert [len(split) for split in splits] == [30, 10, 40]
    assert all((image == 20 * label).all() for split in splits for image, label in split)


@pytest.mark.parametrize(
    ("dataset", "write", "shape"),
    [
        (CIFAR10, lambda root: write_cifar(root, 10), (3, 32, 32)),
        (CIFAR100, lambda root: write_cifar(root, 100), (3, 32, 32)),
        (SVHN, write_svhn, (3, 32, 32)),
        (SmallNORB, write_norb, (2, 96, 96)),
    ],
)
@pytest.mark.usefixtures("disable_checksums")
def test_images_match_their_labels(tmp_path, dataset, write, shape):
    write(tmp_path)
    for split in ("train", "val", "test"):
        samples = dataset(tmp_path, split)
        assert {label for _, label in samples} == set(range(len(samples.classes)))
        assert all(
            image.shape == shape and (image == 20 * label % 256).all() for image, label in samples
        )


def test_cifars_pickles_are_opened_only_with_the_right_checksum(tmp_path):
    write_cifar(tmp_path, 10)
    with pytest.raises(ValueError, match="corrupted"):
        CIFAR10(tmp_path)


def test_truncated_norb_file_raises(tmp_path):
    write_norb(tmp_path)
    path = next(tmp_path.glob("*training-cat.mat"))
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"training-cat\.mat"):
        SmallNORB(tmp_path)


def test_missing_or_truncated_idx_files_raise(tmp_path):
    with pytest.raises(FileNotFoundError, match="--download"):
        MNIST(tmp_path)
    path = write_idx(tmp_path, "MNIST") / "MNIST/raw/train-images-idx3-ubyte"
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(ValueError, match="must be complete, unpacked files"):
        MNIST(tmp_path)


@pytest.fixture(scope="module")
def viewpoint_root(tmp_path_factory):
    """smallNORB files with all viewpoints, whose two pixels are the elevation and the azimuth."""
    root = tmp_path_factory.mktemp("norb")
    info = np.array([[0, e, a, 0] for e in range(9) for a in range(0, 36, 2)], "<i4")
    matrices = {
        "dat": ([0x1E3D4C55, 4, 162, 2, 1, 1], info[:, 1:3].astype("u1")),
        "cat": ([0x1E3D4C54, 1, 162, 1, 1], info[:, 1] % 5),
        "info": ([0x1E3D4C54, 2, 162, 4, 1], info),
    }
    for split in ("training", "testing"):
        for name, (header, matrix) in matrices.items():
            content = np.array(header, "<i4").tobytes() + matrix.tobytes()
            (root / f"smallnorb-5x-{split}-{name}.mat").write_bytes(content)
    return root


@pytest.mark.parametrize(
    ("held_out", "channel", "training", "novel"),
    [
        ("elevation", 0, {0, 1, 2}, set(range(3, 9))),
        ("azimuth", 1, {30, 32, 34, 0, 2, 4}, set(range(6, 30, 2))),
    ],
)
def test_held_out_viewpoints_are_only_tested(viewpoint_root, held_out, channel, training, novel):
    def list_viewpoints(split, **options):
        dataset = SmallNORB(viewpoint_root, split, held_out=held_out, **options)
        assert all(image[0] % 5 == label for image, label in dataset)
        return [int(image[channel]) for image, _ in dataset]

    train, val, test = map(list_viewpoints, ("train", "val", "test"))
    assert (set(train + val), len(train + val)) == (training, 54)
    assert (set(test), len(test)) == (novel, 108)
    assert set(list_viewpoints("test", familiar=True)) == training


def test_held_out_viewpoints_need_valid_options_and_info_files(tmp_path):
    write_norb(tmp_path)
    with pytest.raises(ValueError, match="Did you mean 'azimuth'"):
        SmallNORB(tmp_path, held_out="azimuths")
    with pytest.raises(ValueError, match="familiar=True needs held_out"):
        SmallNORB(tmp_path, familiar=True)
    path = next(tmp_path.glob("*training-info.mat"))
    path.write_bytes(next(tmp_path.glob("*training-cat.mat")).read_bytes())
    with pytest.raises(ValueError, match=r"must have shape \[20, 4\], got \[20\]"):
        SmallNORB(tmp_path, held_out="azimuth")
    path.unlink()
    with pytest.raises(FileNotFoundError, match=r"training-info\.mat"):
        SmallNORB(tmp_path, held_out="azimuth")
