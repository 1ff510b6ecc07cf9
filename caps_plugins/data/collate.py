"""Collates `(sample, label)` pairs into the keyword arguments of a task model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from torch_geometric.data import Data


def collate_clouds(samples: Sequence[tuple[Data, int] | Data]) -> dict[str, Any]:
    """Return `{"data": Batch}`, with the labels in `y`, `[B]`.

    Args:
        samples: `(Data, label)` pairs, or `Data` objects with their own `y`.
    """
    from torch_geometric.data import Batch, Data

    clouds = [sample if isinstance(sample, Data) else sample[0] for sample in samples]
    if empty := [index for index, cloud in enumerate(clouds) if not len(cloud.pos)]:
        raise ValueError(f"Cloud {empty[0]} of a batch is empty. It needs at least 1 point.")
    batch = Batch.from_data_list(clouds)
    if not isinstance(samples[0], Data):
        batch.y = torch.tensor([label for _, label in samples])
    return {"data": batch}


def collate_images(samples: Sequence[tuple[Tensor, int]]) -> dict[str, Tensor]:
    """Return `{"images": [B, C, H, W], "target": [B]}`.

    Args:
        samples: `(image, label)` pairs whose images have one shape, `[C, H, W]`.
    """
    images, labels = zip(*samples, strict=True)
    if len(shapes := {tuple(image.shape) for image in images}) > 1:
        raise ValueError(
            f"A batch's images must have one size, got {sorted(shapes)[:2]}. Add Resize and"
            " CenterCrop to the pipeline."
        )
    return {"images": torch.stack(images), "target": torch.tensor(labels)}
