"""The invariants in plain PyTorch.

Each is a bilinear form of offsets under local and global covariance matrices, so there is no
eigendecomposition and no sign ambiguity. Vectors are `[3, ...]` and matrices `[3, 3, ...]` here,
because sums over a leading axis are much faster than over a last axis of size 3.
"""

import torch
from torch import Tensor

FEATURE_COUNT = 16
EPSILON = 1e-8  # Added to variances, for a cloud with a mean squared norm of 1.
COMPRESSION_OFFSET = 0.05


def compute_invariants(pos: Tensor, support: Tensor, graph: Tensor) -> tuple[Tensor, ...]:
    """See `caps_plugins.ops.invariants.api.compute_invariants`."""
    pos = pos.permute(2, 0, 1).contiguous()
    p = pos[:, :, : graph.shape[1]]
    g = 3 * (pos[:, None] * pos).mean(dim=3, keepdim=True)  # The global covariance, trace 3.
    g2 = _square(g) / 2
    offsets = _gather(pos, support) - p[..., None]
    shift = offsets.mean(dim=3)
    offsets = offsets - shift[..., None]
    c = (offsets[:, None] * offsets).mean(dim=4)  # The local covariance, scaled to trace 2 below.
    spread = c[0, 0] + c[1, 1] + c[2, 2] + EPSILON
    c, shift = c * (2 / spread), shift * (2 * spread.rsqrt())
    gp, g2p, cp = _apply(g, p), _apply(g2, p), _apply(c, p)
    point_features = _compress(
        *(_trace(c, c), _trace(c, _square(c)), _trace(c, g), _trace(c, g2)),
        *(_dot(shift, shift), _dot(shift, _apply(c, shift)), _dot(shift, p), _dot(shift, gp)),
        *(_dot(p, p), _dot(p, gp), _dot(p, g2p), _dot(p, cp)),
        *(_dot(cp, gp), _trace(g, g), _trace(g, g2), spread / spread.mean(dim=1, keepdim=True)),
    )
    covariance = c.permute(2, 3, 0, 1).contiguous()

    d = _gather(p, graph) - p[..., None]
    d = d * (_dot(d, d).mean(dim=(1, 2), keepdim=True) + EPSILON).rsqrt()
    c_j, shift_j = _gather(c.flatten(0, 1), graph).unflatten(0, (3, 3)), _gather(shift, graph)
    p, gp, g2p, shift, c, g = (tensor[..., None] for tensor in (p, gp, g2p, shift, c, g))
    cd, c_jd, gd = _apply(c, d), _apply(c_j, d), _apply(g, d)
    edge_features = _compress(
        *(_dot(d, d), _dot(d, cd), _dot(d, c_jd), _dot(d, gd)),
        *(_dot(d, p), _dot(d, gp), _dot(d, g2p), _dot(gd, gd) / 2),
        *(_dot(d, shift), _dot(d, shift_j), _dot(shift, shift_j), 2 - _trace(c, c_j)),
        *(_dot(cd, p), _dot(c_jd, p), _dot(cd, c_jd), _dot(cd, gd)),
    )
    return point_features, edge_features, covariance


def _gather(values: Tensor, neighbors: Tensor) -> Tensor:
    """Map `[C, B, S]` and `[B, Q, k]` to `[C, B, Q, k]`."""
    index = neighbors.flatten(1).expand(values.shape[0], -1, -1)
    return values.gather(2, index).unflatten(2, neighbors.shape[1:])


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(dim=0)


def _apply(matrix: Tensor, vector: Tensor) -> Tensor:
    return (matrix * vector).sum(dim=1)


def _square(matrix: Tensor) -> Tensor:
    return (matrix[:, :, None] * matrix).sum(dim=1)


def _trace(left: Tensor, right: Tensor) -> Tensor:
    """Return the trace of the product of two symmetric matrices."""
    return (left * right).sum(dim=(0, 1))


def _compress(*features: Tensor) -> Tensor:
    """Stack on a last axis, under a smooth signed square root that linearizes quadratic forms."""
    stacked = torch.stack(torch.broadcast_tensors(*features))
    return (stacked * (stacked.abs() + COMPRESSION_OFFSET).rsqrt()).movedim(0, -1).contiguous()
