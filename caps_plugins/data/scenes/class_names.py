"""The names of label IDs."""

import re
from collections.abc import Sequence
from pathlib import Path

NAMES_FILE = "classes.txt"
# The classes that all versions of the LAS specification since 1.1 define, and those of 1.4.
_LAS_NAMES = {
    0: "never classified",
    1: "unclassified",
    2: "ground",
    3: "low vegetation",
    4: "medium vegetation",
    5: "high vegetation",
    6: "building",
    7: "low noise",
    9: "water",
    10: "rail",
    11: "road surface",
    13: "wire guard",
    14: "wire conductor",
    15: "transmission tower",
    16: "wire connector",
    17: "bridge deck",
    18: "high noise",
}


def read_label_names(root: Path, label_ids: Sequence[int], *, is_las: bool) -> list[str]:
    """Return `"<ID> <name>"` for each of `label_ids`, or only the ID if it has no name.

    Args:
        root: The dataset's directory. Its `classes.txt`, if any, has an ID and a name per line.
        label_ids: The IDs to name.
        is_las: The labels are LAS classification codes, whose standard names are the default.
    """
    names, path = _LAS_NAMES if is_las else {}, root / NAMES_FILE
    if path.is_file():
        names = {}
        lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
        for number, line in enumerate(lines, 1):
            if match := re.fullmatch(r"\s*(-?\d+)[\s,:]+(\S.*?)\s*", line):
                names[int(match[1])] = match[2]
            elif line.strip():
                raise ValueError(
                    f"{path}, line {number}: expected a label ID and a name, such as '2 ground',"
                    f" got {line[:40]!r}."
                )
    return [f"{label} {names[label]}" if label in names else str(label) for label in label_ids]
