"""Inputs that could be misread: ambiguous layouts, declared types and invalid points."""

import io
import pickle
import sys

import laspy
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import point_files as files
from support.point_files import POS, format_rows, make_ply_header

from caps_plugins.io import read_names, read_point_chunks, read_points, read_shard

RNG = np.random.default_rng(0)
POINTS = RNG.normal(size=(40, 3)).round(3)
NORMALS = POINTS / np.linalg.norm(POINTS, axis=1, keepdims=True)
COLORS = RNG.integers(256, size=(40, 3))
IDS = np.delete(np.arange(41), 7)
XYZ = [f"property float {axis}" for axis in "xyz"]
CSV = format_rows(POINTS, ",")
PCD = "FIELDS x y z\nSIZE 4 4 4\nTYPE f f f\nPOINTS 1\nDATA "
GEOGRAPHIC = POINTS * [1e-4, 1e-4, 5] + [7.1, 46.2, 400]


def encode_table(name, table):
    return files.encode_npy(table) if name.endswith(".npy") else format_rows(table, ",")


@pytest.mark.parametrize("name", ["a.csv", "a.npy"])
@pytest.mark.parametrize("trailing", [(), (COLORS,), (NORMALS,), (COLORS / 255,), (IDS,)])
@pytest.mark.parametrize("leading", [IDS, RNG.permutation(IDS), IDS * 0.1 + 1e9, RNG.random(40)])
def test_leading_column_is_never_read_as_x(read_content, name, leading, trailing):
    content = encode_table(name, np.column_stack([leading, POINTS, *trailing]))
    with pytest.raises(ValueError, match=r"ambiguous.*--columns"):
        read_content(name, content)
    assert_allclose(read_content(name, content, columns="id x y z").pos, POINTS)


@pytest.mark.parametrize("name", ["a.csv", "a.npy"])
@pytest.mark.parametrize(
    "trailing",
    [(), (COLORS,), (NORMALS,), (COLORS / 255,), (IDS,), (IDS, COLORS), (COLORS, NORMALS)],
)
def test_certain_layouts_require_no_option(read_content, name, trailing):
    content = encode_table(name, np.column_stack([POINTS, *trailing]))
    assert_allclose(read_content(name, content).pos, POINTS)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "t a b c\n" + format_rows(np.c_[IDS, POINTS]), "expected columns x"),
        ("a.csv", "range,azimuth,elevation\n" + CSV, "angles"),
        ("a.txt", "# r theta phi\n" + format_rows(POINTS), "angles"),
        ("a.csv", "lon_deg,lat_deg,alt_m\n" + CSV, "angles"),
        ("a.csv", "x [deg],y [deg],z [m]\n" + CSV, "angles"),
        ("a.csv", format_rows(GEOGRAPHIC, ","), "angles"),
        ("a.csv", "x (mm),y (mm),z (m)\n" + CSV, "one unit"),
        ("a.txt", "x (mm) y (mm) z (m)\n" + format_rows(POINTS), "one unit"),
        ("a.csv", "x (meters),y (meters),z (feet)\n" + CSV, "one unit"),
        ("a.npy", files.encode_npy(GEOGRAPHIC), "angles"),
        ("a.txt", format_rows(np.c_[IDS / 7 + 1e9, POINTS[:, :2], 0 * IDS]), "ambiguous"),
        ("a.txt", format_rows(np.c_[NORMALS, COLORS / 255]), "ambiguous"),
        ("a.pts", "40\n" + format_rows(np.c_[IDS / 7 + 1e9, POINTS]), "ambiguous"),
        ("a.pts", "40\n" + format_rows(np.c_[IDS[::-1], POINTS]), "ambiguous"),
        ("a.csv", "name,x,y,z\nMax-1,1,2,3\nMaximum,1,2,3\n", "line 3.*summary"),
        ("a.csv", "x_mm,y_mm,z_m\n" + CSV, "one unit"),
        ("a.csv", "x,y,z\nft,ft,m\n" + CSV, "one unit"),
        ("a.csv", "id,x,y,z\n" + "1,2,3,4\n" * 9 + "Total,18,27,36\n", "line 11.*summary"),
        ("a.csv", "id,x,y,z\n" + "1,2,3,4\n" * 9 + "Moyenne,2,3,4\n", "line 11.*summary"),
        ("a.csv", "id,x,y,z\n" + "1,2,3,4\n" * 9 + "Somme,9,9,9\nMoy,1,1,1\n", "line 11.*summary"),
        ("a.csv", "x,y,z,note\n" + "1,2,3,a\n" * 9 + "9,18,27,Total\n", "line 11.*summary"),
        ("a.txt", "".join(f"{row} 0.{row}7 2.5\n" for row in range(1, 12)), "row index.*--columns"),
        ("a.csv", "10,126, 19,868, 5,640\n" * 3, "decimal marks"),
        ("a.csv", "10,12,19,86,5,64\n" * 3, "decimal marks"),
        ("a.txt", "1,234\t567\t12\n987\t2,345\t14\n", "thousands"),
        ("a.bin", POINTS.astype("<f4").tobytes(), "--columns"),
        ("a.bin", np.abs(POINTS).astype("<f4").tobytes(), "--columns"),
        ("a.pcd", PCD + "ascii\n1 2 3\n4 5 6\n", "more rows"),
        ("a.pcd", (PCD + "binary\n").encode() + POS.astype("<f4").tobytes(), "more than the 1"),
        ("a.ply", make_ply_header("ascii", "element vertex 1", *XYZ) + "1 2 3\n" * 2, "more rows"),
        ("a.off", files.encode_off() + b"3 0 1 2\n", "more rows"),
        ("a.las", files.encode_las(False) + b"\1" * 34, "more than the 5"),
        ("a.npy", files.encode_npy(POS) * 2, "several arrays"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_misreadable_file_is_rejected(read_content, name, content, cause):
    with pytest.raises(ValueError, match=cause):
        read_content(name, content)


def test_space_separated_header_selects_the_coordinates(read_content):
    content = "time px py pz\n" + format_rows(np.c_[IDS / 10, POINTS])
    assert_allclose(read_content("a.txt", content).pos, POINTS)


def test_las_with_geographic_crs_is_rejected(read_content):
    data = laspy.read(io.BytesIO(files.encode_las(False)))
    data.vlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr('GEOGCS["WGS 84"]'))
    data.write(file := io.BytesIO())
    with pytest.raises(ValueError, match="angles"):
        read_content("a.las", file.getvalue())


