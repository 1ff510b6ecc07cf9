"""Assigns samples to the train, validation and test splits without leaks, and records the result.

Files are assigned in groups: copies of one content and files of one object share a split.
"""

import warnings
from base64 import b64decode, b64encode
from collections import defaultdict
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np

from caps_plugins.data.file_discovery import ClassFile, get_labels
from caps_plugins.data.fingerprints import find_matches, group_duplicates, hash_to_uniform

SPLITS = ("train", "val", "test")
_TRAIN, _VAL, _TEST, _NONE = range(4)
# Not an option: a training and a test data set with different values would share files.
_TEST_FRACTION = 0.2


class FileSplit(NamedTuple):
    """The files that a data set loads: the test files, or the training and validation files.

    Attributes:
        file_indices: `[N]`, their indices among all files.
        labels: `[N]`, their class indices.
        is_validation: `[N]`, whether each is in the validation split.
        record: Each split's fingerprints in Base64, for `metainfo["split_record"]`.
    """

    file_indices: np.ndarray
    labels: np.ndarray
    is_validation: np.ndarray
    record: dict[str, str]


def split_files(
    files: Sequence[ClassFile],
    fingerprints: np.ndarray,
    classes: list[str],
    *,
    train: bool,
    val_fraction: float,
    min_val_count: int,
    dataset_meta: Mapping[str, Any] | None,
) -> FileSplit:
    """Assign each file to a split, by its directory, else by the record, else by its content.

    Args:
        files: All files of the data set.
        fingerprints: `[len(files), D]`, their content fingerprints.
        classes: The class names, in label order.
        train: Return the training and validation files. Otherwise return the test files.
        val_fraction: The probability that a training group goes to the validation split.
        min_val_count: 1 takes validation data from every class with 2 training groups or more. 0
            skips a class whose expected validation count rounds to 0.
        dataset_meta: A run's stored `metainfo`. Files in its record keep their split, and if
            `train` is false, all others are test files.
    """
    labels = get_labels(files, classes)
    declared = np.array([SPLITS.index(file.split or "train") for file in files])
    _, object_ids = np.unique([_hash_object_key(file) for file in files], return_inverse=True)
    groups = group_duplicates(fingerprints, object_ids)

    record = _decode_record((dataset_meta or {}).get("split_record"), fingerprints.shape[1])
    recorded = np.full(len(files), _NONE)
    for split in (_TEST, _VAL, _TRAIN):
        recorded[find_matches(fingerprints, record[split])] = split
    recorded = _reduce_by_group(np.minimum, recorded, groups)

    # A split with its own directory takes no other files.
    has_directory = np.bincount(declared, minlength=4) > 0
    splits = np.where(has_directory[recorded] & (recorded != _TRAIN), _NONE, recorded)
    splits = np.where(declared == _TRAIN, splits, declared)
    is_copy = declared < _reduce_by_group(np.maximum, declared, groups)
    # If all of a class's training files are copies, they are kept, and testing excludes them.
    has_original = np.isin(labels, labels[(declared == _TRAIN) & ~is_copy])
    splits[is_copy & (declared == _TRAIN)] = _TRAIN
    is_dropped = is_copy & (has_original | (declared != _TRAIN))
    was_used = (declared != _TRAIN) & (recorded < declared)

    uniform = _sample_by_group(fingerprints, groups)
    if not has_directory[_TEST] and dataset_meta and not train:
        splits[splits == _NONE] = _TEST
    elif not has_directory[_TEST] and (not dataset_meta or "split_record" in dataset_meta):
        _assign_held_out_groups(splits, _TEST, uniform[:, 0], _TEST_FRACTION, 1, groups, labels)
    if val_fraction and not has_directory[_VAL]:
        _assign_held_out_groups(
            splits, _VAL, uniform[:, 1], val_fraction, min_val_count, groups, labels
        )
    splits[splits == _NONE] = _TRAIN
    splits[is_dropped | was_used] = _NONE

    if train:
        _warn_about(files, is_dropped, "Not training on {} copies of validation or test files")
        _warn_about(files, is_copy & ~is_dropped, "Training on {} copies of held-out files")
    is_loaded = splits < _TEST if train else splits == _TEST
    if not train and not is_loaded.any() and (recorded < _TEST).any():
        raise ValueError(
            f"No test files remain: the run trained or validated on the content of all candidates,"
            f" such as {files[int((recorded < _TEST).argmax())].path}. Pass new files with --data."
        )
    is_skipped = was_used & (declared == (_VAL if train else _TEST))
    _warn_about(files, is_skipped, "Not evaluating on {} files whose content the run has used")
    new_record = {
        name: _encode_fingerprints(np.vstack([record[split], fingerprints[splits == split]]))
        for split, name in enumerate(SPLITS)
    }
    is_validation = splits[is_loaded] == _VAL
    return FileSplit(np.flatnonzero(is_loaded), labels[is_loaded], is_validation, new_record)


