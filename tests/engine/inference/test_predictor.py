import csv
import io
import json
import shutil
import tracemalloc
from contextlib import redirect_stdout

import numpy as np
import pytest
import torch
from PIL import Image
from support.datasets import write_off, write_rows
from support.helpers import make_tiny_options
from torch.testing import assert_close

from caps_plugins import engine, registry
from caps_plugins.cli import main, terminal

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def predictor(cloud_run):
    return engine.Predictor(cloud_run)


def make_elongated_cloud(axis, points=100, seed=5):
    return np.random.default_rng(seed).normal(size=(points, 3)) * (0.1 + np.eye(3)[axis])


def run_predict(capsys, *args, status=0):
    assert main(["predict", *map(str, args)]) == status
    return capsys.readouterr()


@pytest.mark.parametrize("run", ["cloud_run", "image_run"])
def test_file_is_preprocessed_and_labeled_as_in_evaluation(run, request):
    run = request.getfixturevalue(run)
    predictor = engine.Predictor(run)
    dataset = registry.DATASETS.build(predictor.trained.cfg.test_dataloader.dataset)
    paths = getattr(dataset, "paths", None) or [file.path for file in dataset.files]
    for path, (sample, label) in zip(paths, dataset, strict=True):
        prepared = predictor.prepare(path)
        assert_close(getattr(prepared, "pos", prepared), getattr(sample, "pos", sample))
        assert predictor(path).label == dataset.classes[label]


def test_prediction_is_invariant_to_translation_scale_up_axis_and_batching(
    predictor, cloud_run, tmp_path
):
    pos = make_elongated_cloud(1)
    baseline = predictor(write_rows(tmp_path / "baseline.xyz", pos))
    georeferenced = write_rows(tmp_path / "georeferenced.xyz", 7 * pos + [5e5, 5e6, 300])
    z_up = write_rows(tmp_path / "z_up.xyz", pos[:, [0, 2, 1]] * [1, -1, 1])
    other_file = write_rows(tmp_path / "other_file.xyz", make_elongated_cloud(0, 9))
    _, batched, _ = predictor.stream([other_file, georeferenced, other_file], parts=True)
    assert baseline.label == "tall"
    for other in (batched, engine.Predictor(cloud_run, up="z")(z_up)):
        assert other.scores == pytest.approx(baseline.scores, abs=1e-5)
        assert other.embedding == pytest.approx(baseline.embedding, abs=1e-5)
        assert other.parts.tolist() == baseline.parts.tolist()


def test_random_pipeline_is_deterministic_and_preserves_rng_state(cloud_run, tmp_path):
    options = {"test_dataloader.dataset.pipeline": [dict(type="SubsamplePoints", count=16)]}
    config = engine.load_config(cloud_run / "config.py", options=options)
    predictor = engine.Predictor(cloud_run, config=config)
    file = write_rows(tmp_path / "a.xyz", make_elongated_cloud(0))
    state = torch.get_rng_state()
    first = predictor(file).scores
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(3)
    assert predictor(file).scores == first


def test_finite_points_get_the_part_of_the_nearest_sampled_point(predictor, tmp_path):
    pos = make_elongated_cloud(0, 500)
    file = write_rows(tmp_path / "a.xyz", np.insert(pos, 3, np.nan, axis=0))
    with pytest.warns(UserWarning, match="dropped 1"):
        prepared, result = predictor.input.prepare(file, parts=True), predictor(file)
    # The sample is the file's cloud, rotated to z up, translated and scaled.
    upright, sample_points = pos[:, [0, 2, 1]] * [1, -1, 1], prepared.sample.pos.double().numpy()
    extreme_rows = [
        np.flatnonzero(prepared.nearest_indices == sample_points[:, 0].argsort()[end])
        for end in (0, -1)
    ]
    assert upright[:, 0].argmin() in extreme_rows[0]
    assert upright[:, 0].argmax() in extreme_rows[1]
    assert np.corrcoef(upright[:, 0], sample_points[prepared.nearest_indices, 0])[0, 1] > 0.97
    routed = predictor.model.network.backbone.coupling(None, prepared.sample.pos).argmax(dim=1)
    assert result.parts.tolist() == routed[prepared.nearest_indices].tolist()
    assert len(result.parts) == 500


