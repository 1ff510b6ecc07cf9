"""Losses on `[B, K]` class activations from 0 to 1."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from caps_plugins.checks import check_shape
from caps_plugins.ops.precision import upcast
from caps_plugins.ops.targets import check_classes


class ActivationLoss(nn.Module, ABC):
    """The call signature and reduction of the class losses, which match OpenMMLab's.

    Args:
        use_sigmoid: The input is logits, and the loss applies to their sigmoid.
        loss_weight: Factor applied to the result.
    """

    def __init__(self, *, use_sigmoid: bool = False, loss_weight: float = 1.0) -> None:
        super().__init__()
        self.use_sigmoid, self.loss_weight = use_sigmoid, loss_weight

    def forward(
        self,
        activation: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        avg_factor: float | Tensor | None = None,
    ) -> Tensor:
        """Compute the scalar loss of a batch.

        Args:
            activation: `[B, K]` class activations, or logits with `use_sigmoid=True`.
            target: `[B]` class indices, or `[B, K]` class weights (soft or multi-label).
            weight: `[B]` weight of each sample.
            avg_factor: Divisor of the sum over samples. By default, `B`.
        """
        check_shape("activation", activation, "B K")
        batch_size, class_count = activation.shape
        if target.dim() == 1:
            check_classes(target, batch_size, class_count)
        else:
            check_shape("target", target, "B K", B=batch_size, K=class_count)
        activation = upcast(activation)
        losses = self.compute_sample_losses(
            activation.sigmoid() if self.use_sigmoid else activation, target
        )
        if weight is not None:
            check_shape("weight", weight, "B", B=batch_size)
            losses = losses * weight
        loss = losses.mean() if avg_factor is None else losses.sum() / avg_factor
        return loss if self.loss_weight == 1 else self.loss_weight * loss

    @abstractmethod
    def compute_sample_losses(self, activation: Tensor, target: Tensor) -> Tensor:
        """Return the `[B]` losses of `activation`, `[B, K]`, for `target`, `[B]` or `[B, K]`."""


class MarginLoss(ActivationLoss):
    """The squared hinge loss of each class, summed over classes (PointCaps, Eq. 7).

    Args:
        upper: Activation above which a present class has no loss.
        lower: Activation below which an absent class has no loss.
        absent_weight: Weight of the absent classes.
        use_sigmoid: The input is logits, and the loss applies to their sigmoid.
        loss_weight: Factor applied to the result.
    """

    def __init__(
        self,
        *,
        upper: float = 0.9,
        lower: float = 0.1,
        absent_weight: float = 0.5,
        use_sigmoid: bool = False,
        loss_weight: float = 1.0,
    ) -> None:
        super().__init__(use_sigmoid=use_sigmoid, loss_weight=loss_weight)
        self.upper, self.lower, self.absent_weight = upper, lower, absent_weight

    def compute_sample_losses(self, activation: Tensor, target: Tensor) -> Tensor:
        """Return the `[B]` losses of `activation`, `[B, K]`, for `target`, `[B]` or `[B, K]`."""
        weights = _make_class_weights(activation, target)
        present_loss = weights * (self.upper - activation).relu().square()
        absent_loss = self.absent_weight * (1 - weights) * (activation - self.lower).relu().square()
        return (present_loss + absent_loss).sum(dim=1)


class LogLoss(ActivationLoss):
    """The cross-entropy of class probabilities, such as the scores of `PointCapsV2`.

    Args:
        label_smoothing: Fraction of each target that is spread uniformly over all classes.
        loss_weight: Factor applied to the result.
    """

    def __init__(self, *, label_smoothing: float = 0.0, loss_weight: float = 1.0) -> None:
        super().__init__(loss_weight=loss_weight)
        self.label_smoothing = label_smoothing

    def compute_sample_losses(self, activation: Tensor, target: Tensor) -> Tensor:
        """Return the `[B]` losses of `activation`, `[B, K]`, for `target`, `[B]` or `[B, K]`."""
        weights = (1 - self.label_smoothing) * _make_class_weights(activation, target)
        weights = weights + self.label_smoothing / activation.shape[1]
        log_probabilities = activation.clamp_min(torch.finfo(activation.dtype).tiny).log()
        return -(weights * log_probabilities).sum(dim=1)


class SpreadLoss(ActivationLoss):
    """Penalizes each class within `margin` of the target class (Hinton et al. 2018; NCaps, IV-E).

    With `[B, K]` targets, the pair of target class `t` and other class `k` has the weight
    `target[t] * (1 - target[k])`.

    Args:
        margin: Initial margin. It is stored in a device buffer, so `set_margin` takes effect in
            compiled and CUDA graphs.
        use_sigmoid: The input is logits, and the loss applies to their sigmoid.
        loss_weight: Factor applied to the result.
    """

    margin: Tensor

    def __init__(
        self, *, margin: float = 0.2, use_sigmoid: bool = False, loss_weight: float = 1.0
    ) -> None:
        super().__init__(use_sigmoid=use_sigmoid, loss_weight=loss_weight)
        self.register_buffer("margin", torch.tensor(float(margin)), persistent=False)

    def set_margin(self, margin: float) -> None:
        """Write `margin` to the buffer in place."""
        self.margin.fill_(margin)

    def compute_sample_losses(self, activation: Tensor, target: Tensor) -> Tensor:
        """Return the `[B]` losses of `activation`, `[B, K]`, for `target`, `[B]` or `[B, K]`."""
        weights = _make_class_weights(activation, target)
        if target.dim() == 1:
            threshold = (weights * activation).sum(dim=1, keepdim=True) - self.margin
            return ((1 - weights) * (activation - threshold).relu().square()).sum(dim=1)

        # Prefix sums over the sorted classes cover all pairs without a [B, K, K] tensor.
        negated, order = (-activation).sort(dim=1)
        other_weights = (1 - weights).gather(1, order)
        threshold = activation - self.margin
        violation_count = torch.searchsorted(negated.detach(), -threshold.detach())
        prefix_sums = ((other_weights * negated**power).cumsum(dim=1) for power in range(3))
        weight_sum, linear_sum, square_sum = (
            nn.functional.pad(sums, (1, 0)).gather(1, violation_count) for sums in prefix_sums
        )
        pair_losses = square_sum + 2 * threshold * linear_sum + threshold.square() * weight_sum
        diagonal_losses = (1 - weights) * self.margin.square()
        return (weights * (pair_losses - diagonal_losses)).sum(dim=1)


def _make_class_weights(activation: Tensor, target: Tensor) -> Tensor:
    if target.dim() != 1:
        return target.to(activation.dtype)
    return torch.zeros_like(activation).scatter(1, target[:, None].long(), 1.0)
