"""Layers of the local stem, which operate on a fixed-size sample of each cloud, `[B, S, C]`."""

import torch
from torch import Tensor, nn

from caps_plugins.layers.norm import RowNorm
from caps_plugins.ops import edge_max
from caps_plugins.ops.neighborhood.reference import gather_neighbors

SURFACE_CHANNELS = 9


def compute_surface_features(pos: Tensor, neighbors: Tensor) -> Tensor:
    """Describe each neighborhood by its covariance and centroid offset, at unit total variance.

    The covariance encodes the surface normal, and the offset indicates a boundary point.

    Args:
        pos: `[B, S, 3]` positions.
        neighbors: `[B, S, k]` indices into `pos`.

    Returns:
        `[B, S, 9]`: three variances, three covariances and the offset.
    """
    # [3, k, B, S]: the reductions below then run over contiguous rows.
    offsets = (gather_neighbors(pos, neighbors) - pos[:, :, None]).permute(3, 2, 0, 1).contiguous()
    shift = offsets.mean(dim=1)
    centered = offsets - shift[:, None]
    variances = centered.square().sum(dim=1)
    products = (centered * centered.roll(1, dims=0)).sum(dim=1)
    total_variance = variances.sum(dim=0) + 1e-12
    channels = torch.cat(
        [variances / total_variance, products / total_variance, shift * total_variance.rsqrt()]
    )
    return channels.permute(1, 2, 0).contiguous()


class LocalBlock(nn.Module):
    """A residual MLP, then a residual maximum over the feature differences to the neighbors.

    As in DeLA (Chen et al. 2023), weights are applied to points and never to edges.

    Args:
        width: Number of channels.
        drop_path: Probability of dropping a residual branch for a sample.
    """

    def __init__(self, width: int, drop_path: float) -> None:
        super().__init__()
        self.mlp = nn.Sequential(
            nn.Linear(width, 2 * width),
            nn.ReLU(),
            nn.Linear(2 * width, width, bias=False),
            RowNorm(width, gain=0.3),
        )
        self.edges = nn.Linear(width, width, bias=False)
        self.edge_norm = RowNorm(width, gain=0.3)
        self.drop_path = drop_path

    def forward(self, x: Tensor, neighbors: Tensor) -> Tensor:
        """Refine `x`, `[B, S, width]`, over the indices `neighbors`, `[B, S, k]`."""
        x = self._add_residual(x, self.mlp(x))
        return self._add_residual(x, self.edge_norm(edge_max(self.edges(x), neighbors)))

    def _add_residual(self, x: Tensor, update: Tensor) -> Tensor:
        if not (self.training and self.drop_path):
            return x + update
        keep_probability = 1 - self.drop_path
        return x.addcmul(
            update, x.new_empty(x.shape[0], 1, 1).bernoulli_(keep_probability) / keep_probability
        )


class LocalStage(nn.Module):
    """Pools a level into a prefix of its points, and refines them with `LocalBlock`s.

    Args:
        in_channels: Channels of the input level.
        width: Channels of the output level.
        depth: Number of blocks.
        drop_path: Probability of dropping a residual branch for a sample.
    """

    def __init__(self, in_channels: int, width: int, depth: int, drop_path: float) -> None:
        super().__init__()
        self.edges, self.own = (nn.Linear(in_channels + 3, width, bias=False) for _ in range(2))
        self.edge_norm, self.own_norm = RowNorm(width), RowNorm(width, gain=0.5)
        self.blocks = nn.ModuleList(LocalBlock(width, drop_path) for _ in range(depth))

    def forward(self, x: Tensor, pos: Tensor, pooled: Tensor, neighbors: Tensor) -> Tensor:
        """Compute the `[B, Q, width]` features of the first `Q` input points.

        Args:
            x: `[B, S, in_channels]` input features.
            pos: `[B, S, 3]` input positions.
            pooled: `[B, Q, k]` neighbor indices into the input level.
            neighbors: `[B, Q, k]` neighbor indices into the output level.
        """
        x = torch.cat([x, pos.to(x.dtype)], dim=2)
        center = self.own_norm(self.own(x[:, : pooled.shape[1]]))
        x = (center + self.edge_norm(edge_max(self.edges(x), pooled))).relu_()
        for block in self.blocks:
            x = block(x, neighbors)
        return x
