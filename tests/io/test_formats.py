"""Valid files of every format."""

import random
import struct
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import point_files as files
from support.point_files import COLORS, FACES, FILES, NORMALS, POS, format_rows, make_ply_header

from caps_plugins.io import POINT_SUFFIXES, read_points, write_ply

XYZ = [f"property float {axis}" for axis in "xyz"]


def compute_area_vectors(cloud):
    a, b, c = cloud.pos[cloud.faces.T]
    return np.cross(b - a, c - a) / 2


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_cloud(read_content, name):
    write, attributes = FILES[name]
    cloud = read_content(name.upper(), write())

    assert name[-4:] in POINT_SUFFIXES
    if name.endswith(".stl"):
        assert_array_equal(cloud.pos[cloud.faces], POS[FACES])
        return
    assert_array_equal(cloud.pos, POS)
    for field, expected in (("normals", NORMALS), ("colors", COLORS), ("faces", FACES)):
        assert_array_equal(getattr(cloud, field), expected if field in attributes else None)
    assert cloud.colors is None or cloud.colors.dtype == np.uint8
    assert cloud.faces is None or cloud.faces.dtype == np.int64
    for array in filter(lambda array: array is not None, cloud[:4]):
        assert (array.flags.c_contiguous, array.flags.writeable, array.dtype.isnative) == (
            True,
        ) * 3


@pytest.mark.parametrize("name", ["text.ply", "mesh.off", "mesh.obj", "text.stl", "text.pcd"])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", " \n\n  ").encode(),
        lambda text: text.replace(" ", "\t").strip().encode("utf-16"),
    ],
    ids=["windows", "loose", "tabs"],
)
def test_text_formats_accept_encodings_and_whitespace(read_content, name, save):
    content = FILES[name][0]()
    for actual, expected in zip(
        read_content(name, save(content.decode())), read_content(name, content), strict=True
    ):
        assert_array_equal(actual, expected)


def test_off_with_counts_on_keyword_line_and_comments(read_content):
    cloud = read_content("a.off", "OFF3 1 0\n# a\n0 0 0\n1 0 0 # b\n\n# c\n0 1 0\n3 0 1 2")
    assert cloud.pos.tolist() == [[0, 0, 0], [1, 0, 0], [0, 1, 0]]
    assert cloud.faces.tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_ply_with_big_endian_doubles_and_color(read_content, end):
    doubles = [line.replace("float", "double") for line in XYZ]
    colors = [f"property uchar {name}" for name in ("red", "green", "blue")]
    header = make_ply_header("binary_big_endian", "element vertex 1", *doubles, *colors)
    cloud = read_content(
        "a.ply", header.replace("\n", end).encode() + struct.pack(">3d3B", 1, 2, 3, 4, 5, 6)
    )
    assert (cloud.pos.tolist(), cloud.colors.tolist()) == ([[1, 2, 3]], [[4, 5, 6]])
    assert cloud.pos.dtype == np.float64


@pytest.mark.parametrize("variant", ["ascii", "binary_little_endian"])
def test_ply_with_other_elements_and_lists(read_content, variant):
    header = make_ply_header(
        variant,
        *("element camera 1", "property short zoom"),
        *("element vertex 3", *XYZ[::-1], "property list uchar short views"),
        *("element face 2", "property uchar flag", "property list uchar float texcoord"),
        *("property list ushort uint vertex_index", "property uchar red"),
        *("element edge 1", "property int vertex1"),
    )
    rows = [
        ("h", 7),
        *[("3fB", 3, 2, 1, 0), ("3fB2h", 6, 5, 4, 2, 8, 9), ("3fBh", 0, 0, 0, 1, 8)],
        *[("BB2fH3IB", 1, 2, 0.5, 0.5, 3, 0, 1, 2, 9), ("BBH3IB", 1, 0, 3, 2, 1, 0, 9)],
        ("i", 1),
    ]
    body = b"".join(struct.pack("<" + code, *values) for code, *values in rows)
    text = format_rows(row[1:] for row in rows).encode()
    cloud = read_content("a.ply", header.encode() + (text if variant == "ascii" else body))
    assert cloud.pos.tolist() == [[1, 2, 3], [4, 5, 6], [0, 0, 0]]
    assert cloud.faces.tolist() == [[0, 1, 2], [2, 1, 0]]


