import sys

import pytest
import torch
from mmengine.hooks import Hook
from PIL import Image
from support.datasets import write_webdataset
from support.helpers import (
    format_cfg_options,
    load_checkpoint,
    make_tiny_options,
    run_caps_in_two_processes,
    run_python,
)
from support.training import NO_CURVES, get_history, train_demo, train_with_hook
from timm.layers import BatchNormAct2d
from torch.testing import assert_close

from caps_plugins import engine
from caps_plugins.engine.training import parallel
from caps_plugins.engine.training.runner import CapsRunner


@pytest.mark.slow
@pytest.mark.parametrize("config", ["pointcaps_demo", "ncaps_demo"])
def test_run_writes_its_files_and_prints_progress(config, tmp_path, capsys):
    train_demo(config, tmp_path, epochs=3)
    assert {p.name for p in tmp_path.iterdir() if p.is_file()} - {".lock"} == {
        *("config.py", "run.json", "run.log", "curves.png"),
        *("epoch_2.pth", "epoch_3.pth", "best.pth", "last_checkpoint"),
    }
    assert engine.load_config(tmp_path / "config.py").train_cfg.max_epochs == 3
    assert len(Image.open(tmp_path / "curves.png").getcolors(2**20)) > 10
    assert "0:00:00 remaining" in capsys.readouterr().out.splitlines()[-1]

    accuracies = get_history(load_checkpoint(tmp_path / "epoch_3.pth"))["val/accuracy"]
    metrics = engine.test(tmp_path, options={"test_dataloader.dataset.split": "val"})
    assert metrics["accuracy"] >= max(accuracies.values())
    best_weights = load_checkpoint(tmp_path / "best.pth")["state_dict"]
    assert_close(engine.load_model(tmp_path).state_dict(), best_weights)


@pytest.mark.slow
def test_workers_sample_new_random_values_each_epoch(tmp_path):
    class RecordBatchHook(Hook):
        def before_train_iter(self, runner, batch_idx, data_batch=None):
            if batch_idx == 0:
                positions.append(data_batch["data"].pos)

    positions = []
    changes = {
        "train_dataloader.num_workers": 1,
        "train_dataloader.sampler.shuffle": False,
        "train_dataloader.dataset.pipeline": [dict(type="RandomStretch")],
    }
    train_with_hook(RecordBatchHook(), "pointcaps_demo", tmp_path, **changes, **NO_CURVES)
    assert not torch.equal(*positions)
    assert torch.multiprocessing.get_start_method() == "fork" or sys.platform == "win32"


@pytest.mark.slow
def test_compiled_training_gives_the_same_weights(tmp_path):
    changes = {"model.network.blocks": [(2, 2, 2)], "optim_wrapper.precision": "float32"}
    train_demo("ncaps_demo", tmp_path / "eager", 1, **changes)
    train_demo("ncaps_demo", tmp_path / "compiled", 1, compile=dict(backend="aot_eager"), **changes)
    eager, compiled = (
        load_checkpoint(tmp_path / n / "best.pth")["state_dict"] for n in ("eager", "compiled")
    )
    assert_close(compiled["network.head.fc.weight"], eager["network.head.fc.weight"])


@pytest.mark.slow
def test_training_by_iteration_is_rejected(tmp_path):
    train_cfg = dict(_delete_=True, by_epoch=False, max_iters=2)
    with pytest.raises(ValueError, match="saves by epoch"):
        engine.train("ncaps_demo", work_dir=tmp_path, options={"train_cfg": train_cfg})


@pytest.mark.slow
@pytest.mark.parametrize("accelerator", ["mps", "cuda"])
def test_runner_ignores_the_device_that_mmengine_detects(accelerator, tmp_path, monkeypatch):
    monkeypatch.setattr("mmengine.runner.runner.get_device", lambda: accelerator)
    cfg = engine.load_config("ncaps_demo", options={"device": "cpu", "work_dir": str(tmp_path)})
    runner = CapsRunner.from_cfg(cfg)
    assert runner.device == next(runner.model.parameters()).device == torch.device("cpu")


def test_cuda_device_follows_the_local_rank(monkeypatch):
    monkeypatch.setattr(parallel, "resolve_device", torch.device)
    assert parallel.select_device("cuda:1", "none") == torch.device("cuda:1")
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert parallel.select_device("cuda", "pytorch") == torch.device("cuda:3")
    with pytest.raises(ValueError, match="4 processes on one GPU"):
        parallel.select_device("cuda:1", "pytorch")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda:99"}, "not available"),
        ({"device": "cpu", "sync_bn": "torch"}, "requires CUDA"),
        ({"sync_bn": "yes"}, "Unknown sync_bn"),
    ],
)
def test_unusable_device_option_writes_nothing(options, message, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match=message):
        engine.train("ncaps_demo", work_dir=tmp_path, options=options)
    assert not list(tmp_path.iterdir())


