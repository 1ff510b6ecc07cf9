"""The commands, from labeled scans to labeled copies."""

import json
import re

import laspy
import numpy as np
import pytest
import torch
from support.scenes import (
    GROUND,
    NOISE,
    ROOF,
    TINY_SCENE_OPTIONS,
    TREE,
    generate_scene,
    write_scene,
    write_scene_folder,
)
from support.training import NO_CURVES
from torch.nn.functional import cross_entropy
from torch_geometric.data import Batch, Data

from caps_plugins import engine
from caps_plugins.cli import main
from caps_plugins.data.scenes.reading import ScanSource
from caps_plugins.engine.evaluation.metrics import SceneIoU
from caps_plugins.io import read_points
from caps_plugins.progress import create_progress_bar, show_progress

pytestmark = pytest.mark.slow


def run_command(*arguments):
    return main(list(map(str, arguments)))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scenes")
    data, config = write_scene_folder(directory / "data"), directory / "config.py"
    engine.load_config("pointcaps_scenes", options=TINY_SCENE_OPTIONS | NO_CURVES).dump(config)
    options = "--data", data, "--work-dir", directory / "run", "--ignore-label", NOISE
    assert run_command("train", config, *options, "--debug") == 0
    return directory / "run"


def test_metrics_equal_those_of_the_labeled_file(run, tmp_path, capsys):
    assert run_command("test", run, "--json", "--out", tmp_path / "confusion.png") == 0
    report = json.loads(capsys.readouterr().out)
    (path,) = engine.label_scans(run, run.parent / "data" / "test", tmp_path)
    las = laspy.read(path)
    actual, predicted = np.array(las.classification)[5:], np.array(las.prediction)[5:]
    pairs = [(actual == label, predicted == label) for label in (GROUND, TREE, ROOF)]
    ious = [100 * (a & b).sum() / (a | b).sum() for a, b in pairs]
    assert list(report["per_class"]) == ["2 ground", "5 high vegetation", "40"]
    assert [row["iou"] for row in report["per_class"].values()] == pytest.approx(ious)
    assert report["miou"] == pytest.approx(np.mean(ious))
    assert report["miou"] > 90
    assert (tmp_path / "confusion.png").is_file()


def test_miou_omits_absent_classes():
    results = [np.array([[3, 1, 0], [0, 0, 0], [0, 0, 0]]), np.array([[0] * 3, [0, 2, 2], [0] * 3])]
    assert SceneIoU().compute_metrics(results) == {"miou": (75 + 40) / 2, "accuracy": 62.5}


def test_losses_weight_rare_classes_and_skip_ignored_points(run):
    task, logits, target = engine.load_model(run), torch.randn(50, 3), torch.arange(50) % 4 - 1
    counts = torch.tensor(task.schema.class_counts)
    expected = cross_entropy(logits, target, (counts.max() / counts) ** 0.25, ignore_index=-1)
    torch.testing.assert_close(task._compute_losses(logits, target)["loss_labels"], expected)
    correct_logits = 100.0 * (target[:, None] == torch.arange(3))
    assert task._compute_losses(correct_logits, target)["loss_iou"] == 0
    assert sum(task._compute_losses(logits, torch.full((50,), -1)).values()) == 0


def test_each_head_has_its_own_loss(run):
    task, target = engine.load_model(run), torch.arange(300) % 3
    tile = Data(x=torch.randn(300, task.network.in_channels), pos=torch.randn(300, 3), y=target)
    data = Batch.from_data_list([tile])
    with_context, without_context = task.network.compute_head_logits(tile.x, tile.pos)
    torch.testing.assert_close(task(data), (2 * with_context + without_context) / 3)
    expected = sum(
        cross_entropy(logits, target, task.class_weights)
        for logits in (with_context, without_context)
    )
    torch.testing.assert_close(task(data, mode="loss")["loss_labels"], expected)


def test_confidence_is_the_probability_of_the_predicted_class(run, tmp_path):
    write_scene(tmp_path / "a.npy", 9)
    task = engine.load_model(run)
    for head in (task.network.head, task.network.point_head):
        head[-1].weight.data.zero_()
        head[-1].bias.data = torch.tensor([0.1, 0.7, 0.2]).log()
    indices, confidence = task.segment(ScanSource(tmp_path / "a.npy").read(task.schema.attributes))
    assert set(indices) == {1}
    np.testing.assert_allclose(confidence, 0.7, rtol=1e-5)


def test_copies_keep_their_names_formats_and_fields(run, tmp_path):
    names = ["a.laz", "b.csv", "site/a.laz", "site/c.npy"]
    for name in names:
        write_scene(tmp_path / "new" / name, 9, classification=None)
    (tmp_path / "new" / "classes.txt").write_text("2 ground")
    labels = generate_scene(9)[1]
    contents = [(tmp_path / "new" / name).read_bytes() for name in names]
    assert run_command("predict", run, tmp_path / "new", "--out", tmp_path / "out") == 0
    assert contents == [(tmp_path / "new" / name).read_bytes() for name in names]
    for name in names:
        source, copy = (
            read_points(tmp_path / d / name, fields=True).fields for d in ("new", "out")
        )
        assert (copy.pop("prediction") == labels).mean() > 0.95
        expected = engine.Predictor(run)(tmp_path / "new" / name).extras["confidence"]
        np.testing.assert_allclose(copy.pop("confidence"), expected, rtol=1e-6)
        np.testing.assert_equal(copy, source)
    assert laspy.read(tmp_path / "out/a.laz").vlrs[0].string == 'PROJCS["Lambert-93"]'