def test_mesh_vertices_map_to_the_nearest_sampled_point(predictor, tmp_path):
    vertices = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0]])
    mesh = write_off(
        tmp_path / "a.off", [*vertices, *(vertices + 9 * np.eye(3)[0])], [[0, 1, 2], [3, 4, 5]]
    )
    sample, _, nearest, _ = predictor.input.prepare(mesh, parts=True)
    assert (sample.pos[nearest, 0] > 0).tolist() == [False] * 3 + [True] * 3


def test_segmenter_accepts_category(segmenter_run, tmp_path, capsys):
    mesh = write_off(tmp_path / "a.off", np.eye(3), [[0, 1, 2]])
    output = run_predict(capsys, segmenter_run, mesh, "--json", "--parts", "--category", "Table")
    assert set(json.loads(output.out)[0]["parts"]) <= {47, 48, 49}
    assert (
        "Did you mean 'Table'"
        in run_predict(capsys, segmenter_run, mesh, "--category=Tabel", status=1).err
    )


def test_invalid_files_are_reported_and_others_are_processed(cloud_run, tmp_path, capsys):
    valid_files = [
        write_rows(tmp_path / "in" / name, make_elongated_cloud(1)) for name in ("a.xyz", "c/d.xyz")
    ]
    for name in ("b.ply", ".hidden.xyz", "photo.png"):
        (tmp_path / "in" / name).write_text("ply")
    (tmp_path / "empty").mkdir()
    paths = [tmp_path / name for name in ("gone.xyz", "in", "empty")]
    output = run_predict(capsys, cloud_run, *paths, "--json", "--up", "y", status=1)
    assert [(row["file"], row["label"]) for row in json.loads(output.out)] == [
        (str(path), "tall") for path in valid_files
    ]
    for line, name in zip(output.err.splitlines(), ("gone.xyz", "b.ply", "empty"), strict=True):
        assert line.startswith("caps: error: ")
        assert name in line
    assert json.loads(run_predict(capsys, cloud_run, paths[0], "--json", status=1).out) == []


def test_nonfinite_scores_raise(cloud_run, tmp_path):
    predictor = engine.Predictor(cloud_run)
    next(predictor.model.parameters()).data.fill_(torch.nan)
    with pytest.raises(ValueError, match=r"a\.xyz gives scores that are not finite"):
        predictor(write_rows(tmp_path / "a.xyz", make_elongated_cloud(0)))


