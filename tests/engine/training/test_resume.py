import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from support.datasets import write_point_folder
from support.helpers import load_checkpoint
from support.training import (
    NO_CURVES,
    EpochCallbackHook,
    get_history,
    make_directory_options,
    raise_interrupt,
    read_files,
    train_demo,
    train_with_hook,
)
from torch.testing import assert_close

from caps_plugins import engine
from caps_plugins.data import GeneratedImages
from caps_plugins.engine.evaluation.metrics import Accuracy

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    return train_demo("ncaps_demo", tmp_path_factory.mktemp("run"), 2, **NO_CURVES)


@pytest.fixture
def run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


@pytest.mark.parametrize(("config", "worker_count"), [("pointcaps_demo", 0), ("ncaps_demo", 1)])
def test_moved_and_resumed_run_equals_an_uninterrupted_run(config, worker_count, tmp_path):
    noise = dict(type="RandomStretch" if config.startswith("point") else "RandomHorizontalFlip")
    changes = {
        "train_dataloader.dataset.pipeline": [noise],
        "train_dataloader.num_workers": worker_count,
    }
    train_demo(config, tmp_path / "expected", 4, **changes)
    with pytest.raises(KeyboardInterrupt):
        train_with_hook(EpochCallbackHook(2, raise_interrupt), config, tmp_path / "a", 4, **changes)
    train_demo(config, (tmp_path / "a").rename(tmp_path / "moved"), 4, resume=True, **changes)

    for name in ("epoch_4.pth", "best.pth"):
        expected, actual = (load_checkpoint(tmp_path / run / name) for run in ("expected", "moved"))
        assert_close(actual["state_dict"], expected["state_dict"], atol=0, rtol=0)
        assert get_history(actual) == get_history(expected)


def test_resume_with_more_epochs_stretches_the_schedule(run):
    options = {"train_cfg.max_epochs": 4}
    engine.train("ncaps_demo", work_dir=run, resume=True, device="cpu", options=options)
    learning_rate = load_checkpoint(run / "epoch_3.pth")["optimizer"]["param_groups"][0]["lr"]
    assert learning_rate == pytest.approx(3e-3 * (1 + math.cos(math.pi * 3 / 4)) / 2)
    cfg = engine.load_config(run / "config.py")
    assert cfg.train_cfg.max_epochs == 4
    assert not {"resume", "work_dir", "launcher", "device"} & set(cfg)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("optim_wrapper.optimizer.lr", 1e-5, "optimizer.lr is 1e-05, but the run used 0.003"),
        ("optim_wrapper.optimizer.weight_decay", 0.1, "weight_decay is 0.1"),
        ("param_scheduler", [dict(type="ExponentialLR", gamma=0.5)], "param_scheduler.0"),
        ("model.network.drop_rate", 0.3, "drop_rate is 0.3"),
        ("custom_hooks", [], "custom_hooks.0"),
        ("randomness.seed", 1, "randomness.seed"),
        ("train_dataloader.dataset.val_fraction", 0.2, "val_fraction"),
        ("train_dataloader.batch_size", 9, "batch_size times the number of processes is 9"),
        ("default_hooks.checkpoint.save_best", "class_accuracy", "save_best"),
        ("load_from", "pointcapsv2_modelnet40", "load_from is"),
        ("train_cfg.max_epochs", 1, "has completed 2 epochs"),
    ],
)
def test_resume_with_a_changed_config_writes_nothing(run, key, value, message):
    expected_files = read_files(run)
    with pytest.raises(ValueError, match=message):
        engine.train(run / "config.py", resume=True, options={key: value})
    assert read_files(run) == expected_files


def test_edited_config_is_compared_and_preserved(run):
    path = run / "config.py"
    path.write_text(path.read_text() + "optim_wrapper['optimizer']['lr'] = 0.5\n")
    with pytest.raises(ValueError, match=r"lr is 0\.5"):
        engine.train(path, resume=True)
    path.write_text(text := path.read_text().rpartition("optim_wrapper[")[0] + "# A note.\n")
    engine.train(path, resume=True, options={"train_cfg.max_epochs": 3})
    assert (path.read_text(), (run / "epoch_3.pth").exists()) == (text, True)


