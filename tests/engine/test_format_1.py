"""The files in format_1/ were written by release 0.1.0, and so were the expected values."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image
from support.helpers import load_checkpoint

from caps_plugins import engine

pytestmark = pytest.mark.slow
CHECKPOINT_DIRECTORY = Path(__file__).with_name("format_1")


@pytest.fixture(autouse=True)
def write_input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("shards").mkdir()
    Path("shards/shape_names.txt").write_text("wide\ndeep\n")
    labels = np.arange(20) % 2
    clouds = np.random.RandomState(0).randn(20, 32, 3) * (0.1 + np.eye(3)[labels][:, None])
    for split in ("train", "test"):
        with h5py.File(f"shards/ply_data_{split}0.h5", "w") as shard:
            shard.update(data=clouds.astype("f4"), label=labels[:, None].astype("u1"))
    np.save("cloud.npy", clouds[1].astype("f4"))
    Image.fromarray(np.tri(32, dtype=np.uint8) * 200).save("image.png")


@pytest.mark.parametrize(
    ("name", "metrics", "file", "scores"),
    [
        (
            "pointcaps",
            {"accuracy": 50, "class_accuracy": 50, "chamfer_x1000": 173.27946},
            "cloud.npy",
            {"wide": 0.0441103, "deep": 0.0195809},
        ),
        (
            "ncaps",
            {"accuracy": 82.5, "class_accuracy": 82.5},
            "image.png",
            {"disc": 0.996708, "square": 0.142171, "triangle": 2.8056e-4, "cross": 0, "star": 1e-5},
        ),
    ],
)
def test_format_1_checkpoint_reproduces_its_results(name, metrics, file, scores):
    checkpoint = CHECKPOINT_DIRECTORY / f"{name}.pth"
    for model in (checkpoint, engine.export(checkpoint, "exported")):
        data = "shards" if name == "pointcaps" else None
        assert engine.test(model, data=data) == pytest.approx(metrics, rel=1e-4)
        assert engine.Predictor(model)(file).scores == pytest.approx(scores, abs=1e-5)


def test_resume_from_format_1_checkpoint(capsys):
    Path("run").mkdir()
    shutil.copy(CHECKPOINT_DIRECTORY / "pointcaps.pth", "run/epoch_7.pth")
    Path("released.py").write_text(load_checkpoint("run/epoch_7.pth")["meta"]["cfg"])
    engine.train("released.py", work_dir="run", resume=True)
    assert "from epoch 7 to 8" in (output := capsys.readouterr()).out
    assert "metainfo" not in output.err
    assert load_checkpoint("run/epoch_8.pth")["optimizer"]["state"][0]["step"] == 8 * 3
