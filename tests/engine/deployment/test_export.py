import json
import os
import shutil
from hashlib import sha256

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from support.helpers import load_checkpoint
from timm.data import create_transform, resolve_model_data_config
from torch.testing import assert_close
from torch_geometric.data import Data

from caps_plugins import engine, zoo
from caps_plugins.cli import main
from caps_plugins.data import collate_clouds

pytestmark = pytest.mark.slow


@pytest.fixture
def exported(cloud_run, tmp_path):
    return engine.export(cloud_run, tmp_path / "exported")


@pytest.mark.parametrize("run", ["cloud_run", "segmenter_run", "image_run"])
def test_export_reproduces_model_and_omits_paths(run, request, tmp_path):
    run = request.getfixturevalue(run)
    assert main(["export", str(run), str(tmp_path)]) == 0  # An empty directory is accepted.
    assert sorted(os.listdir(tmp_path)) == ["config.json", "model.safetensors"]
    assert run.parent.name not in (tmp_path / "config.json").read_text()
    weights = engine.load_model(run).network.state_dict()
    assert_close(load_file(tmp_path / "model.safetensors"), weights, atol=0, rtol=0)
    assert engine.test(tmp_path, data=run.parent / "data") == engine.test(run)
    with pytest.raises(ValueError, match="Pass --data"):
        engine.test(tmp_path)


def test_half_export_preserves_values_outside_float16_range(cloud_run, tmp_path):
    checkpoint = load_checkpoint(cloud_run / "best.pth")
    weights = checkpoint["state_dict"]
    weights["network.decoder.dense.bias"][0] = 1e6
    weights["network.backbone.stem_early.3.running_var"][0] = 1e-9
    torch.save(checkpoint, tmp_path / "extreme.pth")
    half = engine.export(tmp_path / "extreme.pth", tmp_path / "half", half=True)
    assert load_file(half / "model.safetensors")["decoder.dense.weight"].dtype == torch.float16
    loaded = engine.load_model(half).state_dict()
    assert_close(loaded, dict(weights), rtol=2**-11, atol=2**-24)
    assert loaded["network.backbone.stem_early.3.running_var"][0] > 0


@pytest.mark.parametrize(
    "pipeline",
    [
        [dict(type="Resize", size=23), dict(type="CenterCrop", size=20)],
        [dict(type="Resize", size=(24, 24), interpolation=3)],
        [
            dict(type="Resize", size=28),
            dict(type="CenterCrop", size=28),
            dict(type="Pad", padding=2),
        ],
    ],
)
def test_timm_loads_export_with_equal_preprocessing(image_run, pipeline, tmp_path):
    options = {"test_dataloader.dataset.pipeline": pipeline}
    config = engine.load_config(image_run / "config.py", options=options)
    directory = engine.export(image_run, tmp_path / "out", config=config)
    model = timm.create_model(f"local-dir:{directory}", pretrained=True).eval()
    file = image_run.parent / "data" / "test" / "red" / "0.png"
    if len(pipeline) == 3:  # timm pads only a side that is too short after its resize.
        Image.open(file).resize((28, 28)).save(file := tmp_path / "square.png")
    timm_input = create_transform(**resolve_model_data_config(model))(Image.open(file))[None]

    predictor = engine.Predictor(directory)
    actual_input = predictor.model.data_preprocessor({"images": predictor.prepare(file)[None]})[
        "images"
    ]
    assert_close(
        timm_input, actual_input, atol=1.01 / 255 / 0.224, rtol=0
    )  # Pixel rounding differs.
    scores = model(actual_input).sigmoid()[0].tolist()
    scores_by_name = dict(zip(model.pretrained_cfg["label_names"], scores, strict=True))
    assert scores_by_name == pytest.approx(predictor(file).scores, abs=1e-6)


def test_ema_weights_are_the_ones_validated_tested_and_exported(image_run, tmp_path):
    last, key = load_checkpoint(image_run / "epoch_5.pth"), "network.head.fc.weight"
    assert not torch.equal(last["state_dict"][key], last["ema_state_dict"][f"module.{key}"])
    assert_close(load_checkpoint(image_run / "best.pth")["state_dict"], last["state_dict"])
    directory = engine.export(image_run, tmp_path / "out")
    assert_close(engine.load_model(directory).state_dict()[key], last["state_dict"][key])


def test_training_can_start_from_an_export(cloud_run, exported, tmp_path):
    options = {"load_from": str(exported), "train_cfg.max_epochs": 1}
    options |= {"optim_wrapper.optimizer.lr": 0.0}
    run = engine.train(cloud_run / "config.py", work_dir=tmp_path / "run", options=options)
    before, after = (dict(engine.load_model(path).named_parameters()) for path in (exported, run))
    assert_close(after, before)


