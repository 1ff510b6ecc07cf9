"""The recognized names of coordinate, normal and color columns."""

import re
from collections.abc import Sequence
from functools import lru_cache

from caps_plugins.io.points.errors import FormatError

POSITION = ("x", "y", "z")
NORMAL = ("nx", "ny", "nz")
COLOR = ("red", "green", "blue")

UNIT = re.compile(
    r"\([^()]*\)|\[[^][]*\]|(?:[_/]|(?<=^[xyz]) ?)(?:[mckuµ]?m|ft|in|deg|rad)\b", re.I
)

_POSITION_FORMS = "{0} p{0} pos{0} position{0} point{0} coord{0} {0}pos {0}coord {0}coordinate"
_SURVEY_NAMES = (
    "easting east rechtswert rechts",
    "northing north hochwert hoch",
    "elevation elev height altitude höhe",
)
# Each role's names in order of priority: a survey may have both `Z` and `Height`.
_NAMES = {
    role: spellings.split()
    for index, (axis, color) in enumerate(zip(POSITION, COLOR, strict=True))
    for role, spellings in (
        (axis, f"{_POSITION_FORMS.format(axis)} points{index} {_SURVEY_NAMES[index]}"),
        (f"n{axis}", f"n{axis} normal{axis} normals{axis} norm{axis} normals{index}"),
        (color, f"{color} {color[0]} diffuse{color} color{color[0]} {color[0]}f"),
    )
}
_ROLES = {name: (role, rank) for role, names in _NAMES.items() for rank, name in enumerate(names)}


@lru_cache(maxsize=1024)
def get_role(name: str) -> tuple[str, int] | None:
    """Return the role and priority of `name`, ignoring case, unit and punctuation, or None."""
    return _ROLES.get(re.sub(r"[\W_]", "", UNIT.sub("", name).lower()))


def find_columns(names: Sequence[str]) -> dict[str, int]:
    """Return the index in `names` of each role of `POSITION`, `NORMAL` and `COLOR` present."""
    indices: dict[tuple[str, int], int] = {}
    for index, name in enumerate(names):
        if (key := get_role(name)) and indices.setdefault(key, index) != index:
            raise FormatError(f"two columns are named {name!r}. Rename one.")
    return {role: index for (role, _), index in sorted(indices.items(), reverse=True)}


def has_position(names: Sequence[str]) -> bool:
    """Return whether `names` includes x, y and z."""
    return {*POSITION} <= {key[0] for key in map(get_role, names) if key}


def parse_columns_option(columns: str, width: int | None = None) -> list[str]:
    """Split the `columns` option into names, which must fit in a table of `width` columns."""
    names = columns.replace(",", " ").split()
    if not has_position(names):
        raise FormatError(f"columns must include x, y and z, got {columns!r}.")
    if width is not None and len(names) > width:
        raise FormatError(f"expected the {len(names)} columns {columns!r}, got {width}.")
    return names
