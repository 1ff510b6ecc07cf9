"""The training and the pose sweeps of `NCapsAffine`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from caps_plugins.data.image_warps import IMAGE_WARPS
from caps_plugins.engine.tasks.base import ModuleSource
from caps_plugins.engine.tasks.image import SWEEP_STEPS, DecodingImageTask, ImageClassifier, Sweeps
from caps_plugins.models.ncaps.affine import render_templates
from caps_plugins.models.ncaps.pose import compute_vote_loss
from caps_plugins.registry import MODELS

_MAX_SWEEP_CHANGES = {"shift": 6, "rotation": 90, "scale": 0.45, "shear": 0.6}


@MODELS.register_module()
class AffineClassifier(ImageClassifier, DecodingImageTask):
    """Trains an `NCapsAffine` on upright objects, with class, vote and reconstruction losses.

    Args:
        network: An `NCapsAffine` or its config.
        loss: The class loss or its config. Margin and spread losses receive the logits' sigmoid.
        data_preprocessor: By default an `ImagePreprocessor`.
        reconstruction_weight: The weight of the decoder's mean squared error.
        init_cfg: mmengine's weight initialization config.
    """

    def __init__(
        self,
        network: ModuleSource,
        loss: ModuleSource,
        data_preprocessor: ModuleSource | None = None,
        reconstruction_weight: float = 1.0,
        init_cfg: dict | None = None,
    ) -> None:
        super().__init__(network, loss, data_preprocessor, init_cfg=init_cfg)
        self.reconstruction_weight = reconstruction_weight

    def forward(self, images: Tensor, target: Any = None, mode: str = "tensor") -> Any:
        """Return the logits, the losses or the per-sample results, as `mode` selects."""
        if mode != "loss":
            return super().forward(images, target, mode)
        logits, pose, template = self.network.forward_capsules(images)
        error = functional.mse_loss(template.float(), pose.crop.mean(dim=1, keepdim=True))
        return {
            "loss_class": self._compute_class_loss(logits.float(), target),
            "loss_votes": compute_vote_loss(pose),
            "loss_reconstruction": self.reconstruction_weight * error,
        }

    def decode_sweeps(self, images: Tensor) -> tuple[Tensor, Sweeps]:
        """Draw the decoded object in its frame, and in that frame under each of `IMAGE_WARPS`."""
        _, pose, template = self.network.forward_capsules(images)

        def render(frame: Tensor) -> Tensor:
            return render_templates(template, frame[None, None], *images.shape[2:])[0, :, 0]

        axes, origin = pose.frame[0].split([2, 1], dim=1)
        sweeps: Sweeps = {name: {} for name in _MAX_SWEEP_CHANGES}
        for name, max_change in _MAX_SWEEP_CHANGES.items():
            warp = IMAGE_WARPS[name]
            for step in SWEEP_STEPS:
                value = warp.identity + step * max_change
                matrix, shift = (tensor.to(axes) for tensor in warp.make_map(value))
                frame = torch.cat([matrix @ axes, origin + shift[:, None]], dim=1)
                sweeps[name][f"{value:.3g}"] = render(frame)
        return render(pose.frame[0]), sweeps