@pytest.mark.parametrize(
    ("name", "header"),
    [("a.ply", make_ply_header("ascii", "element vertex 1", *XYZ)), ("a.pcd", PCD + "ascii\n")],
)
def test_text_digits_override_declared_float(read_content, name, header):
    cloud = read_content(name, header + "665187.522 5648349.895 2.767\n")
    assert cloud.pos.tolist() == [[665187.522, 5648349.895, 2.767]]
    assert read_content(name, header + "0.1 0.2 0.3\n").pos.dtype == np.float32


@pytest.mark.parametrize(("suffix", "point_format"), [("las", 3), ("laz", 3), ("laz", 7)])
def test_withheld_points_are_dropped(read_content, suffix, point_format):
    data = laspy.read(io.BytesIO(files.encode_las(False, point_format)))
    data.withheld = np.array([0, 1, 0, 1, 0])
    data.write(file := io.BytesIO(), suffix == "laz", laspy.LazBackend.Lazrs)
    cloud = read_content(f"a.{suffix}", file.getvalue())
    assert_array_equal(cloud.pos, POS[::2])
    assert (cloud.dropped, cloud.valid_mask.tolist()) == (2, [True, False, True, False, True])
    assert_array_equal(pickle.loads(pickle.dumps(cloud)).valid_mask, cloud.valid_mask)


@pytest.mark.parametrize(
    ("zeros", "offset", "dropped"), [(3, 9, 3), (1, 9, 1), (3, 0, 3), (1, 0, 0)]
)
def test_zero_depth_points_are_dropped(read_content, zeros, offset, dropped):
    table = np.r_[POINTS + offset, np.zeros((zeros, 3))]
    cloud = read_content("a.npy", files.encode_npy(table))
    assert cloud.dropped == dropped
    assert_array_equal(cloud.pos, table[: len(table) - dropped])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_largest_float32_marks_a_missing_point(read_content, dtype):
    table = np.r_[POINTS, np.full((2, 3), np.finfo(np.float32).max)].astype(dtype)
    assert read_content("a.npy", files.encode_npy(table)).dropped == 2


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 16])
def test_colors_keep_their_levels_in_16_bit_fields(tmp_path, bit_depth):
    colors = np.array([[0, 1, 2], [3, 4, 5], [6, 7, 8], [9, 10, 11], [253, 254, 255]])
    data = laspy.read(io.BytesIO(files.encode_las(False)))
    data.red, data.green, data.blue = colors.T << (bit_depth - 8)
    data.write(path := tmp_path / "a.las")
    assert_array_equal(read_points(path).colors, colors)
    assert_array_equal(np.vstack([c.colors for c in read_point_chunks(path, chunk_size=2)]), colors)


def test_obj_with_normals_on_some_faces(read_content):
    content = "v 0 0 0\nv 1 0 0\nv 0 1 0\nv 0 0 1\n" + "vn 1 0 0\n" * 3 + "vn 0 0 1\n"
    cloud = read_content("a.obj", content + "f 1//4 2//4 3//-1\nf 1/1 2/1 4/1\nf 2 3 4\n")
    assert cloud.normals.tolist() == [[0, 0, 1]] * 3 + [[0, 0, 0]]


def test_text_ply_properties_after_a_list(read_content):
    header = make_ply_header(
        "ascii", "element vertex 2", XYZ[0], "property list uchar int v", *XYZ[1:]
    )
    assert read_content("a.ply", header + "1 2 7 8 2 3\n4 0 5 6\n").pos.tolist() == [
        [1, 2, 3],
        [4, 5, 6],
    ]


def test_read_names_skips_comments(read_content):
    assert read_content("a.txt", "\ufeff# classes\r\nbed\r\n\r\n sofa \r\n", read_names) == [
        "bed",
        "sofa",
    ]


def test_missing_package_is_named_only_when_required(read_content, monkeypatch):
    binary = files.encode_pcd("binary")
    compressed = b"FIELDS x y z\nPOINTS 1\nDATA binary_compressed\n\r\0\0\0\x0c\0\0\0\x0b" + bytes(
        12
    )
    monkeypatch.setitem(sys.modules, "pypcd4", None)
    monkeypatch.setitem(sys.modules, "h5py", None)
    assert_array_equal(read_content("a.pcd", binary).pos, POS)
    with pytest.raises(ValueError, match=r"^\S*a\.pcd: this file requires.*pip install pypcd4"):
        read_content("a.pcd", compressed)
    with pytest.raises(ValueError, match=r"a\.h5: .*pip install h5py"):
        read_content("a.h5", b"", read_shard)
