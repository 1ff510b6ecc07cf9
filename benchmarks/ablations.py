"""Train the papers' ablations at a reduced size with several seeds, and print their tables.

Usage: python benchmarks/ablations.py pointcaps data/modelnet10. An interrupted run resumes.
"""

import argparse
import runpy
import sys
from contextlib import redirect_stdout
from pathlib import Path
from statistics import mean, stdev
from typing import Any, NamedTuple

from harness import print_header, print_row

from caps_plugins import engine


class Ablation(NamedTuple):
    """A config and options that reduce its size. Variants are `{base_config}_{variant}`."""

    config: str
    options: dict[str, Any]
    metrics: tuple[str, ...]
    base_config: str
    variants: tuple[str, ...]

    def get_overrides(self, variant: str) -> dict[str, Any]:
        """Return the network options that the variant's file sets, without inherited ones."""
        if variant == "paper":
            return {}
        path = engine.list_configs()[f"{self.base_config}_{variant}"]
        return runpy.run_path(str(path))["model"]["network"]


ABLATIONS = {
    "pointcaps": Ablation(  # Table 3
        "pointcaps_modelnet10_quick",
        {"train_cfg.max_epochs": 8},
        ("accuracy", "chamfer_x1000"),
        "pointcaps_modelnet40",
        ("paper", "all_dot", "all_euclidean", "no_skip"),
    ),
    "ncaps": Ablation(  # Tables VII and VIII
        "ncaps_fashion_mnist_quick",
        {"train_cfg.max_epochs": 3, "model.network.stem_stride": 2},
        ("accuracy",),
        "ncaps_cifar10",
        ("norm", "norm_mix", "norm_vote", "paper", "vote_first"),
    ),
}


def train_and_test(
    ablation: Ablation, variant: str, seed: int, data: str, directory: Path
) -> list[float]:
    """Return the test metrics of the last checkpoint."""
    options = {
        **ablation.options,
        **{f"model.network.{key}": value for key, value in ablation.get_overrides(variant).items()},
        "randomness.seed": seed,
        "default_hooks.checkpoint.save_best": None,
        "train_cfg.val_interval": ablation.options["train_cfg.max_epochs"],
    }
    work_dir = directory / f"{variant}_{seed}"
    resume = any(work_dir.glob("*.pth"))
    with redirect_stdout(sys.stderr):
        engine.train(ablation.config, data=data, work_dir=work_dir, resume=resume, options=options)
        results = engine.test(work_dir)
    return [results[name] for name in ablation.metrics]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ablation", choices=ABLATIONS)
    parser.add_argument("data", metavar="DATA_DIR")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--work-dir", type=Path, default=Path("work_dirs/ablations"))
    args = parser.parse_args()
    if args.seeds < 2:
        parser.error(f"--seeds must be at least 2 for a standard deviation, got {args.seeds}.")
    ablation = ABLATIONS[args.ablation]
    print_header(
        f"Mean and standard deviation over {args.seeds} seeds", "Variant", *ablation.metrics
    )
    for name in ablation.variants:
        runs = [
            train_and_test(ablation, name, seed, args.data, args.work_dir / args.ablation)
            for seed in range(args.seeds)
        ]
        print_row(
            name,
            *(f"{mean(values):.2f} ± {stdev(values):.2f}" for values in zip(*runs, strict=True)),
        )
