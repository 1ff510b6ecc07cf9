import pytest
from support.datasets import encode_png, encode_tar, write_webdataset
from torch.utils.data import DataLoader

from caps_plugins.data import WebDatasetImages


def list_image_ids(samples):
    """Check each image against its label, and return the IDs in their green channels."""
    samples = list(iter(samples))
    assert all(image[0, 0, 0] == 20 * label for image, label in samples)
    return [int(image[1, 0, 0]) for image, _ in samples]


@pytest.mark.parametrize("worker_count", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_splits_yield_each_image_once(tmp_path, worker_count):
    write_webdataset(tmp_path)
    for split, bounds in (("test", (37, 44)), ("val", (31, 37)), ("train", (1, 31))):
        dataset = WebDatasetImages(tmp_path, split, val_shards=2)
        context = "fork" if worker_count else None
        loader = DataLoader(
            dataset, None, num_workers=worker_count, multiprocessing_context=context
        )
        image_ids = list_image_ids(loader)
        assert sorted(image_ids) == list(range(*bounds))
    assert image_ids != sorted(image_ids)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(("drop_last", "expected"), [(True, [8] * 7), (False, [4] + [8] * 7)])
def test_workers_yield_the_planned_number_of_batches(tmp_path, drop_last, expected):
    dataset = WebDatasetImages(write_webdataset(tmp_path, train=(31, 9, 20, 1)), val_shards=1)
    dataset.set_batch_size(8)
    loader = DataLoader(
        dataset, 8, num_workers=4, drop_last=drop_last, multiprocessing_context="fork"
    )
    assert sorted(len(labels) for _, labels in loader) == expected
    assert len(loader) == len(expected)


@pytest.mark.parametrize(("split", "counts"), [("train", [4, 4]), ("test", [4, 3])])
def test_processes_read_disjoint_ranges(tmp_path, monkeypatch, split, counts):
    write_webdataset(tmp_path, train=(7, 1, 1, 1))
    monkeypatch.setenv("WORLD_SIZE", "2")
    image_ids = []
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        image_ids.append(set(list_image_ids(WebDatasetImages(tmp_path, split, val_shards=1))))
    assert list(map(len, image_ids)) == counts
    assert not set.intersection(*image_ids)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"1.png": b"?", "1.cls": b"0"}, r"1 in .*0001\.tar"),
        ({"1.png": encode_png(0)}, "has no integer label"),
        ({"1.png": encode_png(0), "1.cls": b"1000"}, "has the label 1000, but num_classes=1000"),
        ({}, "declares 1 samples in .* but it has 0"),
    ],
)
def test_invalid_shard_raises(tmp_path, members, message):
    (write_webdataset(tmp_path) / "validation-0001.tar").write_bytes(encode_tar(members))
    with pytest.raises(ValueError, match=message):
        list_image_ids(WebDatasetImages(tmp_path, "test"))


def test_zero_val_shards_trains_on_every_shard(tmp_path):
    write_webdataset(tmp_path, train=(3, 2))
    assert len(set(list_image_ids(WebDatasetImages(tmp_path, val_shards=0)))) == 5
    with pytest.raises(ValueError, match="val_shards must be from 1 to 1, got 0"):
        WebDatasetImages(tmp_path, "val", val_shards=0)
