"""What a scene model learns about its data before training: labels, attributes and scale."""

from collections import Counter
from collections.abc import Sequence
from math import inf, pi, sqrt
from typing import NamedTuple

import numpy as np

from caps_plugins.data.sampling import select_scattered_rows
from caps_plugins.data.scenes.blocks import VOXEL_SHAPE
from caps_plugins.data.scenes.reading import DEFAULT_ATTRIBUTES, UNLABELED, Scan, ScanSource
from caps_plugins.progress import create_progress_bar

MAX_CLASSES = 256
_MAX_MEASURED_FILES = 8
_SPACING_NEIGHBORS = 16
_VOXEL_FACTORS = 2 ** (np.arange(11) / 2)  # Candidate voxel sizes, from 1 to 32 point spacings.
_MIN_LABEL_AGREEMENT = 0.97
_MIN_TILES_PER_FILE = 8


class SceneSchema(NamedTuple):
    """The input and output conventions of a scene model, which its checkpoint records.

    Attributes:
        label_ids: The label ID of each class, ascending.
        class_counts: The number of training points of each class.
        ignore_labels: The label IDs that were excluded from training.
        attributes: The mean and standard deviation of each input field, by name.
        spacing: The typical distance between the training points, in the files' unit.
        voxel_size: The width of a voxel, in the files' unit.
        tile_points: The number of voxels in a tile.
    """

    label_ids: list[int]
    class_counts: list[int]
    ignore_labels: list[int]
    attributes: dict[str, list[float]]
    spacing: float
    voxel_size: float
    tile_points: int

    def encode_labels(self, labels: np.ndarray) -> np.ndarray:
        """Map `[P]` label IDs to int16 class indices, with -1 for an ID that is not a class."""
        label_ids = np.array(self.label_ids, np.int32)
        indices = label_ids[:-1].searchsorted(labels).astype(np.int16)
        indices[label_ids[indices] != labels] = -1
        return indices

    def check_scale(self, scan: Scan) -> None:
        """Raise ValueError if the point spacing of `scan` indicates another length unit."""
        spacing = estimate_spacing(scan.pos, sample_size=10_000)
        if spacing and not self.spacing / 50 < spacing < 16 * max(self.voxel_size, self.spacing):
            raise ValueError(
                f"{scan.path}: its points are {spacing:.3g} units apart, but the training points"
                f" were {self.spacing:.3g} apart. Convert it to the unit of the training files."
            )


