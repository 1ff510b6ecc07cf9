"""Plot several point cloud models under noise and outliers, as in PointCaps' Fig. 4.

Usage: python benchmarks/robustness.py work_dirs/first work_dirs/second --out both.png
"""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path

from harness import print_header, print_row

from caps_plugins import engine
from caps_plugins.atomic_write import check_output_path, write_atomically
from caps_plugins.viz.robustness import plot_robustness

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="WORK_DIR")
    parser.add_argument("--out", type=Path, default=Path("work_dirs/robustness.png"))
    parser.add_argument("--overwrite", action="store_true", help="replace an existing figure")
    args = parser.parse_args()
    check_output_path(args.out, overwrite=args.overwrite)
    with redirect_stdout(sys.stderr):
        results_by_run = {run.name: engine.robustness(run) for run in args.runs}
    with write_atomically(args.out, overwrite=args.overwrite) as temporary_path:
        plot_robustness(results_by_run, temporary_path)
    for corruption, level in (("noise", "std"), ("outliers", "fraction")):
        print_header(f"Accuracy under {corruption}", level, *results_by_run)
        for rows in zip(*(results[corruption] for results in results_by_run.values()), strict=True):
            print_row(rows[0][level], *(result["accuracy"] for result in rows))
