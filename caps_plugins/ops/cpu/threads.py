"""Runs kernels that release the GIL on `torch.get_num_threads()` threads."""

import ctypes
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch

_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_MIN_OPERATIONS_PER_THREAD = 1_000_000  # Less work finishes before a second thread starts.
_is_forked = False
_thread_state = threading.local()


def _record_fork() -> None:
    global _is_forked
    _is_forked = True  # The parent's threads are not in this process: waiting for them would hang.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_record_fork)


def get_thread_count() -> int:
    """Return the number of threads available: 1 after a fork or inside a `run_parallel` job."""
    return 1 if _is_forked or getattr(_thread_state, "in_job", False) else torch.get_num_threads()


def split_evenly(item_count: int, operations_per_item: int) -> list[tuple[int, int, int]]:
    """Split `range(item_count)` into `(part, start, stop)` tuples, at most one per thread."""
    max_part_count = item_count * operations_per_item // _MIN_OPERATIONS_PER_THREAD
    part_count = max(1, min(get_thread_count(), item_count, max_part_count))
    return [
        (part, item_count * part // part_count, item_count * (part + 1) // part_count)
        for part in range(part_count)
    ]


def run_parallel[Result](function: Callable[..., Result], jobs: list[tuple]) -> list[Result]:
    """Return `[function(*job) for job in jobs]`, computed in parallel."""
    thread_count = min(get_thread_count(), len(jobs))
    if thread_count <= 1:
        return [function(*job) for job in jobs]

    def run_job(job: tuple) -> Result:
        _thread_state.in_job = True
        try:
            return function(*job)
        finally:
            _thread_state.in_job = False

    start_parallel_region = _load_openmp_entry()
    if start_parallel_region is None:
        return list(_get_fallback_pool(get_thread_count()).map(run_job, jobs))

    pending_jobs = list(enumerate(jobs))[::-1]
    results: dict[int, Result] = {}
    errors: list[BaseException] = []

    def run_pending_jobs(_: object) -> None:
        try:
            while not errors:
                try:
                    job_index, job = pending_jobs.pop()
                except IndexError:
                    return
                results[job_index] = run_job(job)
        except BaseException as error:  # ctypes would print and discard it.
            errors.append(error)

    # Use all threads even for fewer jobs: OpenMP terminates those that a smaller team omits.
    start_parallel_region(_Task(run_pending_jobs), None, get_thread_count(), 0)
    if errors:
        raise errors[0]
    return [results[job_index] for job_index in range(len(jobs))]


@cache
def _load_openmp_entry() -> Callable[..., None] | None:
    """Return `GOMP_parallel` of PyTorch's OpenMP runtime, or None if it is not loaded.

    Its threads spin for milliseconds after each op, so a second pool would compete with them.
    """
    entry = getattr(ctypes.CDLL(None), "GOMP_parallel", None) if os.name == "posix" else None
    if entry is not None:
        entry.argtypes = [_Task, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        entry.restype = None
    return entry


@cache
def _get_fallback_pool(thread_count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_count, thread_name_prefix="caps_plugins")
