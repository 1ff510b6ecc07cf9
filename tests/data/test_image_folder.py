import shutil

import numpy as np
import pytest
from PIL import Image
from support.datasets import encode_png, encode_tar, write_image_directories_and_tars

from caps_plugins.data import ImageFolder, ImageTar, load_image

SPLITS = ("train", "val", "test")


def write_images(root, **image_ids):
    """Write one image per keyword `split__class=[IDs]`. The green channel is the ID."""
    for key, ids in image_ids.items():
        directory = root.joinpath(*key.split("__"))
        directory.mkdir(parents=True, exist_ok=True)
        for image_id in ids:
            (directory / f"{image_id}.PNG").write_bytes(encode_png(0, image_id))
    return root


def list_samples(dataset):
    return sorted((int(image[1, 0, 0]), label) for image, label in dataset)


def test_class_missing_from_the_test_split_shifts_no_label(tmp_path):
    write_images(tmp_path, train__a=[1], train__b=[2], train__c=[3], val__a=[4], val__c=[5])
    (tmp_path / "train" / ".ipynb_checkpoints").mkdir()
    (tmp_path / "train" / "a" / "._a.png").write_bytes(b"resource fork")
    assert list_samples(ImageFolder(tmp_path)) == [(1, 0), (2, 1), (3, 2)]
    assert list_samples(ImageFolder(tmp_path, "test")) == [(4, 0), (5, 2)]


def test_val_directory_is_used_if_test_exists(tmp_path):
    write_images(tmp_path, train__a=[1, 2], val__a=[3], test__a=[4])
    samples = [list_samples(ImageFolder(tmp_path, split)) for split in SPLITS]
    assert samples == [[(1, 0), (2, 0)], [(3, 0)], [(4, 0)]]


def test_class_without_training_files_raises(tmp_path):
    with pytest.raises(ValueError, match=r"'z' in .* has no training files"):
        ImageFolder(write_images(tmp_path, train__a=[1], test__z=[2]), "test")


def test_copies_in_other_formats_share_a_split_and_new_files_are_all_tested(tmp_path):
    root = write_images(tmp_path / "data", a=range(30))
    for path in list(root.glob("a/*")):
        with Image.open(path) as image:
            image.save(path.with_name(f"copy of {path.stem}.bmp"))
    splits = [set(list_samples(ImageFolder(root, split))) for split in SPLITS]
    assert sum(map(len, splits)) == len(set.union(*splits)) == 30
    heldout = write_images(tmp_path / "heldout", a=range(100, 140))
    assert len(ImageFolder(heldout, "test", dataset_meta=ImageFolder(root).metainfo)) == 40


def test_test_directory_that_copies_all_training_data_is_rejected(tmp_path):
    shutil.copytree(write_images(tmp_path, train__a=[1, 2]) / "train", tmp_path / "test")
    with pytest.warns(UserWarning, match="Training on 2 copies"):
        metainfo = ImageFolder(tmp_path).metainfo
    with pytest.raises(ValueError, match="No test files remain"):
        ImageFolder(tmp_path, "test", dataset_meta=metainfo)


def test_links_are_followed_and_unsupported_files_are_counted(tmp_path):
    root = write_images(tmp_path / "data", test__a=[1])
    (root / "test/a/link").symlink_to(write_images(tmp_path, other=[2]) / "other")
    (root / "test/a/photo.HEIC").touch()
    with pytest.warns(UserWarning, match=r"Skipped 1 files \(1 .heic\)"):
        assert list_samples(ImageFolder(root, "test")) == [(1, 0), (2, 0)]


def test_composed_and_decomposed_names_are_one_class(tmp_path):
    write_images(tmp_path, **{"train__caf\u00e9": [1], "test__cafe\u0301": [2]})
    dataset = ImageFolder(tmp_path, "test")
    assert dataset.classes == ["caf\u00e9"]
    dataset.relabel(["a", "cafe\u0301"])
    assert list_samples(dataset) == [(2, 1)]


