"""The neighborhood ops in pure PyTorch."""

import torch
from torch import Tensor

from caps_plugins.ops.packing import get_cloud_index

# Sampling starts at the extreme in this direction, which no face of a CAD model is normal to.
START_DIRECTION = (0.5377, 0.3188, 0.7806)
CHUNK_PAIRS = 2**24


def farthest_points(
    pos: Tensor, ptr: Tensor, count: int, start_at_farthest: bool
) -> tuple[Tensor, Tensor]:
    """Return the rows, `[B, count]`, and how many of each cloud's are distinct points, `[B]`."""
    row_count, cloud_count = pos.shape[0], ptr.shape[0] - 1
    cloud, rows = get_cloud_index(ptr, 0, row_count), torch.arange(row_count, device=pos.device)
    finite_mask = pos.isfinite().all(dim=1)

    def find_first_maximum(values: Tensor) -> tuple[Tensor, Tensor]:
        values = values.where(finite_mask, -torch.inf)
        maximum = values.new_full((cloud_count,), -torch.inf).scatter_reduce(
            0, cloud, values, "amax"
        )
        candidates = torch.where(values < maximum[cloud], row_count, rows)
        first = rows.new_full((cloud_count,), row_count).scatter_reduce(
            0, cloud, candidates, "amin"
        )
        return first % row_count, maximum

    x, y, z = pos.unbind(dim=1)
    u, v, w = (x, y, z) if start_at_farthest else START_DIRECTION
    selected = [find_first_maximum(x * u + y * v + z * w)[0]]
    nearest, distinct_counts = pos.new_full((row_count,), torch.inf), torch.ones_like(selected[0])
    for _ in range(count - 1):
        nearest = torch.minimum(nearest, (pos - pos[selected[-1]][cloud]).square().sum(dim=1))
        row, distance = find_first_maximum(nearest)
        selected.append(row)
        distinct_counts = distinct_counts + (distance > 0)
    return torch.stack(selected, dim=1), distinct_counts


def k_nearest(queries: Tensor, ptr: Tensor, points: Tensor, k: int, start: int = 0) -> Tensor:
    """See `caps_plugins.ops.k_nearest`. `queries` may be the rows from `start` on."""
    cloud = get_cloud_index(ptr, start, start + queries.shape[0])
    distances = (queries[:, None] - points[cloud]).square().sum(dim=2)
    return distances.topk(k, dim=1, largest=False).indices


def k_nearest_in_chunks(queries: Tensor, ptr: Tensor, points: Tensor, k: int) -> Tensor:
    """Return `k_nearest`'s result in bounded memory."""
    rows = max(1, CHUNK_PAIRS // points.shape[1])
    chunks = enumerate(queries.split(rows))
    return torch.cat([k_nearest(chunk, ptr, points, k, index * rows) for index, chunk in chunks])


def gather_neighbors(x: Tensor, neighbors: Tensor) -> Tensor:
    """Index `[B, S, C]` by `[B, Q, k]`, which gives `[B, Q, k, C]`."""
    first = torch.arange(x.shape[0], device=x.device) * x.shape[1]
    rows = x.flatten(0, 1).index_select(0, (neighbors + first[:, None, None]).flatten())
    return rows.view(*neighbors.shape, x.shape[2])


def edge_max(x: Tensor, neighbors: Tensor) -> Tensor:
    """See `caps_plugins.ops.edge_max`."""
    return gather_neighbors(x, neighbors).max(dim=2).values - x[:, : neighbors.shape[1]]
