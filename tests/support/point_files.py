"""One small cloud, and writers of it in every point format."""

import io
import struct

import numpy as np
import pytest

# Eighths, which every format represents exactly.
POS = np.array([[0.5, 0, 0.125], [4, 0.25, 0], [4, 3, 0], [0, 3, -0.5], [2.5, 1, 7.75]])
NORMALS = np.array([[0, 0, 1], [0, 1, 0], [1, 0, 0], [0, -1, 0], [0, 0, -1]], float)
COLORS = np.array([[255, 0, 7], [1, 2, 3], [0, 128, 0], [9, 9, 200], [30, 20, 10]], np.uint8)
FACES = np.array([[0, 1, 2], [0, 2, 3], [0, 1, 4]])


def format_rows(table, separator=" "):
    return "".join(separator.join(f"{value:.10g}" for value in row) + "\n" for row in table)


def make_ply_header(variant, *declarations):
    return "\n".join(["ply", f"format {variant} 1.0", *declarations, "end_header", ""])


def encode_ply(variant):
    order = ">" if "big" in variant else "<"
    header = make_ply_header(
        variant,
        "comment TextureFile missing.png",
        "element vertex 5",
        *(f"property float {name}" for name in ("x", "y", "z", "nx", "ny", "nz")),
        *(f"property uchar {name}" for name in ("red", "green", "blue")),
        "element face 2",
        "property list uchar int vertex_indices",
    )
    if variant == "ascii":
        return (header + format_rows(np.c_[POS, NORMALS, COLORS]) + "4 0 1 2 3\n3 0 1 4\n").encode()
    rows = zip(POS, NORMALS, COLORS, strict=True)
    body = b"".join(struct.pack(order + "6f3B", *p, *n, *c) for p, n, c in rows)
    return header.encode() + body + struct.pack(order + "B4iB3i", 4, 0, 1, 2, 3, 3, 0, 1, 4)


def encode_off():
    table = np.c_[POS, NORMALS, COLORS, np.full(5, 255)]
    return f"CNOFF\n5 2 0\n{format_rows(table)}4 0 1 2 3\n3 0 1 4 0.5 0.5 0.5\n".encode()


def encode_obj():
    rows = [f"v {row}" for row in format_rows(np.c_[POS, COLORS / 255]).splitlines()]
    rows += [f"vn {row}" for row in format_rows(NORMALS[::-1]).splitlines()]
    return "\n".join([*rows, "f 1//5 2//4 3//3 4//2", "f 1//5 2//4 5//1", ""]).encode()


def encode_text_stl():
    vertices = [
        "".join(f"vertex {row}\n" for row in format_rows(POS[f]).splitlines()) for f in FACES
    ]
    facets = [f"facet normal 0 0 0\nouter loop\n{rows}endloop\nendfacet\n" for rows in vertices]
    solids = (facets[0], facets[1] + facets[2])
    return "".join(f"solid a\n{solid}endsolid a\n" for solid in solids).encode()


def encode_binary_stl():
    rows = (struct.pack("<12fH", 0, 0, 0, *POS[face].ravel(), 0) for face in FACES)
    return b"solid, says this binary file".ljust(80) + struct.pack("<I", 3) + b"".join(rows)


def encode_pcd(encoding, pos=POS):
    pypcd4 = pytest.importorskip("pypcd4")

    packed = (COLORS.astype("u4") << [16, 8, 0]).sum(axis=1).astype("u4")
    names = ("x", "y", "z", "normal_x", "normal_y", "normal_z", "rgb")
    cloud = pypcd4.PointCloud.from_points([*pos.T, *NORMALS.T, packed], names, ["f4"] * 6 + ["u4"])
    cloud.save(file := io.BytesIO(), pypcd4.Encoding(encoding))
    return file.getvalue()


