"""The GPU loop's eager steps, on any device. `caps benchmark` checks the replay on hardware."""

import pytest
import torch
from mmengine.hooks import Hook
from support.graph_emulator import EmulatedGraph, install_graph_emulator
from support.helpers import load_checkpoint, make_tiny_options, run_caps_in_two_processes
from torch.testing import assert_close

from caps_plugins import engine
from caps_plugins.engine.training.graph_step import GraphedStep
from caps_plugins.registry import HOOKS

pytestmark = pytest.mark.slow


def write_config(directory, name, uses_graph_loop, **options):
    cfg = engine.load_config(name, options=make_tiny_options(name, **options))
    cfg.device, cfg.device_data, cfg.optim_wrapper.precision = "cpu", False, "float32"
    cfg.optim_wrapper.clip_grad = dict(max_norm=0.1)
    if uses_graph_loop:
        del cfg.train_cfg["by_epoch"]
        cfg.train_cfg.type = "GraphTrainLoop"
    cfg.work_dir = str(directory / f"run_{uses_graph_loop}")
    cfg.dump(path := directory / f"config_{uses_graph_loop}.py")
    return path


@pytest.fixture
def step_batches(monkeypatch):
    batches, run = [], GraphedStep.run
    monkeypatch.setattr(GraphedStep, "run", lambda *a, **k: batches.append(a[1]) or run(*a, **k))
    return batches


@pytest.mark.parametrize("name", ["pointcaps_demo", "ncaps_demo"])
def test_steps_equal_mmengines(name, tmp_path, step_batches):
    runs = [engine.train(write_config(tmp_path, name, uses)) for uses in (True, False)]
    actual, expected = (load_checkpoint(run / "epoch_2.pth") for run in runs)
    assert len(step_batches) == actual["meta"]["iter"] > 0
    assert_close(actual["state_dict"], expected["state_dict"], rtol=0, atol=0)
    assert actual["optimizer"]["param_groups"] == expected["optimizer"]["param_groups"]


def test_gradient_averaging_equals_ddp(tmp_path):
    options = {"optim_wrapper.optimizer": dict(_delete_=True, type="SGD", lr=0.5)}
    for uses in (True, False):
        run_caps_in_two_processes(
            "train", write_config(tmp_path, "ncaps_demo", uses, **options), cwd=tmp_path
        )
    assert_close(
        *(
            load_checkpoint(tmp_path / f"run_{uses}/epoch_2.pth")["state_dict"]
            for uses in (True, False)
        )
    )


@HOOKS.register_module(force=True)
class CustomHook(Hook):
    pass


@pytest.mark.parametrize(("cuda_graph", "is_used"), [(None, False), (True, True)])
def test_custom_code_is_replayed_only_on_request(tmp_path, step_batches, cuda_graph, is_used):
    options = {
        "custom_hooks": [dict(type="CustomHook")],
        "cuda_graph": cuda_graph,
        "device_data": True,
    }
    engine.train(write_config(tmp_path, "ncaps_demo", True, epochs=1), options=options)
    assert [list(batch) for batch in step_batches[:1]] == [["indices"]] * is_used


def train_with_emulated_graphs(directory, name, monkeypatch):
    """Return the final weights with graphs and with mmengine's steps, and the graphs."""
    options = {
        "optim_wrapper.optimizer": dict(_delete_=True, type="SGD", lr=0.1, momentum=0.9, fused=True)
    }
    options["train_dataloader.dataset.size"] = 60
    graphs = install_graph_emulator(monkeypatch)
    runs = [engine.train(write_config(directory, name, uses, **options)) for uses in (True, False)]
    return *(load_checkpoint(run / "epoch_2.pth")["state_dict"] for run in runs), graphs


def test_replayed_steps_follow_the_data_and_the_schedules(tmp_path, monkeypatch):
    actual, expected, graphs = train_with_emulated_graphs(tmp_path, "ncaps_demo", monkeypatch)
    assert [graph.replay_count for graph in graphs] == [8, 8]  # Not 2 to warm up, nor 2 last ones.
    assert_close(actual, expected)


def test_graph_with_a_wrong_replay_is_discarded(tmp_path, monkeypatch):
    replay = EmulatedGraph.replay

    def replay_with_a_fault(graph):
        replay(graph)
        for *_, result in graph.calls:
            if (
                isinstance(result, torch.Tensor)
                and result.dim() == 0
                and result.is_floating_point()
            ):
                result.data.add_(100)

    monkeypatch.setattr(EmulatedGraph, "replay", replay_with_a_fault)
    actual, expected, graphs = train_with_emulated_graphs(tmp_path, "ncaps_demo", monkeypatch)
    assert [graph.replay_count for graph in graphs] == [1]
    assert_close(actual, expected)
