"""The geometry of a scan model in predictions and figures."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from caps_plugins.data.clouds import rotate_to_z_up
from caps_plugins.engine.tasks.cloud_pipeline import CloudPipeline
from caps_plugins.engine.tasks.input_pipeline import PreparedSample
from caps_plugins.models.pointcaps_scan.geometry import ScanGeometry
from caps_plugins.viz.scene import Lines, Panel

_AXIS_COLORS = ("#d62728", "#2ca02c", "#1f77b4")
_BACKGROUND_COLOR, _VOTE_COLOR, _WEAK_VOTE_COLOR, _UP_COLOR = (
    "#d0d0d0",
    "#ff7f0e",
    "#9ecae1",
    "#000000",
)
_AXIS_LENGTH, _UP_LENGTH = 0.15, 1.2  # Relative to `ScanGeometry.scale`.


def select_geometry_outputs(geometry: ScanGeometry, with_parts: bool) -> dict[str, Tensor]:
    """Return the object's pose by field name, and if `with_parts` the parts' poses and coupling."""
    part_names = ("part_centers", "part_frames", "coupling") if with_parts else ()
    return {name: getattr(geometry, name) for name in ("center", "up", *part_names)}


class ScanPipeline(CloudPipeline):
    """A `CloudPipeline` that converts predicted poses to the coordinates of the file.

    The test transforms may select points, snap outliers, translate, and apply `NormalizeSphere`.
    """

    def postprocess_extras(
        self, prepared: PreparedSample, extras: dict[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        up, mirror = self.read_options.get("up", "z"), self.read_options.get("mirror", False)
        to_file = rotate_to_z_up(np.eye(3), up, mirror).T
        sample: Any = prepared.sample
        scaled_to_file = float(sample.get("radius", 1.0)) * to_file
        # The median ignores the points that `RemoveOutliers` has moved.
        origin = np.median(prepared.file_points - sample.pos.numpy() @ scaled_to_file, axis=0)
        extras = extras | {"up": extras["up"] @ to_file}
        for name in extras.keys() & {"center", "part_centers"}:
            extras[name] = origin + extras[name] @ scaled_to_file
        if "part_frames" in extras:
            extras["part_frames"] = extras["part_frames"] @ to_file
            extras["part_frames"][:, 2] *= np.linalg.det(to_file)  # Frames stay right-handed.
        return extras


def build_geometry_panels(points: np.ndarray, geometry: ScanGeometry) -> list[Panel]:
    """Return panels of the part frames and of the votes, over `points`, for a batch of one."""
    pose = ScanGeometry(*(tensor[0].cpu() for tensor in geometry))

    def make_lines(starts: Tensor, ends: Tensor, color: str) -> Lines:
        return Lines(torch.stack([starts, ends], dim=1).numpy(), color)

    centers = pose.part_centers
    axes = [
        make_lines(centers, centers + _AXIS_LENGTH * pose.scale * axis, color)
        for axis, color in zip(pose.part_frames.unbind(dim=1), _AXIS_COLORS, strict=True)
    ]
    is_coupled = pose.coupling >= 0.25 / len(centers)
    votes = [
        make_lines(centers[mask], pose.center_votes[mask], color)
        for mask, color in ((~is_coupled, _WEAK_VOTE_COLOR), (is_coupled, _VOTE_COLOR))
        if mask.any()
    ]
    center = pose.center[None]
    up = make_lines(center, center + _UP_LENGTH * pose.scale * pose.up, _UP_COLOR)
    return [
        Panel("part frames", points, _BACKGROUND_COLOR, axes),
        Panel("center votes and up axis", points, _BACKGROUND_COLOR, [*votes, up]),
    ]
