"""Foreground segmentation from the feature maps of NCaps."""

import timm
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

import caps_plugins.data

torch.manual_seed(0)
backbone = timm.create_model("ncaps", features_only=True, out_indices=(0, 1, 2), in_chans=1)
heads = nn.ModuleList(nn.Conv2d(channels, 1, 1) for channels in backbone.feature_info.channels())
optimizer = torch.optim.Adam([*backbone.parameters(), *heads.parameters()], lr=3e-3)


def compute_mask_logits(images: torch.Tensor) -> torch.Tensor:
    levels = (head(level) for head, level in zip(heads, backbone(images / 128 - 1), strict=True))
    return sum(functional.interpolate(level, images.shape[2:], mode="bilinear") for level in levels)


for images, _ in DataLoader(caps_plugins.data.GeneratedImages(size=500), batch_size=10):
    optimizer.zero_grad()
    functional.binary_cross_entropy_with_logits(
        compute_mask_logits(images), (images > 90).float()
    ).backward()
    optimizer.step()

images, _ = next(iter(DataLoader(caps_plugins.data.GeneratedImages("test"), batch_size=50)))
backbone.eval()
predicted, expected = compute_mask_logits(images) > 0, images > 90
iou = (predicted & expected).sum() / (predicted | expected).sum()
print(f"intersection over union: {iou:.0%}")
