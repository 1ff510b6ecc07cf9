from pathlib import Path

import numpy as np
import pytest
import torch
from support.scenes import GROUND, NOISE, ROOF, TREE, write_scene, write_scene_folder

from caps_plugins.data import SceneFolder
from caps_plugins.data.part_names import get_part_names
from caps_plugins.data.scenes import blocks, reading
from caps_plugins.data.scenes.features import (
    compute_features,
    count_features,
    decode_terrain_heights,
    list_attribute_channels,
)
from caps_plugins.data.scenes.reading import ATTRIBUTE_SCALE, UNLABELED, Scan, ScanSource
from caps_plugins.data.scenes.schema import estimate_spacing, infer_schema
from caps_plugins.data.scenes.tiles import TILE_UNIT, TileIndex

compiles = pytest.mark.slow


def make_scan(pos):
    attributes = np.full((len(pos), 1), ATTRIBUTE_SCALE, np.int16)
    return Scan(Path("scan.laz"), pos.astype("f4"), attributes, None, np.ones(len(pos), bool))


@pytest.mark.parametrize("name", ["classification", "label", "Class", "scalar_Label"])
def test_label_field_is_found_by_its_usual_names(name, tmp_path):
    expected = write_scene(tmp_path / "a.npy", 0, name)
    assert ScanSource(tmp_path / "a.npy").read({}, labels=True).labels.tolist() == expected.tolist()


def test_other_label_field_must_be_named(tmp_path):
    expected = write_scene(tmp_path / "a.csv", 0, "material")
    with pytest.raises(ValueError, match=r"x, y, z, intensity, material.*--label-field"):
        ScanSource(tmp_path / "a.csv").read({}, labels=True)
    assert (
        ScanSource(tmp_path / "a.csv", "material").read({}, labels=True).labels == expected
    ).all()


def test_nan_is_unlabeled_and_a_fraction_is_an_error(tmp_path):
    write_scene(tmp_path / "a.npy", 0, classification=np.tile([np.nan, -3], 1500))
    assert ScanSource(tmp_path / "a.npy").read({}, labels=True).labels[:2].tolist() == [
        UNLABELED,
        -3,
    ]
    write_scene(tmp_path / "a.npy", 0, classification=np.full(3000, 0.5))
    with pytest.raises(ValueError, match=r"must contain 32-bit integers, got 0\.5"):
        ScanSource(tmp_path / "a.npy").read({}, labels=True)


def test_chunks_keep_their_order_and_georeferenced_precision(tmp_path, monkeypatch):
    write_scene(tmp_path / "a.npy", 0)
    labels, table = write_scene(tmp_path / "a.laz", 0), np.load(tmp_path / "a.npy")
    monkeypatch.setattr(reading, "_CHUNK_SIZE", 700)
    scan = ScanSource(tmp_path / "a.laz", up="y").read({"intensity": [150, 25]}, labels=True)
    expected = np.column_stack([table[axis] for axis in "zxy"])
    np.testing.assert_allclose(scan.pos - scan.pos[0], expected - expected[0], atol=1.1e-3)
    intensity = scan.attributes[:, 0] / ATTRIBUTE_SCALE * 25 + 150
    np.testing.assert_allclose(intensity, table["intensity"], atol=0.01)
    assert (scan.labels == labels).all()


