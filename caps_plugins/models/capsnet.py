"""The classic CapsNet (Sabour, Frosst and Hinton 2017)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from caps_plugins.capsules import Capsules
from caps_plugins.checks import check_shape
from caps_plugins.layers import CapsuleLinear, PrimaryCapsules
from caps_plugins.layers.replacement import match_module_state
from caps_plugins.ops.targets import select_decoded_class
from caps_plugins.routing import RoutingSpec


class CapsNetOutput(NamedTuple):
    """The result of `CapsNet`.

    Attributes:
        scores: `[B, K]` class activations.
        pose: `[B, K, 16]` class capsules.
        reconstruction: `[B, in_chans, img_size, img_size]` images with values from 0 to 1.
    """

    scores: Tensor
    pose: Tensor
    reconstruction: Tensor


class CapsNet(nn.Module):
    """A convolution, primary capsules, class capsules, and a decoder of the masked class capsules.

    Args:
        num_classes: Number of classes.
        in_chans: Number of image channels.
        img_size: Height and width of the images, at least 17.
        channels: Output channels of the first convolution.
        caps: Number of primary capsules, of size 8, at each position.
        routing: Name or config of the class capsules' routing.
    """

    def __init__(
        self,
        num_classes: int = 10,
        in_chans: int = 1,
        img_size: int = 28,
        *,
        channels: int = 256,
        caps: int = 32,
        routing: RoutingSpec = "dynamic",
    ) -> None:
        super().__init__()
        if img_size < 17:
            raise ValueError(f"img_size must be at least 17 for two 9 x 9 kernels, got {img_size}.")
        self.num_classes, self.in_chans, self.img_size = num_classes, in_chans, img_size
        self.stem = nn.Sequential(nn.Conv2d(in_chans, channels, 9), nn.ReLU(inplace=True))
        self.primary = PrimaryCapsules(
            channels, caps, 8, kernel_size=9, stride=2, padding=0, activation="squash"
        )
        self.classes = CapsuleLinear(
            caps * ((img_size - 17) // 2 + 1) ** 2, 8, num_classes, 16, routing
        )
        self.decoder = nn.Sequential(
            *(nn.Linear(num_classes * 16, 512), nn.ReLU(inplace=True)),
            *(nn.Linear(512, 1024), nn.ReLU(inplace=True)),
            *(nn.Linear(1024, in_chans * img_size**2), nn.Sigmoid()),
        )

    def get_classifier(self) -> nn.Module:
        """Return the class capsule layer."""
        return self.classes

    def reset_classifier(self, num_classes: int) -> None:
        """Replace the class capsules and their decoder weights for `num_classes` classes."""
        self.classes.reset_parents(num_classes)
        layer = match_module_state(nn.Linear(num_classes * 16, 512), self.decoder)
        layer.bias = self.decoder[0].bias
        self.decoder[0] = layer
        self.num_classes = num_classes

    def forward(self, images: Tensor, target: Tensor | None = None) -> CapsNetOutput:
        """Classify and reconstruct images.

        Args:
            images: `[B, in_chans, img_size, img_size]`.
            target: `[B]` classes to decode in training mode. By default, the predicted classes.
        """
        check_shape("images", images, "B C H W", C=self.in_chans, H=self.img_size, W=self.img_size)
        pose, activation = self.primary(self.stem(images))
        pose, scores = self.classes(Capsules(pose.flatten(1, 3), activation.flatten(1)))
        decoded_class = select_decoded_class(scores, target if self.training else None)
        return CapsNetOutput(scores, pose, self.decode(pose, decoded_class))

    def decode(self, pose: Tensor, classes: Tensor) -> Tensor:
        """Return images from 0 to 1 of the `classes`, `[B]`, of the poses `pose`, `[B, K, 16]`."""
        mask = torch.zeros_like(pose[..., 0]).scatter(1, classes[:, None], 1.0)
        images = self.decoder((pose * mask[..., None]).flatten(1))
        return images.unflatten(1, (self.in_chans, self.img_size, self.img_size))
