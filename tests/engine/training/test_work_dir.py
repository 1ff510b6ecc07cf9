import pytest
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner
from support.training import NO_CURVES, read_files, train_demo, train_with_hook

from caps_plugins import engine
from caps_plugins.engine.training import work_dir as work_dirs
from caps_plugins.engine.training.runner import CapsRunner


@pytest.mark.parametrize(
    "name",
    [
        "config.py",
        "run.log",
        "run.json",
        "curves.png",
        "best.pth",
        "epoch_3.pth",
        "last_checkpoint",
    ],
)
def test_training_does_not_replace_a_file_of_the_user(name, tmp_path):
    (tmp_path / name).write_text("user data")
    with pytest.raises(FileExistsError, match="--work-dir"):
        engine.train("ncaps_demo", work_dir=tmp_path)
    assert read_files(tmp_path) == {tmp_path / name: b"user data"}


@pytest.mark.parametrize("name", ["missing", "."])
def test_resume_without_a_run_is_rejected(name, tmp_path):
    with pytest.raises(FileNotFoundError, match="no run to resume"):
        engine.train("ncaps_demo", work_dir=tmp_path / name, resume=True)
    assert not read_files(tmp_path)


def test_write_config_replaces_only_its_own_unedited_file(tmp_path):
    path = tmp_path / "config.py"
    for value in (1, 2):
        work_dirs.write_config(tmp_path, Config(dict(value=value, resume=True)))
    assert Config.fromfile(path).to_dict() == {"value": 2}
    path.write_text(edited := path.read_text() + "other = 3\n")
    work_dirs.write_config(tmp_path, Config(dict(value=4)))
    assert path.read_text() == edited


def test_lock_excludes_other_runs_and_removes_only_its_temporary_files(tmp_path):
    for name in (".partial-0a1b2c3d-epoch_2.pth", ".partial-notes.txt"):
        (tmp_path / name).touch()
    with work_dirs.lock_work_dir(tmp_path), pytest.raises(FileExistsError, match="Another run"):
        train_demo("ncaps_demo", tmp_path, 1)
    with work_dirs.lock_work_dir(tmp_path):
        assert [path.name for path in tmp_path.glob(".partial-*")] == [".partial-notes.txt"]


@pytest.mark.slow
def test_failed_start_can_be_repeated_but_a_run_is_not_replaced(tmp_path):
    with pytest.raises(TypeError, match="unknown"):
        train_demo("ncaps_demo", tmp_path, 1, **{"model.network.unknown": 1})
    train_demo("ncaps_demo", tmp_path, 1, **NO_CURVES)
    assert "unknown" not in (tmp_path / "config.py").read_text()
    expected_files = read_files(tmp_path)
    with pytest.raises(FileExistsError, match="Add --resume"):
        engine.train(tmp_path / "config.py")
    with pytest.raises(ValueError, match="other classes"):
        train_demo("pointcaps_demo", tmp_path, 1, resume=True)
    assert read_files(tmp_path) == expected_files


@pytest.mark.slow
@pytest.mark.parametrize("runner_class", [CapsRunner, Runner])
def test_bare_runner_does_not_replace_files(runner_class, tmp_path):
    paths = [tmp_path / "config.py", tmp_path / "curves.png"]
    for path in paths:
        path.write_text("user data")
    train_with_hook(Hook(), "ncaps_demo", tmp_path, 1, runner_class)
    assert {path.read_text() for path in paths} == {"user data"}
    with pytest.raises(FileExistsError, match=r"epoch_1\.pth exists"):
        train_with_hook(Hook(), "ncaps_demo", tmp_path, 1, runner_class)