def test_invalid_points_get_an_unused_label(run, tmp_path):
    write_scene(tmp_path / "a.npy", 9)
    table = np.load(tmp_path / "a.npy")
    table["z"][10] = np.nan
    np.save(tmp_path / "a.npy", table)
    np.save(tmp_path / "one.npy", table[:1])
    copy, single = map(np.load, engine.label_scans(run, tmp_path, tmp_path / "out"))
    assert (copy["prediction"][10], copy["confidence"][10], len(single)) == (0, 0, 1)
    assert (copy["prediction"] == table["classification"]).mean() > 0.95


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("a.csv", {"intensity": None}, "needs the field 'intensity', which the file does not have"),
        ("a.laz", {"intensity": None}, "needs the field 'intensity', which is 0 for every point"),
        ("a.npy", dict(zip("xyz", 100 * generate_scene(0)[0].T, strict=True)), "to the unit of"),
    ],
)
def test_unusable_file_gives_one_line_and_others_are_labeled(
    run, tmp_path, capsys, name, fields, message
):
    write_scene(tmp_path / name, 0, **fields)
    write_scene(tmp_path / "b.laz", 0)
    assert run_command("predict", run, tmp_path, "--out", tmp_path / "out") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"caps: error: {tmp_path / name}: ")
    assert message in line
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["b.laz"]


def test_inputs_and_earlier_outputs_are_not_replaced(run, tmp_path):
    paths = [tmp_path / directory / "a.laz" for directory in ("one", "two")]
    for path in paths:
        write_scene(path, 0)
    with pytest.raises(ValueError, match="is an input file"):
        engine.label_scans(run, paths[0].parent, paths[0].parent, overwrite=True)
    with pytest.raises(ValueError, match="would both be written"):
        engine.label_scans(run, paths, tmp_path / "out")
    out = tmp_path / "one" / "out"
    assert engine.label_scans(run, out.parent, out) == [out / "a.laz"]
    (failure,) = engine.label_scans(run, out.parent, out)
    assert isinstance(failure.error, FileExistsError)
    assert engine.label_scans(run, out.parent, out, overwrite=True) == [out / "a.laz"]
    with pytest.raises(ValueError, match="needs a scene model"):
        engine.label_scans("pointcapsv2_modelnet40", paths[0], out)


def test_unknown_test_labels_are_reported(run, tmp_path):
    labels = np.where(np.arange(3000) < 1000, 99, generate_scene(0)[1])
    write_scene(tmp_path / "test" / "a.csv", 0, classification=None, truth=labels)
    options = {"test_dataloader.dataset.label_field": "truth"}
    with pytest.warns(UserWarning, match=r"labels \[99\] are not in the training data"):
        assert engine.evaluate(run, data=tmp_path, options=options).confusion.sum() == 2000


def test_export_and_trusted_config_predict_like_the_run(run, tmp_path):
    labels = write_scene(tmp_path / "a.laz", 9)
    expected = engine.Predictor(run)(tmp_path / "a.laz")
    assert (expected.parts == labels).mean() > 0.95
    assert expected.scores["40"] == pytest.approx((expected.parts == ROOF).mean())
    export = engine.export(run, tmp_path / "export")
    for predictor in (engine.Predictor(export), engine.Predictor(run, config=run / "config.py")):
        confidence = predictor(tmp_path / "a.laz").extras["confidence"]
        np.testing.assert_array_equal(confidence, expected.extras["confidence"])
    with pytest.raises(ValueError, match="no ONNX graph"):
        engine.export(run, tmp_path / "model.onnx")


def read_legend(path):
    return dict(json.loads(re.search(r'json">(.*?)</script', path.read_text())[1])["legend"])


def test_show_has_a_legend_in_the_colors_of_the_points(run, tmp_path):
    labels = write_scene(tmp_path / "a.laz", 9)
    _, page, cloud = engine.show(run, tmp_path / "a.laz", tmp_path)
    legend, colors = read_legend(page), read_points(cloud).colors
    assert list(legend) == ["2 ground", "5 high vegetation", "40"]
    assert (
        legend["40"] == "#" + np.median(colors[labels == ROOF], axis=0).astype("u1").tobytes().hex()
    )


def test_show_names_the_parts_of_shapenetpart(tmp_path):
    np.save(tmp_path / "a.npy", np.random.default_rng(0).normal(size=(600, 3)))
    (page,) = engine.show("pointcapsv2_shapenetpart", tmp_path / "a.npy", tmp_path / "a.html")
    assert {len(name.split()) for name in read_legend(page)} == {3}


def test_progress_bars_are_enabled_only_on_request():
    with show_progress(), create_progress_bar("a", "points") as bar:
        assert not bar.disable
    assert create_progress_bar("a", "points").disable
