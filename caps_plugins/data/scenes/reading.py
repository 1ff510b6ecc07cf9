"""Reading of a scan's positions, attributes and labels into compact arrays."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from caps_plugins.checks import check_choice
from caps_plugins.io import PointCloud, read_point_chunks
from caps_plugins.progress import create_progress_bar

DEFAULT_ATTRIBUTES = ("intensity", "return_number", "number_of_returns", "red", "green", "blue")
LABEL_FIELDS = ("label", "labels", "class", "classification")
UNLABELED = np.iinfo(np.int32).min
ATTRIBUTE_SCALE = 4096  # The int16 units per standard deviation, which covers 8 on either side.

_COLORS = ("red", "green", "blue")
_Z_UP_AXES = {"x": [1, 2, 0], "y": [2, 0, 1], "z": [0, 1, 2]}
_CHUNK_SIZE = 500_000


class Scan(NamedTuple):
    """The `P` valid points of a file.

    Attributes:
        path: The file.
        pos: `[P, 3]` float32 in the file's unit, with z up, relative to a point inside the scan.
        attributes: `[P, A]` int16 standard scores, multiplied by `ATTRIBUTE_SCALE`.
        labels: `[P]` int32 label IDs with `UNLABELED` for NaN, or `None` if they were not read.
        valid_mask: For each row of the file, whether the reader accepted it.
    """

    path: Path
    pos: np.ndarray
    attributes: np.ndarray
    labels: np.ndarray | None
    valid_mask: np.ndarray


class ScanSource(NamedTuple):
    """A point file, or a horizontal strip of it, and the options with which it is read.

    Attributes:
        path: The file.
        label_field: The field with the labels. `None` selects the first of `LABEL_FIELDS`.
        columns: The column names of a headerless table.
        up: The file's up axis.
        strip: The range of quantiles, along the longer horizontal axis, of the selected points.
    """

    path: Path
    label_field: str | None = None
    columns: str | None = None
    up: str = "z"
    strip: tuple[float, float] = (0.0, 1.0)

    def read(self, statistics: Mapping[str, Sequence[float]], *, labels: bool = False) -> Scan:
        """Read the points, one chunk at a time.

        Args:
            statistics: The mean and standard deviation of each required attribute, by name.
            labels: Also read the label field.

        Raises:
            ValueError: If the file has no valid point, or lacks an attribute or the label field.
        """
        check_choice("up", self.up, _Z_UP_AXES)
        positions, attributes, label_chunks, masks = [], [], [], []
        origin, nonzero_names = None, set()
        for chunk in self._iterate_chunks():
            masks.append(chunk.valid_mask)
            if not len(chunk.pos):
                continue
            if origin is None:  # float32 cannot resolve georeferenced coordinates.
                origin = np.median(chunk.pos[:: len(chunk.pos) // 1000 + 1].astype(float), axis=0)
            positions.append((chunk.pos - origin).astype(np.float32).take(_Z_UP_AXES[self.up], 1))
            attributes.append(np.empty((len(chunk.pos), len(statistics)), np.int16))
            for index, (name, (mean, deviation)) in enumerate(statistics.items()):
                if (values := _find_attribute(chunk, name)) is None:
                    raise self._make_attribute_error(name, "which the file does not have")
                nonzero_names |= {name} if values.any() else set()
                scores = np.nan_to_num((values.astype(float) - mean) / deviation).clip(-7.9, 7.9)
                attributes[-1][:, index] = np.rint(scores * ATTRIBUTE_SCALE)
            if labels:
                label_chunks.append(self._read_labels(chunk))
        if not positions:
            raise ValueError(f"{self.path}: it has no valid point.")
        for name in statistics:  # LAS stores an attribute that was not measured as zeros.
            is_color = name in _COLORS and nonzero_names.intersection(_COLORS)
            if name in DEFAULT_ATTRIBUTES and name not in nonzero_names and not is_color:
                raise self._make_attribute_error(name, "which is 0 for every point of the file")
        scan = Scan(
            self.path,
            _concatenate_and_clear(positions),
            _concatenate_and_clear(attributes),
            _concatenate_and_clear(label_chunks) if labels else None,
            np.concatenate(masks),
        )
        return scan if self.strip == (0, 1) else _select_strip(scan, *self.strip)

    def measure_attributes(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        """Return the count, sum and sum of squares of each attribute in `names` that is present."""
        moments: dict[str, np.ndarray] = {}
        for chunk in self._iterate_chunks():
            for name in names:
                if (values := _find_attribute(chunk, name)) is not None:
                    if _normalize_name(name) == _normalize_name(self._find_label_field(chunk)):
                        raise ValueError(f"attributes must not include the label field {name!r}.")
                    values = values[np.isfinite(values)].astype(float)
                    sums = np.array([len(values), values.sum(), values @ values])
                    moments[name] = moments.get(name, 0) + sums
        return moments

    def has_las_classes(self) -> bool:
        """Return whether the labels are the classification codes of a LAS or LAZ file."""
        if self.path.suffix.lower() not in (".las", ".laz"):
            return False
        chunk = next(read_point_chunks(self.path, chunk_size=1, fields=True))
        return self._find_label_field(chunk) == "classification"

    def _iterate_chunks(self) -> Iterator[PointCloud]:
        with create_progress_bar(f"Reading {self.path.name}", "points") as bar:
            for chunk in read_point_chunks(
                self.path, chunk_size=_CHUNK_SIZE, columns=self.columns, fields=True
            ):
                yield chunk
                bar.update(len(chunk.valid_mask))

    def _find_label_field(self, chunk: PointCloud) -> str:
        for name in [self.label_field] if self.label_field else LABEL_FIELDS:
            if (field := _find_field(chunk, name)) is not None:
                return field
        raise ValueError(
            f"{self.path}: expected a label field named"
            f" {self.label_field or ' or '.join(LABEL_FIELDS)}, got the fields"
            f" {', '.join(chunk.fields) or 'x, y, z'}. Pass one of them with --label-field."
        )

    def _read_labels(self, chunk: PointCloud) -> np.ndarray:
        name = self._find_label_field(chunk)
        values = chunk.fields[name].astype(float)
        values[np.isnan(values)] = UNLABELED
        is_invalid = (values != np.rint(values)) | (values < UNLABELED) | (values >= 2**31)
        if is_invalid.any():
            raise ValueError(
                f"{self.path}: the label field {name!r} must contain 32-bit integers, got"
                f" {values[is_invalid][0]}. Pass another field with --label-field."
            )
        return values.astype(np.int32)

    def _make_attribute_error(self, name: str, cause: str) -> ValueError:
        return ValueError(
            f"{self.path}: the model needs the field {name!r}, {cause}. Export the file with it,"
            " or train a model without it by setting train_dataloader.dataset.attributes."
        )


def _normalize_name(name: str) -> str:
    """Remove case, punctuation and the prefix that CloudCompare adds to a field's `name`."""
    return re.sub(r"^scalar|[\W_]", "", name.lower())


