"""Image classification, with or without reconstruction."""

from abc import abstractmethod
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from threading import get_ident
from typing import Any

import torch
from torch import Tensor

from caps_plugins.checks import check_choice
from caps_plugins.engine.tasks.base import (
    MODES,
    FileWriter,
    InferenceResult,
    ModuleSource,
    build_module,
    make_class_results,
)
from caps_plugins.engine.tasks.batch_augmentation import apply_mixup
from caps_plugins.engine.tasks.image_pipeline import ImagePipeline
from caps_plugins.engine.tasks.image_task import ImageTask
from caps_plugins.engine.tasks.input_pipeline import PreparedSample
from caps_plugins.engine.tasks.preprocessors import ImagePreprocessor
from caps_plugins.layers import CapsuleHead
from caps_plugins.losses import MarginLoss, SpreadLoss
from caps_plugins.registry import MODELS

SWEEP_STEPS = (-1, -2 / 3, -1 / 3, 0, 1 / 3, 2 / 3, 1)  # Fractions of a sweep's largest change.
_SWEPT_DIMENSION_COUNT, _MAX_POSE_OFFSET = 5, 0.25

type Sweeps = dict[str, dict[str, Tensor]]


class DecodingImageTask(ImageTask):
    """An image task whose figure also has a reconstruction and pose sweeps."""

    @abstractmethod
    def decode_sweeps(self, images: Tensor) -> tuple[Tensor, Sweeps]:
        """Decode one normalized image, `images`, `[1, C, H, W]`.

        Returns:
            The reconstruction, `[C', H, W]` from 0 to 1, and such images by the name of the pose
            parameter that is varied and then by its change.
        """

    @torch.no_grad()
    def visualize(
        self, file: Path, pipeline: ImagePipeline, prepared: PreparedSample, result: InferenceResult
    ) -> dict[str, FileWriter]:
        def to_pixels(image: Tensor) -> Any:
            return image.permute(1, 2, 0).float().clamp(0, 1).cpu().numpy()

        images = self.data_preprocessor({"images": prepared.sample[None]})["images"]
        reconstruction, sweeps = self.decode_sweeps(images)
        rows = {name: {k: to_pixels(v) for k, v in row.items()} for name, row in sweeps.items()}
        plot: Any = super().visualize(file, pipeline, prepared, result)[".png"]
        return {".png": partial(plot, reconstruction=to_pixels(reconstruction), sweeps=rows)}


@MODELS.register_module()
class ImageClassifier(ImageTask):
    """Trains a network that maps `[B, C, H, W]` images to `[B, K]` logits.

    Args:
        network: The network or its config.
        loss: The loss or its config. Margin and spread losses receive the logits' sigmoid.
        data_preprocessor: By default an `ImagePreprocessor`.
        mixup_alpha: The parameter of Mixup's Beta distribution. 0 disables Mixup.
        init_cfg: mmengine's weight initialization config.
    """

    def __init__(
        self,
        network: ModuleSource,
        loss: ModuleSource,
        data_preprocessor: ModuleSource | None = None,
        mixup_alpha: float = 0.0,
        init_cfg: dict | None = None,
    ) -> None:
        if not mixup_alpha >= 0:
            raise ValueError(f"mixup_alpha must be at least 0, got {mixup_alpha}.")
        super().__init__(network, data_preprocessor, init_cfg)
        self.loss, self.mixup_alpha = build_module(loss), mixup_alpha
        self.uses_sigmoid = isinstance(self.loss, MarginLoss | SpreadLoss)

    def forward(self, images: Tensor, target: Any = None, mode: str = "tensor") -> Any:
        """Return the logits, the losses or the per-sample results, as `mode` selects."""
        check_choice("mode", mode, MODES)
        if mode == "loss" and self.mixup_alpha:
            images, target = apply_mixup(images, target, self.network.num_classes, self.mixup_alpha)
        logits = self.network(images).float()
        if mode == "loss":
            return {"loss_class": self._compute_class_loss(logits, target)}
        if mode == "predict":
            return make_class_results(logits, target)
        return logits

    def _compute_class_loss(self, logits: Tensor, target: Any) -> Tensor:
        return self.loss(logits.sigmoid() if self.uses_sigmoid else logits, target)

    def infer(
        self, batch: Mapping[str, Any], *, parts: bool = False, category: Tensor | None = None
    ) -> InferenceResult:
        """Return sigmoid or softmax scores, as in the loss, and the pre-logit features."""
        network, images = self.network, batch["images"]
        if hasattr(network, "forward_head"):  # timm's interface
            features = network.forward_features(images)
            logits = network.forward_head(features).float()
            embedding = network.forward_head(features, pre_logits=True)
        elif isinstance(getattr(network, "head", None), CapsuleHead):
            poses = {}  # By thread, because the hook also runs for concurrent calls.
            with network.head.register_forward_hook(
                lambda _, __, output: poses.update({get_ident(): output.pose})
            ):
                logits = network(images).float()
            embedding = poses[get_ident()]
        else:
            embedding = logits = network(images).float()
        scores = logits.sigmoid() if self.uses_sigmoid else torch.softmax(logits, dim=1)
        return InferenceResult(scores, embedding.flatten(1))


