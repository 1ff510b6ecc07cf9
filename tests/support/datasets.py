"""Small data sets in the published layouts. Every pixel of an image is 20 times its label."""

import gzip
import io
import json
import pickle
import tarfile

import h5py
import numpy as np
from PIL import Image
from scipy.io import savemat


def write_modelnet(directory, classes=("flat", "tall"), clouds=20, points=32):
    """Shards in the public layout. Class `k` is long on axis `k`."""
    directory.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    for split in ("train", "test"):
        labels = np.arange(clouds) % len(classes)
        data = random.normal(size=(clouds, points, 3)) * (0.1 + np.eye(3)[labels % 3][:, None])
        with h5py.File(directory / f"ply_data_{split}0.h5", "w") as shard:
            shard["data"], shard["label"] = data.astype("f4"), labels[:, None].astype("u1")
        (directory / f"{split}_files.txt").write_text(f"data/elsewhere/ply_data_{split}0.h5\n")
    (directory / "shape_names.txt").write_text("\n".join(classes) + "\n")
    return directory


def write_rows(path, rows, delimiter=" "):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(path, rows, "%.17g", delimiter)
    return path


def write_off(path, vertices, faces):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = [*vertices, *([3, *face] for face in faces)]
    lines = ["OFF", f"{len(vertices)} {len(faces)} 0", *(" ".join(map(str, r)) for r in rows)]
    path.write_text("\n".join(lines) + "\n")
    return path


def write_point_folder(root, classes=("flat", "tall"), clouds=3, points=32, seed=0):
    """Write text and NPY files in one directory per class. Class `k` is long on axis `k`."""
    random = np.random.default_rng(seed)
    for label, name in enumerate(classes):
        (root / name).mkdir(parents=True, exist_ok=True)
        for index in range(clouds):
            pos = random.normal(size=(points, 3)) * (0.1 + np.eye(3)[label % 3])
            if index % 2:
                np.save(root / name / f"{index}.npy", pos)
            else:
                write_rows(root / name / f"{index}.xyz", pos)
    return root


PART_SYNSETS = (
    "02691156 02773838 02954340 02958343 03001627 03261776 03467517 03624134"
    " 03636649 03642806 03790512 03797390 03948459 04099429 04225987 04379243"
)
FIRST_PARTS = (0, 4, 6, 8, 12, 16, 19, 22, 24, 28, 30, 36, 38, 41, 44, 47, 50)


def write_shapenetpart(directory, layout="hdf5", train=2, points=32):
    """The same shapes as "hdf5", "pts" or "text". Their part rises with y, their normal is y."""
    directory.mkdir(parents=True)
    random = np.random.default_rng(0)
    for split, class_size in (("train", train), ("val", 1), ("test", 1)):
        labels = np.repeat(np.arange(16), class_size)
        local_parts = np.arange(points) % np.diff(FIRST_PARTS)[labels, None]
        parts = local_parts + np.array(FIRST_PARTS)[labels, None]
        up = np.broadcast_to([0.0, 1.0, 0.0], (len(labels), points, 3))
        data = random.uniform(0, 0.5, up.shape) + local_parts[..., None] * up
        if layout == "hdf5":
            with h5py.File(directory / f"ply_data_{split}0.h5", "w") as shard:
                shard.update(data=data.astype("f4"), pid=parts.astype("u1"), normal=up)
                shard["label"] = labels[:, None].astype("u1")
            (directory / f"{split}_hdf5_file_list.txt").write_text(f"ply_data_{split}0.h5\n")
            continue
        shapes = [(PART_SYNSETS.split()[k], f"{split}{n:04}") for n, k in enumerate(labels)]
        for n, (synset, name) in enumerate(shapes):
            if layout == "pts":
                write_rows(directory / synset / "points" / f"{name}.pts", data[n])
                write_rows(directory / synset / "points_label" / f"{name}.seg", local_parts[n] + 1)
            else:
                write_rows(directory / synset / f"{name}.txt", np.c_[data[n], up[n], parts[n]])
        list_path = directory / "train_test_split" / f"shuffled_{split}_file_list.json"
        list_path.parent.mkdir(exist_ok=True)
        list_path.write_text(json.dumps([f"shape_data/{s}/{name}" for s, name in shapes[::-1]]))
    return directory


def write_core13(root, clouds=3):
    """AtlasNet's layout. Shape `n` of a class is a line of length `n + 1` along y."""
    synsets = (
        "02691156 02828884 02933112 02958343 03001627 03211117 03636649"
        " 03691459 04090263 04256520 04379243 04401088 04530566"
    )
    columns = "".join(f"property float {name}\n" for name in ("x", "y", "z", "nx", "ny", "nz"))
    header = f"ply\nformat ascii 1.0\nelement vertex 9\n{columns}end_header\n"
    for synset in synsets.split():
        directory = root / "customShapeNet" / synset / "ply"
        directory.mkdir(parents=True)
        for n in range(clouds):
            rows = "".join(f"0 {(n + 1) * step / 8} 0 1 0 0\n" for step in range(9))
            (directory / f"{n}a.points.ply").write_text(header + rows)
    return root


