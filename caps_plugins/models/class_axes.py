"""The `state_dict` entries of a classifier that depend on its classes, and their transfer."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from caps_plugins.models.segmentation import PartMask
from caps_plugins.routing import CTNRouting


class ClassAxis(NamedTuple):
    """A tensor axis with one block of elements per class.

    The axis is laid out as `K` leading blocks, any class-independent elements, then `K` trailing
    blocks.

    Attributes:
        axis: Index of the axis.
        block_size: Elements per class at the start of the axis.
        trailing_block_size: Elements per class at the end of the axis.
        indexes_parts: Whether the blocks belong to a segmenter's parts instead of its classes.
    """

    axis: int
    block_size: int
    trailing_block_size: int = 0
    indexes_parts: bool = False

    def select_elements(self, size: int, class_count: int, classes: Sequence[int]) -> Tensor:
        """Return the indices of the elements of `classes`, then of the class-independent ones.

        Args:
            size: Length of the axis.
            class_count: Number of classes along the axis.
            classes: Class indices to select.
        """
        leading_end = class_count * self.block_size
        trailing_start = size - class_count * self.trailing_block_size
        leading = torch.arange(leading_end).view(class_count, self.block_size)
        trailing = torch.arange(trailing_start, size).view(class_count, self.trailing_block_size)
        blocks = torch.cat([leading, trailing], dim=1)[list(classes)]
        return torch.cat([blocks.flatten(), torch.arange(leading_end, trailing_start)])


def find_class_axes(network: Any) -> dict[str, list[ClassAxis]]:
    """Find the `state_dict` entries whose shape depends on the classes.

    Args:
        network: A classifier with `num_classes` and `reset_classifier`, or a part segmenter. It is
            not modified.

    Returns:
        The class axes of each such entry, by key.
    """
    parts = _get_parts_per_class(network)
    if parts is None:
        class_axes = _find_growing_axes(network, network.num_classes + 1)
    else:
        class_axes = _find_growing_axes(network, [*parts, 1])
        for key, axes in _find_growing_axes(network, [*parts[:-1], parts[-1] + 1]).items():
            class_axes[key] = [
                entry._replace(indexes_parts=entry in axes) for entry in class_axes[key]
            ]
    for name, module in network.named_modules():
        key = f"{name}.to_pose.weight"
        if isinstance(module, CTNRouting) and key in class_axes:
            # This layer's input is the votes followed by one activation per class.
            rows, columns = class_axes[key]
            class_axes[key] = [rows, ClassAxis(1, columns.block_size - 1, 1)]
    return class_axes


def adapt_state_dict(
    network: Any,
    state_dict: Mapping[str, Tensor],
    source_classes: Sequence[str],
    target_classes: Sequence[str],
    source_parts_per_class: Sequence[int] | None = None,
) -> dict[str, Tensor]:
    """Convert weights trained on `source_classes` for a network that predicts `target_classes`.

    A class whose name is in both lists keeps its weights, at its new index. So do its parts, if
    their count is unchanged. All other classes and parts keep the values that `network` has now.

    Args:
        network: A classifier or segmenter with `len(target_classes)` classes. It is not modified.
        state_dict: Weights with `len(source_classes)` classes. Missing keys stay missing.
        source_classes: Class names of `state_dict`, in index order.
        target_classes: Class names of `network`, in index order.
        source_parts_per_class: Part count of each source class, if `state_dict` is a segmenter's.

    Returns:
        A new dict for `network.load_state_dict`.
    """
    if network.num_classes != len(target_classes):
        raise ValueError(
            f"target_classes must have num_classes={network.num_classes} names,"
            f" got {len(target_classes)}."
        )
    adapted, current = dict(state_dict), network.state_dict()
    source_labels = _list_labels(source_classes, source_parts_per_class)
    target_labels = _list_labels(target_classes, _get_parts_per_class(network))
    if source_labels == target_labels:
        return adapted
    for key, axes in find_class_axes(network).items():
        if key not in state_dict:
            continue
        source, target = state_dict[key].cpu(), current[key].to("cpu", copy=True)
        expected_shape = list(target.shape)
        source_grid, target_grid = ([*map(torch.arange, target.shape)] for _ in range(2))
        for entry in axes:
            old, new = (labels[entry.indexes_parts] for labels in (source_labels, target_labels))
            if not old:
                raise ValueError(f"Adapting {key!r} requires source_parts_per_class, got None.")
            size = target.shape[entry.axis]
            old_size = size + (len(old) - len(new)) * (entry.block_size + entry.trailing_block_size)
            old_index = {label: index for index, label in enumerate(old)}
            new_indices = [index for index, label in enumerate(new) if label in old_index]
            old_indices = [old_index[new[index]] for index in new_indices]
            expected_shape[entry.axis] = old_size
            source_grid[entry.axis] = entry.select_elements(old_size, len(old), old_indices)
            target_grid[entry.axis] = entry.select_elements(size, len(new), new_indices)
        if list(source.shape) != expected_shape:
            raise ValueError(
                f"state_dict[{key!r}] must have shape {expected_shape} for"
                f" {len(source_classes)} source classes, got {list(source.shape)}."
            )
        values = source[torch.meshgrid(*source_grid, indexing="ij")]
        target[torch.meshgrid(*target_grid, indexing="ij")] = values.to(target.dtype)
        adapted[key] = target
    return adapted


def _get_parts_per_class(network: nn.Module) -> list[int] | None:
    mask = getattr(network, "mask", None)
    return mask.parts_per_class if isinstance(mask, PartMask) else None


def _list_labels(classes: Sequence[str], parts: Sequence[int] | None) -> tuple[list, list]:
    """Return the labels along a class axis and along a part axis."""
    counts = zip(classes, parts, strict=True) if parts else ()
    part_labels = [(name, count, index) for name, count in counts for index in range(count)]
    return list(classes), part_labels


def _find_growing_axes(network: nn.Module, size: int | list[int]) -> dict[str, list[ClassAxis]]:
    """Return the axes that grow, and by how much, under `reset_classifier(size)`."""
    enlarged: Any = deepcopy(network).cpu()
    with torch.random.fork_rng(devices=[]):
        enlarged.reset_classifier(size)
    enlarged_state = enlarged.state_dict()
    growing_axes = {}
    for key, tensor in network.state_dict().items():
        sizes = enumerate(zip(tensor.shape, enlarged_state[key].shape, strict=True))
        if axes := [ClassAxis(axis, new - old) for axis, (old, new) in sizes if new != old]:
            growing_axes[key] = axes
    return growing_axes
