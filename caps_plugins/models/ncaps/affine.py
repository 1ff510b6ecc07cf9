"""NCapsAffine: part capsules with geometric poses, and a classifier in the object's frame."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from caps_plugins.checks import check_shape
from caps_plugins.models.ncaps.pose import OBJECT_RADIUS, ObjectCapsule, ObjectPose
from caps_plugins.models.ncaps.v2 import NCapsV2
from caps_plugins.ops.frames import invert_frames, make_grid_points, sample_in_frames
from caps_plugins.routing import RoutingSpec

BLOCKS = ((2, 1), (4, 1), (8, 1))
_HIDDEN_SIZE = 128


class NCapsAffineOutput(NamedTuple):
    """The result of `NCapsAffine.forward_capsules`.

    Attributes:
        logits: `[B, K]` class logits.
        pose: The frames of the object and its parts, the votes, and the crop that was classified.
        template: `[B, 1, S, S]` from 0 to 1, the decoder's reconstruction of `pose.crop` in gray.
    """

    logits: Tensor
    pose: ObjectPose
    template: Tensor


class NCapsAffine(NCapsV2):
    """Classifies one object on a uniform background in the object's own affine frame.

    The frame follows the image's translation, rotation, scale and shear, so training needs only
    upright objects. An `NCapsV2` classifies the image as sampled in the frame, so feature maps are
    aligned with the object and not with the image. The class loss does not train the votes or the
    decoder: `AffineClassifier` adds their losses.

    Args:
        in_chans: Number of image channels.
        num_classes: Number of classes. With 0, `forward` returns pooled features.
        global_pool: `"avg"`, `"max"`, `"avgmax"`, or `""` for no pooling.
        crop_size: Height and width at which the object is sampled and reconstructed.
        parts: Number of part capsules.
        votes: Number of alternative votes per part for the object's orientation.
        iterations: Iterations of routing by agreement. 1 averages the votes, and 0 ignores them.
        upright_prior: Strength of the preference for an upright object. With 0, all orientations
            are treated alike. It may be changed after training.
        blocks: The classifier's number of capsule types and of layers in each stage.
        stem_channels: Output channels of the classifier's stem.
        stem_stride: Stride of the classifier's stem.
        routing: The routing inside the classifier. `None` is a pointwise convolution.
        **options: Other arguments of `NCapsV2`, such as `drop_rate`.
    """

    timm_architecture = "ncaps_affine"

    def __init__(
        self,
        in_chans: int = 3,
        num_classes: int = 1000,
        global_pool: str = "avg",
        *,
        crop_size: int = 20,
        parts: int = 12,
        votes: int = 4,
        iterations: int = 3,
        upright_prior: float = 4.0,
        blocks: Sequence[Sequence[int]] = BLOCKS,
        stem_channels: int = 16,
        stem_stride: int = 1,
        routing: RoutingSpec | None = None,
        **options: Any,
    ) -> None:
        options |= dict(blocks=blocks, stem_channels=stem_channels, stem_stride=stem_stride)
        super().__init__(in_chans, num_classes, global_pool, routing=routing, **options)
        weight = self.stem.get_parameter("conv.weight")
        with torch.device(weight.device):
            capsule = ObjectCapsule(
                crop_size, parts, votes, _HIDDEN_SIZE, iterations, upright_prior
            )
            self.decoder = nn.Sequential(
                *(nn.Linear(self.num_features, _HIDDEN_SIZE), nn.ReLU()),
                *(nn.Linear(_HIDDEN_SIZE, crop_size**2), nn.Sigmoid()),
                nn.Unflatten(1, (1, crop_size, crop_size)),
            )
        self.stem = nn.Sequential(OrderedDict([("capsule", capsule), *self.stem.named_children()]))
        self.to(weight.dtype)

    def forward_capsules(self, x: Tensor) -> NCapsAffineOutput:
        """Return the logits, poses and reconstruction of `x`, `[B, in_chans, H, W]`."""
        check_shape("x", x, "B C H W", C=self.in_chans)
        capsule: Any = self.stem.capsule
        pose = capsule.estimate_pose(x)
        features = self.blocks(self.stem[1:](pose.crop))
        template = self.decoder(features.mean(dim=(2, 3)))
        return NCapsAffineOutput(self.forward_head(features), pose, template)


def render_templates(templates: Tensor, frames: Tensor, height: int, width: int) -> Tensor:
    """Draw objects in their frames, which is the inverse of the sampling in `NCapsAffine`.

    Args:
        templates: `[B, C, S, S]`, such as `NCapsAffineOutput.template`.
        frames: `[B, N, 2, 3]`, `N` frames for each template.
        height: Height of the images.
        width: Width of the images.

    Returns:
        `[B, C, N, height, width]`.
    """
    to_template = invert_frames(frames) * (templates.shape[3] / (2 * OBJECT_RADIUS))
    points = make_grid_points(height, width, frames)
    return sample_in_frames(templates, to_template, points).unflatten(3, (height, width))
