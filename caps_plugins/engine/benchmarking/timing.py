"""Times implementations side by side, and formats the results as Markdown tables."""

import platform
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

type Work = Callable[[], object]


def describe_machine(device: torch.device) -> str:
    """Return the name of `device`'s hardware, and torch's version."""
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    name = names[0] if names else platform.processor()
    return f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def read_clock() -> float:
    """Return the time in seconds, once the GPU, if one is in use, has finished its work."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def measure_seconds(work: Work, call_count: int = 1) -> float:
    """Return the mean time of `call_count` consecutive calls of `work`."""
    start = read_clock()
    for _ in range(call_count):
        work()
    return (read_clock() - start) / call_count


def time_implementations(implementations: Mapping[str, Work], repeats: int = 7) -> dict[str, float]:
    """Return median milliseconds. The implementations alternate, so other load slows them all."""
    for work in implementations.values():
        work()  # Compiles.
    counts = {name: max(1, int(0.05 / measure_seconds(w))) for name, w in implementations.items()}
    samples = [
        {name: measure_seconds(work, counts[name]) for name, work in implementations.items()}
        for _ in range(repeats)
    ]
    return {name: 1000 * statistics.median(s[name] for s in samples) for name in implementations}


def add_backward(function: Callable[..., Tensor], *inputs: Tensor) -> Work:
    """Return work that calls `function` and differentiates its sum by the leaf `inputs`."""
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    return lambda: torch.autograd.grad(function(*inputs).sum(), leaves)


def capture_graph(work: Work) -> Work:
    """Return the replay of `work` as a CUDA graph, which has no cost on the host."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
    with torch.cuda.graph(graph, stream=stream):
        work()
    return graph.replay


def format_row(*cells: object) -> str:
    """Return a table row, with floats rounded to about three digits."""
    texts = (
        f"{cell:{'.3g' if cell < 100 else '.0f'}}" if isinstance(cell, float) else str(cell)
        for cell in cells
    )
    return f"| {' | '.join(texts)} |"


def format_header(title: str, *columns: str) -> str:
    """Return a table's title and header."""
    return f"\n### {title}\n\n{format_row(*columns)}\n{'|---' * len(columns)}|"


def format_speedup_header(title: str) -> str:
    """Return the header for `format_speedups`."""
    return format_header(
        title, "Work", "caps_plugins, ms", "Baseline", "Baseline, ms", "Speedup", "Target"
    )


def format_speedups(
    work: str, times: Mapping[str, float], targets: Mapping[str, float]
) -> Iterator[str]:
    """Yield one row for each of `times` after the first, with speedups and their `targets`."""
    (_, own_time), *baselines = times.items()
    for baseline, baseline_time in baselines:
        speedup, target = baseline_time / own_time, targets.get(baseline)
        verdict = "" if target is None else f"{target} ({'met' if speedup >= target else 'missed'})"
        yield format_row(work, own_time, baseline, baseline_time, f"{speedup:.2f}", verdict)
