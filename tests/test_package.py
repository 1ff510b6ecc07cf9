import zipfile

import pytest
from support.helpers import ROOT, run_python

from caps_plugins import zoo


@pytest.mark.slow
def test_help_loads_nothing_heavy():
    process = run_python("-X", "importtime", "-m", "caps_plugins.cli", "--help")
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "caps_plugins.cli.parser" in imported
    assert not imported & {"torch", "numpy", "mmengine", "timm"}


@pytest.mark.parametrize(
    "imports",
    [
        "import caps_plugins, timm",
        "import timm, caps_plugins",
        "from caps_plugins import NCaps; import timm",
        "import caps_plugins.models.ncaps.blocks, timm",
    ],
)
@pytest.mark.slow
def test_timm_finds_the_entries_in_any_import_order(imports):
    process = run_python("-c", f"{imports}; print(timm.list_models('ncaps*'))")
    assert process.stdout.strip() == str(
        ["ncaps", "ncaps_affine", "ncaps_cifar", "ncapsv2_nano", "ncapsv2_small", "ncapsv2_tiny"]
    )


@pytest.mark.slow
def test_any_mmengine_project_builds_our_models_with_no_import():
    build = "MODELS.build(dict(type='caps_plugins.PointCaps', num_classes=40))"
    process = run_python("-c", f"from mmengine.registry import MODELS; print({build}.num_classes)")
    assert process.stdout.strip() == "40"


@pytest.mark.slow
def test_wheel_has_one_top_level_name_its_configs_and_the_zoo(tmp_path):
    run_python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        top_level_names = {
            name.split("/")[0] for name in wheel.namelist() if ".dist-info" not in name
        }
        wheel.extractall(tmp_path)
    assert top_level_names == {"caps_plugins"}
    assert (tmp_path / "caps_plugins" / "py.typed").exists()
    script = "from caps_plugins import engine; print(engine.load_config('ncaps_demo').filename)"
    script += "; from caps_plugins import zoo"
    script += "; print(*map(zoo.get_directory, zoo.list_models()), sep='\\n')"
    paths = run_python("-c", script, cwd=tmp_path).stdout.splitlines()
    assert [path.startswith(str(tmp_path)) for path in paths] == [True] * (
        1 + len(zoo.list_models())
    )
