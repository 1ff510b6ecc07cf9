"""The Chamfer distance as a module."""

from torch import Tensor, nn

from caps_plugins.ops import chamfer_distance


class ChamferLoss(nn.Module):
    """The Chamfer distance (PointCaps, Eq. 8), averaged over the batch.

    Args:
        norm: 2 for squared Euclidean distances, 1 for Manhattan distances.
        backend: A backend of `ops.chamfer_distance`.
    """

    def __init__(self, *, norm: int = 2, backend: str = "auto") -> None:
        super().__init__()
        self.norm = norm
        self.backend = backend

    def forward(
        self, x: Tensor, y: Tensor, x_lengths: Tensor | None = None, y_lengths: Tensor | None = None
    ) -> Tensor:
        """Compute the scalar loss between two batches of clouds.

        Args:
            x: `[B, P, D]` padded clouds.
            y: `[B, Q, D]` padded clouds.
            x_lengths: `[B]` number of valid points in `x`. By default, `P`.
            y_lengths: `[B]` number of valid points in `y`. By default, `Q`.
        """
        return chamfer_distance(x, y, x_lengths, y_lengths, norm=self.norm, backend=self.backend)[0]
