"""Point cloud classification with reconstruction, and part segmentation."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from caps_plugins.checks import check_choice
from caps_plugins.data.part_names import get_part_names
from caps_plugins.engine.tasks.base import (
    MODES,
    InferenceResult,
    ModuleSource,
    build_module,
    make_class_results,
    select_top_class,
)
from caps_plugins.engine.tasks.cloud_task import PointCloudTask, get_network_inputs
from caps_plugins.models.latents import find_strongest_dims, sweep
from caps_plugins.models.segmentation import PartMask
from caps_plugins.ops import chamfer_distance
from caps_plugins.ops.packing import select_evenly_spaced_rows
from caps_plugins.registry import MODELS
from caps_plugins.viz.scene import DECODED_COLOR, Panel, Scene, Sweep

if TYPE_CHECKING:
    from torch_geometric.data import Batch, Data

_SWEEP_COUNT, _SWEEP_OFFSETS = 4, (-0.6, -0.4, -0.2, 0.0, 0.2, 0.4, 0.6)
_SWEEP_NOTE = "A sweep adds a fraction of the latent's norm to one of its elements."
_SKIP_NOTE = " The skip connection copies the input: train with skip=False to inspect the latent."


def compute_chamfer_distances(reconstruction: Tensor, pos: Tensor, batch: Tensor) -> Tensor:
    """Return the `[B]` Chamfer distances from reconstructions to complete clouds.

    Args:
        reconstruction: `[B, P, 3]`.
        pos: `[T, 3]`, the points of all clouds.
        batch: `[T]`, each point's cloud index, sorted.
    """
    lengths = batch.bincount(minlength=len(reconstruction))
    points = torch.nn.utils.rnn.pad_sequence(list(pos.split(lengths.tolist())), batch_first=True)
    return chamfer_distance(reconstruction, points, y_lengths=lengths, batch_reduction=None)[0]


@MODELS.register_module()
class PointAutoencoder(PointCloudTask):
    """Trains a point network on a class loss plus a reconstruction loss (PointCaps, Eq. 6).

    Evaluation compares a reconstruction with `data.clean_pos` if present, and otherwise `data.pos`.

    Args:
        network: A network whose output has `scores`, `latent` and `reconstruction`, or its config.
        class_loss: The loss on `scores`, or its config.
        reconstruction_loss: The loss between two `[B, P, 3]` tensors, or its config.
        reconstruction_weight: The weight of `reconstruction_loss`.
        data_preprocessor: By default a `CloudPreprocessor`.
        init_cfg: mmengine's weight initialization config.
    """

    def __init__(
        self,
        network: ModuleSource,
        class_loss: ModuleSource,
        reconstruction_loss: ModuleSource,
        reconstruction_weight: float = 0.5,
        data_preprocessor: ModuleSource | None = None,
        init_cfg: dict | None = None,
    ) -> None:
        super().__init__(network, data_preprocessor, init_cfg)
        self.class_loss = build_module(class_loss)
        self.reconstruction_loss = build_module(reconstruction_loss)
        self.reconstruction_weight = reconstruction_weight

    def forward(self, data: Batch, mode: str = "tensor") -> Any:
        """Return the network's output, the losses or the per-sample results, as `mode` selects."""
        check_choice("mode", mode, MODES)
        output = self.network(*get_network_inputs(data), target=data.y)
        if mode == "loss":
            # Resampled because padding would read the largest cloud's size on the host.
            points = data.pos[select_evenly_spaced_rows(data.ptr, output.reconstruction.shape[1])]
            # Computed even with a weight of 0, because DDP needs a gradient for every parameter.
            distance = self.reconstruction_loss(output.reconstruction, points)
            return {
                "loss_class": self.class_loss(output.scores, data.y),
                "loss_chamfer": self.reconstruction_weight * distance,
            }
        if mode == "predict":
            target_points = data.get("clean_pos", data.pos)
            distances = compute_chamfer_distances(output.reconstruction, target_points, data.batch)
            return make_class_results(output.scores, data.y, chamfer=distances)
        return output

    def infer(
        self, batch: Mapping[str, Any], *, parts: bool = False, category: Tensor | None = None
    ) -> InferenceResult:
        """Return the scores and the latent. Routed `parts` cost a second backbone pass."""
        inputs = get_network_inputs(batch["data"])
        output = self.network(*inputs)
        part_indices = self.network.backbone.coupling(*inputs).argmax(dim=1) if parts else None
        return InferenceResult(output.scores, output.latent, part_indices)

    def compute_skip_features(self, *inputs: Any) -> tuple:
        """Return the arguments of `network.decode` after the latents: none without a skip.

        Args:
            *inputs: The network's `x` and `pos`, and optionally `batch` and `dim_size`.
        """
        has_skip = getattr(self.network, "skip", False)
        return (self.network.backbone.embed(*inputs),) if has_skip else ()

    def build_scene(self, name: str, cloud: Data, result: InferenceResult) -> Scene:
        """Add the reconstruction and sweeps of the most influential latent elements."""
        scene = super().build_scene(name, cloud, result)
        cloud = cloud.clone().to(self.data_preprocessor.device)
        latent = result.embedding[0].to(cloud.pos.device)
        skip_features = self.compute_skip_features(cloud.x, cloud.pos)

        def decode(latents: Tensor) -> Tensor:
            batches = latents.split(1) if skip_features else [latents]  # The skip is one cloud's.
            clouds = [self.network.decode(batch, *skip_features) for batch in batches]
            return torch.cat(clouds).cpu()

        title = f"reconstruction {'with the skip' if skip_features else 'from the latent'}"
        scene.panels.append(Panel(title, decode(latent[None])[0].numpy(), DECODED_COLOR))
        for dim in find_strongest_dims(decode, latent)[:_SWEEP_COUNT]:
            clouds = decode(sweep(latent, dim, _SWEEP_OFFSETS))
            scene.sweeps.append(Sweep(f"latent[{dim}]", _SWEEP_OFFSETS, clouds.numpy()))
        return scene._replace(note=_SWEEP_NOTE + (_SKIP_NOTE if skip_features else ""))


