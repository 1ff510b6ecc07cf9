import json

import h5py
import numpy as np
import pytest
from support.datasets import FIRST_PARTS, write_core13, write_rows, write_shapenetpart
from torch.testing import assert_close

from caps_plugins.data import ShapeNetCore13, ShapeNetPart


@pytest.mark.parametrize(("layout", "normals"), [("pts", False), ("text", False), ("text", True)])
def test_every_layout_yields_the_same_shapes(tmp_path, layout, normals):
    shards = write_shapenetpart(tmp_path / "a")
    write_shapenetpart(tmp_path / "parent" / "b", layout)
    for split, size in (("train", 32), ("val", 16), ("test", 16)):
        expected = ShapeNetPart(shards, split, normals=normals)
        actual = ShapeNetPart(tmp_path / "parent", split, normals=normals)
        assert (len(actual), actual.classes) == (size, expected.classes)
        for (cloud, label), (expected_cloud, expected_label) in zip(actual, expected, strict=True):
            assert label == expected_label
            assert_close(cloud.to_dict(), expected_cloud.to_dict())


def test_part_ids_are_global_and_z_is_up(tmp_path):
    dataset = ShapeNetPart(write_shapenetpart(tmp_path / "a"), "test", normals=True)
    cloud, label = dataset[4]
    assert (dataset.classes[label], cloud.part.unique().tolist()) == ("Chair", [12, 13, 14, 15])
    assert cloud.part[cloud.pos[:, 2].argsort()].diff().min() == 0
    assert cloud.x.unique(dim=0).tolist() == [[0, 0, 1]]
    assert dataset.metainfo["parts_per_class"] == np.diff(FIRST_PARTS).tolist()


def test_label_fraction_is_relative_to_the_official_training_set(tmp_path):
    directory = write_shapenetpart(tmp_path / "a", train=40, points=6)
    minimal, one, two = (ShapeNetPart(directory, label_fraction=f) for f in (1e-6, 0.01, 0.02))
    assert [label for _, label in minimal] == list(range(16))
    assert (len(one), len(two)) == (121, 243)
    counts = np.bincount([label for _, label in one])
    assert counts[[1, 4, 15]].tolist() == [1, 26, 38]  # Of 54 bags, 2,658 chairs, 3,835 tables.
    assert set(one.indices) < set(two.indices)
    assert set(one.indices) != set(
        ShapeNetPart(directory, label_fraction=0.01, label_seed=1).indices
    )
    assert len(ShapeNetPart(directory, "val", label_fraction=0.01)) == 16
    assert len(ShapeNetPart(directory, val_fraction=0)) == 16 * 41


def test_invalid_part_ids_raise(tmp_path):
    with h5py.File(write_shapenetpart(tmp_path / "a") / "ply_data_test0.h5", "r+") as shard:
        shard["pid"][1, 0] = 0
    with pytest.raises(ValueError, match=r"Cloud 1 of .*test0.h5 .* Bag, from 4 to 5, got 0"):
        ShapeNetPart(tmp_path / "a", "test")
    directory = write_shapenetpart(tmp_path / "b", "pts")
    write_rows(directory / "02691156/points_label/test0000.seg", [1, 2])
    write_rows(directory / "02773838/points_label/test0001.seg", [0] * 32)
    with pytest.raises(
        ValueError, match=r"test0000.seg must label the 32 .*\n.*from 1 to 2, got 0"
    ):
        ShapeNetPart(directory, "test")
    with pytest.raises(ValueError, match="have no normals"):
        ShapeNetPart(directory, normals=True)


def test_dropping_a_point_drops_its_label(tmp_path):
    directory = write_shapenetpart(tmp_path / "a", "pts", points=4)
    write_rows(
        directory / "02691156/points/test0000.pts", [[0, 0, 0], [np.nan, 0, 0], *np.eye(3)[:2]]
    )
    with pytest.warns(UserWarning, match="dropped 1 points"):
        assert ShapeNetPart(directory, "test")[0][0].part.tolist() == [0, 2, 3]


def test_core13_tests_on_the_last_fifth(tmp_path):
    write_core13(tmp_path, clouds=5)
    heights = {
        split: [(label, 2 * float(cloud.pos[:, 2].max())) for cloud, label in dataset]
        for split in ("train", "test")
        if (dataset := ShapeNetCore13(tmp_path, split, val_fraction=0))
    }
    assert heights["train"] == [(label, height) for label in range(13) for height in (1, 2, 3, 4)]
    assert heights["test"] == [(label, 5) for label in range(13)]


def test_shape_listed_in_two_splits_is_not_trained_on(tmp_path):
    directory = write_shapenetpart(tmp_path / "a", "pts", points=6)
    path = directory / "train_test_split/shuffled_test_file_list.json"
    path.write_text(json.dumps([*json.loads(path.read_text()), "shape_data/02691156/train0000"]))
    assert [len(ShapeNetPart(directory, split)) for split in ("train", "test")] == [31, 17]
