"""A capsule head for mmpretrain's `ImageClassifier`."""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.model import BaseModule
from torch import Tensor, nn

from caps_plugins.layers import CapsuleHead
from caps_plugins.losses import MarginLoss
from caps_plugins.losses.classification import ActivationLoss
from caps_plugins.ops.precision import upcast
from caps_plugins.registry import MODELS


@MODELS.register_module()
class CapsuleClsHead(BaseModule):
    """`CapsuleHead` with mmpretrain's head interface. It needs no neck.

    Args:
        num_classes: Number of classes.
        in_channels: Channels of the backbone's last output.
        loss: A loss module or its config. By default, `MarginLoss`. This package's losses receive
            the class activations, and all others receive their logits.
        init_cfg: mmengine's initialization config.
        **options: Arguments of `CapsuleHead`: `routing`, `grid`, `caps`, `dim` and `class_dim`.
    """

    def __init__(
        self,
        num_classes: int,
        in_channels: int,
        loss: dict | nn.Module | None = None,
        init_cfg: dict | list[dict] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(init_cfg)
        self.num_classes = num_classes
        self.capsules = CapsuleHead(in_channels, num_classes, **options)
        loss = MarginLoss() if loss is None else loss
        self.loss_module = loss if isinstance(loss, nn.Module) else MODELS.build(loss)

    def pre_logits(self, feats: Sequence[Tensor]) -> Tensor:
        """Return the last of the backbone's outputs `feats`."""
        return feats[-1]

    def forward(self, feats: Sequence[Tensor]) -> Tensor:
        """Return the `[B, K]` logits of the class activations.

        Args:
            feats: Backbone outputs. The last is `[B, C, H, W]`, `[B, L, C]` or `[B, C]`.
        """
        return torch.logit(self._compute_activation(feats), eps=1e-7)

    def loss(self, feats: Sequence[Tensor], data_samples: Sequence[Any], **options: Any) -> dict:
        """Return `{"loss": scalar}` for a batch.

        Args:
            feats: Backbone outputs.
            data_samples: A `DataSample` per image, with `gt_label`, or `gt_score` after Mixup.
            **options: Further arguments of the loss, such as `weight`.
        """
        if "gt_score" in data_samples[0]:
            target = torch.stack([sample.gt_score for sample in data_samples])
        else:
            target = torch.cat([sample.gt_label for sample in data_samples])
        loss = self.loss_module
        takes_activation = isinstance(loss, ActivationLoss) and not loss.use_sigmoid
        scores = self._compute_activation(feats) if takes_activation else self(feats)
        return {"loss": loss(scores, target, avg_factor=len(data_samples), **options)}

    def predict(self, feats: Sequence[Tensor], data_samples: Sequence[Any] | None = None) -> list:
        """Return a `DataSample` per image, with `pred_label` and `pred_score`.

        The scores are the class activations if the loss is one of this package's, and otherwise
        the softmax of their logits.

        Args:
            feats: Backbone outputs.
            data_samples: Samples to update. By default, new ones are created.
        """
        from mmpretrain.structures import DataSample  # An optional dependency.

        if isinstance(self.loss_module, ActivationLoss):
            scores = self._compute_activation(feats)
        else:
            scores = self(feats).softmax(dim=1)
        samples = [
            DataSample() if sample is None else sample
            for sample in data_samples or [None] * len(scores)
        ]
        labels = scores.argmax(dim=1, keepdim=True)
        for sample, score, label in zip(samples, scores, labels, strict=True):
            sample.set_pred_score(score).set_pred_label(label)
        return samples

    def _compute_activation(self, feats: Sequence[Tensor]) -> Tensor:
        features = self.pre_logits(feats)
        features = features[:, None] if features.dim() == 2 else features
        return upcast(self.capsules(features).activation)
