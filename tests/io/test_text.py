"""Dialects and headers of text tables."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.point_files import (
    COLORS,
    CSV,
    DIALECTS,
    NORMALS,
    POS,
    SPACED,
    format_each_row,
    format_rows,
    make_ply_header,
)

from caps_plugins.io import read_table
from caps_plugins.io.points.text import line_reader as line_module
from caps_plugins.io.points.text import row_parser as row_module


@pytest.fixture(autouse=True, params=["numpy", "pandas", "small blocks"])
def select_parser(request, monkeypatch):
    """Small files take the paths that large ones do."""
    if request.param != "numpy":
        monkeypatch.setattr(row_module, "_MIN_PANDAS_CHARACTERS", 0)
    if request.param == "small blocks":
        monkeypatch.setattr(line_module, "BLOCK_SIZE", 32)


@pytest.mark.parametrize("variant", DIALECTS)
def test_dialect_gives_the_same_cloud(read_content, variant):
    cloud = read_content("a.txt", DIALECTS[variant])
    assert_array_equal(cloud.pos, POS, strict=True)
    assert cloud[1:] == (None, None, None, 0)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (SPACED + "1 2", ", line 6: expected 3 values, got 2"),
        (SPACED * 9 + "1 2 3 4\n", ", line 46: expected 3 values, got 4"),
        (format_each_row("{},{},{},7") * 9 + "1,2,3", ", line 46: expected 4 values, got 3"),
        ("x,y,z,i\n" + format_each_row("{},{},{},7") * 9 + "1,2,3", ", line 47: expected 4 values"),
        ("x,y,z\n1,2,3,4\n" + CSV, ", line 2: expected 3 values, got 4"),
        ("1 2\n" + SPACED, ", line 1: expected 3 values, got 2"),
        ("1 abc 3\n" + SPACED, ", line 1: expected a number, got 'abc'"),
        (SPACED + "1 True 3\n", ", line 6: expected a number, got 'True'"),
        ("1,234.5;2,345.6;7\n" + format_rows(POS, ";"), ", line 1: .*without thousands separators"),
        (format_rows(POS, "\t") * 9 + "1,234\t2\t3\n", ", line 46: '1,234' is ambiguous"),
        ("x,y,z\n" + "1,5,2,5,3,5\n" * 3, ": the header names 3 columns, but the rows have 6"),
        (format_each_row("{n} {} {} {}"), ": it is ambiguous which"),
        ('"x" "y" "z"\n' + format_each_row('"{n}" {} {} {}'), ": the header names 3 columns"),
        ("a,b,c,d\n" + format_each_row("{},{},{},7"), r": expected columns x, y and z, got \['a'"),
        ("x,y,intensity\n" + CSV, ": expected columns x, y and z"),
        ("x,y,z,X\n" + format_each_row("{},{},{},7"), ": two columns are named 'X'"),
        ("lat,lon,height\n" + CSV, ": its coordinates are angles"),
        ("6\n" + SPACED, ": truncated file: the header declares 6 rows.* 5"),
        ("x,y,z\n", ": it has no row with 3 numbers"),
        ("1 2\n3 4\n", ": it has no row with 3 numbers"),
        (SPACED * 9 + "1 2 3\0\0\0", ", line 46: expected text, got NUL bytes"),
        ("1 " * 600_000, ": a line is longer than the limit"),
    ],
    ids=lambda value: re.sub(r"\W+", " ", value[:40]),
)
def test_error_names_line_and_cause(read_content, content, cause):
    with pytest.raises(ValueError, match=r"a\.txt" + cause):
        read_content("a.txt", content)


@pytest.mark.parametrize("missing", ["nan", "-nan(ind)", "1.#QNAN", "NA", "#N/A", "", "inf"])
def test_a_missing_coordinate_drops_its_point(read_content, missing):
    cloud = read_content("a.csv", f"{missing},1,2\n{CSV * 3}1,2,{missing}\n")
    assert_array_equal(cloud.pos, np.tile(POS, (3, 1)))
    assert cloud.dropped == 2


def test_rows_that_start_without_coordinates_do_not_shift_the_columns(read_content):
    cloud = read_content("a.csv", ",,,9,9,9\n" * 20 + format_rows(np.c_[POS, COLORS], ","))
    assert_array_equal(np.c_[cloud.pos, cloud.colors], np.c_[POS, COLORS])
    assert cloud.dropped == 20


def test_decimal_comma_with_three_digits(read_content):
    assert read_content("a.xyz", "1,500 200,250 300,750\n").pos.tolist() == [[1.5, 200.25, 300.75]]


@pytest.mark.parametrize("extra", [NORMALS, np.abs(NORMALS), COLORS / 255])
def test_normals_require_column_names(read_content, extra):
    content = format_rows(np.c_[POS, extra])
    assert read_content("a.xyz", content)[1:3] == (None, None)
    np.testing.assert_allclose(
        read_content("a.xyz", content, columns="x y z nx ny nz").normals, extra
    )


def test_header_overrides_columns(read_content):
    cloud = read_content("a.csv", "z,y,x\n1,2,3\n", columns="x y z nx ny nz")
    assert (cloud.pos.tolist(), cloud.normals) == ([[3, 2, 1]], None)


@pytest.mark.parametrize(
    ("columns", "cause"), [("x y z i", "4 columns"), ("a b c", "must include")]
)
def test_columns_must_fit(read_content, columns, cause):
    with pytest.raises(ValueError, match=cause):
        read_content("a.xyz", SPACED, columns=columns)


def test_map_coordinates_preserve_precision(read_content):
    pos = read_content("a.xyz", "665187.522 5648349.895 241.767\n").pos
    np.testing.assert_allclose(pos, [[665187.522, 5648349.895, 241.767]], rtol=0, atol=1e-8)


def test_tables_under_a_header_end_at_their_count(read_content):
    xyz = (f"property float {axis}" for axis in "xyz")
    faces = ("element face 30", "property list uchar int vertex_indices")
    body = SPACED.replace("\n", "\n\n") * 10 + "3 0 1 49\n4 0 1 2 3\n" * 15
    cloud = read_content(
        "a.ply", make_ply_header("ascii", "element vertex 50", *xyz, *faces) + body
    )
    assert_array_equal(cloud.pos, np.tile(POS, (10, 1)))
    assert cloud.faces.tolist() == [[0, 1, 49], [0, 1, 2], [0, 2, 3]] * 15


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("3\n1\n2\n", [[3], [1], [2]]),
        ("4", [[4]]),
        ("part\r\n1\r\n2\r\n", [[1], [2]]),
        ("1 2 nan 0 0 1 12.000\n", [[1, 2, np.nan, 0, 0, 1, 12]]),
        ("name;a;b\np;1,5;2\nq;3;4\n", [[1.5, 2], [3, 4]]),
    ],
)
def test_read_table_returns_numeric_columns(read_content, content, expected):
    assert_array_equal(
        read_content("a.seg", content, read_table), np.array(expected, float), strict=True
    )