def estimate_spacing(pos: np.ndarray, sample_size: int = 500_000) -> float:
    """Return the median side of the surface area per point of `pos`, `[P, 3]`, or 0 if too few.

    It is measured on at most `sample_size` points, and scaled to the density of all points.
    """
    from scipy.spatial import KDTree

    sample = pos[select_scattered_rows(len(pos), sample_size)]
    sampled_fraction = len(sample) / max(1, len(pos))
    sample = np.unique(np.ascontiguousarray(sample).view("V12")).view(np.float32).reshape(-1, 3)
    if len(sample) <= 4 * _SPACING_NEIGHBORS:
        return 0.0
    queries = sample[select_scattered_rows(len(sample), max(256, sample_size // 100))]
    radii = KDTree(sample, balanced_tree=False).query(queries, [_SPACING_NEIGHBORS + 1])[0]
    return float(np.median(radii)) * sqrt(pi / _SPACING_NEIGHBORS * sampled_fraction)


def infer_schema(
    sources: Sequence[ScanSource],
    *,
    ignore_labels: Sequence[int] = (),
    attributes: Sequence[str] | None = None,
    voxel_size: float | None = None,
    tile_points: int = 2048,
) -> SceneSchema:
    """Measure the training files.

    Args:
        sources: The training files.
        ignore_labels: Label IDs that are not classes.
        attributes: The input fields. By default those of `DEFAULT_ATTRIBUTES` that every file has.
        voxel_size: The width of a voxel. By default the largest that preserves the labels.
        tile_points: The number of voxels in a tile.
    """
    label_counts: Counter[int] = Counter()
    moments, spacings = [], []
    measured_sources = sources[:: -(-len(sources) // _MAX_MEASURED_FILES)]
    with create_progress_bar("Measuring the training files", "files", len(sources)) as bar:
        for source in sources:
            scan = source.read({}, labels=True)
            assert scan.labels is not None
            labels, counts = np.unique(scan.labels, return_counts=True)
            label_counts.update(dict(zip(labels.tolist(), counts.tolist(), strict=True)))
            names = DEFAULT_ATTRIBUTES if attributes is None else attributes
            moments.append(source.measure_attributes(names))
            if source in measured_sources and (spacing := estimate_spacing(scan.pos)):
                spacings.append(spacing)
            bar.update()
    label_ids = sorted(label_counts.keys() - {UNLABELED, *ignore_labels})
    if not 2 <= len(label_ids) <= MAX_CLASSES:
        raise ValueError(
            f"The training files must have 2 to {MAX_CLASSES} distinct labels, got"
            f" {len(label_ids)}: {label_ids[:8]}. Check --label-field and --ignore-label."
        )
    if not spacings:
        raise ValueError(
            f"{sources[0].path}: a training file must have more than"
            f" {4 * _SPACING_NEIGHBORS} distinct points."
        )
    spacing = _round_significant(float(np.median(spacings)))
    schema = SceneSchema(
        label_ids,
        [label_counts[label] for label in label_ids],
        sorted(ignore_labels),
        _select_attributes(sources, moments, attributes),
        spacing,
        float(voxel_size or spacing),
        tile_points,
    )
    if voxel_size is None:
        return schema._replace(voxel_size=_select_voxel_size(measured_sources, schema))
    return schema


def _select_attributes(
    sources: Sequence[ScanSource],
    moments: Sequence[dict[str, np.ndarray]],
    required_names: Sequence[str] | None,
) -> dict[str, list[float]]:
    """Return the mean and standard deviation of each attribute, given each file's `moments`."""
    statistics = {}
    for name in DEFAULT_ATTRIBUTES if required_names is None else required_names:
        sums = np.array([file_moments.get(name, np.zeros(3)) for file_moments in moments])
        if required_names is not None and not sums[:, 0].all():
            path = sources[int(sums[:, 0].argmin())].path
            raise ValueError(f"{path}: it has no values for {name!r}, which is in attributes.")
        if required_names is None and not sums[:, 2].all():  # It is absent or 0 in some file.
            continue
        mean, mean_square = (sums[:, 1:].sum(axis=0) / sums[:, 0].sum()).tolist()
        variance = mean_square - mean**2
        if variance > 1e-12 * mean_square:
            statistics[name] = [_round_significant(value, 7) for value in (mean, sqrt(variance))]
    return statistics


def _select_voxel_size(sources: Sequence[ScanSource], schema: SceneSchema) -> float:
    """Return the largest voxel size at which one label per voxel still describes the points.

    Larger voxels give a tile more context and make it faster. The agreement is the mean over
    classes of the fraction of points whose label equals that of an arbitrary point in their voxel.
    """
    from caps_plugins.data.scenes.numba_kernels import assign_cells

    sizes, class_count = schema.spacing * _VOXEL_FACTORS, len(schema.label_ids)
    matches, voxel_counts = np.zeros((len(sizes), class_count)), np.zeros(len(sizes))
    totals = np.zeros(class_count)
    for source in sources:
        scan = source.read({}, labels=True)
        assert scan.labels is not None
        targets = schema.encode_labels(scan.labels)
        rows = np.flatnonzero(targets >= 0).astype(np.int32)
        targets = targets[rows]
        totals += np.bincount(targets, minlength=class_count)
        for index, size in enumerate(sizes):
            voxels, voxel_count = assign_cells(scan.pos, rows, np.zeros(3), size * VOXEL_SHAPE)
            voxel_targets = np.empty(voxel_count, np.int16)
            voxel_targets[voxels] = targets
            is_match = voxel_targets[voxels] == targets
            matches[index] += np.bincount(targets[is_match], minlength=class_count)
            voxel_counts[index] += voxel_count
    is_frequent = totals > totals.sum() / 1000  # Stray labels, such as noise, do not count.
    agreement = (matches[:, is_frequent] / totals[is_frequent]).mean(axis=1)
    min_voxel_count = _MIN_TILES_PER_FILE * schema.tile_points * len(sources)
    is_valid = (agreement >= _MIN_LABEL_AGREEMENT) & (voxel_counts >= min_voxel_count)
    return _round_significant(max(schema.spacing, sizes[is_valid].max(initial=-inf)))


def _round_significant(value: float, digits: int = 3) -> float:
    return float(f"{value:.{digits}g}")
