import json
import shutil

import numpy as np
import pytest
from PIL import Image
from support.datasets import write_point_folder

from caps_plugins import engine
from caps_plugins.cli import main

pytestmark = pytest.mark.slow


def test_mislabeled_file_appears_in_its_class_row_and_confusion_cell(image_run, tmp_path, capsys):
    data = shutil.copytree(image_run.parent / "data", tmp_path / "data")
    (data / "test" / "red" / "0.png").rename(data / "test" / "green" / "is_red.png")
    report = engine.evaluate(image_run, data=data)
    assert (report.names, report.confusion.tolist()) == (["green", "red"], [[3, 1], [0, 2]])
    assert engine.test(image_run, data=data, topk=2)["accuracy_top2"] == 100
    assert report.per_class == {
        "green": {"samples": 4, "accuracy": 75},
        "red": {"samples": 2, "accuracy": 100},
    }

    run = shutil.copytree(image_run, tmp_path / "run")
    assert main(["test", str(run), "--data", str(data), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {
        "accuracy": pytest.approx(500 / 6),
        "class_accuracy": 87.5,
        "per_class": report.per_class,
    }
    assert not (run / "confusion.png").exists()
    assert main(["test", str(run)]) == 0
    first_figure = (run / "confusion.png").read_bytes()
    assert main(["test", str(run), "--data", str(data)]) == 0  # It needs no --overwrite.
    assert (run / "confusion.png").read_bytes() != first_figure
    assert len(Image.open(run / "confusion.png").getcolors(2**20)) > 100


def test_segmenter_report_has_category_iou_and_part_confusion(segmenter_run):
    report = engine.evaluate(segmenter_run)
    ious = [row["instance_miou"] for row in report.per_class.values()]
    assert np.mean(ious) == pytest.approx(report.metrics["class_miou"])
    assert (len(set(ious)) > 1, report.names[4], report.confusion.sum()) == (
        True,
        "4 Bag handle",
        16 * 32,
    )
    assert 100 * report.confusion.trace() / (16 * 32) == pytest.approx(report.metrics["accuracy"])


def test_default_figure_does_not_replace_a_user_file(cloud_run, tmp_path, capsys):
    run = shutil.copytree(cloud_run, tmp_path / "run")
    (run / "confusion.png").write_text("user data")
    with pytest.warns(UserWarning, match="was not saved.*Pass --overwrite"):
        assert main(["test", str(run)]) == 0
    assert (run / "confusion.png").read_text() == "user data"
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "accuracy: 100.00"
    assert lines[-3].split() == ["class", "samples", "accuracy", "chamfer_x1000"]


def test_topk_is_rejected_for_a_segmenter(segmenter_run):
    with pytest.raises(ValueError, match="topk needs Accuracy in test_evaluator, got PartIoU"):
        engine.test(segmenter_run, topk=5)


def test_evaluating_an_export_writes_only_the_requested_figure(image_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export = engine.export(image_run, "export")
    command = ["test", "export", "--data", str(image_run.parent / "data")]
    assert (main(command), main([*command, "--json"])) == (0, 0)
    assert set(tmp_path.rglob("*")) == {
        export,
        export / "config.json",
        export / "model.safetensors",
    }

    (figure := tmp_path / "keep.png").write_text("user data")
    assert main([*command, "--out", "keep.png"]) == 1
    assert figure.read_text() == "user data"
    assert main([*command, "--out", "keep.png", "--overwrite"]) == 0
    assert Image.open(figure).format == "PNG"


def test_evaluation_follows_the_recorded_split(cloud_run, tmp_path):
    def count_samples(data):
        return engine.evaluate(cloud_run, data=data).confusion.sum()

    copy = shutil.copytree(cloud_run.parent / "data", tmp_path / "copy")
    for index, file in enumerate(sorted(copy.glob("*/*"), reverse=True)):
        file.rename(file.with_stem(f"renamed{'x' * index}"))
    assert count_samples(copy) == count_samples(None) < 20
    write_point_folder(tmp_path / "new", ("=flat", "tall"), clouds=20, points=100, seed=1)
    assert count_samples(tmp_path / "new") == 40