def test_a_ply_that_declares_no_vertices_is_an_empty_cloud(read_content):
    assert read_content("a.ply", make_ply_header("ascii", "element vertex 0", *XYZ)).pos.shape == (
        0,
        3,
    )


def test_obj_objects_with_negative_indices_seams_and_an_unused_vertex(read_content):
    cloud = read_content(
        "a.obj",
        "mtllib a.mtl\no a\nv 0 0 0\nv 1 0 0\nv 0 1 0\nvt 0 0\nvt 1 1\nusemtl x\nf -3/1 -2/1 -1/1\n"
        "o b\nv 0 0 5 1\nusemtl y\nf -1/2 1/2 \\\n2/2\nf 1 2 3 # again\nl 1 2\nv 9 9 9\n",
    )
    assert cloud.pos.tolist() == [[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 5], [9, 9, 9]]
    assert cloud.faces.tolist() == [[0, 1, 2], [3, 0, 1], [0, 1, 2]]


def test_stl_ignores_invalid_normals(read_content, caplog):
    cloud = read_content("a.stl", files.encode_text_stl().replace(b"normal 0", b"normal -1.#IND"))
    assert_array_equal(cloud.pos[cloud.faces], POS[FACES])
    assert not caplog.records


def test_obj_without_faces(read_content):
    cloud = read_content("a.obj", "vn 0 0 1\nv 1 2 3\nvn 0 1 0\nv 4 5 6\n")
    assert (cloud.normals.tolist(), cloud.faces) == ([[0, 0, 1], [0, 1, 0]], None)


@pytest.mark.parametrize("axes", [[0, 1, 2], [2, 0, 1], [1, 0, 2]])
@pytest.mark.parametrize("first", range(6))
def test_concave_polygon_preserves_area_and_orientation(read_content, axes, first):
    l_shape = np.array([[0, 0, 0], [2, 0, 0], [2, 1, 0], [1, 1, 0], [1, 2, 0], [0, 2, 0]])[:, axes]
    ring = format_rows([np.roll(np.arange(6), first)])
    areas = compute_area_vectors(
        read_content("a.off", f"OFF\n6 1 0\n{format_rows(l_shape)}6 {ring}")
    )
    assert np.abs(areas).sum() == 3
    assert_array_equal(areas.sum(axis=0), 3 * np.cross(l_shape[1], l_shape[5]) / 4)


def test_nan_vertex_is_dropped_with_its_faces(read_content):
    cloud = read_content("a.off", "OFF\n4 2 0\nnan 0 0\n1 0 0\n0 1 0\n0 0 1\n3 0 1 2\n3 1 2 3\n")
    assert (cloud.dropped, cloud.faces.tolist()) == (1, [[0, 1, 2]])
    assert_array_equal(cloud.pos, np.eye(3))


@pytest.mark.parametrize("encoding", ["ascii", "binary", "binary_compressed"])
def test_organized_pcd_drops_pixels_without_depth(read_content, encoding):
    pos = POS.copy()
    pos[1], pos[3, 2] = np.nan, np.inf
    content = files.encode_pcd(encoding, pos).replace(b"WIDTH 5\nHEIGHT 1", b"WIDTH 1\nHEIGHT 5")
    cloud = read_content("a.pcd", content)
    assert cloud.dropped == 2
    for actual, complete in zip(cloud, (POS, NORMALS, COLORS), strict=False):
        assert_array_equal(actual, complete[::2])


