import numpy as np
import pytest
import timm
import torch
from PIL import Image
from support.datasets import write_point_folder
from support.helpers import load_checkpoint, run_caps_in_two_processes
from support.training import NO_CURVES, get_history
from torch.testing import assert_close

from caps_plugins import engine
from caps_plugins.engine.checkpoint.export_format import write_export
from caps_plugins.engine.checkpoint.format import make_export_metadata
from caps_plugins.engine.hooks.finetuning import fit_linear_layer
from caps_plugins.engine.training.finetune import make_finetuning_config
from caps_plugins.registry import MODELS

OPTIONS = {"train_cfg.max_epochs": 1, **NO_CURVES}


@pytest.fixture(scope="module")
def cloud_data(tmp_path_factory):
    return write_point_folder(tmp_path_factory.mktemp("clouds"), ("x", "y", "z"), 12, points=64)


@pytest.fixture(scope="module")
def image_data(tmp_path_factory):
    """Dark and bright noise, in images of several sizes."""
    root, generator = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for label, name in enumerate(("dark", "bright")):
        (root / name).mkdir()
        for index in range(12):
            pixels = generator.integers(100, size=(30 + index, 40, 3)) + 150 * label
            Image.fromarray(pixels.astype("u1")).save(root / name / f"{index}.png")
    return root


def list_changed_modules(model, source):
    """Return the names of the network's children whose weights or statistics differ."""
    actual, original = (engine.load_model(m).network.state_dict() for m in (model, source))
    shared_keys = actual.keys() & original.keys()
    return {
        key.partition(".")[0] for key in shared_keys if not torch.equal(actual[key], original[key])
    }


@pytest.mark.slow
@pytest.mark.parametrize("freeze", [False, True])
def test_finetune_zoo_classifier_starts_from_a_probe(cloud_data, freeze, tmp_path):
    name, options = "pointcapsv2_modelnet40", {"train_cfg.max_epochs": 1}
    engine.finetune(name, data=cloud_data, work_dir=tmp_path, freeze=freeze, options=options)
    last = tmp_path / "epoch_1.pth"
    assert get_history(load_checkpoint(last))["val/accuracy"][0] == 100
    assert engine.test(tmp_path)["accuracy"] == 100
    assert engine.load_model(tmp_path).classes == ["x", "y", "z"]
    changed = list_changed_modules(last, name)
    assert changed == {"classifier"} if freeze else "backbone" in changed


@pytest.mark.slow
def test_finetune_resumes_exactly_from_the_probe(cloud_data, tmp_path):
    arguments = dict(data=cloud_data, work_dir=tmp_path, freeze=True)
    engine.finetune("pointcapsv2_modelnet40", options=OPTIONS, **arguments)
    expected = load_checkpoint(tmp_path / "epoch_1.pth")["state_dict"]
    (tmp_path / "epoch_1.pth").unlink()
    engine.finetune("pointcapsv2_modelnet40", resume=True, **arguments)
    assert_close(load_checkpoint(tmp_path / "epoch_1.pth")["state_dict"], expected, atol=0, rtol=0)


@pytest.mark.slow
def test_finetune_segmenter_gives_a_classifier(cloud_data, tmp_path):
    name = "pointcapsv2_shapenetpart"
    engine.finetune(name, data=cloud_data, work_dir=tmp_path, freeze=True, options=OPTIONS)
    assert engine.test(tmp_path)["accuracy"] == 100
    assert list_changed_modules(tmp_path, name) == {"classifier"}


@pytest.mark.slow
def test_finetune_export_inherits_read_options(cloud_run, cloud_data, tmp_path):
    export = engine.export(cloud_run, tmp_path / "export")
    run = engine.finetune(
        export, data=cloud_data, work_dir=tmp_path / "run", freeze=True, options=OPTIONS
    )
    read_options = load_checkpoint(run / "best.pth")["meta"]["dataset_meta"]["reading"]
    assert (read_options["up"], read_options["points"]) == ("y", 64)
    assert list_changed_modules(run, export) == {"classes"}


@pytest.mark.slow
def test_finetune_image_model_inherits_preprocessing(image_data, tmp_path):
    name = "ncapsv2_nano_fashion_mnist"
    engine.finetune(name, data=image_data, work_dir=tmp_path, options=OPTIONS)
    preprocessor = engine.load_model(tmp_path).data_preprocessor
    assert (preprocessor.mean.item(), preprocessor.flip) == (pytest.approx(255 * 0.286), False)
    scores = engine.Predictor(tmp_path)(image_data / "dark" / "0.png").scores
    assert scores["dark"] > scores["bright"]


@pytest.mark.slow
def test_finetune_timm_model_gets_a_capsule_head(image_data, tmp_path):
    options = {**OPTIONS, "model.network.pretrained": False}
    engine.finetune("test_vit", data=image_data, work_dir=tmp_path, freeze=True, options=options)
    model, expected = engine.load_model(tmp_path), timm.get_pretrained_cfg("test_vit")
    assert (type(model.network.head).__name__, model.network.frozen) == ("CapsuleHead", True)
    assert_close(model.data_preprocessor.std.flatten() / 255, torch.tensor(expected.std))
    crop = make_finetuning_config("test_vit").test_dataloader.dataset.pipeline[-1]
    assert tuple(crop["size"]) == expected.input_size[1:]


@pytest.mark.slow
def test_finetune_with_freeze_in_two_processes(cloud_data, tmp_path):
    name, options = (
        "pointcapsv2_modelnet40",
        ("train_cfg.max_epochs=2", "train_dataloader.batch_size=4"),
    )
    arguments = name, "--data", cloud_data, "--work-dir", "run", "--freeze"
    run_caps_in_two_processes("finetune", *arguments, "--cfg-options", *options, cwd=tmp_path)
    assert list_changed_modules(tmp_path / "run" / "epoch_2.pth", name) == {"classifier"}
    assert engine.test(tmp_path / "run")["accuracy"] == 100


def test_unknown_model_is_rejected(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"Did you mean 'pointcapsv2_modelnet40'.*timm"):
        engine.finetune("pointcapsv2_modelnet4", data=tmp_path)


def test_fit_linear_layer_is_invariant_to_feature_scale():
    labels = torch.arange(60) % 3
    features = torch.eye(3)[labels] + 0.2 * torch.randn(60, 3)
    probabilities = []
    for inputs in (features, 100 * features + 7):
        fit_linear_layer(layer := torch.nn.Linear(3, 3), inputs, labels, weight_decay=1e-2)
        probabilities.append(layer(inputs).softmax(dim=1))
    assert_close(*probabilities, atol=1e-3, rtol=0)
    assert torch.equal(probabilities[0].argmax(dim=1), labels)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pointcaps_scan_modelnet40", "pointcaps_scan_shapenetpart"])
def test_finetune_scan_model_trains_only_its_new_layers(name, cloud_data, tmp_path):
    cfg = engine.load_config(name)
    task = MODELS.build(cfg.model)
    dataset_meta = {"classes": [f"class_{index}" for index in range(task.network.num_classes)]}
    metadata = {"caps_plugins": make_export_metadata(cfg, dataset_meta)}
    write_export(source := tmp_path / "export", metadata, task.network.state_dict())
    arguments = dict(data=cloud_data, work_dir=tmp_path / "run", freeze=True, options=OPTIONS)
    run = engine.finetune(source, **arguments)
    assert list_changed_modules(run, source) - {"part_classifier"} == {"classifier"}
    assert engine.load_model(run).up_weight == 0
