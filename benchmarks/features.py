"""Time each command on generated files, at a small size and at ten times that size."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from harness import print_header, print_machine, print_row
from PIL import Image

from caps_plugins import cli, io
from caps_plugins.engine.benchmarking.timing import measure_seconds
from caps_plugins.engine.benchmarking.workloads import make_surface_clouds

CLOUD_MODEL, IMAGE_MODEL = "pointcapsv2_modelnet40", "ncapsv2_nano_fashion_mnist"
ONE_EPOCH = "--cfg-options train_cfg.max_epochs=1"


def make_class_paths(directory: Path, count: int, suffix: str) -> list[Path]:
    """Return `count` paths that alternate between two class directories, which are created."""
    for name in "ab":
        (directory / name).mkdir(parents=True)
    return [directory / "ab"[index % 2] / f"{index}{suffix}" for index in range(count)]


def write_clouds(directory: Path, count: int, point_count: int, suffix: str = ".ply") -> None:
    write = io.write_ply if suffix == ".ply" else partial(np.savetxt, fmt="%.5f")
    clouds = make_surface_clouds(count, point_count)[1].numpy()
    for path, pos in zip(make_class_paths(directory, count, suffix), clouds, strict=True):
        write(path, pos)


def write_images(directory: Path, count: int, size: int) -> None:
    for path in make_class_paths(directory, count, ".jpg"):
        pixels = np.random.randint(256, size=(9, 9, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((size, size)).save(path)


def write_inputs(directory: Path, scale: int) -> None:
    for split, count in (("train", 20), ("test", 4)):
        write_clouds(directory / "clouds" / split, count * scale, 3000)
        write_images(directory / "images" / split, count * scale, 256)
    write_clouds(directory / "text", 24 * scale, 3000, ".xyz")
    write_clouds(directory / "scan", 1, 100_000 * scale)


def list_commands(inputs: Path, outputs: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield each command's description at the small size, and its arguments."""
    for work, command in {
        "`predict` on 24 PLY files": f"predict {CLOUD_MODEL} <clouds",
        "`predict` on 24 XYZ files": f"predict {CLOUD_MODEL} <text",
        "`predict` on 24 JPEG files": f"predict {IMAGE_MODEL} <images",
        "`predict --parts` on 100,000 points": f"predict {CLOUD_MODEL} <scan --parts --json",
        "`show` on 100,000 points": f"show {CLOUD_MODEL} <scan/a/0.ply --out >figures",
        "`finetune` on 20 clouds": f"finetune {CLOUD_MODEL} --data <clouds --work-dir >cloud_run",
        "`finetune` on 20 images": f"finetune {IMAGE_MODEL} --data <images --work-dir >image_run",
        "`robustness` on 4 clouds": "robustness >cloud_run",
        "`robustness` on 4 images": "robustness >image_run",
        "`export` of that cloud model": "export >cloud_run >export",
    }.items():
        words = f"{command} {ONE_EPOCH if command.startswith('finetune') else ''}".split()
        roots = {"<": inputs, ">": outputs}
        yield work, [str(roots[word[0]] / word[1:]) if word[0] in roots else word for word in words]


def run_in_process(arguments: list[str]) -> None:
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()) as errors:
        status = cli.main(arguments)
    if status:
        raise RuntimeError(errors.getvalue())


def run_in_shell(arguments: list[str]) -> None:
    command = [sys.executable, "-m", "caps_plugins.cli", *arguments]
    subprocess.run(command, check=True, capture_output=True)


def main(directory: Path) -> None:
    os.environ["CAPS_CACHE"] = str(directory / "cache")
    print_machine()
    columns = []
    runs = (1, run_in_process), (1, run_in_process), (10, run_in_process), (1, run_in_shell)
    for index, (scale, run) in enumerate(runs):
        inputs, outputs = directory / f"inputs_{index}", directory / f"outputs_{index}"
        write_inputs(inputs, scale)
        commands = list_commands(inputs, outputs)
        columns.append({work: measure_seconds(partial(run, words)) for work, words in commands})
    print_header("Features", "Work", "In Python, s", "At 10 times the size, s", "From the shell, s")
    for work in columns[0]:  # The first run imports and compiles.
        print_row(work, *(column[work] for column in columns[1:]))


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
