"""Classification and part segmentation with geometric capsules."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from mmengine.config import Config
from torch import Tensor
from torch.nn import functional

from caps_plugins.checks import check_choice
from caps_plugins.engine.tasks.base import MODES, InferenceResult, ModuleSource, make_class_results
from caps_plugins.engine.tasks.cloud_task import PointCloudTask, get_network_inputs
from caps_plugins.engine.tasks.point_cloud import PointSegmenter, compute_chamfer_distances
from caps_plugins.engine.tasks.scan_augmentation import ScanPreprocessor
from caps_plugins.engine.tasks.scan_outputs import (
    ScanPipeline,
    build_geometry_panels,
    select_geometry_outputs,
)
from caps_plugins.models.pointcaps_scan.geometry import ScanGeometry
from caps_plugins.ops import chamfer_distance, k_nearest
from caps_plugins.ops.packing import select_evenly_spaced_rows
from caps_plugins.registry import MODELS
from caps_plugins.viz.scene import DECODED_COLOR, Panel, Scene

if TYPE_CHECKING:
    from torch_geometric.data import Batch, Data

_VOTE_NOTE = "Blue votes have under a quarter of the mean coupling. The black line is the up axis."


def compute_vote_losses(geometry: ScanGeometry, data: Batch) -> tuple[Tensor, Tensor]:
    """Return the losses of the center votes and up votes of the parts that lie on the object.

    The first is a smoothed distance to `data.center`. The second is the negative log-likelihood
    of +z under von Mises-Fisher distributions whose concentration is the vote's length.
    """
    mask = data.object_mask[geometry.part_rows]
    errors = (geometry.center_votes - data.center[:, None]) / geometry.scale[:, None, None]
    distances = (errors.square().sum(dim=2) + 1e-2).sqrt()
    length = (geometry.up_votes.square().sum(dim=2) + 1e-4).sqrt()
    log_normalizer = length + (-torch.expm1(-2 * length) / (2 * length)).log()
    return _average(distances, mask), _average(log_normalizer - geometry.up_votes[..., 2], mask)


def _average(values: Tensor, mask: Tensor) -> Tensor:
    return values.where(mask, 0).sum() / mask.sum().clamp_min(1)


class _GeometricTask(PointCloudTask):
    """A task whose network returns a `ScanGeometry`, which it exports and plots."""

    def build_input_pipeline(
        self, config: Config, dataset_meta: Mapping[str, Any], read_options: Mapping[str, Any]
    ) -> ScanPipeline:
        return ScanPipeline(config, dataset_meta, read_options)

    def select_onnx_outputs(
        self, output: Any, batch_size: int, point_count: int
    ) -> dict[str, Tensor]:
        outputs = super().select_onnx_outputs(output, batch_size, point_count)
        return outputs | select_geometry_outputs(output.geometry, with_parts=True)

    def build_scene(self, name: str, cloud: Data, result: InferenceResult) -> Scene:
        """Add the part frames, the votes, and a classifier's reconstruction."""
        scene = super().build_scene(name, cloud, result)
        cloud = cloud.clone().to(self.data_preprocessor.device)
        output = self.network(cloud.x, cloud.pos)
        scene.panels.extend(build_geometry_panels(scene.panels[0].points, output.geometry))
        if hasattr(output, "reconstruction"):
            points = output.reconstruction[0].cpu().numpy()
            scene.panels.append(Panel("reconstruction", points, DECODED_COLOR))
        return scene._replace(note=_VOTE_NOTE)


