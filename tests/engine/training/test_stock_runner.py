"""This package's configs and components on `mmengine.runner.Runner`."""

from uuid import uuid4

import numpy as np
import pytest
import timm
import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmengine.utils.dl_utils import mmcv_full_available
from PIL import Image
from support.datasets import write_point_folder
from support.helpers import load_checkpoint, make_tiny_options
from support.training import (
    NO_CURVES,
    EpochCallbackHook,
    make_directory_options,
    raise_interrupt,
    train_demo,
    train_with_hook,
)
from torch.testing import assert_close

from caps_plugins import engine
from caps_plugins.engine.training.runner import CapsRunner

pytestmark = pytest.mark.slow
runner_classes = pytest.mark.parametrize("runner_class", [Runner, CapsRunner])


def build_runner(config, work_dir, options, data=None, runner_class=Runner):
    options = {"work_dir": str(work_dir), "experiment_name": uuid4().hex, **options}
    return runner_class.from_cfg(engine.load_config(config, data=data, options=options))


def write_images(root):
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(24, 8, 8, 3))):
        (root / "abc"[index % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype("u1")).save(root / "abc"[index % 3] / f"{index}.png")
    return root


@runner_classes
def test_training_works_with_mmcv_installed(runner_class, tmp_path):
    pytest.importorskip("mmcv")
    assert mmcv_full_available() in (True, False)  # It calls the removed `pkgutil.find_loader`.
    runner = train_with_hook(Hook(), "ncaps_demo", tmp_path, 1, runner_class, **NO_CURVES)
    assert load_checkpoint(tmp_path / "epoch_1.pth")["meta"]["iter"] == runner.max_iters > 0


@pytest.mark.parametrize("hook_type", ["SafeCheckpointHook", "CheckpointHook"])
def test_run_without_class_count_resumes_exactly_and_predicts(hook_type, tmp_path):
    data = write_point_folder(tmp_path / "data", ("a", "b", "c"), clouds=10)
    hook = {"default_hooks.checkpoint": dict(_delete_=True, type=hook_type, interval=1)}
    options = make_directory_options(2, **hook)
    expected = build_runner("pointcaps_folder", tmp_path / "expected", options, data).train()

    runner = build_runner("pointcaps_folder", tmp_path / "run", options, data)
    runner.register_hook(EpochCallbackHook(1, raise_interrupt))
    with pytest.raises(KeyboardInterrupt):
        runner.train()
    runner = build_runner("pointcaps_folder", tmp_path / "run", options | {"resume": True}, data)
    runner.register_hook(EpochCallbackHook(0, raise_interrupt))
    assert_close(runner.train().state_dict(), expected.state_dict(), atol=0, rtol=0)
    assert runner.val().keys() == runner.test().keys() >= {"accuracy", "chamfer_x1000"}

    predictor = engine.Predictor(tmp_path / "run" / "epoch_2.pth")
    assert_close(predictor.model.state_dict(), expected.state_dict())
    assert predictor(data / "a" / "0.xyz").scores.keys() == {"a", "b", "c"}


@runner_classes
def test_load_from_zoo_matches_classes_by_name(runner_class, tmp_path):
    data = write_point_folder(tmp_path / "data", ("Table", "chair", "new"), clouds=10)
    options = {
        f"{split}_dataloader.dataset": dict(
            _delete_=True, type="PointFolder", root=str(data), split=split
        )
        for split in ("train", "val", "test")
    }
    options |= {"model.network.num_classes": None, "load_from": "pointcapsv2_modelnet40"}
    options["train_dataloader.batch_size"] = 4
    runner = build_runner("pointcapsv2_modelnet40", tmp_path / "run", options, None, runner_class)
    runner.register_hook(EpochCallbackHook(0, raise_interrupt))
    with pytest.raises(KeyboardInterrupt):
        runner.train()
    source = engine.load_model("pointcapsv2_modelnet40")
    rows = [source.classes.index(name) for name in ("table", "chair")]
    network = runner.model.network.cpu()
    assert_close(network.classifier[-1].weight[:2], source.network.classifier[-1].weight[rows])
    assert_close(network.backbone.state_dict(), source.network.backbone.state_dict())


def test_init_cfg_takes_a_zoo_name(tmp_path):
    name = "ncapsv2_nano_fashion_mnist"
    runner = build_runner(
        name, tmp_path, {"model.init_cfg": dict(type="Pretrained", checkpoint=name)}
    )
    runner.model.init_weights()
    assert_close(runner.model.cpu().state_dict(), engine.load_model(name).state_dict())


def test_overlapping_validation_split_is_rejected(tmp_path):
    cfg = Config.fromfile(engine.get_config_path("ncaps_demo"))
    cfg.work_dir, cfg.train_dataloader.dataset.val_fraction = str(tmp_path), 0.02
    with pytest.raises(ValueError, match=r"val_dataloader\.dataset\.val_fraction must equal"):
        Runner.from_cfg(cfg).train()


@runner_classes
def test_timm_name_as_network_keeps_its_weights_and_normalization(runner_class, tmp_path):
    pipeline = [dict(type="Resize", size=32, interpolation="bicubic")]
    options = {
        f"{split}_dataloader.dataset.pipeline": pipeline for split in ("train", "val", "test")
    }
    torch.save(
        (source := timm.create_model("test_resnet", num_classes=3)).state_dict(), tmp_path / "w.pth"
    )
    network = dict(_delete_=True, type="test_resnet.r160_in1k", num_classes=None)
    options |= {
        "model.network": network,
        "train_dataloader.batch_size": 4,
        "model.data_preprocessor": None,
        "model.loss": dict(type="CrossEntropyLoss"),
        "train_cfg.max_epochs": 1,
        **NO_CURVES,
    }
    data = write_images(tmp_path / "data")
    runner = build_runner("ncaps_folder", tmp_path / "run", options, data, runner_class)
    trained = runner.train()
    model = engine.load_model(tmp_path / "run")
    assert_close(model.network.state_dict(), trained.network.cpu().state_dict())
    assert_close(
        model.data_preprocessor.mean.flatten() / 255, torch.tensor(source.pretrained_cfg["mean"])
    )

    network |= dict(num_classes=3, checkpoint_path=str(tmp_path / "w.pth"))
    model = build_runner("ncaps_folder", tmp_path / "other", options, data, runner_class).model
    model.init_weights()
    assert_close(model.network.cpu().state_dict(), source.state_dict())


def test_capsule_head_config_is_quiet_and_follows_its_backbone(tmp_path, capsys):
    pipeline = [dict(type="Resize", size=32)]
    options = {
        f"{split}_dataloader.dataset.pipeline": pipeline for split in ("train", "val", "test")
    }
    options |= {"model.network.backbone": "test_resnet", "model.network.pretrained": False}
    options |= {"train_cfg.max_epochs": 1, "custom_hooks": [], **NO_CURVES}
    data = write_images(tmp_path / "data")
    run = engine.train("capsule_head_folder", data=data, work_dir=tmp_path / "run", options=options)
    assert not capsys.readouterr().err
    for config in (None, run / "config.py"):
        std = engine.load_model(run, config=config).data_preprocessor.std.flatten() / 255
        assert_close(std, torch.tensor(timm.get_pretrained_cfg("test_resnet").std))
    assert timm.get_pretrained_cfg("test_resnet").std != timm.get_pretrained_cfg("resnet18").std


@runner_classes
def test_resume_prefers_a_moved_work_dir_to_load_from(runner_class, tmp_path):
    source = train_demo("ncaps_demo", tmp_path / "source", 3, **NO_CURVES)
    options = make_tiny_options("ncaps_demo", 2, load_from=str(source), resume=True, **NO_CURVES)
    runner = build_runner("ncaps_demo", tmp_path / "run", options, None, runner_class)
    runner.register_hook(EpochCallbackHook(1, raise_interrupt))
    with pytest.raises(KeyboardInterrupt):
        runner.train()
    work_dir = (tmp_path / "run").rename(tmp_path / "moved")
    runner = build_runner("ncaps_demo", work_dir, options, None, runner_class)
    runner.register_hook(EpochCallbackHook(0, raise_interrupt))
    runner.train()
    assert (
        load_checkpoint(work_dir / "epoch_2.pth")["optimizer"]["state"][0]["step"]
        == runner.max_iters
    )
