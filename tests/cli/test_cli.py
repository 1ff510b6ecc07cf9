import json

import pytest
from PIL import Image
from support.datasets import write_modelnet
from support.helpers import format_cfg_options, make_tiny_options, run_python

from caps_plugins import engine
from caps_plugins.cli import main


@pytest.mark.slow
def test_train_then_test_on_shards(tmp_path, capsys):
    data = write_modelnet(tmp_path / "modelnet10", clouds=64)
    options = {
        "model.network.num_classes": None,
        "train_cfg.max_epochs": 6,
        "train_dataloader.batch_size": 8,
    }
    run = str(tmp_path / "run")
    assert (
        main(
            [
                "train",
                "pointcaps_modelnet10_quick",
                "--data",
                str(data),
                "--work-dir",
                run,
                *format_cfg_options(options),
            ]
        )
        == 0
    )

    moved = data.rename(tmp_path / "elsewhere")
    process = run_python("-m", "caps_plugins.cli", "test", run, "--data", moved, "--json")
    assert json.loads(process.stdout)["accuracy"] >= 95


@pytest.mark.slow
def test_demo_does_not_replace_an_earlier_result(tmp_path, capsys):
    options = make_tiny_options("ncaps_demo", 1)
    (tmp_path / "demo").mkdir()
    (tmp_path / "demo" / "demo.png").write_text("earlier result")
    assert main(["demo", "--work-dir", str(tmp_path / "demo"), *format_cfg_options(options)]) == 0
    assert capsys.readouterr().out.count("% held-out accuracy") == 2
    assert len(Image.open(tmp_path / "demo_2" / "demo.png").getcolors(2**20)) > 100
    assert (tmp_path / "demo" / "demo.png").read_text() == "earlier result"


@pytest.mark.parametrize("name", ["pointcaps_modelnet10_quick", "ncaps_folder"])
def test_printed_config_round_trips(name, tmp_path, capsys):
    main(["config", name])
    (tmp_path / "custom.py").write_text(capsys.readouterr().out)
    assert (
        engine.load_config(tmp_path / "custom.py").to_dict() == engine.load_config(name).to_dict()
    )


def test_list_names_configs_and_components(capsys):
    main(["list"])
    words = set(capsys.readouterr().out.replace(",", " ").split())
    assert {
        "ncaps_demo",
        "PointCaps",
        "euclidean",
        "PointCapA",
        "SpreadLoss",
        "MNIST",
        "Accuracy",
    } <= words


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train pointcaps_modelnet1_quick", "Did you mean 'pointcaps_modelnet10_quick'?"),
        ("train custom.py", "no config file custom.py"),
        ("train pointcaps_modelnet10", "No data directory was given. Pass --data DIR"),
        ("train pointcaps_modelnet10 --data nowhere", "nowhere does not exist. Pass --data DIR"),
        ("train ncaps_mnist --data .", "has no MNIST/raw"),
        ("train pointcaps_modelnet40 --data shards", "for 40 classes, but the data has 2"),
        ("train ncaps_demo --data .", "Remove --data"),
        ("train ncaps_demo --cfg-options max_epochs=3", "Unknown config key 'max_epochs'"),
        ("train ncaps_demo --cfg-options train_cfg.max_epoch=3", "max_epoch"),
        ("train ncaps_demo --cfg-options lr", "must look like"),
        ("train ncaps_demo --cfg-options model.loss.type=SpredLoss", "Did you mean 'SpreadLoss'?"),
        (
            "train ncaps_demo --cfg-options optim_wrapper.optimizer.type=Adamm",
            "Did you mean 'Adam'?",
        ),
        (
            "train pointcaps_demo --cfg-options model.network.routing.type=euclid",
            "Did you mean 'euclidean'?",
        ),
        ("test nowhere", "nowhere does not exist. Pass a work dir"),
        ("test nowhere --out keep.png", "keep.png already exists. Pass --overwrite"),
        ("test nowhere --out keep.png/a.png", "keep.png is not a directory"),
        ("test nowhere --out a.txt", "must end in .png, .svg or .pdf"),
        ("robustness nowhere --out keep.png", "keep.png already exists. Pass --overwrite"),
        ("export nowhere keep.png --overwrite", "is not a directory"),
        *(
            (f"{command} --device cuda:99", "'cuda:99' is not available")
            for command in ("demo", "train ncaps_demo", "test m", "robustness m", "show m f")
        ),
        ("predict m f --device gpu", "device must be auto, cpu, cuda or cuda:N"),
        ("test .", "contains no checkpoint"),
    ],
)
def test_invalid_command_gives_one_line_error(command, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_modelnet(tmp_path / "shards")
    (tmp_path / "keep.png").write_text("user data")
    assert main(command.split()) == 1
    assert (tmp_path / "keep.png").read_text() == "user data"
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("caps: error: ")
    assert message in line


@pytest.mark.slow
def test_dataloader_worker_error_is_one_line(tmp_path, capsys):
    for name in ("a/1.png", "a/2.png"):
        (tmp_path / "train" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "train" / name).write_text(f"{name} is not an image")
    paths = ["--data", str(tmp_path), "--work-dir", str(tmp_path / "run")]
    assert (
        main(["train", "ncaps_folder", *paths, "--cfg-options", "train_dataloader.num_workers=1"])
        == 1
    )
    (line,) = capsys.readouterr().err.splitlines()
    assert ".png is not a readable image" in line


def test_benchmark_prints_lines_before_a_failed_check(monkeypatch, capsys):
    def run_failing_benchmark(*, device, sections):
        yield from (f"{section} on {device}" for section in sections)
        raise ValueError("1 check failed.")

    monkeypatch.setitem(vars(engine), "benchmark", run_failing_benchmark)
    assert main(["benchmark", "--device", "cpu", "--section", "a", "b", "--section", "c"]) == 1
    output = capsys.readouterr()
    assert output.out == "a on cpu\nb on cpu\nc on cpu\n"
    assert output.err == "caps: error: 1 check failed.\n"
