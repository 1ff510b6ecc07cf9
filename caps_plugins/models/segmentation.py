"""The output type and logit mask of part segmentation networks."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from caps_plugins.checks import check_positive, check_shape
from caps_plugins.ops.targets import check_classes


class SegmentationOutput(NamedTuple):
    """The result of a part segmentation network.

    Attributes:
        logits: `[T, num_parts]` in input order, with `-inf` for the parts of other categories.
        scores: `[B, K]` category scores from 0 to 1.
        latent: `[B, D]` embeddings of the clouds.
    """

    logits: Tensor
    scores: Tensor
    latent: Tensor


class PartMask(nn.Module):
    """Restricts each point to the parts of its cloud's category.

    Args:
        parts_per_class: Number of parts of each category. Part indices are consecutive, so
            `[4, 2]` assigns parts 4 and 5 to category 1.
    """

    part_classes: Tensor

    def __init__(self, parts_per_class: Sequence[int]) -> None:
        super().__init__()
        counts = [check_positive("parts_per_class", count) for count in parts_per_class]
        self.parts_per_class = counts
        self.num_classes, self.num_parts = len(counts), sum(counts)
        part_classes = [index for index, count in enumerate(counts) for _ in range(count)]
        self.register_buffer("part_classes", torch.tensor(part_classes), persistent=False)

    def select_category(self, scores: Tensor, category: Tensor | None) -> Tensor:
        """Validate and return `category`, `[B]`, or if `None` the argmax of `scores`, `[B, K]`."""
        if category is None:
            return scores.argmax(dim=1)
        check_classes(category, scores.shape[0], self.num_classes)
        return category.long()

    def forward(self, logits: Tensor, category: Tensor, batch: Tensor | None = None) -> Tensor:
        """Set the logits of other categories' parts to `-inf`.

        Args:
            logits: `[T, num_parts]`.
            category: `[B]` category of each cloud.
            batch: `[T]` cloud index of each point. `None` means one cloud.
        """
        check_shape("logits", logits, "T K", K=self.num_parts)
        is_excluded = self.part_classes != category[:, None]
        return logits.masked_fill(is_excluded if batch is None else is_excluded[batch], -torch.inf)
