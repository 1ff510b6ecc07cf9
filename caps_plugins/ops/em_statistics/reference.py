"""The EM statistics in pure PyTorch. `api.py` documents the arguments."""

from torch import Tensor


def compute_moments(votes: Tensor, center: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weighted sums over children of `votes - center` and of its square."""
    deltas = votes - center[:, None]
    weighted = weights[..., None] * deltas
    return weighted.sum(dim=1), (weighted * deltas).sum(dim=1)


def evaluate_quadratic(votes: Tensor, center: Tensor, linear: Tensor, square: Tensor) -> Tensor:
    """Return `linear . deltas + square . deltas²`, with `deltas = votes - center`."""
    deltas = votes - center[:, None]
    return (deltas * (linear[:, None] + square[:, None] * deltas)).sum(dim=3)