def test_output_formats_agree_and_escape_names(cloud_run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    name = '=1+2,"é"\x1b[2J\n.xyz'
    write_rows(tmp_path / name, make_elongated_cloud(0))
    arguments = cloud_run, name, "--parts", "--embedding"
    (record,) = json.loads(run_predict(capsys, *arguments, "--json").out)
    assert (record["file"], record["label"]) == (name, "=flat")
    assert record["score"] == record["scores"]["=flat"] > record["scores"]["tall"]

    (row,) = csv.DictReader(io.StringIO(run_predict(capsys, *arguments, "--csv").out))
    assert (row["file"], row["label"]) == (f"'{name}", "'=flat")
    assert float(row["score_tall"]) == pytest.approx(record["scores"]["tall"])
    assert [float(row[f"embedding_{i}"]) for i in range(4)] == pytest.approx(record["embedding"])
    assert list(map(int, row["parts"].split())) == record["parts"]

    header, line = run_predict(capsys, *arguments).out.splitlines()
    assert line.startswith('=1+2,"é"\\x1b[2J\\n.xyz')
    assert line[header.index("score") :].startswith(f"{record['score']:.3f}  tall")


def test_stream_yields_before_reading_all_files(predictor, tmp_path):
    file = write_rows(tmp_path / "a.xyz", make_elongated_cloud(0))
    files = iter([file] * 100)
    next(predictor.stream(files))
    assert len(list(files)) >= 50


def test_progress_goes_to_standard_error(cloud_run, monkeypatch, capsys):
    monkeypatch.setattr(terminal, "PROGRESS_INTERVAL_SECONDS", 0)
    output = run_predict(capsys, cloud_run, cloud_run.parent / "data" / "tall", "--json")
    assert "19 of 20 files" in output.err
    assert len(json.loads(output.out)) == 20


def test_memory_does_not_grow_with_file_count(cloud_run, tmp_path):
    """benchmarks/predict_memory.py measures the whole process."""
    np.save(file := tmp_path / "a.npy", make_elongated_cloud(0, 2000))

    def measure_peak_memory(count):
        tracemalloc.start()
        with (tmp_path / "out").open("w") as out, redirect_stdout(out):
            main(["predict", str(cloud_run), *[str(file)] * count, "--csv", "--parts"])
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    measure_peak_memory(1)
    assert (
        measure_peak_memory(128) - measure_peak_memory(64) < 64 * 2000 * 8 / 4
    )  # A quarter of the parts of 64 files.


def test_image_is_resized_to_the_stored_dataset_size(tmp_path):
    run = engine.train("ncaps_demo", work_dir=tmp_path, options=make_tiny_options("ncaps_demo", 1))
    pixels = np.zeros((64, 128, 3), np.uint8)
    pixels[:, 28:100] = 200
    Image.fromarray(pixels).save(tmp_path / "wide.png")
    expected = torch.full((1, 32, 32), 200, dtype=torch.uint8)
    assert_close(engine.Predictor(run).prepare(tmp_path / "wide.png"), expected)

    # An image directory's size is known only from its images.
    for color, name in enumerate(("a/1.png", "a/2.png", "b/1.png", "b/2.png")):
        (path := tmp_path / "data" / "train" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (32, 32), color).save(path)
    dataset = dict(_delete_=True, type="ImageFolder", root=str(tmp_path / "data"), channels=1)
    options = {f"{s}_dataloader.dataset": {**dataset, "split": s} for s in ("train", "val", "test")}
    options |= {"model.network.num_classes": None, "train_cfg.max_epochs": 1}
    run = engine.train("ncaps_demo", work_dir=tmp_path / "second_run", options=options)
    shutil.rmtree(tmp_path / "data")
    assert_close(engine.Predictor(run).prepare(tmp_path / "wide.png"), expected)


def test_up_axis_other_than_z_is_reported(cloud_run, tmp_path, capsys):
    file = write_rows(tmp_path / "a.xyz", make_elongated_cloud(1))
    assert "y as the up axis" in run_predict(capsys, cloud_run, file).err
    assert "up axis" not in run_predict(capsys, cloud_run, file, "--up", "y").err


def test_columns_option_selects_coordinates(cloud_run, tmp_path, capsys):
    pos = make_elongated_cloud(1)
    baseline, reversed_file = (
        write_rows(tmp_path / "a.xyz", pos),
        write_rows(tmp_path / "b.xyz", pos[:, ::-1]),
    )
    first, second = (
        json.loads(run_predict(capsys, cloud_run, *args, "--json").out)[0]["scores"]
        for args in ([baseline], [reversed_file, "--columns", "z y x"])
    )
    assert first == second


def test_16_bit_image_uses_the_training_bit_depth(image_run, tmp_path):
    checkpoint = torch.load(image_run / "best.pth", weights_only=True)
    checkpoint["meta"]["dataset_meta"]["bit_depth"] = 12
    torch.save(checkpoint, tmp_path / "model.pth")
    Image.fromarray(np.full((30, 30), 2048, np.uint16)).save(tmp_path / "a.png")
    pixels = engine.Predictor(tmp_path / "model.pth").prepare(tmp_path / "a.png")
    assert pixels.unique().tolist() == [128]


def test_transform_from_another_package_receives_pyg_data(tmp_path):
    from torch_geometric.transforms import Center

    np.save(tmp_path / "a.npy", np.random.default_rng(0).normal(size=(200, 3)))
    predictor = engine.Predictor("pointcapsv2_modelnet40")
    expected = predictor(tmp_path / "a.npy")
    predictor.input.transforms.append(Center())  # It reads `node_stores`, and changes nothing here.

    assert predictor(tmp_path / "a.npy").label == expected.label
    assert type(predictor.prepare(tmp_path / "a.npy")).__name__ == "Data"
