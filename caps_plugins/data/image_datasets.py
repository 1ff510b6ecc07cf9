"""Small benchmark image data sets. A sample is a `[C, H, W]` uint8 tensor."""

from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from caps_plugins.checks import check_choice
from caps_plugins.data.base import LabelledDataset
from caps_plugins.data.file_discovery import find_data_directory
from caps_plugins.io import read_norb_matrix

# The column of smallNORB's info matrix, and its values at the viewpoints that are used in training.
_TRAINING_VIEWPOINTS = {"elevation": (1, (0, 1, 2)), "azimuth": (2, (30, 32, 34, 0, 2, 4))}


class InMemoryImages(LabelledDataset):
    """The base class of image data sets whose `load` sets `images`, `[N, C, H, W]` uint8."""

    images: Tensor

    def sample(self, index: int) -> Tensor:
        return self.images[index].clone()  # Transforms may work in place.


class TorchvisionImages(InMemoryImages):
    """The base class of image data sets in the layout that torchvision downloads.

    Args:
        root: torchvision's `root`, or its parent.
        split: `"train"`, `"val"` or `"test"`.
        download: Download the files into `root` if they are missing.
        **options: `val_fraction` and `transform`, passed to `LabelledDataset`.
    """

    source: ClassVar[str]  # The name of the class in `torchvision.datasets`.
    marker: ClassVar[str]  # Matches in the directory that torchvision calls `root`.
    subdirectory: ClassVar[str]

    def __init__(
        self,
        root: str | Path | None = None,
        split: str = "train",
        *,
        download: bool = False,
        **options: Any,
    ) -> None:
        if root is not None:
            root = Path(root).expanduser()
            if root.name == Path(self.marker).parts[0] and any(root.parent.glob(self.marker)):
                root = root.parent
            for train in (True, False) if download else ():
                self.open_source(root, train, download=True)
        expected = f"torchvision's {self.marker}, or add --download to fetch it"
        self.root, _ = find_data_directory(root, {self.marker: self.subdirectory}, expected)
        super().__init__(split, **options)

    def get_source_class(self) -> type:
        """Return torchvision's class. The import is deferred, since it takes about a second."""
        from torchvision import datasets

        return getattr(datasets, self.source)

    def open_source(self, root: Path, train: bool, download: bool = False) -> Any:
        """Return torchvision's data set for the training or the test data in `root`."""
        return self.get_source_class()(root, train=train, download=download)

    def load(self, train: bool) -> tuple[list[str], np.ndarray]:
        try:
            source = self.open_source(self.root, train)
        except (RuntimeError, ValueError, AssertionError, KeyError, TypeError) as error:
            raise ValueError(
                f"{self.root / self.marker} must be complete, unpacked files:"
                f" {error}. Delete them and add --download."
            ) from error
        self.images, classes, labels = self.get_contents(source)
        return list(classes), np.asarray(labels)

    def get_contents(self, source: Any) -> tuple[Tensor, Any, Any]:
        """Return the images, `[N, C, H, W]`, class names and labels of `source`."""
        return source.data[:, None], source.classes, source.targets


class MNIST(TorchvisionImages):
    """Handwritten digits, as `[1, 28, 28]` uint8 tensors.

    Args:
        root: torchvision's `root`, or its parent.
        split: `"train"`, `"val"` or `"test"`.
        download: Download the files into `root` if they are missing.
        **options: `val_fraction` and `transform`, passed to `LabelledDataset`.
    """

    source, marker, subdirectory = "MNIST", "MNIST/raw/*-ubyte", "mnist"


class FashionMNIST(TorchvisionImages):
    """Ten classes of clothing, as `[1, 28, 28]` uint8 tensors.

    Args:
        root: torchvision's `root`, or its parent.
        split: `"train"`, `"val"` or `"test"`.
        download: Download the files into `root` if they are missing.
        **options: `val_fraction` and `transform`, passed to `LabelledDataset`.
    """

    source, marker, subdirectory = "FashionMNIST", "FashionMNIST/raw/*-ubyte", "fashion*mnist"


