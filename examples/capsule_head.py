"""A capsule head on a frozen, pretrained ResNet-18. timm fetches the weights on the first run."""

import argparse

import torch
from torch.utils.data import DataLoader

from caps_plugins import CapsuleClassifier
from caps_plugins.data import GeneratedImages
from caps_plugins.losses import MarginLoss

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--offline", action="store_true", help="train the backbone from scratch")
pretrained = not parser.parse_args().offline


def preprocess_image(image: torch.Tensor) -> torch.Tensor:
    upsampled = image.repeat_interleave(2, dim=1).repeat_interleave(2, dim=2)
    return (upsampled.expand(3, -1, -1) / 255 - 0.45) / 0.225


torch.manual_seed(0)
train, test = (
    GeneratedImages(split, size=300, transform=preprocess_image) for split in ("train", "test")
)
model = CapsuleClassifier(
    "resnet18.a1_in1k", num_classes=5, pretrained=pretrained, frozen=pretrained
)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

for _ in range(3):
    for images, target in DataLoader(train, batch_size=16, shuffle=True):
        optimizer.zero_grad()
        MarginLoss()(model(images).sigmoid(), target).backward()
        optimizer.step()

images, target = next(iter(DataLoader(test, batch_size=len(test))))
with torch.no_grad():
    print(f"accuracy: {100 * (model.eval()(images).argmax(dim=1) == target).float().mean():.0f}%")
