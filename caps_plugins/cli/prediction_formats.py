"""Predictions as table, JSON or CSV lines. Each line is yielded as soon as its record exists."""

from __future__ import annotations

import csv
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from io import StringIO
from itertools import islice
from typing import TYPE_CHECKING, Any

from caps_plugins.cli.terminal import escape_control_characters

if TYPE_CHECKING:
    from caps_plugins.engine import Prediction

Record = dict[str, Any]
_STANDARD_FIELDS = ("file", "label", "score", "scores", "parts", "embedding")
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n")
_MAX_TABLE_VECTOR_LENGTH = 4


def make_record(prediction: Prediction, score_count: int | None, with_embedding: bool) -> Record:
    """Convert `prediction` to JSON-serializable values, with its extras as further fields.

    Args:
        prediction: One file's prediction.
        score_count: The number of highest scores to include, or `None` for all.
        with_embedding: Include the embedding.
    """
    record: Record = {
        "file": str(prediction.file),
        "label": prediction.label,
        "score": prediction.score,
        "scores": dict(islice(prediction.scores.items(), score_count)),
        "in_distribution": prediction.in_distribution,
        **{name: array.tolist() for name, array in prediction.extras.items()},
    }
    if prediction.parts is not None:
        record["parts"] = prediction.parts.tolist()
    if with_embedding:
        record["embedding"] = prediction.embedding.tolist()
    return record


def format_json_lines(records: Iterable[Record]) -> Iterator[str]:
    """Yield one JSON array, with each of `records` on its own line."""
    separator = "["
    for record in records:
        yield f"{separator}{json.dumps(record)}"
        separator = ","
    yield "]" if separator == "," else "[]"


def format_csv_lines(records: Iterable[Record], classes: Sequence[str]) -> Iterator[str]:
    """Yield a header and one row per record.

    Each of `classes` and each embedding element has a column. An extra field has one column, in
    which an array is written as JSON.
    """
    for index, record in enumerate(records):
        row = {key: record[key] for key in ("file", "label", "score")}
        row |= {f"score_{name}": record["scores"].get(name, "") for name in classes}
        for name, value in _get_extras(record).items():
            row[name] = json.dumps(value) if isinstance(value, list | bool) else value
        row |= {f"embedding_{i}": value for i, value in enumerate(record.get("embedding", ()))}
        if "parts" in record:
            row["parts"] = " ".join(map(str, record["parts"]))
        if index == 0:
            yield _format_csv_row(row)
        yield _format_csv_row(row.values())


def format_table_lines(
    records: Iterable[Record], files: Iterable[Any], classes: Iterable[str]
) -> Iterator[str]:
    """Yield a header and one aligned row per record.

    `files` and `classes` set the column widths. Parts are shown as point counts. Extra fields are
    shown if they are scalars or short vectors.
    """
    file_width, label_width = (
        max(len(escape_control_characters(name)) for name in names)
        for names in (["file", *files], ["label", *classes])
    )
    for index, record in enumerate(records):
        row = {
            "file": escape_control_characters(record["file"]).ljust(file_width),
            "label": escape_control_characters(record["label"]).ljust(label_width),
            "score": f"{record['score']:.3f}",
        }
        if other_scores := list(record["scores"].items())[1:]:
            cell = ", ".join(f"{name} {score:.3f}" for name, score in other_scores)
            width = len(other_scores) * (label_width + 8) - 2
            row["next"] = escape_control_characters(cell).ljust(width)
        for name, value in _get_extras(record).items():
            values = value if isinstance(value, list) else [value]
            if len(values) <= _MAX_TABLE_VECTOR_LENGTH and list not in map(type, values):
                row[name] = " ".join(map(_format_table_scalar, values)).ljust(len(name))
        if "parts" in record:
            point_counts: list[tuple[int, int]] = sorted(Counter(record["parts"]).items())
            row["part:points"] = " ".join(f"{part}:{count}" for part, count in point_counts)
        if "embedding" in record:
            row["embedding"] = " ".join(f"{value:.4f}" for value in record["embedding"])
        if index == 0:
            yield "  ".join(name.ljust(len(cell)) for name, cell in row.items()).rstrip()
        yield "  ".join(row.values()).rstrip()


def _get_extras(record: Record) -> Record:
    return {name: value for name, value in record.items() if name not in _STANDARD_FIELDS}


def _format_table_scalar(value: float | None) -> str:
    if value is None:
        return "unknown"
    if isinstance(value, bool):
        return "yes" if value else "no "
    return f"{value:+.3f}" if isinstance(value, float) else str(value)


def _format_csv_row(cells: Iterable[Any]) -> str:
    line = StringIO()
    csv.writer(line).writerow(map(_format_csv_cell, cells))
    return line.getvalue().removesuffix("\r\n")


def _format_csv_cell(cell: Any) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    if cell is None:
        return ""
    if not isinstance(cell, str):
        return f"{cell:.7g}" if isinstance(cell, float) else str(cell)
    text = cell.encode(errors="backslashreplace").decode()  # A file name may not be UTF-8.
    is_formula = text.startswith(_FORMULA_PREFIXES) or text.lstrip().startswith(_FORMULA_PREFIXES)
    return f"'{text}" if is_formula else text
