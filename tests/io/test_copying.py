"""Per-point fields, chunked reading, and copies with additional fields."""

import io

import laspy
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import point_files as files
from support.point_files import DIALECTS, FILES, POS, format_rows, make_ply_header

from caps_plugins.io import COPY_SUFFIXES, copy_with_fields, read_point_chunks, read_points

XYZ = [f"property float {axis}" for axis in "xyz"]
CONTENTS = {name: encode for name, (encode, _) in FILES.items() if name[-4:] in COPY_SUFFIXES}
CONTENTS |= {f"{name}.txt": content for name, content in DIALECTS.items()}
CONTENTS |= {
    "nan.csv": "x,y,z,label\n1,2,3,4\nnan,1,1,5\n4,5,6,7",
    "old.pcd": "FIELDS x y z\nWIDTH 2\nDATA ascii\n1 2 3\nnan 5 6\n",
    "records.npy": files.encode_npy(np.rec.fromarrays(POS.T, names="x,y,z")),
    "ragged.ply": make_ply_header(
        "binary_little_endian",
        *("element camera 1", "property uchar zoom", "element vertex 2"),
        *("property list uchar uchar views", *XYZ),
    ).encode()
    + b"\7\0"
    + POS[0].astype("<f4").tobytes()
    + b"\1\5"
    + POS[1].astype("<f4").tobytes(),
}
del CONTENTS["table.npy"]


def write_source(directory, name, content):
    content = content() if callable(content) else content
    (path := directory / name).write_bytes(
        content.encode() if isinstance(content, str) else content
    )
    return path


@pytest.mark.parametrize("name", CONTENTS)
def test_copy_preserves_everything_and_adds_fields(tmp_path, name):
    source = write_source(tmp_path, name, CONTENTS[name])
    content, expected = source.read_bytes(), read_points(source, fields=True)
    labels = np.arange(len(expected.pos)) + 40
    fields = {"prediction": labels, "confidence": (labels / 64).astype(np.float32)}
    expanded = {key: expected.expand_to_file_rows(values, 0) for key, values in fields.items()}

    copy_with_fields(source, tmp_path / "output" / name, expanded)

    actual = read_points(tmp_path / "output" / name, fields=True)
    for actual_array, expected_array in zip(actual, expected, strict=True):
        assert_array_equal(actual_array, expected_array)
    for key, values in {**expected.fields, **fields}.items():
        assert_array_equal(actual.fields[key], values)
    assert source.read_bytes() == content


def test_unstructured_npy_gets_columns_without_rounding(tmp_path):
    source = write_source(tmp_path, "a.npy", files.encode_npy(POS.astype("f4")))
    copy_with_fields(source, tmp_path / "b.npy", {"prediction": np.full(5, 2**24 + 1)})
    assert_array_equal(np.load(tmp_path / "b.npy"), np.c_[POS, np.full(5, 2**24 + 1)])


def test_laz_copy_preserves_records_and_crs(tmp_path):
    data = laspy.read(io.BytesIO(files.encode_las(False, 7)))
    data.evlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr('PROJCS["Lambert"]'))
    data.add_extra_dim(laspy.ExtraBytesParams("range", "i2", scales=[0.5], offsets=[1]))
    data.withheld, data.range = np.array([0, 1, 0, 0, 0]), np.arange(5.0)
    data.write(tmp_path / "a.laz", laz_backend=laspy.LazBackend.Lazrs)
    copy_with_fields(
        tmp_path / "a.laz", tmp_path / "b.laz", {"prediction": np.arange(5, dtype="u1")}
    )
    copy = laspy.read(tmp_path / "b.laz", laz_backend=laspy.LazBackend.Lazrs)
    assert copy.evlrs[0].string == 'PROJCS["Lambert"]'
    assert_array_equal(copy.prediction, np.arange(5, dtype="u1"), strict=True)
    for name in data.point_format.dimension_names:
        assert_array_equal(copy[name], data[name])


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("a.csv", {"a": np.zeros(5)}, "is the input file"),
        ("b.ply", {"a": np.zeros(5)}, "suffix"),
        ("b.csv", {"a": np.zeros(4)}, "its 5 rows"),
        ("b.csv", {"X": np.zeros(5)}, "already has"),
        ("b.csv", {"a b": np.zeros(5)}, "identifier"),
        ("b.csv", {}, "one or more"),
    ],
)
def test_invalid_copy_writes_nothing(tmp_path, name, fields, cause):
    source = write_source(tmp_path, "a.csv", format_rows(POS, ","))
    with pytest.raises(ValueError, match=cause):
        copy_with_fields(source, tmp_path / name, fields, overwrite=True)
    assert list(tmp_path.iterdir()) == [source]
    assert source.read_text() == format_rows(POS, ",")


@pytest.mark.parametrize("name", ["scan.las", "layered.laz", "big.ply"])
def test_chunks_concatenate_to_the_complete_cloud(tmp_path, name):
    source = write_source(tmp_path, name, CONTENTS[name])
    expected = read_points(source, fields=True)
    chunks = list(read_point_chunks(source, chunk_size=1, fields=True))
    assert len(chunks) == (1 if name == "big.ply" else 5)
    assert_array_equal(np.concatenate([chunk.colors for chunk in chunks]), expected.colors)
    for key, values in expected.fields.items():
        assert_array_equal(np.concatenate([c.fields[key] for c in chunks]), values, strict=True)
    assert read_points(source).fields == {}


@pytest.mark.parametrize("seed", range(12))
def test_random_ply_round_trips(tmp_path, seed):
    rng = np.random.default_rng(seed)
    encoding = ["ascii", "binary_little_endian", "binary_big_endian"][seed % 3]
    types = dict.fromkeys("xyz", "float64")
    types |= {f"f{i}": rng.choice(["uint8", "int16", "int32", "float32"]) for i in range(3)}
    names = rng.permutation(list(types)).tolist()
    columns = [rng.uniform(1, 200, 30).round(2).astype(types[name]) for name in names]
    records = np.rec.fromarrays(columns, names=names)
    body = records.astype(records.dtype.newbyteorder(">" if "big" in encoding else "<")).tobytes()
    if encoding == "ascii":
        body = "".join(" ".join(map(repr, row)) + "\n" for row in records.tolist()).encode()
    properties = (f"property {types[name]} {name}" for name in names)
    header = make_ply_header(encoding, "element vertex 30", *properties)
    cloud = read_points(write_source(tmp_path, "a.ply", header.encode() + body), fields=True)
    for name in names:
        assert_array_equal(cloud.fields[name], records[name], strict=True)


@pytest.mark.parametrize("seed", range(12))
def test_random_mesh_and_table_round_trip(read_content, seed):
    rng = np.random.default_rng(seed)
    pos = rng.integers(-(10**6), 10**6, (rng.integers(3, 50), 3)) / 8
    faces = rng.integers(len(pos), size=(rng.integers(1, 50), 3))
    off = (
        f"OFF\n{len(pos)} {len(faces)} 0\n"
        + format_rows(pos)
        + format_rows(np.insert(faces, 0, 3, 1))
    )
    obj = "".join(f"v {x} {y} {z}\n" for x, y, z in pos)
    obj += "".join(f"f {a + 1} {b - len(pos)} {c + 1}\n" for a, b, c in faces)
    for cloud in (read_content("a.off", off), read_content("a.obj", obj)):
        assert_array_equal(cloud.pos, pos)
        assert_array_equal(cloud.faces, faces)
    assert_array_equal(read_content("a.txt", format_rows(pos, " ,;\t"[seed % 4])).pos, pos)