def _find_field(chunk: PointCloud, name: str) -> str | None:
    """Return the file's spelling of the scalar numeric field `name`, or `None`."""
    fields = [k for k, v in chunk.fields.items() if v.ndim == 1 and v.dtype.kind in "biuf"]
    matches = (field for field in fields if _normalize_name(field) == _normalize_name(name))
    return name if name in fields else next(matches, None)


def _find_attribute(chunk: PointCloud, name: str) -> np.ndarray | None:
    if name in _COLORS:  # The reader converts every format's colors to one range.
        return None if chunk.colors is None else chunk.colors[:, _COLORS.index(name)]
    field = _find_field(chunk, name)
    return None if field is None else chunk.fields[field]


def _concatenate_and_clear(chunks: list[np.ndarray]) -> np.ndarray:
    """Concatenate `chunks`, releasing each as it is copied, so that memory does not double."""
    stop = sum(map(len, chunks))
    result = np.empty((stop, *chunks[0].shape[1:]), chunks[0].dtype)
    while chunks:
        chunk = chunks.pop()
        result[stop - len(chunk) : stop] = chunk
        stop -= len(chunk)
    return result


def _select_strip(scan: Scan, start: float, stop: float) -> Scan:
    coordinates = scan.pos[:, int(scan.pos[:, 1].std() > scan.pos[:, 0].std())]
    lower, upper = np.quantile(coordinates, [start, stop])
    mask = (coordinates <= upper) & ((coordinates > lower) | (start == 0))
    labels = None if scan.labels is None else scan.labels[mask]
    return scan._replace(pos=scan.pos[mask], attributes=scan.attributes[mask], labels=labels)
