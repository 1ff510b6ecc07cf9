import json
import shutil
from zlib import crc32

import numpy as np
import pytest
import torch
from support.datasets import write_off, write_point_folder, write_rows

from caps_plugins import cli
from caps_plugins.data import PointFolder, add_dataset_meta, load_cloud

SPLITS = ("train", "val", "test")


def list_files(root, split, **options):
    dataset = PointFolder(root, split, **options)
    return {dataset.files[index].path.relative_to(root).as_posix() for index in dataset.indices}


def list_splits(root, **options):
    return [list_files(root, split, **options) for split in SPLITS]


def make_points(key):
    return np.random.default_rng(crc32(key.encode())).normal(size=(16, 3))


def write_clouds(root, *paths):
    for path in paths:
        write_rows(root / path, make_points(path))
    return root


def assert_partition(splits, get_key, key_count):
    keys = [set(map(get_key, paths)) for paths in splits]
    assert len(set.union(*keys)) == sum(map(len, keys)) == key_count


def test_splits_are_stable_under_moving_renaming_and_adding(tmp_path):
    root = write_clouds(tmp_path / "a", *(f"a/{index}.xyz" for index in range(60)))
    before = list_splits(root)
    assert_partition(before, str, 60)
    assert 6 <= len(before[2]) <= 18
    root = root.rename(tmp_path / "b")
    (root / "a").rename(root / "c")
    for path in list(root.glob("c/*")):
        path.rename(path.with_stem(f"old{path.stem}"))
    write_clouds(root, *(f"{name}/{index}.xyz" for name in "cd" for index in range(20)))
    after = [{p.replace("c/old", "a/") for p in paths if "old" in p} for paths in list_splits(root)]
    assert after == before


def test_copies_in_any_name_format_order_and_origin_share_a_split(tmp_path):
    for index in range(20):
        pos = make_points(str(index))
        write_rows(tmp_path / f"a/{index}_.xyz", pos)
        write_rows(tmp_path / f"a/{index}_ (1).xyz", pos.round(4))
        write_rows(tmp_path / f"a/{index}_shifted.txt", pos[::-1] + 5e6)
        write_off(tmp_path / f"a/{index}_mesh.off", [*pos, *pos[:5]], [(0, 1, 2)])
        np.save(tmp_path / f"a/{index}_float32.npy", pos.astype("f4"))
    splits = list_splits(tmp_path)
    assert_partition(splits, lambda path: path.split("_")[0], 20)
    assert sum(map(len, splits)) == 100


@pytest.mark.parametrize(
    "templates",
    [
        ("a/{}_.xyz", "a/{}_.txt"),
        ("a/xyz/{}_.xyz", "a/txt/{}_.txt"),
        ("a/{}_/model.xyz", "a/{}_/views/front.xyz"),
        ("a/scans/{}_/1.xyz", "a/scans/{}_/2.xyz"),
    ],
)
def test_files_of_one_object_share_a_split(tmp_path, templates):
    write_clouds(tmp_path, *(form.format(index) for index in range(12) for form in templates))
    assert_partition(list_splits(tmp_path), lambda p: p.split("_")[0].rpartition("/")[2], 12)


def test_subdirectory_with_most_of_a_class_is_not_held_out(tmp_path):
    bulk = {f"{name}/bulk/{index}.xyz" for name in "abcdefgh" for index in range(4)}
    write_clouds(tmp_path, *bulk, *(f"{name}/single.xyz" for name in "abcdefgh"))
    assert list_files(tmp_path, "train") == bulk


@pytest.mark.parametrize(
    ("name", "matrix"),
    [
        ("pose.txt", [[0, -1, 0, 5], [1, 0, 0, 6], [0, 0, 1, 7], [0, 0, 0, 1]]),
        ("camera.csv", [[0, -1, 0, 5], [1, 0, 0, 6], [0, 0, 1, 7]]),
        ("kitti.txt", [[0, -1, 0, 5, 1, 0, 0, 6, 0, 0, 1, 7]]),
        ("K.txt", [[500, 0, 320], [0, 500, 240], [0, 0, 1]]),
    ],
)
def test_camera_matrices_are_not_clouds(tmp_path, name, matrix):
    for index in range(4):
        write_clouds(tmp_path, f"a/{index}/model.xyz")
        write_rows(tmp_path / f"a/{index}/{name}", matrix, "," if "csv" in name else " ")
    with pytest.warns(UserWarning, match=f"Skipped 4 files .*{name}"):
        paths = list_files(tmp_path, "train") | list_files(tmp_path, "test")
    assert paths == {f"a/{index}/model.xyz" for index in range(4)}


