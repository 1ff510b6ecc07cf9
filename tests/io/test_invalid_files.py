"""Truncated, mislabeled and corrupt files."""

import io
import pickle
import re
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import point_files as files
from support.point_files import FILES, POS

from caps_plugins.io import POINT_SUFFIXES, read_points
from caps_plugins.io.points import errors, reading

FILES_WITHOUT_COUNTS = (
    "mesh.obj",
    "kitti.bin",
    "colored.xyz",
)  # Truncation at a row is undetectable.


def try_read(read_content, name, content):
    """The cloud, or `None` after an error of one line that names the file."""
    try:
        return read_content(name, content)
    except ValueError as error:
        message = str(error)
    assert re.fullmatch(rf".*{name}(, line \d+)?: .+", message)
    return None


def patch_bytes(content, offset, code, value):
    return content[:offset] + struct.pack(code, value) + content[offset + struct.calcsize(code) :]


@pytest.mark.parametrize("name", [name for name in FILES if name not in FILES_WITHOUT_COUNTS])
def test_truncated_file_is_rejected_or_complete(read_content, name):
    content = FILES[name][0]()
    complete = read_content(name, content)
    first_solid = content.find(b"endsolid") + 8 if name == "text.stl" else -99
    for size in range(0, len(content), 3):
        cloud = try_read(read_content, name, content[:size])
        if cloud is not None and not first_solid <= size <= first_solid + 3:
            assert_array_equal(cloud.pos, complete.pos)
            assert_array_equal(cloud.faces, complete.faces)


@pytest.mark.parametrize("name", FILES_WITHOUT_COUNTS)
def test_truncated_row_is_rejected(read_content, name):
    with pytest.raises(ValueError, match="truncated"):
        read_content(name, FILES[name][0]()[:-6])


@pytest.mark.parametrize("name", FILES)
def test_corrupt_byte_gives_valid_cloud_or_error(read_content, name):
    content, rng = FILES[name][0](), np.random.default_rng(0)
    for offset, value in zip(rng.integers(len(content), size=40), rng.bytes(40), strict=True):
        cloud = try_read(read_content, name, patch_bytes(content, offset, "B", value))
        assert cloud is None or np.isfinite(cloud.pos[cloud.faces]).all()


@pytest.mark.parametrize("suffix", POINT_SUFFIXES)
def test_empty_blank_and_foreign_files(read_content, suffix):
    with pytest.raises(ValueError, match=f"a{suffix}: the file is empty"):
        read_content(f"a{suffix}", b"")
    with pytest.raises(ValueError, match="a Git LFS pointer"):
        read_content(f"a{suffix}", "version https://git-lfs.github.com/spec/v1\n")
    for content in ("\n" * 160, "Dear reader,\n" * 80, np.random.default_rng(0).bytes(1600)):
        assert try_read(read_content, f"a{suffix}", content) is None


@pytest.mark.parametrize("name", [name for name in FILES if name != "kitti.bin"])
def test_wrong_suffix_is_rejected(read_content, name):
    content = FILES[name][0]()
    equivalent_suffixes = next(
        (group for group in (".las .laz", ".asc .csv .pts .txt .xyz") if name[-4:] in group),
        name[-4:],
    )
    for suffix in (suffix for suffix in POINT_SUFFIXES if suffix not in equivalent_suffixes):
        assert try_read(read_content, f"a{suffix}", content) is None, suffix


def test_wrong_suffix_error_names_the_format(read_content):
    with pytest.raises(ValueError, match=r"it is a PLY file.*rename it to end in \.ply"):
        read_content("a.xyz", files.encode_ply("ascii"))


HUGE_COUNT = 900_000_000


def inflate_compressed_pcd():
    head, mark, body = files.encode_pcd("binary_compressed").partition(b"binary_compressed\n")
    return head.replace(b" 5\n", b" 100000000\n") + mark + patch_bytes(body, 4, "<I", 2_800_000_000)


def inflate_laz_layer():
    content = files.encode_las(True, point_format=7)
    return patch_bytes(
        content, struct.unpack_from("<I", content, 96)[0] + 8 + 36 + 4, "<I", HUGE_COUNT
    )


def inflate_npy():
    return files.encode_npy(POS).replace(b"(5, 3), }" + b" " * 8, b"(%d, 3), }" % HUGE_COUNT)


def inflate_npz():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("points.npy", inflate_npy())
    return file.getvalue()


