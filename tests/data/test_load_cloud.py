import numpy as np
import pytest
import torch
from support.datasets import write_off, write_rows
from torch.testing import assert_close

from caps_plugins.data import load_cloud


def test_a_mesh_is_sampled_by_area_with_its_normals(tmp_path):
    floor, wall = [(0, 0, 0), (3, 0, 0), (0, 1, 0)], [(5, 0, 0), (5, 1, 0), (5, 0, 1)]
    path = write_off(tmp_path / "a.off", floor + wall, [(0, 0, 1), (0, 1, 2), (3, 4, 5)])
    cloud = load_cloud(path, points=20_000, normals=True)
    on_floor = cloud.x[:, 2] == 1
    assert cloud.x.unique(dim=0).tolist() == [[0, 0, 1], [1, 0, 0]]
    assert on_floor.float().mean() == pytest.approx(0.75, abs=0.01)
    assert_close(cloud.pos.mean(dim=0), torch.zeros(3))
    x, y, z = (cloud.pos - cloud.pos.min(dim=0).values)[on_floor].T
    assert (x / 3 + y).max() <= 1 + 1e-6
    assert not z.any()
    assert (x > 1.5).float().mean() == pytest.approx(0.25, abs=0.015)  # Uniform inside it too.
    assert torch.equal(cloud.pos, load_cloud(path, points=20_000).pos)


def test_map_coordinates_keep_their_millimeters(tmp_path):
    pos = np.array([[0.001, 0, 0], [0, 0.002, 0], [-0.001, -0.002, 0]])
    cloud = load_cloud(write_rows(tmp_path / "a.xyz", pos + np.array([5e5, 5e6, 300])))
    assert_close(cloud.pos, torch.tensor(pos).float(), atol=1e-8, rtol=0)


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("up", "xyz")
def test_the_up_axis_becomes_z(tmp_path, up, mirror):
    axes = np.r_[np.eye(3), -np.eye(3)]
    path = write_rows(tmp_path / "a.txt", np.c_[axes, axes])
    cloud = load_cloud(path, normals=True, up=up, mirror=mirror, columns="x y z nx ny nz")
    assert cloud.pos["xyz".index(up)].tolist() == [0, 0, 1]
    assert torch.det(cloud.pos[:3]) == (-1 if mirror and up != "z" else 1)
    assert torch.equal(cloud.x, cloud.pos)


def test_scan_subsampling_preserves_order_without_aliasing(tmp_path):
    grid = np.indices((64, 64, 1)).reshape(3, -1).T.astype("f4")
    np.save(path := tmp_path / "a.npy", grid)
    assert np.array_equal(load_cloud(path, points=8).pos, grid - grid.mean(axis=0))
    lines, columns, _ = load_cloud(path, limit=64).pos.T
    assert lines.diff().tolist() == [1] * 63
    assert len(columns.unique()) > 32


def test_invalid_input_raises_with_the_file_name(tmp_path):
    line = write_off(tmp_path / "line.off", [(0, 0, 0), (1, 0, 0), (2, 0, 0)], [(0, 1, 2)])
    with pytest.raises(ValueError, match=r"line.off: its 1 faces must have an area"):
        load_cloud(line)
    colored = write_rows(tmp_path / "rgb.txt", [[0, 0, 0, 255, 0, 0], [1, 1, 1, 9, 9, 9]])
    with pytest.raises(ValueError, match=r"rgb.txt has neither normals nor faces"):
        load_cloud(colored, normals=True)
    with pytest.raises(ValueError, match=r"rgb.txt must contain unit normals"):
        load_cloud(colored, normals=True, columns="x y z nx ny nz")
    with pytest.raises(ValueError, match="Unknown up axis 'w'"):
        load_cloud(colored, up="w")
    with pytest.warns(UserWarning, match="nan.xyz: dropped 1 points"):
        cloud = load_cloud(write_rows(tmp_path / "nan.xyz", [[0, 0, 0], [np.nan, 0, 0], [2, 0, 0]]))
    assert cloud.pos[:, 0].tolist() == [-1, 1]
