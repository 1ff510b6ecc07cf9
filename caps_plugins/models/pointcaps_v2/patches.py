"""A decoder that generates one surface patch per part capsule."""

import math

import torch
from torch import Tensor, nn

from caps_plugins.checks import check_positive, check_shape
from caps_plugins.layers.norm import RowNorm
from caps_plugins.ops.precision import disable_autocast

_CONTROLS_PER_SIDE = 4  # Bicubic patches.


def make_bezier_basis(points: int) -> Tensor:
    """Return the `[points, 16]` bicubic Bézier basis at `points` evenly spaced parameters."""
    steps = torch.arange(points) + 0.5
    uv = torch.stack([steps / points, steps * (math.sqrt(5) - 1) / 2 % 1])[..., None]
    degree, powers = _CONTROLS_PER_SIDE - 1, torch.arange(_CONTROLS_PER_SIDE)
    binomials = torch.tensor([math.comb(degree, power) for power in range(_CONTROLS_PER_SIDE)])
    u_basis, v_basis = binomials * uv**powers * (1 - uv) ** (degree - powers)
    return (u_basis[:, :, None] * v_basis[:, None]).flatten(1)


class PatchDecoder(nn.Module):
    """Decodes part capsules to a cloud made of one Bézier patch per part.

    A part's pose, with the other parts as context, gives the control points of its patch. No layer
    runs per point, so the cost barely depends on `num_points`.

    Args:
        parts: Number of part capsules.
        part_dim: Pose size of a part capsule.
        num_points: Number of points in a reconstruction.
        width: Channels of the context MLP.
    """

    basis: Tensor

    def __init__(self, parts: int, part_dim: int, num_points: int, width: int = 256) -> None:
        super().__init__()
        self.parts, self.latent_dim = parts, parts * part_dim
        self.num_points = check_positive("num_points", num_points)
        coordinate_count = 3 * _CONTROLS_PER_SIDE**2
        self.context = nn.Sequential(
            nn.Linear(self.latent_dim, width, bias=False),
            RowNorm(width),
            nn.ReLU(),
            nn.Linear(width, width, bias=False),
            RowNorm(width),
            nn.ReLU(),
            nn.Linear(width, parts * coordinate_count),
        )
        self.own = nn.Conv1d(self.latent_dim, parts * coordinate_count, 1, groups=parts, bias=False)
        self.register_buffer("basis", make_bezier_basis(-(-num_points // parts)), persistent=False)

    def forward(self, latent: Tensor) -> Tensor:
        """Decode `latent`, `[B, parts * part_dim]`, to `[B, num_points, 3]` clouds."""
        check_shape("latent", latent, "B D", D=self.latent_dim)
        with disable_autocast(latent):  # Autocast would round coordinates to three digits.
            latent = latent.to(self.basis.dtype)
            controls = self.context(latent) + self.own(latent[..., None]).squeeze(2)
            # The factor limits the first Adam steps, which change all weights of a row at once.
            patches = self.basis @ (0.2 * controls).unflatten(1, (self.parts, -1, 3))
        return patches.flatten(1, 2)[:, : self.num_points]
