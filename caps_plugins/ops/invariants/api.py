"""The rotation-invariant input features of PointCapsScan."""

from torch import Tensor

from caps_plugins.ops.backends import is_readable
from caps_plugins.ops.cpu.threads import run_parallel, split_evenly
from caps_plugins.ops.invariants import reference

_OPERATIONS_PER_EDGE = 200


def compute_invariants(pos: Tensor, support: Tensor, graph: Tensor) -> tuple[Tensor, ...]:
    """Describe the first `Q` points of each cloud, and their edges, in rotation invariants.

    On a CPU a fused kernel runs, unless `pos` requires a gradient or the call is being traced.

    Args:
        pos: `[B, S, 3]` in float32 or float64, centered and with a mean squared norm of 1.
        support: `[B, Q, k]`, the indices below `S` that give each point's local covariance.
        graph: `[B, Q, k]`, each point's neighbors, as indices below `Q`.

    Returns:
        Point features `[B, Q, 16]`, edge features `[B, Q, k, 16]`, and the local covariances
        `[B, Q, 3, 3]` with a trace of 2, which rotate with `pos`.
    """
    if not (pos.is_cpu and is_readable(pos)) or pos.requires_grad:
        return reference.compute_invariants(pos, support, graph)
    from caps_plugins.ops.invariants.numba_kernels import fill_invariants

    cloud_count, point_count, k = graph.shape
    inputs = [tensor.contiguous().numpy() for tensor in (pos, support, graph)]
    if support.shape != graph.shape or len(pos) != cloud_count or point_count > pos.shape[1]:
        raise ValueError(
            f"support and graph must be [B, Q, k] for pos {list(pos.shape)}, got"
            f" {list(support.shape)} and {list(graph.shape)}."
        )
    for indices, limit in zip(inputs[1:], (pos.shape[1], point_count), strict=True):
        if not 0 <= indices.min() <= indices.max() < limit:
            raise IndexError(f"Neighbor indices must be from 0 to {limit - 1}.")
    shapes = (reference.FEATURE_COUNT,), (k, reference.FEATURE_COUNT), (3, 3)
    outputs = tuple(pos.new_empty(cloud_count, point_count, *shape) for shape in shapes)
    arrays = [*inputs, *(output.numpy() for output in outputs)]
    chunks = split_evenly(cloud_count, _OPERATIONS_PER_EDGE * point_count * k)
    run_parallel(fill_invariants, [(start, stop, *arrays) for _, start, stop in chunks])
    return outputs