@MODELS.register_module()
class PointSegmenter(PointCloudTask):
    """Trains a part segmentation network on each point's cross-entropy against `data.part`.

    Following the ShapeNetPart protocol, training and evaluation pass each cloud's true category.

    Args:
        network: A network that returns a `SegmentationOutput`, or its config.
        class_loss: An optional loss on the network's `scores`, or its config.
        class_weight: The weight of `class_loss`.
        label_smoothing: The fraction of a label that is distributed over its category's parts.
        data_preprocessor: By default a `CloudPreprocessor`.
        init_cfg: mmengine's weight initialization config.
    """

    accepts_category = True

    def __init__(
        self,
        network: ModuleSource,
        class_loss: ModuleSource | None = None,
        class_weight: float = 1.0,
        label_smoothing: float = 0.0,
        data_preprocessor: ModuleSource | None = None,
        init_cfg: dict | None = None,
    ) -> None:
        super().__init__(network, data_preprocessor, init_cfg)
        self.class_loss = None if class_loss is None else build_module(class_loss)
        self.class_weight, self.label_smoothing = class_weight, label_smoothing

    def forward(self, data: Batch, mode: str = "tensor") -> Any:
        """Return the network's output, the losses or the per-sample results, as `mode` selects."""
        check_choice("mode", mode, MODES)
        if mode != "tensor" and "part" not in data:
            raise ValueError("PointSegmenter needs each point's label in `part`, got none.")
        output = self.network(*get_network_inputs(data), category=data.y)
        if mode == "loss":
            losses = {"loss_parts": self._compute_part_loss(output.logits, data.part)}
            if self.class_loss is not None:
                losses["loss_class"] = self.class_weight * self.class_loss(output.scores, data.y)
            return losses
        if mode == "predict":
            results = make_class_results(output.scores, data.y)
            labels = torch.stack([select_top_class(output.logits), data.part]).cpu()
            labels_by_cloud = labels.split(data.ptr.diff().tolist(), dim=1)
            for result, cloud_labels in zip(results, labels_by_cloud, strict=True):
                result["predicted_parts"], result["target_parts"] = cloud_labels
            return results
        return output

    def infer(
        self, batch: Mapping[str, Any], *, parts: bool = False, category: Tensor | None = None
    ) -> InferenceResult:
        """Return the scores, the latent, and parts of `category` or else of the predicted class."""
        output = self.network(*get_network_inputs(batch["data"]), category=category)
        return InferenceResult(output.scores, output.latent, output.logits.argmax(dim=1))

    def select_onnx_outputs(
        self, output: Any, batch_size: int, point_count: int
    ) -> dict[str, Tensor]:
        outputs = super().select_onnx_outputs(output, batch_size, point_count)
        part_scores = output.logits.softmax(dim=1).unflatten(0, (batch_size, point_count))
        return {**outputs, "part_scores": part_scores}

    def describe_parts(self, part_indices: list[int]) -> str:
        return f"parts {', '.join(map(str, part_indices))}"

    def get_part_names(self) -> list[str]:
        masks = [module for module in self.network.modules() if isinstance(module, PartMask)]
        return get_part_names(self.class_names, masks[0].parts_per_class) if masks else []

    def count_confusions(self, result: Mapping[str, Any]) -> Counter[tuple[int, int]]:
        target, predicted = result["target_parts"].tolist(), result["predicted_parts"].tolist()
        return Counter(zip(target, predicted, strict=True))

    def get_confusion_names(self, dataset_meta: Mapping[str, Any]) -> list[str]:
        return get_part_names(self.class_names, dataset_meta.get("parts_per_class", ()))

    def _compute_part_loss(self, logits: Tensor, target: Tensor) -> Tensor:
        """Smooth over unmasked parts only. torch's smoothing would include the `-inf` logits."""
        log_probabilities = logits.float().log_softmax(dim=1)
        loss = torch.nn.functional.nll_loss(log_probabilities, target)
        if not self.label_smoothing:
            return loss
        valid_mask = ~logits.isneginf()
        uniform_loss = -log_probabilities.where(valid_mask, 0).sum(dim=1) / valid_mask.sum(dim=1)
        return torch.lerp(loss, uniform_loss.mean(), self.label_smoothing)