INFLATED_HEADERS = {
    "text.ply": lambda: files.encode_ply("ascii").replace(b"vertex 5", b"vertex %d" % HUGE_COUNT),
    "big.ply": lambda: files.encode_ply("binary_big_endian").replace(
        b"vertex 5", b"vertex %d" % HUGE_COUNT
    ),
    "faces.ply": lambda: files.encode_ply("binary_big_endian").replace(
        b"face 2", b"face %d" % HUGE_COUNT
    ),
    "vertices.off": lambda: files.encode_off().replace(b"5 2 0", b"%d 2 0" % HUGE_COUNT),
    "faces.off": lambda: files.encode_off().replace(b"5 2 0", b"5 %d 0" % HUGE_COUNT),
    "a.stl": lambda: patch_bytes(files.encode_binary_stl(), 80, "<I", HUGE_COUNT),
    "text.pcd": lambda: files.encode_pcd("ascii").replace(b" 5\n", b" %d\n" % HUGE_COUNT),
    "binary.pcd": lambda: files.encode_pcd("binary").replace(b" 5\n", b" %d\n" % HUGE_COUNT),
    "packed.pcd": inflate_compressed_pcd,
    "a.las": lambda: patch_bytes(files.encode_las(False), 107, "<I", HUGE_COUNT),
    "records.las": lambda: patch_bytes(files.encode_las(False), 100, "<I", HUGE_COUNT),
    "a.laz": lambda: patch_bytes(files.encode_las(True), 107, "<I", HUGE_COUNT),
    "a.npy": inflate_npy,
    "a.npz": inflate_npz,
    "a.pts": lambda: f"{HUGE_COUNT}\n1 2 3\n",
}


@pytest.mark.parametrize("name", INFLATED_HEADERS)
def test_inflated_count_is_rejected_before_allocation(read_content, name):
    content = INFLATED_HEADERS[name]()
    try_read(read_content, name, content)  # Imports the format's library.
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"the header declares [19]00,000,000 "):
            read_content(name, content)
        assert tracemalloc.get_traced_memory()[1] < 20_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", FILES)
def test_size_limits_are_enforced(read_content, monkeypatch, name):
    content = FILES[name][0]()
    monkeypatch.setattr(errors, "MAX_POINTS", 2)
    with pytest.raises(ValueError, match="the limit is 0 to 2"):
        read_content(name, content)
    monkeypatch.setattr(reading, "MAX_BYTES", 10)
    with pytest.raises(ValueError, match="exceed the limit of 10"):
        read_content(name, content)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.off", "OFF\n3 1 0\n0 0 0\n1 0 0\n0 1 0\n3 0 1 -1\n", "not among the file's 3"),
        ("a.obj", "v 0 0 0\nf 1 2 3\n", "not among the file's 1"),
        ("a.ply", "ply\nformat ascii 1.0\nproperty a\n", "line 3: the header cannot have"),
        ("a.obj", "v 0 0 0\nf 0 1 1\n", "counts from 1"),
        ("a.obj", "# a\nv 0 0 0\nvt 0 0\nv 1 b 0\n", "line 4: expected a number, got 'b'"),
        ("a.off", "OFF\n1 0 0\n0 0 0\n1 0 0\n", "line 4: it has more rows"),
        ("a.ply", files.encode_ply("binary_big_endian") + b"more", "4 bytes follow"),
        ("a.laz", inflate_laz_layer(), "a chunk declares more bytes"),
        ("a.npy", files.encode_npy(np.array([{}])), "pickled objects"),
        ("a.npy", pickle.dumps(POS), "not in NumPy's format"),
        ("a.npy", files.encode_npy(np.ones((3, 1024))), "Transpose it"),
        ("a.npy", files.encode_npy(np.ones((2, 9, 3))), "one cloud per file"),
        ("a.npz", files.encode_npz(a=POS, b=POS), "expected an array named points"),
        ("a.npz", files.encode_npz(pos=POS, normals=POS[:2]), r"normals must be \[5, 3\]"),
        ("a.bin", np.tile(np.r_[POS[4], 90, 90, 90], 400).astype("<f4").tobytes(), "rows of 6"),
        ("a.bin", np.random.default_rng(0).normal(size=400).tobytes(), "not float32"),
        ("a.e57", "x", "expected a suffix among"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_error_names_the_cause(read_content, name, content, cause):
    with pytest.raises(ValueError, match=cause):
        read_content(name, content)


def test_missing_file_and_directory_are_rejected(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"a\.ply"):
        read_points(tmp_path / "a.ply")
    with pytest.raises(ValueError, match="got a directory"):
        read_points(tmp_path)