@compiles
def test_neighborhood_features_match_a_direct_computation():
    random = np.random.default_rng(0)
    pos = (random.normal(size=(400, 3)) @ random.normal(size=(3, 3))).astype("f4")
    attributes = random.normal(size=(400, 1)).astype("f4")
    features = compute_features(pos, attributes)
    assert features.shape == (400, count_features(1))
    for row in np.linalg.norm(pos, axis=1).argsort()[:100]:
        mask = np.abs(pos // 2 - pos[row] // 2).max(axis=1) <= 1  # The second scale.
        points = pos[mask].astype(float) / 2
        values, vectors = np.linalg.eigh(np.cov(points.T, bias=True))
        normal, offset = vectors[:, 0] * np.sign(vectors[2, 0]), pos[row] / 2 - points.mean(axis=0)
        expected = [np.log(values[0] ** 0.5 + 0.02), *values[1:] ** 0.5, points[:, 2].std()]
        expected += [normal[2], np.log(mask.sum()), offset[2], offset @ normal]
        np.testing.assert_allclose(
            features[row, 10:19], [*expected, attributes[mask].mean()], atol=1e-5
        )


@compiles
def test_attribute_channels_are_those_that_an_offset_changes():
    pos, attributes = np.random.default_rng(0).normal(size=(2, 50, 3)).astype("f4")
    shifted = compute_features(pos, attributes + np.float32([0, 1, 0]))
    changed_mask = (shifted != compute_features(pos, attributes)).any(axis=0)
    assert np.flatnonzero(changed_mask).tolist() == list_attribute_channels(1, 3)


@compiles
def test_opening_follows_a_slope():
    x, y = np.mgrid[:30, :30].reshape(2, -1) + 0.5
    pos = np.column_stack([x, y, x / 2]).astype("f4")
    pos[15 * 30 + 15, 2] += 4
    heights = np.expm1(compute_features(pos, np.zeros((900, 0), "f4"))[:, 32:35]) / 2
    np.testing.assert_allclose(heights[10 * 30 + 10], [0.5, 0, 0.5], atol=1e-5)
    np.testing.assert_allclose(heights[15 * 30 + 15], [4.5, 4, 0], atol=1e-5)


@compiles
@pytest.mark.parametrize("pos", [np.zeros((1, 3)), np.zeros((9, 3)), np.outer(range(9), [1, 0, 0])])
def test_degenerate_scans_have_finite_features(pos):
    (block,) = blocks.iterate_blocks(make_scan(pos), 1.0)
    assert np.isfinite(block.features).all()


@compiles
def test_blocks_partition_the_points_and_see_across_their_borders():
    pos = np.random.default_rng(0).uniform(0, [1000, 1000, 2], (20_000, 3))
    pos[0] = 0, 0, 0
    pos[1:3] = [[767.5, 300.5, 1], [768.5, 300.5, -50]]  # On either side of a border.
    all_blocks = list(blocks.iterate_blocks(make_scan(pos), 1.0))
    assert len(all_blocks) == 4
    assert sorted(np.concatenate([block.point_rows for block in all_blocks])) == list(range(20_000))
    for block in all_blocks:
        offsets = pos[block.point_rows] - block.pos[block.point_voxels]
        assert np.ptp(offsets, axis=0).max() < 2
        assert np.abs(block.pos[: block.interior_count, :2]).max() <= blocks.BLOCK_SIDE / 2
        assert (block.features[:, 0] == 1).all()
    block = all_blocks[0]
    assert np.expm1(block.features[block.point_voxels[1], 37]) / 2 == pytest.approx(51, rel=1e-5)


@compiles
def test_distant_outlier_is_an_error():
    with pytest.raises(ValueError, match=r"scan\.laz: a point is 1e\+30 units from the others"):
        next(blocks.iterate_blocks(make_scan(np.eye(3) * [1, 1, 1e30]), 0.1))


@pytest.mark.parametrize(("overlap", "tile_count"), [(0, 8), (0.5, 16), (0.75, 32)])
def test_tiles_cover_the_interior(overlap, tile_count):
    pos = np.random.default_rng(0).exponential(size=(1000, 3))
    tiles = np.stack(list(TileIndex(pos, 100).cover(800, overlap)))
    assert tiles.shape == (tile_count, 100)
    assert set(range(800)) <= set(tiles.ravel())
    assert all(len(set(tile)) == 100 for tile in tiles)


@pytest.mark.parametrize("sample_size", [4000, 40_000])
def test_spacing_of_a_plane(sample_size):
    pos = np.random.default_rng(0).uniform(0, [100, 100, 0], (40_000, 3)).astype("f4")
    assert estimate_spacing(pos, sample_size) == pytest.approx(0.5, rel=0.05)


@compiles
def test_voxel_size_follows_the_unit_and_the_size_of_labeled_regions(tmp_path):
    def infer_voxel_size(scale, stripe_width):
        pos = np.random.default_rng(0).uniform(0, [100, 100, 0], (40_000, 3))
        np.savez(tmp_path / "a.npz", pos=scale * pos, label=pos[:, 0] // stripe_width % 2)
        return infer_schema([ScanSource(tmp_path / "a.npz")], tile_points=64).voxel_size

    assert infer_voxel_size(1, 1) == pytest.approx(0.5, rel=0.05)
    assert infer_voxel_size(1, 50) > 2
    assert infer_voxel_size(1000, 50) == pytest.approx(1000 * infer_voxel_size(1, 50), rel=0.01)


def test_attributes_are_those_that_every_training_file_measured(tmp_path):
    sources = [ScanSource(tmp_path / name) for name in ("a.laz", "b.npy")]
    write_scene(sources[0].path, 0)  # Its colors and return numbers are 0.
    write_scene(sources[1].path, 1, return_number=np.arange(3000) % 3)
    schema = infer_schema(sources, ignore_labels=[NOISE], voxel_size=1)
    assert schema.attributes == {"intensity": pytest.approx([149.5, 28.9], abs=1)}
    assert (schema.label_ids, sum(schema.class_counts)) == ([GROUND, TREE, ROOF], 5990)
    assert schema.encode_labels(np.array([ROOF, NOISE, 99, -1, GROUND])).tolist() == [
        2,
        -1,
        -1,
        -1,
        0,
    ]
    for attributes, message in (("nir", "no values for 'nir'"), ("classification", "label field")):
        with pytest.raises(ValueError, match=message):
            infer_schema(sources, attributes=[attributes])
    with pytest.raises(ValueError, match=r"2 to 256 distinct labels, got 1: \[40\]"):
        infer_schema(sources, ignore_labels=[GROUND, TREE, NOISE])


@compiles
def test_validation_is_a_strip_that_training_does_not_see(tmp_path):
    write_scene(tmp_path / "train" / "a.laz", 0)
    train, val = (SceneFolder(tmp_path, split, val_fraction=0.2) for split in ("train", "val"))
    train_pos, val_pos = (dataset.sources[0].read({}).pos for dataset in (train, val))
    assert (len(train_pos) + len(val_pos), sum(train.schema.class_counts)) == (3000, len(train_pos))
    assert len(val_pos) == pytest.approx(600, abs=2)
    assert (train_pos.max(axis=0) < val_pos.min(axis=0)).any()
    with pytest.raises(FileNotFoundError, match="test, got none"):
        SceneFolder(tmp_path, "test")


@compiles
def test_training_tiles_are_seeded_by_torch_and_named_by_classes_txt(tmp_path):
    dataset = SceneFolder(write_scene_folder(tmp_path), ignore_labels=NOISE, tile_points=128)
    assert dataset.metainfo["classes"] == ["2 ground", "5 high vegetation", "40"]
    torch.manual_seed(1)
    first, second = dataset[0], dataset[0]
    torch.manual_seed(1)
    assert torch.equal(dataset[0].pos, first.pos)
    assert not torch.equal(second.pos, first.pos)
    assert (first.x.shape, first.y.shape) == ((128, count_features(1)), (128,))

    (tmp_path / "classes.txt").write_text("2 lawn\n\n40, flat roof\n")
    assert SceneFolder(tmp_path).metainfo["classes"] == ["2 lawn", "5", "7", "40 flat roof"]
    (tmp_path / "classes.txt").write_text("lawn\n")
    with pytest.raises(ValueError, match=r"classes\.txt, line 1: expected a label ID and a name"):
        SceneFolder(tmp_path)


@compiles
def test_voxels_are_half_as_high_as_wide():
    pos = np.array([[0.1, 0.1, 0.1], [0.9, 0.9, 0.4], [0.1, 0.1, 0.6]])
    (block,) = blocks.iterate_blocks(make_scan(pos), 1.0)
    assert block.point_voxels.tolist() == [0, 0, 1]


@compiles
def test_terrain_encoding_is_decodable_and_its_ramps_sum_to_the_compressed_height():
    pos = np.column_stack([*np.mgrid[:30, :30].reshape(2, -1), np.full(900, 7)]).astype("f4")
    pos[[100, 400, 700], 2] += [1, 5, 40]
    features = compute_features(pos, np.zeros((900, 0), "f4"))
    np.testing.assert_allclose(decode_terrain_heights(features), pos[:, 2] - 7, atol=0.02)
    compressed, ramps = features[:, 47], features[:, 49:63]
    np.testing.assert_allclose(ramps.sum(axis=1), compressed / 0.45 + 1, atol=1e-5)


@compiles
def test_mixed_tile_joins_two_scans_at_one_terrain_level(tmp_path):
    (tmp_path / "train").mkdir()
    for label in (0, 1):
        pos = np.random.default_rng(label).uniform(0, [40, 40, 0], (1600, 3))
        pos[:, 2] += 10 * label * (np.arange(1600) % 2)  # Label 1 has a canopy.
        np.savez(tmp_path / f"train/{label}.npz", pos=pos, label=np.full(1600, label))
    dataset = SceneFolder(tmp_path, voxel_size=1, tile_points=801, mix_probability=1)
    torch.manual_seed(0)
    tiles = [dataset[0] for _ in range(12)]
    mixed_tiles = [tile for tile in tiles if len(tile.y.unique()) == 2]
    assert mixed_tiles
    for tile in mixed_tiles:
        assert sorted(tile.y.bincount().tolist()) == [400, 401]
        terrain = TILE_UNIT * tile.pos[:, 2] - torch.tensor(decode_terrain_heights(tile.x.numpy()))
        assert abs(terrain[tile.y == 0].median() - terrain[tile.y == 1].median()) < 0.05
    with pytest.raises(ValueError, match="mix_probability must be from 0 to 1, got 2"):
        SceneFolder(tmp_path, mix_probability=2)


def test_part_names():
    expected = ["0 Bag handle", "1 Bag body", "2 Mug", "3 Valve"]
    assert get_part_names(["Bag", "Mug", "Valve"], [2, 1, 1]) == expected
