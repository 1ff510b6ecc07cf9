"""The base class of labeled data sets: class names, splits and transforms."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from inspect import signature
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np
from torch.utils.data import Dataset

from caps_plugins.checks import check_choice
from caps_plugins.data.splits import SPLITS, select_validation_by_rank

Transform = Callable[[Any], Any]


class LabelledDataset(Dataset, ABC):
    """A data set of `(sample, class index)` pairs. Subclasses implement `load` and `sample`.

    Args:
        split: `"train"` and `"val"` partition the training data, deterministically and stratified
            by class. `"test"` is the test data.
        val_fraction: The fraction of the training data that goes to `"val"`.
        transform: Applied to each sample.

    Attributes:
        classes: The class names, in label order.
        labels: The class index of each loaded sample. `"train"` and `"val"` load the same samples.
        indices: The loaded samples that belong to this split.
    """

    classes: list[str]
    root: Path

    def __init__(
        self, split: str = "train", *, val_fraction: float = 0.1, transform: Transform | None = None
    ) -> None:
        check_choice("split", split, SPLITS)
        if not 0 <= val_fraction < 1:
            raise ValueError(f"val_fraction must be at least 0 and below 1, got {val_fraction}.")
        self.split, self.val_fraction, self.transform = split, val_fraction, transform
        self.classes, self.labels = self.load(train=split != "test")
        self.indices = np.arange(len(self.labels)) if split == "test" else self.select_indices()
        if not len(self):
            raise ValueError(
                f"The {split} split of {type(self).__name__} is empty: {len(self.labels)} samples"
                f" were found, with val_fraction={val_fraction}. Add samples or change it."
            )

    @abstractmethod
    def load(self, train: bool) -> tuple[list[str], np.ndarray]:
        """Open the training or the test data, and return its class names and labels, `[N]`."""

    @abstractmethod
    def sample(self, index: int) -> Any:
        """Return the loaded sample at `index`, without the transform."""

    def load_transformed(self, index: int) -> Any:
        """Return the loaded sample at `index`, with the transform applied."""
        sample = self.sample(index)
        return sample if self.transform is None else self.transform(sample)

    def select_indices(self) -> np.ndarray:
        """Return the indices of the loaded training data that belong to this split."""
        is_validation = select_validation_by_rank(self.labels, self.val_fraction, min_count=1)
        return np.flatnonzero(is_validation == (self.split == "val"))

    @property
    def metainfo(self) -> dict[str, Any]:
        """The metadata that checkpoints store as `dataset_meta`."""
        return {"classes": self.classes}

    def relabel(self, classes: Sequence[str]) -> None:
        """Renumber the labels in the order of `classes`, such as a trained model's class names.

        Raises:
            ValueError: If a sample's class is not in `classes`.
        """
        class_indices = {normalize("NFC", name): index for index, name in enumerate(classes)}
        mapping = np.array([class_indices.get(normalize("NFC", n), -1) for n in self.classes])
        if unknown := [self.classes[i] for i in np.unique(self.labels) if mapping[i] < 0]:
            raise ValueError(
                f"The {self.split} data has {len(unknown)} classes that the model was not trained"
                f" on, such as {unknown[0]!r}. Use data with the training classes."
            )
        self.labels, self.classes = mapping[self.labels], list(classes)

    def to_pyg(self) -> Any:
        """Return a view of a point cloud data set as a `torch_geometric.data.Dataset`.

        Each item is the transformed `Data` with its label in `y`, `[1]`, for PyG's `DataLoader`.
        """
        from caps_plugins.data.pyg import PyGDataset

        return PyGDataset(self)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: int) -> tuple[Any, int]:
        index = int(self.indices[position])
        return self.load_transformed(index), int(self.labels[index])


def add_dataset_meta(
    config: Mapping[str, Any],
    dataset_type: Callable[..., Any],
    dataset_meta: Mapping[str, Any] | None,
) -> dict[str, Any]:
    """Return a copy of a data set config that follows a run's recorded split and pixel range.

    Args:
        config: The data set's config.
        dataset_type: The class or factory that `config` builds. If it has no `dataset_meta`
            parameter, the copy is unchanged.
        dataset_meta: The training set's `metainfo`, as stored in the run's checkpoint.
    """
    if dataset_meta and "dataset_meta" in signature(dataset_type).parameters:
        return {**config, "dataset_meta": dataset_meta}
    return dict(config)
