import h5py
import numpy as np
import pytest
import torch
from support.datasets import write_modelnet, write_off, write_rows
from torch.testing import assert_close

from caps_plugins.data import ModelNet, ModelNetH5, SubsamplePoints, load_cloud

# A top or a seat, and a small upright face: below the table's middle, above the chair's back.
_FLAT = [(-1, -1, 0), (1, -1, 0), (1, 1, 0), (-1, 1, 0)]
SHAPES = {
    "chair": [*_FLAT, (-1, 1, 0), (1, 1, 0), (0, 1, 3)],  # ModelNet's backs are at +y.
    "night_stand": [*_FLAT, (0, 0, 0), (1, 0, 0), (0, 0, 1)],
    "table": [*_FLAT, (-0.5, 0, 0), (0.5, 0, 0), (0, 0, -2)],
}
AXIS_MAPS = {
    "z": np.eye(3),
    "swapped": np.eye(3)[[0, 2, 1]],
    "rotated": np.array([[1, 0, 0], [0, 0, -1], [0, 1, 0]]),
}


@pytest.fixture
def meshes(tmp_path):
    for name, vertices in SHAPES.items():
        for index, split in enumerate(("train", "train", "test")):
            path = tmp_path / "ModelNet10" / name / split / f"{name}_{index}.off"
            write_off(path, (index + 1) * np.array(vertices), [(0, 1, 2), (0, 2, 3), (4, 5, 6)])
    return ModelNet(tmp_path, "test", name="modelnet10", normals=True, points=200)


def write_shards(directory, meshes, axis_map):
    directory.mkdir()
    with h5py.File(directory / "ply_data_test0.h5", "w") as shard:
        shard["data"] = [7 + cloud.pos.numpy() @ AXIS_MAPS[axis_map] for cloud, _ in meshes]
        shard["normal"] = [cloud.x.numpy() @ AXIS_MAPS[axis_map] for cloud, _ in meshes]
        shard["label"] = meshes.labels
    (directory / "shape_names.txt").write_text("\n".join(meshes.classes))
    return directory


def write_text(directory, meshes):
    for cloud, label in meshes:
        name = meshes.classes[label]
        rows = np.hstack([v.numpy() @ AXIS_MAPS["swapped"] for v in (cloud.pos, cloud.x)])
        write_rows(directory / name / f"{name}_0003.txt", rows, ",")
    for count, names in ((10, ["table"]), (40, meshes.classes)):
        (directory / f"modelnet{count}_shape_names.txt").write_text("\n".join(names))
        (directory / f"modelnet{count}_test.txt").write_text("".join(f"{n}_0003\n" for n in names))
    return directory


def assert_datasets_equal(actual, expected):
    assert actual.classes == expected.classes
    for (cloud, label), (expected_cloud, expected_label) in zip(actual, expected, strict=True):
        assert label == expected_label
        assert_close(cloud.to_dict(), expected_cloud.to_dict())


def test_meshes_use_the_split_directories(meshes):
    assert (meshes.classes, meshes.labels.tolist()) == (list(SHAPES), [0, 1, 2])
    train = ModelNet(meshes.root, val_fraction=0)
    widths = [round(float(np.ptp(cloud.pos[:, 0].numpy()))) for cloud, _ in train]
    assert widths == [2, 4] * 3


@pytest.mark.parametrize("axis_map", AXIS_MAPS)
def test_shards_on_any_axes_match_meshes(meshes, tmp_path, axis_map):
    shards = ModelNet(write_shards(tmp_path / "copy", meshes, axis_map), "test", normals=True)
    assert_datasets_equal(shards, meshes)
    assert shards.metainfo["reading"]["up"] == ("z" if axis_map == "z" else "y")


def test_text_layout_matches_meshes_and_load_cloud(meshes, tmp_path):
    directory = write_text(tmp_path / "modelnet40_normal_resampled", meshes)
    text = ModelNet(tmp_path, "test", name="modelnet40", normals=True)
    assert_datasets_equal(text, meshes)
    loaded = load_cloud(directory / "chair" / "chair_0003.txt", **text.metainfo["reading"])
    assert_close(loaded.to_dict(), text[0][0].to_dict())
    assert ModelNet(directory, "test", name="modelnet10").classes == ["table"]
    assert ModelNet(directory, "test").classes == meshes.classes


@pytest.mark.parametrize(
    ("list_text", "message"),
    [("Shapes\ntable_0003", "lists 'Shapes'"), ("table_9", r"table_9.txt is missing")],
)
def test_invalid_shape_list_raises(meshes, tmp_path, list_text, message):
    directory = write_text(tmp_path / "text", meshes)
    (directory / "modelnet40_test.txt").write_text(list_text)
    with pytest.raises(ValueError, match=message):
        ModelNet(directory, "test")


def test_contradicted_or_unknown_up_axis_is_reported(meshes, tmp_path):
    with pytest.raises(ValueError, match=r"up='y', but the tables in .* have the up axis z"):
        ModelNet(meshes.root, "test", up="y")
    with pytest.raises(ValueError, match="ModelNetH5 reads HDF5 shards"):
        ModelNetH5(meshes.root, "test")
    with pytest.warns(UserWarning, match="no upright tables"):
        assert ModelNet(write_modelnet(tmp_path / "own")).up == "z"
    assert ModelNet(write_modelnet(tmp_path / "modelnet40_ply_hdf5_2048")).up == "y"


def test_modelnet_h5_returns_every_kth_point_as_stored(meshes, tmp_path):
    directory = write_shards(tmp_path / "copy", meshes, "swapped")
    cloud, _ = ModelNetH5(directory, "test", transform=SubsamplePoints(50, random=False))[1]
    with h5py.File(directory / "ply_data_test0.h5") as shard:
        assert torch.equal(cloud.pos, torch.tensor(shard["data"][1, ::4]).float())
