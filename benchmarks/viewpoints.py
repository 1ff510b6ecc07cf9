"""Print the accuracy of models trained on AffineMNIST, on upright, affine and rotated digits.

Usage: python benchmarks/viewpoints.py work_dirs/first work_dirs/second --data data/mnist
"""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path

from harness import print_header, print_row

from caps_plugins import engine
from caps_plugins.engine.checkpoint.loading import TrainedModel


def measure_accuracies(run: Path, data: Path) -> list[float]:
    """Return the accuracies of `run`. For rotated digits, its upright prior is turned off."""
    rotated: dict = {"test_dataloader.dataset.type": "RotatedMNIST"}
    if "upright_prior" in TrainedModel.open(run).cfg.model.network:
        rotated["model.network.upright_prior"] = 0.0
    with redirect_stdout(sys.stderr):
        return [
            engine.test(run, data=data, options=options)["accuracy"]
            for options in ({"test_dataloader.dataset.warp": False}, {}, rotated)
        ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="WORK_DIR")
    parser.add_argument("--data", type=Path, required=True, help="MNIST's directory")
    args = parser.parse_args()
    print_header("Accuracy on test digits", "Run", "Upright", "Affine", "Rotated")
    for run in args.runs:
        print_row(run.name, *(f"{value:.2f}" for value in measure_accuracies(run, args.data)))
