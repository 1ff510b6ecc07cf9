"""An NCaps backbone and a capsule head in mmpretrain. Requires mmpretrain and mmcv-lite < 2.4."""

import torch
from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample

torch.manual_seed(0)
model = MODELS.build(
    dict(
        _scope_="mmpretrain",
        type="ImageClassifier",
        backbone=dict(type="caps_plugins.NCapsV2Backbone", arch="ncapsv2_nano"),
        head=dict(type="caps_plugins.CapsuleClsHead", num_classes=4, in_channels=256),
    )
)
images = torch.randn(4, 3, 32, 32)
samples = [DataSample().set_gt_label(label) for label in range(4)]
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
for _ in range(5):
    optimizer.zero_grad()
    model(images, samples, mode="loss")["loss"].backward()
    optimizer.step()

predictions = model(images, samples, mode="predict")
correct_count = sum(int(sample.pred_label == sample.gt_label) for sample in predictions)
print(f"training accuracy: {correct_count / len(samples):.0%}")
