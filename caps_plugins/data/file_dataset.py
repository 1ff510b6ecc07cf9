"""The base class of data sets of user files, which are split by content and record their split."""

import warnings
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from caps_plugins.data.base import LabelledDataset
from caps_plugins.data.file_discovery import ClassFile, get_labels
from caps_plugins.data.splits import (
    declare_test_split_by_name,
    select_validation_by_rank,
    split_files,
)


class FileDataset(LabelledDataset):
    """A data set with one file per sample, whose subclasses call `select_files` in `load`.

    Attributes:
        files: The loaded files, in the order of `labels`.
        dataset_meta: The `metainfo` that a run stored, or None for a new run.
    """

    dataset_meta: Mapping[str, Any] | None
    min_val_count: ClassVar[int]  # See `split_files`.
    splits_by_name_without_record: ClassVar[bool] = False

    @abstractmethod
    def read_fingerprints(self, files: list[ClassFile]) -> np.ndarray:
        """Read `files`, and return their content fingerprints, `[len(files), D]`."""

    def select_files(
        self, files: list[ClassFile], classes: list[str], train: bool
    ) -> tuple[list[str], np.ndarray]:
        """Set `self.files` to the training or the test files, and return what `load` returns."""
        if not any(file.split == "test" for file in files):
            files = [f._replace(split="test") if f.split == "val" else f for f in files]
        is_testing_run = bool(self.dataset_meta) and not train
        self._check_classes(files, classes, train, is_testing_run)
        if self.dataset_meta and "split_record" not in self.dataset_meta:
            files = self._declare_unrecorded_split(files, classes, train)
        if is_testing_run:
            files = [file for file in files if file.split == "test"] or files
        # Training reads the test files too, to exclude their copies and to report errors early.
        self._file_split = split = split_files(
            files,
            self.read_fingerprints(files),
            classes,
            train=train,
            val_fraction=self.val_fraction,
            min_val_count=self.min_val_count,
            dataset_meta=self.dataset_meta,
        )
        self.files = [files[index] for index in split.file_indices]
        if not self.files:
            raise ValueError(
                f"{self.root} has no {'training' if train else 'test'} files. A class needs at"
                " least 2 objects with different content, or train and test directories."
            )
        return classes, split.labels

    def select_indices(self) -> np.ndarray:
        return np.flatnonzero(self._file_split.is_validation == (self.split == "val"))

    @property
    def metainfo(self) -> dict[str, Any]:
        return {**super().metainfo, "split_record": self._file_split.record}

    def _check_classes(
        self, files: list[ClassFile], classes: list[str], train: bool, is_testing_run: bool
    ) -> None:
        training_classes = {file.class_name for file in files if file.split in ("train", None)}
        if train and not training_classes:
            raise FileNotFoundError(f"{self.root} has no training files. Add train/<class>/.")
        missing = [name for name in classes if name not in training_classes]
        if training_classes and missing and not is_testing_run:
            raise ValueError(
                f"The class {missing[0]!r} in {self.root} has no training files. Add some, or"
                " spell it as in the training data."
            )

    def _declare_unrecorded_split(
        self, files: list[ClassFile], classes: list[str], train: bool
    ) -> list[ClassFile]:
        """Reproduce the split of a checkpoint without a record, whose test files would leak."""
        if self.splits_by_name_without_record and not any(f.split == "test" for f in files):
            warnings.warn(
                "The checkpoint has no split record, so the test files are the fifth of each class"
                " that is selected by file name. To test on all files, move them to test/<class>/.",
                stacklevel=2,
            )
            files = declare_test_split_by_name(files)
        if not train and all(file.split == "train" for file in files):
            raise FileNotFoundError(f"{self.root} has only training files. Add test/<class>/.")
        if not train or any(file.split == "val" for file in files):
            return files
        pool = [file for file in files if file.split != "test"]
        mask = select_validation_by_rank(
            get_labels(pool, classes), self.val_fraction, self.min_val_count
        )
        validation = {file for file, is_validation in zip(pool, mask, strict=True) if is_validation}
        return [file._replace(split="val") if file in validation else file for file in files]
