"""Time the overhead of `caps` in training, testing, prediction, startup and onnxruntime."""

import copy
import statistics
import subprocess
import sys
import time
from contextlib import redirect_stdout
from functools import partial
from importlib.util import find_spec
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import numpy as np
import torch
from harness import print_machine, print_speedup_header, print_speedups
from mmengine.hooks import Hook
from mmengine.runner import Runner
from PIL import Image

from caps_plugins import engine, io
from caps_plugins.engine.benchmarking.timing import measure_seconds, time_implementations
from caps_plugins.engine.benchmarking.workloads import make_surface_clouds
from caps_plugins.registry import DATASETS, HOOKS

CLOUD_MODEL, IMAGE_MODEL = "pointcapsv2_modelnet40", "ncapsv2_nano_fashion_mnist"


@HOOKS.register_module()
class BaselineStepHook(Hook):
    """Before each step, time one on a copy of the model without the Runner, under equal load."""

    priority = "HIGHEST"

    def before_train(self, runner: Runner) -> None:
        self.model, self.optimizer = copy.deepcopy((runner.model, runner.optim_wrapper.optimizer))
        self.epoch_times: list[tuple[float, float]] = []

    def before_train_epoch(self, runner: Runner) -> None:
        self.batches, self.baseline_seconds = iter(runner.train_dataloader), 0.0
        self.start_time = time.perf_counter()

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: dict) -> None:
        self.baseline_seconds += measure_seconds(
            partial(self._run_step, runner.optim_wrapper.mixed)
        )

    def after_train_epoch(self, runner: Runner) -> None:
        self.epoch_times.append(
            (time.perf_counter() - self.start_time - self.baseline_seconds, self.baseline_seconds)
        )

    def _run_step(self, use_autocast: bool) -> None:
        with torch.autocast("cpu", enabled=use_autocast):
            losses = self.model(
                **self.model.data_preprocessor(next(self.batches), True), mode="loss"
            )
        self.optimizer.zero_grad()
        sum(losses.values()).backward()
        self.optimizer.step()

    def after_train(self, runner: Runner) -> None:
        steps = len(runner.train_dataloader)
        runner_time, baseline_time = (
            1000 * statistics.median(column) / steps
            for column in zip(*self.epoch_times[1:], strict=True)
        )
        BaselineStepHook.result = {"caps_plugins": runner_time, "plain loop": baseline_time}


def benchmark_training(config: str, size: int, directory: Path) -> None:
    options = {
        "train_cfg.max_epochs": 6,
        "train_cfg.val_interval": 6,
        "train_dataloader.dataset.size": size,
    }
    hooks = [*engine.load_config(config).get("custom_hooks", []), dict(type="BaselineStepHook")]
    with redirect_stdout(StringIO()):
        engine.train(
            config, work_dir=directory / config, options={**options, "custom_hooks": hooks}
        )
    print_speedups(f"A step of {config}", BaselineStepHook.result, {"plain loop": 0.91})


def benchmark_testing(run: Path, size: int) -> None:
    options = {"test_dataloader.dataset.size": size}
    cfg, model = engine.load_config(run.name, options=options), engine.load_model(run)
    collate = engine.Predictor(run).input.collate

    @torch.no_grad()
    def run_forward_only() -> None:
        dataset = DATASETS.build(cfg.test_dataloader.dataset)
        for indices in torch.arange(size).split(cfg.test_dataloader.batch_size):
            model(**collate([dataset[int(index)][0] for index in indices]))

    def run_test() -> None:
        with redirect_stdout(StringIO()):
            engine.test(run, options=options)

    print_speedups(
        f"Test {size} clouds",
        time_implementations({"caps_plugins": run_test, "forward only": run_forward_only}, 1),
        {},
    )


def write_scans(directory: Path, file_count: int, point_count: int) -> list[Path]:
    directory = Path(mkdtemp(dir=directory))
    for index, pos in enumerate(make_surface_clouds(file_count, point_count)[1].numpy()):
        io.write_ply(directory / f"{index}.ply", pos)
    return sorted(directory.iterdir())


def benchmark_prediction(predictor: engine.Predictor, files: list[Path], work: str) -> None:
    @torch.no_grad()
    def run_forward_only() -> None:
        for start in range(0, len(files), 32):
            clouds = [io.read_points(file).pos[:2048] for file in files[start : start + 32]]
            pos = torch.stack([torch.tensor(cloud) for cloud in clouds])
            batch = torch.arange(len(pos)).repeat_interleave(pos.shape[1])
            predictor.model.network(None, pos.flatten(0, 1), batch)

    implementations = {
        "caps_plugins": lambda: list(predictor.stream(files)),
        "read and forward": run_forward_only,
    }
    print_speedups(f"Predict {work}", time_implementations(implementations, 1), {})


def benchmark_startup(directory: Path) -> None:
    def run_python(*args: object) -> None:
        subprocess.run([sys.executable, *map(str, args)], check=True, capture_output=True)

    scan, table, image = (
        write_scans(directory, 1, 3000)[0],
        directory / "a.xyz",
        directory / "a.png",
    )
    np.savetxt(table, io.read_points(scan).pos)
    Image.new("L", (28, 28), 90).save(image)
    predict = partial(run_python, "-m", "caps_plugins.cli", "predict")
    commands = {
        "a PLY file": partial(predict, CLOUD_MODEL, scan),
        "an XYZ file": partial(predict, CLOUD_MODEL, table),
        "a PNG file": partial(predict, IMAGE_MODEL, image),
        "import torch": partial(run_python, "-c", "import torch"),
    }
    samples = [{name: measure_seconds(run) for name, run in commands.items()} for _ in range(3)]
    times = {name: 1000 * statistics.median(row[name] for row in samples) for name in commands}
    baseline = {"import torch": times.pop("import torch")}
    for name, milliseconds in times.items():
        work = f"`caps predict` on {name}, from the shell"
        print_speedups(work, {"caps_plugins": milliseconds, **baseline}, {"import torch": 0.5})


@torch.no_grad()
def benchmark_onnx(predictor: engine.Predictor, path: Path) -> None:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # It would slow torch.
    session = onnxruntime.InferenceSession(engine.export(CLOUD_MODEL, path), options)
    graph = predictor.model.build_onnx_graph(predictor.input).eval()
    for batch_size in (1, 16):
        pos = graph.make_example_inputs(batch_size, 1024)["pos"]
        run_session = partial(session.run, None, {"pos": pos.numpy()})
        times = time_implementations({"caps_plugins": run_session, "torch": partial(graph, pos)})
        print_speedups(f"onnxruntime on {batch_size} x 1024 points", times, {"torch": 1})


def main(directory: Path) -> None:
    print_machine()
    print_speedup_header("Commands")
    benchmark_training("pointcaps_demo", 1200, directory)
    benchmark_training("ncaps_demo", 1500, directory)
    for size in (300, 3000):
        benchmark_testing(directory / "pointcaps_demo", size)
    predictor = engine.Predictor(CLOUD_MODEL)
    for files, points in ((32, 3000), (320, 3000), (8, 300_000)):
        scans = write_scans(directory, files, points)
        benchmark_prediction(predictor, scans, f"{files} files of {points:,} points")
    benchmark_startup(directory)
    if find_spec("onnxruntime"):
        benchmark_onnx(predictor, directory / "model.onnx")


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