def test_resume_key_in_a_config_file_does_not_continue_a_run(run, tmp_path):
    (tmp_path / "copy.py").write_text((run / "config.py").read_text() + "resume = True\n")
    with pytest.raises(FileExistsError, match="Add --resume"):
        engine.train(tmp_path / "copy.py", work_dir=run)


def test_recorded_options_cannot_name_code(run, tmp_path):
    manifest = json.loads((run / "run.json").read_text())
    call = dict(_delete_=True, type="os.makedirs", name=str(tmp_path / "executed"))
    manifest["caps_plugins"]["overrides"][0]["options"]["visualizer"] = call
    (run / "run.json").write_text(json.dumps(manifest))
    engine.train("ncaps_demo", work_dir=run, resume=True)
    assert not (tmp_path / "executed").exists()


def test_resume_keeps_the_data_options_and_split_of_the_run(tmp_path):
    data = write_point_folder(tmp_path / "data", clouds=12)
    options = make_directory_options(**{"train_dataloader.dataset.up": "y"})
    run = engine.train("pointcaps_folder", data=data, work_dir=tmp_path / "run", options=options)
    for path in list(data.glob("*/*")):
        path.rename(path.with_stem(f"renamed_{path.stem}"))
    engine.train("pointcaps_folder", work_dir=run, resume=True, options={"train_cfg.max_epochs": 2})
    first, second = (
        load_checkpoint(run / f"epoch_{n}.pth")["meta"]["dataset_meta"] for n in (1, 2)
    )
    assert second["reading"]["up"] == "y"
    assert second["split_record"] == first["split_record"]
    assert engine.load_config(run / "config.py").model.network.num_classes is None


@pytest.mark.parametrize(
    ("first_options", "scores"),
    [({"train_cfg.val_interval": 3}, [90]), ({"train_cfg.max_epochs": 2}, [10, 90])],
)
def test_best_checkpoint_survives_a_worse_continuation(
    first_options, scores, tmp_path, monkeypatch
):
    remaining = iter(scores)
    monkeypatch.setattr(Accuracy, "compute_metrics", lambda *_: {"accuracy": next(remaining, 50)})
    train_demo("ncaps_demo", tmp_path, 1, **NO_CURVES, **first_options)
    expected = load_checkpoint(tmp_path / "best.pth")["state_dict"]
    engine.train(tmp_path / "config.py", resume=True, options={"train_cfg.max_epochs": 3})
    assert_close(load_checkpoint(tmp_path / "best.pth")["state_dict"], expected, atol=0, rtol=0)


def test_resume_reads_each_dataset_and_checkpoint_once(run, monkeypatch):
    def record_calls(function, calls, describe):
        return lambda *args, **kwargs: calls.append(describe(*args)) or function(*args, **kwargs)

    splits, file_names = [], []
    monkeypatch.setattr(torch, "load", record_calls(torch.load, file_names, lambda p: Path(p).name))
    spy = record_calls(GeneratedImages.load, splits, lambda dataset: dataset.split)
    monkeypatch.setattr(GeneratedImages, "load", spy)
    train_demo("ncaps_demo", run, 3, resume=True)
    # The last read is the calibration's, after training may have replaced the file.
    assert (splits, file_names) == (["train", "val"], ["epoch_2.pth", "best.pth", "best.pth"])


def test_tensorboard_curves_continue_after_resume(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train_demo("ncaps_demo", tmp_path, 1, tensorboard=True)
    engine.train(tmp_path / "config.py", resume=True, options={"train_cfg.max_epochs": 2})
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss")] == [3, 6]
    accuracies = get_history(load_checkpoint(tmp_path / "epoch_2.pth"))["val/accuracy"]
    assert events.Scalars("accuracy")[0].value == pytest.approx(accuracies[1])
