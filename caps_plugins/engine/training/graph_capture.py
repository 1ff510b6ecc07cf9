"""Captures a function as a CUDA graph, and keeps the graph only if it repeats an eager call."""

import pickle
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_MAX_MEMORY_FRACTION = 0.45  # A graph keeps its memory, and an eager step needs as much again.
_MAX_ERROR = 0.05  # Atomic additions change the rounding of bfloat16 gradients between calls.


class Capture(NamedTuple):
    """A function that has run once.

    Attributes:
        graph: Its graph, or `None` if `obstacle` says why there is none.
        outputs: What it returned. Each replay overwrites these tensors.
    """

    graph: torch.cuda.CUDAGraph | None
    outputs: dict[str, Tensor]
    obstacle: str = ""


def run_and_capture(function: Callable[[], dict[str, Tensor]], state: Sequence[Tensor]) -> Capture:
    """Run `function` eagerly and as a graph from the same state, and compare the two.

    Args:
        function: Work on the current GPU. In total it takes effect once.
        state: Every tensor that it changes in place.
    """
    stream, before = torch.cuda.Stream(), _copy_state(state)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), _detect_host_dependence() as obstacles:
        expected = function()
    torch.cuda.current_stream().wait_stream(stream)
    if torch.cuda.max_memory_allocated() > _MAX_MEMORY_FRACTION * torch.cuda.mem_get_info()[1]:
        obstacles.append("needs too much memory")
    if obstacles:
        return Capture(None, expected, obstacles[0])

    after, graph = _copy_state(state), torch.cuda.CUDAGraph()
    try:
        # Other threads, such as the one that pins memory, keep calling CUDA meanwhile.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            actual = function()
    except RuntimeError as error:
        return Capture(None, expected, f"cannot be captured ({str(error).splitlines()[0]})")
    _restore_state(state, before)
    graph.replay()
    changes = (
        [
            *outputs.values(),
            *(new.float() - old.float() for new, old in zip(values, before[1], strict=True)),
        ]
        for outputs, values in ((actual, state), (expected, after[1]))
    )
    actual_values, expected_values = (torch.cat([t.flatten().float() for t in c]) for c in changes)
    if (actual_values - expected_values).norm() <= _MAX_ERROR * expected_values.norm():
        return Capture(graph, actual)
    _restore_state(state, after)
    return Capture(None, expected, "gives other results when it is replayed")


def _copy_state(state: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    return torch.cuda.get_rng_state(), [tensor.detach().clone() for tensor in state]


def _restore_state(state: Sequence[Tensor], saved: tuple[Tensor, list[Tensor]]) -> None:
    torch.cuda.set_rng_state(saved[0])
    for tensor, value in zip(state, saved[1], strict=True):
        tensor.detach().copy_(value)


def _serialize_host_random_states() -> bytes:
    states: Any = random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()
    return pickle.dumps(states)


@contextmanager
def _detect_host_dependence() -> Iterator[list[str]]:
    """Yield a list that, on exit, says what the block did that a graph would not repeat."""
    obstacles: list[str] = []
    states, mode = _serialize_host_random_states(), torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield obstacles
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    for warning in caught:
        if "called a synchronizing" in str(warning.message):
            obstacles.append(f"waits for the GPU at {warning.filename}:{warning.lineno}")
    if _serialize_host_random_states() != states:
        obstacles.append("draws random numbers on the CPU")
