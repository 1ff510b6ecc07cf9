"""The two passes over the votes in EM routing. Each computes the other's gradient.

Both use `deltas = votes - center`. A center near the mean avoids catastrophic cancellation.
"""

from torch import Tensor

from caps_plugins.ops.backends import choose_backend
from caps_plugins.ops.em_statistics import custom_op, reference


def compute_moments(votes: Tensor, center: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the weighted first and second moments of the votes about `center`.

    Args:
        votes: `[B, N, M, D]`.
        center: `[B, M, D]`. It is treated as a constant and receives no gradient.
        weights: `[B, N, M]`.

    Returns:
        The sums over `N` of `weights * deltas` and of `weights * deltas²`, each `[B, M, D]`.
    """
    if choose_backend("auto", "votes", votes) == "numba":
        return custom_op.compute_moments(votes, center.detach(), weights)
    return reference.compute_moments(votes, center.detach(), weights)


def evaluate_quadratic(votes: Tensor, center: Tensor, linear: Tensor, square: Tensor) -> Tensor:
    """Evaluate each parent's diagonal quadratic form at its votes.

    Args:
        votes: `[B, N, M, D]`.
        center: `[B, M, D]`. It is treated as a constant and receives no gradient.
        linear: `[B, M, D]`, the coefficients of `deltas`.
        square: `[B, M, D]`, the coefficients of `deltas²`.

    Returns:
        `[B, N, M]`, the sum over `D` of `linear * deltas + square * deltas²`.
    """
    if choose_backend("auto", "votes", votes) == "numba":
        return custom_op.evaluate_quadratic(votes, center.detach(), linear, square)
    return reference.evaluate_quadratic(votes, center.detach(), linear, square)
