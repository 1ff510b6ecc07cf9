"""Class targets."""

from torch import Tensor

from caps_plugins.checks import check_integral, check_shape
from caps_plugins.ops.backends import is_readable


def check_classes(target: Tensor, batch: int, classes: int) -> None:
    """Raise ValueError unless `target` has a class ID per sample. GPU values are not read."""
    check_shape("target", target, "B", B=batch)
    check_integral("target", target)
    if target.is_cpu and is_readable(target) and ((target < 0) | (target >= classes)).any():
        raise ValueError(
            f"target must contain class IDs from 0 to {classes - 1}, got {int(target.min())} to"
            f" {int(target.max())}. Check the model's num_classes."
        )


def select_decoded_class(scores: Tensor, target: Tensor | None) -> Tensor:
    """Return `target`, `[B]`, or without it the argmax of `scores`, `[B, K]`."""
    if target is None:
        return scores.argmax(dim=1)
    check_classes(target, *scores.shape)
    return target.long()
