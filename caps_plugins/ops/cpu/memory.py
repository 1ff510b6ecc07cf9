"""Allocation of arrays that are aligned to cache lines."""

import math
import mmap
import threading
from contextlib import suppress
from typing import Any

import numpy as np

from caps_plugins.ops.cpu.jit import inlined, intrinsic

_CACHE_LINE_BYTES = 64
_thread_state = threading.local()


def allocate_aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return an uninitialized aligned array.

    NumPy's allocator, unlike PyTorch's, requests huge pages, which avoids most page faults.
    """
    size = math.prod(shape) * dtype.itemsize
    buffer = np.empty(size + _CACHE_LINE_BYTES, np.uint8)
    offset = -buffer.__array_interface__["data"][0] % _CACHE_LINE_BYTES
    return buffer[offset : offset + size].view(dtype).reshape(shape)


def allocate_aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return an aligned array of zeros."""
    array = allocate_aligned(shape, dtype)
    array.fill(0)
    return array


def get_workspace(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return a view of a thread-local buffer, which the thread's next call reuses.

    The buffer is a separate mapping: the heap's small pages would cause a TLB miss on every row.
    """
    count = math.prod(shape)
    if len(getattr(_thread_state, "memory", b"")) <= count * dtype.itemsize:
        _thread_state.memory = mmap.mmap(
            -1, count * dtype.itemsize + _CACHE_LINE_BYTES, access=mmap.ACCESS_COPY
        )
        with suppress(AttributeError, OSError):  # Only Linux has huge pages, and not always.
            _thread_state.memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(_thread_state.memory, dtype, count).reshape(shape)


@inlined
def allocate_scratch(size: int, like: np.ndarray) -> np.ndarray:
    """Return `size` uninitialized aligned elements with the dtype of `like`, inside a kernel."""
    buffer = np.empty(size + _CACHE_LINE_BYTES, like.dtype)
    offset = -np.int64(buffer.ctypes.data) % _CACHE_LINE_BYTES // buffer.itemsize
    return buffer[offset : offset + size]


@intrinsic
def borrow(_: Any, array: Any) -> Any:
    """Return a view of the kernel's argument `array` that has no reference count.

    Numba updates the count around inlined calls and for each slice, which spills every vector
    register. The view does not keep the memory alive, so never borrow a local allocation.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        model = context.data_model_manager[array]
        return model.set(
            builder, args[0], model.get(builder, args[0], "meminfo").type(None), "meminfo"
        )

    return array(array), emit