@pytest.mark.parametrize("bit_depth", [8, 12, 16])
def test_one_16_bit_range_applies_to_all_splits_and_to_prediction(tmp_path, bit_depth):
    maximum = 2**bit_depth - 1
    for name, value in (("train/a/1", maximum), ("train/b/1", 3), ("test/a/1", maximum // 5)):
        (path := tmp_path / f"{name}.png").parent.mkdir(parents=True)
        Image.fromarray(np.full((2, 2), value, np.uint16)).save(path)
    train = ImageFolder(tmp_path)
    assert (train.metainfo["bit_depth"], train[0][0].unique().tolist()) == (bit_depth, [255])
    for dataset_meta in (None, train.metainfo):
        assert list_samples(ImageFolder(tmp_path, "test", dataset_meta=dataset_meta)) == [(51, 0)]
    assert load_image(path, 1, train.metainfo["bit_depth"]).unique().tolist() == [51]


def test_corrupt_image_is_reported_before_training(tmp_path):
    (write_images(tmp_path, train__a=[1], test__a=[2]) / "test/a/bad.png").write_bytes(b"?")
    with pytest.raises(ValueError, match=r"bad\.png"):
        ImageFolder(tmp_path)


@pytest.mark.parametrize("split", SPLITS)
def test_tars_match_directories(tmp_path, split):
    write_image_directories_and_tars(tmp_path)
    actual, expected = ImageTar(tmp_path, split), ImageFolder(tmp_path, split)
    assert actual.classes == expected.classes == ["a", "b"]
    assert list_samples(actual) == list_samples(expected)


def test_tar_counts_skipped_members_and_ignores_resource_forks(tmp_path):
    members = {"./a/x/1.png": encode_png(0, 1), "b/2.png": encode_png(0, 2)}
    (tmp_path / "val.tar").write_bytes(encode_tar(members | {"b/._2.png": b"", "b/3.heic": b""}))
    with pytest.warns(UserWarning, match="Skipped 1 files"):
        assert list_samples(ImageTar(tmp_path, "test")) == [(1, 0), (2, 1)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (encode_tar({"1.png": encode_png(0)}), "got images at its top level"),
        (encode_tar({"a/1.png": b"?"}), r"val\.tar.a.1\.png"),
        (encode_tar({"a/1.png": bytes(2000)})[:1000], "must be a complete, uncompressed tar"),
    ],
    ids=["no_class", "corrupt_image", "truncated"],
)
def test_invalid_tar_raises(tmp_path, content, message):
    (tmp_path / "val.tar").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        ImageTar(tmp_path, "test")


def test_checkpoint_without_a_record_is_not_tested_on_its_training_directory(tmp_path):
    write_images(tmp_path, train__a=range(20))
    assert len(ImageFolder(tmp_path, dataset_meta={"classes": ["a"]})) == 18
    with pytest.raises(FileNotFoundError, match="has only training files"):
        ImageFolder(tmp_path, "test", dataset_meta={"classes": ["a"]})


@pytest.mark.parametrize("dataset_type", [ImageFolder, ImageTar])
def test_published_split_is_listed_without_decoding(tmp_path, monkeypatch, dataset_type):
    write_image_directories_and_tars(tmp_path)
    expected = {split: list_samples(dataset_type(tmp_path, split)) for split in SPLITS}
    monkeypatch.setattr(dataset_type, "load_by_content", None)
    train, val = (dataset_type(tmp_path, split, published_counts=(6, 6)) for split in SPLITS[:2])
    assert train.metainfo == {"classes": ["a", "b"], "published_counts": [6, 6]}
    assert [label for _, label in val] == [0, 1]
    assert list_samples([*train, *val]) == sorted(expected["train"] + expected["val"])
    for split, samples in (("val", list_samples(val)), ("test", expected["test"])):
        assert list_samples(dataset_type(tmp_path, split, dataset_meta=train.metainfo)) == samples


def test_other_data_than_the_published_is_split_by_content(tmp_path):
    write_images(tmp_path, train__a=[1, 2, 3], val__a=[3])
    with pytest.warns(UserWarning, match="Not training on 1 copies"):
        train = ImageFolder(tmp_path, val_fraction=0, published_counts=(1281167, 50000))
    assert list_samples(train) == [(1, 0), (2, 0)]
    with pytest.warns(UserWarning, match="Not training on 1 copies"):
        resumed = ImageFolder(tmp_path, dataset_meta=train.metainfo, published_counts=(3, 1))
    assert list_samples(resumed) == [(1, 0), (2, 0)]


def test_published_run_reports_changed_data(tmp_path):
    write_images(tmp_path, train__a=[1, 2, 3], val__a=[4])
    metainfo = ImageFolder(tmp_path, published_counts=(3, 1)).metainfo
    write_images(tmp_path, train__a=[5], val__a=[1])
    with pytest.raises(ValueError, match="must have the 3 training images"):
        ImageFolder(tmp_path, dataset_meta=metainfo)
    with pytest.warns(UserWarning, match=r"training images .* are not excluded"):
        ImageFolder(tmp_path, "test", dataset_meta=metainfo)
    with pytest.raises(ValueError, match=r"published_counts must be .* got True"):
        ImageFolder(tmp_path, published_counts=True)
