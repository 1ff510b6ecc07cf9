"""Argument checks. Each message names the parameter, the constraint and the actual value."""

from __future__ import annotations

from collections.abc import Collection
from difflib import get_close_matches
from numbers import Integral
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def check_shape(name: str, tensor: Tensor, axes: str, **sizes: int | None) -> None:
    """Raise ValueError unless `tensor` has the expected shape, or TypeError if it is no tensor.

    Args:
        name: Parameter name for the message.
        tensor: The value to check.
        axes: Axis names, such as `"B N D"`. A leading `...` matches any number of axes.
        **sizes: Required size by axis name. An omitted or `None` size is unconstrained.
    """
    if not hasattr(tensor, "dim"):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}.")
    names = axes.split()
    fixed = names[1:] if names[0] == "..." else names
    leading_count = tensor.dim() - len(fixed)
    is_valid = leading_count == 0 or (leading_count > 0 and names[0] == "...")
    for index, axis in enumerate(fixed):
        size = sizes.get(axis)
        is_valid = is_valid and (size is None or tensor.shape[leading_count + index] == size)
    if not is_valid:
        expected = ", ".join(a if sizes.get(a) is None else f"{a}={sizes[a]}" for a in names)
        raise ValueError(f"{name} must have shape [{expected}], got {list(tensor.shape)}.")


def check_floating(name: str, tensor: Tensor) -> None:
    """Raise ValueError unless `tensor`, the parameter `name`, has a floating-point dtype."""
    if not tensor.is_floating_point():
        raise ValueError(f"{name} must be floating point, got {tensor.dtype}. Call .float() on it.")


def check_integral(name: str, tensor: Tensor) -> None:
    """Raise ValueError if `tensor`, the parameter `name`, has a floating-point dtype."""
    if tensor.is_floating_point():
        raise ValueError(
            f"{name} must have an integer dtype, got {tensor.dtype}. Call .long() on it."
        )


def check_positive(name: str, value: int) -> int:
    """Return `value`, the parameter `name`, or raise ValueError unless it is an integer >= 1."""
    if not isinstance(value, (int, Integral)) or value < 1:
        raise ValueError(f"{name} must be an integer >= 1, got {value!r}.")
    return value


def check_choice(label: str, name: object, choices: Collection[object]) -> None:
    """Raise ValueError, with the closest match, unless `name` is in `choices`.

    Args:
        label: What is being selected, such as `"routing"`, for the message.
        name: The value to check.
        choices: The valid values.
    """
    if name not in choices:
        names = sorted(map(str, choices))
        matches = get_close_matches(str(name), names, n=1)
        hint = f" Did you mean {matches[0]!r}?" if matches else ""
        raise ValueError(f"Unknown {label} {name!r}.{hint} Choices: {', '.join(names)}.")