def _hash_object_key(file: ClassFile) -> bytes:
    """Return a digest that is equal for the files of one object in one class and directory."""
    return sha256(ascii((file.split, file.class_name, file.object_name)).encode()).digest()[:16]


def _decode_record(record: Mapping[str, str] | None, width: int) -> list[np.ndarray]:
    payloads = (b64decode((record or {}).get(name, "")) for name in SPLITS)
    return [np.frombuffer(payload, "<f4").reshape(-1, width) for payload in payloads]


def _encode_fingerprints(fingerprints: np.ndarray) -> str:
    return b64encode(np.unique(fingerprints, axis=0).astype("<f4").tobytes()).decode()


def _reduce_by_group(reduction: np.ufunc, values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Replace each value by the minimum or maximum over its group."""
    results = np.empty(groups.max() + 1, values.dtype)
    results[groups] = values
    reduction.at(results, groups, values)
    return results[groups]


def _sample_by_group(fingerprints: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return `[N, 2]` uniform values that depend only on the contents of each file's group."""
    uniform = hash_to_uniform(fingerprints)
    # An independent value selects the representative, so that group size does not bias the result.
    order = np.lexsort((uniform[:, 2], groups))
    return uniform[order[np.searchsorted(groups[order], groups)], :2]


def _assign_held_out_groups(
    splits: np.ndarray,
    target: int,
    uniform: np.ndarray,
    fraction: float,
    min_count: int,
    groups: np.ndarray,
    labels: np.ndarray,
) -> None:
    """Assign unassigned groups with `uniform < fraction` to `target`, in place.

    Each class keeps one group for training, its majority group if it has one, and gets at least
    one in `target`. With `min_count=0`, a class whose expected count rounds to 0 gets none.
    """
    order = np.lexsort((groups, uniform, labels))
    class_members = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
    is_eligible = np.zeros(groups.max() + 1, bool)
    is_eligible[groups[splits == _NONE]] = True
    for members in class_members:
        unassigned = members[splits[members] == _NONE]
        if not (min_count or round(fraction * len(unassigned))):
            is_eligible[groups[unassigned]] = False
        elif len(unassigned) and not (splits[members] == _TRAIN).any():
            group_ids, sizes = np.unique(groups[unassigned], return_counts=True)
            has_majority = 2 * sizes.max() > len(unassigned)
            is_eligible[group_ids[sizes.argmax()] if has_majority else groups[unassigned[-1]]] = (
                False
            )
    is_selected = np.zeros_like(is_eligible)
    is_selected[groups[uniform < fraction]] = True
    is_selected &= is_eligible
    for members in class_members:
        candidates = groups[members][is_eligible[groups[members]]]
        if not (is_selected[candidates].any() or (splits[members] == target).any()):
            is_selected[candidates[:1]] = True
    splits[is_selected[groups] & (splits == _NONE)] = target


def _warn_about(files: Sequence[ClassFile], mask: np.ndarray, template: str) -> None:
    if count := int(mask.sum()):
        warnings.warn(
            f"{template.format(count)}, such as {files[int(mask.argmax())].path}.", stacklevel=2
        )


def compute_class_ranks(labels: np.ndarray, seed: int = 0) -> np.ndarray:
    """Return each sample's index, `[N]`, in a deterministic shuffle of its class."""
    order = np.random.RandomState(seed).permutation(len(labels))  # Its stream is frozen.
    order = order[labels[order].argsort(kind="stable")]
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    return ranks


def select_validation_by_rank(labels: np.ndarray, fraction: float, min_count: int) -> np.ndarray:
    """Return a mask, `[N]`, of `fraction` of each class, for data with a fixed order.

    If `fraction` is positive, it selects at least `min_count` samples of a class, but never all.
    """
    class_sizes = np.bincount(labels)[labels]
    counts = np.maximum(min_count * (fraction > 0), np.round(fraction * class_sizes))
    return compute_class_ranks(labels) < np.minimum(class_sizes - 1, counts)


def declare_test_split_by_name(files: Sequence[ClassFile]) -> list[ClassFile]:
    """Mark the test files of a run whose checkpoint has no split record, which split by name."""
    keys = (normalize("NFC", f"{file.class_name}/{file.path.stem}").casefold() for file in files)
    values = [int.from_bytes(sha256(ascii(key).encode()).digest()[:6]) / 2**48 for key in keys]
    class_values = defaultdict(set)
    for file, value in zip(files, values, strict=True):
        class_values[file.class_name].add(value)
    thresholds = {}
    for name, distinct in class_values.items():
        candidates = sorted(distinct)[:-1]
        selected = [value for value in candidates if value < _TEST_FRACTION] or candidates[:1]
        thresholds[name] = max(selected, default=-1)
    return [
        file._replace(split="test") if value <= thresholds[file.class_name] else file
        for file, value in zip(files, values, strict=True)
    ]
