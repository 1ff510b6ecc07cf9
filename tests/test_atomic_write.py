from pathlib import Path

import pytest

from caps_plugins.atomic_write import write_atomically, write_directory_atomically


def write_file(path, text, callback=lambda: None, **options):
    with write_atomically(path, **options) as temporary_path:
        temporary_path.write_text(text)
        callback()


def write_directory(path, text, **options):
    with write_directory_atomically(path, ["a"], **options) as temporary_path:
        temporary_path.mkdir()
        (temporary_path / "a").write_text(text)


def raise_interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("name", ["a.txt", "a" * 251 + ".txt"], ids=["short", "longest"])
def test_file_is_replaced_only_by_a_complete_write_with_overwrite(tmp_path, name):
    write_file(path := tmp_path / "new" / name, "first")
    with pytest.raises(FileExistsError, match="Pass --overwrite"):
        write_file(path, "second")
    with pytest.raises(KeyboardInterrupt):
        write_file(path, "second", raise_interrupt, overwrite=True)
    assert (path.read_text(), list(path.parent.iterdir())) == ("first", [path])
    write_file(path, "second", overwrite=True)
    assert path.read_text() == "second"


def test_file_created_by_a_concurrent_writer_is_not_replaced(tmp_path):
    path = tmp_path / "a.txt"
    with pytest.raises(FileExistsError):
        write_file(path, "slow writer", lambda: write_file(path, "fast writer"))
    assert (path.read_text(), list(tmp_path.iterdir())) == ("fast writer", [path])


def test_dangling_symlink_and_directory_are_not_replaced(tmp_path):
    (tmp_path / "link").symlink_to("missing")
    with pytest.raises(FileExistsError):
        write_file(tmp_path / "link", "text")
    with pytest.raises(IsADirectoryError):
        write_file(tmp_path, "text", overwrite=True)


def test_failed_directory_replacement_restores_the_original(tmp_path, monkeypatch):
    write_directory(path := tmp_path / "export", "first")
    original_rename = Path.rename

    def fail_to_rename_new_directory(source, target):
        return raise_interrupt() if source.name == "new" else original_rename(source, target)

    monkeypatch.setattr(Path, "rename", fail_to_rename_new_directory)
    with pytest.raises(KeyboardInterrupt):
        write_directory(path, "second", overwrite=True)
    assert ((path / "a").read_text(), list(tmp_path.iterdir())) == ("first", [path])


def test_empty_current_directory_remains_usable(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_directory(tmp_path, "text")
    assert Path("a").read_text() == "text"
