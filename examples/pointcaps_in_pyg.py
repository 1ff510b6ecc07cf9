"""PointCaps in a plain PyTorch Geometric loop, on clouds of different sizes."""

import torch
from torch_geometric.loader import DataLoader
from torch_geometric.utils import to_dense_batch

from caps_plugins import PointCaps
from caps_plugins.data import GeneratedClouds, NormalizeSphere
from caps_plugins.losses import MarginLoss
from caps_plugins.ops import chamfer_distance

torch.manual_seed(0)
train, test = (
    GeneratedClouds(split, size=240, transform=NormalizeSphere()) for split in ("train", "test")
)
model = PointCaps(num_classes=6, num_points=256, parts=16, stem_dim=32, entity_dim=16)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

for _ in range(3):
    for data, target in DataLoader(train, batch_size=12, shuffle=True):
        output = model(data.x, data.pos, data.batch, target=target)
        points, valid_mask = to_dense_batch(data.pos, data.batch)
        lengths = valid_mask.sum(dim=1)
        distance, _ = chamfer_distance(output.reconstruction, points, y_lengths=lengths)
        optimizer.zero_grad()
        (MarginLoss()(output.scores, target) + 0.5 * distance).backward()
        optimizer.step()

data, target = next(iter(DataLoader(test, batch_size=len(test))))
with torch.no_grad():
    scores = model.eval()(data.x, data.pos, data.batch).scores
print(f"accuracy: {100 * (scores.argmax(dim=1) == target).float().mean():.0f}%")
