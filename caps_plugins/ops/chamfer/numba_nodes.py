"""Constants and inline helpers that the nearest-neighbor kernels share."""

import numpy as np

from caps_plugins.ops.cpu.jit import inlined
from caps_plugins.ops.cpu.simd import absolute

LEAF_SIZE = 32
MAX_DEPTH = 64


@inlined
def push_node(stack: np.ndarray, depth: int, node: int, leaf_start: int, leaf_stop: int) -> int:
    """Push a tree node and its range of leaves onto `stack`, and return the new depth."""
    stack[depth, 0], stack[depth, 1], stack[depth, 2] = node, leaf_start, leaf_stop
    return depth + 1


@inlined
def add_distance_term(total: np.ndarray, delta: np.ndarray, squared: bool) -> np.ndarray:
    """Return `total + delta²` if `squared`, and otherwise `total + |delta|`."""
    return total + delta * delta if squared else total + absolute(delta)
