"""What the commands import and print in a new interpreter."""

import json

import numpy as np
import pytest
from PIL import Image
from support.datasets import write_point_folder
from support.helpers import format_cfg_options, make_tiny_options, run_python

from caps_plugins import zoo

pytestmark = pytest.mark.slow

IMAGE_MODEL = "ncapsv2_nano_fashion_mnist"
SCRIPT = """
import json, sys
blocked_modules, commands, expected_status = json.loads(sys.argv[1])
sys.modules.update(dict.fromkeys(blocked_modules))  # `None` makes an import raise.
from caps_plugins.cli import main
for command in commands:
    assert main(command) == expected_status, command
"""


def run_commands(directory, blocked_modules, *commands, expected_status=0):
    """Run `commands` in one process that cannot import `blocked_modules`, and return its stderr."""
    Image.new("L", (28, 28), 90).save(directory / "a.png")
    np.save(directory / "a.npy", np.random.default_rng(0).normal(size=(2000, 3)))
    request = [blocked_modules, [command.split() for command in commands], expected_status]
    return run_python("-c", SCRIPT, json.dumps(request), cwd=directory).stderr


def test_image_commands_do_not_import_pyg_or_print_warnings(tmp_path):
    options = " ".join(format_cfg_options(make_tiny_options("ncaps_demo", 1)))
    stderr = run_commands(
        tmp_path,
        ["torch_geometric"],
        "list",
        "config ncaps_demo",
        f"train ncaps_demo --work-dir run {options}",
        "test run --json",
        "predict run a.png",
        "show run a.png",
        "export run export",
    )
    assert stderr == ""


def test_cloud_commands_print_no_warnings(tmp_path):
    write_point_folder(tmp_path / "data", clouds=20, points=100)
    options = "--cfg-options train_cfg.max_epochs=1"
    train = f"train pointcaps_folder --data data --work-dir run {options}"
    assert run_commands(tmp_path, [], train, "test run --json", "show run a.npy") == ""


@pytest.mark.parametrize("model", [name for name in zoo.list_models() if "scene" not in name])
def test_predict_imports_only_what_the_model_needs(model, tmp_path):
    blocked_modules = ["cv2", "matplotlib", "mmengine.runner", "pandas", "timm", "torch_geometric"]
    command = f"predict {model} a.png"
    if model.startswith("pointcaps"):
        blocked_modules += ["torch._dynamo", "torchvision"]
        command = f"predict {model} a.npy --parts"
    stderr = run_commands(tmp_path, blocked_modules, command)
    assert all("as the up axis" in line for line in stderr.splitlines())


@pytest.mark.parametrize(
    "arguments", [(IMAGE_MODEL, "a.png"), ("pointcapsv2_modelnet40", "a.obj", "--up", "z")]
)
def test_predict_prints_nothing_at_interpreter_exit(arguments, tmp_path):
    """Triton and the triangulation of concave faces report objects that are never collected."""
    Image.new("L", (28, 28), 90).save(tmp_path / "a.png")
    vertices = "".join(f"v {x} {y} 0\n" for x, y in ((0, 0), (4, 0), (4, 4), (2, 1), (0, 4)))
    (tmp_path / "a.obj").write_text(f"{vertices}f 1 2 3 4 5\n")
    assert run_python("-m", "caps_plugins.cli", "predict", *arguments, cwd=tmp_path).stderr == ""


def test_missing_onnxruntime_gives_one_line_error(tmp_path):
    command = f"export {IMAGE_MODEL} model.onnx"
    (line,) = run_commands(tmp_path, ["onnxruntime"], command, expected_status=1).splitlines()
    assert line.startswith("caps: error: ONNX export needs onnxruntime. Run: pip install")
    assert not (tmp_path / "model.onnx").exists()