def test_recorded_split_survives_changes_and_scores_all_new_files(tmp_path):
    root = write_clouds(tmp_path / "data", *(f"a/{index}.xyz" for index in range(12)))
    train, val, test = list_splits(root)
    metainfo = PointFolder(root).metainfo
    options = add_dataset_meta({}, PointFolder, json.loads(json.dumps(metainfo)))
    new_paths = {f"a/new{index}.xyz" for index in range(40)}
    assert (
        list_files(write_clouds(tmp_path / "heldout", *new_paths), "test", **options) == new_paths
    )

    write_clouds(root, *new_paths)
    shutil.copy(root / min(train), root / "a/copy.xyz")
    assert list_files(root, "test", **options) == test | new_paths
    resumed = PointFolder(root, val_fraction=0.5, **options)
    assert train <= list_files(root, "train", val_fraction=0.5, **options)
    assert val <= list_files(root, "val", val_fraction=0.5, **options)
    remaining = list_files(root, "test", dataset_meta=resumed.metainfo)
    assert test <= remaining
    assert len(remaining) + len(resumed.labels) == 53

    for path in remaining:
        (root / path).unlink()
    with pytest.raises(ValueError, match="No test files remain"):
        PointFolder(root, "test", dataset_meta=resumed.metainfo)


def test_copies_across_split_directories_do_not_leak(tmp_path):
    write_clouds(tmp_path, *(f"train/a/{index}.xyz" for index in range(3)), "test/a/0.xyz")
    metainfo = PointFolder(tmp_path).metainfo
    shutil.copy(tmp_path / "train/a/1.xyz", tmp_path / "test/a/copy.xyz")
    with pytest.warns(UserWarning, match="Not training on 1 copies"):
        assert list_files(tmp_path, "train") == {"train/a/0.xyz", "train/a/2.xyz"}
    with pytest.warns(UserWarning, match="Not evaluating on 1 files"):
        assert list_files(tmp_path, "test", dataset_meta=metainfo) == {"test/a/0.xyz"}


def test_checkpoint_without_a_record_keeps_its_split_by_name(tmp_path):
    write_clouds(tmp_path, *(f"a/{index}.xyz" for index in range(20)))
    with pytest.warns(UserWarning, match="no split record"):
        _, val, test = list_splits(tmp_path, dataset_meta={"classes": ["a"]})
    assert (val, test) == (
        {"a/19.xyz"},
        {"a/15.xyz", "a/11.xyz", "a/16.xyz", "a/5.xyz", "a/9.xyz", "a/14.xyz", "a/0.xyz"},
    )


@pytest.mark.parametrize("template", ["{split}/{name}/x/1.xyz", "{name}/{split}/1.XYZ"])
@pytest.mark.parametrize("directories", [("train", "test"), ("Train", "val"), SPLITS])
def test_directories_declare_the_splits(tmp_path, template, directories):
    paths = {s: {template.format(split=s, name=n) for n in ("car", "train")} for s in directories}
    write_clouds(tmp_path, *set.union(*paths.values()))
    splits = SPLITS if len(directories) == 3 else SPLITS[::2]
    for split, directory in zip(splits, directories, strict=True):
        assert list_files(tmp_path, split) == paths[directory]
        assert PointFolder(tmp_path, split).classes == ["car", "train"]


def test_system_files_are_ignored_and_other_files_are_counted(tmp_path):
    expected = list_files(write_point_folder(tmp_path), "train")
    for path in (
        *("flat/._0.xyz", "flat/README.txt", "flat/Thumbs.db", "flat/~$a.csv", "loose.xyz"),
        *("__MACOSX/flat/0.xyz", "work_dirs/run/a.csv", "other/a.rcp", "tall/a.rcp"),
    ):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text("no points")
    (tmp_path / "flat" / "loop").symlink_to(tmp_path)
    with pytest.warns(UserWarning, match=r"Skipped 3 files \(2 .rcp, 1 .xyz\)"):
        assert list_files(tmp_path, "train") == expected


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["1.xyz"], "must contain a subdirectory of point files"),
        (["train/a/1.xyz", "b/1.xyz"], r"b.1.xyz is in none of them"),
        (["train/chair/1.xyz", "test/Chair/1.xyz"], "'Chair' in .* has no training files"),
    ],
)
def test_invalid_layout_raises(tmp_path, paths, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        PointFolder(write_clouds(tmp_path, *paths))


def test_one_error_lists_all_unreadable_files(tmp_path):
    write_point_folder(tmp_path / "train")
    (tmp_path / "train/flat/truncated.ply").write_text("ply\nformat")
    (tmp_path / "train/tall/empty.xyz").touch()
    with pytest.raises(ValueError, match=r"2 of 8 files .*\n.*truncated.ply.*\n.*empty.xyz"):
        PointFolder(tmp_path)


def test_scan_subsampling_matches_load_cloud(tmp_path):
    path = write_rows(tmp_path / "a" / "1.xyz", 5e6 + np.random.default_rng(0).random((999, 3)))
    dataset = PointFolder(tmp_path, points=10, up="y")
    assert dataset[0][0].pos.shape == (10, 3)
    assert torch.equal(dataset[0][0].pos, load_cloud(path, **dataset.metainfo["reading"]).pos)


@pytest.mark.slow
def test_three_files_a_class_train_and_test(tmp_path, capsys):
    data, run = write_point_folder(tmp_path / "scans"), str(tmp_path / "run")
    options = ["default_hooks.checkpoint.interval=60", "model.network.num_points=32"]
    arguments = ["--data", str(data), "--work-dir", run, "--cfg-options", *options]
    assert not cli.main(["train", "pointcaps_folder", *arguments])
    capsys.readouterr()
    assert not cli.main(["test", run, "--json"])
    assert json.loads(capsys.readouterr().out)["accuracy"] == 100
