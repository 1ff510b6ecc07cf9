"""Generated scans: sloped ground (label 2), trees (label 5) and roofs (label 40)."""

import laspy
import numpy as np

GROUND, TREE, ROOF, NOISE = 2, 5, 40, 7
ORIGIN = np.array([770_000.0, 6_277_000.0, 20.0])
TINY_SCENE_OPTIONS = {
    "model.network": dict(samples=[64, 16], widths=[8, 8], depths=[0, 0], width=16, parts=4),
    "train_dataloader.dataset.tile_points": 256,
    "train_dataloader.dataset.tiles_per_epoch": 320,
    "train_cfg.max_epochs": 2,
    "optim_wrapper.optimizer.lr": 0.02,
}


def generate_scene(seed, point_count=3000):
    """Return the positions and labels of a 20 m square. The first 5 points are noise."""
    random = np.random.default_rng(seed)
    pos = random.uniform(0, 20, (point_count, 3)) * [1, 1, 0]
    labels = np.full(point_count, GROUND)
    for index, center in enumerate(random.permutation([[5, 5], [5, 15], [15, 5], [15, 15]])):
        mask = np.abs(pos[:, :2] - center).max(axis=1) < 3
        labels[mask] = TREE if index % 2 else ROOF
        pos[mask, 2] = random.uniform(2, 6, mask.sum()) if index % 2 else random.uniform(3, 5)
    pos[:, 2] += 0.05 * pos[:, 0] + random.normal(0, 0.01, point_count)
    labels[:5] = NOISE
    return pos + ORIGIN, labels


def write_scene(path, seed, label_field="classification", **fields):
    """Write a LAS, LAZ, CSV or NPY scan with an intensity, and return its labels.

    `fields` replace the generated ones, and `None` omits one.
    """
    pos, labels = generate_scene(seed)
    intensity = np.random.default_rng(seed).integers(100, 200, len(pos))
    fields = (
        dict(zip("xyz", pos.T, strict=True), intensity=intensity) | {label_field: labels} | fields
    )
    fields = {name: values for name, values in fields.items() if values is not None}
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix in (".las", ".laz"):
        header = laspy.LasHeader(point_format=7, version="1.4")
        header.offsets, header.scales = ORIGIN, [0.001] * 3
        header.vlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr('PROJCS["Lambert-93"]'))
        las = laspy.LasData(header)
        for name, values in fields.items():
            setattr(las, name, values)
        las.write(path)
    elif path.suffix == ".csv":
        table = np.column_stack(list(fields.values()))
        np.savetxt(path, table, "%.10g", ",", header=",".join(fields), comments="")
    else:
        np.save(path, np.rec.fromarrays(list(fields.values()), names=list(fields)))
    return labels


def write_scene_folder(root, splits=("train", "val", "test")):
    """Write two training scans, and one for each other split."""
    for seed, split in enumerate(("train", *splits)):
        write_scene(root / split / f"{seed}.laz", seed)
    return root
