import numpy as np
import pytest

from caps_plugins.io import read_points, write_ply
from caps_plugins.io.points import threads


@pytest.fixture(autouse=True)
def _use_three_threads(monkeypatch):
    monkeypatch.setattr(threads, "_MIN_CHUNK_SIZE", 1000)
    monkeypatch.setattr("os.cpu_count", lambda: 3)


POS = np.random.default_rng(0).integers(-999, 999, (20_001, 3)) / 8


def test_threaded_binary_read_is_complete(tmp_path):
    colors = np.random.default_rng(1).integers(256, size=POS.shape, dtype=np.uint8)
    write_ply(tmp_path / "a.ply", POS, colors)
    cloud = read_points(tmp_path / "a.ply")
    assert np.array_equal(cloud.pos, POS)
    assert np.array_equal(cloud.colors, colors)


def test_threaded_text_read_is_complete_and_reports_line(tmp_path):
    np.savetxt(path := tmp_path / "a.xyz", POS, "%g")
    assert np.array_equal(read_points(path).pos, POS)
    format_rows = path.read_text().splitlines()
    path.write_text("\n".join([*format_rows[:19_000], "1 2", *format_rows[19_000:]]))
    with pytest.raises(ValueError, match="line 19001: expected 3 values"):
        read_points(path)
