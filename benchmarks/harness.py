"""Process setup and table output that the benchmark scripts share."""

import os
import sys
from collections.abc import Mapping

import torch

from caps_plugins.engine.benchmarking import timing

# By default glibc returns each large tensor to the system, and page faults slow the baselines.
ALLOCATOR_SETTINGS = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "20000000000"}


def restart_with_allocator_settings() -> None:
    """Re-execute the script with `ALLOCATOR_SETTINGS`, which glibc reads only at startup."""
    if sys.platform == "linux" and not ALLOCATOR_SETTINGS.keys() <= os.environ.keys():
        environment = {**ALLOCATOR_SETTINGS, **os.environ}
        os.execve(sys.executable, [sys.executable, *sys.argv], environment)


def print_machine() -> None:
    """Print the processor, the thread count, torch's version and its vector instruction set."""
    print(
        timing.describe_machine(torch.device("cpu")),
        torch.backends.cpu.get_cpu_capability(),
        sep=", ",
    )


def print_header(title: str, *columns: str) -> None:
    """Print the title and header of a Markdown table."""
    print(timing.format_header(title, *columns))


def print_row(*cells: object) -> None:
    """Print one table row."""
    print(timing.format_row(*cells), flush=True)


def print_speedup_header(title: str) -> None:
    """Print the header for `print_speedups`."""
    print(timing.format_speedup_header(title))


def print_speedups(work: str, times: Mapping[str, float], targets: Mapping[str, float]) -> None:
    """Print one row per baseline. `times` starts with this package. `targets` are speedups."""
    print(*timing.format_speedups(work, times, targets), sep="\n", flush=True)