@pytest.mark.parametrize("rgb", [0x102030, 0xFF102030, repr(float(np.uint32(0x102030).view("f4")))])
def test_old_pcd_with_padding_and_packed_color(read_content, rgb):
    state = random.getstate()
    cloud = read_content(
        "a.pcd", f"VERSION .5\nFIELDS x y z _ rgb\nWIDTH 1\nDATA ascii\n1 2 3 0 {rgb}\n"
    )
    assert (cloud.pos.tolist(), cloud.colors.tolist()) == ([[1, 2, 3]], [[16, 32, 48]])
    assert random.getstate() == state


def test_las_preserves_map_coordinates_and_8_bit_colors(read_content):
    cloud = read_content("a.las", files.encode_las(False, max_color=255, offset=5_648_340))
    assert_array_equal(cloud.pos, POS + 5_648_340)
    assert_array_equal(cloud.colors, COLORS)


def test_a_normal_that_is_not_finite_becomes_zero(read_content):
    assert read_content("a.csv", "x,y,z,nx,ny,nz\n1,2,3,nan,1,0\n").normals.tolist() == [[0, 0, 0]]


def test_large_finite_points_are_valid(read_content):
    assert read_content("a.npy", files.encode_npy(np.full((2, 3), 3e38, "f4"))).dropped == 0


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.npy", files.encode_npy(np.asfortranarray(POS).astype(">f4"))),
        ("a.npy", files.encode_npy(POS[None].astype("f2"))),
        ("a.npy", files.encode_npy(np.rec.fromarrays(POS.T[::-1], names="Z,Y,X"))),
        ("a.npz", files.encode_npz(anything=POS)),
        ("a.npz", files.encode_npz(z=POS[:, 2], x=POS[:, 0], y=POS[:, 1], label=np.array("chair"))),
        ("a.pcd.bin", np.c_[POS, POS[:, :2]].astype("<f4").tobytes()),
    ],
    ids=["fortran", "half", "fields", "one array", "axes", "nuscenes"],
)
def test_array_layouts_give_the_same_points(read_content, name, content):
    assert_array_equal(read_content(name, content).pos, POS)


@pytest.mark.parametrize("name", ["a.npy", "a.bin", "a.txt"])
def test_columns_name_a_headerless_table(read_content, name):
    table = np.c_[NORMALS, POS].astype("<f4")
    content = {
        "a.npy": files.encode_npy(table),
        "a.bin": table.tobytes(),
        "a.txt": format_rows(table),
    }[name]
    cloud = read_content(name, content, columns="nx ny nz x y z")
    assert_array_equal(np.c_[cloud.normals, cloud.pos], table)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("count", [0, 1, 40_000])
def test_write_ply_round_trips(tmp_path, dtype, count):
    rng = np.random.default_rng(0)
    pos, colors = (rng.random((count, 3)) * 1e7).astype(dtype), rng.integers(256, size=(count, 3))
    for written_colors in (colors, None):
        write_ply(tmp_path / "a.ply", pos, written_colors)
        cloud = read_points(tmp_path / "a.ply")
        assert_array_equal(cloud.pos, pos, strict=True)
        assert_array_equal(cloud.colors, written_colors)


@pytest.mark.slow
def test_trimesh_reads_write_ply_output(tmp_path):
    import trimesh

    write_ply(tmp_path / "a.ply", POS, COLORS)
    cloud = trimesh.load(tmp_path / "a.ply")
    assert_array_equal(np.c_[cloud.vertices, cloud.colors[:, :3]], np.c_[POS, COLORS])


@pytest.mark.parametrize(
    ("pos", "colors"),
    [(POS.T, None), (POS, COLORS[:2]), (POS, COLORS / 255), (POS, FACES[[0] * 5] - 1)],
)
def test_write_ply_validates_before_writing(tmp_path, pos, colors):
    with pytest.raises(ValueError, match="must"):
        write_ply(tmp_path / "a.ply", pos, colors)
    assert not (tmp_path / "a.ply").exists()


@pytest.mark.slow
def test_importing_loads_no_heavy_library():
    modules = "{'torch', 'pandas', 'trimesh', 'laspy', 'pypcd4', 'h5py'}"
    code = f"import sys, caps_plugins.io; print({modules} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
