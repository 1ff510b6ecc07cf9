import os
import shutil

import pytest
import torch
from support.helpers import load_checkpoint, make_tiny_options, run_python
from support.training import NO_CURVES

from caps_plugins import engine
from caps_plugins.engine.checkpoint.config_text import parse_config_text

OPTIONS = make_tiny_options("ncaps_demo", 1, **NO_CURVES)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return engine.train("ncaps_demo", work_dir=tmp_path_factory.mktemp("run"), options=OPTIONS)


@pytest.fixture
def edit_meta(run, tmp_path):
    def write_checkpoint(edit):
        checkpoint = load_checkpoint(run / "epoch_1.pth")
        edit(checkpoint["meta"])
        torch.save(checkpoint, tmp_path / "epoch_1.pth")
        return tmp_path

    return write_checkpoint


@pytest.mark.slow
def test_checkpoint_is_self_contained(run, tmp_path):
    path = shutil.copy(run / "best.pth", tmp_path / "model.pth")
    assert engine.test(path) == engine.test(run) == engine.test(path, config=run / "config.py")
    assert engine.load_model(path).classes == ["disc", "square", "triangle", "cross", "star"]


def test_pickled_code_is_not_executed(edit_meta, tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    with pytest.raises(ValueError, match="would run code"):
        engine.test(edit_meta(lambda meta: meta.update(extra=DirectoryCreator())))
    assert not (tmp_path / "executed").exists()


@pytest.mark.slow
def test_stored_config_text_is_not_executed_on_resume(edit_meta, tmp_path):
    code = f"file = open({str(tmp_path / 'executed')!r}, 'w')\n"
    work_dir = edit_meta(lambda meta: meta.update(config=code, cfg=meta["cfg"] + code))
    engine.train("ncaps_demo", work_dir=work_dir, resume=True, options=OPTIONS)
    assert not (tmp_path / "executed").exists()


def test_parse_config_text_keeps_expressions_as_text():
    text = "a = dict(b=[1, (-2.5, None)], c=dict({'x.y': 'z'}))\nd = print('e')\nimport os"
    expected = {"a": {"b": [1, (-2.5, None)], "c": {"x.y": "z"}}, "d": "print('e')"}
    assert (parse_config_text(text), parse_config_text("a = (")) == (expected, None)


@pytest.mark.parametrize(
    "changes",
    [
        {"loss": dict(type="os.makedirs", name="executed")},
        {"loss": dict(type="resnet18.a1_in1k")},
        {"network": dict(type="resnet18", checkpoint_path="weights.pth")},
        {"init_cfg": dict(checkpoint="weights.pth")},
    ],
)
def test_embedded_config_cannot_name_code_or_files(edit_meta, changes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    work_dir = edit_meta(lambda meta: meta["caps_plugins"]["config"]["model"].update(changes))
    with pytest.raises(ValueError, match="has not registered"):
        engine.load_model(work_dir)
    assert not (tmp_path / "executed").exists()


def test_newer_format_and_truncated_file_are_rejected(edit_meta):
    path = edit_meta(lambda meta: meta["caps_plugins"].update(format=99)) / "epoch_1.pth"
    with pytest.raises(ValueError, match="has format 99"):
        engine.test(path)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(ValueError, match="truncated"):
        engine.test(path)


@pytest.mark.slow
def test_loading_imports_no_training_code_or_pyg():
    script = """
import sys
from caps_plugins import engine
engine.load_model("ncapsv2_nano_fashion_mnist")
print(*sys.modules)
"""
    modules = set(run_python("-c", script).stdout.split())
    assert "caps_plugins.engine.tasks.image" in modules
    unexpected = {"caps_plugins.engine.training", "caps_plugins.engine.hooks", "mmengine.runner"}
    assert not modules & (unexpected | {"torch_geometric", "matplotlib"})
