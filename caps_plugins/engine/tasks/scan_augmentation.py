"""The preprocessor that turns clean training clouds into simulated scans."""

from collections.abc import Callable, Mapping
from copy import copy
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from caps_plugins.checks import check_choice, check_positive
from caps_plugins.data import scan_simulation as simulation
from caps_plugins.data.cleaning import mask_inliers
from caps_plugins.data.scan_simulation import IGNORED_PART
from caps_plugins.engine.tasks.preprocessors import CloudPreprocessor
from caps_plugins.ops.backends import is_readable
from caps_plugins.ops.packing import make_uniform_ptr, select_evenly_spaced_rows
from caps_plugins.registry import MODELS

# A cloud gets at most one defect of each group.
_OCCLUSIONS = ("crop", "holes", "single_view")
_ADDITIONS = ("floor", "outliers", "clusters", "adjacent_object", "non_object")
_GROUPS = (_OCCLUSIONS, _ADDITIONS, ("jitter",), ("sparse",))


@MODELS.register_module()
class ScanPreprocessor(CloudPreprocessor):
    """In training, adds the defects of scans to a batch on its device.

    Clouds with added points then lose their outliers, as they would to `RemoveOutliers`.

    The clouds must be in the unit sphere, and `floor` and `adjacent_object` assume z up. The batch
    gains `center`, `[B, 3]`, the mean of each clean cloud, `object_mask`, `[T]`, which is false
    for added points, and `has_class`, `[B]`, which is false for a `non_object`.

    Args:
        probabilities: The probability of each defect, by default 0. A cloud gets at most one of
            `crop`, `holes` and `single_view`, at most one of `floor`, `outliers`, `clusters`,
            `adjacent_object` and `non_object`, and independently `jitter` and `sparse`.
        point_count: The number of rows of each output cloud. Remaining points are repeated in
            place of removed ones, so that shapes are fixed.
    """

    def __init__(
        self, probabilities: Mapping[str, float] | None = None, point_count: int = 1024
    ) -> None:
        super().__init__()
        self.point_count = check_positive("point_count", point_count)
        self.probabilities = {name: 0.0 for group in _GROUPS for name in group}
        for name, probability in (probabilities or {}).items():
            check_choice("defect", name, tuple(self.probabilities))
            self.probabilities[name] = probability
        for group in _GROUPS:
            values = {name: self.probabilities[name] for name in group}
            if min(values.values()) < 0 or sum(values.values()) > 1 + 1e-9:
                raise ValueError(
                    f"probabilities must be non-negative with a sum of at most 1, got {values}."
                )

    def forward(self, data: dict, training: bool = False) -> dict:
        """Return `{"data": batch}` on the model's device, augmented if `training`."""
        batch = super().forward(data, training)["data"]
        return {"data": self._augment(batch) if training else batch}

    def _augment(self, batch: Any) -> Any:
        rows = select_evenly_spaced_rows(batch.ptr, self.point_count)
        clean = pos = batch.pos[rows]
        selected = self._select_defects(pos)

        def sample_level(name: str, low: float, high: float) -> Tensor:
            return simulation.sample_uniform(pos, 1, low=low, high=high) * selected[name]

        keep_keys, replace_keys = simulation.sample_uniform(pos, 2, self.point_count).unbind(dim=1)
        # Some points are always dropped, so that each epoch samples a shape differently.
        drop_fraction = simulation.sample_uniform(pos, 1, high=0.15) + sample_level(
            "sparse", 0, 0.7
        )
        visible_mask = simulation.mask_half_space(pos, sample_level("crop", 0.1, 0.6))
        visible_mask &= simulation.mask_holes(pos, sample_level("holes", 0.05, 0.5))
        visible_mask &= _mask_selected(selected["single_view"], simulation.mask_single_view, pos)
        visible_mask &= rows != rows.roll(1, dims=1)  # A small cloud's rows repeat.

        floor_size = simulation.sample_uniform(pos, 1, 2, low=0.6, high=1.4)
        additions = {
            "floor": (simulation.sample_floor(pos, floor_size), 0.1, 0.4),
            "outliers": (2 * torch.rand_like(pos) - 1, 0.01, 0.2),
            "clusters": (simulation.sample_clusters(pos), 0.05, 0.35),
            "adjacent_object": (simulation.sample_adjacent_object(pos, pos.roll(1, 0)), 0.1, 0.35),
            "non_object": (simulation.sample_non_objects(pos), 1.0, 1.0),
        }
        added_mask = torch.zeros_like(visible_mask)
        for name, (points, low, high) in additions.items():
            replaced_mask = replace_keys < sample_level(name, low, high)
            pos, added_mask = (
                points.where(replaced_mask[..., None], pos),
                added_mask | replaced_mask,
            )
        pos = pos + sample_level("jitter", 0, 0.05)[..., None] * torch.randn_like(pos)
        valid_mask = (visible_mask | added_mask) & (keep_keys >= drop_fraction)
        has_additions = added_mask.any(dim=1, keepdim=True)
        valid_mask &= _mask_selected(has_additions, mask_inliers, pos, valid_mask)

        valid_first = (~valid_mask).byte().argsort(dim=1, stable=True)
        steps = torch.arange(self.point_count, device=pos.device)
        kept = valid_first.gather(1, steps % valid_mask.sum(dim=1, keepdim=True).clamp_min(1))
        output, source_rows = copy(batch), rows.gather(1, kept).flatten()
        output.pos = simulation.gather_points(pos, kept).flatten(0, 1)
        output.ptr = make_uniform_ptr(pos)
        output.batch = torch.arange(len(source_rows), device=pos.device) // self.point_count
        output.center, output.has_class = clean.mean(dim=1), ~selected["non_object"][:, 0]
        output.object_mask = ~added_mask.gather(1, kept).flatten()
        if batch.x is not None:
            output.x = batch.x[source_rows]
        if "part" in batch:
            output.part = batch.part[source_rows].masked_fill(~output.object_mask, IGNORED_PART)
        return output

    def _select_defects(self, pos: Tensor) -> dict[str, Tensor]:
        """Return a `[B, 1]` mask of the clouds that get each defect."""
        selected = {}
        for group in _GROUPS:
            keys = torch.rand(len(pos), 1, device=pos.device)
            bounds = list(accumulate((self.probabilities[name] for name in group), initial=0.0))
            for name, low, high in zip(group, bounds, bounds[1:], strict=False):
                selected[name] = (keys >= low) & (keys < high)
        return selected


def _mask_selected(
    selected: Tensor, compute_mask: Callable[..., Tensor], *inputs: Tensor
) -> Tensor:
    """Return `compute_mask(*inputs)`, `[B, P]`, where `selected`, `[B, 1]`, and true elsewhere."""
    if not (selected.is_cpu and is_readable(selected)):  # A CUDA graph needs fixed shapes.
        return compute_mask(*inputs) | ~selected
    mask = selected.new_ones(inputs[0].shape[:2])
    if selected.any():
        mask[selected[:, 0]] = compute_mask(*(tensor[selected[:, 0]] for tensor in inputs))
    return mask
