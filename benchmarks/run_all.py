"""Run every CPU benchmark and plot the speedups: python benchmarks/run_all.py [FIGURE]."""

import argparse
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from matplotlib.figure import Figure

from caps_plugins.atomic_write import check_output_path, write_atomically

SCRIPTS = (
    "cpu.py",
    "layers.py",
    "readers.py",
    "data.py",
    "commands.py",
    "features.py",
    "memory.py",
    "large_cloud.py",
    "predict_memory.py pointcapsv2_modelnet40",
)


def run_scripts() -> Iterator[str]:
    """Print and yield each script's output lines."""
    for script, *arguments in map(str.split, SCRIPTS):
        command = [sys.executable, str(Path(__file__).with_name(script)), *arguments]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            for line in process.stdout:
                print(line, end="", flush=True)
                yield line
        if process.returncode:
            raise SystemExit(f"{script} failed.")


def parse_speedups(lines: Iterable[str]) -> dict[str, list[float]]:
    """Return each row's speedup over its fastest baseline, by table title."""
    tables: dict[str, dict[str, float]] = {}
    for line in lines:
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if line.startswith("### "):
            title, is_speedup_table = line[4:].partition(":")[0].strip(), False
        elif cells[1:4] == ["caps_plugins, ms", "Baseline", "Baseline, ms"]:
            is_speedup_table = True
        elif (
            len(cells) == 6
            and is_speedup_table
            and "---" not in line
            and "caps_plugins" not in cells[2]
        ):
            rows, speedup = tables.setdefault(title, {}), float(cells[3]) / float(cells[1])
            rows[cells[0]] = min(speedup, rows.get(cells[0], speedup))
    return {title: list(rows.values()) for title, rows in tables.items()}


def plot_speedups(tables: dict[str, list[float]], path: Path) -> None:
    figure = Figure(figsize=(8, 0.38 * len(tables) + 0.9), layout="constrained")
    axes = figure.subplots()
    for index, values in enumerate(tables.values()):
        colors = ["steelblue" if value >= 1 else "firebrick" for value in values]
        axes.scatter(values, [index] * len(values), c=colors, alpha=0.7)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlabel="Speedup over the fastest baseline, one point per input size")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yticks(range(len(tables)), list(tables))
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", nargs="?", type=Path, default=Path("work_dirs/performance.png"))
    parser.add_argument("--overwrite", action="store_true", help="replace an existing figure")
    args = parser.parse_args()
    figure_path = args.figure
    check_output_path(figure_path, overwrite=args.overwrite)
    speedups = parse_speedups(run_scripts())
    with write_atomically(figure_path, overwrite=args.overwrite) as temporary_path:
        plot_speedups(speedups, temporary_path)
    print(f"\n{figure_path}")