@MODELS.register_module()
class ScanClassifier(_GeometricTask):
    """Trains `PointCapsScan` on classes, geometric votes and reconstruction.

    The network is equivariant, so training clouds need no rotation and the target up axis is +z.

    Args:
        network: A `PointCapsScan` or its config.
        label_smoothing: The fraction of a label that is distributed over all classes. A cloud
            without a class has a uniform target.
        part_weight: The weight of each part's own cross-entropy.
        center_weight: The weight of the loss on the center votes.
        up_weight: The weight of the loss on the up votes. Use 0 unless training clouds are z up.
        reconstruction_weight: The weight of the Chamfer distance.
        data_preprocessor: A `ScanPreprocessor` or its config. By default it adds no defects.
        init_cfg: mmengine's weight initialization config.
    """

    def __init__(
        self,
        network: ModuleSource,
        label_smoothing: float = 0.2,
        part_weight: float = 0.3,
        center_weight: float = 0.3,
        up_weight: float = 0.1,
        reconstruction_weight: float = 5.0,
        data_preprocessor: ModuleSource | None = None,
        init_cfg: dict | None = None,
    ) -> None:
        super().__init__(network, data_preprocessor or ScanPreprocessor(), init_cfg)
        self.label_smoothing, self.part_weight = label_smoothing, part_weight
        self.center_weight, self.up_weight = center_weight, up_weight
        self.reconstruction_weight = reconstruction_weight

    def forward(self, data: Batch, mode: str = "tensor") -> Any:
        """Return the network's output, the losses or the per-sample results, as `mode` selects."""
        check_choice("mode", mode, MODES)
        output = self.network(*get_network_inputs(data))
        if mode == "loss":
            return self._compute_losses(output, data)
        if mode == "predict":
            target_points = data.get("clean_pos", data.pos)
            distances = compute_chamfer_distances(output.reconstruction, target_points, data.batch)
            return make_class_results(output.scores, data.y, chamfer=distances)
        return output

    def infer(
        self, batch: Mapping[str, Any], *, parts: bool = False, category: Tensor | None = None
    ) -> InferenceResult:
        """Return the scores, the latent and the poses. A point's part is the nearest capsule."""
        data = batch["data"]
        output = self.network(*get_network_inputs(data))
        centers = output.geometry.part_centers
        part_indices = k_nearest(data.pos, data.ptr, centers, 1)[:, 0] if parts else None
        extras = select_geometry_outputs(output.geometry, parts)
        return InferenceResult(output.scores, output.latent, part_indices, extras)

    def describe_parts(self, part_indices: list[int]) -> str:
        return f"{len(part_indices)} part capsules"

    def _compute_losses(self, output: Any, data: Batch) -> dict[str, Tensor]:
        log_scores = output.scores.clamp_min(torch.finfo(output.scores.dtype).tiny).log()
        label_weight = (1 - self.label_smoothing) * data.has_class
        label_terms = label_weight * log_scores.gather(1, data.y[:, None])[:, 0]
        class_loss = -(label_terms + (1 - label_weight) * log_scores.mean(dim=1)).mean()
        part_mask = data.object_mask[output.geometry.part_rows]
        part_losses = functional.cross_entropy(
            output.part_logits.flatten(0, 1).float(),
            data.y[:, None].expand_as(part_mask).flatten(),
            reduction="none",
            label_smoothing=self.label_smoothing,
        )
        center_loss, up_loss = compute_vote_losses(output.geometry, data)
        points = data.pos[select_evenly_spaced_rows(data.ptr, output.reconstruction.shape[1])]
        distance = chamfer_distance(output.reconstruction, points)[0]
        return {
            "loss_class": class_loss,
            "loss_part_class": self.part_weight * _average(part_losses, part_mask.flatten()),
            "loss_center": self.center_weight * center_loss,
            "loss_up": self.up_weight * up_loss,
            "loss_chamfer": self.reconstruction_weight * distance,
        }


@MODELS.register_module()
class ScanSegmenter(_GeometricTask, PointSegmenter):
    """Trains `PointCapsScanSegmenter` as `PointSegmenter` does, and also its geometric votes.

    Args:
        network: A `PointCapsScanSegmenter` or its config.
        center_weight: The weight of the loss on the center votes.
        up_weight: The weight of the loss on the up votes. Use 0 unless training clouds are z up.
        data_preprocessor: A `ScanPreprocessor` or its config. By default it adds no defects.
        **options: The other options of `PointSegmenter`.
    """

    def __init__(
        self,
        network: ModuleSource,
        center_weight: float = 0.1,
        up_weight: float = 0.03,
        data_preprocessor: ModuleSource | None = None,
        **options: Any,
    ) -> None:
        preprocessor = data_preprocessor or ScanPreprocessor()
        super().__init__(network, data_preprocessor=preprocessor, **options)
        self.center_weight, self.up_weight = center_weight, up_weight

    def forward(self, data: Batch, mode: str = "tensor") -> Any:
        """Return the network's output, the losses or the per-sample results, as `mode` selects."""
        if mode != "loss" or "part" not in data:
            return super().forward(data, mode)
        output = super().forward(data, "tensor")
        center_loss, up_loss = compute_vote_losses(output.geometry, data)
        losses = {
            "loss_parts": self._compute_part_loss(output.logits, data.part),
            "loss_center": self.center_weight * center_loss,
            "loss_up": self.up_weight * up_loss,
        }
        if self.class_loss is not None:
            losses["loss_class"] = self.class_weight * self.class_loss(output.scores, data.y)
        return losses

    def infer(
        self, batch: Mapping[str, Any], *, parts: bool = False, category: Tensor | None = None
    ) -> InferenceResult:
        """Return the outputs of `PointSegmenter.infer`, and the poses."""
        output = self.network(*get_network_inputs(batch["data"]), category=category)
        extras = select_geometry_outputs(output.geometry, parts)
        return InferenceResult(output.scores, output.latent, output.logits.argmax(dim=1), extras)
