"""Detection of files whose suffix does not match their content."""

import re

from caps_plugins.io.points.errors import FormatError

HEAD_BYTES = 1024

# The pattern of the first bytes, the format's description, and its valid suffixes.
_SIGNATURES = [
    (re.compile(pattern), description, suffixes.split())
    for pattern, description, suffixes in (
        (rb"ply\s+(format|comment)", "a PLY file", ".ply"),
        (rb"(ST)?C?N?OFF\s*(#|\d+\s+\d+\s+\d+\s)", "an OFF file", ".off"),
        (rb"(#.*\n)*(VERSION .*\n)?FIELDS .*\nSIZE ", "a PCD file", ".pcd"),
        (rb"solid.*\n\s*facet", "an STL file", ".stl"),
        (rb"([#a-z].*\n|\r?\n)*v +[-.\d]", "an OBJ file", ".obj"),
        (rb"LASF.{0,20}[\0\1]", "a LAS or LAZ file", ".las .laz"),
        (rb"\x93NUMPY", "a NumPy array", ".npy"),
        (rb"PK\x03\x04", "a zip archive", ".npz"),
        (rb"\x1f\x8b\x08", "compressed with gzip", ""),
        (rb"\x89HDF", "an HDF5 file", ""),
        (rb"\x89PNG|\xff\xd8\xff[\xe0\xe1]", "an image", ""),
        (rb"(?i)\s*<(!doctype|html|\?xml)", "a web page or XML", ""),
        (rb"version https://git-lfs", "a Git LFS pointer", ""),
    )
]


def check_signature(head: bytes, suffix: str) -> None:
    """Raise FormatError if the first bytes `head` belong to a format other than `suffix`."""
    for pattern, description, suffixes in _SIGNATURES:
        if pattern.match(head):
            if suffix in suffixes:
                return
            hint = f" If it contains points, rename it to end in {suffixes[0]}." if suffixes else ""
            raise FormatError(f"it is {description}, despite its suffix.{hint}")
