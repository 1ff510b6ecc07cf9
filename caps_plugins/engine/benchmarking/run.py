"""Runs the benchmark's sections."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from caps_plugins.checks import check_choice
from caps_plugins.devices import resolve_device
from caps_plugins.engine.benchmarking import checks, op_timings, timing, training

_TIMINGS = {
    "routing": op_timings.time_routing,
    "points": op_timings.time_point_ops,
    "training": training.time_training,
}
SECTIONS = ("checks", *_TIMINGS)
_CPU_DIVISOR = 8


def benchmark(
    *, device: str | torch.device | None = None, sections: Sequence[str] | None = None
) -> Iterator[str]:
    """Check and time the kernels and training, and yield the lines of a Markdown report.

    Args:
        device: Such as `"cuda:1"`. By default CUDA if it is available. A CPU gets smaller batches.
        sections: Some of `"checks"`, `"routing"`, `"points"` and `"training"`. By default all.

    Raises:
        ValueError: After the last line, if a check failed.
    """
    device, sections = resolve_device(device), sections or SECTIONS
    for section in sections:
        check_choice("section", section, SECTIONS)
    failures: list[str] = []
    start_time = timing.read_clock()
    yield timing.describe_machine(device)
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        for section in sections:
            torch.manual_seed(0)
            if section == "checks":
                yield from _run_checks(device, failures)
            else:
                yield from _TIMINGS[section](device, 1 if device.type == "cuda" else _CPU_DIVISOR)
    yield f"\nThe benchmark took {timing.read_clock() - start_time:.0f} s."
    if failures:
        raise ValueError(f"These checks failed: {'; '.join(failures)}.")


def _run_checks(device: torch.device, failures: list[str]) -> Iterator[str]:
    yield timing.format_header("Checks", "Check", "Relative error", "Limit", "Result")
    for name, check, limit in checks.list_checks(device):
        try:
            error = check()
            cells = f"{error:.1e}", "passed" if error <= limit else "FAILED"
        except (MemoryError, torch.OutOfMemoryError):
            cells = "", "skipped: too little memory"
        except Exception as failure:
            cells = "", f"FAILED: {type(failure).__name__}: {' '.join(str(failure).split())[-300:]}"
        if cells[1].startswith("FAILED"):
            failures.append(name)
        yield timing.format_row(name, cells[0], f"{limit:.0e}", cells[1])
