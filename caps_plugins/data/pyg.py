"""The PyG view of a point cloud data set. It is imported on demand, because it imports PyG."""

import torch
from torch_geometric.data import Data, Dataset

from caps_plugins.data.base import LabelledDataset


class PyGDataset(Dataset):
    """A PyG data set whose items are the clouds of `dataset`, with their label in `y`, `[1]`."""

    def __init__(self, dataset: LabelledDataset) -> None:
        super().__init__()
        self.dataset = dataset

    @property
    def num_classes(self) -> int:
        """The number of classes, including those without a sample in this split."""
        return len(self.dataset.classes)

    def len(self) -> int:
        """Return the number of clouds."""
        return len(self.dataset)

    def get(self, idx: int) -> Data:
        """Return the transformed cloud at `idx`."""
        cloud, label = self.dataset[idx]
        if not isinstance(cloud, Data):
            raise TypeError(f"to_pyg needs samples of type Data, got {type(cloud).__name__}.")
        cloud.y = torch.tensor([label])
        return cloud