def write_idx(root, name, count=40):
    """torchvision's layout of MNIST."""
    raw = root / name / "raw"
    raw.mkdir(parents=True)
    for split in ("train", "t10k"):
        labels = (np.arange(count) % 10).astype("u1")
        header = np.array([2051, count, 28, 28], ">i4").tobytes()
        (raw / f"{split}-images-idx3-ubyte").write_bytes(
            header + np.repeat(20 * labels, 784).tobytes()
        )
        header = np.array([2049, count], ">i4").tobytes()
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(header + labels.tobytes())
    return root


def write_cifar(root, classes):
    labels = [index % classes for index in range(2 * classes)]
    rows = np.repeat(20 * np.array(labels) % 256, 3072).reshape(-1, 3072).astype("u1")
    names = [f"c{index}" for index in range(classes)]
    if classes == 10:
        directory, batch = root / "cifar-10-batches-py", {"data": rows, "labels": labels}
        files = dict.fromkeys([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"], batch)
        files["batches.meta"] = {"label_names": names}
    else:
        directory, batch = root / "cifar-100-python", {"data": rows, "fine_labels": labels}
        files = {"train": batch, "test": batch, "meta": {"fine_label_names": names}}
    directory.mkdir()
    for name, content in files.items():
        (directory / name).write_bytes(pickle.dumps(content))


def write_svhn(root):
    labels = np.arange(20) % 10
    images = np.broadcast_to(20 * labels, (32, 32, 3, 20)).astype("u1")
    for split in ("train", "test"):  # The digit 0 is stored as 10.
        savemat(
            root / f"{split}_32x32.mat", {"X": images, "y": np.where(labels, labels, 10)[:, None]}
        )


def write_norb(root):
    labels = (np.arange(20) % 5).astype("<i4")
    images = np.repeat(20 * labels, 2 * 96 * 96).astype("u1")
    for split in ("5x46789x9x18x6x2x96x96-training", "5x01235x9x18x6x2x96x96-testing"):
        header = np.array([0x1E3D4C55, 4, 20, 2, 96, 96], "<i4").tobytes()
        (root / f"smallnorb-{split}-dat.mat.gz").write_bytes(
            gzip.compress(header + images.tobytes())
        )
        header = np.array([0x1E3D4C54, 1, 20, 1, 1], "<i4").tobytes()
        (root / f"smallnorb-{split}-cat.mat").write_bytes(header + labels.tobytes())
        # Instance, elevation, azimuth and lighting. The first ten viewpoints are training ones.
        info = np.array([[0, 0, 0, 0]] * 10 + [[0, 8, 18, 0]] * 10, "<i4")
        header = np.array([0x1E3D4C54, 2, 20, 4, 1], "<i4").tobytes()
        (root / f"smallnorb-{split}-info.mat").write_bytes(header + info.tobytes())


def encode_png(label, image_id=0):
    """Encode a PNG whose red channel is `20 * label` and whose green channel is `image_id`."""
    file = io.BytesIO()
    Image.new("RGB", (40, 50), (20 * label, image_id, 0)).save(file, "png")
    return file.getvalue()


def encode_tar(members):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return file.getvalue()


def write_image_directories_and_tars(root):
    """Two classes. The training tar contains one tar per class, as ImageNet's does."""
    for split in ("train", "val"):
        for label, name in enumerate("ab"):
            (root / split / name).mkdir(parents=True)
            for image_id in range(3):
                (root / split / name / f"{image_id}.png").write_bytes(
                    encode_png(label, image_id + 3 * (split == "val"))
                )
    inner = {
        f"{n}.tar": encode_tar({f"{m}.png": encode_png(k, m) for m in range(3)})
        for k, n in enumerate("ab")
    }
    (root / "train.tar").write_bytes(encode_tar(inner))
    (root / "val.tar").write_bytes(
        encode_tar(
            {f"val/{n}/{m}.png": encode_png(k, m + 3) for k, n in enumerate("ab") for m in range(3)}
        )
    )


def write_webdataset(root, train=(3,) * 12, validation=(4, 1, 2)):
    splits, image_id = {}, 0
    for split, lengths in (("train", train), ("validation", validation)):
        names = [f"{split}-{index:04}.tar" for index in range(len(lengths))]
        for name, length in zip(names, lengths, strict=True):
            members = {}
            for image_id in range(image_id + 1, image_id + 1 + length):  # noqa: B020
                members |= {
                    f"{image_id}.png": encode_png(image_id % 2, image_id),
                    f"{image_id}.cls": b"%d" % (image_id % 2),
                }
            (root / name).write_bytes(encode_tar(members))
        splits[split] = dict(
            name=split, filenames=names, shard_lengths=lengths, num_samples=sum(lengths)
        )
    (root / "_info.json").write_text(json.dumps({"splits": splits}))
    return root
