"""PyG's Explainer ranks points by their importance to PointCaps' prediction."""

import torch
from torch import Tensor, nn
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.loader import DataLoader

from caps_plugins import PointCaps
from caps_plugins.data import GeneratedClouds, NormalizeSphere
from caps_plugins.losses import MarginLoss
from caps_plugins.models.pointcaps import PointFeatures


class StemFeatureClassifier(nn.Module):
    """Explainer calls `model(x, edge_index)`, and masks a point by scaling its row of `x`.

    Scaling a position would move the point, so `x` contains the stem's features.
    """

    def __init__(self, network: PointCaps) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor, edge_index: Tensor, features: PointFeatures) -> Tensor:
        _, classes = self.network.capsules(features._replace(late=x))
        return 10 * classes.activation  # Lengths lie between 0 and 1, too close for logits.


torch.manual_seed(0)
train, test = (
    GeneratedClouds(split, size=size, transform=NormalizeSphere())
    for split, size in (("train", 240), ("test", 6))
)
model = PointCaps(num_classes=6, num_points=256, parts=16, stem_dim=32, entity_dim=16)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
for _ in range(2):
    for data, target in DataLoader(train, batch_size=12, shuffle=True):
        optimizer.zero_grad()
        MarginLoss()(model(data.x, data.pos, data.batch).scores, target).backward()
        optimizer.step()
model.eval().requires_grad_(False)

explainer = Explainer(
    StemFeatureClassifier(model),
    GNNExplainer(epochs=15, lr=0.1),
    explanation_type="model",
    node_mask_type="object",
    model_config=dict(mode="multiclass_classification", task_level="graph", return_type="raw"),
)
data, _ = next(iter(DataLoader(test, batch_size=len(test))))
features = model.backbone.embed(data.x, data.pos, data.batch)
no_edges = torch.empty(2, 0, dtype=torch.long)
importance = explainer(features.late, no_edges, features=features).node_mask[:, 0]

# The predicted class should score higher on the important half than on the other half.
important = importance > importance.median()
predicted = model(None, data.pos, data.batch).scores.argmax(dim=1, keepdim=True)
important_scores, other_scores = (
    model(None, data.pos[rows], data.batch[rows], len(test)).scores.gather(1, predicted)
    for rows in (important, ~important)
)
fraction = (important_scores > other_scores).float().mean()
print(f"clouds that score higher on their important points: {fraction:.0%}")
