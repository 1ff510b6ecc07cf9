import os

import pytest
import torch
from mmengine.hooks import Hook
from support.helpers import load_checkpoint
from support.training import NO_CURVES, EpochCallbackHook, train_with_hook
from torch.testing import assert_close

from caps_plugins import engine
from caps_plugins.engine.hooks.routing_health import RoutingHealth


class StepRecorderHook(Hook):
    def __init__(self, select_tensor):
        self.select_tensor, self.values = select_tensor, []

    def after_train_iter(self, runner, *_, **__):
        self.values.append(self.select_tensor(runner.model).detach().cpu().clone())


def list_checkpoint_names(work_dir):
    return {path.name for path in work_dir.glob("*.pth")}


@pytest.mark.slow
def test_spread_margin_rises_from_first_to_last_step(tmp_path):
    recorder = StepRecorderHook(lambda model: model.loss.margin)
    runner = train_with_hook(recorder, "ncaps_demo", tmp_path, **NO_CURVES)
    assert_close(torch.stack(recorder.values).flatten(), torch.linspace(0.2, 0.9, runner.max_iters))


@pytest.mark.slow
@pytest.mark.parametrize("config", ["pointcaps_demo", "ncaps_demo"])
def test_nan_loss_stops_the_run_and_preserves_the_last_checkpoint(config, tmp_path):
    hook = EpochCallbackHook(
        1, lambda runner: next(runner.model.parameters()).data.fill_(torch.nan)
    )
    with pytest.raises(FloatingPointError, match=r"became nan at step \d+, in epoch 2. The last"):
        train_with_hook(hook, config, tmp_path, **NO_CURVES)
    assert list_checkpoint_names(tmp_path) == {"epoch_1.pth", "best.pth"}
    assert all(
        t.isfinite().all() for t in load_checkpoint(tmp_path / "epoch_1.pth")["state_dict"].values()
    )


@pytest.mark.slow
def test_infinite_weights_are_not_saved(tmp_path):
    class CorruptWeightsHook(Hook):
        def after_train_epoch(self, runner):
            next(runner.model.parameters()).data.fill_(torch.inf)

    with pytest.raises(FloatingPointError, match="weights are no longer finite"):
        train_with_hook(CorruptWeightsHook(), "ncaps_demo", tmp_path)
    assert not list_checkpoint_names(tmp_path)


@pytest.mark.slow
def test_failed_write_preserves_the_previous_checkpoint(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError("No space left on device")

    hook = EpochCallbackHook(1, lambda _: monkeypatch.setattr(os, "fsync", raise_disk_full))
    changes = {"default_hooks.checkpoint.max_keep_ckpts": 1, **NO_CURVES}
    with pytest.raises(OSError, match="No space"):
        train_with_hook(hook, "ncaps_demo", tmp_path, **changes)
    assert list_checkpoint_names(tmp_path) == {"epoch_1.pth", "best.pth"}
    assert load_checkpoint(tmp_path / "epoch_1.pth")["meta"]["epoch"] == 1


@pytest.mark.slow
def test_checkpoints_contain_averaged_and_raw_weights(tmp_path):
    key = "network.head.fc.weight"
    recorder = StepRecorderHook(lambda model: model.get_parameter(key))
    hooks = [dict(type="EMAHook", momentum=0.25)]
    train_with_hook(recorder, "ncaps_demo", tmp_path, 1, custom_hooks=hooks, **NO_CURVES)
    first, second, third = recorder.values
    for name in ("best.pth", "epoch_1.pth"):
        actual = engine.load_model(tmp_path / name).state_dict()[key]
        assert_close(actual, first.lerp(second, 0.25).lerp(third, 0.25))
    assert_close(
        load_checkpoint(tmp_path / "epoch_1.pth")["ema_state_dict"][f"module.{key}"], third
    )


@pytest.mark.slow
def test_health_hook_logs_each_epoch_and_warns_once(tmp_path, capsys):
    def zero_votes(runner):  # Zero votes have no gradient, so the couplings stay uniform.
        runner.model.network.classes.routing.weight.data.zero_()

    train_with_hook(EpochCallbackHook(0, zero_votes), "pointcaps_demo", tmp_path, **NO_CURVES)
    log = (tmp_path / "run.log").read_text()
    assert log.count("Routing in network.backbone.path_a: entropy 0.") == 2
    assert capsys.readouterr().err.count("collapsed in network.classes") == 1


@pytest.mark.parametrize(
    ("coupling", "activation", "expected"),
    [
        (torch.eye(20), 0.5, None),
        (torch.full((5, 20), 0.05), 0.5, "uniform"),
        (torch.eye(20)[[3, 3, 7]], 0.5, "only 2 of 20 parents"),
        (torch.eye(20), 0.995, "100% of the parents are saturated"),
    ],
)
def test_routing_health_describes_collapse(coupling, activation, expected):
    health = RoutingHealth.from_coupling(coupling, torch.full((20,), activation))
    problem = health.describe_collapse(20)
    assert problem is None if expected is None else expected in problem