@MODELS.register_module()
class ImageAutoencoder(DecodingImageTask):
    """Trains CapsNet on a class loss plus a reconstruction loss.

    Args:
        network: A network whose output has `scores`, `pose` and `reconstruction`, or its config.
            For pose sweeps it also needs `CapsNet`'s method `decode`.
        class_loss: The loss on `scores`, or its config.
        reconstruction_weight: The weight of each image's sum of squared errors.
        init_cfg: mmengine's weight initialization config.
    """

    def __init__(
        self,
        network: ModuleSource,
        class_loss: ModuleSource,
        reconstruction_weight: float = 5e-4,
        init_cfg: dict | None = None,
    ) -> None:
        # Pixels are scaled to [0, 1], the range of the decoder's sigmoid.
        super().__init__(network, ImagePreprocessor(mean=[0.0], std=[1.0]), init_cfg)
        self.class_loss = build_module(class_loss)
        self.reconstruction_weight = reconstruction_weight

    def forward(self, images: Tensor, target: Any = None, mode: str = "tensor") -> Any:
        """Return the network's output, the losses or the per-sample results, as `mode` selects."""
        check_choice("mode", mode, MODES)
        output = self.network(images, target)
        if mode == "loss":
            error = (output.reconstruction - images).square().sum() / images.shape[0]
            return {
                "loss_margin": self.class_loss(output.scores, target),
                "loss_reconstruction": self.reconstruction_weight * error,
            }
        if mode == "predict":
            return make_class_results(output.scores, target)
        return output

    def infer(
        self, batch: Mapping[str, Any], *, parts: bool = False, category: Tensor | None = None
    ) -> InferenceResult:
        """Return the class capsules' lengths as scores and their poses as the embedding."""
        output = self.network(batch["images"])
        return InferenceResult(output.scores, output.pose.flatten(1))

    def decode_sweeps(self, images: Tensor) -> tuple[Tensor, Sweeps]:
        """Vary those dimensions of the predicted class's pose that change the image most."""
        output = self.network(images)
        if not hasattr(self.network, "decode"):
            return output.reconstruction[0], {}
        offsets = _MAX_POSE_OFFSET * images.new_tensor(SWEEP_STEPS)
        classes = output.scores.argmax(dim=1).expand(len(offsets))
        decoded = torch.stack(
            [
                self.network.decode(output.pose + offsets[:, None, None] * axis, classes)
                for axis in torch.eye(output.pose.shape[2], device=images.device)
            ]
        )  # [D, steps, C, H, W]
        order = decoded.var(dim=1).flatten(1).sum(dim=1).argsort(descending=True)
        captions = [f"{offset:+.2f}" for offset in offsets.tolist()]
        return output.reconstruction[0], {
            f"pose[{dimension}]": dict(zip(captions, decoded[dimension], strict=True))
            for dimension in order[:_SWEPT_DIMENSION_COUNT].tolist()
        }