def encode_las(compressed, point_format=3, max_color=65535, offset=0):
    import laspy

    cloud = laspy.create(point_format=point_format)
    cloud.header.scales, cloud.header.offsets = [0.125] * 3, [offset] * 3
    cloud.x, cloud.y, cloud.z = POS.T + offset
    cloud.red, cloud.green, cloud.blue = COLORS.T.astype("u2") * (max_color // 255)
    cloud.write(file := io.BytesIO(), compressed, laspy.LazBackend.Lazrs)
    return file.getvalue()


def encode_npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def encode_npz(**arrays):
    np.savez_compressed(file := io.BytesIO(), **arrays)
    return file.getvalue()


# By file name: its encoder, and the attributes that it has besides the coordinates.
FILES = {
    "text.ply": (lambda: encode_ply("ascii"), "normals colors faces"),
    "little.ply": (lambda: encode_ply("binary_little_endian"), "normals colors faces"),
    "big.ply": (lambda: encode_ply("binary_big_endian"), "normals colors faces"),
    "mesh.off": (encode_off, "normals colors faces"),
    "mesh.obj": (encode_obj, "normals colors faces"),
    "text.stl": (encode_text_stl, "faces"),
    "binary.stl": (encode_binary_stl, "faces"),
    "text.pcd": (lambda: encode_pcd("ascii"), "normals colors"),
    "binary.pcd": (lambda: encode_pcd("binary"), "normals colors"),
    "packed.pcd": (lambda: encode_pcd("binary_compressed"), "normals colors"),
    "scan.las": (lambda: encode_las(False), "colors"),
    "scan.laz": (lambda: encode_las(True), "colors"),
    "layered.laz": (lambda: encode_las(True, point_format=7), "colors"),
    "table.npy": (lambda: encode_npy(np.c_[POS, NORMALS]), ""),
    "named.npz": (
        lambda: encode_npz(points=POS, normals=NORMALS, rgb=COLORS, faces=FACES),
        "normals colors faces",
    ),
    "kitti.bin": (lambda: np.c_[POS, np.full(5, 0.5)].astype("<f4").tobytes(), ""),
    "leica.pts": (
        lambda: f"5\n{format_rows(np.c_[POS, np.full(5, -900), COLORS])}".encode(),
        "colors",
    ),
    "colored.xyz": (lambda: format_rows(np.c_[POS, COLORS]).encode(), "colors"),
    "cloudcompare.txt": (
        lambda: (
            f"//X,Y,Z,R,G,B,Nx,Ny,Nz\n5\n{format_rows(np.c_[POS, COLORS, NORMALS], ',')}".encode()
        ),
        "normals colors",
    ),
}


CSV, SPACED = format_rows(POS, ","), format_rows(POS)
NAMED = "x,y,z\n" + CSV


def format_each_row(variant):
    return "".join(variant.format(*row, n=n) + "\n" for n, row in enumerate(POS))


DIALECTS = {
    "semicolons": "X;Y;Z\n" + format_rows(POS, ";").replace(".", ","),
    "spaces and decimal commas": SPACED.replace(".", ","),
    "tabs and decimal commas": format_rows(POS, "\t").replace(".", ","),
    "quoted decimal commas": format_each_row('"{}","{}","{}"').replace(".", ","),
    "comma and space": format_rows(POS, ", "),
    "aligned": format_each_row("{:10} {:10} {:10} "),
    "aligned by tabs": format_each_row("{}\t\t{}\t{}"),
    "bom and crlf": NAMED.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": NAMED.encode("utf-16"),
    "old mac": NAMED.replace("\n", "\r").strip(),
    "code page": ("Höhe über NN\n" + NAMED).encode("cp1252"),
    "titles": "Site survey 2024 01 02 north\nsep=,\n\n" + NAMED,
    "title with numbers": "Scan 12 of 2024 01 02\n" + SPACED,
    "comments": "# 1 2 3\n% a\n" + SPACED.replace("\n", " # b\n// c\n", 2),
    "count": "5\n" + SPACED,
    "count too low": "4\n" + SPACED,
    "two scans": f"2\n{format_rows(POS[:2])}3\n{format_rows(POS[2:])}",
    "joined files": f"x,y,z\n{format_rows(POS[:2], ',')}x,y,z\n{format_rows(POS[2:], ',')}",
    "blank rows": "\n" + NAMED.replace("\n", "\n,,\n \n"),
    "margins": format_each_row(",{},{},{},"),
    "any order": '"ID","Z","Note","X","Y"\n' + format_each_row('{n},{2},"a, b",{0},{1}'),
    "commented names": "# columns: z y x\n" + format_rows(POS[:, ::-1]),
    "units": "Z (m) Y (m) X (m)\n" + format_rows(POS[:, ::-1]),
    "row of units": "z,y,x\nm,m,m\n" + format_rows(POS[:, ::-1], ","),
    "survey": "Point,Northing,Easting,Elevation,Code\n" + format_each_row("{n},{1},{0},{2},oak"),
    "height and z": "Height,x,y,z\n" + format_each_row("9,{},{},{}"),
    "names of several words": "//X Y Z Scalar field\n" + format_each_row("{} {} {} 1"),
    "German names": "Rechts;Hoch;Höhe\n" + format_rows(POS, ";"),
    "text first": format_each_row("P{n} {} {} {}"),
    "pandas": "0,1,2\n" + format_each_row("{},{},{}"),
    "pandas with its index": ",0,1,2\n" + format_each_row("{n},{},{},{}"),
    "exponents": format_each_row("{:+.6E} {:e} {:e}").replace("-5", "\u22125"),
}
