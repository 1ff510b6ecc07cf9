import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support.datasets import write_point_folder, write_rows

from caps_plugins.data import PointFolder, cloud_dataset


def get_cache_directory():
    return Path(os.environ["CAPS_CACHE"], "clouds")


def test_cache_is_invalidated_by_files_options_and_corruption(tmp_path, monkeypatch):
    reads, read_cloud = [], cloud_dataset.read_cloud
    monkeypatch.setattr(
        cloud_dataset, "read_cloud", lambda path, **k: reads.append(path) or read_cloud(path, **k)
    )

    def read_half_width(**options):
        return float(PointFolder(tmp_path, **options)[0][0].pos.max())

    path = write_rows(tmp_path / "a" / "1.xyz", [[0, 0, 0], [2, 0, 0]])
    assert (read_half_width(), read_half_width(), len(reads)) == (1, 1, 1)
    (entry,) = get_cache_directory().iterdir()
    entry.write_bytes(entry.read_bytes()[:-1] + b"A")
    assert (read_half_width(), len(reads)) == (1, 2)
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # As `cp -p` replaces it.
        write_rows(path, [[0, 0, 0], [4, 0, 0]])
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (read_half_width(), list(get_cache_directory().iterdir())) == (2, [entry])
    assert read_half_width(points=1) == 0
    assert sorted(tmp_path.rglob("*")) == [path.parent, path]


def test_cache_is_thread_safe_and_optional(tmp_path):
    def read_positions(_=None):
        return torch.cat([cloud.pos for cloud, _ in PointFolder(tmp_path)]).tolist()

    write_point_folder(tmp_path, clouds=10)
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(read_positions, range(4))
    assert others == [first] * 3
    assert not list(get_cache_directory().glob(".*"))
    shutil.rmtree(get_cache_directory())
    get_cache_directory().touch()
    with pytest.warns(UserWarning, match="Reading without a cache"):
        assert read_positions() == first


def test_dropped_points_are_counted_on_cache_hits(tmp_path):
    for index in (1, 2):
        write_rows(tmp_path / f"a/{index}.xyz", [[1, 0, 0], [float("nan"), 0, 0], [0, index, 0]])
    for _ in range(2):
        with pytest.warns(UserWarning, match="1.xyz and 1 more files: dropped 2 points"):
            PointFolder(tmp_path)