class CIFAR10(TorchvisionImages):
    """Ten classes, as `[3, 32, 32]` uint8 tensors. Checksums are verified before unpickling.

    Args:
        root: torchvision's `root`, or its parent.
        split: `"train"`, `"val"` or `"test"`.
        download: Download the files into `root` if they are missing.
        **options: `val_fraction` and `transform`, passed to `LabelledDataset`.
    """

    source, marker, subdirectory = "CIFAR10", "cifar-10-batches-py/*_batch*", "cifar*10"

    def get_contents(self, source: Any) -> tuple[Tensor, Any, Any]:
        return torch.from_numpy(source.data).permute(0, 3, 1, 2), source.classes, source.targets


class CIFAR100(CIFAR10):
    """The 100 fine classes, as `[3, 32, 32]` uint8 tensors.

    Args:
        root: torchvision's `root`, or its parent.
        split: `"train"`, `"val"` or `"test"`.
        download: Download the files into `root` if they are missing.
        **options: `val_fraction` and `transform`, passed to `LabelledDataset`.
    """

    source, marker, subdirectory = "CIFAR100", "cifar-100-python/t*", "cifar*100"


class SVHN(TorchvisionImages):
    """House number digits without the extra set, as `[3, 32, 32]` uint8 tensors.

    Args:
        root: torchvision's `root`, or its parent.
        split: `"train"`, `"val"` or `"test"`.
        download: Download the files into `root` if they are missing.
        **options: `val_fraction` and `transform`, passed to `LabelledDataset`.
    """

    source, marker, subdirectory = "SVHN", "*_32x32.mat", "svhn"

    def open_source(self, root: Path, train: bool, download: bool = False) -> Any:
        return self.get_source_class()(root, "train" if train else "test", download=download)

    def get_contents(self, source: Any) -> tuple[Tensor, Any, Any]:
        return torch.from_numpy(source.data), "0123456789", source.labels


class SmallNORB(InMemoryImages):
    """Five classes of toys, as `[2, 96, 96]` uint8 tensors with one channel per camera.

    Args:
        root: The directory of the `.mat` or `.mat.gz` files, or its parent.
        split: `"train"`, `"val"` or `"test"`.
        held_out: Limits `"train"` and `"val"` to a third of the viewpoints, and `"test"` to the
            others. `"azimuth"` trains on 300 to 40 degrees, and `"elevation"` on 30 to 40 degrees.
            This needs the `info` files.
        familiar: With `held_out`, test on the training viewpoints instead.
        **options: `val_fraction` and `transform`, passed to `LabelledDataset`.
    """

    def __init__(
        self,
        root: str | Path | None = None,
        split: str = "train",
        *,
        held_out: str | None = None,
        familiar: bool = False,
        **options: Any,
    ) -> None:
        check_choice("held_out", held_out, (None, *_TRAINING_VIEWPOINTS))
        if familiar and held_out is None:
            raise ValueError("familiar=True needs held_out='azimuth' or 'elevation', got None.")
        self.held_out, self.familiar = held_out, familiar
        self.root, _ = find_data_directory(
            root, {"smallnorb-*-dat.mat*": "*norb*"}, "smallNORB's dat and cat files"
        )
        super().__init__(split, **options)

    def load(self, train: bool) -> tuple[list[str], np.ndarray]:
        split = "training" if train else "testing"
        images, labels = self._read_matrix(split, "dat"), self._read_matrix(split, "cat")
        if (
            images.ndim != 4
            or labels.shape != images.shape[:1]
            or not np.isin(labels, range(5)).all()
        ):
            raise ValueError(
                f"{self.root} must contain [n, 2, H, W] images and n labels from 0 to 4, got"
                f" {list(images.shape)} and {list(labels.shape)}. Download the files again."
            )
        if self.held_out is not None:
            info = self._read_matrix(split, "info")
            if info.shape != (len(labels), 4):
                raise ValueError(
                    f"The {split} info matrix in {self.root} must have shape [{len(labels)}, 4],"
                    f" got {list(info.shape)}. Download it again."
                )
            column, values = _TRAINING_VIEWPOINTS[self.held_out]
            is_selected = np.isin(info[:, column], values) == (train or self.familiar)
            images, labels = images[is_selected], labels[is_selected]
        self.images = torch.from_numpy(images)
        return ["animal", "human", "airplane", "truck", "car"], labels.astype(np.int64)

    def _read_matrix(self, split: str, content_type: str) -> np.ndarray:
        pattern = f"smallnorb-*-{split}-{content_type}.mat*"
        if not (paths := sorted(self.root.glob(pattern))):
            raise FileNotFoundError(f"{self.root} has no {pattern}. Put that file there.")
        return read_norb_matrix(paths[0])
