from copy import deepcopy

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader
from torch_geometric.data import Data
from torchvision.transforms import Compose, v2

from caps_plugins import data
from caps_plugins.engine.training.device_data import load_to_device


class Samples(data.LabelledDataset):
    def __init__(self, samples, *transforms):
        self.samples = samples
        super().__init__(val_fraction=0, transform=Compose(transforms))

    def load(self, train):
        return list("abc"), np.arange(len(self.samples)) % 3

    def sample(self, index):
        return deepcopy(self.samples[index])


def make_loader(samples, *transforms, batch_size=400):
    collate = data.collate_clouds if isinstance(samples[0], Data) else data.collate_images
    return DataLoader(Samples(samples, *transforms), batch_size, collate_fn=collate)


def load_batches(loader):
    device_data = load_to_device(loader, torch.device("cpu"))
    return [device_data.load_batch(batch) for batch in device_data]


def make_clouds(*sizes):
    return [Data(pos=torch.randn(size, 3), part=torch.arange(size)) for size in sizes]


def test_deterministic_pipeline_equals_the_dataloaders():
    loader = make_loader(make_clouds(*[6] * 7), data.NormalizeSphere(), batch_size=3)
    for actual, expected in zip(load_batches(loader), loader, strict=True):
        assert_close(actual["data"].to_dict(), expected["data"].to_dict())


def test_subsampling_keeps_distinct_points_with_their_labels():
    clouds = make_clouds(5, 30, 9)
    batch = load_batches(make_loader(clouds, data.SubsamplePoints(5)))[0]["data"]
    for cloud, pos, part in zip(clouds, batch.pos.split(5), batch.part.split(5), strict=True):
        assert len(set(part.tolist())) == 5
        assert_close(pos, cloud.pos[part])


def test_fewest_gives_every_count_of_distinct_points():
    loader = make_loader(make_clouds(*[9] * 100), data.SubsamplePoints(6, fewest=3))
    parts = load_batches(loader)[0]["data"].part.split(6)
    assert {len(set(part.tolist())) for part in parts} == {3, 4, 5, 6}


@pytest.mark.parametrize(
    "transform",
    [data.RandomStretch(1.5, 0.3, mirror=True), data.RandomTurn(0.6), data.AddNoise(0.2)],
)
def test_batched_cloud_transform_has_the_same_distribution(transform):
    loader = make_loader([Data(pos=torch.tensor([[1.0, 2, 3]]))] * 1500, transform, batch_size=1500)
    actual, expected = load_batches(loader)[0]["data"].pos, next(iter(loader))["data"].pos
    # The Kolmogorov-Smirnov distance of each axis. Equal distributions exceed 0.07 with p < 0.002.
    distances = (actual[:, None] <= expected).float().mean(0) - (
        expected[:, None] <= expected
    ).float().mean(0)
    assert distances.abs().max() < 0.07


def test_batched_crop_and_flip_give_the_same_set_of_images():
    image = torch.arange(1, 7, dtype=torch.uint8).view(1, 2, 3)
    loader = make_loader(
        [image] * 400, v2.RandomCrop((2, 3), padding=(1, 0, 0, 2)), v2.RandomHorizontalFlip()
    )
    actual, expected = load_batches(loader)[0], next(iter(loader))
    assert_close(actual["images"].unique(dim=0), expected["images"].unique(dim=0))
    assert_close(actual["target"], expected["target"])


@pytest.mark.parametrize(
    ("samples", "transform"),
    [
        (make_clouds(5, 6), data.RandomStretch()),
        (make_clouds(4, 9), data.SubsamplePoints(5)),
        (make_clouds(5, 5), data.AddOutliers(1)),
        ([Data(pos=torch.eye(3), x=torch.eye(3))] * 2, data.RandomTurn(normals="x")),
    ],
)
def test_pipeline_without_a_batch_form_keeps_the_dataloader(samples, transform):
    assert load_to_device(make_loader(samples, transform), torch.device("cpu")) is None
