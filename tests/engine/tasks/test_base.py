"""A task that is defined as one class works with the prediction commands."""

import csv
import json
from itertools import product

import numpy as np
import pytest
import torch
from torch import nn

from caps_plugins import engine
from caps_plugins.cli import main
from caps_plugins.engine.tasks.base import InferenceResult, make_class_results
from caps_plugins.engine.tasks.cloud_task import PointCloudTask
from caps_plugins.registry import MODELS


class ExtentTask(PointCloudTask):
    """Classifies a cloud by its longest axis, and has extra outputs but no parts."""

    def __init__(self):
        super().__init__(nn.Identity())
        self.network.num_classes = 3

    def forward(self, data, mode="tensor"):
        return make_class_results(self.infer({"data": data}).scores, data.y)

    def infer(self, batch, *, parts=False, category=None):
        data = batch["data"]
        clouds = data.pos.split(data.ptr.diff().tolist())
        extent = torch.stack([pos.amax(dim=0) - pos.amin(dim=0) for pos in clouds])
        extras = {"extent": extent, "is_flat": extent[:, 2] == 0}
        return InferenceResult(extent.softmax(dim=1), extent, None, extras, {"dx": data.pos[:, 0]})


@pytest.fixture
def arguments(tmp_path, monkeypatch):
    """Write a checkpoint, its config and two clouds, and return the arguments that name them."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(MODELS.module_dict, "ExtentTask", ExtentTask)
    torch.save({"state_dict": {}, "meta": {"dataset_meta": {"classes": list("xyz")}}}, "model.pth")
    (tmp_path / "config.py").write_text(
        "model = dict(type='ExtentTask')\ntest_dataloader = dict(dataset=dict(type='PointFolder'))"
    )
    np.save("a.npy", list(product([0.0, 1, 3, 4], [0, 0.25, 0.75, 1], [0])))
    np.save("b.npy", list(product([0.0, 1, 2], [0, 1], [0, 1, 5])))
    return ["--config", "config.py", "model.pth", "a.npy", "b.npy"]


def test_extra_outputs_reach_every_output_format(arguments, capsys):
    assert main(["predict", *arguments, "--json", "--parts"]) == 0
    first, second = json.loads(capsys.readouterr().out)
    assert (first["label"], first["extent"], first["is_flat"]) == ("x", [4, 1, 0], True)
    assert (second["label"], second["is_flat"], second["in_distribution"]) == ("z", False, None)
    assert second["dx"] == 6 * [-1] + 6 * [0] + 6 * [1]

    assert main(["predict", *arguments, "--csv"]) == 0
    row = next(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert (json.loads(row["extent"]), row["is_flat"], "dx" in row) == ([4, 1, 0], "true", False)

    assert main(["predict", *arguments]) == 0
    header, *lines = capsys.readouterr().out.splitlines()
    assert [line[header.index("is_flat") :] for line in lines] == ["yes", "no"]


def test_show_plots_a_task_without_parts(arguments):
    (page,) = engine.show("model.pth", "a.npy", "a.html", config="config.py")
    assert '"title": "a.npy: x (0.94)"' in page.read_text()