def test_path_takes_precedence_over_zoo_name(exported, image_run, monkeypatch, capsys):
    checksums = {file.name: sha256(file.read_bytes()).hexdigest() for file in exported.iterdir()}
    (exported.parent / "index.json").write_text(json.dumps({"exported": {"sha256": checksums}}))
    monkeypatch.setattr(zoo, "ROOT", exported.parent)
    (elsewhere := exported.parent / "elsewhere").mkdir()
    monkeypatch.chdir(elsewhere)
    assert engine.load_model("exported").classes == ["=flat", "tall"]
    assert (main(["list"]), main(["test", "exportd"])) == (0, 1)
    output = capsys.readouterr()
    assert "zoo:\n  exported\n" in output.out
    assert "Did you mean 'exported'?" in output.err
    engine.export(image_run, "exported")
    assert engine.load_model("exported").classes == ["green", "red"]


def test_export_neither_overwrites_nor_leaves_partial_output(
    cloud_run, exported, tmp_path, monkeypatch
):
    (tmp_path / "existing.onnx").write_text("user data")
    for existing_path in (exported, cloud_run, tmp_path / "existing.onnx"):
        with pytest.raises(FileExistsError, match="already exists"):
            engine.export(cloud_run, existing_path)
    with pytest.raises(ValueError, match="an export is a directory"):
        engine.export(cloud_run, tmp_path / "model.safetensors")

    def raise_disk_full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        engine.export(cloud_run, tmp_path / "new")
    assert sorted(os.listdir(tmp_path)) == ["existing.onnx", "exported"]
    assert (tmp_path / "existing.onnx").read_text() == "user data"


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("model.safetensors", lambda data: data[:-9], "truncated"),
        ("config.json", lambda data: data[:50], "not the config"),
        ("config.json", lambda data: b"[]", "not the config"),
        ("config.json", lambda data: data.replace(b'"format": 1', b'"format": 9'), "has format 9"),
        (
            "config.json",
            lambda data: data.replace(b'"MarginLoss"', b'"os.getcwd"'),
            "asks for type",
        ),
        (
            "config.json",
            lambda data: data.replace(b'"parts": 4', b'"parts": 5'),
            "does not match the model",
        ),
    ],
)
def test_corrupt_export_is_rejected(exported, name, corrupt, message):
    (exported / name).write_bytes(corrupt((exported / name).read_bytes()))
    with pytest.raises(ValueError, match=message):
        engine.load_model(exported)


def test_export_config_may_have_bom_and_crlf(exported):
    before, path = engine.load_model(exported).classes, exported / "config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert engine.load_model(exported / "model.safetensors").classes == before


@pytest.mark.parametrize("run", ["segmenter_run", "v2_segmenter_run"])
def test_onnx_accepts_any_batch_size_and_point_count(run, request, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    segmenter_run = request.getfixturevalue(run)
    path = engine.export(segmenter_run, tmp_path / "model.onnx")
    assert os.listdir(tmp_path) == ["model.onnx"]
    assert b"site-packages" not in path.read_bytes()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 4
    session = onnxruntime.InferenceSession(path, options)
    metadata = json.loads(session.get_modelmeta().custom_metadata_map["caps_plugins"])
    model = engine.load_model(segmenter_run)
    assert metadata["dataset_meta"]["classes"] == model.classes
    for clouds, points in ((1, 1), (5, 1000)):
        pos, x = torch.randn(2, clouds, points, 3) / 3
        scores, embedding, part_scores = session.run(None, {"pos": pos.numpy(), "x": x.numpy()})
        batch = collate_clouds([(Data(x=b, pos=a), 0) for a, b in zip(pos, x, strict=True)])
        with torch.no_grad():
            expected = model.infer(batch)
        assert_close(torch.from_numpy(scores), expected.scores)
        assert_close(torch.from_numpy(embedding), expected.embedding)
        assert np.mean(part_scores.argmax(axis=2).ravel() == expected.parts.numpy()) > 0.999


def test_onnx_file_is_verified_before_it_is_saved(image_run, tmp_path, monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    original_run = onnxruntime.InferenceSession.run

    def run_with_error(session, *args):
        shutil.copy(next(tmp_path.glob(".partial-*.onnx")), tmp_path / "checked")
        return [result * 1.01 for result in original_run(session, *args)]

    with monkeypatch.context() as patch:
        patch.setattr(onnxruntime.InferenceSession, "run", run_with_error)
        with pytest.raises(ValueError, match="differ by"):
            engine.export(image_run, tmp_path / "model.onnx")
    assert os.listdir(tmp_path) == ["checked"]

    predictor = engine.Predictor(image_run)
    files = predictor.find_files([image_run.parent / "data" / "test"])
    images = torch.stack([predictor.prepare(file) for file in files]).numpy()
    scores, _ = onnxruntime.InferenceSession(tmp_path / "checked").run(None, {"images": images})
    expected = [[p.scores[name] for name in predictor.classes] for p in predictor.stream(files)]
    assert scores == pytest.approx(np.array(expected), abs=1e-5)


def test_overwrite_replaces_only_an_earlier_export(cloud_run, image_run, exported):
    with pytest.raises(ValueError, match="is the input model"):
        engine.export(exported, exported, half=True, overwrite=True)
    engine.export(image_run, exported, overwrite=True)
    (exported / "notes.txt").write_text("user data")
    with pytest.raises(FileExistsError, match=r"contains notes\.txt"):
        engine.export(cloud_run, exported, overwrite=True)
    assert engine.load_model(exported).classes == ["green", "red"]
