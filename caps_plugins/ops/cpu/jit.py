"""Numba decorators with the options that every kernel uses."""

import zlib
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba.extending

# No `parallel=True`: it crashes forked DataLoader workers. See `threads.py` instead.
_compile = partial(numba.njit, nogil=True, error_model="numpy", no_cfunc_wrapper=True)

# Untyped: callers omit the typing context, which is the first parameter of an intrinsic.
intrinsic: Any = numba.extending.intrinsic


@cache
def _hash_sources(directory: Path) -> str:
    sources = sorted({*directory.glob("*.py"), *Path(__file__).parent.glob("*.py")})
    return f"{zlib.crc32(b''.join(path.read_bytes() for path in sources)):08x}"


def kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` on its first call, with a disk cache if a directory is writable."""
    # Numba invalidates its cache only when the kernel's file changes, but kernels inline code
    # from their directory and from this one. The hash in the name covers both.
    function.__qualname__ += f"_{_hash_sources(Path(function.__code__.co_filename).parent)}"
    try:
        return _compile(cache=True)(function)
    except RuntimeError:  # Neither the package nor the user's cache directory is writable.
        return _compile(cache=False)(function)


def inlined(function: Callable[..., Any]) -> Any:
    """Compile `function` inline into the kernels that call it."""
    return _compile(forceinline=True, no_cpython_wrapper=True)(function)
