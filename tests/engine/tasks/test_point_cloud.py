import math

import pytest
import torch
from torch import nn
from torch_geometric.data import Data

from caps_plugins.data import collate_clouds
from caps_plugins.engine.evaluation.metrics import PartIoU
from caps_plugins.engine.tasks.point_cloud import PointSegmenter, compute_chamfer_distances
from caps_plugins.losses import MarginLoss
from caps_plugins.models.segmentation import PartMask, SegmentationOutput


class IdentityNetwork(nn.Module):
    """Returns `x` as the logits, and predicts class 1 for every cloud."""

    def __init__(self):
        super().__init__()
        self.mask = PartMask([3, 2])

    def forward(self, x, pos, batch, dim_size, *, category):
        scores = torch.tensor([0.1, 0.9]).expand(dim_size, 2)
        logits = self.mask(x, self.mask.select_category(scores, category), batch)
        return SegmentationOutput(logits, scores, scores)


def make_batch(*rows):
    """Build a batch from (category, predicted parts, target parts) rows."""
    clouds = [
        (
            Data(
                x=torch.eye(5)[predicted],
                pos=torch.zeros(len(target), 3),
                part=torch.tensor(target),
            ),
            category,
        )
        for category, predicted, target in rows
    ]
    return collate_clouds(clouds)["data"]


def test_part_iou_matches_worked_example():
    data = make_batch(
        (0, [0, 0, 1, 1], [0, 1, 1, 1]),  # 1/2, 2/3, and 1 for the absent part
        (0, [2, 2], [0, 0]),  # 0, 1, 0
        (1, [3, 4, 4], [3, 4, 4]),
    )
    metric = PartIoU()
    metric.dataset_meta = {"parts_per_class": [3, 2]}
    metric.process(None, PointSegmenter(IdentityNetwork())(data, mode="predict"))
    first_iou, second_iou = 13 / 18, 1 / 3
    assert metric.evaluate(3) == pytest.approx(
        {
            "accuracy": 100 * 6 / 9,
            "instance_miou": 100 * (first_iou + second_iou + 1) / 3,
            "class_miou": 100 * ((first_iou + second_iou) / 2 + 1) / 2,
        }
    )


def test_part_loss_ignores_parts_of_other_categories():
    model = PointSegmenter(IdentityNetwork(), MarginLoss(), class_weight=2, label_smoothing=0.2)
    data = make_batch((0, [1], [1]))
    data.x.requires_grad_()
    losses = model(data, mode="loss")
    assert losses["loss_parts"].item() == pytest.approx(math.log(math.e + 2) - 0.8 - 0.2 / 3)
    assert losses["loss_class"].item() == pytest.approx(2 * 1.5 * 0.8**2)
    losses["loss_parts"].backward()
    assert (data.x.grad[0] != 0).tolist() == [True, True, True, False, False]


def test_infer_uses_explicit_category_or_predicted_class():
    model, data = PointSegmenter(IdentityNetwork()), make_batch((0, [2, 4], [0, 0]))
    assert model.infer({"data": data}).parts.tolist() == [3, 4]
    assert model.infer({"data": data}, category=torch.tensor([0])).parts.tolist() == [2, 0]
    with pytest.raises(ValueError, match="class IDs from 0 to 1, got 2"):
        model.infer({"data": data}, category=torch.tensor([2]))


@pytest.mark.slow
def test_chamfer_distances_ignore_padding():
    pos = torch.tensor([[3.0, 0, 0], [0, 4, 0], [0, 2, 0]])
    distances = compute_chamfer_distances(torch.zeros(2, 1, 3), pos, torch.tensor([0, 1, 1]))
    assert distances.tolist() == pytest.approx([9 + 9, 4 + (16 + 4) / 2])
