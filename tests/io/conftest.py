import pytest

from caps_plugins.io import read_points


@pytest.fixture
def read_content(tmp_path):
    """Return a function that writes text or bytes to a named file and reads it."""

    def write_and_read(name, content, reader=read_points, **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return reader(path, **options)

    return write_and_read
