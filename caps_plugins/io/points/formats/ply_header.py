"""The header of a PLY file."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from caps_plugins.io.points.errors import FormatError
from caps_plugins.io.points.text.line_reader import LineReader

_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_C_TYPES = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4"}
TYPES = {
    **_C_TYPES,
    "bool": "u1",
    "float": "f4",
    "double": "f8",
    **{
        f"{type_name}{8 * size}": f"{type_name[0]}{size}"
        for type_name in ("int", "uint")
        for size in (1, 2, 4, 8)
    },
    **{f"float{8 * size}": f"f{size}" for size in (2, 4, 8)},
}


class Property(NamedTuple):
    """One value of a row or, if it has a `size_type`, a list of values."""

    name: str
    dtype: np.dtype
    size_type: np.dtype | None = None


@dataclass
class Element:
    """A table of `count` rows with `properties`, such as the vertices."""

    name: str
    count: int
    properties: list[Property] = field(default_factory=list)

    @property
    def unit(self) -> str:
        """The name of the rows in error messages."""
        return {"vertex": "vertices", "face": "faces"}.get(self.name, f"rows of {self.name!r}")

    @property
    def scalar_dtype(self) -> np.dtype:
        """The structured dtype of a row without its lists."""
        return np.dtype([(name, dtype) for name, dtype, size in self.properties if size is None])

    @property
    def list_mask(self) -> list[bool]:
        """Whether each property is a list."""
        return [each.size_type is not None for each in self.properties]

    @property
    def vertex_list_index(self) -> int | None:
        """The index of the property with a face's vertex indices, or None for other elements."""
        indices = [index for index, is_list in enumerate(self.list_mask) if is_list]
        named_indices = [
            index for index in indices if self.properties[index].name.startswith("vertex_ind")
        ]
        return (named_indices or indices)[0] if self.name == "face" and indices else None


def read_header(lines: LineReader) -> tuple[bool, list[Element]]:
    """Read the header from `lines`. Return whether the body is text, and its elements."""
    rows = (words for line in lines if (words := line.split()))
    if (first := " ".join(next(rows, []))).lower() != "ply":
        raise FormatError(f"expected a first line of 'ply', got {first[:20]!r}. Check its suffix.")
    order = ""
    elements: list[Element] = []
    for words in rows:
        match words:
            case ["end_header"] if order:
                return order == "=", [element for element in elements if element.properties]
            case ["format", name, *_] if name in _BYTE_ORDERS:
                order = _BYTE_ORDERS[name]
            case ["element", name, count] if count.isdecimal():
                elements.append(Element(name, int(count)))
            case ["property", "list", size, type_name, name] if (
                elements and {size, type_name} <= TYPES.keys()
            ):
                types = (np.dtype(order + TYPES[each]) for each in (type_name, size))
                elements[-1].properties.append(Property(name, *types))
            case ["property", type_name, *name] if elements and name and type_name in TYPES:
                dtype = np.dtype(order + TYPES[type_name])
                elements[-1].properties.append(Property(" ".join(name), dtype))
            case [word, *_] if (
                word in ("format", "element", "property", "end_header") or not word[0].isalpha()
            ):
                raise FormatError(
                    f"the header cannot have {' '.join(words)[:60]!r}.", lines.line_number
                )
    raise FormatError("truncated file: the header has no 'end_header'.")
