"""Launches Triton kernels, with tile sizes from Triton's autotuner."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton

from caps_plugins.ops import backends

type Tile = dict[str, int]  # Compile-time sizes, with `num_warps` and `num_stages`.
type Grid = Callable[[Tile], tuple[int, ...]]

# Below this many elements a kernel is bound by its launch, and no tile size is faster.
MIN_TUNED_ELEMENTS = 2**23
_tuned_tiles: dict[tuple, Tile] = {}


def launch(
    kernel: Any,
    grid: Grid,
    tiles: Sequence[Tile],
    element_count: int,
    *args: Any,
    **constants: Any,
) -> Tile:
    """Run `kernel` on the device of `args[0]`, and return the tile that it used.

    Args:
        kernel: A Triton kernel. With several `tiles`, running it twice must change nothing.
        grid: Maps a tile to the program counts.
        tiles: The candidates for the autotuner. Small inputs use the first.
        element_count: The size of the work, compared with `MIN_TUNED_ELEMENTS`.
        *args: The kernel's run-time arguments.
        **constants: Its compile-time arguments, apart from the tile.
    """
    with torch.cuda.device_of(args[0]):
        tile = tiles[0]
        if len(tiles) > 1 and element_count >= MIN_TUNED_ELEMENTS:
            tile = _tune_tile(kernel, grid, tiles, args, constants)
        if 0 not in (program_counts := grid(tile)):
            kernel[program_counts](*args, **constants, **tile)
    return tile


def _tune_tile(
    kernel: Any, grid: Grid, tiles: Sequence[Tile], args: tuple, constants: dict[str, Any]
) -> Tile:
    key = id(kernel), args[0].device, args[0].dtype, *constants.values(), *tiles[0].values()
    if key not in _tuned_tiles:
        if backends.TRITON_INTERPRETS or torch.cuda.is_current_stream_capturing():
            return tiles[0]  # Neither can be timed.
        configs = [_make_config(**tile) for tile in tiles]
        tuner = triton.autotune(configs, key=list(constants), cache_results=True)(kernel)
        tuner[grid](*args, **constants)
        best = tuner.best_config.all_kwargs()
        _tuned_tiles[key] = {name: best[name] for name in tiles[0]}
    return _tuned_tiles[key]


def _make_config(num_warps: int, num_stages: int = 3, **sizes: int) -> triton.Config:
    return triton.Config(sizes, num_warps=num_warps, num_stages=num_stages)


def ceil_div(dividend: int, divisor: int) -> int:
    """Return `dividend / divisor` rounded up. `triton.cdiv` costs microseconds on the host."""
    return -(-dividend // divisor)


def round_up_to_power_of_2(size: int, minimum: int = 1) -> int:
    """Return the smallest power of 2 that is at least `size` and `minimum`."""
    return 1 << (max(size, minimum) - 1).bit_length()
