import h5py
import numpy as np
import pytest
import torch
from support.datasets import write_modelnet
from torch.testing import assert_close

from caps_plugins.data import (
    GeneratedClouds,
    ModelNetH5,
    RandomStretch,
    SubsamplePoints,
)


@pytest.fixture
def directory(tmp_path):
    return write_modelnet(tmp_path / "modelnet10")


def get_sample_keys(dataset):
    return {(float(cloud.pos[0, 0]), label) for cloud, label in dataset}


def edit_shard(directory, key, index, value):
    with h5py.File(directory / "ply_data_test0.h5", "r+") as shard:
        shard[key][index] = value


def test_validation_is_stratified_and_disjoint_from_training(directory):
    train, val, test = (
        get_sample_keys(ModelNetH5(directory, split)) for split in ("train", "val", "test")
    )
    with h5py.File(directory / "ply_data_train0.h5") as shard:
        stored = set(
            zip(shard["data"][:, 0, 0].tolist(), shard["label"][:, 0].tolist(), strict=True)
        )
    assert train | val == stored
    assert (len(train), sorted(label for _, label in val)) == (18, [0, 1])
    assert not test & stored


def test_root_may_be_the_parent_directory(directory):
    write_modelnet(directory.with_name("modelnet40_ply_hdf5_2048"), classes=("a", "b", "c"))
    assert ModelNetH5(directory.parent, name="modelnet10").classes == ["flat", "tall"]
    assert ModelNetH5(directory.parent, name="modelnet40").classes == ["a", "b", "c"]
    with pytest.raises(ValueError, match="Pass one of them"):
        ModelNetH5(directory.parent)


def test_lists_accept_bom_crlf_and_backslashes(directory):
    expected = get_sample_keys(ModelNetH5(directory))
    (directory / "shape_names.txt").write_bytes(b"\xef\xbb\xbfflat \r\n\r\ntall")
    (directory / "train_files.txt").write_bytes(b"\xef\xbb\xbfC:\\data\\ply_data_train0.h5\r\n\r\n")
    assert ModelNetH5(directory).classes == ["flat", "tall"]
    assert get_sample_keys(ModelNetH5(directory)) == expected


def test_nan_points_are_dropped_and_counted(directory):
    edit_shard(directory, "data", (0, 3, 1), np.nan)
    with pytest.warns(UserWarning, match="dropped 1 points"):
        cloud, _ = ModelNetH5(directory, "test")[0]
    assert len(cloud.pos) == 31
    assert cloud.pos.isfinite().all()


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda f: edit_shard(f, "data", 4, np.nan), r"Cloud 4 of .*test0.h5 is empty"),
        (lambda f: edit_shard(f, "label", 4, 9), "has the label 9"),
        (
            lambda f: (f / "ply_data_test0.h5").write_bytes(b"<html>"),
            "test0.h5 is not a readable HDF5",
        ),
        (lambda f: (f / "test_files.txt").write_text("gone.h5"), "lists 'gone.h5'"),
        (lambda f: (f / "test_files.txt").write_text("ply_data_test0.h5\n" * 2), "each shard once"),
        (lambda f: (f / "shape_names.txt").write_text("Classes\nflat\ntall"), "has 3 lines"),
        (lambda f: (f / "shape_names.txt").write_text("flat\ntall", "utf-16"), "must be UTF-8"),
        (lambda f: f.rename(f.with_name("moved")), "does not exist. Pass --data"),
    ],
)
def test_corrupt_input_raises_with_the_cause(directory, corrupt, message):
    corrupt(directory)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        [ModelNetH5(directory, split) for split in ("train", "test")]


def test_transforms_keep_normals_perpendicular(directory):
    with h5py.File(directory / "ply_data_test0.h5", "r+") as shard:  # Points on a sphere.
        shard["normal"] = shard["data"][()] / np.linalg.norm(shard["data"], axis=2, keepdims=True)
        shard["data"][...] = shard["normal"]
    cloud = SubsamplePoints(9)(ModelNetH5(directory, "test", normals=True)[0][0])
    assert len(cloud.pos.unique(dim=0)) == 9
    assert_close(cloud.x, cloud.pos)
    stretched = RandomStretch(2.0, normals="x")(cloud)
    tangents = torch.linalg.cross(cloud.x, torch.randn(9, 3)) * (stretched.pos / cloud.pos)
    assert_close((tangents * stretched.x).sum(dim=1), torch.zeros(9))


def test_generated_splits_are_deterministic_and_disjoint():
    train, test = (get_sample_keys(GeneratedClouds(split, size=24)) for split in ("train", "test"))
    assert train == get_sample_keys(GeneratedClouds(size=24))
    assert not train & test


@pytest.mark.parametrize("split", ["train", "test"])
def test_class_list_skips_comments_and_rejects_a_title(directory, split):
    (directory / "shape_names.txt").write_text("# Classes\ncafe\u0301\ntall", "utf-8")
    assert ModelNetH5(directory, split).classes == ["caf\u00e9", "tall"]
    (directory / "shape_names.txt").write_text("Classes\nflat\ntall")
    with pytest.raises(ValueError, match="has 3 lines"):
        ModelNetH5(directory, split)