def test_sync_batchnorm_conversion_preserves_fused_activations():
    model, images = torch.nn.Sequential(BatchNormAct2d(3)).eval(), torch.randn(2, 3, 4, 4)
    expected = model(images)
    converted = parallel.convert_batch_norms(model, "torch").eval()
    assert isinstance(converted[0], torch.nn.SyncBatchNorm)
    assert_close(converted(images), expected)


@pytest.mark.slow
def test_two_processes_validate_like_one_without_reconstruction_weight(tmp_path):
    changes = {"model.reconstruction_weight": 0.0, "train_dataloader.dataset.val_fraction": 0.3}
    options = make_tiny_options("pointcaps_demo", 2, **changes)
    options |= {f"{split}_dataloader.dataset.size": 29 for split in ("val", "test")}
    run_caps_in_two_processes(
        "train", "pointcaps_demo", "--work-dir", "run", *format_cfg_options(options), cwd=tmp_path
    )
    first, second = (load_checkpoint(tmp_path / "run" / f"epoch_{epoch}.pth") for epoch in (1, 2))
    assert second["meta"]["iter"] == 2  # Each process takes 12 of the 24 clouds.
    key = "network.classes.routing.weight"
    assert not torch.equal(first["state_dict"][key], second["state_dict"][key])

    # An odd number of clouds, each counted once, with the saved batch statistics.
    split = {"test_dataloader.dataset": dict(split="val", val_fraction=0.3)}
    report = engine.evaluate(tmp_path / "run" / "epoch_1.pth", options=split)
    assert report.confusion.sum() % 2 == 1
    distributed_metrics = {name: get_history(second)[f"val/{name}"][1] for name in report.metrics}
    assert distributed_metrics == pytest.approx(report.metrics, rel=1e-5)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_gloo_threads_exit_before_python(tmp_path):
    script = f"""
import atexit, pathlib
threads = pathlib.Path("/proc/self/task")
print_count = lambda: print(sum("gloo" in path.read_text() for path in threads.glob("*/comm")))
atexit.register(print_count)
from caps_plugins import engine
engine.train("pointcaps_demo", device="cpu", options={make_tiny_options("pointcaps_demo", 1)!r})
print_count()
"""
    env = dict(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    result = run_python("-c", script, env=env, cwd=tmp_path)
    running_count, remaining_count = map(int, result.stdout.split()[-2:])
    assert running_count > remaining_count == 0


@pytest.mark.slow
def test_imagenet_recipe_trains_in_two_processes_on_uneven_shards(tmp_path):
    write_webdataset(tmp_path, train=(5, 1, 3, 3, 2, 1))
    tiny = {"network.blocks": [(2, 2, 2)], "network.num_classes": None, "network.stem_channels": 4}
    options = {f"model.{key}": value for key, value in tiny.items()} | {"train_cfg.max_epochs": 3}
    options |= {f"{split}_dataloader.dataset.num_classes": 2 for split in ("train", "val", "test")}
    options |= {"train_dataloader.dataset.val_shards": 2, "train_dataloader.batch_size": 3}
    command = "train", "ncaps_imagenet_wds", "--data", ".", "--work-dir", "run"
    run_caps_in_two_processes(*command, *format_cfg_options(options), cwd=tmp_path)

    last = load_checkpoint(tmp_path / "run" / "epoch_3.pth")
    assert (last["meta"]["iter"], last["ema_state_dict"]["steps"]) == (6, 6)
    accuracies = get_history(last)["val/accuracy"].values()
    assert accuracies
    assert all(round(value * 7 / 100, 6) % 1 == 0 for value in accuracies)  # Of 7 images.
    engine.train(
        tmp_path / "run" / "config.py", resume=True, options={"train_dataloader.batch_size": 6}
    )
    assert round(engine.test(tmp_path / "run")["accuracy"] * 7 / 100, 6) % 1 == 0


@pytest.mark.slow
def test_every_planned_step_runs_on_shards_with_workers(tmp_path):
    write_webdataset(tmp_path, train=(5,) * 13)
    options = {f"{split}_dataloader.dataset.num_classes": 2 for split in ("train", "val", "test")}
    options |= {
        "model.network": dict(blocks=[(2, 2, 2)], num_classes=None, stem_channels=4),
        "train_dataloader.dataset.pipeline": [dict(type="Resize", size=(16, 16))],
        "train_dataloader.dataset.val_shards": 1,
        "train_dataloader.batch_size": 8,
        "train_dataloader.num_workers": 4,
        "train_cfg.max_epochs": 3,
    }
    run = engine.train(
        "ncaps_imagenet_wds", data=tmp_path, work_dir=tmp_path / "run", options=options
    )
    assert load_checkpoint(run / "epoch_3.pth")["meta"]["iter"] == 21
