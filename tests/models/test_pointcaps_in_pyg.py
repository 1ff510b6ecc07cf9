"""The point networks with PyG's datasets, loader, transforms and containers."""

import numpy as np
import pytest
import torch
import trimesh
from support.datasets import write_off, write_shapenetpart
from torch.nn.functional import cross_entropy
from torch_geometric import transforms
from torch_geometric.datasets import ModelNet, ShapeNet
from torch_geometric.loader import DataLoader
from torch_geometric.nn import Sequential

from caps_plugins import PointCapsBackbone
from caps_plugins.layers import CapsuleBatchNorm, CapsuleLinear
from caps_plugins.losses import MarginLoss
from caps_plugins.models.pointcaps_segmenters import PointCapsSegmenter

SMALL_OPTIONS = dict(parts=8, stem_dim=16, entity_dim=8)


@pytest.fixture(autouse=True)
def _forbid_downloads(monkeypatch):
    for dataset in (ModelNet, ShapeNet):
        monkeypatch.setattr(dataset, "download", lambda _: pytest.fail("A raw file is missing."))


def fit_model(model, dataset, loss, steps):
    optimizer = torch.optim.Adam(model.parameters(), 2e-2)
    loader = DataLoader(dataset, batch_size=len(dataset), shuffle=True)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(next(iter(loader))).backward()
        optimizer.step()
    return next(iter(loader))


@pytest.mark.slow
def test_modelnet_with_normals_in_a_sequential(tmp_path):
    names = "bathtub bed chair desk dresser monitor night_stand sofa table toilet".split()  # noqa: SIM905
    for index, name in enumerate(names):
        box = trimesh.creation.box(np.array([1, 2, 4, 8])[[index % 4, index // 4, 1]])
        for split in ("train", "test"):
            write_off(tmp_path / "raw" / name / split / f"{name}_1.off", box.vertices, box.faces)
    dataset = ModelNet(
        str(tmp_path),
        pre_transform=transforms.Compose(
            [transforms.NormalizeScale(), transforms.SamplePoints(64, include_normals=True)]
        ),
        transform=transforms.RandomJitter(0.01),
    )
    model = Sequential(
        "x, pos, batch",
        [
            (
                PointCapsBackbone(3, reference_points=64, **SMALL_OPTIONS),
                "x, pos, batch -> capsules",
            ),
            CapsuleBatchNorm(16, 16),
            CapsuleLinear(16, 16, 10, 8),
        ],
    )

    def compute_scores(data):
        return model(data.normal, data.pos, data.batch).activation

    data = fit_model(model, dataset, lambda data: MarginLoss()(compute_scores(data), data.y), 20)
    assert torch.equal(compute_scores(data).argmax(dim=1), data.y)
    model.reset_parameters()
    assert (compute_scores(data).argmax(dim=1) == data.y).sum() < 5


@pytest.mark.slow
def test_shapenet_with_normals(tmp_path):
    write_shapenetpart(tmp_path / "raw", "text", train=1)
    dataset = ShapeNet(str(tmp_path), split="train", transform=transforms.Center())
    counts = list(map(len, ShapeNet.seg_classes.values()))
    model = PointCapsSegmenter(counts, 3, num_points=32, width=32, **SMALL_OPTIONS)

    def compute_logits(data):
        return model(data.x, data.pos, data.batch, category=data.category).logits

    data = fit_model(model, dataset, lambda data: cross_entropy(compute_logits(data), data.y), 30)
    assert torch.equal(compute_logits(data).isfinite(), dataset.y_mask[data.category[data.batch]])
    assert (compute_logits(data).argmax(dim=1) == data.y).float().mean() > 0.9
